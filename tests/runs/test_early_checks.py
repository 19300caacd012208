"""What a script is given is checked, or understood, before any long work."""

import shutil
from pathlib import Path

import pytest
import torch
from helpers import SAMPLES, rows, run

import bc_factored as bc
import compare_runs
import heuristic_baseline as baselines
import iql_factored as iql
import ppo_lstm_factored as ppo
from esper_core import BLUEPRINTS, UserError
from esper_harness.base import Machine
from esper_harness.runs.gym import GrowthEnv
from esper_harness.runs.prepare import prepare
from esper_harness.tasks import Experiment, HostTraining

ZOO = Experiment(env_id="zoo", epochs=2, training=HostTraining(host_kinds=("table/scratch",)))


def test_a_cache_that_cannot_be_written_is_named_before_the_run(refused, monkeypatch):
    Path("file").touch()
    monkeypatch.setenv("ESPER_CACHE", "file/cache")
    assert "ESPER_CACHE" in refused(ppo, "--run-dir run") and not Path("run").exists()


@pytest.mark.parametrize("flags", ["", "--env-id text"])
def test_a_file_of_torchs_as_data_points_to_npz(refused, flags):
    torch.save({"x": torch.zeros(9, 1, 8, 8), "y": torch.arange(9)}, "data.pt")
    assert "as .npz" in refused(baselines, "--data data.pt", flags)


def test_a_stray_file_among_the_runs_is_passed_over():
    shutil.copytree(SAMPLES / "v2/run", "run")
    Path("demo.png").touch()
    run(compare_runs, "demo.png run", tiny=False)
    assert len(rows(".", "comparison.csv")) >= 1


@pytest.mark.parametrize("learner", [bc, iql])
def test_a_recording_brings_its_table_of_seeds(learner):
    run(baselines, "--policy everywhere --record teacher.gz --record-episodes 4 --eval-episodes 0")
    run(learner, "--recording teacher.gz --hidden-size 16 --total-timesteps 32 --batch-episodes 2 --run-dir pupil")
    assert len(rows("pupil")) == 2


def test_the_zoo_refuses_blueprints_that_fit_only_some_layouts():
    with pytest.raises(UserError, match=r"zoo.*IDENTITY_BLUEPRINTS"):
        prepare(ZOO, dict(BLUEPRINTS))


@pytest.mark.usefixtures("brief_zoo")
def test_in_the_zoo_the_gymnasium_adapter_keeps_to_its_spaces():
    env, slots = GrowthEnv(ZOO), set()
    for seed in range(4):
        assert env.observation_space.contains(env.reset(seed=seed)[0])
        assert env.action_masks().sum() == len(env.state.legal)
        slots.add(len(env.state.slots))
    assert len(slots) > 1


def test_full_precision_goes_with_a_users_own_fp32_precision(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn.rnn, "fp32_precision", "ieee")
    before = torch.backends.cudnn.conv.fp32_precision
    with Machine().full_precision():
        assert torch.backends.cudnn.conv.fp32_precision == "ieee"
    assert torch.backends.cudnn.conv.fp32_precision == before != "ieee"
