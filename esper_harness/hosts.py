"""Load a user's model, and choose places for its slots."""

import copy
import runpy
import sys
from collections.abc import Callable
from pathlib import Path

from torch import Tensor, nn

import esper_core as core
from esper_core import UserError
from esper_harness.errors import describe

__all__: list[str] = []

MAX_PICKED_SLOTS = 4
WEIGHTED = (*core.CONVOLUTIONS, nn.Linear, nn.Embedding)
NOT_A_PLACE = (nn.AdaptiveAvgPool2d, nn.AdaptiveMaxPool2d, nn.Flatten, nn.Dropout, nn.Dropout2d, core.GlobalPool)


def host_file(spec: str) -> Path:
    file, _, function = spec.rpartition(":")
    if not file or not function:
        raise UserError(f"--host: expected FILE.py:FUNCTION, not {spec!r}")
    if not Path(file).is_file():
        raise UserError(f"--host: there is no file {file}")
    return Path(file).resolve()


def load_builder(spec: str) -> Callable[[int], nn.Module]:
    """Turn FILE.py:FUNCTION into a function of the number of classes."""
    file, name = host_file(spec), spec.rpartition(":")[2]
    if str(file.parent) not in sys.path:
        sys.path.append(str(file.parent))  # so that the file can import its neighbours
    try:
        function = runpy.run_path(str(file), run_name=file.stem).get(name)
    except Exception as error:
        raise UserError(f"--host: importing {file} failed with {describe(error)}") from error
    if not callable(function):
        raise UserError(f"--host: {file} has no function {name!r}")

    def build(classes: int) -> nn.Module:
        try:
            host = function(num_classes=classes)
        except Exception as error:
            raise UserError(f"--host: {name}(num_classes={classes}) failed with {describe(error)}") from error
        if not isinstance(host, nn.Module) or not any(True for _ in host.parameters()):
            raise UserError(f"--host: {name} must return an nn.Module with parameters, not {type(host).__name__}")
        if any(map(nn.parameter.is_lazy, host.parameters())):
            raise UserError(f"--host: the model has lazy modules; run one batch through it inside {name}")
        return copy.deepcopy(host)  # the function may hand out one pretrained backbone again and again

    return build


def pick_slots(host: nn.Module, example: Tensor) -> list[str]:
    """A few evenly spread ends of blocks: the last module before the next one with weights."""
    small, large = core.trace(host, example, 2), core.trace(host, example, 3)
    order, outputs, modules = [name for name, _ in small], dict(small), dict(host.named_modules())

    def usable(name: str) -> bool:
        return not core.slot_problem([y for n, y in small if n == name], [y for n, y in large if n == name])

    def has_weights(name: str) -> bool:
        return any(isinstance(module, WEIGHTED) for module in modules[name].modules())

    def children(name: str) -> list[str]:
        names = [f"{name}.{child}".lstrip(".") for child, _ in modules[name].named_children()]
        return [leaf for n in names if n in modules for leaf in ([n] if usable(n) else children(n))]

    def ends(parts: list[str]) -> list[str]:
        parts = sorted((n for n in parts if not isinstance(modules[n], NOT_A_PLACE)), key=order.index)
        first = next((i for i, name in enumerate(parts) if has_weights(name)), len(parts))
        found = [a for a, b in zip(parts[first:], parts[first + 1 :], strict=False) if has_weights(b)]
        if parts and outputs[parts[-1]].shape != getattr(outputs[""], "shape", None):  # never the logits
            found.append(parts[-1])
        return [name for name in found if outputs[name].ndim > 2] or found

    parts = children("")
    while len(ends(parts)) < 3:  # open the largest container until there are enough places
        containers = [name for name in parts if sum(map(has_weights, children(name))) > 1]
        if not containers:
            break
        largest = max(containers, key=lambda name: core.count_params(modules[name]))
        parts = [name for name in parts if name != largest] + children(largest)
    found = ends(parts)
    if not found:
        raise UserError("--slots: found no place for a slot in this host; name some modules")
    count = min(len(found), MAX_PICKED_SLOTS)
    return [found[round(i * (len(found) - 1) / max(1, count - 1))] for i in range(count)]
