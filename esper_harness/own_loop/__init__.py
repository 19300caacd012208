"""Growth in a user's own training loop."""

from esper_harness.growth.metrics import WholeSet
from esper_harness.own_loop.grower import Grower
from esper_harness.own_loop.loading import load_grown, save_seeds

__all__ = ["Grower", "WholeSet", "load_grown", "save_seeds"]
