"""The flags that every experiment script shares, and the ranges that numeric flags must lie in."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, field, fields, is_dataclass, replace
from pathlib import Path
from types import MappingProxyType
from typing import (
    TYPE_CHECKING,
    Annotated,
    Any,
    ClassVar,
    Literal,
    Optional,
    TypeVar,
    Union,
    get_args,
    get_type_hints,
)

from tyro.conf import Suppress

from esper_core import NotNegative, Prices, Range, UserError
from esper_harness.base.files import cache_folder
from esper_harness.base.machine import Machine
from esper_harness.base.ranks import rank
from esper_harness.tasks.task import Task

T = TypeVar("T")
MAX_STEPS_AT_ONCE = 10**6  # whose states are all held in memory
ZOO, STREAM = "zoo", "stream"
USUAL_TIMESTEPS = MappingProxyType({STREAM: 196_608, "shapes": 7680, ZOO: 4608})
if TYPE_CHECKING:
    ByEnv = Union[T, Any]  # noqa: UP007
else:
    ByEnv = Optional  # None until `resolve`


def between(low: int, high: int) -> Range:
    """For a size or a count. The upper limit is far above real use, and stops a slip before it takes the memory."""
    return Range(low, high, f"from {low} to the limit of {high:,}")


Count = Annotated[int, Range(1, math.inf, "1 or more")]
Natural = Annotated[int, Range(0, math.inf, "0 or more")]
Positive = Annotated[float, Range(1e-300, math.inf, "above 0")]
Share = Annotated[float, Range(0, 1, "between 0 and 1")]
Fraction = Annotated[float, Range(1e-300, 1, "above 0 and at most 1")]


@dataclass(frozen=True, slots=True)
class HostTraining:
    """How each host trains. None takes the environment's value, which the run prints."""

    host_optimizer: Literal["sgd", "adamw"] | None = None
    """Nesterov SGD, or AdamW"""
    host_lr: Positive | None = None
    """the learning rate; it falls to 0 over the last 40% of an episode"""
    host_max_grad_norm: NotNegative | None = None
    """clips the host's gradients; 0 does not"""
    host_batch_size: Annotated[int, Range(2, math.inf, "2 or more")] | None = None
    """samples in a batch"""
    host_batches: Annotated[int, between(1, 10**7)] | None = None
    """batches in an epoch (your own host and data: a whole pass)"""
    host_image_size: Annotated[int, between(1, 4096)] | None = None
    """resize images to this many pixels a side (your own data: its own size)"""
    host_channels: Literal[1, 3] | None = None
    """convert images to grey or to colour"""
    host_val_size: Count | None = None
    """validation samples after each epoch; the last epoch gets four times as many"""
    host_kinds: tuple[str, ...] = ()
    """draw built-in hosts from these kinds only, such as: healthy blind+loud. In the zoo: cnn gpt/frozen"""
    max_data_gb: Positive = 4.0
    """refuse data that would be larger than this when decoded"""


@dataclass(frozen=True, slots=True)
class Lifecycle:
    """The rules of a seed's life. None takes the environment's value. Those with no flag are for a copy to set."""

    max_growth: Annotated[float, Range(1, math.inf, "1 or more")] | None = None
    """the most parameters that a grown model may have, over the host's"""
    training_epochs: Suppress[Natural | None] = None
    """epochs for which a seed incubates, learning with no effect on the output"""
    incubation_steps: Suppress[Count | None] = None
    """the most steps of each such epoch in which it learns"""
    min_gradient_ratio: Suppress[NotNegative | None] = None
    """the gradient that it needs to leave incubation, over the host's"""
    blending_epochs: Suppress[Count | None] = None
    """epochs over which it is faded in"""
    min_contribution_points: Suppress[Annotated[float, Range(-math.inf, math.inf, "of any sign")] | None] = None
    """the contribution that it needs to be made permanent"""
    min_cull_age: Suppress[Natural | None] = None
    """epochs before the controller may remove it"""
    stage_limit_epochs: Suppress[Natural | None] = None
    """it is removed after this many epochs in one stage; 0 sets no limit"""
    embargo_epochs: Suppress[Natural | None] = None
    """epochs for which its slot then stays empty"""
    cull_harmful: Suppress[bool | None] = None
    """after the last epoch, remove the seeds without which the model is better"""


@dataclass(frozen=True, slots=True)
class Evaluation:
    """The learning curve and the final evaluation, both against the never-grown twins."""

    eval_episodes: Annotated[int, between(0, 10**6)] | None = None
    """evaluation tasks; 0 skips the evaluation. None is 1,024 on the stream, 200 on shapes and the zoo"""
    eval_seed: Natural = 0
    """chooses the evaluation tasks"""
    eval_split: Literal["test", "tuning"] = "test"
    """test: evaluation tasks and test data. tuning: tuning tasks and validation data, for choosing settings"""
    controls: bool = False
    """also train, for each task, the final architecture from the start, a wider host, and a longer-trained twin"""
    eval_every: Natural | None = None
    """updates between two points of the learning curve, eval/score; 0 turns it off. None gives up to eight points"""

    def count(self, usual: int) -> int:
        """Of the final evaluation's tasks."""
        return usual if self.eval_episodes is None else self.eval_episodes


@dataclass(frozen=True, slots=True)
class Alerts:
    """When the health monitor speaks up. These have no flags: a script gives `Args.alerts` another default."""

    alert_warmup: Natural = 5
    """updates before any alert about the policy's learning can fire"""
    alert_entropy: Share = 0.03
    """entropy collapse: every head is below this share of its maximum, in the first half of the run"""
    alert_kl: Positive = 0.5
    """KL spike: approx_kl is above this"""
    alert_ratio: Positive = 100.0
    """ratio explosion: a probability ratio is above this"""
    alert_value_spread: Share = 0.01
    """value collapse: the values' spread is below this share of the returns'"""
    alert_gradient_drift: Positive = 100.0
    """gradient drift: the trunk's gradient norm is this many times above or below its moving average"""
    alert_lstm_saturation: Share = 0.5
    """LSTM saturation: more than this share of the outputs are beyond 0.99"""
    alert_episodes: Share = 0.6
    """ransomware, reward hacking, rollbacks: more than this share of recent episodes show it"""
    alert_detail_updates: Natural = 10
    """updates of detailed logging after an alert"""


@dataclass(slots=True)
class Experiment:
    env_id: str = "shapes"
    """zoo, shapes, fashion-mnist, cifar10, cifar10-deep, cifar10-blind, text or text-large"""
    data: Path | None = None
    """class folders, an .npz, IDX files, CIFAR-10 batches or a text file"""
    host: str | None = None
    """grow your own model: FILE.py:FUNCTION, called as FUNCTION(num_classes=n)"""
    slots: tuple[str, ...] = ()
    """the modules that get a slot; without it, some are picked and printed"""
    epochs: Annotated[int, between(1, 10**5)] = 16
    """host epochs, and so decisions, in an episode"""
    rent: NotNegative = 2.0
    """points that each doubling of the parameters costs"""
    compute_rent: NotNegative | None = None
    """points that each doubling of the training FLOPs costs; None is 2 on the stream and the zoo, and 0 elsewhere"""
    seed: Natural = 1
    """seeds the controller and its training tasks"""
    exp_name: str | None = None
    """names the run folder; None takes the script's name"""
    run_dir: Path | None = None
    """the run folder; None makes a new one under runs/"""
    resume: str | None = None
    """a run folder to continue with its saved settings; or auto, which starts or continues --run-dir"""
    export: Path | None = None
    """save the grown model with the best validation score here, as a torch.export program"""
    num_envs: Annotated[int, between(1, 4096)] = 24
    """episodes that run side by side"""
    num_workers: Annotated[int, between(0, 1024)] | None = None
    """worker processes; None is one for each core, and 0 runs everything in the main process"""
    profile: bool = False
    """write a torch profiler trace of one update and one episode into the run folder"""
    training: HostTraining = field(default_factory=HostTraining)
    evaluation: Evaluation = field(default_factory=Evaluation)
    machine: Machine = field(default_factory=Machine)
    alerts: Suppress[Alerts] = field(default_factory=Alerts)
    lifecycle: Lifecycle = field(default_factory=Lifecycle)

    # A script lists its own flags here.
    budget_flags: ClassVar[tuple[str, ...]] = ("total_timesteps",)  # a resumed run may raise them
    free_flags: ClassVar[tuple[str, ...]] = ()  # a resumed run may change them
    incidental_flags: ClassVar[tuple[str, ...]] = ()  # they change no result
    input_flags: ClassVar[tuple[str, ...]] = ()  # files that must stay the same in a resumed run

    def make_task(self) -> Task | None:
        """Override it to train a task of your own, instead of the one that the flags name."""
        return None

    def make_prices(self) -> Prices:
        """Override it to score by a cost of your own."""
        usual = 2.0 if self.env_id in (ZOO, STREAM) else 0.0
        return Prices(self.rent, usual if self.compute_rent is None else self.compute_rent)

    def resolve(self, own: str = "") -> None:
        """Fill in the fields that depend on the environment."""

    def check(self) -> None:
        """Refuse impossible flags. A script extends this for its own."""
        check_numbers(self)
        self.resolve()
        self.machine.check()
        if self.resume == "auto" and self.run_dir is None:
            raise UserError("--resume auto needs --run-dir")
        if self.resume not in (None, "auto") and self.run_dir and self.run_dir.resolve() != Path(self.resume).resolve():
            raise UserError("--run-dir and --resume name different folders")
        name = self.exp_name
        if name is not None and not (
            name.isprintable() and 0 < len(name.encode()) <= 180 and not {"/", os.sep} & set(name)
        ):
            raise UserError(f"--exp-name {name!r} goes into a folder's name: up to 180 bytes of text, with no slash")
        if self.num_envs * self.epochs > MAX_STEPS_AT_ONCE:
            raise UserError(f"--num-envs times --epochs is over the limit of {MAX_STEPS_AT_ONCE:,} steps at once")
        if self.evaluation.eval_episodes == 0 and (self.export or self.evaluation.controls):
            raise UserError("--export and --controls need --eval-episodes above 0")
        check_writable("the cache, which ESPER_CACHE can move", cache_folder() / "twins" / "twin.json")
        check_writable("--export", self.export)
        check_writable("--run-dir", self.run_dir and self.run_dir / "args.json")


@dataclass(slots=True)
class StreamOrTask(Experiment):
    """The flags of a script that can also play the stream."""

    env_id: ByEnv[str] = None
    """stream, zoo, shapes, fashion-mnist, cifar10, cifar10-deep, cifar10-blind, text or text-large. None is the stream;
    or shapes, if the command names what the stream lacks, such as --host or --data"""
    num_envs: ByEnv[Annotated[int, between(1, 4096)]] = None
    """episodes that run side by side; None is 128 on the stream, and 24 elsewhere"""
    total_timesteps: ByEnv[Count] = None
    """steps to train for, or to draw a baseline's line for. An episode takes --epochs. None suits the environment"""

    def beyond_the_stream(self) -> Iterator[str]:
        """What the flags name that the stream lacks. A script extends this for its own."""
        usual = flatten(Experiment())
        ours = flatten(self)
        names = ("data", "host", "slots", "export", "controls", "checkpoint_seeds", *flatten(HostTraining()))
        yield from (flag(name) for name in (*names, *flatten(Lifecycle())) if ours[name] != usual[name])
        if self.num_workers:
            yield "--num-workers"
        if self.make_task() is not None:
            yield "a task of your own"
        if type(self.make_prices()) is not Prices:
            yield "prices of your own"

    def resolve(self, own: str = "") -> None:
        """`own` names anything else that the script brings, and the stream lacks."""
        if self.env_id in (None, STREAM):
            lacking = own or next(self.beyond_the_stream(), "")
            if lacking and self.env_id == STREAM:
                raise UserError(
                    f"--env-id stream cannot take {lacking}. That is for another environment, such as shapes"
                )
            self.env_id = "shapes" if lacking else STREAM
            if lacking and rank() == 0 and not (self.data or self.make_task()):
                print(f"The environment is shapes, since the stream cannot take {lacking}.")
        if self.num_envs is None:
            self.num_envs = 128 if self.env_id == STREAM else 24
        if self.total_timesteps is None:
            is_built_in = not (self.host or (self.data and self.env_id == "shapes") or self.make_task())
            self.total_timesteps = USUAL_TIMESTEPS.get(self.env_id, 30_720) if is_built_in else 30_720


def check_writable(name: str, file: Path | None) -> None:
    if file is None:
        return
    parent = next(folder for folder in file.absolute().parents if folder.exists())
    if file.is_dir() or not parent.is_dir() or not os.access(parent, os.W_OK):
        raise UserError(f"{name}: cannot write a file at {file}")


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def flatten(args: Any) -> dict[str, Any]:
    """Every flag by its own name, as JSON would give it back."""
    flat: dict[str, Any] = {}
    for item in fields(args):
        value = getattr(args, item.name)
        if is_dataclass(value):
            flat |= flatten(value)
        elif isinstance(value, tuple):
            flat[item.name] = [str(part) if isinstance(part, Path) else part for part in value]
        else:
            flat[item.name] = str(value) if isinstance(value, Path) else value
    return flat


def unflatten(defaults: T, flat: dict[str, Any]) -> T:
    """The reverse of `flatten`. Flags that `flat` lacks keep their defaults."""
    changes = {}
    for name, hint in get_type_hints(type(defaults)).items():
        convert = Path if Path in get_args(hint) else lambda part: part
        if is_dataclass(getattr(defaults, name)):
            changes[name] = unflatten(getattr(defaults, name), flat)
        elif isinstance(flat.get(name), list):
            changes[name] = tuple(map(convert, flat[name]))
        elif name in flat:
            changes[name] = None if flat[name] is None else convert(flat[name])
    return replace(defaults, **changes)  # type: ignore[type-var]


def range_in(hint: Any) -> Range | None:
    return hint if isinstance(hint, Range) else next(filter(None, map(range_in, get_args(hint))), None)


def check_numbers(args: Any) -> None:
    """Only flags that declare a `Range` are checked."""
    for name, hint in get_type_hints(type(args), include_extras=True).items():
        value = getattr(args, name)
        if is_dataclass(value):
            check_numbers(value)
            continue
        allowed = range_in(hint)
        for number in value if isinstance(value, tuple) else (value,):
            if allowed and number is not None and not (allowed.low <= number <= allowed.high and abs(number) < 2**63):
                wanted = "below 2**63" if 2**63 <= number < math.inf else f"a finite number, {allowed.wording}"
                raise UserError(f"{flag(name)} must be {wanted}; got {number}")
