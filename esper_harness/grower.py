"""Growth inside a user's own training loop."""

import copy
import gc
import json
import math
import numbers
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, fields
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel

import esper_core as core
from esper_core import BLUEPRINTS, WAIT, Action, State, UserError
from esper_harness.errors import describe
from esper_harness.growth import Growth, Measurement, Progress, SlotMeasurement
from esper_harness.identity import KNOWN_BLUEPRINTS, rules_for
from esper_harness.metrics import Metric, choose_objective
from esper_harness.seed_training import SeedRate
from esper_harness.slot_picking import check_batch_first, pick_slots
from esper_harness.validation_sample import draw_sample, sample_size

__all__ = ["Grower"]

STATE_VERSION = 1
DECISIONS = 16  # with `steps`, unless `epochs` says otherwise
SHARDED = "its weights are sharded over ranks, and a seed's cannot be. Use DistributedDataParallel"
UNSUPPORTED = (
    ("FullyShardedDataParallel", f"FSDP: {SHARDED}"),
    ("FSDPModule", f"FSDP: {SHARDED}"),
    ("DTensor", f"DTensor (FSDP or tensor parallelism): {SHARDED}"),
    ("DeepSpeedEngine", "DeepSpeed: it runs the backward pass and the optimiser out of the grower's sight"),
    ("ScriptModule", "TorchScript: it runs no hooks. Grow the plain module, and trace it after detach()"),
)


def unwrap(model: nn.Module) -> tuple[nn.Module, str, Any]:
    """The host inside any wrappers, the prefix that they add to its names, and DDP's process group or None."""
    classes = {kind.__name__ for part in (*model.modules(), *model.parameters()) for kind in type(part).__mro__}
    for name, reason in UNSUPPORTED:
        if name in classes and (name != "ScriptModule" or isinstance(model, torch.jit.ScriptModule)):
            raise UserError(f"a model cannot grow under {reason}")
    prefix, group, wrappers = "", None, DistributedDataParallel | nn.DataParallel | core.GrownModel
    while isinstance(model, wrappers) or type(model).__name__ == "OptimizedModule":  # the last is torch.compile's
        if isinstance(model, DistributedDataParallel):
            group = model.process_group
        elif isinstance(model, nn.DataParallel) and len(model.device_ids) > 1:
            raise UserError("a model cannot grow under DataParallel, whose replicas lack hooks of their own. Use DDP")
        name, model = next(model.named_children())
        prefix += f"{name}."
    return model, prefix, group


def check_arguments(counts: dict[str, int | None], amounts: dict[str, Any]) -> None:
    epochs, steps = counts["epochs"], counts["steps"]
    if epochs is None and steps is None:
        raise UserError("give the grower epochs, or steps=: it needs to know how long the training is")
    for name, count in counts.items():
        if count is not None and not (count >= 1 and count == int(count)):
            raise UserError(f"{name} must be at least 1, and whole, not {count}")
    if epochs and steps and epochs > steps:
        raise UserError(f"{epochs} decisions (epochs) do not fit into {steps} steps")
    for name, number in amounts.items():
        if not (isinstance(number, numbers.Real | Tensor) and math.isfinite(number)) or (
            name == "seed_lr" and number <= 0
        ):
            raise UserError(f"{name} must be a finite number{', above 0' * (name == 'seed_lr')}, not {number!r}")


def first_batch(validation: core.Batches) -> core.Batch:
    with core.random_stream(0):  # a DataLoader draws from the global stream when it starts
        batch = None if isinstance(validation, Iterator | Mapping) else next(iter(validation), None)
    if batch is None:
        raise UserError("validation must be a list or DataLoader with at least one batch of (inputs, labels)")
    return batch


def allow_backward(host: nn.Module, args: Any, output: Any) -> Any:
    """A forward hook for a wholly frozen host, whose loss would have no gradient until a seed is planted."""
    parts = core.all_tensors([output, core.output_part(output, "logits"), core.output_part(output, "loss")])
    if not torch.is_grad_enabled() or any(part.requires_grad for part in parts):
        return output
    for part in parts:
        if part.is_floating_point() and not isinstance(part, nn.Parameter):
            part.requires_grad_()
    return output.clone() if isinstance(output, Tensor) else output  # a leaf could not be changed in place


def is_average_of(host: nn.Module, other: nn.Module) -> bool:
    """Whether a module of the host's class looks like a copy that does not train."""
    ours, theirs = core.own_parameters(host), core.own_parameters(other)
    idle = not other.training or not any(p.requires_grad for p in theirs)
    return idle and [p.shape for p in ours] == [p.shape for p in theirs]


class Grower(Growth):
    """Grows `host` inside any training loop: call `step` after each backward pass, and `end_epoch` after each epoch.

    With `steps=N` it spreads its decisions over N optimiser steps, and needs no `end_epoch`. `validation` is a list or
    DataLoader of (inputs, labels) or of mappings. A `controller` is asked for each epoch's action in that epoch's first
    `step`; to choose one yourself, call `act` before that. The seeds are submodules of the host. `state` is the latest
    `State`, `events` the lifecycle so far, and `model` the host with its slots. docs/own-loop.md has the rest.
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
        started, amounts = time.perf_counter(), {"rent": rent, "compute_rent": compute_rent}
        counts = {"epochs": epochs, "steps": steps, "validation_samples": validation_samples}
        check_arguments(counts, amounts | ({} if seed_lr in (None, "host") else {"seed_lr": seed_lr}))
        batch = first_batch(validation)
        host, prefix, group = unwrap(host)
        while isinstance(getattr(optimizer, "optimizer", None), torch.optim.Optimizer):  # Accelerate's or Lightning's
            optimizer = optimizer.optimizer  # type: ignore[union-attr]
        frozen = not any(p.requires_grad for p in core.own_parameters(host))
        if optimizer is None and (not frozen or seed_lr == "host"):
            raise UserError(
                "optimizer=None is for a wholly frozen host, after requires_grad_(False), and its own seed_lr"
            )
        blueprints = getattr(controller, "blueprint_table", BLUEPRINTS) if blueprints is None else blueprints
        device, epochs = next(host.parameters()).device, epochs or min(DECISIONS, steps or 1)
        self.example = core.repeat_first(core.unpack(batch, device)[0], 1)
        if steps or validation_samples:
            with core.random_stream(0):
                size = validation_samples or sample_size(batch, (steps or 0) / epochs)
                validation = draw_sample(validation, size)
        try:
            objective = choose_objective(host, validation, loss_function, metric)
        except (IndexError, KeyError, RuntimeError, TypeError, ValueError, AttributeError) as error:
            problem = f"the model, its loss or its metric fails on the first validation batch with {describe(error)}"
            raise UserError(problem) from error
        if steps or validation_samples or rules_for(blueprints) != core.Rules():  # the first release let it pass
            check_batch_first(host, self.example)
        names = [name.removeprefix(prefix) for name in ([slots] if isinstance(slots, str) else slots)]
        names = names or pick_slots(host, self.example, blueprints)
        self.controller, self.memory, self.steps, self.group = controller, None, steps, group
        self.asked: list[State] = []  # the states that the controller has seen
        self.mirrors: list[core.GrownModel] = []
        self.steps_itself = not hasattr(optimizer, "register_step_post_hook")
        self.scaled = self.resuming = self.looked_for_averages = False
        self.changed = False  # whether the model has, since it was measured
        self.watched: tuple[Tensor, Tensor] | None = None
        self.autocast = torch.get_autocast_dtype(device.type), torch.is_autocast_enabled(device.type)
        self.seconds = self.own_seconds = 0.0
        super().__init__(
            core.GrownModel(host, names, self.example, blueprints, rules or rules_for(blueprints)),
            optimizer,
            validation,
            epochs,
            example=self.example,
            objective=objective,
            blueprints=blueprints,
            prices=core.Prices(float(rent), float(compute_rent)),
            seed=self.from_rank_0(seed),
            seed_lr=seed_lr,
            checkpoint_seeds=checkpoint_seeds,
            group=group,
        )
        if frozen:  # it comes off with the first slot's hooks
            self.model.slots[0].hooks.append(host.register_forward_hook(allow_backward))
        self.hooks = [slot.hooks for slot in self.model.slots]
        self.clock = time.perf_counter()
        self.seconds = self.own_seconds = self.clock - started

    def from_rank_0(self, value: Any) -> Any:
        box = [value]
        if self.group is not None:
            dist.broadcast_object_list(box, dist.get_global_rank(self.group, 0), self.group)
        return box[0]

    def catch_up(self) -> None:
        """The user may have loaded other weights and seeds into the host since the last call."""
        if any(slot.hooks is not hooks for slot, hooks in zip(self.model.slots, self.hooks, strict=True)):
            raise UserError("this grower has been detached, or its host already has slots of a newer Grower")
        if any(slot.loaded for slot in self.model.slots):
            self.follow_slots()
            for slot in self.model.slots:
                slot.loaded = False
            self.changed = True
            if not self.progress.acted and not self.resuming:
                self.governor.take_snapshot()
                self.state = self.describe()
        self.resuming = False

    def decide(self) -> Action:
        if self.controller is None or self.state.done or (self.group is not None and dist.get_rank(self.group) > 0):
            return WAIT
        self.asked.append(self.state)
        actions, self.memory = self.controller.act([self.state], self.memory)
        return actions[0]

    def act(self, action: Action) -> None:
        """Carry out one of `state.legal`, and begin the next epoch. Under DDP, every rank carries out rank 0's."""
        self.catch_up()
        action = self.from_rank_0(action)
        super().act(action)
        if action.op == core.Op.GERMINATE:
            self.warn_about(self.model.slots[action.slot])

    def warn_about(self, slot: core.SeedSlot) -> None:
        blueprint = self.blueprints[slot.state.blueprint or ""]
        if slot.site.masked and slot.site.layout.kind != "map2d" and not slot.branch and blueprint.receptive_field > 1:
            warnings.warn(
                f"{slot.state.blueprint} in {slot.site.place.name} mixes tokens, and knows nothing of this model's "
                "masks or caches: padding and cached generation may change its output. IDENTITY_BLUEPRINTS is safe",
                stacklevel=3,
            )
        if self.mirrors or self.looked_for_averages:
            return
        # An average that was made before this grower has no link to it, so it has to be looked for.
        self.looked_for_averages, host = True, self.model.host
        modules = [item for item in gc.get_objects() if type(item) in (AveragedModel, type(host)) and item is not host]
        wrapped = any(type(getattr(item, "module", None)) is type(host) for item in modules)
        if wrapped or any(type(item) is type(host) and is_average_of(host, item) for item in modules):
            warnings.warn(
                "a copy of this model does not get the seeds that are planted after it was made. If it is a moving "
                "average, such as an AveragedModel, call grower.mirror(average) once, or the average will be wrong",
                stacklevel=3,
            )

    def step(self, loss: Tensor, scaler: torch.amp.GradScaler | None = None) -> None:
        """Call it right after each `backward`, with the loss that went into it, before gradients are clipped."""
        self.catch_up()
        if self.trainer.optimizers and not self.progress.train_losses:
            trainable = [p for p in self.model.host.parameters() if p.requires_grad]
            if any(self.flops.trainable) and all(p.grad is None for p in trainable):
                raise UserError("the host has no gradients: call Grower.step after backward and before zero_grad")
        if self.state.done and self.steps:  # the seeds that stayed go on learning
            self.after_backward(loss, scaler, 0)
        else:
            self.after_backward(loss, scaler, 1)
            if not self.progress.acted:  # only now, so that between epochs the model is the one that was measured
                self.act(self.decide())
        self.scaled, self.changed = scaler is not None and scaler.is_enabled(), True
        if not self.steps_itself and self.host_moved_unseen():
            self.step_alone()
        elif self.steps_itself:
            self.update_seeds()

    def host_moved_unseen(self) -> bool:
        """Whether another optimiser than ours has stepped. Looking costs a sync, so it looks seldom."""
        passes = self.progress.passes
        if passes == 1:
            weight = next((p for p in reversed(self.flops.parameters) if p.grad is not None), None)
            self.watched = None if weight is None else (weight, weight.detach().flatten()[:256].clone())
        # SAM and L-BFGS move the weights between the passes of one step.
        elif self.watched and passes in (4, 16, 64) and not isinstance(self.optimizer, torch.optim.LBFGS):
            now, earlier = self.watched
            return not torch.allclose(now.detach().flatten()[:256].to(earlier), earlier, 0, 0, equal_nan=True)
        return False

    def step_alone(self) -> None:
        warnings.warn(
            "the optimizer that the grower was given does not step any more, so from now on the seeds step in every "
            "grower.step. To follow another optimizer, make a new Grower; it takes the seeds over",
            stacklevel=3,
        )
        self.steps_itself = True
        self.update_seeds()

    def update_seeds(self) -> None:
        super().update_seeds()
        if self.steps and not self.state.done and self.progress.steps >= self.steps * (self.epoch + 1) // self.epochs:
            self.finish_epoch()

    def end_epoch(self) -> State:
        """Measure, let the governor judge the epoch, and move the seeds on. With `steps`, it only returns `state`."""
        self.catch_up()
        if self.steps:
            return self.state
        if self.progress.passes and not self.progress.epoch_steps and not self.scaled:
            self.step_alone()
        return self.finish_epoch()

    def finish_epoch(self) -> State:
        if not self.progress.acted:
            self.act(self.decide())
        started, rollbacks = time.perf_counter(), self.progress.rollbacks
        super().end_epoch()
        self.changed = False
        if self.progress.rollbacks > rollbacks:
            event = next(event for event in reversed(self.events) if event["event"] == "rollback")
            warnings.warn(f"epoch {self.epoch} was rolled back ({event['cause']}): {event['why']}", stacklevel=3)
        now = time.perf_counter()
        self.own_seconds += now - started
        self.seconds, self.clock = self.seconds + now - self.clock, now
        return self.state

    def measure(self, fossils: bool = True) -> Measurement:
        """Under the autocast that the grower was created under, if any."""
        if not self.autocast[1]:
            return super().measure(fossils)
        with torch.autocast(self.device.type, self.autocast[0], cache_enabled=False):
            return super().measure(fossils)

    def mirror(self, other: nn.Module) -> None:
        """Keep a copy of the host, such as a moving average of its weights, supplied with the same seeds."""
        other = unwrap(other.module if isinstance(other, AveragedModel) else other)[0]
        example = core.map_tensors(lambda x: x.to(next(other.parameters()).device), self.example)
        names = [slot.site.place.name for slot in self.model.slots]
        self.mirrors.append(core.GrownModel(other, names, example, self.blueprints, self.model.rules))
        self.follow_slots()

    def follow_slots(self) -> None:
        super().follow_slots()
        for mirror in self.mirrors:
            for ours, theirs in zip(self.model.slots, mirror.slots, strict=True):
                earlier = theirs.seed
                theirs.become(ours.describe(), mirror.neighbour(theirs))
                if theirs.seed is not None and theirs.seed is not earlier:
                    theirs.load_state_dict(ours.state_dict(), strict=False)

    def detach(self) -> nn.Module:
        """End the growth, and hand back the host with the seeds that are part of its output. Call it on every rank."""
        self.catch_up()
        if self.changed or not self.state.done:
            self.measure_again()
            self.cull_harmful()
        for slot in self.model.slots:
            if slot.seed is not None and slot.state.alpha == 0:
                slot.cull("detached", "it had not joined the model yet")
        self.follow_slots()
        self.state = self.describe()
        for model in (self.model, *self.mirrors):
            for slot in model.slots:
                slot.remove_from(model.host)
                if slot.seed is not None:
                    slot.attach(model.host)
                    # A user's own blueprints may be lambdas, which would keep the model from being pickled.
                    slot.blueprints = {
                        name: KNOWN_BLUEPRINTS[name] for name in slot.blueprints.keys() & KNOWN_BLUEPRINTS
                    }
        self.validator.kept = []
        if self.step_hook is not None:
            self.step_hook.remove()
        return self.model.host

    def state_dict(self) -> dict[str, Any]:
        """Tensors and plain types. Save it with the model's and the optimiser's, after an optimiser step."""
        self.catch_up()
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)  # the snapshot is copied without blocking
        saved = {
            "format_version": STATE_VERSION,
            "plan": self.plan(),
            "progress": {item.name: getattr(self.progress, item.name) for item in fields(Progress)},
            "measured": [*self.measured[:-1], [list(slot) for slot in self.measured.slots]],
            "states": json.dumps([asdict(state) for state in (*self.asked, self.state)]),
            "slots": [slot.state_dict() | {core.RECORD: core.to_record(slot.describe())} for slot in self.model.slots],
            "trainer": self.trainer.state_dict(),
            "history": list(self.governor.history),
            "snapshot": self.governor.snapshot,
            "seconds": [self.seconds, self.own_seconds],
            "seed": self.seed,
        }
        return copy.deepcopy(saved)

    def plan(self) -> dict[str, Any]:
        """What a grower must share with the one whose state it loads."""
        slots = [slot.site.place.name for slot in self.model.slots]
        names = {"slots": slots, "blueprints": list(self.blueprints), "metric": self.objective.name}
        return names | {"epochs": self.epochs, "steps": self.steps} | asdict(self.prices) | asdict(self.model.rules)

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Continue where `state_dict` was called. The host's own state dict can be loaded before this, or after."""
        version = saved.get("format_version") if "progress" in saved else None
        if version is None or version > STATE_VERSION:
            raise UserError(f"this is not a grower's state of format version {STATE_VERSION} or lower")
        for name, value in self.plan().items():
            if saved["plan"][name] != value:
                raise UserError(f"the saved grower has {name}={saved['plan'][name]}, and this one has {value}")
        saved = copy.deepcopy(dict(saved))
        for slot, weights in zip(self.model.slots, saved["slots"], strict=True):
            slot.become(core.from_record(weights.pop(core.RECORD)), self.model.neighbour(slot))
            slot.load_state_dict(weights)
        self.progress, self.seed = Progress(**saved["progress"]), saved["seed"]
        self.measured = Measurement._make(
            [*saved["measured"][:-1], tuple(map(SlotMeasurement._make, saved["measured"][-1]))]
        )
        self.trainer.load_state_dict(saved["trainer"])
        self.governor.history.clear()
        self.governor.history.extend(saved["history"])
        self.governor.snapshot = saved["snapshot"]
        self.seconds, self.own_seconds = saved["seconds"]
        *asked, state = map(State.from_dict, json.loads(saved["states"]))
        self.asked, self.memory = [], None
        for self.state in asked:  # a controller's memory can be anything, so it is rebuilt by asking again
            self.decide()
        self.state, self.resuming = state, True  # the host's weights may still be to come

    def report(self) -> str:
        """What was planted where and why, and what it cost."""
        state, progress, model = self.state, self.progress, self.model
        lines = [
            f"After {state.epoch} of {state.epochs} epochs, the validation {state.metric} is {state.val_accuracy:.2f}. "
            f"It began at {state.start_accuracy:.2f}."
        ]
        verbs = {"germinated": "planted {blueprint} in {slot}", "culled": "removed {blueprint} from {slot}"}
        verbs |= {"fossilized": "made {blueprint} in {slot} permanent", "rollback": "rolled back for a {cause}"}
        told = [event for event in self.events if event["event"] in verbs]
        lines += [f"Epoch {e['epoch']}: {verbs[e['event']].format(**e)} ({e['why']})." for e in told]
        for slot in (slot for slot in model.slots if slot.seed is not None):
            points = slot.state.contribution_points
            worth = "is not measured yet" if points is None else f"contributes {points:+.2f} points"
            lines.append(
                f"{slot.site.place.name} has {slot.state.blueprint}: {slot.state.params:,} parameters; it {worth}."
            )
        added, flops = model.params - model.host_params, progress.train_flops / (progress.twin_flops or 1) - 1
        if not added:
            lines.append("The model has no seeds." if told else "Nothing was planted.")
        lines.append(
            f"Cost: {added:,} parameters ({added / model.host_params:+.1%}) and {max(flops, 0):+.1%} training FLOPs. "
            f"Setting up and measuring took {self.own_seconds:.1f} s of {self.seconds:.1f} s."
        )
        return "\n".join(lines)
