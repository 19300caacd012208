"""The governor of a user's loop. It loses as little as it can, where an episode's makes a ruined epoch costly."""

from collections import deque
from typing import Any

import torch
from torch import Tensor

import esper_core as core
from esper_core import SeedSlot, Stage
from esper_harness.growth.governor import HISTORY, Governor
from esper_harness.growth.grown_model import GrownModel
from esper_harness.own_loop.undoing import Undo

__all__: list[str] = []


def nested_optimizers(optimizer: Any) -> list[Any]:
    """It, and those that it wraps, as Lookahead and SAM do."""
    inner = [part for part in vars(optimizer).values() if hasattr(part, "param_groups") and part is not optimizer]
    return [optimizer, *(nested for part in inner for nested in nested_optimizers(part))]


class LoopGovernor(Governor):
    """A rollback brings back the model of the last good epoch. Only a second one in a row culls that model's seeds."""

    def __init__(self, model: GrownModel, optimizer: Any, undo: Undo, active: bool) -> None:
        super().__init__(model)
        self.optimizers = [] if optimizer is None else nested_optimizers(optimizer)
        self.undo = undo
        self.active = active
        self.good_seeds: dict[int, Tensor] = {}  # by slot, the records of those in the snapshot
        self.rates: deque[float] = deque(maxlen=HISTORY + 1)  # the peaks of the latest epochs
        self.start_loss: float | None = None

    def guards(self, slot: SeedSlot) -> bool:
        return slot.state.alpha > 0

    def make_allowances(self, rate: float) -> None:
        self.rates.append(rate)
        if any(self.model.slots[index].seed is None for index in self.good_seeds):
            self.history.clear()  # it was made with the help of a seed that has been culled on purpose

    def worst_usual_loss(self) -> float:
        """A loss may rise with the learning rate, as far as where the training began."""
        worst = super().worst_usual_loss()
        has_risen = bool(self.rates) and self.rates[-1] > min(self.rates)
        return max(worst, self.start_loss or worst) if has_risen else worst

    def accept(self, loss: float, metric: float) -> None:
        self.start_loss = loss if self.start_loss is None else self.start_loss
        super().accept(loss, metric)

    def take_snapshot(self) -> None:
        slots = enumerate(self.model.slots)
        self.good_seeds = {i: core.to_record(slot.describe()) for i, slot in slots if self.guards(slot)}
        super().take_snapshot()

    def complete_snapshot(self) -> None:
        if self.active:
            super().complete_snapshot()

    def roll_back(self, cause: str, optimizers: list[torch.optim.Optimizer], again: bool) -> None:
        innermost = [own for own in self.optimizers if len(nested_optimizers(own)) == 1]
        cleared = [own for own in optimizers if own not in self.optimizers] + innermost
        self.undo.note_tensors(self.guarded().values())
        for optimizer in cleared:
            self.undo.add(optimizer.state.update, dict(optimizer.state))
        if again:
            super().roll_back(cause, cleared, again)
        else:
            self.restore_seeds(cause)
            self.restore_weights(cleared)
            if self.history:
                self.history.pop()  # that epoch's model is measured again
        for wrapper in (own for own in self.optimizers if own not in innermost):
            self.restore_copies_of_weights(wrapper)

    def restore_seeds(self, cause: str) -> None:
        for index, slot in enumerate(self.model.slots):
            if slot.state.stage == Stage.FOSSILIZED:
                continue
            if index in self.good_seeds:
                was_culled = slot.seed is None
                slot.become(core.from_record(self.good_seeds[index]), self.model.neighbour(slot))
                if was_culled:
                    slot.transitions.append((slot.state, cause, "the rollback brought it back"))
            elif slot.seed is not None:
                slot.cull(cause, "the governor rolled the epoch back, to before this seed had joined the model")

    @torch.no_grad()
    def restore_copies_of_weights(self, wrapper: Any) -> None:
        """Such as Lookahead's slow weights, which would bring the ruin back."""
        for weight, state in getattr(wrapper, "state", {}).items():
            for value in state.values() if isinstance(weight, Tensor) else ():
                if isinstance(value, Tensor) and value.shape == weight.shape:
                    self.undo.note_tensors([value])
                    value.copy_(weight)

    def state_dict(self) -> dict[str, Any]:
        own = {"good_seeds": self.good_seeds, "rates": list(self.rates), "start_loss": self.start_loss}
        return super().state_dict() | own

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        super().load_state_dict(saved)
        self.good_seeds = saved["good_seeds"]
        self.rates = deque(saved["rates"], HISTORY + 1)
        self.start_loss = saved["start_loss"]
