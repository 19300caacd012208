"""The vector environment that `train` sees, as a protocol, and growth behind it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from esper_core import BLENDS, HEADS_USED, SHAPING_COMPONENTS, Action, Episode, Op, Reward, State, UserError
from esper_harness.base.ranks import rank, world_size
from esper_harness.episodes.episode_log import Finished, summarise
from esper_harness.episodes.pool import Pool
from esper_harness.growth.features import Observe
from esper_harness.growth.generations import BLENDED, generation_in
from esper_harness.tasks.task import task_id

__all__ = [
    "HEADS",
    "PADDING",
    "Finished",
    "GrowthEnvs",
    "Obs",
    "Spec",
    "Step",
    "VectorEnv",
    "encode",
    "flat_obs",
    "flat_spec",
    "growth_spec",
]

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
    blends: int = len(BLENDS)
    heads_used: tuple[tuple[bool, ...], ...] = HEADS_USED  # [ops][heads]
    op_prior: tuple[float, ...] = BLENDED.op_prior

    @property
    def sizes(self) -> list[int]:
        return [len(names) for names in self.features]


@dataclass(slots=True)
class Step:
    obs: Obs  # where an episode has ended, the first observation of the next
    reward: Tensor
    terminated: Tensor
    truncated: Tensor
    finished: list[Finished] = field(default_factory=list)
    final_obs: Obs | None = None  # before any reset; needed only when an episode was truncated


class VectorEnv(Protocol):
    spec: Spec
    num_envs: int

    def reset(self, steps_done: int) -> Obs:
        """Begin new episodes. A resumed run passes the steps that it has already taken, over all environments."""

    def step(self, actions: Tensor) -> Step:
        """`actions` is [envs, heads]. Episodes that end are reset."""


def flat_spec(features: int, actions: int) -> Spec:
    """For an outside problem with a flat observation and one discrete action, which becomes the op."""
    names = tuple(f"x{i}" for i in range(features))
    return Spec((names, ("none",), ("none",)), ("none",), 1, ((True, False, False, False),) * actions, (0.0,) * actions)


def flat_obs(x: Tensor, actions: int) -> Obs:
    legal = torch.ones(len(x), actions, 1, 1, 1, dtype=torch.bool)
    return Obs(x.float(), torch.zeros(len(x), 1, 1), torch.zeros(len(x), 1, 1, 1), legal)


def growth_spec(state: State, observe: Observe) -> Spec:
    seen = observe(state)
    names = tuple(seen.scalars), tuple(seen.slots[0]), tuple(seen.options[0][0])
    blueprints = tuple(blueprint.name for blueprint in state.blueprints)
    return Spec(names, blueprints, op_prior=generation_in(state).op_prior)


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


def episode_rewards(episode: Episode, reward: Reward) -> list[dict[str, float]]:
    return [reward(*step) for step in zip(episode.states, episode.actions, episode.states[1:], strict=False)]


class GrowthEnvs:
    """This rank's share of `num_envs` environments. Each run of `group_size` neighbours plays one task."""

    def __init__(self, pool: Pool, seed: int, num_envs: int, group_size: int, observe: Observe, reward: Reward) -> None:
        self.pool = pool
        self.seed = seed
        self.group_size = group_size
        self.observe = observe
        self.reward = reward
        self.total_envs = num_envs
        self.num_envs = num_envs // world_size()
        self.first = rank() * self.num_envs
        self.spec = growth_spec(pool.sample_state, observe)
        self.slots = len(pool.setup.slots)
        self.odds: Sequence[Odds] = ()  # a learner may set these before a step, to explain its actions in the log

    def reset(self, steps_done: int) -> Obs:
        self.episodes_done = steps_done // self.pool.setup.epochs
        numbers = (self.episodes_done + self.first + i for i in range(self.num_envs))
        self.states = self.pool.reset([task_id("train", self.seed, number // self.group_size) for number in numbers])
        self.components: list[list[dict[str, float]]] = [[] for _ in self.states]
        return encode(self.states, self.observe, self.spec, self.slots)

    def step(self, actions: Tensor) -> Step:
        chosen = explained(actions, self.odds, self.states)
        before = self.states
        self.states = self.pool.play_epoch(chosen)
        for components, paid in zip(self.components, map(self.reward, before, chosen, self.states), strict=True):
            components.append(paid)
        rewards = torch.tensor([float(sum(components[-1].values())) for components in self.components])
        done = torch.full((self.num_envs,), self.states[0].done)
        never = torch.zeros(self.num_envs, dtype=torch.bool)
        if not self.states[0].done:
            return Step(encode(self.states, self.observe, self.spec, self.slots), rewards, done, never)
        finished = [self.report(i, episode) for i, episode in enumerate(self.pool.episodes)]
        obs = self.reset((self.episodes_done + self.total_envs) * self.pool.setup.epochs)
        return Step(obs, rewards, done, never, finished)

    def report(self, index: int, episode: Episode) -> Finished:
        totals: dict[str, float] = {}
        paid = shaping = 0.0
        for components in self.components[index]:
            for name, value in components.items():
                totals[f"reward/{name}"] = totals.get(f"reward/{name}", 0.0) + value
                paid = paid + abs(value)
                shaping = shaping + abs(value) * (name in SHAPING_COMPONENTS)
        finished = summarise(episode, self.first + index, {"episode": self.episodes_done + self.first + index})
        finished.episodic_return = sum(totals.values())
        finished.metrics |= totals | {"reward/shaping_share": shaping / paid if 0 < paid < math.inf else 0.0}
        return finished
