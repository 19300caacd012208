"""Properties of the code itself."""

import ast
import importlib
import inspect
from dataclasses import is_dataclass

import pytest
from helpers import ROOT

SCRIPTS = sorted(file.stem for file in ROOT.glob("*.py") if file.stem != "esper_core")
HARNESS = sorted(
    ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    for file in ROOT.glob("esper_harness/**/*.py")
)


@pytest.mark.parametrize("script", ["bc_factored", "branching_factored", "iql_factored"])
def test_each_learner_has_the_same_agent(script):
    ours, theirs = importlib.import_module("ppo_lstm_factored"), importlib.import_module(script)
    assert theirs.MASKED_LOGIT == ours.MASKED_LOGIT
    for name in ("layer", "pick", "pool_slots", "Output", "Agent"):
        assert inspect.getsource(getattr(theirs, name)) == inspect.getsource(getattr(ours, name))


@pytest.mark.parametrize("name", ["esper_core", *SCRIPTS, *HARNESS])
def test_a_module_has_no_mutable_state_no_private_torch_and_imports_one_way(name):
    module = importlib.import_module(name)
    assert all(hasattr(module, public) for public in module.__all__)
    for key, value in vars(module).items():
        assert key.startswith("__") or not isinstance(value, list | dict | set), key
        if inspect.isclass(value) and is_dataclass(value):
            assert "__slots__" in vars(value), key
    for node in ast.walk(ast.parse(inspect.getsource(module))):
        assert not isinstance(node, ast.Global)
        if isinstance(node, ast.Attribute):
            assert (
                not node.attr.startswith("_") or node.attr.endswith("__") or node.attr in ("_make", "_replace", "_exit")
            )
        if isinstance(node, ast.Import | ast.ImportFrom):
            for imported in (f"{getattr(node, 'module', '')}.{alias.name}".strip(".") for alias in node.names):
                assert "._" not in imported and imported.split(".")[0] not in SCRIPTS
                assert name != "esper_core" or not imported.startswith("esper")


TEMPLATES = [*ROOT.glob("*_factored*.py"), ROOT / "heuristic_baseline.py", ROOT / "benchmarks/outside.py"]


@pytest.mark.parametrize("file", sorted([*TEMPLATES, *ROOT.glob("examples/*.py")]), ids=lambda file: file.name)
def test_a_file_that_users_copy_imports_only_public_names(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module in ("esper_core", *SCRIPTS, *HARNESS):
            assert {alias.name for alias in node.names} <= set(importlib.import_module(node.module).__all__)


def test_the_pretrained_controllers_are_small():
    assert [file.stat().st_size < 1e6 for file in ROOT.glob("pretrained/*.pt")] == [True] * 4
