"""Grow a model inside your own training loop. The four marked lines are all that Esper adds.

python examples/own_loop.py
"""

import torch
import torch.nn.functional as F
from custom_host import build
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from esper_harness import Grower  # 1


def gratings(count: int) -> TensorDataset:
    """Noisy stripes in one of ten directions."""
    labels = torch.randint(10, (count,))
    angle = (labels * torch.pi / 10).view(-1, 1, 1, 1)
    grid = torch.arange(14.0)
    waves = (0.6 * (grid * angle.cos() + grid[:, None] * angle.sin()) + 7 * torch.rand(count, 1, 1, 1)).sin()
    return TensorDataset(waves + torch.randn_like(waves), labels)


def main() -> None:
    torch.manual_seed(0)
    train_loader, val_loader = DataLoader(gratings(640), 64, shuffle=True), DataLoader(gratings(256), 256)
    model = build(num_classes=10).requires_grad_(False)
    model.classifier = nn.Linear(24, 10)  # a new head, on a frozen CNN
    epochs = 16
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)
    grower = Grower(model, optimizer, val_loader, epochs, controller="general")  # 2
    for _ in range(epochs):
        for x, y in train_loader:
            loss = F.cross_entropy(model(x + 0.1 * torch.randn_like(x)), y, label_smoothing=0.05)
            optimizer.zero_grad()
            loss.backward()
            grower.step(loss)  # 3
            optimizer.step()
        schedule.step()
        state = grower.end_epoch()  # 4
        print(f"epoch {state.epoch}: {state.val_accuracy:.1f}%, seeds {[slot.blueprint for slot in state.slots]}")


if __name__ == "__main__":
    main()
