"""A grower's report: what was planted where and why, and what it cost."""

import itertools
import math
from types import MappingProxyType
from typing import Any

from esper_harness.growth.epoch_cycle import CONTRIBUTION_NOISE, Growth
from esper_harness.growth.grown_model import Group
from esper_harness.growth.measuring import Measurement

__all__: list[str] = []

TOLD_EVENTS = MappingProxyType(
    {
        "germinated": "planted {blueprint} in {slot}",
        "culled": "removed {blueprint} from {slot}",
        "fossilized": "made {blueprint} in {slot} permanent",
        "rollback": "rolled back for a {cause}",
    }
)


def seed_line(group: Group, growth: Growth, seen: Measurement) -> str:
    places = ", ".join(slot.site.place.name for slot in group)
    size = f"{sum(slot.state.params for slot in group):,} parameters"
    has, it, is_, contributes = (
        ("has", "it", "is", "contributes") if len(group) == 1 else ("have", "together they", "are", "contribute")
    )
    start = f"{places} {has} {group[0].state.blueprint}: {size}; {it}"
    found = seen.slots[growth.model.slots.index(group[0])]
    if found.contribution_points is None:
        return f"{start} {is_} not measured yet."
    points = found.contribution_points * len(group)
    noise = 2 * CONTRIBUTION_NOISE / math.sqrt(seen.labels)
    line = f"{start} {contributes} {points:+.2f} points."
    if abs(points) < noise:
        line += f" That is within the noise of {seen.labels:,.0f} validation labels, about {noise:.2f} points."
    if points <= 0 and found.spared:
        line += " Your loss is lower with it; pass metric= to judge by a measure of your own."
    return line


def why_nothing_was_planted(growth: Growth, has_controller: bool) -> str:
    model = growth.model
    smallest = min((size for sizes in model.sizes for size in sizes.values()), default=None)
    if not has_controller:
        return "the grower has no controller, and was not told to plant"
    if smallest is None:
        return "no blueprint fits any of the slots"
    if smallest > model.room:
        return f"the smallest seed has {smallest:,} parameters, and there is room for {int(model.room):,} (max_params)"
    if not growth.epoch:
        return "no epoch has ended yet"
    prices = f"rent={growth.prices.rent:g} and compute_rent={growth.prices.compute_rent:g}"
    return f"the controller chose to wait in each of {growth.epoch} epochs, at {prices}"


def event_lines(events: list[dict[str, Any]]) -> list[str]:
    """What happened to several slots at once is told once."""

    def all_but_the_slot(event: dict[str, Any]) -> list[Any]:
        return [event.get(key) for key in ("event", "epoch", "blueprint", "why")]

    lines = []
    for _, alike in itertools.groupby(events, all_but_the_slot):
        first, *others = alike
        places = ", ".join(event.get("slot", "") for event in (first, *others))
        what = TOLD_EVENTS[first["event"]].format(**first | {"slot": places})
        lines.append(f"Epoch {first['epoch']}: {what} ({first['why']}).")
    return lines


def write_report(growth: Growth, seen: Measurement, has_controller: bool, own_seconds: float, seconds: float) -> str:
    state, model = growth.state, growth.model
    lines = [
        f"After {state.epoch} of {state.epochs} epochs, the validation {state.metric} is {seen.metric:.2f}. "
        f"It began at {state.start_accuracy:.2f}."
    ]
    told = [event for event in growth.events if event["event"] in TOLD_EVENTS]
    lines += event_lines(told)
    lines += [seed_line(group, growth, seen) for group in model.groups()]

    added = model.params - model.host_params
    if not added and any(event["event"] == "germinated" for event in told):
        lines.append("The model has no seeds.")
    elif not added:
        lines.append(f"Nothing was planted: {why_nothing_was_planted(growth, has_controller)}.")
    usage = growth.usage()
    training = max(0, growth.progress.train_flops / (growth.progress.twin_flops or 1) - 1)
    inference = max(0, usage.inference_flops / (usage.twin_inference_flops or 1) - 1)
    lines.append(
        f"Cost: {added:,} parameters ({added / model.host_params:+.1%}), {inference:+.1%} inference FLOPs and "
        f"{training:+.1%} training FLOPs. Setting up and measuring took {own_seconds:.1f} s of {seconds:.1f} s."
    )
    return "\n".join(lines)
