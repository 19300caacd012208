import shutil
from types import SimpleNamespace

import pytest
from helpers import TINY, TINY_PPO, curve, events, finish, rows, run, same, start, weights

import bc_factored as bc
import branching_factored as branching
import heuristic_baseline as baselines
import iql_factored as iql
import ppo_lstm_factored as ppo
from esper_harness.episodes.episode_log import layout
from esper_harness.episodes.pool import Pool
from esper_harness.runs import learning_curve
from esper_harness.runs.learning_curve import LearningCurve
from esper_harness.runs.run import Run
from esper_harness.tasks.task import set_of

WARM = "--init-from shapes --hidden-size 64 --learning-rate 0.03 --epochs 4"


@pytest.fixture(autouse=True)
def few_tasks(monkeypatch):
    monkeypatch.setattr(learning_curve, "MOST_TASKS", 3)


def points(folder):
    return [(point.step, point.value) for point in events(folder).Scalars("eval/score")]


def test_it_starts_before_the_first_update_and_changes_nothing_in_training(capsys):
    run(ppo, WARM, "--run-dir without")
    run(ppo, WARM, "--run-dir with --eval-every 1")
    assert f"eval/score {points('with')[-1][1]:+.1f}" in capsys.readouterr().out
    finish(start("-m ppo_lstm_factored", TINY, TINY_PPO, WARM, "--run-dir workers --eval-every 1 --num-workers 2"))
    assert "eval/score" not in events("without").Tags()["scalars"]
    assert [step for step, _ in points("with")] == [step for step, _ in points("workers")] == [0, 16, 32]
    for folder in ("with", "workers"):
        assert same(weights(folder), weights("without")) and rows(folder) == rows("without")
    assert next(iter(layout().values())) == {"score on the same tuning tasks": ["Multiline", ["eval/score"]]}


def test_its_ends_are_the_levels_of_the_first_and_the_last_controller_and_the_twins_level_is_zero():
    run(ppo, WARM, "--run-dir trained --eval-every 1")
    run(ppo, "--eval-only shapes --run-dir first --eval-every 1")
    run(ppo, "--eval-only trained --run-dir last --eval-every 1")
    run(baselines, "--policy none --eval-episodes 0 --run-dir twin --eval-every 1")
    first, *_, last = curve("trained", "eval/score")
    assert first != last
    assert points("first") == [(0, first), (32, first)] and points("last") == [(0, last), (32, last)]
    assert points("twin") == [(0, 0), (7680, 0)]


def test_it_has_tuning_tasks_of_its_own_and_plays_none_again_that_would_go_as_before(monkeypatch):
    played, play = [], Pool.play
    monkeypatch.setattr(Pool, "play", lambda self, agent, tasks: played.append(tasks) or play(self, agent, tasks))
    run(ppo, WARM, "--learning-rate 1e-30 --run-dir run --eval-every 1 --eval-split tuning --update-epochs 1")
    *for_curve, final = played
    assert len(points("run")) == 3 and sum(map(len, for_curve)) < 9
    assert {set_of(task) for task in for_curve[0]} == {"tuning"} and not set(for_curve[0]) & set(final)


def test_it_survives_a_resume(monkeypatch, refused):
    flags = WARM, "--total-timesteps 64 --eval-every 1 --eval-episodes 0"
    run(ppo, *flags, "--run-dir whole")
    save = Run.save

    def interrupted(self, content):
        if self.step == 48:
            raise KeyboardInterrupt
        save(self, content)

    with monkeypatch.context() as patch:
        patch.setattr(Run, "save", interrupted)
        refused(ppo, *flags, "--run-dir cut", status=130)
    run(ppo, "--resume cut", tiny=False)
    assert points("cut") == points("whole") and len(points("cut")) == 5


@pytest.mark.parametrize(("updates", "count"), [(24, 8), (500, 8), (4, 4), (1, 2)])
def test_by_default_it_has_up_to_eight_points_within_its_share_of_the_episodes(monkeypatch, updates, count):
    monkeypatch.setattr(learning_curve, "MOST_TASKS", 12)
    fake_run = SimpleNamespace(args=ppo.Args(), curve_point=None)
    pool = SimpleNamespace(tasks=range(12), final_tasks=200)
    steps = []
    for update in range(updates + 1):
        fake_run.step = 384 * update
        if LearningCurve(fake_run, pool).is_due(update, 384 * updates):
            fake_run.curve_point = fake_run.step, 0.0
            steps.append(fake_run.step)
    assert (steps[0], steps[-1], len(steps)) == (0, 384 * updates, count)


def test_the_offline_learners_log_it():
    run(baselines, "--policy random --eval-episodes 0 --record teacher.gz --record-episodes 4")
    for script in (bc, iql):
        flags = "--recording teacher.gz --hidden-size 8 --batch-episodes 1 --total-timesteps 200 --eval-every 1"
        run(script, flags, "--run-dir run")
        assert [step for step, _ in points("run")] == [0, 100, 200]
        shutil.rmtree("run")


def test_branching_logs_its_teachers_rule_and_then_its_clone(brief_zoo, monkeypatch):
    monkeypatch.setattr(branching, "FIT_STEPS", 5)
    small = "--env-id zoo --host-kinds table/scratch --epochs 4 --num-envs 6 --eval-episodes 1 --eval-every 1 --no-cuda"
    flags = "--hidden-size 16 --branches 3 --episodes 9 --exploration 3 --clone-states 40 --clone-steps 3"
    run(branching, small, flags, "--run-dir run", tiny=False)
    run(ppo, small, "--eval-only run --run-dir clone", tiny=False)
    assert len(points("run")) > 2 and points("run")[0] == (0, 0)
    assert points("run")[-1][1] == points("clone")[0][1]
