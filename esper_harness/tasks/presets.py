"""The environments that --env-id names, and how flags turn one into a task."""

from dataclasses import dataclass, replace
from types import MappingProxyType

import torch
from torch import Tensor, nn

import esper_core as core
from esper_core import UserError, random_stream
from esper_harness.base.errors import describe
from esper_harness.tasks.builtin import BuiltInTask
from esper_harness.tasks.data.dataset import Data, prepare_data
from esper_harness.tasks.data.readers import ImageOptions, is_text, refuse_other_formats
from esper_harness.tasks.settings import STREAM, ZOO, Experiment
from esper_harness.tasks.task import Task
from esper_harness.tasks.zoo.drawing import zoo_from_flags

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


def environment_name(args: Experiment) -> str:
    """Generated images never stand in for a user's data, so `--data` alone means that data."""
    if args.env_id == "shapes" and args.data is not None:
        return "text" if is_text(args.data) else "images"
    return args.env_id


def check_host_flags(args: Experiment, preset: Preset) -> None:
    flags = args.training
    faults = core.GPT_FAULTS if preset.context else core.CNN_FAULTS
    for kind in flags.host_kinds:
        if args.host or (kind != "healthy" and not set(kind.split("+")) <= set(faults)):
            raise UserError(f"--host-kinds: {kind!r} is not a built-in host's; use healthy, or join with +: {faults}")
    if preset.context and (flags.host_image_size or flags.host_channels):
        raise UserError("--host-image-size and --host-channels do not apply to text")


def task_from_flags(args: Experiment) -> Task:
    return zoo_from_flags(args) if args.env_id == ZOO else preset_task(args)


def preset_task(args: Experiment) -> BuiltInTask:
    """It decodes the data, and tries the host out."""
    if args.env_id == STREAM:
        raise UserError(
            "--env-id stream is for the PPO scripts and heuristic_baseline.py: it has tensors, and no states"
        )
    if args.env_id not in PRESETS:
        known = ", ".join([STREAM, ZOO, *PRESETS])
        raise UserError(f"--env-id: there is no environment {args.env_id!r}. Choose from: {known}")
    name = environment_name(args)
    flags = args.training
    if args.data and name == "text" != args.env_id:
        refuse_other_formats(args.data)
    preset = PRESETS.get(name) or Preset("images", CNN_FAMILY)
    check_host_flags(args, preset)
    options = ImageOptions(flags.host_image_size or preset.image_size, flags.host_channels, flags.max_data_gb)
    data = Data(prepare_data(preset.source, args.data, options, preset.context), args.machine.device)
    samples = data.count("train")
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
        data=data,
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
    )
    with random_stream(0, task.data.device):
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
        with random_stream(0, task.data.device):
            logits = task.build_host(0).to(task.data.device).train()(x)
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
