"""Fit a checkpoint's weights to an agent that was edited since: other features, or other modules."""

import warnings
from collections.abc import Sequence
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from esper_harness.base.checkpoint import Checkpoint

SCALARS, SLOTS, OPTIONS = range(3)  # the parts of an observation
# The tensors of the scripts' `Agent` that have an entry for each feature: the axis, how many times the agent's width
# comes before those entries, and the parts that follow each other there.
FEATURE_AXES = MappingProxyType(
    {
        "normalizer.sums": (1, 0, (SCALARS, SLOTS, OPTIONS)),
        "slot_encoder.0.weight": (1, 0, (SCALARS, SLOTS)),
        "encoder.0.weight": (1, 0, (SCALARS,)),
        "blueprint_head.2.weight": (0, 0, (OPTIONS,)),
        "blueprint_head.2.bias": (0, 0, (OPTIONS,)),
        "blend_head.weight": (1, 2, (OPTIONS,)),
    }
)
OP_ROWS = ("op_head.weight", "op_head.bias", "slot_head.2.weight", "slot_head.2.bias")  # one for each op
Feature = tuple[int, str]  # its part and its name


def features_in(layout: Sequence[Sequence[str]], parts: Sequence[int]) -> list[Feature]:
    return [(part, name) for part in parts for name in layout[part]]


def rearranged(weight: Tensor, axis: int, start: int, old: list[Feature], new: list[Feature]) -> Tensor:
    """Along `axis`, from `start` on, the entries of the `old` features become those of the `new`. Others are zero."""
    entries = weight.unbind(axis)
    known = dict(zip(old, entries[start:], strict=False))
    moved = [known.get(feature, torch.zeros_like(entries[0])) for feature in new]
    return torch.stack([*entries[:start], *moved, *entries[start + len(old) :]], axis)


def module_of(name: str) -> str:
    return name.rpartition(".")[0] or name


def fitted_weights(agent: Any, checkpoint: Checkpoint, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """A whole state dict for `agent`, with as much of `weights` as fits. A warning names all that did not."""
    layouts = checkpoint["features"], agent.spec.features
    weights = dict(weights)
    for name, (axis, widths, parts) in FEATURE_AXES.items():
        if name in weights:
            start = widths * checkpoint["network"].get("hidden_size", 0)
            weights[name] = rearranged(weights[name], axis, start, *(features_in(layout, parts) for layout in layouts))

    own = agent.state_dict()
    for name in (name for name in OP_ROWS if name in own and name in weights):
        if own[name].shape[1:] == weights[name].shape[1:]:  # a new op begins as it would in a new agent
            weights[name] = torch.cat([weights[name], own[name][len(weights[name]) :].cpu()])
    anew = {module_of(name) for name in own if name not in weights or weights[name].shape != own[name].shape}
    old, new = (set(features_in(layout, (SCALARS, SLOTS, OPTIONS))) for layout in layouts)
    changes = {
        "new features start with zero weights": {name for _, name in new - old},
        "features that are gone are left out": {name for _, name in old - new},
        "new or replaced modules start anew": anew,
        "weights that are gone are left out": weights.keys() - own.keys(),
    }
    if found := [f"{change}: {', '.join(sorted(names))}" for change, names in changes.items() if names]:
        warnings.warn(f"starting from {checkpoint.get('path', 'a checkpoint')}, {'; '.join(found)}", stacklevel=1)
    return {name: value if module_of(name) in anew else weights[name] for name, value in own.items()}
