"""Frozen models that release 0.2 pickled whole name a hook by this path."""

from esper_harness.own_loop.frozen_hosts import allow_backward as allow_backward
