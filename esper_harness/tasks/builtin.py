"""The tasks that flags can name: the built-in hosts or a user's --host, on built-in data or a user's --data."""

import bisect
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import esper_core as core
from esper_core import derive_seed, random_stream
from esper_harness.base.files import digest
from esper_harness.base.machine import Machine
from esper_harness.growth.flat_optimizer import FlatOptimizer
from esper_harness.growth.metrics import Accuracy, Objective
from esper_harness.growth.seed_sets import BLENDED, SeedSet
from esper_harness.tasks.data.dataset import Data
from esper_harness.tasks.environment import Environment
from esper_harness.tasks.host_file import host_file, load_builder
from esper_harness.tasks.task import KIND, ORDER, VALIDATION, Task

DECAY_SHARE = 0.4  # of an episode, over which the learning rate falls to 0
FINAL_VALIDATION_FACTOR = 4


def rate_share(progress: float) -> float:
    """The learning rate over its peak."""
    return min(1.0, (1 - progress) / DECAY_SHARE)


def usual_optimizer(weights: Iterable[Tensor], name: Any, max_grad_norm: float, lr: float) -> FlatOptimizer:
    return FlatOptimizer(weights, name, max_grad_norm, lr, weight_decay=0.01 if name == "adamw" else 0.0)


def nearest(choices: range, size: Callable[[int], int], wanted: int) -> int:
    """The choice whose size is nearest. Sizes rise with the choices."""
    above = bisect.bisect_left(choices, wanted, key=size)
    return min(choices[max(0, above - 1) : above + 1], key=lambda choice: abs(size(choice) - wanted))


@dataclass(slots=True)
class BuiltInTask(Task):
    """A CNN on images or a GPT on text, unless there is a `host`."""

    env_id: str
    data: Data
    host: str | None  # FILE.py:FUNCTION
    kinds: tuple[str, ...]
    faults_everywhere: bool
    widths: tuple[int, ...]
    optimizer_name: str
    lr: float
    max_grad_norm: float
    batch_size: int
    val_size: int
    channels_last: bool
    steps_per_epoch: int
    eval_episodes: int
    rules: core.Rules | None = None
    seed_lr: Any = "host"

    def __post_init__(self) -> None:
        self.fingerprint = self.data.fingerprint
        self.copyable = not self.host
        self.slots = () if self.host else tuple(f"block{i + 1}" for i in range(len(self.widths)))

    @functools.cached_property
    def builder(self) -> Callable[[int], nn.Module]:
        return load_builder(self.host or "")

    def __reduce__(self) -> tuple[Any, ...]:
        """Each process imports the host for itself."""
        return type(self), tuple(getattr(self, item.name) for item in fields(self))

    @property
    def name(self) -> str:
        return self.env_id

    def kind(self, number: int) -> str:
        return self.draw(number)[0]

    def draw(self, number: int) -> tuple[str, core.Faults]:
        if self.host:
            return "own", {}
        rng = np.random.default_rng(derive_seed(number, KIND))
        blocks = len(self.widths)
        kind = self.kinds[rng.integers(len(self.kinds))]
        faults = core.draw_faults(kind, blocks, rng)
        return kind, dict.fromkeys(faults, range(blocks)) if self.faults_everywhere else faults

    def build_host(self, number: int) -> nn.Module:
        built_in = core.gpt_host if self.data.context else core.cnn_host
        host = self.builder(len(self.data.classes)) if self.host else built_in(*self.host_arguments(number))
        return host.to(memory_format=torch.channels_last) if self.channels_last else host

    def host_arguments(self, number: int) -> list[Any]:
        faults = {fault: list(blocks) for fault, blocks in self.draw(number)[1].items()}
        return [self.data.shape[0], len(self.data.classes), list(self.widths), faults]

    def batches(self, number: int, split: str) -> Iterator[tuple[Tensor, Tensor]]:
        if split != "train":
            everything = torch.arange(self.data.count(split))
            return self.data.batches(split, everything, self.eval_batch_size, self.channels_last)
        passes = (self.data.batches(split, order, self.batch_size, self.channels_last) for order in self.orders(number))
        return itertools.chain.from_iterable(passes)

    def orders(self, number: int) -> Iterator[Tensor]:
        """One shuffled pass over the training split after another, in whole batches. What is left over comes next."""
        left = torch.empty(0, dtype=torch.long)
        for passes in itertools.count():
            shuffled = np.random.default_rng(derive_seed(number, ORDER, passes)).permutation(self.data.count("train"))
            order = torch.cat([left, torch.from_numpy(shuffled)])
            whole = len(order) // self.batch_size * self.batch_size
            yield from order[:whole].split(64 * self.batch_size)  # in pieces, as an episode seldom needs them all
            left = order[whole:]

    def validation_indices(self, number: int, last_epoch: bool) -> Tensor:
        count = self.data.count("val")
        rng = np.random.default_rng(derive_seed(number, VALIDATION))
        indices = rng.choice(count, min(count, FINAL_VALIDATION_FACTOR * self.val_size), replace=False)
        return torch.from_numpy(indices if last_epoch else indices[: self.val_size])

    def validation(self, number: int, last_epoch: bool) -> Iterator[tuple[Tensor, Tensor]]:
        indices = self.validation_indices(number, last_epoch)
        return self.data.batches("val", indices, self.eval_batch_size, self.channels_last)

    @property
    def eval_batch_size(self) -> int:
        """Large enough to hide each call's overhead, small enough for the activations to stay in the CPU's cache."""
        has_small_images = not self.data.context and math.prod(self.data.shape) <= 256
        return max(self.batch_size, 256 if has_small_images else 64)

    def objective(self, host: nn.Module, validation: core.Batches) -> Objective:
        return Accuracy(self.loss, len(self.data.classes))

    def optimizer(self, host: nn.Module, machine: Machine) -> torch.optim.Optimizer:
        if not self.host and self.data.device.type == "cpu":
            return usual_optimizer(host.parameters(), self.optimizer_name, self.max_grad_norm, self.lr)
        if self.optimizer_name == "adamw":
            return torch.optim.AdamW(host.parameters(), self.lr, fused=True)
        # Fused SGD needs every gradient in its first step. A user's host does not promise that, and if the scaler
        # skips that step, the momentum stays uninitialised memory.
        fused = not self.host and not machine.scaler().is_enabled()
        return torch.optim.SGD(host.parameters(), self.lr, momentum=0.9, nesterov=True, fused=fused)

    def train_step(self, env: Environment, batch: core.Batch) -> None:
        group = env.optimizer.param_groups[0]
        group["lr"] = self.lr * rate_share(env.progress)
        env.backward(env.loss(batch))
        if self.max_grad_norm and not isinstance(env.optimizer, FlatOptimizer) and env.has_gradients():
            nn.utils.clip_grad_norm_(group["params"], self.max_grad_norm, foreach=True)
        env.update()

    def widened(self, number: int, params: int) -> "BuiltInTask | None":
        """All widths scaled together, by up to 8."""
        if self.host:
            return None

        def scaled(step: int) -> BuiltInTask:
            return replace(self, widths=tuple(round(width * 8 ** (step / 256)) for width in self.widths))

        def size(step: int) -> int:
            with random_stream(0):
                return core.count_params(scaled(step).build_host(number))

        return scaled(nearest(range(257), size, params))

    def describe(self) -> dict[str, Any]:
        host = digest(host_file(self.host).read_bytes(), self.host.rpartition(":")[2]) if self.host else None
        return {
            "env_id": self.env_id,
            "optimizer": self.optimizer_name,
            "lr": self.lr,
            "max_grad_norm": self.max_grad_norm,
            "batch_size": self.batch_size,
            "batches": self.steps_per_epoch,
            "val_size": self.val_size,
            "data": self.fingerprint,
            "host": host,
            "kinds": list(self.kinds),
        }

    def suit_seeds(self, seeds: SeedSet) -> None:
        if seeds.name != BLENDED.name:
            self.seed_lr = self.rules = None

    def data_summary(self) -> list[str]:
        return [self.data.summary()]

    def epoch_summary(self) -> str:
        return f"{self.steps_per_epoch} batches of {self.batch_size}, with {self.optimizer_name} at {self.lr:g}"

    def reported_classes(self) -> Sequence[str]:
        return () if self.data.context else self.data.classes

    def export_facts(self) -> dict[str, Any]:
        return self.data.about()

    def export_recipe(self, number: int) -> list[Any] | None:
        return None if self.host else self.host_arguments(number)

    def host_files(self) -> set[Path]:
        return {host_file(self.host)} if self.host else set()

    def undescribed_state(self) -> bytes:
        return b""
