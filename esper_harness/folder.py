"""The run folder: finding it, locking it, and the settings that it keeps."""

import fcntl
import json
import platform
import sys
import time
from importlib import metadata
from pathlib import Path
from typing import Any, BinaryIO

import esper_core
from esper_core import UserError
from esper_harness.checkpoint import read_json
from esper_harness.files import digest, write_atomic
from esper_harness.hosts import host_file
from esper_harness.presets import environment_name
from esper_harness.settings import Alerts, Evaluation, Experiment, flag, flatten

__all__ = ["read_record", "resumed_folder"]

FOLDER_VERSION = 1
PACKAGES = ("torch", "torchvision", "numpy", "tyro", "tensorboard")
# Flags that say where and how a run is carried out, and not what it finds.
INCIDENTAL = (
    *("run_dir", "resume", "export", "num_workers", "profile", "record", "record_episodes", "max_data_gb", "controls"),
    *("ddp_timeout", "checkpoint_lstm", "checkpoint_seeds", *flatten(Alerts())),
)
# A resumed run may also change these.
RESUMABLE = (
    *(*INCIDENTAL, *flatten(Evaluation()), "eval_sampled", "exp_name", "max_skipped_updates"),
    *("compile", "compile_backend", "cuda", "torch_deterministic"),
)
BUDGETS = ("total_timesteps", "tune_episodes")
RESULTS = ("eval.csv", "timelines.json", "timeline.png")


def read_record(folder: Path) -> dict[str, Any]:
    file = folder / "args.json"
    if not file.is_file():
        raise UserError(f"{folder} is not a run folder: it has no args.json")
    return read_json(file, FOLDER_VERSION)


def resumed_folder(args: Experiment) -> Path | None:
    if args.resume == "auto":
        return args.run_dir if args.run_dir and (args.run_dir / "args.json").exists() else None
    return None if args.resume is None else Path(args.resume)


def settings_of(args: Experiment) -> dict[str, Any]:
    """The flags, with inputs named so that the run can be resumed from another directory."""
    settings = flatten(args)
    settings["data"] = args.data and str(args.data.resolve())
    settings["host"] = args.host and f"{host_file(args.host)}:{args.host.rpartition(':')[2]}"
    if settings.get("record"):
        settings["record"] = str(Path(settings["record"]).resolve())
    if "recording" in settings:
        settings["recording"] = [str(Path(file).resolve()) for file in settings["recording"]]
    return settings


def check_resumable(args: Experiment) -> None:
    folder = resumed_folder(args)
    if folder is None:
        return
    saved, settings = read_record(folder)["args"], settings_of(args)
    if foreign := [name for name in saved.keys() - settings.keys() if name not in RESUMABLE]:
        raise UserError(f"--resume: {folder} was made by another script, which has {flag(min(foreign))}")
    for name in saved.keys() & settings.keys():
        old, new = saved[name], settings[name]
        if new != old and name not in RESUMABLE and not (name in BUDGETS and new > old):
            how = "only be raised" if name in BUDGETS else "not change"
            raise UserError(f"{flag(name)} can {how} in a resumed run: {folder} has {old}, and you passed {new}")


def claim_folder(args: Experiment, script: Path) -> tuple[Path, BinaryIO]:
    """The folder, and an open file whose lock lasts until it is closed or the process dies."""
    folder = resumed_folder(args) or args.run_dir
    if folder is None:
        stamp = int(time.time())
        while True:
            folder = Path("runs") / f"{environment_name(args)}__{args.exp_name or script.stem}__{args.seed}__{stamp}"
            try:
                folder.mkdir(parents=True)
                break
            except FileExistsError:
                stamp += 1
    folder.mkdir(parents=True, exist_ok=True)
    lock = (folder / ".lock").open("ab")
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        lock.close()
        raise UserError(f"{folder} is in use by another running job") from None
    except OSError as error:  # some network file systems have no locks
        print(f"warning: cannot lock {folder} ({error.strerror}); keep other jobs out of it", file=sys.stderr)
    if args.resume is None and any((folder / name).exists() for name in ("args.json", "checkpoint.pt", "eval.csv")):
        lock.close()
        raise UserError(f"--run-dir: {folder} already holds a run. Add --resume auto to continue it, or pick another")
    for partial in folder.glob(".*.partial"):  # left by a job that was killed in the middle of a write
        partial.unlink()
    return folder, lock


def write_record(folder: Path, args: Experiment, script: Path, environment: dict[str, Any]) -> None:
    settings = settings_of(args)
    recordings = {file: digest(Path(file).read_bytes()) for file in settings.get("recording", ())}
    if (folder / "args.json").exists():
        saved = read_record(folder)
        if changed := [file for file, old in saved.get("recordings", {}).items() if recordings.get(file) != old]:
            raise UserError(f"--resume: the recording {changed[0]} is not what it was when {folder} began")
        if saved["script"] != script.stem:
            print(f"warning: {saved['script']}.py began {folder}, and {script.name} continues it", file=sys.stderr)
        if changed := [name for name, value in saved["environment"].items() if environment.get(name) != value]:
            raise UserError(f"--resume: the environment's {changed[0]} is not what it was when {folder} began")
        if any(settings.get(name, old) != old for name, old in saved["args"].items() if name not in INCIDENTAL):
            for file in filter(Path.exists, (folder / name for name in RESULTS)):  # they belong to the old settings
                file.replace(file.with_stem(f"previous_{file.stem}"))
    record = {
        "format_version": FOLDER_VERSION,
        "script": script.stem,
        "args": settings,
        "recordings": recordings,
        "environment": environment,
        "versions": {"python": platform.python_version()} | {name: metadata.version(name) for name in PACKAGES},
    }
    write_atomic(folder / "args.json", json.dumps(record, indent=1))
    for source in (script, Path(esper_core.__file__)):
        if source.is_file() and not (folder / source.name).exists():
            write_atomic(folder / source.name, source.read_bytes())
