"""The front door for a user's loop, and all that Esper's scripts share.

Each folder imports only from those below it here, and from the core. Its `__all__` is its public part.

runs/         from a command line to a run folder, and its verdict
episodes/     many tasks at once, as a learner sees them
tasks/        what is trained: `Task`, the built-in ones, the zoo and data
own_loop/     growth in a user's loop
controllers/  observations as tensors, the shipped agents, and fixed plans
growth/       one growing model: the sets of seeds, their training, measuring, and what a controller sees
base/         plumbing
"""

import importlib
from typing import Any

from esper_harness.controllers import Everywhere, load_controller
from esper_harness.own_loop import Grower, WholeSet, load_grown, merge_seeds, save_adapter, save_seeds, seeds_off

__all__ = [
    "Everywhere",
    "Grower",
    "WholeSet",
    "load_controller",
    "load_grown",
    "merge_seeds",
    "save_adapter",
    "save_seeds",
    "seeds_off",
]


def __getattr__(name: str) -> Any:
    """The callbacks are imported when they are asked for, since each needs its own library."""
    modules = {"GrowerCallback": "trainer_callback", "LightningGrower": "lightning_callback"}
    if name not in modules:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.own_loop.{modules[name]}"), name)
