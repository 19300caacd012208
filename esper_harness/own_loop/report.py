"""A grower's report: what was gained and what it costs; then what was planted where, and why."""

import itertools
from types import MappingProxyType
from typing import Any

from esper_harness.growth.epoch_cycle import Growth, noise_points
from esper_harness.growth.grown_model import Group
from esper_harness.growth.measuring import Measurement
from esper_harness.own_loop.sparing import only_training_has_gained

TOLD_EVENTS = MappingProxyType(
    {
        "germinated": "planted {blueprint} in {slot}",
        "culled": "removed {blueprint} from {slot}",
        "fossilized": "made {blueprint} in {slot} permanent",
        "rollback": "undid a {cause}",
    }
)


def listed(places: list[str]) -> str:
    return ", ".join(places) if len(places) <= 8 else f"{len(places)} slots from {places[0]} to {places[-1]}"


def seed_line(group: Group, growth: Growth, seen: Measurement) -> str:
    places = listed([slot.site.place.name for slot in group])
    size = f"{sum(slot.state.params for slot in group):,} parameters"
    has, it, is_, contributes = (
        ("has", "it", "is", "contributes") if len(group) == 1 else ("have", "together they", "are", "contribute")
    )
    start = f"{places} {has} {group[0].state.blueprint}: {size}; {it}"
    found = seen.slots[growth.model.slots.index(group[0])]
    if group[0] in growth.starved:
        return f"{start} {has} had no gradient yet."
    if found.contribution_points is None:
        return f"{start} {is_} not measured yet."
    points = found.contribution_points * len(group)
    noise = noise_points(seen.labels)
    line = f"{start} {contributes} {points:+.2f} points."
    if abs(points) < noise:
        line += f" That is within the noise of {seen.labels:,.0f} validation labels, about {noise:.2f} points."
    if points <= 0 and found.lowers_loss:
        line += " The measures disagree: the validation loss is lower with these seeds. They stay."
    elif points <= 0 and only_training_has_gained(growth, group):
        line += " The measures disagree: your training loss has fallen since these seeds came. They stay."
    elif points < -noise:
        line += " The model does better without them, as seeds_off(model) shows."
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
        places = listed([event.get("slot", "") for event in (first, *others)])
        what = TOLD_EVENTS[first["event"]].format(**first | {"slot": places})
        lines.append(f"Epoch {first['epoch']}: {what} ({first['why']}).")
    return lines


def gain_line(growth: Growth, seen: Measurement) -> str:
    state = growth.state
    metric = "metric" if state.metric == "own metric" else state.metric
    line = (
        f"The validation {metric} went from {state.start_accuracy:.2f} to {seen.metric:.2f}, and the validation loss "
        f"from {state.start_loss:.4g} to {seen.loss:.4g}."
    )
    if growth.progress.unmeasured_epochs and seen is growth.measured:
        line += " Those are the last figures that were measured; the model has trained on since."
    if any(growth.flops.trainable) and growth.model.groups():
        line += " The model's own weights trained too, so not all of that is due to what was added."
    return line


def cost_line(growth: Growth, own_seconds: float, seconds: float) -> str:
    model = growth.model
    added = model.params - model.host_params
    usage = growth.usage()
    training = max(0, growth.progress.train_flops / (growth.progress.twin_flops or 1) - 1)
    inference = max(0, usage.inference_flops / (usage.twin_inference_flops or 1) - 1)
    return (
        f"Cost: {added:,} more parameters ({added / model.host_params:+.1%}), {inference:.1%} more computation for "
        f"each prediction, and {training:.1%} more in training. Setting up and measuring took {own_seconds:.1f} s "
        f"of {seconds:.1f} s."
    )


def write_report(growth: Growth, seen: Measurement, has_controller: bool, own_seconds: float, seconds: float) -> str:
    groups = growth.model.groups()
    told = [event for event in growth.events if event["event"] in TOLD_EVENTS]
    lines = [gain_line(growth, seen), cost_line(growth, own_seconds, seconds)]
    lines += [seed_line(group, growth, seen) for group in groups]
    if not groups and any(event["event"] == "germinated" for event in told):
        lines.append("The model has no seeds.")
    elif not groups:
        lines.append(f"Nothing was planted: {why_nothing_was_planted(growth, has_controller)}.")
    lines.append(f"After {growth.state.epoch} of {growth.state.epochs} epochs{', this has happened:' if told else '.'}")
    return "\n".join(lines + event_lines(told))


def logged_figures(growth: Growth) -> dict[str, float]:
    """For a trainer's log."""
    state = growth.state
    return {
        "growth/seeds": sum(map(len, growth.model.groups())),
        "growth/added_parameters": growth.model.params - growth.model.host_params,
        "growth/contribution": sum(slot.contribution_points or 0.0 for slot in state.slots),
        "growth/validation_metric": state.val_accuracy,
        "growth/validation_loss": state.val_loss,
        "growth/rollbacks": state.rollbacks,
    }
