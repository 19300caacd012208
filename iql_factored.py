"""Implicit Q-learning (Kostrikov, Nair and Levine, 2021): a controller better than those that recorded its episodes.

python heuristic_baseline.py --explore 0.2 --record noisy.jsonl.gz

python heuristic_baseline.py --policy random --record random.jsonl.gz

python iql_factored.py --recording noisy.jsonl.gz random.jsonl.gz
"""

import copy
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from esper_core import RewardConfig, derive_seed
from esper_harness.base import RunFailure, fetch
from esper_harness.controllers import Agent, AgentController, Output, layer, pick, pool_slots
from esper_harness.episodes import Obs, Spec
from esper_harness.growth import learners_reward, observe
from esper_harness.runs import Run, Transitions, cli, evaluate, experiment, load_transitions
from esper_harness.tasks import Count, Experiment, Fraction, NotNegative, Positive, Share, between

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

    input_flags = ("recording",)  # files that must stay the same in a resumed run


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


def train(args: Args, data: Transitions, run: Run) -> Agent:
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
    run.restore(agent, learner)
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
    greedy = AgentController(Agent, agent, observe)
    run.follow(greedy, run.step // update_size, total_steps)
    for update in range(run.step // update_size, num_updates):
        generator = torch.Generator().manual_seed(derive_seed(args.seed, update))
        lr = optimizer.param_groups[0]["lr"] = args.learning_rate * (1 - update / num_updates)
        with run.profiling("update"):
            for index in torch.randint(episodes, (STEPS_PER_UPDATE, args.batch_episodes), generator=generator):
                stats = learn(index)
        metrics = fetch(stats) | {"charts/learning_rate": lr}
        run.advance(update_size)
        run.follow(greedy, update + 1, total_steps)
        run.log(metrics, total_steps)
        if not all(map(math.isfinite, metrics.values())):
            raise RunFailure("the loss is not finite; check the reward, or lower --learning-rate")
        run.save_agent(agent, learner)
    return agent


def main(args: Args) -> None:
    args.check()
    data = load_transitions(args.recording, observe, learners_reward(args.rewards, args.gamma), args)
    with experiment(args, __file__, data.blueprints) as (run, pool):
        agent = train(args, data, run)
        evaluate(AgentController(Agent, agent.cpu(), observe), run, pool, flat_line_until=run.step)


if __name__ == "__main__":
    cli(Args, main)
