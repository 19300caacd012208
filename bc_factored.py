"""Behaviour cloning: imitate recorded episodes over the four masked heads, then score the clone.

python heuristic_baseline.py --record teacher.jsonl.gz

python bc_factored.py --recording teacher.jsonl.gz
"""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import torch
from torch import Tensor, nn

from esper_core import Op, UserError, derive_seed
from esper_harness.base import RunFailure, fetch, write_atomic
from esper_harness.controllers import HEADS, Agent, AgentController, Output
from esper_harness.episodes import Obs
from esper_harness.growth import observe
from esper_harness.runs import Run, Transitions, cli, evaluate, experiment, load_transitions
from esper_harness.tasks import Count, Experiment, Fraction, Positive, between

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

    input_flags = ("recording",)  # files that must stay the same in a resumed run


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


def train(args: Args, data: Transitions, run: Run) -> Agent:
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
    run.restore(agent, learner)

    def replay(network: nn.Module, index: Tensor, teacher: bool) -> Output:
        starts = torch.zeros(steps, len(index), dtype=torch.bool, device=device)
        with machine.autocast():
            batch = Obs(*(x[:, index] for x in obs))
            return network(batch, agent.initial_memory(len(index)), starts, actions[:, index] if teacher else None)

    update_size = STEPS_PER_UPDATE * args.batch_episodes * steps
    num_updates = math.ceil(args.total_timesteps / update_size)
    total_steps = num_updates * update_size
    greedy = AgentController(Agent, agent, observe)
    run.follow(greedy, run.step // update_size, total_steps)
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
        run.follow(greedy, update + 1, total_steps)
        run.log(metrics, total_steps)
        if not math.isfinite(metrics["losses/held_out"]):
            raise RunFailure("the loss is not finite; lower --learning-rate")
        run.save_agent(agent, learner)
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
        agent = train(args, data, run)
        evaluate(AgentController(Agent, agent.cpu(), observe), run, pool, flat_line_until=run.step)


if __name__ == "__main__":
    cli(Args, main)
