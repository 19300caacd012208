"""Load a grown model, to use it or to train it further."""

import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import esper_core as core
from esper_core import UserError
from esper_harness.base.checkpoint import check_version, load_checkpoint
from esper_harness.base.errors import describe
from esper_harness.growth.generations import KNOWN_BLUEPRINTS
from esper_harness.growth.grown_model import GrownModel
from esper_harness.growth.host_calls import own_modules, slots_of

__all__ = ["load_grown"]

EXPORT_VERSION = 3


def weights_file(file: Path) -> Path:
    return file.with_name(file.stem + ".grown.pt")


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


def load_export(file: Path, host: nn.Module | None, blueprints: core.Blueprints) -> GrownModel:
    saved = load_checkpoint(file if file.name.endswith(".grown.pt") else weights_file(file), needs="grown model")
    about = saved["about"]
    shape = saved["about"]["input_shape"]
    check_version(file, about["format_version"], EXPORT_VERSION)
    dtype = about.get("input_dtype", "int64" if len(shape) == 1 else "float32")  # version 1 had text and images
    if host is None and saved["built_in"] is None:
        raise UserError(f"{file} grew from your own model or the zoo's: pass a fresh one as `host`")
    if host is None:
        host = (core.gpt_host if len(shape) == 1 else core.cnn_host)(*saved["built_in"])
    example = torch.zeros(2, *shape, dtype=getattr(torch, dtype), device=next(host.parameters()).device)
    model = GrownModel(host, saved["slots"], example, blueprints)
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
    present = {slot.site.path for slot in slots_of(host)}
    modules = own_modules(host)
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
