"""What hand-written controllers share, and the simplest of them."""

import math
from collections.abc import Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

from esper_core import BLENDS, WAIT, Action, Op, State, UserError, is_ransomware
from esper_harness.growth.observe_identity import group_contribution
from esper_harness.growth.seed_sets import SEED_SETS

Params = dict[str, Any]  # plain values, so that they fit in a checkpoint
MAX_RANK = 1024


def germinate(state: State, slot: int, blueprint: str, blend: str) -> Action | None:
    """The action, if it is legal. `blueprint` may leave out its family."""
    names = [b.name for b in state.blueprints]
    name = blueprint if "." in blueprint else f"{state.places[slot].family}.{blueprint}"
    action = Action(Op.GERMINATE, slot, names.index(name), BLENDS.index(blend)) if name in names else None
    return action if action in state.legal else None


def tend(state: State, cull_loss_points: float, cull_ransomware: bool) -> list[Action]:
    """Triage of the live seeds: first remove the most harmful, then keep the one that has waited longest."""
    culls, fossils = [], []
    for action in state.legal:
        slot = state.slots[action.slot]
        hurts = (slot.contribution_points or 0) < -cull_loss_points
        if action.op == Op.CULL and (hurts or (cull_ransomware and is_ransomware(slot))):
            why = f"it contributes {slot.contribution_points:+.2f}" + ("" if hurts else ", and brought no gain")
            culls.append((slot.contribution_points or 0, action.because(why)))
        elif action.op == Op.FOSSILIZE:
            why = f"it passes G5, at {group_contribution(state, action.slot):+.2f}"
            fossils.append((-slot.epochs_in_stage, action.because(why)))
    return [action for _, action in sorted(culls) + sorted(fossils)]


class Policy:
    """A controller whose behaviour follows from `params`. It notes the ones that it reads, for the tuner."""

    def __init__(self, params: Params) -> None:
        self.params = params
        self.used = set[str]()

    def __getitem__(self, key: str) -> Any:
        self.used.add(key)
        return self.params[key]

    def decide(self, state: State, memory: dict[str, Any]) -> Action:
        return WAIT

    def act(self, states: Sequence[State], memory: Any) -> tuple[list[Action], Any]:
        memory = memory or [{} for _ in states]
        return [self.decide(state, notes) for state, notes in zip(states, memory, strict=True)], memory


class Everywhere(Policy):
    """One blueprint in every slot that offers it, a slot each epoch, from the last to the first. It keeps them all.

    With `at_once`, it watches for one epoch and then plants an identity blueprint in all slots together.
    `identity.lora` is always planted so, and with no wait, on the model's matrix layers. `rank` is its size.
    """

    may_cull = False  # so a `Grower` need not keep measuring its seeds

    def __init__(self, blueprint: str = "identity.adapter", at_once: bool = False, rank: int | None = None) -> None:
        self.merges = blueprint in SEED_SETS["lora"]
        super().__init__({"blueprint": blueprint, "at_once": at_once or self.merges})
        offer = f"{blueprint}_onward" if at_once else blueprint
        self.blueprint_table = next((seeds for seeds in SEED_SETS.values() if offer in seeds), None)
        if rank is not None:
            if not (self.merges and isinstance(rank, Integral) and 1 <= rank <= MAX_RANK):
                raise UserError(f"rank is for identity.lora, and a whole number from 1 to {MAX_RANK}; got {rank!r}")
            self.blueprint_table = replace(SEED_SETS["lora"], rank=int(rank))

    def decide(self, state: State, memory: dict[str, Any]) -> Action:
        name = self["blueprint"]
        singles = [blueprint.name for blueprint in state.blueprints if not blueprint.onward]
        if name not in singles:
            raise UserError(f"there is no blueprint {name!r}. Choose from: {singles}")
        planting = self.all_at_once(state, name) if self["at_once"] else self.one_by_one(state, name)
        if planting:
            return planting.because("every slot gets one")
        if not SEED_SETS[state.seed_set].fossils_learn:
            return WAIT
        return next(iter(tend(state, math.inf, False)), WAIT)

    def one_by_one(self, state: State, name: str) -> Action | None:
        actions = (germinate(state, slot, name, "linear") for slot in reversed(range(len(state.slots))))
        return next(filter(None, actions), None)

    def all_at_once(self, state: State, name: str) -> Action | None:
        """From the first slot on; or, if there is no room for all, from the first that leaves room for the later."""
        if f"{name}_onward" not in (blueprint.name for blueprint in state.blueprints):
            raise UserError("at_once needs offers to plant together: pass blueprints=with_onward_offers(your table)")
        if state.epoch == 0 and state.epochs > 1 and not self.merges:
            return None
        actions = (germinate(state, slot, f"{name}_onward", "linear") for slot in range(len(state.slots)))
        return next(filter(None, actions), None)
