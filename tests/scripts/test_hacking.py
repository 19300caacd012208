"""The ways to use Esper from one's own code."""

import json
import re
import runpy
import shutil
import subprocess
import sys
import sysconfig
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env
from helpers import (
    ROOT,
    TINY,
    TINY_PPO,
    Garden,
    curve,
    environment,
    events,
    finish,
    parse,
    planting,
    rows,
    run,
    start,
    words,
)

import compare_runs
import ppo_lstm_factored as ppo
from esper_core import BLUEPRINTS, Branch, Rules, UserError
from esper_harness.base.checkpoint import load_checkpoint
from esper_harness.growth import IDENTITY_BLUEPRINTS, observe, seed_sets
from esper_harness.growth.features import Features
from esper_harness.growth.identity_seeds import IDENTITY_RULES
from esper_harness.runs.gym import GrowthEnv
from esper_harness.runs.run_folder import read_record
from esper_harness.tasks.data.shapes import draw_shapes
from esper_harness.tasks.settings import Experiment

CHANGES = """
from esper_core import Blueprint
from esper_harness.growth.observe_blended import observe as usual_observe

class Swish(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.slope = nn.Parameter(torch.ones(width, 1, 1))

    def forward(self, x):
        return x * (self.slope * x).sigmoid()

BLUEPRINTS = {"cnn.swish": Blueprint(Swish, "linear")}

def observe(state):
    features = usual_observe(state)
    features.scalars["odd_epoch"] = state.epoch % 2
    return features

def steps(before, action, after):
    return {"steps": 1.0}

"""


def test_a_copy_of_the_script_changes_reward_observation_blueprints_and_network_with_two_workers():
    source = (ROOT / "ppo_lstm_factored.py").read_text().replace("MASKED_LOGIT = ", CHANGES + "MASKED_LOGIT = ")
    Path("mine.py").write_text(
        source.replace("nn.LayerNorm(width)", "nn.RMSNorm(width)").replace(
            "observe, blueprints, reward", "observe, BLUEPRINTS, steps"
        )
    )
    finish(start("mine.py", TINY, TINY_PPO, "--num-workers 2 --run-dir run"))
    saved = load_checkpoint("run")
    assert saved["blueprints"] == ["cnn.swish"] and saved["features"][0][-1] == "odd_epoch"
    assert "norm.bias" not in saved["agent"]
    assert curve("run", "reward/steps") == [4, 4] and sum(curve("run", "growth/germinations/cnn.swish")) > 0
    assert "Swish" in Path("run/mine.py").read_text()


def edit_as_the_manual_says(file, diff):
    source = Path(file).read_text()
    for change in diff.split("@@\n"):
        old, new = ("".join(line[1:] for line in change.splitlines(True) if line[0] in sign) for sign in ("- ", "+ "))
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    Path(file).write_text(source)


def test_the_manuals_walk_edits_copies_and_compares_them_with_the_original(capsys):
    walk = (ROOT / "docs/hacking.md").read_text().split("\n## ")[1]
    copying, running = (block.splitlines() for block in re.findall(r"```sh\n(.*?)```", walk, re.DOTALL))
    shutil.copy(ROOT / "ppo_lstm_factored.py", ".")
    for _, original, copy in map(str.split, copying):
        shutil.copy(ROOT / original, copy)
    for file, diff in re.findall(r"```diff\n# (\S+)\n(.*?)```", walk, re.DOTALL):
        edit_as_the_manual_says(file, diff)
    small = " --epochs 4 --num-envs 8 --total-timesteps 32 --eval-episodes 8 --eval-every 0 --no-cuda"
    compare_runs.main(compare_runs.Args(tuple(script + small for script in running[0].split()[2:6]), (1,), "ppo_lstm"))

    folders = {read_record(file.parent)["script"]: file.parent for file in Path("runs").glob("*/*/args.json")}
    agents = {script: load_checkpoint(folder)["agent"] for script, folder in folders.items()}
    assert agents["gru"]["lstm.0.weight_ih"].shape == (3 * 64, 64) and len(agents["reset"]["op_head.bias"]) == 5
    assert "accuracy" not in load_checkpoint(folders["blind"])["features"][0]
    printed = capsys.readouterr().out
    assert "+ x = cell(x, h)" in printed and "in environment.py:" in printed
    assert {row["group"] for row in rows(".", "comparison.csv") if row["verdict"]} == {"blind", "gru", "reset"}
    assert events(next(Path("runs").glob("*/comparison"))).Tags()["images"] == ["comparison"]


def example(name, monkeypatch, *flags):
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setattr(sys, "argv", [name, *words(*flags)])
    runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")


def test_the_own_loop_example_grows_with_four_added_lines(monkeypatch, capsys):
    example("own_loop.py", monkeypatch)
    last = capsys.readouterr().out.splitlines()[-1]
    assert last.startswith("epoch 16") and "identity." in last
    source = (ROOT / "examples/own_loop.py").read_text().splitlines()
    assert sum("grower" in line.lower() for line in source) == 4


def test_the_shifting_example_plants_after_a_shift_and_not_before(monkeypatch):
    own = runpy.run_path(str(ROOT / "examples/shifting_data.py"))
    images, labels = map(torch.from_numpy, draw_shapes(2000, 14, 0))
    data = images.permute(0, 3, 1, 2) / 128 - 0.6, labels
    shifting = own["Shifting"](data, 0)
    shifting.kind, shifting.labels, shifting.shift = "as it was", torch.arange(10), lambda chance: None
    rents = []
    for _, _, state in own["live"](own["pretrained_cnn"](*data), shifting, "stream"):
        rents.append(state.step_flops)
        shifting.labels = torch.arange(10).roll(int(state.epoch >= 6))
    assert max(rents[7:]) > max(rents[:6]) and state.rollbacks == 0


def test_the_blueprint_example_extends_a_pretrained_controller(monkeypatch):
    example("custom_blueprint.py", monkeypatch, TINY, "--total-timesteps 16 --init-from shapes --run-dir run")
    assert load_checkpoint("run")["blueprints"] == [*load_checkpoint("shapes")["blueprints"], "cnn.dilated"]


def test_the_identity_seed_example_keeps_the_zoos_rules_and_observation(brief_zoo, monkeypatch):
    flags = "--env-id zoo --init-from general --epochs 4 --num-envs 4 --total-timesteps 16 --num-workers 0 --no-cuda"
    example("custom_identity_seed.py", monkeypatch, flags, "--eval-episodes 0 --eval-every 0 --run-dir run")
    saved, general = load_checkpoint("run"), load_checkpoint("general")
    assert set(saved["blueprints"]) == {*general["blueprints"], "identity.gated", "identity.gated_onward"}
    assert saved["features"] == general["features"]
    assert read_record(Path("run"))["environment"]["rules"] == asdict(IDENTITY_RULES)
    assert ppo.load_controller("run").blueprint_table.keys() == set(general["blueprints"])


@pytest.mark.parametrize("name", ["identity.gated", "cnn.gated"])
def test_a_seed_of_ones_own_starts_as_the_identity_and_learns_whatever_its_name(name):
    own = runpy.run_path(str(ROOT / "examples/custom_identity_seed.py"))
    garden = Garden(blueprints={**IDENTITY_BLUEPRINTS, name: Branch(own["gated"], own["fits"], "linear")})
    assert garden.grower.state.seed_set == "identity"
    before = garden.host.eval()(garden.x)
    garden.grower.act(planting(garden.grower.state, 0, name))
    assert torch.equal(garden.host(garden.x), before)
    garden.grower.step(garden.backward())
    garden.optimizer.step()
    assert garden.model.slots[0].seed.out.weight.any()


def test_a_table_with_both_kinds_of_seed_has_the_blended_seeds_rules_and_observation():
    env = environment(blueprints={**IDENTITY_BLUEPRINTS, "cnn.norm": BLUEPRINTS["cnn.norm"]})
    assert env.setup.rules == Rules() and "time_left" in observe(env.reset(0)).scalars


def test_a_set_of_seeds_is_added_in_one_place_and_its_controller_brings_it_along(monkeypatch):
    def few_features(state):
        return Features({"epoch": state.epoch}, [{"x": 0.0}] * len(state.slots), [[{"x": 0.0}]] * len(state.slots))

    table = {"mine.mlp": IDENTITY_BLUEPRINTS["identity.mlp"]}
    mine = replace(IDENTITY_BLUEPRINTS, name="mine", blueprints=table, observe=few_features, most_slots=1)
    with pytest.raises(UserError, match="no set of seeds 'mine'"):
        Garden(blueprints=mine)
    monkeypatch.setattr(seed_sets, "SEED_SETS", seed_sets.SEED_SETS | {"mine": mine})
    ppo.main(parse(ppo.Args, words(TINY, TINY_PPO, "--run-dir run")), mine)
    grower = Garden(controller="run", slots=()).grower
    assert (grower.state.seed_set, len(grower.state.slots)) == ("mine", 1) and grower.decide() in grower.state.legal


def test_the_reward_example_logs_its_components(monkeypatch):
    example("custom_reward.py", monkeypatch, TINY, TINY_PPO, "--run-dir run")
    assert curve("run", "reward/planting") == pytest.approx([-0.1 * n for n in curve("run", "growth/germinations")])
    assert "reward/rent" not in events("run").Tags()["scalars"]
    assert read_record(Path("run"))["script"] == "custom_reward" and Path("run/custom_reward.py").exists()
    with pytest.raises(SystemExit, match="2"):
        example("custom_reward.py", monkeypatch, TINY, TINY_PPO, "--reward-mode loss")


def test_the_task_example_is_a_regression_on_identity_seeds_and_a_grower_takes_its_controllers_table(
    monkeypatch, capsys
):
    example("custom_task.py", monkeypatch, TINY, TINY_PPO, "--noise 0.2 --run-dir run --export model.pt2")
    printed = capsys.readouterr()
    assert "score = 100 x R squared" in printed.out
    assert read_record(Path("run"))["environment"]["task.noise"] == 0.2
    assert torch.export.load("model.pt2").module()(torch.zeros(5, 4)).shape == (5, 1)
    grower = Garden(controller=ppo.load_controller("run")).grower
    assert [blueprint.name for blueprint in grower.state.blueprints] == list(IDENTITY_BLUEPRINTS)


def test_the_score_example_charges_for_inference(monkeypatch):
    flags = "--eval-only fashion-mnist --rent 0 --inference-rent 3 --run-dir run --host"
    example("custom_score.py", monkeypatch, TINY, flags, Path(f"{ROOT}/examples/custom_host.py:build"))
    host_flops, row = 2 * (49 * 4 * 12 + 49 * 12 * 12 + 9 * 12 * 24 + 240), rows("run")[0]
    assert float(row["rent"]) == pytest.approx(3 * np.log2(float(row["inference_flops"]) / host_flops), abs=1e-5)
    assert float(row["rent"]) > 1


def test_the_host_example_grows_under_a_pretrained_controller(capsys):
    host = Path(f"{ROOT}/examples/custom_host.py:build")
    run(ppo, "--eval-only fashion-mnist --run-dir run --host", host)
    assert "Slots: stem mix widen" in capsys.readouterr().out
    assert all(int(row["final_params"]) > int(row["host_params"]) == 874 for row in rows("run"))


@pytest.mark.filterwarnings("ignore:.*render modes")
def test_the_gymnasium_adapter_passes_check_env_masks_actions_and_flags_illegal_ones():
    env = GrowthEnv(parse(Experiment, words(TINY)))
    check_env(env)
    env.reset(seed=0)
    illegal, plant = np.flatnonzero(~env.action_masks())[-1], np.flatnonzero(env.action_masks())[1]
    steps = [env.step(action) for action in (illegal, plant, plant, 0)]
    assert [info["illegal_action"] for *_, info in steps] == [True, False, True, False]
    assert [terminated for _, _, terminated, *_ in steps] == [False, False, False, True]
    assert env.state.slots[0].age == 3


def test_installed_from_a_wheel_it_trains_and_finds_the_pretrained_controllers():
    shutil.copytree(ROOT, "source", ignore=shutil.ignore_patterns(".*", "build", "tests", "*.egg-info"))
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-index", "--no-build-isolation"]
    subprocess.run([*pip, "--target", "site", "./source"], check=True)
    # -S keeps an editable install of the checkout out of the way.
    path = {"PYTHONPATH": f"{Path('site').resolve()}:{sysconfig.get_path('purelib')}"}
    flags = "--total-timesteps 16 --init-from fashion-mnist --run-dir run --eval-episodes 0"
    finish(start("-S -m ppo_lstm_factored", TINY, flags, env=path, cold=True))
    assert json.loads(Path("run/args.json").read_text())["script"] == "ppo_lstm_factored"
    assert {file.stem for file in Path("site").rglob("*.pt")} == {file.stem for file in ROOT.glob("pretrained/*.pt")}
