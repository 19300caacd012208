"""Hypothesis, set to draw the same examples in every run. It is not in conftest.py, so test_gpu.py runs without it."""

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

__all__ = ["HealthCheck", "given", "settings", "st"]

settings.register_profile("esper", deadline=None, derandomize=True, database=None)
settings.load_profile("esper")
