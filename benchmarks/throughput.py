"""Episodes per second of Esper's default path and of a plain loop, on the same episodes.

python benchmarks/throughput.py --env-id fashion-mnist
python benchmarks/throughput.py --case long-mlp --quick
python benchmarks/throughput.py --env-id text --data tinyshakespeare.txt --json
"""

import json
import math
import multiprocessing
import time
from collections import OrderedDict
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, fields, replace
from statistics import fmean, median
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import esper_core as core
from esper_core import WAIT, Action, Op, State, UserError
from esper_harness.base import Machine
from esper_harness.episodes import Pool
from esper_harness.growth import GrownModel
from esper_harness.growth.host_calls import cross_entropy, muting
from esper_harness.runs import cli
from esper_harness.runs.prepare import prepare
from esper_harness.tasks import Count, Experiment, HostTraining, task_id
from esper_harness.tasks.builtin import BuiltInTask, rate_share
from esper_harness.tasks.environment import Setup
from esper_harness.tasks.presets import preset_task
from esper_harness.tasks.task import SEEDS

QUICK_EPOCHS, QUICK_EPISODES = 6, 4


class MlpTask(BuiltInTask):
    """One hidden layer for each of `widths`, on an image's pixels."""

    def build_host(self, number: int) -> nn.Module:
        layers: OrderedDict[str, nn.Module] = OrderedDict(pixels=nn.Flatten())
        inputs = math.prod(self.data.shape)
        for i, width in enumerate(self.widths):
            layers[f"block{i + 1}"] = nn.Sequential(nn.Linear(inputs, width), nn.ReLU())
            inputs = width
        layers["head"] = nn.Linear(inputs, len(self.data.classes))
        return nn.Sequential(layers)


@dataclass(slots=True)
class Args(Experiment):
    __doc__ = __doc__

    rounds: Count = 3
    """the two loops take turns at --num-envs episodes this many times, and the medians are reported"""
    case: Literal["default", "long-mlp", "large-batch"] = "default"
    """the environment itself; an MLP on its images, for 1,024 steps of 32; or its images at 32x32, 512 at a time"""
    quick: bool = False
    """finish in about a minute, with rougher figures: one round of 4 episodes of 6 epochs"""
    json: bool = False
    """print one JSON object"""

    def make_task(self) -> MlpTask | None:
        if self.case != "long-mlp":
            return None
        images = preset_task(self)
        settings = {item.name: getattr(images, item.name) for item in fields(images)}
        return replace(MlpTask(**settings), widths=(64, 64, 64), channels_last=False)


def with_case(args: Args) -> Args:
    if args.case != "default" and (args.host or args.env_id.startswith("text") or args.training != HostTraining()):
        raise UserError(f"--case {args.case} needs images, and sets the host and its --host-* flags itself")
    if args.case == "long-mlp":
        mlp = HostTraining(host_optimizer="adamw", host_lr=3e-3, host_batch_size=32, host_batches=64)
        args = replace(args, training=mlp)
    elif args.case == "large-batch":
        args = replace(args, training=HostTraining(host_image_size=32, host_batch_size=512))
    return replace(args, rounds=1, epochs=QUICK_EPOCHS, num_envs=QUICK_EPISODES) if args.quick else args


class PlantTwo:
    """The actions of both loops: two random seeds in the first two epochs, fossilized when they may be."""

    def act(self, states: Sequence[State], memory: Any) -> tuple[list[Action], Any]:
        actions = []
        for number, state in enumerate(states):
            wanted = [a for a in state.legal if a.op == (Op.GERMINATE if state.epoch < 2 else Op.FOSSILIZE)]
            actions.append(
                wanted[np.random.default_rng([number, state.epoch]).integers(len(wanted))] if wanted else WAIT
            )
        return actions, None


class PlainEpisode:
    """What one would write first: eager NCHW, stock optimisers, a DataLoader, a validation pass per contribution.

    It shares Esper's hosts, slots, batch order and validation sample, so that the scores can be compared.
    """

    def __init__(self, setup: Setup, number: int) -> None:
        assert isinstance(setup.task, BuiltInTask)
        self.setup = setup
        self.task = setup.task
        self.number = number
        needed = setup.epochs * self.task.steps_per_epoch * self.task.batch_size
        orders = self.task.orders(number)
        order = next(orders)
        while len(order) < needed:
            order = torch.cat([order, next(orders)])
        self.order = order[:needed].view(setup.epochs, -1)
        self.model = GrownModel(setup.build_host(number), setup.slots, setup.example())
        self.optimizers: dict[nn.Module, torch.optim.Optimizer] = {}
        self.add_optimizer(self.model.host, [self.model.host])
        self.accuracy, self.steps = 0.0, 0

    def add_optimizer(self, owner: nn.Module, modules: Sequence[nn.Module | None]) -> None:
        groups = [{"params": list(module.parameters())} for module in modules if module is not None]
        decay = 0.01 if owner is self.model.host else 0.0
        self.optimizers[owner] = (
            torch.optim.SGD(groups, momentum=0.9, nesterov=True)
            if self.task.optimizer_name == "sgd"
            else torch.optim.AdamW(groups, weight_decay=decay)
        )

    def act(self, epoch: int, action: Action) -> None:
        slot = self.model.slots[action.slot]
        if action.op == Op.GERMINATE:
            families = tuple(f"{s.site.place.family}." for s in self.model.slots)
            name = [name for name in core.BLUEPRINTS if name.startswith(families)][action.blueprint]
            seed = core.derive_seed(core.derive_seed(self.number, SEEDS), action.slot, epoch)
            slot.germinate(name, core.BLENDS[action.blend], seed, self.model.neighbour(slot))
            self.add_optimizer(slot, [slot.seed, slot.gate])
        elif action.op == Op.FOSSILIZE and slot.seed is not None:  # rounding may have put it just short of G5 here
            slot.enter(core.Stage.FOSSILIZED, "controller", "")
        for slot in self.model.slots:
            slot.begin_epoch()
            if slot.seed is None:
                self.optimizers.pop(slot, None)

    def train_batch(self, x: Tensor, y: Tensor) -> dict[nn.Module, Tensor]:
        cross_entropy(self.model(x), y).backward()
        lr = self.task.lr * rate_share(self.steps / self.setup.epochs / self.task.steps_per_epoch)
        norms = {}
        for owner, optimizer in self.optimizers.items():
            limit = (self.task.max_grad_norm or torch.inf) if owner is self.model.host else 1.0
            norms[owner] = nn.utils.clip_grad_norm_([p for g in optimizer.param_groups for p in g["params"]], limit)
            for group in optimizer.param_groups:
                group["lr"] = lr
            optimizer.step()
            optimizer.zero_grad()
        self.steps += 1
        return norms

    @torch.no_grad()
    def validate(self, loader: DataLoader) -> float:
        self.model.eval()
        hits = [(self.model(x.to(self.setup.machine.device)).argmax(-1).cpu() == y).flatten() for x, y in loader]
        self.model.train()
        return 100 * torch.cat(hits).float().mean().item()

    def play(self, actions: Sequence[Action], train: TensorDataset, val: TensorDataset) -> float:
        task = self.task
        model = self.model
        device = self.setup.machine.device
        for epoch, action in enumerate(actions):
            self.act(epoch, action)
            for x, y in DataLoader(train, task.batch_size, sampler=self.order[epoch].tolist()):
                norms = self.train_batch(x.to(device), y.to(device))
            indices = task.validation_indices(self.number, last_epoch=epoch == len(actions) - 1)
            loader = DataLoader(val, task.eval_batch_size, sampler=indices.tolist())
            before = self.accuracy
            self.accuracy = self.validate(loader)
            host_rms = norms[model.host].item() / model.host_params**0.5
            for slot in model.slots:
                with muting([slot]):
                    contribution = self.accuracy - self.validate(loader) if slot.state.alpha > 0 else None
                rms = norms[slot].item() / slot.state.params**0.5 if slot in norms else 0.0
                slot.end_epoch(self.accuracy - before, contribution, rms, host_rms)
        return self.accuracy - self.setup.prices.charge(core.Usage(model.params, model.host_params, 1, 1, 1, 1))


def reference(setup: Setup, episodes: Sequence[tuple[int, list[Action]]]) -> tuple[float, list[float]]:
    """Seconds and validation scores. It runs in a fresh process, with torch's default threads and allocator."""
    assert isinstance(setup.task, BuiltInTask)
    data = setup.task.data
    setup = replace(setup, task=replace(setup.task, channels_last=False), machine=Machine(cuda=setup.machine.cuda))
    splits = [next(data.batches(s, torch.arange(data.count(s)), data.count(s), False)) for s in ("train", "val")]
    train, val = (TensorDataset(x.cpu(), y.cpu()) for x, y in splits)
    PlainEpisode(setup, episodes[0][0]).play(episodes[0][1][:2], train, val)  # warm-up
    began = time.perf_counter()
    scores = [PlainEpisode(setup, task).play(actions, train, val) for task, actions in episodes]
    setup.machine.synchronize()
    return time.perf_counter() - began, scores


def main(args: Args) -> None:
    args.check()
    args = with_case(args)
    args.machine.claim_process()
    setup = prepare(args)
    tasks = [task_id("tuning", args.seed, n) for n in range(args.num_envs)]
    seconds: dict[str, list[float]] = {"reference": [], "esper": []}
    pool = Pool(setup, args.num_envs, args.num_workers)
    with pool, ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as plain:
        started = plain.submit(args.machine.synchronize)
        pool.play(PlantTwo(), tasks if args.machine.compile else tasks[: max(1, pool.num_workers)])  # warm-up
        started.result()
        for _ in range(args.rounds):
            began = time.perf_counter()
            episodes = pool.play(PlantTwo(), tasks)
            seconds["esper"].append(time.perf_counter() - began)
            elapsed, scores = plain.submit(reference, setup, [(e.task, e.actions) for e in episodes]).result()
            seconds["reference"].append(elapsed)
    rates = {name: args.num_envs / median(times) for name, times in seconds.items()}
    means = {"reference": fmean(scores), "esper": fmean(episode.validation_score for episode in episodes)}
    if args.json:
        print(json.dumps(rates | {"validation_score": means}))
        return
    print(f"{args.case} on {args.machine.device}")
    for name, rate in rates.items():
        ratio = rate / rates["reference"]
        print(f"{name:<10}{rate:8.3f} episodes/s, {ratio:.2f}x reference, validation score {means[name]:.2f}")


if __name__ == "__main__":
    cli(Args, main)
