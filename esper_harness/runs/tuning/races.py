"""Tune a controller's parameters by racing changes to one of them at a time."""

import itertools
import json
import math
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from esper_harness.controllers.plans import Params, Policy
from esper_harness.episodes.pool import Pool
from esper_harness.runs.run import Run
from esper_harness.runs.tuning.search import Search

OPENING_SHARE, CLOSING_SHARE = 0.15, 0.15  # of the budget, for successive halving before and after the races
TASKS_PER_ROUND, CHALLENGERS_PER_TASK = 6, 3


@dataclass(frozen=True, slots=True)
class Space:
    build: Callable[[Params], Policy]
    starts: list[Params]  # the first is the untuned policy
    vary: Callable[[random.Random, str, Any], Any]  # another value for one parameter


@dataclass(slots=True)
class Challenger:
    """One changed parameter, and its paired leads over the incumbent on the tasks that read that parameter."""

    key: str
    value: Any
    leads: list[float] = field(default_factory=list)

    def bound(self, errors: float) -> float:
        """The mean lead plus this many standard errors. A prior spread of 2 points steadies the first few."""
        mean = fmean(self.leads)
        n = len(self.leads)
        return mean + errors * math.sqrt((4 + sum((lead - mean) ** 2 for lead in self.leads)) / n / n)

    def has_won(self) -> bool:
        return len(self.leads) >= 4 and self.bound(-2) > 0

    def may_win(self) -> bool:
        return self.bound(1) > 0.3 and len(self.leads) < 40


class RaceTuner(Search):
    """Successive halving over the starts, then paired races of one-parameter changes, then halving over the winners."""

    def __init__(self, space: Space, budget: int, seed: int, run: Run, pool: Pool) -> None:
        super().__init__(space.build, budget, seed, run, pool)
        self.space = space
        self.tasks = itertools.count()

    def halve(self, candidates: list[Params], budget: int) -> Params:
        candidates = list({json.dumps(params): params for params in candidates}.values())[: max(1, budget // 3)]
        totals = [0.0] * len(candidates)
        alive = list(range(len(candidates)))
        end = self.spent + budget
        while len(alive) > 1 and end - self.spent >= len(alive):
            rounds_left = math.ceil(math.log2(len(alive)))
            count = max(1, (end - self.spent) // rounds_left // len(alive))
            trials = [(i, task) for task in itertools.islice(self.tasks, count) for i in alive]
            for (i, _), (score, _) in zip(trials, self.play([(candidates[i], n) for i, n in trials]), strict=True):
                totals[i] += score
            alive = sorted(alive, key=lambda i: -totals[i])[: math.ceil(len(alive) / 2)]
        return candidates[alive[0]]

    def race(self, best: Params, until: int) -> list[Params]:
        """Every incumbent, in order."""
        incumbents = [best]
        running: list[Challenger] = []
        tried: set[str] = set()
        while self.spent + TASKS_PER_ROUND * (1 + CHALLENGERS_PER_TASK) <= until:
            heats = self.play_round(best, running, tried)
            for winner in sorted(running, key=lambda c: -c.bound(-2)):
                if winner.has_won() and winner in running:
                    best = best | {winner.key: winner.value}
                    incumbents.append(best)
                    running = [c for c in running if c.key != winner.key]
            running = [c for c in running if c.may_win()]
            if len(running) < CHALLENGERS_PER_TASK and heats < TASKS_PER_ROUND * CHALLENGERS_PER_TASK:
                tried.clear()  # everything has had its turn, perhaps against an older incumbent or with bad luck
        # The closing round can still reward a change that leads, but has not had the tasks to prove it.
        leaders = sorted((c for c in running if len(c.leads) > 1 and c.bound(-1) > 0), key=lambda c: c.bound(-1))
        return [*incumbents, best | {c.key: c.value for c in leaders}]

    def play_round(self, best: Params, running: list[Challenger], tried: set[str]) -> int:
        """The incumbent plays some new tasks, and challengers the same ones. It returns how many of those played."""
        tasks = list(itertools.islice(self.tasks, TASKS_PER_ROUND))
        heats = []
        for task, (score, used) in zip(tasks, self.play([(best, task) for task in tasks]), strict=True):
            heats += [(challenger, task, score) for challenger in self.entrants(best, used, running, tried)]
        results = self.play([(best | {c.key: c.value}, task) for c, task, _ in heats]) if heats else []
        for (challenger, _, incumbents_score), (score, _) in zip(heats, results, strict=True):
            challenger.leads.append(score - incumbents_score)
        return len(heats)

    def entrants(self, best: Params, used: list[str], running: list[Challenger], tried: set[str]) -> list[Challenger]:
        """The most promising of those that change a `used` parameter, and newcomers, which join the `running`."""
        able = sorted((c for c in running if c.key in used and c.leads), key=lambda c: -c.bound(1))
        crowded = len(able) >= 2 * CHALLENGERS_PER_TASK
        chosen = able[: CHALLENGERS_PER_TASK if crowded else CHALLENGERS_PER_TASK - 1]
        for _ in range(100):
            key = self.rng.choice(used)
            value = self.space.vary(self.rng, key, best[key])
            if len(chosen) < CHALLENGERS_PER_TASK and value != best[key] and repr((key, value)) not in tried:
                tried.add(repr((key, value)))
                newcomer = Challenger(key, value)
                chosen.append(newcomer)
                running.append(newcomer)
        return chosen

    def tune(self) -> Params:
        start = self.halve(self.space.starts, int(OPENING_SHARE * self.budget))
        incumbents = self.race(start, int((1 - CLOSING_SHARE) * self.budget))
        finalists = [incumbents[-1], incumbents[-2], incumbents[(len(incumbents) - 1) // 2], start]
        best = self.halve(finalists, self.budget - self.spent)
        self.run.progress("tuning", self.budget, self.budget, f"{self.spent} episodes played")
        return best
