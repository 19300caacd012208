"""Models that release 0.2 pickled whole name their seeds' classes and functions by this path."""

from esper_harness.growth.identity_seeds import *  # noqa: F403
