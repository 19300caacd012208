"""Serve a grown model without Esper: merge its seeds into its weights, or write them as peft's adapter."""

import json
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from esper_core import UserError
from esper_harness.base.files import atomic
from esper_harness.growth.host_calls import own_modules, slots_of
from esper_harness.growth.lora_seeds import LoraSeed, is_transposed, why_not_a_matrix
from esper_harness.own_loop.anchoring import lift_anchors
from esper_harness.own_loop.base_weights import NOTE, differing
from esper_harness.own_loop.seeds_file import split_seeds
from esper_harness.own_loop.undoing import Undo
from esper_harness.own_loop.wrappers import unwrap

PEFT_PREFIX = "base_model.model."
INSTEAD = 'Keep this model with save_seeds, or grow one with Everywhere("identity.lora", at_once=True)'


class Lora(NamedTuple):
    layer: Any
    down: Tensor
    up: Tensor

    def merged_weight(self) -> Tensor:
        weight = self.layer.weight.detach()
        change = self.up.flatten(1).double() @ self.down.flatten(1).double()
        change = change.T if is_transposed(self.layer) else change.view(weight.shape)
        return (weight + change).to(weight.dtype)


@torch.no_grad()
def loras_in(host: nn.Module) -> dict[str, Lora]:
    """By their layers' names. It lifts the anchors, and refuses any seed that cannot merge."""
    lift_anchors(host)
    modules = own_modules(host)
    found = {}
    for slot in (slot for slot in slots_of(host) if slot.state.alpha > 0):
        name = slot.site.place.name
        if not isinstance(slot.seed, LoraSeed):
            raise UserError(f"the {slot.state.blueprint} seed in {name} cannot be merged into a weight. {INSTEAD}")
        if name in modules and (problem := why_not_a_matrix(modules[name])):
            raise UserError(f"{name} {problem} now. Merge its seed before you wrap or quantise the layer")
        if name not in modules or slot not in modules[name].children():
            raise UserError(f"the seed in {name} belongs to a model that holds this one; pass that")
        down, up = slot.seed.matrices()
        if not (down.isfinite().all() and up.isfinite().all()):
            raise UserError(f"the seed in {name} is not finite. grower.detach() gives the last good model")
        found[name] = Lora(modules[name], down, slot.state.alpha * up)
    return found


def merge_seeds(model: nn.Module) -> nn.Module:
    """Add the model's `identity.lora` seeds to its weights, in place. It returns the model, with no trace of Esper."""
    host = unwrap(model).host
    undo = Undo()
    with undo.call():
        undo.note_attributes(*host.modules())
        loras = loras_in(host)
        for slot in slots_of(host):
            slot.remove_from(host)
    for module in host.modules():
        vars(module).pop(NOTE, None)
    with torch.no_grad():
        for lora in loras.values():
            lora.layer.weight.copy_(lora.merged_weight())
    return host


def save_adapter(model: nn.Module, folder: str | Path) -> None:
    """Write the model's `identity.lora` seeds, and the layers that were trained, for `PeftModel.from_pretrained`."""
    host = unwrap(model).host
    if any(hasattr(module, "peft_config") for module in host.modules()):
        raise UserError("this model has a peft adapter of its own; use merge_seeds or save_seeds")
    with Undo().trial() as undo:
        undo.note_attributes(*host.modules())
        loras = loras_in(host)
    modules = own_modules(host)
    whole = whole_modules(host, loras)
    targets = {name: lora for name, lora in loras.items() if not lies_in(name, whole)}
    if not targets:
        raise UserError("the model has no identity.lora seed that peft could hold as a LoRA; use merge_seeds")

    tensors = {name: x for name, x in split_seeds(host.state_dict())[1].items() if lies_in(name, whole)}
    tensors |= {f"{name}.weight": lora.merged_weight() for name, lora in loras.items() if name not in targets}
    rank = max(len(lora.down) for lora in targets.values())
    for name, (_, down, up) in targets.items():  # zeros bring each to the one rank
        tensors[f"{name}.lora_A.weight"] = F.pad(down.movedim(0, -1), (0, rank - len(down))).movedim(-1, 0)
        tensors[f"{name}.lora_B.weight"] = F.pad(up.movedim(1, -1), (0, rank - len(down))).movedim(-1, 1)
    tensors = {PEFT_PREFIX + name: x.cpu().clone(memory_format=torch.contiguous_format) for name, x in tensors.items()}
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM" if type(host).__name__.endswith(("ForCausalLM", "LMHeadModel")) else None,
        "auto_mapping": {"base_model_class": type(host).__name__, "parent_library": type(host).__module__},
        "base_model_name_or_path": getattr(host, "name_or_path", None),
        "r": rank,
        "lora_alpha": rank,
        "lora_dropout": 0.0,
        "bias": "none",
        "fan_in_fan_out": any(is_transposed(lora.layer) for lora in targets.values()),
        "target_modules": target_pattern(targets, [name for name in modules if not lies_in(name, whole)]),
        "modules_to_save": whole or None,
        "inference_mode": True,
    }
    with atomic(Path(folder, "adapter_config.json")) as settings:
        settings.write(json.dumps(config, indent=2).encode())
        settings.flush()  # so that on a full disk neither file is replaced
        with atomic(Path(folder, "adapter_model.safetensors")) as weights:
            weights.write(safetensors.torch.save(tensors, {"format": "pt"}))


def lies_in(name: str, modules: Collection[str]) -> bool:
    return any(f"{name}.".startswith(f"{module}.") for module in modules)


def matched_by(ends: Collection[str], names: Collection[str]) -> set[str]:
    """peft takes a name in a list to mean every module whose name ends in it."""
    dotted = tuple(f".{end}" for end in ends)
    return {name for name in names if f".{name}".endswith(dotted)}


def target_pattern(targets: Collection[str], names: Collection[str]) -> list[str] | str:
    """The simplest that means just these, since some servers take only short names."""
    for ends in ({name.rpartition(".")[2] for name in targets}, targets):
        if matched_by(ends, names) == set(targets):
            return sorted(ends)
    return "|".join(map(re.escape, targets))


def whole_modules(host: nn.Module, seeded: Collection[str]) -> list[str]:
    """Those that the adapter must hold whole: the base lacks their weights, or torch would skip peft's LoRA there."""
    changed = differing(host)
    owners = {name.rpartition(".")[0] for name, x in host.state_dict(keep_vars=True).items() if x in changed}
    modules = own_modules(host)
    for name in seeded:
        parent = modules[name.rpartition(".")[0]]
        if isinstance(parent, nn.TransformerEncoderLayer) and parent.self_attn.batch_first:  # it has a fused path
            owners.add(name)
    whole = matched_by(owners, modules) | owners
    for name in whole:
        if not name or type(modules.get(name)) in (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict):
            raise UserError(f"an adapter cannot hold what was trained in {name or 'the model itself'}; use merge_seeds")
    return sorted(name for name in whole if not lies_in(name, whole - {name}))
