"""Many tasks at once, as a learner sees them."""

from esper_harness.controllers.encoding import Obs, Spec
from esper_harness.episodes.episode_log import Finished
from esper_harness.episodes.pool import Pool
from esper_harness.episodes.vector import Step, VectorEnv, flat_obs, flat_spec, note_odds

__all__ = ["Finished", "Obs", "Pool", "Spec", "Step", "VectorEnv", "flat_obs", "flat_spec", "note_odds"]
