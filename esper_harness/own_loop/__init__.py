"""Growth in a user's own training loop."""

from esper_harness.growth.whole_set import WholeSet
from esper_harness.own_loop.anchoring import seeds_off
from esper_harness.own_loop.grower import Grower
from esper_harness.own_loop.loading import load_grown
from esper_harness.own_loop.merging import merge_seeds, save_adapter
from esper_harness.own_loop.seeds_file import save_seeds

__all__ = ["Grower", "WholeSet", "load_grown", "merge_seeds", "save_adapter", "save_seeds", "seeds_off"]
