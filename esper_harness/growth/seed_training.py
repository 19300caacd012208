"""Where seeds are trained. Their optimisers take their gradients after each backward pass, and apply them."""

import math
import weakref
from collections.abc import Callable, Iterable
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
# A LoRA's seeds lie side by side in each block too. Their rate falls with the root of their number, from this many on.
FULL_RATE_LORAS = 6
LORA_DECAY_SHARE = 0.4  # with no optimiser whose schedule they could follow, it falls over this last part of the run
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
        self.weights: dict[SeedSlot, list[nn.Parameter]] = {}  # of the seeds that learn
        self.optimizers: dict[tuple[SeedSlot, ...], FlatOptimizer] = {}  # by the slots whose seeds it steps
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
        earlier = self.weights
        self.weights = {slot: list(slot.parameters()) for slot in self.slots if self.model.learns(slot)}
        for slot in self.slots if not self.model.fossils_learn else ():
            slot.requires_grad_(slot in self.weights)
        kept = {slot for slot, weights in self.weights.items() if set(weights) == set(earlier.get(slot, ()))}
        for weight in (weight for slot in earlier.keys() - kept for weight in earlier[slot]):
            self.gradients.pop(weight, None)
        teams: dict[Any, list[SeedSlot]] = {}
        for slot in self.weights:  # a model has hundreds of seeds that merge, so a group of them steps as one
            teams.setdefault(slot.group if slot.merges and slot.group else slot, []).append(slot)
        going_on = {team: optimizer for team, optimizer in self.optimizers.items() if kept.issuperset(team)}
        self.optimizers = {team: going_on.get(team) or self.make_optimizer(team) for team in map(tuple, teams.values())}

    def make_optimizer(self, team: tuple[SeedSlot, ...]) -> FlatOptimizer:
        slot = team[0]
        groups = [{"params": self.parameters(team)}]
        if slot.seed is not None and slot.gate is not None:  # its gradients start later, and a group counts its steps
            groups = [{"params": list(module.parameters())} for module in (slot.seed, slot.gate)]
        if (slot.centre is not None or slot.merges) and self.seed_lr != "host":
            sharing = 2 if slot.site.paired else 1  # a block's two seeds count as one, with the entries of both
            members = len(self.model.members(self.slots.index(slot)))
            share = math.sqrt(FULL_RATE_LORAS / members) if slot.merges else FULL_RATE_SEEDS / members
            factor = self.matrix_rate / SEED_LR / math.sqrt(sharing) * min(1.0, share)
            return FlatOptimizer(groups, "adamw", SEED_MAX_GRAD_NORM, matrix_factor=factor, betas=self.betas)
        host = self.host_optimizer
        host_is_sgd = isinstance(host, SGD) or (isinstance(host, FlatOptimizer) and host.defaults["kind"] == "sgd")
        return FlatOptimizer(groups, "sgd" if self.seed_lr == "host" and host_is_sgd else "adamw", SEED_MAX_GRAD_NORM)

    def parameters(self, slots: Iterable[SeedSlot]) -> list[nn.Parameter]:
        return [weight for slot in slots for weight in self.weights[slot]]

    def take_gradients(self, slot: SeedSlot, loss_scale: Tensor | None) -> list[Tensor]:
        """Move this pass's gradients out of the user's sight, so that their clipping and optimiser never meet them."""
        parameters = [p for p in self.weights[slot] if p.grad is not None]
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
        for team in self.optimizers:
            parameters = self.parameters(team)
            local = [self.gradients.get(p, torch.zeros_like(p)) for p in parameters]
            flat = torch.cat([gradient.reshape(-1) for gradient in local]) / dist.get_world_size(self.ranks)
            dist.all_reduce(flat, group=self.ranks)
            for parameter, part in zip(parameters, flat.split([p.numel() for p in parameters]), strict=True):
                self.gradients[parameter] = torch.empty_like(parameter).copy_(part.view(parameter.shape))

    @torch.no_grad()
    def apply(self, share_left: float) -> None:
        """`share_left` is of the run, from this epoch on."""
        share = self.schedule()
        if self.host_optimizer is None and any(team[0].merges for team in self.optimizers):
            share = min(1.0, share_left / LORA_DECAY_SHARE)
        rate = highest_rate(self.host_optimizer) if self.seed_lr == "host" else self.seed_lr * share
        if self.ranks is not None:
            self.average_over_ranks()
        for team, optimizer in self.optimizers.items():
            parameters = [p for p in self.parameters(team) if p in self.gradients]
            if not parameters:
                continue
            if parameters[0].element_size() < 4:  # the user has cast the host, and its seeds with it
                nn.ModuleList(team).float()
            for group in optimizer.param_groups:
                group["lr"] = rate
            optimizer.take(self.gradients).nan_to_num_(0.0, 0.0, 0.0)
            optimizer.descend(self.gradients)
        self.gradients = {}

    def state_dict(self) -> dict[str, Any]:
        seeds = {self.slots.index(team[0]): optimizer.state_dict() for team, optimizer in self.optimizers.items()}
        seeds = map_tensors(Tensor.clone, seeds)  # views would bring the flat gradient along
        return {"seed_lr": self.seed_lr, "host_peak": self.host_peak, "seeds": seeds}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.seed_lr = self.given_rate or saved["seed_lr"]
        self.host_peak = saved["host_peak"]
        self.optimizers, self.weights, self.gradients = {}, {}, {}
        self.follow_slots()
        by_first_slot = {self.slots.index(team[0]): optimizer for team, optimizer in self.optimizers.items()}
        for index, state in saved["seeds"].items():
            by_first_slot[index].load_state_dict(state)
