"""Where seeds are trained. Their optimisers take their gradients after each backward pass, and apply them."""

import math
import weakref
from collections.abc import Callable
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import SGD, Adam, Optimizer
from torch.utils.hooks import RemovableHandle

from esper_core import SeedSlot
from esper_harness.base.nested import map_tensors
from esper_harness.growth.flat_optimizer import BETAS, FlatOptimizer

SeedRate = float | Literal["host"] | None
SEED_LR = 3e-3
# At the default `seed_lr`, a centred seed's matrix has this rate over the root of its entries. Adam moves each entry by
# about its rate, so every matrix then moves equally far.
# One rate for all would starve small seeds, and harm wide ones.
MATRIX_RATE = 0.2
# Where most of the host trains, seeds need not do all the learning, and at that rate they overfit small data.
TRAINING_HOST_MATRIX_RATE = 0.05
# Seeds that are planted together all push the output the same way, so a larger group shares the rate of this many.
# At the full rate, those of a deep model can wipe out its features before a new head has learned to read them.
FULL_RATE_SEEDS = 12
SEED_MAX_GRAD_NORM = 1.0
# The peak rates at which the host's own kind of optimiser also suits a seed from `BLUEPRINTS`.
SOUND_RATES = ((SGD, 0.01, 1.0), (Adam, SEED_LR, 0.1))


def highest_rate(optimizer: Optimizer | None, key: str = "lr") -> float:
    groups = optimizer.param_groups if optimizer else []
    return max((float(group.get(key) or 0) for group in groups), default=0.0)


def after_each_step(optimizer: Optimizer, method: Callable[[Optimizer], None]) -> RemovableHandle:
    """The method is held weakly, or the optimiser and its owner would keep each other, and the host, in memory."""
    reference = weakref.WeakMethod(method)

    @torch.compiler.disable  # the optimiser's step may be compiled
    def hook(stepped: Optimizer, *arguments: Any) -> None:
        if alive := reference():
            alive(stepped)

    return optimizer.register_step_post_hook(hook)


class SeedTrainer:
    """`seed_lr` is a peak rate for AdamW; "host" for the host's rate and kind of optimiser; or None to choose."""

    def __init__(
        self,
        model: Any,  # a `GrownModel`
        host_optimizer: Optimizer | None,
        seed_lr: SeedRate,
        host_trains: bool,
        ranks: Any = None,
        betas: tuple[float, float] = BETAS,
    ) -> None:
        self.model = model
        self.slots = model.slots
        self.host_optimizer = host_optimizer
        self.ranks = ranks
        self.betas = betas
        self.matrix_rate = TRAINING_HOST_MATRIX_RATE if host_trains else MATRIX_RATE
        self.optimizers: dict[SeedSlot, FlatOptimizer] = {}
        self.seeds: dict[SeedSlot, nn.Module] = {}  # the ones that the optimisers were made for
        self.gradients: dict[Tensor, Tensor] = {}  # summed since the last step
        self.overflows: list[Tensor] = []  # for each seed in the last pass, under loss scaling
        self.host_peak = 0.0
        self.schedule()
        sound = any(
            isinstance(host_optimizer, kind) and low <= self.host_peak <= high for kind, low, high in SOUND_RATES
        )
        if self.host_peak >= 1:  # it may be only a factor, for a scheduler that has yet to be made
            self.host_peak = 0.0
        self.given_rate = seed_lr
        self.seed_lr = seed_lr or ("host" if sound else SEED_LR)

    def schedule(self) -> float:
        """The host's rate as a share of its peak: the highest that it has had, or that its scheduler announces."""
        rate, base = highest_rate(self.host_optimizer), highest_rate(self.host_optimizer, "initial_lr")
        base = base if base < 1 else 0.0  # a base of 1 or more is only a factor, as in the Noam schedule
        self.host_peak = max(self.host_peak, rate, base, highest_rate(self.host_optimizer, "max_lr"))
        return rate / self.host_peak if self.host_peak else 1.0

    def follow_schedule_of(self, optimizer: Optimizer) -> None:
        if optimizer is not self.host_optimizer:
            self.host_optimizer = optimizer
            self.host_peak = 0.0

    def follow_slots(self) -> None:
        """Give each new seed an optimiser, and forget the seeds that are gone or have stopped learning."""
        for slot in self.slots:
            seed = slot.seed if self.model.learns(slot) else None
            if not self.model.fossils_learn:
                slot.requires_grad_(seed is not None)
            if seed is self.seeds.get(slot):
                continue
            if slot in self.seeds:
                for parameter in self.parameters(slot):
                    self.gradients.pop(parameter, None)
                del self.seeds[slot], self.optimizers[slot]
            if seed is not None:
                self.seeds[slot] = seed
                self.optimizers[slot] = self.make_optimizer(slot)

    def make_optimizer(self, slot: SeedSlot) -> FlatOptimizer:
        # The gate's gradients start later than the seed's, and a group counts its steps together.
        groups = [{"params": list(module.parameters())} for module in (slot.seed, slot.gate) if module is not None]
        if slot.centre is not None and self.seed_lr != "host":
            sharing = 2 if slot.site.paired else 1  # a block's two seeds count as one, with the entries of both
            members = sum(other.group == slot.group for other in self.slots) if slot.group else 1
            factor = self.matrix_rate / SEED_LR / math.sqrt(sharing) * min(1.0, FULL_RATE_SEEDS / members)
            return FlatOptimizer(groups, "adamw", SEED_MAX_GRAD_NORM, matrix_factor=factor, betas=self.betas)
        host = self.host_optimizer
        host_is_sgd = isinstance(host, SGD) or (isinstance(host, FlatOptimizer) and host.defaults["kind"] == "sgd")
        return FlatOptimizer(groups, "sgd" if self.seed_lr == "host" and host_is_sgd else "adamw", SEED_MAX_GRAD_NORM)

    def parameters(self, slot: SeedSlot) -> list[nn.Parameter]:
        return [p for group in self.optimizers[slot].param_groups for p in group["params"]]

    def take_gradients(self, slot: SeedSlot, loss_scale: Tensor | None) -> list[Tensor]:
        """Move this pass's gradients out of the user's sight, so that their clipping and optimiser never meet them."""
        parameters = [p for p in self.parameters(slot) if p.grad is not None]
        gradients = [p.grad for p in parameters if p.grad is not None]
        if gradients and loss_scale is not None:  # an overflow zeroes the whole gradient, with no device sync
            finite = nn.utils.get_total_norm(gradients).isfinite()
            self.overflows.append(~finite)
            gradients = [torch.where(finite, gradient / loss_scale, 0.0) for gradient in gradients]
        for parameter, gradient in zip(parameters, gradients, strict=True):
            earlier = self.gradients.get(parameter)
            self.gradients[parameter] = gradient if earlier is None else earlier + gradient
            parameter.grad = None
        return gradients

    def average_over_ranks(self) -> None:
        """A seed that this rank's batch never reached counts as a gradient of zero."""
        for slot in self.optimizers:
            parameters = self.parameters(slot)
            local = [self.gradients.get(p, torch.zeros_like(p)) for p in parameters]
            flat = torch.cat([gradient.reshape(-1) for gradient in local]) / dist.get_world_size(self.ranks)
            dist.all_reduce(flat, group=self.ranks)
            for parameter, part in zip(parameters, flat.split([p.numel() for p in parameters]), strict=True):
                self.gradients[parameter] = torch.empty_like(parameter).copy_(part.view(parameter.shape))

    @torch.no_grad()
    def apply(self) -> None:
        share = self.schedule()
        rate = highest_rate(self.host_optimizer) if self.seed_lr == "host" else self.seed_lr * share
        if self.ranks is not None:
            self.average_over_ranks()
        for slot, optimizer in self.optimizers.items():
            parameters = [p for p in self.parameters(slot) if p in self.gradients]
            if not parameters:
                continue
            if parameters[0].element_size() < 4:  # the user has cast the host, and its seeds with it
                slot.float()
            for group in optimizer.param_groups:
                group["lr"] = rate
            optimizer.take(self.gradients).nan_to_num_(0.0, 0.0, 0.0)
            optimizer.descend(self.gradients)
        self.gradients = {}

    def state_dict(self) -> dict[str, Any]:
        seeds = {self.slots.index(slot): optimizer.state_dict() for slot, optimizer in self.optimizers.items()}
        seeds = map_tensors(Tensor.clone, seeds)  # views would bring the flat gradient along
        return {"seed_lr": self.seed_lr, "host_peak": self.host_peak, "seeds": seeds}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.seed_lr = self.given_rate or saved["seed_lr"]
        self.host_peak = saved["host_peak"]
        self.optimizers, self.seeds, self.gradients = {}, {}, {}
        self.follow_slots()
        for index, optimizer in saved["seeds"].items():
            self.optimizers[self.slots[index]].load_state_dict(optimizer)
