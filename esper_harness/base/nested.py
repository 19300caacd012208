"""Tensors inside tuples, lists, mappings and dataclasses, to any depth."""

import copy
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from dataclasses import fields, is_dataclass
from typing import Any

import torch
from torch import Tensor


def is_record(value: Any) -> bool:
    return is_dataclass(value) and not isinstance(value, type)


def parts_of(value: Any) -> list[Any] | None:
    """What a container holds, or None for anything else."""
    if isinstance(value, tuple | list):
        return list(value)
    if isinstance(value, Mapping):
        return list(value.values())
    return [getattr(value, item.name) for item in fields(value)] if is_record(value) else None


def with_parts(container: Any, parts: list[Any]) -> Any:
    """A container of the same class, which holds these instead."""
    if isinstance(container, tuple | list):
        return container._make(parts) if hasattr(container, "_make") else type(container)(parts)
    if isinstance(container, Mapping) and not isinstance(container, MutableMapping):
        return dict(zip(container, parts, strict=True))
    other = copy.copy(container)
    if isinstance(container, Mapping):
        for key, part in zip(container, parts, strict=True):
            other[key] = part
    else:
        for item, part in zip(fields(container), parts, strict=True):
            object.__setattr__(other, item.name, part)
    return other


def map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    if isinstance(value, Tensor):
        return function(value)
    parts = parts_of(value)
    return value if parts is None else with_parts(value, [map_tensors(function, part) for part in parts])


def to_device(value: Any, device: torch.device) -> Any:
    if isinstance(value, Tensor):  # elsewhere than on CUDA, a copy that does not block can outlive its source
        return value.to(device, non_blocking=device.type == "cuda")
    if hasattr(value, "to") and not isinstance(value, Mapping):  # such as a packed sequence, or a graph
        return value.to(device)
    parts = parts_of(value)
    return value if parts is None else with_parts(value, [to_device(part, device) for part in parts])


def all_tensors(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    return [x for part in parts_of(value) or () for x in all_tensors(part)]


def leaves(value: Any) -> list[Any]:
    parts = parts_of(value)
    return [value] if parts is None else [leaf for part in parts for leaf in leaves(part)]


def concatenated(batches: Sequence[Any], filler: float = 0) -> Any:
    """Batches of one structure as one. Shorter sequences are padded with `filler`, and single numbers are stacked."""

    def join(tensors: Sequence[Tensor]) -> Tensor:
        tensors = torch.atleast_1d(tensors)
        shape = [max(sizes) for sizes in zip(*(x.shape[1:] for x in tensors), strict=True)]
        whole = tensors[0].new_full((sum(map(len, tensors)), *shape), filler)
        for x, rows in zip(tensors, whole.split([len(x) for x in tensors]), strict=True):
            rows[tuple(map(slice, x.shape))] = x
        return whole

    columns = iter(list(zip(*map(all_tensors, batches), strict=True)))
    return map_tensors(lambda _: join(next(columns)), batches[0])
