"""An environment trains a task's host, one epoch for each of a controller's actions."""

import copy
import functools
import inspect
import itertools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

import esper_core as core
from esper_core import Action, State, UserError, derive_seed, random_stream
from esper_harness.base.machine import Machine
from esper_harness.base.nested import all_tensors
from esper_harness.growth.batches import repeat_first, unpack
from esper_harness.growth.epoch_cycle import Growth
from esper_harness.growth.grown_model import GrownModel
from esper_harness.growth.host_calls import call_host
from esper_harness.growth.seed_sets import KNOWN_BLUEPRINTS, SeedSet
from esper_harness.growth.seed_training import after_each_step
from esper_harness.tasks.task import DROPOUT, ORDER, SEEDS, VALIDATION, WEIGHTS, Task


@dataclass(frozen=True, slots=True)
class Setup:
    """All that an environment needs, with no default left open. Each worker gets a copy."""

    task: Task
    epochs: int
    slots: tuple[str, ...]
    blueprints: SeedSet
    rules: core.Rules
    prices: core.Prices
    machine: Machine
    flop_counts: dict[str, Any] = field(default_factory=dict)  # this process's, by host

    @property
    def can_fork(self) -> bool:
        """A compiled block, or a seed of a user's, may not survive a deep copy."""
        return self.task.copyable and not self.machine.compile and self.blueprints.keys() <= KNOWN_BLUEPRINTS.keys()

    def variant(self, number: int) -> "Setup":
        """That of one task number. The methods below need it."""
        task = self.task.variant(number)
        if task is self.task:
            return self
        prices, rules = self.task.terms(number, self.prices, self.rules)
        return replace(self, task=task, slots=tuple(task.slots), prices=prices, rules=rules)

    def build_host(self, number: int) -> nn.Module:
        with random_stream(derive_seed(number, WEIGHTS)):
            return self.task.build_host(number).to(self.machine.device).train()

    def batches(self, number: int, split: str) -> Iterator[core.Batch]:
        """Each is drawn on a stream of its own, so that a twin gets the same ones. Those for training never end."""
        seeds = itertools.count(derive_seed(number, ORDER, ("train", "val", "test").index(split)))
        while True:
            with random_stream(next(seeds)):
                batches = iter(self.task.batches(number, split))
            for count in itertools.count():  # noqa: B007
                with random_stream(next(seeds)):
                    batch = next(batches, None)
                if batch is None:
                    break
                yield batch
            if count == 0:
                raise UserError(f"the task {self.task.name} gives no {split} batches")
            if split != "train":
                return

    def validation(self, number: int, last_epoch: bool = False) -> list[core.Batch]:
        with random_stream(derive_seed(number, VALIDATION)):
            return list(self.task.validation(number, last_epoch))

    def example(self, number: int = 0) -> core.Inputs:
        return repeat_first(unpack(next(self.batches(number, "train")), self.machine.device)[0], 2)


@functools.cache
def compiled_caller(machine: Machine, *kind_of_block: str) -> Callable[..., Any]:
    """Torch keeps only eight graphs for one piece of code, so each kind of block gets a copy of its own."""

    def call(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return forward(*args, **kwargs)

    return machine.compiled(FunctionType(call.__code__.replace(), globals()), policy=False)


class Environment:
    """One episode at a time. A task's `train_step` may use `host`, `optimizer`, `progress` and the methods it calls."""

    def __init__(self, setup: Setup, stream: Any = None) -> None:
        self.setup = setup
        self.task = setup.task
        self.machine = setup.machine
        self.stream = stream
        self.all_variants = setup
        self.device = setup.machine.device

    def on_device(self) -> AbstractContextManager[Any]:
        return torch.cuda.stream(self.stream) if self.stream else nullcontext()

    def autocast(self) -> AbstractContextManager[Any]:
        return self.machine.autocast() if self.machine.amp else nullcontext()

    @property
    def progress(self) -> float:
        """The share of the episode's steps that are done."""
        return self.steps_done / self.steps

    def reset(self, number: int, steps: int = 0) -> State:
        """`steps` changes the episode's length, for a control."""
        setup = self.setup = self.all_variants.variant(number)
        task = self.task = setup.task
        self.number = number
        self.steps = steps or setup.epochs * task.steps_per_epoch
        self.steps_done = 0
        self.batches = setup.batches(number, "train")
        with self.on_device(), self.autocast():
            self.host = setup.build_host(number)
            validation = setup.validation(number)
            self.optimizer = task.optimizer(self.host, self.machine)
            self.scaler = self.machine.scaler()
            example = unpack(validation[0], self.device)[0]
            alike = repr((self.host, [x.shape[1:] for x in all_tensors(example)]))
            # Only a task with a fingerprint promises that hosts which print alike are alike.
            counts = setup.flop_counts.setdefault(alike, {}) if task.fingerprint else None
            self.growth = Growth(
                GrownModel(self.host, setup.slots, example, setup.blueprints, setup.rules),
                self.optimizer,
                validation,
                setup.epochs,
                example=example,
                objective=task.objective(self.host, validation),
                blueprints=setup.blueprints,
                prices=setup.prices,
                seed=derive_seed(number, SEEDS),
                seed_lr=task.seed_lr,
                checkpoint_seeds=self.machine.checkpoint_seeds,
                flop_counts=counts,
            )
        self.follow_optimizer()
        if self.machine.compile:
            self.compile_blocks()
        return self.growth.state

    def follow_optimizer(self) -> None:
        if hasattr(self.optimizer, "register_step_post_hook"):
            after_each_step(self.optimizer, self.growth.update_seeds)

    def fork(self) -> "Environment":
        """A copy that goes on by itself, from between two epochs."""
        growth = self.growth
        constant = [self.all_variants, self.setup, self.task, self.stream]
        constant += [growth.measurer.validation, growth.state, growth.objective]
        constant += [growth.blueprints, *growth.blueprints.values(), *growth.governor.snapshot.values()]
        shared = [*constant, growth.flops.counts, self.batches]
        with self.on_device():
            other = copy.deepcopy(self, {id(part): part for part in shared})
        other.batches = itertools.islice(self.setup.batches(self.number, "train"), self.steps_done, None)
        for name, value in vars(self.optimizer).items():  # a copy loses its flags, such as that it can unscale
            if isinstance(value, bool):
                setattr(other.optimizer, name, value)
        other.follow_optimizer()
        return other

    def compile_blocks(self) -> None:
        """Hooks run outside `forward`, so seeds come and go without a recompile. Equal blocks share one graph."""
        for name in self.setup.slots:
            if not any(other.startswith(name + ".") for other in self.setup.slots):
                block = self.host.get_submodule(name)
                # Torch 2.9 would compile again for each new bound method.
                forward = block.forward
                call = (forward.__func__, forward.__self__) if inspect.ismethod(forward) else (forward,)
                block.forward = functools.partial(compiled_caller(self.machine, name, repr(block)), *call)

    def play_epoch(self, action: Action) -> State:
        self.train_epoch(action)
        return self.end_epoch()

    @torch.enable_grad()  # without workers, this runs inside a rollout's `no_grad`
    def train_epoch(self, action: Action) -> None:
        """Act, then train. On a GPU this only queues work, so that several environments overlap."""
        epoch = self.growth.epoch
        with self.on_device():
            self.growth.act(action)
            with random_stream(derive_seed(self.number, DROPOUT, epoch), self.device):
                while self.steps_done < self.steps * (epoch + 1) // self.setup.epochs:
                    batch = next(self.batches)
                    self.samples = len(all_tensors(batch)[0])
                    self.task.train_step(self, batch)
                    self.steps_done += 1
        if not self.growth.progress.epoch_steps and not self.scaler.is_enabled():
            raise UserError(f"the task {self.task.name} made no step: train_step must call env.backward and env.update")

    def end_epoch(self) -> State:
        with self.on_device(), self.autocast():
            if self.growth.epoch == self.setup.epochs - 1:
                self.growth.measurer.validation = self.setup.validation(self.number, last_epoch=True)
            return self.growth.end_epoch()

    def loss(self, batch: core.Batch) -> Tensor:
        inputs, labels = unpack(batch, self.device)
        self.samples = len(all_tensors(inputs)[0])  # a `train_step` may pass only a part of its batch
        with self.autocast():
            return self.task.loss(call_host(self.host, inputs), labels)

    def backward(self, loss: Tensor) -> None:
        """It may be called for several batches before one `update`, except under fp16's loss scaling."""
        if loss.requires_grad:  # a frozen host with no seeds has nothing to learn
            self.scaler.scale(loss).backward()
        self.growth.after_backward(loss, self.scaler, self.samples)
        if self.scaler.is_enabled() and self.has_gradients():
            self.scaler.unscale_(self.optimizer)

    def has_gradients(self) -> bool:
        return any(p.grad is not None for group in self.optimizer.param_groups for p in group["params"])

    def update(self) -> None:
        """Step the host's optimiser, and so the seeds', and clear the gradients."""
        if not self.has_gradients():
            self.growth.update_seeds()
            return
        self.scaler.step(self.optimizer)
        self.scaler.update()
        for group in self.optimizer.param_groups:
            for parameter in group["params"]:
                parameter.grad = None
