"""A grower's report: what was planted where and why, and what it cost."""

import itertools
from types import MappingProxyType
from typing import Any

from esper_harness.growth.epoch_cycle import Growth
from esper_harness.growth.grown_model import Group, contribution_of

__all__: list[str] = []

TOLD_EVENTS = MappingProxyType(
    {
        "germinated": "planted {blueprint} in {slot}",
        "culled": "removed {blueprint} from {slot}",
        "fossilized": "made {blueprint} in {slot} permanent",
        "rollback": "rolled back for a {cause}",
    }
)


def seed_line(group: Group) -> str:
    state = group[0].state
    places = ", ".join(slot.site.place.name for slot in group)
    size = f"{sum(slot.state.params for slot in group):,} parameters"
    if len(group) > 1:
        worth = (
            "are not measured yet"
            if state.contribution_points is None
            else f"contribute {contribution_of(group):+.2f} points"
        )
        return f"{places} have {state.blueprint}: {size}; together they {worth}."
    worth = (
        "is not measured yet"
        if state.contribution_points is None
        else f"contributes {contribution_of(group):+.2f} points"
    )
    return f"{places} has {state.blueprint}: {size}; it {worth}."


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


def write_report(growth: Growth, own_seconds: float, seconds: float) -> str:
    state, model = growth.state, growth.model
    lines = [
        f"After {state.epoch} of {state.epochs} epochs, the validation {state.metric} is {state.val_accuracy:.2f}. "
        f"It began at {state.start_accuracy:.2f}."
    ]
    if state.unmeasured_epochs:
        lines[0] += f" It was last measured after epoch {state.epoch - state.unmeasured_epochs}."
    told = [event for event in growth.events if event["event"] in TOLD_EVENTS]
    lines += event_lines(told)
    lines += map(seed_line, model.groups())

    added = model.params - model.host_params
    if not added:
        lines.append("The model has no seeds." if told else "Nothing was planted.")
    flops = max(0, growth.progress.train_flops / (growth.progress.twin_flops or 1) - 1)
    lines.append(
        f"Cost: {added:,} parameters ({added / model.host_params:+.1%}) and {flops:+.1%} training FLOPs. "
        f"Setting up and measuring took {own_seconds:.1f} s of {seconds:.1f} s."
    )
    return "\n".join(lines)
