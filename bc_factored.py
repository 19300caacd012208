"""Behaviour cloning: imitate recorded episodes over the four masked heads, then score the clone.

python heuristic_baseline.py --record teacher.jsonl.gz
python bc_factored.py --recording teacher.jsonl.gz
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from esper_core import Op, UserError, derive_seed
from esper_harness.base import RunFailure, fetch, load_state_dicts, state_dicts, write_atomic
from esper_harness.episodes import HEADS, PADDING, AgentController, Normalizer, Obs, Spec, load_agent, saved_agent
from esper_harness.growth import observe
from esper_harness.runs import LearningCurve, Run, Transitions, cli, evaluate, experiment, load_transitions
from esper_harness.tasks import Count, Experiment, Fraction, Positive, between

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
    held_out: Fraction = 0.1
    """the share of recorded tasks that is kept back to measure agreement"""
    learning_rate: Positive = 3e-3
    """Adam's learning rate; it falls linearly to 0"""
    max_grad_norm: Positive = 1.0
    """the gradient clip"""
    hidden_size: Annotated[int, between(1, 2048)] = 64
    """the width of the agent's layers and memory"""
    lstm_layers: Annotated[int, between(1, 16)] = 1
    """stacked LSTM cells"""

    first_flags = ("recording", "total_timesteps")  # --help lists them first
    input_flags = ("recording",)  # files that must stay the same in a resumed run

    def idle_flags(self) -> Iterator[tuple[str, str]]:
        yield from Experiment.idle_flags(self)
        yield "alert_entropy alert_kl alert_ratio alert_value_spread alert_lstm_saturation", "outside PPO"
        yield "alert_detail_updates", "outside PPO"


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


def imitation_loss(out: Output) -> tuple[Tensor, Tensor]:
    """Each head's cross-entropy over the steps that use it, so that the many WAITs do not drown the other heads."""
    per_head = -out.logprob.sum((0, 1)) / out.in_use.sum((0, 1)).clamp(min=1)
    return per_head.sum(), per_head.detach()


def confusion_matrix(teacher_ops: Tensor, clone_ops: Tensor) -> Tensor:
    """[teacher's op, clone's op]"""
    return (teacher_ops * len(Op) + clone_ops).flatten().bincount(minlength=len(Op) ** 2).reshape(len(Op), len(Op))


def agreement(teacher: Tensor, clone: Tensor) -> dict[str, float]:
    """For each op that the teacher took, the share of those steps in which the clone's whole action is the same."""
    same = (teacher == clone).all(-1).float()
    return {op.name.lower(): same[teacher[..., 0] == op].mean().item() for op in Op if (teacher[..., 0] == op).any()}


def split_episodes(data: Transitions, held_out: float, seed: int) -> tuple[Tensor, Tensor]:
    """By task, so that no held-out host was seen in training."""
    tasks = torch.randperm(int(data.tasks.max()) + 1, generator=torch.Generator().manual_seed(derive_seed(seed)))
    kept_back = torch.isin(data.tasks, tasks[: math.ceil(held_out * len(tasks))])
    if kept_back.all() or not kept_back.any():
        raise UserError(
            f"--held-out {held_out} of {len(tasks)} recorded tasks leaves none to train on, or none to test"
        )
    return (~kept_back).nonzero()[:, 0], kept_back.nonzero()[:, 0]


def train(args: Args, data: Transitions, run: Run, curve: LearningCurve | None = None) -> Agent:
    machine = args.machine
    device = args.machine.device
    steps = len(data.actions)
    torch.manual_seed(derive_seed(args.seed))
    agent = Agent(data.spec, args.hidden_size, args.lstm_layers)
    training, held_out = split_episodes(data, args.held_out, args.seed)
    agent.normalizer.update(agent.normalizer.moments(data.obs.apply(lambda x: x[:, training])))
    obs = agent.normalizer(data.obs).apply(lambda x: x.to(device))
    actions = data.actions.to(device)
    optimizer = torch.optim.Adam(agent.to(device).parameters(), args.learning_rate, eps=1e-5, fused=True)
    scaler = machine.scaler()
    policy = machine.compiled(agent)
    learner = {"optimizer": optimizer, "scaler": scaler}
    if run.checkpoint:
        load_agent(agent, run.checkpoint)
        load_state_dicts(learner, run.checkpoint)

    def replay(network: nn.Module, index: Tensor, teacher: bool) -> Output:
        starts = torch.zeros(steps, len(index), dtype=torch.bool, device=device)
        with machine.autocast():
            batch = Obs(*(x[:, index] for x in obs))
            return network(batch, agent.initial_memory(len(index)), starts, actions[:, index] if teacher else None)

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
            for draw in torch.randint(len(training), (STEPS_PER_UPDATE, args.batch_episodes), generator=generator):
                loss, per_head = imitation_loss(replay(policy, training[draw], teacher=True))
                optimizer.zero_grad()
                scaler.scale(loss).backward()
                scaler.unscale_(optimizer)
                norm = nn.utils.clip_grad_norm_(agent.parameters(), args.max_grad_norm)
                scaler.step(optimizer)
                scaler.update()
        with torch.no_grad():
            held_out_loss = imitation_loss(replay(agent, held_out, teacher=True))[0]
            shares = agreement(actions[:, held_out], replay(agent, held_out, teacher=False).actions)
        losses = {f"losses/imitation/{head}": value for head, value in zip(HEADS, per_head, strict=True)}
        metrics = fetch(
            losses | {"losses/policy_loss": loss, "losses/held_out": held_out_loss, "health/grad_norm/trunk": norm}
        )
        run.advance(update_size)
        metrics |= {f"agreement/{op}": share for op, share in shares.items()} | {"charts/learning_rate": lr}
        if curve:
            curve.follow(greedy, update + 1, total_steps)
        run.log(metrics, total_steps)
        if not math.isfinite(metrics["losses/held_out"]):
            raise RunFailure("the loss is not finite; lower --learning-rate")
        run.save(saved_agent(agent) | state_dicts(learner))
    with torch.no_grad():
        report(actions[:, held_out], replay(agent, held_out, teacher=False).actions, run)
    return agent


def report(teacher: Tensor, clone: Tensor, run: Run) -> None:
    names = [op.name.lower() for op in Op]
    shares = agreement(teacher, clone)
    rows = [["teacher \\ clone", *names, "same action"]]
    for name, counts in zip(names, confusion_matrix(teacher[..., 0], clone[..., 0]).tolist(), strict=True):
        rows.append([name, *map(str, counts), f"{shares[name]:.1%}" if name in shares else ""])
    run.say(f"\nAgreement on {teacher.shape[1]} held-out episodes")
    run.say("\n".join(f"{row[0]:<16}" + "".join(f"{cell:>13}" for cell in row[1:]) for row in rows))
    write_atomic(run.folder / "confusion.csv", "".join(",".join(row) + "\n" for row in rows))


def main(args: Args) -> None:
    args.check()
    data = load_transitions(args.recording, observe, args=args)
    split_episodes(data, args.held_out, args.seed)  # refuses a bad share before a run folder exists
    with experiment(args, __file__, data.blueprints) as (run, pool):
        agent = train(args, data, run, LearningCurve(run, pool))
        evaluate(AgentController(Agent, saved_agent(agent.cpu()), observe), run, pool, flat_line_until=run.step)


if __name__ == "__main__":
    cli(Args, main)
