"""Find the host inside DDP's or torch.compile's wrapper, and refuse those under which it cannot grow."""

from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from esper_core import UserError
from esper_harness.growth.grown_model import GrownModel

SHARDED = "its weights are sharded over ranks, and a seed's cannot be. Use DistributedDataParallel"
UNSUPPORTED = (
    ("FullyShardedDataParallel", f"FSDP: {SHARDED}"),
    ("FSDPModule", f"FSDP: {SHARDED}"),
    ("DTensor", f"DTensor (FSDP or tensor parallelism): {SHARDED}"),
    ("DeepSpeedEngine", "DeepSpeed: it runs the backward pass and the optimiser out of the grower's sight"),
    ("ScriptModule", "TorchScript: it runs no hooks. Grow the plain module, and trace it after detach()"),
)


class Unwrapped(NamedTuple):
    host: nn.Module
    prefix: str  # that the wrappers add to its names
    group: Any  # DDP's process group, or None


def unwrap(model: nn.Module) -> Unwrapped:
    classes = {kind.__name__ for part in (*model.modules(), *model.parameters()) for kind in type(part).__mro__}
    for name, reason in UNSUPPORTED:
        if name in classes and (name != "ScriptModule" or isinstance(model, torch.jit.ScriptModule)):
            raise UserError(f"a model cannot grow under {reason}")
    if any(p.is_meta for p in model.parameters()):
        raise UserError("the model has weights on the meta device, as when device_map offloads them. Load it whole")
    wrappers = DistributedDataParallel | nn.DataParallel | GrownModel
    prefix = ""
    group = None
    while isinstance(model, wrappers) or type(model).__name__ == "OptimizedModule":  # the last is torch.compile's
        if isinstance(model, DistributedDataParallel):
            group = model.process_group
        elif isinstance(model, nn.DataParallel) and len(model.device_ids) > 1:
            raise UserError("a model cannot grow under DataParallel, whose replicas lack hooks of their own. Use DDP")
        name, model = next(model.named_children())
        prefix += f"{name}."
    return Unwrapped(model, prefix, group)
