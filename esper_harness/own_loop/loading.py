"""Load a grown model, to use it or to train it further."""

import itertools
import pickle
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
from esper_harness.base.old_files import BASE_SHAPES, check_base_shapes
from esper_harness.growth.grown_model import GrownModel, weight_beside
from esper_harness.growth.host_calls import own_modules, slots_of
from esper_harness.growth.seed_sets import KNOWN_BLUEPRINTS
from esper_harness.own_loop.anchoring import lift_anchors, new_holder, renamed, set_anchor
from esper_harness.own_loop.base_weights import forget_base_if_unchanged, note_base
from esper_harness.own_loop.saved_folders import files_in, is_of_class, under_own_names
from esper_harness.own_loop.seeds_file import ABOUT, CHECKSUM, common_start, split_seeds, trained_weights
from esper_harness.own_loop.undoing import Undo

EXPORT_VERSION = 3
WRAPPER_PREFIXES = ("", "base_model.model", "base_model")  # none, and peft's


def weights_file(file: Path) -> Path:
    return file.with_name(file.stem + ".grown.pt")


def load_grown(
    file: str | Path | Mapping[str, Tensor],
    host: nn.Module | None = None,
    blueprints: core.Blueprints | None = None,
) -> Any:
    """Rebuild a grown model, with a fresh `host` unless it was a built-in one. Pass any `blueprints` of your own.

    From what --export saved, it returns a `GrownModel`. From a grown host's state dict, a .pt, .ckpt or .safetensors
    file of one, or a `save_pretrained` folder, it returns `host`, with the saved weights and seeds. From a file of
    `save_seeds`, it returns `host` with those seeds and trained weights. If it refuses, `host` is as it was.
    """
    blueprints = {**KNOWN_BLUEPRINTS, **(blueprints or {})}
    if not isinstance(file, Mapping):
        file = Path(file)
        if is_export(file):
            return load_export(file, host, blueprints)
    if host is None:
        raise UserError("a state dict holds no architecture: pass a fresh model as `host`")
    state = dict(file) if isinstance(file, Mapping) else read_state(file, host)
    if any(p.is_meta for p in host.parameters()):
        raise UserError("the host has weights on the meta device, as when device_map offloads them. Load it whole")
    undo = Undo()
    with undo.call():
        undo.note_attributes(*host.modules())
        lift_anchors(host)
        note_base(host)
        load_state(host, state, blueprints, Path("the state" if isinstance(file, Mapping) else file), undo)
        if not any(slot.seed is not None for slot in slots_of(host)):
            forget_base_if_unchanged(host)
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
    undo = Undo()
    with undo.call():
        undo.note_attributes(*host.modules())
        undo.note_tensors([*host.parameters(), *host.buffers()])
        model = GrownModel(host, saved["slots"], example, blueprints)
        try:
            model.load_state_dict(saved["grown model"])
        except RuntimeError as error:
            raise UserError(f"{file} does not fit this host: {str(error)[:600]}") from error
    return model


def is_safetensors(file: Path) -> bool:
    with file.open("rb") as stream:
        return file.suffix == ".safetensors" or stream.read(10)[8:] == b'{"'


def read_state(path: Path, host: nn.Module) -> dict[str, Any]:
    files = files_in(path) if path.is_dir() else [path] * path.is_file()
    if not files:
        raise UserError(f"there is no saved model at {path}")
    try:
        if not is_safetensors(files[0]):
            return torch.load(path, "cpu", weights_only=True)
        state = {key: value for file in files for key, value in safetensors.torch.load_file(file).items()}
    except (RuntimeError, EOFError, KeyError, IndexError, pickle.UnpicklingError, safetensors.SafetensorError) as error:
        raise UserError(f"{path} is damaged, or is not a state dict: {describe(error).splitlines()[0]}") from error
    own = split_seeds(state)[1]
    if path.is_dir() and is_of_class(host, "PreTrainedModel") and ABOUT not in own:
        names = split_seeds(host.state_dict())[1].keys()
        if with_tied_weights(host, own).keys() != names:
            return under_own_names(host, path) | {key: state[key] for key in state.keys() - own.keys()}
    return state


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


def load_state(host: nn.Module, state: dict[str, Any], blueprints: core.Blueprints, source: Path, undo: Undo) -> None:
    """The saved seeds take the place of any that the host has."""
    if "pytorch-lightning_version" in state:
        state = state["state_dict"]
    if any(key.endswith("seeds.0._extra_state") for key in state):
        raise UserError(
            "this state dict has format version 1, which does not say where its seeds grew. Load it as that release "
            "did: GrownModel(host, slots, example).load_state_dict(state)"
        )
    seeds, own = split_seeds(state)
    is_whole = own.keys().isdisjoint([ABOUT, CHECKSUM, BASE_SHAPES])
    weights = trained_weights(host, state, source) if ABOUT in own or CHECKSUM in own else {}
    sites = {prefix: site_in(host, prefix, seed) for prefix, seed in seeds.items()}
    if BASE_SHAPES in own:
        check_base_shapes(own[BASE_SHAPES], host, sites)
    for slot in slots_of(host):
        slot.empty(core.SlotState())
        slot.loaded = True
    if is_whole:
        weights = with_tied_weights(host, without_wrapper_prefix(host, own))
    present = host.state_dict(keep_vars=True)
    undo.note_tensors({present[name] for name in weights if is_filled(present.get(name))}, "cpu")
    try:
        host.load_state_dict(weights, strict=is_whole)
        for prefix, seed in seeds.items():
            slot = slot_at(host, sites[prefix], blueprints)
            slot.become(core.from_record(seed.pop(core.RECORD)), weight_beside(host, slot.site.holder))
            slot.load_state_dict(seed)
    except RuntimeError as error:
        raise UserError(f"{source} does not fit this host: {str(error)[:600]}") from error
    if not is_whole:
        note_base(host, {present[name] for name in weights})


def is_filled(entry: Any) -> bool:
    return isinstance(entry, Tensor) and not nn.parameter.is_lazy(entry)


def without_wrapper_prefix(host: nn.Module, state: dict[str, Any]) -> dict[str, Any]:
    """Such as DDP's."""
    names = host.state_dict().keys()
    prefixes = sorted({key.removesuffix(name) for name in list(names)[:4] for key in state if key.endswith(name)})
    prefix = max(prefixes, key=lambda prefix: sum(prefix + name in state for name in names), default="")
    return {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}


def with_tied_weights(host: nn.Module, state: dict[str, Any]) -> dict[str, Any]:
    """Safetensors holds each only once."""
    weights = dict(host.named_parameters(remove_duplicate=False))
    saved = {weight: state[name] for name, weight in weights.items() if name in state}
    return {name: saved[weight] for name, weight in weights.items() if weight in saved} | state
