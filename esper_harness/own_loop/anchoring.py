"""Keep seeds in a model whose layers are replaced, as merging an adapter, fusing and quantising do.

A slot lives in one of its host's layers, and runs from hooks on others. Before the model runs, is saved or is loaded,
an anchor looks whether that still holds, and puts back what has come loose.
"""

import sys
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.module_tracker import ModuleTracker

import esper_core as core
from esper_core import SeedSlot, UserError
from esper_harness.growth.grown_model import weight_beside
from esper_harness.growth.host_calls import muting, own_modules, slots_of
from esper_harness.own_loop.saved_folders import guard_saving, stop_guarding
from esper_harness.own_loop.seeds_file import common_start, split_seeds

CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)  # a slot in one of these would be run as a layer


def join(*names: str) -> str:
    return ".".join(name for name in names if name)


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


def adapters_are_disabled(root: nn.Module) -> bool | None:
    """What peft's switches say, or None for a model that has none."""
    layer = next((it for it in root.modules() if isinstance(getattr(it, "disable_adapters", None), bool)), None)
    if layer is None:
        prompts_are_on = getattr(root, "has_active_enabled_adapter", None)  # prompts have no layers
        return None if prompts_are_on is None else not prompts_are_on
    hooks = layer._forward_pre_hooks.values()  # by which a call's `adapter_names` reach the layers
    names = {name for hook in hooks for name in getattr(hook, "keywords", {}).get("adapter_names", ())}
    if "__base__" in names and len(names) > 1:
        raise UserError('seeds are on or off for a whole batch, so adapter_names cannot mix "__base__" with others')
    return bool(layer.disable_adapters) or "__base__" in names


def is_whole_state(root: nn.Module, state: Mapping[str, Any], prefix: str) -> bool:
    """Whether it has all the root's own weights and statistics, under one name at least."""
    own = split_seeds(root.state_dict(keep_vars=True))[1]
    floats = {name: x for name, x in own.items() if isinstance(x, Tensor) and x.is_floating_point()}
    found = {x for name, x in floats.items() if getattr(state.get(prefix + name), "shape", None) == x.shape}
    return found.issuperset(floats.values())


class Anchor:
    """It hangs on the model inside any wrapper, such as peft's, since that is what remains when the wrapper goes."""

    has_adapters = False

    def __init__(self, host: nn.Module, slots: list[SeedSlot]) -> None:
        self.slots = slots
        paths = [name.split(".")[:-1] for name, _ in host.named_parameters()]
        paths += [slot.site.place.name.split(".")[:-1] for slot in slots]
        paths += [slot.site.source.split(".") for slot in slots if slot.site.source is not None]
        self.root = ".".join(common_start(paths))
        self.identities = identities(host)
        root = host.get_submodule(self.root)
        self.link(root)
        self.has_adapters = adapters_are_disabled(root) is not None
        self.hooks = [
            root.register_forward_pre_hook(self.begin_pass, prepend=True),
            root.register_forward_pre_hook(self.before_use),
            root.register_state_dict_pre_hook(self.before_saving),
            root.register_load_state_dict_pre_hook(self.before_loading),
        ]

    def link(self, root: nn.Module) -> None:
        self.module = weakref.ref(root)  # or the model would outlive its last reference
        for slot in self.slots:
            vars(slot)["is_off"] = self.adapters_are_off

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"module": self.module() if "module" in vars(self) else None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        root = state.pop("module", None)
        vars(self).update(state)
        if root is not None:
            self.link(root)

    def adapters_are_off(self) -> bool:
        """The slots ask, since peft calls the root's `forward` directly, past its hooks."""
        root = self.module()
        if root is None or not (self.has_adapters or hasattr(root, "peft_config")):
            return False
        return bool(adapters_are_disabled(root))

    def begin_pass(self, root: nn.Module, *arguments: Any) -> None:
        if torch.compiler.is_compiling() or ModuleTracker().is_bw:
            return
        for slot in self.slots:
            if slot.source is not None:
                slot.source = None
        if "peft" in sys.modules and any(slot.seed is not None for slot in self.slots):
            self.has_adapters = adapters_are_disabled(root) is not None

    def as_host(self, root: nn.Module) -> nn.Module:
        """The root under its name, as the slots know it."""
        for name in reversed(self.root.split(".")) if self.root else ():
            root = nn.ModuleDict({name: root})
        return root

    def before_use(self, root: nn.Module, *arguments: Any) -> None:
        if not torch.compiler.is_dynamo_compiling() or self.seems_loose(root):
            self.put_back(root)

    def seems_loose(self, root: nn.Module) -> bool:
        """A rough look, which torch.compile can trace."""
        start = len(self.root) + 1 if self.root else 0
        for slot in self.slots:
            holder = root.get_submodule(slot.site.holder[start:])
            place = root.get_submodule(slot.site.place.name[start:])
            if getattr(holder, slot.site.key, None) is not slot or not place._forward_hooks:
                return True
        return False

    @torch.compiler.disable
    def put_back(self, root: nn.Module) -> None:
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

    def before_loading(self, root: nn.Module, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        """A whole state takes away the seeds that it lacks. A part of one leaves them."""
        self.before_use(root)
        seeded = {
            f"{prefix}{name}.": it for name, it in root.named_modules() if it in self.slots and it.seed is not None
        }
        lacking = [slot for path, slot in seeded.items() if not any(key.startswith(path) for key in state)]
        if lacking and is_whole_state(root, state, prefix):
            for slot in lacking:
                slot.empty(core.SlotState())


def anchors_of(module: nn.Module) -> list[Anchor]:
    owners = (owner_of(hook) for hook in module._forward_pre_hooks.values())
    return list(dict.fromkeys(owner for owner in owners if isinstance(owner, Anchor)))


def lift_anchors(host: nn.Module) -> None:
    """Put every seed in its place, under the names that it has in this host, and remove the anchors."""
    stop_guarding(host)
    for name, module in own_modules(host).items():
        for anchor in anchors_of(module):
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
        guard_saving(host)


@contextmanager
def seeds_off(model: nn.Module) -> Iterator[None]:
    """`with seeds_off(model):` gives the model's own outputs, as if it had no seeds."""
    anchored = (slot for module in model.modules() for anchor in anchors_of(module) for slot in anchor.slots)
    with muting({*slots_of(model), *anchored}):
        yield
