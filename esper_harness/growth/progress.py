"""What a growing model's training has been so far."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

HOST = -1
MAX_LOSSES = 128  # kept one by one, since adding each to a sum would cost a step more


@dataclass(slots=True)
class Progress:
    """The episode so far, in plain values."""

    epoch: int = 0
    acted: bool = False
    rollbacks: int = 0
    plateau_epochs: int = 0
    stabilised: bool = False
    losses: list[float] = field(default_factory=list)  # validation, from before the first epoch on
    metrics: list[float] = field(default_factory=list)
    epoch_train_losses: list[float] = field(default_factory=list)
    failures: dict[str, float] = field(default_factory=dict)
    events: list[dict[str, Any]] = field(default_factory=list)
    steps: int = 0  # of the optimiser
    samples: float = 0.0
    train_flops: float = 0.0
    twin_flops: float = 0.0
    unmeasured_epochs: int = 0  # since the last validation
    measured_train_loss: float = 0.0  # of the epoch before that validation
    rolled_back: bool = False  # the epoch of that validation
    # The rest is of the epoch in hand.
    epoch_steps: int = 0
    passes: int = 0  # backward passes since the last step
    train_losses: list[Tensor] = field(default_factory=list)
    summed_losses: int = 0  # that have gone into the first of them
    gradient_rms: dict[int, Tensor] = field(default_factory=dict)  # by slot; the host's under HOST

    def train_loss(self, like: Tensor) -> Tensor:
        """The mean over this epoch's steps. Micro-batches' losses add up to their step's, as their gradients do."""
        return self.total_loss(like) / (self.epoch_steps or self.summed_losses + len(self.train_losses) or 1)

    def total_loss(self, like: Tensor) -> Tensor:
        losses = torch.stack([torch.zeros_like(like), *(loss.to(like) for loss in self.train_losses)])
        return losses.nan_to_num(0.0, 0.0, 0.0).sum()  # a NaN that did harm shows elsewhere

    def add_loss(self, loss: Tensor) -> None:
        if len(self.train_losses) >= MAX_LOSSES:
            self.summed_losses += len(self.train_losses) - 1
            self.train_losses = [self.total_loss(loss)]
        self.train_losses.append(loss)

    def close_epoch(self) -> None:
        self.acted = False
        self.epoch_steps = 0
        self.train_losses = []
        self.summed_losses = 0
        self.gradient_rms = {}
