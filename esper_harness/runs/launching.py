"""Run scripts with several seeds, side by side."""

import os
import re
import shlex
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from esper_core import UserError
from esper_harness.base.errors import RunFailure
from esper_harness.base.ranks import local_cores


def is_command(text: str) -> bool:
    """A script, and perhaps flags. The copy in a run folder, which `runs/one/*` names too, is none."""
    script = re.match(r"\S+\.py(?=\s|$)", text)
    return bool(script and not os.path.isdir(text) and not Path(script[0]).with_name("args.json").exists())


def run_all(commands: Sequence[str], seeds: Sequence[int], batch: Path) -> list[Path]:
    """One at a time on each core, into folders of `batch`. The first shows its progress."""
    jobs = {}
    for seed in dict.fromkeys(seeds):
        for number, (script, *flags) in enumerate(map(shlex.split, commands), 1):
            if not Path(script).is_file():
                raise UserError(f"there is no script {script}")
            if taken := {"--run-dir", "--resume"} & {word.partition("=")[0] for word in flags}:
                raise UserError(f"{script} cannot take {min(taken)} here, where each run gets a new folder")
            if len(seeds) > 1 and any(word.partition("=")[0] == "--seed" for word in flags):
                raise UserError(f"{script} has its own --seed, so it would run alike for each of --seeds")
            folder = batch / f"{number}_{Path(script).stem}__{seed}"
            jobs[folder] = [sys.executable, script, "--seed", str(seed), *flags, "--run-dir", str(folder)]
    at_once = max(1, min(len(jobs), local_cores()))
    sharing = os.environ | {"LOCAL_WORLD_SIZE": str(at_once)}  # so that their workers share the cores out
    failures: list[Exception] = []

    def run(folder: Path) -> None:
        if failures:
            return
        shown = None if folder == next(iter(jobs)) else subprocess.DEVNULL
        done = subprocess.run(jobs[folder], stdout=shown, stderr=shown and subprocess.PIPE, text=True, env=sharing)
        if done.returncode:
            kind = UserError if done.returncode == 2 else RunFailure
            failures.append(
                kind(f"{shlex.join(jobs[folder][1:])} ended with status {done.returncode}\n{done.stderr or ''}")
            )
        else:
            print(f"{done.stderr or ''}Finished {folder}", flush=True)

    with ThreadPoolExecutor(at_once) as pool:
        list(pool.map(run, jobs))
    if failures:
        raise failures[0]
    return list(jobs)
