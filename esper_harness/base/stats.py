"""Means with bootstrap intervals, and how much it would take to tell two of them apart."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

RESAMPLES = 4000
SURE_ERRORS = 2.8  # a true difference of this many standard errors shows at the 95% level four times in five


class Estimate(NamedTuple):
    mean: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.mean:+.2f}" + ("" if np.isnan(self.low) else f" [{self.low:+.2f}, {self.high:+.2f}]")


def estimate(values: ArrayLike, minus: ArrayLike | None = None) -> Estimate:
    """The mean of [seeds, tasks] values, less that of `minus`, with a 95% percentile interval.

    Tasks are resampled in pairs, and each side's seeds apart. One task gives no interval.
    """
    sides = [np.atleast_2d(np.asarray(side, float)) for side in (values, minus) if side is not None]
    signs = (1, -1)[: len(sides)]
    tasks = sides[0].shape[1]
    mean = float(sum(sign * side.mean() for sign, side in zip(signs, sides, strict=True)))
    if tasks < 2:
        return Estimate(mean, np.nan, np.nan)
    rng = np.random.default_rng(0)

    def weights(count: int) -> np.ndarray:
        return rng.multinomial(count, np.full(count, 1 / count), RESAMPLES) / count

    by_task = weights(tasks)
    means = sum(s * ((weights(len(side)) @ side) * by_task).sum(1) for s, side in zip(signs, sides, strict=True))
    low, high = np.percentile(means, (2.5, 97.5))
    return Estimate(mean, float(low), float(high))


def seed_variance(values: np.ndarray) -> float:
    """Of [seeds, tasks]: the variance between the seeds that no number of tasks would average away."""
    seeds, tasks = values.shape
    if seeds < 2:
        return 0.0
    residuals = values - values.mean(0) - values.mean(1, keepdims=True) + values.mean()
    residual_variance = np.square(residuals).sum() / ((seeds - 1) * (tasks - 1))
    return max(0.0, float(values.mean(1).var(ddof=1) - residual_variance / tasks))


def needed_to_settle(values: np.ndarray, minus: np.ndarray) -> tuple[int, int]:
    """The seeds for each side, and the tasks, that would show a difference of the size seen, which must not be 0.

    Both are [seeds, two or more tasks]. Where the seeds differ, they and the tasks each get half of the variance.
    """
    differences = values.mean(0) - minus.mean(0)
    by_seed = seed_variance(values) + seed_variance(minus)
    allowed = (differences.mean() / SURE_ERRORS) ** 2 / (2 if by_seed else 1)
    return math.ceil(by_seed / allowed), math.ceil(differences.var(ddof=1) / allowed)
