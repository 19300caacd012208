"""Growth under Lightning."""

import functools
import inspect
import math
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any
from unittest import mock

import lightning
import torch
import torch.distributed as dist
import torchmetrics
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor, nn

import esper_core as core
from esper_core import UserError
from esper_harness.growth.batches import read_with, through
from esper_harness.growth.host_calls import Outcome, inspecting, slots_of, trainable_share
from esper_harness.growth.seed_sets import KNOWN_BLUEPRINTS
from esper_harness.own_loop.anchoring import lift_anchors, set_anchor
from esper_harness.own_loop.asking import as_controller
from esper_harness.own_loop.grower import Grower
from esper_harness.own_loop.loading import site_in, slot_at
from esper_harness.own_loop.optimizer_following import weights_in
from esper_harness.own_loop.own_steps import checkpoint_state, run_step
from esper_harness.own_loop.report import logged_figures
from esper_harness.own_loop.seeds_file import split_seeds
from esper_harness.own_loop.setting_up import first_batch
from esper_harness.own_loop.undoing import Undo

OPEN_ENDED_STEPS = 512  # over which the decisions are spread in a fit of unknown length
WHOLE_LOSS = re.compile(r"(val(id(ation)?)?|train|loss(es)?|total|step|epoch|[\W_])+", re.IGNORECASE)


def make_room_for_seeds(blueprints: core.Blueprints, module: nn.Module, state: Any, prefix: str, *rest: Any) -> None:
    """A hook that lets a bare module load a grown one's state."""
    for path, seed in split_seeds(state)[0].items():
        slot_at(module, site_in(module, path.removeprefix(prefix), seed), blueprints)


def averages_in(trainer: Any) -> list[nn.Module]:
    """The copies of the module that Lightning's averaging callbacks keep."""
    copies = (getattr(callback, "_average_model", None) for callback in trainer.callbacks)
    return [copy if isinstance(copy, lightning.LightningModule) else copy.module for copy in copies if copy is not None]


@contextmanager
def leaving_no_trace(module: Any, logged: dict[str, Any]) -> Iterator[None]:
    """The module is validating. What it logs goes into `logged`, and its attributes and metrics stay as they are."""
    parts = [module, *(part for part in module.modules() if isinstance(part, torchmetrics.Metric))]
    with Undo().trial() as undo:
        undo.note_attributes(module.trainer.state, *parts)
        undo.note_contents(value for name, value in vars(module).items() if name not in ("_modules", "_trainer"))
        module.trainer.validating = True
        vars(module)["log"] = lambda name, value, *args, **kwargs: logged.update({name: value})
        for part in parts:
            tensors = {name: x for name, x in vars(part).items() if isinstance(x, Tensor)}
            for name, x in (tensors | dict(part.named_buffers(recurse=False))).items():
                setattr(part, name, x.clone())  # it may be changed in place
        yield


def loss_among(result: Any, logged: Mapping[str, Any]) -> Tensor | None:
    """The number that a step returns, unless it logs that as something else. Or else the one that it calls its loss."""
    named = {**logged, **(result if isinstance(result, Mapping) else {})}
    losses = {name: x for name, x in named.items() if "loss" in name.lower() and isinstance(x, Tensor)}
    is_another_figure = any(x is result for name, x in named.items() if name not in losses)
    if isinstance(result, Tensor) and not result.ndim and not is_another_figure:
        return result
    whole = [name for name in losses if WHOLE_LOSS.fullmatch(name) or len(losses) == 1]
    return losses[min(whole, key=len)] if whole else None


def run_own_step(module: Any, name: str, batch: Any) -> Outcome:
    method = getattr(module, name)
    takes_index = len(inspect.signature(method).parameters) > 1

    def step() -> Any:
        logged: dict[str, Any] = {}
        with leaving_no_trace(module, logged), module.trainer.precision_plugin.val_step_context():
            result = method(batch, 1) if takes_index else method(batch)  # many do more for batch 0
        return loss_among(result, logged)

    return run_step(module, step)


@torch.no_grad()
def gives_a_loss(module: nn.Module, run: Callable[[Any], Outcome], batch: Any, needs_forward: bool) -> bool:
    """A user's metric is written for the output of `forward`, so with one the step must call that."""
    calls: list[Any] = []
    with inspecting(module), module.register_forward_pre_hook(lambda _, args: calls.append(args)):
        return run(batch).loss is not None and bool(calls or not needs_forward)


class LightningGrower(lightning.Callback):
    """`Trainer(callbacks=[LightningGrower(val_loader, controller=...)])`. The options go to `Grower`.

    It measures with the module's own batch hooks, step and precision. Each checkpoint holds the grower too, so
    `ckpt_path` continues the growth, and gives `validate`, `test` and `predict` the seeds. Afterwards, `grower` has the
    report and `detach`.
    """

    grower: Grower

    def __init__(self, validation: core.Batches, **options: Any) -> None:
        self.validation = validation
        self.options: dict[str, Any] = options | {"controller": as_controller(options.get("controller"))}
        self.saved: dict[str, Any] = {}
        self.hooks = ExitStack()
        self.is_growing = False
        self.logged: dict[str, float] = {}

    # ---------------------------------------------------------------------------------------- before the training

    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        if stage == "fit" and type(trainer.strategy.launcher).__name__ == "_MultiProcessingLauncher":
            raise UserError('ddp_spawn, ddp_fork and ddp_notebook hand the module back without its seeds: use "ddp"')
        table = self.options.get("blueprints") or getattr(self.options.get("controller"), "blueprint_table", {})
        make_room = functools.partial(make_room_for_seeds, {**KNOWN_BLUEPRINTS, **table})

        def load_with_room(load: Callable[..., None], *args: Any, **kwargs: Any) -> None:
            for model in (module, *averages_in(trainer)):
                self.hooks.enter_context(model.register_load_state_dict_pre_hook(make_room))
            load(*args, **kwargs)

        self.patch(trainer.strategy, "load_model_state_dict", load_with_room)
        self.patch(trainer.strategy, "configure_ddp", functools.partial(configure_ddp, module))
        self.patch(trainer.precision_plugin, "backward", backward)
        self.patch(trainer, "save_checkpoint", self.save_checkpoint)

    def patch(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """Until the trainer is done, `wrapper` gets the method and its arguments."""
        if hasattr(owner, name):
            self.hooks.enter_context(mock.patch.object(owner, name, functools.partial(wrapper, getattr(owner, name))))

    def teardown(self, trainer: Any, module: Any, stage: str) -> None:
        self.hooks.close()
        self.is_growing = False
        lift_anchors(module)  # for the seeds that a checkpoint has brought
        set_anchor(module)

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        self.hooks.close()
        self.is_growing = False

    def on_fit_start(self, trainer: Any, module: Any) -> None:
        """Seeds that are there already leave the optimisers, whose saved state is loaded next."""
        seeds = {weight for slot in slots_of(module) for weight in slot.parameters()}
        for group in (group for optimizer in trainer.optimizers for group in optimizer.param_groups):
            group["params"] = [weight for weight in group["params"] if weight not in seeds]

    def on_train_start(self, trainer: Any, module: Any) -> None:
        steps = self.options.get("steps") or trainer.estimated_stepping_batches
        options: dict[str, Any] = {"process_group": dist.group.WORLD if trainer.world_size > 1 else None} | self.options
        options["steps"] = int(steps) if 0 < steps < math.inf else OPEN_ENDED_STEPS
        validation = self.measured_batches(trainer, module)

        def grower_for(optimizer: Any) -> Grower:
            is_mixed = trainer.precision.endswith("-mixed")
            with trainer.precision_plugin.val_step_context() if is_mixed else nullcontext():
                return Grower(
                    trainer.strategy.model, optimizer if optimizer.param_groups else None, validation, **options
                )

        self.grower = grower_for(trainer.optimizers[0])
        beside_slots = {self.grower.model.neighbour(slot) for slot in self.grower.model.slots}
        self.optimizer = max(trainer.optimizers, key=lambda optimizer: len(weights_in(optimizer) & beside_slots))
        if self.optimizer is not trainer.optimizers[0]:
            self.grower.detach()
            self.grower = grower_for(self.optimizer)
        self.trained = [weight for weight in weights_in(self.optimizer) if weight.requires_grad]
        if not module.automatic_optimization:  # the module gets wrappers, with a `zero_grad` of their own
            wrappers = module.optimizers() if len(trainer.optimizers) > 1 else [module.optimizers()]
            self.grower.follower.follow_zero_grad(wrappers[trainer.optimizers.index(self.optimizer)])
        if self.saved:
            self.grower.load_state_dict(self.saved)
            self.saved = {}
        for average in averages_in(trainer):
            self.grower.mirror(average)
        self.is_growing = True

    def measured_batches(self, trainer: Any, module: Any) -> core.Batches:
        """As the module's steps get them; and for a step of its own that gives a loss, if there is one."""

        def prepared(batch: Any) -> Any:
            with leaving_no_trace(module, {}):
                batch = module._on_before_batch_transfer(trainer.precision_plugin.convert_input(batch))
                return trainer.strategy.batch_to_device(batch)

        has_forward = is_overridden("forward", module)
        names = ["validation_step", "training_step"] if module.automatic_optimization else ["validation_step"]
        if not (has_forward and "loss_function" in self.options):
            runs = [functools.partial(run_own_step, module, name) for name in names if is_overridden(name, module)]
            needs_forward = has_forward and "metric" in self.options
            first = prepared(first_batch(self.validation))
            if run := next((run for run in runs if gives_a_loss(module, run, first, needs_forward)), None):
                return read_with(self.validation, lambda batch: through(run, prepared(batch)))
        return read_with(self.validation, prepared)

    # ------------------------------------------------------------------------------------------------ the training

    def on_before_backward(self, trainer: Any, module: Any, loss: Tensor) -> None:
        self.scaler = getattr(trainer.precision_plugin, "scaler", None)
        self.loss = loss.detach() / self.scaler.get_scale() if self.scaler else loss.detach()  # it has been scaled

    def on_after_backward(self, trainer: Any, module: Any) -> None:
        is_anothers_turn = len(trainer.optimizers) > 1 and not any(weight.requires_grad for weight in self.trained)
        if self.trained and is_anothers_turn:  # `toggle_optimizer` has frozen the layers, but knows nothing of seeds
            for slot in self.grower.model.slots:
                slot.zero_grad()
        else:
            self.grower.step(self.loss, self.scaler)

    def on_train_batch_end(self, trainer: Any, module: Any, *arguments: Any) -> None:
        figures = logged_figures(self.grower.growth)
        if figures != self.logged:
            self.logged = figures
            trainer.callback_metrics.update({name: self.loss.new_tensor(value) for name, value in figures.items()})
            for logger in trainer.loggers:
                logger.log_metrics(figures, trainer.global_step)

    def on_validation_start(self, trainer: Any, module: Any) -> None:
        """Early stopping must not end the fit on a model that would have been rolled back."""
        if self.is_growing:
            self.grower.mend()

    def save_checkpoint(self, save: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if self.is_growing:
            self.grower.mend()
        save(*args, **kwargs)

    def on_train_end(self, trainer: Any, module: Any) -> None:
        self.grower.mend(is_last=True)

    def state_dict(self) -> dict[str, Any]:
        """Empty before the training, when `lr_find` saves a checkpoint, and after `detach`."""
        return checkpoint_state(self.grower) if hasattr(self, "grower") and not self.grower.detached else {}

    def on_load_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        states = checkpoint.get("callbacks", {})
        saved = states.get(self.state_key) or states.get("GrowthCallback", {})  # as the example called it
        self.saved = saved if trainer.state.fn == "fit" else {}


def configure_ddp(module: nn.Module, configure: Callable[[], None]) -> None:
    """The grower averages the seeds' gradients itself. DDP refuses a model with nothing else to train."""
    if trainable_share(module):
        for slot in slots_of(module):
            slot.requires_grad_(False)
        configure()
        for slot in slots_of(module):
            slot.requires_grad_(True)


def backward(usual: Callable[..., None], loss: Tensor, *args: Any, **kwargs: Any) -> None:
    """A frozen module's loss has no gradient until a seed is planted."""
    if loss.requires_grad:
        usual(loss, *args, **kwargs)
