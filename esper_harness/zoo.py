"""`--env-id zoo`: each task draws a problem, a healthy host, how it starts, how it trains and, in training, prices."""

import functools
import itertools
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import MappingProxyType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import esper_core as core
from esper_core import Prices, Rules, UserError, derive_seed, random_stream
from esper_harness import builtin_tasks, flat_optimizer, identity, zoo_data, zoo_hosts
from esper_harness.builtin_tasks import FINAL_VALIDATION_FACTOR, nearest, rate_share
from esper_harness.checkpoint import load_checkpoint, save_checkpoint
from esper_harness.data import SPLITS, Data, prepare_data
from esper_harness.env import KIND, ORDER, Environment, Task, set_of
from esper_harness.files import cache_folder, digest
from esper_harness.flat_optimizer import FlatOptimizer
from esper_harness.identity import IDENTITY_BLUEPRINTS
from esper_harness.machine import Machine
from esper_harness.metrics import Accuracy, Objective, RSquared
from esper_harness.readers import ImageOptions, is_text
from esper_harness.settings import Experiment, flag, flatten
from esper_harness.zoo_data import CONTEXT, Draws, Problem, Shape
from esper_harness.zoo_hosts import Architecture

__all__ = ["ZOO_KINDS"]

MAX_SLOTS = 8
BATCH_SIZE, SEQUENCE_BATCH_SIZE = 32, 8
MAX_GRAD_NORM, WEIGHT_DECAY = 1.0, 0.01
FINAL_VALIDATION_SAMPLES, TEST_SAMPLES, EVAL_BATCH_SIZE = 1024, 4096, 512
SEQUENCES_PER_SAMPLE = 0.25  # a sequence has many labels
BASES = 6  # pretrained hosts for each family, in each set of tasks
PRETRAINING_STEPS = 256
DATA_IMAGE_SIDE = 16
# Frozen keeps its head and has nothing to train. A probe trains a new head. A tuned host trains wholly, at a low rate.
STARTS = ("scratch", "scratch", "scratch", "scratch", "frozen", "probe", "probe", "tuned")
MAKERS_OF_HOSTS = (core, builtin_tasks, flat_optimizer, identity, zoo_data, zoo_hosts)  # their code keys the cache
TERMS, BASE, SUBSET = range(10, 13)  # random streams, beside those of every task


@dataclass(frozen=True, slots=True)
class Family:
    weight: int  # how often it is drawn. Cheap families are favoured
    problem: str
    body: str
    widths: tuple[int, ...]
    large_width: int  # at which a small seed is about 1% of the host
    depths: tuple[int, ...]
    adamw_lr: float  # at the second width
    sgd_lr: float


FAMILIES = MappingProxyType(
    {
        "table": Family(3, "table", "mlp", (12, 24, 48, 96), 192, (2, 2, 2, 3, 3, 4, 6, 8), 0.01, 0.1),
        "regression": Family(2, "regression", "mlp", (12, 24, 48, 96), 192, (2, 2, 2, 3, 3, 4, 6), 0.015, 0.05),
        "pixels": Family(3, "images", "mlp", (16, 32, 64, 128), 192, (2, 2, 2, 3, 4), 0.008, 0.1),
        "signals": Family(1, "signals", "cnn", (4, 8, 12), 24, (2, 2, 3, 3, 4), 0.018, 0.17),
        "cnn": Family(2, "images", "cnn", (6, 8, 12), 24, (2, 2, 3, 3, 4), 0.01, 0.2),
        "separable": Family(1, "images", "separable", (8, 12, 16), 32, (2, 3, 3, 4), 0.018, 0.17),
        "residual": Family(1, "images", "residual", (4, 6, 8), 16, (2, 3, 3, 4), 0.01, 0.1),
        "vit": Family(1, "images", "vit", (12, 16, 24), 48, (2, 2, 2, 3), 0.008, 0.1),
        "gpt": Family(2, "tokens", "gpt", (12, 16, 24), 48, (2, 2, 2, 3), 0.015, 0.25),
    }
)
ZOO_KINDS = tuple(f"{family}/{start}" for family in FAMILIES for start in dict.fromkeys(STARTS))
# Steps in an epoch. An MLP's step is the cheapest by far, and a large host takes only the first three choices.
MLP_STEPS, OTHER_STEPS = (4, 8, 8, 8, 16, 16, 32, 64), (4, 4, 6, 6, 8, 8, 12, 20)
# A start's rate, over that of the same host from scratch.
RATE_FACTORS = MappingProxyType({"scratch": 1.0, "frozen": 1.0, "probe": 3.0, "tuned": 0.3})


def draw_architecture(family: Family, shape: Shape, large: bool, draws: Draws) -> Architecture:
    width, depth = family.large_width if large else draws.choice(*family.widths), draws.choice(*family.depths)
    if family.body in ("vit", "gpt"):
        return Architecture(family.body, shape, width, depth, "layer", expansion=draws.choice(2, 4))
    if family.body == "mlp":
        norm, taper = draws.choice("none", "none", "layer", "batch"), draws.choice(1.0, 1.0, 0.5)
        return Architecture("mlp", shape, width, depth, norm, taper=taper if depth <= 4 else 1.0)
    norm = draws.choice("batch", "batch", "layer", "none" if depth <= 3 else "batch")
    return Architecture(family.body, shape, width, depth, norm, draws.choice("mean", "mean", "max", "flatten"))


def usual_rate(family: Family, plan: Architecture, optimizer: str) -> float:
    """AdamW's best rate falls with the width."""
    return family.sgd_lr if optimizer == "sgd" else family.adamw_lr * (family.widths[1] / plan.width) ** 0.5


def loss_for(problem_kind: str) -> core.LossFunction:
    return F.mse_loss if problem_kind == "regression" else core.cross_entropy


def pretrained_weights(family: Family, plan: Architecture, problem: Problem) -> Mapping[str, Tensor]:
    """Trained once, on the CPU, and cached."""
    code = [Path(str(module.__file__)).read_bytes() for module in MAKERS_OF_HOSTS]
    machine = str(torch.__version__), torch.backends.cpu.get_cpu_capability()
    file = cache_folder() / "hosts" / f"{digest(family, plan, problem, machine, Path(__file__).read_bytes(), *code)}.pt"
    with suppress(UserError):  # it is missing, or damaged
        return load_checkpoint(file, needs="weights")["weights"]
    with random_stream(problem.world), torch.enable_grad(), torch.autocast("cpu", enabled=False):
        host, rate = zoo_hosts.build(plan), usual_rate(family, plan, "adamw")
        optimizer = FlatOptimizer(host.parameters(), "adamw", MAX_GRAD_NORM, rate, WEIGHT_DECAY)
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
    fingerprint: str

    blueprints = IDENTITY_BLUEPRINTS
    copyable = True

    @property
    def slots(self) -> Any:  # type: ignore[override]
        return zoo_hosts.block_names(self.plan.depth)

    def kind(self, number: int) -> str:
        return f"{self.family}/{self.start}"

    def build_host(self, number: int) -> nn.Module:
        host = zoo_hosts.build(self.plan)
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
        if self.optimizer_name == "sgd":
            return FlatOptimizer(weights, "sgd", MAX_GRAD_NORM, self.lr)
        return FlatOptimizer(weights, "adamw", MAX_GRAD_NORM, self.lr, WEIGHT_DECAY)

    def train_step(self, env: Environment, batch: core.Batch) -> None:
        env.optimizer.param_groups[0]["lr"] = self.lr * rate_share(env.progress)
        env.backward(env.loss(batch))
        env.update()

    def widened(self, number: int, params: int) -> "ZooTask":
        """A pretrained host is pretrained again at its new width."""

        def size(width: int) -> int:
            with torch.device("meta"):
                return core.count_params(zoo_hosts.build(replace(self.plan, width=width)))

        width = nearest(range(self.plan.width, 8 * self.plan.width), size, params)
        plan, family = replace(self.plan, width=width), FAMILIES[self.family]
        return replace(self, plan=plan, lr=usual_rate(family, plan, self.optimizer_name) * RATE_FACTORS[self.start])

    def describe(self) -> dict[str, Any]:
        return {"env_id": "zoo", "task": repr(self)}


@dataclass(slots=True)
class Zoo(Task):
    kinds: tuple[str, ...] = ()  # families, starts, or FAMILY/START; () is all
    data_file: Path | None = None

    blueprints = IDENTITY_BLUEPRINTS
    slots = zoo_hosts.block_names(MAX_SLOTS)
    copyable = True
    eval_episodes = 200

    @functools.cached_property
    def data(self) -> Data | None:
        return Data(self.data_file, torch.device("cpu")) if self.data_file else None

    def __getstate__(self) -> Any:
        """Each process maps the data for itself."""
        return None, {"kinds": self.kinds, "data_file": self.data_file}

    @property
    def fingerprint(self) -> str:  # type: ignore[override]
        return self.data.fingerprint if self.data else "generated"

    def all_kinds(self) -> list[tuple[str, str]]:
        """Each family and start, as often as it is drawn. Other data has no related task to pretrain on."""
        names = [name for name, family in FAMILIES.items() for _ in range(family.weight)]
        if self.data is None:
            return list(itertools.product(names, STARTS))
        problem = "tokens" if self.data.context else "images"
        return [(name, "scratch") for name in names if FAMILIES[name].problem == problem]

    def variant(self, number: int) -> ZooTask:
        draws, wanted = Draws(number, KIND), set(self.kinds)
        name, start = draws.choice(*(k for k in self.all_kinds() if not wanted or wanted & {*k, "/".join(k)}))
        family, seed = FAMILIES[name], derive_seed(number, KIND)
        # Tasks of different sets share no pretrained host.
        base_keys = BASE, list(FAMILIES).index(name), number % 10, draws.choice(*range(BASES))
        base = draws if start == "scratch" else Draws(*base_keys)
        problem = Problem(family.problem, seed if start == "scratch" else derive_seed(*base_keys))
        shape = Shape(self.data.shape, len(self.data.classes)) if self.data else problem.shape
        large = base.chance(0.12 if start == "scratch" else 0.45)
        plan = draw_architecture(family, shape, large, base)
        if start != "scratch":
            new_labels = start == "probe" or (start == "tuned" and draws.chance(0.7))
            shift = draws.choice(0.0, 0.3, 0.5, 0.7, 0.8, 0.9)
            problem = replace(problem, labels=seed * new_labels, shift=shift, shift_seed=seed)
        problem = replace(problem, label_noise=draws.choice(0.0, 0.0, 0.0, 0.0, 0.1, 0.25))
        lengths, sizes = (MLP_STEPS, (128, 256, 512)) if family.body == "mlp" else (OTHER_STEPS, (64, 128, 128, 256))
        steps, optimizer = draws.choice(*lengths[: 3 if large else None]), draws.choice("adamw", "adamw", "sgd")
        return ZooTask(
            family=name,
            start=start,
            plan=plan,
            problem=problem,
            data=self.data,
            sample_seed=seed,
            training_samples=draws.choice(256, 1024, 1024, 4096, 8192, 8192),
            val_size=draws.choice(*sizes),
            steps_per_epoch=steps,
            optimizer_name=optimizer,
            lr=usual_rate(family, plan, optimizer) * RATE_FACTORS[start],
            fingerprint=self.fingerprint,
        )

    def terms(self, number: int, prices: Prices, rules: Rules) -> tuple[Prices, Rules]:
        """Most training tasks scale each price, often to 0, and some leave little room to grow."""
        draws = Draws(number, TERMS)
        if set_of(number) != "train" or draws.chance(0.35):
            return prices, rules
        rent, compute_rent = (0.0 if draws.chance(0.35) else draws.log_uniform(0.3, 3.0) for _ in range(2))
        prices = replace(prices, rent=prices.rent * rent, compute_rent=prices.compute_rent * compute_rent)
        if draws.chance(0.3):
            task = self.variant(number)
            low, high = (0.03, 0.3) if task.plan.width == FAMILIES[task.family].large_width else (0.2, 1.0)
            rules = replace(rules, max_growth=min(rules.max_growth, 1 + draws.log_uniform(low, high)))
        return prices, rules

    def describe(self) -> dict[str, Any]:
        return {"env_id": "zoo", "data": self.fingerprint, "kinds": list(self.kinds)}


def zoo_from_flags(args: Experiment) -> Zoo:
    """It decodes any data."""
    flags, text = args.training, args.data is not None and is_text(args.data)
    allowed = ["host_kinds", "max_data_gb", *(("host_image_size", "host_channels") if args.data and not text else ())]
    for name, value in ({"host": args.host, "slots": args.slots or None} | flatten(flags)).items():
        if value is not None and name not in allowed:
            raise UserError(f"{flag(name)} does not apply to --env-id zoo, where each task draws its own")
    zoo = Zoo(flags.host_kinds)
    if args.data:
        options = ImageOptions(flags.host_image_size or DATA_IMAGE_SIDE, flags.host_channels, flags.max_data_gb)
        zoo = Zoo(flags.host_kinds, prepare_data("zoo", args.data, options, CONTEXT if text else 0))
    families, starts = map(dict.fromkeys, zip(*zoo.all_kinds(), strict=True))
    for kind in flags.host_kinds:
        if kind not in (*families, *starts, *map("/".join, zoo.all_kinds())):
            choices = f"a family ({', '.join(families)}), a start ({', '.join(starts)}), or FAMILY/START"
            raise UserError(f"--host-kinds: {kind!r} is not in this zoo; use {choices}")
    return zoo
