"""Growth under Hugging Face's Trainer."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import TrainerCallback

from esper_core import UserError
from esper_harness.base.files import atomic
from esper_harness.own_loop.grower import Grower

__all__ = ["GrowerCallback"]

STATE_FILE = "grower.pt"


class GrowerCallback(TrainerCallback):
    """`trainer.add_callback(GrowerCallback(trainer, controller=...))`. The options go to `Grower`.

    It validates on the trainer's evaluation data. Each checkpoint holds the grower too, so `resume_from_checkpoint`
    continues the growth. When the training ends, the model is detached, and `grower` has the report.
    """

    def __init__(self, trainer: Any, **options: Any) -> None:
        if "validation" not in options and (trainer.eval_dataset is None or isinstance(trainer.eval_dataset, dict)):
            raise UserError("a grower needs one validation set: give the Trainer one eval_dataset, or pass validation=")
        self.trainer = trainer
        self.options = options
        self.checkpoint: Path | None = None  # that the training resumes from
        self.backward = trainer.accelerator.backward
        save = trainer._save_optimizer_and_scheduler
        load = trainer._load_optimizer_and_scheduler

        # A callback hears of a checkpoint only after older ones are deleted, and never of where one is loaded from.
        def save_with_grower(folder: str) -> None:
            save(folder)
            self.save(Path(folder))

        def load_and_note(folder: str | None) -> None:
            load(folder)
            self.checkpoint = Path(folder) if folder else None

        trainer._save_optimizer_and_scheduler = save_with_grower
        trainer._load_optimizer_and_scheduler = load_and_note

    def on_train_begin(self, args: Any, state: Any, control: Any, **more: Any) -> None:
        trainer = self.trainer
        checkpoint, self.checkpoint = self.checkpoint, None
        if checkpoint and not (checkpoint / STATE_FILE).is_file():
            raise UserError(f"{checkpoint} has no {STATE_FILE}: it was saved without a GrowerCallback, or cut short")
        options = {"steps": state.max_steps} | self.options
        if "validation" not in options:
            options["validation"] = trainer.get_eval_dataloader()
        self.grower = Grower(trainer.model_wrapped, trainer.optimizer, **options)
        if checkpoint:
            self.load(checkpoint)

        # No callback runs between the backward pass and the clipping, which must not see the seeds' gradients.
        def backward(loss: Tensor, **options: Any) -> None:
            self.backward(loss, **options)
            self.grower.step(loss, trainer.accelerator.scaler)

        trainer.accelerator.backward = backward

    def on_save(self, args: Any, state: Any, control: Any, **more: Any) -> None:
        if args.save_only_model:  # the optimiser is not saved then, but a peft model's seeds have no other file
            self.save(Path(args.output_dir, f"checkpoint-{state.global_step}"))

    def save(self, checkpoint: Path) -> None:
        if self.trainer.args.should_save:
            with atomic(checkpoint / STATE_FILE) as file:
                torch.save(self.grower.state_dict(), file)

    def load(self, checkpoint: Path) -> None:
        self.grower.load_state_dict(torch.load(checkpoint / STATE_FILE, "cpu", weights_only=True))

    def on_train_end(self, args: Any, state: Any, control: Any, **more: Any) -> None:
        self.trainer.accelerator.backward = self.backward
        if args.load_best_model_at_end and state.best_model_checkpoint:
            self.load(Path(state.best_model_checkpoint))  # of a peft model, the trainer has loaded only the adapter
        self.grower.detach()
