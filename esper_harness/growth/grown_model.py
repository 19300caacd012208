"""A host with its slots attached."""

import functools
import itertools
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import esper_core as core
from esper_core import (
    Blueprints,
    Inputs,
    Onward,
    Rules,
    SeedSlot,
    Stage,
    UserError,
    count_params,
    main_output,
    migrate_version_1,
)
from esper_harness.growth.batches import as_example
from esper_harness.growth.host_calls import call_host, own_parameters, slots_of
from esper_harness.growth.lora_seeds import layer_sites
from esper_harness.growth.seed_sets import seed_set
from esper_harness.growth.tracing import Call, probe, trace

Group = tuple[SeedSlot, ...]  # in the order in which they run


class Seed(NamedTuple):
    blueprint: str
    gated: bool = False
    joined: bool = True  # False while it incubates, when no gradient flows back through it
    learns: bool = True


def contribution_of(slots: Iterable[SeedSlot]) -> float:
    """A group's: its members hold shares of it."""
    return sum(slot.state.contribution_points or 0.0 for slot in slots)


def activation_statistics(grid: Tensor) -> Tensor:
    """The mean, the standard deviation and the share of dead channels."""
    rows = grid[:32].flatten(0, -2).float()
    mean = rows.mean()
    std = (rows - mean).square().mean().sqrt()
    dead = ((rows - rows[:1]).abs().sum(0) == 0).float().mean()
    return torch.stack([mean, std, dead])


def weight_beside(host: nn.Module, holder: str) -> Tensor:
    """The holder's own, unless it has been quantised."""
    weights = itertools.chain(host.get_submodule(holder).parameters(recurse=False), host.parameters())
    return next(weights, torch.empty(0))


class GrownModel(core.GrownModel):
    """Gives `host` its slots, and looks at them together. The seeds are the host's own: calling it runs them too.

    Slots that the host has already are replaced, and their seeds are carried over.
    """

    fossils_learn = True

    def __init__(
        self,
        host: nn.Module,
        slots: Sequence[str],
        example: Inputs,
        blueprints: Blueprints | None = None,
        rules: Rules | None = None,
        *,
        calls: Sequence[Call] | None = None,  # the host's trace, if the caller has one
    ) -> None:
        super().__init__()
        blueprints = seed_set(blueprints)
        self.host = host
        self.fossils_learn = blueprints.fossils_learn
        self.rules = rules or Rules()
        self.host_params = sum(p.numel() for p in own_parameters(host))
        grown = {slot.site.place.name: slot for slot in slots_of(host) if slot.seed is not None}
        calls = calls or trace(host, example)
        if blueprints.rank:
            sites = layer_sites(slots, calls, as_example(example).samples, blueprints.rank)
        else:
            names = [*slots, *(name for name, slot in grown.items() if name not in slots and not slot.merges)]
            sites = probe(host, names, example, calls, blueprints.pairs_slots)
        for slot in slots_of(host):
            slot.remove_from(host)
        new = [SeedSlot(site, blueprints, self.rules) for site in sites if site.place.name not in grown]
        finished = {call.name: call.finished for call in reversed(calls)}
        self.slots = sorted([*new, *grown.values()], key=lambda slot: finished.get(slot.site.place.name, 0))
        for slot in self.slots:
            slot.blueprints = slot.blueprints | dict(blueprints)
            slot.rules = self.rules
            slot.attach(host)
            if slot.state.blueprint not in (None, *slot.blueprints):
                raise UserError(f"the host has a {slot.state.blueprint} seed, which is not in the blueprint table")
        self.sizes = [{seed: size for seed, size in s.offers().items() if seed[0] in blueprints} for s in self.slots]
        self.onward = {name: b.of for name, b in blueprints.items() if isinstance(b, Onward)}
        self.register_load_state_dict_pre_hook(migrate_version_1)

    @property
    def device(self) -> torch.device:
        return self.neighbour(self.slots[0]).device

    @property
    def params(self) -> int:
        return self.host_params + sum(slot.state.params for slot in self.slots)

    @property
    def room(self) -> float:
        """The parameters that may still be added."""
        return self.rules.max_growth * self.host_params - self.params

    def neighbour(self, slot: SeedSlot) -> Tensor:
        """A weight of the host beside this slot, which tells a new seed its device and precision."""
        return weight_beside(self.host, slot.site.holder)

    def learns(self, slot: SeedSlot) -> bool:
        return slot.seed is not None and (self.fossils_learn or slot.state.stage != Stage.FOSSILIZED)

    def present_seeds(self) -> dict[int, Seed]:
        """The seeds that a training step runs now, by slot."""
        return {
            i: Seed(slot.state.blueprint, slot.gate is not None, slot.state.alpha > 0, self.learns(slot))
            for i, slot in enumerate(self.slots)
            if slot.state.blueprint and (slot.state.alpha > 0 or slot.incubating)
        }

    def groups(self) -> list[Group]:
        """The seeds that were planted together, and each other seed by itself."""
        groups: dict[str, Group] = {}
        for slot in (slot for slot in self.slots if slot.seed is not None):
            name = slot.group or slot.site.place.name
            groups[name] = (*groups.get(name, ()), slot)
        return list(groups.values())

    def members(self, index: int) -> list[int]:
        """The slots that were planted together with this one, or else it alone."""
        group = self.slots[index].group
        return [i for i, slot in enumerate(self.slots) if slot.group == group] if group else [index]

    def onward_sizes(self, index: int, name: str) -> dict[int, int]:
        """The parameters that an `Onward` offer would add in each slot, if this one were free; or has added."""
        seed = self.onward[name], "linear"
        slot = self.slots[index]
        if slot.state.blueprint == self.onward[name] and len(members := self.members(index)) > 1:
            return {i: self.slots[i].state.params for i in members}
        if seed not in self.sizes[index]:
            return {}
        later = [i for i in range(index + 1, len(self.slots)) if self.slots[i].state.stage == Stage.DORMANT]
        return {i: self.sizes[i][seed] for i in (index, *later) if seed in self.sizes[i]}

    def fitting(self, index: int) -> list[tuple[str, str]]:
        """G0: the blueprints and blends that this slot can take now."""
        if self.slots[index].state.stage != Stage.DORMANT:
            return []
        onward = {name: self.onward_sizes(index, name) for name in self.onward}
        sizes = self.sizes[index] | {(name, "linear"): sum(own.values()) for name, own in onward.items() if own}
        room = self.room
        return [seed for seed, params in sizes.items() if params <= room]

    def watch(self, inputs: Inputs) -> tuple[Any, Tensor]:
        """One forward pass: its output, and `activation_statistics` of what the host handed each slot."""
        statistics: dict[SeedSlot, Tensor] = {}

        def note(slot: SeedSlot, module: nn.Module, args: Any, output: Any) -> None:
            statistics[slot] = activation_statistics(slot.site.layout.to_grid(main_output(output)))

        ran: set[nn.Module] = set()
        places = {slot: self.host.get_submodule(slot.site.place.name) for slot in self.slots}
        chains = {slot: place for slot, place in places.items() if isinstance(place, nn.Sequential)}
        layers = {slot: next(filter(count_params, chain), chain) for slot, chain in chains.items()}
        with ExitStack() as hooks:
            for slot, place in places.items():
                hooks.enter_context(place.register_forward_hook(functools.partial(note, slot), prepend=True))
            for layer in layers.values():
                hooks.enter_context(layer.register_forward_pre_hook(lambda module, _: ran.add(module)))
            output = call_host(self.host, inputs)
        for slot, layer in layers.items():
            if slot not in statistics and layer in ran:
                raise UserError(
                    f"the model now runs the layers of {slot.site.place.name} without calling it, which skips its "
                    "slot. Activation checkpointing can do that: switch it on before you make the Grower"
                )
        unreached = torch.zeros(3, device=next(self.host.parameters()).device)
        return output, torch.stack([statistics.get(slot, unreached).to(unreached.device) for slot in self.slots])
