import json
import math
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import Recall, parse, planting, rows, run, same, train_on, words

import bc_factored as bc
import esper_core as core
import heuristic_baseline as baselines
import iql_factored as iql
import ppo_lstm_factored as ppo
from esper_core import WAIT, Op
from esper_harness.controllers.encoding import encode, growth_spec
from esper_harness.controllers.saved_agents import Normalizer
from esper_harness.episodes.pool import Pool
from esper_harness.growth import IDENTITY_BLUEPRINTS, observe, with_onward_offers
from esper_harness.growth.describing import bend
from esper_harness.runs.learning_curve import curve_tasks
from esper_harness.runs.prepare import prepare
from esper_harness.runs.recording import read_recording
from esper_harness.runs.tuning.recipes import Option, beliefs
from esper_harness.tasks.environment import Environment
from esper_harness.tasks.presets import unsafe_in_channels_last
from esper_harness.tasks.settings import Experiment
from esper_harness.tasks.task import TASK_SETS, task_id
from esper_harness.tasks.zoo import hosts as zoo_hosts
from esper_harness.tasks.zoo.drawing import MAX_SLOTS, Zoo, is_large
from esper_harness.tasks.zoo.families import FAMILIES, ZOO_KINDS
from esper_harness.tasks.zoo.problems import Problem

pytestmark = pytest.mark.usefixtures("brief_zoo")
SHORT = "--env-id zoo --epochs 3 --num-envs 4 --eval-episodes 2 --no-cuda"
TOGETHER = with_onward_offers(IDENTITY_BLUEPRINTS)


def setup(*flags, blueprints=None):
    return prepare(parse(Experiment, words(SHORT, *flags)), blueprints)


def is_small(task):
    return not is_large(FAMILIES[task.family], task.plan)


def tasks(task_set, count=1000):
    return [task_id(task_set, 0, n) for n in range(count)]


def begin(kind, *flags, wanted=is_small, blueprints=None):
    env = Environment(setup("--host-kinds", kind, *flags, blueprints=blueprints))
    return env, env.reset(next(n for n in tasks("tuning") if wanted(env.task.variant(n))))


def test_the_zoo_has_every_kind_and_a_wide_range_of_hosts():
    drawn = [Zoo().variant(number) for number in tasks("train", 2000)]
    assert {task.kind(0) for task in drawn} == set(ZOO_KINDS)
    assert {2, 8} <= {len(task.slots) for task in drawn} <= set(range(2, 9))
    assert Counter(task.optimizer_name for task in drawn).keys() == {"adamw", "sgd"}


def test_only_pretrained_hosts_are_deep_and_only_tasks_from_scratch_are_hard():
    drawn = [Zoo(pairs_slots=True).variant(number) for number in tasks("train")]
    deep = [task for task in drawn if task.plan.deep]
    assert {task.family for task in deep} == set(FAMILIES)
    assert {task.start for task in deep} == {"frozen", "probe", "tuned"}
    assert {task.start for task in drawn if task.problem.hard} == {"scratch"}
    assert max(len(task.slots) for task in drawn) == MAX_SLOTS


def test_on_a_deep_host_a_seed_is_a_few_thousandths_and_the_new_features_are_not_clamped():
    _, state = begin("gpt/frozen", wanted=lambda task: task.plan.deep, blueprints=TOGETHER)
    offer = planting(state, 1, "identity.bypass_low_rank").blueprint
    assert state.blueprints[offer].params[1] / state.host_params < 0.005
    seen = observe(state)
    assert seen.scalars["host_size"] == 1 and -1 < seen.scalars["large_host_size"] < 1
    assert seen.options[1][offer]["offer_size"] == -1 and -1 < seen.options[1][offer]["small_seed_size"] < 1


def test_a_transformer_gets_paired_slots_and_further_features_only_with_offers_to_plant_together():
    _, single = begin("vit/scratch")
    env, paired = begin("vit/scratch", blueprints=TOGETHER)
    assert [place.name for place in paired.places[1::2]] == [place.name for place in single.places]
    assert all(slot.site.paired for slot in env.growth.model.slots)
    names = zip(growth_spec(single, observe).features, growth_spec(paired, observe).features, strict=True)
    assert all(set(few) < set(more) for few, more in names)

    action = planting(paired, 1, "identity.adapter_onward")
    later = len(paired.slots) - 1
    assert observe(paired).options[1][action.blueprint]["offer_share_of_slots"] == later / len(paired.slots)
    grown = env.play_epoch(action)
    assert [slot["leads_group"] for slot in observe(grown).slots] == [False, True, *[False] * (later - 1)]
    assert all(part.abs().max() <= 1 for part in encode([paired, grown], observe, growth_spec(grown, observe))[:3])


def test_a_culled_group_marks_the_offer_that_planted_it():
    env, state = begin("table/scratch", blueprints=TOGETHER)
    action = planting(state, 0, "identity.mlp_onward")
    env.play_epoch(action)
    assert env.play_epoch(core.Action(Op.CULL, 0)).blueprints[action.blueprint].failure_penalty > 0


def test_no_host_is_unsafe_in_channels_last():
    plans = {Zoo().variant(number).plan for number in tasks("train", 200)}
    assert any(plan.body == "residual" and plan.width == 4 for plan in plans)
    assert not any(unsafe_in_channels_last(zoo_hosts.build(plan)) for plan in plans)


@pytest.mark.parametrize("side", [6, 7])
def test_a_residual_shortcut_is_a_strided_convolution(side):
    block, x = zoo_hosts.ResidualBlock(4, 8, 2, "none"), torch.randn(3, 4, side, side)
    shortcut = torch.nn.functional.conv2d(x, block.shortcut.weight, block.shortcut.bias, stride=2)
    expected = (block.layers(x) + shortcut).relu()
    torch.testing.assert_close(block(x.contiguous(memory_format=torch.channels_last)), expected)


def test_the_sets_of_tasks_share_no_problem_and_no_pretrained_host():
    train, tuning, test = ({Zoo().variant(n).problem.world for n in tasks(name)} for name in TASK_SETS)
    assert not (train & tuning or train & test or tuning & test)


def test_training_has_many_pretrained_hosts_and_the_other_sets_have_six_for_each_family():
    def pretrained_hosts(task_set):
        drawn = map(Zoo().variant, tasks(task_set, 2000))
        return len({task.problem.world for task in drawn if task.start != "scratch"})

    assert pretrained_hosts("train") > 300
    assert pretrained_hosts("tuning") == pretrained_hosts("test") == 6 * len(FAMILIES)


def test_prices_and_room_vary_in_training_and_are_the_flags_in_evaluation():
    made = setup("--rent 3")
    usual = core.Prices(3, 2), made.rules
    assert {(s.prices, s.rules) for name in ("tuning", "test") for s in map(made.variant, tasks(name, 50))} == {usual}
    training = [made.variant(number) for number in tasks("train", 300)]
    for price in ("rent", "compute_rent"):
        values = [getattr(s.prices, price) for s in training]
        assert 0.1 < values.count(0) / len(values) < 0.4 and len(set(values)) > 50
    assert 0.1 < np.mean([s.rules.max_growth <= 2 for s in training]) < 0.4
    assert parse(Experiment, []).make_prices() == core.Prices(2, 0)


@pytest.mark.parametrize("kind", ["images", "signals", "table", "regression", "tokens"])
def test_a_problem_repeats_itself_and_its_shift_labels_and_hardness_have_an_effect(kind):
    problem = Problem(kind, world=5)
    x, y = problem.sample(200, 1)
    assert x.shape[1:] == problem.shape.inputs and all(map(torch.equal, (x, y), problem.sample(200, 1)))
    for other in (
        problem.sample(200, 2),
        *(replace(problem, **c).sample(200, 1) for c in ({"shift": 0.5}, {"labels": 1}, {"hard": True})),
    ):
        assert not (torch.equal(x, other[0]) and torch.equal(y, other[1]))
    assert kind == "tokens" or 0.5 < x.std() < 2


@pytest.mark.parametrize("family", FAMILIES)
def test_a_seed_learns_in_each_family_and_every_feature_is_bounded(family):
    env, state = begin(f"{family}/probe", wanted=lambda task: not task.plan.deep)
    frozen = {name: value.clone() for name, value in env.host.state_dict().items() if not name.startswith("head")}
    states = [state, env.play_epoch(planting(state, 0, "identity.adapter")), env.play_epoch(WAIT)]
    assert env.growth.model.slots[0].seed.out.weight.any()
    assert all(torch.equal(value, env.host.state_dict()[name]) for name, value in frozen.items())
    assert 0 < state.trainable_share < 0.7 and not any(place.trains for place in state.places)
    obs = encode(states, observe, growth_spec(state, observe))
    assert all(part.abs().max() <= 1 for part in obs[:3])


def test_a_gpt_and_its_seeds_never_see_later_tokens():
    env, state = begin("gpt/scratch")
    state = env.play_epoch(planting(state, 0, "identity.attention"))
    env.play_epoch(planting(state, 1, "identity.conv"))
    x = env.task.validation_set[0][:4]
    changed = torch.cat([x[:, :8], x[:, 8:].flip(0)], 1)
    assert torch.allclose(env.host(x)[:, :8], env.host(changed)[:, :8], atol=1e-5)


def test_a_pretrained_host_is_cached_and_made_again_if_damaged(monkeypatch, tmp_path):
    monkeypatch.setenv("ESPER_CACHE", str(tmp_path))
    first = begin("table/frozen")[1]
    (file,) = tmp_path.glob("hosts/*.pt")
    made = file.stat().st_mtime_ns
    assert begin("table/frozen")[1] == first and file.stat().st_mtime_ns == made
    file.write_bytes(file.read_bytes()[:-100])
    assert begin("table/frozen")[1] == first


def test_the_features_do_not_depend_on_the_units_of_the_loss():
    env, state = begin("table/scratch")
    state = env.play_epoch(planting(env.play_epoch(WAIT), 0, "identity.mlp"))
    losses = {name: 100 * getattr(state, name) for name in ("train_loss", "val_loss", "start_loss")}
    scaled = replace(state, **losses, loss_history=tuple(100 * loss for loss in state.loss_history))
    assert observe(scaled).scalars == pytest.approx(observe(state).scalars)
    assert state.bends[0] != (0, 0) and set(state.bends[1:]) == {(0, 0)}


def test_a_seeds_own_offer_is_the_rent_of_keeping_it():
    env, state = begin("table/scratch", "--compute-rent 0")
    action = planting(state, 0, "identity.mlp")
    state = env.play_epoch(action)
    assert state.blueprints[action.blueprint].rent_points[0] == pytest.approx(state.rent_points)


def test_a_curve_that_keeps_its_trend_has_no_bend():
    curve = [10 * math.log(1 + epoch) for epoch in range(9)]
    assert bend(curve, 3) == pytest.approx(0)
    assert bend([*curve[:-1], curve[-1] + 4], 3) == pytest.approx(4)


def test_padding_changes_neither_the_normaliser_nor_the_agent():
    state = begin("table/scratch", wanted=lambda task: len(task.slots) == 3)[1]
    spec = growth_spec(state, observe)
    tight, padded = encode([state], observe, spec), encode([state], observe, spec, slots=8)
    assert torch.allclose(Normalizer(spec).moments(tight), Normalizer(spec).moments(padded))
    agent, critic = ppo.Agent(spec, 16), iql.Critic(spec, 16, takes_actions=False)
    agent.normalizer.update(agent.normalizer.moments(tight))
    action, outputs = torch.tensor([[planting(state, 2, "identity.mlp")]]), []
    for obs in (agent.normalizer(raw).apply(lambda x: x[None]) for raw in (tight, padded)):
        out = agent(obs, agent.initial_memory(1), torch.ones(1, 1).bool(), action)
        outputs.append(torch.cat([part.flatten() for part in (out.logprob, out.entropy, out.value, critic(obs))]))
    assert torch.allclose(*outputs, atol=1e-6)


def test_every_learner_runs_on_hosts_with_different_numbers_of_slots():
    short = f"{SHORT} --host-kinds table regression"
    run(baselines, short, "--policy random --record random.gz --record-episodes 8", tiny=False)
    assert len({len(episode.states[0].slots) for episode in read_recording(Path("random.gz"))}) > 1
    offline = "--recording random.gz --hidden-size 16 --batch-episodes 2 --total-timesteps 1"
    run(bc, short, offline, "--run-dir bc", tiny=False)
    run(iql, short, offline, "--run-dir iql", tiny=False)
    online = "--init-from iql --hidden-size 16 --group-size 2 --total-timesteps 24 --controls --run-dir ppo"
    run(ppo, short, online, tiny=False)
    assert all(row["wider_score"] and row["longer_score"] for row in rows("ppo"))
    assert [row["twin_accuracy"] for row in rows("bc")] == [row["twin_accuracy"] for row in rows("ppo")]


def test_waiting_reproduces_the_twin():
    run(baselines, SHORT, "--policy none --eval-episodes 6 --run-dir none", tiny=False)
    assert {float(row["score"]) for row in rows("none")} == {0}


def play(recipe, kind="table/scratch"):
    env, state = begin(kind, "--epochs 5", wanted=lambda task: len(task.slots) == 3, blueprints=TOGETHER)
    policy, memory, ops = baselines.Recipes({kind: recipe, "other": ""}), [{"kind": kind}], []
    while not state.done:
        (action,), memory = policy.act([state], memory)
        state, ops = env.play_epoch(action), [*ops, (Op(action.op).name, action.slot)]
    return [(epoch, *op) for epoch, op in enumerate(ops) if op[0] in ("GERMINATE", "CULL")]


@pytest.mark.parametrize(
    ("recipe", "expected"),
    [
        ("last:mlp first:adapter", [(0, "GERMINATE", 2), (1, "GERMINATE", 0)]),
        ("rest:mlp first:conv first_epoch=2", [(2, "GERMINATE", 1), (3, "GERMINATE", 2)]),
        ("late:mlp", [(0, "GERMINATE", 1), (1, "GERMINATE", 2)]),
        ("late:mlp_onward", [(0, "GERMINATE", 1)]),
        ("all:mlp_onward trial_epochs=2 min_contribution=1000", [(0, "GERMINATE", 0), (2, "CULL", 0)]),
        ("first:mlp max_rent=0.001", []),
        ("first:mlp max_rent_share=0.00001", []),
        ("first:mlp max_overfitting=0.1", []),
        ("first:mlp trial_epochs=2 min_contribution=1000", [(0, "GERMINATE", 0), (2, "CULL", 0)]),
        ("first:mlp first_epoch=1 min_bend=1000", [(1, "GERMINATE", 0), (2, "CULL", 0)]),
    ],
)
def test_a_recipe_does_what_it_says(recipe, expected):
    assert play(recipe) == expected


def test_a_plan_to_plant_together_pays_one_rent_and_needs_such_offers():
    _, state = begin("table/scratch", blueprints=TOGETHER)
    offer = state.blueprints[planting(state, 0, "identity.mlp_onward").blueprint]
    assert baselines.plan_rent("all:mlp_onward", state) == offer.rent_points[0]
    with pytest.raises(core.UserError, match="not among this task's blueprints"):
        baselines.Recipes({"other": "all:mlp_onward"}).decide(begin("table/scratch")[1], {})


def test_the_tuner_keeps_to_its_budget_and_its_result_can_be_read_back(capsys, refused):
    short = f"{SHORT} --host-kinds table/scratch --num-envs 24"
    run(baselines, short, "--tune-episodes 48 --run-dir tuned", tiny=False)
    assert 36 < int(capsys.readouterr().out.split(" episodes played")[0].split()[-1]) <= 48
    run(baselines, short, "--params-from tuned --run-dir again", tiny=False)
    assert rows("again") == rows("tuned")
    for params, cause in (({"other": "first:lora"}, "first:lora"), ({"mlp": ""}, "mlp"), ({"other": 1}, "recipe")):
        Path("tuned/params.json").write_text(json.dumps({"format_version": 1, "policy": "heuristic", "params": params}))
        assert cause in refused(baselines, short, "--params-from tuned", tiny=False)


def test_the_tuner_believes_trials_and_lets_them_tell_about_similar_hosts():
    kinds = ("cnn/probe", "cnn/tuned", "gpt/tuned")
    options = [Option(kind, plan, 1.0) for kind in kinds for plan in ("first:conv", "last:mlp")]
    trials = [(option, task, lead) for task in range(40) for option, lead in ((0, 6.0), (1, -3.0))]
    means, spreads = beliefs(options, trials)
    assert means[:2] == pytest.approx([6, -3], abs=0.4) and means[0] > means[2] > means[4] > -1
    assert spreads[0] < spreads[2] < spreads[4]
    assert beliefs(options, [])[0] == [-1] * 6


def test_the_large_gains_of_frozen_hosts_do_not_sway_the_tuner_about_others():
    options = [Option(f"cnn/{start}", "first:conv", 1.0) for start in ("frozen", "scratch")]
    trials = [(0, task, 60.0) for task in range(8)] + [(1, task, -0.8) for task in range(8, 16)]
    means, _ = beliefs(options, trials)
    assert means[0] > 40 and means[1] < 0


def test_with_data_the_zoo_trains_its_image_hosts_on_that_data():
    np.savez(
        "images.npz", x=np.random.default_rng(0).integers(256, size=(200, 9, 9), dtype=np.uint8), y=np.arange(200) % 3
    )
    run(baselines, SHORT, "--data images.npz --policy lookup --eval-episodes 4 --run-dir run", tiny=False)
    families = {row["kind"].removesuffix("/scratch") for row in rows("run")}
    assert families <= {"pixels", "cnn", "separable", "residual", "vit"} and all(row["plan"] for row in rows("run"))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--host-lr 0.1", "--host-lr does not apply"),
        ("--slots block1", "--slots does not apply"),
        ("--host-image-size 8", "--host-image-size does not apply"),
        ("--host-kinds blind", "'blind' is not in this zoo"),
        ("--max-seeds 3", "thresholds are for BLUEPRINTS"),
        ("--policy schedule", "--policy lookup"),
    ],
)
def test_flags_that_do_not_fit_the_zoo_are_refused(flags, cause, refused):
    assert cause in refused(baselines, SHORT, flags, tiny=False)
    assert not Path("runs").exists()


def test_without_a_critic_the_value_head_neither_learns_nor_counts():
    def trained(folder, *flags):
        return train_on(Recall, "--no-critic --group-size 2", *flags, folder=folder).state_dict()

    plain, idle = trained("plain"), trained("idle", "--gae-lambda 0.1 --vf-coef 9")
    still = trained("still", "--learning-rate 1e-30")
    assert same(plain, idle) and torch.equal(plain["value_head.2.weight"], still["value_head.2.weight"])
    assert not torch.allclose(plain["op_head.weight"], still["op_head.weight"])


def test_the_general_controller_brings_its_seeds_to_other_hosts():
    run(ppo, "--eval-only general --rent 0 --eval-episodes 4 --run-dir run")
    planted = [entry.split(":")[2] for row in rows("run") for entry in row["plan"].split()]
    assert planted and all(name.startswith("identity.") for name in planted)


def test_seeds_that_are_planted_together_let_episodes_share_their_training():
    assert setup(blueprints=TOGETHER).can_fork


def test_the_learning_curve_has_every_family_and_start_and_tasks_name_the_hosts_that_they_share():
    pool = Pool(setup(), 1, 0)
    parts = {part for task in curve_tasks(pool) for part in pool.kind(task).split("/")}
    assert parts == {part for kind in ZOO_KINDS for part in kind.split("/")} and len(curve_tasks(pool)) == 12
    bases = [pool.setup.task.variant(task).base() for task in tasks("test", 600)]
    assert 40 < len(set(bases) - {""}) <= 54 and 250 < bases.count("") < 350
