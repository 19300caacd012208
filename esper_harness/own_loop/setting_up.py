"""Check a grower's arguments, and study its validation data, before the host is touched."""

import itertools
import math
import numbers
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor, nn

import esper_core as core
from esper_core import UserError
from esper_harness.base.errors import describe
from esper_harness.growth.batches import largest_batch, read_with, samples_in
from esper_harness.growth.host_calls import is_mostly_frozen, own_parameters
from esper_harness.growth.metrics import Objective, choose_objective
from esper_harness.growth.whole_set import Metric
from esper_harness.own_loop.batch_reading import Traced, find_reading, trace_batch
from esper_harness.own_loop.subsampling import MAX_STREAMED_BATCHES, SamplePlan, draw_sample, seems_endless


def check_counts(epochs: int | None, steps: int | None, validation_samples: int | None) -> None:
    if epochs is None and steps is None:
        raise UserError("give the grower epochs, or steps=: it needs to know how long the training is")
    for name, count in {"epochs": epochs, "steps": steps, "validation_samples": validation_samples}.items():
        if count is not None and not (count >= 1 and float(count).is_integer()):
            raise UserError(f"{name} must be at least 1, and whole, not {count}")
    if epochs and steps and epochs > steps:
        raise UserError(f"{epochs} decisions (epochs) do not fit into {steps} steps")


def check_amounts(rent: Any, compute_rent: Any, seed_lr: Any, seed: Any) -> None:
    def is_finite(number: Any) -> bool:
        return isinstance(number, numbers.Real | Tensor) and math.isfinite(number)

    for name, price in {"rent": rent, "compute_rent": compute_rent}.items():
        if not is_finite(price):
            raise UserError(f"{name} must be a finite number, not {price!r}")
    if seed_lr not in (None, "host") and not (is_finite(seed_lr) and seed_lr > 0):
        raise UserError(f"seed_lr must be a finite number, above 0, not {seed_lr!r}")
    if not isinstance(seed, numbers.Integral):
        raise UserError(f"seed must be a whole number, not {seed!r}")


class Study(NamedTuple):
    validation: core.Batches  # what is measured
    read_anew: Callable[[], core.Batches]  # the same, from the user's data as it is then
    settled_interval: int
    traced: Traced
    objective: Objective


def first_batch(validation: core.Batches) -> core.Batch:
    batch = None if isinstance(validation, Iterator | Mapping) else next(iter(validation), None)
    if batch is None:
        raise UserError("validation must be a list or DataLoader with at least one batch of (inputs, labels)")
    return batch


def study_validation(
    host: nn.Module,
    validation: core.Batches,
    loss_function: core.LossFunction | None,
    metric: Metric | None,
    *,
    size: int | None,
    steps: int | None,
    decisions: int,
) -> Study:
    """It measures all the data, unless a `size` or `steps` ask for a sample, or the data seems to have no end."""
    if isinstance(validation, Iterator) and (size or steps):  # a sample is read only once
        first = first_batch(list(itertools.islice(validation, 1)))
        validation = itertools.chain([first], validation)
    else:
        first = first_batch(validation)
    reading = find_reading(host, first, loss_function is not None)
    if not (size or steps) and seems_endless(validation):
        size = MAX_STREAMED_BATCHES
        warnings.warn(
            f"the validation data has no length, and no end in sight, so {size} samples from its start are measured. "
            "Pass validation_samples= to choose their number",
            stacklevel=3,
        )
    batch = reading(first) if isinstance(validation, Iterator) else largest_batch(read_with(validation, reading))
    traced = trace_batch(host, batch)
    plan = SamplePlan(size, steps, decisions, samples_in(reading(first)), is_mostly_frozen(host), traced.has_rows)

    def read() -> tuple[core.Batches, int]:
        return draw_sample(validation, reading, plan) if size or steps else (read_with(validation, reading), 1)

    measured, interval = read()
    if size or steps:
        batch = largest_batch(measured)
    try:
        objective = choose_objective(host, measured, loss_function, metric, batch)
    except (IndexError, KeyError, RuntimeError, TypeError, ValueError, AttributeError) as error:
        problem = f"the model, its loss or its metric fails on the first validation batch with {describe(error)}"
        raise UserError(problem) from error
    return Study(measured, lambda: read()[0], interval, traced, objective)


def capped(rules: core.Rules, host: nn.Module, max_params: int | None) -> core.Rules:
    if max_params is None:
        return rules
    if not (max_params >= 0 and float(max_params).is_integer()):
        raise UserError(f"max_params must be a whole number of parameters, not {max_params}")
    host_params = sum(p.numel() for p in own_parameters(host))
    return replace(rules, max_growth=min(rules.max_growth, 1 + (max_params + 0.5) / host_params))
