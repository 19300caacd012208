"""Hand the grown model back: as a program that needs only torch, and as a module to train further."""

import io
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

import esper_core as core
from esper_core import UserError
from esper_harness.checkpoint import load_checkpoint, save_checkpoint
from esper_harness.env import World
from esper_harness.errors import RunFailure, describe
from esper_harness.files import write_atomic

__all__ = ["load_grown"]

EXPORT_VERSION = 1


def weights_file(file: Path) -> Path:
    return file.with_name(file.stem + ".grown.pt")


def rebuild(world: World, task: int) -> core.GrownModel:
    """The task's untrained model, on the CPU and in the usual memory layout."""
    host = world.build_host(task).to("cpu", memory_format=torch.contiguous_format)  # type: ignore[call-overload]
    example = world.example()[0].cpu().clone(memory_format=torch.contiguous_format)
    return core.GrownModel(host, world.config.slots, example, world.config.blueprints)


def to_program(world: World, model: core.GrownModel) -> torch.export.ExportedProgram:
    example = world.example()[0].cpu().clone(memory_format=torch.contiguous_format)
    program = torch.export.export(model.eval(), (example,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    for node in program.graph.nodes:  # stack traces would carry the author's paths and source lines
        node.meta.pop("stack_trace", None)
    return program


def check_exportable(world: World, task: int) -> None:
    try:
        to_program(world, rebuild(world, task))
    except Exception as error:
        raise UserError(f"--export: torch.export cannot trace this host: {describe(error).splitlines()[0]}") from error


def export_model(file: Path, world: World, task: int, weights: bytes, row: Mapping[str, Any], split: str) -> None:
    state, data, model = torch.load(io.BytesIO(weights), "cpu", weights_only=True), world.data, rebuild(world, task)
    model.load_state_dict(state)
    about = {
        "format_version": EXPORT_VERSION,
        "classes": data.classes,
        "input_shape": list(data.shape),
        "input": "bytes as int64" if data.context else "(pixels - mean) / std for each channel, as float32",
        "pixel_range": [0, 255] if data.tensors["train_x"].dtype == torch.uint8 else "as in the data",
        **data.scaling,
        "task": task,
        f"{split}_accuracy": row["accuracy"],
        "seeds": {s.site.place.name: s.state.blueprint for s in model.slots if s.state.blueprint},
    }
    faults = {fault: list(blocks) for fault, blocks in world.faults(task)[1].items()}
    built_in = None if world.builder else [data.shape[0], len(data.classes), list(world.config.widths), faults]
    saved = {"grown model": state, "slots": list(world.config.slots), "built_in": built_in, "about": about}
    save_checkpoint(weights_file(file), saved)
    buffer = io.BytesIO()
    try:
        torch.export.save(to_program(world, model), buffer, extra_files={"esper.json": json.dumps(about)})
    except Exception as error:
        raise RunFailure(f"--export failed with {describe(error)}. The weights are in {weights_file(file)}") from error
    write_atomic(file, buffer.getvalue())


def load_grown(
    file: str | Path, host: nn.Module | None = None, blueprints: Mapping[str, core.Blueprint] = core.BLUEPRINTS
) -> core.GrownModel:
    """The model that `--export file` saved, ready for more training. Pass a fresh `host` if it was your own."""
    file = Path(file)
    saved = load_checkpoint(file if file.name.endswith(".grown.pt") else weights_file(file), needs="grown model")
    shape = saved["about"]["input_shape"]
    example = torch.zeros(2, *shape, dtype=torch.long if len(shape) == 1 else torch.float32)
    if host is None and saved["built_in"] is None:
        raise UserError(f"{file} grew from your own model: pass a fresh one as `host`")
    if host is None:
        host = (core.gpt_host if len(shape) == 1 else core.cnn_host)(*saved["built_in"])
    model = core.GrownModel(host, saved["slots"], example.to(next(host.parameters()).device), blueprints)
    model.load_state_dict(saved["grown model"])
    return model
