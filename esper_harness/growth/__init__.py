"""One growing model: its seeds, their training, measuring, and what a controller sees.

Begin at `epoch_cycle.py`, which calls the others.
"""

from esper_harness.growth.features import Features
from esper_harness.growth.generations import has_identity_seeds, observe
from esper_harness.growth.grown_model import GrownModel
from esper_harness.growth.identity_seeds import IDENTITY_BLUEPRINTS, IDENTITY_RULES, IdentitySeed, with_onward_offers
from esper_harness.growth.observe_identity import (
    PRICED_FEATURES,
    group_contribution,
    group_of,
    has_onward_offers,
    rent_of_keeping,
)
from esper_harness.growth.observe_together import is_priced
from esper_harness.growth.thrift import charging_thrift, with_thrift

__all__ = [
    "IDENTITY_BLUEPRINTS",
    "IDENTITY_RULES",
    "PRICED_FEATURES",
    "Features",
    "GrownModel",
    "IdentitySeed",
    "charging_thrift",
    "group_contribution",
    "group_of",
    "has_identity_seeds",
    "has_onward_offers",
    "is_priced",
    "observe",
    "rent_of_keeping",
    "with_onward_offers",
    "with_thrift",
]
