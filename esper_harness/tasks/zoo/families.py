"""The zoo's families of problem and network, and the rates that suit them."""

from dataclasses import dataclass
from types import MappingProxyType
from typing import NamedTuple

from esper_harness.tasks.zoo.hosts import Architecture

# Frozen keeps its head and has nothing to train. A probe trains a new head. A tuned host trains wholly, at a low rate.
STARTS = ("scratch", "scratch", "scratch", "scratch", "frozen", "probe", "probe", "tuned")


class Deep(NamedTuple):
    """A family's pretrained hosts that are built as published models are, and on which a small seed is 0.1 to 1%."""

    bases: int  # how many of the family's pretrained hosts are such
    widths: tuple[int, ...]
    depths: tuple[int, ...]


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
    deep: Deep


DEEP_MLP = Deep(1, (256, 384, 512), (5, 6))
DEEP_CNN = Deep(1, (12, 16), (6, 8))
DEEP_RESNET = Deep(4, (8, 12, 16), (6, 8))
DEEP_VIT = Deep(4, (48, 64), (4,))
DEEP_GPT = Deep(4, (64, 96), (4,))
FAMILIES = MappingProxyType(
    {
        "table": Family(3, "table", "mlp", (12, 24, 48, 96), 192, (2, 2, 2, 3, 3, 4, 6, 8), 0.01, 0.1, DEEP_MLP),
        "regression": Family(
            2, "regression", "mlp", (12, 24, 48, 96), 192, (2, 2, 2, 3, 3, 4, 6), 0.015, 0.05, DEEP_MLP
        ),
        "pixels": Family(3, "images", "mlp", (16, 32, 64, 128), 192, (2, 2, 2, 3, 4), 0.008, 0.1, DEEP_MLP),
        "signals": Family(1, "signals", "cnn", (4, 8, 12), 24, (2, 2, 3, 3, 4), 0.018, 0.17, DEEP_CNN),
        "cnn": Family(2, "images", "cnn", (6, 8, 12), 24, (2, 2, 3, 3, 4), 0.01, 0.2, DEEP_CNN),
        "separable": Family(1, "images", "separable", (8, 12, 16), 32, (2, 3, 3, 4), 0.018, 0.17, DEEP_CNN),
        "residual": Family(2, "images", "residual", (4, 6, 8), 16, (2, 3, 3, 4), 0.01, 0.1, DEEP_RESNET),
        "vit": Family(2, "images", "vit", (12, 16, 24), 48, (2, 2, 2, 3), 0.008, 0.1, DEEP_VIT),
        "gpt": Family(2, "tokens", "gpt", (12, 16, 24), 48, (2, 2, 2, 3), 0.015, 0.25, DEEP_GPT),
    }
)
ZOO_KINDS = tuple(f"{family}/{start}" for family in FAMILIES for start in dict.fromkeys(STARTS))


# A start's rate, over that of the same host from scratch.
RATE_FACTORS = MappingProxyType({"scratch": 1.0, "frozen": 1.0, "probe": 3.0, "tuned": 0.3})


def usual_rate(family: Family, plan: Architecture, optimizer: str) -> float:
    """AdamW's best rate falls with the width."""
    return family.sgd_lr if optimizer == "sgd" else family.adamw_lr * (family.widths[1] / plan.width) ** 0.5
