"""Make a call all or nothing: note what it may change, and put that back if it raises."""

import functools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from esper_harness.growth.flat_optimizer import FlatOptimizer

CONTAINERS = (dict, list, set, deque)
PLAIN = (*CONTAINERS, Tensor, float, int, str, tuple, type(None))
MOST_PARTS = 256  # a longer container holds data, and its items are not looked into


def refill(container: Any, content: Any) -> None:
    """In place, since others refer to it, as a hook's handle does."""
    container.clear()
    (container.update if isinstance(container, dict | set) else container.extend)(content)


def put_back(thing: Any, saved: dict[str, Any], contents: list[tuple[Any, Any]]) -> None:
    for name in getattr(thing, "__dict__", {}).keys() - saved.keys():
        del vars(thing)[name]
    for name, value in saved.items():
        object.__setattr__(thing, name, value)
    for container, content in contents:
        refill(container, content)


@torch.no_grad()
def copy_back(tensors: list[Tensor], copies: list[Tensor]) -> None:
    for tensor, saved in zip(tensors, copies, strict=True):
        tensor.copy_(saved)


class Undo:
    def __init__(self) -> None:
        self.steps: list[Callable[[], object]] | None = None

    @contextmanager
    def call(self) -> Iterator[None]:
        """One inside another is a part of that. Both run outside inference mode, whose tensors could not train."""
        if self.steps is not None:
            yield
            return
        steps = self.steps = []
        try:
            with torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext():
                yield
        except BaseException:
            for step in reversed(steps):
                step()
            raise
        finally:
            self.steps = None

    @contextmanager
    def trial(self) -> Iterator["Undo"]:
        """What is noted is put back in any case."""
        steps = self.steps = []
        try:
            yield self
        finally:
            for step in reversed(steps):
                step()

    def add(self, step: Callable[..., object], *arguments: Any) -> None:
        assert self.steps is not None
        self.steps.append(functools.partial(step, *arguments))

    def note_attributes(self, *things: Any) -> None:
        """Each one's attributes, and what its lists and dicts hold."""
        for thing in things:
            saved = dict(vars(thing)) if hasattr(thing, "__dict__") else {n: getattr(thing, n) for n in thing.__slots__}
            contents = [(value, value.copy()) for value in saved.values() if isinstance(value, CONTAINERS)]
            self.add(put_back, thing, saved, contents)

    def note_contents(self, values: Iterable[Any], depth: int = 3) -> None:
        """What containers hold, also inside each other, and inside a plain object such as a running mean."""
        for value in values if depth else ():
            if hasattr(value, "__dict__") and not isinstance(value, PLAIN):
                value = vars(value) if all(isinstance(part, PLAIN) for part in vars(value).values()) else None
            if isinstance(value, CONTAINERS):
                self.add(refill, value, value.copy())
                if len(value) <= MOST_PARTS:
                    self.note_contents(value.values() if isinstance(value, dict) else value, depth - 1)

    def note_tensors(self, tensors: Iterable[Tensor], device: str | None = None) -> None:
        tensors = list(tensors)
        self.add(copy_back, tensors, [x.detach().to(device or x.device, copy=True) for x in tensors])

    def note_gradients(self, weights: Iterable[nn.Parameter]) -> None:
        for weight in weights:
            self.add(setattr, weight, "grad", weight.grad)

    def note_optimizer(self, optimizer: FlatOptimizer) -> None:
        """All that a step changes."""
        self.note_attributes(optimizer)
        self.note_tensors(weight for group in optimizer.param_groups for weight in group["params"])
        if optimizer.gradient is not None:
            self.note_tensors(moment for vectors in optimizer.vectors for moment in vectors.moments)
        for state in (*optimizer.state.values(), *optimizer.param_groups):
            self.add(state.update, dict(state))
