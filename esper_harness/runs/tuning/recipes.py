"""Choose a recipe for each kind of host, by Thompson sampling from a Gaussian process."""

import itertools
import random
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from esper_core import State
from esper_harness.controllers.plans import Params, Policy
from esper_harness.episodes.pool import Pool
from esper_harness.runs.run import Run
from esper_harness.runs.tuning.search import Search
from esper_harness.tasks.task import task_id

PLAN_SHARE = 0.6  # of the budget, where rules are tuned too
RECIPES_PER_TASK, TASKS_PER_FIT = 5, 16
EXAMPLES_PER_KIND = 4  # hosts whose offers say what a plan costs. They are not trained
# Standard deviations of a gain, as shares of the usual gain for that start: between recipes, tasks and episodes.
RECIPE_SPREAD, TASK_SPREAD, EPISODE_SPREAD = 0.6, 0.6, 0.6

Plans = Callable[[Sequence[State]], dict[str, float]]  # those that suit some hosts, with their rents


def kind_traits(kind: str) -> set[str]:
    return {"any", kind, *kind.split("/")}


def recipe_traits(recipe: str) -> set[str]:
    parts = {part for word in recipe.split() for part in word.split(":")}
    return {"any", f"exactly {recipe}", *recipe.split(), *parts}


class Option(NamedTuple):
    kind: str
    recipe: str
    rent: float  # of its plantings, on a usual host of that kind


def usual_gains(options: Sequence[Option], tried: Tensor, gains: Tensor) -> Tensor:
    """For each option, the root mean square of the gains with its start. A frozen host's are ten times another's."""
    starts = [option.kind.rpartition("/")[2] for option in options]
    index = torch.tensor([starts.index(start) for start in starts])
    squares = torch.full((len(options),), 25.0).index_add(0, index[tried], gains.square())  # as if one had gained 5
    return (squares / (1 + index[tried].bincount(minlength=len(options)))).sqrt()[index]


def likeness(names: Sequence[str], traits: Callable[[str], set[str]], rows: Tensor) -> Tensor:
    """[rows, names]: the cosine between the traits of each name that `rows` picks, and those of every name."""
    distinct = {name: number for number, name in enumerate(dict.fromkeys(names))}
    sets = list(map(traits, distinct))
    every_trait = sorted(set().union(*sets))
    vectors = torch.tensor([[float(trait in some) for trait in every_trait] for some in sets]).double()
    vectors /= vectors.norm(dim=1, keepdim=True)
    index = torch.tensor([distinct[name] for name in names])
    return (vectors @ vectors.T)[index[rows]][:, index]


def beliefs(options: Sequence[Option], trials: Sequence[tuple[int, int, float]]) -> tuple[list[float], list[float]]:
    """The mean and the spread of each option's lead over the twin, after trials of (option, task, lead)."""
    rents = torch.tensor([option.rent for option in options])
    if not trials:
        return (-rents).tolist(), [5 * RECIPE_SPREAD] * len(options)
    tried, tasks, leads = (torch.tensor(column) for column in zip(*trials, strict=True))
    gains = leads + rents[tried]
    scales = usual_gains(options, tried, gains)

    # The covariances: of each trial with each option, and of the noise between trials.
    alike_kinds = likeness([option.kind for option in options], kind_traits, tried)
    alike_recipes = likeness([option.recipe for option in options], recipe_traits, tried)
    prior = torch.tensor(RECIPE_SPREAD**2) * alike_kinds * alike_recipes
    noise = TASK_SPREAD**2 * (tasks[:, None] == tasks) + EPISODE_SPREAD**2 * torch.eye(len(trials))

    # The Gaussian process's posterior, through a Cholesky factor.
    root = torch.linalg.cholesky(prior[:, tried] + noise)
    whitened = torch.linalg.solve_triangular(root, torch.cat([prior, (gains / scales[tried])[:, None]], 1), upper=False)
    explained, evidence = whitened[:, :-1], whitened[:, -1]
    spreads = (RECIPE_SPREAD**2 - explained.square().sum(0)).sqrt()
    return (scales * (evidence @ explained) - rents).tolist(), (scales * spreads).tolist()


class RecipeTuner(Search):
    """Thompson sampling of recipes, for each kind of host. Its tasks all have the prices of the evaluation.

    A Gaussian process over the gains before rent lets a trial tell about similar recipes, and about hosts of the same
    family or start. Alone, each kind would have too few episodes.
    """

    def __init__(self, build: Callable[[Params], Policy], budget: int, seed: int, run: Run, pool: Pool) -> None:
        super().__init__(build, budget, seed, run, pool)
        self.numbers = (n for n in itertools.count() if pool.has_usual_terms(task_id("train", seed, n)))
        self.options: list[Option] = []
        self.trials: list[tuple[int, int, float]] = []

    def plans(self, offered: Plans) -> list[Option]:
        examples = defaultdict(list)
        for task in (task_id("train", self.seed, n) for n in range(4000)):
            if self.pool.has_usual_terms(task):
                examples[self.pool.kind(task)].append(task)
        options = []
        for kind, tasks in sorted(examples.items()):
            states = self.pool.reset(tasks[: min(EXAMPLES_PER_KIND, self.pool.num_envs)])
            options += [Option(kind, plan, rent) for plan, rent in offered(states).items()]
        return options

    def search(self, candidates: list[Option], until: int) -> list[tuple[float, Option]]:
        """The best candidate of each kind, after its expected lead."""
        self.options = list(dict.fromkeys([*self.options, *candidates]))  # an earlier search's trials still count
        options = self.options
        trials = self.trials
        index = {option: i for i, option in enumerate(self.options)}
        entrants = defaultdict(list)
        for option in dict.fromkeys(candidates):
            entrants[option.kind].append(index[option])
        while count := min(TASKS_PER_FIT, (until - self.spent) // (1 + RECIPES_PER_TASK)):
            means, spreads = beliefs(options, trials)
            heats: list[tuple[int | None, int]] = []
            for number in itertools.islice(self.numbers, count):
                kind = self.pool.kind(task_id("train", self.seed, number))
                draws = {i: self.rng.gauss(means[i], spreads[i]) for i in entrants[kind]}
                heats += [(i, number) for i in (None, *sorted(draws, key=lambda i: -draws[i])[:RECIPES_PER_TASK])]
            results = self.play([({"other": "" if i is None else options[i].recipe}, number) for i, number in heats])
            scores = {heat: score for heat, (score, _) in zip(heats, results, strict=True)}
            trials += [(i, n, scores[i, n] - scores[None, n]) for i, n in heats if i is not None]
        means, _ = beliefs(options, trials)
        return [max((means[i], options[i]) for i in numbers) for numbers in entrants.values()]

    def tune(self, offered: Plans, draw_rules: Callable[[random.Random], list[str]] | None) -> Params:
        best = self.search(self.plans(offered), int(self.budget * (PLAN_SHARE if draw_rules else 1)))
        if draw_rules:
            rule_sets = draw_rules(self.rng)
            ruled = [plan._replace(recipe=f"{plan.recipe} {rules}".strip()) for _, plan in best for rules in rule_sets]
            best = self.search(ruled, self.budget)
        self.run.progress("tuning", self.budget, self.budget, f"{self.spent} episodes played")
        return {option.kind: option.recipe if lead > 0 else "" for lead, option in best} | {"other": ""}
