"""Plumbing: errors, files and checkpoints, the device, a distributed run's ranks, and intervals."""

from esper_harness.base.checkpoint import load_checkpoint, read_json
from esper_harness.base.errors import RunFailure
from esper_harness.base.files import write_atomic
from esper_harness.base.machine import Machine, fetch
from esper_harness.base.ranks import joined, rank, world_size
from esper_harness.base.stats import estimate

__all__ = [
    "Machine",
    "RunFailure",
    "estimate",
    "fetch",
    "joined",
    "load_checkpoint",
    "rank",
    "read_json",
    "world_size",
    "write_atomic",
]
