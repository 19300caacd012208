"""Tuners for hand-written controllers."""

from esper_harness.runs.tuning.evolution import Numbers, evolve
from esper_harness.runs.tuning.races import RaceTuner, Space
from esper_harness.runs.tuning.recipes import RecipeTuner

__all__ = ["Numbers", "RaceTuner", "RecipeTuner", "Space", "evolve"]
