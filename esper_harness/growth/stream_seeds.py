"""The seeds for data that keeps changing, and what their controller sees of any model.

`episodes/stream.py` has the same seeds and features as tensors.
"""

import functools
from math import log2, tanh
from types import MappingProxyType

from torch import nn

from esper_core import BlueprintState, Branch, Site, Stage, State
from esper_harness.growth.features import Features
from esper_harness.growth.identity_seeds import IdentitySeed, has_source

# Each is a bypass round a block: its hidden units, and whether they have a ReLU.
SHAPES = MappingProxyType(
    {
        "stream.linear_2": (2, False),
        "stream.linear_6": (6, False),
        "stream.relu_2": (2, True),
        "stream.relu_6": (6, True),
        "stream.relu_16": (16, True),
    }
)


def build(units: int, nonlinear: bool, site: Site) -> nn.Module:
    source = site.read_layout(bypass=True)
    hidden = nn.Sequential(nn.Linear(source.width, units), nn.ReLU() if nonlinear else nn.Identity())
    return IdentitySeed(hidden, units, source, site.layout)


STREAM_BRANCHES = MappingProxyType(
    {
        name: Branch(functools.partial(build, units, nonlinear), has_source, "linear", bypass=True, nonlinear=nonlinear)
        for name, (units, nonlinear) in SHAPES.items()
    }
)


def change(new: float, old: float) -> float:
    """Between -1 and 1, for losses of any scale and sign."""
    return (new - old) / max(abs(new) + abs(old), 1e-12)


def rent_at(state: State, more_params: float = 0.0, more_flops: float = 0.0) -> float:
    """The points that this moment costs. FLOPs are those of a step, as a share of the twin's."""
    params = state.host_params + sum(slot.params for slot in state.slots) + more_params
    return state.prices[0] * log2(params / state.host_params) + state.prices[1] * log2(state.step_flops + more_flops)


def observe(state: State) -> Features:
    now = state.val_accuracy, state.val_loss
    earlier = [now, *zip(reversed(state.accuracy_history), reversed(state.loss_history), strict=True)]
    (accuracy, loss), last, before_last = (earlier[min(ago, len(earlier) - 1)] for ago in range(3))
    scalars = {
        "progress": state.epoch / state.epochs,
        "host_trains": float(state.places[-1].trains),
        "rent": tanh(rent_at(state) / 10),
        "accuracy": min(max(accuracy / 100, 0.0), 1.0),
        "accuracy_change": tanh((accuracy - last[0]) / 40),
        "earlier_accuracy_change": tanh((last[0] - before_last[0]) / 40),
        "accuracy_since_start": tanh((accuracy - state.start_accuracy) / 40),
        "loss_change": change(loss, last[1]),
        "earlier_loss_change": change(last[1], before_last[1]),
        "loss_since_start": change(loss, state.start_loss),
        "loss_over_training": change(loss, state.train_loss),
    }
    slots = range(len(state.slots))
    options = [[offer_features(state, offer, index) for offer in state.blueprints] for index in slots]
    return Features(scalars, [slot_features(state, index) for index in slots], options)


def slot_features(state: State, index: int) -> dict[str, float]:
    slot = state.slots[index]
    own = next((offer for offer in state.blueprints if offer.name == slot.blueprint), None)
    is_fossil = slot.stage == Stage.FOSSILIZED
    without = rent_at(state, -slot.params, -own.flops_share[index]) if own and not is_fossil else rent_at(state)
    return {
        "depth": state.places[index].depth,
        "occupied": float(own is not None),
        "fossil": float(is_fossil),
        "age": tanh(slot.age / 4),
        "seed_nonlinear": float(own is not None and own.nonlinear),
        "seed_size": tanh(4 * slot.params / state.host_params),
        "rent_of_keeping": tanh((rent_at(state) - without) / 6),
        "contribution": tanh((slot.contribution_points or 0.0) / 40),
        "loss_contribution": change(state.val_loss + state.loss_contributions[index], state.val_loss),
    }


def offer_features(state: State, offer: BlueprintState, index: int) -> dict[str, float]:
    is_free = state.slots[index].blueprint is None
    rent = rent_at(state, offer.params[index], offer.flops_share[index]) - rent_at(state) if is_free else 0.0
    return {
        "nonlinear": float(offer.nonlinear),
        "offer_size": tanh(4 * offer.params[index] / state.host_params),
        "offer_rent": tanh(rent / 6),
    }
