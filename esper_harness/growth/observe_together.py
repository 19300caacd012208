"""What a controller sees where seeds can be planted together: all that it sees of identity seeds, and more.

The further features tell groups from single seeds, and reach to the zoo's deep hosts, where the others are clamped.
"""

from esper_core import BlueprintState, State
from esper_harness.growth import observe_identity
from esper_harness.growth.features import Features
from esper_harness.growth.observe_identity import group_contribution, group_of, in_points, on_log_scale
from esper_harness.growth.thrift import seeds_in_offer


def observe(state: State) -> Features:
    seen = observe_identity.observe(state)
    seen.scalars.update(global_features(state))
    for i, (slot, options) in enumerate(zip(seen.slots, seen.options, strict=True)):
        slot.update(slot_features(state, i))
        for option, blueprint in zip(options, state.blueprints, strict=True):
            option.update(offer_features(state, blueprint, i))
    return seen


def global_features(state: State) -> dict[str, float]:
    return {
        "large_host_size": on_log_scale(state.host_params, 50_000, 1_000_000),
        "widest_place": on_log_scale(max(place.width for place in state.places), 8, 512),
    }


def slot_features(state: State, index: int) -> dict[str, float]:
    members = group_of(state, index)
    return {
        "large_width": on_log_scale(state.places[index].width, 48, 512),
        "group_share": len(members) / len(state.slots) if len(members) > 1 else 0.0,
        "leads_group": len(members) > 1 and members[0] == index,
        "group_contribution": in_points(group_contribution(state, index)),
    }


def offer_features(state: State, blueprint: BlueprintState, index: int) -> dict[str, float]:
    seeds = seeds_in_offer(state, blueprint, index)
    share_of_one_seed = blueprint.params[index] / seeds / max(state.host_params, 1)
    return {
        "onward": blueprint.onward,
        "offer_seeds": on_log_scale(seeds, 1, 8),
        "offer_share_of_slots": seeds / len(state.slots),
        "small_seed_size": on_log_scale(share_of_one_seed, 0.001, 0.05),
        # `offer_rent` flattens out, so that a ruinous seed would look only a little dearer than a costly one.
        "large_offer_rent": min(max(blueprint.rent_points[index] / 30, -1.0), 1.0),
    }
