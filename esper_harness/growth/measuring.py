"""Measure a model on its validation data: its loss, its metric, and what each seed contributes."""

import math
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

import esper_core as core
from esper_core import SeedSlot, Stage
from esper_harness.growth.flops import FlopMeter
from esper_harness.growth.governor import Governor
from esper_harness.growth.grown_model import GrownModel
from esper_harness.growth.metrics import Objective
from esper_harness.growth.progress import HOST, Progress
from esper_harness.growth.validation_passes import Validation, Validator

__all__: list[str] = []


class SlotMeasurement(NamedTuple):
    mean: float  # the first three are of the host's activations there
    std: float
    dead_share: float
    source_rms: float
    gradient_rms: float  # the seed's
    contribution_points: float | None


class Measurement(NamedTuple):
    """All that is measured after an epoch."""

    loss: float
    metric: float
    train_loss: float
    host_gradient_rms: float
    finite: bool
    labels: float  # that counted
    slots: tuple[SlotMeasurement, ...]


def to_lists(tensors: Mapping[str, Tensor], device: torch.device, group: Any) -> dict[str, Any]:
    """Each tensor as nested lists, averaged over the group's ranks, for one device sync in all."""
    flat = torch.cat([tensor.to(device, torch.float32).flatten() for tensor in tensors.values()])
    if group is not None:
        flat /= dist.get_world_size(group)
        dist.all_reduce(flat, group=group)
    numbers = np.array(flat.tolist())
    ends = np.cumsum([tensor.numel() for tensor in tensors.values()])
    parts = zip(tensors.items(), np.split(numbers, ends[:-1]), strict=True)
    return {name: part.reshape(tensor.shape).tolist() for (name, tensor), part in parts}


class Measurer:
    """With a process `group`, the ranks pool their measurements. With an `autocast` dtype, it validates under that."""

    def __init__(
        self,
        model: GrownModel,
        validation: core.Batches,
        objective: Objective,
        flops: FlopMeter,
        governor: Governor,
        group: Any,
        autocast: torch.dtype | None,
    ) -> None:
        self.model = model
        self.validation = validation
        self.objective = objective
        self.flops = flops
        self.governor = governor
        self.group = group
        self.autocast = autocast
        self.validator = Validator(model, objective.tally)

    def measure(self, progress: Progress, fossils: bool = True) -> Measurement:
        """It costs one device sync, and a few more where restarts have to be tried."""
        slots = self.model.slots
        joined = [slot for slot in slots if slot.state.alpha > 0 and not slot.muted]
        judged = [slot for slot in joined if fossils or slot.state.stage != Stage.FOSSILIZED]
        found = self.fetch(progress, self.validate(judged))

        tally, *tallies_without = found["tallies"]
        loss = self.objective.mean_loss(tally)
        start_loss = progress.losses[0] if progress.losses else loss
        metric = self.objective.points(tally, start_loss)
        contributions = {slot: slot.state.contribution_points for slot in joined}
        for slot, without in zip(judged, tallies_without, strict=True):
            contributions[slot] = metric - self.objective.points(without, start_loss)

        by_slot = []
        for slot, activations, gradient_rms in zip(slots, found["activations"], found["seed_rms"], strict=True):
            mean, std, dead_share, source_rms = activations
            by_slot.append(SlotMeasurement(mean, std, dead_share, source_rms, gradient_rms, contributions.get(slot)))
        ranks = 1 if self.group is None else dist.get_world_size(self.group)
        return Measurement(
            loss=loss,
            metric=metric,
            train_loss=found["train_loss"] if progress.train_losses else loss,
            host_gradient_rms=found["host_rms"],
            finite=math.isfinite(loss + metric + found["weights_sum"]),
            labels=self.objective.labels(tally) * ranks,
            slots=tuple(by_slot),
        )

    def validate(self, judged: Sequence[SeedSlot]) -> Validation:
        precision: AbstractContextManager[Any] = nullcontext()
        if self.autocast is not None:
            precision = torch.autocast(self.model.device.type, self.autocast, cache_enabled=False)
        with precision:
            return self.validator.validate(self.validation, judged, self.last_frozen_slot())

    def fetch(self, progress: Progress, seen: Validation) -> dict[str, Any]:
        zero = torch.zeros((), device=self.model.device)
        seed_rms = [progress.gradient_rms.get(index, zero).to(zero) for index in range(len(self.model.slots))]
        tensors = {
            "train_loss": progress.train_loss(zero),
            "weights_sum": self.governor.weights_sum(),
            "host_rms": progress.gradient_rms.get(HOST, zero),
            "seed_rms": torch.stack(seed_rms),
            "tallies": seen.tallies,
            "activations": seen.activations,
        }
        return to_lists(tensors, zero.device, self.group)

    def last_frozen_slot(self) -> SeedSlot | None:
        """The last slot up to which nothing trains."""
        last = None
        for slot, trains in zip(self.model.slots, self.flops.host_pass(()).output_has_gradient, strict=True):
            if trains or slot.state.alpha > 0:
                break
            last = slot
        return last
