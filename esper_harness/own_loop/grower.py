"""Growth inside a user's own training loop."""

import copy
import json
import math
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

import esper_core as core
from esper_core import WAIT, Action, Op, State, UserError
from esper_harness.base.old_files import upgrade_grower
from esper_harness.controllers.saved_agents import AgentController
from esper_harness.growth.batches import Through
from esper_harness.growth.epoch_cycle import Growth
from esper_harness.growth.grown_model import GrownModel
from esper_harness.growth.host_calls import first_numbers, slots_of, trainable_share
from esper_harness.growth.progress import Progress
from esper_harness.growth.seed_sets import KNOWN_BLUEPRINTS, seed_set
from esper_harness.growth.seed_training import SeedRate
from esper_harness.growth.whole_set import Metric
from esper_harness.own_loop.anchoring import lift_anchors, set_anchor
from esper_harness.own_loop.asking import Asker, as_controller
from esper_harness.own_loop.averages import Mirrors
from esper_harness.own_loop.base_weights import differing, forget_base_if_unchanged, note_base
from esper_harness.own_loop.frozen_hosts import OverflowSignal, allow_backward
from esper_harness.own_loop.optimizer_following import OptimizerFollower, inner_optimizer, weights_in
from esper_harness.own_loop.report import write_report
from esper_harness.own_loop.rollbacks import LoopGovernor
from esper_harness.own_loop.setting_up import capped, check_amounts, check_counts, study_validation
from esper_harness.own_loop.slot_picking import pick_layers, pick_slots
from esper_harness.own_loop.sparing import has_seeds_in_doubt, offered_actions, spared_slots
from esper_harness.own_loop.undoing import Undo
from esper_harness.own_loop.wrappers import unwrap

STATE_VERSION = 3
DECISIONS = 16  # with `steps`, unless `epochs` says otherwise


def keep_only_seeds(host: nn.Module) -> None:
    """Take away the empty slots, and all hooks that a seed does not need."""
    lift_anchors(host)
    for slot in slots_of(host):
        slot.remove_from(host)
        if slot.seed is not None:
            slot.attach(host)
            # A user's own blueprints may be lambdas, which would keep the model from being pickled.
            slot.blueprints = {name: KNOWN_BLUEPRINTS[name] for name in slot.blueprints.keys() & KNOWN_BLUEPRINTS}
    if not slots_of(host):
        forget_base_if_unchanged(host)
    set_anchor(host)


class Grower:
    """Grows `host` inside any training loop: call `step` after each backward pass, and `end_epoch` after each epoch.

    With `steps=N` it spreads its decisions over N optimiser steps, and needs no `end_epoch`. `validation` is a list or
    DataLoader of (inputs, labels) or of mappings. A `controller`, which may be a shipped one's name or a checkpoint's
    path, is asked for each epoch's action in that epoch's first `step`; to choose one yourself, call `act` before that.
    The seeds are submodules of the host. docs/own-loop.md has the rest.
    """

    def __init__(
        self,
        host: nn.Module,
        optimizer: torch.optim.Optimizer | None,
        validation: core.Batches,
        epochs: int | None = None,
        controller: core.Controller | str | Path | None = None,
        *,
        steps: int | None = None,
        validation_samples: int | None = None,
        slots: Sequence[str] = (),
        loss_function: core.LossFunction | None = None,
        metric: Metric | None = None,
        blueprints: core.Blueprints | None = None,
        rules: core.Rules | None = None,
        rent: float = 2.0,
        compute_rent: float = 0.0,
        seed_lr: SeedRate = None,
        seed: int = 0,
        checkpoint_seeds: bool = False,
        max_params: int | None = None,
        governor: bool = True,
        process_group: Any = None,
    ) -> None:
        started = time.perf_counter()
        check_counts(epochs, steps, validation_samples)
        check_amounts(rent, compute_rent, seed_lr, seed)
        controller = as_controller(controller)
        host, prefix, ranks = unwrap(host)
        self.ranks = process_group if ranks is None else ranks
        frozen = trainable_share(host) == 0
        if optimizer is None and (not frozen or seed_lr == "host"):
            raise UserError(
                "optimizer=None is for a wholly frozen host, after requires_grad_(False), and its own seed_lr"
            )
        seeds = seed_set(getattr(controller, "blueprint_table", None) if blueprints is None else blueprints)
        rules = replace(capped(rules or seeds.rules, host, max_params), cull_harmful=False)
        if seeds.data_shifts and isinstance(validation, Iterator):
            raise UserError(
                "where the data shifts, validation is read before each decision: pass a list or a DataLoader"
            )
        device = next(host.parameters()).device
        autocast = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None
        self.epochs_were_given = epochs is not None
        epochs = epochs or min(DECISIONS, steps or 1)
        optimizers = [] if optimizer is None else [optimizer]

        self.undo = Undo()
        with self.undo.call():
            self.undo.note_attributes(*host.modules())
            lift_anchors(host)
            with core.random_stream(0):  # a DataLoader draws from the global stream when it starts
                study = study_validation(
                    host,
                    validation,
                    loss_function,
                    metric,
                    size=validation_samples,
                    steps=steps,
                    decisions=epochs,
                )
            example, calls, has_rows = study.traced
            self.settled_interval = study.settled_interval
            names = [name.removeprefix(prefix) for name in ([slots] if isinstance(slots, str) else slots)]
            names = pick_layers(host, example, calls, names) if seeds.rank else names or pick_slots(host, calls, seeds)
            note_base(host, {p for p in weights_in(optimizer) if p.requires_grad})
            model = GrownModel(host, names, example, seeds, rules, calls=calls)
            self.growth = Growth(
                model,
                inner_optimizer(optimizer),
                study.validation,
                epochs,
                example=example,
                objective=study.objective,
                blueprints=seeds,
                prices=core.Prices(float(rent), float(compute_rent)),
                seed=self.from_rank_0(int(seed) % 2**64, device),
                seed_lr=seed_lr,
                checkpoint_seeds=checkpoint_seeds,
                has_rows=has_rows,
                governor=LoopGovernor(model, optimizers, self.undo, active=governor),
                ranks=self.ranks,
                autocast=autocast,
            )
            if seeds.data_shifts:
                self.growth.measurer.read_anew = core.random_stream(0)(study.read_anew)
            if epochs == 1 and not steps and controller is not None and Asker(controller).ask(self.state) == WAIT:
                raise UserError("with epochs=1 this controller would never plant: pass steps= instead")
            set_anchor(host)
            if frozen:  # it comes off with the first slot's hooks
                model.slots[0].hooks.append(host.register_forward_hook(allow_backward))
            self.overflow_signal = OverflowSignal(self.growth.optimizer, device)
        self.hooks = [slot.hooks for slot in model.slots]
        weights = self.growth.flops.parameters
        self.follower = OptimizerFollower(optimizers, weights, self.step_seeds, self.drop_gradients)
        self.accumulation = getattr(optimizer, "gradient_state", None)  # Accelerate's
        self.loss_decides = metric is None and (loss_function is not None or isinstance(example.small, Through))
        self.mirrors = Mirrors(model, self.undo)
        self.asker = Asker(controller)
        self.steps = steps
        self.max_params = max_params
        self.resuming = False  # whether the host's weights may still be loaded, after the grower's state
        self.saved_weights: Tensor | None = None  # meanwhile, a few numbers of those that belong to that state
        self.changed = False  # whether the model has, since it was measured
        self.is_steered = False  # whether the user has called `act`
        self.clock = time.perf_counter()
        self.seconds = self.own_seconds = self.clock - started

    @property
    def controller(self) -> core.Controller | None:
        return self.asker.controller

    @controller.setter
    def controller(self, controller: core.Controller | str | Path | None) -> None:
        self.asker.controller = as_controller(controller)

    @property
    def state(self) -> State:
        """The latest one."""
        return self.growth.state

    @property
    def events(self) -> list[dict[str, Any]]:
        """What has happened so far, and why."""
        return self.growth.events

    @property
    def model(self) -> GrownModel:
        """The host with its slots."""
        return self.growth.model

    @property
    def epochs(self) -> int:
        return self.growth.epochs

    @property
    def progress(self) -> Progress:
        return self.growth.progress

    # ------------------------------------------------------------------------------------------------------ the loop

    def act(self, action: Action) -> None:
        """Carry out one of `state.legal`, and begin the next epoch. Under DDP, every rank carries out rank 0's."""
        with self.call():
            self.carry_out(action)
            self.is_steered = True

    def step(self, loss: Tensor, scaler: torch.amp.GradScaler | None = None) -> None:
        """Call it right after each `backward`, with the loss that went into it, before gradients are clipped."""
        with self.call():
            self.check_gradients()
            trainer = self.growth.trainer
            self.undo.note_attributes(self.progress, trainer, self.growth.governor)
            self.undo.note_gradients(trainer.parameters(trainer.weights))
            if self.accumulation is not None:  # its `backward` has divided the loss likewise
                loss = loss.detach() / self.accumulation.num_steps
            self.growth.after_backward(loss, scaler, 0 if self.state.done else 1)
            # Only now, so that between epochs the model is the one that was measured.
            if not (self.state.done or self.progress.acted):
                self.carry_out(self.decide())
            if scaler is not None and scaler.is_enabled():
                self.overflow_signal.send(trainer.overflows, scaler, any(self.growth.flops.trainable))
            self.undo.add(setattr, self, "changed", self.changed)
            self.changed = True
            if self.follower.is_due_after_pass(self.progress, scaler):
                self.step_seeds()

    def end_epoch(self) -> State:
        """Measure, let the governor judge the epoch, and move the seeds on. With `steps`, it only returns `state`."""
        with self.call():
            if not self.steps:
                if self.follower.is_due_at_epoch_end(self.progress):
                    self.step_seeds()
                self.finish_epoch()
        return self.state

    def mirror(self, other: nn.Module) -> None:
        """Keep a copy of the host, such as a moving average of its weights, supplied with the same seeds."""
        with self.undo.call():
            self.mirrors.add(other)
            self.mirrors.is_watching = False

    def mend(self, is_last: bool = False) -> None:
        """Let the governor roll a broken model back now, as before it is saved. Call it on every rank."""
        governor, pool = self.growth.governor, self.growth.measurer.pool
        if self.detached or not governor.active:
            return
        with self.call():
            if not math.isfinite(pool({"sum": governor.weights_sum()})["sum"]) or governor.has_blown_up(pool, is_last):
                self.note_decision()
                self.check("the latest steps were", is_last)
                self.refresh()

    def detach(self) -> nn.Module:
        """End the growth, and hand back the host with the seeds that are part of its output. Call it on every rank."""
        growth = self.growth
        with self.call():
            self.note_decision()
            if self.changed or growth.governor.doubtful or not self.state.done:
                self.check("the last steps were", is_last=True)
            self.mirrors.find_averages(has_planted=False)
            for slot in self.model.slots:
                if slot.seed is not None and slot.state.alpha == 0:
                    slot.cull("detached", "it had not joined the model yet")
            self.refresh()
            for host in (self.model.host, *(mirror.host for mirror in self.mirrors.copies)):
                self.undo.note_attributes(*host.modules())
                keep_only_seeds(host)
            self.changed = False
        growth.measurer.forget()
        self.follower.stop()
        self.overflow_signal.leave()
        return self.model.host

    @property
    def detached(self) -> bool:
        """Also when a newer grower has taken the host over."""
        return any(slot.hooks is not hooks for slot, hooks in zip(self.model.slots, self.hooks, strict=True))

    def report(self) -> str:
        """What was gained and what it costs, and what was planted. It measures the model if that has changed.

        Under DDP, where one rank cannot measure alone, it gives the latest measurement.
        """
        seen = self.growth.measured
        if not self.detached and self.ranks is None:
            with self.call():
                if self.changed or self.state.unmeasured_epochs:
                    seen = self.growth.measure()
        return write_report(self.growth, seen, self.controller is not None, self.own_seconds, self.seconds)

    # ------------------------------------------------------------------------------------------------------ resuming

    def state_dict(self) -> dict[str, Any]:
        """Tensors and plain types. Save it with the model's and the optimiser's, after an optimiser step."""
        with self.call():
            trained = differing(self.model.host)
            own = {
                "format_version": STATE_VERSION,
                "plan": self.plan(),
                "memory": self.asker.plain_memory,
                "states": json.dumps([asdict(state) for state in (*self.asker.asked, self.state)]),
                "weights": first_numbers(self.model.host.parameters()),
                "trained": [name for name, x in self.named_tensors().items() if x in trained],
                "seconds": [self.seconds, self.own_seconds],
            }
            never_changed = {id(x): x for x in self.growth.governor.snapshot.values()}
            return copy.deepcopy(own | self.growth.state_dict(), never_changed)

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Continue where `state_dict` was called. The host's own state dict can be loaded before this, or after."""
        version = saved.get("format_version") if "progress" in saved else None
        if version is None or version > STATE_VERSION:
            raise UserError(f"this is not a grower's state of format version {STATE_VERSION} or lower")
        with self.undo.call():
            saved = copy.deepcopy(dict(saved))
            upgrade_grower(saved, self.plan(), self.growth.state_dict)
            if not self.epochs_were_given:  # a run of few steps has fewer, and may now go on for longer
                self.undo.note_attributes(self.growth, self.growth.describer)
                self.growth.epochs = self.growth.describer.epochs = saved["plan"]["epochs"]
            for name, value in self.plan().items():
                if saved["plan"][name] != value:
                    raise UserError(f"the saved grower has {name}={saved['plan'][name]}, and this one has {value}")
            self.undo.note_attributes(*self.model.host.modules())
            note_base(self.model.host, {x for name, x in self.named_tensors().items() if name in saved["trained"]})
            self.note_decision()
            self.undo.note_tensors(x for slot in self.model.slots for x in (*slot.parameters(), *slot.buffers()))
            self.growth.load_state_dict(saved)
            self.seconds, self.own_seconds = saved["seconds"]
            *asked, self.growth.state = [*map(State.from_dict, json.loads(saved["states"]))] or [self.growth.describe()]
            self.asker.replay(saved["memory"], asked if self.decides else [])
            self.mirrors.follow()
            self.saved_weights = saved["weights"]
            self.resuming = True
            self.changed = True

    def plan(self) -> dict[str, Any]:
        """What a grower must share with the one whose state it loads."""
        own = {
            "slots": [slot.site.place.name for slot in self.model.slots],
            "blueprints": list(self.growth.blueprints),
            "metric": self.state.metric,
            "epochs": self.epochs,
            "max_params": self.max_params,
            "rank": self.growth.blueprints.rank,
        }
        rules = {name: value for name, value in asdict(self.model.rules).items() if name != "cull_harmful"}
        return own | asdict(self.growth.prices) | rules

    def named_tensors(self) -> dict[str, Tensor]:
        return dict(self.model.host.named_parameters()) | dict(self.model.host.named_buffers())

    # --------------------------------------------------------------------------------------------------- inner parts

    @contextmanager
    def call(self) -> Iterator[None]:
        """A user's call: if it raises, the grower is as it was."""
        if self.detached:
            raise UserError("this grower has been detached, or its host already has slots of a newer Grower")
        with self.undo.call():
            if self.resuming or any(slot.loaded for slot in self.model.slots):
                self.catch_up()
            yield

    def note_decision(self) -> None:
        """All that an action or an epoch's end may change, but for weights."""
        growth = self.growth
        slots = [*self.model.slots, *(slot for mirror in self.mirrors.copies for slot in mirror.slots)]
        self.undo.note_attributes(self, self.follower, growth, growth.progress, growth.trainer, growth.governor, *slots)

    def refresh(self) -> None:
        """Bring the optimisers, the state and the copies up to date with the slots."""
        self.growth.follow_slots()
        self.growth.state = self.growth.describe()
        self.mirrors.follow()

    def catch_up(self) -> None:
        """The user has loaded other weights and seeds into the host, or a state into the grower."""
        if self.resuming and not self.has_saved_weights():
            raise UserError(
                "the model and the grower's state do not belong together: the model's weights or seeds are not those "
                "that it had when that state was saved. Load both from one checkpoint"
            )
        self.note_decision()
        self.growth.follow_slots()
        self.mirrors.follow()
        for slot in self.model.slots:
            slot.loaded = False
        self.changed = True
        governor = self.growth.governor
        if not (self.resuming and governor.snapshot) and governor.weights_sum().isfinite():
            governor.restart()
            governor.take_snapshot()
        if not (self.resuming or self.progress.acted):
            self.growth.state = self.growth.describe()
        self.resuming = False

    def has_saved_weights(self) -> bool:
        """In any dtype."""
        ours = first_numbers(self.model.host.parameters())
        saved = ours if self.saved_weights is None else self.saved_weights.cpu()
        return ours.shape == saved.shape and torch.allclose(ours, saved, 1e-2, 1e-6, equal_nan=True)

    def from_rank_0(self, value: Any, device: torch.device) -> Any:
        box = [value]
        if self.ranks is not None:  # NCCL would use the current device, which may be another rank's
            on = device if dist.get_backend(self.ranks) == "nccl" else None
            dist.broadcast_object_list(box, dist.get_global_rank(self.ranks, 0), self.ranks, on)
        return box[0]

    def check_gradients(self) -> None:
        """In each epoch's first pass, if there are seeds."""
        if self.growth.trainer.optimizers and not self.progress.train_losses and any(self.growth.flops.trainable):
            if all(p.grad is None for p in self.model.host.parameters() if p.requires_grad):
                raise UserError("the host has no gradients: call Grower.step after backward and before zero_grad")

    @property
    def decides(self) -> bool:
        return self.ranks is None or dist.get_rank(self.ranks) == 0

    def decide(self) -> Action:
        if self.state.done or not self.decides or not self.growth.measured.finite:
            return WAIT
        legal = offered_actions(self.growth, self.loss_decides, isinstance(self.controller, AgentController))
        with self.undo.call():
            self.undo.note_attributes(self.asker)
            return self.asker.ask(replace(self.state, legal=legal))

    def may_cull(self) -> bool:
        if isinstance(self.controller, AgentController):  # it may hesitate for long over seeds that it will keep
            return has_seeds_in_doubt(self.growth, self.loss_decides)
        return getattr(self.controller, "may_cull", True)

    def carry_out(self, action: Action) -> None:
        started = time.perf_counter()
        self.note_decision()
        action = self.from_rank_0(action, self.model.device)
        self.growth.act(action, spared_slots(self.growth, self.loss_decides))
        self.mirrors.follow()
        self.mirrors.find_averages(has_planted=action.op == Op.GERMINATE)
        self.own_seconds += time.perf_counter() - started

    def drop_gradients(self) -> None:
        """The seeds', when the user drops the host's."""
        trainer = self.growth.trainer
        trainer.gradients = {}
        for weight in trainer.parameters(trainer.weights):
            weight.grad = None

    def step_seeds(self, stepped: torch.optim.Optimizer | None = None) -> None:
        """From the optimiser's hook, the step stands even if the epoch's end fails. That is tried again."""
        if self.detached:
            return
        with self.undo.call():
            trainer = self.growth.trainer
            self.undo.note_attributes(self.progress, trainer, self.follower)
            for optimizer in trainer.optimizers.values():
                self.undo.note_optimizer(optimizer)
            for slot in trainer.weights:
                self.undo.add(setattr, slot, "incubated_steps", slot.incubated_steps)
            self.growth.update_seeds(stepped)
            self.follower.alone &= stepped is None
        if self.steps and self.is_epoch_over(self.steps):
            with self.undo.call():
                self.finish_epoch()

    def is_epoch_over(self, steps: int) -> bool:
        if self.state.done:  # the seeds go on learning, and the governor goes on watching
            return self.progress.epoch_steps >= self.settled_interval * steps // self.epochs
        return self.progress.steps >= steps * (self.progress.epoch + 1) // self.epochs

    def finish_epoch(self) -> None:
        self.note_decision()
        if not (self.progress.acted or self.state.done):
            self.carry_out(self.decide())
        started = time.perf_counter()
        if self.state.done:
            self.check("the latest steps were", is_last=False)
            self.progress.close_epoch()
            self.refresh()
        else:
            self.refuse_to_train_nothing()
            rollbacks = self.progress.rollbacks
            self.growth.end_epoch(self.settled_interval, self.may_cull())
            self.warn_of_ruin(f"epoch {self.state.epoch} was", rollbacks)
            self.mirrors.follow()
        self.changed = False
        now = time.perf_counter()
        self.own_seconds += now - started
        self.seconds += now - self.clock
        self.clock = now

    def refuse_to_train_nothing(self) -> None:
        """After a quarter of the run. A learned controller may well leave a frozen model alone."""
        has_run_long = self.progress.steps and self.state.epoch + 1 >= min(self.epochs, max(2, self.epochs // 4))
        if not has_run_long or any(self.growth.flops.trainable) or self.model.groups() or self.is_steered:
            return
        if self.controller is None:
            raise UserError("nothing trains: the model is frozen, and there is no controller= to plant seeds")
        is_a_plan = not getattr(self.controller, "may_cull", True)
        if not self.events and (is_a_plan or self.state.legal == (WAIT,)):
            raise UserError(
                "nothing trains: the model is frozen, and none of the controller's seeds fits its slots and max_params"
            )

    def check(self, what_was: str, is_last: bool) -> None:
        rollbacks = self.progress.rollbacks
        self.growth.check(is_last)
        self.warn_of_ruin(what_was, rollbacks)

    def warn_of_ruin(self, what_was: str, earlier_rollbacks: int) -> None:
        if self.progress.rollbacks > earlier_rollbacks:
            event = next(event for event in reversed(self.events) if event["event"] == "rollback")
            warnings.warn(f"{what_was} rolled back ({event['cause']}): {event['why']}", stacklevel=4)
        if not self.growth.measured.finite:
            warnings.warn("the model's weights are not finite, and governor=False leaves them so", stacklevel=4)
