"""Seeds step when the user's optimiser does, and lose their gradients when it does. This finds out when that is."""

import gc
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from esper_harness.growth.progress import Progress
from esper_harness.growth.seed_training import after_each_step

WATCHED_NUMBERS = 256
WATCHED_PASSES = (4, 16, 64)  # since the last step. Looking costs a sync, so it looks seldom


def inner_optimizer(optimizer: Any) -> Any:
    """Without Accelerate's or Lightning's wrapper."""
    while isinstance(getattr(optimizer, "optimizer", None), torch.optim.Optimizer):
        optimizer = optimizer.optimizer
    return optimizer


def weights_in(optimizer: Any) -> set[Tensor]:
    return {p for group in getattr(optimizer, "param_groups", ()) for p in group["params"]}


def optimizers_of(weights: Sequence[Tensor]) -> list[torch.optim.Optimizer]:
    """All in this process that hold one of them. A weight has no link to its optimiser, so this is slow."""
    found = (item for item in gc.get_objects() if issubclass(type(item), torch.optim.Optimizer))
    return [it for it in found if "_optimizer_step_post_hooks" in vars(it) and not weights_in(it).isdisjoint(weights)]


class ZeroGrad:
    """In place of an optimiser's `zero_grad`, which has no hook. It keeps nothing alive."""

    def __init__(self, optimizer: Any, method: Callable[[], None]) -> None:
        self.optimizer = weakref.ref(optimizer)
        self.method = weakref.WeakMethod(method)
        vars(optimizer)["zero_grad"] = self

    @torch.compiler.disable
    def __call__(self, *args: Any, **kwargs: Any) -> None:
        optimizer: Any = self.optimizer()
        type(optimizer).zero_grad(optimizer, *args, **kwargs)
        if method := self.method():
            method()

    def remove(self) -> None:
        optimizer = self.optimizer()
        if optimizer is not None and vars(optimizer).get("zero_grad") is self:
            del vars(optimizer)["zero_grad"]


class OptimizerFollower:
    """Hooks call `on_step` and `on_zero_grad`. With no optimiser that steps, the methods say when to step."""

    def __init__(
        self,
        optimizers: list[Any],  # the user's, if there is one. Any that takes its place is added
        weights: Sequence[nn.Parameter],
        on_step: Callable[[Any], None],
        on_zero_grad: Callable[[], None],
    ) -> None:
        self.optimizers = optimizers
        self.weights = weights
        self.on_step = weakref.WeakMethod(on_step)
        self.on_zero_grad = weakref.WeakMethod(on_zero_grad)
        self.hooks: list[Any] = []
        for optimizer in map(inner_optimizer, optimizers):
            if hasattr(optimizer, "register_step_post_hook"):
                self.follow(optimizer)
        self.alone = not self.hooks  # the seeds then step after every backward pass
        self.scaled = False  # a loss scaler may skip any number of steps
        self.watched: tuple[Tensor, Tensor] | None = None  # a weight, and its first numbers after the last step

    def follow(self, optimizer: Any) -> None:
        if on_step := self.on_step():
            self.hooks.append(after_each_step(optimizer, on_step))
        self.follow_zero_grad(optimizer)

    def follow_zero_grad(self, optimizer: Any) -> None:
        on_zero_grad = self.on_zero_grad()
        if on_zero_grad and isinstance(vars(optimizer).get("zero_grad"), ZeroGrad | None):
            self.hooks.append(ZeroGrad(optimizer, on_zero_grad))

    def is_due_after_pass(self, progress: Progress, scaler: torch.amp.GradScaler | None) -> bool:
        self.scaled = scaler is not None and scaler.is_enabled()
        if not self.alone and self.host_moved_unseen(progress.passes):
            self.follow_others()
        return self.alone

    def is_due_at_epoch_end(self, progress: Progress) -> bool:
        never_stepped = progress.passes > 0 and not progress.epoch_steps and not self.scaled
        if never_stepped:
            self.follow_others()
        return never_stepped

    def host_moved_unseen(self, passes: int) -> bool:
        """Whether another optimiser than ours has stepped."""
        if passes == 1:
            weight = next((p for p in reversed(self.weights) if p.grad is not None), None)
            self.watched = None if weight is None else (weight, watched_numbers(weight).clone())
        elif self.watched and passes in WATCHED_PASSES:
            watched, earlier = self.watched
            moves_between_passes = isinstance(inner_optimizer(self.optimizers[0]), torch.optim.LBFGS)
            moved = not torch.allclose(watched_numbers(watched).to(earlier), earlier, 0, 0, equal_nan=True)
            return moved and not moves_between_passes
        return False

    def follow_others(self) -> None:
        """Where there is none, the user moves the weights by hand, or not at all."""
        known = list(map(inner_optimizer, self.optimizers))
        others = [optimizer for optimizer in optimizers_of(self.weights) if optimizer not in known]
        for optimizer in others:
            self.follow(optimizer)
        self.optimizers += others
        self.alone = not others
        self.watched = None

    def stop(self) -> None:
        for hook in self.hooks:
            hook.remove()


def watched_numbers(weight: Tensor) -> Tensor:
    return weight.detach().flatten()[:WATCHED_NUMBERS]
