"""All that Esper's scripts share, and the front door for a user's loop.

Each folder imports only from those below it here, and from the core.

runs/      from a command line to a run folder, and its verdict
episodes/  many tasks at once, as a learner sees them
tasks/     what is trained: `Task`, the built-in ones, the zoo and data
own_loop/  growth in a user's loop
growth/    one growing model: its seeds, their training, measuring, and what a controller sees
base/      plumbing

A folder's `__all__` is its public part.
"""

import importlib
import sys
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from esper_harness import released

if TYPE_CHECKING:
    from esper_harness.own_loop import Grower, WholeSet, load_grown, save_seeds, seeds_off
    from esper_harness.own_loop.lightning_callback import LightningGrower as LightningGrower
    from esper_harness.own_loop.trainer_callback import GrowerCallback as GrowerCallback

# The two callbacks are public too. They are not listed, since `import *` would then need both libraries.
__all__ = ["Grower", "WholeSet", "load_grown", "save_seeds", "seeds_off"]

# Each is imported when it is first asked for.
FRONT_DOOR = MappingProxyType(
    dict.fromkeys(__all__, "own_loop")
    | {"GrowerCallback": "own_loop.trainer_callback", "LightningGrower": "own_loop.lightning_callback"}
)

sys.meta_path.insert(0, released.OldPaths())


def __getattr__(name: str) -> Any:
    if name in FRONT_DOOR:
        return getattr(importlib.import_module(f"{__name__}.{FRONT_DOOR[name]}"), name)
    if name in released.MOVED_MODULES:
        return released.moved_module(name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
