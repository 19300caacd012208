"""One growing model: the sets of seeds, their training, measuring, and what a controller sees.

Begin at `epoch_cycle.py`, which calls the others.
"""

from esper_harness.growth.features import Features
from esper_harness.growth.grown_model import GrownModel
from esper_harness.growth.identity_seeds import IdentitySeed
from esper_harness.growth.observe_identity import group_contribution, group_of, rent_of_keeping
from esper_harness.growth.seed_sets import (
    IDENTITY_BLUEPRINTS,
    SEED_SETS,
    SeedSet,
    as_told,
    charging_thrift,
    learners_reward,
    observe,
    with_onward_offers,
)

__all__ = [
    "IDENTITY_BLUEPRINTS",
    "SEED_SETS",
    "Features",
    "GrownModel",
    "IdentitySeed",
    "SeedSet",
    "as_told",
    "charging_thrift",
    "group_contribution",
    "group_of",
    "learners_reward",
    "observe",
    "rent_of_keeping",
    "with_onward_offers",
]
