"""Load the model that --host names."""

import copy
import runpy
import sys
from collections.abc import Callable
from pathlib import Path

from torch import nn

from esper_core import UserError, random_stream
from esper_harness.base.errors import describe


def host_file(spec: str) -> Path:
    file, _, function = spec.rpartition(":")
    if not file or not function:
        raise UserError(f"--host: expected FILE.py:FUNCTION, not {spec!r}")
    if not Path(file).is_file():
        raise UserError(f"--host: there is no file {file}")
    return Path(file).resolve()


def load_builder(spec: str) -> Callable[[int], nn.Module]:
    """Turn FILE.py:FUNCTION into a function of the number of classes."""
    file = host_file(spec)
    name = spec.rpartition(":")[2]
    if str(file.parent) not in sys.path:
        sys.path.append(str(file.parent))  # so that the file can import its neighbours
    try:
        with random_stream(0):  # weights that it makes on import are then the same in every worker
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
