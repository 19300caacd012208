"""How one drawn task trains, and how its host was pretrained."""

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import esper_core as core
from esper_core import UserError, random_stream
from esper_harness.base.checkpoint import load_checkpoint, save_checkpoint
from esper_harness.base.files import cache_folder, digest
from esper_harness.base.machine import Machine
from esper_harness.growth import flat_optimizer, host_calls, identity_seeds
from esper_harness.growth.host_calls import cross_entropy
from esper_harness.growth.metrics import Accuracy, Objective, RSquared
from esper_harness.tasks import builtin
from esper_harness.tasks.builtin import FINAL_VALIDATION_FACTOR, nearest, rate_share, usual_optimizer
from esper_harness.tasks.data.dataset import SPLITS, Data
from esper_harness.tasks.environment import Environment
from esper_harness.tasks.task import ORDER, Task
from esper_harness.tasks.zoo import hosts, problems
from esper_harness.tasks.zoo.families import FAMILIES, RATE_FACTORS, Family, usual_rate
from esper_harness.tasks.zoo.hosts import Architecture
from esper_harness.tasks.zoo.problems import Draws, Problem

BATCH_SIZE, SEQUENCE_BATCH_SIZE = 32, 8
MAX_GRAD_NORM = 1.0
FINAL_VALIDATION_SAMPLES, TEST_SAMPLES, EVAL_BATCH_SIZE = 1024, 4096, 512
SEQUENCES_PER_SAMPLE = 0.25  # a sequence has many labels


PRETRAINING_STEPS = 256


MAKERS_OF_HOSTS = (core, builtin, flat_optimizer, host_calls, identity_seeds, hosts, problems)  # they key the cache
TERMS, BASE, SUBSET = range(10, 13)  # random streams, beside those of every task


def loss_for(problem_kind: str) -> core.LossFunction:
    return F.mse_loss if problem_kind == "regression" else cross_entropy


def pretrained_weights(family: Family, plan: Architecture, problem: Problem) -> Mapping[str, Tensor]:
    """Trained once, on the CPU, and cached."""
    code = [Path(str(module.__file__)).read_bytes() for module in MAKERS_OF_HOSTS]
    machine = str(torch.__version__), torch.backends.cpu.get_cpu_capability()
    file = cache_folder() / "hosts" / f"{digest(family, plan, problem, machine, Path(__file__).read_bytes(), *code)}.pt"
    with suppress(UserError):  # it is missing, or damaged
        return load_checkpoint(file, needs="weights")["weights"]
    with random_stream(problem.world), torch.enable_grad(), torch.autocast("cpu", enabled=False):
        host = hosts.build(plan)
        rate = usual_rate(family, plan, "adamw")
        optimizer = usual_optimizer(host.parameters(), "adamw", MAX_GRAD_NORM, rate)
        size = 2 * SEQUENCE_BATCH_SIZE if problem.kind == "tokens" else BATCH_SIZE
        x, y = problem.sample(PRETRAINING_STEPS * size, BASE)
        for step, (inputs, labels) in enumerate(zip(laid_out(x).split(size), y.split(size), strict=True)):
            optimizer.param_groups[0]["lr"] = rate * rate_share(step / PRETRAINING_STEPS)
            loss_for(problem.kind)(host(inputs), labels).backward()
            optimizer.step()
            optimizer.zero_grad()
    save_checkpoint(file, {"weights": dict(host.state_dict())})
    return host.state_dict()


def laid_out(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x


@dataclass(slots=True)
class ZooTask(Task):
    """One draw."""

    family: str
    start: str
    plan: Architecture
    problem: Problem
    data: Data | None = field(repr=False)  # if there is any, it takes the place of the problem's samples
    sample_seed: int
    training_samples: int
    val_size: int
    optimizer_name: str
    lr: float
    steps_per_epoch: int
    fingerprint: str | None
    slots: Sequence[str] = field(default=(), repr=False)  # they change nothing in the twin

    copyable = True

    def kind(self, number: int) -> str:
        return f"{self.family}/{self.start}"

    def base(self) -> str:
        return "" if self.start == "scratch" else f"{self.family}/{self.problem.world}"

    def build_host(self, number: int) -> nn.Module:
        host = hosts.build(self.plan)
        if self.start == "scratch":
            return host
        weights = pretrained_weights(FAMILIES[self.family], self.plan, Problem(self.problem.kind, self.problem.world))
        last_layer = host.get_submodule("head")[-1]  # type: ignore[index]
        host.load_state_dict(weights)
        if self.problem.labels:
            last_layer.reset_parameters()
        if self.start != "tuned":
            host.frozen = True
            host.requires_grad_(False)
            last_layer.requires_grad_(self.start == "probe")
        return host

    def samples(self, split: str, count: int) -> tuple[Tensor, Tensor]:
        if split != "train" and self.problem.kind == "tokens":
            count = round(count * SEQUENCES_PER_SAMPLE)
        if self.data is None:
            x, y = self.problem.sample(count, self.sample_seed, SPLITS.index(split))
            return laid_out(x), y
        chosen = Draws(self.sample_seed, SUBSET).rng.permutation(self.data.count(split))[:count]
        return next(self.data.batches(split, torch.from_numpy(chosen), len(chosen), channels_last=True))

    @functools.cached_property
    def training_set(self) -> tuple[Tensor, Tensor]:
        return self.samples("train", self.training_samples)

    @functools.cached_property
    def validation_set(self) -> tuple[Tensor, Tensor]:
        return self.samples("val", max(FINAL_VALIDATION_FACTOR * self.val_size, FINAL_VALIDATION_SAMPLES))

    def batches(self, number: int, split: str) -> Iterator[tuple[Tensor, Tensor]]:
        if split != "train":
            x, y = self.validation_set if split == "val" else self.samples(split, TEST_SAMPLES)
            yield from zip(x.split(EVAL_BATCH_SIZE), y.split(EVAL_BATCH_SIZE), strict=True)
            return
        x, y = self.training_set
        size = min(len(x), SEQUENCE_BATCH_SIZE if self.problem.kind == "tokens" else BATCH_SIZE)
        for passes in itertools.count():
            order = torch.from_numpy(Draws(number, ORDER, passes).rng.permutation(len(x)))
            for chosen in order[: len(x) // size * size].split(size):
                yield laid_out(x[chosen]), y[chosen]

    def validation(self, number: int, last_epoch: bool) -> core.Batches:
        if last_epoch:
            return self.batches(number, "val")
        count = round(self.val_size * (SEQUENCES_PER_SAMPLE if self.problem.kind == "tokens" else 1))
        return [tuple(part[:count] for part in self.validation_set)]

    def loss(self, output: Any, labels: Any) -> Tensor:
        return loss_for(self.problem.kind)(output.float(), labels)

    def objective(self, host: nn.Module, validation: core.Batches) -> Objective:
        loss = loss_for(self.problem.kind)
        return RSquared(loss) if self.problem.kind == "regression" else Accuracy(loss, self.plan.shape.outputs)

    def optimizer(self, host: nn.Module, machine: Machine) -> torch.optim.Optimizer:
        """That of a wholly frozen host never steps, and only carries the schedule that the seeds follow."""
        weights = [p for p in host.parameters() if p.requires_grad] or list(host.parameters())
        return usual_optimizer(weights, self.optimizer_name, MAX_GRAD_NORM, self.lr)

    def train_step(self, env: Environment, batch: core.Batch) -> None:
        env.optimizer.param_groups[0]["lr"] = self.lr * rate_share(env.progress)
        env.backward(env.loss(batch))
        env.update()

    def widened(self, number: int, params: int) -> "ZooTask":
        """A pretrained host is pretrained again at its new width."""

        def size(width: int) -> int:
            with torch.device("meta"):
                return core.count_params(hosts.build(replace(self.plan, width=width)))

        width = nearest(range(self.plan.width, 8 * self.plan.width), size, params)
        plan = replace(self.plan, width=width)
        family = FAMILIES[self.family]
        return replace(self, plan=plan, lr=usual_rate(family, plan, self.optimizer_name) * RATE_FACTORS[self.start])

    def describe(self) -> dict[str, Any]:
        return {"env_id": "zoo", "task": repr(self)}

    def undescribed_state(self) -> bytes:
        return b""

    def export_facts(self) -> dict[str, Any]:
        return self.data.about() if self.data else {}
