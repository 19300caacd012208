"""Implicit Q-learning (Kostrikov, Nair and Levine, 2021): a controller better than those that recorded its episodes.

python heuristic_baseline.py --explore 0.2 --record noisy.jsonl.gz
python heuristic_baseline.py --policy random --record random.jsonl.gz
python iql_factored.py --recording noisy.jsonl.gz random.jsonl.gz
"""

import copy
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from esper_core import RewardConfig, derive_seed, make_reward
from esper_harness.base import RunFailure, fetch, load_state_dicts, state_dicts
from esper_harness.episodes import PADDING, AgentController, Normalizer, Obs, Spec, load_agent, saved_agent
from esper_harness.growth import observe
from esper_harness.runs import LearningCurve, Run, Transitions, cli, evaluate, experiment, load_transitions
from esper_harness.tasks import Count, Experiment, Fraction, NotNegative, Positive, Share, between, flag_names

__all__ = ["Agent", "Args", "main", "train"]

MASKED_LOGIT = -1e4  # finite, so that 0 * log(0) stays 0, in half precision too
STEPS_PER_UPDATE = 25  # gradient steps between logs and checkpoints


@dataclass(slots=True)
class Args(Experiment):
    __doc__ = __doc__

    recording: tuple[Path, ...] = ()
    """files made with --record"""
    total_timesteps: Count = 768_000
    """recorded steps to train on, repeats included"""
    batch_episodes: Annotated[int, between(1, 10_000)] = 32
    """whole episodes in a gradient step"""
    learning_rate: Positive = 2e-3
    """Adam's learning rate; it falls linearly to 0"""
    gamma: Share = 1.0
    """the discount, also used by the reward's shaping"""
    expectile: Fraction = 0.7
    """V fits this expectile of Q over the recorded actions: 0.5 is their mean, and near 1 their best"""
    beta: NotNegative = 10.0
    """the policy imitates an action with weight exp(beta x advantage); 0 is plain cloning"""
    max_weight: Positive = 20.0
    """the cap on that weight"""
    tau: Fraction = 0.05
    """how fast the target Q networks follow"""
    max_grad_norm: Positive = 1.0
    """the gradient clip, applied to the policy and to the critics apart"""
    hidden_size: Annotated[int, between(1, 2048)] = 64
    """the width of the networks' layers and of the agent's memory"""
    lstm_layers: Annotated[int, between(1, 16)] = 1
    """stacked LSTM cells"""
    rewards: RewardConfig = field(default_factory=RewardConfig)

    first_flags = ("recording", "total_timesteps")  # --help lists them first
    input_flags = ("recording",)  # files that must stay the same in a resumed run

    def idle_flags(self) -> Iterator[tuple[str, str]]:
        yield from Experiment.idle_flags(self)
        yield flag_names(self.alerts, "alert_entropy", "alert_lstm_saturation") + " alert_detail_updates", "in IQL"
        if self.beta == 0:
            yield "max_weight", "with --beta 0"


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


class Critic(nn.Module):
    """V(s), or Q(s, a) if it is given actions. It only ever sees recorded actions, and those are legal."""

    def __init__(self, spec: Spec, width: int, takes_actions: bool) -> None:
        super().__init__()
        scalars, slot, option = spec.sizes
        self.choices = len(spec.heads_used), len(spec.blueprints), spec.blends
        action = (1 + sum(self.choices) + option) * takes_actions
        self.slot_encoder = nn.Sequential(
            layer(scalars + slot + action, width), nn.ReLU(), layer(width, width), nn.ReLU()
        )
        self.head = nn.Sequential(layer(scalars + 2 * width, width), nn.ReLU(), layer(width, 1, 0.1))
        self.uses = torch.tensor(spec.heads_used).float()

    def forward(self, obs: Obs, actions: Tensor | None = None) -> Tensor:
        inputs = [obs.scalars[:, :, None].expand(-1, -1, obs.slots.shape[2], -1), obs.slots]
        if actions is not None:  # every slot sees the op; only the chosen one sees the rest
            op, slot, blueprint, blend = actions.unbind(-1)
            uses = self.uses.to(op.device)[op][:, :, None]  # [steps, episodes, 1, heads]
            here = F.one_hot(slot, obs.slots.shape[2])[..., None] * uses[..., 1:2]
            hot = [F.one_hot(x, n)[:, :, None] for x, n in zip((op, blueprint, blend), self.choices, strict=True)]
            seed = torch.cat([hot[1], hot[2], pick(pick(obs.options, slot), blueprint)[:, :, None]], -1)
            inputs += [here, hot[0].expand(-1, -1, here.shape[2], -1), here * uses[..., 2:3] * seed]
        slots = self.slot_encoder(torch.cat(inputs, -1))
        return self.head(torch.cat([obs.scalars, pool_slots(slots, obs)], -1)).squeeze(-1).float()


def expectile_loss(difference: Tensor, expectile: float) -> Tensor:
    return (torch.where(difference > 0, expectile, 1 - expectile) * difference.square()).mean()


def q_targets(rewards: Tensor, values: Tensor, gamma: float) -> Tensor:
    """[steps, episodes]. The last step is a termination."""
    return rewards + gamma * torch.cat([values[1:], torch.zeros_like(values[:1])])


def weighted_imitation_loss(out: Output, advantages: Tensor, beta: float, max_weight: float) -> Tensor:
    weights = (beta * advantages).clamp(max=math.log(max_weight)).exp()
    return -(weights * out.logprob.sum(-1)).mean()


def train(args: Args, data: Transitions, run: Run, curve: LearningCurve | None = None) -> Agent:
    """IQL on any `Transitions`. It knows nothing of growth."""
    machine = args.machine
    device = args.machine.device
    steps, episodes = data.rewards.shape
    torch.manual_seed(derive_seed(args.seed))
    agent = Agent(data.spec, args.hidden_size, args.lstm_layers)
    agent.normalizer.update(agent.normalizer.moments(data.obs))
    obs = agent.normalizer(data.obs).apply(lambda x: x.to(device))
    actions, rewards = data.actions.to(device), data.rewards.to(device)
    v, q1, q2 = (Critic(data.spec, args.hidden_size, takes_actions=i > 0) for i in range(3))
    qs = nn.ModuleList([q1, q2])
    critics = nn.ModuleList([v, q1, q2]).to(device)
    targets = copy.deepcopy(qs).requires_grad_(False)
    optimizer = torch.optim.Adam([*agent.to(device).parameters(), *critics.parameters()], eps=1e-5, fused=True)
    scaler = machine.scaler()
    policy = machine.compiled(agent)
    learner = {"critics": critics, "targets": targets, "optimizer": optimizer, "scaler": scaler}
    if run.checkpoint:
        load_agent(agent, run.checkpoint)
        load_state_dicts(learner, run.checkpoint)
    memory = agent.initial_memory(args.batch_episodes)
    starts = torch.zeros(steps, args.batch_episodes, dtype=torch.bool, device=device)

    def learn(index: Tensor) -> dict[str, Tensor]:
        batch = Obs(*(x[:, index] for x in obs))
        taken = actions[:, index]
        with machine.autocast():
            values = v(batch)
            out = policy(batch, memory, starts, taken)
            advantages = torch.minimum(*(target(batch, taken) for target in targets)) - values
            wanted = q_targets(rewards[:, index], values.detach(), args.gamma)
            losses = {
                "losses/value_loss": expectile_loss(advantages, args.expectile),
                "losses/q_loss": F.mse_loss(q1(batch, taken), wanted) + F.mse_loss(q2(batch, taken), wanted),
                "losses/policy_loss": weighted_imitation_loss(out, advantages.detach(), args.beta, args.max_weight),
            }
        optimizer.zero_grad()
        scaler.scale(torch.stack(list(losses.values())).sum()).backward()
        scaler.unscale_(optimizer)
        for network in (agent, critics):
            nn.utils.clip_grad_norm_(network.parameters(), args.max_grad_norm)
        scaler.step(optimizer)
        scaler.update()
        for target, parameter in zip(targets.parameters(), qs.parameters(), strict=True):
            target.lerp_(parameter.detach(), args.tau)
        return losses | {
            "health/advantage_mean": advantages.mean(),
            "health/advantage_std": advantages.std(correction=0),
        }

    update_size = STEPS_PER_UPDATE * args.batch_episodes * steps
    num_updates = math.ceil(args.total_timesteps / update_size)
    total_steps = num_updates * update_size
    greedy = AgentController(Agent, saved_agent(agent), observe)  # it shares the agent's weights
    if curve:
        curve.follow(greedy, run.step // update_size, total_steps)
    for update in range(run.step // update_size, num_updates):
        generator = torch.Generator().manual_seed(derive_seed(args.seed, update))
        lr = optimizer.param_groups[0]["lr"] = args.learning_rate * (1 - update / num_updates)
        with run.profiling("update"):
            for index in torch.randint(episodes, (STEPS_PER_UPDATE, args.batch_episodes), generator=generator):
                stats = learn(index)
        metrics = fetch(stats) | {"charts/learning_rate": lr}
        run.advance(update_size)
        if curve:
            curve.follow(greedy, update + 1, total_steps)
        run.log(metrics, total_steps)
        if not all(map(math.isfinite, metrics.values())):
            raise RunFailure("the loss is not finite; check the reward, or lower --learning-rate")
        run.save(saved_agent(agent) | state_dicts(learner))
    return agent


def main(args: Args) -> None:
    args.check()
    data = load_transitions(args.recording, observe, make_reward(args.rewards, args.gamma), args)
    with experiment(args, __file__, data.blueprints) as (run, pool):
        agent = train(args, data, run, LearningCurve(run, pool))
        evaluate(AgentController(Agent, saved_agent(agent.cpu()), observe), run, pool, flat_line_until=run.step)


if __name__ == "__main__":
    cli(Args, main)
