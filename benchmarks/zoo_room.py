"""How much is there to gain in the zoo by choosing a plan for each task, instead of one for each family?

Every plan is played twice on each task, with other weights and batches. It is chosen on one repeat, and scored on the
other.

python benchmarks/zoo_room.py
"""

import itertools
import json
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

from esper_harness.cli import cli
from esper_harness.env import task_id
from esper_harness.files import write_atomic
from esper_harness.pool import Pool
from esper_harness.prepare import prepare
from esper_harness.settings import Experiment
from esper_harness.stats import estimate
from esper_harness.zoo import Zoo, ZooTask
from heuristic_baseline import Lineup, Recipes, is_offered
from ppo_lstm_factored import load_controller

TASK_SEEDS, CONTROLLER_SEED = (12, 13), 14  # the tuning tasks of the repeats, which no other figure uses
PAYS = 0.5  # points
PLANS = (
    *("", "first:bypass_conv", "first:bypass_low_rank_conv", "all:bypass_low_rank_conv", "first:bypass_mlp"),
    *("first:bypass_low_rank", "all:bypass_low_rank", "last:bypass_mlp", "first:adapter", "last:adapter", "last:mlp"),
    *("first:conv", "all:depthwise"),
)
TASKS_AT_ONCE = 4
Scores = dict[str, float]  # by plan, over the twin


@dataclass(slots=True)
class Args:
    __doc__ = __doc__

    tasks: int = 40
    """tuning tasks"""
    controller: str | None = None
    """also play this one, such as general, on the tasks where no plan pays"""
    file: Path = Path("runs/zoo_room.json")
    """keeps the scores, so that the same command continues"""


class Repeated(Zoo):
    """The other seeds' tasks are the first's again. Their numbers still draw other weights and batches."""

    def variant(self, number: int) -> ZooTask:
        return Zoo.variant(self, task_id("tuning", TASK_SEEDS[0], number // 10 % 10**8))


def play(pool: Pool, tasks: list[int]) -> dict[str, Scores]:
    firsts = pool.reset(tasks)
    trials = [
        (task, plan) for task, state in zip(tasks, firsts, strict=True) for plan in PLANS if is_offered(plan, state)
    ]
    episodes = pool.play(Lineup([Recipes({"other": plan}) for _, plan in trials]), [task for task, _ in trials])
    scores = {trial: episode.validation_score for trial, episode in zip(trials, episodes, strict=True)}
    return {str(t): {plan: scores[t, plan] - scores[t, ""] for task, plan in trials if task == t} for t in tasks}


def best_plan(tasks: list[Scores]) -> str:
    return max(PLANS, key=lambda plan: sum(scores.get(plan, 0.0) for scores in tasks))


def report(kinds: list[str], repeats: list[list[Scores]]) -> None:
    def chosen_for(groups: list[str]) -> list[float]:
        """Each task's score, with its group's best plan in the other repeat."""
        ways = []
        for choosing, scoring in itertools.permutations(repeats):
            members = {g: [s for s, other in zip(choosing, groups, strict=True) if other == g] for g in groups}
            ways.append([scores.get(best_plan(members[g]), 0.0) for scores, g in zip(scoring, groups, strict=True)])
        return list(map(fmean, zip(*ways, strict=True)))

    each_task, each_family = chosen_for(list(map(str, range(len(kinds))))), chosen_for([k.split("/")[0] for k in kinds])
    print(f"one plan for all tasks:   {estimate(chosen_for([''] * len(kinds)))}")
    print(f"a plan for each family:   {estimate(each_family)}")
    print(f"a plan for each task:     {estimate(each_task)}")
    print(f"the room, the difference: {estimate(each_task, each_family)}")
    print(f"tasks on which the chosen plan gains under half a point: {fmean(s < PAYS for s in each_task):.0%}")


def report_harm(pool: Pool, controller: str, repeats: list[list[Scores]]) -> None:
    """On a third repeat of the tasks where no plan gains half a point over the first two."""
    best = [max((a[plan] + b[plan]) / 2 for plan in a) for a, b in zip(*repeats, strict=True)]
    tasks = [task_id("tuning", CONTROLLER_SEED, n) for n, lead in enumerate(best) if lead < PAYS]
    grown = [episode.states[-1].val_accuracy for episode in pool.play(load_controller(controller), tasks)]
    twins = [twin["curve"][-1] for twin in pool.call("twin", [(task, "val") for task in tasks])]
    print(
        f"{controller} less its twin, in the metric, on {len(tasks)} tasks where no plan pays: {estimate(grown, twins)}"
    )


def main(args: Args) -> None:
    experiment = Experiment(env_id="zoo")
    experiment.machine.claim_process()
    repeats = [[task_id("tuning", seed, n) for n in range(args.tasks)] for seed in TASK_SEEDS]
    known: dict[str, Scores] = json.loads(args.file.read_bytes()) if args.file.exists() else {}
    left = [task for pair in zip(*repeats, strict=True) for task in pair if str(task) not in known]
    with Pool(replace(prepare(experiment), task=Repeated()), TASKS_AT_ONCE * len(PLANS)) as pool:
        for first in range(0, len(left), TASKS_AT_ONCE):
            known |= play(pool, left[first : first + TASKS_AT_ONCE])
            write_atomic(args.file, json.dumps(known))
        scores = [[known[str(task)] for task in tasks] for tasks in repeats]
        report(list(map(pool.kind, repeats[0])), scores)
        if args.controller:
            report_harm(pool, args.controller, scores)


if __name__ == "__main__":
    cli(Args, main)
