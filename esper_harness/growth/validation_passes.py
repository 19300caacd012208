"""Validation passes. Those that would repeat the start of the host begin at a slot instead.

That serves a seed's contribution, for which all before its slot is as in the main pass, and a frozen first part of the
host, which is as in the last epoch.
"""

import functools
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import esper_core as core
from esper_core import SeedSlot, UserError
from esper_harness.base.nested import all_tensors
from esper_harness.growth.batches import Through, unpack
from esper_harness.growth.grown_model import Group, GrownModel
from esper_harness.growth.host_calls import call_host, muting, own_modules, own_parameters
from esper_harness.growth.metrics import Objective, Tallies
from esper_harness.growth.tracing import is_activation
from esper_harness.growth.whole_set import NeedsMoreRoom

MAX_KEPT_BYTES = 256 << 20  # of a frozen part's activations
MIN_BATCHES = 3  # with fewer, trying a restart out costs as much as it can save
FILLER = 0.5  # a valid probability and index, so that a host which uses it trips no assertion on a GPU


class Validation(NamedTuple):
    tallies: Tensor  # summed over the batches: with all seeds, and then without each judged group
    activations: Tensor  # [slots, 3], of the first batch, from `GrownModel.watch`


class Restart(NamedTuple):
    """What a forward pass needs to begin at a slot."""

    skipped: dict[nn.Module, Any]  # the modules that run before it, each with filler in the shape of its output
    module: nn.Module  # the slot's
    output: Any  # that module's, before the seed


class MainPass(NamedTuple):
    """One batch, with all seeds."""

    inputs: core.Inputs
    labels: Any
    output: Any
    restarts: dict[SeedSlot, Restart]
    activations: Tensor | None  # for the first batch


class Unchanging(NamedTuple):
    """The last validation of a host in which nothing trains."""

    first_tally: Tensor
    tallies: Tensor


def stamp(batches: Sequence[core.Batch]) -> list[Any]:
    """It tells whether a list's batches have been replaced, or changed in place."""
    numbers = [core.spread_sample(x, 64).nan_to_num().cpu() for x in all_tensors(batches)]
    return [*map(id, batches), *torch.cat([torch.empty(0), *numbers]).tolist()]


def is_plain(output: Any) -> bool:
    return is_activation(core.main_output(output)) and len(all_tensors(output)) == 1


def copied(output: Any) -> Any:
    """The host may go on to change the tensor in place."""
    return core.with_main_output(output, core.main_output(output).clone())


def hollow(output: Any) -> Any:
    x = core.main_output(output)
    return core.with_main_output(output, x.new_full((), FILLER).expand(x.shape))


def size(restart: Restart) -> int:
    return sum(x.nbytes for x in all_tensors(restart.output))


def is_same(a: Restart, b: Restart) -> bool:
    x, y = core.main_output(a.output), core.main_output(b.output)
    return a.module is b.module and (x.device, x.dtype) == (y.device, y.dtype) and torch.equal(x, y)


def trains(restart: Restart) -> bool:
    return any(p.requires_grad for module in (*restart.skipped, restart.module) for p in own_parameters(module))


@functools.lru_cache(maxsize=64)  # a parametrized layer has a class of its own, which holds on to the layer
def standing_in(kind: type) -> type:
    """A module of this class keeps its attributes, and runs neither its `forward` nor its hooks."""
    return type(kind.__name__, (kind,), {"__call__": lambda self, *args, **kwargs: self.stand_in()})


def run_from(restart: Restart, host: nn.Module, inputs: core.Inputs) -> Any:
    """The host's own `forward` runs, with stand-ins for its modules up to the slot. So the slot's seed is left out."""
    kinds: dict[nn.Module, Any] = {}

    def restore() -> None:
        while kinds:
            module, kind = kinds.popitem()
            module.__class__ = kind
            vars(module).pop("stand_in", None)

    def stand_in(module: nn.Module) -> Any:
        if module is not restart.module:
            return restart.skipped[module]
        restore()  # some of them may run again later
        return copied(restart.output)

    try:
        for module in {*restart.skipped, restart.module}:
            kinds[module] = type(module)
            vars(module)["stand_in"] = functools.partial(stand_in, module)
            module.__class__ = standing_in(kinds[module])
        return call_host(host, inputs)
    finally:
        restore()


def try_from(restart: Restart, host: nn.Module, inputs: core.Inputs) -> list[Tensor]:
    """For `agree`: a restart is right only if nothing else flows past its slot."""
    with suppress(Exception):  # the host does something with a stand-in that needs the real thing
        return [x.clone() for x in all_tensors(run_from(restart, host, inputs))]
    return []


def agree(tried: Sequence[Tensor], output: Any) -> bool:
    whole = all_tensors(output)
    if not tried or [(x.shape, x.dtype) for x in tried] != [(x.shape, x.dtype) for x in whole]:
        return False
    return all(torch.allclose(x, y, atol=1e-6) for x, y in zip(tried, whole, strict=True))


class Validator:
    """Restarts are tried against a whole pass on one batch, every time: a path's weight may leave zero."""

    def __init__(self, model: GrownModel, objective: Objective, ranks: Any = None) -> None:
        self.model = model
        self.objective = objective
        self.ranks = ranks
        paths = [slot.site.place.name.split(".") for slot in model.slots]
        above = {".".join(path[:depth]) for path in paths for depth in range(len(path))}
        modules = own_modules(model.host)
        self.parts = [module for name, module in modules.items() if name and name.rpartition(".")[0] in above]
        self.kept: list[tuple[core.Batch, Restart]] = []  # where each batch leaves the frozen part
        self.may_keep = True
        self.unchanging: Unchanging | None = None
        self.stamp: list[Any] = []  # of the batches that both of those are for

    def is_link(self, slot: SeedSlot, inputs: core.Inputs) -> bool:
        """Whether the host is a plain chain, and the slot's module a link of it. A restart there needs no trial."""
        host, slots = self.model.host, self.model.slots
        reaches_back = any(other.bypass and other.site.source != other.site.place.name for other in slots)
        is_chain = type(host).forward is nn.Sequential.forward and not reaches_back
        return is_chain and "." not in slot.site.place.name and not isinstance(inputs, Through)

    @contextmanager
    def noting(self, slots: Collection[SeedSlot], start: Restart | None) -> Iterator[dict[SeedSlot, Restart]]:
        """A `Restart` for each of these slots that a pass reaches. The pass may itself begin at `start`."""
        skipped = {} if start is None else start.skipped | {start.module: hollow(start.output)}
        restarts: dict[SeedSlot, Restart] = {}

        def note_part(module: nn.Module, args: Any, output: Any) -> None:
            if len(restarts) < len(slots) and is_plain(output):
                skipped[module] = hollow(output)

        def note_slot(slot: SeedSlot, module: nn.Module, args: Any, output: Any) -> None:
            restarts[slot] = Restart(dict(skipped), module, copied(output))

        with ExitStack() as hooks:
            for part in self.parts if slots else ():
                hooks.enter_context(part.register_forward_hook(note_part))
            for slot in slots:
                place = self.model.host.get_submodule(slot.site.place.name)
                hooks.enter_context(place.register_forward_hook(functools.partial(note_slot, slot), prepend=True))
            yield restarts

    def without(self, group: Group, restart: Restart, inputs: core.Inputs, right: dict[SeedSlot, bool]) -> Any:
        """The host's output without these seeds. `right` says where a restart is; a slot not in it is tried."""
        host = self.model.host
        first = group[0]
        with muting(group):
            if right.get(first):
                return run_from(restart, host, inputs)
            tried = [] if first in right else try_from(restart, host, inputs)
            output = call_host(host, inputs)
        right[first] = agree(tried, output)
        return output

    def main_passes(
        self, batches: core.Batches, judged: Sequence[SeedSlot], frozen: SeedSlot | None
    ) -> Iterator[MainPass]:
        """From the third batch on, they begin at `frozen` if they can.

        The first batch shows whether the frozen part has changed since the last time, and the second is the trial.
        """
        host = self.model.host
        device = next(host.parameters()).device
        if not (self.may_keep and isinstance(batches, list | tuple)):
            frozen = None
        earlier = self.kept if frozen else []
        self.kept = []
        for number, batch in enumerate(batches):
            inputs, labels = unpack(batch, device)
            known = earlier[number][1] if number < len(earlier) and earlier[number][0] is batch else None
            if known and number > 1:
                seen = self.shortened_pass(inputs, labels, judged, known)
                self.keep(number, batch, known)
                yield seen
                continue

            tried = try_from(known, host, inputs) if known and number == 1 else []
            seen = self.whole_pass(inputs, labels, [*judged, frozen] if frozen else judged, watch=number == 0)
            restart = seen.restarts.get(frozen) if frozen else None
            if restart and trains(restart):
                restart = None
            if number == 0 and not (known and restart and is_same(known, restart)):
                earlier = []
            if number == 1 and known and not agree(tried, seen.output):  # something flows past that slot
                self.may_keep = False
                self.kept = []
                earlier = []
                frozen = None
            elif restart:
                self.keep(number, batch, restart)
            yield seen

    def whole_pass(self, inputs: core.Inputs, labels: Any, slots: Sequence[SeedSlot], watch: bool) -> MainPass:
        with self.noting(slots, None) as restarts:
            output, activations = self.model.watch(inputs) if watch else (call_host(self.model.host, inputs), None)
        return MainPass(inputs, labels, output, restarts, activations)

    def shortened_pass(self, inputs: core.Inputs, labels: Any, slots: Sequence[SeedSlot], start: Restart) -> MainPass:
        with self.noting(slots, start) as restarts:
            output = run_from(start, self.model.host, inputs)
        return MainPass(inputs, labels, output, restarts, None)

    def keep(self, number: int, batch: core.Batch, restart: Restart) -> None:
        """Only the first batches, with none left out, and while they fit."""
        if len(self.kept) == number and (number + 1) * size(restart) <= MAX_KEPT_BYTES:
            self.kept.append((batch, restart))

    def validate(
        self, batches: core.Batches, judged: Sequence[Group], frozen: SeedSlot | None, fixed: bool = False
    ) -> Validation:
        """Sum the tally in eval mode, also without each `judged` group.

        Nothing trains up to the slot `frozen`. If the model is `fixed`, nothing trains at all, and where the first
        batch gives what it gave the last time, so do the others.
        """
        fixed &= isinstance(batches, list | tuple)
        if isinstance(batches, list | tuple) and (fixed or frozen):
            earlier, self.stamp = self.stamp, stamp(batches)
            if earlier != self.stamp:
                self.kept = []
                self.unchanging = None
        with (
            torch.no_grad(),
            core.evaluating(self.model),
            core.random_stream(0, self.model.device),
            torch.compiler.set_stance("force_eager"),
        ):
            try:
                return self.run_passes(batches, judged, frozen, fixed)
            except NeedsMoreRoom:
                return self.run_passes(batches, judged, frozen, fixed)

    def run_passes(
        self, batches: core.Batches, judged: Sequence[Group], frozen: SeedSlot | None, fixed: bool
    ) -> Validation:
        few = isinstance(batches, list | tuple) and len(batches) < MIN_BATCHES
        groups = {group[0]: group for group in judged}
        earlier, self.unchanging = self.unchanging, None
        activations: Any = None
        right: dict[SeedSlot, bool] = {}
        whole = Tallies(self.objective)
        without = {slot: Tallies(self.objective) for slot in groups}
        for seen in self.main_passes(batches, list(groups), None if few or fixed else frozen):
            whole.add(seen.output, seen.labels)
            if activations is None:
                activations = seen.activations
                links = {slot: self.is_link(slot, seen.inputs) for slot in groups}
                right = {slot: is_link for slot, is_link in links.items() if few or is_link}
            for slot in groups.keys() - seen.restarts.keys():  # this batch never reached it
                without[slot].add(seen.output, seen.labels)
            for slot in reversed(seen.restarts):  # the last first, so that what a skipped module stores is right
                if slot in groups:
                    without[slot].add(self.without(groups[slot], seen.restarts[slot], seen.inputs, right), seen.labels)
            may_skip = fixed and len(whole.by_batch) == 1
            if may_skip and earlier and torch.equal(whole.by_batch[0].cpu(), earlier.first_tally):
                self.unchanging = earlier
                return Validation(earlier.tallies, activations)
        if activations is None:
            raise UserError("the validation batches are empty; pass a list or a DataLoader, which can be read again")
        tallies = torch.stack([own.rows(self.ranks) for own in (whole, *without.values())], 1).sum(0)
        if fixed and (
            self.ranks is None or whole.results is None
        ):  # a user's metric is gathered by all ranks, so none may skip it
            self.unchanging = Unchanging(whole.by_batch[0].cpu(), tallies)
        return Validation(tallies, activations)
