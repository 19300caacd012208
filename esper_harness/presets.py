"""The environments by name, and how flags and an environment's defaults become one checked configuration."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import TypeVar

import esper_core as core
from esper_core import UserError
from esper_harness.data import Data, prepare_data
from esper_harness.machine import Machine
from esper_harness.readers import Wanted, is_text
from esper_harness.settings import Experiment

__all__: list[str] = []

T = TypeVar("T")

CNN_FAMILY = (
    *("healthy", "healthy", "blind", "thin", "unnormalised", "faint", "loud", "offset"),
    *("blind+thin", "blind+faint", "blind+loud", "thin+offset"),
)
GPT_FAMILY = ("healthy", "no_mlp", "no_attention", "thin", "no_mlp+no_attention", "no_attention+thin")
OWN_HOST_LR = MappingProxyType({"sgd": 0.05, "adamw": 1e-3})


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


@dataclass(frozen=True, slots=True)
class EnvConfig:
    """Everything that an environment needs, with no default left open."""

    env_id: str
    data_file: Path
    host: str | None
    slots: tuple[str, ...]
    kinds: tuple[str, ...]
    faults_everywhere: bool
    widths: tuple[int, ...]
    epochs: int
    rent: float
    optimizer: str
    lr: float
    max_grad_norm: float
    batch_size: int
    batches: int
    val_size: int
    eval_episodes: int
    channels_last: bool
    machine: Machine
    blueprints: dict[str, core.Blueprint]


def environment_name(args: Experiment) -> str:
    """Generated images never stand in for a user's data, so `--data` alone means that data."""
    if args.env_id == "shapes" and args.data is not None:
        return "text" if is_text(args.data) else "images"
    return args.env_id


def first(value: T | None, default: T) -> T:
    return default if value is None else value


def configure(args: Experiment, blueprints: Mapping[str, core.Blueprint]) -> EnvConfig:
    if args.env_id not in PRESETS:
        raise UserError(f"--env-id: there is no environment {args.env_id!r}. Choose from: {', '.join(PRESETS)}")
    name, flags = environment_name(args), args.training
    preset = PRESETS.get(name) or Preset("images", CNN_FAMILY)
    own_host_and_data = args.host is not None and name != args.env_id
    faults = core.GPT_FAULTS if preset.context else core.CNN_FAULTS
    for kind in flags.host_kinds:
        if args.host or (kind != "healthy" and not set(kind.split("+")) <= set(faults)):
            raise UserError(f"--host-kinds: {kind!r} is not a built-in host's; use healthy, or join with +: {faults}")
    if preset.context and (flags.host_image_size or flags.host_channels):
        raise UserError("--host-image-size and --host-channels do not apply to text")
    for key, blueprint in blueprints.items():
        if not key.startswith(("cnn.", "transformer.")) or blueprint.kind not in core.KINDS:
            raise UserError(f"blueprint {key!r} must be named cnn.* or transformer.*, with a kind from {core.KINDS}")
    wanted = Wanted(flags.host_image_size or preset.image_size, flags.host_channels, flags.max_data_gb)
    data_file = prepare_data(preset.source, args.data, wanted, preset.context)
    data = Data(data_file, Machine(cuda=False).device)
    batch_size = flags.host_batch_size or min(preset.batch_size, data.count("train"))
    if batch_size > data.count("train"):
        raise UserError(f"--host-batch-size {batch_size} is more than the {data.count('train')} training samples")
    optimizer = flags.host_optimizer or ("adamw" if args.host else preset.optimizer)
    lr = OWN_HOST_LR[optimizer] if args.host else preset.sgd_lr if optimizer == "sgd" else preset.adamw_lr
    return EnvConfig(
        env_id=name,
        data_file=data_file,
        host=args.host,
        slots=args.slots,
        kinds=flags.host_kinds or preset.kinds,
        faults_everywhere=len(preset.kinds) == 1 and not flags.host_kinds,
        widths=preset.widths,
        epochs=args.epochs,
        rent=args.rent,
        optimizer=optimizer,
        lr=flags.host_lr or lr,
        max_grad_norm=first(flags.host_max_grad_norm, 0.0 if args.host else preset.max_grad_norm),
        batch_size=batch_size,
        batches=flags.host_batches or (data.count("train") // batch_size if own_host_and_data else preset.batches),
        val_size=flags.host_val_size or (2048 if own_host_and_data else preset.val_size),
        eval_episodes=first(args.evaluation.eval_episodes, 1 if own_host_and_data else preset.eval_episodes),
        channels_last=not preset.context,
        machine=args.machine,
        blueprints=dict(blueprints),
    )
