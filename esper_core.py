"""The rules of growth: contracts, blueprints, the seed slot and its gates, hosts and rewards.

A host trains on a task. After each epoch a controller may plant a seed in one of the host's slots, remove a seed, or
make one permanent. Accuracies, contributions and rent are in percentage points throughout.
"""

import functools
import math
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from enum import IntEnum
from types import MappingProxyType
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

__all__ = [
    "BLENDS", "BLUEPRINTS", "KINDS", "WAIT", "Action", "Blueprint", "BlueprintState", "Controller", "GrownModel", "Op",
    "Place", "Residual", "Reward", "RewardConfig", "Rules", "SlotState", "Stage", "State", "UserError", "derive_seed",
    "is_ransomware", "make_reward",
]  # fmt: skip

# ---------------------------------------------------------------------------------------------------------- contracts


class UserError(Exception):
    """A mistake in a flag, a file or a model. The message names it; scripts exit with status 2."""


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
    stage_limit_epochs: int = 5  # a live seed that stays this long in one stage is culled
    embargo_epochs: int = 2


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


@dataclass(frozen=True, slots=True)
class BlueprintState:
    name: str
    kind: str
    receptive_field: int
    failure_penalty: float  # rises by 1 with each cull, then decays
    rent_points: tuple[float, ...]  # what planting it would add, for each slot


@dataclass(frozen=True, slots=True)
class State:
    """One moment's facts, from the training and validation splits. It is all that a controller sees."""

    epoch: int  # epochs finished
    epochs: int
    train_loss: float
    val_loss: float
    val_accuracy: float
    start_loss: float
    start_accuracy: float
    loss_history: tuple[float, ...]  # validation, the last few epochs before this one, oldest first
    accuracy_history: tuple[float, ...]
    plateau_epochs: int
    stabilised: bool
    rent_points: float
    rollbacks: int
    slots: tuple[SlotState, ...]
    places: tuple[Place, ...]
    blueprints: tuple[BlueprintState, ...]
    legal: tuple[Action, ...]

    @property
    def done(self) -> bool:
        return self.epoch >= self.epochs


class Controller(Protocol):
    def act(self, states: Sequence[State], memory: Any) -> tuple[Sequence[Action], Any]:
        """One legal action for each of several episodes in step. `memory` is None when they begin."""


def rent(price: float, params: int, host_params: int) -> float:
    return price * math.log2(params / host_params)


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


class Residual(nn.Sequential):
    """`x + layers(x)`. With `recompute`, activations are checkpointed: less memory, a second forward pass."""

    recompute = False

    def forward(self, x: Tensor) -> Tensor:
        if self.recompute and torch.is_grad_enabled():
            return x + checkpoint(super().forward, x, use_reentrant=False)
        return x + super().forward(x)


class SqueezeExcite(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        hidden = max(4, width // 4)
        self.weigh = nn.Sequential(nn.Linear(width, hidden), nn.SiLU(), nn.Linear(hidden, width), nn.Sigmoid())

    def forward(self, x: Tensor) -> Tensor:
        return x * 2 * self.weigh(x.mean((2, 3)))[:, :, None, None]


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


def conv_unit(inputs: int, outputs: int, kernel: int) -> tuple[nn.Module, ...]:
    return nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, bias=False), group_norm(outputs), nn.ReLU()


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


@functools.cache
def blueprint_params(blueprint: Blueprint, width: int) -> int:
    with random_stream(0):
        return count_params(blueprint.build(width))


# ---------------------------------------------------------------------------------------------------- slot and gates


def is_ransomware(slot: SlotState) -> bool:
    """The host has come to depend on a seed that brought nothing. A seed under 3 epochs old is still settling."""
    return slot.age >= 3 and (slot.contribution_points or 0) > 1 and slot.gain_since_blending < -0.2


def is_hacking(slot: SlotState) -> bool:
    """The seed claims far more than the model has gained since blending began."""
    return (slot.contribution_points or 0) > max(1, 5 * slot.gain_since_blending)


# G0 needs the whole model: see `GrownModel.fitting`.
GATES: Mapping[str, Callable[[SlotState, Rules], bool]] = MappingProxyType(
    {
        "G1": lambda s, r: s.output_is_sound,
        "G2": lambda s, r: s.epochs_in_stage >= r.training_epochs and (s.gradient_ratio or 0) >= r.min_gradient_ratio,
        "G3": lambda s, r: s.alpha >= 1,
        "G4": lambda s, r: s.contribution_points is not None and math.isfinite(s.contribution_points),
        "G5": lambda s, r: (s.contribution_points or 0) >= r.min_contribution_points and not is_ransomware(s),
        "embargo": lambda s, r: s.embargo_left == 0,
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
class Site:
    """A place, and how the host lays out its tensor there."""

    place: Place
    shape: tuple[int, ...]  # one sample, as a seed sees it
    batch_axis: int
    feature_axis: int
    channels_last: bool
    device: torch.device
    dtype: torch.dtype  # of the host's weights, and so of its seeds'

    def to_seed(self, x: Tensor) -> Tensor:
        axes, wanted = (self.batch_axis, self.feature_axis), (0, 1 if x.ndim == 4 else x.ndim - 1)
        x = x if axes == wanted else x.movedim(axes, wanted)
        return x[:, None] if x.ndim == 2 else x

    def to_host(self, y: Tensor, ndim: int) -> Tensor:
        y = y[:, 0] if ndim == 2 else y
        axes, wanted = (0, 1 if ndim == 4 else ndim - 1), (self.batch_axis, self.feature_axis)
        return y if axes == wanted else y.movedim(axes, wanted)


class SeedSlot(nn.Module):
    """Holds at most one seed, and takes it through the lifecycle."""

    def __init__(self, site: Site, blueprints: Mapping[str, Blueprint], rules: Rules) -> None:
        super().__init__()
        self.site, self.blueprints, self.rules = site, dict(blueprints), rules
        names = [name for name in blueprints if name.startswith(site.place.family + ".")]
        self.sizes = {(name, blend): self.params_for(name, blend) for name in names for blend in BLENDS}
        self.state = SlotState()
        self.seed: nn.Module | None = None
        self.gate: nn.Linear | None = None
        self.random_seed = 0
        self.transitions: list[tuple[SlotState, str]] = []  # with the cause of each; the owner empties it

    def forward(self, x: Tensor) -> Tensor:
        incubating = self.state.stage == Stage.TRAINING and self.training and torch.is_grad_enabled()
        if incubating:
            return StraightThrough.apply(x, self.run_seed(x.detach()))
        if self.state.alpha == 0:
            return x
        if self.gate is None:
            return torch.lerp(x, self.run_seed(x), self.state.alpha)
        # One weight for each image, or for each token: pooling over tokens would leak later ones.
        features = self.site.to_seed(x).mean((2, 3)) if x.ndim == 4 else self.site.to_seed(x)
        weight = self.state.alpha * self.gate(F.layer_norm(features, features.shape[-1:])).sigmoid()
        weight = self.site.to_host(weight[:, :, None, None] if x.ndim == 4 else weight, x.ndim)
        return x + weight.to(x.dtype) * (self.run_seed(x) - x)

    def run_seed(self, x: Tensor) -> Tensor:
        assert self.seed is not None
        if self.training:
            self.random_seed += 1
            with random_stream(self.random_seed, x.device):
                y = self.seed(self.site.to_seed(x))
        else:
            y = self.seed(self.site.to_seed(x))
        return self.site.to_host(y, x.ndim).to(x.dtype)

    def params_for(self, blueprint: str, blend: str) -> int:
        width = self.site.place.width
        return blueprint_params(self.blueprints[blueprint], width) + (width + 1 if blend == "gated" else 0)

    def build(self, blueprint: str | None, blend: str | None) -> None:
        self.seed = self.gate = None
        if blueprint is None:
            return
        if blueprint not in self.blueprints:
            raise UserError(f"the saved model has a {blueprint} seed, which is not in the blueprint table")
        with random_stream(self.random_seed):
            self.seed = self.blueprints[blueprint].build(self.site.place.width)
            if blend == "gated":
                self.gate = nn.Linear(self.site.place.width, 1)
                nn.init.zeros_(self.gate.weight)
                nn.init.constant_(self.gate.bias, 3.0)  # nearly open
        self.to(self.site.device, self.site.dtype).train(self.training)
        if self.site.channels_last:
            self.to(memory_format=torch.channels_last)

    def germinate(self, blueprint: str, blend: str, random_seed: int) -> None:
        if self.state.stage != Stage.DORMANT:
            raise ValueError(f"cannot germinate in a slot that is {self.state.stage.name}")
        self.random_seed = random_seed
        self.build(blueprint, blend)
        assert self.seed is not None
        with torch.no_grad(), evaluating(self), random_stream(random_seed, self.site.device):
            x = torch.randn(2, *self.site.shape, device=self.site.device, dtype=self.site.dtype)
            y = self.seed(x)
        sound = isinstance(y, Tensor) and y.shape == x.shape and bool(y.isfinite().all())
        self.state = SlotState(blueprint=blueprint, blend=blend, params=count_params(self), output_is_sound=sound)
        self.enter(Stage.GERMINATED, "controller")
        self.advance()

    def can_cull(self) -> bool:
        return self.state.stage in LIVE and self.state.age >= self.rules.min_cull_age

    def can_fossilize(self) -> bool:
        return self.state.stage == Stage.PROBATIONARY and GATES["G5"](self.state, self.rules)

    def cull(self, cause: str) -> None:
        if self.state.stage not in LIVE:
            raise ValueError(f"cannot cull in a slot that is {self.state.stage.name}")
        self.enter(Stage.CULLED, cause)
        self.build(None, None)
        self.state = SlotState(Stage.CULLED, embargo_left=self.rules.embargo_epochs)
        self.advance()

    def fossilize(self) -> None:
        if not self.can_fossilize():
            raise ValueError("cannot fossilize a seed that is not on probation or fails G5")
        self.enter(Stage.FOSSILIZED, "controller")

    def enter(self, stage: Stage, cause: str) -> None:
        self.state = replace(self.state, stage=stage, previous_stage=self.state.stage, epochs_in_stage=0)
        self.transitions.append((self.state, cause))

    def advance(self) -> None:
        while self.state.stage in AUTOMATIC:
            stage, gates = AUTOMATIC[self.state.stage]
            if not all(GATES[gate](self.state, self.rules) for gate in gates):
                return
            self.enter(stage, "+".join(gates))

    def begin_epoch(self) -> None:
        """Whatever changes the model's output happens here, so the model that was measured is the one that stands."""
        state = self.state
        if state.stage in LIVE and state.epochs_in_stage >= self.rules.stage_limit_epochs:
            self.cull("time limit")
        elif state.stage == Stage.BLENDING:
            progress = (state.epochs_in_stage + 1) / self.rules.blending_epochs
            self.state = replace(state, alpha=blend_alpha(state.blend, progress))

    def end_epoch(self, gain: float, contribution: float | None, gradient_rms: float, host_rms: float) -> None:
        """Take in an epoch's measurements: `gain` is the change in the model's validation accuracy."""
        old = self.state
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

    def get_extra_state(self) -> dict[str, Any]:
        stages = {"stage": self.state.stage.name, "previous_stage": self.state.previous_stage.name}
        return {"state": asdict(self.state) | stages, "random_seed": self.random_seed}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        stages: dict[str, Any] = {key: Stage[state["state"][key]] for key in ("stage", "previous_stage")}
        self.state, self.random_seed = SlotState(**state["state"] | stages), state["random_seed"]
        self.build(self.state.blueprint, self.state.blend)  # torch loads the seed's weights after this returns


# -------------------------------------------------------------------------------------------------------------- hosts

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.ConvTranspose2d)
ATTENTIONS = (CausalAttention, nn.MultiheadAttention)
NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.SyncBatchNorm, nn.InstanceNorm2d, nn.GroupNorm, nn.LayerNorm, nn.RMSNorm)
Batches = Iterable[Sequence[Tensor]]
LossFunction = Callable[[Tensor, Tensor], Tensor]


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """For [batch, classes] and for [batch, tokens, classes]."""
    return F.cross_entropy(logits.flatten(0, -2).float(), labels.flatten())


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode for a while. Each submodule gets its own mode back: a user may have frozen some."""
    was_training = [module for module in model.modules() if module.training]
    for module in was_training:
        module.training = False
    try:
        yield
    finally:
        for module in was_training:
            module.training = True


def trace(host: nn.Module, example: Tensor, batch_size: int) -> list[tuple[str, Any]]:
    """Every submodule's name and output, in the order in which they finish."""
    # The fast path skips submodules, and hands hooks nested tensors.
    torch.backends.mha.set_fastpath_enabled(False)
    calls: list[tuple[str, Any]] = []

    def record(name: str, module: nn.Module, inputs: Any, output: Any) -> None:
        calls.append((name, output))

    hooks = [module.register_forward_hook(functools.partial(record, name)) for name, module in host.named_modules()]
    try:
        with torch.no_grad(), evaluating(host), random_stream(0, example.device):
            host(example[[0] * batch_size])
    finally:
        for hook in hooks:
            hook.remove()
    return calls


def slot_problem(small: Sequence[Any], large: Sequence[Any]) -> str | None:
    """Why a module with these outputs, at batch sizes 2 and 3, cannot have a slot."""
    if len(small) != 1 or len(large) != 1:
        return f"fires {len(small)} times in one forward pass" if small else "never fires"
    if not isinstance(small[0], Tensor):
        return f"returns a {type(small[0]).__name__}"
    if not small[0].is_floating_point() or small[0].ndim not in (2, 3, 4):
        return f"returns a {small[0].dtype} tensor with {small[0].ndim} axes"
    if sum(a != b for a, b in zip(small[0].shape, large[0].shape, strict=False)) != 1:
        return "returns a tensor without exactly one batch axis"
    return None


def probe(host: nn.Module, names: Sequence[str], example: Tensor) -> list[Site]:
    """Find each slot's axes and read its block, from two forward passes. Sites come in the order that they run."""
    modules, small, large = dict(host.named_modules()), trace(host, example, 2), trace(host, example, 3)

    def problem(name: str) -> str | None:
        return slot_problem([y for n, y in small if n == name], [y for n, y in large if n == name])

    for name in names:
        if not name or name not in modules:
            valid = " ".join(n for n in modules if n and not problem(n))
            raise UserError(f"--slots: the host has no module {name!r}. Valid names: {valid}")
        if names.count(name) > 1:
            raise UserError(f"--slots: {name!r} is listed twice")
        if problem(name):
            raise UserError(f"--slots: {name!r} {problem(name)}; a slot must fire once and get one float tensor")
    sites: list[Site] = []
    block: list[nn.Module] = []
    features_last = True
    for (name, y), (_, larger) in zip(small, large, strict=True):
        block.append(modules[name])
        # The last layer with weights tells where the features are, as long as its width is still on that axis.
        if isinstance(modules[name], (*CONVOLUTIONS, nn.Linear, nn.Embedding, nn.LayerNorm)):
            features_last = not isinstance(modules[name], CONVOLUTIONS)
            last_width = y.shape[-1 if features_last else 1]
        elif name == small[0][0]:
            last_width = 0
        if name not in names:
            continue
        batch_axis = next(axis for axis in range(y.ndim) if y.shape[axis] != larger.shape[axis])
        others = [axis for axis in range(y.ndim) if axis != batch_axis]
        ends = (others[-1], others[0]) if features_last and (last_width or y.ndim < 4) else (others[0], others[-1])
        feature_axis = next((axis for axis in ends if y.shape[axis] == last_width), ends[0])
        width, positions = y.shape[feature_axis], [y.shape[axis] for axis in others if axis != feature_axis] or [1]
        kernels = [max(m.kernel_size) for m in block if isinstance(m, CONVOLUTIONS)]
        place = Place(
            name=name,
            family="cnn" if y.ndim == 4 else "transformer",
            depth=len(sites) / max(1, len(names) - 1),
            width=width,
            spatial_size=max(positions),
            kernel_size=max([1, *kernels, *(max(positions) for m in block if isinstance(m, ATTENTIONS))]),
            normalised=any(isinstance(m, NORMS) for m in block),
            block_params=sum(p.numel() for m in set(block) for p in m.parameters(recurse=False)),
        )
        shape = (width, *positions) if y.ndim == 4 else (*positions, width)
        channels_last, dtype = y.ndim == 4 and y.stride(feature_axis) == 1, next(host.parameters()).dtype
        sites.append(Site(place, shape, batch_axis, feature_axis, channels_last, y.device, dtype))
        block = []
    return sites


class GrownModel(nn.Module):
    """A host with slots. They attach by forward hook, so calling the host itself runs its seeds too."""

    def __init__(
        self,
        host: nn.Module,
        slots: Sequence[str],
        example: Tensor,
        blueprints: Mapping[str, Blueprint] = BLUEPRINTS,
        rules: Rules | None = None,
    ) -> None:
        super().__init__()
        self.host, self.rules, self.host_params = host, rules or Rules(), count_params(host)
        self.slots = [SeedSlot(site, blueprints, self.rules) for site in probe(host, slots, example)]
        self.seeds = nn.ModuleList(self.slots)
        self.muted: SeedSlot | None = None  # the slot whose alpha counts as 0 for now
        self.seen: dict[SeedSlot, Tensor] | None = None  # while measuring: what the host handed each slot
        places = {slot: host.get_submodule(slot.site.place.name) for slot in self.slots}
        self.hooks = [module.register_forward_hook(functools.partial(self.fire, s)) for s, module in places.items()]

    def forward(self, x: Tensor) -> Tensor:
        return self.host(x)

    def fire(self, slot: SeedSlot, module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
        if self.seen is not None:
            # Without a seed in between, the host may go on to change this tensor in place.
            self.seen[slot] = output if slot.state.alpha > 0 else slot.site.to_seed(output)[:32].clone()
        if slot.seed is None or slot is self.muted:
            return output
        if slot.training != self.host.training:
            slot.train(self.host.training)
        return slot(output)

    @property
    def params(self) -> int:
        return self.host_params + sum(slot.state.params for slot in self.slots)

    def fitting(self, slot: SeedSlot) -> list[tuple[str, str]]:
        """G0: the blueprints and blends that this slot can take now."""
        room = self.rules.max_growth * self.host_params - self.params
        return [seed for seed, params in slot.sizes.items() if params <= room and slot.state.stage == Stage.DORMANT]

    def without(self, slot: SeedSlot, x: Tensor, seen: Tensor) -> Tensor:
        """The logits with this slot's alpha at 0. A plain chain restarts from the slot's cached input."""
        names = [name for name, _ in self.host.named_children()]
        chain = isinstance(self.host, nn.Sequential) and type(self.host).forward is nn.Sequential.forward
        if chain and slot.site.place.name in names and len(names) == len(self.host):  # type: ignore[arg-type]
            for name in names[names.index(slot.site.place.name) + 1 :]:
                seen = self.host.get_submodule(name)(seen)
            return seen
        self.muted = slot
        try:
            return self.host(x)
        finally:
            self.muted = None

    @torch.no_grad()
    def measure(self, batches: Batches, loss_function: LossFunction = cross_entropy) -> dict[str, Tensor]:
        """Loss and accuracy; `contribution/i` where alpha is above 0; `std/i`, `mean/i` and `dead/i` of activations."""
        sums: dict[str, Any] = {"loss": 0.0, "accuracy": 0.0}
        facts, count, device = {}, 0, self.slots[0].site.device
        try:
            with evaluating(self), random_stream(0, device):
                for x, y in batches:
                    x, y = x.to(device, non_blocking=True), y.to(device, non_blocking=True)
                    seen = self.seen = {}
                    logits = self.host(x)
                    self.seen = None
                    correct = (logits.argmax(-1) == y).sum()
                    sums["loss"] += loss_function(logits, y).float() * y.numel()
                    sums["accuracy"] += 100.0 * correct
                    for i, slot in enumerate(self.slots):
                        if count == 0:
                            sample = slot.site.to_seed(seen[slot])[:32] if slot.state.alpha > 0 else seen[slot]
                            rows = (sample.movedim(1, -1) if sample.ndim == 4 else sample).flatten(0, -2).float()
                            facts[f"mean/{i}"] = rows.mean()
                            facts[f"std/{i}"] = (rows - facts[f"mean/{i}"]).square().mean().sqrt()
                            facts[f"dead/{i}"] = ((rows - rows[0]).abs().sum(0) == 0).float().mean()
                        if slot.state.alpha > 0:
                            lost = correct - (self.without(slot, x, seen[slot]).argmax(-1) == y).sum()
                            sums[f"contribution/{i}"] = sums.get(f"contribution/{i}", 0.0) + 100.0 * lost
                    count += y.numel()
        finally:
            self.seen = None
        if count == 0:
            raise UserError("the validation batches are empty; pass a list or a DataLoader, which can be read again")
        facts["chance"] = torch.full((), 100 / logits.shape[-1], device=device)
        return facts | {name: total / count for name, total in sums.items()}


class Distort(nn.Module):
    def __init__(self, gain: float, shift: float) -> None:
        super().__init__()
        self.gain, self.shift = gain, shift

    def forward(self, x: Tensor) -> Tensor:
        return x * self.gain + self.shift


class HalvingPool(nn.Module):
    """2x2 max-pooling. On channels-last maps torch's kernel also finds the indices, which only training needs."""

    def forward(self, x: Tensor) -> Tensor:
        if torch.is_grad_enabled() or x.stride(1) != 1:
            return F.max_pool2d(x, 2)
        rows = torch.maximum(x[:, :, :-1:2], x[:, :, 1::2])
        return torch.maximum(rows[..., :-1:2], rows[..., 1::2])


class GlobalPool(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.permute(0, 2, 3, 1).mean((1, 2))


DISTORTIONS = MappingProxyType({"faint": (0.02, 0.0), "loud": (20.0, 0.0), "offset": (1.0, 5.0)})
CNN_FAULTS = ("blind", "thin", "unnormalised", *DISTORTIONS)
GPT_FAULTS = ("no_mlp", "no_attention", "thin")
Faults = Mapping[str, Sequence[int]]  # the blocks that have each fault


def draw_faults(kind: str, blocks: int, rng: np.random.Generator) -> dict[str, list[int]]:
    """Place the faults of a kind of host, such as "blind+loud", at random blocks."""
    faults, single = {}, list(rng.permutation(blocks))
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
        block = nn.Sequential(nn.Conv2d(channels, width, kernel, padding=kernel // 2, bias=not normalised))
        if i < min(len(widths) - 1, 3):
            block.append(HalvingPool())  # before BatchNorm, which then has a quarter of the work
        if normalised:
            block.append(nn.BatchNorm2d(width, momentum=0.3))  # episodes are too short for the usual 0.1
        block.append(nn.ReLU(inplace=True))
        block.extend(Distort(*DISTORTIONS[fault]) for fault in DISTORTIONS if i in faults.get(fault, ()))
        layers[f"block{i + 1}"], channels = block, width
    layers["head"] = nn.Sequential(GlobalPool(), nn.Linear(channels, classes))
    return nn.Sequential(layers)


class TokenEmbedding(nn.Module):
    def __init__(self, classes: int, context: int, width: int) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(classes, width), nn.Parameter(0.3 * torch.randn(context, width))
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
    """What the controller is paid for. Amounts are in points of accuracy."""

    reward_mode: Literal["score", "shaped", "sparse", "loss"] = "score"
    """score: changes in accuracy less rent. shaped: per-seed credit. sparse: all at the end. loss: the fall in loss"""
    reward_scale: float = 0.1
    """multiplies every component, to keep returns near 1"""
    rollback_penalty: float = 2.0
    """charged in the step in which the governor rolls back"""
    sparse_scale: float = 1.0
    """sparse mode: multiplies the final payment"""
    stage_weight: float = 0.5
    """shaped mode: the potential of a fossil; earlier stages have a share of it"""
    action_cost: float = 0.05
    """shaped mode: charged for every action but WAIT"""
    holding_penalty: float = 0.2
    """shaped mode: the most that one step of waiting beside a proven seed costs"""
    hacking_penalty: float = 0.5
    """shaped mode: the most that one step with a suspected hack costs"""
    fossil_bonus: float = 0.1
    """shaped mode: the share of a seed's credit that is paid again when it fossilizes"""
    terminal_weight: float = 1.0
    """shaped mode: the share of the episode's gain in accuracy that is paid at the end"""

    def __post_init__(self) -> None:
        for flag, scale in (("--reward-scale", self.reward_scale), ("--sparse-scale", self.sparse_scale)):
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
