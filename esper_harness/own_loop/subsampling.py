"""A fixed random sample of a user's validation data, so that measuring costs a bounded share of the training."""

import heapq
import itertools
import math
import operator
import random
from collections.abc import Iterable, Sequence, Sized
from typing import NamedTuple

import torch
from torch.utils.data import DataLoader, IterableDataset

import esper_core as core
from esper_harness.base.nested import all_tensors, concatenated, map_tensors
from esper_harness.growth.batches import Reading, has_rows, labels_in, samples_in

# A decision's forward passes, as a share of the samples that are trained on between two decisions. A training step
# costs about three forward passes, so this is 4% of the FLOPs, and as much again for each seed.
MEASURED_SHARE = 0.12
SETTLED_SHARE = 0.03  # likewise, while no decision is likely
MIN_SETTLED_INTERVAL = 4
LARGEST_ASSUMED_BATCH = 32  # a grower sees no training batch, so it goes by the validation's, up to this
# A noisy measurement blinds the controller. Samples with many labels each, such as sentences, may be fewer.
MIN_SAMPLES = 256
MIN_SAMPLES_WITH_MANY_LABELS = 32
MIN_LABELS = 1024
# A frozen host's gains are large, and its runs often short. Its sample shrinks to this share of the whole training,
# but to no less than a quarter.
FROZEN_SHARE = 1 / 32
MAX_STREAMED_BATCHES = 1000  # data with no length may have no end


class Unit(NamedTuple):
    """One sample, or a whole batch that cannot be split."""

    key: float  # those with the largest random keys are kept
    number: int
    batch: core.Batch
    samples: int
    splittable: bool


class SamplePlan(NamedTuple):
    size: int | None  # None for one that suits the training's steps
    steps: int | None
    decisions: int
    batch_size: int
    frozen: bool  # the host, mostly
    by_row: bool  # whether batches may be split along their first axis


class Sample(NamedTuple):
    batches: list[core.Batch]
    settled_interval: int  # the decisions between two validations of a settled model


def has_length(batches: core.Batches) -> bool:
    source = batches.dataset if isinstance(batches, DataLoader) else batches
    return isinstance(source, Sized)


def seems_endless(batches: core.Batches) -> bool:
    return not has_length(batches) and any(True for _ in itertools.islice(batches, MAX_STREAMED_BATCHES, None))


def enough_of(batches: core.Batches, samples: int) -> core.Batches:
    """Of a long DataLoader, batches from all over it; of a stream, its start; of anything else, all."""
    if not has_length(batches):
        return itertools.islice(batches, max(MAX_STREAMED_BATCHES, samples))
    if type(batches) is DataLoader and batches.batch_sampler and not isinstance(batches.dataset, IterableDataset):
        indices = list(batches.batch_sampler)
        if len(indices) > samples:
            chosen = random.Random(0).sample(indices, samples)
            return DataLoader(batches.dataset, batch_sampler=chosen, collate_fn=batches.collate_fn)
    return batches


def draw_units(batches: Iterable[core.Batch], size: int, by_row: bool) -> tuple[list[Unit], int]:
    """Enough for `size` samples, in random order, and the largest batch's size. It reads all, as data may be sorted."""
    rng = random.Random(0)
    numbers = itertools.count()
    kept: list[Unit] = []  # a heap
    held = largest = 0
    for batch in batches:
        rows = samples_in(batch)
        splittable = by_row and has_rows(batch)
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


def smallest_size(units: Sequence[Unit], share: float = 1.0) -> int:
    """The fewest samples that are not too noisy, or that have this `share` of the labels which that takes."""
    samples = labels = 0
    for unit in units:
        has_many_labels = samples >= share * MIN_SAMPLES_WITH_MANY_LABELS and labels >= share * MIN_LABELS
        if has_many_labels or samples >= share * MIN_SAMPLES:
            break
        samples += unit.samples
        labels += labels_in(unit.batch)
    return samples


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
            batches.append(concatenated(left[:size]))
            left = left[size:]
    return batches + [unit.batch for unit in units if not unit.splittable]


def draw_sample(batches: core.Batches, reading: Reading, plan: SamplePlan) -> Sample:
    size, steps, decisions, batch_size, frozen, by_row = plan
    trained = (steps or 0) * min(batch_size, LARGEST_ASSUMED_BATCH)
    affordable = round(MEASURED_SHARE * trained / decisions)
    most = size or max(MIN_SAMPLES, affordable)
    units, largest = draw_units(map(reading, enough_of(batches, most)), most, by_row)
    if size is None:
        floor = smallest_size(units)
        if frozen:
            floor = min(floor, max(smallest_size(units, 1 / 4), round(FROZEN_SHARE * trained)))
        size = max(floor, affordable)
    before = itertools.accumulate((unit.samples for unit in units), initial=0)
    units = [unit for unit, samples in zip(units, before, strict=False) if samples < size]
    if not steps:  # a loop with epochs gets a measured state from every `end_epoch`
        return Sample(in_batches(units, largest), 1)
    interval = math.ceil(sum(unit.samples for unit in units) / SETTLED_SHARE / (trained / decisions))
    return Sample(in_batches(units, largest), max(MIN_SETTLED_INTERVAL, interval))
