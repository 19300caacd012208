"""Properties of the code itself."""

import ast
import graphlib
import importlib
import inspect
import tomllib
from dataclasses import is_dataclass
from pathlib import Path

import pytest
from helpers import ROOT

SCRIPTS = sorted(file.stem for file in ROOT.glob("*.py") if file.stem != "esper_core")
HARNESS = sorted(
    ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    for file in ROOT.glob("esper_harness/**/*.py")
)


def test_the_ppo_script_has_the_same_agent_as_the_harness():
    ours, theirs = map(importlib.import_module, ("ppo_lstm_factored", "esper_harness.controllers.agent"))
    assert theirs.MASKED_LOGIT == ours.MASKED_LOGIT
    for name in ("layer", "pick", "pool_slots", "Choice", "choose", "Output", "Agent"):
        assert inspect.getsource(getattr(theirs, name)) == inspect.getsource(getattr(ours, name))


NO_PUBLIC_WAY = {
    "averages": ("_version",),  # to see that a tensor was written to
    "anchoring": ("_forward_hooks", "_forward_pre_hooks", "_load_state_dict_pre_hooks"),  # to list a module's hooks
    "trainer_callback": ("_prepare_inputs", "_get_num_items_in_batch"),  # to call a loss as Trainer does
    "lightning_callback": ("_on_before_batch_transfer",),  # the module's hook, or the datamodule's
}


@pytest.mark.parametrize("name", ["esper_core", *SCRIPTS, *HARNESS])
def test_a_module_has_no_mutable_state_no_private_torch_and_imports_no_script(name):
    module = importlib.import_module(name)
    assert all(hasattr(module, public) for public in getattr(module, "__all__", ()))
    for key, value in vars(module).items():
        assert key.startswith("__") or not isinstance(value, list | dict | set), key
        if inspect.isclass(value) and is_dataclass(value):
            assert "__slots__" in vars(value), key
    for node in ast.walk(ast.parse(inspect.getsource(module))):
        assert not isinstance(node, ast.Global)
        if isinstance(node, ast.Attribute):
            allowed = ("_make", "_replace", "_exit", *NO_PUBLIC_WAY.get(name.rpartition(".")[2], ()))
            assert not node.attr.startswith("_") or node.attr.endswith("__") or node.attr in allowed
        if isinstance(node, ast.Import | ast.ImportFrom):
            for imported in (f"{getattr(node, 'module', '')}.{alias.name}".strip(".") for alias in node.names):
                assert "._" not in imported and imported.split(".")[0] not in SCRIPTS


FOLDERS = ["base", "growth", "controllers", "own_loop", "tasks", "episodes", "runs"]  # from the bottom up


def imports(file):
    """Every dotted name that the file imports, also inside functions."""
    names = set()
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert not node.level
            names |= {f"{node.module}.{alias.name}" for alias in node.names}
    return names


@pytest.mark.parametrize("folder", FOLDERS)
def test_a_folder_imports_only_from_those_below_it(folder):
    files = list(ROOT.glob(f"esper_harness/{folder}/**/*.py"))
    used = {name.split(".")[1] for file in files for name in imports(file) if name.startswith("esper_harness")}
    assert folder in used and used <= set(FOLDERS[: FOLDERS.index(folder) + 1])


def test_the_harness_is_those_folders_and_the_core_imports_none_of_it():
    assert {path.name for path in ROOT.glob("esper_harness/[a-z]*")} == {*FOLDERS, "grower.py", "identity.py"}
    assert not {name for name in imports(ROOT / "esper_core.py") if name.startswith("esper")}


def test_nothing_imports_in_a_circle():
    def modules_used_by(name):
        names = imports(Path(importlib.import_module(name).__file__))
        return {used if used in HARNESS else used.rpartition(".")[0] for used in names} & set(HARNESS)

    order = graphlib.TopologicalSorter({name: modules_used_by(name) for name in HARNESS}).static_order()
    assert sorted(order) == HARNESS


def test_the_wheel_lists_every_folder():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    packages = {name for name in HARNESS if hasattr(importlib.import_module(name), "__path__")}
    assert set(listed) == packages | {"esper_harness.pretrained"}


TEMPLATES = [*ROOT.glob("*_factored*.py"), ROOT / "heuristic_baseline.py", ROOT / "benchmarks/outside.py"]


@pytest.mark.parametrize("file", sorted([*TEMPLATES, *ROOT.glob("examples/*.py")]), ids=lambda file: file.name)
def test_a_file_that_users_copy_imports_only_public_names(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module in {"esper_core", *HARNESS} - {
            "esper_harness.episodes.stream"
        }:
            module = importlib.import_module(node.module)
            assert {alias.name for alias in node.names} <= {*module.__all__, "GrowerCallback", "LightningGrower"}


def test_the_pretrained_controllers_are_small():
    assert [file.stat().st_size < 1e6 for file in ROOT.glob("pretrained/*.pt")] == [True] * 5
