"""Many tasks at once, as a learner sees them."""

from esper_harness.episodes.episode_log import Finished
from esper_harness.episodes.policy import (
    AgentController,
    Normalizer,
    action_odds,
    gumbel_noise,
    load_agent,
    saved_agent,
)
from esper_harness.episodes.pool import Episode, Pool
from esper_harness.episodes.vector import (
    HEADS,
    PADDING,
    GrowthEnvs,
    Obs,
    Spec,
    Step,
    VectorEnv,
    encode,
    flat_obs,
    flat_spec,
    growth_spec,
)

__all__ = [
    "HEADS",
    "PADDING",
    "AgentController",
    "Episode",
    "Finished",
    "GrowthEnvs",
    "Normalizer",
    "Obs",
    "Pool",
    "Spec",
    "Step",
    "VectorEnv",
    "action_odds",
    "encode",
    "flat_obs",
    "flat_spec",
    "growth_spec",
    "gumbel_noise",
    "load_agent",
    "saved_agent",
]
