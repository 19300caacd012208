"""Measure a model on its validation data: its loss, its metric, and what each seed contributes."""

import math
from collections.abc import Callable, Mapping, Sequence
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
from esper_harness.growth.grown_model import Group, GrownModel
from esper_harness.growth.host_calls import muting
from esper_harness.growth.metrics import Objective
from esper_harness.growth.progress import HOST, Progress
from esper_harness.growth.validation_passes import Validation, Validator


class SlotMeasurement(NamedTuple):
    mean: float  # the first three are of the host's activations there
    std: float
    dead_share: float
    gradient_rms: float  # the seed's
    contribution_points: float | None  # in a group, an equal share of the group's
    loss_contribution: float = 0.0  # how far the validation loss rises without the group

    @property
    def lowers_loss(self) -> bool:
        return not self.loss_contribution <= 0


class Measurement(NamedTuple):
    """All that is measured after an epoch."""

    loss: float
    metric: float
    train_loss: float
    host_gradient_rms: float
    finite: bool  # the weights
    labels: float  # that counted
    slots: tuple[SlotMeasurement, ...]

    @property
    def has_figures(self) -> bool:
        """A loss or a metric may have no value for a sound model, as a precision has none with no positive answer."""
        return math.isfinite(self.loss + self.metric)


def to_lists(tensors: Mapping[str, Tensor], device: torch.device, ranks: Any) -> dict[str, Any]:
    """Each tensor as nested lists, averaged over the group's ranks, for one device sync in all."""
    flat = torch.cat([tensor.to(device, torch.float32).flatten() for tensor in tensors.values()])
    if ranks is not None:
        flat /= dist.get_world_size(ranks)
        dist.all_reduce(flat, group=ranks)
    numbers = np.array(flat.tolist())
    ends = np.cumsum([tensor.numel() for tensor in tensors.values()])
    parts = zip(tensors.items(), np.split(numbers, ends[:-1]), strict=True)
    return {name: part.reshape(tensor.shape).tolist() for (name, tensor), part in parts}


class Measurer:
    """The `ranks` of a process group pool their measurements. With an `autocast` dtype, it validates under that."""

    def __init__(
        self,
        model: GrownModel,
        validation: core.Batches,
        objective: Objective,
        flops: FlopMeter,
        governor: Governor,
        ranks: Any,
        autocast: torch.dtype | None,
    ) -> None:
        self.model = model
        self.validation = validation
        self.read_anew: Callable[[], core.Batches] | None = None  # where the data shifts
        self.objective = objective
        self.flops = flops
        self.governor = governor
        self.ranks = ranks
        self.autocast = autocast
        self.validator = Validator(model, objective, ranks)
        self.bare_validator = Validator(model, objective, ranks)  # it keeps what the host gives with no seeds

    def measure(self, progress: Progress, fossils: bool = True) -> Measurement:
        """It costs one device sync, and a few more where restarts have to be tried."""
        slots = self.model.slots
        if self.read_anew:
            self.forget()
            self.validation = self.read_anew()
        joined = [group for group in self.model.groups() if group[0].state.alpha > 0 and not group[0].muted]
        judged = [group for group in joined if fossils or group[0].state.stage != Stage.FOSSILIZED]
        with self.precision():
            found = self.fetch(progress, self.validate(joined, judged))

        tally, *tallies_without = found["tallies"]
        loss = self.objective.mean_loss(tally)
        start_loss = progress.losses[0] if progress.losses else loss
        metric = self.objective.points(tally, start_loss)
        contributions = {slot: slot.state.contribution_points for group in joined for slot in group}
        rises: dict[SeedSlot, float] = {}
        for group, without in zip(judged, tallies_without, strict=True):
            rises |= dict.fromkeys(group, self.objective.mean_loss(without) - loss)
            contribution = metric - self.objective.points(without, start_loss)
            contributions |= dict.fromkeys(group, contribution / len(group) if math.isfinite(contribution) else None)

        by_slot = []
        for slot, activations, gradient_rms in zip(slots, found["activations"], found["seed_rms"], strict=True):
            mean, std, dead_share = activations
            by_slot.append(
                SlotMeasurement(mean, std, dead_share, gradient_rms, contributions.get(slot), rises.get(slot, 0.0))
            )
        world = 1 if self.ranks is None else dist.get_world_size(self.ranks)
        return Measurement(
            loss=loss,
            metric=metric,
            train_loss=found["train_loss"] if progress.train_losses else loss,
            host_gradient_rms=found["host_rms"],
            finite=math.isfinite(found["weights_sum"]),
            labels=self.objective.labels(tally) * world,
            slots=tuple(by_slot),
        )

    def pool(self, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
        return to_lists(tensors, self.model.device, self.ranks)

    def precision(self) -> AbstractContextManager[Any]:
        if self.autocast is None:
            return nullcontext()
        return torch.autocast(self.model.device.type, self.autocast, cache_enabled=False)

    def validate(self, joined: Sequence[Group], judged: Sequence[Group]) -> Validation:
        if not joined:
            fixed = not any(self.flops.trainable)
            return self.bare_validator.validate(self.validation, [], self.last_frozen_slot(), fixed)
        if len(joined) > 1 or not judged or not self.host_is_frozen():
            return self.validator.validate(self.validation, judged, self.last_frozen_slot())
        # Without its only group the model is the frozen host, of which nearly all is known.
        whole = self.validator.validate(self.validation, [], self.last_frozen_slot())
        with muting(joined[0]):
            bare = self.validate([], [])
        return Validation(torch.cat([whole.tallies, bare.tallies]), whole.activations)

    def glance(self, progress: Progress, earlier: Measurement) -> Measurement:
        """Only the training's loss and whether the weights are finite. The rest stays as it was measured earlier."""
        zero = torch.zeros((), device=self.model.device)
        tensors = {"train_loss": progress.train_loss(zero), "weights_sum": self.governor.weights_sum()}
        found = self.pool(tensors)
        return earlier._replace(train_loss=found["train_loss"], finite=math.isfinite(found["weights_sum"]))

    def host_is_frozen(self) -> bool:
        """As far as its last slot. A head may train."""
        return not any(self.flops.host_pass(()).output_has_gradient)

    def forget(self) -> None:
        """Let go of the activations that were kept."""
        self.validator.kept = []
        self.bare_validator.kept = []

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
        return self.pool(tensors)

    def last_frozen_slot(self) -> SeedSlot | None:
        """The last slot up to which nothing trains."""
        last = None
        for slot, trains in zip(self.model.slots, self.flops.host_pass(()).output_has_gradient, strict=True):
            if trains or (slot.state.alpha > 0 and not slot.muted):
                break
            last = slot
        return last
