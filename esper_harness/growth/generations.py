"""The two generations of seeds, and all that follows from which one a table of blueprints holds.

Blended seeds, `BLUEPRINTS`, incubate and are then faded in. Identity seeds start at zero, and join at once.
"""

__all__ = ["has_identity_seeds", "observe"]

from collections.abc import Collection
from dataclasses import dataclass, replace
from types import MappingProxyType

from esper_core import BLUEPRINTS, Blueprints, Branch, Onward, Rules, State
from esper_harness.growth import observe_blended, observe_identity, observe_together
from esper_harness.growth.features import Features, Observe
from esper_harness.growth.identity_seeds import IDENTITY_BLUEPRINTS, IDENTITY_RULES, with_onward_offers
from esper_harness.growth.seed_training import SEED_LR, SeedRate

KNOWN_BLUEPRINTS: Blueprints = MappingProxyType({**BLUEPRINTS, **IDENTITY_BLUEPRINTS})
BLENDED_FAMILIES = ("cnn.", "transformer.")  # a blended seed's name begins with one


@dataclass(frozen=True, slots=True)
class Generation:
    name: str
    rules: Rules
    observe: Observe
    op_prior: tuple[float, ...]  # an untrained agent's logits of WAIT, GERMINATE, CULL and FOSSILIZE
    seed_lr: SeedRate  # None takes the host's rate, where that suits
    most_slots: int  # the blocks that get one, in a model which names none
    slots_at_stage_ends: bool  # in a plain model; otherwise after its repeated blocks
    pairs_slots: bool = False  # a pre-norm block gets a second slot, where a seed changes what its attention sees


BLENDED = Generation(
    name="blended",
    rules=Rules(),
    observe=observe_blended.observe,
    # An untrained controller keeps what it has planted, so that an episode's score says something about the planting.
    op_prior=(1.0, 0.0, -2.0, 3.0),
    seed_lr=None,
    most_slots=4,
    slots_at_stage_ends=True,
)
IDENTITY = Generation(
    name="identity",
    rules=IDENTITY_RULES,
    observe=observe_identity.observe,
    # They pay from the first epoch on, and can be removed for as long as they are not fossils.
    op_prior=(0.0, -1.5, -3.5, -3.5),
    seed_lr=SEED_LR,
    most_slots=8,
    slots_at_stage_ends=False,
)
# With `Onward` offers one decision fills any number of slots. An even spread of 29 holds an even spread of 8, so seeds
# that were saved with the other table still have their slots.
TOGETHER = replace(IDENTITY, observe=observe_together.observe, most_slots=29, pairs_slots=True)
# A table with both needs the blended seeds' gates and features.
MIXED = replace(IDENTITY, name="mixed", rules=BLENDED.rules, observe=BLENDED.observe, op_prior=BLENDED.op_prior)


def generation_of(blueprints: Blueprints) -> Generation:
    is_identity = [isinstance(blueprint, Branch) for blueprint in blueprints.values()]
    if not any(is_identity):
        return BLENDED
    if not all(is_identity):
        return MIXED
    return TOGETHER if any(isinstance(blueprint, Onward) for blueprint in blueprints.values()) else IDENTITY


def generation_in(state: State) -> Generation:
    """That of the table which the state was made from."""
    is_blended = [not b.branch and b.name.startswith(BLENDED_FAMILIES) for b in state.blueprints]
    if not any(is_blended):
        return TOGETHER if observe_identity.has_onward_offers(state) else IDENTITY
    return BLENDED if all(is_blended) else MIXED


def table_with(names: Collection[str]) -> Blueprints:
    """Esper's own table for a controller that knows these blueprints. Those of a user's are left out."""
    together = with_onward_offers(IDENTITY_BLUEPRINTS)
    known = set(names) & (BLUEPRINTS.keys() | together.keys())
    return next((table for table in (BLUEPRINTS, IDENTITY_BLUEPRINTS, together) if known <= table.keys()), BLUEPRINTS)


def has_identity_seeds(state: State) -> bool:
    return generation_in(state) in (IDENTITY, TOGETHER)


def observe(state: State) -> Features:
    """The observation that goes with the state's blueprints."""
    return generation_in(state).observe(state)


def observe_as_together(state: State) -> Features:
    """For a controller that learned with offers to plant together, and now plays a table that may have none."""
    return TOGETHER.observe(state) if has_identity_seeds(state) else observe(state)
