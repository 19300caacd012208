"""A user's metric over a whole set of batches, in bounded memory.

AUC and F1 must see all outputs at once, so those are kept and joined. Where they are too large for that, a spread of
them is kept, which shows whether the metric is a plain mean over batches.
"""

import copy
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from esper_harness.base.nested import all_tensors, concatenated, map_tensors, parts_of, to_device, with_parts

Metric = Callable[[Any, Any], Tensor | float]  # (output, labels) -> points
IGNORED = -100  # a label that does not count
USUAL_BYTES = 64 << 20  # of outputs and labels
MOST_BYTES = 2 << 30  # for a metric that is no mean
WHY_NOT = (
    f"One that is no mean over samples gets at most {MOST_BYTES >> 30} GB of outputs: pass validation_samples= to "
    "measure fewer, or metric=WholeSet(your_metric) to lift that limit"
)


@dataclass(frozen=True, slots=True)
class WholeSet:
    """`metric=WholeSet(auc)` gets all outputs and labels joined, however large, on the CPU, and padded with -100."""

    metric: Metric

    def __call__(self, output: Any, labels: Any) -> Tensor | float:
        return self.metric(output, labels)


class NeedsMoreRoom(Exception):
    """Measure again: this time more is kept."""


class Result(NamedTuple):
    output: Any
    labels: Any


Change = Callable[[Result], Result]


class Weights(NamedTuple):
    """What a mean over batches may go by."""

    samples: float
    labels: float


def copied_to_cpu(value: Any) -> Any:
    """Without a language model's cache, which is large and no prediction."""
    if isinstance(value, Tensor):
        return value.to("cpu", copy=True)
    if type(value).__name__.endswith("Cache"):
        return None
    parts = parts_of(value)
    return value if parts is None else with_parts(value, list(map(copied_to_cpu, parts)))


def holds_samples(values: Sequence[Any]) -> bool:
    """Whether these batches' lists have an item for each sample, and not one for each part of the batch."""
    items = [item for value in values for item in value]
    if all(isinstance(item, str | int | float | dict) for item in items):
        return True
    lengths = [{x.shape[:1] for x in all_tensors(value)} for value in values]
    return isinstance(values[0], list) and (len(set(map(len, values))) > 1 or any(len(own) > 1 for own in lengths))


def joined(values: Sequence[Any], filler: float) -> Any:
    first = values[0]
    if isinstance(first, Tensor):
        return concatenated(values, filler)
    if isinstance(first, tuple | list) and holds_samples(values):
        return [item for value in values for item in value]
    if parts_of(first) is not None:
        columns = zip(*(parts_of(value) or () for value in values), strict=True)
        return with_parts(first, [joined(column, filler) for column in columns])
    if hasattr(first, "__dict__"):
        first = copy.copy(first)
        vars(first).update(joined(list(map(vars, values)), filler))
    return first


def padded_together(results: Sequence[Result]) -> Result:
    outputs, labels = zip(*results, strict=True)
    return Result(joined(outputs, 0), joined(labels, IGNORED))


def as_one_sequence(results: Sequence[Result]) -> Result:
    """Their samples' positions, end to end, as a batch of one."""
    whole = padded_together([map_tensors(lambda x: x.flatten(0, 1) if x.ndim else x, own) for own in results])
    return map_tensors(lambda x: x[None], whole)


def agree(a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=1e-3, abs_tol=1e-6) or (math.isnan(a) and math.isnan(b))


def mean(values: Sequence[float], weights: Sequence[float]) -> float:
    return sum(value * weight for value, weight in zip(values, weights, strict=True) if weight) / (sum(weights) or 1)


class Scorer:
    """The metric, and how much is kept for it."""

    def __init__(self, metric: Metric) -> None:
        self.metric = metric
        self.room = math.inf if isinstance(metric, WholeSet) else USUAL_BYTES

    def score(self, result: Result, device: torch.device) -> float:
        result = result if isinstance(self.metric, WholeSet) else to_device(result, device)
        return float(torch.as_tensor(self.metric(*result), dtype=torch.float32).mean())

    def try_score(self, result: Result, device: torch.device, change: Change = lambda result: result) -> float:
        with suppress(Exception):  # as an AUC may on a batch with one class, or any metric on padding
            return self.score(change(result), device)
        return math.nan

    def score_together(self, results: Sequence[Result], samples: Sequence[float], device: torch.device) -> float:
        """Batches of different shapes are joined in a way that changes the value of none, or else averaged."""
        if len(results) == 1:
            return self.score(results[0], device)
        whole = padded_together(results)
        shapes = {frozenset(x.shape[1:] for x in all_tensors(result)) for result in results}
        if len(shapes) == 1 or isinstance(self.metric, WholeSet):
            return self.score(whole, device)
        no_rows = map_tensors(lambda x: x[:0], whole)
        alone = [self.try_score(own, device) for own in results]

        def is_harmless(change: Change) -> bool:
            return all(map(agree, alone, (self.try_score(own, device, change) for own in results)))

        if is_harmless(lambda own: padded_together([own, no_rows])):
            return self.score(whole, device)
        if is_harmless(lambda own: as_one_sequence([own])):
            return self.score(as_one_sequence(results), device)
        return mean(alone, samples)


class Results:
    """One pass over the batches. Every `stride`-th is kept; of the others, only the metric's value."""

    def __init__(self, scorer: Scorer) -> None:
        self.scorer = scorer
        self.kept: list[tuple[Result, Weights]] = []
        self.scored: list[tuple[float, Weights]] = []
        self.extremes: list[tuple[float, Result, Weights]] = []  # of those, the lowest and the highest
        self.stride = 1
        self.size = 0

    def add(self, result: Result, weights: Weights, device: torch.device) -> None:
        if (len(self.kept) + len(self.scored)) % self.stride:
            self.score_and_drop([(result, weights)], device)
            return
        self.kept.append((copied_to_cpu(result), weights))
        self.size += sum(x.nbytes for x in all_tensors(result))
        if self.size > self.scorer.room and len(self.kept) > 2:
            self.score_and_drop(self.kept[1::2], device)
            self.kept = self.kept[::2]
            self.stride *= 2
            self.size = sum(x.nbytes for x in all_tensors(self.kept))

    def score_and_drop(self, results: Sequence[tuple[Result, Weights]], device: torch.device) -> None:
        """The extremes stay, since batches with equal values would pass for a mean under any metric."""
        for result, weights in results:
            value = self.scorer.try_score(result, device)
            self.scored.append((value, weights))
            if not (self.extremes and self.extremes[0][0] <= value <= self.extremes[-1][0]):
                ranked = sorted([*self.extremes, (value, copied_to_cpu(result), weights)], key=lambda item: item[0])
                self.extremes = [ranked[0], ranked[-1]]

    def value(self, device: torch.device, ranks: Any) -> float:
        """Over all `ranks` of a process group. It is NaN if it cannot be had within the limit."""
        by_rank: list[Any] = [(self.kept, self.scored, self.extremes)]
        if ranks is not None:
            by_rank *= dist.get_world_size(ranks)
            dist.all_gather_object(by_rank, by_rank[0], ranks)
        kept, scored, extremes = ([item for own in column for item in own] for column in zip(*by_rank, strict=True))
        results, weights = zip(*kept, *(item[1:] for item in extremes), strict=True)
        together = self.scorer.score_together(results, [own.samples for own in weights], device)
        if not scored:
            return together
        alone = [self.scorer.try_score(result, device) for result in results]
        values, all_weights = zip(*zip(alone, weights[: len(kept)], strict=False), *scored, strict=True)
        for by, all_by in zip(zip(*weights, strict=True), zip(*all_weights, strict=True), strict=True):
            whole = mean(values, all_by)
            if math.isfinite(whole) and agree(mean(alone, by), together):
                return whole
        if self.scorer.room < MOST_BYTES:
            self.scorer.room = MOST_BYTES
            raise NeedsMoreRoom
        return math.nan
