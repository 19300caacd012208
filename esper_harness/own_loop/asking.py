"""Ask a controller for actions, and save its memory."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

import esper_core as core
from esper_core import WAIT, Action, State, UserError
from esper_harness.base.nested import map_tensors
from esper_harness.controllers.agent import load_controller


def is_plain(value: Any) -> bool:
    """Whether `torch.load(weights_only=True)` gives it back."""
    if type(value) in (tuple, list):
        return all(map(is_plain, value))
    if type(value) is dict:
        return all(map(is_plain, value.items()))
    return value is None or type(value) in (Tensor, bool, int, float, str)


def as_controller(given: core.Controller | str | Path | None) -> core.Controller | None:
    if isinstance(given, str | Path):
        return load_controller(given)
    if given is not None and not hasattr(given, "act"):
        raise UserError("a controller needs a method act(states, memory), which returns (actions, memory)")
    return given


class Asker:
    """A memory can be anything. One that cannot be saved is rebuilt, by asking again from the last one that could."""

    def __init__(self, controller: core.Controller | None) -> None:
        self.controller = controller
        self.memory: Any = None
        self.plain_memory: Any = None
        self.asked: list[State] = []  # since the memory was plain

    def ask(self, state: State) -> Action:
        if self.controller is None:
            return WAIT
        # It may change its memory in place, and then fail. One that is not plain may not be copyable.
        memory = self.memory if self.asked else copy.deepcopy(self.memory)
        actions, self.memory = self.controller.act([state], memory)
        if is_plain(self.memory):
            self.memory = self.plain_memory = map_tensors(Tensor.detach, self.memory)
            self.asked = []
        else:
            self.asked.append(state)
        return actions[0]

    def replay(self, plain_memory: Any, states: Sequence[State]) -> None:
        self.memory = self.plain_memory = plain_memory
        self.asked = []
        for state in states:
            self.ask(state)
