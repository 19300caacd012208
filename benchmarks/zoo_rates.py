"""Check the zoo's learning rates: twins on tuning tasks at a third of their rate, and at three times it.

python benchmarks/zoo_rates.py
"""

import itertools
from collections import defaultdict
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from esper_harness.cli import cli
from esper_harness.env import task_id
from esper_harness.pool import Pool
from esper_harness.prepare import prepare
from esper_harness.settings import Experiment
from esper_harness.zoo import Zoo, ZooTask

TASK_SEED = 11  # the tuning tasks of this check, which no other figure uses


@dataclass(slots=True)
class Args:
    __doc__ = __doc__

    tasks: int = 6
    """for each family from scratch, and for each other start, with each optimiser"""
    factors: tuple[float, ...] = (1 / 3, 3.0)
    """each multiplies every task's rate"""


@dataclass(slots=True)
class Rescaled(Zoo):
    factor: float = 1.0

    def __getstate__(self) -> Any:
        return None, {"kinds": (), "data_file": None, "factor": self.factor}

    def variant(self, number: int) -> ZooTask:
        task = Zoo.variant(self, number)
        return replace(task, lr=self.factor * task.lr)


def choose_tasks(count: int) -> dict[str, list[int]]:
    groups: dict[str, list[int]] = defaultdict(list)
    for number in (task_id("tuning", TASK_SEED, n) for n in range(200 * count)):
        task = Zoo().variant(number)
        if task.start != "frozen":
            groups[f"{task.family if task.start == 'scratch' else task.start} {task.optimizer_name}"].append(number)
    return {name: groups[name][:count] for name in sorted(groups)}


def main(args: Args) -> None:
    experiment, groups = Experiment(env_id="zoo"), choose_tasks(args.tasks)
    experiment.machine.claim_process()
    setup, numbers = prepare(experiment), list(itertools.chain(*groups.values()))
    metrics = {}
    for factor in (1.0, *args.factors):
        with Pool(replace(setup, task=Rescaled(factor=factor)), len(numbers)) as pool:
            twins = pool.call("twin", [(number, "val") for number in numbers])
        metrics[factor] = {number: twin["metric"] for number, twin in zip(numbers, twins, strict=True)}
    print(f"{'hosts':<20}{'metric':>8}" + "".join(f"{f'x {factor:.2g}':>8}" for factor in args.factors))
    for name, group in (groups | {"all": numbers}).items():
        usual, *others = (fmean(by_task[number] for number in group) for by_task in metrics.values())
        print(f"{name:<20}{usual:>8.1f}" + "".join(f"{other - usual:>+8.1f}" for other in others))


if __name__ == "__main__":
    cli(Args, main)
