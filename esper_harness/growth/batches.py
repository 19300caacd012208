"""What a batch is: its inputs and labels, its samples, the ways to read a user's, and small examples of one.

A batch that has been read is (inputs, labels), or a mapping of keywords with any labels among them.
"""

import itertools
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from esper_core import Batch, Batches, Inputs, UserError
from esper_harness.base.nested import all_tensors, leaves, map_tensors, parts_of, to_device, with_parts

LABEL_NAME = re.compile(r".*label.*|(start|end)_positions|targets?|y")
Reading = Callable[[Any], Batch]  # from the user's batch to (inputs, labels), or to a mapping of keywords
MAX_TRIALS = 24


class Keywords(dict[str, Any]):
    """Inputs that the host gets whole, with any labels among them."""


class Through(NamedTuple):
    """Inputs that reach the host through a trainer's own step. `run(batch)` gives an `Outcome`."""

    run: Callable[[Any], Any]
    batch: Any


class Example(NamedTuple):
    """One input in two sizes, which show where a model's tensors have their samples."""

    small: Inputs
    large: Inputs | None  # None if it cannot be resized. Every tensor's first axis then counts as its samples
    samples: int = 2  # in the small one


def has_rows(batch: Batch) -> bool:
    """Whether it is all tensors, with one row for each sample."""
    parts = [part for part in leaves(batch) if part is not None and not callable(part)]
    return all(isinstance(x, Tensor) and x.ndim and len(x) == len(parts[0]) for x in parts)


def label_names(batch: Mapping[str, Any]) -> list[str]:
    return ["labels"] if "labels" in batch else [name for name in batch if LABEL_NAME.fullmatch(name)]


def labels_of(batch: Mapping[str, Any]) -> Any:
    """One entry; a dict of several, such as an answer's start and end; or None."""
    found = {name: batch[name] for name in label_names(batch)}
    return found if len(found) > 1 else next(iter(found.values()), None)


def unpack(batch: Batch, device: torch.device) -> tuple[Inputs, Any]:
    """A batch's inputs and labels, on the device."""
    if isinstance(batch, Mapping):
        batch = to_device(batch, device)
        return batch, labels_of(batch)
    if not (isinstance(batch, tuple | list) and len(batch) == 2):
        raise UserError("a batch must be (inputs, labels), or a mapping that the model takes as keywords, of tensors")
    return to_device(batch[0], device), to_device(batch[1], device)


def samples_in(batch: Batch) -> int:
    """Where the samples are not the first tensor's rows, the labels tell their number."""
    inputs, labels = (batch, labels_of(batch)) if isinstance(batch, Mapping) else batch
    lengths = [len(x) for x in all_tensors([inputs] if has_rows(batch) else [labels, inputs]) if x.ndim]
    return lengths[0] if lengths else 1


def labels_in(batch: Batch) -> int:
    """The class labels that count, or else the samples."""
    labels = labels_of(batch) if isinstance(batch, Mapping) else batch[1]
    is_classes = isinstance(labels, Tensor) and not labels.is_floating_point()
    return int((labels >= 0).sum()) if is_classes else samples_in(batch)


# ------------------------------------------------------------------------------------------------------------- readings


def as_it_is(batch: Any) -> Batch:
    return batch


def without_labels(batch: Mapping[str, Any]) -> Batch:
    names = label_names(batch)
    return {name: value for name, value in batch.items() if name not in names}, labels_of(batch)


def readings_of(batch: Any, own_loss: bool) -> list[Reading]:
    """The likeliest first. Where no labels can be told apart, a user's `own_loss` gets all that might be them."""
    if isinstance(batch, Mapping):
        return [lambda b: (Keywords(b), labels_of(b)), without_labels, lambda b: ((b,), labels_of(b))]
    whole: list[Reading] = [lambda b: ((b,), b if own_loss else None)]
    if not isinstance(batch, tuple | list):
        return whole
    if len(batch) == 1:
        return [lambda b: ((b[0],), b[0] if own_loss else None), *whole]
    if len(batch) == 2:
        return [as_it_is, lambda b: ((b[0],), b[1]), lambda b: (tuple(b), b[1]), *whole]
    return [lambda b: (tuple(b[:-1]), b[-1]), lambda b: ((b[0],), tuple(b[1:])), *whole]


@dataclass(frozen=True, slots=True)
class ReadBatches:
    """Batches that are converted each time that they are read."""

    batches: Batches
    reading: Reading

    def __iter__(self) -> Iterator[Batch]:
        return map(self.reading, self.batches)


def read_with(batches: Batches, reading: Reading) -> Batches:
    if reading is as_it_is:
        return batches
    return list(map(reading, batches)) if isinstance(batches, list | tuple) else ReadBatches(batches, reading)


def through(run: Callable[[Any], Any], batch: Any) -> Batch:
    """A batch for the user's own step. Its labels, if they can be told, serve only the metric."""
    if isinstance(batch, Mapping):
        return Through(run, batch), labels_of(batch)
    return Through(run, batch), batch[-1] if isinstance(batch, tuple | list) and len(batch) > 1 else None


def largest_batch(batches: Batches) -> Batch:
    """That with the largest samples, since a short one says too little of what the model can take."""
    near = batches if isinstance(batches, list | tuple) else itertools.islice(batches, 8)

    def sample_size(batch: Batch) -> int:
        return sum(math.prod(x.shape[1:]) for x in all_tensors(batch)[:1])

    return max(near, key=sample_size)


# ------------------------------------------------------------------------------------------------------------- examples


def repeat_first(inputs: Inputs, samples: int) -> Inputs:
    """A batch of the first sample alone. A tensor of another length than the first, such as a mask, stays whole."""
    rows = all_tensors(inputs)[0].shape[:1]
    return map_tensors(lambda x: x[[0] * samples] if x.shape[:1] == rows else x, inputs)


def as_example(inputs: Inputs | Example) -> Example:
    return inputs if isinstance(inputs, Example) else Example(repeat_first(inputs, 2), repeat_first(inputs, 3))


def repeat_in_lists(value: Any, rows: int, samples: int) -> Any:
    """Where lists hold the samples, as for images of different sizes."""
    if isinstance(value, list) and len(value) == rows:
        return value[:1] * samples
    if isinstance(value, Tensor):
        return value[[0] * samples] if value.shape[:1] == (rows,) else value
    parts = parts_of(value)
    return value if parts is None else with_parts(value, [repeat_in_lists(part, rows, samples) for part in parts])


def repeat_along(inputs: Inputs, axes: Sequence[int | None], samples: int) -> Inputs:
    """With one axis for each tensor, or None to leave it whole."""
    left = iter(axes)

    def repeat(x: Tensor) -> Tensor:
        axis = next(left)
        return x if axis is None else x.index_select(axis, x.new_zeros(samples, dtype=torch.long))

    return map_tensors(repeat, inputs)


def other_examples(inputs: Inputs) -> Iterator[Example]:
    """One for each way in which the tensors could share an axis of samples."""
    tensors = all_tensors(inputs)
    for rows in dict.fromkeys(tensors[0].shape[:2] if tensors else ()):
        choices = [[*(axis for axis, size in enumerate(x.shape) if size == rows), None] for x in tensors]
        for axes in itertools.islice(itertools.product(choices[0][:-1], *choices[1:]), MAX_TRIALS):
            yield Example(repeat_along(inputs, axes, 2), repeat_along(inputs, axes, 3))


def examples_of(inputs: Inputs) -> Iterator[tuple[Example, bool]]:
    """The likeliest first, each with whether it takes the samples to lie along the first axis."""
    parts = parts_of(inputs.batch if isinstance(inputs, Through) else inputs) or ()
    if listed := next((part for part in parts if isinstance(part, list) and all_tensors(part)), None):
        yield Example(repeat_in_lists(inputs, len(listed), 2), repeat_in_lists(inputs, len(listed), 3)), False
    if any(x.ndim for x in all_tensors(inputs)[:1]):
        yield as_example(inputs), True
    yield from ((example, False) for example in other_examples(inputs))


def whole_example(inputs: Inputs) -> Example:
    return Example(inputs, None, next((len(x) for x in all_tensors(inputs)[:1] if x.ndim), 1))
