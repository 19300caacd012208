"""Programs written against a release keep working. `samples/` holds what each release offered, and what it did."""

import importlib
import inspect
import json
import pickle
import runpy
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from esper_harness.recording import read_recording
from helpers import SAMPLES, TINY, TINY_PPO, finish, rows, run, same, start, weights, words
from surface import describe_path

import esper_harness
import heuristic_baseline as baselines
import ppo_lstm_factored as ppo
from esper_harness import features, observation
from esper_harness.runs.command_line import as_typed

V1, V2, V3 = (SAMPLES / f"v{version}" for version in (1, 2, 3))
RELEASED_DEFAULTS = [as_typed(name, getattr(ppo.Args(), name)) for name in ppo.ENV_DEFAULTS["shapes"]]
RUN_ALL = """
import json, runpy, sys
import esper_harness.evaluation
esper_harness.evaluation.draw_timeline = lambda *arguments: None
for command in json.loads(sys.argv[1]):
    sys.argv = command
    runpy.run_path(command[0], run_name="__main__")
"""


def stored(file):
    return json.loads(file.read_text())


def run_in_one_process(commands):
    Path("all.py").write_text(
        f"import sys\nsys.path.append('examples')\nsys.argv[1:] = [{json.dumps(commands)!r}]{RUN_ALL}"
    )
    return finish(start("all.py"))


@pytest.mark.parametrize("release", [V1, V2, V3], ids=["v1", "v2", "v3"])
def test_every_released_name_parameter_flag_and_default_is_still_offered(release):
    for name, then in stored(release / "surface.json").items():
        now = json.loads(json.dumps(describe_path(name)))
        assert now.get("values") == then.get("values"), name
        assert now.get("defaults", {}).items() >= then.get("defaults", {}).items(), name
        for call, old in then.get("calls", {}).items():
            new = now["calls"][call]
            positional = [parameter for parameter, by_position, _ in old if by_position]
            assert [p for p, by_position, _ in new if by_position][: len(positional)] == positional, (name, call)
            assert {p for p, *_ in new} >= {p for p, *_ in old}, (name, call)
            assert {p for p, _, required in new if required} <= {p for p, _, required in old if required}, (name, call)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("path", stored(V2 / "modules.json"))
def test_a_released_module_path_gives_the_objects_that_are_public_today(path):
    module = importlib.import_module(path)
    assert getattr(esper_harness, path.rpartition(".")[2]) is module
    for name in (name for name in stored(V2 / "surface.json") if name.rpartition(".")[0] == path):
        name = name.rpartition(".")[2]
        value = getattr(module, name)
        assert name in module.__all__
        if inspect.isclass(value) or inspect.isfunction(value):
            assert value is getattr(sys.modules[value.__module__], name)


def test_models_that_the_second_release_pickled_whole_open_with_the_same_outputs():
    for name, saved in torch.load(V2 / "whole_models.pt", weights_only=False).items():
        model = saved["model"]
        assert torch.allclose(model(saved["x"]), saved["output"], atol=1e-5), name
        model.load_state_dict(saved["state_dict"])
        assert torch.allclose(pickle.loads(pickle.dumps(model))(saved["x"]), saved["output"], atol=1e-5), name


def test_a_copy_of_the_released_demo_runs(monkeypatch, capsys):
    zipfile.ZipFile(V2 / "demo.zip").extractall()
    Path("demo.py").write_text(Path("demo.py").read_text().replace("14, 512, 32", "14, 16, 32"))
    monkeypatch.setattr(sys, "argv", ["demo.py"])
    runpy.run_path("demo.py", run_name="__main__")
    assert capsys.readouterr().out.count("After 16 of 16 epochs") == 2 and Path("runs/demo.png").exists()


@pytest.fixture
def copies():
    zipfile.ZipFile(V1 / "programs.zip").extractall()


def test_a_copy_of_the_released_ppo_script_trains_with_workers_and_the_new_script_extends_its_run(copies):
    Path("ppo_lstm_factored.py").rename("mine.py")
    finish(start("mine.py", TINY, TINY_PPO, "--num-workers 2 --run-dir run --export model.pt2"))
    run(ppo, *RELEASED_DEFAULTS, TINY, TINY_PPO, "--run-dir today")
    assert [row["plan"] for row in rows("run")] == [row["plan"] for row in rows("today")]
    run(ppo, "--resume run --total-timesteps 48 --num-workers 0", tiny=False)
    assert ppo.load_checkpoint("run")["step"] == 48


def test_under_explicit_flags_the_second_releases_ppo_script_trains_as_todays_does():
    zipfile.ZipFile(V2 / "programs.zip").extract("ppo_lstm_factored.py")
    Path("ppo_lstm_factored.py").rename("released.py")
    finish(start("released.py", TINY, TINY_PPO, "--run-dir then"))
    run(ppo, *RELEASED_DEFAULTS, TINY, TINY_PPO, "--run-dir now --eval-every 1")
    assert same(weights("then"), weights("now")) and rows("then") == rows("now")


def test_copies_of_the_other_released_scripts_and_examples_run(copies):
    offline = "--recording teacher.gz --hidden-size 8 --batch-episodes 2 --total-timesteps 1"
    commands = [
        words("heuristic_baseline.py", TINY, "--run-dir a --record teacher.gz --record-episodes 4"),
        words("bc_factored.py", TINY, offline, "--run-dir b"),
        words("iql_factored.py", TINY, offline, "--run-dir c"),
        words("ppo_lstm_factored_ddp.py", TINY, TINY_PPO, "--run-dir d"),
        words("ppo_lstm_factored_ddp.py --resume d --total-timesteps 48 --ddp-timeout 9 --eval-sampled"),
        words("examples/custom_reward.py", TINY, TINY_PPO, "--run-dir e"),
        words("examples/custom_blueprint.py", TINY, "--total-timesteps 16 --init-from shapes --run-dir f"),
        words("compare_runs.py a b c d e f"),
        words("examples/own_loop.py"),
    ]
    if torch.__version__ < "2.14":  # the released DDP script itself calls torch in a newer way
        commands = [[word for word in command if word != "d"] for command in commands if "_ddp" not in command[0]]
    last = run_in_one_process(commands).splitlines()[-1]
    assert last.startswith("epoch 16") and "cnn." in last
    assert len({row["group"] for row in rows(".", "comparison.csv")}) == len(commands[-2]) - 1


@pytest.mark.parametrize("release", [V2, V3], ids=["v2", "v3"])
def test_copies_of_a_later_releases_scripts_and_examples_run(release):
    zipfile.ZipFile(release / "programs.zip").extractall()
    zoo = "--env-id zoo --host-kinds table/scratch --epochs 4 --num-envs 4 --num-workers 0 --eval-episodes 1 --no-cuda"
    zoo += " --eval-every 0"
    branching = "--hidden-size 16 --branches 2 --episodes 4 --exploration 3 --clone-states 20 --clone-steps 3"
    offline = "--recording teacher.gz --hidden-size 8 --batch-episodes 2 --total-timesteps 1"
    commands = [
        words("branching_factored.py", zoo, branching, "--run-dir a"),
        words("ppo_lstm_factored.py", zoo, TINY_PPO, "--init-from a --no-critic --reward-mode sparse --run-dir b"),
        words("ppo_lstm_factored_ddp.py", zoo, TINY_PPO, "--run-dir c"),
        words("heuristic_baseline.py", zoo, "--policy everywhere --run-dir d --record teacher.gz --record-episodes 4"),
        words("bc_factored.py", zoo, offline, "--run-dir e"),
        words("iql_factored.py", zoo, offline, "--run-dir f"),
        words("examples/custom_task.py", TINY, TINY_PPO, "--run-dir g"),
        words("examples/custom_score.py", TINY, TINY_PPO, "--run-dir h"),
        words("compare_runs.py a b c d e f"),
    ]
    run_in_one_process(commands)
    assert len({row["group"] for row in rows(".", "comparison.csv")}) == 6
    assert len(rows("g")) == len(rows("h")) == 2


@pytest.mark.parametrize(
    ("release", "name"), [(V1, "shapes"), (V1, "fashion-mnist"), (V2, "general"), (V2, "zoo-clone"), (V3, "general")]
)
def test_a_released_controller_acts_as_it_did(release, name):
    episodes = read_recording(release / f"actions_{name}.jsonl.gz")
    checkpoint = (
        V2 / "general.pt" if (release, name) == (V2, "general") else name
    )  # another controller has that name now
    for episode in episodes:
        controller, memory = ppo.load_controller(checkpoint), None
        for state, action in zip(episode.states, episode.actions, strict=False):
            chosen, memory = controller.act([state], memory)
            assert chosen == [action]
    assert sum(len(set(episode.actions)) > 1 for episode in episodes) > 1


@pytest.mark.parametrize(
    ("release", "name", "observe"),
    [(V1, "shapes", features.observe), (V2, "general", observation.observe), (V3, "general", observation.observe)],
)
def test_a_released_observation_is_frozen(release, name, observe):
    seen = observe(read_recording(release / f"actions_{name}.jsonl.gz")[0].states[5])
    scalars, slots, options = stored(release / "observation.json")
    for now, then in zip([seen.scalars, *seen.slots, *seen.options[0]], [scalars, *slots, *options], strict=True):
        assert list(now) == list(then) and now == pytest.approx(then)


@pytest.mark.parametrize(
    ("flags", "expected"),
    (stored(V1 / "scores.json") | stored(V3 / "scores.json")).items(),  # V2's are of version 1 of the zoo
    ids=["sgd", "adamw", "text", "zoo"],
)
def test_the_released_environments_give_the_scores_that_they_gave(flags, expected, whole_shapes):
    Path("a.txt").write_text("to be or not to be, that is the question. " * 200)
    run(baselines, flags, "--no-cuda --eval-every 0 --run-dir run", tiny=False)
    # Another processor's rounding may move a few samples across a class boundary.
    tolerances = {"accuracy": 0.5, "twin_accuracy": 0.5, "score": 0.5, "validation_score": 1.0}
    for now, then in zip(rows("run"), expected, strict=True):
        for column, value in then.items():
            assert float(now[column]) == pytest.approx(value, abs=tolerances.get(column, 2e-3)), column
