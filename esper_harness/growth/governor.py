"""Notice that a model is broken, and go back to the last good one.

It is broken if its weights are not finite, or its training loss has blown up. A validation loss that rises is no ruin
by itself, since overfitting and a new task do that too. It only bears a blow-up out, and casts doubt on a snapshot.
"""

import math
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from esper_core import SeedSlot, Stage
from esper_harness.growth.grown_model import GrownModel
from esper_harness.growth.host_calls import muting, own_modules

HISTORY = 5  # epochs of validation losses
LAST_PASSES = 3  # their median is the training loss at an epoch's end
BLOW_UP = 20.0  # times the highest training loss that a good model has had. Tenfold jumps often pass by themselves
BLOW_UP_MARGIN = 2.0  # and this far above it, since a small loss may well jump, as with a fresh optimiser
LENIENCE = 3.0  # after each blow-up it waits for a worse one, or a passing jump could follow every rollback
UNUSUAL = 2.0  # times the highest validation loss in the history
RECOVERY = 0.5  # a loss that falls to this share within an epoch is that of a new task, which is being learned
WILD_SHARE = 0.75  # of the way that running statistics have moved. A lasting change takes many smaller steps
TRAIN_LOSS_RISE = 0.5  # a training loss that has risen by this share calls for a validation

STATISTICS = ("running_mean", "running_var")
JUDGEMENT = ("highest_loss", "excess", "tolerated", "doubtful", "restarted", "losses")
SAVED = ("snapshot", "statistics", "largest_move", *JUDGEMENT)

Pool = Callable[[dict[str, Tensor]], dict[str, Any]]  # to plain numbers, averaged over the ranks


def is_far_above(loss: float, usual: float, factor: float) -> bool:
    """For losses of any sign. NaN is far above anything."""
    return not loss - usual <= (factor - 1) * abs(usual)


def looks_wrong(train_loss: float, earlier: float) -> bool:
    return is_far_above(train_loss, earlier, 1 + TRAIN_LOSS_RISE)


def has_running_statistics(module: nn.Module) -> bool:
    return {name for name, x in module.named_buffers(recurse=False) if x.ndim == 1}.issuperset(STATISTICS)


class Governor:
    """An episode's. A rollback culls every seed but the fossils."""

    active = True

    def __init__(self, model: GrownModel) -> None:
        self.model = model
        self.snapshot: dict[str, Tensor] = {}
        self.history: deque[float] = deque(maxlen=HISTORY)  # the validation losses of good models
        self.highest_loss = torch.tensor(math.nan)  # their highest training loss
        self.excess = 0.0  # how far the training loss is above that. From 1 on, it has blown up
        self.tolerated = 1.0  # the excess that it waits for, while the training goes on
        self.doubtful = False  # the last epoch's validation loss was unusual, so it has no snapshot
        self.restarted = True  # this epoch began with good weights, and may have other data than the last
        self.losses: list[Tensor] = []  # this epoch's first pass, and its last few
        self.unsaved_buffers = dict(model.host.named_buffers()).keys() - model.host.state_dict().keys()
        self.norms = [module for module in own_modules(model.host).values() if has_running_statistics(module)]
        self.statistics: list[Tensor] = []  # the norms', at the snapshot and after the latest pass
        self.largest_move = torch.zeros(())  # of those, in one pass since the snapshot

    # ------------------------------------------------------------------------------------------------------- judging

    def watch(self, loss: Tensor) -> None:
        """After each backward pass. It costs no device sync."""
        self.losses = [*(self.losses[:1] or [loss]), *self.losses[1:][1 - LAST_PASSES :], loss]
        if self.statistics and any(norm.training for norm in self.norms):
            now = self.running_statistics()
            self.largest_move = (now - self.statistics[1].to(now)).norm().fmax(self.largest_move.to(now))
            self.statistics = [self.statistics[0], now]

    def running_statistics(self) -> Tensor:
        return torch.cat([x.to(self.model.device) for x in self.norm_buffers()]).float()

    def norm_buffers(self) -> list[Tensor]:
        return [norm.get_buffer(name) for norm in self.norms for name in STATISTICS]

    def first_and_last_loss(self) -> tuple[Tensor, Tensor]:
        first, *last = (loss.to(self.model.device) for loss in self.losses)
        return first, torch.stack(last).nan_to_num(math.inf, math.inf).median()

    def is_unusual(self, validation_loss: float) -> bool:
        return bool(self.history) and is_far_above(validation_loss, max(self.history), UNUSUAL)

    def loss_levels(self, pool: Pool) -> tuple[float, float, float]:
        """The training loss at this epoch's start and end, and the highest of a good model."""
        first, last = self.first_and_last_loss()
        highest = self.highest_loss.to(first)
        seen = pool({"first": first, "last": last, "highest": highest.fmax(first) if self.restarted else highest})
        return seen["first"], seen["last"], seen["highest"]

    def present_excess(self, pool: Pool) -> float:
        if not self.losses:
            return self.excess
        first, last, highest = self.loss_levels(pool)
        is_new_task = not self.doubtful and last < RECOVERY * first
        return 0.0 if is_new_task else (last - highest) / max((BLOW_UP - 1) * abs(highest), BLOW_UP_MARGIN)

    def has_blown_up(self, pool: Pool, is_last: bool) -> bool:
        """If no training follows, nothing is tolerated: a jump cannot pass any more."""
        return self.present_excess(pool) > (1 if is_last else self.tolerated)

    def note_blow_up(self, pool: Pool) -> str:
        """It returns the finding, in words."""
        self.tolerated *= LENIENCE
        if not self.losses:
            return "the training loss had blown up, and has not come back"
        _, last, highest = self.loss_levels(pool)
        return f"the training loss rose to {last:.4g}, from at most {highest:.4g}"

    def take_for_new_data(self) -> None:
        """The last good weights do no better, so this loss is one that a good model may have."""
        self.excess = 0.0
        if self.losses:
            self.highest_loss = self.first_and_last_loss()[1]

    def met_a_wild_batch(self, pool: Pool) -> bool:
        """Whether a single pass has moved the running statistics about as far as they have gone."""
        if not self.statistics:
            return False
        then, now = (x.to(self.model.device) for x in self.statistics)
        return pool({"wild": self.largest_move.to(now) > WILD_SHARE * (now - then).norm()})["wild"] > 0

    def pass_epoch(self, validation_loss: float, pool: Pool) -> None:
        """It was not rolled back. An unusual model is trusted only once it has trained well for another epoch."""
        is_unusual = self.is_unusual(validation_loss)
        self.excess = self.present_excess(pool) if is_unusual else 0.0
        trains_well = not self.excess > 1
        if self.losses:
            if is_unusual:  # only then does it cost a device sync
                began, ended, _ = self.loss_levels(pool)
                trains_well &= not looks_wrong(ended, began)
            first, last = self.first_and_last_loss()
            for loss in (first, last) if trains_well else (first,) * self.restarted:
                self.highest_loss = loss.where(loss.isfinite(), math.nan).fmax(self.highest_loss.to(loss))
            self.restarted = False
            self.losses = []
        self.doubtful = is_unusual and not (self.doubtful and trains_well)
        if not self.doubtful:
            self.history.extend([validation_loss] if math.isfinite(validation_loss) else [])
            self.take_snapshot()

    def restart(self) -> None:
        """The weights are good ones, and not those that the epoch has trained."""
        self.losses = []
        self.restarted = True
        self.doubtful = False
        self.excess = 0.0

    # -------------------------------------------------------------------------------------------------- the snapshot

    def guards(self, slot: SeedSlot) -> bool:
        """The fossils, and seeds that may be fossilized next."""
        return slot.state.stage in (Stage.PROBATIONARY, Stage.FOSSILIZED)

    def guarded(self) -> dict[str, Tensor]:
        """What can change, and outlive a rollback."""
        host = self.model.host
        others = tuple(f"{slot.site.path}." for slot in self.model.slots if not self.guards(slot))
        weights = {name: p for name, p in host.named_parameters() if p.requires_grad}
        buffers = {name: x for name, x in host.named_buffers() if name not in self.unsaved_buffers}
        return {name: tensor for name, tensor in (weights | buffers).items() if not name.startswith(others)}

    def weights_sum(self) -> Tensor:
        """Not finite if any weight or running statistic is not. Other buffers may hold infinite masks."""
        tensors = [t for t in self.guarded().values() if t.is_floating_point()]
        bounded = [t.detach() if isinstance(t, nn.Parameter) else t.clamp(-1, 1) for t in tensors]
        sums = [t.sum(dtype=torch.float32).to(bounded[0].device) for t in (*bounded, *self.norm_buffers())]
        return torch.stack(sums).sum() if sums else torch.zeros(())

    def take_snapshot(self) -> None:
        self.snapshot = {}
        self.complete_snapshot()
        self.statistics = [self.running_statistics()] * 2 if self.norms and self.active else []
        self.largest_move = torch.zeros(())

    def complete_snapshot(self) -> None:
        """Add the weights that have been thawed since it was taken."""
        for name, tensor in self.guarded().items() if self.active else ():
            if name not in self.snapshot:
                self.snapshot[name] = tensor.detach().to("cpu", copy=True)

    @contextmanager
    def trying_the_snapshot(self) -> Iterator[None]:
        """For a while the model has the last good weights, and runs without the seeds that have come since."""
        present = {name: x.detach().to("cpu", copy=True) for name, x in self.guarded().items()}
        try:
            self.put_in(self.snapshot)
            with muting(slot for slot in self.model.slots if not self.has_in_snapshot(slot)):
                yield
        finally:
            self.put_in(present)

    def has_in_snapshot(self, slot: SeedSlot) -> bool:
        return any(name.startswith(f"{slot.site.path}.") for name in self.snapshot)

    def put_in(self, weights: dict[str, Tensor]) -> None:
        for name, tensor in self.guarded().items():
            if name in weights and weights[name].shape == tensor.shape:  # a cache may have grown since
                self.overwrite(tensor, weights[name])

    def roll_back(self, cause: str, optimizers: list[torch.optim.Optimizer], again: bool) -> None:
        """`again` says that the epoch before was rolled back too."""
        for slot in self.model.slots:
            if slot.seed is not None and not (slot.state.stage == Stage.FOSSILIZED and self.has_in_snapshot(slot)):
                slot.cull(cause, "the governor rolled the epoch back, and this seed was not a fossil")
        self.restore_weights(optimizers)

    def restore_weights(self, optimizers: list[torch.optim.Optimizer]) -> None:
        self.put_in(self.snapshot)
        for optimizer in optimizers:
            optimizer.state.clear()
        self.restart()

    def set_statistics(self, statistics: Tensor) -> None:
        buffers = self.norm_buffers()
        for buffer, part in zip(buffers, statistics.split([len(x) for x in buffers]), strict=True):
            self.overwrite(buffer, part)

    @torch.no_grad()
    def overwrite(self, tensor: Tensor, value: Tensor) -> None:
        tensor.copy_(value)

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in SAVED} | {"history": list(self.history)}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        vars(self).update({name: saved[name] for name in SAVED})
        self.history = deque(saved["history"], HISTORY)
