"""Growth timelines, and the figure that compares runs."""

import io
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator
from PIL import Image

from esper_harness.base.files import printable

STAGE_COLOURS = MappingProxyType(
    {
        "germinated": "#eeeeee",
        "training": "#f0e442",
        "blending": "#e69f00",
        "probationary": "#56b4e9",
        "fossilized": "#4dbf9d",
        "embargoed": "#bbbbbb",
    }
)
Timeline = Mapping[str, Any]
Curve = tuple[list[int], list[float]]  # steps and values
Difference = tuple[tuple[float, float, float], str]  # the mean, with its interval; and what to make of it


def literal(name: str) -> str:
    """For matplotlib, which reads mathematics between dollar signs, and keeps a leading underscore out of legends."""
    return " " * name.startswith("_") + printable(name).replace("$", r"\$")


def draw_timelines(figure: Figure | SubFigure, timelines: Mapping[str, Timeline]) -> None:
    """One task under several controllers, side by side."""
    axes = figure.subplots(2, len(timelines), sharex=True, sharey="row", squeeze=False, height_ratios=(2.5, 1))
    for (label, timeline), (top, lanes) in zip(timelines.items(), axes.T, strict=True):
        epochs = len(timeline["accuracy"]) - 1
        top.plot(timeline["accuracy"], color="#0072b2", label="grown")
        top.plot(timeline["twin"], color="grey", linestyle="--", label="twin")
        for number, epoch in enumerate(timeline.get("shifts", ())):
            top.axvline(epoch, color="#d55e00", linestyle=":", label=None if number else "the data shifts")
        top.set_title(f"{literal(label)}\n{literal(timeline['kind'])} host, task {timeline['task']}", fontsize=10)
        top.grid(alpha=0.3)
        for lane, changes in enumerate(timeline["lanes"].values()):
            for (start, stage, blueprint), (end, *_) in zip(changes, [*changes[1:], [epochs]], strict=False):
                if stage in STAGE_COLOURS and end > start:
                    lanes.barh(lane, end - start, left=start, color=STAGE_COLOURS[stage])
                if stage == "germinated":
                    lanes.text(
                        start + 0.1, lane, literal(blueprint.partition(".")[2]), va="center", fontsize=8, clip_on=True
                    )
        lanes.set_yticks(range(len(timeline["lanes"])), list(map(literal, timeline["lanes"])))
        lanes.set(xlabel="epoch", xlim=(0, epochs), ylim=(len(timeline["lanes"]) - 0.5, -0.5))
        lanes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes[0, 0].set_ylabel(f"{timeline.get('metric', 'accuracy')} on unseen data (points)")
    axes[0, 0].legend()
    lives = (changes for timeline in timelines.values() for changes in timeline["lanes"].values())
    shown = {stage for changes in lives for _, stage, _ in changes} - {"germinated"}
    stages = [Patch(color=colour, label=stage) for stage, colour in STAGE_COLOURS.items() if stage in shown]
    figure.legend(handles=stages, loc="outside lower center", ncols=5, frameon=False, fontsize=8)


def timeline_figure(timelines: Mapping[str, Timeline]) -> Figure:
    figure = Figure(figsize=(2 + 4.5 * len(timelines), 4.5), layout="constrained")
    draw_timelines(figure, timelines)
    return figure


def draw_curves(axes: Axes, curves: Mapping[str, Sequence[Curve]]) -> None:
    """A line for each seed, in its group's colour. A fixed controller's level is dashed."""
    for number, (label, seeds) in enumerate(curves.items()):
        axes.plot([], [], color=f"C{number}", label=literal(label))
        for steps, values in seeds:
            if len(values) == 2 and values[0] == values[1]:
                axes.axhline(values[0], color=f"C{number}", linestyle="--")
            else:
                axes.plot(steps, values, color=f"C{number}", marker=".")


def draw_differences(axes: Axes, labels: Sequence[str], differences: Mapping[str, Difference]) -> None:
    axes.axvline(0, color="grey")
    for row, (label, ((mean, low, high), verdict)) in enumerate(differences.items()):
        colour = f"C{labels.index(label)}"
        axes.plot([low, high], [row, row], color=colour, linewidth=2)
        axes.plot([mean], [row], "o", color=colour)
        axes.text(0.02, row - 0.12, verdict, transform=axes.get_yaxis_transform(), color=colour, fontsize=8)
    axes.set(xlabel="points, with a 95% interval", yticks=[], ylim=(len(differences) - 0.5, -0.5))


def comparison_figure(
    curves: Mapping[str, Sequence[Curve]],
    sizes: Mapping[str, tuple[Any, Any]],
    timelines: Mapping[str, Timeline],
    differences: Mapping[str, Difference] | None = None,
    curve_name: str = "validation score",
) -> Figure:
    """`curves` has every group. `sizes` holds the evaluated ones' parameter counts and metrics, as [seeds, tasks]."""
    labels = list(curves)
    panels = ["curves", "curves", *["differences"] * bool(differences), *["sizes"] * (len(sizes) > 1)]
    figure = Figure(figsize=(4 + 2.5 * len(panels), 9.5 if timelines else 5), layout="constrained")
    parts = figure.subfigures(2 if timelines else 1, squeeze=False)[:, 0]
    axes = parts[0].subplot_mosaic([panels])
    draw_curves(axes["curves"], curves)
    axes["curves"].set(xlabel="steps", ylabel=curve_name, title="Learning curves (dashed: fixed controllers)")
    if differences:
        draw_differences(axes["differences"], labels, differences)
        axes["differences"].set_title("Final score, less the reference's")
    if "sizes" in axes:
        metric = next((timeline.get("metric", "accuracy") for timeline in timelines.values()), "accuracy")
        for label, (params, accuracy) in sizes.items():
            axes["sizes"].scatter(params.mean(1), accuracy.mean(1), color=f"C{labels.index(label)}", s=60)
        axes["sizes"].set(xlabel="mean final parameters", ylabel=f"mean {metric} (points)", title="Size, by --seed")
    parts[0].legend(loc="outside lower center", ncols=3, frameon=False, fontsize=9)
    for panel in axes.values():
        panel.grid(alpha=0.3)
    if timelines:
        draw_timelines(parts[1], timelines)
    return figure


def png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png")
    return buffer.getvalue()


def pixels(picture: bytes) -> np.ndarray:
    """[rows, columns, 3], for TensorBoard."""
    return np.asarray(Image.open(io.BytesIO(picture)).convert("RGB"))
