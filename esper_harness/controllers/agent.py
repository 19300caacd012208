"""The network of the shipped controllers, and of imitation, IQL and branching. The PPO scripts have copies to hack."""

import math
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from esper_harness.controllers.encoding import PADDING, Obs, Spec
from esper_harness.controllers.saved_agents import AgentController, Normalizer
from esper_harness.growth.seed_sets import observe

MASKED_LOGIT = -1e4  # finite, so that 0 * log(0) stays 0, in half precision too


def layer(inputs: int, outputs: int, gain: float = math.sqrt(2)) -> nn.Linear:
    linear = nn.Linear(inputs, outputs)
    nn.init.orthogonal_(linear.weight, gain)
    nn.init.zeros_(linear.bias)
    return linear


def pick(options: Tensor, index: Tensor) -> Tensor:
    """From [steps, envs, choices, ...], the entry that `index` [steps, envs] names."""
    return options.take_along_dim(index.reshape(*index.shape, *[1] * (options.ndim - 2)), 2).squeeze(2)


def pool_slots(slots: Tensor, obs: Obs) -> Tensor:
    """The mean and the maximum of [steps, envs, slots, hidden], over the slots that each host has."""
    absent = obs.slots[..., :1] == PADDING
    mean = slots.masked_fill(absent, 0.0).sum(2) / (~absent).sum(2)
    return torch.cat([mean, slots.masked_fill(absent, -math.inf).amax(2)], -1)


class Choice(NamedTuple):
    """One head's. The first four are [steps, envs]."""

    chosen: Tensor
    logprob: Tensor
    entropy: Tensor
    max_entropy: Tensor
    legal: Tensor  # what it leaves the later heads


def choose(head: int, logits: Tensor, legal: Tensor, actions: Tensor | None, noise: Tensor | None) -> Choice:
    """From [steps, envs, choices]. A choice is allowed if any whole action that begins with it is legal."""
    allowed = legal.reshape(*logits.shape, -1).any(-1)
    logp = logits.float().masked_fill(~allowed, MASKED_LOGIT).log_softmax(-1)
    if actions is not None:
        index = actions[:, :, head]
    else:
        scores = logp if noise is None else logp + noise[:, :, head, : logp.shape[-1]]
        index = scores.masked_fill(~allowed, -math.inf).argmax(-1)
    return Choice(index, pick(logp, index), -(logp.exp() * logp).sum(-1), allowed.sum(-1).log(), pick(legal, index))


class Output(NamedTuple):
    actions: Tensor  # [steps, envs, heads], as are the next four
    in_use: Tensor  # 1 where the op uses the head; the next three are 0 where it does not
    logprob: Tensor
    entropy: Tensor
    max_entropy: Tensor
    value: Tensor  # [steps, envs]
    memory: Tensor  # [layers, 2, envs, hidden], after the last step


class Agent(nn.Module):
    """Slots share their weights, and blueprints are scored from their features, so one agent fits any host."""

    heads_used: Tensor

    def __init__(self, spec: Spec, hidden_size: int = 64, lstm_layers: int = 1, checkpoint_lstm: bool = False) -> None:
        super().__init__()
        self.spec = spec
        self.checkpoint_lstm = checkpoint_lstm
        self.network = {"hidden_size": hidden_size, "lstm_layers": lstm_layers}
        scalars, slot, option = spec.sizes
        ops = len(spec.heads_used)
        width, embedding = hidden_size, 8
        self.register_buffer("heads_used", torch.tensor(spec.heads_used).float(), persistent=False)
        self.normalizer = Normalizer(spec)
        self.slot_encoder = nn.Sequential(layer(scalars + slot, width), nn.Tanh(), layer(width, width), nn.Tanh())
        self.encoder = nn.Sequential(layer(scalars + 2 * width, width), nn.Tanh())
        self.lstm = nn.ModuleList(nn.LSTMCell(width, width) for _ in range(lstm_layers))
        for name, weight in self.lstm.named_parameters():
            if "weight" in name:
                nn.init.orthogonal_(weight)
            else:
                nn.init.zeros_(weight)
            if "bias_ih" in name:
                nn.init.ones_(weight[width : 2 * width])  # the forget gate
        self.norm = nn.LayerNorm(width)
        self.blueprint_embedding = nn.Parameter(0.5 * torch.randn(len(spec.blueprints), embedding))
        self.op_head = layer(width, ops, 0.01)
        self.op_head.bias.data.copy_(torch.tensor(spec.op_prior))
        self.slot_head = nn.Sequential(layer(2 * width, width), nn.Tanh(), layer(width, ops, 0.01))
        self.blueprint_head = nn.Sequential(layer(2 * width, width), nn.Tanh(), layer(width, option + embedding, 0.01))
        self.blend_head = layer(2 * width + option + embedding, spec.blends, 0.01)
        self.value_head = nn.Sequential(layer(width, width), nn.Tanh(), layer(width, 1, 1.0))

    def initial_memory(self, envs: int) -> Tensor:
        return self.norm.weight.new_zeros(len(self.lstm), 2, envs, self.network["hidden_size"])

    def remember(self, x: Tensor, memory: Tensor, start: Tensor) -> Tensor:
        """One step of the stacked cells. `nn.LSTM` cannot reset inside a sequence, and breaks torch.compile."""
        layers = []
        for cell, (h, c) in zip(self.lstm, torch.where(start[:, None], 0.0, memory), strict=True):
            x, c = cell(x, (h, c))
            layers.append(torch.stack([x.float(), c.float()]))
        return torch.stack(layers)

    def forward(
        self, obs: Obs, memory: Tensor, starts: Tensor, actions: Tensor | None = None, noise: Tensor | None = None
    ) -> Output:
        """Replay `actions`; or sample with Gumbel `noise`; or, with neither, take the likeliest choices."""
        scalars = obs.scalars[:, :, None].expand(-1, -1, obs.slots.shape[2], -1)
        slots = self.slot_encoder(torch.cat([scalars, obs.slots], -1))  # [steps, envs, slots, hidden]
        x = self.encoder(torch.cat([obs.scalars, pool_slots(slots, obs)], -1))
        if self.lstm:
            outputs = []
            for step, start in zip(x, starts, strict=True):
                if self.checkpoint_lstm and torch.is_grad_enabled():
                    memory = checkpoint(self.remember, step, memory, start, use_reentrant=False)
                else:
                    memory = self.remember(step, memory, start)
                outputs.append(memory[-1, 0])
            x = x + torch.stack(outputs)  # the skip lets the heads learn before the memory has
        x = self.norm(x)

        # Each head chooses among what the heads before it have left legal.
        op = choose(0, self.op_head(x), obs.legal, actions, noise)

        slots = torch.cat([x[:, :, None].expand_as(slots), slots], -1)
        slot_logits = self.slot_head(slots).transpose(2, 3)  # [steps, envs, ops, slots]
        slot = choose(1, pick(slot_logits, op.chosen), op.legal, actions, noise)

        place = pick(slots, slot.chosen)
        options = pick(obs.options, slot.chosen)  # [steps, envs, blueprints, features]
        keys = torch.cat([options, self.blueprint_embedding.expand(*op.chosen.shape, -1, -1)], -1)
        blueprint_logits = (keys * self.blueprint_head(place)[:, :, None]).sum(-1)
        blueprint = choose(2, blueprint_logits, slot.legal, actions, noise)

        blend_logits = self.blend_head(torch.cat([place, pick(keys, blueprint.chosen)], -1))
        blend = choose(3, blend_logits, blueprint.legal, actions, noise)

        # Multiplied by zero, never skipped: the graph keeps one shape for compile, and every rank uses every weight.
        in_use = self.heads_used[op.chosen]
        heads = (op, slot, blueprint, blend)
        return Output(
            actions=torch.stack([head.chosen for head in heads], -1),
            in_use=in_use,
            logprob=torch.stack([head.logprob for head in heads], -1) * in_use,
            entropy=torch.stack([head.entropy for head in heads], -1) * in_use,
            max_entropy=torch.stack([head.max_entropy for head in heads], -1) * in_use,
            value=self.value_head(x).squeeze(-1).float(),
            memory=memory,
        )


def load_controller(source: str | Path, sample: bool = False) -> AgentController:
    """A shipped controller's name, a checkpoint or a run folder, as a controller for `Grower`."""
    return AgentController(Agent, source, observe, sample)
