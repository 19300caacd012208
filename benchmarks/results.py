"""Run the studies behind docs/results.md, and print their tables. Run it again to continue after an interruption.

python benchmarks/results.py --studies stream
python benchmarks/results.py --studies headline --fashion-mnist fashion_folder
"""

import shlex
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

import compare_runs
from esper_harness.base import RunFailure, load_checkpoint
from esper_harness.base.checkpoint import save_checkpoint
from esper_harness.runs import cli

ROOT = Path(__file__).resolve().parents[1]
STORED = ROOT / "benchmarks/results"
PPO = "ppo_lstm_factored"
BASELINE = "heuristic_baseline"
SLOW_PPO = "--learning-rate 2e-3 --num-minibatches 2 --update-epochs 6 --clip-coef 0.4 --ent-coef 0.04"


@dataclass(slots=True)
class Args:
    __doc__ = __doc__

    studies: tuple[Literal["stream", "headline", "zoo"], ...] = ("stream", "headline", "zoo")
    """which to run; each one's table goes into benchmarks/results/"""
    fashion_mnist: Path | None = None
    """the folder of IDX files; headline downloads them without it"""
    runs: Path = Path("runs/results")
    """where the run folders go"""
    ship: bool = False
    """also replace the controllers in pretrained/ with those that these studies trained"""


class Study(NamedTuple):
    flags: str  # of every run
    reference: str
    runs: dict[str, str]  # "name" or "name/seed" -> script and flags
    ships: str | None = None  # the pretrained controller that its run ppo/1 is


def stream_study() -> Study:
    runs = {f"ppo/{seed}": PPO for seed in range(1, 6)}
    runs["heuristic"] = BASELINE
    runs["plan"] = f"{BASELINE} --policy schedule"
    runs["random"] = f"{BASELINE} --policy random"
    return Study("--env-id stream --eval-episodes 2048", "heuristic", runs, "stream")


def headline_study(args: Args) -> Study:
    first_ppo = shlex.quote(str(args.runs / "headline/ppo/1"))
    runs = {f"ppo/{seed}": f"{PPO} {SLOW_PPO}" + " --controls" * (seed == 1) for seed in (1, 2, 3)}
    runs |= {name: f"{BASELINE} --policy {name} --tune-episodes 1920" for name in ("lookup", "heuristic", "schedule")}
    runs["ppo_commonest_plan"] = f"{BASELINE} --policy schedule --plan-from {first_ppo}"
    runs["heuristic_untuned"] = BASELINE
    runs["random"] = f"{BASELINE} --policy random"
    data = f"--data {shlex.quote(str(args.fashion_mnist))}" if args.fashion_mnist else ""
    return Study(f"--env-id fashion-mnist {data} --eval-episodes 300", "lookup", runs, "fashion-mnist")


def zoo_study() -> Study:
    """Of controllers that are already trained."""
    stored = shlex.quote(str(STORED))
    runs = {name: f"{PPO} --eval-only {name}" for name in ("general", "zoo-clone")}
    runs |= {name: f"{PPO} --eval-only {stored}/{name}.pt" for name in ("branching-1", "branching-2")}
    for policy in ("lookup", "heuristic"):
        runs[policy] = f"{BASELINE} --policy {policy} --params-from {stored}/tuned_zoo_{policy}"
        runs[f"{policy}-3400"] = f"{BASELINE} --policy {policy} --params-from {stored}/tuned_zoo_3400_{policy}"
    runs["everywhere"] = f"{BASELINE} --policy everywhere --blueprint identity.bypass_low_rank --at-once"
    return Study("--env-id zoo --eval-every 0 --num-envs 60 --eval-episodes 300", "general", runs)


def studies(args: Args) -> dict[str, Study]:
    return {"stream": stream_study(), "headline": headline_study(args), "zoo": zoo_study()}


def commands(study: Study, folder: Path) -> dict[Path, list[str]]:
    """By run folder. The evaluation tasks were used for no choice."""
    found = {}
    for run, words in study.runs.items():
        name, _, seed = run.partition("/")
        flags = shlex.split(f"{words} {study.flags} --eval-seed 9091 --exp-name {name} --seed {seed or 1}")
        found[folder / run] = [*flags, "--resume", "auto", "--run-dir", str(folder / run)]
    return found


def main(args: Args) -> None:
    for name in args.studies:
        study = studies(args)[name]
        runs = commands(study, args.runs / name)
        for folder, words in runs.items():
            if not (folder / "finished").exists():
                print(f"python -m {shlex.join(words)}", flush=True)
                if status := subprocess.run([sys.executable, "-m", *words]).returncode:
                    raise RunFailure(f"{folder} ended with status {status}")
                (folder / "finished").touch()
        folders = tuple(map(str, runs))
        table = STORED / f"{name}.csv"
        figure = args.runs / name / "comparison.png"
        compare_runs.main(compare_runs.Args(folders, reference=study.reference, csv=table, figure=figure))
        if args.ship and study.ships:
            saved = load_checkpoint(args.runs / name / "ppo/1")
            controller = {key: saved[key] for key in ("agent", "network", "features", "blueprints", "seed_set")}
            save_checkpoint(ROOT / f"pretrained/{study.ships}.pt", controller)


if __name__ == "__main__":
    cli(Args, main)
