"""Growth in a user's own training loop."""

from esper_harness.own_loop.grower import Grower
from esper_harness.own_loop.loading import load_grown

__all__ = ["Grower", "load_grown"]
