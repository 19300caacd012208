"""Bring a grower's state of an earlier format version up to date."""

import math
from typing import Any

import torch

import esper_core as core

__all__: list[str] = []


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
    progress["epoch_train_losses"] = [saved["measured"][2]] * len(progress["losses"])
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
