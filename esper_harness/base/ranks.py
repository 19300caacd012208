"""The processes of a distributed run. Without a process group, everything here acts as the only rank."""

import functools
import math
import os
import re
import sys
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from esper_core import UserError
from esper_harness.base.errors import RunFailure

T = TypeVar("T")
CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")  # a container's microseconds of CPU time, or "max"; and their period
LOST_CONTACT = re.compile(
    r"time(d )?out|connection (closed|reset|refused)|broken pipe|remote process exited", re.IGNORECASE
)


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def local_cores() -> int:
    """This rank's share of the cores that the process may use."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quota, period = CPU_QUOTA.read_text().split() if CPU_QUOTA.is_file() else ("max", "")
    if quota != "max":
        cores = min(cores, math.ceil(int(quota) / int(period)))
    return max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def gather(items: list[T], group: Any = None) -> list[T]:
    """Every rank's items, in rank order, on every rank."""
    if world_size() == 1:
        return items
    parts: list[Any] = [None] * world_size()
    dist.all_gather_object(parts, items, group)
    return [item for part in parts for item in part]


def patient_group() -> Any:
    """For waits as long as a whole episode, which may be hours. A rank that dies still ends them at once."""
    return dist.new_group(backend="gloo", timeout=timedelta(days=7)) if world_size() > 1 else None


def gather_columns(x: torch.Tensor) -> torch.Tensor:
    """[steps, this rank's environments] -> [steps, all environments]"""
    if world_size() == 1:
        return x
    parts = [torch.empty_like(x) for _ in range(world_size())]
    dist.all_gather(parts, x)
    return torch.cat(parts, 1)


def joined(main: Callable[..., None]) -> Callable[..., None]:
    """Run `main(args)` in torchrun's process group, or in a group of one. Collectives give up after the timeout."""

    @functools.wraps(main)
    def main_in_group(args: Any, *more: Any, **options: Any) -> None:
        if not args.ddp_timeout > 0:
            raise UserError(f"--ddp-timeout must be above 0; got {args.ddp_timeout}")
        args.machine.claim_process()
        backend = "nccl" if args.machine.device.type == "cuda" else "gloo"
        me = os.environ.get("RANK")
        alone: dict[str, Any] = {"store": dist.HashStore(), "rank": 0, "world_size": 1} if me is None else {}
        try:
            dist.init_process_group(backend, timeout=timedelta(seconds=args.ddp_timeout), **alone)
            main(args, *more, **options)
            dist.barrier()
        except RuntimeError as error:
            if not isinstance(error, dist.DistError) and not re.search("gloo|nccl", str(error), re.IGNORECASE):
                raise
            cause = " ".join(str(error).split("Exception raised from")[0].split())  # NCCL's is on a later line
            silence = f"which died or was silent for --ddp-timeout ({args.ddp_timeout:g} s)"
            what = f"lost contact with another rank, {silence}" if LOST_CONTACT.search(cause) else "cannot communicate"
            raise RunFailure(f"rank {me or 0} {what}: {cause}") from error
        finally:
            # After a failure the peers may be gone, and closing the group would wait for them.
            if dist.is_initialized() and (me is None or sys.exception() is None):
                dist.destroy_process_group()

    return main_in_group
