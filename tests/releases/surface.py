"""Describe the public names, parameters and flags, as `samples/*/surface.json` holds them for each release."""

import dataclasses
import enum
import importlib
import inspect
from pathlib import Path

from esper_harness.tasks.settings import flatten

ROOT = Path(importlib.import_module("esper_core").__file__).parent
# The methods and attributes that the released scripts, examples and docs use.
MEMBERS = {
    "AgentController": "act blueprint_table",
    "Environment": "backward loss update progress",
    "Episode": "validation_score",
    "Experiment": "check make_task make_prices idle_flags",
    "Grower": "act step end_epoch report detach mirror state_dict load_state_dict",
    "GrownModel": "forward measure params",
    "GrowthEnv": "reset step action_masks",
    "GrowthEnvs": "reset step",
    "Heuristic": "act decide",
    "Machine": "device autocast scaler compiled claim_process synchronize",
    "Normalizer": "moments update forward",
    "Obs": "apply",
    "Pool": "play sample_state",
    "Prices": "charge",
    "Recording": "check",
    "Run": "say progress advance log scalars events save profiling",
    "Spec": "sizes",
    "State": "done",
    "Task": "build_host batches validation loss optimizer train_step kind widened variant terms",
}


def parameters(function):
    """Each parameter as [name, whether it can be passed by position, whether it is required]."""
    found = inspect.signature(function).parameters.values()
    return [[p.name, p.kind != p.KEYWORD_ONLY, p.default is p.empty and "VAR" not in p.kind.name] for p in found]


def describe(name, value):
    if inspect.isclass(value) and issubclass(value, enum.Enum):
        return {"values": {member.name: member.value for member in value}}
    if isinstance(value, tuple):
        return {"values": dict(enumerate(value))}
    if name in ("BLUEPRINTS", "IDENTITY_BLUEPRINTS"):
        return {"values": {i: [key, b.kind, b.receptive_field] for i, (key, b) in enumerate(value.items())}}
    if inspect.isfunction(value):
        return {"calls": {"": parameters(value)}}
    if not inspect.isclass(value) or issubclass(value, Exception):
        return {}
    members = {member: getattr(value, member) for member in MEMBERS.get(name, "").split()}
    calls = {member: parameters(method) if callable(method) else [] for member, method in members.items()}
    about = {"calls": {"": parameters(value)} | calls}
    if dataclasses.is_dataclass(value) and not any(required for *_, required in parameters(value)):
        about["defaults"] = flatten(value())
    return about


def describe_path(path):
    module, _, name = path.rpartition(".")
    module = importlib.import_module(module)
    assert name in module.__all__, path
    return describe(name, getattr(module, name))


def surface():
    """To pin a release with."""
    files = [*ROOT.glob("*.py"), *ROOT.glob("esper_harness/**/__init__.py"), *ROOT.glob("esper_harness/**/gym.py")]
    names = [".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__") for file in sorted(files)]
    paths = [f"{name}.{public}" for name in names for public in importlib.import_module(name).__all__]
    return {path: describe_path(path) for path in paths}
