"""One host's growth over an episode: carry out an action, watch an epoch's training, measure, and give a `State`."""

import functools
import math
import warnings
import weakref
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

import esper_core as core
from esper_core import BLENDS, WAIT, Action, Op, SeedSlot, Stage, State, Usage, UserError
from esper_harness.flops import FlopMeter, Seed
from esper_harness.governor import Governor, batch_statistics
from esper_harness.metrics import Objective
from esper_harness.seed_training import SEED_LR, SeedRate, SeedTrainer
from esper_harness.validating import Validator

__all__: list[str] = []

HISTORY_EPOCHS = 3
TREND_EPOCHS = 2
PLATEAU_POINTS = 0.5  # a smaller gain over the best metric so far lengthens the plateau
STABLE_LOSS_FALL = 0.05  # the latch closes in the first epoch whose loss falls by less than this share
FAILURE_DECAY = 0.8
FOSSIL_EPOCHS = 4  # nothing can be decided about a fossil, so its contribution is measured this seldom, and at the end
# Over the root of the number of labels, it is the standard error of a contribution that changes a tenth of the answers.
CONTRIBUTION_NOISE = 100 * math.sqrt(0.1)


class SlotMeasurement(NamedTuple):
    mean: float  # the first three are of the host's activations there
    std: float
    dead_share: float
    source_rms: float
    gradient_rms: float  # the seed's
    contribution_points: float | None


class Measurement(NamedTuple):
    """All that is measured after an epoch."""

    loss: float
    metric: float
    train_loss: float
    host_gradient_rms: float
    finite: bool
    labels: float  # that counted
    slots: tuple[SlotMeasurement, ...]


@dataclass(slots=True)
class Progress:
    """The episode so far, in plain values."""

    epoch: int = 0
    acted: bool = False
    rollbacks: int = 0
    plateau_epochs: int = 0
    stabilised: bool = False
    losses: list[float] = field(default_factory=list)  # validation, from before the first epoch on
    metrics: list[float] = field(default_factory=list)
    failures: dict[str, float] = field(default_factory=dict)
    events: list[dict[str, Any]] = field(default_factory=list)
    steps: int = 0  # of the optimiser
    samples: float = 0.0
    train_flops: float = 0.0
    twin_flops: float = 0.0
    # The rest is of the epoch in hand.
    epoch_steps: int = 0
    passes: int = 0  # backward passes since the last step
    train_losses: list[Tensor] = field(default_factory=list)
    gradient_rms: dict[int, Tensor] = field(default_factory=dict)  # by slot; the host's under -1


@functools.cache  # one object for each action, so that a message of many states pickles it once
def planting(slot: int, blueprint: int, blend: str) -> Action:
    return Action(Op.GERMINATE, slot, blueprint, BLENDS.index(blend))


def root_mean_square(gradients: list[Tensor], count: int) -> Tensor:
    return nn.utils.get_total_norm(gradients).float() / math.sqrt(count)


def bend(curve: list[float], joined: int) -> float:
    """How far the curve's end lies above the trend that it had at `joined`, a straight line in log time."""
    first = max(0, joined - TREND_EPOCHS)
    slope = (curve[joined] - curve[first]) / math.log((1 + joined) / (1 + first))
    return curve[-1] - curve[joined] - slope * math.log(len(curve) / (1 + joined))


class Growth:
    """An epoch is `act`, `after_backward` for each pass, then `end_epoch`. Seeds learn when `optimizer` steps.

    It has no training loop: `Environment` drives it, or a user does through `Grower`. With a process `group`, the
    ranks pool their measurements and their seeds' gradients.
    """

    def __init__(
        self,
        model: core.GrownModel,
        optimizer: torch.optim.Optimizer | None,
        validation: core.Batches,
        epochs: int,
        *,
        example: core.Inputs,
        objective: Objective,
        blueprints: core.Blueprints,
        prices: core.Prices,
        seed: int,
        seed_lr: SeedRate,
        checkpoint_seeds: bool = False,
        guard_early_epochs: bool = True,
        flop_counts: dict[Any, Any] | None = None,
        group: Any = None,
    ) -> None:
        self.model, self.optimizer, self.validation, self.epochs = model, optimizer, validation, epochs
        self.objective, self.prices, self.seed, self.group = objective, prices, seed, group
        self.checkpoint_seeds, self.guard_early_epochs = checkpoint_seeds, guard_early_epochs
        families = tuple(f"{slot.site.place.family}." for slot in model.slots)
        self.blueprints = {n: b for n, b in blueprints.items() if isinstance(b, core.Branch) or n.startswith(families)}
        if not self.blueprints:
            raise UserError(
                f"no blueprint fits these slots; their names must start with one of {sorted(set(families))}"
            )
        self.flops = FlopMeter(model, example, {} if flop_counts is None else flop_counts)
        self.validator = Validator(model, objective.tally)
        if seed_lr is None and core.has_branches(blueprints):
            seed_lr = SEED_LR
        self.trainer, self.governor = SeedTrainer(model.slots, optimizer, seed_lr, group), Governor(model)
        self.starved: dict[SeedSlot, int] = {}  # new seeds, until their first gradient: the passes without one
        self.progress = Progress()
        self.follow_optimizer()
        self.measured = self.measure()
        if not self.measured.finite:
            raise UserError("the host's loss or weights are not finite before any training")
        self.conclude()

    def follow_optimizer(self) -> None:
        self.step_hook = None
        if self.optimizer is not None and hasattr(self.optimizer, "register_step_post_hook"):
            # Weakly, or the optimiser and this object would keep each other, and the host, in memory.
            stepped = weakref.WeakMethod(self.update_seeds)
            self.step_hook = self.optimizer.register_step_post_hook(lambda *_: (update := stepped()) and update())

    @property
    def device(self) -> torch.device:
        return self.model.neighbour(self.model.slots[0]).device

    @property
    def epoch(self) -> int:
        return self.progress.epoch

    @property
    def events(self) -> list[dict[str, Any]]:
        return self.progress.events

    # --------------------------------------------------------------------------------------------------- the action

    def act(self, action: Action) -> None:
        """Carry out one of `state.legal`, and begin the next epoch."""
        if self.state.done:
            raise ValueError(f"the {self.epochs} epochs are over; give the grower as many epochs as your loop runs")
        if self.progress.acted:
            raise ValueError("this epoch has had its action; call end_epoch first")
        if action not in self.state.legal:
            raise ValueError(f"illegal action {action} at epoch {self.epoch}")
        slot, why = self.model.slots[action.slot], getattr(action, "why", "it was asked for, with no reason given")
        if action.op == Op.GERMINATE:
            self.plant(action.slot, list(self.blueprints)[action.blueprint], BLENDS[action.blend], why)
        elif action.op == Op.CULL:
            slot.cull("controller", why)
        elif action.op == Op.FOSSILIZE:
            slot.fossilize(why)
        for slot in self.model.slots:
            slot.begin_epoch()
        self.follow_slots()
        self.progress.acted = True

    def plant(self, index: int, name: str, blend: str, why: str) -> SeedSlot:
        slot, seen = self.model.slots[index], self.measured.slots[index]
        slot.germinate(name, blend, core.derive_seed(self.seed, index, self.epoch), self.model.neighbour(slot), why)
        # A branch works in units of its slot's activations, so that one rate suits any host.
        rms = math.hypot(seen.mean, seen.std)
        source_rms = seen.source_rms if slot.bypass else rms
        slot.scales = (1 / source_rms, rms) if min(rms, source_rms) > 1e-6 and rms + source_rms < 1e6 else (1.0, 1.0)
        for module in slot.modules():
            if isinstance(module, core.Residual):
                module.recompute = self.checkpoint_seeds
        self.starved[slot] = 0
        return slot

    def build_in(self, index: int, name: str, blend: str) -> None:
        """Make a seed part of the model before any training, as if it had always been there."""
        slot = self.plant(index, name, blend, "it is built in")
        slot.state = replace(slot.state, stage=Stage.FOSSILIZED, alpha=1.0)
        self.follow_slots()
        self.governor.take_snapshot()

    def follow_slots(self) -> None:
        """Log what the slots have done, and give their seeds optimisers."""
        failures = self.progress.failures
        for slot in self.model.slots:
            for state, cause, why in slot.transitions:
                event = {"event": state.stage.name.lower(), "epoch": self.epoch, "slot": slot.site.place.name}
                seed = {"blueprint": state.blueprint, "blend": state.blend, "contribution": state.contribution_points}
                self.events.append(event | seed | {"cause": cause, "why": why})
                if state.stage == Stage.CULLED and state.blueprint:
                    failures[state.blueprint] = failures.get(state.blueprint, 0.0) + 1
            slot.transitions.clear()
        self.trainer.follow_slots()

    # ----------------------------------------------------------------------------------------------------- training

    def after_backward(self, loss: Tensor, scaler: torch.amp.GradScaler | None, samples: int) -> None:
        """Take the seeds' gradients, and count the pass."""
        progress = self.progress
        if self.flops.note_trainable():
            self.governor.complete_snapshot()
        progress.passes += 1
        progress.train_losses.append(loss.detach().float().mean())
        progress.samples += samples
        progress.train_flops += samples * self.flops.cost(self.present_seeds()).training
        progress.twin_flops += samples * self.flops.cost({}).training
        scale = scaler.scale(torch.ones((), device=self.device)) if scaler and scaler.is_enabled() else None
        for index, slot in enumerate(self.model.slots):
            if slot.seed is None:
                continue
            if slot.training != self.model.host.training:  # its holder may be a BatchNorm that the user keeps frozen
                slot.train(self.model.host.training)
            gradients = self.trainer.take_gradients(slot, scale)
            if not gradients:
                self.note_no_gradient(slot)
            elif index not in progress.gradient_rms:  # once in an epoch: these statistics cost as much as a small seed
                self.starved.pop(slot, None)
                progress.gradient_rms[index] = root_mean_square(gradients, slot.state.params)
                if -1 not in progress.gradient_rms:
                    progress.gradient_rms[-1] = self.host_gradient_rms(scale)

    def host_gradient_rms(self, scale: Tensor | None) -> Tensor:
        gradients = [p.grad for p in self.flops.parameters if p.grad is not None]
        if not gradients:
            return torch.zeros((), device=self.device)
        gradients = [g.coalesce().values() if g.is_sparse else g for g in gradients]
        return root_mean_square(gradients, sum(g.numel() for g in gradients)) / (1.0 if scale is None else scale)

    def note_no_gradient(self, slot: SeedSlot) -> None:
        if not any(p.requires_grad for p in slot.parameters()):  # frozen along with the host, after it was planted
            slot.requires_grad_(True)
            return
        if slot not in self.starved or not (slot.incubating or slot.state.alpha > 0):
            return
        self.starved[slot] += 1
        seed, beside = f"the seed in {slot.site.place.name} got no gradient", self.model.neighbour(slot).grad
        compiled = "the model was compiled and run before it got its slots (create the Grower first)"
        if beside is not None and bool(beside.any()):
            problem = f"{seed}, though the layer beside it did. Likely causes: {compiled}; or its forward was called "
            problem += "directly, which skips hooks; or the loss does not use this module's output"
            if self.starved[slot] > 1:  # once can be a block that this batch skipped
                raise UserError(problem)
        else:
            problem = f"{seed}. Likely causes: that part runs under torch.no_grad() or is detached (freeze it with "
            problem += f"requires_grad_(False) instead); or zero_grad came before grower.step; or {compiled}"
        if self.starved[slot] == 1:
            warnings.warn(problem, stacklevel=4)

    def update_seeds(self) -> None:
        """It runs whenever the host's optimiser has stepped."""
        if not self.progress.passes:
            return
        self.trainer.apply()
        self.progress.passes = 0
        self.progress.steps += 1
        self.progress.epoch_steps += 1
        for slot in self.model.slots:
            if slot.incubating:
                slot.incubated_steps += 1

    # ---------------------------------------------------------------------------------------------- the epoch's end

    def end_epoch(self) -> State:
        """Measure, let the governor judge the epoch, and move the seeds on."""
        progress, ended = self.progress, self.epoch + 1
        seen = self.measure(fossils=ended % FOSSIL_EPOCHS == 0 or ended >= self.epochs)
        progress.epoch, progress.acted = ended, False
        progress.train_losses, progress.gradient_rms, progress.epoch_steps = [], {}, 0
        if cause := self.ruin(seen):
            seen = self.roll_back(cause, seen)
        gain = seen.metric - progress.metrics[-1]
        for slot, found in zip(self.model.slots, seen.slots, strict=True):
            slot.end_epoch(gain, found.contribution_points, found.gradient_rms, seen.host_gradient_rms)
        self.measured = seen
        if progress.epoch == self.epochs:
            self.cull_harmful()
        progress.failures = {name: FAILURE_DECAY * penalty for name, penalty in progress.failures.items()}
        improved = seen.metric >= max(progress.metrics) + PLATEAU_POINTS
        progress.plateau_epochs = 0 if improved else progress.plateau_epochs + 1
        progress.stabilised |= progress.losses[-1] - seen.loss < STABLE_LOSS_FALL * abs(progress.losses[-1])
        self.conclude()
        return self.state

    def measure(self, fossils: bool = True) -> Measurement:
        """It costs one device sync, and a few more where restarts have to be tried."""
        progress, slots = self.progress, self.model.slots
        joined = [slot for slot in slots if slot.state.alpha > 0 and not slot.muted]
        judged = [slot for slot in joined if fossils or slot.state.stage != Stage.FOSSILIZED]
        seen = self.validator.validate(self.validation, judged, self.last_frozen_slot())
        zero = torch.zeros((), device=self.device)
        # Micro-batches' losses add up to their step's, as their gradients do. A NaN that did harm shows elsewhere.
        losses = torch.stack([zero, *(loss.to(zero) for loss in progress.train_losses)])
        train_loss = losses.nan_to_num(0.0, 0.0, 0.0).sum() / (progress.epoch_steps or len(progress.train_losses) or 1)
        rms = torch.stack([progress.gradient_rms.get(index, zero).to(zero) for index in range(-1, len(slots))])
        parts = [train_loss, self.governor.weights_sum(), rms, seen.tally, *seen.activations, *seen.tallies_without]
        flat = torch.cat([part.to(zero).flatten() for part in parts])
        ranks = 1 if self.group is None else dist.get_world_size(self.group)
        if self.group is not None:
            flat /= ranks
            dist.all_reduce(flat, group=self.group)
        numbers = iter(flat.tolist())
        (train,), (weights,), (host_rms, *seed_rms), tally, *rest = (
            [next(numbers) for _ in range(p.numel())] for p in parts
        )
        loss = self.objective.mean_loss(tally)
        start_loss = progress.losses[0] if progress.losses else loss
        metric, found = self.objective.points(tally, start_loss), []
        for i, slot in enumerate(slots):
            contribution = slot.state.contribution_points if slot in joined else None
            if slot in judged:
                contribution = metric - self.objective.points(rest[len(slots) + judged.index(slot)], start_loss)
            mean, std, dead_share, source_rms = rest[i]
            found.append(SlotMeasurement(mean, std, dead_share, source_rms, seed_rms[i], contribution))
        finite = math.isfinite(loss + metric + weights)
        train = train if progress.train_losses else loss
        return Measurement(loss, metric, train, host_rms, finite, tally[1] * ranks, tuple(found))

    def last_frozen_slot(self) -> SeedSlot | None:
        """The last slot up to which nothing trains."""
        last = None
        for slot, trains in zip(self.model.slots, self.flops.host_pass(()).output_has_gradient, strict=True):
            if trains or slot.state.alpha > 0:
                break
            last = slot
        return last

    def ruin(self, seen: Measurement) -> str | None:
        if not seen.finite:
            return "non-finite loss"
        if self.guard_early_epochs and self.governor.is_early_spike(seen.loss):
            with batch_statistics(self.model.host):
                if self.governor.is_early_spike(self.measure(fossils=False).loss):
                    return "loss spike"
        return self.governor.verdict(seen.loss, seen.metric, self.objective.chance)

    def roll_back(self, cause: str, seen: Measurement) -> Measurement:
        progress = self.progress
        why = f"the loss went from {progress.losses[-1]:.4g} to {seen.loss:.4g}, and the {self.objective.name} "
        why += f"from {progress.metrics[-1]:.2f} to {seen.metric:.2f}"
        progress.rollbacks += 1
        self.events.append({"event": "rollback", "epoch": self.epoch, "cause": cause, "why": why})
        self.governor.roll_back(cause, [*filter(None, [self.optimizer]), *self.trainer.optimizers.values()])
        self.trainer.gradients = {}
        restored = self.measure()
        if not restored.finite:
            raise UserError("the validation loss is not finite even with the last good weights; check the data")
        return restored

    def cull_harmful(self) -> None:
        """Remove each seed that harms beyond doubt, the worst first; then all, if the host is better without any.

        Among several seeds that each help a little, noise alone puts some contributions a little under zero.
        """
        if not self.model.rules.cull_harmful:
            return
        while True:
            points, index = min((found.contribution_points or 0.0, i) for i, found in enumerate(self.measured.slots))
            if not points < -CONTRIBUTION_NOISE / math.sqrt(self.measured.labels):
                break
            self.cull_at_the_end([self.model.slots[index]], f"{-points:.2f} points better without it")
        if joined := [slot for slot in self.model.slots if slot.state.alpha > 0]:
            with core.muting(joined):
                harm = self.measure().metric - self.measured.metric
            if harm > 0:
                self.cull_at_the_end(joined, f"{harm:.2f} points better with no seeds")

    def cull_at_the_end(self, slots: list[SeedSlot], finding: str) -> None:
        for slot in slots:
            slot.cull("harmful", f"at the end the model is {finding}")
        self.measure_again()

    def measure_again(self) -> None:
        self.measured = self.measure()._replace(train_loss=self.measured.train_loss)
        for slot, found in zip(self.model.slots, self.measured.slots, strict=True):
            slot.state = replace(slot.state, contribution_points=found.contribution_points)

    def conclude(self) -> None:
        self.follow_slots()
        self.governor.accept(self.measured.loss, self.measured.metric)
        self.progress.losses.append(self.measured.loss)
        self.progress.metrics.append(self.measured.metric)
        self.state = self.describe()

    # ---------------------------------------------------------------------------------------------------- the state

    def present_seeds(self) -> dict[int, Seed]:
        """The seeds that a training step runs now."""
        return {
            i: Seed(slot.state.blueprint, slot.gate is not None, slot.state.alpha > 0)
            for i, slot in enumerate(self.model.slots)
            if slot.state.blueprint and (slot.state.alpha > 0 or slot.incubating)
        }

    def usage(self) -> Usage:
        """For the whole episode: the twin's FLOPs are projected to its end, and the seeds' are those spent so far."""
        progress, twin = self.progress, self.flops.cost({})
        twin_flops = progress.twin_flops + self.samples_left() * twin.training
        flops = twin_flops + progress.train_flops - progress.twin_flops
        inference = self.flops.cost(self.present_seeds()).inference
        return Usage(self.model.params, self.model.host_params, flops, twin_flops, inference, twin.inference)

    def samples_left(self) -> float:
        """Before the first epoch only ratios are known, so an epoch counts as one sample."""
        per_epoch = self.progress.samples / self.epoch if self.epoch and self.progress.samples else 1.0
        return per_epoch * (self.epochs - self.epoch)

    def describe(self) -> State:
        progress, seen, usage = self.progress, self.measured, self.usage()
        return State(
            epoch=self.epoch,
            epochs=self.epochs,
            train_loss=seen.train_loss,
            val_loss=seen.loss,
            val_accuracy=seen.metric,
            start_loss=progress.losses[0],
            start_accuracy=progress.metrics[0],
            loss_history=tuple(progress.losses[-1 - HISTORY_EPOCHS : -1]),
            accuracy_history=tuple(progress.metrics[-1 - HISTORY_EPOCHS : -1]),
            plateau_epochs=progress.plateau_epochs,
            stabilised=progress.stabilised,
            rent_points=self.prices.charge(usage),
            rollbacks=progress.rollbacks,
            slots=tuple(slot.state for slot in self.model.slots),
            places=self.places(),
            blueprints=self.offers(usage),
            legal=self.legal_actions(),
            metric=self.objective.name,
            compute_rent_points=self.prices.compute_charge(usage),
            train_flops=progress.train_flops,
            twin_flops=progress.twin_flops,
            steps=progress.steps,
            validation_labels=seen.labels,
            host_params=self.model.host_params,
            room_params=self.model.room,
            trainable_share=sum(p.numel() for p in self.flops.parameters if p.requires_grad) / self.model.host_params,
            prices=(self.prices.rent, self.prices.compute_rent),
            bends=tuple(map(self.bends, self.model.slots)),
        )

    def bends(self, slot: SeedSlot) -> tuple[float, float]:
        losses, joined = self.progress.losses, self.epoch - slot.state.age
        if slot.state.alpha == 0 or joined < 1:
            return 0.0, 0.0
        return bend(self.progress.metrics, joined), bend(losses, joined) / max(abs(losses[joined]), 1e-12)

    def places(self) -> tuple[core.Place, ...]:
        places, previous, trains = [], 0.0, self.flops.host_pass(()).output_has_gradient
        for i, (slot, seen) in enumerate(zip(self.model.slots, self.measured.slots, strict=True)):
            std, mean = (max(seen.std, 1e-6), seen.mean) if math.isfinite(seen.std + seen.mean) else (1e6, 0.0)
            scale, source = math.log10(std), slot.site.source_layout
            place = replace(
                slot.site.place,
                log_scale=scale,
                log_gain=scale - previous,
                offset=mean / std,
                dead_share=seen.dead_share,
                source_layout=source.kind if source else "",
                source_width=source.width if source else 0,
                trains=trains[i],
            )
            places.append(place)
            previous = scale
        return tuple(places)

    @staticmethod
    def without_seed(usage: Usage, slot: SeedSlot) -> Usage:
        """An offer would take an identity seed's place, so that of its own blueprint is the rent of keeping it.

        The released controllers learned on offers that come on top of a slot's seed.
        """
        return replace(usage, params=usage.params - slot.state.params) if slot.branch else usage

    def offers(self, usage: Usage) -> tuple[core.BlueprintState, ...]:
        """What each blueprint would cost in each slot, if it joined now and stayed. Where it has no place, nothing."""
        seeds, twin, samples = self.present_seeds(), max(self.flops.cost({}).training, 1.0), self.samples_left()
        bases = [self.without_seed(usage, slot) for slot in self.model.slots]
        charges = [(self.prices.charge(base), self.prices.compute_charge(base)) for base in bases]
        offers = []
        for name, blueprint in self.blueprints.items():
            prices = [(0.0, 0.0, 0.0)] * len(self.model.slots)
            for i, sizes in enumerate(self.model.sizes):
                if (name, "linear") not in sizes:
                    continue
                without = {other: seed for other, seed in seeds.items() if other != i}
                before, after = self.flops.cost(without), self.flops.cost(without | {i: Seed(name)})
                grown = Usage(
                    bases[i].params + sizes[name, "linear"],
                    usage.twin_params,
                    usage.train_flops + samples * (after.training - before.training),
                    usage.twin_train_flops,
                    usage.inference_flops + after.inference - before.inference,
                    usage.twin_inference_flops,
                )
                charge, compute_charge = charges[i]
                rents = self.prices.charge(grown) - charge, self.prices.compute_charge(grown) - compute_charge
                prices[i] = *rents, (after.training - before.training) / twin
            rent_points, compute_rent_points, flops_share = zip(*prices, strict=True)
            offer = core.BlueprintState(
                name=name,
                kind=blueprint.kind,
                receptive_field=blueprint.receptive_field,
                failure_penalty=self.progress.failures.get(name, 0.0),
                rent_points=rent_points,
                compute_rent_points=compute_rent_points,
                flops_share=flops_share,
                params=tuple(sizes.get((name, "linear"), 0) for sizes in self.model.sizes),
                bypass=isinstance(blueprint, core.Branch) and blueprint.bypass,
                nonlinear=not isinstance(blueprint, core.Branch) or blueprint.nonlinear,
            )
            offers.append(offer)
        return tuple(offers)

    def legal_actions(self) -> tuple[Action, ...]:
        legal, numbers = [WAIT], {name: number for number, name in enumerate(self.blueprints)}
        for i, slot in enumerate(self.model.slots):
            legal += [planting(i, numbers[name], blend) for name, blend in self.model.fitting(i)]
            legal += [Action(Op.CULL, i)] * slot.can_cull() + [Action(Op.FOSSILIZE, i)] * slot.can_fossilize()
        return tuple(legal)
