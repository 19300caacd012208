import math
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from helpers import curve, parse, planting, run, same, weights, words

import branching_factored as branching
import ppo_lstm_factored as ppo
from esper_core import WAIT, Action, Op
from esper_harness.controllers.encoding import encode, growth_spec
from esper_harness.episodes.pool import Pool
from esper_harness.growth import IDENTITY_BLUEPRINTS, charging_thrift, observe, with_onward_offers
from esper_harness.runs.prepare import prepare
from esper_harness.tasks.environment import Environment
from esper_harness.tasks.settings import Experiment
from esper_harness.tasks.task import task_id

pytestmark = pytest.mark.usefixtures("brief_zoo")
ZOO = "--env-id zoo --host-kinds table/scratch table/frozen --epochs 8 --no-cuda"
TASK = task_id("tuning", 0, 0)


def setup(*flags):
    return prepare(parse(Experiment, words(ZOO, *flags)), with_onward_offers(IDENTITY_BLUEPRINTS))


def play(choose, *flags):
    env = Environment(setup(*flags))
    states = [env.reset(TASK)]
    while not states[-1].done:
        states.append(env.play_epoch(choose(states[-1])))
    return states


def plant_once(state, otherwise=WAIT):
    return planting(state, 0, "identity.mlp") if state.epoch == 1 else otherwise


def explored(tasks=3, branches=5):
    pool = Pool(setup(), tasks * branches, 0)
    spec = growth_spec(pool.sample_state, observe)
    explorer = branching.Explorer(branching.Teacher(spec, {}, 1.0), tasks, noise=3.0)
    return spec, pool.play(explorer, [task_id("tuning", 0, n) for n in range(tasks)] * branches)


def test_every_explored_episode_has_a_partner_that_lacks_only_its_last_move():
    spec, episodes = explored()
    different = {(episode.task, branching.moves(episode)): episode for episode in episodes}
    assert max(len(moves) for _, moves in different) > 1
    expected = []
    for (task, moves), episode in different.items():
        if moves:
            (epoch, action), partner = moves[-1], different[task, moves[:-1]]
            assert episode.states[: epoch + 1] == partner.states[: epoch + 1]
            if action.op == Op.GERMINATE:
                rent = episode.states[epoch].blueprints[action.blueprint].rent_points[action.slot]
                expected.append(max(episode.validation_score - partner.validation_score + rent, -10))
    data = list(branching.examples(spec, list(different.values())))
    assert [example.gain for op, example in data if op == Op.GERMINATE] == pytest.approx(expected, abs=1e-4)


def test_settling_makes_fossils_and_changes_no_result():
    waited = play(plant_once, "--host-kinds table/frozen", "min_contribution_points=-100")
    settled = play(
        lambda state: plant_once(state, branching.settle(state)),
        "--host-kinds table/frozen",
        "min_contribution_points=-100",
    )
    assert "FOSSILIZED" in {state.slots[0].stage.name for state in settled}
    assert [state.val_loss for state in waited] == [state.val_loss for state in settled]


def test_the_priced_features_are_those_that_change_with_the_prices_and_the_room():
    usual, other = (play(plant_once, flags)[2] for flags in ("", "--rent 6 --compute-rent 1 --max-growth 4"))
    spec = growth_spec(usual, observe)
    obs = encode([usual, other], observe, spec)
    changed = set()
    for names, (ours, theirs) in zip(spec.features, obs[:3], strict=True):
        changed |= {name for i, name in enumerate(names) if not torch.equal(ours[..., i], theirs[..., i])}
    priced = {name for names in spec.features for name in names if (name in branching.PRICED_FEATURES)}
    assert changed == priced - {"conv_rent"}  # a table's host is offered no convolution


def test_a_repriced_state_looks_like_one_that_was_played_at_those_prices():
    usual, other = play(plant_once)[3], play(plant_once, "--rent 6 --compute-rent 1")[3]
    spec = growth_spec(usual, observe)
    seen = [encode([state], observe, spec) for state in (branching.repriced(usual, 3, 0.5), other, usual)]
    assert all(torch.allclose(ours, theirs, atol=1e-5) for ours, theirs in zip(seen[0][:3], seen[1][:3], strict=True))
    choice = torch.tensor([[0, Op.GERMINATE, 1, 2]])
    assert torch.equal(*(branching.gain_inputs(spec, obs, choice) for obs in seen[1:]))


def test_the_teacher_plants_the_seed_that_gains_while_its_rent_is_lower():
    state = replace(play(lambda state: WAIT)[1], val_accuracy=40.0)
    spec, good = growth_spec(state, observe), planting(state, 1, "identity.adapter")
    choices = branching.rents(state, len(state.slots))[None].isfinite().nonzero()
    inputs, data = branching.gain_inputs(spec, encode([state], observe, spec), choices), []
    for row, choice in zip(inputs, choices.tolist(), strict=True):
        gain = 8.0 if choice[1:] == list(good[:3]) else 0.0
        data += [branching.Example(row[None], gain, 1.0, task) for task in range(8)]
    teacher = branching.Teacher(spec, {Op.GERMINATE: data}, 0.01)
    rent = state.blueprints[good.blueprint].rent_points[good.slot]
    for points, expected in ((4, good), (12, WAIT)):
        priced = branching.repriced(state, points / rent, points / rent)
        costs = branching.rents(priced, len(state.slots))[None]
        lessons = branching.Lessons(encode([priced], observe, spec), costs, torch.tensor([WAIT]))
        assert branching.advise(teacher, lessons, branching.Args())[0].tolist() == [list(expected)]


def test_a_teacher_that_ignores_sizes_cannot_tell_two_hosts_apart_by_them(monkeypatch):
    monkeypatch.setattr(branching, "FIT_STEPS", 60)
    small = play(lambda state: WAIT)[1]
    spec, slots = growth_spec(small, observe), len(small.slots)
    assert set(branching.SIZE_FEATURES) <= {name for names in spec.features for name in names}
    places = tuple(replace(place, block_params=100 * place.block_params) for place in small.places)
    large = replace(small, host_params=100 * small.host_params, places=places)
    obs = encode([small, large], observe, spec)
    for host in range(2):  # a block's density is no size, but here it would give the host away
        obs.slots[host, :, spec.features[1].index("block_density")] = 0
    action = planting(small, 0, "identity.adapter")[:3]
    inputs = branching.gain_inputs(spec, obs, torch.tensor([[0, *action], [1, *action]]))
    data = [branching.Example(inputs[task % 2, None], 8.0 * (task % 2), 1.0, task) for task in range(40)]

    def lead_of_the_large_host(ignored):
        teacher = branching.Teacher(spec, {Op.GERMINATE: data}, 0.01, ignored_features=ignored)
        gains = teacher.beliefs(obs, branching.rents(small, slots).expand(2, -1, -1, -1)).mean(0)
        return float(gains[1, *action] - gains[0, *action])

    assert lead_of_the_large_host(()) > 6
    assert lead_of_the_large_host(branching.SIZE_FEATURES) == pytest.approx(0, abs=1e-4)


def test_only_a_frozen_host_is_grown_before_its_first_epoch_and_only_a_young_seed_is_culled():
    def epochs_with(op, states):
        return [s.epoch for s in states[:-1] if branching.rents(s, len(s.slots))[op].min() < math.inf]

    scratch, frozen = (play(plant_once, f"--host-kinds table/{start}") for start in ("scratch", "frozen"))
    assert epochs_with(Op.GERMINATE, scratch) == [1, 2, 3, 4] and epochs_with(Op.GERMINATE, frozen) == [0, 1, 2, 3, 4]
    assert epochs_with(Op.CULL, scratch) == [2, 3]


def test_a_group_is_culled_through_its_first_slot_and_the_last_slot_is_offered_each_seed_once():
    states = play(lambda state: planting(state, 0, "identity.mlp_onward") if state.epoch == 1 else WAIT)
    slots = len(states[0].slots)
    assert branching.rents(states[2], slots)[Op.CULL].isfinite().nonzero().tolist() == [[0, 0]]
    offered = branching.rents(states[1], slots)[Op.GERMINATE].isfinite()
    onward = torch.tensor([offer.onward for offer in states[1].blueprints])
    assert offered[0, onward].any() and offered[-1].any() and not offered[-1, onward].any()


def plant_together(state):
    return planting(state, 0, "identity.mlp_onward") if state.epoch == 1 else WAIT


def test_thrift_charges_for_size_and_flops_where_the_prices_do_not_and_the_agent_sees_that():
    before, after = play(plant_together, "--rent 0 --compute-rent 0")[1:3]
    slots = len(before.slots)
    large, small = (planting(before, 0, f"identity.{name}") for name in ("mlp_onward", "low_rank"))
    offer, asked = before.blueprints[large.blueprint], branching.seen_rents(before, slots)
    assert branching.rents(before, slots)[large[:3]] == 0 < asked[small[:3]]
    expected = math.log2(1 + offer.params[0] / slots / 4000) ** 2 / 2 + math.log2(1 + offer.flops_share[0])
    assert asked[large[:3]] == pytest.approx(expected)
    assert observe(before).options[0][large.blueprint]["offer_rent"] == pytest.approx(math.tanh(expected / 6))
    assert observe(before).options[0][large.blueprint]["large_offer_rent"] == pytest.approx(expected / 30)
    assert branching.seen_rents(after, slots)[Op.CULL, 0, 0] == pytest.approx(-expected)


def test_thrift_leaves_higher_rents_alone_and_a_high_price_for_size_does_not_make_flops_free():
    dear, free_flops = (play(plant_together, f"--rent 500 --compute-rent {price}")[1] for price in (50, 0))
    slots, action = len(dear.slots), plant_together(dear)
    torch.testing.assert_close(branching.seen_rents(dear, slots), branching.rents(dear, slots))
    added = (branching.seen_rents(free_flops, slots) - branching.rents(free_flops, slots))[action[:3]]
    assert added == pytest.approx(math.log2(1 + dear.blueprints[action.blueprint].flops_share[0]), abs=1e-3)


def test_thrift_charges_more_for_planting_beside_a_group_in_a_frozen_host_but_not_for_keeping_the_group():
    def surcharges(planted):
        state = play(lambda state: planting(state, 1, planted) if state.epoch == 1 else WAIT, "--max-growth 100")[2]
        frozen, whole = (branching.seen_rents(replace(state, trainable_share=x), len(state.slots)) for x in (0.01, 1))
        return [set((frozen - whole)[op][whole[op].isfinite()].round().tolist()) for op in (Op.GERMINATE, Op.CULL)]

    assert surcharges("identity.low_rank_onward") == [{3}, {0}]
    assert surcharges("identity.low_rank") == [{0}, {0}]


def test_a_planting_pays_the_part_of_thrift_that_its_rent_lacks_and_only_where_it_is_told_thrift():
    before, after = play(plant_together, "--rent 0.1 --compute-rent 0.1")[1:3]
    slots, action = len(before.slots), plant_together(before)
    lacking = float((branching.seen_rents(before, slots) - branching.rents(before, slots))[action[:3]])
    reward = charging_thrift(lambda *step: {"rent": -1.0}, 0.1)
    assert lacking > 0.1 and reward(before, action, after) == pytest.approx({"rent": -1, "thrift": -lacking / 10})
    singles = replace(before, seed_set="identity")
    assert reward(before, WAIT, after) == reward(singles, planting(singles, 0, "identity.mlp"), after) == {"rent": -1}


def test_ppo_from_general_is_charged_thrift():
    flags = "--init-from general --rent 0 --compute-rent 0 --num-envs 8 --total-timesteps 64 --eval-episodes 0"
    run(ppo, ZOO, flags, "--host-kinds table/frozen --eval-every 0 --num-workers 0 --run-dir run", tiny=False)
    assert max(curve("run", "reward/thrift")) < 0


def test_a_seed_that_earns_its_rent_in_a_frozen_host_is_kept_with_no_trial():
    state = play(plant_once)[2]

    def advice(trainable_share, contribution):
        seed = replace(state.slots[0], contribution_points=contribution)
        changes = {"slots": (seed, *state.slots[1:]), "legal": (WAIT, Action(Op.FOSSILIZE, 0))}
        return branching.settle_soon(replace(state, trainable_share=trainable_share, **changes)).op

    assert (advice(0.01, 50.0), advice(0.01, 0.0), advice(1.0, 50.0)) == (Op.FOSSILIZE, Op.WAIT, Op.WAIT)


def test_a_plantings_gain_is_predicted_in_units_of_the_headroom():
    state = play(plant_once)[1]
    spec = growth_spec(state, observe)
    obs = encode([replace(state, val_accuracy=accuracy) for accuracy in (40, 97, -300)], observe, spec)
    choices = [[0, Op.GERMINATE, 0, 0], [1, Op.GERMINATE, 0, 0], [2, Op.GERMINATE, 0, 0], [1, Op.CULL, 0, 0]]
    units = branching.gain_inputs(spec, obs, torch.tensor(choices))[:, -1]
    assert units.tolist() == pytest.approx([1, 3 / 60, 100 / 60, 1], rel=1e-4)


def test_the_regression_minds_a_wrong_lead_within_a_task_more_than_an_error_that_the_task_shares():
    tasks, weights = torch.tensor([0, 0, 1, 1]), torch.ones(4)
    errors = branching.without_task_luck(torch.tensor([[1.0, 1.0, 1.0, -1.0]]), tasks, weights)[0].square()
    assert errors[2:].sum() / errors[:2].sum() == pytest.approx(1 + 2 * branching.TASK_LUCK)


def test_the_memory_is_silent_at_first_and_can_learn():
    states = play(plant_once)
    spec = growth_spec(states[0], observe)
    obs, starts = encode(states, observe, spec).apply(lambda x: x[:, None]), torch.zeros(len(states), 1).bool()
    plain = branching.Agent(spec, 16, lstm_layers=0)
    recurrent = branching.with_silent_memory(plain)
    ours, theirs = (agent(obs, agent.initial_memory(1), starts) for agent in (recurrent, plain))
    assert torch.equal(ours.logprob, theirs.logprob)
    ours.logprob.sum().backward()
    assert recurrent.lstm[0].weight_ih.grad.any()


def test_a_resumed_run_ends_with_the_same_controller_and_ppo_starts_from_it(monkeypatch):
    monkeypatch.setattr(branching, "FIT_STEPS", 5)
    small = f"{ZOO} --epochs 4 --num-envs 6 --hidden-size 16 --eval-episodes 1 --eval-every 0"
    flags = f"{small} --branches 3 --episodes 9 --exploration 3 --clone-states 40 --clone-steps 3 --resume auto"
    run(branching, flags, "--run-dir whole", tiny=False)
    shutil.copytree("whole", "cut")
    *earlier, last = sorted(Path("cut/branches").iterdir())
    last.unlink()
    run(branching, flags, "--run-dir cut", tiny=False)
    assert earlier and last.exists() and same(weights("cut"), weights("whole"))
    still = "--group-size 3 --num-minibatches 2 --total-timesteps 24 --learning-rate 1e-30"
    run(ppo, small, still, "--init-from whole --run-dir ppo", tiny=False)
    assert torch.equal(weights("ppo")["slot_encoder.0.weight"], weights("whole")["slot_encoder.0.weight"])
