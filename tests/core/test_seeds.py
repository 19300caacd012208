import copy
import gc
import io
import itertools
import math
import weakref
from dataclasses import replace

import pytest
import torch
from helpers import LENIENT, Garden, environment, only, planting, same
from properties import given, settings, st
from torch import nn

import esper_core as core
from esper_core import BLENDS, BLUEPRINTS, WAIT, Action, Op, Rules, Stage
from esper_harness.growth.grown_model import GrownModel
from esper_harness.growth.host_calls import cross_entropy

NEXT_STAGES = {
    "dormant": {"germinated"},
    "germinated": {"training", "culled"},
    "training": {"blending", "culled"},
    "blending": {"probationary", "culled"},
    "probationary": {"fossilized", "culled"},
    "fossilized": set(),
    "culled": {"embargoed"},
    "embargoed": {"resetting"},
    "resetting": {"dormant"},
}


@settings(max_examples=25)
@given(st.data())
def test_any_legal_actions_keep_the_lifecycle_valid_and_all_others_raise(data):
    garden = Garden(epochs=14, rules=Rules(max_growth=2.5, min_contribution_points=0.0))
    state = garden.grower.state
    everything = [Action(Op.GERMINATE, s, b, k) for s in range(2) for b in range(7) for k in range(3)]
    everything += [Action(op, s) for op in (Op.CULL, Op.FOSSILIZE) for s in range(2)]
    while not state.done:
        for action in set(everything) - set(state.legal):
            with pytest.raises(ValueError, match="illegal"):
                garden.grower.act(action)
        for i, slot in enumerate(state.slots):
            assert (Action(Op.CULL, i) in state.legal) == (slot.stage in core.LIVE and slot.age >= 2)
            assert (slot.blueprint is not None) == (slot.stage in (*core.LIVE, Stage.FOSSILIZED))
            assert (slot.contribution_points is None) == (slot.alpha == 0)
        op = data.draw(st.sampled_from(sorted({a.op for a in state.legal})))
        state = garden.epoch(data.draw(st.sampled_from([a for a in state.legal if a.op == op])))
        assert core.count_params(garden.host) == garden.model.params <= 2.5 * garden.model.host_params
    for name in ("block1", "block2"):
        stages = ["dormant"] + [e["event"] for e in garden.grower.events if e.get("slot") == name]
        assert all(after in NEXT_STAGES[before] for before, after in itertools.pairwise(stages))


def test_a_culled_slot_is_embargoed_for_two_epochs():
    garden = Garden()
    garden.plant(0, "cnn.norm", wait=1)
    stages = [garden.epoch(action).slots[0].stage for action in (Action(Op.CULL, 0), WAIT)]
    assert stages == [Stage.EMBARGOED, Stage.DORMANT]


def test_a_seed_left_on_probation_is_culled_and_a_fossil_keeps_training():
    garden = Garden(epochs=14, rules=LENIENT)
    garden.plant(0, "cnn.conv_small")
    garden.plant(1, "cnn.conv_small", wait=2)
    garden.epoch(Action(Op.FOSSILIZE, 0))
    before = copy.deepcopy(garden.model.slots[0].seed.state_dict())
    for _ in range(6):
        garden.grower.growth.act(core.WAIT)  # as in an environment, where no seed is spared
        garden.grower.step(garden.backward())
        garden.optimizer.step()
        state = garden.grower.end_epoch()
    assert [slot.stage for slot in state.slots] == [Stage.FOSSILIZED, Stage.EMBARGOED]
    assert not same(before, garden.model.slots[0].seed.state_dict())


def host_with_dropout():
    torch.manual_seed(0)
    host = core.cnn_host(1, 4, (8, 8), {})
    host.block1.append(nn.Dropout(0.3))
    host.block2.append(nn.Dropout(0.3))
    return host


@pytest.mark.parametrize(
    "seed",
    [
        None,
        lambda x, w, training: nn.functional.dropout(x * w, 0.5, training),
        lambda x, w, training: x * w * (math.nan if training else 1.0),
    ],
    ids=["waiting", "dropout", "nan"],
)
def test_the_host_equals_its_twin_while_waiting_or_incubating(seed):
    garden = Garden(host=host_with_dropout(), blueprints=only(seed), rules=Rules(training_epochs=4))
    twin = host_with_dropout()
    optimizer = torch.optim.SGD(twin.parameters(), 0.05, momentum=0.9)
    torch.manual_seed(5)
    for _ in range(3):
        optimizer.zero_grad()
        cross_entropy(twin(garden.x), garden.y).backward()
        optimizer.step()
    torch.manual_seed(5)
    for action in (Action(Op.GERMINATE) if seed else WAIT, WAIT, WAIT):
        state = garden.epoch(action)
    assert state.slots[0].stage == (Stage.TRAINING if seed else Stage.DORMANT)
    assert same(twin.state_dict(), {name: garden.host.state_dict()[name] for name in twin.state_dict()})


def test_incubating_in_the_environment_follows_the_twins_curve():
    grown, twin = environment(), environment()
    state, _ = grown.reset(10), twin.reset(10)
    assert grown.play_epoch(planting(state, 1, "cnn.conv_heavy")).val_loss == twin.play_epoch(WAIT).val_loss
    assert grown.play_epoch(WAIT).val_loss != twin.play_epoch(WAIT).val_loss


@pytest.mark.parametrize("name", BLUEPRINTS)
def test_every_blueprint_learns_in_every_slot_with_every_blend(name):
    for slot, blend in ((slot, blend) for slot in range(2) for blend in BLENDS):
        garden = Garden(name.split(".")[0], lr=0.02, rules=LENIENT)
        garden.host.requires_grad_(False)  # so that only the seed can lower the loss
        garden.plant(slot, name, blend, wait=3)
        seed = garden.model.slots[slot]
        assert seed.state.alpha == 1
        before = garden.backward().item()
        assert all(p.grad.abs().sum() > 0 for p in seed.parameters()), (slot, blend)
        garden.epoch(batches=4)
        assert garden.backward().item() < before, (slot, blend)


@pytest.mark.parametrize("name", BLUEPRINTS)
def test_a_seed_keeps_shape_and_dtype_and_leaves_its_input_alone(name):
    x = torch.randn((2, 6, 5, 3) if name.startswith("cnn") else (2, 5, 6), dtype=torch.float64)
    original = x.clone()
    y = BLUEPRINTS[name].build(6).double()(x)
    assert (y.shape, y.dtype) == (x.shape, x.dtype)
    assert torch.equal(x, original)


def test_blends_rise_to_one_in_three_epochs():
    for blend, first in (("linear", 1 / 3), ("sigmoid", 0.1173), ("gated", 1 / 3)):
        garden = Garden(rules=LENIENT)
        garden.plant(0, "cnn.norm", blend)
        states = [garden.epoch().slots[0] for _ in range(3)]
        assert [s.alpha for s in states] == pytest.approx([first, 1 - first, 1], abs=1e-4)
        assert states[-1].params == 16 + 9 * (blend == "gated")


def test_layers_before_a_fully_blended_seed_still_get_gradients():
    garden = Garden(rules=LENIENT)
    assert garden.plant(1, "cnn.norm", wait=3).slots[1].alpha == 1
    garden.backward()
    assert garden.host.block1[0].weight.grad.abs().sum() > 0


@pytest.mark.parametrize("name", [name for name in BLUEPRINTS if name.startswith("transformer")])
def test_transformer_seeds_never_see_later_tokens(name):
    garden = Garden("transformer", rules=LENIENT)
    garden.plant(0, name, "gated", wait=3)
    changed = torch.cat([garden.x[:, :3], (garden.x[:, 3:] + 1) % 4], 1)
    first, second = garden.model.eval()(garden.x), garden.model(changed)
    assert torch.equal(first[:, :3], second[:, :3])
    assert not torch.equal(first[:, 3:], second[:, 3:])


def test_growth_and_culling_keep_the_hosts_momentum_and_free_the_seed():
    garden = Garden()
    garden.epoch()

    def act(action):
        before = [state["momentum_buffer"].clone() for state in garden.optimizer.state.values()]
        garden.grower.act(action)
        after = [state["momentum_buffer"] for state in garden.optimizer.state.values()]
        assert before and all(torch.equal(a, b) for a, b in zip(before, after, strict=True))
        garden.grower.step(garden.backward())
        garden.optimizer.step()
        garden.grower.end_epoch()

    keys = set(garden.model.state_dict())
    act(planting(garden.grower.state, 0, "cnn.conv_light", "gated"))
    for _ in range(3):
        garden.epoch()
    tensors = [weakref.ref(p) for p in garden.model.slots[0].parameters()]
    act(Action(Op.CULL, 0))
    gc.collect()
    assert tensors and not any(ref() is not None for ref in tensors)
    assert set(garden.model.state_dict()) == keys
    assert garden.grower.state.rent_points == 0


class Wrapped(nn.Module):
    """Not a plain chain, so contributions need whole passes."""

    def __init__(self, chain):
        super().__init__()
        self.block1, self.block2, self.head = chain

    def forward(self, x):
        return self.head(self.block2(self.block1(x)))


@pytest.mark.parametrize("wrap", [lambda host: host, Wrapped])
def test_a_contribution_is_the_accuracy_lost_at_alpha_zero(wrap):
    garden = Garden(host=wrap(core.cnn_host(1, 4, (8, 8), {})), rules=LENIENT)
    garden.plant(0, "cnn.conv_light")
    state = garden.plant(1, "cnn.conv_light", wait=3, batches=4)
    for slot, seen in zip(garden.model.eval().slots, state.slots, strict=True):
        slot.state = replace(seen, alpha=0.0)
        without = 100 * (garden.model(garden.x).argmax(1) == garden.y).float().mean().item()
        slot.state = seen
        assert seen.contribution_points == pytest.approx(state.val_accuracy - without)
    assert any(slot.contribution_points for slot in state.slots)


@pytest.mark.parametrize("fail_at", [None, 1, 2])
def test_measuring_leaves_modes_alpha_and_statistics_alone_even_after_an_exception(fail_at):
    garden = Garden(host=Wrapped(core.cnn_host(1, 4, (8, 8), {})), rules=LENIENT)
    garden.plant(0, "cnn.conv_light", wait=2)
    garden.host.block2.eval()  # frozen by its owner
    modes, buffers = [m.training for m in garden.model.modules()], copy.deepcopy(dict(garden.model.named_buffers()))
    output, calls = copy.deepcopy(garden.model.slots[0].state), []

    def spy(module, inputs):
        calls.append(any(m.training for m in garden.model.modules()))
        if len(calls) == fail_at:
            raise KeyError

    garden.host.head.register_forward_pre_hook(spy)
    try:
        garden.grower.growth.measure()
        assert fail_at is None
    except KeyError:
        assert fail_at
    assert calls == [False] * (fail_at or 2)
    assert [m.training for m in garden.model.modules()] == modes
    assert same(buffers, dict(garden.model.named_buffers()))
    assert garden.model.slots[0].state == output and not garden.model.slots[0].muted


def test_a_model_saved_at_any_stage_loads_into_a_fresh_host():
    garden, seen = Garden(rules=LENIENT), set()
    plant = [planting(garden.grower.state, i, "cnn.depthwise", blend) for i, blend in enumerate(("gated", "sigmoid"))]
    for action in (*plant, WAIT, WAIT, Action(Op.FOSSILIZE, 0), Action(Op.CULL, 1), WAIT):
        garden.grower.act(action)
        for moment in range(2):
            if moment:
                garden.grower.step(garden.backward())
                garden.optimizer.step()
                garden.grower.end_epoch()
            file, fresh = io.BytesIO(), GrownModel(core.cnn_host(1, 4, (8, 8), {}), ["block1", "block2"], garden.x)
            torch.save(garden.model.state_dict(), file)
            fresh.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
            with core.evaluating(garden.model):
                assert torch.equal(fresh.eval()(garden.x), garden.model(garden.x))
            assert [s.state for s in fresh.slots] == [s.state for s in garden.model.slots]
            seen |= {slot.state.stage for slot in fresh.slots}
    assert seen == set(Stage) - {Stage.GERMINATED, Stage.CULLED, Stage.RESETTING}  # which last no time


def test_g0_masks_what_is_over_budget_or_of_the_other_family():
    garden = Garden(rules=Rules(max_growth=1.5))
    state = garden.grower.state
    assert planting(state, 0, "cnn.norm") in state.legal
    assert planting(state, 0, "cnn.conv_heavy") not in state.legal
    assert all(name.startswith("cnn.") for name, _ in garden.model.fitting(0))


@pytest.mark.parametrize(
    ("seed", "stage"),
    [
        (lambda x, w, _: x[:, :1] * w, Stage.GERMINATED),
        (lambda x, w, _: x * w * math.inf, Stage.GERMINATED),
        (lambda x, w, _: x + 0 * w, Stage.TRAINING),
        (lambda x, w, _: x * w, Stage.BLENDING),
    ],
)
def test_g1_and_g2_hold_back_unsound_and_inert_seeds_until_the_time_limit(seed, stage):
    garden = Garden(blueprints=only(seed))
    assert garden.plant(1, "cnn.test").slots[1].stage == stage
    for _ in range(5):
        state = garden.epoch()
    assert state.slots[1].stage == (Stage.PROBATIONARY if stage == Stage.BLENDING else Stage.EMBARGOED)


def test_g3_and_g4_need_full_alpha_and_a_finite_contribution():
    garden = Garden(rules=LENIENT)
    assert garden.plant(0, "cnn.norm", wait=2).slots[0].stage == Stage.BLENDING
    slot = garden.model.slots[0]
    slot.begin_epoch()
    for contribution, stage in ((None, Stage.BLENDING), (math.nan, Stage.BLENDING), (0.0, Stage.PROBATIONARY)):
        slot.end_epoch(0.0, contribution, 1.0, 1.0)
        assert slot.state.stage == stage


def test_g5_admits_a_seed_that_helps_and_not_one_that_does_nothing():
    helped = Garden(host=core.cnn_host(1, 4, (8, 8), {"blind": [0, 1]})).plant(0, "cnn.conv_light", wait=4, batches=8)
    idle = Garden(blueprints=only(lambda x, w, _: x * w)).plant(1, "cnn.test", wait=4, batches=8)
    assert helped.slots[0].stage == idle.slots[1].stage == Stage.PROBATIONARY
    assert Action(Op.FOSSILIZE, 0) in helped.legal
    assert Action(Op.FOSSILIZE, 1) not in idle.legal


def test_checkpointed_seeds_learn_the_same():
    plain, recomputed = (Garden("transformer", checkpoint_seeds=flag, rules=LENIENT) for flag in (False, True))
    losses = [garden.plant(0, "transformer.mlp", wait=3).val_loss for garden in (plain, recomputed)]
    assert recomputed.model.slots[0].seed.recompute
    assert losses[0] == losses[1]


@pytest.mark.parametrize("size", [(14, 14), (7, 3), (2, 5)])
def test_the_fast_pool_equals_torchs(size):
    x = torch.randn(3, 8, *size).contiguous(memory_format=torch.channels_last)
    with torch.no_grad():
        assert torch.equal(core.HalvingPool()(x), nn.functional.max_pool2d(x, 2))
