"""Growth under Lightning."""

from contextlib import ExitStack
from typing import Any

import lightning
from torch import Tensor, nn

import esper_core as core
from esper_harness.growth.generations import KNOWN_BLUEPRINTS
from esper_harness.own_loop.batch_reading import read_with
from esper_harness.own_loop.grower import Grower
from esper_harness.own_loop.loading import site_in, slot_at, split_seeds

__all__ = ["LightningGrower"]


def make_room_for_seeds(module: nn.Module, state: dict[str, Any], *rest: Any) -> None:
    """A hook that lets a bare module load a grown one's state."""
    for prefix, seed in split_seeds(state)[0].items():
        slot_at(module, site_in(module, prefix, seed), KNOWN_BLUEPRINTS)


class LightningGrower(lightning.Callback):
    """`Trainer(callbacks=[LightningGrower(val_loader, controller=...)])`. The options go to `Grower`.

    The module's `forward` must give the predictions. Each checkpoint holds the grower too, so `ckpt_path` continues the
    growth, and gives `validate`, `test` and `predict` the seeds. Afterwards, `grower` has the report and `detach`.
    """

    grower: Grower

    def __init__(self, validation: core.Batches, **options: Any) -> None:
        self.validation = validation
        self.options = options
        self.saved: dict[str, Any] = {}
        self.hooks = ExitStack()

    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        if stage == "fit":
            module.strict_loading = False  # the grower restores the seeds, once the optimiser is made without them
        else:
            self.hooks.enter_context(module.register_load_state_dict_pre_hook(make_room_for_seeds))

    def teardown(self, trainer: Any, module: Any, stage: str) -> None:
        self.hooks.close()

    def on_train_start(self, trainer: Any, module: Any) -> None:
        validation = self.validation
        if trainer.precision.endswith("-true") and trainer.precision != "32-true":  # the module has been cast
            validation = read_with(validation, trainer.precision_plugin.convert_input)
        optimizer = trainer.optimizers[0] if trainer.optimizers[0].param_groups else None
        options: dict[str, Any] = {"steps": int(trainer.estimated_stepping_batches)} | self.options
        self.grower = Grower(trainer.strategy.model, optimizer, validation, **options)
        if self.saved:
            self.grower.load_state_dict(self.saved)
            self.saved = {}

    def on_before_backward(self, trainer: Any, module: Any, loss: Tensor) -> None:
        self.scaler = getattr(trainer.precision_plugin, "scaler", None)
        self.loss = loss / self.scaler.get_scale() if self.scaler else loss  # it has been scaled by now

    def on_after_backward(self, trainer: Any, module: Any) -> None:
        self.grower.step(self.loss, self.scaler)

    def state_dict(self) -> dict[str, Any]:
        """Empty before the training, when `lr_find` saves a checkpoint, and after `detach`."""
        return self.grower.state_dict() if hasattr(self, "grower") and not self.grower.detached else {}

    def on_load_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        states = checkpoint.get("callbacks", {})
        self.saved = states.get(self.state_key) or states.get("GrowthCallback", {})  # as the example called it
