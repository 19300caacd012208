"""One host's growth over an episode: carry out an action, watch an epoch's training, measure, and give a `State`."""

import math
from collections.abc import Collection, Sequence
from dataclasses import fields, replace
from typing import Any

import torch
from torch import Tensor, nn

import esper_core as core
from esper_core import BLENDS, Action, Op, SeedSlot, Stage, State, Usage, UserError
from esper_harness.growth.centring import centre_seeds, cut_down
from esper_harness.growth.describing import Describer
from esper_harness.growth.flops import FlopMeter
from esper_harness.growth.governor import UNUSUAL, Governor, is_far_above, looks_wrong
from esper_harness.growth.grown_model import GrownModel, contribution_of
from esper_harness.growth.host_calls import is_mostly_frozen, muting
from esper_harness.growth.measuring import Measurement, Measurer, SlotMeasurement
from esper_harness.growth.metrics import Objective
from esper_harness.growth.progress import HOST, Progress
from esper_harness.growth.seed_sets import SeedSet
from esper_harness.growth.seed_training import SeedRate, SeedTrainer
from esper_harness.growth.whole_set import WHY_NOT

PLATEAU_POINTS = 0.5  # a smaller gain over the best metric so far lengthens the plateau
STABLE_LOSS_FALL = 0.05  # the latch closes in the first epoch whose loss falls by less than this share
FAILURE_DECAY = 0.8
FOSSIL_EPOCHS = 4  # nothing can be decided about a fossil, so its contribution is measured this seldom, and at the end
STARVED_PASSES = 24  # a block that is skipped at random has run by then
# Over the root of the number of labels, it is the standard error of a contribution that changes a tenth of the answers.
CONTRIBUTION_NOISE = 100 * math.sqrt(0.1)


def noise_points(labels: float) -> float:
    """A smaller contribution may be chance."""
    return 2 * CONTRIBUTION_NOISE / math.sqrt(labels)


def root_mean_square(gradients: list[Tensor], count: int) -> Tensor:
    return nn.utils.get_total_norm(gradients).float() / math.sqrt(count)


def for_these_slots(blueprints: SeedSet, slots: Sequence[SeedSlot]) -> SeedSet:
    """Without the blended seeds of a family that no slot has."""
    families = tuple(f"{slot.site.place.family}." for slot in slots)
    kept = {name: b for name, b in blueprints.items() if isinstance(b, core.Branch) or name.startswith(families)}
    if not kept:
        raise UserError(f"no blueprint fits these slots; their names must start with one of {sorted(set(families))}")
    return replace(blueprints, blueprints=kept)


class Growth:
    """An epoch is `act`, `after_backward` for each pass and `update_seeds` for each step, then `end_epoch`.

    It has no training loop: `Environment` drives it, or a user does through `Grower`. With a process group as `ranks`,
    they pool their measurements and their seeds' gradients.
    """

    def __init__(
        self,
        model: GrownModel,
        optimizer: torch.optim.Optimizer | None,
        validation: core.Batches,
        epochs: int,
        *,
        example: core.Inputs,
        objective: Objective,
        blueprints: SeedSet,
        prices: core.Prices,
        seed: int,
        seed_lr: SeedRate,
        checkpoint_seeds: bool = False,
        has_rows: bool = False,  # whether a validation batch may be cut along its first axis
        governor: Governor | None = None,
        flop_counts: dict[Any, Any] | None = None,
        ranks: Any = None,
        autocast: torch.dtype | None = None,
    ) -> None:
        self.model = model
        self.optimizer = optimizer
        self.epochs = epochs
        self.objective = objective
        self.prices = prices
        self.seed = seed
        self.checkpoint_seeds = checkpoint_seeds
        self.has_rows = has_rows
        self.blueprints = for_these_slots(blueprints, model.slots)

        self.flops = FlopMeter(model, example, {} if flop_counts is None else flop_counts)
        host_trains = not is_mostly_frozen(model.host)
        seed_lr = seed_lr or blueprints.seed_lr
        self.trainer = SeedTrainer(model, optimizer, seed_lr, host_trains, ranks, blueprints.betas)
        self.governor = governor or Governor(model)
        self.measurer = Measurer(model, validation, objective, self.flops, self.governor, ranks, autocast)
        self.describer = Describer(model, self.blueprints, self.flops, prices, epochs, objective.name)
        self.starved: dict[SeedSlot, int] = {}  # new seeds, until their first gradient: the passes without one
        self.progress = Progress()
        self.measured = self.measure()
        if not (self.measured.finite and math.isfinite(self.measured.loss)):
            raise UserError("the host's loss or weights are not finite before any training")
        if not self.measured.has_figures:
            raise UserError(f"the metric is not finite before any training. {WHY_NOT}")
        self.governor.pass_epoch(self.measured.loss, self.measurer.pool)
        self.conclude()

    @property
    def epoch(self) -> int:
        return self.progress.epoch

    @property
    def events(self) -> list[dict[str, Any]]:
        return self.progress.events

    # --------------------------------------------------------------------------------------------------- the action

    def act(self, action: Action, spared: Collection[int] = ()) -> None:
        """Carry out one of `state.legal`, and begin the next epoch. The `spared` slots have no time limit."""
        if self.state.done:
            raise ValueError(f"the {self.epochs} epochs are over; give the grower as many epochs as your loop runs")
        if self.progress.acted:
            raise ValueError("this epoch has had its action; call end_epoch first")
        if action not in self.state.legal:
            raise ValueError(f"illegal action {action} at epoch {self.epoch}")
        members = [self.model.slots[i] for i in self.model.members(action.slot)]
        why = getattr(action, "why", "it was asked for, with no reason given")
        if action.op == Op.GERMINATE:
            self.plant(action.slot, list(self.blueprints)[action.blueprint], BLENDS[action.blend], why)
        elif action.op == Op.CULL:
            for member in members:
                member.cull("controller", why)
        elif action.op == Op.FOSSILIZE:
            for member in members:
                member.fossilize(why)
        for index, slot in enumerate(self.model.slots):
            slot.begin_epoch(time_limit=index not in spared)
        self.follow_slots()
        self.progress.acted = True

    def plant(self, index: int, name: str, blend: str, why: str) -> list[SeedSlot]:
        """One seed, or a group of them for an `Onward` offer."""
        indices = [index]
        if name in self.model.onward:
            indices = list(self.model.onward_sizes(index, name))
            name = self.model.onward[name]
        slots = [self.model.slots[i] for i in indices]
        for i, slot in zip(indices, slots, strict=True):
            slot.germinate(name, blend, core.derive_seed(self.seed, i, self.epoch), self.model.neighbour(slot), why)
            slot.group = slots[0].site.place.name if len(slots) > 1 else None
            self.starved[slot] = 0
        if slots[0].branch:
            batches = cut_down(self.measurer.validation, slots) if self.has_rows else self.measurer.validation
            with self.measurer.precision():
                centre_seeds(self.model, slots, batches, self.objective.loss, self.measurer.ranks)
        return slots

    def build_in(self, index: int, name: str, blend: str) -> None:
        """Make a seed part of the model before any training, as if it had always been there."""
        (slot,) = self.plant(index, name, blend, "it is built in")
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
            for module in slot.modules():
                if isinstance(module, core.Residual):
                    module.recompute = self.checkpoint_seeds
        self.trainer.follow_slots()

    # ----------------------------------------------------------------------------------------------------- training

    def after_backward(self, loss: Tensor, scaler: torch.amp.GradScaler | None, samples: int) -> None:
        """Take the seeds' gradients, and count the pass."""
        progress = self.progress
        if self.flops.note_trainable():
            self.governor.complete_snapshot()
        progress.passes += 1
        loss = loss.detach().float().mean()
        progress.add_loss(loss)
        self.governor.watch(loss)
        self.trainer.overflows = []
        progress.samples += samples
        progress.train_flops += samples * self.flops.cost(self.model.present_seeds()).training
        progress.twin_flops += samples * self.flops.cost({}).training
        scale = scaler.scale(torch.ones((), device=self.model.device)) if scaler and scaler.is_enabled() else None
        for index, slot in enumerate(self.model.slots):
            if slot.seed is None:
                continue
            slot.source = None
            if slot.training != self.model.host.training:  # its holder may be a BatchNorm that the user keeps frozen
                slot.train(self.model.host.training)
            if not self.model.learns(slot):
                continue
            gradients = self.trainer.take_gradients(slot, scale)
            if not gradients:
                self.note_no_gradient(slot)
                continue
            self.starved.pop(slot, None)
            if index not in progress.gradient_rms:  # once in an epoch: these statistics cost as much as a small seed
                progress.gradient_rms[index] = root_mean_square(gradients, slot.state.params)
                if HOST not in progress.gradient_rms:
                    progress.gradient_rms[HOST] = self.host_gradient_rms(scale)

    def host_gradient_rms(self, scale: Tensor | None) -> Tensor:
        gradients = [p.grad for p in self.flops.parameters if p.grad is not None]
        if not gradients:
            return torch.zeros((), device=self.model.device)
        gradients = [g.coalesce().values() if g.is_sparse else g for g in gradients]
        return root_mean_square(gradients, sum(g.numel() for g in gradients)) / (1.0 if scale is None else scale)

    def note_no_gradient(self, slot: SeedSlot) -> None:
        if not any(p.requires_grad for p in slot.parameters()):  # frozen along with the host, after it was planted
            slot.requires_grad_(True)
            return
        if slot not in self.starved or not (slot.incubating or slot.state.alpha > 0):
            return
        self.starved[slot] += 1
        seeded = (other for other in self.model.slots if other.seed is not None)
        if self.starved[slot] >= STARVED_PASSES and all(other in self.starved for other in seeded):
            raise UserError(
                f"the seed in {slot.site.place.name} got no gradient in {STARVED_PASSES} passes. Likely causes: that "
                "part runs under torch.no_grad() or is detached (freeze it with requires_grad_(False) instead); or "
                "it is under reentrant activation checkpointing with a frozen input (pass use_reentrant=False); or "
                "zero_grad came before grower.step; or the model was compiled and run before it got its slots "
                "(create the Grower first); or that module's forward was called directly, which skips hooks"
            )

    def update_seeds(self, stepped: torch.optim.Optimizer | None = None) -> None:
        """Call it whenever an optimiser of the host's has stepped."""
        if not self.progress.passes:
            return
        if stepped is not None:
            self.trainer.follow_schedule_of(stepped)
        self.trainer.apply(max(1, self.epochs - self.epoch) / self.epochs)
        self.progress.passes = 0
        self.progress.steps += 1
        self.progress.epoch_steps += 1
        for slot in self.model.slots:
            if slot.incubating:
                slot.incubated_steps += 1

    # ---------------------------------------------------------------------------------------------- the epoch's end

    def is_settled(self, may_cull: bool) -> bool:
        """Whether no decision is likely: the host is frozen, and it has seeds, all of which are there to stay."""
        staying = {Stage.FOSSILIZED} if may_cull else {Stage.FOSSILIZED, Stage.PROBATIONARY}
        stages = {slot.state.stage for slot in self.model.slots if slot.seed is not None}
        is_steady = not self.blueprints.data_shifts
        return is_steady and bool(stages) and stages <= staying and self.measurer.host_is_frozen()

    def end_epoch(self, settled_interval: int = 1, may_cull: bool = True) -> State:
        """Measure, let the governor judge the epoch, and move the seeds on.

        While the model is settled, it is validated only every `settled_interval` epochs, unless something looks wrong.
        """
        progress = self.progress
        seen = self.measure_epoch(settled_interval if self.is_settled(may_cull) else 1)
        progress.close_epoch()
        progress.epoch += 1
        is_judged = not progress.unmeasured_epochs
        if is_judged:
            seen = self.judge(seen, is_last=progress.epoch == self.epochs)
        validation_loss = seen.loss
        if not seen.has_figures:  # the controller goes on with the last that there were
            seen = self.measured._replace(train_loss=seen.train_loss, finite=seen.finite)
            progress.unmeasured_epochs = self.state.unmeasured_epochs + 1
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
        if is_judged:  # weights that were not validated are no place to go back to
            self.governor.pass_epoch(validation_loss, self.measurer.pool)
        self.conclude()
        return self.state

    def measure_epoch(self, interval: int) -> Measurement:
        progress = self.progress
        ended = self.epoch + 1
        if ended < self.epochs and progress.unmeasured_epochs + 1 < interval:
            seen = self.measurer.glance(progress, self.measured)
            if seen.finite and not looks_wrong(seen.train_loss, progress.measured_train_loss):
                progress.unmeasured_epochs += 1
                return seen
        fossils_are_due = ended % FOSSIL_EPOCHS == 0 or ended >= self.epochs or progress.unmeasured_epochs > 0
        seen = self.measure(fossils_are_due or self.blueprints.data_shifts)
        progress.unmeasured_epochs = 0
        progress.measured_train_loss = seen.train_loss
        return seen

    def measure(self, fossils: bool = True) -> Measurement:
        return self.measurer.measure(self.progress, fossils)

    def judge(self, seen: Measurement, is_last: bool) -> Measurement:
        """Undo what is broken. It returns the measurement of the model that stands then."""
        governor = self.governor
        again, self.progress.rolled_back = self.progress.rolled_back, False
        if governor.active and not seen.finite:
            return self.roll_back("non-finite loss", "the weights were not finite", again)
        if not (governor.active and governor.is_unusual(seen.loss)):
            return seen
        if governor.has_blown_up(self.measurer.pool, is_last):
            with governor.trying_the_snapshot():
                earlier = self.measure()
            if is_far_above(seen.loss, earlier.loss, UNUSUAL):
                return self.roll_back("loss spike", governor.note_blow_up(self.measurer.pool), again)
            governor.take_for_new_data()
        if governor.met_a_wild_batch(self.measurer.pool):
            ruined = governor.running_statistics()
            governor.set_statistics(governor.statistics[0])
            mended = self.measure()._replace(train_loss=seen.train_loss)
            if not governor.is_unusual(mended.loss):
                self.note_rollback("wild batch", "one batch ruined the running statistics, and only those went back")
                return mended
            governor.set_statistics(ruined)
        return seen

    def roll_back(self, cause: str, why: str, again: bool) -> Measurement:
        self.note_rollback(cause, why)
        self.progress.rolled_back = True
        optimizers = [*filter(None, [self.optimizer]), *self.trainer.optimizers.values()]
        self.governor.roll_back(cause, optimizers, again)
        self.trainer.gradients = {}
        return self.measure()

    def note_rollback(self, cause: str, why: str) -> None:
        self.progress.rollbacks += 1
        self.events.append({"event": "rollback", "epoch": self.epoch, "cause": cause, "why": why})

    def check(self, is_last: bool) -> None:
        """Measure and judge the model where no decision follows."""
        seen = self.judge(self.measure(), is_last)
        if seen.has_figures:
            self.take_in(seen)
        else:
            self.measured = self.measured._replace(finite=seen.finite)
            self.progress.unmeasured_epochs += 1
        self.governor.pass_epoch(seen.loss, self.measurer.pool)

    def cull_harmful(self) -> None:
        """Remove each group that harms beyond doubt, the worst first; then all, if the host is better without any.

        Among several seeds that each help a little, noise alone puts some contributions a little under zero.
        """
        if not self.model.rules.cull_harmful:
            return
        while joined := [group for group in self.model.groups() if group[0].state.alpha > 0]:
            worst = min(joined, key=contribution_of)
            if not contribution_of(worst) < -CONTRIBUTION_NOISE / math.sqrt(self.measured.labels):
                break
            self.cull_at_the_end(worst, f"{-contribution_of(worst):.2f} points better without it")
        slots = [slot for group in joined for slot in group]
        harm = -contribution_of(slots)
        if len(joined) > 1:
            with muting(slots):
                bare = self.measure()
            harm = bare.metric - self.measured.metric
        if harm > 0:
            self.cull_at_the_end(slots, f"{harm:.2f} points better with no seeds")

    def cull_at_the_end(self, slots: Sequence[SeedSlot], finding: str) -> None:
        for slot in slots:
            slot.cull("harmful", f"at the end the model is {finding}")
        self.take_in(self.measure())

    def take_in(self, seen: Measurement) -> None:
        self.measured = seen._replace(train_loss=self.measured.train_loss)
        self.progress.unmeasured_epochs = 0
        for slot, found in zip(self.model.slots, self.measured.slots, strict=True):
            slot.state = replace(slot.state, contribution_points=found.contribution_points)

    def conclude(self) -> None:
        self.follow_slots()
        self.progress.losses.append(self.measured.loss)
        self.progress.metrics.append(self.measured.metric)
        self.progress.epoch_train_losses.append(self.measured.train_loss)
        self.state = self.describe()

    # ---------------------------------------------------------------------------------------------------- the state

    def usage(self) -> Usage:
        return self.describer.usage(self.progress)

    def describe(self) -> State:
        return self.describer.describe(self.progress, self.measured)

    def state_dict(self) -> dict[str, Any]:
        """All but `state`, as tensors and plain types. They are not copies."""
        return {
            "progress": {item.name: getattr(self.progress, item.name) for item in fields(Progress)},
            "measured": [*self.measured[:-1], [list(slot) for slot in self.measured.slots]],
            "slots": [slot.state_dict() | {core.RECORD: core.to_record(slot.describe())} for slot in self.model.slots],
            "trainer": self.trainer.state_dict(),
            "seed": self.seed,
            **self.governor.state_dict(),
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        for slot, weights in zip(self.model.slots, saved["slots"], strict=True):
            slot.become(core.from_record(weights.pop(core.RECORD)), self.model.neighbour(slot))
            slot.load_state_dict(weights)
        self.progress = Progress(**saved["progress"])
        self.seed = saved["seed"]
        *whole_model, by_slot = saved["measured"]
        self.measured = Measurement._make([*whole_model, tuple(SlotMeasurement(*own) for own in by_slot)])
        self.trainer.load_state_dict(saved["trainer"])
        self.governor.load_state_dict(saved)
        self.follow_slots()
