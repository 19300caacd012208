"""Play many settings of a hand-written controller on training tasks, and keep the results."""

import json
import random
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any

from esper_core import Action, State, derive_seed
from esper_harness.controllers.plans import Params, Policy
from esper_harness.episodes.pool import Pool
from esper_harness.runs.run import Run
from esper_harness.tasks.task import task_id


class Lineup:
    """A different policy in each episode."""

    def __init__(self, policies: Sequence[Policy]) -> None:
        self.policies = policies

    def act(self, states: Sequence[State], memory: Any) -> tuple[list[Action], Any]:
        memory = memory or [{} for _ in states]
        return [p.decide(state, notes) for p, state, notes in zip(self.policies, states, memory, strict=True)], memory


class Search:
    """Its checkpoint is every result so far. A search is deterministic, so a resumed run replays it from those."""

    def __init__(self, build: Callable[[Params], Policy], budget: int, seed: int, run: Run, pool: Pool) -> None:
        self.build = build
        self.budget = budget
        self.seed = seed
        self.run = run
        self.pool = pool
        self.results: dict[str, tuple[float, list[str]]] = run.checkpoint["tuner"] if run.checkpoint else {}
        self.rng = random.Random(derive_seed(seed))
        self.spent = 0

    def play(self, trials: Sequence[tuple[Params, int]]) -> list[tuple[float, list[str]]]:
        """The validation score of each (parameters, task number), and the parameters that it read."""
        keys = [json.dumps(trial) for trial in trials]
        new = [(key, trial) for key, trial in zip(keys, trials, strict=True) if key not in self.results]
        for first in range(0, len(new), self.pool.num_envs):
            batch = new[first : first + self.pool.num_envs]
            policies = [self.build(params) for _, (params, _) in batch]
            episodes = self.pool.play(Lineup(policies), [task_id("train", self.seed, n) for _, (_, n) in batch])
            for (key, _), policy, episode in zip(batch, policies, episodes, strict=True):
                self.results[key] = episode.validation_score, sorted(policy.used)
            self.run.save({"tuner": self.results})
        self.spent += len(trials)
        results = [self.results[key] for key in keys]
        self.run.progress("tuning", self.spent, self.budget, f"validation score {fmean(r[0] for r in results):.1f}")
        return results
