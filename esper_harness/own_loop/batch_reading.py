"""Try a user's batch on the model, to find which of its readings and examples the model takes."""

import inspect
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import esper_core as core
from esper_core import UserError
from esper_harness.base.errors import describe
from esper_harness.growth.batches import (
    Example,
    Reading,
    Through,
    as_it_is,
    examples_of,
    readings_of,
    unpack,
    whole_example,
)
from esper_harness.growth.host_calls import call_host, inspecting
from esper_harness.growth.tracing import Call, trace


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


class Traced(NamedTuple):
    example: Example
    calls: list[Call]
    has_rows: bool  # whether the samples lie along the first axis of every tensor


def trace_batch(host: nn.Module, batch: core.Batch) -> Traced:
    """With the first example under which the host runs, and takes the samples for samples; or else the whole batch."""
    inputs, _ = unpack(batch, next(host.parameters()).device)
    for example, by_rows in examples_of(inputs):
        with suppress(Exception):
            calls = trace(host, example)
            if not takes_samples_for_time(calls):
                return Traced(example, calls, by_rows)
    whole = whole_example(inputs)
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
