"""Means with bootstrap intervals."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

__all__ = ["estimate"]

RESAMPLES = 4000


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
