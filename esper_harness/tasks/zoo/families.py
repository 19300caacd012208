"""The zoo's families of problem and network, and the rates that suit them."""

from dataclasses import dataclass
from types import MappingProxyType

from esper_harness.tasks.zoo.hosts import Architecture

__all__ = ["ZOO_KINDS"]

# Frozen keeps its head and has nothing to train. A probe trains a new head. A tuned host trains wholly, at a low rate.
STARTS = ("scratch", "scratch", "scratch", "scratch", "frozen", "probe", "probe", "tuned")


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


# A start's rate, over that of the same host from scratch.
RATE_FACTORS = MappingProxyType({"scratch": 1.0, "frozen": 1.0, "probe": 3.0, "tuned": 0.3})


def usual_rate(family: Family, plan: Architecture, optimizer: str) -> float:
    """AdamW's best rate falls with the width."""
    return family.sgd_lr if optimizer == "sgd" else family.adamw_lr * (family.widths[1] / plan.width) ** 0.5
