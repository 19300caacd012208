"""Tell which of a model's weights and buffers are no longer those of its base, the model that it began as.

Each layer carries a note with a few numbers of what it held then. So the notes outlive wrapping, merging and copying.
"""

import math
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from esper_core import spread_sample
from esper_harness.growth.host_calls import own_modules

NOTE = "weights_before_growth"  # the attribute: {a tensor's name: (whether it trains, its fingerprint)}
SAMPLED_NUMBERS = 8
LARGEST = 6e4  # beyond float16's range, as in a mask, all numbers count as one

Fingerprint = list[float]  # the precision, the sum, and a few of the numbers


def as_floats(x: Tensor) -> Tensor:
    x = x.detach().to_dense()
    return (torch.view_as_real(x) if x.is_complex() else x).float()


def fingerprint(x: Tensor) -> Fingerprint:
    floats = as_floats(x)
    numbers = torch.cat([floats.sum()[None], spread_sample(floats, SAMPLED_NUMBERS)])
    precision = torch.finfo(x.dtype).eps if x.is_floating_point() else 0.0
    return [precision, *numbers.nan_to_num().clamp(-LARGEST, LARGEST).tolist()]


def matches(x: Tensor, then: Fingerprint) -> bool:
    """Whether it holds the same numbers, on any device. In another dtype, they may have been rounded."""
    now = fingerprint(x)
    if now == then or len(now) != len(then):
        return now == then
    rounding = 1e-6 if now[0] == then[0] else max(1e-6, now[0], then[0])
    if not all(math.isclose(a, b, rel_tol=rounding, abs_tol=1e-7) for a, b in zip(now[2:], then[2:], strict=True)):
        return False
    scale = abs(then[1]) + 4 * float(as_floats(x).norm().nan_to_num())  # rounding errors add up like a random walk
    return abs(now[1] - then[1]) <= max(rounding, 1e-5) * scale


def tensors_of(host: nn.Module) -> Iterator[tuple[nn.Module, str, Tensor]]:
    """Each of the host's own, with its layer and its name there."""
    for module in own_modules(host).values():
        for name, x in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            if not nn.parameter.is_lazy(x):
                yield module, name, x


def task_heads(host: nn.Module) -> set[Tensor]:
    """Those of transformers' models. `from_pretrained` may draw one anew in each process, even if it is frozen."""
    heads: set[Tensor] = set()
    models: list[Any] = [module for module in host.modules() if hasattr(type(module), "base_model_prefix")]
    for model in models:
        loaded = nn.ModuleList(filter(None, [model.base_model, model.get_output_embeddings()]))
        heads |= set(model.parameters()) - set(loaded.parameters())
    return heads


def note_base(host: nn.Module, trained: Collection[Tensor] = ()) -> None:
    """The host as it stands is the base, unless it has one. The `trained` weights may be new, so are no part of it."""
    is_new = not any(NOTE in vars(module) for module in host.modules())
    trained = {*trained, *task_heads(host)}
    for module, name, x in tensors_of(host):
        note = vars(module).get(NOTE, {})
        trains, then = note.get(name) or (not is_new, fingerprint(x))
        vars(module)[NOTE] = note | {name: (trains or x in trained, then)}


def differing(host: nn.Module) -> set[Tensor]:
    """Those that the base cannot be trusted to have. A layer with no note came later."""
    changed = set()
    for module, name, x in tensors_of(host):
        trains, then = vars(module).get(NOTE, {}).get(name, (True, []))
        if trains or not matches(x, then):
            changed.add(x)
    return changed


def forget_base_if_unchanged(host: nn.Module) -> None:
    notes = ((x, vars(module).get(NOTE, {}).get(name)) for module, name, x in tensors_of(host))
    if all(note and matches(x, note[1]) for x, note in notes):
        for module in host.modules():
            vars(module).pop(NOTE, None)


def share_base(host: nn.Module, copy: nn.Module) -> None:
    theirs = own_modules(copy)
    for name, module in own_modules(host).items():
        if NOTE in vars(module):
            vars(theirs[name])[NOTE] = vars(module)[NOTE]
