"""Run the studies behind docs/results.md, and rewrite its tables. Run it again to continue after an interruption.

python benchmarks/results.py --studies headline
python benchmarks/results.py --fashion-mnist fashion_folder --cifar10 cifar10_folder
"""

import contextlib
import csv
import io
import re
import shlex
import subprocess
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import compare_runs
from esper_core import UserError
from esper_harness.base import RunFailure, load_checkpoint, write_atomic
from esper_harness.base.checkpoint import save_checkpoint
from esper_harness.base.stats import Estimate
from esper_harness.runs import cli, read_rows
from esper_harness.runs.evaluation import CONTROLS

ROOT = Path(__file__).resolve().parents[1]
PPO = "ppo_lstm_factored"
BASELINE = "heuristic_baseline"
SEEDS = (1, 2, 3)
SLOW_PPO = "--learning-rate 2e-3 --num-minibatches 2 --update-epochs 6 --clip-coef 0.4 --ent-coef 0.04"
TUNED = ("lookup", "heuristic", "schedule")
SHIPPED = {"headline": {"fashion-mnist": "ppo/1"}, "stream": {"stream": "ppo/1"}}  # each controller's run, by study
SHIPPED_PARAMS = {"headline": {f"tuned_{policy}": policy for policy in TUNED}}  # and each kept params.json
Row = Mapping[str, str]


@dataclass(slots=True)
class Args:
    __doc__ = __doc__

    studies: tuple[str, ...] = ()
    """which to run (default: all that have their data, in order)"""
    fashion_mnist: Path | None = None
    """the folder of IDX files; zoo_fashion needs it, and headline downloads them without it"""
    cifar10: Path | None = None
    """CIFAR-10's batches or class folders, which zoo_cifar10 needs"""
    runs: Path = Path("runs/results")
    """where the run folders go"""
    dry_run: bool = False
    """print the commands that are still to run"""
    ship: bool = False
    """also replace the controllers in pretrained/ with those that these studies trained"""


@dataclass(frozen=True, slots=True)
class Study:
    flags: str  # of every run
    reference: str
    runs: Mapping[str, str]  # "name" or "name/seed" -> script and flags


def data(path: Path | None) -> str:
    return f"--data {shlex.quote(str(path))}" if path else ""


def zoo_studies(args: Args) -> dict[str, Study]:
    """Of controllers that are already trained. The first is on evaluation tasks, and the rest on tuning tasks."""
    general = {"general": f"{PPO} --eval-only general"}
    runs = general | {"zoo-clone": f"{PPO} --eval-only zoo-clone"}
    for name in ("branching-1", "branching-2"):
        checkpoint = shlex.quote(str(ROOT / f"benchmarks/results/{name}.pt"))
        runs[name] = f"{PPO} --eval-only {checkpoint}"
    for policy in TUNED[:2]:
        for name, folder in ((policy, f"tuned_zoo_{policy}"), (f"{policy}-3400", f"tuned_zoo_3400_{policy}")):
            params = shlex.quote(str(ROOT / "benchmarks/results" / folder))
            runs[name] = f"{BASELINE} --policy {policy} --params-from {params}"
    runs["everywhere"] = f"{BASELINE} --policy everywhere --blueprint identity.bypass_low_rank --at-once"
    zoo = "--env-id zoo --eval-every 0 --num-envs 60"
    tuning = f"{zoo} --eval-split tuning"
    found = {
        "zoo": Study(f"{zoo} --eval-seed 9091 --eval-episodes 300", "general", runs),
        "zoo_peers": Study(f"{tuning} --eval-episodes 60 --controls", "general", general),
    }
    for name, path in (("zoo_fashion", args.fashion_mnist), ("zoo_cifar10", args.cifar10)):
        if path:
            found[name] = Study(f"{tuning} {data(path)} --eval-episodes 60", "general", general)
    return found


def studies(args: Args) -> dict[str, Study]:
    first_ppo = shlex.quote(str(args.runs / "headline/ppo/1"))
    runs = {f"ppo/{seed}": f"{PPO} {SLOW_PPO}" + " --controls" * (seed == 1) for seed in SEEDS}
    runs |= {name: f"{BASELINE} --policy {name} --tune-episodes 1920" for name in TUNED}
    runs["ppo_commonest_plan"] = f"{BASELINE} --policy schedule --plan-from {first_ppo}"
    runs["heuristic_untuned"] = BASELINE
    runs["random"] = f"{BASELINE} --policy random"
    held_out = f"--env-id fashion-mnist {data(args.fashion_mnist)} --eval-seed 9091 --eval-episodes 300"
    on_stream = {f"ppo/{seed}": PPO for seed in range(1, 6)} | {"heuristic": BASELINE}
    on_stream |= {"plan": f"{BASELINE} --policy schedule", "random": f"{BASELINE} --policy random"}
    stream = Study("--env-id stream --eval-seed 9091 --eval-episodes 2048", "heuristic", on_stream)
    return {"stream": stream, "headline": Study(held_out, "lookup", runs)} | zoo_studies(args)


def commands(study: Study, folder: Path) -> dict[Path, list[str]]:
    """By run folder."""
    found = {}
    for run, words in study.runs.items():
        name, _, seed = run.partition("/")
        flags = shlex.split(f"{words} {study.flags} --exp-name {name} --seed {seed or 1} --resume auto")
        found[folder / run] = [*flags, "--run-dir", str(folder / run)]
    return found


def interval(row: Row, column: str) -> str:
    if not row.get(column):
        return ""
    return str(Estimate(*(float(row[column + end]) for end in ("", "_low", "_high"))))


def markdown(lines: Sequence[Sequence[str]]) -> str:
    """The first line is the head. A column with nothing under it is left out."""
    head, *body = zip(*(column for column in zip(*lines, strict=True) if any(column[1:])), strict=True)
    return "".join(f"| {' | '.join(line)} |\n" for line in (head, ["---"] * len(head), *body))


def scores_by_start(rows: Sequence[Row]) -> list[list[str]]:
    scores: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        if start := row["kind"].partition("/")[2]:
            scores[row["group"]][start] += [float(row["score"])] * int(row["tasks"])
    head = ["Controller", *(f"`{start}` ({len(tasks)})" for start, tasks in sorted(scores["general"].items()))]
    body = [[f"`{group}`", *(f"{fmean(own[start]):+.2f}" for start in sorted(own))] for group, own in scores.items()]
    return [head, *body]


def tables(name: str, reference: str, rows: Sequence[Row]) -> dict[str, str]:
    """By marker. The docs show those that they have a marker for."""
    overall = [row for row in rows if row["kind"] == "all"]
    main = [["Controller", "Score", f"Less `{reference}`", "Accuracy", "Parameters", "By seed"]]
    for row in overall:
        size = f"{float(row['accuracy']):.1f}", f"{float(row['final_params']):,.0f}"
        seeds = row["by_seed"].replace(" ", ", ").replace(":", ": ") if row["seeds"] != "1" else ""
        main.append([f"`{row['group']}`", interval(row, "score"), interval(row, "difference"), *size, seeds])
    found = {name: main}
    for row in (row for row in overall if row.get("scratch_score")):
        controls = [[text, interval(row, column), interval(row, f"{column}_difference")] for column, text in CONTROLS]
        found[f"{name}_controls"] = [["Control", "Score", "Less growth"], *controls]
    if name == "zoo":
        found["zoo_starts"] = scores_by_start(rows)
    return {marker: markdown(lines) for marker, lines in found.items()}


def with_table(page: str, marker: str, table: str) -> str:
    return re.sub(rf"(?s)(<!-- {marker} -->\n).*?(<!-- end -->)", lambda found: found[1] + table + found[2], page)


def publish(name: str, study: Study, folder: Path) -> None:
    """The summary and each task's scores go into benchmarks/results/, and the tables between the docs' markers."""
    summary = ROOT / f"benchmarks/results/{name}.csv"
    folders = [folder / run for run in study.runs]
    with contextlib.redirect_stdout(io.StringIO()):
        compare_runs.main(
            compare_runs.Args(
                tuple(map(str, folders)), reference=study.reference, csv=summary, figure=folder / "comparison.png"
            )
        )
    lines = [["task", "kind", *study.runs]]
    for rows in zip(*map(read_rows, folders), strict=True):
        lines.append([rows[0]["task"], rows[0]["kind"], *(f"{float(row['score']):.2f}" for row in rows)])
    write_atomic(summary.with_stem(f"{name}_tasks"), "".join(",".join(line) + "\n" for line in lines))
    for marker, table in tables(name, study.reference, list(csv.DictReader(summary.read_text().splitlines()))).items():
        print(f"\n{marker}\n{table}")
        page = ROOT / "docs/results.md"
        write_atomic(page, with_table(page.read_text(), marker, table))
    for shipped, run in SHIPPED_PARAMS.get(name, {}).items():
        write_atomic(summary.parent / shipped / "params.json", (folder / run / "params.json").read_bytes())


def ship(name: str, folder: Path) -> None:
    for shipped, run in SHIPPED.get(name, {}).items():
        saved = load_checkpoint(folder / run)
        controller = {key: saved[key] for key in ("agent", "network", "features", "blueprints", "seed_set")}
        save_checkpoint(ROOT / f"pretrained/{shipped}.pt", controller)


def main(args: Args) -> None:
    known = studies(args)
    if unknown := set(args.studies) - known.keys():
        raise UserError(
            f"--studies: {min(unknown)!r} is not one of {', '.join(known)}. "
            "zoo_fashion needs --fashion-mnist, and zoo_cifar10 needs --cifar10"
        )
    chosen = {name: study for name, study in known.items() if name in (args.studies or known)}
    for name, study in chosen.items():
        for folder, words in commands(study, args.runs / name).items():
            if (folder / "finished").exists():
                continue
            print(f"python -m {shlex.join(words)}", flush=True)
            if not args.dry_run:
                if status := subprocess.run([sys.executable, "-m", *words]).returncode:
                    raise RunFailure(f"{folder} ended with status {status}")
                (folder / "finished").touch()
        if not args.dry_run:
            publish(name, study, args.runs / name)
            if args.ship:
                ship(name, args.runs / name)


if __name__ == "__main__":
    cli(Args, main)
