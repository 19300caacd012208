"""Paired evaluation: a controller's episodes against their twins, into `eval.csv`."""

import csv
import json
import shlex
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from torch.utils.tensorboard.summary import hparams

from esper_core import Controller, Episode, UserError
from esper_harness.base.errors import describe
from esper_harness.base.files import write_atomic, write_csv
from esper_harness.base.ranks import gather
from esper_harness.base.stats import estimate
from esper_harness.controllers.plans import Policy
from esper_harness.episodes.episode_log import Finished, average, summarise
from esper_harness.episodes.pool import Pool
from esper_harness.episodes.twins import Finish
from esper_harness.runs.export import export_model
from esper_harness.runs.run import Run
from esper_harness.tasks.settings import flatten
from esper_harness.tasks.task import task_id

Row = dict[str, Any]
Outcome = tuple[Row, Row, Finished]  # a task's row of eval.csv, its timeline, and its summary
FIRST_COLUMNS = ("task", "accuracy", "twin_accuracy", "host_params", "final_params", "rent", "score", "kind")
CONTROLS = (
    ("proven_score", "unproven seeds removed"),
    ("scratch_score", "final architecture from the start"),
    ("wider_score", "host widened to the same size"),
    ("longer_score", "twin trained for the same FLOPs"),
)


class Candidate(NamedTuple):
    """A grown model that may be exported."""

    validation_score: float
    task: int
    lead: float  # over its twin, in the validation metric
    weights: bytes


def make_row(episode: Episode, finish: Finish, twin: Row, pool: Pool) -> Row:
    prices = pool.setup.prices
    base = pool.setup.task.variant(episode.task).base()
    metric, usage = finish.grown
    planted = [line for line in episode.events if line["event"] == "germinated"]
    return {
        "task": episode.task,
        "accuracy": metric,
        "twin_accuracy": twin["metric"],
        "host_params": usage.twin_params,
        "final_params": usage.params,
        "rent": prices.charge(usage),
        "score": prices.score(metric, twin["metric"], usage),
        "kind": episode.kind,
        "twin_loss": twin["loss"],
        "validation_score": episode.validation_score,
        "rollbacks": episode.states[-1].rollbacks,
        "plan": " ".join(f"{p['epoch']}:{p['slot']}:{p['blueprint']}:{p['blend']}" for p in planted),
        "loss": finish.loss,
        "train_flops": usage.train_flops,
        "twin_train_flops": usage.twin_train_flops,
        "inference_flops": usage.inference_flops,
        "compute_rent": prices.compute_charge(usage),
        **({} if base is None else {"base": base}),
        **{f"{name}_score": prices.score(c.metric, twin["metric"], c.usage) for name, c in finish.controls.items()},
        **{f"accuracy_{name}": share for name, share in finish.by_class.items()},
    }


def make_timeline(episode: Episode, twin: Row) -> Row:
    """Validation accuracy, and for each slot the stage and blueprint that it had during each epoch."""
    lanes: dict[str, list[list[Any]]] = {place.name: [] for place in episode.states[0].places}
    for line in episode.events:
        if "slot" in line:
            lanes[line["slot"]].append([line["epoch"], line["event"], line["blueprint"]])
    curves = {"accuracy": [state.val_accuracy for state in episode.states], "twin": twin["curve"]}
    rounded = {name: [round(value, 2) for value in curve] for name, curve in curves.items()}
    return {"task": episode.task, "kind": episode.kind, "metric": episode.states[0].metric, "lanes": lanes} | rounded


def evaluate(controller: Controller, run: Run, pool: Pool, flat_line_until: int = 0) -> None:
    """Score `controller`, print the table and export if asked. If the run has no learning curve, it gets a level."""
    args = run.args
    split = "test" if args.evaluation.eval_split == "test" else "val"
    best: list[Candidate] = []

    def play(tasks: Sequence[int]) -> Iterator[Outcome]:
        nonlocal best
        played = pool.play_with_twins(controller, tasks, split, args.evaluation.controls, args.export is not None)
        for episode, finish, twin in played:
            if finish.weights:
                lead = episode.states[-1].val_accuracy - twin["curve"][-1]
                best = [max([*best, Candidate(episode.validation_score, episode.task, lead, finish.weights)])]
            summary = summarise(episode, 0, {"episode": "evaluation"})
            yield make_row(episode, finish, twin, pool), make_timeline(episode, twin), summary

    rows, timelines = score_tasks(play, pool.setup.task.eval_episodes, pool.num_envs, run, flat_line_until)
    candidates = gather(best, run.group)
    if rows and args.export:
        export(max(candidates), rows, split, timelines[0]["metric"], run, pool)
    conclude(controller, rows, timelines, run, flat_line_until)
    if rows and args.host:
        validation_gain = fmean(timeline["accuracy"][-1] - timeline["twin"][-1] for timeline in timelines)
        run.say(verdict(rows, split, timelines[0]["metric"], validation_gain))


def score_tasks(
    play: Callable[[Sequence[int]], Iterator[Outcome]], usual_count: int, at_once: int, run: Run, flat_line_until: int
) -> tuple[list[Row], list[Row]]:
    """Play the evaluation's tasks, and write and print the results. Only rank 0 gets the rows and the timelines."""
    options = run.args.evaluation
    tasks = [task_id(options.eval_split, options.eval_seed, number) for number in range(options.count(usual_count))]
    played: list[Outcome] = []
    for batch in run.share_out(lambda mine: list(play(mine)), tasks, at_once):
        played += batch
        run.progress("evaluating", len(played), len(tasks), f"score {fmean(row['score'] for row, *_ in played):+.2f}")
    if not (run.writes and played):
        return [], []
    rows, timelines, summaries = map(list, zip(*played, strict=True))
    rounded = [{name: round(x, 6) if isinstance(x, float) else x for name, x in row.items()} for row in rows]
    write_csv(run.folder / "eval.csv", rounded)
    write_atomic(run.folder / "timelines.json", json.dumps(timelines, separators=(",", ":")))
    log_results(run, rows, summaries, flat_line_until)
    run.say(table(rows, options.eval_split, timelines[0]["metric"], options.controls))
    return rows, timelines


def conclude(controller: Any, rows: list[Row], timelines: list[Row], run: Run, flat_line_until: int) -> None:
    """Draw the timeline, and a level for a run that has no learning curve."""
    if rows:
        draw_timeline(run, rows, timelines)
    gather([], run.group)  # the other ranks wait here for the export
    # Whoever has their own model grown wants that model, and no more episodes.
    if run.curve_point is None and (run.step or not run.args.host or run.args.evaluation.eval_every):
        run.curve.add(controller, [0, flat_line_until] if flat_line_until else [run.step])
    run.say(f"Curves: tensorboard --logdir {shlex.quote(str(run.folder.parent))}")


def export(best: Candidate, rows: Sequence[Row], split: str, metric: str, run: Run, pool: Pool) -> None:
    """A user's own model is never handed back worse than it would be without growth."""
    file = run.args.export
    weights = best.weights
    column = "accuracy"
    assert file is not None
    what = f"task {best.task}, which had the best validation score,"
    if run.args.host and best.lead < 0:
        pool.play(Policy({}), [best.task])  # it only waits
        weights = pool.call("finish", [(split, False, True)])[0].weights
        column = "twin_accuracy"
        what = f"the never-grown twin of task {best.task}, which was {-best.lead:.2f} points better on validation data,"
    value = next(row[column] for row in rows if row["task"] == best.task)
    export_model(file, pool.setup, best.task, weights, {f"{split}_{metric}": value})
    run.say(f"Exported {what} to {file}")


def verdict(rows: Sequence[Row], split: str, metric: str, validation_gain: float) -> str:
    if not any(row["plan"] for row in rows):
        return "Verdict: nothing was planted, so the model is what it would be without Esper."
    gain = estimate([row["accuracy"] - row["twin_accuracy"] for row in rows])
    added = fmean(row["final_params"] / row["host_params"] - 1 for row in rows)
    disputed = gain.mean * validation_gain < 0
    if not added:
        finding = "every seed was removed again, and trying them changed the model"
    elif len(rows) == 1:
        finding = "one task cannot tell whether growth helped (--eval-episodes 10 can)"
    elif disputed or gain.mean == 0 or gain.low <= 0 <= gain.high:
        finding = "growth made no clear difference"
    else:
        finding = "growth helped" if gain.mean > 0 else "growth did harm"
    flops = fmean(row["train_flops"] / row["twin_train_flops"] - 1 if row["twin_train_flops"] else 0.0 for row in rows)
    cost = f"{added:.1%} more parameters and {flops:.1%} more training FLOPs"
    text = f"Verdict: {finding}: {gain} points of {split} {metric}, for {cost}."
    if disputed:
        text += f" On validation data the difference is {validation_gain:+.2f}."
    return text


def typical_task(rows: Sequence[Row]) -> int:
    """The row with the median score, among those with the most kinds of event: a planting, and a cull."""
    ranked = sorted(range(len(rows)), key=lambda i: float(rows[i]["score"]))
    planted = [i for i in ranked if rows[i].get("plan")] or ranked
    culled = [i for i in planted if float(rows[i].get("culls", 0))] or planted
    return culled[len(culled) // 2]


def draw_timeline(run: Run, rows: Sequence[Row], timelines: list[Row]) -> None:
    from esper_harness.runs import plots  # matplotlib is slow to import, and workers import this module

    try:
        picture = plots.png(
            plots.timeline_figure({run.args.exp_name or run.script.stem: timelines[typical_task(rows)]})
        )
    except Exception as error:  # everything else is saved by now
        print(f"warning: timeline.png could not be drawn: {describe(error)}", file=sys.stderr)
        return
    write_atomic(run.folder / "timeline.png", picture)
    run.writer.add_image("growth/timeline", plots.pixels(picture), run.step + 1, dataformats="HWC")


def read_rows(folder: Path) -> list[dict[str, str]]:
    file = folder / "eval.csv"
    if not file.is_file():
        raise UserError(f"{folder} has no eval.csv: it is not a run folder, or its run has not finished")
    with file.open(newline="", encoding="utf-8-sig") as lines:
        rows = list(csv.DictReader(lines))
    if not rows or any(row.get(name) is None or None in row.values() for row in rows for name in FIRST_COLUMNS):
        raise UserError(f"{file} is empty or damaged: every row needs {', '.join(FIRST_COLUMNS)}")
    return rows


def log_results(run: Run, rows: Sequence[Row], summaries: Sequence[Any], flat_line_until: int) -> None:
    step = run.step + 1  # after the last checkpoint, so that a resumed run replaces it
    columns = ("score", "accuracy", "rent", "final_params")
    means = {f"final/{name}": fmean(row[name] for row in rows) for name in columns}
    growth = average(summaries)
    run.scalars(means, max(step, flat_line_until))
    for end in (0, flat_line_until) if flat_line_until and not run.step else ():
        run.scalars(growth, end)
    if flat_line_until and run.step:
        run.scalars(growth, step)
    run.events([line for summary in summaries for line in summary.events])
    run.check_health(growth, 1.0, step)
    settings = {k: v if isinstance(v, int | float | str) else str(v) for k, v in flatten(run.args).items()}
    assert run.writer.file_writer is not None
    # `add_hparams` would open a second run. The first summary would fix the tab's columns to this script's flags.
    for summary in hparams(settings, {"final/score": means["final/score"]})[1:]:
        run.writer.file_writer.add_summary(summary)


def table(rows: Sequence[Row], split: str, metric: str, controls: bool) -> str:
    def line(name: str, rows: Sequence[Row]) -> str:
        accuracy, twin, host, final = (fmean(row[column] for row in rows) for column in FIRST_COLUMNS[1:5])
        score = str(estimate([row["score"] for row in rows], shared=[row.get("base") for row in rows]))
        return f"{name:<20}{len(rows):>6}  {score:<25}{accuracy:>9.2f}{twin:>7.2f}  {host:,.0f} -> {final:,.0f}"

    kinds = sorted({row["kind"] for row in rows})
    hosts = f"hosts ({split})"
    column = "accuracy" if metric == "accuracy" else "metric"
    lines = [f"\n{hosts:<20}{'tasks':>6}  {'score [95% interval]':<25}{column:>9}{'twin':>7}  parameters"]
    lines += [line(kind, [row for row in rows if row["kind"] == kind]) for kind in kinds if len(kinds) > 1]
    lines.append(line("all", rows))
    for column, name in CONTROLS if controls else ():
        found = estimate([row[column] for row in rows]) if column in rows[0] else "not run: this host cannot be widened"
        lines.append(f"control: {name:<35}{found}")
    return "\n".join([*lines, f"score = {metric} - the twin's - rent, in points"])
