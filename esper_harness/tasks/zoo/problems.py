"""The zoo's generated problems: images, signals, tables and token sequences, from easy to hard.

Problems of one `world` are related, as a model's pretraining and its later use are: they have the same shape and
difficulty, and are built from the same parts.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from esper_core import derive_seed

IMAGE_SIDE, SIGNAL_LENGTH, CONTEXT = 12, 36, 16
PARTS, DISTRACTORS = 24, 16
TEACHER_WIDTH = 32
UNRECORDED = 0.7  # in a hard table, the weight of causes that are in no column
WORLD, LABELS, SHIFT, SAMPLES = range(4)  # a problem's random streams


class Draws:
    """One random stream, for choices and for tensors."""

    def __init__(self, *keys: int) -> None:
        self.rng = np.random.default_rng(derive_seed(*keys))
        self.generator = torch.Generator().manual_seed(derive_seed(*keys))

    def choice(self, *options: Any) -> Any:
        return options[self.rng.integers(len(options))]

    def chance(self, probability: float) -> bool:
        return bool(self.rng.random() < probability)

    def log_uniform(self, low: float, high: float) -> float:
        return math.exp(self.rng.uniform(math.log(low), math.log(high)))

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator)

    def uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self.generator)

    def integers(self, high: int, *shape: int) -> Tensor:
        return torch.randint(high, shape, generator=self.generator)

    def categorical(self, logits: Tensor) -> Tensor:
        """One class for each row."""
        cumulative = logits.softmax(1).cumsum(1)[:, :-1]
        return (cumulative < self.uniform(len(logits), 1)).sum(1)


class Shape(NamedTuple):
    inputs: tuple[int, ...]  # of one sample
    outputs: int  # classes, or 1 for a regression


@dataclass(frozen=True, slots=True)
class Problem:
    kind: str  # "images", "signals", "table", "regression" or "tokens"
    world: int
    labels: int = 0  # another number gives other classes, or another target, in the same world
    shift: float = 0.0  # how far the inputs have moved from the world's own, from 0 to 1
    shift_seed: int = 0
    label_noise: float = 0.0  # the share of wrong labels; in a regression, the noise's share of the variance
    hard: bool = False  # for reasons that no architecture mends

    @property
    def shape(self) -> Shape:
        return draw_shape(self.kind, Draws(self.world, WORLD))

    def sample(self, count: int, *keys: int) -> tuple[Tensor, Tensor]:
        """Inputs with a spread near 1, and their labels. The keys name the samples."""
        world, draws = Draws(self.world, WORLD), Draws(self.world, SAMPLES, *keys)
        streams = Streams(world, Draws(self.world, LABELS, self.labels), Draws(self.shift_seed, SHIFT), draws)
        shape = draw_shape(self.kind, world)
        generate = {"images": patterns, "signals": patterns, "tokens": sequences}.get(self.kind, table)
        x, y = generate(shape, count, self.shift, self.hard, streams)
        if self.kind == "regression":
            return x, blend(y, draws.normal(*y.shape), math.sqrt(self.label_noise))
        wrong = draws.uniform(*y.shape) < self.label_noise
        return x, torch.where(wrong, draws.integers(shape.outputs, *y.shape), y)


class Streams(NamedTuple):
    world: Draws
    labels: Draws
    shift: Draws
    samples: Draws


def draw_shape(kind: str, world: Draws) -> Shape:
    if kind == "images":
        return Shape((world.choice(1, 3), IMAGE_SIDE, IMAGE_SIDE), world.choice(4, 10, 10, 20))
    if kind == "signals":
        return Shape((world.choice(1, 2, 6), SIGNAL_LENGTH), world.choice(3, 6, 10))
    if kind == "tokens":
        return Shape((CONTEXT,), world.choice(16, 32, 64))
    return Shape((world.choice(8, 16, 32, 64),), 1 if kind == "regression" else world.choice(2, 3, 5, 10))


def blend(x: Tensor, other: Tensor, weight: float) -> Tensor:
    """A mixture that keeps the spread of two unrelated tensors."""
    return math.sqrt(1 - weight**2) * x + weight * other


def unit(x: Tensor) -> Tensor:
    """Each row with a root mean square of 1."""
    return x / x.square().mean(tuple(range(1, x.ndim)), keepdim=True).sqrt()


def smooth_fields(draws: Draws, count: int, channels: int, sizes: Sequence[int], grain: int) -> Tensor:
    """[count, channels, *sizes], varying over about `grain` positions."""
    coarse = draws.normal(count, channels, *(math.ceil(size / grain) for size in sizes))
    return unit(F.interpolate(coarse, tuple(sizes), mode="linear" if len(sizes) == 1 else "bilinear"))


def displaced(pictures: Tensor, which: Tensor, reach: int, draws: Draws) -> Tensor:
    """The pictures that `which` names, each moved by up to `reach` positions. What leaves one edge enters the other."""
    sizes = pictures.shape[2:]
    windows = F.pad(pictures, (reach, reach) * len(sizes), mode="circular")
    for axis, size in enumerate(sizes, 2):
        windows = windows.unfold(axis, size, 1)  # at last [pictures, channels, *offsets, *sizes]
    offsets = draws.integers(2 * reach + 1, len(sizes), len(which))
    return windows.movedim(1, 1 + len(sizes))[which, *offsets]


def compose(parts: Tensor, count: int, pieces: int, spread: int, draws: Draws) -> Tensor:
    """Pictures made of `pieces` parts each, which lie up to `spread` positions from one place."""
    placed = displaced(parts, draws.integers(len(parts), count * pieces), spread, draws)
    return unit(placed.unflatten(0, (count, pieces)).sum(1))


def strokes(draws: Draws, count: int, channels: int, extent: int) -> Tensor:
    """[count, channels, extent, extent]: straight lines of one colour through the middle, at random angles."""
    angles = math.pi * (torch.arange(count) + draws.uniform(1))[:, None, None, None] / count
    steps = torch.arange(extent) - (extent - 1) / 2
    distance = (steps[:, None] * angles.cos() - steps * angles.sin()).abs()
    return unit((1 - distance).clamp(min=0) * (0.5 + draws.uniform(channels, 1, 1)))


def patterns(shape: Shape, count: int, shift: float, hard: bool, streams: Streams) -> tuple[Tensor, Tensor]:
    """Images or signals. A class is a few arrangements of small parts, in one of four styles.

    Centred ones lie on a ground that tells much, as product photographs do. Scattered ones are told by their parts.
    Figures all have the same few parts, and are told only by where those lie. Scenes are hard as photographs
    are: a class has more looks than a model can learn, and a faint ground that a strong backdrop hides.
    """
    world, labels, moved, draws = streams
    (channels, *sizes), classes = shape
    style = world.choice("centred", "scattered", "figures", "figures")
    if hard:
        style = "scenes"
    scale = 1 if len(sizes) == 2 else 3
    extent = scale * world.choice(3, 4, 5)
    grain = scale * world.choice(1, 2)
    kinds = PARTS
    pieces = world.choice(1, 2, 3)
    spread = sizes[0] // 2
    modes = world.choice(1, 2, 2, 4)
    reach = scale * world.choice(2, 3, 6)
    ground = backdrop = 0.0
    overlap, clutter = world.choice(0.5, 0.8, 1.0, 1.3), world.choice(0.0, 0.4, 0.7)
    noise = world.log_uniform(0.2, 1.0)
    if style == "centred":
        reach = scale * world.choice(0, 1)
        ground = world.choice(0.5, 0.7, 0.9)
    elif style == "figures":
        extent = 7
        kinds = 4
        pieces = world.choice(2, 3)
        spread = 2 * scale
        modes = world.choice(1, 1, 2)
        reach = scale * world.choice(2, 3)
        overlap = overlap / 2
        clutter = 0.0
    elif style == "scenes":
        pieces = 3
        modes = world.choice(16, 32, 64)
        ground = world.choice(0.3, 0.4, 0.55)
        backdrop = world.choice(0.7, 1.0)
        noise = noise / 3

    def draw_parts(source: Draws) -> Tensor:
        if style == "figures" and len(sizes) == 2:
            return strokes(source, kinds, channels, extent)
        return smooth_fields(source, kinds, channels, [extent] * len(sizes), grain)

    parts = blend(draw_parts(world), smooth_fields(moved, kinds, channels, [extent] * len(sizes), grain), shift**2)
    margin = sizes[0] - extent
    parts = F.pad(parts, (margin // 2, margin - margin // 2) * len(sizes))
    distractors = compose(parts, DISTRACTORS, 2, spread, world)
    grounds = smooth_fields(labels, classes, channels, sizes, 4 * scale).repeat(modes, *[1] * len(shape.inputs))
    prototypes = blend(compose(parts, classes * modes, pieces, spread, labels), grounds, ground)

    def strengths(low: float, high: float) -> Tensor:
        return low + (high - low) * draws.uniform(count, *[1] * len(shape.inputs))

    which, rivals = draws.integers(classes * modes, 2, count)
    x = displaced(prototypes, which, reach, draws) * strengths(0.7, 1.3)
    x += displaced(prototypes, rivals, reach, draws) * overlap * strengths(0, 1).square()  # no model can undo this
    x += displaced(distractors, draws.integers(DISTRACTORS, count), sizes[0] // 2, draws) * clutter
    x += draws.normal(*x.shape) * noise
    if backdrop:
        x += smooth_fields(draws, count, channels, sizes, 4 * scale) * backdrop
    x /= math.sqrt(1 + overlap**2 / 5 + clutter**2 + noise**2 + backdrop**2)
    if shift:  # another sensor
        kernel = unit(moved.normal(channels, channels, *[3] * len(sizes))) / math.sqrt(channels * 3 ** len(sizes))
        x = blend(x, (F.conv2d if len(sizes) == 2 else F.conv1d)(x, kernel, padding=1), shift)
        x += 0.5 * shift * moved.normal(channels, *[1] * len(sizes))
    return x, which % classes


def table(shape: Shape, count: int, shift: float, hard: bool, streams: Streams) -> tuple[Tensor, Tensor]:
    """Columns that mix a few hidden causes, and a target that a random network makes from those."""
    world, labels, moved, draws = streams
    (columns,), outputs = shape
    causes = min(columns, world.choice(3, 5, 8, 12))
    bends = world.log_uniform(1.0, 3.0)
    curved = world.choice(0.5, 0.9, 1.0)
    noise, sharpness = world.choice(0.02, 0.1, 0.3), world.choice(3.0, 8.0, 30.0)
    mixing, first = unit(world.normal(columns, causes)), unit(world.normal(TEACHER_WIDTH, causes))
    phases = 2 * math.pi * world.uniform(TEACHER_WIDTH)
    probe = world.normal(1024, causes)
    straight, last = labels.normal(outputs, causes), labels.normal(outputs, TEACHER_WIDTH)

    z = torch.cat([probe, draws.normal(count, causes)])  # the probe gives every split the same scale

    def standardised(y: Tensor) -> Tensor:
        std, mean = torch.std_mean(y[: len(probe)], 0)
        return (y[len(probe) :] - mean) / std

    hidden = torch.sin(bends * z @ first.T / math.sqrt(causes) + phases)
    y = blend(standardised(z @ straight.T), standardised(hidden @ last.T), curved)
    if hard:
        y = blend(y, draws.normal(*y.shape), UNRECORDED)
    x = blend(z[len(probe) :] @ mixing.T / math.sqrt(causes), draws.normal(count, columns), noise)
    if shift:
        x = blend(x, x @ moved.normal(columns, columns) / math.sqrt(columns), shift)
    return x, y if outputs == 1 else draws.categorical(sharpness * y)


def sequences(shape: Shape, count: int, shift: float, hard: bool, streams: Streams) -> tuple[Tensor, Tensor]:
    """Each token follows from the last one, from one further back, and from the two together."""
    world, labels, moved, draws = streams
    (context,), vocabulary = shape
    lag = world.choice(2, 2, 3, 4)
    sharpness = world.log_uniform(1.5, 2.5) if hard else world.log_uniform(2.5, 8.0)
    rank = world.choice(4, 8, 16)
    far, joint = world.choice(0.0, 0.5, 0.8), world.choice(0.0, 0.4, 0.7)
    meanings = world.normal(4, vocabulary, rank)
    meanings = blend(meanings, moved.normal(*meanings.shape), shift)
    readout = sharpness * labels.normal(rank, vocabulary) / math.sqrt(rank)
    tokens = list(draws.integers(vocabulary, lag, count))
    while len(tokens) <= context + lag:
        last, earlier = tokens[-1], tokens[-lag]
        apart = blend(meanings[0, last], meanings[1, earlier], far)
        tokens.append(draws.categorical(blend(apart, meanings[2, last] * meanings[3, earlier], joint) @ readout))
    text = torch.stack(tokens[lag:], 1)
    return text[:, :-1], text[:, 1:]
