import errno
import functools
import gc
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
import weakref
from pathlib import Path

import pytest
import torch
from helpers import (
    ROOT,
    TINY,
    TINY_PPO,
    curve,
    environment,
    events,
    finish,
    growth_lines,
    planting,
    processes,
    rows,
    run,
    same,
    start,
    wait_until,
    weights,
    words,
)

import heuristic_baseline as baselines
import ppo_lstm_factored as ppo
from esper_harness.base.checkpoint import load_checkpoint
from esper_harness.runs.run import Run

linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

# Imports once, then forks a job for each kill. Each is killed at a random moment after it has begun to work.
KILLER = """
import gc, multiprocessing, random, sys, time
from pathlib import Path
import torch, torch._dynamo
import ppo_lstm_factored as ppo
from esper_harness.runs import evaluation
from esper_harness.runs.command_line import cli

evaluation.draw_timeline = lambda *arguments: None
# So that no job pays for torch's lazy imports and first kernels.
cli(ppo.Args, ppo.main, [*sys.argv[2:], "--run-dir", "warm-up", "--total-timesteps", "16"])
rng, log = random.Random(0), Path("killed/growth.jsonl")
gc.freeze()
for kill in range(4):
    known = set(log.parent.glob("events.*"))
    job = multiprocessing.get_context("fork").Process(target=cli, args=(ppo.Args, ppo.main, sys.argv[2:]))
    job.start()
    if kill < 3:
        while job.is_alive() and set(log.parent.glob("events.*")) == known:
            time.sleep(0.01)
        time.sleep(rng.uniform(0.5, 1) * float(sys.argv[1]))
        job.kill()
    job.join()
    print("exit", job.exitcode, flush=True)
"""


def assert_same_run(a, b):
    assert same(weights(a), weights(b))
    for name in ("eval.csv", "growth.jsonl"):
        assert (Path(a) / name).read_text() == (Path(b) / name).read_text()
    for tag in ("charts/episodic_return", "losses/approx_kl", "final/score"):
        ours, theirs = ([(p.step, p.value) for p in events(folder).Scalars(tag)] for folder in (a, b))
        assert ours == theirs


@linux
def test_a_run_killed_three_times_ends_like_one_never_interrupted():
    flags = "--total-timesteps 128"
    run(ppo, "--run-dir first --eval-episodes 0")
    began = time.monotonic()
    run(ppo, flags, "--run-dir whole")
    Path("killer.py").write_text(KILLER)
    longest = str((time.monotonic() - began) / 4)
    output = finish(start("killer.py", longest, TINY, TINY_PPO, flags, "--run-dir killed --resume auto"))
    assert re.findall(r"exit (\S+)", output)[-1] == "0"
    assert output.count("exit -9") == 3 and "resumed at step" in output
    assert_same_run("whole", "killed")


def test_the_result_does_not_depend_on_the_number_of_workers(monkeypatch):
    run(ppo, "--run-dir none")
    cache = os.environ["ESPER_CACHE"]
    monkeypatch.setenv("ESPER_CACHE", "other-cache")  # so that the workers train their own twins
    shutil.copytree(Path(cache, "data"), "other-cache/data")
    finish(start("-m ppo_lstm_factored", TINY, TINY_PPO, "--run-dir two --num-workers 2"))
    assert_same_run("none", "two")
    run(ppo, "--run-dir other --seed 2")
    assert not same(weights("none"), weights("other"))


def test_a_larger_budget_extends_a_finished_run_with_its_saved_settings():
    constant = "anneal_lr=false anneal_ent=false"
    run(ppo, constant, "--run-dir short")
    run(ppo, "--resume short --total-timesteps 64", tiny=False)
    run(ppo, constant, "--run-dir long --total-timesteps 64")
    assert_same_run("short", "long")


@pytest.mark.parametrize(
    "change", ["--epochs 2", "--rent 3", "--host-lr 0.1", "--total-timesteps 16", "--eval-only run"]
)
def test_a_resumed_run_refuses_a_changed_setting_by_name(refused, change):
    run(ppo, "--run-dir run --eval-episodes 0")
    assert change.split()[0] in refused(ppo, "--resume run --eval-episodes 1", change, tiny=False)


def test_results_that_new_settings_outdate_are_set_aside():
    run(ppo, "--run-dir run")
    before = rows("run")
    run(ppo, "--resume run --total-timesteps 48 --eval-episodes 0", tiny=False)
    assert rows("run", "previous_eval.csv") == before and not Path("run/eval.csv").exists()


def test_a_file_system_without_locks_gets_a_warning(monkeypatch, capsys):
    def flock(file, how):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr("fcntl.flock", flock)
    run(baselines, "--eval-episodes 0")
    assert "warning: cannot lock" in capsys.readouterr().err


def test_a_finished_host_is_freed_at_once():
    env = environment()
    env.play_epoch(planting(env.reset(0), 0, "cnn.norm"))
    gc.disable()
    try:
        first = weakref.ref(env.host)
        env.reset(10)
        second = weakref.ref(env.host)
        del env
        assert first() is None and second() is None
    finally:
        gc.enable()


def test_a_resumed_run_refuses_changed_data_and_another_script(refused):
    Path("a.txt").write_text("to be or not to be " * 200)
    run(ppo, "--data a.txt --run-dir run --eval-episodes 0")
    assert "another script" in refused(baselines, "--resume run", tiny=False)
    Path("a.txt").write_text("that is the question " * 200)
    assert "data is not what it was" in refused(ppo, "--resume run", tiny=False)


def test_the_tuner_resumes_to_the_same_result_without_replaying_episodes(monkeypatch, refused):
    flags, saves, real = "--policy lookup --tune-episodes 60 --epochs 3", [], Run.save
    monkeypatch.setattr(Run, "save", lambda self, content: saves.append(real(self, content)))
    run(baselines, flags, "--run-dir whole")
    total = len(saves)

    def interrupt(self, content):
        saves.append(real(self, content))
        if len(saves) == total + 5:
            raise KeyboardInterrupt

    monkeypatch.setattr(Run, "save", interrupt)
    refused(baselines, flags, "--run-dir cut", status=130)
    run(baselines, "--resume cut", tiny=False)
    assert len(saves) == 2 * total
    assert load_checkpoint("cut")["tuner"] == load_checkpoint("whole")["tuner"]
    assert Path("cut/eval.csv").read_text() == Path("whole/eval.csv").read_text()


def test_a_new_run_never_overwrites_an_old_one_and_two_jobs_never_share_a_folder(refused):
    for _ in range(2):
        run(baselines, "--eval-episodes 0")
    first, _ = Path("runs").iterdir()
    assert "already holds a run" in refused(baselines, "--run-dir", first)
    with Run(ppo.Args(run_dir=Path("busy")), ppo.__file__):
        assert "in use by another running job" in refused(ppo, "--run-dir busy --resume auto", tiny=False)


@linux
@pytest.mark.parametrize(
    ("target", "number", "status", "message"),
    [
        ("group", signal.SIGINT, 130, "interrupted"),
        ("main", signal.SIGTERM, 143, "terminated"),
        ("worker", signal.SIGKILL, 1, "was killed by SIGKILL"),
        ("main", signal.SIGKILL, -9, ""),
    ],
)
def test_a_signal_keeps_the_checkpoint_and_leaves_no_process(target, number, status, message):
    # A forked worker holds both ends of its pipe, so only a real one notices that its parent is gone.
    job = start(
        "-m ppo_lstm_factored",
        TINY,
        TINY_PPO,
        "--total-timesteps 1000000 --num-workers 1 --run-dir run",
        fork_workers=status > 0,
    )
    wait_until(Path("run/checkpoint.pt").exists)
    (worker,) = [pid for pid, command in processes(parent=job.pid).items() if "resource_tracker" not in command]
    os.kill({"group": -job.pid, "main": job.pid, "worker": worker}[target], number)
    output = finish(job, status)
    assert message in output and "Traceback" not in output
    wait_until(lambda: not processes(session=job.pid), 30)
    assert load_checkpoint("run")["step"] >= 16


def test_an_exception_in_the_users_host_is_named_with_its_line(refused):
    Path("model.py").write_text(
        "import os\nfrom torch import nn\nfrom esper_core import cnn_host\n"
        "class Fragile(nn.Module):\n    def forward(self, x):\n"
        "        if os.path.exists('run/checkpoint.pt'):\n            raise ValueError('out of cheese')\n"
        "        return x\n"
        "def build(num_classes):\n    return cnn_host(1, num_classes, (4, 4), {}).append(Fragile())\n"
    )
    message = refused(ppo, "--host model.py:build --run-dir run --num-workers 1", status=1)
    assert re.search(r"ValueError: out of cheese \(.*model.py, line 7\)", message)
    assert load_checkpoint("run")["step"] == 16
    assert "out of cheese" in Path("run/error.txt").read_text()
    assert not any("spawn_main" in command for command in processes(parent=os.getpid()).values())


def test_a_full_disk_is_named_and_the_last_checkpoint_stays_whole(monkeypatch, refused):
    run(ppo, "--run-dir run --eval-episodes 0")
    before, real = Path("run/checkpoint.pt").read_bytes(), os.fsync

    def fsync(descriptor):
        if os.fstat(descriptor).st_size > len(before) / 2:
            raise OSError(errno.ENOSPC, "No space left on device")
        real(descriptor)

    monkeypatch.setattr(os, "fsync", fsync)
    message = refused(ppo, "--resume run --total-timesteps 64", status=1, tiny=False)
    assert "the disk is full" in message and "checkpoint.pt" in message
    assert Path("run/checkpoint.pt").read_bytes() == before
    assert not list(Path("run").glob(".*partial"))


@pytest.mark.draws
def test_a_run_folder_holds_its_settings_code_and_telemetry():
    run(ppo, "--run-dir run --reward-mode shaped --profile --epochs 8 --total-timesteps 64")
    names = {file.name for file in Path("run").iterdir()}
    assert {"esper_core.py", "ppo_lstm_factored.py", "timeline.png", "profile_update.json"} <= names
    assert "conv" in Path("run/profile_episode.json").read_text()
    assert json.loads(Path("run/args.json").read_text())["versions"]["torch"] == torch.__version__.split("+")[0]
    assert ",".join(rows("run")[0]).startswith("task,accuracy,twin_accuracy,host_params,final_params,rent,score")
    tags = events("run").Tags()
    assert tags["images"] == ["growth/timeline"]
    assert set(tags["scalars"]) >= {
        *("charts/SPS", "charts/validation_score", "final/score", "losses/explained_variance", "losses/entropy"),
        *("health/advantage_std", "health/grad_norm/slot", "health/lstm_cell_rms", "losses/entropy_share/blend"),
        *("reward/credit", "reward/shaping_share", "growth/culls/cnn.norm", "growth/fossils/cnn.norm"),
    }
    assert any(tag.startswith("growth/contribution/cnn.") for tag in tags["scalars"])
    planted = [line for line in growth_lines("run") if line["event"] == "germinated" and line["episode"] in range(4)]
    assert curve("run", "growth/germinations")[0] == len(planted) / 4 > 0


def live_tensors():
    gc.collect()
    return sum(type(item) in (torch.Tensor, torch.nn.Parameter) for item in gc.get_objects())


def test_memory_is_flat_over_a_hundred_episodes_and_the_data_can_be_released():
    env = environment("--epochs 1 --host-batch-size 2 --host-val-size 1 --host-kinds unnormalised --slots block2")
    counts = []
    for task in range(100):
        state = env.reset(task if task % 10 else 0)
        env.play_epoch(state.legal[task % len(state.legal)] if task % 10 else planting(state, 0, "cnn.norm"))
        if task in (40, 90):
            counts.append((live_tensors(), len(gc.get_objects())))
    assert counts[1][0] == counts[0][0] and counts[1][1] < counts[0][1] + 50
    data = weakref.ref(env.task.data.tensors["train_x"])
    del env
    gc.collect()
    assert data() is None


def test_the_slurm_example_starts_and_then_continues_one_folder():
    variables = {"SLURM_ARRAY_TASK_ID": "3", "SLURM_ARRAY_JOB_ID": "7", "PYTHONPATH": str(ROOT)}
    env = os.environ | variables | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    run(ppo, "--seed 3 --run-dir runs/sweep_7/seed_3 --resume auto --eval-episodes 0")
    job = functools.partial(subprocess.run, env=env, capture_output=True, text=True, check=True)
    output = job(["bash", ROOT / "examples/sweep.sbatch", *words("--total-timesteps 48 --num-workers 0")]).stdout
    assert "resumed at step 32" in output
    assert load_checkpoint("runs/sweep_7/seed_3")["step"] == 48


@linux
@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_disk_that_fills_under_tensorboard_is_named_and_hangs_nothing(monkeypatch, refused):
    real = Run.save

    def save_then_fill(self, content):
        real(self, content)
        (file,) = self.folder.glob("events.*")
        file.unlink()
        file.symlink_to("/dev/full")

    monkeypatch.setattr(Run, "save", save_then_fill)
    assert "the disk is full" in refused(ppo, "--run-dir run", status=1)
    assert load_checkpoint("run")["step"] == 16
