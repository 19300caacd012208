"""What surrounds any script's `Agent`: its observation normaliser, its saved form, and its use as a controller."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from esper_core import Action, Op, State, UserError
from esper_harness.base.checkpoint import Checkpoint, load_checkpoint
from esper_harness.controllers.encoding import PADDING, Obs, Odds, Spec, encode, explained, growth_spec
from esper_harness.controllers.warm_start import fitted_weights
from esper_harness.growth.features import Observe
from esper_harness.growth.seed_sets import SeedSet, named_set

MIN_STD = 0.2  # so that a rare one-hot feature does not dwarf the others
CLIP = 5.0
SETTLED_COUNT = 1e15  # observations, against which those of a run weigh nothing


class Normalizer(nn.Module):
    """Running statistics of each feature, shared by all slots. Only `update` moves them."""

    sums: Tensor

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.sizes = spec.sizes
        self.register_buffer("sums", torch.zeros(3, sum(self.sizes), dtype=torch.float64))  # of 1, x and x squared

    def moments(self, obs: Obs) -> Tensor:
        rows = [x.flatten(0, -2).double() for x in obs[:3]]
        return torch.cat([(torch.stack([torch.ones_like(x), x, x * x]) * (x != PADDING)).sum(1) for x in rows], 1)

    def update(self, moments: Tensor, momentum: float = 1.0) -> None:
        """A `momentum` below 1 makes the statistics a moving average."""
        self.sums.mul_(momentum).add_(moments)

    def settle(self) -> None:
        """Features that have varied keep their mean and scale from now on. A drift would undo what was learned."""
        _, scale = self.mean_and_scale()
        self.sums.mul_(torch.where(scale > 0, SETTLED_COUNT / self.sums[0], 1.0))

    def mean_and_scale(self) -> tuple[Tensor, Tensor]:
        mean, square = self.sums[1:] / self.sums[0].clamp(min=1e-8)
        variance = square - mean * mean
        # The weights of a feature that never varied were never trained, so on a new host it stays silent.
        return mean, (variance > 1e-10) / variance.clamp(min=MIN_STD**2).sqrt()

    def forward(self, obs: Obs) -> Obs:
        mean, scale = self.mean_and_scale()
        parts = zip(obs[:3], mean.float().split(self.sizes), scale.float().split(self.sizes), strict=True)
        scalars, slots, options = (x.where(x == PADDING, ((x - m) * s).clamp(-CLIP, CLIP)) for x, m, s in parts)
        return Obs(scalars, slots, options, obs.legal)


def gumbel_noise(steps: int, envs: int, legal: Tensor, generator: torch.Generator) -> Tensor:
    """[steps, envs, heads, choices]. The largest of logits plus this noise is a sample from the logits."""
    uniform = torch.rand(steps, envs, 4, max(legal.shape[-4:]), generator=generator).clamp(1e-10, 1 - 1e-7)
    return (-(-uniform.log()).log()).to(legal.device)


@torch.no_grad()
def action_odds(agent: Any, obs: Obs, memory: Any, starts: Tensor, actions: Tensor) -> list[Odds]:
    """For one step's arguments of `agent` and its choices: every legal action's probability, where it did not wait."""
    candidates = (obs.legal[0] & (actions[0, :, 0] != Op.WAIT).view(-1, 1, 1, 1, 1)).nonzero()  # [n, env and 4 heads]
    odds: list[Odds] = [{} for _ in range(actions.shape[1])]
    if len(candidates):
        envs = candidates[:, 0]
        out = agent(obs.apply(lambda x: x[:, envs]), memory[..., envs, :], starts[:, envs], candidates[None, :, 1:])
        for (env, *action), probability in zip(candidates.tolist(), out.logprob[0].sum(-1).exp().tolist(), strict=True):
            odds[env][Action(*action)] = probability
    return odds


def saved_agent(agent: Any) -> Checkpoint:
    """The part of a checkpoint that describes a controller. Every learner's is the same, so they load each other's."""
    return {
        "agent": agent.state_dict(),
        "network": agent.network,
        "features": [list(names) for names in agent.spec.features],
        "blueprints": list(agent.spec.blueprints),
        "seed_set": agent.spec.seed_set,
    }


def load_agent(agent: Any, checkpoint: Checkpoint, partial: bool = False) -> None:
    """With `partial`, the agent may differ: a new feature gets zero weights, and a new or replaced module its own.

    If the agent has a `blueprint_embedding`, its rows are matched by name, and a new blueprint's is zero.
    """
    path = checkpoint.get("path", "the checkpoint")
    weights = dict(checkpoint["agent"])
    if "blueprint_embedding" in weights:
        rows = dict(zip(checkpoint["blueprints"], weights["blueprint_embedding"], strict=True))
        unknown = torch.zeros_like(weights["blueprint_embedding"][0])
        weights["blueprint_embedding"] = torch.stack([rows.get(name, unknown) for name in agent.spec.blueprints])
    if partial and checkpoint["network"].get("hidden_size") == agent.network.get("hidden_size"):
        agent.load_state_dict(fitted_weights(agent, checkpoint, weights))
        return
    for saved, names in zip(checkpoint["features"], agent.spec.features, strict=True):
        if tuple(saved) != names:
            changed = ", ".join(sorted(set(saved) ^ set(names))) or "their order"
            raise UserError(f"{path} was trained on another observation layout; the features differ in: {changed}")
    try:
        agent.load_state_dict(weights)
    except RuntimeError as error:
        reason = str(error).splitlines()[1].strip()
        flags = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in checkpoint["network"].items())
        raise UserError(f"{path} holds another network, made with {flags}: {reason}") from error


def start_from(agent: Any, source: str) -> None:
    """Begin with a checkpoint's weights, as far as they fit."""
    load_agent(agent, load_checkpoint(source, needs="agent"), partial=True)


class AgentController:
    """An agent as a `Controller`, on the CPU, for any host. It takes each head's likeliest choice, or samples.

    `source` names a checkpoint; or it is an agent that still learns, whose weights are then followed.
    """

    def __init__(
        self, build: Callable[..., Any], source: str | Path | nn.Module, observe: Observe, sample: bool = False
    ) -> None:
        self.build = build
        self.checkpoint = saved_agent(source) if isinstance(source, nn.Module) else load_checkpoint(source, "agent")
        self.observe = observe
        self.agents: dict[Spec, Any] = {}
        self.sample = sample
        self.generator = torch.Generator().manual_seed(0)

    @property
    def blueprint_table(self) -> SeedSet:
        """A `Grower` takes this set of seeds, unless it is given another."""
        return named_set(self.checkpoint["seed_set"])

    def agent_for(self, spec: Spec, is_new_episode: bool) -> Any:
        if is_new_episode or spec not in self.agents:  # the checkpoint may share the weights of an agent that learns
            with torch.random.fork_rng(devices=[]):
                agent = self.build(spec, **self.checkpoint["network"])
            load_agent(agent, self.checkpoint)
            self.agents[spec] = agent.eval()
        return self.agents[spec]

    @torch.no_grad()
    def choose(self, raw: Obs, spec: Spec, memory: Any, odds: list[Odds] | None = None) -> tuple[Tensor, Any]:
        """[envs, heads] actions for an observation on the CPU, and the memory. It adds each one's odds to `odds`."""
        agent = self.agent_for(spec, memory is None)
        envs = len(raw.legal)
        obs = agent.normalizer(raw).apply(lambda x: x[None])
        now = obs, agent.initial_memory(envs) if memory is None else memory, torch.zeros(1, envs, dtype=torch.bool)
        out = agent(*now, noise=gumbel_noise(1, envs, obs.legal, self.generator) if self.sample else None)
        if odds is not None:
            odds += action_odds(agent, *now, out.actions)
        return out.actions[0], out.memory

    def act(self, states: Sequence[State], memory: Any) -> tuple[list[Action], Any]:
        seeds = self.blueprint_table
        states = [replace(it, seed_set=seeds.name) if it.seed_set in seeds.also_plays else it for it in states]
        spec = growth_spec(states[0], self.observe)
        odds: list[Odds] = []
        actions, memory = self.choose(encode(states, self.observe, spec), spec, memory, odds)
        return explained(actions, odds, states), memory
