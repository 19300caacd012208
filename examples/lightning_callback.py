"""Grow a model under Lightning. It needs: pip install lightning

python examples/lightning_callback.py
"""

from typing import Any

import lightning
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from esper_core import Batches
from esper_harness.own_loop import Grower
from heuristic_baseline import Everywhere


class GrowthCallback(lightning.Callback):
    """`options` go to `Grower`. The module's `forward` must give the predictions. Checkpoints hold the grower too."""

    def __init__(self, validation: Batches, **options: Any) -> None:
        self.validation = validation
        self.options = options
        self.saved: dict[str, Any] | None = None

    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        if stage == "fit":
            module.strict_loading = False  # on resuming, the module has no slots yet; the grower restores its seeds

    def on_train_start(self, trainer: Any, module: Any) -> None:
        steps = int(trainer.estimated_stepping_batches)
        self.grower = Grower(
            trainer.strategy.model, trainer.optimizers[0], self.validation, steps=steps, **self.options
        )
        if self.saved:
            self.grower.load_state_dict(self.saved)

    def on_before_backward(self, trainer: Any, module: Any, loss: Tensor) -> None:
        self.scaler = getattr(trainer.precision_plugin, "scaler", None)
        self.loss = loss / self.scaler.get_scale() if self.scaler else loss  # it has been scaled by now

    def on_after_backward(self, trainer: Any, module: Any) -> None:
        self.grower.step(self.loss, self.scaler)

    def state_dict(self) -> dict[str, Any]:
        return self.grower.state_dict()

    def on_load_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        self.saved = checkpoint["callbacks"][self.state_key]


class Regressor(lightning.LightningModule):
    """It is linear, and its targets are not."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 16), nn.Linear(16, 1))

    def forward(self, x: Tensor) -> Tensor:
        return self.layers(x)

    def training_step(self, batch: list[Tensor], index: int) -> Tensor:
        return F.mse_loss(self(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 0.01)


def table(rows: int) -> TensorDataset:
    x = torch.randn(rows, 4)
    return TensorDataset(x, x[:, :1] * x[:, 1:2] + x[:, 2:3])


def main() -> None:
    torch.manual_seed(0)
    growth = GrowthCallback(DataLoader(table(256), 256), controller=Everywhere("identity.mlp"))
    trainer = lightning.Trainer(max_epochs=8, callbacks=[growth], logger=False, enable_checkpointing=False)
    trainer.fit(Regressor(), DataLoader(table(1024), 32, shuffle=True))
    print(growth.grower.report())


if __name__ == "__main__":
    main()
