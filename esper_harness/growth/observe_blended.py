"""What a controller of the blended seeds sees. Every feature lies between -1 and 1."""

from math import log2, log10, tanh

from esper_core import BLENDS, KINDS, Action, BlueprintState, Op, Stage, State
from esper_harness.growth.features import Features

SEEN_STAGES = tuple(stage for stage in Stage if stage not in (Stage.CULLED, Stage.RESETTING))  # those last no time
VANISHING_RMS, EXPLODING_RMS = 1e-7, 10.0


def observe(state: State) -> Features:
    shapes = {blueprint.name: blueprint_features(blueprint) for blueprint in state.blueprints}
    empty = dict.fromkeys(next(iter(shapes.values())), 0.0)
    slots = [slot_features(state, i) | shapes.get(slot.blueprint or "", empty) for i, slot in enumerate(state.slots)]
    options = [
        [
            shapes[b.name] | {"rent": tanh(b.rent_points[i] / 4), "failure_penalty": tanh(b.failure_penalty)}
            for b in state.blueprints
        ]
        for i in range(len(state.slots))
    ]
    return Features(global_features(state), slots, options)


def global_features(state: State) -> dict[str, float]:
    features = {
        "time_left": 1 - state.epoch / state.epochs,
        "epochs_left": tanh((state.epochs - state.epoch) / 8),
        "epochs_done": tanh(state.epoch / 3),
        "train_loss": tanh(state.train_loss / 3),
        "val_loss": tanh(state.val_loss / 3),
        "val_accuracy": max(-1.0, min(1.0, state.val_accuracy / 100)),
        "plateau": tanh(state.plateau_epochs / 4),
        "stabilised": state.stabilised,
        "rent": tanh(state.rent_points / 6),
        "rollbacks": tanh(state.rollbacks),
    }
    losses = (state.val_loss, *state.loss_history[::-1])
    accuracies = (state.val_accuracy, *state.accuracy_history[::-1])
    for ago in range(3):
        known = ago + 1 < len(losses)
        features[f"loss_change_{ago}"] = tanh(2 * (losses[ago] - losses[ago + 1])) if known else 0.0
        features[f"accuracy_change_{ago}"] = tanh((accuracies[ago] - accuracies[ago + 1]) / 15) if known else 0.0
    return features


def slot_features(state: State, index: int) -> dict[str, float]:
    slot = state.slots[index]
    place = state.places[index]
    contribution = slot.contribution_points or 0.0
    rms = slot.gradient_rms
    return {
        **{f"stage_{stage.name.lower()}": slot.stage == stage for stage in SEEN_STAGES},
        **{f"blend_{blend}": slot.blend == blend for blend in BLENDS},
        "previous_stage": slot.previous_stage / max(Stage),
        "age": tanh(slot.age / 8),
        "epochs_in_stage": tanh(slot.epochs_in_stage / 4) if slot.blueprint else 0.0,
        "alpha": slot.alpha,
        "seed_size": tanh(log2(1 + slot.params / max(1, place.block_params)) / 4),
        "gradient_ratio": tanh(log10(max(slot.gradient_ratio, 1e-6))) if slot.gradient_ratio is not None else 0.0,
        "vanishing": rms is not None and rms < VANISHING_RMS,
        "exploding": rms is not None and rms > EXPLODING_RMS,
        "measured": slot.contribution_points is not None,
        "contribution": tanh(contribution / 20),
        "contribution_trend": tanh(slot.contribution_trend / 10),
        "gain_since_blending": tanh(slot.gain_since_blending / 20),
        "can_fossilize": Action(Op.FOSSILIZE, index) in state.legal,
        "embargo_left": tanh(slot.embargo_left / 2),
        "depth": place.depth,
        "width": tanh(log2(place.width) / 6),
        "spatial_size": tanh(log2(place.spatial_size) / 4),
        "kernel_size": tanh(log2(place.kernel_size)),
        "normalised": place.normalised,
        "block_size": tanh(log2(1 + place.block_params / place.width**2) / 4),
        "log_scale": tanh(place.log_scale / 2),
        "log_gain": tanh(place.log_gain / 2),
        "offset": tanh(log2(1 + abs(place.offset)) / 4),
        "dead_share": place.dead_share,
    }


def blueprint_features(blueprint: BlueprintState) -> dict[str, float]:
    kinds = {f"kind_{kind}": float(blueprint.kind == kind) for kind in KINDS}
    return kinds | {"receptive_field": tanh(log2(blueprint.receptive_field) / 3)}
