"""What a controller of the identity seeds sees. No feature has a unit, so that it carries over to other models.

Every feature lies between -1 and 1. Sizes are clamped to a range, so a larger model looks like one at its end.
"""

from math import asinh, inf, log, log2, tanh

from esper_core import KINDS, BlueprintState, Stage, State, UserError
from esper_harness.growth.features import Features

LAYOUTS = ("vector", "tokens", "map1d", "map2d")


def observe(state: State) -> Features:
    if not state.bends:
        raise UserError("these states are older than the identity seeds' observation; record the episodes again")
    shapes = {blueprint.name: blueprint_features(blueprint) for blueprint in state.blueprints}
    empty = dict.fromkeys(next(iter(shapes.values())), 0.0)
    slots, options = [], []
    for i, slot in enumerate(state.slots):
        slots.append(place_features(state, i) | seed_features(state, i) | shapes.get(slot.blueprint or "", empty))
        options.append([shapes[b.name] | offer_features(state, b, i) for b in state.blueprints])
    return Features(global_features(state), slots, options)


def group_of(state: State, slot: int) -> tuple[int, ...]:
    """The slots that were planted together with this one, or else it alone."""
    return next((group for group in state.groups if slot in group), (slot,))


def group_contribution(state: State, slot: int) -> float:
    return sum(state.slots[i].contribution_points or 0.0 for i in group_of(state, slot))


def own_offer(state: State, slot: int) -> BlueprintState | None:
    """The offer whose figures, in this slot, are those of the seed or the group that is there."""
    name = state.slots[slot].blueprint
    if len(group_of(state, slot)) > 1:
        name = f"{name}_onward"
    return next((b for b in state.blueprints if b.name == name), None)


def rent_of_keeping(state: State, slot: int) -> float:
    """The points that a cull would save."""
    own = own_offer(state, slot)
    return own.rent_points[slot] if own else 0.0


def on_log_scale(x: float, low: float, high: float) -> float:
    """-1 at `low` and below, 1 at `high` and above."""
    return 2 * log(min(max(x, low), high) / low) / log(high / low) - 1


def in_points(points: float) -> float:
    """As fine around one point as around thirty, since gains and rents of both sizes have to be compared."""
    return tanh(asinh(points) / 5)


def relative_change(new: float, old: float) -> float:
    """Near the logarithm of their ratio, but bounded, and safe for a loss of any sign."""
    return 2 * (new - old) / max(abs(new) + abs(old), 1e-12)


def global_features(state: State) -> dict[str, float]:
    progress = state.epoch / state.epochs
    seeds = sum(slot.blueprint is not None for slot in state.slots)
    named = {
        "progress": progress,
        "early_progress": tanh(6 * progress),
        "begun": state.epoch > 0,
        "steps": on_log_scale(state.steps / progress, 64, 1024) if progress else 0.0,
        "validation_labels": on_log_scale(state.validation_labels, 64, 2048),
        "metric": min(max(state.val_accuracy / 100, 0.0), 1.0),
        "headroom": on_log_scale(100 - state.val_accuracy, 1, 200),
        "is_accuracy": state.metric.endswith("accuracy"),
        "gain": in_points(state.val_accuracy - state.start_accuracy),
        "loss_change": relative_change(state.val_loss, state.start_loss) / 2,
        "fine_loss_change": in_points(100 * relative_change(state.val_loss, state.start_loss)),
        "overfitting": tanh(2 * relative_change(state.val_loss, state.train_loss)),
        "plateau": tanh(4 * state.plateau_epochs / state.epochs),
        "rollbacks": tanh(state.rollbacks),
        "rent": tanh(state.prices[0] / 4),
        "compute_rent": tanh(state.prices[1] / 4),
        "charged": tanh(state.rent_points / 6),
        "host_size": on_log_scale(state.host_params, 500, 200_000),
        "room": on_log_scale(state.room_params / max(state.host_params, 1), 0.03, 4),
        "trainable_share": state.trainable_share,
        "wholly_frozen": state.trainable_share == 0,
        "slots": on_log_scale(len(state.slots), 2, 8),
        "seeds": tanh(seeds / 3),
        "grown": tanh(log2(1 + sum(slot.params for slot in state.slots) / max(state.host_params, 1))),
        "all_contributions": in_points(sum(slot.contribution_points or 0.0 for slot in state.slots)),
        "failures": tanh(sum(blueprint.failure_penalty for blueprint in state.blueprints)),
    }
    losses = (state.val_loss, *state.loss_history[::-1])
    metrics = (state.val_accuracy, *state.accuracy_history[::-1])
    for ago in range(3):
        known = ago + 1 < len(losses)
        named[f"loss_change_{ago}"] = in_points(100 * relative_change(losses[ago], losses[ago + 1])) if known else 0.0
        named[f"metric_change_{ago}"] = in_points(metrics[ago] - metrics[ago + 1]) if known else 0.0
    return named


def place_features(state: State, index: int) -> dict[str, float]:
    place = state.places[index]
    offers = [b for b in state.blueprints if b.params[index]]
    rents = [b.rent_points[index] for b in offers]
    return {
        **{f"layout_{layout}": place.layout == layout for layout in LAYOUTS},
        "source_is_map": place.source_layout.startswith("map"),
        "first": index == 0,
        "last": index == len(state.places) - 1,
        "depth": place.depth,
        "width": on_log_scale(place.width, 4, 192),
        "widening": on_log_scale(place.width / (place.source_width or place.width), 1 / 8, 8),
        "spatial_size": on_log_scale(place.spatial_size, 1, 16),
        "kernel_size": on_log_scale(place.kernel_size, 1, 9),
        "normalised": place.normalised,
        "block_share": place.block_params / max(state.host_params, place.block_params, 1),
        "block_density": on_log_scale(place.block_params / place.width**2, 0.5, 20),
        "trains": place.trains,
        "offset": tanh(log2(1 + abs(place.offset))),
        "dead_share": place.dead_share,
        "least_rent": tanh(min(rents, default=0.0) / 2),
        "most_rent": tanh(max(rents, default=0.0) / 6),
        "bypass_rent": tanh(min((b.rent_points[index] for b in offers if b.bypass), default=inf) / 6),
        "conv_rent": tanh(min((b.rent_points[index] for b in offers if b.kind == "conv"), default=inf) / 6),
    }


def seed_features(state: State, index: int) -> dict[str, float]:
    slot = state.slots[index]
    metric_bend, loss_bend = state.bends[index]
    return {
        "dormant": slot.stage == Stage.DORMANT,
        "occupied": slot.blueprint is not None,
        "fossilized": slot.stage == Stage.FOSSILIZED,
        "age": tanh(3 * slot.age / state.epochs),
        "rent_of_keeping": tanh(rent_of_keeping(state, index) / 4),
        "contribution": in_points(slot.contribution_points or 0.0),
        "contribution_trend": in_points(slot.contribution_trend),
        "gain_since_joining": in_points(slot.gain_since_blending),
        "metric_bend": in_points(metric_bend),
        "loss_bend": in_points(100 * loss_bend),
    }


def blueprint_features(blueprint: BlueprintState) -> dict[str, float]:
    kinds = {f"kind_{kind}": float(blueprint.kind == kind) for kind in KINDS if kind != "norm"}
    return kinds | {"bypass": blueprint.bypass, "nonlinear": blueprint.nonlinear}


def offer_features(state: State, blueprint: BlueprintState, index: int) -> dict[str, float]:
    params = blueprint.params[index]
    return {
        "offer_rent": tanh(blueprint.rent_points[index] / 6),
        "offer_size": on_log_scale(params / max(state.host_params, 1), 0.005, 2),
        "offer_flops": on_log_scale(blueprint.flops_share[index], 0.005, 4),
        "offer_share_of_room": min(1.0, params / max(state.room_params, 1)),
        "failure_penalty": tanh(blueprint.failure_penalty),
    }
