"""The episodes that PPO trains on in a second: on the stream beside shapes, and with two ranks beside one.

python benchmarks/scaling.py stream
python benchmarks/scaling.py ranks
"""

import argparse
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from esper_harness.tasks import Experiment

STEPS_PER_EPISODE = Experiment().epochs


def speed(command: str, episodes: int) -> float:
    """Episodes a second, after the first update, which warms up. `command` is a module and its flags."""
    flags = f"--total-timesteps {episodes * STEPS_PER_EPISODE} --eval-episodes 0 --eval-every 0"
    with tempfile.TemporaryDirectory() as folder:
        words = [sys.executable, "-m", *command.split(), *flags.split(), "--run-dir", folder]
        subprocess.run(words, stdout=subprocess.DEVNULL, check=True)
        first, *_, last = EventAccumulator(folder).Reload().Scalars("charts/SPS")
    return (last.step - first.step) / STEPS_PER_EPISODE / (last.wall_time - first.wall_time)


def stream() -> None:
    """Each on one core, with PPO's updates."""
    on_shapes = speed("ppo_lstm_factored --env-id shapes --num-workers 0", 72)
    on_stream = speed("ppo_lstm_factored --env-id stream", 3072)
    print(f"stream: {on_stream:.1f} episodes/s, {on_stream / on_shapes:.0f} times the {on_shapes:.1f} of shapes")


def speed_of_ranks(count: int) -> float:
    launcher = f"torch.distributed.run --standalone --nproc-per-node={count}"
    return speed(f"{launcher} -m ppo_lstm_factored_ddp --env-id shapes --num-workers 1", 72)


def ranks() -> None:
    """Two unconnected runs show what the machine allows."""
    for _ in range(2):
        one = speed_of_ranks(1)
        two = speed_of_ranks(2)
        with ThreadPoolExecutor(2) as side_by_side:
            apart = sum(side_by_side.map(speed_of_ranks, (1, 1)))
        print(f"one rank: {one:.2f} episodes/s; two ranks: {two / one:.2f}x; two unconnected runs: {apart / one:.2f}x")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=("stream", "ranks"))
    {"stream": stream, "ranks": ranks}[parser.parse_args().what]()
