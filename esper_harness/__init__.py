"""All that Esper's scripts share. Each folder imports only from those below it here, and from the core.

runs/      from a command line to a run folder, and its verdict
episodes/  many tasks at once, as a learner sees them
tasks/     what is trained: `Task`, the built-in ones, the zoo and data
own_loop/  growth in a user's loop
growth/    one growing model: its seeds, their training, measuring, and what a controller sees
base/      plumbing

A folder's `__all__` is its public part.
"""

import sys
from typing import Any

from esper_harness import released

__all__: list[str] = []

sys.meta_path.insert(0, released.OldPaths())


def __getattr__(name: str) -> Any:
    if name in released.MOVED_MODULES:
        return released.moved_module(name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
