"""The learning curve: a controller's score on the same few tuning tasks, now and then while it trains."""

import functools
from collections.abc import Sequence
from statistics import fmean
from typing import Any, NamedTuple

from esper_core import Controller, Episode, random_stream
from esper_harness.episodes.episode_log import CURVE_TAG
from esper_harness.episodes.pool import Pool
from esper_harness.runs.run import Run
from esper_harness.tasks.task import task_id

MOST_TASKS = 12
FIRST_TASK = 10**7  # beyond those of any final evaluation
MOST_INTERVALS = 7  # between its points
EPISODE_SHARE = 0.15  # of a run's episodes. A short run gets fewer points, to stay within that


class Played(NamedTuple):
    episode: Episode
    score: float


def repeated_tasks(controller: Controller, episodes: Sequence[Episode]) -> set[int]:
    """Those in which it takes the same actions in the same states. They would end as they did."""
    tasks = {episode.task for episode in episodes}
    memory = None
    epoch = 0
    while tasks and epoch < len(episodes[0].actions):
        chosen, memory = controller.act([episode.states[epoch] for episode in episodes], memory)
        for episode, action in zip(episodes, chosen, strict=True):
            if action != episode.actions[epoch]:
                tasks.discard(episode.task)
        epoch += 1
    return tasks


def curve_tasks(pool: Pool) -> list[int]:
    """Where tasks have variants, as in the zoo, the first that bring a new part of a kind come before all others."""
    task = pool.setup.task
    numbers = [task_id("tuning", 0, FIRST_TASK + number) for number in range(20 * MOST_TASKS)]
    kinds = {number: pool.kind(number).split("/") for number in numbers if task.has_variants()}
    first_with = {part: number for number, parts in reversed(kinds.items()) for part in parts}
    return list(dict.fromkeys([*sorted(first_with.values()), *numbers]))[: min(MOST_TASKS, max(1, task.eval_episodes))]


class PoolTrials:
    """Scores a controller on the curve's tasks."""

    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self.tasks = curve_tasks(pool)
        self.final_tasks = pool.setup.task.eval_episodes
        self.latest: dict[int, Played] = {}  # by task
        self.at_once = pool.num_envs

    def scores(self, controller: Controller, tasks: Sequence[int]) -> list[float]:
        """It plays only the tasks that would go otherwise than they last did."""
        with self.pool.setting_aside(), random_stream(0):
            repeated = repeated_tasks(controller, [self.latest[task].episode for task in tasks if task in self.latest])
            if changed := [task for task in tasks if task not in repeated]:
                for episode, finish, twin in self.pool.play_with_twins(controller, changed, "val"):
                    score = self.pool.setup.prices.score(finish.grown.metric, twin["metric"], finish.grown.usage)
                    self.latest[episode.task] = Played(episode, score)
        return [self.latest[task].score for task in tasks]


class LearningCurve:
    """Logs `eval/score`: points over the twins, on validation data. Every rank must make the same calls."""

    def __init__(self, run: Run, trials: Any) -> None:
        self.run = run
        self.trials = trials  # such as `PoolTrials`
        self.every = run.args.evaluation.eval_every

    def is_due(self, updates_done: int, total_steps: int) -> bool:
        if self.run.curve_point is None:
            return True
        last_step, _ = self.run.curve_point
        step = self.run.step
        if step >= total_steps or step == last_step:
            return step > last_step
        if self.every:
            return updates_done % self.every == 0
        episodes = total_steps / self.run.args.epochs + self.run.args.evaluation.count(self.trials.final_tasks)
        intervals = min(MOST_INTERVALS, int(EPISODE_SHARE * episodes / len(self.trials.tasks)))
        return step * intervals // total_steps > last_step * intervals // total_steps

    def add(self, controller: Any, steps: Sequence[int]) -> None:
        """Log its score at each of these steps. Two of them draw a level line."""
        if self.every == 0:
            return
        play = functools.partial(self.trials.scores, controller)
        batches = self.run.share_out(play, self.trials.tasks, self.trials.at_once)
        mean = fmean(score for batch in batches for score in batch)
        for step in steps:
            self.run.scalars({CURVE_TAG: mean}, step)
        self.run.curve_point = steps[-1], mean
