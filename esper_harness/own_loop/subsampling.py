"""A fixed random sample of a user's validation data, so that measuring costs a bounded share of the training."""

import heapq
import itertools
import random
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

import esper_core as core
from esper_harness.growth.host_calls import all_tensors, map_tensors, unpack

__all__: list[str] = []

# A decision's forward passes, as a share of the samples that are trained on between two decisions. A training step
# costs about three forward passes, so this is 4% of the FLOPs, and as much again for each seed.
MEASURED_SHARE = 0.12
LARGEST_ASSUMED_BATCH = 32  # a grower sees no training batch, so it goes by the validation's, up to this
# A noisy measurement blinds the controller. Samples with many labels each, such as sentences, may be fewer.
MIN_SAMPLES, MIN_SAMPLES_WITH_MANY_LABELS, MIN_LABELS = 256, 32, 1024


def sample_size(batch: core.Batch, steps_per_decision: float) -> int:
    inputs, labels = unpack(batch, torch.device("cpu"))
    rows = len(all_tensors(inputs)[0])
    floor = MIN_SAMPLES
    if isinstance(labels, Tensor) and not labels.is_floating_point():
        labels_per_sample = max(1, int((labels >= 0).sum()) // rows)
        floor = min(MIN_SAMPLES, max(MIN_SAMPLES_WITH_MANY_LABELS, -(-MIN_LABELS // labels_per_sample)))
    return max(floor, round(MEASURED_SHARE * steps_per_decision * min(rows, LARGEST_ASSUMED_BATCH)))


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


def joined(rows: list[core.Batch]) -> core.Batch:
    columns = iter(zip(*map(all_tensors, rows), strict=True))
    return map_tensors(lambda _: torch.cat(next(columns)), rows[0])


def draw_sample(batches: core.Batches, size: int) -> core.Batches:
    """`size` samples from all over, since data may be sorted by class. Batches that cannot be split are all kept."""
    rng = random.Random(0)
    kept = list[tuple[float, int, Any]]()
    count = 0
    largest = 1
    whole = []
    for batch in batches:
        if not has_rows(batch):
            return batches
        rows = len(all_tensors(batch)[0])
        for row in range(rows):  # those with the largest keys stay
            key = rng.random()
            if len(kept) < size or key > kept[0][0]:
                sample = map_tensors(lambda x, row=row: x[row : row + 1].clone(), batch)  # type: ignore[misc]
                (heapq.heappush if len(kept) < size else heapq.heapreplace)(kept, (key, count + row, sample))
        count = count + rows
        largest = max(largest, rows)
        if count <= size:
            whole.append(map_tensors(torch.clone, batch))
    if count <= size:
        return whole

    def shape(row: core.Batch) -> list[torch.Size]:
        return [x.shape for x in all_tensors(row)]

    samples = sorted((sample for *_, sample in sorted(kept)), key=shape)
    result = []
    for _, alike in itertools.groupby(samples, shape):
        group = list(alike)
        result += [joined(group[first : first + largest]) for first in range(0, len(group), largest)]
    return result
