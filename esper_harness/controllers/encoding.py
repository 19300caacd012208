"""States as the tensors that an agent sees, and its choices as actions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from esper_core import BLENDS, HEADS_USED, Action, Op, State, UserError
from esper_harness.growth.features import Observe
from esper_harness.growth.seed_sets import named_set

HEADS = ("op", "slot", "blueprint", "blend")
PADDING = -99.0  # every feature of a slot, or its options, that a host does not have; also after normalising
Odds = dict[Action, float]  # the probability of each legal action


class Obs(NamedTuple):
    """Leading axes are [envs] from an environment, and [steps, envs] for an agent."""

    scalars: Tensor  # [..., features]
    slots: Tensor  # [..., slots, features]
    options: Tensor  # [..., slots, blueprints, features]
    legal: Tensor  # [..., ops, slots, blueprints, blends]; a head that an op does not use has only index 0

    def apply(self, function: Callable[[Tensor], Tensor]) -> "Obs":
        return Obs(*map(function, self))


@dataclass(frozen=True, slots=True)
class Spec:
    """What an agent's weights depend on. The number of slots is not part of it."""

    features: tuple[tuple[str, ...], ...]  # the names in `Obs.scalars`, `Obs.slots` and `Obs.options`
    blueprints: tuple[str, ...]
    seed_set: str
    op_prior: tuple[float, ...]
    blends: int = len(BLENDS)
    heads_used: tuple[tuple[bool, ...], ...] = HEADS_USED  # [ops][heads]

    @property
    def sizes(self) -> list[int]:
        return [len(names) for names in self.features]


def growth_spec(state: State, observe: Observe) -> Spec:
    seen = observe(state)
    names = tuple(seen.scalars), tuple(seen.slots[0]), tuple(seen.options[0][0])
    blueprints = tuple(blueprint.name for blueprint in state.blueprints)
    return Spec(names, blueprints, state.seed_set, named_set(state.seed_set).op_prior)


def encode(states: Sequence[State], observe: Observe, spec: Spec, slots: int = 0) -> Obs:
    """With room for this many slots, or for the most that a state has."""
    seen = [observe(state) for state in states]
    groups = (
        [f.scalars for f in seen],
        [slot for f in seen for slot in f.slots],
        [option for f in seen for slot in f.options for option in slot],
    )
    counts = np.array([len(state.slots) for state in states])
    shape = len(states), max(slots, counts.max()), len(spec.blueprints)
    present = np.arange(shape[1]) < counts[:, None]
    tensors = []
    for depth, (rows, names) in enumerate(zip(groups, spec.features, strict=True), 1):
        if odd := next((row for row in rows if tuple(row) != names), None):
            raise UserError(f"observe() must always give the same features in one order: {set(odd) ^ set(names)}")
        array = np.array([value for row in rows for value in row.values()], np.float32).reshape(len(rows), -1)
        if not np.isfinite(array).all():
            raise UserError(f"observe() gave a non-finite {names[np.argwhere(~np.isfinite(array))[0, -1]]!r}")
        if depth > 1:
            padded = np.full((*shape[:depth], len(names)), PADDING, np.float32)
            padded[present] = array.reshape(-1, *padded.shape[2:])
            array = padded
        tensors.append(torch.from_numpy(array))
    legal = np.zeros((shape[0], len(Op), *shape[1:], len(BLENDS)), bool)
    for mask, state in zip(legal, states, strict=True):
        mask[tuple(zip(*state.legal, strict=True))] = True
    return Obs(tensors[0], tensors[1], tensors[2], torch.from_numpy(legal))


def action_in_words(action: Action, state: State) -> str:
    if action.op == Op.WAIT:
        return "wait"
    place = state.places[action.slot].name
    if action.op == Op.GERMINATE:
        return f"plant {state.blueprints[action.blueprint].name} ({BLENDS[action.blend]}) in {place}"
    return f"{Op(action.op).name.lower()} {place}"


def explained(actions: Tensor, odds: Sequence[Odds], states: Sequence[State]) -> list[Action]:
    """[envs, heads] as actions. Each that has odds gives its probability and its next-best choices as its reason."""
    chosen = [Action(*row) for row in actions.tolist()]
    for i, probabilities in enumerate(odds):
        if probabilities:
            others = sorted(probabilities.keys() - {chosen[i]}, key=lambda action: (-probabilities[action], action))
            runners_up = ", ".join(f"{action_in_words(a, states[i])} {probabilities[a]:.2f}" for a in others[:2])
            chosen[i] = chosen[i].because(f"probability {probabilities[chosen[i]]:.2f}; next best: {runners_up}")
    return chosen
