"""The controller `general` is given a frozen CNN twice: on the drawings that it knows, and on their negatives.

python benchmarks/demo.py

The controller has seen neither the model nor the drawings.
"""

import copy
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor, nn

from esper_core import Controller, cnn_host
from esper_harness import load_controller
from esper_harness.base import Machine, write_atomic
from esper_harness.own_loop import Grower
from esper_harness.runs import cli
from esper_harness.runs.plots import png
from esper_harness.tasks import Natural
from esper_harness.tasks.builtin import rate_share
from esper_harness.tasks.data.shapes import CLASSES, draw_shapes
from esper_harness.tasks.settings import check_numbers, check_writable

SIDE, BATCH_SIZE, TRAINING_SIZE, VALIDATION_SIZE = 14, 32, 4096, 512
PRETRAINING_STEPS, RATE, STEPS = 384, 0.01, 192
VERBS = {"germinated": "plants", "culled": "removes"}
Samples = tuple[Tensor, Tensor]
Curve = list[float]


@dataclass(slots=True)
class Args:
    __doc__ = __doc__

    controller: str = "general"
    """a pretrained controller, a checkpoint or a run folder"""
    seed: Natural = 1
    """draws the weights and the batches"""
    figure: Path = Path("runs/demo.png")
    """where the picture goes"""


def drawings(count: int, seed: int) -> Samples:
    images, labels = map(torch.from_numpy, draw_shapes(count, SIDE, seed))
    return (images.permute(0, 3, 1, 2) - 80.0) / 50, labels


def negatives(count: int, seed: int) -> Samples:
    images, labels = drawings(count, seed)
    return -images, labels


def pretrained_cnn() -> nn.Module:
    model = cnn_host(1, len(CLASSES), (16, 32, 32), {})
    x, y = drawings(TRAINING_SIZE, 3)
    optimizer = torch.optim.AdamW(model.parameters(), RATE)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: rate_share(step / PRETRAINING_STEPS))
    for batch in torch.randint(len(x), (PRETRAINING_STEPS, BATCH_SIZE)):
        F.cross_entropy(model(x[batch]), y[batch]).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return model.requires_grad_(False).eval()


def grow(model: nn.Module, training: Samples, validation: Samples, controller: Controller) -> tuple[Grower, Curve]:
    """A grower seldom validates once its seeds are permanent, so the curve is measured here."""
    x, y = training
    grower = Grower(model, None, [validation], None, controller, steps=STEPS, validation_samples=VALIDATION_SIZE)
    curve = [accuracy(model, validation)]
    for batches in torch.randint(len(x), (STEPS, BATCH_SIZE)).chunk(grower.epochs):
        for batch in batches:
            loss = F.cross_entropy(model(x[batch]), y[batch])
            loss.backward()
            grower.step(loss)
        curve.append(accuracy(model, validation))
    return grower, curve


@torch.no_grad()
def accuracy(model: nn.Module, test: Samples) -> float:
    return 100 * (model(test[0]).argmax(1) == test[1]).float().mean().item()


def draw(axes: Axes, name: str, grown: Grower, curve: Curve, frozen: nn.Module, test: Samples) -> None:
    steps = torch.linspace(0, STEPS, grown.epochs + 1)
    axes.plot(steps, curve, color="#0072b2", linewidth=2.5, label="with Esper")
    axes.plot(steps, [curve[0]] * len(steps), color="#555555", linestyle="--", label="without")
    told = Counter((e["epoch"], e["event"], e["blueprint"]) for e in grown.events if e["event"] in VERBS)
    for line, ((epoch, event, blueprint), count) in enumerate(told.items()):
        words = f"{VERBS[event]} {blueprint.partition('.')[2]} in {count} of {len(grown.state.slots)} slots"
        arrow = {"arrowstyle": "->", "color": "#d55e00"}
        axes.annotate(
            words, (float(steps[epoch]), curve[epoch]), (0.3 * STEPS, 40 + 8 * line), arrowprops=arrow, color="#d55e00"
        )
    added = grown.model.params / grown.model.host_params - 1
    before, after = accuracy(frozen, test), accuracy(grown.model.host, test)
    outcome = f"left alone, at {after:.0f}%"
    if told:
        outcome = f"{before:.0f}% becomes {after:.0f}%, for {added:.0%} more parameters"
    axes.set_title(f"{name}\nOn test data: {outcome}", fontsize=10)
    axes.set(xlabel="step", ylim=(0, 100))
    axes.spines[["top", "right"]].set_visible(False)


def main(args: Args) -> None:
    check_numbers(args)
    check_writable("--figure", args.figure)
    Machine().claim_process()
    controller = load_controller(args.controller)
    figure = Figure(figsize=(9.5, 3.6), layout="constrained")
    torch.manual_seed(args.seed)
    frozen = pretrained_cnn()
    problems = {"A frozen CNN, on negatives of its drawings": negatives, "On the drawings that it knows": drawings}
    for axes, (name, draw_samples) in zip(figure.subplots(1, 2, sharey=True), problems.items(), strict=True):
        training, validation, test = map(draw_samples, (TRAINING_SIZE, VALIDATION_SIZE, 2048), range(3))
        grown, curve = grow(copy.deepcopy(frozen), training, validation, controller)
        print(f"{name}:\n{grown.report()}\n", flush=True)
        draw(axes, name, grown, curve, frozen, test)
    figure.axes[0].set_ylabel("validation accuracy, %")
    axes.legend(loc="lower right", frameon=False)
    write_atomic(args.figure, png(figure))
    print(f"The picture is {args.figure}")


if __name__ == "__main__":
    cli(Args, main)
