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

from esper_harness.base.files import printable

__all__: list[str] = []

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
    axes[0, 0].set_ylabel(f"validation {timeline.get('metric', 'accuracy')} (points)")
    axes[0, 0].legend()
    stages = [Patch(color=colour, label=stage) for stage, colour in STAGE_COLOURS.items() if stage != "germinated"]
    figure.legend(handles=stages, loc="outside lower center", ncols=5, frameon=False, fontsize=8)


def timeline_figure(timelines: Mapping[str, Timeline]) -> Figure:
    figure = Figure(figsize=(2 + 4.5 * len(timelines), 4.5), layout="constrained")
    draw_timelines(figure, timelines)
    return figure


def draw_curve(axes: Axes, curves: Sequence[tuple[list[int], list[float]]], colour: str) -> None:
    """Each seed's moving average. A curve of one or two points is a fixed controller's level."""
    for steps, values in curves:
        if len(steps) > 2:
            window = max(1, len(values) // 8)
            axes.plot(steps[window - 1 :], np.convolve(values, np.ones(window) / window, "valid"), color=colour)
        elif values:
            axes.axhline(values[-1], color=colour, linestyle="--", linewidth=1)


def comparison_figure(
    curves: Mapping[str, Sequence[tuple[list[int], list[float]]]],
    sizes: Mapping[str, tuple[Any, Any]],
    timelines: Mapping[str, Timeline],
) -> Figure:
    """`sizes` holds each group's parameter counts and accuracies, as [seeds, tasks]."""
    figure = Figure(figsize=(12, 9.5 if timelines else 5), layout="constrained")
    parts = figure.subfigures(2 if timelines else 1, squeeze=False)[:, 0]
    metric = next((timeline.get("metric", "accuracy") for timeline in timelines.values()), "accuracy")
    learning, size = parts[0].subplots(1, 2)
    for number, (label, (params, accuracy)) in enumerate(sizes.items()):
        draw_curve(learning, curves[label], f"C{number}")
        size.scatter(params.mean(1), accuracy.mean(1), color=f"C{number}", label=literal(label), s=60)
    learning.set(
        xlabel="steps", ylabel=f"validation {metric} - rent", title="Learning curves (dashed: fixed controllers)"
    )
    size.set(
        xlabel="mean final parameters", ylabel=f"mean {metric} (points)", title="Against size, a point for each --seed"
    )
    parts[0].legend(loc="outside lower center", ncols=3, frameon=False, fontsize=8)
    for axes in (learning, size):
        axes.grid(alpha=0.3)
    if timelines:
        draw_timelines(parts[1], timelines)
    return figure


def png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png")
    return buffer.getvalue()
