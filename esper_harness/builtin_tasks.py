"""The tasks that flags can name: the built-in hosts or a user's --host, on built-in data or a user's --data."""

import bisect
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, replace
from pathlib import Path
from types import MappingProxyType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import esper_core as core
from esper_core import UserError, derive_seed, random_stream
from esper_harness.data import Data, prepare_data
from esper_harness.env import KIND, ORDER, VALIDATION, Environment, Task
from esper_harness.errors import describe
from esper_harness.files import digest
from esper_harness.flat_optimizer import FlatOptimizer
from esper_harness.host_file import host_file, load_builder
from esper_harness.machine import Machine
from esper_harness.metrics import Accuracy, Objective
from esper_harness.readers import ImageOptions, is_text, refuse_other_formats
from esper_harness.settings import ZOO, Experiment

__all__: list[str] = []

DECAY_SHARE = 0.4  # of an episode, over which the learning rate falls to 0
FINAL_VALIDATION_FACTOR = 4
CNN_FAMILY = (
    *("healthy", "healthy", "blind", "thin", "unnormalised", "faint", "loud", "offset"),
    *("blind+thin", "blind+faint", "blind+loud", "thin+offset"),
)
GPT_FAMILY = ("healthy", "no_mlp", "no_attention", "thin", "no_mlp+no_attention", "no_attention+thin")


@dataclass(frozen=True, slots=True)
class Preset:
    source: str
    kinds: tuple[str, ...]  # each task draws one; a single kind is one fixed host
    widths: tuple[int, ...] = (8, 16, 32)
    image_size: int | None = None
    context: int = 0  # above 0 for text
    optimizer: str = "adamw"
    sgd_lr: float = 0.2
    adamw_lr: float = 0.014
    max_grad_norm: float = 1.0
    batch_size: int = 64
    batches: int = 4
    val_size: int = 256
    eval_episodes: int = 200


PRESETS = MappingProxyType(
    {
        "shapes": Preset("shapes", CNN_FAMILY, image_size=14, optimizer="sgd", max_grad_norm=0.5),
        "fashion-mnist": Preset("fashion-mnist", CNN_FAMILY, image_size=14),
        "cifar10": Preset("cifar10", ("healthy",), image_size=32, optimizer="sgd", batches=8, eval_episodes=24),
        "cifar10-deep": Preset("cifar10", ("healthy",), (8, 16, 32, 32, 32), 32, 0, "sgd", batches=8, eval_episodes=24),
        "cifar10-blind": Preset("cifar10", ("blind",), image_size=32, batches=8, eval_episodes=24),
        "text": Preset(
            "text", GPT_FAMILY, (32, 32), None, 16, "adamw", batch_size=32, batches=12, val_size=64, eval_episodes=48
        ),
        "text-large": Preset(
            "text", ("healthy",), (384,) * 6, None, 256, "adamw", 0.05, 6e-4, batches=100, val_size=64, eval_episodes=4
        ),
    }
)


def rate_share(progress: float) -> float:
    """The learning rate over its peak."""
    return min(1.0, (1 - progress) / DECAY_SHARE)


def nearest(choices: range, size: Callable[[int], int], wanted: int) -> int:
    """The choice whose size is nearest. Sizes rise with the choices."""
    above = bisect.bisect_left(choices, wanted, key=size)
    return min(choices[max(0, above - 1) : above + 1], key=lambda choice: abs(size(choice) - wanted))


@dataclass(slots=True)
class BuiltInTask(Task):
    env_id: str
    data_file: Path
    device: torch.device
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
    guard_early_epochs: bool = False  # the badly scaled hosts' losses soar and recover

    @functools.cached_property
    def data(self) -> Data:
        data = Data(self.data_file, self.device)
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)  # environments read it from streams of their own
        return data

    @functools.cached_property
    def builder(self) -> Callable[[int], nn.Module]:
        return load_builder(self.host or "")

    def __getstate__(self) -> Any:
        """Each process maps the data and imports the host for itself."""
        return None, {item.name: getattr(self, item.name) for item in fields(self)}

    @property
    def name(self) -> str:
        return self.env_id

    @property
    def fingerprint(self) -> str:  # type: ignore[override]
        return self.data.fingerprint

    @property
    def copyable(self) -> bool:  # type: ignore[override]
        return not self.host

    @property
    def slots(self) -> tuple[str, ...]:  # type: ignore[override]
        return () if self.host else tuple(f"block{i + 1}" for i in range(len(self.widths)))

    def kind(self, number: int) -> str:
        return self.draw(number)[0]

    def draw(self, number: int) -> tuple[str, core.Faults]:
        if self.host:
            return "own", {}
        rng, blocks = np.random.default_rng(derive_seed(number, KIND)), len(self.widths)
        kind = self.kinds[rng.integers(len(self.kinds))]
        faults = core.draw_faults(kind, blocks, rng)
        return kind, dict.fromkeys(faults, range(blocks)) if self.faults_everywhere else faults

    def build_host(self, number: int) -> nn.Module:
        if self.host:
            host = self.builder(len(self.data.classes))
        else:
            build = core.gpt_host if self.data.context else core.cnn_host
            host = build(self.data.shape[0], len(self.data.classes), self.widths, self.draw(number)[1])
        return host.to(memory_format=torch.channels_last) if self.channels_last else host

    def batches(self, number: int, split: str) -> Iterator[tuple[Tensor, Tensor]]:
        if split != "train":
            return self.data.batches(
                split, torch.arange(self.data.count(split)), self.eval_batch_size, self.channels_last
            )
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
        count, rng = self.data.count("val"), np.random.default_rng(derive_seed(number, VALIDATION))
        indices = torch.from_numpy(
            rng.choice(count, min(count, FINAL_VALIDATION_FACTOR * self.val_size), replace=False)
        )
        return indices if last_epoch else indices[: self.val_size]

    def validation(self, number: int, last_epoch: bool) -> Iterator[tuple[Tensor, Tensor]]:
        indices = self.validation_indices(number, last_epoch)
        return self.data.batches("val", indices, self.eval_batch_size, self.channels_last)

    @property
    def eval_batch_size(self) -> int:
        """Large enough to hide each call's overhead, small enough for the activations to stay in the CPU's cache."""
        return max(self.batch_size, 256 if math.prod(self.data.shape) <= 256 and not self.data.context else 64)

    def objective(self, host: nn.Module, validation: core.Batches) -> Objective:
        return Accuracy(self.loss, len(self.data.classes))

    def optimizer(self, host: nn.Module, machine: Machine) -> torch.optim.Optimizer:
        if not self.host and self.device.type == "cpu":
            if self.optimizer_name == "sgd":
                return FlatOptimizer(host.parameters(), "sgd", self.max_grad_norm, self.lr)
            return FlatOptimizer(host.parameters(), "adamw", self.max_grad_norm, self.lr, weight_decay=0.01)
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
            task = replace(self, widths=tuple(round(width * 8 ** (step / 256)) for width in self.widths))
            task.data = self.data
            return task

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


def environment_name(args: Experiment) -> str:
    """Generated images never stand in for a user's data, so `--data` alone means that data."""
    if args.env_id == "shapes" and args.data is not None:
        return "text" if is_text(args.data) else "images"
    return args.env_id


def check_host_flags(args: Experiment, preset: Preset) -> None:
    flags, faults = args.training, core.GPT_FAULTS if preset.context else core.CNN_FAULTS
    for kind in flags.host_kinds:
        if args.host or (kind != "healthy" and not set(kind.split("+")) <= set(faults)):
            raise UserError(f"--host-kinds: {kind!r} is not a built-in host's; use healthy, or join with +: {faults}")
    if preset.context and (flags.host_image_size or flags.host_channels):
        raise UserError("--host-image-size and --host-channels do not apply to text")


def task_from_flags(args: Experiment) -> BuiltInTask:
    """It decodes the data, and tries the host out."""
    if args.env_id not in PRESETS:
        known = ", ".join([ZOO, *PRESETS])
        raise UserError(f"--env-id: there is no environment {args.env_id!r}. Choose from: {known}")
    name, flags = environment_name(args), args.training
    if args.data and name == "text" != args.env_id:
        refuse_other_formats(args.data)
    preset = PRESETS.get(name) or Preset("images", CNN_FAMILY)
    check_host_flags(args, preset)
    options = ImageOptions(flags.host_image_size or preset.image_size, flags.host_channels, flags.max_data_gb)
    data_file = prepare_data(preset.source, args.data, options, preset.context)
    samples = Data(data_file, torch.device("cpu")).count("train")
    batch_size = flags.host_batch_size or min(preset.batch_size, samples)
    if batch_size > samples:
        raise UserError(f"--host-batch-size {batch_size} is more than the {samples} training samples")
    if args.host:
        preset = replace(preset, optimizer="adamw", sgd_lr=0.05, adamw_lr=1e-3, max_grad_norm=0.0)
    if args.host and name != args.env_id:  # on the user's own data, too
        preset = replace(preset, batches=samples // batch_size, val_size=2048, eval_episodes=1)
    optimizer = flags.host_optimizer or preset.optimizer
    task = BuiltInTask(
        env_id=name,
        data_file=data_file,
        device=args.machine.device,
        host=args.host,
        kinds=flags.host_kinds or preset.kinds,
        faults_everywhere=len(preset.kinds) == 1 and not flags.host_kinds,
        widths=preset.widths,
        optimizer_name=optimizer,
        lr=flags.host_lr or (preset.sgd_lr if optimizer == "sgd" else preset.adamw_lr),
        max_grad_norm=preset.max_grad_norm if flags.host_max_grad_norm is None else flags.host_max_grad_norm,
        batch_size=batch_size,
        val_size=flags.host_val_size or preset.val_size,
        channels_last=not preset.context,
        steps_per_epoch=flags.host_batches or preset.batches,
        eval_episodes=preset.eval_episodes,
        rules=core.Rules(incubation_steps=preset.batches) if name == "text-large" else None,
        guard_early_epochs=args.host is not None,
    )
    with random_stream(0, task.device):
        if unsafe_in_channels_last(task.build_host(0)):
            task.channels_last = False
    if task.channels_last and host_failure(task):  # channels-last alone fails in a host that calls `view`
        task.channels_last = False
    if error := host_failure(task):
        raise UserError(
            f"--host: the model fails on inputs of shape {task.data.shape}, with {describe(error)}. "
            "--host-image-size and --host-channels change that shape"
        ) from error
    return task


def unsafe_in_channels_last(host: nn.Module) -> bool:
    """For a strided 1x1 convolution of fewer channels than a CPU's vector holds, the weight gradient overruns a buffer.

    That gives wrong gradients, or ends the process: https://github.com/uxlfoundation/oneDNN/issues/6035
    """
    return any(
        layer.kernel_size == (1, 1) and layer.stride != (1, 1) and layer.in_channels // layer.groups < 16
        for layer in host.modules()
        if isinstance(layer, nn.Conv2d)
    )


def host_failure(task: BuiltInTask) -> Exception | None:
    """What a forward and a backward pass raise."""
    x, y = next(task.data.batches("train", torch.arange(2), 2, task.channels_last))
    expected = (*y.shape, len(task.data.classes))
    try:
        with random_stream(0, task.device):
            logits = task.build_host(0).to(task.device).train()(x)
        if not isinstance(logits, Tensor) or logits.shape != expected:
            found = tuple(logits.shape) if isinstance(logits, Tensor) else f"a {type(logits).__name__}"
            raise UserError(f"--host: for inputs {tuple(x.shape)} it must return logits {expected}, not {found}")
        if logits.requires_grad:
            logits.sum().backward()
    except UserError:
        raise
    except Exception as error:
        return error
    return None
