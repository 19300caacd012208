"""An observation: a `State` as named numbers."""

from collections.abc import Callable
from dataclasses import dataclass

from esper_core import State


@dataclass(slots=True)
class Features:
    """Named numbers. Add or delete entries as you like, as long as every state gives the same names."""

    scalars: dict[str, float]
    slots: list[dict[str, float]]  # [slot]
    options: list[list[dict[str, float]]]  # [slot][blueprint]


Observe = Callable[[State], Features]
