"""Notice a ruined epoch, and go back to the last good one."""

import math
from collections import deque

import torch
from torch import Tensor, nn

from esper_core import LIVE, GrownModel, Stage

__all__: list[str] = []

MIN_HISTORY = 3
LOSS_FACTOR = 3.0  # "far above": this many times the worst recent loss, and LOSS_MARGIN above it
LOSS_MARGIN = 0.5


class Governor:
    def __init__(self, model: GrownModel) -> None:
        self.model = model
        self.history: deque[tuple[float, float]] = deque(maxlen=5)  # validation loss and accuracy
        self.snapshot: list[tuple[Tensor, Tensor]] = []

    def guarded(self) -> list[Tensor]:
        """What can outlive a rollback: the host, the fossils, and seeds that the next action may fossilize."""
        kept = (Stage.PROBATIONARY, Stage.FOSSILIZED)
        modules: list[nn.Module] = [self.model.host, *(s for s in self.model.slots if s.state.stage in kept)]
        return [tensor for module in modules for tensor in (*module.parameters(), *module.buffers())]

    def weights_sum(self) -> Tensor:
        """Not finite if any weight is not. Buffers may hold infinite masks, so only NaN counts there."""
        tensors = [t for t in self.guarded() if t.is_floating_point()]
        sums = [t.detach().sum() if isinstance(t, nn.Parameter) else t.clamp(-1, 1).sum() for t in tensors]
        return torch.stack(sums).sum()

    def verdict(self, facts: dict[str, float]) -> str | None:
        """Why this epoch must be undone, if it must."""
        if not math.isfinite(facts["loss"] + facts["train_loss"] + facts["weights_sum"]):
            return "non-finite loss"
        if len(self.history) < MIN_HISTORY:
            return None
        losses, accuracies = zip(*self.history, strict=True)
        if facts["loss"] > max(LOSS_FACTOR * max(losses), max(losses) + LOSS_MARGIN):
            return "loss spike"
        chance = facts["chance"]
        learned = min(accuracies[-MIN_HISTORY:]) > chance + 0.2 * (100 - chance)
        return "collapse to chance" if learned and facts["accuracy"] < chance + 0.03 * (100 - chance) else None

    def accept(self, facts: dict[str, float]) -> None:
        self.history.append((facts["loss"], facts["accuracy"]))
        self.take_snapshot()

    def take_snapshot(self) -> None:
        self.snapshot = [(t, t.detach().to("cpu", copy=True, non_blocking=True)) for t in self.guarded()]

    @torch.no_grad()
    def roll_back(self, cause: str, optimizers: list[torch.optim.Optimizer]) -> None:
        for tensor, saved in self.snapshot:
            tensor.copy_(saved, non_blocking=True)
        for slot in self.model.slots:
            if slot.state.stage in LIVE:
                slot.cull(cause)
        for optimizer in optimizers:
            optimizer.state.clear()
        # The history was made with the culled seeds' help, so the host alone cannot be held to it.
        self.history.clear()
