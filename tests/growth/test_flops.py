import itertools
import math
from dataclasses import replace

import pytest
import torch
from helpers import Garden, environment, planting, rows, run
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import esper_core as core
import heuristic_baseline as baselines
from esper_core import WAIT, Action, Op, RewardConfig, Rules, make_reward
from esper_harness.episodes import twins
from esper_harness.growth.flops import flop_counter
from esper_harness.growth.seed_sets import IDENTITY_BLUEPRINTS

LENIENT = Rules(min_gradient_ratio=0.0, incubation_steps=2)


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize(
    ("family", "seeds"),
    [
        ("cnn", ("cnn.conv_light", "cnn.bottleneck")),
        ("transformer", ("transformer.attention", "transformer.lora")),
        ("cnn", ("identity.bypass_conv", "identity.mlp")),
        ("transformer", ("identity.attention", "identity.bypass_low_rank")),
    ],
)
def test_counted_flops_are_those_of_torchs_counter_over_a_whole_episode(family, seeds, frozen):
    options = {"blueprints": IDENTITY_BLUEPRINTS} if "identity" in seeds[0] else {"rules": LENIENT}
    host = core.cnn_host(1, 4, (8, 8), {}) if family == "cnn" else core.gpt_host(6, 4, (8, 8), {})
    host.requires_grad_(not frozen).head.requires_grad_(True)
    garden, total = Garden(family, host, epochs=10, **options), 0
    blend = "linear" if "identity" in seeds[0] else "gated"
    state = garden.grower.state
    plan = {1: planting(state, 1, seeds[1], blend), 3: planting(state, 0, seeds[0]), 7: Action(Op.CULL, 0)}
    for epoch in range(10):
        garden.grower.act(plan.get(epoch, WAIT))
        for _ in range(3):
            with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
                loss = garden.backward()
            total += counter.get_total_flops()
            garden.grower.step(loss)
            garden.optimizer.step()
        state = garden.grower.end_epoch()
        if epoch == 0:
            twin = 10 * total
    assert state.rollbacks == 0 and total > 1.1 * twin
    assert len(garden.x) * state.train_flops == pytest.approx(total, rel=1e-3)
    assert len(garden.x) * state.twin_flops == twin


@pytest.mark.parametrize("head_trains", [False, True])
def test_two_passes_give_a_frozen_hosts_cost_for_seeds_in_any_slot(head_trains):
    host = core.gpt_host(6, 4, (8, 8, 8), {}).requires_grad_(False)
    host.head.requires_grad_(head_trains)
    garden = Garden("transformer", host, slots=("block1", "block2", "block3"), blueprints=IDENTITY_BLUEPRINTS)
    meter = garden.grower.growth.flops
    for index, slot in enumerate(garden.model.slots):
        block = host.get_submodule(slot.site.place.name)
        with block.register_forward_hook(lambda *call: call[-1].requires_grad_()), flop_counter() as counter:
            host(garden.x[:1]).sum().backward()
        assert meter.host_pass((index,)).cost.training == counter.get_total_flops()
    assert len(meter.counts) == 2


def test_the_counter_is_corrected_for_groups_attention_and_recurrent_layers():
    def count(function, x):
        with flop_counter() as counter:
            function(x.requires_grad_()).sum().backward()
        return counter.get_total_flops()

    assert count(nn.Conv2d(8, 8, 3, padding=1, groups=8), torch.randn(1, 8, 5, 5)) == 3 * 2 * 25 * 8 * 9
    assert count(nn.ConvTranspose2d(4, 6, 2, 2, groups=2), torch.randn(1, 4, 5, 5)) == 3 * 2 * 25 * 4 * 3 * 4
    attend = torch.nn.functional.scaled_dot_product_attention
    assert count(lambda x: attend(x, x, x), torch.randn(1, 1, 5, 4)) == 3 * 2 * 2 * 5 * 5 * 4
    lstm = nn.LSTM(4, 4)
    assert count(lambda x: lstm(x)[0], torch.randn(20, 2, 4)) == pytest.approx(3 * 2 * 40 * 2 * 4 * 16, rel=0.01)


def test_an_offer_is_what_the_seed_then_costs_and_a_frozen_host_makes_an_early_slot_dear():
    host = core.cnn_host(1, 4, (8, 8), {}).requires_grad_(False)
    host.head.requires_grad_(True)
    garden = Garden(
        host=host, blueprints=IDENTITY_BLUEPRINTS, rules=Rules(8, 0, 0, 1, stage_limit_epochs=0), compute_rent=3
    )
    states = [garden.epoch(batches=2)]
    action = planting(states[0], 0, "identity.low_rank")
    offer = states[0].blueprints[action.blueprint]
    assert offer.flops_share[0] > offer.flops_share[1] + 0.5  # the gradient has to cross the second block
    states += [garden.epoch(a, batches=2) for a in (action, *[WAIT] * 10)]
    last = states[-1]
    assert last.compute_rent_points == pytest.approx(3 * math.log2(last.train_flops / last.twin_flops))
    assert (last.rent_points, last.compute_rent_points) == pytest.approx(
        (offer.rent_points[0], offer.compute_rent_points[0])
    )
    reward = make_reward(RewardConfig(reward_scale=1.0), 1.0)
    paid = [reward(before, WAIT, after)["rent"] for before, after in itertools.pairwise(states)]
    assert max(paid) < 0 and sum(paid) == pytest.approx(-last.rent_points)


def test_under_a_high_compute_rent_none_beats_every_planting_that_has_a_matrix_product():
    env = environment("--rent 0 --compute-rent 1e7 --epochs 1 --host-kinds healthy --host-batch-size 4")
    first = env.reset(0)
    waited = env.play_epoch(WAIT).validation_score
    for action in (action for action in first.legal[1:] if action.blend == 0):
        env.reset(0)
        free = first.blueprints[action.blueprint].kind == "norm"
        assert (env.play_epoch(action).validation_score < waited - 100) != free, action


def test_every_control_pays_the_same_prices():
    plan = "--policy schedule --plan 1:block1:cnn.conv_heavy:linear --host-kinds healthy --host-batches 4 --controls"
    for price in (0, 5):
        run(baselines, plan, f"--eval-episodes 1 --compute-rent {price} --run-dir {price}")
    (free,), (priced,) = rows("0"), rows("5")
    paid = {name: (float(free[name]) - float(priced[name])) / 5 for name in free if name.endswith("score")}
    doublings = math.log2(float(free["train_flops"]) / float(free["twin_train_flops"]))
    assert [paid["score"], paid["proven_score"]] == pytest.approx([doublings] * 2, abs=1e-5) and doublings > 0.3
    assert float(priced["rent"]) == pytest.approx(float(free["rent"]) + float(priced["compute_rent"]), abs=1e-5)
    assert paid["longer_score"] == pytest.approx(doublings, abs=0.05)
    assert paid["scratch_score"] > doublings and paid["wider_score"] > 0.1


def test_scoring_leaves_the_seeds_in_place():
    env = environment("min_gradient_ratio=0")
    env.play_epoch(planting(env.reset(0), 0, "cnn.conv_light"))
    for _ in range(3):
        state = env.play_epoch(WAIT)
    result = twins.finish(env, "val", False, False)
    assert result.controls["proven"].usage == replace(
        result.grown.usage,
        params=result.grown.usage.twin_params,
        inference_flops=result.grown.usage.twin_inference_flops,
    )
    assert env.growth.model.slots[0].state == state.slots[0] and twins.finish(env, "val", False, False) == result
