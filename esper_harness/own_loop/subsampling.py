"""A fixed random sample of a user's validation data, so that measuring costs a bounded share of the training."""

import heapq
import itertools
import math
import operator
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import esper_core as core
from esper_harness.growth.host_calls import all_tensors, map_tensors, unpack

__all__: list[str] = []

# A decision's forward passes, as a share of the samples that are trained on between two decisions. A training step
# costs about three forward passes, so this is 4% of the FLOPs, and as much again for each seed.
MEASURED_SHARE = 0.12
SETTLED_SHARE = 0.06  # likewise, while no decision is likely
MIN_SETTLED_INTERVAL = 4
LARGEST_ASSUMED_BATCH = 32  # a grower sees no training batch, so it goes by the validation's, up to this
# A noisy measurement blinds the controller. Samples with many labels each, such as sentences, may be fewer.
MIN_SAMPLES = 256
MIN_SAMPLES_WITH_MANY_LABELS = 32
MIN_LABELS = 1024
# A frozen host's gains are large, and its runs often short. Its sample shrinks to this share of the whole training,
# but to no less than a quarter.
FROZEN_SHARE = 1 / 16


class Unit(NamedTuple):
    """One sample, or a whole batch that cannot be split."""

    key: float  # those with the largest random keys are kept
    number: int
    batch: core.Batch
    samples: int
    splittable: bool


class Sample(NamedTuple):
    batches: list[core.Batch]
    settled_interval: int  # the decisions between two validations of a settled model


def leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, Mapping | tuple | list):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from leaves(part)
    else:
        yield value


def has_rows(batch: core.Batch) -> bool:
    """Whether it is all tensors, with one row for each sample."""
    parts = list(leaves(batch))
    return all(isinstance(x, Tensor) and x.ndim and len(x) == len(parts[0]) for x in parts)


def samples_in(batch: core.Batch) -> int:
    return len(all_tensors(unpack(batch, torch.device("cpu"))[0])[0])


def labels_in(unit: Unit) -> int:
    labels = unpack(unit.batch, torch.device("cpu"))[1]
    is_classes = isinstance(labels, Tensor) and not labels.is_floating_point()
    return int((labels >= 0).sum()) if is_classes else unit.samples


def draw_units(batches: Iterable[core.Batch], size: int) -> tuple[list[Unit], int]:
    """Enough for `size` samples, in random order, and the largest batch's size. It reads all, as data may be sorted."""
    rng = random.Random(0)
    numbers = itertools.count()
    kept: list[Unit] = []  # a heap
    held = largest = 0
    for batch in batches:
        rows = samples_in(batch)
        splittable = has_rows(batch)
        largest = max(largest, rows)
        for row in range(rows if splittable else 1):
            key = rng.random()
            if held >= size and key < kept[0].key:
                continue
            part = map_tensors(operator.itemgetter([row]), batch) if splittable else batch
            unit = Unit(key, next(numbers), part, 1 if splittable else rows, splittable)
            heapq.heappush(kept, unit)
            held += unit.samples
            while held - kept[0].samples >= size:
                held -= heapq.heappop(kept).samples
    return sorted(kept, reverse=True), largest


def smallest_size(units: Sequence[Unit]) -> int:
    """The fewest samples that are not too noisy."""
    samples = labels = 0
    for unit in units:
        if samples >= MIN_SAMPLES or (samples >= MIN_SAMPLES_WITH_MANY_LABELS and labels >= MIN_LABELS):
            break
        samples += unit.samples
        labels += labels_in(unit)
    return samples


def joined(rows: list[core.Batch]) -> core.Batch:
    columns = iter(zip(*map(all_tensors, rows), strict=True))
    return map_tensors(lambda _: torch.cat(next(columns)), rows[0])


def in_batches(units: Sequence[Unit], largest: int) -> list[core.Batch]:
    """Samples of one shape go together.

    The first two batches are run whole at every measurement, to check what is kept of a frozen host, so they are small.
    """

    def shape(sample: core.Batch) -> list[torch.Size]:
        return [x.shape for x in all_tensors(sample)]

    samples = sorted((unit.batch for unit in reversed(units) if unit.splittable), key=shape)
    first = min(32, max(2, len(samples) // 8))
    sizes = itertools.chain([first, max(1, first // 4)], itertools.repeat(largest))
    batches = []
    for _, alike in itertools.groupby(samples, shape):
        left = list(alike)
        while left:
            size = min(next(sizes), largest)
            batches.append(joined(left[:size]))
            left = left[size:]
    return batches + [unit.batch for unit in units if not unit.splittable]


def draw_sample(batches: core.Batches, size: int | None, steps: int | None, decisions: int, frozen: bool) -> Sample:
    """Of the given `size`, or of one that suits a training of this many `steps`."""
    stream = iter(batches)
    first = next(stream)
    trained = (steps or 0) * min(samples_in(first), LARGEST_ASSUMED_BATCH)
    affordable = round(MEASURED_SHARE * trained / decisions)
    units, largest = draw_units(itertools.chain([first], stream), size or max(MIN_SAMPLES, affordable))
    if size is None:
        floor = smallest_size(units)
        if frozen:
            floor = min(floor, max(math.ceil(floor / 4), round(FROZEN_SHARE * trained)))
        size = max(floor, affordable)
    before = itertools.accumulate((unit.samples for unit in units), initial=0)
    units = [unit for unit, samples in zip(units, before, strict=False) if samples < size]
    if not steps:  # a loop with epochs gets a measured state from every `end_epoch`
        return Sample(in_batches(units, largest), 1)
    interval = math.ceil(sum(unit.samples for unit in units) / SETTLED_SHARE / (trained / decisions))
    return Sample(in_batches(units, largest), max(MIN_SETTLED_INTERVAL, interval))
