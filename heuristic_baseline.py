"""The hand-written controllers that a learned one must beat, and the tuner that makes them as strong as it can.

python heuristic_baseline.py
python heuristic_baseline.py --env-id zoo --policy lookup --tune-episodes 4000
python heuristic_baseline.py --policy schedule --plan 0:block1:cnn.norm:linear 1:block2:cnn.conv_light:linear
"""

# Each generation of seeds has its own policies and its own tuner:
#   blended seeds    `Heuristic`, `Schedule`, `Lookup`   `Tuner` races one-parameter changes within a `Space`
#   identity seeds   `Recipes`                           `RecipeTuner` samples from a Gaussian process
# `make_policy`, near the end, chooses among them.

import itertools
import json
import math
import random
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import fmean
from types import MappingProxyType
from typing import Annotated, Any, Literal, NamedTuple, get_args, get_type_hints

import torch
from torch import Tensor

from esper_core import BLENDS, BLUEPRINTS, WAIT, Action, Blueprints, Op, Place, State, UserError, derive_seed
from esper_core import is_ransomware
from esper_harness.base import read_json, write_atomic
from esper_harness.episodes import Pool
from esper_harness.growth import IDENTITY_BLUEPRINTS, group_contribution, has_identity_seeds, rent_of_keeping
from esper_harness.growth import with_onward_offers
from esper_harness.runs import Recording, Run, cli, evaluate, experiment, read_record, read_rows, record
from esper_harness.tasks import ZOO_KINDS, Count, Experiment, Natural, NotNegative, Share, between, flag_names, task_id

__all__ = ["Args", "Everywhere", "Heuristic", "Thresholds", "main"]

PARAMS_VERSION = 1  # of params.json
UNTUNABLE = ("everywhere", "random", "none")
Params = dict[str, Any]  # plain values, so that they fit in a checkpoint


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


@dataclass(slots=True)
class Args(Experiment):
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
    total_timesteps: Count = 30_720
    """how far the flat line reaches in TensorBoard"""
    blueprint: str = field(default="identity.adapter", kw_only=True)
    """what --policy everywhere plants"""
    at_once: bool = field(default=False, kw_only=True)
    """it plants that identity blueprint in all slots together, after one epoch"""
    thresholds: Thresholds = field(default_factory=Thresholds)
    recorder: Recording = field(default_factory=Recording)

    first_flags = ("policy", "tune_episodes")  # --help lists them first
    budget_flags = ("tune_episodes", "total_timesteps")  # a resumed run may raise them

    def idle_flags(self) -> Iterator[tuple[str, str]]:
        yield from Experiment.idle_flags(self)
        yield (
            flag_names(self.alerts, "alert_entropy", "alert_lstm_saturation") + " alert_detail_updates",
            "in a baseline",
        )
        if self.policy != "heuristic" or self.params_from:
            yield flag_names(self.thresholds), "except on the heuristic, without --params-from"
        if self.policy != "everywhere":
            yield "blueprint at_once", "without --policy everywhere"
        if self.policy == "none" and not self.explore:
            yield flag_names(self.lifecycle), "with --policy none, which plants nothing"
        if self.policy == "random":
            yield "explore", "with --policy random, which always explores"

    def check(self) -> None:
        Experiment.check(self)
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


# ----------------------------------------------------------------------------------------------------------- policies


def germinate(state: State, slot: int, blueprint: str, blend: str) -> Action | None:
    """The action, if it is legal. `blueprint` may leave out its family."""
    names = [b.name for b in state.blueprints]
    name = blueprint if "." in blueprint else f"{state.places[slot].family}.{blueprint}"
    action = Action(Op.GERMINATE, slot, names.index(name), BLENDS.index(blend)) if name in names else None
    return action if action in state.legal else None


def tend(state: State, cull_loss_points: float, cull_ransomware: bool) -> list[Action]:
    """Triage of the live seeds: first remove the most harmful, then keep the one that has waited longest."""
    culls, fossils = [], []
    for action in state.legal:
        slot = state.slots[action.slot]
        hurts = (slot.contribution_points or 0) < -cull_loss_points
        if action.op == Op.CULL and (hurts or (cull_ransomware and is_ransomware(slot))):
            why = f"it contributes {slot.contribution_points:+.2f}" + ("" if hurts else ", and brought no gain")
            culls.append((slot.contribution_points or 0, action.because(why)))
        elif action.op == Op.FOSSILIZE:
            fossils.append((-slot.epochs_in_stage, action.because(f"it passes G5, at {slot.contribution_points:+.2f}")))
    return [action for _, action in sorted(culls) + sorted(fossils)]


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


class Policy:
    """A controller whose behaviour follows from `params`. It notes the ones that it reads, for the tuner."""

    def __init__(self, params: Params) -> None:
        self.params = params
        self.used = set[str]()

    def __getitem__(self, key: str) -> Any:
        self.used.add(key)
        return self.params[key]

    def decide(self, state: State, memory: dict[str, Any]) -> Action:
        return WAIT

    def act(self, states: Sequence[State], memory: Any) -> tuple[list[Action], Any]:
        memory = memory or [{} for _ in states]
        return [self.decide(state, notes) for state, notes in zip(states, memory, strict=True)], memory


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


class Everywhere(Policy):
    """One blueprint in every slot that offers it, a slot each epoch, from the last to the first. It keeps them all.

    With `at_once`, it watches for one epoch and then plants an identity blueprint in all slots together.
    """

    may_cull = False  # so a `Grower` need not keep measuring its seeds

    def __init__(self, blueprint: str = "identity.adapter", at_once: bool = False) -> None:
        super().__init__({"blueprint": blueprint, "at_once": at_once})
        self.blueprint_table: Blueprints = dict(IDENTITY_BLUEPRINTS if blueprint in IDENTITY_BLUEPRINTS else BLUEPRINTS)
        if at_once:
            self.blueprint_table = with_onward_offers(IDENTITY_BLUEPRINTS)

    def decide(self, state: State, memory: dict[str, Any]) -> Action:
        name = self["blueprint"]
        singles = [blueprint.name for blueprint in state.blueprints if not blueprint.onward]
        if name not in singles:
            raise UserError(f"there is no blueprint {name!r}. Choose from: {singles}")
        planting = self.all_at_once(state, name) if self["at_once"] else self.one_by_one(state, name)
        if planting:
            return planting.because("every slot gets one")
        return next(iter(tend(state, math.inf, False)), WAIT)

    def one_by_one(self, state: State, name: str) -> Action | None:
        actions = (germinate(state, slot, name, "linear") for slot in reversed(range(len(state.slots))))
        return next(filter(None, actions), None)

    def all_at_once(self, state: State, name: str) -> Action | None:
        """From the first slot on; or, if there is no room for all, from the first that leaves room for the later."""
        if f"{name}_onward" not in (blueprint.name for blueprint in state.blueprints):
            raise UserError("at_once needs offers to plant together: pass blueprints=with_onward_offers(your table)")
        if state.epoch == 0 and state.epochs > 1:
            return None
        actions = (germinate(state, slot, f"{name}_onward", "linear") for slot in range(len(state.slots)))
        return next(filter(None, actions), None)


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


class Exploring(Policy):
    """Another policy, but in a share of steps: a random op among the legal ones, then a random action with that op."""

    def __init__(self, policy: Policy, share: float, seed: int) -> None:
        super().__init__(policy.params)
        self.policy = policy
        self.share = share
        self.seed = seed

    def decide(self, state: State, memory: dict[str, Any]) -> Action:
        if "rng" not in memory:  # a stream for each episode, whatever other tasks are played beside it
            memory["rng"] = random.Random(f"{self.seed} {state.start_loss:.4f}")
        rng = memory["rng"]
        if rng.random() >= self.share:
            return self.policy.decide(state, memory)
        op = rng.choice(sorted({action.op for action in state.legal}))
        return rng.choice([action for action in state.legal if action.op == op]).because("a random choice")


class Lineup:
    """A different policy in each episode."""

    def __init__(self, policies: Sequence[Policy]) -> None:
        self.policies = policies

    def act(self, states: Sequence[State], memory: Any) -> tuple[list[Action], Any]:
        memory = memory or [{} for _ in states]
        return [p.decide(state, notes) for p, state, notes in zip(self.policies, states, memory, strict=True)], memory


class Informed:
    """Tells a baseline each host's kind, which no learned controller sees."""

    def __init__(self, policy: Policy | Lineup, pool: Pool) -> None:
        self.policy = policy
        self.episodes = lambda: pool.episodes  # a pool cannot be copied

    def act(self, states: Sequence[State], memory: Any) -> tuple[list[Action], Any]:
        return self.policy.act(states, memory or [{"kind": episode.kind} for episode in self.episodes()])


# ------------------------------------------------------------------------------------------------------ search spaces


@dataclass(frozen=True, slots=True)
class Space:
    build: Callable[[Params], Policy]
    starts: list[Params]  # the first is the untuned policy
    vary: Callable[[random.Random, str, Any], Any]  # another value for one parameter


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


def entry_problem(entry: Any, slot: str, state: State) -> str | None:
    """The same for an entry of a schedule or a table. An epoch beyond the last is a plan for longer episodes."""
    names = blueprints_at(state, slot)
    match entry:
        case None:
            return None
        case [int(epoch), name, blend] if type(epoch) is int and epoch >= 0 and name in names and blend in BLENDS:
            return None
    return f"null, or [epoch, blueprint, blend] with a whole epoch, one of {names} and one of {list(BLENDS)}"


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


def blueprints_at(state: State, slot: str) -> list[str]:
    """Those of the place's family, and any other that it offers."""
    index = [place.name for place in state.places].index(slot)
    offered = {action.blueprint for action in state.legal if action.op == Op.GERMINATE and action.slot == index}
    family = state.places[index].family + "."
    return [b.name for number, b in enumerate(state.blueprints) if number in offered or b.name.startswith(family)]


def vary_entry(state: State) -> Callable[[random.Random, str, Any], Any]:
    """Change one part of an (epoch, blueprint, blend), or drop it. Early epochs are tried most."""

    def vary(rng: random.Random, key: str, entry: Any) -> Any:
        blueprint = rng.choice(blueprints_at(state, key.split("#")[0].split("/")[0]))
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


# -------------------------------------------------------------------------------------------- the blended seeds' tuner

MIN_TUNE_EPISODES, MAX_RECIPE_EPISODES = 48, 12_000  # the recipes' tuner keeps a matrix of all pairs of episodes
OPENING_SHARE, CLOSING_SHARE = 0.15, 0.15  # of the budget, for successive halving before and after the races
TASKS_PER_ROUND, CHALLENGERS_PER_TASK = 6, 3


@dataclass(slots=True)
class Challenger:
    """One changed parameter, and its paired leads over the incumbent on the tasks that read that parameter."""

    key: str
    value: Any
    leads: list[float] = field(default_factory=list)

    def bound(self, errors: float) -> float:
        """The mean lead plus this many standard errors. A prior spread of 2 points steadies the first few."""
        mean = fmean(self.leads)
        n = len(self.leads)
        return mean + errors * math.sqrt((4 + sum((lead - mean) ** 2 for lead in self.leads)) / n / n)

    def has_won(self) -> bool:
        return len(self.leads) >= 4 and self.bound(-2) > 0

    def may_win(self) -> bool:
        return self.bound(1) > 0.3 and len(self.leads) < 40


class Search:
    """Its checkpoint is every result so far. A search is deterministic, so a resumed run replays it from those."""

    def __init__(self, build: Callable[[Params], Policy], budget: int, seed: int, run: Run, pool: Pool) -> None:
        self.build = build
        self.budget = budget
        self.seed = seed
        self.run = run
        self.pool = pool
        self.results: dict[str, tuple[float, list[str]]] = run.checkpoint["tuner"] if run.checkpoint else {}
        self.rng = random.Random(derive_seed(seed))
        self.spent = 0

    def play(self, trials: Sequence[tuple[Params, int]]) -> list[tuple[float, list[str]]]:
        """The validation score of each (parameters, task number), and the parameters that it read."""
        keys = [json.dumps(trial) for trial in trials]
        new = [(key, trial) for key, trial in zip(keys, trials, strict=True) if key not in self.results]
        for first in range(0, len(new), self.pool.num_envs):
            batch = new[first : first + self.pool.num_envs]
            policies = [self.build(params) for _, (params, _) in batch]
            episodes = self.pool.play(Lineup(policies), [task_id("train", self.seed, n) for _, (_, n) in batch])
            for (key, _), policy, episode in zip(batch, policies, episodes, strict=True):
                self.results[key] = episode.validation_score, sorted(policy.used)
            self.run.save({"tuner": self.results})
        self.spent += len(trials)
        results = [self.results[key] for key in keys]
        self.run.progress("tuning", self.spent, self.budget, f"validation score {fmean(r[0] for r in results):.1f}")
        return results


class Tuner(Search):
    """Successive halving over the starts, then paired races of one-parameter changes, then halving over the winners."""

    def __init__(self, space: Space, budget: int, seed: int, run: Run, pool: Pool) -> None:
        super().__init__(space.build, budget, seed, run, pool)
        self.space = space
        self.tasks = itertools.count()

    def halve(self, candidates: list[Params], budget: int) -> Params:
        candidates = list({json.dumps(params): params for params in candidates}.values())[: max(1, budget // 3)]
        totals = [0.0] * len(candidates)
        alive = list(range(len(candidates)))
        end = self.spent + budget
        while len(alive) > 1 and end - self.spent >= len(alive):
            rounds_left = math.ceil(math.log2(len(alive)))
            count = max(1, (end - self.spent) // rounds_left // len(alive))
            trials = [(i, task) for task in itertools.islice(self.tasks, count) for i in alive]
            for (i, _), (score, _) in zip(trials, self.play([(candidates[i], n) for i, n in trials]), strict=True):
                totals[i] += score
            alive = sorted(alive, key=lambda i: -totals[i])[: math.ceil(len(alive) / 2)]
        return candidates[alive[0]]

    def race(self, best: Params, until: int) -> list[Params]:
        """Every incumbent, in order."""
        incumbents = [best]
        running: list[Challenger] = []
        tried: set[str] = set()
        while self.spent + TASKS_PER_ROUND * (1 + CHALLENGERS_PER_TASK) <= until:
            heats = self.play_round(best, running, tried)
            for winner in sorted(running, key=lambda c: -c.bound(-2)):
                if winner.has_won() and winner in running:
                    best = best | {winner.key: winner.value}
                    incumbents.append(best)
                    running = [c for c in running if c.key != winner.key]
            running = [c for c in running if c.may_win()]
            if len(running) < CHALLENGERS_PER_TASK and heats < TASKS_PER_ROUND * CHALLENGERS_PER_TASK:
                tried.clear()  # everything has had its turn, perhaps against an older incumbent or with bad luck
        # The closing round can still reward a change that leads, but has not had the tasks to prove it.
        leaders = sorted((c for c in running if len(c.leads) > 1 and c.bound(-1) > 0), key=lambda c: c.bound(-1))
        return [*incumbents, best | {c.key: c.value for c in leaders}]

    def play_round(self, best: Params, running: list[Challenger], tried: set[str]) -> int:
        """The incumbent plays some new tasks, and challengers the same ones. It returns how many of those played."""
        tasks = list(itertools.islice(self.tasks, TASKS_PER_ROUND))
        heats = []
        for task, (score, used) in zip(tasks, self.play([(best, task) for task in tasks]), strict=True):
            heats += [(challenger, task, score) for challenger in self.entrants(best, used, running, tried)]
        results = self.play([(best | {c.key: c.value}, task) for c, task, _ in heats]) if heats else []
        for (challenger, _, incumbents_score), (score, _) in zip(heats, results, strict=True):
            challenger.leads.append(score - incumbents_score)
        return len(heats)

    def entrants(self, best: Params, used: list[str], running: list[Challenger], tried: set[str]) -> list[Challenger]:
        """The most promising of those that change a `used` parameter, and newcomers, which join the `running`."""
        able = sorted((c for c in running if c.key in used and c.leads), key=lambda c: -c.bound(1))
        crowded = len(able) >= 2 * CHALLENGERS_PER_TASK
        chosen = able[: CHALLENGERS_PER_TASK if crowded else CHALLENGERS_PER_TASK - 1]
        for _ in range(100):
            key = self.rng.choice(used)
            value = self.space.vary(self.rng, key, best[key])
            if len(chosen) < CHALLENGERS_PER_TASK and value != best[key] and repr((key, value)) not in tried:
                tried.add(repr((key, value)))
                newcomer = Challenger(key, value)
                chosen.append(newcomer)
                running.append(newcomer)
        return chosen

    def tune(self) -> Params:
        start = self.halve(self.space.starts, int(OPENING_SHARE * self.budget))
        incumbents = self.race(start, int((1 - CLOSING_SHARE) * self.budget))
        finalists = [incumbents[-1], incumbents[-2], incumbents[(len(incumbents) - 1) // 2], start]
        best = self.halve(finalists, self.budget - self.spent)
        self.run.progress("tuning", self.budget, self.budget, f"{self.spent} episodes played")
        return best


# ------------------------------------------------------------------------------------------- the identity seeds' tuner

PLAN_SHARE = 0.6  # of the heuristic's budget; the rest chooses its rules
RECIPES_PER_TASK, TASKS_PER_FIT, RULE_SETS = 5, 16, 150
EXAMPLES_PER_KIND = 4  # hosts whose offers say what a plan costs. They are not trained
# Standard deviations of a gain, as shares of the usual gain for that start: between recipes, tasks and episodes.
RECIPE_SPREAD, TASK_SPREAD, EPISODE_SPREAD = 0.6, 0.6, 0.6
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


def likeness(sets: Sequence[set[str]]) -> Tensor:
    """[sets, sets]: the cosine between sets of traits."""
    traits = sorted(set().union(*sets))
    rows = torch.tensor([[float(trait in some) for trait in traits] for some in sets]).double()
    rows /= rows.norm(dim=1, keepdim=True)
    return rows @ rows.T


def kind_traits(kind: str) -> set[str]:
    return {"any", kind, *kind.split("/")}


def recipe_traits(recipe: str) -> set[str]:
    parts = {part for word in recipe.split() for part in word.split(":")}
    return {"any", f"exactly {recipe}", *recipe.split(), *parts}


class Option(NamedTuple):
    kind: str
    recipe: str
    rent: float  # of its plantings, on a usual host of that kind


def plan_rent(recipe: str, state: State) -> float:
    total = 0.0
    for where, name in parse_recipe(recipe)[0]:
        rents = [rent_of(state, slot, name) for slot in PLACES[where](len(state.slots))]
        total += max(rents) if name.endswith("_onward") else sum(rents)  # the first such offer fills the others' slots
    return total


def usual_gains(options: Sequence[Option], tried: Tensor, gains: Tensor) -> Tensor:
    """For each option, the root mean square of the gains with its start. A frozen host's are ten times another's."""
    starts = [option.kind.rpartition("/")[2] for option in options]
    index = torch.tensor([starts.index(start) for start in starts])
    squares = torch.full((len(options),), 25.0).index_add(0, index[tried], gains.square())  # as if one had gained 5
    return (squares / (1 + index[tried].bincount(minlength=len(options)))).sqrt()[index]


def likeness_of(names: Sequence[str], traits: Callable[[str], set[str]], rows: Tensor) -> Tensor:
    """[rows, names]: how alike each name that `rows` picks is to every name."""
    distinct = {name: number for number, name in enumerate(dict.fromkeys(names))}
    index = torch.tensor([distinct[name] for name in names])
    return likeness(list(map(traits, distinct)))[index[rows]][:, index]


def beliefs(options: Sequence[Option], trials: Sequence[tuple[int, int, float]]) -> tuple[list[float], list[float]]:
    """The mean and the spread of each option's lead over the twin, after trials of (option, task, lead)."""
    rents = torch.tensor([option.rent for option in options])
    if not trials:
        return (-rents).tolist(), [5 * RECIPE_SPREAD] * len(options)
    tried, tasks, leads = (torch.tensor(column) for column in zip(*trials, strict=True))
    gains = leads + rents[tried]
    scales = usual_gains(options, tried, gains)

    # The covariances: of each trial with each option, and of the noise between trials.
    alike_kinds = likeness_of([option.kind for option in options], kind_traits, tried)
    alike_recipes = likeness_of([option.recipe for option in options], recipe_traits, tried)
    prior = torch.tensor(RECIPE_SPREAD**2) * alike_kinds * alike_recipes
    noise = TASK_SPREAD**2 * (tasks[:, None] == tasks) + EPISODE_SPREAD**2 * torch.eye(len(trials))

    # The Gaussian process's posterior, through a Cholesky factor.
    root = torch.linalg.cholesky(prior[:, tried] + noise)
    whitened = torch.linalg.solve_triangular(root, torch.cat([prior, (gains / scales[tried])[:, None]], 1), upper=False)
    explained, evidence = whitened[:, :-1], whitened[:, -1]
    spreads = (RECIPE_SPREAD**2 - explained.square().sum(0)).sqrt()
    return (scales * (evidence @ explained) - rents).tolist(), (scales * spreads).tolist()


class RecipeTuner(Search):
    """Thompson sampling of recipes, for each kind of host. Its tasks all have the prices of the evaluation.

    A Gaussian process over the gains before rent lets a trial tell about similar recipes, and about hosts of the same
    family or start. Alone, each kind would have too few episodes.
    """

    def __init__(self, budget: int, seed: int, run: Run, pool: Pool) -> None:
        super().__init__(Recipes, budget, seed, run, pool)
        self.numbers = (n for n in itertools.count() if pool.has_usual_terms(task_id("train", seed, n)))
        self.options: list[Option] = []
        self.trials: list[tuple[int, int, float]] = []

    def plans(self) -> list[Option]:
        examples = defaultdict(list)
        for task in (task_id("train", self.seed, n) for n in range(4000)):
            if self.pool.has_usual_terms(task):
                examples[self.pool.kind(task)].append(task)
        options = []
        for kind, tasks in sorted(examples.items()):
            states = self.pool.reset(tasks[: min(EXAMPLES_PER_KIND, self.pool.num_envs)])
            plans = [plan for plan in all_plans() if any(is_offered(plan, state) for state in states)]
            options += [Option(kind, plan, fmean(plan_rent(plan, state) for state in states)) for plan in plans]
        return options

    def search(self, candidates: list[Option], until: int) -> list[tuple[float, Option]]:
        """The best candidate of each kind, after its expected lead."""
        self.options = list(dict.fromkeys([*self.options, *candidates]))  # an earlier search's trials still count
        options = self.options
        trials = self.trials
        index = {option: i for i, option in enumerate(self.options)}
        entrants = defaultdict(list)
        for option in dict.fromkeys(candidates):
            entrants[option.kind].append(index[option])
        while count := min(TASKS_PER_FIT, (until - self.spent) // (1 + RECIPES_PER_TASK)):
            means, spreads = beliefs(options, trials)
            heats: list[tuple[int | None, int]] = []
            for number in itertools.islice(self.numbers, count):
                kind = self.pool.kind(task_id("train", self.seed, number))
                draws = {i: self.rng.gauss(means[i], spreads[i]) for i in entrants[kind]}
                heats += [(i, number) for i in (None, *sorted(draws, key=lambda i: -draws[i])[:RECIPES_PER_TASK])]
            results = self.play([({"other": "" if i is None else options[i].recipe}, number) for i, number in heats])
            scores = {heat: score for heat, (score, _) in zip(heats, results, strict=True)}
            trials += [(i, n, scores[i, n] - scores[None, n]) for i, n in heats if i is not None]
        means, _ = beliefs(options, trials)
        return [max((means[i], options[i]) for i in numbers) for numbers in entrants.values()]

    def tune(self, with_rules: bool) -> Params:
        best = self.search(self.plans(), int(self.budget * (PLAN_SHARE if with_rules else 1)))
        if with_rules:
            rule_sets = ["", *(self.some_rules() for _ in range(RULE_SETS))]
            ruled = [plan._replace(recipe=f"{plan.recipe} {rules}".strip()) for _, plan in best for rules in rule_sets]
            best = self.search(ruled, self.budget)
        self.run.progress("tuning", self.budget, self.budget, f"{self.spent} episodes played")
        return {option.kind: option.recipe if lead > 0 else "" for lead, option in best} | {"other": ""}

    def some_rules(self) -> str:
        chosen = [rule for rule in RECIPE_RULES if self.rng.random() < 0.4]
        return " ".join(f"{rule}={self.rng.choice(RECIPE_RULES[rule])}" for rule in chosen)


# ----------------------------------------------------------------------------------------------- from flags to a policy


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


def read_params(folder: Path, policy: str, known: Params, state: State) -> Params:
    file, params = saved_params(folder, policy)
    for key, value in params.items():
        name = key.partition("#")[0] if policy == "schedule" else key
        if name not in known:
            raise UserError(f"--params-from: {file} has the unknown key {key!r}. The keys here are: {', '.join(known)}")
        slot = name.rpartition("/")[0] or name
        allowed = threshold_problem(key, value, state) if policy == "heuristic" else entry_problem(value, slot, state)
        if allowed:
            raise UserError(f"--params-from: in {file}, {key} must be {allowed}, not {json.dumps(value)}")
    return known | {key: tuple(value) if isinstance(value, list) else value for key, value in params.items()}


def uses_recipes(args: Args, state: State) -> bool:
    return args.policy != "schedule" and has_identity_seeds(state)


def given_recipes(args: Args) -> Params:
    if args.thresholds != Thresholds():
        raise UserError("the heuristic's thresholds are for BLUEPRINTS; the identity seeds' rules are in a recipe")
    if args.tune_episodes > MAX_RECIPE_EPISODES:
        raise UserError(f"--tune-episodes is over the limit of {MAX_RECIPE_EPISODES:,} for the identity seeds")
    usual = {"other": USUAL_PLAN if args.policy == "lookup" else f"{USUAL_PLAN} {USUAL_RULES}"}
    if not args.params_from:
        return usual
    file, params = saved_params(args.params_from, args.policy)
    for kind, recipe in params.items():
        if args.env_id == "zoo" and kind != "other" and kind not in ZOO_KINDS:
            raise UserError(f"--params-from: {file} has the unknown key {kind!r}; the zoo's are other and FAMILY/START")
        if not isinstance(recipe, str):
            raise UserError(f'--params-from: in {file}, {kind} must be a recipe in quotes, such as "{USUAL_PLAN}"')
        try:
            parse_recipe(recipe)
        except UserError as error:
            raise UserError(f"--params-from: in {file}, under {kind}, {error}") from None
    return usual | params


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
    if args.params_from:
        space.starts[0] = read_params(args.params_from, args.policy, space.starts[0], state)
    return space


def make_policy(args: Args, run: Run, pool: Pool) -> Policy:
    if args.policy in UNTUNABLE:
        return Everywhere(args.blueprint, args.at_once) if args.policy == "everywhere" else Policy({})
    build: Callable[[Params], Policy]
    if uses_recipes(args, pool.sample_state):
        build = Recipes
        params = given_recipes(args)
        if args.tune_episodes:
            params = RecipeTuner(args.tune_episodes, args.seed, run, pool).tune(args.policy == "heuristic")
    else:
        space = search_space(args, pool.sample_state)
        build = space.build
        params = space.starts[0]
        if args.tune_episodes:
            params = Tuner(space, args.tune_episodes, args.seed, run, pool).tune()
    if args.tune_episodes or args.plan_from:
        chosen = ", ".join(f"{key}={value}" for key, value in params.items() if value is not None)
        run.say(f"Parameters: {chosen or 'plant nothing'}")
    saved = {"format_version": PARAMS_VERSION, "policy": args.policy, "params": params}
    write_atomic(run.folder / "params.json", json.dumps(saved, indent=1))
    return build(params)


def main(args: Args, script: str = __file__) -> None:
    def vet(state: State) -> None:
        if args.policy == "everywhere":
            Everywhere(args.blueprint, args.at_once).decide(state, {})
        elif args.policy not in UNTUNABLE and uses_recipes(args, state):
            given_recipes(args)
        elif args.policy not in UNTUNABLE:
            search_space(args, state)

    blueprints: Blueprints = BLUEPRINTS  # which leaves the choice to the task
    if args.policy == "everywhere" and (args.at_once or args.blueprint in IDENTITY_BLUEPRINTS):
        blueprints = Everywhere(args.blueprint, args.at_once).blueprint_table
    elif args.policy not in UNTUNABLE and args.env_id == "zoo" and args.make_task() is None:
        blueprints = with_onward_offers(IDENTITY_BLUEPRINTS)
    with experiment(args, script, blueprints, vet) as (run, pool):
        policy = Exploring(make_policy(args, run, pool), 1.0 if args.policy == "random" else args.explore, args.seed)
        record(Informed(policy, pool), args.recorder, run, pool)
        evaluate(Informed(policy, pool), run, pool, flat_line_until=args.total_timesteps)


if __name__ == "__main__":
    cli(Args, main)
