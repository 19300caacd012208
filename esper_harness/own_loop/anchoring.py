"""Keep seeds in a model whose layers are replaced, as merging an adapter, fusing and quantising do.

A slot lives in one of its host's layers, and runs from hooks on others. Before the model runs, is saved or is loaded,
an anchor looks whether that still holds, and puts back what has come loose.
"""

import itertools
import traceback
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

import esper_core as core
from esper_core import SeedSlot, UserError
from esper_harness.growth.grown_model import weight_beside
from esper_harness.growth.host_calls import own_modules, slots_of

__all__: list[str] = []

CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)  # a slot in one of these would be run as a layer
PEFT_SAVES = "peft saves only its adapter, and leaves this model's seeds out. Save those with esper_harness.save_seeds"


def join(*names: str) -> str:
    return ".".join(name for name in names if name)


def common_start(paths: Sequence[Sequence[str]]) -> list[str]:
    shared = itertools.takewhile(lambda names: len(set(names)) == 1, zip(*paths, strict=False))
    return [names[0] for names in shared]


def renamed(site: core.Site, old: str, new: str) -> core.Site:
    """For a host in which the module that was called `old` is called `new`."""

    def rename(name: str) -> str:
        return join(new, f"{name}.".removeprefix(f"{old}.").removesuffix(".") if old else name)

    source = None if site.source is None else rename(site.source)
    return replace(
        site, place=replace(site.place, name=rename(site.place.name)), holder=rename(site.holder), source=source
    )


def new_holder(site: core.Site, modules: Mapping[str, nn.Module]) -> str:
    """The old one if it will do. Or else the last layer up to the slot, with weights if any has them."""
    layers = [name for name, module in modules.items() if not isinstance(module, CONTAINERS)]
    weighted = [name for name in layers if list(modules[name].parameters(recurse=False))]
    if site.holder in (weighted or layers):
        return site.holder
    names = list(modules)
    end = max(i for i, name in enumerate(names) if f"{name}.".startswith(f"{site.place.name}."))
    candidates = weighted or layers
    return next((name for name in reversed(candidates) if names.index(name) <= end), candidates[0])


def owner_of(hook: Any) -> Any:
    """The object whose method it is."""
    return getattr(getattr(hook, "hook", hook), "__self__", None)


def is_in_place(slot: SeedSlot, host: nn.Module) -> bool:
    site = slot.site
    try:
        held = host.get_submodule(site.path) is slot
        hooked = slot.on_output in host.get_submodule(site.place.name)._forward_hooks.values()
        reaches_back = slot.bypass and site.source != site.place.name
        fed = not reaches_back or slot.on_source in host.get_submodule(site.source or "")._forward_pre_hooks.values()
    except AttributeError:
        return False
    return held and hooked and fed


def pull_out(slot: SeedSlot, host: nn.Module) -> core.Site:
    """Remove the slot, any copies of it, and their hooks. It returns its site, with the names where those were."""

    def is_ours(other: Any) -> bool:
        return isinstance(other, SeedSlot) and other.site.key == slot.site.key

    found: dict[str, str] = {}
    for name, module in own_modules(host).items():
        if is_ours(dict(module.named_children()).get(slot.site.key)):
            delattr(module, slot.site.key)
            found["holder"] = name
        tables: dict[str, Any] = {
            "place": module._forward_hooks,
            "source": module._forward_pre_hooks,
            "load": module._load_state_dict_pre_hooks,
        }
        for role, hooks in tables.items():
            for number in [number for number, hook in hooks.items() if is_ours(owner_of(hook))]:
                if owner_of(hooks.pop(number)) is slot:
                    found[role] = name
    site = slot.site
    names = own_modules(host)  # a name that is still there counts, also if it now stands for a wrapper
    place = site.place.name if site.place.name in names else found.get("place", site.place.name)
    source = site.source if site.source in names else found.get("source", site.source)
    source = place if site.source == site.place.name else source
    return replace(site, place=replace(site.place, name=place), source=source, holder=found.get("holder", site.holder))


def put_in(slot: SeedSlot, site: core.Site, host: nn.Module) -> None:
    modules = own_modules(host)
    if missing := {site.place.name, site.source or ""} - modules.keys():
        raise UserError(f"the model has a seed at {min(missing)}, and no such module any more")
    slot.site = replace(site, holder=new_holder(site, modules))
    hooks = slot.hooks  # a grower knows its slots by this list
    slot.attach(host)
    hooks += slot.hooks
    slot.hooks = hooks
    slot.to(weight_beside(host, slot.site.holder).device)


def identities(host: nn.Module) -> set[str]:
    return {name for name, module in host.named_modules() if isinstance(module, nn.Identity)}


class Anchor:
    """It hangs on the model inside any wrapper, such as peft's, since that is what remains when the wrapper goes."""

    def __init__(self, host: nn.Module, slots: list[SeedSlot]) -> None:
        self.slots = slots
        paths = [name.split(".")[:-1] for name, _ in host.named_parameters()]
        paths += [slot.site.place.name.split(".")[:-1] for slot in slots]
        paths += [slot.site.source.split(".") for slot in slots if slot.site.source is not None]
        self.root = ".".join(common_start(paths))
        self.identities = identities(host)
        root = host.get_submodule(self.root)
        self.hooks = [
            root.register_forward_pre_hook(self.before_use),
            root.register_state_dict_pre_hook(self.before_saving),
            root.register_load_state_dict_pre_hook(self.before_use),
        ]

    def as_host(self, root: nn.Module) -> nn.Module:
        """The root under its name, as the slots know it."""
        for name in reversed(self.root.split(".")) if self.root else ():
            root = nn.ModuleDict({name: root})
        return root

    def before_use(self, root: nn.Module, *arguments: Any) -> None:
        if torch.compiler.is_dynamo_compiling():
            return
        seeded = [slot for slot in self.slots if slot.seed is not None]
        host = self.as_host(root) if seeded else root
        for slot in seeded:
            if not is_in_place(slot, host):
                self.check_not_fused_away(slot, host)
                put_in(slot, pull_out(slot, host), host)

    def check_not_fused_away(self, slot: SeedSlot, host: nn.Module) -> None:
        """Fusing leaves identities behind. It carries a hook over only from the last of the layers that it joins."""
        modules = own_modules(host)
        if any(slot.on_output in module._forward_hooks.values() for module in modules.values()):
            return
        name = slot.site.place.name
        siblings = [other for other in modules if other.rpartition(".")[0] == name.rpartition(".")[0]]
        it_and_the_next = siblings[siblings.index(name) :][:2] if name in siblings else []
        if (identities(host) - self.identities) & set(it_and_the_next):
            raise UserError(f"{name} has been removed or fused with a later layer, so its seed has no place any more")

    def before_saving(self, root: nn.Module, *arguments: Any) -> None:
        self.before_use(root)
        callers = (frame.f_code.co_name for frame, _ in traceback.walk_stack(None))
        if any(slot.seed is not None for slot in self.slots) and "get_peft_model_state_dict" in callers:
            warnings.warn(PEFT_SAVES, stacklevel=1)


def lift_anchors(host: nn.Module) -> None:
    """Put every seed in its place, under the names that it has in this host, and remove the anchors."""
    for name, module in own_modules(host).items():
        for anchor in [owner_of(hook) for hook in module._forward_pre_hooks.values()]:
            if not isinstance(anchor, Anchor):
                continue
            anchor.before_use(module)
            for hook in anchor.hooks:
                hook.remove()
            for slot in anchor.slots:
                if name != anchor.root or not is_in_place(slot, host):
                    site = pull_out(slot, anchor.as_host(module))
                    if slot.seed is not None:
                        put_in(slot, renamed(site, anchor.root, name), host)


def set_anchor(host: nn.Module) -> None:
    if slots := slots_of(host):
        Anchor(host, slots)
