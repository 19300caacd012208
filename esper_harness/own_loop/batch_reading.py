"""Find out how a model takes a user's batches: which part is its input, and where that has its samples."""

import inspect
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import esper_core as core
from esper_core import UserError
from esper_harness.base.errors import describe
from esper_harness.growth.host_calls import (
    Example,
    Keywords,
    Through,
    all_tensors,
    as_example,
    call_host,
    inspecting,
    label_names,
    labels_of,
    map_tensors,
    parts_of,
    unpack,
    with_parts,
)
from esper_harness.growth.tracing import Call, trace

__all__: list[str] = []

Reading = Callable[[Any], core.Batch]  # from the user's batch to (inputs, labels), or to a mapping of keywords
MAX_TRIALS = 24


def as_it_is(batch: Any) -> core.Batch:
    return batch


def without_labels(batch: Mapping[str, Any]) -> core.Batch:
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


def is_usual(host: nn.Module, batch: Any) -> bool:
    """Whether it surely goes to the host as `call_host` would pass it."""
    parameters = inspect.signature(host.forward).parameters
    if isinstance(batch, Mapping):
        takes_anything = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values())
        return batch.keys() - (set() if takes_anything else {"labels"}) <= parameters.keys()
    required = [p for p in parameters.values() if p.default is p.empty and p.kind == p.POSITIONAL_OR_KEYWORD]
    return isinstance(batch, tuple | list) and len(batch) == 2 and isinstance(batch[0], Tensor) and len(required) < 2


@torch.no_grad()
def find_reading(host: nn.Module, batch: Any, own_loss: bool) -> Reading:
    """The first under which the host runs."""
    if isinstance(batch, tuple) and isinstance(batch[0], Through):
        return as_it_is
    if is_usual(host, batch):
        return as_it_is
    errors = []
    for reading in readings_of(batch, own_loss):
        try:
            with inspecting(host):
                call_host(host, unpack(reading(batch), next(host.parameters()).device)[0])
        except Exception as error:
            errors.append(error)
        else:
            return reading
    raise UserError(
        f"the model fails on the first validation batch with {describe(errors[0])}. A batch must be (inputs, labels), "
        "a mapping that the model takes as keywords, or something that it takes as one argument"
    ) from errors[0]


@dataclass(frozen=True, slots=True)
class ReadBatches:
    """Batches that are converted each time that they are read."""

    batches: core.Batches
    reading: Reading

    def __iter__(self) -> Iterator[core.Batch]:
        return map(self.reading, self.batches)


def read_with(batches: core.Batches, reading: Reading) -> core.Batches:
    if reading is as_it_is:
        return batches
    return list(map(reading, batches)) if isinstance(batches, list | tuple) else ReadBatches(batches, reading)


def through(run: Callable[[Any], Any], batch: Any) -> core.Batch:
    """A batch for the user's own step. Its labels, if they can be told, serve only the metric."""
    if isinstance(batch, Mapping):
        return Through(run, batch), labels_of(batch)
    return Through(run, batch), batch[-1] if isinstance(batch, tuple | list) and len(batch) > 1 else None


def largest_batch(batches: core.Batches) -> core.Batch:
    """That with the largest samples, since a short one says too little of what the model can take."""
    near = batches if isinstance(batches, list | tuple) else itertools.islice(batches, 8)

    def sample_size(batch: core.Batch) -> int:
        return sum(math.prod(x.shape[1:]) for x in all_tensors(batch)[:1])

    return max(near, key=sample_size)


def repeat_in_lists(value: Any, rows: int, samples: int) -> Any:
    """Where lists hold the samples, as for images of different sizes."""
    if isinstance(value, list) and len(value) == rows:
        return value[:1] * samples
    if isinstance(value, Tensor):
        return value[[0] * samples] if value.shape[:1] == (rows,) else value
    parts = parts_of(value)
    return value if parts is None else with_parts(value, [repeat_in_lists(part, rows, samples) for part in parts])


def repeat_along(inputs: core.Inputs, axes: Sequence[int | None], samples: int) -> core.Inputs:
    """With one axis for each tensor, or None to leave it whole."""
    left = iter(axes)

    def repeat(x: Tensor) -> Tensor:
        axis = next(left)
        return x if axis is None else x.index_select(axis, x.new_zeros(samples, dtype=torch.long))

    return map_tensors(repeat, inputs)


def other_examples(inputs: core.Inputs) -> Iterator[Example]:
    """One for each way in which the tensors could share an axis of samples."""
    tensors = all_tensors(inputs)
    for rows in dict.fromkeys(tensors[0].shape[:2] if tensors else ()):
        choices = [[*(axis for axis, size in enumerate(x.shape) if size == rows), None] for x in tensors]
        for axes in itertools.islice(itertools.product(choices[0][:-1], *choices[1:]), MAX_TRIALS):
            yield Example(repeat_along(inputs, axes, 2), repeat_along(inputs, axes, 3))


class Traced(NamedTuple):
    example: Example
    calls: list[Call]
    has_rows: bool  # whether the samples lie along the first axis of every tensor


def trace_batch(host: nn.Module, batch: core.Batch, trusts_first_axis: bool) -> Traced:
    """With the first example under which the host runs, and takes the samples for samples; or else the whole batch."""
    inputs, _ = unpack(batch, next(host.parameters()).device)
    tensors = all_tensors(inputs)
    lists = [
        part
        for part in parts_of(inputs.batch if isinstance(inputs, Through) else inputs) or ()
        if isinstance(part, list) and all_tensors(part)
    ]
    listed = [Example(*(repeat_in_lists(inputs, len(part), n) for n in (2, 3))) for part in lists[:1]]
    usual = [as_example(inputs)] if tensors and tensors[0].ndim else []
    for example in itertools.chain(listed, usual, other_examples(inputs)):
        is_usual_one = any(example is other for other in usual)
        with suppress(Exception):
            calls = trace(host, example)
            if (is_usual_one and trusts_first_axis) or not takes_samples_for_time(calls):
                return Traced(example, calls, is_usual_one)
    whole = Example(inputs, None, len(tensors[0]) if usual else 1)
    try:
        return Traced(whole, trace(host, whole), False)
    except (IndexError, KeyError, RuntimeError, TypeError, ValueError, AttributeError) as error:
        raise UserError(f"the model fails on the first validation batch with {describe(error)}") from error


def takes_samples_for_time(calls: Sequence[Call]) -> bool:
    """A recurrent or an attention layer says where it expects them."""
    for call in calls:
        if isinstance(call.module, nn.RNNBase | nn.MultiheadAttention) and isinstance(call.input, Tensor):
            if call.input.ndim == 3 and call.input_batch_axis == int(call.module.batch_first):
                return True
    return False
