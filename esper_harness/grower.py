"""A model with its slots, lifecycle and governor. It has no training loop: ours or the user's drives it."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

import esper_core as core
from esper_core import BLENDS, BLUEPRINTS, WAIT, Action, Op, SeedSlot, Stage, State, UserError
from esper_harness.governor import Governor
from esper_harness.hosts import pick_slots
from esper_harness.machine import fetch

__all__ = ["Grower"]

HISTORY_EPOCHS = 3
PLATEAU_POINTS = 0.5  # a smaller gain over the best accuracy so far lengthens the plateau
STABLE_LOSS_FALL = 0.05  # the latch closes in the first epoch whose loss falls by less than this share
FAILURE_DECAY = 0.8
SEED_MAX_GRAD_NORM = 1.0


def gradients(module: nn.Module) -> list[Tensor]:
    return [p.grad for p in module.parameters() if p.grad is not None]


def total_norm(tensors: Sequence[Tensor]) -> Tensor:
    return torch.linalg.vector_norm(torch.cat([t.flatten() for t in tensors]))


@functools.cache  # one object for each action, so that a message of many states pickles it once
def planting(slot: int, blueprint: int, blend: str) -> Action:
    return Action(Op.GERMINATE, slot, blueprint, BLENDS.index(blend))


class Grower:
    """Grows `host` inside any training loop: call `step` after each backward pass, and `end_epoch` after each epoch.

    `validation` is a list or DataLoader of (inputs, labels). Seeds have their own optimisers, which follow
    `optimizer`'s learning rate. With a `controller`, the grower asks it for each action; without one, call `act`.
    `model` is the grown module, `state` the latest `State`, and `events` the lifecycle so far.
    """

    def __init__(
        self,
        host: nn.Module,
        optimizer: torch.optim.Optimizer,
        validation: core.Batches,
        epochs: int,
        controller: core.Controller | None = None,
        *,
        slots: Sequence[str] = (),
        loss_function: core.LossFunction = core.cross_entropy,
        blueprints: Mapping[str, core.Blueprint] = BLUEPRINTS,
        rules: core.Rules | None = None,
        rent: float = 2.0,
        seed: int = 0,
        checkpoint_seeds: bool = False,
    ) -> None:
        if epochs < 1:
            raise UserError(f"epochs must be at least 1, not {epochs}")
        with core.random_stream(0):  # a DataLoader draws from the global stream when it starts
            batch = next(iter(validation), None)
        if batch is None or isinstance(validation, Iterator):
            raise UserError("validation must be a list or DataLoader with at least one batch of (inputs, labels)")
        self.device = next(host.parameters()).device
        self.example = batch[0][:2].to(self.device)
        self.model = core.GrownModel(host, slots or pick_slots(host, self.example), self.example, blueprints, rules)
        families = {slot.site.place.family for slot in self.model.slots}
        self.blueprints = {name: b for name, b in blueprints.items() if name.split(".")[0] in families}
        if not self.blueprints:
            raise UserError(f"no blueprint fits these slots; their names must start with one of {sorted(families)}")
        self.optimizer, self.validation, self.loss_function = optimizer, validation, loss_function
        self.epochs, self.price, self.seed, self.checkpoint_seeds = epochs, rent, seed, checkpoint_seeds
        self.controller, self.memory = controller, None
        self.seed_optimizers: dict[SeedSlot, torch.optim.Optimizer] = {}
        self.governor = Governor(self.model)
        self.events: list[dict[str, Any]] = []
        self.failures = dict.fromkeys(self.blueprints, 0.0)
        self.batch_losses: list[Tensor] = []
        self.gradient_rms: dict[str, Tensor] = {}
        self.losses: list[float] = []
        self.accuracies: list[float] = []
        self.epoch = self.rollbacks = self.plateau_epochs = 0
        self.stabilised = self.acted = False
        facts = self.measure()
        if self.governor.verdict(facts):
            raise UserError("the host's loss or weights are not finite before any training")
        self.conclude(facts)

    def act(self, action: Action) -> None:
        """Carry out one of `state.legal`, and begin the next epoch."""
        if self.state.done:
            raise ValueError(f"the {self.epochs} epochs are over; give the grower as many epochs as your loop runs")
        if self.acted:
            raise ValueError("this epoch has had its action; call end_epoch first")
        if action not in self.state.legal:
            raise ValueError(f"illegal action {action} at epoch {self.epoch}")
        slot = self.model.slots[action.slot]
        if action.op == Op.GERMINATE:
            self.plant(action)
        elif action.op == Op.CULL:
            slot.cull("controller")
        elif action.op == Op.FOSSILIZE:
            slot.fossilize()
        for slot in self.model.slots:
            slot.begin_epoch()
        self.collect_transitions()
        self.acted = True

    def plant(self, action: Action) -> SeedSlot:
        slot, name = self.model.slots[action.slot], list(self.blueprints)[action.blueprint]
        slot.germinate(name, BLENDS[action.blend], core.derive_seed(self.seed, action.slot, self.epoch))
        for module in slot.modules():
            if isinstance(module, core.Residual):
                module.recompute = self.checkpoint_seeds
        # The gate's gradients start later than the seed's, and fused SGD needs a group's to start together.
        groups = [{"params": list(m.parameters())} for m in (slot.seed, slot.gate) if m is not None]
        if isinstance(self.optimizer, torch.optim.SGD):
            self.seed_optimizers[slot] = torch.optim.SGD(groups, momentum=0.9, nesterov=True, fused=True)
        else:
            self.seed_optimizers[slot] = torch.optim.AdamW(groups, weight_decay=0.0, fused=True)
        return slot

    def build_in(self, action: Action) -> None:
        """Make a seed part of the model before any training, as if it had always been there."""
        slot = self.plant(action)
        slot.state = replace(slot.state, stage=Stage.FOSSILIZED, alpha=1.0)
        self.governor.take_snapshot()

    def step(self, loss: Tensor, scaler: torch.amp.GradScaler | None = None) -> None:
        """Train the seeds. Call it right after `backward`, before the host's gradients are unscaled or cleared."""
        if not self.acted:
            self.act(WAIT)
        # Gradient statistics come from each epoch's first batch only: they cost as much as a small seed.
        sample = not self.batch_losses and bool(self.seed_optimizers)
        self.batch_losses.append(loss.detach())
        scale = scaler.scale(torch.ones((), device=self.device)) if scaler and scaler.is_enabled() else None
        if sample:
            self.sample_host_gradients(scale)
        for slot, optimizer in self.seed_optimizers.items():
            grads = [p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
            if not grads:
                continue
            norm = total_norm(grads) if scale is None else total_norm(grads) / scale
            if sample:
                self.gradient_rms[f"rms/{self.model.slots.index(slot)}"] = norm / math.sqrt(slot.state.params)
            factor = (SEED_MAX_GRAD_NORM / norm).clamp(max=1.0)
            factor = factor if scale is None else factor / scale
            for grad in grads:  # an overflow zeroes the whole gradient, with no device sync
                grad.mul_(factor).nan_to_num_(0.0, 0.0, 0.0)
            for group in optimizer.param_groups:
                group["lr"] = self.optimizer.param_groups[0]["lr"]
            optimizer.step()
            for group in optimizer.param_groups:
                for parameter in group["params"]:
                    parameter.grad = None

    def sample_host_gradients(self, scale: Tensor | None) -> None:
        grads = gradients(self.model.host)
        if grads:
            rms = total_norm(grads) / math.sqrt(sum(g.numel() for g in grads))
            self.gradient_rms["rms/host"] = rms if scale is None else rms / scale
        elif any(p.requires_grad for p in self.model.host.parameters()):
            raise UserError("the host has no gradients: call Grower.step after backward and before zero_grad")

    def end_epoch(self) -> State:
        """Measure, let the governor judge the epoch, and move the seeds on."""
        if not self.acted:
            self.act(WAIT)
        facts = self.measure()
        self.epoch, self.acted = self.epoch + 1, False
        self.batch_losses, self.gradient_rms = [], {}
        if cause := self.governor.verdict(facts):
            self.rollbacks += 1
            self.events.append({"event": "rollback", "epoch": self.epoch, "cause": cause})
            self.governor.roll_back(cause, [self.optimizer, *self.seed_optimizers.values()])
            facts = self.measure()
            if self.governor.verdict(facts):
                raise UserError("the validation loss is not finite even with the last good weights; check the data")
        gain = facts["accuracy"] - self.accuracies[-1]
        for i, slot in enumerate(self.model.slots):
            slot.end_epoch(gain, facts.get(f"contribution/{i}"), facts.get(f"rms/{i}", 0.0), facts.get("rms/host", 0.0))
        self.failures = {name: FAILURE_DECAY * penalty for name, penalty in self.failures.items()}
        improved = facts["accuracy"] >= max(self.accuracies) + PLATEAU_POINTS
        self.plateau_epochs = 0 if improved else self.plateau_epochs + 1
        self.stabilised |= self.losses[-1] - facts["loss"] < STABLE_LOSS_FALL * abs(self.losses[-1])
        self.collect_transitions()
        self.conclude(facts)
        return self.state

    def measure(self) -> dict[str, float]:
        tensors = self.model.measure(self.validation, self.loss_function) | self.gradient_rms
        tensors["train_loss"] = torch.stack(self.batch_losses).mean() if self.batch_losses else tensors["loss"]
        return fetch(tensors | {"weights_sum": self.governor.weights_sum()})

    def collect_transitions(self) -> None:
        for slot in self.model.slots:
            for state, cause in slot.transitions:
                event = {"event": state.stage.name.lower(), "epoch": self.epoch, "slot": slot.site.place.name}
                seed = {"blueprint": state.blueprint, "blend": state.blend, "contribution": state.contribution_points}
                self.events.append(event | seed | {"cause": cause})
                if state.stage == Stage.CULLED and state.blueprint:
                    self.failures[state.blueprint] += 1
                    del self.seed_optimizers[slot]
            slot.transitions.clear()

    def conclude(self, facts: dict[str, float]) -> None:
        self.governor.accept(facts)
        self.losses.append(facts["loss"])
        self.accuracies.append(facts["accuracy"])
        self.state = State(
            epoch=self.epoch,
            epochs=self.epochs,
            train_loss=facts["train_loss"],
            val_loss=facts["loss"],
            val_accuracy=facts["accuracy"],
            start_loss=self.losses[0],
            start_accuracy=self.accuracies[0],
            loss_history=tuple(self.losses[-1 - HISTORY_EPOCHS : -1]),
            accuracy_history=tuple(self.accuracies[-1 - HISTORY_EPOCHS : -1]),
            plateau_epochs=self.plateau_epochs,
            stabilised=self.stabilised,
            rent_points=core.rent(self.price, self.model.params, self.model.host_params),
            rollbacks=self.rollbacks,
            slots=tuple(slot.state for slot in self.model.slots),
            places=self.places(facts),
            blueprints=tuple(self.offer(name) for name in self.blueprints),
            legal=self.legal_actions(),
        )
        if self.controller is not None and not self.state.done:
            actions, self.memory = self.controller.act([self.state], self.memory)
            self.act(actions[0])

    def places(self, facts: dict[str, float]) -> tuple[core.Place, ...]:
        places, previous = [], 0.0
        for i, slot in enumerate(self.model.slots):
            std, mean = facts[f"std/{i}"], facts[f"mean/{i}"]
            std, mean = (max(std, 1e-6), mean) if math.isfinite(std + mean) else (1e6, 0.0)
            scale = math.log10(std)
            measured = {"log_scale": scale, "log_gain": scale - previous, "offset": mean / std}
            places.append(replace(slot.site.place, dead_share=facts[f"dead/{i}"], **measured))  # type: ignore[arg-type]
            previous = scale
        return tuple(places)

    def offer(self, name: str) -> core.BlueprintState:
        params, blueprint = self.model.params, self.blueprints[name]
        rents = tuple(core.rent(self.price, params + s.params_for(name, "linear"), params) for s in self.model.slots)
        return core.BlueprintState(name, blueprint.kind, blueprint.receptive_field, self.failures[name], rents)

    def legal_actions(self) -> tuple[Action, ...]:
        legal, numbers = [WAIT], {name: number for number, name in enumerate(self.blueprints)}
        for i, slot in enumerate(self.model.slots):
            legal += [planting(i, numbers[name], blend) for name, blend in self.model.fitting(slot)]
            legal += [Action(Op.CULL, i)] * slot.can_cull() + [Action(Op.FOSSILIZE, i)] * slot.can_fossilize()
        return tuple(legal)
