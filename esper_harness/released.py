"""The paths of earlier releases, which programs and pickled models still name. Esper itself uses none of them."""

import importlib
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import MappingProxyType, ModuleType
from typing import Any

__all__: list[str] = []

# A module that lay directly in the harness, and the one that has its released names now.
MOVED_MODULES = MappingProxyType(
    {
        "alerts": "runs.alerts",
        "builtin_tasks": "tasks.builtin",
        "checkpoint": "base.checkpoint",
        "class_folders": "tasks.data.class_folders",
        "cli": "runs.command_line",
        "data": "tasks.data.dataset",
        "env": "tasks",
        "episode_log": "episodes.episode_log",
        "errors": "base.errors",
        "evaluation": "runs.evaluation",
        "export": "own_loop.loading",
        "features": "growth.observe_blended",
        "files": "base.files",
        "flat_optimizer": "growth.flat_optimizer",
        "flops": "growth.flops",
        "folder": "runs.run_folder",
        "governor": "growth.governor",
        "grower": "own_loop.grower",
        "gym": "runs.gym",
        "help_page": "runs.help_page",
        "host_file": "tasks.host_file",
        "identity": "growth.identity_seeds",
        "machine": "base.machine",
        "metrics": "growth.metrics",
        "observation": "growth",
        "plots": "runs.plots",
        "policy": "episodes.policy",
        "pool": "episodes.pool",
        "prepare": "runs.prepare",
        "ranks": "base.ranks",
        "readers": "tasks.data.readers",
        "recording": "runs.recording",
        "run": "runs.run",
        "seed_training": "growth.seed_training",
        "settings": "tasks.settings",
        "shapes": "tasks.data.shapes",
        "slot_picking": "own_loop.slot_picking",
        "stats": "base.stats",
        "twins": "episodes.twins",
        "validating": "growth.validation_passes",
        "validation_sample": "own_loop.subsampling",
        "vector": "episodes.vector",
        "zoo": "tasks.zoo.families",
        "zoo_data": "tasks.zoo.problems",
        "zoo_hosts": "tasks.zoo.hosts",
    }
)
# A name that was the core's, and its module now.
LEFT_THE_CORE = MappingProxyType({"GrownModel": "growth.grown_model", "migrate_version_1": "growth.grown_model"})


def moved_module(old_name: str) -> ModuleType:
    return importlib.import_module(f"esper_harness.{MOVED_MODULES[old_name]}")


def from_the_core(name: str) -> Any:
    return getattr(importlib.import_module(f"esper_harness.{LEFT_THE_CORE[name]}"), name)


class OldPaths(MetaPathFinder, Loader):
    """Importing an old path gives the very module that has taken its place."""

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        package, _, name = fullname.rpartition(".")
        return ModuleSpec(fullname, self) if package == "esper_harness" and name in MOVED_MODULES else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = moved_module(module.__name__.rpartition(".")[2])
