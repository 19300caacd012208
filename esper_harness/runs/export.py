"""--export hands a grown model back: as a program that needs only torch, and as a module to train further."""

import io
import json
import os
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from esper_core import UserError
from esper_harness.base.checkpoint import save_checkpoint
from esper_harness.base.errors import RunFailure, describe
from esper_harness.base.files import atomic
from esper_harness.growth.grown_model import GrownModel
from esper_harness.own_loop.loading import EXPORT_VERSION, weights_file
from esper_harness.tasks.environment import Setup


def rebuild(setup: Setup, number: int) -> tuple[GrownModel, Tensor]:
    """The task's untrained model and an example, on the CPU and in the usual memory layout."""
    setup = setup.variant(number)
    host = setup.build_host(number).cpu()
    example = setup.example(number)
    if not isinstance(example, Tensor):
        raise UserError("--export needs a host that takes one tensor")
    for parameter in host.parameters():
        parameter.data = parameter.data.clone(memory_format=torch.contiguous_format)
    example = example.cpu().clone(memory_format=torch.contiguous_format)
    return GrownModel(host, setup.slots, example, setup.blueprints, setup.rules), example


@torch.no_grad()
def to_program(model: GrownModel, example: Tensor) -> torch.export.ExportedProgram:
    program = torch.export.export(model.eval(), (example,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    for node in program.graph.nodes:  # stack traces would carry the author's paths and source lines
        node.meta.pop("stack_trace", None)
    return program


def check_exportable(setup: Setup) -> None:
    model, example = rebuild(setup, 0)
    try:
        to_program(model, example)
    except Exception as error:
        raise UserError(f"--export: torch.export cannot trace this host: {describe(error).splitlines()[0]}") from error


def export_model(file: Path, setup: Setup, number: int, weights: bytes, result: Mapping[str, float]) -> None:
    state = torch.load(io.BytesIO(weights), "cpu", weights_only=True)
    model, example = rebuild(setup, number)
    model.load_state_dict(state)
    about = {
        "format_version": EXPORT_VERSION,
        "input_shape": list(example.shape[1:]),
        "input_dtype": str(example.dtype).removeprefix("torch."),
        "task": number,
        **result,
        "seeds": {s.site.place.name: s.state.blueprint for s in model.slots if s.state.blueprint},
    }
    task = setup.task.variant(number)
    about |= task.export_facts()
    slots = [slot.site.place.name for slot in model.slots]
    saved = {"grown model": state, "slots": slots, "built_in": task.export_recipe(number), "about": about}
    buffer = io.BytesIO()
    try:
        torch.export.save(to_program(model, example), buffer, extra_files={"esper.json": json.dumps(about)})
    except Exception as error:
        rescued = file.with_name(f"{file.stem}.unexported.grown.pt")
        save_checkpoint(rescued, saved)
        raise RunFailure(f"--export failed with {describe(error)}. The weights are in {rescued}") from error
    with atomic(file) as program:  # it is on the disk before the weights take the place of the earlier ones
        program.write(buffer.getvalue())
        program.flush()
        os.fsync(program.fileno())
        save_checkpoint(weights_file(file), saved)
