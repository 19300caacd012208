"""The least rent that a controller is told, whatever the prices. No score includes it.

A rent is on the whole model's size, so on a large host it is nearly 0 for any seed; and a price may be 0. The least
expected gain would then buy a seed that is a hundred times as large, or that takes several times the FLOPs. And no
price counts the time that measuring takes.
"""

from dataclasses import replace
from math import log2

from esper_core import BlueprintState, Stage, State
from esper_harness.growth.host_calls import MOSTLY_FROZEN
from esper_harness.growth.observe_identity import group_of, own_offer

FLOPS_POINTS = 1.0  # for each doubling of the training FLOPs
SIZE_POINTS = 0.5  # times the square of a seed's doublings: each is dearer than the last, and brings less
# A seed's doublings count from about the larger of these: a share of the host for each slot, and parameters.
SMALL_SHARE, SMALL_PARAMS = 0.001, 4000
MEASURING_POINTS = 3.0  # for planting beside a group in a mostly frozen host, which triples each measurement's cost


def with_thrift(state: State) -> State:
    """The same moment, with no offer's rent for size, or for FLOPs, below what thrift asks."""
    return replace(state, blueprints=tuple(thrifty_offer(state, offer) for offer in state.blueprints))


def thrifty_offer(state: State, offer: BlueprintState) -> BlueprintState:
    """A group counts as its mean seed. Otherwise the same seeds would be planted one by one, which gains less."""
    small = max(SMALL_SHARE * state.host_params / len(state.slots), SMALL_PARAMS)
    rents, compute_rents = [], []
    for slot, params in enumerate(offer.params):
        doublings = log2(1 + params / seeds_in_offer(state, offer, slot) / small)
        for_size = max(offer.rent_points[slot] - offer.compute_rent_points[slot], SIZE_POINTS * doublings**2)
        for_flops = max(offer.compute_rent_points[slot], FLOPS_POINTS * log2(1 + offer.flops_share[slot]))
        rents.append(for_size + for_flops + for_measuring(state, slot))
        compute_rents.append(for_flops)
    return replace(offer, rent_points=tuple(rents), compute_rent_points=tuple(compute_rents))


def for_measuring(state: State, slot: int) -> float:
    """In a slot that has a seed, an offer's rent is that of keeping it, and that stays as it is."""
    is_beside_group = bool(state.groups) and state.slots[slot].blueprint is None
    return MEASURING_POINTS if is_beside_group and state.trainable_share < MOSTLY_FROZEN else 0.0


def seeds_in_offer(state: State, offer: BlueprintState, slot: int) -> int:
    if not (offer.onward and offer.params[slot]):
        return 1
    if state.slots[slot].blueprint and offer is own_offer(state, slot):
        return len(group_of(state, slot))
    later = range(slot + 1, len(state.slots))
    return 1 + sum(state.slots[i].stage == Stage.DORMANT and offer.params[i] > 0 for i in later)
