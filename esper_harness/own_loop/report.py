"""A grower's report: what was planted where and why, and what it cost."""

from types import MappingProxyType

from esper_core import SeedSlot
from esper_harness.growth.epoch_cycle import Growth

__all__: list[str] = []

TOLD_EVENTS = MappingProxyType(
    {
        "germinated": "planted {blueprint} in {slot}",
        "culled": "removed {blueprint} from {slot}",
        "fossilized": "made {blueprint} in {slot} permanent",
        "rollback": "rolled back for a {cause}",
    }
)


def seed_line(slot: SeedSlot) -> str:
    points = slot.state.contribution_points
    worth = "is not measured yet" if points is None else f"contributes {points:+.2f} points"
    return f"{slot.site.place.name} has {slot.state.blueprint}: {slot.state.params:,} parameters; it {worth}."


def write_report(growth: Growth, own_seconds: float, seconds: float) -> str:
    state, model = growth.state, growth.model
    lines = [
        f"After {state.epoch} of {state.epochs} epochs, the validation {state.metric} is {state.val_accuracy:.2f}. "
        f"It began at {state.start_accuracy:.2f}."
    ]
    told = [event for event in growth.events if event["event"] in TOLD_EVENTS]
    for event in told:
        lines.append(f"Epoch {event['epoch']}: {TOLD_EVENTS[event['event']].format(**event)} ({event['why']}).")
    lines += [seed_line(slot) for slot in model.slots if slot.seed is not None]

    added = model.params - model.host_params
    if not added:
        lines.append("The model has no seeds." if told else "Nothing was planted.")
    flops = max(0, growth.progress.train_flops / (growth.progress.twin_flops or 1) - 1)
    lines.append(
        f"Cost: {added:,} parameters ({added / model.host_params:+.1%}) and {flops:+.1%} training FLOPs. "
        f"Setting up and measuring took {own_seconds:.1f} s of {seconds:.1f} s."
    )
    return "\n".join(lines)
