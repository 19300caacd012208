"""A host with its slots attached."""

import functools
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from esper_core import (
    BLUEPRINTS,
    RECORD,
    Batches,
    Blueprints,
    Inputs,
    LossFunction,
    Rules,
    SeedSlot,
    SlotState,
    Stage,
    UserError,
    evaluating,
    first_tensor,
    from_record,
    main_output,
    random_stream,
    to_record,
)
from esper_harness.growth.host_calls import call_host, cross_entropy, muting, own_parameters, slots_of, unpack
from esper_harness.growth.tracing import probe

__all__ = ["GrownModel"]


class Seed(NamedTuple):
    blueprint: str
    gated: bool = False
    joined: bool = True  # False while it incubates, when no gradient flows back through it


def activation_statistics(grid: Tensor, source: Tensor | None) -> Tensor:
    """The mean, the standard deviation, the share of dead channels, and the source's RMS."""
    rows = grid[:32].flatten(0, -2).float()
    mean = rows.mean()
    std = (rows - mean).square().mean().sqrt()
    dead = ((rows - rows[0]).abs().sum(0) == 0).float().mean()
    return torch.stack([mean, std, dead, std if source is None else source.float().square().mean().sqrt()])


class GrownModel(nn.Module):
    """Gives `host` its slots, and looks at them together. The seeds are the host's own: calling it runs them too.

    Slots that the host has already are replaced, and their seeds are carried over.
    """

    def __init__(
        self,
        host: nn.Module,
        slots: Sequence[str],
        example: Inputs,
        blueprints: Blueprints = BLUEPRINTS,
        rules: Rules | None = None,
    ) -> None:
        super().__init__()
        self.host = host
        self.rules = rules or Rules()
        self.host_params = sum(p.numel() for p in own_parameters(host))
        grown = {slot.site.place.name: slot for slot in slots_of(host) if slot.seed is not None}
        sites = probe(host, [*slots, *(name for name in grown if name not in slots)], example)
        for slot in slots_of(host):
            slot.remove_from(host)
        self.slots = [grown.get(site.place.name) or SeedSlot(site, blueprints, self.rules) for site in sites]
        for slot in self.slots:
            slot.blueprints = slot.blueprints | dict(blueprints)
            slot.rules = self.rules
            slot.attach(host)
            if slot.state.blueprint not in (None, *slot.blueprints):
                raise UserError(f"the host has a {slot.state.blueprint} seed, which is not in the blueprint table")
        self.sizes = [{seed: size for seed, size in s.offers().items() if seed[0] in blueprints} for s in self.slots]
        self.register_load_state_dict_pre_hook(migrate_version_1)

    def forward(self, x: Any = None, *more: Any, **keywords: Any) -> Any:
        return self.host(**keywords) if x is None else self.host(x, *more, **keywords)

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
        return next(self.host.get_submodule(slot.site.holder).parameters(recurse=False))

    def present_seeds(self) -> dict[int, Seed]:
        """The seeds that a training step runs now, by slot."""
        return {
            i: Seed(slot.state.blueprint, slot.gate is not None, slot.state.alpha > 0)
            for i, slot in enumerate(self.slots)
            if slot.state.blueprint and (slot.state.alpha > 0 or slot.incubating)
        }

    def fitting(self, index: int) -> list[tuple[str, str]]:
        """G0: the blueprints and blends that this slot can take now."""
        room = self.room
        dormant = self.slots[index].state.stage == Stage.DORMANT
        return [seed for seed, params in self.sizes[index].items() if dormant and params <= room]

    def watch(self, inputs: Inputs) -> tuple[Any, Tensor]:
        """One forward pass: its output, and `activation_statistics` of what the host handed each slot."""
        sources: dict[SeedSlot, Tensor | None] = {}
        statistics: dict[SeedSlot, Tensor] = {}

        def note_source(slot: SeedSlot, module: nn.Module, args: Any, kwargs: Any) -> None:
            sources[slot] = first_tensor(args, kwargs)

        def note(slot: SeedSlot, module: nn.Module, args: Any, output: Any) -> None:
            statistics[slot] = activation_statistics(slot.site.layout.to_grid(main_output(output)), sources.get(slot))

        with ExitStack() as hooks:
            for slot in self.slots:
                place = self.host.get_submodule(slot.site.place.name)
                hooks.enter_context(place.register_forward_hook(functools.partial(note, slot), prepend=True))
                if slot.site.source is not None and slot.may_bypass:
                    source = self.host.get_submodule(slot.site.source)
                    hook = functools.partial(note_source, slot)
                    hooks.enter_context(source.register_forward_pre_hook(hook, with_kwargs=True))
            output = call_host(self.host, inputs)
        unreached = torch.zeros(4, device=next(self.host.parameters()).device)
        return output, torch.stack([statistics.get(slot, unreached).to(unreached.device) for slot in self.slots])

    @torch.no_grad()
    def measure(self, batches: Batches, loss_function: LossFunction = cross_entropy) -> dict[str, Tensor]:
        """For class logits: loss, accuracy, chance, and for slot i `contribution/i`, `mean/i`, `std/i` and `dead/i`."""
        device = next(self.host.parameters()).device
        labels = 0
        sums: dict[str, Any] = defaultdict(float)
        first: dict[str, Tensor] = {}
        with evaluating(self), random_stream(0, device):
            for inputs, y in (unpack(batch, device) for batch in batches):
                logits, statistics = self.watch(inputs)
                hits = 100 * (logits.argmax(-1) == y).sum()
                labels = labels + y.numel()
                sums["loss"] += y.numel() * loss_function(logits, y).float()
                sums["accuracy"] += hits
                first.setdefault("chance", torch.tensor(100 / logits.shape[-1], device=device))
                for i, slot in enumerate(self.slots):
                    first = dict(zip((f"mean/{i}", f"std/{i}", f"dead/{i}"), statistics[i], strict=False)) | first
                    if slot.state.alpha > 0:
                        with muting([slot]):
                            answers = call_host(self.host, inputs).argmax(-1)
                        sums[f"contribution/{i}"] += hits - 100 * (answers == y).sum()
        if not labels:
            raise UserError("the validation batches are empty; pass a list or a DataLoader, which can be read again")
        return {name: total / labels for name, total in sums.items()} | first

    def get_extra_state(self) -> Tensor:
        """The stages of the empty slots, which the host's own state dict leaves out."""
        return to_record([None if slot.seed is not None else asdict(slot.state) for slot in self.slots])

    def set_extra_state(self, state: Tensor) -> None:
        for slot, saved in zip(self.slots, from_record(state), strict=False):
            if saved is not None:
                slot.empty(SlotState.from_dict(saved))


def migrate_version_1(model: GrownModel, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
    """The first release kept seeds beside the host, under `seeds.0`, `seeds.1` and so on."""
    if f"{prefix}seeds.0._extra_state" not in state_dict:
        return
    empty = []
    for i, slot in enumerate(model.slots):
        old = f"{prefix}seeds.{i}."
        new = f"{prefix}host.{slot.site.path}."
        if (saved := state_dict.pop(old + "_extra_state", None)) is None:
            raise UserError(f"the saved model has {i} slots, and this one has {len(model.slots)}")
        state = saved["state"] | {key: Stage[saved["state"][key]] for key in ("stage", "previous_stage")}
        empty.append(None if state["blueprint"] else state)
        if state["blueprint"]:
            state_dict[new + RECORD] = to_record(slot.describe() | saved | {"state": state})
        for key in [key for key in state_dict if key.startswith(old)]:
            state_dict[new + key.removeprefix(old)] = state_dict.pop(key)
    state_dict[prefix + "_extra_state"] = to_record(empty)
