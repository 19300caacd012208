"""Plumbing: errors, files and checkpoints, the device, a distributed run's ranks, and intervals."""

from esper_harness.base.checkpoint import load_checkpoint, load_state_dicts, read_json, state_dicts
from esper_harness.base.errors import RunFailure
from esper_harness.base.files import write_atomic
from esper_harness.base.machine import Machine, fetch
from esper_harness.base.ranks import gather_columns, joined, rank, world_size
from esper_harness.base.stats import estimate

__all__ = [
    "Machine",
    "RunFailure",
    "estimate",
    "fetch",
    "gather_columns",
    "joined",
    "load_checkpoint",
    "load_state_dicts",
    "rank",
    "read_json",
    "state_dicts",
    "world_size",
    "write_atomic",
]
