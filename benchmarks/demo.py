"""The controller `general` watches a small MLP learn two kinds of drawing, and grows it only where it is too simple.

python benchmarks/demo.py

It has seen neither the model nor the drawings. Each run is repeated without it, on the same batches.
"""

from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor, nn

from esper_core import Controller
from esper_harness.base import Machine, write_atomic
from esper_harness.own_loop import Grower
from esper_harness.runs import cli
from esper_harness.runs.plots import png
from esper_harness.tasks import Natural
from esper_harness.tasks.builtin import rate_share
from esper_harness.tasks.data.shapes import CLASSES, draw_shapes
from esper_harness.tasks.settings import check_numbers, check_writable
from ppo_lstm_factored import load_controller

SIDE, STEPS, BATCH_SIZE, RATE, VALIDATION_SIZE = 14, 512, 32, 0.01, 1024
Samples = tuple[Tensor, Tensor]


@dataclass(slots=True)
class Args:
    __doc__ = __doc__

    controller: str = "general"
    """a pretrained controller, a checkpoint or a run folder"""
    seed: Natural = 1
    """draws the weights and the batches"""
    figure: Path = Path("runs/demo.png")
    """where the picture goes"""


def small_mlp() -> nn.Module:
    hidden = nn.Linear(SIDE**2, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU()
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(32, len(CLASSES)))


def moving_shapes(count: int, seed: int) -> Samples:
    images, labels = map(torch.from_numpy, draw_shapes(count, SIDE, seed))
    return (images.permute(0, 3, 1, 2) - 80.0) / 50, labels


def still_shapes(count: int, seed: int) -> Samples:
    """One drawing of each class, under noise. A linear model is all that these need."""
    images, labels = moving_shapes(len(CLASSES), 0)
    generator = torch.Generator().manual_seed(seed)
    chosen = torch.randint(len(labels), (count,), generator=generator)
    return 0.35 * images[chosen] + torch.randn(count, 1, SIDE, SIDE, generator=generator), labels[chosen]


def train(training: Samples, validation: Samples, controller: Controller | None, seed: int) -> Grower:
    """With no controller, a grower only measures."""
    torch.manual_seed(seed)
    model = small_mlp()
    x, y = training
    optimizer = torch.optim.AdamW(model.parameters(), RATE)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: rate_share(step / STEPS))
    batches = torch.randint(len(x), (STEPS, BATCH_SIZE))
    grower = Grower(model, optimizer, [validation], None, controller, steps=STEPS, validation_samples=VALIDATION_SIZE)
    for batch in batches:
        loss = F.cross_entropy(model(x[batch]), y[batch])
        loss.backward()
        grower.step(loss)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return grower


@torch.no_grad()
def accuracy(grower: Grower, test: Samples) -> float:
    return 100 * (grower.model.host.eval()(test[0]).argmax(1) == test[1]).float().mean().item()


def draw(axes: Axes, name: str, grown: Grower, twin: Grower, test: Samples) -> None:
    steps = torch.linspace(0, STEPS, grown.epochs + 1)
    curve = grown.progress.metrics
    axes.plot(steps, curve, color="#0072b2", linewidth=2.5, label="with Esper")
    axes.plot(steps, twin.progress.metrics, color="#555555", linestyle="--", label="without")
    told = [event for event in grown.events if event["event"] in ("germinated", "culled")]
    for line, event in enumerate(told):
        verb = "plants" if event["event"] == "germinated" else "removes"
        seed = event["blueprint"].partition(".")[2]
        point = (float(steps[event["epoch"]]), curve[event["epoch"]])
        arrow = {"arrowstyle": "->", "color": "#d55e00"}
        axes.annotate(f"{verb} {seed}", point, (0.3 * STEPS, 12 + 8 * line), arrowprops=arrow, color="#d55e00")
    added = grown.model.params / grown.model.host_params - 1
    outcome = f"left alone, at {accuracy(grown, test):.0f}%"
    if told:
        outcome = f"{accuracy(twin, test):.0f}% becomes {accuracy(grown, test):.0f}%, for {added:.0%} more parameters"
    axes.set_title(f"{name}\nOn test data: {outcome}", fontsize=10)
    axes.set(xlabel="step", ylim=(0, 100))
    axes.spines[["top", "right"]].set_visible(False)


def main(args: Args) -> None:
    check_numbers(args)
    check_writable("--figure", args.figure)
    Machine().claim_process()
    controller = load_controller(args.controller)
    figure = Figure(figsize=(9.5, 3.6), layout="constrained")
    problems = {"A small MLP, on shapes that move and turn": moving_shapes, "On shapes that stay still": still_shapes}
    for axes, (name, draw_samples) in zip(figure.subplots(1, 2, sharey=True), problems.items(), strict=True):
        training, validation, test = draw_samples(8192, 0), draw_samples(VALIDATION_SIZE, 1), draw_samples(2048, 2)
        grown, twin = (train(training, validation, chosen, args.seed) for chosen in (controller, None))
        print(f"{name}. Without growth it reaches {twin.state.val_accuracy:.2f}.\n{grown.report()}\n", flush=True)
        draw(axes, name, grown, twin, test)
    figure.axes[0].set_ylabel("validation accuracy, %")
    axes.legend(loc="lower right", frameon=False)
    write_atomic(args.figure, png(figure))
    print(f"The picture is {args.figure}")


if __name__ == "__main__":
    cli(Args, main)
