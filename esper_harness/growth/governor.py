"""Notice a ruined epoch, and go back to the last good one."""

import math
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from esper_core import LIVE, SeedSlot, Stage
from esper_harness.growth.grown_model import GrownModel

__all__: list[str] = []

HISTORY = 5  # epochs
MIN_HISTORY = 3
# "Far above" is this many times the worst recent loss, and this much more than it.
LOSS_FACTOR, LOSS_MARGIN = 3.0, 0.5
EARLY_LOSS_FACTOR, EARLY_LOSS_MARGIN = 5.0, 2.0  # with a shorter history, when a loss may still rise and recover
TRAIN_LOSS_RISE = 0.5  # a training loss that has risen by this share calls for a validation


def looks_wrong(train_loss: float, earlier: float) -> bool:
    return not train_loss - earlier <= TRAIN_LOSS_RISE * abs(earlier)


class Governor:
    """An episode's. A rollback culls every seed but the fossils."""

    active = True

    def __init__(self, model: GrownModel) -> None:
        self.model = model
        self.history: deque[tuple[float, float]] = deque(maxlen=HISTORY)  # validation loss and metric
        self.snapshot: dict[str, Tensor] = {}

    def guards(self, slot: SeedSlot) -> bool:
        """The fossils, and seeds that may be fossilized next."""
        return slot.state.stage in (Stage.PROBATIONARY, Stage.FOSSILIZED)

    def guarded(self) -> dict[str, Tensor]:
        """What can change, and outlive a rollback."""
        host = self.model.host
        others = tuple(f"{slot.site.path}." for slot in self.model.slots if not self.guards(slot))
        tensors = (*((name, p) for name, p in host.named_parameters() if p.requires_grad), *host.named_buffers())
        return {name: tensor for name, tensor in tensors if not name.startswith(others)}

    def weights_sum(self) -> Tensor:
        """Not finite if any weight is not. Buffers may hold infinite masks, so only NaN counts there."""
        tensors = [t for t in self.guarded().values() if t.is_floating_point()]
        bounded = [t.detach() if isinstance(t, nn.Parameter) else t.clamp(-1, 1) for t in tensors]
        sums = [t.sum(dtype=torch.float32).to(bounded[0].device) for t in bounded]
        return torch.stack(sums).sum() if sums else torch.zeros(())

    def verdict(self, loss: float, metric: float, chance: float | None) -> str | None:
        """Why this epoch must be undone, if it must."""
        if len(self.history) < MIN_HISTORY:
            return None
        if self.is_far_above(loss, LOSS_FACTOR, LOSS_MARGIN):
            return "loss spike"
        if chance is None:
            return None
        learned = min(metric for _, metric in list(self.history)[-MIN_HISTORY:]) > chance + 0.2 * (100 - chance)
        return "collapse to chance" if learned and metric < chance + 0.03 * (100 - chance) else None

    def is_far_above(self, loss: float, factor: float, margin: float) -> bool:
        worst = self.worst_usual_loss()
        return loss > max(factor * worst, worst + margin)

    def worst_usual_loss(self) -> float:
        return max((loss for loss, _ in self.history), default=math.inf)

    def is_early_spike(self, loss: float) -> bool:
        return len(self.history) < MIN_HISTORY and self.is_far_above(loss, EARLY_LOSS_FACTOR, EARLY_LOSS_MARGIN)

    def make_allowances(self, rate: float) -> None:
        """For the epoch that is judged next, with the host's highest learning rate in it. An episode gets none."""

    def accept(self, loss: float, metric: float) -> None:
        self.history.append((loss, metric))
        self.take_snapshot()

    def take_snapshot(self) -> None:
        self.snapshot = {}
        self.complete_snapshot()

    def complete_snapshot(self) -> None:
        """Add the weights that have been thawed since it was taken."""
        for name, tensor in self.guarded().items():
            if name not in self.snapshot:
                self.snapshot[name] = tensor.detach().to("cpu", copy=True)

    def roll_back(self, cause: str, optimizers: list[torch.optim.Optimizer], again: bool) -> None:
        """`again` says that the epoch before was rolled back too."""
        for slot in self.model.slots:
            if slot.state.stage in LIVE:
                slot.cull(cause, "the governor rolled the epoch back, and this seed was not a fossil")
        self.restore_weights(optimizers)
        # The history was made with the culled seeds' help, so the host alone cannot be held to it.
        self.history.clear()

    @torch.no_grad()
    def restore_weights(self, optimizers: list[torch.optim.Optimizer]) -> None:
        for name, tensor in self.guarded().items():
            if name in self.snapshot and self.snapshot[name].shape == tensor.shape:  # a cache may have grown since
                tensor.copy_(self.snapshot[name])
        for optimizer in optimizers:
            optimizer.state.clear()

    def state_dict(self) -> dict[str, Any]:
        return {"history": list(self.history), "snapshot": self.snapshot}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.history = deque(saved["history"], HISTORY)
        self.snapshot = saved["snapshot"]


@contextmanager
def batch_statistics(host: nn.Module) -> Iterator[None]:
    """BatchNorm that trains uses each batch's own statistics, also in eval mode. Its running ones lag at first."""
    norms = [m for m in host.modules() if m.training and getattr(m, "running_mean", None) is not None]
    running = [(norm.running_mean, norm.running_var) for norm in norms]
    for norm in norms:
        norm.running_mean = norm.running_var = None  # type: ignore[assignment]
    try:
        yield
    finally:
        for norm, (mean, variance) in zip(norms, running, strict=True):
            norm.running_mean = mean
            norm.running_var = variance
