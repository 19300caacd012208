"""The vector environment that `train` sees, as a protocol, and growth behind it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor

from esper_core import SHAPING_COMPONENTS, Episode, Reward
from esper_harness.base.ranks import rank, world_size
from esper_harness.controllers.encoding import Obs, Odds, Spec, encode, explained, growth_spec
from esper_harness.controllers.saved_agents import action_odds
from esper_harness.episodes.episode_log import Finished, summarise
from esper_harness.episodes.pool import Pool
from esper_harness.growth.features import Observe
from esper_harness.tasks.task import task_id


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
    return Spec(
        (names, ("none",), ("none",)), ("none",), "none", (0.0,) * actions, 1, ((True, False, False, False),) * actions
    )


def flat_obs(x: Tensor, actions: int) -> Obs:
    legal = torch.ones(len(x), actions, 1, 1, 1, dtype=torch.bool)
    return Obs(x.float(), torch.zeros(len(x), 1, 1), torch.zeros(len(x), 1, 1, 1), legal)


def note_odds(envs: VectorEnv, agent: Any, obs: Obs, memory: Any, starts: Tensor, actions: Tensor) -> None:
    """Before a step, so that the log of growth can say how likely each action was."""
    if isinstance(envs, GrowthEnvs):
        envs.odds = action_odds(agent, obs, memory, starts, actions)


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
        self.odds: Sequence[Odds] = ()  # of the next step's actions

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
