"""What --amp and --compile do to an episode's speed. The variants take turns at every epoch, so noise hits them alike.

python benchmarks/switches.py --env-id fashion-mnist --host-kinds healthy --num-envs 8
"""

import time
from contextlib import ExitStack
from dataclasses import replace

from throughput import PlantTwo

from esper_harness.cli import cli
from esper_harness.env import task_id
from esper_harness.pool import Pool
from esper_harness.prepare import prepare
from esper_harness.settings import Experiment


def main(args: Experiment) -> None:
    args.check()
    args.machine.claim_process()
    machines = {
        "plain": args.machine,
        "--amp": replace(args.machine, amp=True),
        "--compile": replace(args.machine, compile=True),
    }
    tasks = [task_id("tuning", args.seed, number) for number in range(args.num_envs)]
    pools, warm_up, seconds = {}, {}, dict.fromkeys(machines, 0.0)
    with ExitStack() as stack:
        for name, machine in machines.items():
            setup = prepare(replace(args, machine=machine))
            pool = pools[name] = stack.enter_context(Pool(setup, len(tasks), args.num_workers))
            began = time.perf_counter()
            pool.play(PlantTwo(), tasks)
            warm_up[name] = time.perf_counter() - began
        states = {name: pool.reset(tasks) for name, pool in pools.items()}
        for _ in range(args.epochs):
            for name, pool in pools.items():
                began = time.perf_counter()
                states[name] = pool.play_epoch(PlantTwo().act(states[name], None)[0])
                seconds[name] += time.perf_counter() - began
    for name in machines:
        print(
            f"{name:<10}{seconds['plain'] / seconds[name]:.2f}x the speed, after a first round of {warm_up[name]:.0f} s"
        )


if __name__ == "__main__":
    cli(Experiment, main)
