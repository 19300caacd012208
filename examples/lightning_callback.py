"""Grow a model under Lightning. It needs: pip install lightning

python examples/lightning_callback.py
"""

import lightning
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from esper_harness import Everywhere, LightningGrower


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
    growth = LightningGrower(DataLoader(table(256), 256), controller=Everywhere("identity.mlp"))
    trainer = lightning.Trainer(max_epochs=8, callbacks=[growth], logger=False, enable_checkpointing=False)
    trainer.fit(Regressor(), DataLoader(table(1024), 32, shuffle=True))
    print(growth.grower.report())


if __name__ == "__main__":
    main()
