"""`--env-id zoo`: each task draws a problem, a healthy host, how it starts, how it trains and, in training, prices."""

import itertools
from dataclasses import dataclass, replace
from typing import Any

import torch

from esper_core import Prices, Rules, UserError, derive_seed
from esper_harness.growth.seed_sets import BLENDED, IDENTITY_BLUEPRINTS, SeedSet
from esper_harness.tasks.data.dataset import Data, prepare_data
from esper_harness.tasks.data.readers import ImageOptions, is_text
from esper_harness.tasks.settings import Experiment, flag, flatten
from esper_harness.tasks.task import KIND, Task, set_of
from esper_harness.tasks.zoo import hosts
from esper_harness.tasks.zoo.families import FAMILIES, RATE_FACTORS, STARTS, Family, usual_rate
from esper_harness.tasks.zoo.hosts import Architecture
from esper_harness.tasks.zoo.problems import CONTEXT, Draws, Problem, Shape
from esper_harness.tasks.zoo.training import BASE, TERMS, ZooTask

ZOO_VERSION = 2  # scores of two versions cannot be paired
MAX_SLOTS = 8
BASES = 6  # pretrained hosts for each family, in a cohort
TRAINING_COHORTS = 8  # the other sets of tasks have one. With one, a controller would learn its hosts by heart
DATA_IMAGE_SIDE = 16
HARD_SHARE = 0.4  # of the tasks from scratch
# Steps in an epoch. An MLP's step is the cheapest by far, and a large host takes only the first three choices.
MLP_STEPS = (4, 8, 8, 8, 16, 16, 32, 64)
OTHER_STEPS = (4, 4, 6, 6, 8, 8, 12, 20)


def is_large(family: Family, plan: Architecture) -> bool:
    return plan.deep or plan.width == family.large_width


def draw_architecture(family: Family, shape: Shape, large: bool, draws: Draws) -> Architecture:
    width = family.large_width if large else draws.choice(*family.widths)
    depth = draws.choice(*family.depths)
    if family.body in ("vit", "gpt"):
        return Architecture(family.body, shape, width, depth, "layer", expansion=draws.choice(2, 4))
    if family.body == "mlp":
        norm, taper = draws.choice("none", "none", "layer", "batch"), draws.choice(1.0, 1.0, 0.5)
        return Architecture("mlp", shape, width, depth, norm, taper=taper if depth <= 4 else 1.0)
    norm = draws.choice("batch", "batch", "layer", "none" if depth <= 3 else "batch")
    return Architecture(family.body, shape, width, depth, norm, draws.choice("mean", "mean", "max", "flatten"))


def draw_deep_architecture(family: Family, shape: Shape, draws: Draws) -> Architecture:
    width = draws.choice(*family.deep.widths)
    depth = draws.choice(*family.deep.depths)
    norm = "layer" if family.body in ("mlp", "vit", "gpt") else "batch"
    return Architecture(family.body, shape, width, depth, norm, expansion=4, deep=True)


@dataclass(slots=True)
class Zoo(Task):
    kinds: tuple[str, ...] = ()  # families, starts, or FAMILY/START; () is all
    data: Data | None = None
    pairs_slots: bool = False

    blueprints = IDENTITY_BLUEPRINTS
    slots = hosts.block_names(MAX_SLOTS)
    copyable = True
    eval_episodes = 200

    def __post_init__(self) -> None:
        self.fingerprint = self.data.fingerprint if self.data else "generated"

    def all_kinds(self) -> list[tuple[str, str]]:
        """Each family and start, as often as it is drawn. Other data has no related task to pretrain on."""
        names = [name for name, family in FAMILIES.items() for _ in range(family.weight)]
        if self.data is None:
            return list(itertools.product(names, STARTS))
        problem = "tokens" if self.data.context else "images"
        return [(name, "scratch") for name in names if FAMILIES[name].problem == problem]

    def suit_seeds(self, seeds: SeedSet) -> None:
        if seeds.name == BLENDED.name:
            raise UserError(
                "the zoo's hosts differ in layout, so it needs blueprints that fit any: IDENTITY_BLUEPRINTS"
            )
        self.pairs_slots = seeds.pairs_slots

    def variant(self, number: int) -> ZooTask:
        draws = Draws(number, KIND)
        wanted = set(self.kinds)
        name, start = draws.choice(*(k for k in self.all_kinds() if not wanted or wanted & {*k, "/".join(k)}))
        family = FAMILIES[name]
        seed = derive_seed(number, KIND)
        base_number = draws.choice(*range(BASES))
        cohort = Draws(number, BASE).choice(*range(TRAINING_COHORTS)) if set_of(number) == "train" else 0
        # Tasks of different sets share no pretrained host.
        base_keys = BASE, list(FAMILIES).index(name), number % 10, cohort * BASES + base_number
        base = draws if start == "scratch" else Draws(*base_keys)
        problem = Problem(family.problem, seed if start == "scratch" else derive_seed(*base_keys))
        shape = Shape(self.data.shape, len(self.data.classes)) if self.data else problem.shape
        if start != "scratch" and base_number < family.deep.bases:
            plan = draw_deep_architecture(family, shape, base)
        else:
            plan = draw_architecture(family, shape, base.chance(0.12 if start == "scratch" else 0.35), base)
        if start == "scratch":
            problem = replace(problem, hard=draws.chance(HARD_SHARE))
        else:
            new_labels = start == "probe" or (start == "tuned" and draws.chance(0.7))
            shift = draws.choice(0.0, 0.3, 0.5, 0.7, 0.8, 0.9)
            problem = replace(problem, labels=seed * new_labels, shift=shift, shift_seed=seed)
        problem = replace(problem, label_noise=draws.choice(0.0, 0.0, 0.0, 0.0, 0.1, 0.25))
        is_cheap = family.body == "mlp" and not plan.deep
        lengths: tuple[int, ...] = MLP_STEPS if is_cheap else OTHER_STEPS
        sizes: tuple[int, ...] = (128, 256, 512) if is_cheap else (64, 128, 128, 256)
        if is_large(family, plan):
            lengths = lengths[:3]
        if plan.deep:
            sizes = sizes[:2]
        optimizer = draws.choice("adamw", "adamw", "sgd")
        return ZooTask(
            family=name,
            start=start,
            plan=plan,
            problem=problem,
            data=self.data,
            sample_seed=seed,
            training_samples=draws.choice(256, 1024, 1024, 4096, 8192, 8192),
            val_size=draws.choice(*sizes),
            steps_per_epoch=draws.choice(*lengths),
            optimizer_name=optimizer,
            lr=usual_rate(family, plan, optimizer) * RATE_FACTORS[start],
            fingerprint=self.fingerprint,
            slots=hosts.slot_names(plan, self.pairs_slots),
        )

    def terms(self, number: int, prices: Prices, rules: Rules) -> tuple[Prices, Rules]:
        """Most training tasks scale each price, often to 0, and some leave little room to grow."""
        draws = Draws(number, TERMS)
        if set_of(number) != "train" or draws.chance(0.35):
            return prices, rules
        rent, compute_rent = (0.0 if draws.chance(0.35) else draws.log_uniform(0.3, 3.0) for _ in range(2))
        prices = replace(prices, rent=prices.rent * rent, compute_rent=prices.compute_rent * compute_rent)
        if draws.chance(0.3):
            task = self.variant(number)
            low, high = (0.03, 0.3) if is_large(FAMILIES[task.family], task.plan) else (0.2, 1.0)
            rules = replace(rules, max_growth=min(rules.max_growth, 1 + draws.log_uniform(low, high)))
        return prices, rules

    def describe(self) -> dict[str, Any]:
        return {"env_id": "zoo", "data": self.fingerprint, "kinds": list(self.kinds), "zoo_version": ZOO_VERSION}

    def data_summary(self) -> list[str]:
        return [self.data.summary()] if self.data else []


def zoo_from_flags(args: Experiment) -> Zoo:
    """It decodes any data."""
    flags = args.training
    text = args.data is not None and is_text(args.data)
    allowed = ["host_kinds", "max_data_gb", *(("host_image_size", "host_channels") if args.data and not text else ())]
    for name, value in ({"host": args.host, "slots": args.slots or None} | flatten(flags)).items():
        if value is not None and name not in allowed:
            raise UserError(f"{flag(name)} does not apply to --env-id zoo, where each task draws its own")
    data = None
    if args.data:
        options = ImageOptions(flags.host_image_size or DATA_IMAGE_SIDE, flags.host_channels, flags.max_data_gb)
        data = Data(prepare_data("zoo", args.data, options, CONTEXT if text else 0), torch.device("cpu"))
    zoo = Zoo(flags.host_kinds, data)
    families, starts = map(dict.fromkeys, zip(*zoo.all_kinds(), strict=True))
    for kind in flags.host_kinds:
        if kind not in (*families, *starts, *map("/".join, zoo.all_kinds())):
            choices = f"a family ({', '.join(families)}), a start ({', '.join(starts)}), or FAMILY/START"
            raise UserError(f"--host-kinds: {kind!r} is not in this zoo; use {choices}")
    return zoo
