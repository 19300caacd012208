import json
import random
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from helpers import Garden, environment, growth_lines, parasitised, rows, run

import heuristic_baseline as baselines
from esper_core import DISTORTIONS, WAIT, Action, Op
from esper_harness.growth.observe_blended import observe
from heuristic_baseline import Heuristic, Lookup, Thresholds


def test_the_heuristic_fossilizes_seeds_in_real_episodes_and_beats_random():
    flags = "--eval-episodes 3 --host-val-size 128 --host-kinds blind --no-cuda --run-dir"
    run(baselines, flags, "heuristic", tiny=False)
    assert sum(line["event"] == "fossilized" for line in growth_lines("heuristic")) >= 2
    run(baselines, flags, "random --policy random", tiny=False)
    heuristic, chance = (sum(float(row["score"]) for row in rows(name)) for name in ("heuristic", "random"))
    assert heuristic > max(chance, 0)


@pytest.mark.parametrize("fault", ["faint", "loud", "offset", "blind", "thin"])
def test_the_rules_find_each_fault_from_measurements_alone(fault):
    env = environment("--host-kinds", fault, "--host-val-size 64 --epochs 8")
    for task in range(0, 60, 10):
        state, blocks = env.reset(task), env.task.draw(task)[1][fault]
        found = [i for i in range(3) if Lookup.kind(state, i) == fault]
        assert found == blocks
        assert Heuristic().decide(state, {}) == WAIT
        action = Heuristic(Thresholds(wait_for_stabilisation=False, plateau_epochs=0)).decide(state, {})
        if fault != "thin":
            remedy = "cnn.conv_light" if fault == "blind" else "cnn.norm"
            assert (action.slot, state.blueprints[action.blueprint].name) == (blocks[0], remedy)
        if fault in ("faint", "loud", "offset"):  # the table, too, treats a badly scaled place first
            first = Lookup(baselines.lookup_space(state).starts[0]).decide(state, {})
            assert first == action
        seen = observe(state)
        assert all(-1 <= x <= 1 for part in (seen.scalars, *seen.slots, *seen.options[0]) for x in part.values())


def test_the_rules_blame_the_badly_scaled_block_and_no_other():
    env = environment("--host-val-size 64")
    for task in range(0, 1500, 10):
        state, faults = env.reset(task), env.task.draw(task)[1]
        found = {i: kind for i in range(3) if (kind := Lookup.kind(state, i).removeprefix("blind_")) in DISTORTIONS}
        assert found == {faults[fault][0]: fault for fault in DISTORTIONS if fault in faults}


def test_the_heuristic_culls_ransomware_and_avoids_a_blueprint_that_failed():
    assert Heuristic().decide(parasitised(), {}) == Action(Op.CULL, 1)
    state, eager = Garden().grower.state, Heuristic(Thresholds(wait_for_stabilisation=False, plateau_epochs=0))
    first = eager.decide(state, {}).blueprint
    failed = tuple(replace(b, failure_penalty=float(i == first)) for i, b in enumerate(state.blueprints))
    second = eager.decide(replace(state, blueprints=failed), {})
    assert second.op == Op.GERMINATE and second.blueprint != first


def test_a_schedule_plants_as_told_and_can_replay_a_runs_commonest_plan():
    plan = "0:block2:cnn.depthwise:gated 2:block1:cnn.norm:sigmoid"
    run(baselines, "--policy schedule --run-dir given --plan", plan)
    run(baselines, "--policy schedule --run-dir replayed --plan-from given")
    assert [row["plan"] for row in rows("given")] == [plan] * 2
    assert rows("replayed") == rows("given")


@pytest.mark.parametrize("policy", ["heuristic", "schedule"])
def test_tuned_parameters_are_saved_and_reusable(policy):
    run(baselines, "--epochs 2 --tune-episodes 48 --run-dir tuned --policy", policy)
    run(baselines, "--epochs 2 --params-from tuned --run-dir reused --policy", policy)
    assert rows("reused") == rows("tuned")
    assert json.loads(Path("tuned/params.json").read_text())["policy"] == policy


def test_the_tuner_finds_a_known_optimum_through_noise_on_training_tasks_within_its_budget():
    best, played = {"a": 3, "b": 0, "c": 2, "d": 1}, []

    def play(lineup, tasks):
        played.extend(tasks)
        luck = [
            random.Random(task).gauss(0, 20) + random.Random(len(played) + i).gauss(0, 1)
            for i, task in enumerate(tasks)
        ]
        scores = [-3 * sum(policy[key] != value for key, value in best.items()) for policy in lineup.policies]
        return [SimpleNamespace(validation_score=a + b) for a, b in zip(scores, luck, strict=True)]

    space = baselines.Space(baselines.Policy, [dict.fromkeys(best, 0)], lambda rng, key, value: rng.randrange(4))
    logs = SimpleNamespace(checkpoint=None, save=lambda content: None, progress=lambda *arguments: None)
    assert baselines.RaceTuner(space, 600, 1, logs, SimpleNamespace(num_envs=24, play=play)).tune() == best
    assert 500 < len(played) <= 600 and {task % 10 for task in played} == {0}
