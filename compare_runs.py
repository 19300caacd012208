"""One table and one figure from run folders. Runs that differ only in --seed form a group.

python compare_runs.py runs/*
python compare_runs.py runs/* --reference policy=lookup --csv table.csv --figure figure.png
"""

import json
import logging
import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tyro
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from esper_core import UserError
from esper_harness.base import RunFailure, estimate, write_atomic
from esper_harness.base.errors import describe
from esper_harness.base.files import write_csv
from esper_harness.runs import cli, plots, read_record, read_rows
from esper_harness.runs.evaluation import CONTROLS
from esper_harness.tasks.settings import check_writable

__all__ = ["Args", "main"]

CURVE = "charts/validation_score"


@dataclass(slots=True)
class Args:
    __doc__ = __doc__

    runs: tyro.conf.Positional[tuple[Path, ...]] = ()
    """finished run folders"""
    reference: str | None = None
    """the group that differences are taken from: its label, or a part of it; None is the best one"""
    csv: Path = Path("comparison.csv")
    """where the table goes, with a row for each group and kind of host"""
    figure: Path = Path("comparison.png")
    """where the figure goes"""


@dataclass(slots=True)
class Result:
    folder: Path
    record: dict[str, Any]
    rows: list[dict[str, str]]

    @property
    def settings(self) -> dict[str, Any]:
        kept = {k: v for k, v in self.record["args"].items() if k != "seed" and k not in self.record["incidental"]}
        if kept.get("eval_only") and kept["exp_name"]:  # under one name, checkpoints are seeds of one controller
            kept["eval_only"] = True
        return {"script": self.record["script"]} | kept | self.rules

    @property
    def rules(self) -> dict[str, Any]:
        """As they were in force, whether a flag or the script set them."""
        return self.record["environment"]["rules"]


Groups = dict[str, list[Result]]


def load(folders: Sequence[Path]) -> list[Result]:
    unique = list({folder.resolve(): folder for folder in folders if not folder.is_file()}.values())
    for folder in [f for f in unique if (f / "args.json").exists() and not (f / "eval.csv").exists()]:
        print(f"warning: left out {folder}, which has not been evaluated", file=sys.stderr)
        unique.remove(folder)
    if not unique:
        raise UserError("name at least one finished run folder")
    first, *others = results = [Result(folder, read_record(folder), read_rows(folder)) for folder in unique]
    for other in others:
        ours = first.record["environment"]
        theirs = other.record["environment"]
        names = [name for name in ours | theirs if name != "rules" and ours.get(name) != theirs.get(name)]
        changed = [f"{name} ({ours.get(name)} and {theirs.get(name)})" for name in names]
        if changed or [row["task"] for row in first.rows] != [row["task"] for row in other.rows]:
            cause = ", ".join(changed) or "--eval-seed, --eval-split or --eval-episodes"
            raise UserError(
                f"{first.folder} and {other.folder} have different evaluation tasks or scores: they differ in {cause}"
            )
    return results


def group(results: Sequence[Result]) -> Groups:
    """A label names the script, and the settings that differ among that script's runs."""
    groups: Groups = {}
    for result in results:
        settings = result.settings
        peers = [other.settings for other in results if other.settings["script"] == settings["script"]]
        differing = [key for key in settings if any(peer.get(key) != settings[key] for peer in peers)]
        parts = [f"{key}={settings[key]}" for key in differing if settings[key] not in (None, []) and key != "exp_name"]
        label = " ".join([settings["exp_name"] or settings["script"], *parts])
        # A name that the user chose, and gave to these settings alone, says enough.
        if settings["exp_name"] and all(
            r.settings == settings for r in results if r.settings["exp_name"] == settings["exp_name"]
        ):
            label = settings["exp_name"]
        groups.setdefault(label, []).append(result)
    for label, members in groups.items():
        members.sort(key=lambda result: result.record["args"]["seed"])
        if len({result.record["args"]["seed"] for result in members}) < len(members):
            raise UserError(
                f"two runs of {label} have the same seed, and would count twice: {[str(r.folder) for r in members]}"
            )
    return dict(sorted(groups.items(), key=lambda item: -column(item[1], "score").mean()))


def column(members: Sequence[Result], name: str) -> np.ndarray:
    """[seeds, tasks], over the runs that have this column."""
    try:
        return np.array([[float(row[name]) for row in result.rows] for result in members if name in result.rows[0]])
    except ValueError as error:
        raise UserError(f"{members[0].folder}: the {name} column of an eval.csv is damaged: {error}") from error


def choose_reference(groups: Groups, wanted: str | None) -> str:
    matches = [wanted] if wanted in groups else [label for label in groups if (wanted or "") in label]
    if wanted is not None and len(matches) != 1:
        raise UserError(f"--reference {wanted!r} must match exactly one of: {list(groups)}")
    return str(matches[0])


def summarise(groups: Groups, reference: str) -> list[dict[str, Any]]:
    kinds = np.array([row["kind"] for row in groups[reference][0].rows])
    table = []
    for kind in ("all", *(sorted(set(kinds)) if len(set(kinds)) > 1 else ())):
        tasks = (kinds == kind) | (kind == "all")
        for label, members in groups.items():
            scores = column(members, "score")[:, tasks]
            row: dict[str, Any] = {"group": label, "kind": str(kind), "seeds": len(members), "tasks": int(tasks.sum())}
            estimates = {"score": estimate(scores)}
            if label != reference:
                estimates["difference"] = estimate(scores, column(groups[reference], "score")[:, tasks])
            for name, _ in CONTROLS:
                if having := [result for result in members if name in result.rows[0]]:
                    control = column(having, name)[:, tasks]
                    grown = column(having, "score")[:, tasks]
                    estimates |= {name: estimate(control), f"{name}_difference": estimate(control - grown)}
            for name in ("accuracy", "final_params", "train_flops", "inference_flops"):
                row[name] = column(members, name)[:, tasks].mean()
            row["by_seed"] = " ".join(
                f"{r.record['args']['seed']}:{s.mean():+.2f}" for r, s in zip(members, scores, strict=True)
            )
            table.append(row | estimates)
    return table


def to_text(table: Sequence[dict[str, Any]], reference: str) -> str:
    lines = [f"Scores in points, with 95% bootstrap intervals over tasks and seeds. Differences are from: {reference}"]
    width = max(len(row["group"]) for row in table) + 2
    for kind in dict.fromkeys(row["kind"] for row in table):
        rows = [row for row in table if row["kind"] == kind]
        head = f"{'score':<25}{'paired difference':<25}{'metric':>8}{'params':>11}{'train GFLOPs':>14}  by seed"
        lines += ["", f"{kind} hosts, {rows[0]['tasks']} tasks", " " * width + head]
        for row in rows:
            lines.append(
                f"{row['group']:<{width}}{row['score']!s:<25}{row.get('difference', '')!s:<25}{row['accuracy']:>8.2f}"
                f"{row['final_params']:>11,.0f}{row['train_flops'] / 1e9:>14.2f}  {row['by_seed']}"
            )
            if kind == "all" and "scratch_score" in row:
                for name, text in (control for control in CONTROLS if control[0] in row):
                    lines.append(f"{'':<{width}}{row[name]!s:<25}{row[name + '_difference']!s:<25}control: {text}")
    return "\n".join(lines)


def rule_differences(groups: Groups) -> str:
    rules = {label: members[0].rules for label, members in groups.items()}
    first, *others = rules.values()
    lines = []
    for name in (name for name in first if any(other[name] != first[name] for other in others)):
        lines.append(f"{name}: " + "; ".join(f"{own[name]} in {label}" for label, own in rules.items()))
    return "\n".join(["\n\nThe groups played by different rules", *lines]) if lines else ""


def csv_rows(table: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    rows = []
    for row in table:
        flat = {}
        for name, value in row.items():
            parts = zip(("", "_low", "_high"), value, strict=True) if isinstance(value, tuple) else [("", value)]
            for suffix, part in parts:
                flat[name + suffix] = (
                    part if not isinstance(part, float) else "" if math.isnan(part) else round(part, 4)
                )
        rows.append(flat)
    return rows


def read_curve(folder: Path) -> tuple[list[int], list[float]]:
    logging.getLogger("tensorboard").setLevel(logging.ERROR)  # it warns of every resumed run
    events = EventAccumulator(str(folder), size_guidance={"scalars": 0}).Reload()
    points = events.Scalars(CURVE) if CURVE in events.Tags()["scalars"] else []
    return [point.step for point in points], [point.value for point in points]


def read_timelines(groups: Groups) -> dict[str, Any]:
    """The two best groups, on the task where the best one has its median score."""
    files = {label: members[0].folder / "timelines.json" for label, members in list(groups.items())[:2]}
    scores = column(next(iter(groups.values())), "score")[0]
    task = int(np.argsort(scores)[len(scores) // 2])
    return {label: json.loads(file.read_bytes())[task] for label, file in files.items() if file.exists()}


def draw(groups: Groups, file: Path) -> None:
    curves = {label: [read_curve(result.folder) for result in members] for label, members in groups.items()}
    sizes = {label: (column(members, "final_params"), column(members, "accuracy")) for label, members in groups.items()}
    write_atomic(file, plots.png(plots.comparison_figure(curves, sizes, read_timelines(groups))))


def main(args: Args) -> None:
    check_writable("--csv", args.csv)
    check_writable("--figure", args.figure)
    groups = group(load(args.runs))
    reference = choose_reference(groups, args.reference)
    table = summarise(groups, reference)
    print(to_text(table, reference) + rule_differences(groups))
    write_csv(args.csv, csv_rows(table))
    try:
        draw(groups, args.figure)
    except Exception as error:
        raise RunFailure(f"{args.csv} is written, but {args.figure} could not be drawn: {describe(error)}") from error
    print(f"\nWrote {args.csv} and {args.figure}")


if __name__ == "__main__":
    cli(Args, main)
