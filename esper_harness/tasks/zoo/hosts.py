"""The zoo's hosts: small, healthy networks as people write them. Each is `block1`, `block2`, ... and a `head`."""

import math
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from esper_core import Pointwise, Residual, TokenEmbedding
from esper_harness.growth.identity_seeds import Attention
from esper_harness.tasks.zoo.problems import Shape

PATCHES_PER_SIDE = 3
MIN_SIDE = 3  # only a deep host makes its maps smaller than this


@dataclass(frozen=True, slots=True)
class Architecture:
    body: str  # "mlp", "cnn", "separable", "residual", "vit" or "gpt"
    shape: Shape
    width: int  # of the first block
    depth: int  # blocks
    norm: str  # "batch", "layer" or "none"
    head: str = "mean"  # how positions reach the last layer: "mean", "max" or "flatten"
    taper: float = 1.0  # an MLP's last width over its first
    expansion: int = 2  # of a transformer's MLPs
    deep: bool = False  # one of its family's `Deep` hosts


class Host(nn.Sequential):
    """One that is frozen stays in eval mode, so that its BatchNorm keeps the statistics of its pretraining."""

    frozen = False

    def train(self, mode: bool = True) -> Self:
        return super().train(mode and not self.frozen)


class Gather(nn.Module):
    """From [batch, width, *positions] to a vector."""

    def __init__(self, how: str) -> None:
        super().__init__()
        self.how = how

    def extra_repr(self) -> str:
        return self.how

    def forward(self, x: Tensor) -> Tensor:
        grid = x.movedim(1, -1).flatten(1, -2)
        if self.how == "flatten":
            return grid.flatten(1)
        return grid.mean(1) if self.how == "mean" else grid.amax(1)


class Transpose(nn.Module):
    """Between tokens and a map's layout."""

    def forward(self, x: Tensor) -> Tensor:
        return x.flatten(2).transpose(1, 2)


class Positions(nn.Module):
    def __init__(self, count: int, width: int) -> None:
        super().__init__()
        self.positions = nn.Parameter(0.3 * torch.randn(count, width))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.positions


class SelfAttention(Attention):
    def __init__(self, width: int, causal: bool) -> None:
        super().__init__(width, width, causal)
        self.out = nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.out(super().forward(x))


class ResidualBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, norm: str) -> None:
        super().__init__()
        first, second = conv(inputs, outputs, stride, norm), conv(outputs, outputs, 1, norm)
        self.layers = nn.Sequential(*first, nn.ReLU(), *second)
        self.shortcut = nn.Identity() if (inputs, 1) == (outputs, stride) else Pointwise(inputs, outputs, 1)
        self.stride = stride

    def forward(self, x: Tensor) -> Tensor:
        # A slice in place of the shortcut's own stride: see `unsafe_in_channels_last` in presets.py.
        return F.relu(self.layers(x) + self.shortcut(x[..., :: self.stride, :: self.stride]))


def normalisation(norm: str, width: int, axes: int) -> list[nn.Module]:
    """For a tensor with this many axes of positions."""
    if norm == "batch":  # episodes are too short for the usual momentum of 0.1
        return [(nn.BatchNorm2d if axes == 2 else nn.BatchNorm1d)(width, momentum=0.3)]
    if norm == "layer":
        return [nn.GroupNorm(1, width) if axes else nn.LayerNorm(width)]
    return []


def conv(inputs: int, outputs: int, stride: int, norm: str) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, 3, stride, 1), *normalisation(norm, outputs, 2)]


def conv_block(plan: Architecture, inputs: int, outputs: int, stride: int, first: bool) -> nn.Module:
    if len(plan.shape.inputs) == 2:
        layers = [nn.Conv1d(inputs, outputs, 5, stride, 2), *normalisation(plan.norm, outputs, 1)]
    elif first or plan.body == "cnn":
        layers = conv(inputs, outputs, stride, plan.norm)
    elif plan.body == "separable":
        depthwise = nn.Conv2d(inputs, inputs, 3, stride, 1, groups=inputs)
        layers = [depthwise, Pointwise(inputs, outputs, 1), *normalisation(plan.norm, outputs, 2)]
    else:
        return ResidualBlock(inputs, outputs, stride, plan.norm)
    return nn.Sequential(*layers, nn.ReLU())


def stage_of(plan: Architecture, block: int, side: int) -> tuple[int, int]:
    """A convolutional block's stride and width, on a map with this side.

    A deep host has stages of two blocks, as a ResNet-18 has. Each stage halves the map, and doubles the width.
    In any other, each of the first three blocks is such a stage, while the map is large enough.
    """
    if plan.deep:
        return 2 if block % 2 == 0 else 1, plan.width * 2 ** (block // 2)
    return 2 if block < 3 and side >= 2 * MIN_SIDE else 1, plan.width * 2 ** min(block, 2)


def convolutional(plan: Architecture) -> tuple[list[nn.Module], nn.Module]:
    width, *sizes = plan.shape.inputs
    blocks = list[nn.Module]()
    for i in range(plan.depth):
        stride, outputs = stage_of(plan, i, min(sizes))
        blocks.append(conv_block(plan, width, outputs, stride, first=i == 0))
        width = outputs
        sizes = [math.ceil(size / stride) for size in sizes]
    features = width * (math.prod(sizes) if plan.head == "flatten" else 1)
    return blocks, nn.Sequential(Gather(plan.head), nn.Linear(features, plan.shape.outputs))


def mlp(plan: Architecture) -> tuple[list[nn.Module], nn.Module]:
    width = math.prod(plan.shape.inputs)
    blocks = list[nn.Module]()
    for i in range(plan.depth):
        outputs = round(plan.width * plan.taper ** (i / (plan.depth - 1)))
        flatten = [nn.Flatten()] if i == 0 and len(plan.shape.inputs) > 1 else []
        block = nn.Sequential(*flatten, nn.Linear(width, outputs), *normalisation(plan.norm, outputs, 0), nn.ReLU())
        blocks.append(Residual(*block) if i > 0 and plan.depth > 4 and width == outputs else block)
        width = outputs
    return blocks, nn.Sequential(nn.Linear(width, plan.shape.outputs))


def transformer(plan: Architecture) -> tuple[list[nn.Module], nn.Module]:
    width = plan.width
    hidden = plan.width * plan.expansion
    causal = plan.body == "gpt"
    blocks: list[nn.Module] = [
        nn.Sequential(
            Residual(nn.LayerNorm(width), SelfAttention(width, causal)),
            Residual(nn.LayerNorm(width), nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width)),
        )
        for _ in range(plan.depth)
    ]
    gather = [] if causal else [Transpose(), Gather("mean")]
    return blocks, nn.Sequential(nn.LayerNorm(width), *gather, nn.Linear(width, plan.shape.outputs))


def embedding(plan: Architecture) -> nn.Module:
    if plan.body == "gpt":
        return TokenEmbedding(plan.shape.outputs, plan.shape.inputs[0], plan.width)
    channels, *sizes = plan.shape.inputs
    patch = max(1, min(sizes) // PATCHES_PER_SIDE)
    count = math.prod(size // patch for size in sizes)
    return nn.Sequential(nn.Conv2d(channels, plan.width, patch, patch), Transpose(), Positions(count, plan.width))


def block_names(depth: int) -> Sequence[str]:
    return tuple(f"block{i + 1}" for i in range(depth))


def slot_names(plan: Architecture, paired: bool) -> Sequence[str]:
    """Every block's and, if slots are `paired`, that of the norm with which a transformer's block opens."""
    blocks = block_names(plan.depth)
    if paired and plan.body in ("vit", "gpt"):
        return tuple(name for block in blocks for name in (f"{block}.0.0", block))
    return blocks


def build(plan: Architecture) -> Host:
    layers: OrderedDict[str, nn.Module] = OrderedDict()
    if plan.body in ("vit", "gpt"):
        layers["embedding"] = embedding(plan)
    blocks, head = {"mlp": mlp, "vit": transformer, "gpt": transformer}.get(plan.body, convolutional)(plan)
    layers |= dict(zip(block_names(plan.depth), blocks, strict=True)) | {"head": head}
    return Host(layers).to(memory_format=torch.channels_last)
