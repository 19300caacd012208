"""Hand a grown model back: as a program that needs only torch, and as a module to train further."""

import io
import json
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import esper_core as core
from esper_core import UserError
from esper_harness.builtin_tasks import BuiltInTask
from esper_harness.checkpoint import check_version, load_checkpoint, save_checkpoint
from esper_harness.env import Setup
from esper_harness.errors import RunFailure, describe
from esper_harness.files import write_atomic
from esper_harness.identity import KNOWN_BLUEPRINTS
from esper_harness.zoo import Zoo

__all__ = ["load_grown"]

EXPORT_VERSION = 2


def weights_file(file: Path) -> Path:
    return file.with_name(file.stem + ".grown.pt")


def rebuild(setup: Setup, number: int) -> tuple[core.GrownModel, Tensor]:
    """The task's untrained model and an example, on the CPU and in the usual memory layout."""
    setup = setup.variant(number)
    host, example = setup.build_host(number).cpu(), setup.example(number)
    if not isinstance(example, Tensor):
        raise UserError("--export needs a host that takes one tensor")
    for parameter in host.parameters():
        parameter.data = parameter.data.clone(memory_format=torch.contiguous_format)
    example = example.cpu().clone(memory_format=torch.contiguous_format)
    return core.GrownModel(host, setup.slots, example, setup.blueprints, setup.rules), example


@torch.no_grad()
def to_program(model: core.GrownModel, example: Tensor) -> torch.export.ExportedProgram:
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
    state, (model, example) = torch.load(io.BytesIO(weights), "cpu", weights_only=True), rebuild(setup, number)
    model.load_state_dict(state)
    about = {
        "format_version": EXPORT_VERSION,
        "input_shape": list(example.shape[1:]),
        "input_dtype": str(example.dtype).removeprefix("torch."),
        "task": number,
        **result,
        "seeds": {s.site.place.name: s.state.blueprint for s in model.slots if s.state.blueprint},
    }
    built_in, task = None, setup.task
    if isinstance(task, BuiltInTask | Zoo) and task.data:
        about |= task.data.about()
    if isinstance(task, BuiltInTask):
        faults = {fault: list(blocks) for fault, blocks in task.draw(number)[1].items()}
        built_in = None if task.host else [task.data.shape[0], len(task.data.classes), list(task.widths), faults]
    buffer, failure = io.BytesIO(), None
    try:
        torch.export.save(to_program(model, example), buffer, extra_files={"esper.json": json.dumps(about)})
    except Exception as error:
        failure = error
    # An earlier program goes first, so that an interruption never leaves it beside weights that are not its own.
    file.unlink(missing_ok=True)
    slots = [slot.site.place.name for slot in model.slots]
    saved = {"grown model": state, "slots": slots, "built_in": built_in, "about": about}
    save_checkpoint(weights_file(file), saved)
    if failure:
        raise RunFailure(
            f"--export failed with {describe(failure)}. The weights are in {weights_file(file)}"
        ) from failure
    write_atomic(file, buffer.getvalue())


def load_grown(
    file: str | Path | Mapping[str, Tensor],
    host: nn.Module | None = None,
    blueprints: core.Blueprints = core.BLUEPRINTS,
) -> Any:
    """Rebuild a grown model, with a fresh `host` unless it was a built-in one. Pass any `blueprints` of your own.

    From what --export saved, it returns a `GrownModel`. From a grown host's state dict, a .pt or .safetensors file of
    one, or a `save_pretrained` folder, it returns `host`, with the saved weights and seeds.
    """
    blueprints = {**KNOWN_BLUEPRINTS, **blueprints}
    if not isinstance(file, Mapping):
        file = Path(file)
        if file.name.endswith(".grown.pt") or weights_file(file).is_file() or file.suffix == ".pt2":
            return load_export(file, host, blueprints)
    if host is None:
        raise UserError("a state dict holds no architecture: pass a fresh model as `host`")
    state = dict(file) if isinstance(file, Mapping) else read_state(file, host)
    load_seeds(host, state, blueprints)
    return host


def load_export(file: Path, host: nn.Module | None, blueprints: core.Blueprints) -> core.GrownModel:
    saved = load_checkpoint(file if file.name.endswith(".grown.pt") else weights_file(file), needs="grown model")
    about, shape = saved["about"], saved["about"]["input_shape"]
    check_version(file, about["format_version"], EXPORT_VERSION)
    dtype = about.get("input_dtype", "int64" if len(shape) == 1 else "float32")  # version 1 had text and images
    if host is None and saved["built_in"] is None:
        raise UserError(f"{file} grew from your own model or the zoo's: pass a fresh one as `host`")
    if host is None:
        host = (core.gpt_host if len(shape) == 1 else core.cnn_host)(*saved["built_in"])
    example = torch.zeros(2, *shape, dtype=getattr(torch, dtype), device=next(host.parameters()).device)
    model = core.GrownModel(host, saved["slots"], example, blueprints)
    model.load_state_dict(saved["grown model"])
    return model


def read_state(path: Path, host: nn.Module) -> dict[str, Any]:
    files = sorted(path.glob("model*.safetensors")) if path.is_dir() else [path] * path.is_file()
    if not files:
        raise UserError(f"there is no saved model at {path}")
    if files[0].suffix != ".safetensors":
        try:
            return torch.load(path, "cpu", weights_only=True)
        except (RuntimeError, EOFError, KeyError, pickle.UnpicklingError) as error:
            raise UserError(f"{path} is damaged, or is not a state dict: {describe(error).splitlines()[0]}") from error
    from safetensors.torch import load_file  # whoever wrote such a file has the package

    state = {key: value for file in files for key, value in load_file(file).items()}
    if path.is_dir() and hasattr(host, "from_pretrained"):  # it may save the host's own weights under other names
        seeds = tuple(key.removesuffix(core.RECORD) for key in state if key.endswith(core.RECORD))
        own = type(host).from_pretrained(path).state_dict()  # type: ignore[attr-defined]
        for prefix in seeds:
            site = core.Site.from_dict(core.from_record(state[prefix + core.RECORD])["site"])
            own |= {f"{site.path}.{key.removeprefix(prefix)}": state[key] for key in state if key.startswith(prefix)}
        return own
    return state


def load_seeds(host: nn.Module, state: dict[str, Any], blueprints: core.Blueprints) -> None:
    """Give `host` a slot for each saved seed, then load everything. A wrapper's prefix, such as DDP's, is dropped."""
    present, modules = {slot.site.path for slot in core.slots_of(host)}, core.own_modules(host)
    for key in [key for key in state if key.endswith(core.RECORD)]:
        site = core.Site.from_dict(core.from_record(state[key])["site"])
        if missing := {site.place.name, site.holder, site.source or ""} - modules.keys():
            raise UserError(f"the saved model has a seed at {min(missing)}, and this host has no such module")
        slot = core.SeedSlot(site, blueprints, core.Rules())
        if slot.site.path not in present:
            slot.attach(host)
    names = host.state_dict().keys()
    prefixes = sorted({key.removesuffix(name) for name in list(names)[:4] for key in state if key.endswith(name)})
    prefix = max(prefixes, key=lambda prefix: sum(prefix + name in state for name in names), default="")
    state = {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}
    for group in tied_names(host):  # safetensors holds a tied weight once
        if saved := group & state.keys():
            state = dict.fromkeys(group, state[min(saved)]) | state
    try:
        host.load_state_dict(state)
    except RuntimeError as error:
        raise UserError(f"the saved state does not fit this host: {str(error)[:600]}") from error


def tied_names(host: nn.Module) -> list[set[str]]:
    names: dict[Tensor, set[str]] = {}
    for name, parameter in host.named_parameters(remove_duplicate=False):
        names.setdefault(parameter, set()).add(name)
    return [group for group in names.values() if len(group) > 1]
