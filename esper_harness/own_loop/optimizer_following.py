"""Seeds step when the user's optimiser does. This finds out when that is."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from esper_harness.growth.progress import Progress
from esper_harness.growth.seed_training import after_each_step

__all__: list[str] = []

WATCHED_NUMBERS = 256
WATCHED_PASSES = (4, 16, 64)  # since the last step. Looking costs a sync, so it looks seldom


def inner_optimizer(optimizer: Any) -> Any:
    """Without Accelerate's or Lightning's wrapper."""
    while isinstance(getattr(optimizer, "optimizer", None), torch.optim.Optimizer):
        optimizer = optimizer.optimizer
    return optimizer


class OptimizerFollower:
    """A hook calls `on_step`. With no optimiser, or one that has stopped stepping, the methods say when to step."""

    def __init__(self, optimizer: Any, weights: Sequence[nn.Parameter], on_step: Callable[[], None]) -> None:
        self.optimizer = optimizer
        self.weights = weights
        self.hook = after_each_step(optimizer, on_step) if hasattr(optimizer, "register_step_post_hook") else None
        self.alone = self.hook is None  # the seeds then step after every backward pass
        self.scaled = False  # a loss scaler may skip any number of steps
        self.watched: tuple[Tensor, Tensor] | None = None  # a weight, and its first numbers after the last step

    def is_due_after_pass(self, progress: Progress, scaler: torch.amp.GradScaler | None) -> bool:
        self.scaled = scaler is not None and scaler.is_enabled()
        if not self.alone and self.host_moved_unseen(progress.passes):
            self.go_alone()
        return self.alone

    def is_due_at_epoch_end(self, progress: Progress) -> bool:
        never_stepped = progress.passes > 0 and not progress.epoch_steps and not self.scaled
        if never_stepped:
            self.go_alone()
        return never_stepped

    def host_moved_unseen(self, passes: int) -> bool:
        """Whether another optimiser than ours has stepped."""
        if passes == 1:
            weight = next((p for p in reversed(self.weights) if p.grad is not None), None)
            self.watched = None if weight is None else (weight, watched_numbers(weight).clone())
        # SAM and L-BFGS move the weights between the passes of one step.
        elif self.watched and passes in WATCHED_PASSES and not isinstance(self.optimizer, torch.optim.LBFGS):
            watched, earlier = self.watched
            return not torch.allclose(watched_numbers(watched).to(earlier), earlier, 0, 0, equal_nan=True)
        return False

    def go_alone(self) -> None:
        warnings.warn(
            "the optimizer that the grower was given does not step any more, so from now on the seeds step in every "
            "grower.step. To follow another optimizer, make a new Grower; it takes the seeds over",
            stacklevel=4,
        )
        self.alone = True

    def stop(self) -> None:
        if self.hook is not None:
            self.hook.remove()


def watched_numbers(weight: Tensor) -> Tensor:
    return weight.detach().flatten()[:WATCHED_NUMBERS]
