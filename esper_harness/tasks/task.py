"""A task says what is trained. A task number picks one instance of it."""

import json
import os
import pickle
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import fields, is_dataclass
from pathlib import Path
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor, nn

import esper_core as core
from esper_core import UserError
from esper_harness.base.machine import Machine
from esper_harness.growth.host_calls import cross_entropy
from esper_harness.growth.metrics import Objective, choose_objective
from esper_harness.growth.seed_sets import SeedSet
from esper_harness.growth.seed_training import SEED_LR, SeedRate

TASK_SETS = ("train", "tuning", "test")
KIND, WEIGHTS, ORDER, VALIDATION, DROPOUT, SEEDS = range(6)  # a task's random streams


def task_id(task_set: str, seed: int, number: int) -> int:
    """The last digit names the set, so training, tuning and evaluation tasks never overlap."""
    return (seed * 10**8 + number) * 10 + TASK_SETS.index(task_set)


def set_of(number: int) -> str:
    return TASK_SETS[number % 10]


class Task:
    """What is trained: host, batches, loss, metric, optimiser and length. Write `build_host` and `batches` at least.

    A task number picks one instance. Torch's random stream follows from that number in every method that gets it.
    The object goes to the workers by pickle, so define its class at the top level of a file.
    """

    slots: Sequence[str] = ()  # () has them picked
    steps_per_epoch = 8
    eval_episodes = 48
    blueprints: core.Blueprints | None = None  # None takes the controller's, or else `BLUEPRINTS`
    rules: core.Rules | None = None  # None takes those of the blueprints
    seed_lr: SeedRate = None
    metric: Any = None  # a method (output, labels) -> points; None takes the usual one for the labels
    fingerprint: str | None = None  # names the data. With it, twins are cached; it must change whenever the data does
    copyable = False  # whether a deep copy of a host and its optimiser trains on just as they would

    def __getstate__(self) -> Any:
        """Esper's blueprint tables are read-only views, which pickle refuses."""
        state: Any = super().__getstate__()
        if isinstance(state, dict):
            return {name: dict(x) if isinstance(x, MappingProxyType) else x for name, x in state.items()}
        return state

    @property
    def name(self) -> str:
        return type(self).__name__.lower()

    def variant(self, number: int) -> "Task":
        """Where instances differ in their slots, length or metric too, the task that trains this one.

        `slots` then only says how many a host has at most.
        """
        return self

    def terms(self, number: int, prices: core.Prices, rules: core.Rules) -> tuple[core.Prices, core.Rules]:
        """For a task with variants: this instance's prices and rules, given those of the flags."""
        return prices, rules

    def build_host(self, number: int) -> nn.Module:
        """A new host each time; copy a stored one with `copy.deepcopy`."""
        raise UserError(f"{type(self).__name__} needs a method build_host(number)")

    def batches(self, number: int, split: str) -> core.Batches:
        """The batches of "train", "val" or "test". Training asks again whenever it runs out."""
        raise UserError(f"{type(self).__name__} needs a method batches(number, split)")

    def validation(self, number: int, last_epoch: bool) -> core.Batches:
        """What is measured after each epoch."""
        return self.batches(number, "val")

    def loss(self, output: Any, labels: Any) -> Tensor:
        return cross_entropy(output, labels)

    def optimizer(self, host: nn.Module, machine: Machine) -> torch.optim.Optimizer:
        return torch.optim.AdamW(host.parameters(), SEED_LR)

    def train_step(self, env: Any, batch: core.Batch) -> None:
        """One step of an `Environment`'s host. Between the calls, it has its true gradients, and its seeds none."""
        env.backward(env.loss(batch))
        env.update()

    def kind(self, number: int) -> str:
        """A word for this instance, by which reports group the scores. No controller sees it."""
        return "own"

    def widened(self, number: int, params: int) -> "Task | None":
        """For --controls: this task with a host of about this many parameters, if there is a way to widen it."""
        return None

    def objective(self, host: nn.Module, validation: core.Batches) -> Objective:
        return choose_objective(host, validation, self.loss, self.metric)

    def describe(self) -> dict[str, Any]:
        """The plain values that make two runs' tasks the same tasks. They go into the run folder."""
        own = {f"task.{name}": value for name, value in plain_attributes(self).items()}
        return own | {"env_id": self.name, "batches": self.steps_per_epoch, "data": self.fingerprint}

    # The rest is what the harness asks of Esper's own tasks. A task of your own needs none of it.

    def has_variants(self) -> bool:
        return self.variant(0) is not self

    def suit_seeds(self, seeds: SeedSet) -> None:
        """Give up the rules and the rate that were chosen for other seeds than these."""

    def base(self) -> str | None:
        """Names a pretrained host that other instances share. Intervals allow for that."""
        return None

    def data_summary(self) -> list[str]:
        """Lines that a run begins with, for the user to check."""
        return []

    def epoch_summary(self) -> str:
        return f"{self.steps_per_epoch} batches"

    def reported_classes(self) -> Sequence[str]:
        """Each of these gets its own accuracy in `eval.csv`."""
        return ()

    def export_facts(self) -> dict[str, Any]:
        """What the user of an exported model has to know about its inputs and outputs."""
        return {}

    def export_recipe(self, number: int) -> list[Any] | None:
        """The arguments that build this host again with `cnn_host` or `gpt_host`, if those made it."""
        return None

    def host_files(self) -> set[Path]:
        """Code that builds the host, beyond that of its classes."""
        return set()

    def undescribed_state(self) -> bytes:
        """For a twin's key: whatever `describe` leaves out, such as a tensor."""
        return pickle.dumps(self)


def plain_attributes(thing: Any) -> dict[str, Any]:
    """Numbers, text and paths, also in containers, as JSON gives them back."""
    plain = {}
    for name in [item.name for item in fields(thing)] if is_dataclass(thing) else vars(thing):
        with suppress(TypeError):  # a tensor, say
            plain[name] = json.loads(json.dumps(getattr(thing, name), default=os.fspath))
    return plain
