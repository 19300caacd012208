import os
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import curve, environment, events, rows, run
from PIL import Image

import compare_runs
import heuristic_baseline as baselines
import ppo_lstm_factored as ppo
from esper_harness import load_grown
from esper_harness.tasks.data.dataset import Data
from esper_harness.tasks.task import task_id

SCORES = {"score", "proven_score", "scratch_score", "wider_score", "longer_score"}
PLAN = "--policy schedule --plan 0:block1:cnn.conv_light:linear --host-kinds healthy"


def numbers(folder):
    return [{k: float(v) for k, v in row.items() if k not in ("kind", "plan")} for row in rows(folder)]


def test_waiting_reproduces_the_twin_and_every_control():
    run(baselines, "--policy none --controls --eval-episodes 4 --run-dir run")
    assert {value for row in numbers("run") for name, value in row.items() if name in SCORES} == {0}
    assert numbers("run")[0].keys() >= SCORES
    assert [point.step for point in events("run").Scalars("charts/validation_score")] == [0, 7680]


def test_the_score_rent_and_flops_match_hand_computed_values(whole_shapes):
    run(baselines, PLAN, "--controls --rent 3 --run-dir run")
    row = numbers("run")[0]
    host_flops, seed_flops = 2 * 9 * (196 * 8 + 49 * 8 * 16 + 9 * 16 * 32) + 2 * 320, 2 * 9 * 49 * 64
    assert (row["host_params"], row["final_params"]) == (6274, 6274 + 576 + 16)
    assert row["score"] == pytest.approx(row["accuracy"] - row["twin_accuracy"] - 3 * np.log2(6866 / 6274), abs=1e-5)
    twin_flops = 64 * (3 * host_flops - 2 * 9 * 196 * 8)  # the pixels need no gradient
    assert (row["inference_flops"], row["twin_train_flops"]) == (host_flops + seed_flops, twin_flops)
    assert row["train_flops"] == twin_flops + 16 * seed_flops * (2 + 3 * 3)  # nor does an incubating seed's input
    assert np.mean([v for k, v in row.items() if k.startswith("accuracy_")]) == pytest.approx(row["accuracy"])
    assert len({row[name] for name in SCORES}) == 5
    assert curve("run", "final/score") == pytest.approx([np.mean([r["score"] for r in numbers("run")])], abs=1e-4)


def test_the_wider_control_has_the_grown_models_size():
    wider = environment("--host-kinds healthy").task.widened(0, 12_000)
    assert sum(p.numel() for p in wider.build_host(0).parameters()) == pytest.approx(12_000, rel=0.05)


def test_task_sets_never_overlap_and_tuning_never_reads_the_test_split(monkeypatch):
    tasks = [task_id(name, seed, n) for name in ("train", "tuning", "test") for seed in range(3) for n in range(50)]
    assert len(set(tasks)) == len(tasks)
    read, real = set(), Data.batches
    monkeypatch.setattr(Data, "batches", lambda self, split, *rest: read.add(split) or real(self, split, *rest))
    run(ppo, "--eval-split tuning --controls --export model.pt2 --eval-every 2")
    assert read == {"train", "val"}


def test_compare_runs_groups_by_settings_pairs_tasks_and_draws(capsys, refused):
    for name, flags in {"a": "random --seed 1", "b": "random --seed 2", "c": "none"}.items():
        run(baselines, "--eval-episodes 4 --run-dir", name, "--policy", flags)
    run(ppo, "--eval-episodes 4 --run-dir d")
    run(baselines, "--eval-episodes 0 --run-dir unfinished")
    run(compare_runs, "a b c d unfinished --reference none", tiny=False)
    assert "left out unfinished" in capsys.readouterr().err
    table = {row["group"]: row for row in rows(".", "comparison.csv") if row["kind"] == "all"}
    assert table.keys() == {"heuristic_baseline policy=random", "heuristic_baseline policy=none", "ppo_lstm_factored"}
    random = table["heuristic_baseline policy=random"]
    assert random["seeds"] == "2" and float(random["difference_low"]) < float(random["difference_high"])
    mean = np.mean([row["score"] for row in numbers("a") + numbers("b")])
    assert float(random["difference"]) == pytest.approx(mean, abs=1e-4)
    assert {row["kind"] for row in rows(".", "comparison.csv")} == {"all", *(row["kind"] for row in rows("a"))}
    assert Path("comparison.png").read_bytes().startswith(b"\x89PNG")
    for name, flags, cause in (("e", "--eval-seed 1", "--eval-seed"), ("f", "--rent 1", "differ in rent")):
        run(baselines, "--eval-episodes 4 --policy none --run-dir", name, flags)
        assert cause in refused(compare_runs, "a", name, tiny=False)


def test_a_control_is_paired_with_the_seeds_that_ran_it():
    run(baselines, PLAN, "--explore 0.5 --exp-name noisy --controls --run-dir b")
    run(baselines, PLAN, "--explore 0.5 --exp-name noisy --seed 2 --run-dir c")
    run(compare_runs, "b c", tiny=False)
    (noisy,) = (row for row in rows(".", "comparison.csv") if row["group"] == "noisy")
    expected = np.mean([row["wider_score"] - row["score"] for row in numbers("b")])
    assert float(noisy["wider_score_difference"]) == pytest.approx(expected, abs=1e-4)
    assert float(noisy["wider_score"]) - float(noisy["score"]) != pytest.approx(expected, abs=1e-4)


def test_evaluations_of_several_checkpoints_under_one_name_are_seeds_of_one_group():
    for seed, checkpoint in enumerate(("shapes", "fashion-mnist")):
        run(ppo, f"--eval-only {checkpoint} --exp-name learned --seed {seed} --run-dir {seed}")
    run(compare_runs, "0 1", tiny=False)
    assert {(row["group"], row["seeds"]) for row in rows(".", "comparison.csv")} == {("learned", "2")}


@pytest.mark.draws
def test_names_that_users_choose_stay_text(refused, monkeypatch):
    names, legends = ["=1+1", "@sum", "_base", "lr_$LR_bs_$BS"], []
    for name in (b"caf\xe9", b"tea\r"):
        os.makedirs(b"d/" + name)
        for i in range(4):
            Image.effect_noise((8, 8), 40).save(os.fsdecode(b"d/%b/%d.png" % (name, i)))
    for i, name in enumerate(names):
        run(baselines, f"--data d --host-batch-size 2 --epochs 1 --exp-name={name} --run-dir {i}")
    assert Path("3/timeline.png").exists() and list(rows("0")[0])[-2:] == [r"accuracy_caf\xe9", r"accuracy_tea\r"]
    real = compare_runs.plots.png
    monkeypatch.setattr(
        compare_runs.plots, "png", lambda figure: legends.append(figure.subfigs[0].legends[0]) or real(figure)
    )
    run(compare_runs, "0 1 2 3", tiny=False)
    assert {row["group"] for row in rows(".", "comparison.csv")} == {"'=1+1", "'@sum", "_base", "lr_$LR_bs_$BS"}
    assert [text.get_text().strip().replace("\\$", "$") for text in legends[0].get_texts()] == names
    for name in ("a/b", "a\x1bb", "a" * 200):
        assert "--exp-name" in refused(baselines, "--exp-name", name)


@pytest.mark.draws
def test_a_picture_that_fails_loses_nothing_and_a_failed_export_leaves_the_earlier_one(monkeypatch, capsys, refused):
    monkeypatch.setattr("esper_harness.runs.plots.png", lambda figure: 1 / 0)
    run(baselines, "--run-dir run --export model.pt2")
    assert "timeline.png could not be drawn" in capsys.readouterr().err
    assert len(rows("run")) == 2 and Path("model.pt2").exists() and curve("run", "final/score")
    assert "comparison.png could not be drawn" in refused(compare_runs, "run", tiny=False, status=1)
    assert rows(".", "comparison.csv")

    def interrupt(*arguments):
        raise KeyboardInterrupt

    earlier = {file: file.read_bytes() for file in Path().glob("*model*")}
    with monkeypatch.context() as patch:
        patch.setattr("esper_harness.runs.export.save_checkpoint", interrupt)
        refused(baselines, "--export model.pt2 --eval-seed 1", status=130)
    assert {file: file.read_bytes() for file in Path().glob("*model*")} == earlier
    monkeypatch.setattr(torch.export, "save", lambda *arguments, **options: 1 / 0)
    assert "model.unexported.grown.pt" in refused(baselines, "--export model.pt2 --eval-seed 1", status=1)
    assert all(file.read_bytes() == content for file, content in earlier.items())
    assert load_grown("model.unexported.grown.pt").slots
