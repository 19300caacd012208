"""The rules of growth: contracts, blueprints, the seed slot and its gates, hosts and rewards.

A host trains on a task. Before each epoch a controller may plant a seed in one of the host's slots, remove a seed, or
make one permanent. Metrics, contributions and rent are in points throughout; for an accuracy, percentage points.
"""

import functools
import json
import math
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, fields, replace
from enum import IntEnum
from types import MappingProxyType
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from torch.utils.module_tracker import ModuleTracker
from tyro.conf import Suppress

__all__ = [
    "BLENDS", "BLUEPRINTS", "KINDS", "WAIT", "Action", "Batch", "Batches", "Blueprint", "BlueprintState", "Blueprints",
    "Branch", "Controller", "Episode", "Layout", "Op", "Place", "Prices", "Residual", "Reward", "RewardConfig",
    "Rules", "Site", "SlotState", "Stage", "State", "Usage", "UserError", "derive_seed", "is_ransomware", "make_reward",
]  # fmt: skip

# ---------------------------------------------------------------------------------------------------------- contracts


class UserError(Exception):
    """A mistake in a flag, a file or a model. The message names it; scripts exit with status 2."""


@dataclass(frozen=True, slots=True)
class Range:
    """The values that a numeric flag accepts."""

    low: float
    high: float
    wording: str


NotNegative = Annotated[float, Range(0, math.inf, "0 or more")]

Inputs = Any  # a tensor; a sequence of positional arguments; or a mapping of keywords
Batch = Any  # (inputs, labels), or a mapping of keywords, with any labels among them
Batches = Iterable[Batch]
LossFunction = Callable[[Any, Any], Tensor]


class Op(IntEnum):
    WAIT = 0
    GERMINATE = 1
    CULL = 2
    FOSSILIZE = 3


class Stage(IntEnum):
    DORMANT = 0
    GERMINATED = 1
    TRAINING = 2
    BLENDING = 3
    PROBATIONARY = 4
    FOSSILIZED = 5
    CULLED = 6
    EMBARGOED = 7
    RESETTING = 8


class Action(NamedTuple):
    """Indices into `Op`, `State.slots`, `State.blueprints` and `BLENDS`. A head that the op does not use is 0."""

    op: int
    slot: int = 0
    blueprint: int = 0
    blend: int = 0

    def because(self, why: str) -> "Action":
        """An equal action, with a reason that goes into the lifecycle's events."""
        explained = ExplainedAction(*self)
        explained.why = why
        return explained


class ExplainedAction(Action):
    why: str


WAIT = Action(Op.WAIT)
BLENDS = ("linear", "sigmoid", "gated")
LIVE = (Stage.GERMINATED, Stage.TRAINING, Stage.BLENDING, Stage.PROBATIONARY)
# For each op, whether it uses the op, slot, blueprint and blend heads.
HEADS_USED = ((True, False, False, False), (True, True, True, True), *2 * ((True, True, False, False),))


@dataclass(frozen=True, slots=True)
class Rules:
    """The lifecycle's constants. Every controller plays by the same ones."""

    max_growth: float = 8.0  # G0: the grown model's parameters over the host's
    training_epochs: int = 1  # G2
    min_gradient_ratio: float = 0.1  # G2
    blending_epochs: int = 3  # G3
    min_contribution_points: float = 0.5  # G5
    min_cull_age: int = 2  # a younger seed has never been measured, so there is nothing to judge it by
    stage_limit_epochs: int = 5  # a live seed that stays this long in one stage is culled; 0 sets no limit
    embargo_epochs: int = 2
    incubation_steps: int = 24  # in each epoch. Incubation has no feedback, so a seed's output grows with every step
    cull_harmful: bool = False  # after an episode, remove the seeds that make the model worse. A `Grower` never does


@dataclass(frozen=True, slots=True)
class SlotState:
    """One slot's seed and its history."""

    stage: Stage = Stage.DORMANT
    previous_stage: Stage = Stage.DORMANT
    epochs_in_stage: int = 0
    embargo_left: int = 0
    blueprint: str | None = None
    blend: str | None = None
    age: int = 0
    alpha: float = 0.0
    params: int = 0
    output_is_sound: bool = False
    gradient_rms: float | None = None
    gradient_ratio: float | None = None
    contribution_points: float | None = None  # None is "not measured", which is not zero
    contribution_trend: float = 0.0
    gain_since_germination: float = 0.0
    gain_since_blending: float = 0.0

    @staticmethod
    def from_dict(raw: Mapping[str, Any]) -> "SlotState":
        stages: dict[str, Any] = {key: Stage(raw[key]) for key in ("stage", "previous_stage")}
        return SlotState(**{**raw, **stages})


@dataclass(frozen=True, slots=True)
class Place:
    """Where a slot sits. The block is everything that runs between the previous slot and this one."""

    name: str
    family: str  # "cnn" for feature maps, "transformer" for tokens and flat vectors
    depth: float  # 0 at the first slot, 1 at the last
    width: int
    spatial_size: int  # a feature map's longer side, or the number of tokens
    kernel_size: int  # the block's widest convolution; `spatial_size` if it has attention; else 1
    normalised: bool
    block_params: int
    log_scale: float = 0.0  # log10 of the activations' standard deviation
    log_gain: float = 0.0  # `log_scale` less the previous place's
    offset: float = 0.0  # their mean over their standard deviation
    dead_share: float = 0.0  # the share of channels that never vary
    layout: str = ""  # "vector", "tokens", "map1d" or "map2d"
    source_layout: str = ""  # of the block's input, which a bypass reads; "" if there is none
    source_width: int = 0
    trains: bool = True  # whether any of the host's weights up to here do


@dataclass(frozen=True, slots=True)
class BlueprintState:
    name: str
    kind: str
    receptive_field: int
    failure_penalty: float  # rises by 1 with each cull, then decays
    rent_points: tuple[float, ...]  # what planting it would add, for each slot
    compute_rent_points: tuple[float, ...] = ()  # the part of that which is for FLOPs, if the seed stays to the end
    flops_share: tuple[float, ...] = ()  # what it would add to a training step's FLOPs, over the twin's
    params: tuple[int, ...] = ()  # its size in each slot; 0 where it has no place
    bypass: bool = False
    nonlinear: bool = True
    onward: bool = False  # it also plants in the later slots, and its figures are those of all its seeds


@dataclass(frozen=True, slots=True)
class State:
    """One moment's facts, from the training and validation splits. It is all that a controller sees."""

    epoch: int  # epochs finished
    epochs: int
    train_loss: float
    val_loss: float
    val_accuracy: float  # the metric, whatever it is; so are the other accuracies
    start_loss: float
    start_accuracy: float
    loss_history: tuple[float, ...]  # validation, the last few epochs before this one, oldest first
    accuracy_history: tuple[float, ...]
    plateau_epochs: int
    stabilised: bool
    rent_points: float  # all charges so far
    rollbacks: int
    slots: tuple[SlotState, ...]
    places: tuple[Place, ...]
    blueprints: tuple[BlueprintState, ...]
    legal: tuple[Action, ...]
    seed_set: str  # the name of the set that those blueprints belong to
    metric: str = "accuracy"  # its name
    compute_rent_points: float = 0.0  # the part of `rent_points` that is for FLOPs
    train_flops: float = 0.0  # so far
    twin_flops: float = 0.0  # what the host alone would have spent so far
    steps: int = 0  # of the optimiser, so far
    validation_labels: float = 0.0  # that the metric was measured on
    host_params: int = 0
    room_params: float = 0.0  # what `Rules.max_growth` still allows
    trainable_share: float = 1.0  # of the host's parameters
    prices: tuple[float, float] = (0.0, 0.0)  # rent and compute rent
    # For each slot, how far the metric, and the loss as a share, have left their earlier trend since its seed joined.
    bends: tuple[tuple[float, float], ...] = ()
    groups: tuple[tuple[int, ...], ...] = ()  # slots that were planted together. Their contributions sum to the group's
    unmeasured_epochs: int = 0  # since the validation figures were measured
    step_flops: float = 1.0  # of a training step now, over the twin's
    loss_contributions: tuple[float, ...] = ()  # for each slot, how far the validation loss rises without its seed

    @property
    def done(self) -> bool:
        return self.epoch >= self.epochs

    @property
    def validation_score(self) -> float:
        """The score before the twin's metric is taken off. It depends on no reward."""
        return self.val_accuracy - self.rent_points

    @staticmethod
    def from_dict(raw: Mapping[str, Any]) -> "State":
        """The reverse of `asdict`, also after a trip through JSON."""

        def with_tuples(fields: Mapping[str, Any]) -> dict[str, Any]:
            return {key: tuple(value) if isinstance(value, list) else value for key, value in fields.items()}

        nested: dict[str, Any] = {
            "slots": tuple(map(SlotState.from_dict, raw["slots"])),
            "places": tuple(Place(**place) for place in raw["places"]),
            "blueprints": tuple(BlueprintState(**with_tuples(blueprint)) for blueprint in raw["blueprints"]),
            "legal": tuple(map(Action._make, raw["legal"])),
            "bends": tuple(map(tuple, raw.get("bends", ()))),
            "groups": tuple(map(tuple, raw.get("groups", ()))),
        }
        return State(**with_tuples(raw) | nested)


@dataclass(slots=True)
class Episode:
    task: int
    states: list[State]  # one more than there are actions
    actions: list[Action] = field(default_factory=list)
    kind: str = ""  # of host: for reports, never for controllers
    events: list[dict[str, Any]] = field(default_factory=list)

    @property
    def validation_score(self) -> float:
        return self.states[-1].validation_score


class Controller(Protocol):
    def act(self, states: Sequence[State], memory: Any) -> tuple[Sequence[Action], Any]:
        """One legal action for each of several episodes in step. `memory` is None when they begin."""


@dataclass(frozen=True, slots=True)
class Usage:
    """What a model takes, beside what its never-grown twin takes."""

    params: int
    twin_params: int
    train_flops: float  # over the whole episode
    twin_train_flops: float
    inference_flops: float  # for one sample
    twin_inference_flops: float


@dataclass(frozen=True, slots=True)
class Prices:
    """The one definition of the score. Override `charge` to score by another cost."""

    rent: float = 2.0
    compute_rent: float = 0.0

    def charge(self, usage: Usage) -> float:
        """In points. States, offers, rewards, controls and the final score all call this."""
        size = math.log2(usage.params / usage.twin_params)
        compute = math.log2(max(usage.train_flops, 1) / max(usage.twin_train_flops, 1))
        return self.rent * size + self.compute_rent * compute

    def compute_charge(self, usage: Usage) -> float:
        """The part of the charge that is due to training FLOPs."""
        return self.charge(usage) - self.charge(replace(usage, train_flops=usage.twin_train_flops))

    def score(self, metric: float, twin_metric: float, usage: Usage) -> float:
        return metric - twin_metric - self.charge(usage)


def count_params(module: nn.Module) -> int:
    return sum(p.numel() for p in module.parameters())


def derive_seed(*keys: int) -> int:
    """A seed for the random stream that these keys name."""
    return int(np.random.SeedSequence([len(keys), *keys]).generate_state(1)[0])


@contextmanager
def random_stream(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Give dropout and initialisers a stream of their own, and leave the caller's stream where it was."""
    generators = [torch.default_generator]
    if device is not None and device.type == "cuda":
        torch.cuda.init()
        generators.append(torch.cuda.default_generators[device.index or 0])
    states = [generator.get_state() for generator in generators]
    for generator in generators:
        generator.manual_seed(seed)
    try:
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode for a while. Each submodule gets its own mode back: a user may have frozen some."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for module, mode in modes:  # through `train`, which a layer may override
            if module.training != mode:
                module.train(mode)


# --------------------------------------------------------------------------------------------------------- blueprints

KINDS = ("norm", "attention", "conv", "linear")


@dataclass(frozen=True, slots=True)
class Blueprint:
    """`build(width)` makes a module that keeps its input's shape and does not change it in place.

    `cnn.*` seeds get [batch, width, rows, columns]; `transformer.*` seeds get [batch, tokens, width].
    """

    build: Callable[[int], nn.Module]
    kind: str  # one of KINDS
    receptive_field: int = 1  # how many neighbouring positions it can tell apart, along one side

    bypass: ClassVar[bool] = False  # as in a `Branch`
    nonlinear: ClassVar[bool] = True


@dataclass(frozen=True, slots=True)
class Branch:
    """A blueprint whose seed is added to the slot's tensor. Its last layer is zero, so planting it changes nothing.

    `build(site)` makes a module that maps (source, positions) to [batch, *positions, width]. The source is the slot's
    tensor, or for a bypass the input of the block before the slot, with its features last.
    """

    build: Callable[["Site"], nn.Module]
    fits: Callable[["Site"], bool]
    kind: str
    receptive_field: int = 1
    bypass: bool = False
    nonlinear: bool = True


@dataclass(frozen=True, slots=True)
class Onward(Branch):
    """An offer to plant the blueprint `of` in a slot, and in every later free slot where it fits.

    Those seeds are a group. They are measured together, and culled or made permanent together.
    """

    of: str = ""


Blueprints = Mapping[str, Blueprint | Branch]


class Residual(nn.Sequential):
    """`x + layers(x)`. With `recompute`, activations are checkpointed: less memory, a second forward pass."""

    recompute = False

    def forward(self, x: Tensor) -> Tensor:
        if self.recompute and torch.is_grad_enabled():
            return x + checkpoint(super().forward, x, use_reentrant=False)
        return x + super().forward(x)


def channel_means(x: Tensor) -> Tensor:
    """[batch, width] of a feature map. Permuted, so that a channels-last map's gradient keeps its layout."""
    return x.permute(0, 2, 3, 1).mean((1, 2))


class SqueezeExcite(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        hidden = max(4, width // 4)
        self.weigh = nn.Sequential(nn.Linear(width, hidden), nn.SiLU(), nn.Linear(hidden, width), nn.Sigmoid())

    def forward(self, x: Tensor) -> Tensor:
        return x * (2 * self.weigh(channel_means(x)))[:, :, None, None]


class CausalAttention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.heads = math.gcd(width, max(2, width // 64))
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)  # [batch, heads, tokens, dims]
        return self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))


def group_norm(width: int) -> nn.Module:
    # Not BatchNorm: on a faint input its running variance needs about 100 steps to forget its initial 1.
    return nn.GroupNorm(1, width, eps=1e-7)


class Pointwise(nn.Conv2d):
    """A 1x1 convolution. On a CPU's channels-last maps it is a matrix product, which takes less time to set up."""

    def forward(self, x: Tensor) -> Tensor:
        if not x.is_cpu or x.stride(1) != 1 or self.in_channels == 1:
            return super().forward(x)
        return F.linear(x.permute(0, 2, 3, 1), self.weight.flatten(1), self.bias).permute(0, 3, 1, 2)


def convolution(inputs: int, outputs: int, kernel: int, bias: bool) -> nn.Conv2d:
    return (Pointwise if kernel == 1 else nn.Conv2d)(inputs, outputs, kernel, padding=kernel // 2, bias=bias)


def conv_unit(inputs: int, outputs: int, kernel: int) -> tuple[nn.Module, ...]:
    return convolution(inputs, outputs, kernel, bias=False), group_norm(outputs), nn.ReLU()


def depthwise(width: int) -> nn.Module:
    return Residual(nn.Conv2d(width, width, 3, padding=1, groups=width, bias=False), *conv_unit(width, width, 1))


def bottleneck(width: int) -> nn.Module:
    hidden = max(4, width // 4)
    return Residual(*conv_unit(width, hidden, 3), *conv_unit(hidden, width, 1))


def conv_stack(width: int, kernel: int, layers: int) -> nn.Module:
    return Residual(*(module for _ in range(layers) for module in conv_unit(width, width, kernel)))


def lora(width: int, rank: int) -> nn.Module:
    return Residual(nn.Linear(width, rank, bias=False), nn.Linear(rank, width, bias=False))


def attention(width: int) -> nn.Module:
    return Residual(nn.LayerNorm(width), CausalAttention(width))


def mlp(width: int, expansion: float) -> nn.Module:
    hidden = max(1, round(width * expansion))
    return Residual(nn.LayerNorm(width), nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width))


BLUEPRINTS: Mapping[str, Blueprint] = MappingProxyType(
    {
        "cnn.norm": Blueprint(group_norm, "norm"),
        "cnn.attention": Blueprint(SqueezeExcite, "attention"),
        "cnn.depthwise": Blueprint(depthwise, "conv", 3),
        "cnn.bottleneck": Blueprint(bottleneck, "conv", 3),
        "cnn.conv_small": Blueprint(functools.partial(conv_stack, kernel=1, layers=1), "linear"),
        "cnn.conv_light": Blueprint(functools.partial(conv_stack, kernel=3, layers=1), "conv", 3),
        "cnn.conv_heavy": Blueprint(functools.partial(conv_stack, kernel=3, layers=2), "conv", 5),
        "transformer.norm": Blueprint(nn.LayerNorm, "norm"),
        "transformer.lora": Blueprint(functools.partial(lora, rank=4), "linear"),
        "transformer.lora_large": Blueprint(functools.partial(lora, rank=16), "linear"),
        "transformer.attention": Blueprint(attention, "attention", 32),
        "transformer.mlp_small": Blueprint(functools.partial(mlp, expansion=1), "linear"),
        "transformer.mlp": Blueprint(functools.partial(mlp, expansion=4), "linear"),
    }
)


# ---------------------------------------------------------------------------------------------------- slot and gates


def is_ransomware(slot: SlotState) -> bool:
    """The host has come to depend on a seed that brought nothing. A seed under 3 epochs old is still settling."""
    return slot.age >= 3 and (slot.contribution_points or 0) > 1 and slot.gain_since_blending < -0.2


def is_hacking(slot: SlotState) -> bool:
    """The seed claims far more than the model has gained since blending began."""
    return (slot.contribution_points or 0) > max(1, 5 * slot.gain_since_blending)


class Gate(NamedTuple):
    passes: Callable[[SlotState, Rules], bool]
    why: str  # formatted with the slot's state


# G0 needs the whole model: see `GrownModel.fitting`.
GATES = MappingProxyType(
    {
        "G1": Gate(lambda s, r: s.output_is_sound, "its output is finite and has the slot's shape"),
        "G2": Gate(
            lambda s, r: s.epochs_in_stage >= r.training_epochs and (s.gradient_ratio or 0) >= r.min_gradient_ratio,
            "its {0.epochs_in_stage} epochs of incubation and its gradient are enough",
        ),
        "G3": Gate(lambda s, r: s.alpha >= 1, "alpha has reached 1"),
        "G4": Gate(
            lambda s, r: s.contribution_points is not None and math.isfinite(s.contribution_points),
            "its contribution was measured at {0.contribution_points:+.2f}",
        ),
        "G5": Gate(
            lambda s, r: (s.contribution_points or 0) >= r.min_contribution_points and not is_ransomware(s),
            "it contributes enough",
        ),
        "embargo": Gate(lambda s, r: s.embargo_left == 0, "the embargo is over"),
    }
)
# The steps that a slot takes by itself: stage -> (the next stage, the gates on the way).
AUTOMATIC = MappingProxyType(
    {
        Stage.GERMINATED: (Stage.TRAINING, ("G1",)),
        Stage.TRAINING: (Stage.BLENDING, ("G2",)),
        Stage.BLENDING: (Stage.PROBATIONARY, ("G3", "G4")),
        Stage.CULLED: (Stage.EMBARGOED, ()),
        Stage.EMBARGOED: (Stage.RESETTING, ("embargo",)),
        Stage.RESETTING: (Stage.DORMANT, ()),
    }
)


def blend_alpha(blend: str | None, progress: float) -> float:
    if progress >= 1:
        return 1.0
    return 0.5 + 0.5 * math.tanh(6 * (progress - 0.5)) / math.tanh(3) if blend == "sigmoid" else progress


class StraightThrough(torch.autograd.Function):
    """Returns a copy of `x`, and passes the gradient to both `x` and the seed. `x + y - y` would not be exact."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, seed_output: Tensor) -> Tensor:
        return x.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor]:
        return gradients[0], gradients[0]


@dataclass(frozen=True, slots=True)
class Layout:
    """How a host arranges one tensor."""

    kind: str  # as `Place.layout`
    batch_axis: int
    feature_axis: int
    width: int
    positions: tuple[int, ...]

    def to_grid(self, x: Tensor) -> Tensor:
        """[batch, *positions, width], as a `Branch` sees it."""
        return x.movedim((self.batch_axis, self.feature_axis), (0, -1))

    def from_grid(self, grid: Tensor) -> Tensor:
        return grid.movedim((0, -1), (self.batch_axis, self.feature_axis))

    def to_seed(self, x: Tensor) -> Tensor:
        """As a `Blueprint`'s seed sees it."""
        axes = (self.batch_axis, self.feature_axis)
        wanted = (0, 1 if x.ndim == 4 else x.ndim - 1)
        x = x if axes == wanted else x.movedim(axes, wanted)
        return x[:, None] if x.ndim == 2 else x

    def from_seed(self, y: Tensor) -> Tensor:
        y = y[:, 0] if self.kind == "vector" else y
        axes = (0, 1 if y.ndim == 4 else y.ndim - 1)
        wanted = (self.batch_axis, self.feature_axis)
        return y if axes == wanted else y.movedim(axes, wanted)

    def noise(self, samples: int) -> Tensor:
        return self.from_grid(torch.randn(samples, *self.positions, self.width))


@dataclass(frozen=True, slots=True)
class Site:
    """All that a slot knows of its host. Modules go by name, so a saved seed can be put back with no example batch."""

    place: Place
    layout: Layout
    holder: str  # the layer that has the slot as a child. A container would run it, or count it among its layers
    source: str | None  # the module whose input a bypass reads, if there is one
    source_layout: Layout | None
    channels_last: bool
    masked: bool  # the host may use masks or caches, which a seed that mixes tokens knows nothing of
    causal: bool  # a position may have to stay blind to later ones
    paired: bool = False  # its block has two slots, on its opening norm and on its output, which share a seed's rank
    rank: int = 0  # above 0, the place is one of the host's matrix layers, and a LoRA there has this rank
    convolution: tuple[Any, ...] = ()  # that layer's kernel, stride, padding, dilation and padding mode, if it has them

    @property
    def key(self) -> str:
        """The slot's name in its holder."""
        return "seed_" + self.place.name.replace(".", "_")

    @property
    def path(self) -> str:
        """The slot's name in the host."""
        return f"{self.holder}.{self.key}".removeprefix(".")

    def read_layout(self, bypass: bool) -> Layout:
        """Of the tensor that a seed here reads."""
        return self.source_layout if bypass and self.source_layout else self.layout

    def read_as(self, saved: "Site") -> "Site":
        """This place, as a seed that was made for the `saved` site understands it."""
        source = self.place.name if saved.source == saved.place.name else self.source
        for_the_seed = ("layout", "source_layout", "paired", "rank", "convolution")
        return replace(self, source=source, **{name: getattr(saved, name) for name in for_the_seed})

    @staticmethod
    def from_dict(raw: Mapping[str, Any]) -> "Site":
        parts: dict[str, Any] = {"place": Place(**raw["place"])}
        for key in ("layout", "source_layout"):
            parts[key] = raw[key] and Layout(**raw[key] | {"positions": tuple(raw[key]["positions"])})
        parts["convolution"] = tuple(tuple(x) if isinstance(x, list) else x for x in raw.get("convolution", ()))
        return Site(**{**raw, **parts})


def restore_site(site: Site, values: Sequence[Any]) -> None:
    """Unpickle one. Those of earlier releases lack the last fields."""
    for number, item in enumerate(fields(Site)):
        object.__setattr__(site, item.name, values[number] if number < len(values) else item.default)


Site.__setstate__ = restore_site  # type: ignore[attr-defined]


def build_seed(blueprint: Blueprint | Branch, site: Site) -> nn.Module:
    seed = blueprint.build(site) if isinstance(blueprint, Branch) else blueprint.build(site.place.width)
    for module in seed.modules():
        if isinstance(module, nn.GroupNorm):
            module.register_forward_pre_hook(safe_for_group_norm)
    return seed


def safe_for_group_norm(module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """On the CPU, torch 2.9's backward pass crashes the process on a channels-last input that needs no gradient."""
    if args and torch.is_grad_enabled() and not args[0].requires_grad:
        return args[0].clone(memory_format=torch.contiguous_format), *args[1:]
    return args


def sizing_device(site: Site) -> torch.device:
    """Where to build a seed only to measure it. At a vocabulary's width, real weights would take gigabytes."""
    return torch.device("meta" if site.place.width > 4096 else "cpu")


@functools.lru_cache(maxsize=4096)
def blueprint_params(blueprint: Blueprint | Branch, site: Site) -> int:
    with random_stream(0), sizing_device(site):
        return count_params(build_seed(blueprint, site))


def main_output(output: Any) -> Any:
    return output[0] if isinstance(output, (tuple, list)) and output else output  # torch 2.9 cannot compile `|` here


def with_main_output(output: Any, tensor: Tensor) -> Any:
    if isinstance(output, Tensor):
        return tensor
    parts = (tensor, *output[1:])
    return output._make(parts) if hasattr(output, "_make") else type(output)(parts)


def first_tensor(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Tensor | None:
    for value in (*args, *kwargs.values()):
        if isinstance(value, Tensor):
            return value
    return None


def spread_sample(x: Tensor, count: int) -> Tensor:
    """Up to this many of its numbers, from all over it: enough to tell it from another tensor."""
    step = max(1, x.numel() // count - 1) | 1  # odd, or they could all lie in one column
    return x.detach().flatten()[::step][:count].to(torch.float32, copy=True)


@dataclass(slots=True, weakref_slot=True)
class OpenPass:
    """A forward pass that activation checkpointing may repeat, from after a bypass's source."""

    numbers: Tensor  # of the slot's tensor, by which a repeat is recognised
    source: Tensor | None


# The key of a seed's description in a state dict. A bare host's strict load prints it, so it says what to do.
RECORD = "load_this_seed_with_esper_load_grown"
RECORD_VERSION = 4
RECORD_BYTES = 2048


def to_record(content: Any) -> Tensor:
    """JSON as a tensor, which safetensors can hold. Its length is fixed, for code that pairs two state dicts up."""
    text = json.dumps({"format_version": RECORD_VERSION, "content": content})
    return torch.frombuffer(bytearray(text.ljust(RECORD_BYTES).encode()), dtype=torch.uint8).clone()


def from_record(record: Tensor) -> Any:
    try:
        saved = json.loads(bytes(record.to(torch.uint8).tolist()))
    except ValueError as error:
        raise UserError(f"a seed's {RECORD} entry is damaged; it is text, so it cannot be averaged") from error
    if saved["format_version"] > RECORD_VERSION:
        raise UserError(f"the saved seeds have format version {saved['format_version']}; upgrade Esper")
    return saved["content"]


def save_record(slot: "SeedSlot", state_dict: dict[str, Any], prefix: str, metadata: Any) -> None:
    if slot.seed is not None:
        state_dict[prefix + RECORD] = to_record(slot.describe())


class SeedRunner(nn.Module):
    """The first of a slot's four layers: it builds a seed, and runs it on the host's tensor as its state says."""

    centre: Tensor | None  # subtracted from a branch's input. None before record version 3, and if it merges

    def __init__(self, site: Site, blueprints: Blueprints, rules: Rules) -> None:
        super().__init__()
        self.site = site
        self.blueprints = dict(blueprints)
        self.rules = rules
        self.state = SlotState()
        self.seed: nn.Module | None = None
        self.gate: nn.Linear | None = None
        self.branch = self.bypass = False  # of the present seed
        self.scales = (1.0, 1.0)  # a branch's input and output are multiplied by these
        self.register_buffer("centre", None)
        self.group: str | None = None  # of seeds that were planted together: the first one's place
        self.random_seed = self.incubated_steps = 0
        self.source: Tensor | None = None
        self.transitions: list[tuple[SlotState, str, str]] = []  # with the cause and why; the owner empties it

    def offers(self) -> dict[tuple[str, str], int]:
        """The parameters of each blueprint and blend that suits this place."""
        sizes = {}
        may_mix = not self.site.masked or self.site.layout.kind == "map2d"  # a seed cannot see masks or caches
        for name, blueprint in self.blueprints.items():
            if isinstance(blueprint, Onward):
                continue
            if isinstance(blueprint, Branch) and blueprint.fits(self.site):
                sizes[name, "linear"] = blueprint_params(blueprint, self.site)  # the identity needs no gentler blend
            elif isinstance(blueprint, Blueprint) and name.startswith(self.site.place.family + "."):
                for blend in BLENDS if may_mix or blueprint.receptive_field == 1 else ():
                    gate = self.site.place.width + 1 if blend == "gated" else 0
                    sizes[name, blend] = blueprint_params(blueprint, self.site) + gate
        return sizes

    def build(self, name: str, blend: str | None, like: Tensor) -> None:
        """A new seed on the device of `like`, in float32 or better: half precision would round its updates away."""
        if name not in self.blueprints:
            raise UserError(f"the saved model has a {name} seed, which is not in the blueprint table")
        blueprint = self.blueprints[name]
        self.empty(self.state)
        self.branch = isinstance(blueprint, Branch)
        self.bypass = blueprint.bypass
        with random_stream(self.random_seed):
            self.seed = build_seed(blueprint, self.site)
            self.gate = None
            if self.branch and not self.merges:
                self.centre = torch.zeros(self.site.read_layout(self.bypass).width)
            if blend == "gated":
                self.gate = nn.Linear(self.site.place.width, 1)
                nn.init.zeros_(self.gate.weight)
                nn.init.constant_(self.gate.bias, 3.0)  # nearly open
        self.to(like.device, torch.promote_types(like.dtype, torch.float32)).train(self.training)
        for module in self.modules():
            vars(module)["qconfig"] = None  # so that quantising the host leaves the seed as it is
        if self.site.channels_last:
            self.to(memory_format=torch.channels_last)

    def empty(self, state: SlotState) -> None:
        self.seed = self.gate = self.source = self.centre = self.group = None
        self.state = state
        self.branch = False
        self.bypass = False

    @torch.no_grad()
    def output_is_sound(self, like: Tensor) -> bool:
        assert self.seed is not None
        layout = self.site.layout
        dtype = torch.promote_types(like.dtype, torch.float32)
        with evaluating(self), random_stream(self.random_seed, like.device):
            x = layout.noise(2).to(like.device, dtype)
            if self.branch:
                y = self.run_seed(x, self.site.read_layout(self.bypass).noise(2).to(x))
            else:
                x = layout.to_seed(x).contiguous()
                y = self.seed(x)
        return isinstance(y, Tensor) and y.shape == x.shape and bool(y.isfinite().all())

    def forward(self, x: Tensor, source: Tensor) -> Tensor:
        if self.state.alpha == 0:
            return self.incubate(x, source) if torch.is_grad_enabled() and self.incubating else x
        y = self.run_seed(x, source)
        if self.gate is None:
            return y if self.state.alpha == 1 else torch.lerp(x, y, self.state.alpha)
        # One weight for each image, or for each token: pooling over tokens would leak later ones.
        layout = self.site.layout
        grid = self.site.layout.to_seed(x)
        features = cast(channel_means(grid) if x.ndim == 4 else grid, self.gate.weight.dtype)
        weight = self.state.alpha * self.gate(F.layer_norm(features, features.shape[-1:])).sigmoid()
        weight = layout.from_seed(weight[:, :, None, None] if x.ndim == 4 else weight)
        return torch.lerp(x, y, cast(weight, x.dtype))

    @property
    def incubating(self) -> bool:
        return self.state.stage == Stage.TRAINING and self.incubated_steps < self.rules.incubation_steps

    @torch.compiler.disable  # it changes with every step
    def incubate(self, x: Tensor, source: Tensor) -> Tensor:
        """The seed learns, and the host's output, gradients and random stream stay its twin's."""
        with random_stream(self.random_seed + 1 + self.state.age * 10**6 + self.incubated_steps, x.device):
            return StraightThrough.apply(x, self.run_seed(x.detach(), source.detach()))

    @property
    def merges(self) -> bool:
        """Such a seed has its centre and scales in its own matrices, and runs in its input's precision."""
        return getattr(self.seed, "merges", False)

    def run_seed(self, x: Tensor, source: Tensor) -> Tensor:
        assert self.seed is not None
        layout = self.site.layout
        dtype = next(self.seed.parameters(), x).dtype
        if not self.branch:
            return cast(layout.from_seed(self.seed(cast(layout.to_seed(x), dtype))), x.dtype)
        grid = self.site.read_layout(self.bypass).to_grid(source)
        if self.merges:
            return x + cast(layout.from_grid(self.seed(grid)), x.dtype)
        grid = cast(grid, dtype)
        if self.centre is not None:
            grid = grid - self.centre
        addition = self.seed(grid * self.scales[0], layout.to_grid(x).shape[1:-1]) * self.scales[1]
        return x + cast(layout.from_grid(addition), x.dtype)


class StagedSlot(SeedRunner):
    """It takes the seed through the lifecycle."""

    def germinate(self, name: str, blend: str, random_seed: int, like: Tensor, why: str = "") -> None:
        if self.state.stage != Stage.DORMANT:
            raise ValueError(f"cannot germinate in a slot that is {self.state.stage.name}")
        self.random_seed = random_seed
        self.build(name, blend, like)
        sound = self.output_is_sound(like)
        self.state = SlotState(blueprint=name, blend=blend, params=count_params(self), output_is_sound=sound)
        self.enter(Stage.GERMINATED, "controller", why)
        self.advance()

    def can_cull(self) -> bool:
        return self.state.stage in LIVE and self.state.age >= self.rules.min_cull_age

    def can_fossilize(self) -> bool:
        return self.state.stage == Stage.PROBATIONARY and GATES["G5"].passes(self.state, self.rules)

    def cull(self, cause: str, why: str) -> None:
        if self.seed is None:
            raise ValueError(f"cannot cull in a slot that is {self.state.stage.name}")
        self.enter(Stage.CULLED, cause, why)
        self.empty(SlotState(Stage.CULLED, embargo_left=self.rules.embargo_epochs))
        self.advance()

    def fossilize(self, why: str = "") -> None:
        if not self.can_fossilize():
            raise ValueError("cannot fossilize a seed that is not on probation or fails G5")
        self.enter(Stage.FOSSILIZED, "controller", why)

    def enter(self, stage: Stage, cause: str, why: str) -> None:
        self.state = replace(self.state, stage=stage, previous_stage=self.state.stage, epochs_in_stage=0)
        self.transitions.append((self.state, cause, why))

    def advance(self) -> None:
        while self.state.stage in AUTOMATIC:
            stage, gates = AUTOMATIC[self.state.stage]
            if not all(GATES[gate].passes(self.state, self.rules) for gate in gates):
                return
            why = ", and ".join(GATES[gate].why.format(self.state) for gate in gates)
            self.enter(stage, "+".join(gates), why or f"it always follows {self.state.stage.name.lower()}")

    def begin_epoch(self, time_limit: bool = True) -> None:
        """Whatever changes the model's output happens here, so the model that was measured is the one that stands."""
        state = self.state
        self.incubated_steps = 0
        if time_limit and state.stage in LIVE and 0 < self.rules.stage_limit_epochs <= state.epochs_in_stage:
            self.cull("time limit", f"it has been {state.stage.name.lower()} for {state.epochs_in_stage} epochs")
        elif state.stage == Stage.BLENDING:
            progress = (state.epochs_in_stage + 1) / self.rules.blending_epochs
            self.state = replace(state, alpha=blend_alpha(state.blend, progress))

    def end_epoch(self, gain: float, contribution: float | None, gradient_rms: float, host_rms: float) -> None:
        """Take in an epoch's measurements: `gain` is the change in the model's validation metric."""
        old = self.state
        self.incubated_steps = 0
        self.state = replace(old, epochs_in_stage=old.epochs_in_stage + 1, embargo_left=max(0, old.embargo_left - 1))
        if self.seed is not None:
            ratio = min(gradient_rms / max(host_rms, 1e-12), 1e6) if math.isfinite(gradient_rms + host_rms) else 0.0
            earlier = old.contribution_points
            self.state = replace(
                self.state,
                age=old.age + 1,
                gradient_rms=gradient_rms if gradient_rms < 1e6 else 1e6,  # NaN counts as exploding
                gradient_ratio=ratio if old.gradient_ratio is None else (old.gradient_ratio + ratio) / 2,
                contribution_points=contribution,
                contribution_trend=0.0 if contribution is None or earlier is None else contribution - earlier,
                gain_since_germination=old.gain_since_germination + gain,
                gain_since_blending=old.gain_since_blending + (gain if old.alpha > 0 else 0.0),
            )
        self.advance()


class SavedSlot(StagedSlot):
    """It describes the seed for a state dict, and rebuilds it from one."""

    loaded = False  # a state dict was loaded; whoever trains the seed resets this

    def describe(self) -> dict[str, Any]:
        return {
            "site": asdict(self.site),
            "state": asdict(self.state),
            "random_seed": self.random_seed,
            "scales": self.scales,
            "centred": self.centre is not None,
            "group": self.group,
            "incubated_steps": self.incubated_steps,
        }

    def become(self, saved: Mapping[str, Any], like: Tensor) -> None:
        """Take on what `describe` gave, except for the weights. The same seed keeps its tensors."""
        state = SlotState.from_dict(saved["state"])
        centred = saved.get("centred", False)
        present = self.state.blueprint, self.state.blend, self.random_seed, self.centre is not None
        self.random_seed = saved["random_seed"]
        self.incubated_steps = saved["incubated_steps"]
        if state.blueprint is None:
            self.empty(state)
        elif (state.blueprint, state.blend, self.random_seed, centred) != present:
            self.site = self.site.read_as(Site.from_dict(saved["site"]))
            self.build(state.blueprint, state.blend, like)
        if not centred:
            self.centre = None
        self.state = state
        self.scales = tuple(saved["scales"])
        self.group = saved.get("group")

    def on_load(self, holder: nn.Module, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Make room for the saved seed, whose weights torch loads next."""
        record = state_dict.pop(f"{prefix}{self.site.key}.{RECORD}", None)
        if record is not None:
            self.become(from_record(record), next(holder.parameters(recurse=False), torch.empty(0)))
        self.loaded = True

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "group" not in state:  # release 0.2 pickled it
            self.register_buffer("centre", None)
            self.group = None


class SeedSlot(SavedSlot):
    """Holds at most one seed. This last layer attaches it to the host.

    It is a submodule of its host, so its seed moves, saves and copies with the host. While empty it adds no key to the
    host's state dict. It runs from a forward hook, and has no reference to the host.
    """

    muted = False
    open_passes: tuple[weakref.ref[OpenPass], ...] = ()  # each lives as long as its autograd graph
    is_off: Callable[[], bool] | None = None  # the host's own switch, if it has one

    def __init__(self, site: Site, blueprints: Blueprints, rules: Rules) -> None:
        super().__init__(site, blueprints, rules)
        self.hooks: list[Any] = []
        self.register_state_dict_post_hook(save_record)

    @property
    def may_bypass(self) -> bool:
        return any(blueprint.bypass for blueprint in self.blueprints.values())

    def attach(self, host: nn.Module) -> None:
        site = self.site
        holder = host.get_submodule(self.site.holder)
        self.hooks = [
            # First, so that other hooks see the seed's effect whether they came before this one or after.
            host.get_submodule(site.place.name).register_forward_hook(self.on_output, prepend=True, with_kwargs=True),
            holder.register_load_state_dict_pre_hook(self.on_load),
        ]
        if site.source not in (None, site.place.name) and self.may_bypass:
            source = host.get_submodule(site.source or "")
            self.hooks.append(source.register_forward_pre_hook(self.on_source, with_kwargs=True))
        holder.add_module(self.site.key, self.train(holder.training))
        for module in host.modules():
            if isinstance(module, nn.TransformerEncoder) and module.use_nested_tensor:
                module.use_nested_tensor = False  # or in eval mode it hands hooks nested tensors
                vars(module)["used_nested_tensor"] = True

    def remove_from(self, host: nn.Module) -> None:
        for hook in self.hooks:
            hook.remove()
        self.hooks = []
        delattr(host.get_submodule(self.site.holder), self.site.key)
        if not any(isinstance(module, SeedSlot) for module in host.modules()):
            for module in host.modules():
                if vars(module).pop("used_nested_tensor", False):
                    vars(module)["use_nested_tensor"] = True

    def on_source(self, module: nn.Module, args: Any, kwargs: Any = None) -> None:
        if self.bypass and not self.muted:
            self.source = first_tensor(args, kwargs or {})

    def on_output(self, module: nn.Module, args: Any, *rest: Any) -> Any:
        kwargs, output = rest if len(rest) == 2 else ({}, *rest)  # a hook that torch has copied gets no keywords
        if self.seed is None or self.muted or (self.is_off is not None and self.is_off()):
            return output
        x = main_output(output)
        if self.bypass and self.site.source != self.site.place.name:
            return with_main_output(output, self.run_on_earlier_source(x))
        return with_main_output(output, self(x, first_tensor(args, kwargs) if self.bypass else x))

    def run_on_earlier_source(self, x: Tensor) -> Tensor:
        """In a training pass that has skipped the source's block, as LayerDrop does, the seed is skipped too."""
        source = self.source
        if torch.compiler.is_compiling() or not self.training:  # reentrant checkpointing needs it again
            self.source = None
        may_be_repeated = torch.is_grad_enabled() and not torch.compiler.is_compiling()
        if may_be_repeated:
            numbers = spread_sample(x, 64)
            earlier = [seen for reference in self.open_passes if (seen := reference())]
            if ModuleTracker().is_bw:  # this is the repeat
                alike = (seen.source for seen in reversed(earlier) if torch.allclose(seen.numbers, numbers, 1e-3))
                source = next(alike, source)
        if source is None and not self.training:
            raise UserError(
                f"the seed in {self.site.place.name} reads the input of {self.site.source!r}, which has not run"
            )
        y = x if source is None else self(x, source)
        if may_be_repeated and y.grad_fn is not None:
            this_pass = OpenPass(numbers, source)
            y.grad_fn.metadata[self.site.key] = this_pass  # type: ignore[index]
            self.open_passes = tuple(map(weakref.ref, [*earlier, this_pass]))
        return y

    def __getstate__(self) -> dict[str, Any]:
        self.hooks[:] = [hook for hook in self.hooks if hook.hooks_dict_ref() is not None]  # a layer may have gone
        state = super().__getstate__() | {"source": None, "open_passes": (), "muted": False}
        state.pop("is_off", None)  # whoever set it does so again, if it is copied too
        return state


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`x.to(dtype)` would put a check of the device into an exported program, even where it does nothing."""
    return x if x.dtype == dtype else x.to(dtype)


# -------------------------------------------------------------------------------------------------------------- hosts


class GrownModel(nn.Module):
    """A host and its slots, as one module to call and to save. The harness's subclass makes the slots."""

    host: nn.Module
    slots: list[SeedSlot]

    def forward(self, x: Any = None, *more: Any, **keywords: Any) -> Any:
        return self.host(**keywords) if x is None else self.host(x, *more, **keywords)

    def get_extra_state(self) -> Tensor:
        """The stages of the empty slots, which the host's own state dict leaves out."""
        return to_record([None if slot.seed is not None else asdict(slot.state) for slot in self.slots])

    def set_extra_state(self, state: Tensor) -> None:
        for slot, saved in zip(self.slots, from_record(state), strict=False):
            if saved is not None:
                slot.empty(SlotState.from_dict(saved))


def migrate_version_1(model: GrownModel, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
    """Version 1 kept seeds beside the host, under `seeds.0` and so on. Pickled models name this hook by this path."""
    if f"{prefix}seeds.0._extra_state" not in state_dict:
        return
    empty = []
    for i, slot in enumerate(model.slots):
        old = f"{prefix}seeds.{i}."
        new = f"{prefix}host.{slot.site.path}."
        if (saved := state_dict.pop(old + "_extra_state", None)) is None:
            raise UserError(f"the saved model has {i} slots, and this one has {len(model.slots)}")
        state = saved["state"] | {key: Stage[saved["state"][key]] for key in ("stage", "previous_stage")}
        empty.append(None if state["blueprint"] else state)
        if state["blueprint"]:
            state_dict[new + RECORD] = to_record(slot.describe() | saved | {"state": state, "centred": False})
        for key in [key for key in state_dict if key.startswith(old)]:
            state_dict[new + key.removeprefix(old)] = state_dict.pop(key)
    state_dict[prefix + "_extra_state"] = to_record(empty)


class Distort(nn.Module):
    def __init__(self, gain: float, shift: float) -> None:
        super().__init__()
        self.gain = gain
        self.shift = shift

    def forward(self, x: Tensor) -> Tensor:
        x = x if self.gain == 1 else x * self.gain
        return x if self.shift == 0 else x + self.shift


class HalvingPool(nn.Module):
    """2x2 max-pooling. On channels-last maps torch's kernel also finds the indices, which only training needs."""

    def forward(self, x: Tensor) -> Tensor:
        if torch.is_grad_enabled() or x.stride(1) != 1:
            return F.max_pool2d(x, 2)
        rows = torch.maximum(x[:, :, :-1:2], x[:, :, 1::2])
        return torch.maximum(rows[..., :-1:2], rows[..., 1::2])


class GlobalPool(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return channel_means(x)


DISTORTIONS = MappingProxyType({"faint": (0.02, 0.0), "loud": (20.0, 0.0), "offset": (1.0, 5.0)})
CNN_FAULTS = ("blind", "thin", "unnormalised", *DISTORTIONS)
GPT_FAULTS = ("no_mlp", "no_attention", "thin")
Faults = Mapping[str, Sequence[int]]  # the blocks that have each fault


def draw_faults(kind: str, blocks: int, rng: np.random.Generator) -> dict[str, list[int]]:
    """Place the faults of a kind of host, such as "blind+loud", at random blocks."""
    faults = {}
    single = list(rng.permutation(blocks))
    for fault in kind.split("+") if kind != "healthy" else ():
        if fault in ("blind", "no_mlp", "no_attention"):  # in every block, or in all but one
            spared = rng.integers(2 * blocks)
            faults[fault] = [block for block in range(blocks) if block != spared]
        elif fault == "unnormalised":
            faults[fault] = list(range(blocks))
        else:
            faults[fault] = [int(single.pop())]
            single.insert(0, faults[fault][0])
    return faults


def cnn_host(channels: int, classes: int, widths: Sequence[int], faults: Faults) -> nn.Sequential:
    """Blocks `block1`, `block2`, ... of convolution, pooling, BatchNorm and ReLU, then a pooled linear head."""
    layers: OrderedDict[str, nn.Module] = OrderedDict()
    # BatchNorm in the next block would undo a distortion, so a distorted host has none.
    normalised = not any(fault in faults for fault in ("unnormalised", *DISTORTIONS))
    for i, width in enumerate(widths):
        width = max(2, width // 4) if i in faults.get("thin", ()) else width
        kernel = 1 if i in faults.get("blind", ()) else 3
        block = nn.Sequential(convolution(channels, width, kernel, bias=not normalised))
        if i < min(len(widths) - 1, 3):
            block.append(HalvingPool())  # before BatchNorm, which then has a quarter of the work
        if normalised:
            block.append(nn.BatchNorm2d(width, momentum=0.3))  # episodes are too short for the usual 0.1
        block.append(nn.ReLU(inplace=not isinstance(block[-1], Pointwise)))  # on a view, autograd would copy
        block.extend(Distort(*DISTORTIONS[fault]) for fault in DISTORTIONS if i in faults.get(fault, ()))
        layers[f"block{i + 1}"] = block
        channels = width
    layers["head"] = nn.Sequential(GlobalPool(), nn.Linear(channels, classes))
    return nn.Sequential(layers)


class TokenEmbedding(nn.Module):
    def __init__(self, classes: int, context: int, width: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(classes, width)
        self.positions = nn.Parameter(0.3 * torch.randn(context, width))
        nn.init.normal_(self.tokens.weight, std=0.3)

    def forward(self, x: Tensor) -> Tensor:
        return self.tokens(x) + self.positions[: x.shape[1]]


def gpt_host(context: int, classes: int, widths: Sequence[int], faults: Faults) -> nn.Sequential:
    """Pre-norm blocks `block1`, `block2`, ... of attention and an MLP, between an embedding and a head."""
    layers: OrderedDict[str, nn.Module] = OrderedDict(embedding=TokenEmbedding(classes, context, widths[0]))
    for i, width in enumerate(widths):
        block = nn.Sequential()
        if i not in faults.get("no_attention", ()):
            block.append(attention(width))
        if i not in faults.get("no_mlp", ()):
            block.append(mlp(width, 0.25 if i in faults.get("thin", ()) else 4))
        layers[f"block{i + 1}"] = block
    layers["head"] = nn.Sequential(nn.LayerNorm(widths[-1]), nn.Linear(widths[-1], classes))
    return nn.Sequential(layers)


# ------------------------------------------------------------------------------------------------------------ rewards
# Rewards pay for changes, never for levels: a level paid at every step rewards camping. Components are in points.

Reward = Callable[[State, Action, State], dict[str, float]]
SHAPING_COMPONENTS = ("stage", "fossil_bonus", "action_cost", "holding")
STAGE_POTENTIAL = MappingProxyType(
    {Stage.TRAINING: 0.1, Stage.BLENDING: 0.3, Stage.PROBATIONARY: 0.6, Stage.FOSSILIZED: 1.0}
)


@dataclass(frozen=True, slots=True)
class RewardConfig:
    """What the controller is paid for. Amounts are in points."""

    reward_mode: Literal["score", "shaped", "sparse", "loss"] = "score"
    """score: changes in accuracy less rent. shaped: per-seed credit. sparse: all at the end. loss: the fall in loss"""
    reward_scale: NotNegative = 0.1
    """multiplies every component, to keep returns near 1"""
    # These have no flags. A script gives `Args.rewards` another default.
    rollback_penalty: Suppress[NotNegative] = 2.0
    """charged in the step in which the governor rolls back"""
    sparse_scale: Suppress[NotNegative] = 1.0
    """sparse mode: multiplies the final payment"""
    stage_weight: Suppress[NotNegative] = 0.5
    """shaped mode: the potential of a fossil; earlier stages have a share of it"""
    action_cost: Suppress[NotNegative] = 0.05
    """shaped mode: charged for every action but WAIT"""
    holding_penalty: Suppress[NotNegative] = 0.2
    """shaped mode: the most that one step of waiting beside a proven seed costs"""
    hacking_penalty: Suppress[NotNegative] = 0.5
    """shaped mode: the most that one step with a suspected hack costs"""
    fossil_bonus: Suppress[NotNegative] = 0.1
    """shaped mode: the share of a seed's credit that is paid again when it fossilizes"""
    terminal_weight: Suppress[NotNegative] = 1.0
    """shaped mode: the share of the episode's gain in accuracy that is paid at the end"""

    def __post_init__(self) -> None:
        for flag, scale in (("--reward-scale", self.reward_scale), ("sparse_scale", self.sparse_scale)):
            if scale == 0:
                raise UserError(f"{flag} must be above 0, or nothing is paid")


def credit(slot: SlotState) -> float:
    """The part of a seed's contribution that the model's own progress bears out."""
    contribution = slot.contribution_points or 0.0
    if contribution <= 0:
        return contribution
    earned = min(contribution, math.sqrt(contribution) * math.sqrt(max(slot.gain_since_germination, 0.0)))
    if slot.gain_since_blending < 0:
        earned *= 0.5 + 0.5 * math.tanh(1.5 * slot.gain_since_blending)  # logistic(3T), which cannot overflow
    return earned


def potential(state: State) -> float:
    return 0.0 if state.done else sum(STAGE_POTENTIAL.get(slot.stage, 0.0) for slot in state.slots)


def score_reward(config: RewardConfig, gamma: float, before: State, action: Action, after: State) -> dict[str, float]:
    return {"accuracy": after.val_accuracy - before.val_accuracy, "rent": before.rent_points - after.rent_points}


def sparse_reward(config: RewardConfig, gamma: float, before: State, action: Action, after: State) -> dict[str, float]:
    scale = config.sparse_scale if after.done else 0.0
    return {"accuracy": scale * (after.val_accuracy - after.start_accuracy), "rent": -scale * after.rent_points}


def loss_reward(config: RewardConfig, gamma: float, before: State, action: Action, after: State) -> dict[str, float]:
    def level(state: State) -> float:  # in percent of the starting loss
        return 100 * max(-10.0, min(10.0, state.val_loss / max(abs(state.start_loss), 1e-6)))

    return {"loss": level(before) - level(after), "rent": before.rent_points - after.rent_points}


def shaped_reward(config: RewardConfig, gamma: float, before: State, action: Action, after: State) -> dict[str, float]:
    target = before.slots[action.slot]
    earned = max(credit(target), 0.0) * min(1.0, (target.epochs_in_stage + 1) / 3)
    held = [before.slots[a.slot].epochs_in_stage for a in before.legal if a.op == Op.FOSSILIZE and action == WAIT]
    return {
        "credit": sum(map(credit, after.slots)) - sum(map(credit, before.slots)),
        "stage": config.stage_weight * (gamma * potential(after) - potential(before)),
        "fossil_bonus": config.fossil_bonus * earned if action.op == Op.FOSSILIZE else 0.0,
        "rent": before.rent_points - after.rent_points,
        "action_cost": -config.action_cost if action.op != Op.WAIT else 0.0,
        "holding": -config.holding_penalty * min(1.0, sum(held) / 3),
        "hacking": -config.hacking_penalty * any(s.stage in LIVE and is_hacking(s) for s in after.slots),
        "terminal": config.terminal_weight * (after.val_accuracy - after.start_accuracy) if after.done else 0.0,
    }


REWARD_MODES = MappingProxyType(
    {"score": score_reward, "shaped": shaped_reward, "sparse": sparse_reward, "loss": loss_reward}
)


def make_reward(config: RewardConfig, gamma: float) -> Reward:
    """`reward(before, action, after)`, which returns named components. Pass the trainer's own gamma."""

    def reward(before: State, action: Action, after: State) -> dict[str, float]:
        components = REWARD_MODES[config.reward_mode](config, gamma, before, action, after)
        components["rollback"] = -config.rollback_penalty * (after.rollbacks > before.rollbacks)
        return {name: config.reward_scale * points for name, points in components.items()}

    return reward
