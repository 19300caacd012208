import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import rows, run

import compare_runs
import heuristic_baseline as baselines
import ppo_lstm_factored as ppo
from esper_harness.base.stats import estimate, needed_to_settle


def test_an_edit_of_the_script_makes_another_group_and_is_shown_and_a_comment_does_not(capsys):
    for seed in (1, 2, 3):
        run(ppo, f"--seed {seed} --run-dir {seed}")
    for seed, new in ((2, "MASKED_LOGIT = -1e4  # a remark\n#"), (3, "MASKED_LOGIT = -2e4")):
        kept = Path(f"{seed}/ppo_lstm_factored.py")
        kept.write_text(kept.read_text().replace("MASKED_LOGIT = -1e4", new))
    run(ppo, "--gamma 0.5 --run-dir 4")
    run(compare_runs, "1 2 3 4 --reference gamma=0.5", tiny=False)
    table = [row for row in rows(".", "comparison.csv") if row["kind"] == "all"]
    assert sorted(row["seeds"] for row in table) == ["1", "1", "2"]
    changes = "  --gamma 1.0, not 0.5\n  in the script:\n    - MASKED_LOGIT = -10000.0\n    + MASKED_LOGIT = -20000.0\n"
    assert changes + "Its score differs by " in capsys.readouterr().out


def test_a_controller_that_was_only_evaluated_is_not_labelled_by_the_flags_of_training():
    run(ppo, "--run-dir trained")
    run(ppo, "--eval-only shapes --run-dir shipped")
    run(compare_runs, "trained shipped", tiny=False)
    labels = {row["group"] for row in rows(".", "comparison.csv")}
    assert labels == {"ppo_lstm_factored", "ppo_lstm_factored eval_only=shapes"}


def test_a_run_with_no_final_evaluation_shows_its_curve_beside_the_others(monkeypatch, capsys):
    monkeypatch.setattr("esper_harness.runs.learning_curve.MOST_TASKS", 2)
    run(baselines, "--eval-episodes 0 --eval-every 1 --exp-name heuristic --run-dir level")
    run(ppo, "--eval-every 1 --run-dir learner")
    shutil.copytree("learner", "unfinished", ignore=shutil.ignore_patterns("eval.csv"))
    figures = []
    monkeypatch.setattr(compare_runs.plots, "png", lambda figure: figures.append(figure) or b"")
    run(compare_runs, "level learner unfinished", tiny=False)
    assert capsys.readouterr().err == "warning: left out unfinished, which has not been evaluated\n"
    (axes,) = figures[0].axes
    assert axes.get_legend_handles_labels()[1] == ["ppo_lstm_factored", "heuristic (curve only)"]
    drawn = [line for line in axes.lines if len(line.get_xdata())]
    assert list(drawn[0].get_xdata()) == [0, 16, 32] and drawn[1].get_linestyle() == "--"


@pytest.mark.parametrize(("kinds", "printed"), [(3, 4), (36, 1)])
def test_many_kinds_of_host_are_left_to_the_csv_file(kinds, printed):
    numbers = dict.fromkeys(("score", "accuracy", "final_params", "train_flops", "inference_flops"), 1.0)
    tasks = [{"kind": f"kind{number}"} | numbers for number in range(kinds)]
    table = compare_runs.summarise({"a": [compare_runs.Result(Path(), {"args": {"seed": 1}}, tasks, {})]}, "a")
    assert len(table) == kinds + 1 and compare_runs.to_text(table, "a").count(" hosts, ") == printed


def test_the_timeline_is_of_a_task_in_which_something_was_planted():
    Path("timelines.json").write_text("[0, 1, 2]")
    tasks = [{"score": 0, "plan": ""}, {"score": 0, "plan": ""}, {"score": 5, "plan": "0:block1:cnn.norm:linear"}]
    assert compare_runs.read_timelines({"best": [compare_runs.Result(Path(), {}, tasks, {})]}) == {"best": 2}


def verdict(ours, theirs, trained=True):
    def members(scores):
        folder = Path("trained" if trained else "fixed")
        return [compare_runs.Result(folder, {}, [{"score": x} for x in seed], {}) for seed in scores]

    Path("trained").mkdir(exist_ok=True)
    Path("trained/checkpoint.pt").touch()
    return compare_runs.verdict(members(ours), members(theirs), np.ones(ours.shape[1], bool), estimate(ours, theirs))


def test_a_verdict_says_whether_a_difference_is_noise_and_what_would_settle_it():
    noise, zeros = np.tile([1.0, -1.0], (3, 50)), np.zeros((3, 100))
    assert verdict(noise + 1, zeros) == "beyond the noise"
    assert verdict(noise[:1] + 1, zeros) == "beyond the tasks' noise; confirm it with 3 seeds"
    assert verdict(noise[:1] + 1, zeros[:1], trained=False) == "beyond the noise"
    assert verdict(noise + 0.1, zeros) == "within the noise; about 792 tasks and 3 seeds would settle it"  # 28^2 / .99
    assert verdict(noise + 0.001, zeros) == verdict(noise, zeros) == "within the noise, and too small to settle"
    assert verdict(noise, noise) == "no difference on any task"


def test_the_seeds_and_tasks_that_are_asked_for_show_the_difference_about_four_times_in_five():
    rng = np.random.default_rng(0)

    def draw(seeds, tasks):
        effects = rng.normal(0, 1, (2, seeds, 1)) + rng.normal(0, 3, (2, 1, tasks))
        return effects + rng.normal(0, 1, (2, seeds, tasks))

    ours, theirs = draw(200, 2000)
    seeds, tasks = needed_to_settle(ours - ours.mean() + 1, theirs - theirs.mean())
    differences = np.array([1 + np.subtract(*draw(seeds, tasks)).mean() for _ in range(400)])
    assert (differences > 1.96 * differences.std()).mean() == pytest.approx(0.8, abs=0.08)


def test_runs_from_an_edited_harness_are_not_pooled():
    for seed in (1, 2):
        run(baselines, f"--policy none --seed {seed} --run-dir {seed}")
    record = json.loads(Path("2/args.json").read_text())
    Path("2/args.json").write_text(json.dumps(record | {"harness": "edited"}))
    run(compare_runs, "1 2", tiny=False)
    assert [row["seeds"] for row in rows(".", "comparison.csv") if row["kind"] == "all"] == ["1", "1"]
