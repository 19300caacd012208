"""Recurrent PPO with a factored action (op, slot, blueprint, blend) learns when, where and what to grow.

python ppo_lstm_factored.py

python ppo_lstm_factored.py --eval-only general --host my_model.py:build --data my_images --export grown.pt2
torchrun --standalone --nproc-per-node 2 ppo_lstm_factored_ddp.py  # ddp
"""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, NamedTuple

import torch
import torch.distributed as dist  # ddp
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel  # ddp
from torch.utils.checkpoint import checkpoint
from tyro.conf import Suppress

from esper_core import Blueprints, Reward, UserError, derive_seed
from esper_harness.base import RunFailure, fetch, joined, rank, world_size  # ddp
from esper_harness.controllers import HEADS, PADDING, AgentController, Normalizer, Obs, Spec, gumbel_noise, start_from
from esper_harness.episodes import VectorEnv, note_odds
from esper_harness.episodes.stream import Stream
from esper_harness.growth import observe
from esper_harness.runs import OnlineExperiment, Run, cli, ppo_metrics, train_and_evaluate
from esper_harness.tasks import Count, NotNegative, Positive, Share, between

MASKED_LOGIT = -1e4  # finite, so that 0 * log(0) stays 0, in half precision too


@dataclass(slots=True)
class Args(OnlineExperiment):
    __doc__ = __doc__

    learning_rate: Positive = 6e-3
    """Adam's learning rate"""
    warmup_updates: Annotated[int, between(0, 10**9)] = 2
    """updates over which the learning rate rises at the start"""
    num_steps: Count | None = None
    """steps per environment in a rollout: a multiple of --epochs; None is one episode"""
    gae_lambda: Share = 0.8
    """the lambda of generalised advantage estimation"""
    critic: bool = True
    """--no-critic compares plain returns within a group, which is less noisy than a value that has had few episodes"""
    num_minibatches: Count = 4
    """minibatches of whole sequences in each pass over a rollout"""
    update_epochs: Annotated[int, between(1, 1000)] = 2
    """passes over each rollout"""
    clip_coef: Positive = 0.3
    """the clip on the probability ratio"""
    ent_coef: NotNegative = 0.05
    """the weight of the entropy bonus"""
    ent_target: Share | None = None
    """adapt each head's coefficient to hold its entropy near this share of the maximum"""
    vf_coef: NotNegative = 0.5
    """the weight of the value loss"""
    max_grad_norm: Positive = 0.5
    """the gradient clip, applied to the trunk and to each head apart"""
    target_kl: Positive | None = 0.06
    """end an update early when approx_kl passes this"""
    hidden_size: Annotated[int, between(1, 2048)] = 64
    """the width of the agent's layers and memory"""
    feed_forward: bool = False
    """an actor-critic with no memory"""
    ddp_timeout: Positive = 300.0  # ddp
    """seconds to wait for another rank before giving up"""  # ddp

    # These have no flags, since they are seldom changed. Edit them here.
    lstm_layers: Suppress[int] = 1
    checkpoint_lstm: Suppress[bool] = False  # recompute its activations in the backward pass, to save memory
    anneal_lr: Suppress[bool] = True  # linearly, to 0
    anneal_ent: Suppress[bool] = True  # likewise --ent-coef, or --ent-target if it is set
    ent_head_weights: Suppress[tuple[float, ...]] = (0.5, 0.5, 1.0, 0.5)  # for the op, slot, blueprint and blend
    norm_adv: Suppress[bool] = True  # scale advantages to a spread near 1
    clip_vloss: Suppress[bool] = True  # clip the value's change, to --clip-coef times the spread of the returns
    obs_momentum: Suppress[float] = 1.0  # below 1, the observation normaliser is a moving average
    max_skipped_updates: Suppress[int] = 3  # stop after this many updates in a row with non-finite gradients

    incidental_flags = ("checkpoint_lstm", "max_skipped_updates", "ddp_timeout")  # ddp

    @property
    def rollout_steps(self) -> int:
        return self.num_steps or self.epochs

    def check(self) -> None:
        OnlineExperiment.check(self)
        if self.eval_only:
            return
        if self.rollout_steps % self.epochs:
            raise UserError(f"--num-steps must be a multiple of --epochs ({self.epochs}): a rollout is whole episodes")
        if self.num_envs % self.num_minibatches:
            raise UserError(f"--num-envs ({self.num_envs}) must be a multiple of --num-minibatches")
        if self.num_envs * self.rollout_steps > 10**6:
            raise UserError("--num-envs times --num-steps is over the limit of 1,000,000 steps at once")
        if self.total_timesteps < self.num_envs * self.rollout_steps:
            raise UserError(f"--total-timesteps must be at least one rollout, {self.num_envs * self.rollout_steps}")
        if not self.critic and self.group_size == 1:
            raise UserError("--no-critic needs a --group-size of 2 or more, to have anything to compare a return with")
        if self.ent_target is not None and self.ent_coef == 0:
            raise UserError("--ent-target scales --ent-coef, which must then be above 0")
        if self.num_envs % (world_size() * math.lcm(self.group_size, self.num_minibatches)):  # ddp
            raise UserError("--num-envs must give each rank a multiple of --group-size and --num-minibatches")  # ddp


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


def gae(rewards: Tensor, values: Tensor, next_values: Tensor, ended: Tensor, gamma: float, lam: float) -> Tensor:
    """All [steps, envs]. `next_values` is V of the state after each action: 0 at a termination, not at a truncation."""
    advantages, running = torch.zeros_like(rewards), torch.zeros_like(rewards[0])
    for t in reversed(range(len(rewards))):
        running = rewards[t] + gamma * next_values[t] - values[t] + gamma * lam * running * ~ended[t]
        advantages[t] = running
    return advantages


def mean_and_std(x: Tensor) -> tuple[Tensor, Tensor]:
    sums = torch.stack([torch.ones_like(x).double(), x.double(), x.double().square()]).flatten(1).sum(1)  # ddp
    dist.all_reduce(sums)  # ddp
    mean, square = sums[1:] / sums[0]  # ddp
    return mean.float(), (square - mean * mean).clamp(min=0).sqrt().float()  # ddp


def normalise_advantages(advantages: Tensor, group_size: int, scale: bool) -> Tensor:
    """Hosts differ by tens of points and choices by one, so an episode is compared with others on its own task."""
    if group_size == 1:
        mean, std = mean_and_std(advantages)
        return (advantages - mean) / std.clamp(min=1e-4) if scale else advantages
    groups = advantages.unflatten(1, (-1, group_size))  # [steps, groups, members]
    groups = groups - groups.mean(2, keepdim=True)
    # Between the group's own spread, which inflates the noise on healthy hosts, and the batch's, which drowns them.
    spread = (groups.square().mean((0, 2), keepdim=True).sqrt() * mean_and_std(groups)[1]).sqrt().clamp(min=1e-4)
    return (groups / spread if scale else groups).flatten(1)


class Targets(NamedTuple):
    logprob: Tensor  # all [steps, envs], from the rollout
    value: Tensor
    advantages: Tensor
    returns: Tensor


def ppo_loss(
    out: Output, old: Targets, counts: Tensor, ent_coefs: Tensor, value_clip: Tensor, clip_coef: float, vf_coef: float
) -> tuple[Tensor, Tensor]:
    """The loss, and the statistics that STATS names. `counts` holds the steps in which each head was in use."""
    logratio = out.logprob.sum(-1) - old.logprob  # joint over the heads in use
    ratio = logratio.exp()
    steps = counts[0]  # the op head is in use at every step
    policy = torch.max(-old.advantages * ratio, -old.advantages * ratio.clamp(1 - clip_coef, 1 + clip_coef))
    clipped = old.value + (out.value - old.value).clamp(-value_clip, value_clip)
    value = 0.5 * torch.max((out.value - old.returns).square(), (clipped - old.returns).square())
    clipfrac = ((ratio - 1).abs() > clip_coef).float()
    means = torch.stack([policy, value, -logratio, ratio - 1 - logratio, clipfrac]).sum((1, 2)) / steps
    entropy, max_entropy = torch.stack([out.entropy, out.max_entropy]).sum((1, 2)) / counts.clamp(min=1)
    policy_loss, value_loss = means[:2]
    loss = policy_loss + vf_coef * value_loss - (ent_coefs * entropy).sum()
    return loss, torch.cat([means, entropy, max_entropy]).detach()


STATS = (
    *(f"losses/{name}" for name in ("policy_loss", "value_loss", "old_approx_kl", "approx_kl", "clipfrac")),
    *(f"losses/{name}/{head}" for name in ("head_entropy", "max_entropy") for head in HEADS),
)
PARTS = (*HEADS, "value", "trunk")


def parameter_groups(agent: Agent) -> dict[str, list[nn.Parameter]]:
    """Clipped apart, so that one head's large gradient does not starve the others."""
    groups: dict[str, list[nn.Parameter]] = {part: [] for part in PARTS}
    for name, parameter in agent.named_parameters():
        groups[next((part for part in PARTS if name.startswith(part + "_head")), "trunk")].append(parameter)
    return groups


class Learner:
    """The agent, and all that training it needs to keep."""

    def __init__(self, args: Args, agent: Agent) -> None:
        self.agent = agent
        self.groups = parameter_groups(agent)
        self.policy: nn.Module = args.machine.compiled(agent)
        self.policy = DistributedDataParallel(self.policy)  # ddp
        self.policy.broadcast_buffers = False  # the ranks update the normaliser together  # ddp
        self.loss = args.machine.compiled(ppo_loss)
        self.optimizer = torch.optim.Adam(agent.parameters(), args.learning_rate, eps=1e-5, fused=True)
        self.scaler = args.machine.scaler()
        self.ent_gains = torch.ones(len(HEADS))
        self.saved_parts = {"optimizer": self.optimizer, "scaler": self.scaler, "ent_gains": self.ent_gains}


class Rollout:
    """Buffers of [steps, envs, ...], allocated once, and where the environments and the memory stand."""

    def __init__(self, agent: Agent, raw: Obs, steps: int) -> None:
        envs = len(raw.legal)
        device = raw.legal.device
        self.raw = raw
        self.start = torch.ones(envs, dtype=torch.bool, device=device)
        self.memory = self.first_memory = agent.initial_memory(envs)
        self.obs = raw.apply(lambda x: x.new_zeros(steps, *x.shape))  # normalised
        self.actions = torch.zeros(steps, envs, len(HEADS), dtype=torch.long, device=device)
        self.logprobs, self.values, self.rewards, self.next_values = torch.zeros(4, steps, envs, device=device)
        self.starts, self.ended = torch.zeros(2, steps, envs, dtype=torch.bool, device=device)


@torch.no_grad()
def collect(args: Args, agent: Agent, envs: VectorEnv, rollout: Rollout, noise: Tensor, run: Run) -> None:
    """Play, and fill the rollout."""
    machine = args.machine
    device = args.machine.device
    rollout.first_memory = rollout.memory

    def value_of(raw: Obs) -> Tensor:
        obs = agent.normalizer(raw.apply(lambda x: x.to(device))).apply(lambda x: x[None])
        with machine.autocast():
            return agent(obs, rollout.memory, torch.zeros_like(rollout.start)[None]).value[0]

    for t in range(len(noise)):
        moments = agent.normalizer.moments(rollout.raw)
        dist.all_reduce(moments)  # ddp
        agent.normalizer.update(moments, args.obs_momentum)
        for stored, x in zip(rollout.obs, agent.normalizer(rollout.raw), strict=True):
            stored[t] = x
        now = Obs(*(x[t, None] for x in rollout.obs)), rollout.memory, rollout.start[None]
        with machine.autocast():
            out = agent(*now, noise=noise[t, None])
            note_odds(envs, agent, *now, out.actions)  # for growth.jsonl, outside the stream
        rollout.starts[t] = rollout.start
        rollout.actions[t] = out.actions[0]
        rollout.memory = out.memory
        rollout.logprobs[t] = out.logprob[0].sum(-1)
        rollout.values[t] = out.value[0]

        step = envs.step(out.actions[0].cpu())
        run.advance(args.num_envs, step.finished)

        rollout.raw = step.obs.apply(lambda x: x.to(device, non_blocking=True))
        rollout.start = (step.terminated | step.truncated).to(device, non_blocking=True)
        rollout.rewards[t] = step.reward
        rollout.ended[t] = rollout.start
        rollout.next_values[t] = 0.0
        if step.truncated.any():
            assert step.final_obs is not None, "a truncation needs Step.final_obs"
            rollout.next_values[t] = (step.truncated & ~step.terminated).to(device) * value_of(step.final_obs)
    following = torch.cat([rollout.values[1:], value_of(rollout.raw)[None]])
    rollout.next_values.copy_(torch.where(rollout.ended, rollout.next_values, following))


def minibatches(args: Args, generator: torch.Generator) -> Tensor:
    """[minibatches, sequences]. Neighbours are dealt out at random, one to each, which spreads a group over them."""
    dealt = torch.rand(args.num_envs // args.num_minibatches, args.num_minibatches, generator=generator)
    dealt = dealt.chunk(world_size())[rank()]  # ddp
    return (dealt.argsort(1) + args.num_minibatches * torch.arange(len(dealt))[:, None]).T.contiguous()


def gradient_step(
    args: Args, learner: Learner, rollout: Rollout, old: Targets, index: Tensor, ent_coefs: Tensor, value_clip: Tensor
) -> tuple[dict[str, float], Tensor]:
    """Replay the sequences that `index` names. It returns the statistics and the probability ratios."""
    counts = learner.agent.heads_used[rollout.actions[:, index, 0]].sum((0, 1))
    dist.all_reduce(counts)  # ddp
    obs = rollout.obs.apply(lambda x: x[:, index])
    memory = rollout.first_memory[..., index, :]
    with args.machine.autocast():
        out = learner.policy(obs, memory, rollout.starts[:, index], rollout.actions[:, index])
    loss, stats = learner.loss(out, old, counts, ent_coefs, value_clip, args.clip_coef, args.vf_coef * args.critic)
    ratios = (out.logprob.detach().sum(-1) - old.logprob).exp()
    loss = loss * world_size()  # gradients are averaged, not summed  # ddp
    stats = stats.clone()  # ddp
    dist.all_reduce(stats)  # so every rank stops, or skips, at the same step  # ddp
    learner.scaler.scale(loss).backward()
    learner.scaler.unscale_(learner.optimizer)
    norms = {
        f"health/grad_norm/{part}": nn.utils.clip_grad_norm_(parameters, args.max_grad_norm)
        for part, parameters in learner.groups.items()
    }
    numbers = fetch(dict(zip(STATS, stats, strict=True)) | norms)
    if all(map(math.isfinite, numbers.values())):
        learner.scaler.step(learner.optimizer)
    learner.scaler.update()
    learner.optimizer.zero_grad()
    return numbers, ratios


def optimise(
    args: Args, learner: Learner, rollout: Rollout, advantages: Tensor, ent_coefs: Tensor, generator: torch.Generator
) -> tuple[list[dict[str, float]], Tensor]:
    """Several passes over the rollout. It returns each gradient step's statistics, and the last ratios."""
    normalised = normalise_advantages(advantages, args.group_size, args.norm_adv)
    # The critic also learns only what tells a group's members apart. What they share is mostly their task's luck.
    returns = rollout.values + normalise_advantages(advantages, args.group_size, scale=False)
    targets = Targets(rollout.logprobs, rollout.values, normalised, returns)
    return_std = mean_and_std(returns)[1]
    value_clip = args.clip_coef * return_std if args.clip_vloss else torch.full_like(return_std, math.inf)
    history = []
    ratios = torch.ones_like(advantages)
    for _ in range(args.update_epochs):
        for index in minibatches(args, generator).to(advantages.device):
            old = Targets(*(x[:, index] for x in targets))
            stats, ratios[:, index] = gradient_step(args, learner, rollout, old, index, ent_coefs, value_clip)
            history.append(stats)
        if args.target_kl is not None and history[-1]["losses/approx_kl"] > args.target_kl:
            break
    return history, ratios


def adapt_entropy(gains: Tensor, metrics: dict[str, float], target: float) -> None:
    """A head's coefficient grows while its entropy is under the target."""
    for i, head in enumerate(HEADS):
        if (share := metrics.get(f"losses/entropy_share/{head}")) is not None:
            gains[i] = (gains[i] * math.exp(target - share)).clamp(0.01, 100)


def train(args: Args, envs: VectorEnv, run: Run) -> Agent:
    """PPO on any `VectorEnv`."""
    device = args.machine.device
    batch_size = args.num_envs * args.rollout_steps
    num_updates = args.total_timesteps // batch_size
    total_steps = num_updates * batch_size

    torch.manual_seed(derive_seed(args.seed))
    agent = Agent(envs.spec, args.hidden_size, 0 if args.feed_forward else args.lstm_layers, args.checkpoint_lstm)
    if args.init_from and not run.checkpoint:
        start_from(agent, args.init_from)
        if args.obs_momentum == 1:
            agent.normalizer.settle()
    learner = Learner(args, agent.to(device))
    run.restore(agent, learner.saved_parts)
    rollout = Rollout(agent, envs.reset(run.step).apply(lambda x: x.to(device)), args.rollout_steps)
    greedy = AgentController(Agent, agent, observe)
    run.follow(greedy, run.step // batch_size, total_steps)

    skipped_in_a_row = 0
    for update in range(run.step // batch_size, num_updates):
        remaining = 1 - update / num_updates
        warmup = min(1.0, (update + 1) / (args.warmup_updates + 1))
        lr = args.learning_rate * warmup * (remaining if args.anneal_lr else 1.0)
        learner.optimizer.param_groups[0]["lr"] = lr
        ent_decay = remaining if args.anneal_ent else 1.0
        ent_coefs = args.ent_coef * torch.tensor(args.ent_head_weights)
        ent_coefs *= ent_decay if args.ent_target is None else learner.ent_gains

        # Randomness follows from the seed and the update's number, so a resumed run needs no generator state.
        generator = torch.Generator().manual_seed(derive_seed(args.seed, update))
        noise = gumbel_noise(args.rollout_steps, args.num_envs, rollout.raw.legal, generator)
        noise = noise.chunk(world_size(), 1)[rank()]  # ddp
        collect(args, agent, envs, rollout, noise, run)
        if not args.critic:
            rollout.values.zero_()
            rollout.next_values.zero_()
        lam = args.gae_lambda if args.critic else 1.0
        advantages = gae(rollout.rewards, rollout.values, rollout.next_values, rollout.ended, args.gamma, lam)
        with run.profiling("update"):
            history, ratios = optimise(args, learner, rollout, advantages, ent_coefs.to(device), generator)

        metrics = ppo_metrics(history, rollout, advantages, ratios) | {"charts/learning_rate": lr}
        metrics |= {f"charts/ent_coef/{head}": float(coef) for head, coef in zip(HEADS, ent_coefs, strict=True)}
        run.follow(greedy, update + 1, total_steps)
        run.log(metrics, total_steps, {"advantages": advantages, "values": rollout.values, "ratios": ratios})
        skipped_in_a_row = skipped_in_a_row + 1 if metrics["health/skipped_steps"] == len(history) else 0
        if skipped_in_a_row >= args.max_skipped_updates:
            raise RunFailure(f"{skipped_in_a_row} updates in a row had non-finite gradients")
        if not skipped_in_a_row:
            if args.ent_target is not None:
                adapt_entropy(learner.ent_gains, metrics, args.ent_target * ent_decay)
            run.save_agent(agent, learner.saved_parts)
    return agent


def load_controller(source: str | Path, sample: bool = False) -> AgentController:
    """A checkpoint or a run folder of this script's `Agent`, as a controller for `Grower`."""
    return AgentController(Agent, source, observe, sample)


@joined  # ddp
def main(
    args: Args, blueprints: Blueprints | None = None, reward: Reward | None = None, script: str = __file__
) -> None:
    """A caller with its own blueprints or reward passes its `__file__`, so that its runs are named and kept apart."""
    # `Stream` is the default problem. The others train real modules: they take `blueprints` and `reward`, and
    # `observe` turns their states into named features.
    train_and_evaluate(args, script, Agent, train, observe, blueprints, reward, Stream)


if __name__ == "__main__":
    cli(Args, main)
