"""Means with intervals, and how much it would take to tell two of them apart."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

SURE_ERRORS = 2.8  # a true difference of this many standard errors shows at the 95% level four times in five


class Estimate(NamedTuple):
    mean: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.mean:+.2f}" + ("" if np.isnan(self.low) else f" [{self.low:+.2f}, {self.high:+.2f}]")


def t_quantile(degrees: float) -> float:
    """The 97.5th percentile of Student's t. In t = sqrt(degrees) x tan(angle), its density is a power of the cosine."""
    degrees = min(degrees, 1000)
    angles = np.linspace(0, np.pi / 2, 20_000, endpoint=False)
    mass = np.cumsum(np.cos(angles) ** (degrees - 1))
    return math.sqrt(degrees) * math.tan(np.interp(0.95 * mass[-1], mass, angles))


def estimate(values: ArrayLike, minus: ArrayLike | None = None, shared: Sequence[Any] = ()) -> Estimate:
    """The mean of [seeds, tasks] values, less that of `minus`, with Welch's 95% interval.

    The tasks, which are paired, and each side's seeds add their variances. Tasks with one true value in `shared`, such
    as a pretrained host's name, count as one cluster. One cluster gives no interval.
    """
    sides = [np.atleast_2d(np.asarray(side, float)) for side in (values, minus) if side is not None]
    by_task = sides[0].mean(0) - (sides[1].mean(0) if len(sides) > 1 else 0)
    mean = float(by_task.mean())
    names = [f"{name or task}" for task, name in itertools.zip_longest(range(len(by_task)), shared)]
    cluster = np.unique(names, return_inverse=True)[1]
    totals = np.bincount(cluster, by_task - mean)
    if len(totals) < 2:
        return Estimate(mean, np.nan, np.nan)
    # Each is the variance of the mean that one source brings, and its degrees of freedom.
    sources = [(totals.var(ddof=1) * len(totals) / len(by_task) ** 2, len(totals) - 1)]
    sources += [(side.mean(1).var(ddof=1) / len(side), len(side) - 1) for side in sides if len(side) > 1]
    variance = sum(part for part, _ in sources)
    if not variance > 0:
        return Estimate(mean, mean, mean)
    degrees = 1 / sum((part / variance) ** 2 / own for part, own in sources)
    width = t_quantile(degrees) * math.sqrt(variance)
    return Estimate(mean, mean - width, mean + width)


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
