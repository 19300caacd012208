"""One environment: a grower, plus the loop that trains its host on a task."""

import copy
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

import esper_core as core
from esper_core import Action, State, UserError, derive_seed, random_stream
from esper_harness.data import Data
from esper_harness.errors import describe
from esper_harness.grower import Grower, total_norm
from esper_harness.hosts import load_builder, pick_slots
from esper_harness.presets import EnvConfig, configure
from esper_harness.settings import Experiment

__all__ = ["task_id"]

TASK_SETS = ("train", "tuning", "test")
KIND, WEIGHTS, ORDER, VALIDATION, DROPOUT, SEEDS = range(6)  # a task's random streams
DECAY_SHARE = 0.4
FINAL_VALIDATION_FACTOR = 4


def task_id(task_set: str, seed: int, number: int) -> int:
    """The last digit names the set, so training, tuning and evaluation tasks never overlap."""
    return (seed * 10**8 + number) * 10 + TASK_SETS.index(task_set)


class World:
    """What the environments of one process share: the data and the way to build hosts."""

    def __init__(self, config: EnvConfig) -> None:
        self.config, self.device = config, config.machine.device
        self.data = Data(config.data_file, self.device)
        self.builder: Callable[[int], nn.Module] | None = load_builder(config.host) if config.host else None
        config.machine.synchronize()  # each environment reads the data from a stream of its own

    def faults(self, task: int) -> tuple[str, core.Faults]:
        if self.builder:
            return "own", {}
        rng, blocks = np.random.default_rng(derive_seed(task, KIND)), len(self.config.widths)
        kind = self.config.kinds[rng.integers(len(self.config.kinds))]
        faults = core.draw_faults(kind, blocks, rng)
        return kind, dict.fromkeys(faults, range(blocks)) if self.config.faults_everywhere else faults

    def build_host(self, task: int, widths: Sequence[int] = ()) -> nn.Module:
        classes = len(self.data.classes)
        with random_stream(derive_seed(task, WEIGHTS)):
            if self.builder:
                host = self.builder(classes)
            else:
                build = core.gpt_host if self.data.context else core.cnn_host
                host = build(self.data.shape[0], classes, widths or self.config.widths, self.faults(task)[1])
        if self.config.channels_last:
            host.to(memory_format=torch.channels_last)
        return host.to(self.device).train()

    def batches(self, split: str, indices: Tensor, size: int) -> Iterator[tuple[Tensor, Tensor]]:
        return self.data.batches(split, indices, size, self.config.channels_last)

    def example(self) -> tuple[Tensor, Tensor]:
        return next(self.batches("train", torch.arange(2), 2))

    @functools.cached_property
    def sample_state(self) -> State:
        """For the names of the slots, blueprints and features, which every task shares."""
        return Environment(self).reset(task_id("train", 0, 0))

    @property
    def eval_batch_size(self) -> int:
        """Large enough to hide each call's overhead, small enough for the activations to stay in the CPU's cache."""
        return max(self.config.batch_size, 256 if math.prod(self.data.shape) <= 256 and not self.data.context else 64)


class Environment:
    def __init__(self, world: World) -> None:
        self.world, self.config = world, world.config
        self.stream = torch.cuda.Stream(world.device) if world.device.type == "cuda" else None

    def release(self) -> None:
        """Hooks tie a host into a cycle, which would keep its memory until the collector's next full pass."""
        for hook in self.grower.model.hooks if "grower" in vars(self) else ():
            hook.remove()

    __del__ = release

    @contextmanager
    def on_device(self) -> Iterator[None]:
        with torch.cuda.stream(self.stream) if self.stream else nullcontext():
            yield

    def begin(self, task: int, steps: int = 0) -> None:
        """Fix the task's batch order and validation sample."""
        self.task, self.steps = task, steps or self.config.epochs * self.config.batches
        self.order, self.passes = torch.empty(0, dtype=torch.long), 0
        count, rng = self.world.data.count("val"), np.random.default_rng(derive_seed(task, VALIDATION))
        size = min(count, FINAL_VALIDATION_FACTOR * self.config.val_size)
        self.val_indices = torch.from_numpy(rng.choice(count, size, replace=False))

    def reset(self, task: int, widths: Sequence[int] = (), steps: int = 0) -> State:
        """`widths` and `steps` change the host's size and training length, for the controls."""
        config, world = self.config, self.world
        self.release()
        self.begin(task, steps)
        self.seeds_by_epoch: list[list[tuple[int, str]]] = []  # slot and blueprint, to count FLOPs
        with self.on_device():
            self.host = world.build_host(task, widths)
            self.parameters = list(self.host.parameters())
            self.scaler = config.machine.scaler()
            self.optimizer: torch.optim.Optimizer
            if config.optimizer == "sgd":
                # Fused SGD needs every gradient in its first step. A user's host does not promise that, and if the
                # scaler skips that step, the momentum stays uninitialised memory.
                fused = not config.host and not self.scaler.is_enabled()
                self.optimizer = torch.optim.SGD(self.parameters, config.lr, momentum=0.9, nesterov=True, fused=fused)
            else:
                self.optimizer = torch.optim.AdamW(self.parameters, config.lr, fused=True)
            with config.machine.autocast():
                self.grower = Grower(
                    self.host,
                    self.optimizer,
                    list(world.batches("val", self.val_indices[: config.val_size], world.eval_batch_size)),
                    config.epochs,
                    slots=config.slots,
                    blueprints=config.blueprints,
                    rent=config.rent,
                    seed=derive_seed(task, SEEDS),
                    checkpoint_seeds=config.machine.checkpoint_seeds,
                )
        if config.machine.compile:
            self.compile_blocks()
        return self.grower.state

    def compile_blocks(self) -> None:
        """Hooks run outside `forward`, so seeds come and go without a recompile. Equal blocks share one graph."""
        for name in self.config.slots:
            if not any(other.startswith(name + ".") for other in self.config.slots):
                block = self.host.get_submodule(name)
                block.forward = self.config.machine.compiled(block.forward, policy=False)

    def next_indices(self, count: int) -> Tensor:
        """The task's batch order: one shuffled pass over the training split after another."""
        while len(self.order) < count:
            total, rng = (
                self.world.data.count("train"),
                np.random.default_rng(derive_seed(self.task, ORDER, self.passes)),
            )
            needed = min(total, self.steps * self.config.batch_size)
            self.order = torch.cat([self.order, torch.from_numpy(rng.permutation(total)[:needed].copy())])
            self.passes += 1
        indices, self.order = self.order[:count], self.order[count:]
        return indices

    @torch.enable_grad()  # without workers, this runs inside a rollout's `no_grad`
    def train_epoch(self, action: Action) -> None:
        """Act, then train. On a GPU this only queues work, so that several environments overlap."""
        config, grower = self.config, self.grower
        first, last = (self.steps * epoch // config.epochs for epoch in (grower.epoch, grower.epoch + 1))
        with self.on_device():
            grower.act(action)
            states = enumerate(slot.state for slot in grower.model.slots)
            self.seeds_by_epoch.append([(i, state.blueprint) for i, state in states if state.blueprint])
            indices = self.next_indices((last - first) * config.batch_size)
            with random_stream(derive_seed(self.task, DROPOUT, grower.epoch), self.world.device):
                for step, (x, y) in enumerate(self.world.batches("train", indices, config.batch_size), first):
                    self.optimizer.param_groups[0]["lr"] = config.lr * min(1.0, (1 - step / self.steps) / DECAY_SHARE)
                    self.train_batch(x, y)

    def train_batch(self, x: Tensor, y: Tensor) -> None:
        with self.config.machine.autocast() if self.config.machine.amp else nullcontext():
            loss = core.cross_entropy(self.host(x), y)
        if loss.requires_grad:  # a frozen host with no seeds has nothing to learn
            self.scaler.scale(loss).backward()
        self.grower.step(loss, self.scaler)
        grads = [p.grad for p in self.parameters if p.grad is not None]
        if not grads:
            return
        if self.config.max_grad_norm:
            self.scaler.unscale_(self.optimizer)
            factor = (self.config.max_grad_norm / total_norm(grads)).clamp(max=1.0)
            for grad in grads:
                grad.mul_(factor)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        for parameter in self.parameters:
            parameter.grad = None

    def end_epoch(self) -> State:
        with self.on_device(), self.config.machine.autocast():
            if self.grower.epoch == self.config.epochs - 1:
                self.grower.validation = list(self.world.batches("val", self.val_indices, self.world.eval_batch_size))
            return self.grower.end_epoch()

    def step(self, action: Action) -> State:
        self.train_epoch(action)
        return self.end_epoch()


def try_host(world: World, host: nn.Module) -> None:
    """A forward and a backward pass on a copy."""
    x, y = world.example()
    with random_stream(0, world.device):
        logits = copy.deepcopy(host)(x)
    expected = (*y.shape, len(world.data.classes))
    if not isinstance(logits, Tensor) or logits.shape != expected:
        found = tuple(logits.shape) if isinstance(logits, Tensor) else f"a {type(logits).__name__}"
        raise UserError(f"--host: for inputs {tuple(x.shape)} it must return logits {expected}, not {found}")
    if logits.requires_grad:
        logits.sum().backward()


def prepare(args: Experiment, blueprints: Mapping[str, core.Blueprint] = core.BLUEPRINTS) -> World:
    """Decode the data and try the host out, so that a mistake shows before any long work."""
    world, task = World(configure(args, blueprints)), task_id("train", 0, 0)
    for channels_last in (True, False) if world.config.channels_last else (False,):
        world.config = replace(world.config, channels_last=channels_last)
        try:
            try_host(world, world.build_host(task))
            break
        except UserError:
            raise
        except Exception as error:
            if not channels_last:  # channels-last alone fails in a host that calls `view`
                raise UserError(
                    f"--host: the model fails on inputs of shape {world.data.shape}, with {describe(error)}. "
                    "--host-image-size and --host-channels change that shape"
                ) from error
    slots = args.slots or tuple(f"block{i + 1}" for i in range(len(world.config.widths)))
    host, example = world.build_host(task), world.example()[0]
    if args.host and not args.slots:
        slots = tuple(pick_slots(host, example))
    world.config = replace(world.config, slots=tuple(site.place.name for site in core.probe(host, slots, example)))
    return world
