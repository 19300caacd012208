"""Keep copies of a host, such as a moving average of its weights, supplied with its seeds."""

import gc
import re
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel

from esper_core import SeedSlot, UserError
from esper_harness.growth.grown_model import GrownModel, weight_beside
from esper_harness.growth.host_calls import first_numbers, own_modules, own_parameters, slots_of
from esper_harness.own_loop.anchoring import lift_anchors, set_anchor
from esper_harness.own_loop.base_weights import share_base
from esper_harness.own_loop.optimizer_following import optimizers_of
from esper_harness.own_loop.undoing import Undo
from esper_harness.own_loop.wrappers import unwrap

AVERAGE_CLASS = re.compile("Ema|EMA|Averag")


class Mirror(NamedTuple):
    host: nn.Module
    slots: list[SeedSlot]


def copies_of(host: nn.Module) -> list[nn.Module]:
    """Other instances of its class with weights like its own. One that is older than the grower has no link to it."""
    others = [item for item in gc.get_referrers(type(host)) if type(item) is type(host) and item is not host]
    others = [item for item in others if "_modules" in vars(item)]  # not one whose making has failed
    shapes = [p.shape for p in own_parameters(host)]

    def shapes_with_values(other: nn.Module) -> list[torch.Size]:
        return [p.shape for p in own_parameters(other) if not (nn.parameter.is_lazy(p) or p.is_meta)]

    return [other for other in others if shapes_with_values(other) == shapes]


def held_by_averages() -> set[int]:
    """The identities of all that objects such as an `AveragedModel` hold."""
    objects = gc.get_objects()
    kinds = {kind for kind in set(map(type, objects)) if any(AVERAGE_CLASS.search(k.__name__) for k in kind.__mro__)}
    holders = [getattr(item, "__dict__", {}) for item in objects if type(item) in kinds]
    return {id(part) for own in holders for part in (*own.values(), *own.get("_modules", {}).values())}


def own_numbers(model: nn.Module) -> Tensor:
    return first_numbers(own_parameters(model))


def writes_to(model: nn.Module) -> int:
    """How often its weights have been changed in place."""
    return sum(p._version for p in own_parameters(model))


class Mirrors:
    """Until the user names a copy, it watches for one that shows itself as an average."""

    def __init__(self, model: GrownModel, undo: Undo) -> None:
        self.model = model
        self.undo = undo
        self.copies: list[Mirror] = []
        self.is_watching = True
        self.start = own_numbers(model.host)
        copies = copies_of(model.host)
        self.settled = weakref.WeakSet(other for other in copies if slots_of(other))  # at first, other growers'
        self.approaching: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self.looked_up: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self.writes = weakref.WeakKeyDictionary({it: writes_to(it) for it in copies})
        self.watched = weakref.WeakKeyDictionary({it: own_numbers(it) for it in copies if it not in self.settled})

    def add(self, other: Any) -> None:
        host = unwrap(other.module if isinstance(other, AveragedModel) else other).host
        if host is self.model.host or own_modules(host).keys() != own_modules(self.model.host).keys():
            raise UserError("mirror needs a copy of the model, with the same modules, or an AveragedModel of it")
        self.undo.note_attributes(self, *host.modules())
        lift_anchors(host)
        earlier = {slot.site.place.name: slot for slot in slots_of(host)}
        for slot in earlier.values():
            slot.remove_from(host)
        slots = []
        for ours in self.model.slots:
            slots.append(earlier.get(ours.site.place.name) or SeedSlot(ours.site, ours.blueprints, ours.rules))
            slots[-1].blueprints = ours.blueprints
            slots[-1].attach(host)
        share_base(self.model.host, host)
        set_anchor(host)
        self.copies = [*(mirror for mirror in self.copies if mirror.host is not host), Mirror(host, slots)]
        self.follow()

    def follow(self) -> None:
        """Each copy gets the host's stages, and the weights of the seeds that are new to it."""
        for mirror in self.copies:
            for ours, theirs in zip(self.model.slots, mirror.slots, strict=True):
                earlier = theirs.seed
                theirs.become(ours.describe(), weight_beside(mirror.host, theirs.site.holder))
                if theirs.seed is not None and theirs.seed is not earlier:
                    theirs.load_state_dict(ours.state_dict(), strict=False)

    def find_averages(self, has_planted: bool) -> None:
        """An average moves towards the host, though nothing trains it; or an averaging class holds it.

        That of a frozen host is there already, so it shows itself by being written to without leaving.
        """
        if not self.is_watching:
            return
        if has_planted:
            for other in set(copies_of(self.model.host)).difference(self.watched, self.settled):
                self.watched[other] = own_numbers(other)
        if not self.watched:
            return
        ours = own_numbers(self.model.host)
        in_a_class: set[int] = set()
        if has_planted and not self.looked_up.issuperset(self.watched):  # it is slow, so once for each copy
            in_a_class = held_by_averages()
            self.looked_up.update(self.watched)
        for other, then in list(self.watched.items()):
            now = self.watched[other] = own_numbers(other)
            was_written = writes_to(other) > self.writes.setdefault(other, writes_to(other)) or not now.equal(then)
            stands_by = torch.equal(ours, self.start) and torch.allclose(now, ours, 1e-3)
            comes_closer = not torch.equal(now, ours) and (now - ours).norm() < (then - ours).norm()
            is_a_snapshot = any(slot.loaded for slot in slots_of(other))
            if not is_a_snapshot and (comes_closer or (stands_by and was_written)):
                self.approaching.add(other)
            is_held = id(other) in in_a_class and (stands_by or (now - ours).norm() <= (self.start - ours).norm())
            if is_held or (other in self.approaching and self.model.groups()):
                del self.watched[other]
                self.settled.add(other)
                if is_held or not optimizers_of(own_parameters(other)):
                    self.add(other)
