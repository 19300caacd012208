"""Validation passes. Those that would repeat the start of the host begin at a slot instead.

That serves a seed's contribution, for which all before its slot is as in the main pass, and a frozen first part of the
host, which is as in the last epoch.
"""

import functools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import esper_core as core
from esper_core import SeedSlot, UserError

__all__: list[str] = []

MAX_KEPT_BYTES = 256 << 20  # of a frozen part's activations


class Validation(NamedTuple):
    tally: Tensor  # summed over the batches
    tallies_without: list[Tensor]  # each judged seed
    activations: Tensor  # [slots, 4], of the first batch, from `GrownModel.watch`


class Restart(NamedTuple):
    """What a forward pass needs to begin at a slot."""

    skipped: dict[nn.Module, Any]  # the modules that run before it, each with NaN in the shape of its output
    module: nn.Module  # the slot's
    output: Any  # that module's, before the seed


def is_plain(output: Any) -> bool:
    return core.is_activation(core.main_output(output)) and len(core.all_tensors(output)) == 1


def copied(output: Any) -> Any:
    """The host may go on to change the tensor in place."""
    return core.with_main_output(output, core.main_output(output).clone())


def hollow(output: Any) -> Any:
    x = core.main_output(output)
    return core.with_main_output(output, x.new_full((), math.nan).expand(x.shape))


def size(restart: Restart) -> int:
    return sum(x.nbytes for x in core.all_tensors(restart.output))


def is_same(a: Restart, b: Restart) -> bool:
    x, y = core.main_output(a.output), core.main_output(b.output)
    return a.module is b.module and (x.device, x.dtype) == (y.device, y.dtype) and torch.equal(x, y)


def agree(ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> bool:
    same_shapes = [(x.shape, x.dtype) for x in ours] == [(x.shape, x.dtype) for x in theirs]
    return same_shapes and all(torch.allclose(x, y, atol=1e-6) for x, y in zip(ours, theirs, strict=True))


@functools.cache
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
            del vars(module)["stand_in"]

    def stand_in(module: nn.Module) -> Any:
        if module is not restart.module:
            return restart.skipped[module]
        restore()  # some of them may run again later
        return copied(restart.output)

    for module in {*restart.skipped, restart.module}:
        kinds[module], vars(module)["stand_in"] = type(module), functools.partial(stand_in, module)
        module.__class__ = standing_in(kinds[module])
    try:
        return core.call_host(host, inputs)
    finally:
        restore()


class Validator:
    """Validators of equal hosts may share `verdicts`, which says from which slots a pass can begin."""

    def __init__(self, model: core.GrownModel, tally: Callable[[Any, Any], Tensor], verdicts: dict[Any, Any]) -> None:
        self.model, self.tally, self.verdicts = model, tally, verdicts
        paths = [slot.site.place.name.split(".") for slot in model.slots]
        above = {".".join(path[:depth]) for path in paths for depth in range(len(path))}
        modules = core.own_modules(model.host)
        self.parts = [module for name, module in modules.items() if name and name.rpartition(".")[0] in above]
        self.kept: list[tuple[core.Batch, Restart]] = []  # where each batch leaves the frozen part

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

    def run(self, slot: SeedSlot, restart: Restart, inputs: core.Inputs) -> Any:
        """The host's output without this slot's seed.

        Beginning at the slot is right only if nothing else flows past it. The first time, that is tried against a
        whole pass; the stand-ins' NaN shows even a path whose weight is still zero.
        """
        host = self.model.host
        key = slot.site.place.name, slot.state.alpha > 0, tuple(other.bypass for other in self.model.slots)
        if self.verdicts.get(key):
            return run_from(restart, host, inputs)
        short = []
        if key not in self.verdicts:
            with suppress(Exception):  # the host does something with a stand-in that needs the real thing
                short = [x.clone() for x in core.all_tensors(run_from(restart, host, inputs))]
        with core.muting([slot]):
            output = core.call_host(host, inputs)
        if key not in self.verdicts:
            self.verdicts[key] = bool(short) and agree(short, core.all_tensors(output))
        return output

    @torch.no_grad()
    def validate(self, batches: core.Batches, judged: Sequence[SeedSlot], frozen: SeedSlot | None) -> Validation:
        """Sum the tally in eval mode, also without each `judged` seed. Nothing trains up to the slot `frozen`."""
        model, device = self.model, next(self.model.host.parameters()).device
        earlier, self.kept, sums = self.kept, [], []
        keeping = [frozen] if frozen and isinstance(batches, list | tuple) and len(batches) > 1 else []
        with core.evaluating(model), core.random_stream(0, device), torch.compiler.set_stance("force_eager"):
            for number, batch in enumerate(batches):
                inputs, labels = core.unpack(batch, device)
                known = 0 < number < len(earlier) and earlier[number][0] is batch
                start = earlier[number][1] if known else None
                with self.noting(judged if start else [*judged, *keeping], start) as restarts:
                    if number == 0:
                        output, activations = model.watch(inputs)
                    else:
                        output = self.run(keeping[0], start, inputs) if start else core.call_host(model.host, inputs)
                rows = [self.tally(output, labels)]
                for slot in judged:  # a slot that this batch never reached made no difference to it
                    reached = slot in restarts
                    rows.append(self.tally(self.run(slot, restarts[slot], inputs), labels) if reached else rows[0])
                sums.append(torch.stack(rows))
                left = start or restarts.get(frozen)  # type: ignore[arg-type]
                if number == 0 and not (left and earlier and is_same(left, earlier[0][1])):
                    earlier = []  # the first batch always runs whole, and so shows whether the frozen part has changed
                if left and len(self.kept) == number and (number + 1) * size(left) <= MAX_KEPT_BYTES:
                    self.kept.append((batch, left))
        if not sums:
            raise UserError("the validation batches are empty; pass a list or a DataLoader, which can be read again")
        whole, *without = torch.stack(sums).sum(0)
        return Validation(whole, without, activations)
