"""The governor of a user's loop. It loses as little as it can, where an episode's makes a ruined epoch costly."""

from typing import Any

import torch
from torch import Tensor

import esper_core as core
from esper_core import SeedSlot, Stage
from esper_harness.growth.governor import Governor
from esper_harness.growth.grown_model import GrownModel
from esper_harness.own_loop.undoing import Undo


def nested_optimizers(optimizer: Any) -> list[Any]:
    """It, and those that it wraps, as Lookahead and SAM do."""
    inner = [part for part in vars(optimizer).values() if hasattr(part, "param_groups") and part is not optimizer]
    return [optimizer, *(nested for part in inner for nested in nested_optimizers(part))]


class LoopGovernor(Governor):
    """A rollback brings back the last good model, with its seeds."""

    def __init__(self, model: GrownModel, optimizers: list[Any], undo: Undo, active: bool) -> None:
        super().__init__(model)
        self.optimizers = optimizers  # the user's; more may join them
        self.undo = undo
        self.active = active
        self.good_seeds: dict[int, Tensor] = {}  # by slot, the records of those in the snapshot

    def guards(self, slot: SeedSlot) -> bool:
        return slot.state.alpha > 0

    def take_snapshot(self) -> None:
        slots = enumerate(self.model.slots)
        self.good_seeds = {i: core.to_record(slot.describe()) for i, slot in slots if self.guards(slot)}
        super().take_snapshot()

    def roll_back(self, cause: str, optimizers: list[torch.optim.Optimizer], again: bool) -> None:
        own = [nested for optimizer in self.optimizers for nested in nested_optimizers(optimizer)]
        innermost = [optimizer for optimizer in own if len(nested_optimizers(optimizer)) == 1]
        cleared = [optimizer for optimizer in optimizers if optimizer not in own] + innermost
        for optimizer in cleared:
            self.undo.add(optimizer.state.update, dict(optimizer.state))
        self.restore_seeds(cause, again)
        self.restore_weights(cleared)
        for wrapper in (optimizer for optimizer in own if optimizer not in innermost):
            self.restore_copies_of_weights(wrapper)

    def restore_seeds(self, cause: str, again: bool) -> None:
        for index, slot in enumerate(self.model.slots):
            if index not in self.good_seeds:
                if slot.seed is not None:
                    slot.cull(cause, "the governor rolled the epoch back, to before this seed had joined the model")
            elif slot.state.stage != Stage.FOSSILIZED:
                was_culled = slot.seed is None
                slot.become(core.from_record(self.good_seeds[index]), self.model.neighbour(slot))
                if was_culled:
                    slot.transitions.append((slot.state, cause, "the rollback brought it back"))
                if again and slot.state.stage == Stage.BLENDING:
                    slot.cull(cause, "two epochs in a row were ruined while it was faded in")

    def restore_copies_of_weights(self, wrapper: Any) -> None:
        """Such as Lookahead's slow weights, which would bring the ruin back."""
        for weight, state in getattr(wrapper, "state", {}).items():
            for value in state.values() if isinstance(weight, Tensor) else ():
                if isinstance(value, Tensor) and value.shape == weight.shape:
                    self.overwrite(value, weight)

    def overwrite(self, tensor: Tensor, value: Tensor) -> None:
        self.undo.note_tensors([tensor], "cpu")
        super().overwrite(tensor, value)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"good_seeds": self.good_seeds}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        super().load_state_dict(saved)
        self.good_seeds = saved["good_seeds"]
