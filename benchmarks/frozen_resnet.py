"""A fixed plan of identity seeds on a frozen ImageNet ResNet-18, beside its linear probe. It needs: pip install timm

python benchmarks/frozen_resnet.py --data cifar10_folder
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from esper_core import count_params
from esper_harness.cli import cli
from esper_harness.data import Data, prepare_data
from esper_harness.grower import Grower
from esper_harness.machine import Machine
from esper_harness.readers import ImageOptions
from esper_harness.stats import estimate
from heuristic_baseline import Everywhere

IMAGES, STEPS, BATCH_SIZE, HEAD_LR = 1024, 128, 32, 3e-3


@dataclass(slots=True)
class Args:
    __doc__ = __doc__

    data: Path | None = None
    """CIFAR-10, or any images that --data reads; None downloads CIFAR-10"""
    blueprints: tuple[str, ...] = ("identity.bypass_low_rank_conv",)
    """each is a plan: that blueprint in every slot, one at each decision, from the last slot to the first"""
    seeds: tuple[int, ...] = (1, 2, 3)
    """each draws its own training images, head and seeds"""
    split: Literal["val", "test"] = "test"
    """val is for choosing a plan"""


def batches(data: Data, split: str, indices: Tensor, size: int) -> list[tuple[Tensor, Tensor]]:
    return list(data.batches(split, indices, size, channels_last=False))


def train(data: Data, seed: int, blueprint: str | None) -> nn.Module:
    torch.manual_seed(seed)
    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=len(data.classes))
    model.requires_grad_(False).eval().fc.requires_grad_(True)
    images = torch.randperm(data.count("train"))[:IMAGES]
    order = torch.cat([images[torch.randperm(IMAGES)] for _ in range(STEPS * BATCH_SIZE // IMAGES)])
    optimizer = torch.optim.AdamW(model.fc.parameters(), HEAD_LR)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1.0, (1 - step / STEPS) / 0.4))
    validation = batches(data, "val", torch.randperm(data.count("val"))[:256], 128)
    grower = (
        Grower(model, optimizer, validation, controller=Everywhere(blueprint), steps=STEPS, seed=seed)
        if blueprint
        else None
    )
    for x, y in batches(data, "train", order, BATCH_SIZE):
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        if grower:
            grower.step(loss)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return model


@torch.no_grad()
def accuracy(model: nn.Module, data: Data, split: str) -> float:
    hits = [model(x).argmax(1) == y for x, y in batches(data, split, torch.arange(data.count(split)), 250)]
    return 100 * torch.cat(hits).float().mean().item()


def main(args: Args) -> None:
    Machine().claim_process()
    data = Data(prepare_data("cifar10", args.data, ImageOptions(32, 3), 0), torch.device("cpu"))
    scores: dict[str | None, list[float]] = {}
    for blueprint in (None, *args.blueprints):
        models = [train(data, seed, blueprint) for seed in args.seeds]
        scores[blueprint] = [accuracy(model, data, args.split) for model in models]
        gain = f"; over the probe {estimate(scores[blueprint], scores[None])}" if blueprint else ""
        by_seed = ", ".join(f"{score:.1f}" for score in scores[blueprint])
        sizes = ", ".join(f"{count_params(model):,}" for model in models)
        print(f"{blueprint or 'linear probe'}: {by_seed}{gain}; parameters {sizes}", flush=True)


if __name__ == "__main__":
    cli(Args, main)
