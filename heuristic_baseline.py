"""The hand-written controllers that a learned one must beat, tuned to be as strong as they can.

python heuristic_baseline.py

python heuristic_baseline.py --env-id zoo --policy lookup --tune-episodes 4000

python heuristic_baseline.py --policy schedule --plan 0:block1:cnn.norm:linear 1:block2:cnn.conv_light:linear
"""

# The stream has `StreamHeuristic` and `StreamPlan`.
# Elsewhere, seeds that are faded in have `Heuristic`, `Schedule` and `Lookup`. Those that start as the identity have
# `Recipes`. After them comes what the harness's tuners may try for each, and then the flags.

import functools
import itertools
import json
import math
import random
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import fmean
from types import MappingProxyType
from typing import Annotated, Any, Literal, NamedTuple, get_args, get_type_hints

import torch
from torch import Tensor

from esper_core import BLENDS, WAIT, Action, Op, Place, State, UserError
from esper_harness.base import read_json, write_atomic
from esper_harness.controllers import Everywhere, Obs, Params, Policy, Spec, germinate, tend
from esper_harness.episodes import Pool
from esper_harness.episodes.stream import Stream
from esper_harness.growth import IDENTITY_BLUEPRINTS, SEED_SETS, group_contribution, rent_of_keeping
from esper_harness.runs import (
    Recording,
    Run,
    cli,
    evaluate,
    evaluate_on_stream,
    experiment,
    read_record,
    read_rows,
    record,
    stream_experiment,
)
from esper_harness.runs.tuning import Numbers, RaceTuner, RecipeTuner, Space, evolve
from esper_harness.tasks import ZOO_KINDS, Natural, NotNegative, Share, StreamOrTask, between

# ----------------------------------------------------------------------------------------------------------- the stream

# Each table weighs features of the observation. An action is taken where its weighted sum is above 0.
STREAM_RULES = MappingProxyType(
    {
        # How much the model needs a seed: when the accuracy is low, or has dropped.
        "need": dict(
            one=6.43,
            accuracy=-7.32,
            accuracy_change=-3.97,
            earlier_accuracy_change=0.84,
            accuracy_since_start=3.3,
            loss_change=-1.29,
            loss_since_start=2.98,
            loss_over_training=-0.88,
            host_trains=-0.28,
            rent=0.11,
            progress=-2.34,
            end=-2.61,
            live_seeds=0.09,
        ),
        # What each blueprint makes of that need, in each block; and what a planting has to overcome.
        "block1": dict(linear_2=2.21, linear_6=7.46, relu_2=1.36, relu_6=3.67, relu_16=9.91),
        "block2": dict(linear_2=-0.23, linear_6=4.75, relu_2=0.28, relu_6=2.78, relu_16=1.31),
        "block3": dict(linear_2=3.68, linear_6=6.95, relu_2=1.98, relu_6=4.14, relu_16=4.97),
        "plant": dict(
            one=-1.11, offer_rent=-3.97, offer_size=-0.53, rent_if_training=-0.97, progress=-1.2, depth=2.79, rent=0.75
        ),
        # A seed that does not earn its rent goes.
        "cull": dict(
            one=-2.31,
            rent_of_keeping=4.14,
            loss_contribution=-6.1,
            contribution=-4.75,
            age=-0.31,
            accuracy=0.43,
            accuracy_change=-0.55,
            loss_since_start=0.46,
            loss_over_training=-0.61,
            host_trains=1.61,
            progress=-0.52,
            seed_size=-0.61,
            depth=-0.09,
            live_seeds=-0.25,
            loss_change=0.18,
            accuracy_since_start=0.82,
            end=-1.01,
        ),
        # One that has settled stops learning, which saves FLOPs.
        "fossilize": dict(
            one=-5.15,
            age=-1.65,
            progress=-0.18,
            end=-0.35,
            accuracy=0.08,
            loss_contribution=-2.39,
            loss_change=-1.33,
            loss_over_training=-1.52,
            rent_of_keeping=-2.98,
            host_trains=0.25,
            depth=0.4,
        ),
    }
)
# For each block: how much it wants each blueprint, if any is above 0; and from when, and until when, its seed learns.
STREAM_PLAN = MappingProxyType(
    {
        "block1": dict(
            linear_2=-0.3, linear_6=-0.27, relu_2=-0.59, relu_6=-0.76, relu_16=1.56, planted=-1.81, fossilized=6.0
        ),
        "block2": dict(
            linear_2=0.98, linear_6=-0.78, relu_2=-1.68, relu_6=-0.28, relu_16=-2.24, planted=0.0, fossilized=4.9
        ),
        "block3": dict(
            linear_2=-0.04, linear_6=2.64, relu_2=-0.02, relu_6=-0.5, relu_16=-0.95, planted=-0.98, fossilized=5.1
        ),
    }
)
BLOCKS = tuple(STREAM_PLAN)
EPOCHS_IN_A_UNIT = 4  # of the plan's times, so that the tuner's steps suit all its numbers


class StreamPolicy:
    """It takes the legal action of the highest value, where waiting has 0. The numbers are `table/name`."""

    def __init__(self, numbers: Numbers) -> None:
        self.numbers = {name: torch.as_tensor(value).reshape(-1, 1, 1) for name, value in numbers.items()}

    def values(self, seen: dict[str, Tensor], spec: Spec) -> dict[Op, Tensor]:
        """For each op. They and the features broadcast to [envs, slots, blueprints]."""
        return {}

    def by_blueprint(self, spec: Spec) -> Tensor:
        """[envs, slots, blueprints], from the blocks' tables."""
        names = [name.partition(".")[2] for name in spec.blueprints]
        return torch.cat([torch.cat([self.numbers[f"{block}/{name}"] for name in names], 2) for block in BLOCKS], 1)

    def choose(self, obs: Obs, spec: Spec, memory: Any) -> tuple[Tensor, Any]:
        parts = obs.scalars[:, None, None], obs.slots[:, :, None], obs.options
        seen = {name: x[..., i] for x, names in zip(parts, spec.features, strict=True) for i, name in enumerate(names)}
        values = torch.full(obs.legal.shape, -math.inf)
        values[:, Op.WAIT] = 0.0
        for op, value in self.values(seen | {"epoch": torch.tensor(memory or 0)}, spec).items():
            values[:, op] = value[..., None]
        best = values.masked_fill(~obs.legal, -math.inf).flatten(1).argmax(1)
        return torch.stack(torch.unravel_index(best, values.shape[1:]), 1), (memory or 0) + 1


class StreamHeuristic(StreamPolicy):
    """It reacts to what PPO sees: it plants after a fall, more for a deeper one, and culls what does not earn."""

    def values(self, seen: dict[str, Tensor], spec: Spec) -> dict[Op, Tensor]:
        seen = seen | {
            "one": torch.ones(()),
            "end": seen["progress"] ** 8,
            "live_seeds": (seen["occupied"] - seen["fossil"]).sum(1, keepdim=True),
            "rent_if_training": seen["offer_rent"] * seen["host_trains"],
        }

        def weighed(table: str) -> Any:
            return sum(self.numbers[f"{table}/{name}"] * seen[name] for name in STREAM_RULES[table])

        gain = weighed("need").clamp(min=0) * self.by_blueprint(spec)
        return {Op.GERMINATE: gain + weighed("plant"), Op.CULL: weighed("cull"), Op.FOSSILIZE: weighed("fossilize")}


class StreamPlan(StreamPolicy):
    """The same actions whatever happens."""

    def values(self, seen: dict[str, Tensor], spec: Spec) -> dict[Op, Tensor]:
        def epochs_past(event: str) -> Tensor:
            due = torch.cat([self.numbers[f"{block}/{event}"] for block in BLOCKS], 1)
            return seen["epoch"] - EPOCHS_IN_A_UNIT * due

        wants = self.by_blueprint(spec)
        return {Op.GERMINATE: wants.where(epochs_past("planted") >= 0, -1.0), Op.FOSSILIZE: epochs_past("fossilized")}


class StreamRandom:
    """A random op among the legal ones, then a random action with that op."""

    def __init__(self, seed: int) -> None:
        self.generator = torch.Generator().manual_seed(seed)

    def choose(self, obs: Obs, spec: Spec, memory: Any) -> tuple[Tensor, Any]:
        odds = obs.legal / obs.legal.sum((2, 3, 4), keepdim=True).clamp(min=1)
        drawn = torch.multinomial(odds.flatten(1), 1, generator=self.generator)[:, 0]
        return torch.stack(torch.unravel_index(drawn, odds.shape[1:]), 1), None


# --------------------------------------------------------------------------------------------- the other environments


@dataclass(frozen=True, slots=True)
class Thresholds:
    """The heuristic's rules. The tuner starts from these values, and may move every one."""

    first_epoch: Natural = 0
    """plant nothing before this epoch"""
    wait_for_stabilisation: bool = True
    """plant nothing until the validation loss has stopped falling fast"""
    plateau_epochs: Natural = 1
    """plant only after this many epochs without a gain; 0 plants at once"""
    min_epochs_left: Natural = 4
    """plant nothing this close to the end"""
    max_seeds: Natural = 2
    """seeds in the model at one time, fossils included"""
    max_rent: NotNegative = 4.0
    """points of rent that one seed may cost"""
    max_failure_penalty: NotNegative = 0.5
    """pass over a blueprint whose recent culls weigh more than this"""
    scale_limit: NotNegative = 0.7
    """a block that raises the activations' scale by this many decades, or cuts it by twice that, is badly scaled"""
    offset_limit: NotNegative = 4.0
    """so is one whose mean is more than this many standard deviations from 0"""
    for_bad_scale: str = "norm"
    """the blueprint for a badly scaled place, or none; likewise the next three"""
    for_blind: str = "auto"
    """for a block that cannot see its neighbours (auto: conv_light, or attention in a transformer)"""
    for_unnormalised: str = "norm"
    """for a block with no normalisation"""
    for_other: str = "auto"
    """for any other place (auto: bottleneck, or mlp_small in a transformer)"""
    deepest_first: bool = False
    """among places with the same need, prefer the last"""
    blend: Literal["linear", "sigmoid", "gated"] = "linear"
    """how seeds are faded in"""
    cull_loss_points: NotNegative = 1.0
    """cull a seed whose contribution is further below 0 than this"""
    cull_ransomware: bool = True
    """cull a seed that shows the ransomware signature"""


def is_blind(place: Place) -> bool:
    return place.kernel_size == 1 and place.spatial_size > 1


def scale_fault(state: State, index: int, scale_limit: float, offset_limit: float) -> str | None:
    place = state.places[index]
    if abs(place.offset) > offset_limit:
        return "offset"
    if index and abs(state.places[index - 1].offset) > offset_limit:  # its gain comes from its input's mean
        return None
    if place.log_gain < -2 * scale_limit:  # twice as far, because an ordinary block shrinks its input too
        return "faint"
    # The block after a faint one is mostly its own bias, so its gain is large and its scale is not.
    return "loud" if place.log_gain > scale_limit and place.log_scale > -scale_limit / 2 else None


NEEDS = ("for_bad_scale", "for_blind", "for_unnormalised", "for_other")  # the most urgent first


class Heuristic(Policy):
    """Plant at a plateau what suits the neediest place; cull what hurts; fossilize at G5."""

    def __init__(self, params: Thresholds | Params | None = None) -> None:
        super().__init__(params if isinstance(params, dict) else asdict(params or Thresholds()))

    def decide(self, state: State, memory: dict[str, Any]) -> Action:
        if chores := tend(state, self["cull_loss_points"], self["cull_ransomware"]):
            return chores[0]
        ready = state.epoch >= self["first_epoch"] and state.plateau_epochs >= self["plateau_epochs"]
        ready &= state.stabilised or not self["wait_for_stabilisation"]
        room = sum(slot.blueprint is not None for slot in state.slots) < self["max_seeds"]
        if not (ready and room and state.epochs - state.epoch >= self["min_epochs_left"]):
            return WAIT
        slots = sorted(range(len(state.slots)), reverse=self["deepest_first"])
        needs = {slot: self.need(state, slot) for slot in slots}
        for slot in sorted(slots, key=lambda slot: NEEDS.index(needs[slot])):
            if action := self.remedy(state, slot, needs[slot]):
                return action.because(f"the rule {needs[slot]}, after a plateau of {state.plateau_epochs} epochs")
        return WAIT

    def need(self, state: State, slot: int) -> str:
        if scale_fault(state, slot, self["scale_limit"], self["offset_limit"]):
            return "for_bad_scale"
        if is_blind(state.places[slot]):
            return "for_blind"
        return "for_other" if state.places[slot].normalised else "for_unnormalised"

    def remedy(self, state: State, slot: int, need: str) -> Action | None:
        """The blueprint for this need; failing that, the dearest of the same kind that is affordable."""
        name = self[need]
        family = state.places[slot].family
        if name == "auto":
            sight, capacity = ("conv_light", "bottleneck") if family == "cnn" else ("attention", "mlp_small")
            name = sight if need == "for_blind" else capacity
        wanted = next((b for b in state.blueprints if b.name == f"{family}.{name}"), None)
        others = [b for b in state.blueprints if wanted and b.kind == wanted.kind]
        for blueprint in sorted(others, key=lambda b: (b is not wanted, -b.rent_points[slot])):
            fits = blueprint.rent_points[slot] <= self["max_rent"]
            if fits and blueprint.failure_penalty <= self["max_failure_penalty"]:
                if action := germinate(state, slot, blueprint.name, self["blend"]):
                    return action
        return None


class Planting(NamedTuple):
    epoch: int
    slot: int
    blueprint: str
    blend: str
    why: str


class Schedule(Policy):
    """An open-loop plan: `params[slot]` is (epoch, blueprint, blend) or None. Proven seeds are kept."""

    def plan(self, state: State) -> list[Planting]:
        names = [place.name for place in state.places]
        plan = []
        for key in self.params:  # a slot's second entry has a key such as "block1#2"
            if entry := self[key]:
                epoch, blueprint, blend = entry
                slot = names.index(key.partition("#")[0])
                plan.append(Planting(epoch, slot, blueprint, blend, f"the plan has it from epoch {epoch}"))
        return sorted(plan)

    def decide(self, state: State, memory: dict[str, Any]) -> Action:
        if "plan" not in memory:
            memory["plan"] = self.plan(state)
        for due in memory["plan"]:  # one that is due but blocked stays due
            if due.epoch <= state.epoch and (action := germinate(state, due.slot, due.blueprint, due.blend)):
                memory["plan"].remove(due)
                return action.because(due.why)
        return next(iter(tend(state, math.inf, False)), WAIT)


# Most urgent first: only one seed can be planted in an epoch, and a badly scaled block soon kills its neighbours.
BADLY_SCALED = ("offset", "blind_offset", "faint", "blind_faint", "loud", "blind_loud")
PLACE_KINDS = (*BADLY_SCALED, "blind", "blind_unnormalised", "thin", "unnormalised", "sound")


class Lookup(Schedule):
    """A plan for each host, looked up from its places as they are before training: `params["slot/kind"]`."""

    def plan(self, state: State) -> list[Planting]:
        kinds = [self.kind(state, slot) for slot in range(len(state.places))]
        plan = []
        for slot in sorted(range(len(kinds)), key=lambda slot: PLACE_KINDS.index(kinds[slot])):
            cell = f"{state.places[slot].name}/{kinds[slot]}"
            if entry := self[cell]:
                epoch, blueprint, blend = entry
                plan.append(Planting(epoch, slot, blueprint, blend, f"the table's cell {cell}"))
        return sorted(plan, key=lambda planting: planting.epoch)

    @staticmethod
    def kind(state: State, index: int) -> str:
        place = state.places[index]
        limits = Thresholds()
        if fault := scale_fault(state, index, limits.scale_limit, limits.offset_limit):
            return f"blind_{fault}" if is_blind(place) else fault
        if is_blind(place):
            return "blind" if place.normalised else "blind_unnormalised"
        if place.family == "cnn":  # widths usually start at 8 and grow
            thin = place.width <= (state.places[index - 1].width if index else 4)
        else:  # attention and a full MLP have 12 squared widths
            thin = place.block_params < 8 * place.width**2
        return "thin" if thin else "sound" if place.normalised else "unnormalised"


# Where a recipe can plant, among a host's slots.
PLACES: Mapping[str, Callable[[int], range]] = MappingProxyType(
    {
        "first": lambda slots: range(1),
        "last": lambda slots: range(slots - 1, slots),
        "late": lambda slots: range(slots // 2, slots),
        "rest": lambda slots: range(1, slots),
        "all": lambda slots: range(slots),
    }
)
# A recipe's rules, with the values that the tuner tries. A rule that a recipe leaves out does nothing.
RECIPE_RULES = MappingProxyType(
    {
        "first_epoch": (1, 2),  # watch for this many epochs before planting
        "max_rent": (1, 2, 4, 8),  # pass over a seed that would cost more points
        "max_rent_share": (0.05, 0.1, 0.2, 0.4),  # or more than this share of the points that are missing to 100
        "max_overfitting": (1.1, 1.3),  # plant nothing while the validation loss is this many times the training loss
        "trial_epochs": (2, 4, 7),  # at this age a seed is judged by the next two rules, and culled or kept
        "min_contribution": (0.5, 1, 2, 4),  # over the rent of keeping it
        "min_bend": (-4, -1, 1),  # likewise: how far the metric has risen above its earlier trend
        "repeat_above": (3, 10),  # a kept seed that contributes this many times its rent is planted once more
    }
)


def parse_recipe(recipe: str) -> tuple[list[tuple[str, str]], dict[str, float]]:
    """Words such as `first:conv` are its plantings, in order, and words such as `max_rent=2` are its rules."""
    plantings = []
    rules = {}
    for word in recipe.split():
        (where, _, blueprint), (rule, _, value) = word.partition(":"), word.partition("=")
        if where in PLACES and f"identity.{blueprint.removesuffix('_onward')}" in IDENTITY_BLUEPRINTS:
            plantings.append((where, f"identity.{blueprint}"))
        elif rule in RECIPE_RULES and value.removeprefix("-").replace(".", "", 1).isdecimal():
            rules[rule] = float(value)
        else:
            raise UserError(
                f"{word!r} is neither PLACE:BLUEPRINT, with a place from {list(PLACES)} and an identity blueprint, "
                f"nor RULE=NUMBER, with a rule from {list(RECIPE_RULES)}"
            )
    return plantings, rules


def in_slots(plantings: list[tuple[str, str]], state: State) -> list[tuple[int, str]]:
    return [(slot, name) for where, name in plantings for slot in PLACES[where](len(state.slots))]


def rent_of(state: State, slot: int, blueprint: str) -> float:
    return next(b.rent_points[slot] for b in state.blueprints if b.name == blueprint)


class Recipes(Policy):
    """For the identity seeds: `params[kind]` is the recipe for a kind of host, and `params["other"]` for any other.

    With no rules a recipe is an open-loop plan. With rules it plants, watches the curve, and keeps or culls.
    """

    def decide(self, state: State, memory: dict[str, Any]) -> Action:
        if "due" not in memory:
            kind = memory["kind"] if memory.get("kind") in self.params else "other"
            plantings, memory["rules"] = parse_recipe(self.params[kind])
            if missing := {name for _, name in plantings} - {blueprint.name for blueprint in state.blueprints}:
                raise UserError(f"a recipe plants {min(missing)}, which is not among this task's blueprints")
            memory["due"] = in_slots(plantings, state)
        return self.plant(state, memory["due"], memory["rules"]) or self.judge(state, memory["due"], memory["rules"])

    def plant(self, state: State, due: list[tuple[int, str]], rules: dict[str, float]) -> Action | None:
        if state.epoch < rules.get("first_epoch", 0):
            return None
        if "max_overfitting" in rules and state.val_loss > rules["max_overfitting"] * state.train_loss:
            due.clear()
        limit = rules.get("max_rent", math.inf)
        if "max_rent_share" in rules:
            limit = min(limit, rules["max_rent_share"] * (100 - state.val_accuracy))
        while due:
            slot, blueprint = due.pop(0)
            if (action := germinate(state, slot, blueprint, "linear")) and rent_of(state, slot, blueprint) <= limit:
                return action.because("the recipe has it")
        return None

    def judge(self, state: State, due: list[tuple[int, str]], rules: dict[str, float]) -> Action:
        for i, slot in enumerate(state.slots):
            if Action(Op.CULL, i) not in state.legal or slot.age < rules.get("trial_epochs", 0):
                continue
            rent = max(rent_of_keeping(state, i), 1e-6)
            contribution = group_contribution(state, i)
            bend = state.bends[i][0]
            why = f"it contributes {contribution:+.2f} and bent the curve by {bend:+.2f}, for a rent of {rent:.2f}"
            too_little = contribution < rules.get("min_contribution", -math.inf) * rent
            if too_little or (slot.age < state.epoch and bend < rules.get("min_bend", -math.inf) * rent):
                return Action(Op.CULL, i).because(why)
            if Action(Op.FOSSILIZE, i) in state.legal:
                free = [j for j in range(len(state.slots)) if germinate(state, j, slot.blueprint or "", "linear")]
                if free and contribution > rules.get("repeat_above", math.inf) * rent:
                    due.append((min(free, key=lambda j: abs(j - i)), slot.blueprint or ""))
                return Action(Op.FOSSILIZE, i).because(why)
        return WAIT


class Player(Policy):
    """Plays a policy, and tells it each host's kind, which no learned controller sees.

    In a share of steps it explores: a random op among the legal ones, then a random action with that op.
    """

    def __init__(self, policy: Policy, share: float, seed: int, pool: Pool) -> None:
        super().__init__(policy.params)
        self.policy = policy
        self.share = share
        self.seed = seed
        self.episodes = lambda: pool.episodes  # a pool cannot be copied

    def act(self, states: Sequence[State], memory: Any) -> tuple[list[Action], Any]:
        return super().act(states, memory or [{"kind": episode.kind} for episode in self.episodes()])

    def decide(self, state: State, memory: dict[str, Any]) -> Action:
        if "rng" not in memory:  # a stream for each episode, whatever other tasks are played beside it
            memory["rng"] = random.Random(f"{self.seed} {state.start_loss:.4f}")
        rng = memory["rng"]
        if rng.random() >= self.share:
            return self.policy.decide(state, memory)
        op = rng.choice(sorted({action.op for action in state.legal}))
        return rng.choice([action for action in state.legal if action.op == op]).because("a random choice")


# ------------------------------------------------------------------------------------------------------ search spaces


def remedies(state: State) -> list[str]:
    return ["none", *sorted({blueprint.name.partition(".")[2] for blueprint in state.blueprints})]


def threshold_problem(key: str, value: Any, state: State) -> str | None:
    """What this threshold must be, if it is not that."""
    kind = get_type_hints(Thresholds)[key]
    if kind is bool:
        return None if isinstance(value, bool) else "true or false, without quotes"
    if kind in (int, float):
        fits = type(value) in (int, kind) and 0 <= value < math.inf
        return None if fits else f"a {'whole ' * (kind is int)}number of 0 or more, without quotes"
    choices = get_args(kind) or ["auto", *remedies(state)]
    return None if value in choices else f"one of {', '.join(choices)}"


def entry_problem(key: str, entry: Any, state: State) -> str | None:
    """The same for an entry of a schedule or a table. An epoch beyond the last is a plan for longer episodes."""
    names = blueprints_at(state, key)
    match entry:
        case None:
            return None
        case [int(epoch), name, blend] if type(epoch) is int and epoch >= 0 and name in names and blend in BLENDS:
            return None
    return f"null, or [epoch, blueprint, blend] with a whole epoch, one of {names} and one of {list(BLENDS)}"


def recipe_problem(key: str, recipe: Any) -> str | None:
    if not isinstance(recipe, str):
        return f'a recipe in quotes, such as "{USUAL_PLAN}"'
    try:
        parse_recipe(recipe)
    except UserError as error:
        return f"a recipe ({error})"
    return None


def number_problem(key: str, value: Any) -> str | None:
    return None if type(value) in (int, float) and math.isfinite(value) else "a finite number"


def heuristic_space(state: State, thresholds: Thresholds) -> Space:
    names = remedies(state)
    choices: dict[str, Sequence[Any]] = {
        "first_epoch": (0, 1, 2, 4),
        "plateau_epochs": (0, 1, 2, 3),
        "min_epochs_left": sorted({0, 4, state.epochs // 2, max(0, state.epochs - 4), max(0, state.epochs - 2)}),
        "max_seeds": range(1, len(state.slots) + 1),
        "max_rent": (0.5, 1.0, 2.0, 3.0, 4.0, 8.0),
        "max_failure_penalty": (0.0, 0.5, 10.0),
        "scale_limit": (0.5, 0.7, 0.9, 1.2),
        "offset_limit": (2.0, 4.0, 8.0),
        "blend": BLENDS,
        "cull_loss_points": (0.0, 1.0, 3.0, 100.0),
    }
    given = asdict(thresholds)
    for key, value in given.items():
        if allowed := threshold_problem(key, value, state):
            raise UserError(f"--{key.replace('_', '-')} must be {allowed}, not {value!r}")
        choices.setdefault(key, (True, False) if isinstance(value, bool) else names)
    at_once = given | {"wait_for_stabilisation": False, "plateau_epochs": 0, "min_epochs_left": state.epochs // 2}
    variants = itertools.product((2, 3), ("auto", "none"), (1.0, 100.0))
    starts = [at_once | {"max_seeds": n, "for_other": other, "cull_loss_points": loss} for n, other, loss in variants]
    return Space(Heuristic, [given, *starts], lambda rng, key, _: rng.choice(choices[key]))


def blueprints_at(state: State, key: str) -> list[str]:
    """For a key of a schedule or a table: those of its place's family, and any other that the place offers."""
    slot = key.partition("#")[0].rsplit("/", 1)[0]
    index = [place.name for place in state.places].index(slot)
    offered = {action.blueprint for action in state.legal if action.op == Op.GERMINATE and action.slot == index}
    family = state.places[index].family + "."
    return [b.name for number, b in enumerate(state.blueprints) if number in offered or b.name.startswith(family)]


def vary_entry(state: State) -> Callable[[random.Random, str, Any], Any]:
    """Change one part of an (epoch, blueprint, blend), or drop it. Early epochs are tried most."""

    def vary(rng: random.Random, key: str, entry: Any) -> Any:
        blueprint = rng.choice(blueprints_at(state, key))
        if entry is None:
            return 0, blueprint, "linear"
        old_epoch, old_blueprint, old_blend = entry
        epoch = min(state.epochs - 1, int(rng.expovariate(0.5)))
        options = [
            (old_epoch, blueprint, old_blend),
            (epoch, old_blueprint, old_blend),
            (old_epoch, old_blueprint, rng.choice(BLENDS)),
            None,
        ]
        return rng.choices(options, weights=(5, 1.5, 1.5, 2))[0]

    return vary


def usual_entries(state: State, place: Place) -> list[Any]:
    """Nothing, a normalisation, and what gives a blind block sight, each at once."""
    names = ("norm", "conv_light" if place.family == "cnn" else "attention")
    offered = [b.name for b in state.blueprints]
    return [None, *((0, f"{place.family}.{n}", "linear") if f"{place.family}.{n}" in offered else None for n in names)]


def schedule_space(state: State, given: Params | None) -> Space:
    names = [place.name for place in state.places]
    plans = itertools.product(*(usual_entries(state, place) for place in state.places[:3]))
    starts = [dict.fromkeys(names) | dict(zip(names, plan, strict=False)) for plan in plans]
    usual = dict.fromkeys(names) | {p.name: usual_entries(state, p)[2 - i] for i, p in enumerate(state.places[:2])}
    return Space(Schedule, [usual if given is None else dict.fromkeys(names) | given, *starts], vary_entry(state))


def lookup_space(state: State) -> Space:
    def table(sight_until: int, cheap_sight: bool, norm_elsewhere: bool, sight_mends_scale: bool) -> Params:
        cells: Params = {}
        for i, place in enumerate(state.places):
            _, norm, sight = usual_entries(state, place)
            if cheap_sight and place.family == "cnn" and "cnn.depthwise" in (b.name for b in state.blueprints):
                sight = 0, "cnn.depthwise", "linear"
            remedies = dict.fromkeys(PLACE_KINDS, norm if norm_elsewhere else None)
            remedies |= dict.fromkeys((*BADLY_SCALED, "unnormalised", "blind_unnormalised"), norm)
            blind = ("blind", "blind_unnormalised", *(("blind_faint", "blind_loud") if sight_mends_scale else ()))
            remedies |= dict.fromkeys(blind, sight) if i < sight_until else {}
            cells |= {f"{place.name}/{kind}": remedy for kind, remedy in remedies.items()}
        return cells

    choices = itertools.product((2, 3), (False, True), (False, True), (False, True))
    return Space(Lookup, [table(*choice) for choice in choices], vary_entry(state))


def parse_plan(entries: Sequence[str], state: State) -> Params:
    params: Params = {}
    slots = [place.name for place in state.places]
    blueprints = [b.name for b in state.blueprints]
    for entry in entries:
        epoch, slot, blueprint, blend, *rest = [*entry.split(":"), "", "", ""]
        known = slot in slots and blueprint in blueprints and blend in BLENDS and not any(rest)
        if not (known and epoch.isdecimal() and int(epoch) < state.epochs):
            raise UserError(
                f"--plan: {entry!r} is not EPOCH:SLOT:BLUEPRINT:BLEND, with an epoch below {state.epochs}, "
                f"a slot from {slots}, a blueprint from {blueprints} and a blend from {list(BLENDS)}"
            )
        params[f"{slot}#{len(params)}" if slot in params else slot] = int(epoch), blueprint, blend
    return params


RULE_SETS = 150  # that the tuner tries beside each kind's best plan
USUAL_PLAN = "first:bypass_low_rank_conv last:bypass_low_rank"
USUAL_RULES = "max_rent=2 trial_epochs=4 min_contribution=1"


def all_plans() -> list[str]:
    """One blueprint in some places, in turn or together; or one in the first slot and another in the last."""
    names = [name.removeprefix("identity.") for name in IDENTITY_BLUEPRINTS]
    openers = [name for name in names if name.startswith("bypass") or name == "conv"]
    pairs = [f"first:{a} last:{b}" for a in openers for b in names if a != b]
    together = [f"{where}:{name}_onward" for where in ("late", "rest", "all") for name in names]
    return [f"{where}:{name}" for where in PLACES for name in names] + together + pairs


def is_offered(plan: str, state: State) -> bool:
    """Whether each of its words can plant somewhere."""
    words = (in_slots([planting], state) for planting in parse_recipe(plan)[0])
    return all(any(germinate(state, slot, name, "linear") for slot, name in word) for word in words)


def offered_plans(states: Sequence[State]) -> dict[str, float]:
    """The plans that suit some of these hosts, with their mean rent."""
    plans = [plan for plan in all_plans() if any(is_offered(plan, state) for state in states)]
    return {plan: fmean(plan_rent(plan, state) for state in states) for plan in plans}


def rule_sets(rng: random.Random) -> list[str]:
    def some_rules() -> str:
        chosen = [rule for rule in RECIPE_RULES if rng.random() < 0.4]
        return " ".join(f"{rule}={rng.choice(RECIPE_RULES[rule])}" for rule in chosen)

    return ["", *(some_rules() for _ in range(RULE_SETS))]


def plan_rent(recipe: str, state: State) -> float:
    total = 0.0
    for where, name in parse_recipe(recipe)[0]:
        rents = [rent_of(state, slot, name) for slot in PLACES[where](len(state.slots))]
        total += max(rents) if name.endswith("_onward") else sum(rents)  # the first such offer fills the others' slots
    return total


# ----------------------------------------------------------------------------------------------- from flags to a policy

PARAMS_VERSION = 1  # of params.json
UNTUNABLE = ("everywhere", "random", "none")
MIN_TUNE_EPISODES, MAX_RECIPE_EPISODES = 48, 12_000  # the recipes' tuner keeps a matrix of all pairs of episodes


@dataclass(slots=True)
class Args(StreamOrTask):
    __doc__ = __doc__

    policy: Literal["heuristic", "lookup", "schedule", "everywhere", "random", "none"] = "heuristic"
    """rules; a table of plans; one plan; --blueprint in every slot; any legal action; the twin"""
    tune_episodes: Annotated[int, between(0, 10**6)] = 0
    """tune the heuristic, lookup or schedule on this many training episodes first"""
    params_from: Path | None = None
    """take the policy's parameters from this tuned run's folder"""
    plan: tuple[str, ...] = ()
    """the schedule, as EPOCH:SLOT:BLUEPRINT:BLEND entries"""
    plan_from: Path | None = None
    """take the schedule from this run folder: the commonest plan in its eval.csv"""
    explore: Share = 0.0
    """the share of steps that take a random legal action instead, in the recording and in the evaluation"""
    blueprint: str = "identity.adapter"
    """what --policy everywhere plants"""
    at_once: bool = False
    """it plants that identity blueprint in all slots together, after one epoch"""
    thresholds: Thresholds = field(default_factory=Thresholds)
    recorder: Recording = field(default_factory=Recording)

    budget_flags = ("tune_episodes", "total_timesteps")  # a resumed run may raise them

    def beyond_the_stream(self) -> Iterator[str]:
        yield from StreamOrTask.beyond_the_stream(self)
        named = {
            f"--policy {self.policy}": self.policy in ("lookup", "everywhere"),
            "--plan": self.plan or self.plan_from,
            "--explore": self.explore,
            "--record": self.recorder.record,
            "the thresholds' flags": self.thresholds != Thresholds(),
        }
        yield from (name for name, given in named.items() if given)
        if self.params_from and self.policy not in UNTUNABLE:
            if not saved_params(self.params_from, self.policy)[1].keys() & usual_numbers(self.policy):
                yield f"the parameters in {self.params_from}"

    def check(self) -> None:
        StreamOrTask.check(self)
        self.recorder.check(self)
        if (self.tune_episodes or self.params_from) and self.policy in UNTUNABLE:
            raise UserError(f"--tune-episodes and --params-from: --policy {self.policy} has no parameters")
        if 0 < self.tune_episodes < MIN_TUNE_EPISODES:
            raise UserError(f"--tune-episodes must be 0, or at least {MIN_TUNE_EPISODES}")
        if self.env_id == "zoo" and self.policy == "schedule":
            raise UserError("--policy schedule names slots, which differ between the zoo's hosts; use --policy lookup")
        if (self.plan or self.plan_from) and self.policy != "schedule":
            raise UserError("--plan and --plan-from need --policy schedule")
        if sum(map(bool, (self.plan, self.plan_from, self.params_from))) > 1:
            raise UserError("pass only one of --plan, --plan-from and --params-from")
        if self.thresholds != Thresholds() and (self.policy != "heuristic" or self.params_from):
            raise UserError("the heuristic's thresholds need --policy heuristic, and no --params-from")


def saved_params(folder: Path, policy: str) -> tuple[Path, Params]:
    file = folder / "params.json"
    if not file.is_file():
        raise UserError(f"--params-from: there is no {file}")
    saved = read_json(file, PARAMS_VERSION)
    if not ("policy" in saved and isinstance(saved.get("params"), dict)):
        raise UserError(f"--params-from: {file} is damaged: it needs a policy and its params")
    if saved["policy"] != policy:
        raise UserError(f"--params-from: {file} is for --policy {saved['policy']}, not {policy}")
    if stray := saved.keys() - {"format_version", "policy", "params"}:
        raise UserError(f"--params-from: {file} has {min(stray)!r} outside its params, where it would be ignored")
    return file, saved["params"]


def with_saved(args: Args, usual: Params, keys: Collection[str], problem: Callable[[str, Any], str | None]) -> Params:
    """`usual`, with those of --params-from in their place. Without `keys`, they may have any."""
    if not args.params_from:
        return usual
    file, params = saved_params(args.params_from, args.policy)
    for key, value in params.items():
        name = key.partition("#")[0] if args.policy == "schedule" and args.env_id != "stream" else key
        if keys and name not in keys:
            raise UserError(f"--params-from: {file} has the unknown key {key!r}. The keys here are: {', '.join(keys)}")
        if allowed := problem(key, value):
            raise UserError(f"--params-from: in {file}, {key} must be {allowed}, not {json.dumps(value)}")
    return usual | {key: tuple(value) if isinstance(value, list) else value for key, value in params.items()}


def uses_recipes(args: Args, state: State) -> bool:
    return args.policy != "schedule" and SEED_SETS[state.seed_set].joins_at_once


def given_recipes(args: Args) -> Params:
    if args.thresholds != Thresholds():
        raise UserError("the heuristic's thresholds are for BLUEPRINTS; the identity seeds' rules are in a recipe")
    if args.tune_episodes > MAX_RECIPE_EPISODES:
        raise UserError(f"--tune-episodes is over the limit of {MAX_RECIPE_EPISODES:,} for the identity seeds")
    usual = {"other": USUAL_PLAN if args.policy == "lookup" else f"{USUAL_PLAN} {USUAL_RULES}"}
    return with_saved(args, usual, ("other", *ZOO_KINDS) if args.env_id == "zoo" else (), recipe_problem)


def search_space(args: Args, state: State) -> Space:
    plan = parse_plan(args.plan, state) if args.plan else None
    if args.plan_from:
        read_record(args.plan_from)  # refuses a folder of a newer version
        commonest, _ = Counter(row["plan"] for row in read_rows(args.plan_from)).most_common(1)[0]
        plan = parse_plan(commonest.split(), state)
    if args.policy == "schedule":
        space = schedule_space(state, plan)
    else:
        space = lookup_space(state) if args.policy == "lookup" else heuristic_space(state, args.thresholds)
    problem = threshold_problem if args.policy == "heuristic" else entry_problem
    space.starts[0] = with_saved(args, space.starts[0], space.starts[0], functools.partial(problem, state=state))
    return space


def untuned(args: Args, state: State) -> Policy:
    """The policy that the flags name. It refuses those that do not fit this first state."""
    if args.policy in UNTUNABLE:
        policy = Everywhere(args.blueprint, args.at_once) if args.policy == "everywhere" else Policy({})
        policy.decide(state, {})
        return policy
    if uses_recipes(args, state):
        return Recipes(given_recipes(args))
    space = search_space(args, state)
    return space.build(space.starts[0])


def tuned(args: Args, run: Run, pool: Pool) -> Policy:
    if uses_recipes(args, pool.sample_state):
        tuner = RecipeTuner(Recipes, args.tune_episodes, args.seed, run, pool)
        return Recipes(tuner.tune(offered_plans, rule_sets if args.policy == "heuristic" else None))
    space = search_space(args, pool.sample_state)
    return space.build(RaceTuner(space, args.tune_episodes, args.seed, run, pool).tune())


def write_params(params: Params, args: Args, run: Run) -> None:
    saved = {"format_version": PARAMS_VERSION, "policy": args.policy, "params": params}
    write_atomic(run.folder / "params.json", json.dumps(saved, indent=1))


def usual_numbers(policy: str) -> Params:
    tables = STREAM_PLAN if policy == "schedule" else STREAM_RULES
    return {f"{table}/{name}": value for table, weights in tables.items() for name, value in weights.items()}


def run_on_stream(args: Args, script: str) -> None:
    stream = Stream(args)
    usual = usual_numbers(args.policy)
    numbers = with_saved(args, usual, usual, number_problem)
    with stream_experiment(args, script, stream) as run:
        policy: Any = StreamRandom(args.seed) if args.policy == "random" else StreamPolicy({})
        if args.policy not in UNTUNABLE:
            build = StreamPlan if args.policy == "schedule" else StreamHeuristic
            if args.tune_episodes:
                numbers = evolve(build, numbers, args.tune_episodes, run, stream)
            write_params(numbers, args, run)
            policy = build(numbers)
        evaluate_on_stream(policy, run, stream, args.total_timesteps)


def main(args: Args, script: str = __file__) -> None:
    args.check()
    if args.env_id == "stream":
        run_on_stream(args, script)
        return
    seeds = Everywhere(args.blueprint, args.at_once).blueprint_table if args.policy == "everywhere" else None
    given = seeds if seeds and seeds.joins_at_once else None  # a blended seed may be one of the task's own table
    in_the_zoo = args.policy not in UNTUNABLE and args.env_id == "zoo" and args.make_task() is None
    usual = SEED_SETS["together"] if in_the_zoo else None
    with experiment(args, script, given, functools.partial(untuned, args), usual) as (run, pool):
        policy = tuned(args, run, pool) if args.tune_episodes else untuned(args, pool.sample_state)
        if args.tune_episodes or args.plan_from:
            chosen = ", ".join(f"{key}={value}" for key, value in policy.params.items() if value is not None)
            run.say(f"Parameters: {chosen or 'plant nothing'}")
        if args.policy not in UNTUNABLE:
            write_params(policy.params, args, run)
        player = Player(policy, 1.0 if args.policy == "random" else args.explore, args.seed, pool)
        record(player, args.recorder, run, pool)
        evaluate(player, run, pool, flat_line_until=args.total_timesteps)


if __name__ == "__main__":
    cli(Args, main)
