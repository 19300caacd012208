"""The run folder: finding it, locking it, and the settings that it keeps."""

import json
import platform
import sys
import time
from contextlib import AbstractContextManager, ExitStack
from importlib import metadata
from pathlib import Path
from typing import Any

import filelock

import esper_core
from esper_core import UserError
from esper_harness.base.checkpoint import read_json
from esper_harness.base.files import digest, write_atomic
from esper_harness.base.old_files import RETIRED_FLAGS, upgrade_run_record
from esper_harness.tasks.host_file import host_file
from esper_harness.tasks.settings import Alerts, Evaluation, Experiment, flag, flatten

FOLDER_VERSION = 4
HARNESS = Path(__file__).parents[1]
PACKAGES = ("torch", "torchvision", "numpy", "tyro", "tensorboard")
# The shared flags that say where and how a run is carried out, and not what it finds.
INCIDENTAL = (
    *("run_dir", "resume", "export", "num_workers", "profile", "record", "record_episodes", "eval_every"),
    *("max_data_gb", "controls", "checkpoint_seeds", *flatten(Alerts())),
)
# A resumed run may also change these.
FREE = (*flatten(Evaluation()), "exp_name", "compile", "compile_backend", "cuda", "torch_deterministic")
RESULTS = ("eval.csv", "timelines.json", "timeline.png")


def read_record(folder: Path) -> dict[str, Any]:
    file = folder / "args.json"
    if not file.is_file():
        raise UserError(f"{folder} is not a run folder: it has no args.json")
    record = read_json(file, FOLDER_VERSION)
    if not all(isinstance(record.get(key), dict) for key in ("args", "environment")):
        raise UserError(f"{file} is damaged: it needs args and an environment")
    return upgrade_run_record(record, INCIDENTAL)


def resumed_folder(args: Experiment) -> Path | None:
    if args.resume == "auto":
        return args.run_dir if args.run_dir and (args.run_dir / "args.json").exists() else None
    return None if args.resume is None else Path(args.resume)


def resumed_checkpoint(args: Experiment) -> Path | None:
    folder = resumed_folder(args)
    return folder / "checkpoint.pt" if folder and (folder / "checkpoint.pt").exists() else None


def settings_of(args: Experiment) -> dict[str, Any]:
    """The flags, with inputs named so that the run can be resumed from another directory."""
    settings = flatten(args)
    settings["compute_rent"] = args.make_prices().compute_rent
    settings["data"] = args.data and str(args.data.resolve())
    settings["host"] = args.host and f"{host_file(args.host)}:{args.host.rpartition(':')[2]}"
    if settings.get("record"):
        settings["record"] = str(Path(settings["record"]).resolve())
    for name in settings.keys() & args.input_flags:
        settings[name] = [str(Path(file).resolve()) for file in settings[name]]
    return settings


def check_resumable(args: Experiment) -> None:
    folder = resumed_folder(args)
    if folder is None:
        return
    record = read_record(folder)
    settings = settings_of(args)
    saved = record["args"]
    free = (*record["incidental"], *args.incidental_flags, *FREE, *args.free_flags)
    if foreign := [name for name in saved.keys() - settings.keys() if name not in (*free, *RETIRED_FLAGS)]:
        raise UserError(f"--resume: {folder} was made by another script, which has {flag(min(foreign))}")
    for name in saved.keys() & settings.keys():
        old = saved[name]
        new = settings[name]
        if new != old and name not in free and not (name in args.budget_flags and new > old):
            how = "only be raised" if name in args.budget_flags else "not change"
            raise UserError(f"{flag(name)} can {how} in a resumed run: {folder} has {old}, and you passed {new}")


def claim_folder(args: Experiment, script: Path, env_id: str) -> tuple[Path, AbstractContextManager[Any]]:
    """The folder, and a lock that lasts until its context ends or the process dies."""
    folder = resumed_folder(args) or args.run_dir
    if folder is None:
        stamp = int(time.time())
        while True:
            folder = Path("runs") / f"{env_id}__{args.exp_name or script.stem}__{args.seed}__{stamp}"
            try:
                folder.mkdir(parents=True)
                break
            except FileExistsError:
                stamp += 1
    folder.mkdir(parents=True, exist_ok=True)
    lock = ExitStack()
    try:
        lock.enter_context(filelock.FileLock(folder / ".lock", blocking=False))
    except filelock.Timeout:
        raise UserError(f"{folder} is in use by another running job") from None
    except PermissionError:
        raise
    except (OSError, NotImplementedError) as error:  # some network file systems have no locks
        print(f"warning: cannot lock {folder} ({error}); keep other jobs out of it", file=sys.stderr)
    if args.resume is None and any((folder / name).exists() for name in ("args.json", "checkpoint.pt", "eval.csv")):
        lock.close()
        raise UserError(f"--run-dir: {folder} already holds a run. Add --resume auto to continue it, or pick another")
    for partial in folder.glob(".*.partial"):  # left by a job that was killed in the middle of a write
        partial.unlink()
    return folder, lock


def write_record(folder: Path, args: Experiment, script: Path, environment: dict[str, Any], code: Path | None) -> None:
    settings = settings_of(args)
    harness = digest(*(file.read_bytes() for file in sorted(HARNESS.rglob("*.py"))))[:8]
    inputs = [file for name in args.input_flags for file in settings.get(name, ())]
    recordings = {file: digest(Path(file).read_bytes()) for file in inputs}
    incidental = sorted({*INCIDENTAL, *args.incidental_flags})
    if (folder / "args.json").exists():
        saved = read_record(folder)
        if not (began_with := saved.get("harness", "an earlier release")).endswith(harness):
            began_with += f" and then {harness}"
        harness = began_with
        if changed := [file for file, old in saved.get("recordings", {}).items() if recordings.get(file) != old]:
            raise UserError(f"--resume: the recording {changed[0]} is not what it was when {folder} began")
        kept = folder / "environment.py"
        if code and not code.is_relative_to(HARNESS) and kept.exists() and kept.read_bytes() != code.read_bytes():
            raise UserError(f"--resume: {code} is not what it was when {folder} began; {kept} is")
        if saved["script"] != script.stem:
            print(f"warning: {saved['script']}.py began {folder}, and {script.name} continues it", file=sys.stderr)
        if (began_on := saved["environment"].pop("zoo_version", None)) != (today := environment.get("zoo_version")):
            began_on = str(began_on).partition(" ")[0]
            environment = environment | {"zoo_version": f"{began_on} and then {today}"}
            warning = f"{folder} began on version {began_on} of the zoo, and goes on on version {today}"
            print(f"warning: {warning}. Its scores pair with those of neither", file=sys.stderr)
        if changed := [name for name, value in saved["environment"].items() if environment.get(name) != value]:
            raise UserError(f"--resume: the environment's {changed[0]} is not what it was when {folder} began")
        if any(settings.get(name, old) != old for name, old in saved["args"].items() if name not in incidental):
            for file in filter(Path.exists, (folder / name for name in RESULTS)):  # they belong to the old settings
                file.replace(file.with_stem(f"previous_{file.stem}"))
    record = {
        "format_version": FOLDER_VERSION,
        "script": script.stem,
        "harness": harness,
        "args": settings,
        "incidental": incidental,
        "recordings": recordings,
        "environment": environment,
        "versions": {"python": platform.python_version()} | {name: metadata.version(name) for name in PACKAGES},
    }
    write_atomic(folder / "args.json", json.dumps(record, indent=1))
    for name, source in {
        script.name: script,
        "esper_core.py": Path(esper_core.__file__),
        "environment.py": code,
    }.items():
        if source and source.is_file() and not (folder / name).exists():
            write_atomic(folder / name, source.read_bytes())
