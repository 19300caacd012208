"""A frozen CNN meets Fashion-MNIST that shifts, and shifts back. The controller `stream` plants and culls as it goes.

python examples/shifting_data.py
"""

from collections.abc import Iterator
from pathlib import Path

import torch
import torch.nn.functional as F
import torchvision
import tyro
from torch import Tensor, nn

from esper_core import Controller, State
from esper_harness import Grower

EPOCHS, STEPS_PER_EPOCH, BATCH_SIZE, MEASURED_SAMPLES = 16, 6, 16, 64
Samples = tuple[Tensor, Tensor]


def fashion(root: Path, train: bool) -> Samples:
    data = torchvision.datasets.FashionMNIST(root, train, download=True)
    return F.avg_pool2d(data.data[:, None] / 128 - 0.6, 2), data.targets


def pretrained_cnn(images: Tensor, labels: Tensor) -> nn.Module:
    def block(inputs: int, outputs: int, stride: int) -> nn.Module:
        return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1), nn.GroupNorm(4, outputs), nn.ReLU())

    torch.manual_seed(0)
    model = nn.Sequential(block(1, 16, 2), block(16, 32, 2), block(32, 32, 1), nn.Flatten(), nn.Linear(512, 10))
    optimizer = torch.optim.AdamW(model.parameters(), 0.003)
    for batch in torch.randint(len(images), (600, 64)):
        F.cross_entropy(model(images[batch]), labels[batch]).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.requires_grad_(False)


class Shifting:
    """Each time that it is read, it gives fresh samples of the data as it is then."""

    def __init__(self, data: Samples, seed: int) -> None:
        self.data = data
        self.generator = torch.Generator().manual_seed(seed)
        self.measuring = torch.Generator().manual_seed(seed + 10**6)  # so that measuring changes no training batch
        self.kind = "as it was"
        self.labels = torch.arange(10)
        self.shift(0.4)

    def shift(self, chance: float) -> None:
        happens, kind = torch.rand(2, generator=self.generator).tolist()
        swapped = torch.randperm(10, generator=self.generator)[:4]
        if happens < chance:
            self.kind = ("turned", "faded", "relabelled", "as it was", "as it was")[int(5 * kind)]
            self.labels = torch.arange(10)
            if self.kind == "relabelled":
                self.labels[swapped] = swapped.roll(1)

    def draw(self, count: int, generator: torch.Generator) -> Samples:
        rows = torch.randint(len(self.data[0]), (count,), generator=generator)
        x = self.data[0][rows]
        x = x.rot90(1, (2, 3)) if self.kind == "turned" else 0.3 * x + 0.7 if self.kind == "faded" else x
        return x, self.labels[self.data[1][rows]]

    def __iter__(self) -> Iterator[Samples]:
        yield self.draw(MEASURED_SAMPLES, self.measuring)


def live(
    model: nn.Module,
    data: Shifting,
    controller: Controller | str | None,
    optimizer: torch.optim.Optimizer | None = None,
) -> Iterator[tuple[str, float, State]]:
    """For each epoch: the data's kind, the accuracy on each batch before training on it, and the grower's state."""
    grower = Grower(model, optimizer, data, EPOCHS, controller, rent=2, compute_rent=2)
    for _ in range(EPOCHS):
        kind = data.kind
        hits = 0
        for _ in range(STEPS_PER_EPOCH):
            x, y = data.draw(BATCH_SIZE, data.generator)
            logits = model(x)
            hits += int((logits.argmax(1) == y).sum())
            loss = F.cross_entropy(logits, y)
            loss.backward()
            grower.step(loss)
            if optimizer:
                optimizer.step()
                optimizer.zero_grad()
        data.shift(0.18)  # before `end_epoch`, which measures for the next decision
        yield kind, 100 * hits / (STEPS_PER_EPOCH * BATCH_SIZE), grower.end_epoch()


def main(root: Path = Path("runs/data"), episode: int = 1) -> None:
    """`root` is where torchvision keeps the data."""
    model = pretrained_cnn(*fashion(root, train=True))
    for kind, accuracy, state in live(model, Shifting(fashion(root, train=False), episode), "stream"):
        print(f"epoch {state.epoch:2}: {kind:<10} {accuracy:5.1f}%, seeds {[slot.blueprint for slot in state.slots]}")


if __name__ == "__main__":
    tyro.cli(main)
