"""Bring what earlier releases stored up to date. Only the loaders import this.

Models that were pickled whole cannot come through here, since pickle looks their classes and hooks up by path. For
them the core keeps `GrownModel`, `migrate_version_1` and two `__setstate__`, and the harness `identity` and `grower`.
"""

import json
import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import asdict
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor, nn

import esper_core as core

# What version 1 of a run folder or a recording did not say about its environment, since nothing could change it.
UNSAID = MappingProxyType({"compute_rent": 0.0, "task_code": None, "price_code": None})
RETIRED_FLAGS = ("variety_coef",)  # a run that had one resumes without it
BASE_SHAPES = "esper_base_model_shapes"  # the key that marks a file of seeds of version 3


def set_with(blueprints: Collection[str], branches: Collection[str] = ()) -> str:
    """The name of the set of seeds, from before files held it."""
    is_blended = [name.startswith(("cnn.", "transformer.")) and name not in branches for name in blueprints]
    if any(is_blended):
        return "blended" if all(is_blended) else "mixed"
    return "together" if any(name.endswith("_onward") for name in blueprints) else "identity"


def upgrade_checkpoint(saved: dict[str, Any]) -> dict[str, Any]:
    if saved["format_version"] == 1 and "blueprints" in saved:
        saved["seed_set"] = set_with(saved["blueprints"])
    return saved


def upgrade_state(saved: dict[str, Any]) -> dict[str, Any]:
    """A `State`, in a recording or in a grower's state."""
    if "seed_set" not in saved:
        branches = [blueprint["name"] for blueprint in saved["blueprints"] if blueprint.pop("branch", False)]
        saved["seed_set"] = set_with([blueprint["name"] for blueprint in saved["blueprints"]], branches)
    return saved


def upgrade_run_record(record: dict[str, Any], incidental: Collection[str]) -> dict[str, Any]:
    environment = record["environment"]
    if record["format_version"] == 1:
        record["args"] = {"compute_rent": 0.0} | record["args"]
        record["incidental"] = [*incidental, "ddp_timeout", "checkpoint_lstm"]
        if environment:
            rules = core.Rules(incubation_steps=100) if environment["env_id"] == "text-large" else core.Rules()
            environment |= UNSAID | {"rules": asdict(rules)}
    if record["format_version"] == 2 and environment.get("env_id") == "zoo":
        environment["zoo_version"] = 1
    return record


def check_base_shapes(record: Tensor, host: nn.Module, sites: Mapping[str, core.Site]) -> None:
    """A file of seeds of version 3 knows of its base only the shapes in each slot's module, or in the layer before."""
    for prefix, shapes in core.from_record(record).items():
        site = sites[prefix]
        place = host.get_submodule(site.place.name)
        has_weights = any("seed_" not in name for name, _ in place.named_parameters())
        for name, weight in (place if has_weights else host.get_submodule(site.holder)).named_parameters():
            if shapes.get(name, list(weight.shape)) != list(weight.shape):
                difference = f"at {site.place.name}, its {name} is {shapes[name]}, and this one's {list(weight.shape)}"
                raise core.UserError(f"these seeds grew on another model: {difference}")


def upgrade_grower(saved: dict[str, Any], plan: dict[str, Any], fresh: Callable[[], dict[str, Any]]) -> None:
    """`plan` and `fresh` are those of the grower that loads it."""
    if saved["format_version"] == 1:
        migrate_version_1(saved)
    if saved["format_version"] <= 2:
        migrate_version_2(saved)
        if has_fewer_slots(saved["plan"], plan):
            widen(saved, plan, fresh())


def migrate_version_1(saved: dict[str, Any]) -> None:
    for slot_measurement in saved["measured"][-1]:
        del slot_measurement[3]  # the RMS of its source
    records = [core.from_record(slot[core.RECORD]) for slot in saved["slots"]]
    paths = [core.Site.from_dict(record["site"]).path + "." for record in records]
    in_snapshot = [i for i, path in enumerate(paths) if any(name.startswith(path) for name in saved["snapshot"])]
    saved["good_seeds"] = {i: core.to_record(records[i]) for i in in_snapshot if records[i]["state"]["blueprint"]}
    saved["plan"]["max_params"] = None
    saved |= {"memory": None, "weights": None}


def migrate_version_2(saved: dict[str, Any]) -> None:
    progress = saved["progress"]
    progress.pop("peak_rate", None)
    saved["plan"]["rank"] = 0
    progress["epoch_train_losses"] = [saved["measured"][2]] * len(progress["losses"])
    saved["states"] = json.dumps(list(map(upgrade_state, json.loads(saved["states"]))))
    saved["history"] = [loss for loss, _ in saved["history"]]
    saved |= {"highest_loss": torch.tensor(math.nan), "doubtful": False, "restarted": True, "losses": []}
    saved |= {"statistics": [], "largest_move": torch.zeros(()), "trained": [], "excess": 0.0, "tolerated": 1.0}


def has_fewer_slots(saved: dict[str, Any], own: dict[str, Any]) -> bool:
    """Of two growers' plans. The same program may now get more slots, and from `general` more offers."""
    singles = [name for name in own["blueprints"] if not name.endswith("_onward")]
    differs = (saved["slots"], saved["blueprints"]) != (own["slots"], own["blueprints"])
    return differs and saved["blueprints"] in (singles, own["blueprints"]) and set(saved["slots"]) <= set(own["slots"])


def widen(saved: dict[str, Any], plan: dict[str, Any], fresh: dict[str, Any]) -> None:
    """Give it the offers and slots of this plan. The further slots are as in `fresh`, a new grower's state."""
    moved = [plan["slots"].index(name) for name in saved["plan"]["slots"]]

    def spread(old: list[Any], new: list[Any]) -> list[Any]:
        known = dict(zip(moved, old, strict=True))
        return [known.get(i, entry) for i, entry in enumerate(new)]

    saved["slots"] = spread(saved["slots"], fresh["slots"])
    saved["measured"][-1] = spread(saved["measured"][-1], fresh["measured"][-1])
    saved["trainer"]["seeds"] = {moved[i]: optimizer for i, optimizer in saved["trainer"]["seeds"].items()}
    saved["good_seeds"] = {moved[i]: seed for i, seed in saved["good_seeds"].items()}
    saved["plan"] |= {"slots": plan["slots"], "blueprints": plan["blueprints"]}
    saved["states"] = "[]"  # they describe the old slots
