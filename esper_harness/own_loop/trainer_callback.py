"""Growth under Hugging Face's Trainer."""

import copy
import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.data import DataLoader
from transformers import Trainer, TrainerCallback

import esper_core as core
from esper_core import UserError
from esper_harness.base.files import atomic
from esper_harness.growth.batches import read_with, through
from esper_harness.growth.host_calls import Outcome, slots_of, trainable_share
from esper_harness.own_loop.asking import as_controller
from esper_harness.own_loop.grower import Grower
from esper_harness.own_loop.own_steps import checkpoint_state, run_step
from esper_harness.own_loop.report import logged_figures

STATE_FILE = "grower.pt"


def has_own_loss(trainer: Any) -> bool:
    """Whether it trains on anything but the loss that the model gives for a batch as it comes."""
    methods = (getattr(trainer, name) for name in ("compute_loss", "_prepare_inputs", "_prepare_input"))
    is_overridden = any(getattr(it, "__func__", None) not in vars(Trainer).values() for it in methods)
    return is_overridden or trainer.compute_loss_func is not None or trainer.label_smoother is not None


def run_own_loss(trainer: Any, batch: Any) -> Outcome:
    """As the trainer would evaluate it, on this rank alone."""

    def compute_loss() -> Tensor:
        inputs = trainer._prepare_inputs(copy.copy(batch))  # it may take the labels out
        items = trainer._get_num_items_in_batch([inputs], trainer.args.device)
        return trainer.compute_loss(trainer.model, inputs, num_items_in_batch=items)

    with (
        mock.patch.object(trainer.args, "average_tokens_across_devices", False),
        trainer.compute_loss_context_manager(),
    ):
        return run_step(trainer.model, compute_loss)


class GrowerCallback(TrainerCallback):
    """`trainer.add_callback(GrowerCallback(trainer, controller=...))`. The options go to `Grower`.

    It validates on the trainer's evaluation data, with the trainer's loss. Each checkpoint holds the grower too, so
    `resume_from_checkpoint` continues the growth. When the training ends, the model is detached, and `grower` has the
    report. It takes the place of any earlier one on this trainer.
    """

    grower: Grower

    def __init__(self, trainer: Any, **options: Any) -> None:
        if "validation" not in options and (trainer.eval_dataset is None or isinstance(trainer.eval_dataset, dict)):
            raise UserError("a grower needs one validation set: give the Trainer one eval_dataset, or pass validation=")
        self.trainer = trainer
        self.options: dict[str, Any] = options | {"controller": as_controller(options.get("controller"))}
        self.checkpoint: Path | None = None  # that the training resumes from
        self.is_growing = False
        trainer.remove_callback(GrowerCallback)
        # A callback hears of none of these in time: of a checkpoint, say, only after older ones have been deleted.
        self.wrap(trainer, "_load_from_checkpoint", self.load_checkpoint)
        self.wrap(trainer, "create_optimizer", self.create_optimizer)
        self.wrap(trainer, "save_model", self.save_model)
        self.wrap(trainer, "evaluate", self.evaluate)
        self.wrap(trainer, "log", self.log)

    def wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """While this callback is the trainer's, `wrapper` gets the method and its arguments."""
        method = getattr(owner, name)
        if getattr(method, "wrapper", None) == wrapper:
            return

        @functools.wraps(method)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            is_ours = self in self.trainer.callback_handler.callbacks
            return wrapper(method, *args, **kwargs) if is_ours else method(*args, **kwargs)

        vars(wrapped)["wrapper"] = wrapper
        setattr(owner, name, wrapped)

    def load_checkpoint(self, load: Callable[..., None], folder: str, *args: Any, **kwargs: Any) -> None:
        if not Path(folder, STATE_FILE).is_file():
            raise UserError(f"{folder} has no {STATE_FILE}: it was saved without a GrowerCallback, or cut short")
        load(folder, *args, **kwargs)
        self.checkpoint = Path(folder)

    def create_optimizer(self, create: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Seeds that are there already belong neither to the optimiser nor to DDP, which is made next."""
        for slot in slots_of(self.trainer.model):
            slot.requires_grad_(False)
        self.wrap(self.trainer.accelerator, "prepare_model", self.prepare_model)
        return create(*args, **kwargs)

    def prepare_model(self, prepare: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
        """DDP refuses a model with nothing to train. The grower averages the seeds' gradients itself."""
        if model is self.trainer.model and self.trainer.args.world_size > 1 and not trainable_share(model):
            kwargs["evaluation_mode"] = True
        return prepare(model, *args, **kwargs)

    def on_train_begin(self, args: Any, state: Any, control: Any, **more: Any) -> None:
        trainer = self.trainer
        checkpoint, self.checkpoint = self.checkpoint, None
        for slot in slots_of(trainer.model):
            slot.requires_grad_(True)
        group = dist.group.WORLD if args.world_size > 1 else None
        options = {"steps": state.max_steps, "process_group": group} | self.options
        options["validation"] = self.validation()
        self.grower = Grower(trainer.model_wrapped, trainer.optimizer, **options)
        if checkpoint:
            self.grower.load_state_dict(read_state(checkpoint))
        self.wrap(trainer.accelerator, "backward", self.backward)
        self.is_growing = True

    def validation(self) -> core.Batches:
        trainer = self.trainer
        uses_own_loss = has_own_loss(trainer) and "loss_function" not in self.options
        batches = self.options.get("validation")
        if batches is None:
            batches = trainer.get_eval_dataloader()
            # A loss may communicate, and a metric must not count the samples that even the ranks' shares out.
            if trainer.args.world_size > 1 and (uses_own_loss or "metric" in self.options):
                batches = DataLoader(batches.dataset, trainer.args.eval_batch_size, collate_fn=batches.collate_fn)
        if not uses_own_loss:
            return batches
        run = functools.partial(run_own_loss, trainer)
        return read_with(batches, lambda batch: through(run, batch) if isinstance(batch, Mapping) else batch)

    def backward(self, backward: Callable[..., None], loss: Tensor, **options: Any) -> None:
        """No callback runs between the backward pass and the clipping, which must not see the seeds' gradients."""
        backward(loss, **options)
        if self.is_growing:
            self.grower.step(loss, self.trainer.accelerator.scaler)

    def log(self, log: Callable[..., None], logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if self.is_growing and logs.keys() & {"loss", "train_loss"}:
            logs = logs | logged_figures(self.grower.growth)
        log(logs, *args, **kwargs)

    def evaluate(self, evaluate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Early stopping must not end the run on a model that would have been rolled back."""
        if self.is_growing:
            self.grower.mend()
        return evaluate(*args, **kwargs)

    def save_model(self, save: Callable[..., None], output_dir: str | None = None, **options: Any) -> None:
        if self.is_growing and options.get("_internal_call"):
            self.grower.mend()
        save(output_dir, **options)
        is_checkpoint = self.is_growing and output_dir and options.get("_internal_call")
        if is_checkpoint and self.trainer.args.should_save:
            with atomic(Path(output_dir or "", STATE_FILE)) as file:
                torch.save(checkpoint_state(self.grower), file)

    def on_train_end(self, args: Any, state: Any, control: Any, **more: Any) -> None:
        self.is_growing = False
        if args.load_best_model_at_end and state.best_model_checkpoint:
            # The trainer has loaded the best weights; but of a peft model, only the adapter.
            self.grower.load_state_dict(read_state(Path(state.best_model_checkpoint)) | {"weights": None})
        self.grower.detach()


def read_state(checkpoint: Path) -> dict[str, Any]:
    return torch.load(checkpoint / STATE_FILE, "cpu", weights_only=True)
