"""Growth inside a user's own training loop."""

import copy
import json
import math
import numbers
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

import esper_core as core
from esper_core import BLUEPRINTS, WAIT, Action, State, UserError
from esper_harness.base.errors import describe
from esper_harness.growth.epoch_cycle import Growth
from esper_harness.growth.generations import KNOWN_BLUEPRINTS, generation_of
from esper_harness.growth.grown_model import GrownModel
from esper_harness.growth.host_calls import all_tensors, output_part, own_parameters, repeat_first, unpack
from esper_harness.growth.identity_seeds import IDENTITY_RULES
from esper_harness.growth.metrics import Metric, Objective, choose_objective
from esper_harness.growth.progress import Progress
from esper_harness.growth.seed_training import SeedRate
from esper_harness.growth.tracing import trace
from esper_harness.own_loop.averages import Mirrors
from esper_harness.own_loop.optimizer_following import OptimizerFollower, inner_optimizer
from esper_harness.own_loop.report import write_report
from esper_harness.own_loop.slot_picking import check_batch_first, pick_slots
from esper_harness.own_loop.subsampling import draw_sample
from esper_harness.own_loop.wrappers import unwrap

__all__ = ["Grower"]

STATE_VERSION = 2
DECISIONS = 16  # with `steps`, unless `epochs` says otherwise


def check_counts(epochs: int | None, steps: int | None, validation_samples: int | None) -> None:
    if epochs is None and steps is None:
        raise UserError("give the grower epochs, or steps=: it needs to know how long the training is")
    for name, count in {"epochs": epochs, "steps": steps, "validation_samples": validation_samples}.items():
        if count is not None and not (count >= 1 and count == int(count)):
            raise UserError(f"{name} must be at least 1, and whole, not {count}")
    if epochs and steps and epochs > steps:
        raise UserError(f"{epochs} decisions (epochs) do not fit into {steps} steps")


def check_amounts(rent: Any, compute_rent: Any, seed_lr: Any) -> None:
    def is_finite(number: Any) -> bool:
        return isinstance(number, numbers.Real | Tensor) and math.isfinite(number)

    for name, price in {"rent": rent, "compute_rent": compute_rent}.items():
        if not is_finite(price):
            raise UserError(f"{name} must be a finite number, not {price!r}")
    if seed_lr not in (None, "host") and not (is_finite(seed_lr) and seed_lr > 0):
        raise UserError(f"seed_lr must be a finite number, above 0, not {seed_lr!r}")


def trainable_share(host: nn.Module) -> float:
    weights = own_parameters(host)
    return sum(p.numel() for p in weights if p.requires_grad) / sum(p.numel() for p in weights)


def first_batch(validation: core.Batches) -> core.Batch:
    with core.random_stream(0):  # a DataLoader draws from the global stream when it starts
        batch = None if isinstance(validation, Iterator | Mapping) else next(iter(validation), None)
    if batch is None:
        raise UserError("validation must be a list or DataLoader with at least one batch of (inputs, labels)")
    return batch


def allow_backward(host: nn.Module, args: Any, output: Any) -> Any:
    """A forward hook for a wholly frozen host, whose loss would have no gradient until a seed is planted."""
    parts = all_tensors([output, output_part(output, "logits"), output_part(output, "loss")])
    if not torch.is_grad_enabled() or any(part.requires_grad for part in parts):
        return output
    for part in parts:
        if part.is_floating_point() and not isinstance(part, nn.Parameter):
            part.requires_grad_()
    return output.clone() if isinstance(output, Tensor) else output  # a leaf could not be changed in place


def checked_objective(
    host: nn.Module, validation: core.Batches, loss_function: core.LossFunction | None, metric: Metric | None
) -> Objective:
    try:
        return choose_objective(host, validation, loss_function, metric)
    except (IndexError, KeyError, RuntimeError, TypeError, ValueError, AttributeError) as error:
        problem = f"the model, its loss or its metric fails on the first validation batch with {describe(error)}"
        raise UserError(problem) from error


def warn_of_masks(slot: core.SeedSlot) -> None:
    mixes_tokens = slot.site.layout.kind != "map2d" and slot.blueprints[slot.state.blueprint or ""].receptive_field > 1
    if slot.site.masked and mixes_tokens and not slot.branch:
        warnings.warn(
            f"{slot.state.blueprint} in {slot.site.place.name} mixes tokens, and knows nothing of this model's "
            "masks or caches: padding and cached generation may change its output. IDENTITY_BLUEPRINTS is safe",
            stacklevel=3,
        )


def keep_only_seeds(model: GrownModel) -> None:
    """Take away the empty slots, and all hooks that a seed does not need."""
    for slot in model.slots:
        slot.remove_from(model.host)
        if slot.seed is not None:
            slot.attach(model.host)
            # A user's own blueprints may be lambdas, which would keep the model from being pickled.
            slot.blueprints = {name: KNOWN_BLUEPRINTS[name] for name in slot.blueprints.keys() & KNOWN_BLUEPRINTS}


class Grower:
    """Grows `host` inside any training loop: call `step` after each backward pass, and `end_epoch` after each epoch.

    With `steps=N` it spreads its decisions over N optimiser steps, and needs no `end_epoch`. `validation` is a list or
    DataLoader of (inputs, labels) or of mappings. A `controller` is asked for each epoch's action in that epoch's first
    `step`; to choose one yourself, call `act` before that. The seeds are submodules of the host. docs/own-loop.md has
    the rest.
    """

    def __init__(
        self,
        host: nn.Module,
        optimizer: torch.optim.Optimizer | None,
        validation: core.Batches,
        epochs: int | None = None,
        controller: core.Controller | None = None,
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
    ) -> None:
        started = time.perf_counter()
        check_counts(epochs, steps, validation_samples)
        check_amounts(rent, compute_rent, seed_lr)
        batch = first_batch(validation)
        host, prefix, self.group = unwrap(host)
        optimizer = inner_optimizer(optimizer)
        frozen = trainable_share(host) == 0
        if optimizer is None and (not frozen or seed_lr == "host"):
            raise UserError(
                "optimizer=None is for a wholly frozen host, after requires_grad_(False), and its own seed_lr"
            )
        if blueprints is None:
            blueprints = getattr(controller, "blueprint_table", BLUEPRINTS)
        generation = generation_of(blueprints)
        device = next(host.parameters()).device
        epochs = epochs or min(DECISIONS, steps or 1)

        self.example = repeat_first(unpack(batch, device)[0], 1)
        self.settled_interval = 1
        if steps or validation_samples:
            with core.random_stream(0):
                sample = draw_sample(validation, validation_samples, steps, epochs, trainable_share(host) < 0.5)
            validation, self.settled_interval = sample
        objective = checked_objective(host, validation, loss_function, metric)
        calls = trace(host, self.example)
        if steps or validation_samples or generation.rules == IDENTITY_RULES:  # the first release let it pass
            check_batch_first(calls)
        names = [name.removeprefix(prefix) for name in ([slots] if isinstance(slots, str) else slots)]
        names = names or pick_slots(host, calls, generation)

        self.growth = Growth(
            GrownModel(host, names, self.example, blueprints, rules or generation.rules, calls=calls),
            optimizer,
            validation,
            epochs,
            example=self.example,
            objective=objective,
            blueprints=blueprints,
            prices=core.Prices(float(rent), float(compute_rent)),
            seed=self.from_rank_0(seed),
            seed_lr=seed_lr or generation.seed_lr,
            checkpoint_seeds=checkpoint_seeds,
            group=self.group,
            autocast=torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None,
        )
        if frozen:  # it comes off with the first slot's hooks
            self.model.slots[0].hooks.append(host.register_forward_hook(allow_backward))
        self.hooks = [slot.hooks for slot in self.model.slots]
        self.follower = OptimizerFollower(optimizer, self.growth.flops.parameters, self.step_seeds)
        self.mirrors = Mirrors(self.model)
        self.steps = steps
        self.controller = controller
        self.memory = None  # the controller's
        self.asked: list[State] = []  # the states that the controller has seen
        self.resuming = False  # whether the host's weights may still be loaded, after the grower's state
        self.changed = False  # whether the model has, since it was measured
        self.clock = time.perf_counter()
        self.seconds = self.own_seconds = self.clock - started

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
        self.catch_up()
        action = self.from_rank_0(action)
        self.growth.act(action)
        self.mirrors.follow()
        if action.op == core.Op.GERMINATE:
            warn_of_masks(self.model.slots[action.slot])
            self.mirrors.warn_of_an_average_left_out()

    def step(self, loss: Tensor, scaler: torch.amp.GradScaler | None = None) -> None:
        """Call it right after each `backward`, with the loss that went into it, before gradients are clipped."""
        self.catch_up()
        self.check_gradients()
        if self.state.done and self.steps:  # the seeds that stayed go on learning
            self.growth.after_backward(loss, scaler, 0)
        else:
            self.growth.after_backward(loss, scaler, 1)
            if not self.progress.acted:  # only now, so that between epochs the model is the one that was measured
                self.act(self.decide())
        self.changed = True
        if self.follower.is_due_after_pass(self.progress, scaler):
            self.step_seeds()

    def end_epoch(self) -> State:
        """Measure, let the governor judge the epoch, and move the seeds on. With `steps`, it only returns `state`."""
        self.catch_up()
        if not self.steps:
            if self.follower.is_due_at_epoch_end(self.progress):
                self.step_seeds()
            self.finish_epoch()
        return self.state

    def mirror(self, other: nn.Module) -> None:
        """Keep a copy of the host, such as a moving average of its weights, supplied with the same seeds."""
        self.mirrors.add(other, self.example, self.growth.blueprints)

    def detach(self) -> nn.Module:
        """End the growth, and hand back the host with the seeds that are part of its output. Call it on every rank."""
        self.catch_up()
        growth = self.growth
        if self.changed or not self.state.done:
            growth.measure_again()
            growth.cull_harmful()
        for slot in self.model.slots:
            if slot.seed is not None and slot.state.alpha == 0:
                slot.cull("detached", "it had not joined the model yet")
        growth.follow_slots()
        growth.state = growth.describe()
        self.mirrors.follow()
        for model in (self.model, *self.mirrors.copies):
            keep_only_seeds(model)
        growth.measurer.forget()
        self.follower.stop()
        return self.model.host

    def report(self) -> str:
        """What was planted where and why, and what it cost."""
        return write_report(self.growth, self.own_seconds, self.seconds)

    # ------------------------------------------------------------------------------------------------------ resuming

    def state_dict(self) -> dict[str, Any]:
        """Tensors and plain types. Save it with the model's and the optimiser's, after an optimiser step."""
        self.catch_up()
        if self.model.device.type == "cuda":
            torch.cuda.synchronize(self.model.device)  # the snapshot is copied without blocking
        own = {
            "format_version": STATE_VERSION,
            "plan": self.plan(),
            "states": json.dumps([asdict(state) for state in (*self.asked, self.state)]),
            "seconds": [self.seconds, self.own_seconds],
        }
        return copy.deepcopy(own | self.growth.state_dict())

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Continue where `state_dict` was called. The host's own state dict can be loaded before this, or after."""
        version = saved.get("format_version") if "progress" in saved else None
        if version is None or version > STATE_VERSION:
            raise UserError(f"this is not a grower's state of format version {STATE_VERSION} or lower")
        for name, value in self.plan().items():
            if saved["plan"][name] != value:
                raise UserError(f"the saved grower has {name}={saved['plan'][name]}, and this one has {value}")
        saved = copy.deepcopy(dict(saved))
        if version == 1:
            for slot_measurement in saved["measured"][-1]:
                del slot_measurement[3]  # the RMS of its source
        self.growth.load_state_dict(saved)
        self.seconds, self.own_seconds = saved["seconds"]
        self.asked = []
        self.memory = None
        *asked, latest = map(State.from_dict, json.loads(saved["states"]))
        for state in asked:  # a controller's memory can be anything, so it is rebuilt by asking again
            self.growth.state = state
            self.decide()
        self.growth.state = latest
        self.resuming = True

    def plan(self) -> dict[str, Any]:
        """What a grower must share with the one whose state it loads."""
        own = {
            "slots": [slot.site.place.name for slot in self.model.slots],
            "blueprints": list(self.growth.blueprints),
            "metric": self.state.metric,
            "epochs": self.epochs,
            "steps": self.steps,
        }
        return own | asdict(self.growth.prices) | asdict(self.model.rules)

    # --------------------------------------------------------------------------------------------------- inner parts

    def from_rank_0(self, value: Any) -> Any:
        box = [value]
        if self.group is not None:
            dist.broadcast_object_list(box, dist.get_global_rank(self.group, 0), self.group)
        return box[0]

    def catch_up(self) -> None:
        """The user may have loaded other weights and seeds into the host since the last call."""
        slots = self.model.slots
        if any(slot.hooks is not hooks for slot, hooks in zip(slots, self.hooks, strict=True)):
            raise UserError("this grower has been detached, or its host already has slots of a newer Grower")
        if any(slot.loaded for slot in slots):
            self.growth.follow_slots()
            self.mirrors.follow()
            for slot in slots:
                slot.loaded = False
            self.changed = True
            if not self.progress.acted and not self.resuming:
                self.growth.governor.take_snapshot()
                self.growth.state = self.growth.describe()
        self.resuming = False

    def check_gradients(self) -> None:
        """In each epoch's first pass, if there are seeds."""
        if self.growth.trainer.optimizers and not self.progress.train_losses and any(self.growth.flops.trainable):
            if all(p.grad is None for p in self.model.host.parameters() if p.requires_grad):
                raise UserError("the host has no gradients: call Grower.step after backward and before zero_grad")

    def decide(self) -> Action:
        if self.controller is None or self.state.done or (self.group is not None and dist.get_rank(self.group) > 0):
            return WAIT
        self.asked.append(self.state)
        actions, self.memory = self.controller.act([self.state], self.memory)
        return actions[0]

    def step_seeds(self) -> None:
        self.growth.update_seeds()
        if self.steps and not self.state.done:
            if self.progress.steps >= self.steps * (self.progress.epoch + 1) // self.epochs:
                self.finish_epoch()

    def finish_epoch(self) -> None:
        if not self.progress.acted:
            self.act(self.decide())
        started = time.perf_counter()
        rollbacks = self.state.rollbacks
        self.growth.end_epoch(self.settled_interval)
        self.mirrors.follow()
        self.changed = False
        if self.state.rollbacks > rollbacks:
            event = next(event for event in reversed(self.events) if event["event"] == "rollback")
            warnings.warn(f"epoch {self.state.epoch} was rolled back ({event['cause']}): {event['why']}", stacklevel=3)
        now = time.perf_counter()
        self.own_seconds += now - started
        self.seconds += now - self.clock
        self.clock = now
