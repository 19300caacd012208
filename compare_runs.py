"""One table and one figure from runs. Runs of one script that differ only in --seed form a group.

python compare_runs.py ppo_lstm_factored.py mine.py "mine.py --learning-rate 1e-3"

python compare_runs.py runs/* --reference policy=lookup --csv table.csv --figure figure.png
"""

import ast
import difflib
import functools
import json
import logging
import math
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tyro
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.tensorboard import SummaryWriter

from esper_core import UserError
from esper_harness.base import RunFailure, estimate, write_atomic
from esper_harness.base.errors import describe
from esper_harness.base.files import digest, write_csv
from esper_harness.base.stats import Estimate, needed_to_settle
from esper_harness.episodes.episode_log import CURVE_TAG
from esper_harness.runs import cli, plots, read_record, read_rows
from esper_harness.runs.evaluation import CONTROLS, typical_task
from esper_harness.runs.launching import is_command, run_all
from esper_harness.tasks.settings import check_writable, flag

MIN_SEEDS = 3  # fewer say too little of how much one training differs from the next
MOST_SEEDS, MOST_TASKS = 100, 10_000  # a difference that needs more is too small to matter
MOST_CHANGED_LINES = 20  # that are shown for one file
MOST_KINDS = 12  # of host that get a printed table each


@dataclass(slots=True)
class Args:
    __doc__ = __doc__

    runs: tyro.conf.Positional[tuple[str, ...]] = ()
    """finished run folders; or scripts to run first, each in quotes with its flags"""
    seeds: tuple[int, ...] = (1, 2, 3)
    """each script is run with each of these"""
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
    rows: list[dict[str, str]]  # none with --eval-episodes 0
    code: dict[str, list[str]]  # the script, the core and the stream's file, as the run kept them

    @property
    def settings(self) -> dict[str, Any]:
        left_out = ("seed", "eval_episodes", *self.record["incidental"])  # paired runs have the same tasks
        kept = {name: value for name, value in self.record["args"].items() if name not in left_out}
        if kept.get("eval_only") and kept["exp_name"]:  # under one name, checkpoints are seeds of one controller
            kept["eval_only"] = True
        rules = self.record["environment"]["rules"]  # as they were in force, whether a flag or the script set them
        code = {"script": self.record["script"], "code": digest(self.code)[:6], "harness": self.record.get("harness")}
        return code | kept | rules

    @property
    def was_trained(self) -> bool:
        return (self.folder / "checkpoint.pt").exists()


Groups = dict[str, list[Result]]


def code_lines(file: Path) -> list[str]:
    """Without its comments, docstrings and layout, which change no result."""
    try:
        tree = ast.parse(file.read_bytes())
    except SyntaxError as error:
        raise UserError(f"{file} is damaged: {error}") from error
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
            node.body = [n for n in node.body if not (isinstance(n, ast.Expr) and isinstance(n.value, ast.Constant))]
    return [line for line in ast.unparse(tree).splitlines() if line]


def read_result(folder: Path) -> Result | None:
    """None for a run that has yet to be evaluated."""
    record = read_record(folder)
    evaluated = (folder / "eval.csv").exists()
    if not evaluated and not (record["args"].get("eval_episodes") == 0 and read_curve(folder)[0]):
        return None
    files = {"the script": folder / f"{record['script']}.py"} | {
        name: folder / name for name in ("esper_core.py", "environment.py")
    }
    code = {name: code_lines(file) for name, file in files.items() if file.exists()}
    return Result(folder, record, read_rows(folder) if evaluated else [], code)


def mismatch(first: Result, other: Result) -> str:
    """What keeps their scores from being paired, if anything does."""
    ours = first.record["environment"]
    theirs = other.record["environment"]
    names = [name for name in ours | theirs if name != "rules" and ours.get(name) != theirs.get(name)]
    if names:
        return ", ".join(f"{name} ({ours.get(name)} and {theirs.get(name)})" for name in names)
    if other.rows and [row["task"] for row in first.rows] != [row["task"] for row in other.rows]:
        return "--eval-seed, --eval-split or --eval-episodes"
    is_edited = first.code.get("environment.py") != other.code.get("environment.py")
    if other.rows and is_edited and not np.allclose(column([first], "twin_accuracy"), column([other], "twin_accuracy")):
        return "their twins, so an edit of the stream has changed the problem"
    return ""


def load(folders: Sequence[Path]) -> list[Result]:
    unique = {folder.resolve(): folder for folder in folders if not folder.is_file()}.values()
    found = {folder: read_result(folder) for folder in unique}
    first = max(filter(None, found.values()), key=lambda result: bool(result.rows), default=None)
    results = []
    for folder, result in found.items():
        cause = mismatch(first, result) if first and result else ""
        if result and not cause:
            results.append(result)
        elif first and result and result.rows:
            raise UserError(
                f"{first.folder} and {folder} have different evaluation tasks or scores: they differ in {cause}"
            )
        else:
            print(f"warning: left out {folder}, which has not been evaluated", file=sys.stderr)
    if not results:
        raise UserError("name at least one finished run folder")
    return results


def telling_keys(settings: dict[str, Any], others: Sequence[dict[str, Any]]) -> list[str]:
    """The settings that tell a run from its script's others. From those that trained, --eval-only alone tells it."""
    peers = [other for other in others if other["script"] == settings["script"]]
    alike = [peer for peer in peers if bool(peer.get("eval_only")) == bool(settings.get("eval_only"))]
    return [
        key
        for key, value in settings.items()
        if any(peer.get(key) != value for peer in (peers if key == "eval_only" else alike))
    ]


def group(results: Sequence[Result]) -> Groups:
    """A label names the script, and the settings that differ among that script's runs. The best group is first."""
    groups: Groups = {}
    all_settings = [result.settings for result in results]
    for result, settings in zip(results, all_settings, strict=True):
        differing = telling_keys(settings, all_settings)
        parts = [f"{key}={settings[key]}" for key in differing if settings[key] not in (None, []) and key != "exp_name"]
        label = " ".join([settings["exp_name"] or settings["script"], *parts])
        # A name that the user chose, and gave to these settings alone, says enough.
        namesakes = [other for other in all_settings if other["exp_name"] == settings["exp_name"]]
        if settings["exp_name"] and all(other == settings for other in namesakes):
            label = settings["exp_name"]
        groups.setdefault(label if result.rows else f"{label} (curve only)", []).append(result)
    for label, members in groups.items():
        members.sort(key=lambda result: result.record["args"]["seed"])
        if members[0].rows and len({result.record["args"]["seed"] for result in members}) < len(members):
            raise UserError(
                f"two runs of {label} have the same seed, and would count twice: {[str(r.folder) for r in members]}"
            )
    return dict(sorted(groups.items(), key=lambda item: -mean_score(item[1])))


def mean_score(members: Sequence[Result]) -> float:
    return float(column(members, "score").mean()) if members[0].rows else -math.inf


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


def verdict(ours: Sequence[Result], theirs: Sequence[Result], tasks: np.ndarray, difference: Estimate) -> str:
    """Whether a difference is within the noise, and about what would settle it."""
    sides = [column(members, "score")[:, tasks] for members in (ours, theirs)]
    if math.isnan(difference.low):
        return "one task cannot tell"
    if np.array_equal(*(side.mean(0) for side in sides)):
        return "no difference on any task"
    fewest_seeds = min((len(members) for members in (ours, theirs) if members[0].was_trained), default=None)
    too_few_seeds = fewest_seeds is not None and fewest_seeds < MIN_SEEDS
    if not difference.low <= 0 <= difference.high:
        return f"beyond the tasks' noise; confirm it with {MIN_SEEDS} seeds" if too_few_seeds else "beyond the noise"
    seeds, count = needed_to_settle(*sides) if difference.mean else (0, MOST_TASKS + 1)
    if seeds > MOST_SEEDS or count > MOST_TASKS:
        return "within the noise, and too small to settle"
    needs = f"{max(count, tasks.sum()):,} tasks"
    if fewest_seeds is not None:
        needs += f" and {max(seeds, MIN_SEEDS)} seeds"
    return f"within the noise; about {needs} would settle it"


def summarise(groups: Groups, reference: str) -> list[dict[str, Any]]:
    kinds = np.array([row["kind"] for row in groups[reference][0].rows])
    bases = np.array([row.get("base", "") for row in groups[reference][0].rows])
    table = []
    for kind in ("all", *(sorted(set(kinds)) if len(set(kinds)) > 1 else ())):
        tasks = (kinds == kind) | (kind == "all")
        interval = functools.partial(estimate, shared=bases[tasks].tolist())
        for label, members in groups.items():
            scores = column(members, "score")[:, tasks]
            row: dict[str, Any] = {"group": label, "kind": str(kind), "seeds": len(members), "tasks": int(tasks.sum())}
            estimates = {"score": interval(scores)}
            if label != reference:
                estimates["difference"] = interval(scores, column(groups[reference], "score")[:, tasks])
                row["verdict"] = verdict(members, groups[reference], tasks, estimates["difference"])
            for name, _ in CONTROLS:
                if having := [result for result in members if name in result.rows[0]]:
                    control = column(having, name)[:, tasks]
                    grown = column(having, "score")[:, tasks]
                    estimates |= {name: interval(control), f"{name}_difference": interval(control - grown)}
            for name in ("accuracy", "final_params", "train_flops", "inference_flops"):
                if name in members[0].rows[0]:
                    row[name] = column(members, name)[:, tasks].mean()
            row["by_seed"] = " ".join(
                f"{r.record['args']['seed']}:{s.mean():+.2f}" for r, s in zip(members, scores, strict=True)
            )
            table.append(row | estimates)
    return table


def overall_differences(table: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """The row of all hosts, for each group but the reference."""
    return [row for row in table if row["kind"] == "all" and "verdict" in row]


def to_text(table: Sequence[dict[str, Any]], reference: str) -> str:
    lines = [f"Scores in points, with 95% intervals over tasks and seeds. Differences are from: {reference}"]
    width = max(len(row["group"]) for row in table) + 2
    overall, *kinds = dict.fromkeys(row["kind"] for row in table)
    if len(kinds) > MOST_KINDS:
        lines.append(f"The CSV file also has the scores for each of the {len(kinds)} kinds of host.")
        kinds = []
    for kind in (overall, *kinds):
        rows = [row for row in table if row["kind"] == kind]
        head = f"{'score':<25}{'paired difference':<25}{'metric':>8}{'params':>11}{'train GFLOPs':>14}  by seed"
        lines += ["", f"{kind} hosts, {rows[0]['tasks']} tasks", " " * width + head]
        for row in rows:
            lines.append(
                f"{row['group']:<{width}}{row['score']!s:<25}{row.get('difference', '')!s:<25}{row['accuracy']:>8.2f}"
                f"{row['final_params']:>11,.0f}{row['train_flops'] / 1e9:>14.2f}  {row['by_seed']}"
            )
            if "verdict" in row:
                lines.append(f"{'':<{width + 25}}{row['verdict']}")
            if kind == "all" and "scratch_score" in row:
                for name, text in (control for control in CONTROLS if control[0] in row):
                    lines.append(f"{'':<{width}}{row[name]!s:<25}{row[name + '_difference']!s:<25}control: {text}")
    return "\n".join(lines)


def changed_lines(before: list[str], after: list[str]) -> list[str]:
    diff = list(difflib.unified_diff(before, after, n=0, lineterm=""))[2:]
    return [f"{line[0]} {line[1:].strip()}" for line in diff if not line.startswith("@@")]


def what_differs(ours: Result, theirs: Result) -> list[str]:
    """The flags and rules that both have, and the lines of code."""
    settings = ours.settings
    lines = [
        f"{flag(name)} {settings[name]}, not {value}"
        for name, value in theirs.settings.items()
        if settings.get(name, value) != value and name not in ("script", "code", "harness", "exp_name")
    ]
    if settings["harness"] != theirs.settings["harness"]:
        lines.append("the code of esper_harness")
    for name in (name for name in ours.code if name in theirs.code):
        changes = changed_lines(theirs.code[name], ours.code[name])
        if len(changes) > len(ours.code[name]) / 2:
            return [f"it is another program, {settings['script']}.py"]
        if changes:
            lines += [f"in {name}:", *(f"  {line}" for line in changes[:MOST_CHANGED_LINES])]
        if len(changes) > MOST_CHANGED_LINES:
            lines.append(f"  and {len(changes) - MOST_CHANGED_LINES} more lines")
    return lines


def differences_text(groups: Groups, compared: Sequence[dict[str, Any]], reference: str) -> str:
    lines = []
    for row in compared:
        label = row["group"]
        changes = what_differs(groups[label][0], groups[reference][0]) or ["only its name"]
        lines += ["", f"How {label} differs from {reference}", *(f"  {change}" for change in changes)]
        lines.append(f"Its score differs by {row['difference']}: {row['verdict']}")
    return "\n".join(lines)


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
    if read_record(folder)["format_version"] < 3:  # there the tag is the final evaluation, on other tasks
        return [], []
    logging.getLogger("tensorboard").setLevel(logging.ERROR)  # it warns of every resumed run
    events = EventAccumulator(str(folder), size_guidance={"scalars": 0}).Reload()
    found = events.Scalars(CURVE_TAG) if CURVE_TAG in events.Tags()["scalars"] else []
    points = dict(sorted((point.step, point.value) for point in found))
    return list(points), list(points.values())


def read_timelines(groups: Groups) -> dict[str, Any]:
    """The two best groups, on a task that is typical of the best one."""
    files = {label: members[0].folder / "timelines.json" for label, members in list(groups.items())[:2]}
    best = next(iter(groups.values()))
    task = typical_task(best[0].rows)
    return {label: json.loads(file.read_bytes())[task] for label, file in files.items() if file.exists()}


def draw(groups: Groups, evaluated: Groups, table: Sequence[dict[str, Any]]) -> bytes:
    curves = {label: [read_curve(result.folder) for result in members] for label, members in groups.items()}
    sizes = {label: (column(runs, "final_params"), column(runs, "accuracy")) for label, runs in evaluated.items()}
    compared = overall_differences(table)
    differences = {row["group"]: (row["difference"], row["verdict"].replace("; ", ";\n")) for row in compared}
    timelines = read_timelines(evaluated) if compared else {}
    figure = plots.comparison_figure(curves, sizes, timelines, differences, f"{CURVE_TAG} (points over the twins)")
    return plots.png(figure)


def main(args: Args) -> None:
    check_writable("--csv", args.csv)
    check_writable("--figure", args.figure)
    commands = [run for run in args.runs if is_command(str(run))]
    batch = Path("runs", time.strftime("compare__%Y%m%d_%H%M%S"))
    folders = [Path(run) for run in args.runs if run not in commands] + run_all(commands, args.seeds, batch)
    groups = group(load(folders))
    evaluated = {label: members for label, members in groups.items() if members[0].rows}
    table = []
    if evaluated:
        reference = choose_reference(evaluated, args.reference)
        table = summarise(evaluated, reference)
        print(to_text(table, reference))
        print(differences_text(evaluated, overall_differences(table), reference))
        write_csv(args.csv, csv_rows(table))
        print(f"\nWrote {args.csv}")
    try:
        picture = draw(groups, evaluated, table)
    except Exception as error:
        raise RunFailure(f"{args.figure} could not be drawn: {describe(error)}") from error
    write_atomic(args.figure, picture)
    if commands:
        with SummaryWriter(str(batch / "comparison")) as writer:
            writer.add_image("comparison", plots.pixels(picture), dataformats="HWC")
    print(f"Wrote {args.figure}")


if __name__ == "__main__":
    cli(Args, main)
