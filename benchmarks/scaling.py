"""How cost grows with a run's size and with ranks, and what a run takes on shapes and on the stream. Linux only.

python benchmarks/scaling.py size
python benchmarks/scaling.py memory
python benchmarks/scaling.py ranks
python benchmarks/scaling.py stream
"""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from throughput import PlantTwo, mlp_task

from esper_core import Action, State
from esper_harness.episodes import Pool
from esper_harness.runs.prepare import prepare
from esper_harness.tasks import Experiment, HostTraining, Task, task_id

EPISODES_PER_UPDATE, STEPS_PER_EPISODE = Experiment().num_envs, Experiment().epochs


@dataclass(slots=True)
class Mlp(Experiment):
    layers: int = 3  # each has a slot

    def make_task(self) -> Task:
        return mlp_task(self, self.layers)


class PlantAlike:
    """The same two seeds in every environment, so that a few environments cost as much on average as many."""

    def act(self, states: Sequence[State], memory: Any) -> tuple[list[Action], Any]:
        return [PlantTwo().act([state], None)[0][0] for state in states], None


def size() -> None:
    """The small run goes before and after the large one, for as long in all."""

    def seconds(pool: Pool, repeats: int) -> float:
        began = time.perf_counter()
        for _ in range(repeats):
            pool.play(PlantAlike(), [task_id("tuning", 0, n) for n in range(pool.num_envs)])
        return time.perf_counter() - began

    healthy = HostTraining(host_kinds=("healthy",), host_batches=4)
    cnn = Experiment(num_envs=2, training=healthy)
    mlp = Mlp(num_envs=2, training=replace(healthy, host_lr=0.01))
    pairs = {
        "environments": (cnn, replace(cnn, num_envs=20)),
        "epochs": (cnn, replace(cnn, epochs=160)),
        "steps in an epoch": (cnn, replace(cnn, training=replace(healthy, host_batches=40))),
        "slots, each with a layer of its own": (mlp, replace(mlp, layers=30)),
    }
    cnn.machine.claim_process()
    for name, (few, many) in pairs.items():
        with Pool(prepare(few), few.num_envs) as small, Pool(prepare(many), many.num_envs) as large:
            for pool in (small, large):  # warm-up
                pool.reset([task_id("tuning", 0, n) for n in range(2)])
            seconds(small, 1)
            before, long, after = seconds(small, 5), seconds(large, 1), seconds(small, 5)
        print(f"ten times the {name}: {10 * long / (before + after):.1f}x the time", flush=True)


def train(launcher: list[str], script: str, folder: str, updates: int, *flags: str) -> subprocess.Popen[bytes]:
    steps = str(updates * EPISODES_PER_UPDATE * STEPS_PER_EPISODE)
    only_training = ["--env-id", "shapes", "--eval-episodes", "0", "--eval-every", "0"]
    command = [*launcher, "-m", script, "--run-dir", folder, "--total-timesteps", steps, *only_training, *flags]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL)


def scalars(process: subprocess.Popen[bytes], folder: str, tag: str) -> list[tuple[float, int, float]]:
    if process.wait():
        sys.exit(f"the run failed with status {process.returncode}")
    return [(point.wall_time, point.step, point.value) for point in EventAccumulator(folder).Reload().Scalars(tag)]


def summed_pss(pid: int) -> int:
    """Bytes, over a process and its descendants. Shared pages count once."""
    with suppress(OSError, IndexError):  # it has just ended
        own = int(Path(f"/proc/{pid}/smaps_rollup").read_text().split("Pss:")[1].split()[0]) * 1024
        return own + sum(summed_pss(int(c)) for c in Path(f"/proc/{pid}/task/{pid}/children").read_text().split())
    return 0


def peak_memory(process: subprocess.Popen[bytes]) -> str:
    peak = 0
    while process.poll() is None:
        peak = max(peak, summed_pss(process.pid))
        time.sleep(0.5)
    return f"peak summed PSS {peak / 1e9:.2f} GB"


def speed(log: list[tuple[float, int, float]]) -> float:
    """Episodes a second, after the first update, which warms up."""
    return (log[-1][1] - log[0][1]) / STEPS_PER_EPISODE / (log[-1][0] - log[0][0])


def memory() -> None:
    with tempfile.TemporaryDirectory() as folder:
        process = train([sys.executable], "ppo_lstm_factored", folder, 4, "--num-workers", "2")
        peak = peak_memory(process)
        share = fmean(value for *_, value in scalars(process, folder, "charts/learner_time_share"))
    print(f"with two workers: {peak}; acting and updating: {share:.1%} of the time")


def stream() -> None:
    """Each on one core, with PPO's updates."""
    speeds = []
    for env_id, size in (("shapes", 3), ("stream", 128)):
        with tempfile.TemporaryDirectory() as folder:
            process = train(
                [sys.executable], "ppo_lstm_factored", folder, size, "--env-id", env_id, "--num-workers", "0"
            )
            peak = peak_memory(process)
            speeds.append(speed(scalars(process, folder, "charts/SPS")))
        print(f"{env_id}: {speeds[-1]:.1f} episodes/s, {speeds[-1] / speeds[0]:.0f} times those of shapes; {peak}")


def episodes_per_second(jobs: int, ranks: int) -> float:
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"]
    with tempfile.TemporaryDirectory() as root:
        folders = [f"{root}/{job}" for job in range(jobs)]
        processes = [train(launcher, "ppo_lstm_factored_ddp", folder, 3, "--num-workers", "1") for folder in folders]
        logs = [scalars(process, folder, "charts/SPS") for process, folder in zip(processes, folders, strict=True)]
    return sum(map(speed, logs))


def ranks() -> None:
    """Two unconnected runs show what the machine allows."""
    for _ in range(2):
        one, two, apart = (episodes_per_second(*shape) for shape in ((1, 1), (1, 2), (2, 1)))
        print(f"one rank: {one:.2f} episodes/s; two ranks: {two / one:.2f}x; two unconnected runs: {apart / one:.2f}x")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=("size", "memory", "ranks", "stream"))
    {"size": size, "memory": memory, "ranks": ranks, "stream": stream}[parser.parse_args().what]()
