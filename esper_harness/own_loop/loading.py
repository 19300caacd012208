"""Save a model's seeds, and load a grown model, to use it or to train it further."""

import itertools
import pickle
import warnings
import zipfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

import esper_core as core
from esper_core import UserError
from esper_harness.base.checkpoint import check_version, load_checkpoint
from esper_harness.base.errors import describe
from esper_harness.base.files import write_atomic
from esper_harness.growth.generations import KNOWN_BLUEPRINTS
from esper_harness.growth.grown_model import GrownModel, weight_beside
from esper_harness.growth.host_calls import own_modules, own_parameters, slots_of
from esper_harness.own_loop.anchoring import common_start, lift_anchors, new_holder, renamed, set_anchor
from esper_harness.own_loop.undoing import Undo
from esper_harness.own_loop.wrappers import unwrap

__all__ = ["load_grown", "save_seeds"]

EXPORT_VERSION = 3
WRAPPER_PREFIXES = ("", "base_model.model", "base_model")  # none, and peft's
BASE_SHAPES = "esper_base_model_shapes"  # the key that marks a file of seeds alone


def weights_file(file: Path) -> Path:
    return file.with_name(file.stem + ".grown.pt")


def load_grown(
    file: str | Path | Mapping[str, Tensor],
    host: nn.Module | None = None,
    blueprints: core.Blueprints = core.BLUEPRINTS,
) -> Any:
    """Rebuild a grown model, with a fresh `host` unless it was a built-in one. Pass any `blueprints` of your own.

    From what --export saved, it returns a `GrownModel`. From a grown host's state dict, a .pt, .ckpt or .safetensors
    file of one, or a `save_pretrained` folder, it returns `host`, with the saved weights and seeds. From a file of
    `save_seeds`, it returns `host` with those seeds, and its own weights.
    """
    blueprints = {**KNOWN_BLUEPRINTS, **blueprints}
    if not isinstance(file, Mapping):
        file = Path(file)
        if is_export(file):
            return load_export(file, host, blueprints)
    if host is None:
        raise UserError("a state dict holds no architecture: pass a fresh model as `host`")
    state = dict(file) if isinstance(file, Mapping) else read_state(file, host)
    undo = Undo()
    with undo.call():
        undo.note_attributes(*host.modules())
        lift_anchors(host)
        load_state(host, state, blueprints)
        set_anchor(host)
    return host


def is_export(file: Path) -> bool:
    """Its weights, or its program. That may have been given any name, but not one of a state dict's."""
    if file.name.endswith(".grown.pt") or file.suffix == ".pt2":
        return True
    if not (zipfile.is_zipfile(file) and weights_file(file).is_file()):
        return False
    with zipfile.ZipFile(file) as archive:
        return any(name.endswith("/esper.json") for name in archive.namelist())


def save_seeds(model: nn.Module, path: str | Path) -> None:
    """Write the model's seeds alone, as safetensors. `load_grown(path, base_model)` puts them on a model."""
    host = unwrap(model).host
    seeds, _ = split_seeds(host.state_dict())
    if not seeds:
        warnings.warn(f"the model has no seeds, so {path} holds none", stacklevel=2)
    tensors = {prefix + name: x for prefix, seed in seeds.items() for name, x in seed.items()}
    tensors = {name: x.detach().cpu().contiguous() for name, x in tensors.items()}
    shapes = {prefix: shapes_beside(host, site_in(host, prefix, seed)) for prefix, seed in seeds.items()}
    tensors[BASE_SHAPES] = core.to_record(shapes)
    write_atomic(Path(path), safetensors.torch.save(tensors))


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


def is_safetensors(file: Path) -> bool:
    with file.open("rb") as stream:
        return file.suffix == ".safetensors" or stream.read(10)[8:] == b'{"'


def read_state(path: Path, host: nn.Module) -> dict[str, Any]:
    files = sorted(path.glob("model*.safetensors")) if path.is_dir() else [path] * path.is_file()
    if not files:
        raise UserError(f"there is no saved model at {path}")
    try:
        if not is_safetensors(files[0]):
            return torch.load(path, "cpu", weights_only=True)
        state = {key: value for file in files for key, value in safetensors.torch.load_file(file).items()}
    except (RuntimeError, EOFError, KeyError, IndexError, pickle.UnpicklingError, safetensors.SafetensorError) as error:
        raise UserError(f"{path} is damaged, or is not a state dict: {describe(error).splitlines()[0]}") from error
    if path.is_dir() and hasattr(host, "from_pretrained"):  # it may save the host's own weights under other names
        seeds = {prefix + name: x for prefix, seed in split_seeds(state)[0].items() for name, x in seed.items()}
        return type(host).from_pretrained(path).state_dict() | seeds  # type: ignore[attr-defined]
    return state


def split_seeds(state: Mapping[str, Any]) -> tuple[dict[str, dict[str, Tensor]], dict[str, Any]]:
    """Each seed's entries by their prefix, and the host's own."""
    prefixes = tuple(key.removesuffix(core.RECORD) for key in state if key.endswith(core.RECORD))
    seeds = {p: {key.removeprefix(p): state[key] for key in state if key.startswith(p)} for p in prefixes}
    return seeds, {key: value for key, value in state.items() if not key.startswith(prefixes)}


def site_in(host: nn.Module, prefix: str, seed: Mapping[str, Tensor]) -> core.Site:
    """Where a seed that was saved under this prefix belongs.

    Since it grew, its model may have become a part of another, or have gained or lost a wrapper such as peft's.
    """
    grown = core.Site.from_dict(core.from_record(seed[core.RECORD])["site"])
    then, now = (path.split(".") for path in (grown.path, prefix.removesuffix(".")))
    shared = len(common_start([then[::-1], now[::-1]]))
    saved = renamed(grown, ".".join(then[: len(then) - shared]), ".".join(now[: len(now) - shared]))
    modules = own_modules(host)
    for site, old, new in itertools.product((saved, grown), WRAPPER_PREFIXES, wrapper_names(host)):
        found = renamed(site, old, new)
        if {found.place.name, found.source or ""} <= modules.keys():
            return replace(found, holder=new_holder(found, modules))
    raise UserError(f"the saved model has a seed at {saved.place.name}, and this host has no such module")


def wrapper_names(host: nn.Module) -> list[str]:
    """The names of the host, and of each module inside it that holds all its weights."""
    common = common_start([name.split(".")[:-1] for name, _ in host.named_parameters()])
    return [".".join(common[:length]) for length in range(len(common) + 1)]


def slot_at(host: nn.Module, site: core.Site, blueprints: core.Blueprints) -> core.SeedSlot:
    """The one that is there, or a new one."""
    for slot in slots_of(host):
        if slot.site.place.name == site.place.name:
            slot.blueprints = dict(blueprints) | slot.blueprints
            return slot
    slot = core.SeedSlot(site, blueprints, core.Rules())
    slot.attach(host)
    return slot


def load_state(host: nn.Module, state: dict[str, Any], blueprints: core.Blueprints) -> None:
    """The saved seeds take the place of any that the host has."""
    if "pytorch-lightning_version" in state:
        state = state["state_dict"]
    if any(key.endswith("seeds.0._extra_state") for key in state):
        raise UserError(
            "this state dict has format version 1, which does not say where its seeds grew. Load it as that release "
            "did: GrownModel(host, slots, example).load_state_dict(state)"
        )
    seeds, own = split_seeds(state)
    sites = {prefix: site_in(host, prefix, seed) for prefix, seed in seeds.items()}
    for slot in slots_of(host):
        slot.empty(core.SlotState())
        slot.loaded = True
    if BASE_SHAPES in own:
        for prefix, shapes in core.from_record(own[BASE_SHAPES]).items():
            check_shapes(host, sites[prefix], shapes)
    else:
        load_own_weights(host, own)
    for prefix, seed in seeds.items():
        slot = slot_at(host, sites[prefix], blueprints)
        slot.become(core.from_record(seed.pop(core.RECORD)), weight_beside(host, slot.site.holder))
        slot.load_state_dict(seed)


def shapes_beside(host: nn.Module, site: core.Site) -> dict[str, list[int]]:
    """Of the weights in the slot's module, or else in the last layer before it."""
    place = host.get_submodule(site.place.name)
    module = place if own_parameters(place) else host.get_submodule(site.holder)
    own = set(own_parameters(module))
    return {name: list(p.shape) for name, p in module.named_parameters() if p in own}


def check_shapes(host: nn.Module, site: core.Site, saved: Mapping[str, list[int]]) -> None:
    for name, shape in shapes_beside(host, site).items():
        if saved.get(name, shape) != shape:
            difference = f"at {site.place.name}, its {name} is {saved[name]}, and this one's {shape}"
            raise UserError(f"these seeds grew on another model: {difference}")


def load_own_weights(host: nn.Module, state: dict[str, Any]) -> None:
    """A wrapper's prefix, such as DDP's, is dropped."""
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
