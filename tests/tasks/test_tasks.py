"""A script's own task, rules, prices and agent; and the reasons in the log."""

import random
import re
from dataclasses import make_dataclass, replace
from pathlib import Path
from types import SimpleNamespace

import models
import numpy as np
import pytest
import torch
from helpers import ROOT, TINY, TINY_PPO, Garden, environment, finish, growth_lines, rows, run, start
from torch import nn

import compare_runs
import heuristic_baseline as baselines
import ppo_lstm_factored as ppo
from esper_core import WAIT, Op
from esper_harness.base.checkpoint import load_checkpoint
from esper_harness.controllers.encoding import encode, growth_spec
from esper_harness.controllers.saved_agents import action_odds, load_agent
from esper_harness.episodes import twins
from esper_harness.growth.observe_blended import observe
from esper_harness.growth.seed_sets import IDENTITY_BLUEPRINTS
from esper_harness.runs.run_folder import read_record
from esper_harness.tasks.environment import Environment
from esper_harness.tasks.task import Task

OWN = """
from esper_core import Prices, Rules
from esper_harness.tasks.environment import Task

class Line(Task):
    slots, steps_per_epoch, rules = ("1",), 3, Rules(blending_epochs=1, min_gradient_ratio=0.0, max_growth=50)

    def build_host(self, number):
        return nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 1))

    def batches(self, number, split):
        x = torch.randn(32, 2)
        return [(x, x[:, :1] * 3)]

    def loss(self, output, labels):
        return (output - labels).abs().mean() + 100

    def optimizer(self, host, machine):
        return torch.optim.SGD(host.parameters(), 0.05)

    def train_step(self, env, batch):
        env.backward(env.loss(batch))
        for parameter in env.optimizer.param_groups[0]["params"]:
            parameter.grad.sign_()
        env.update()
        Path("stepped").touch()

class PerParameter(Prices):
    def charge(self, usage):
        return 1000.0 * (usage.params - usage.twin_params)

"""
METHODS = """
    def make_task(self):
        return Line()

    def make_prices(self):
        return PerParameter()

    @property
"""


def edited_script():
    source = (ROOT / "ppo_lstm_factored.py").read_text()
    edits = {
        "MASKED_LOGIT = ": OWN + "MASKED_LOGIT = ",
        "\n    @property\n": METHODS,
        "self.blueprint_embedding = nn.Parameter(0.5 * torch.randn(len(spec.blueprints), embedding))": "",
        "torch.cat([options, self.blueprint_embedding.expand(*op.chosen.shape, -1, -1)], -1)": "options",
        "hidden_size, 8": "hidden_size, 0",
    }
    for old, new in edits.items():
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    return source


def test_one_copied_file_changes_rules_task_score_and_agent_with_two_workers_and_its_runs_are_ranked(capsys, refused):
    source = edited_script()
    assert "blueprint_embedding" not in source
    Path("mine.py").write_text(source)
    flags = TINY, TINY_PPO, "--eval-episodes 4 --eval-sampled"
    finish(start("mine.py", *flags, "--num-workers 2 --run-dir free --exp-name free --controls", fork_workers=False))
    finish(start("mine.py", *flags, "--max-growth 1 --run-dir bound --exp-name bound"))
    assert Path("stepped").exists() and "blueprint_embedding" not in load_checkpoint("free")["agent"]
    for row in rows("free"):
        number = {name: float(value) for name, value in row.items() if name not in ("kind", "plan")}
        assert number["rent"] == 1000 * (number["final_params"] - 17) and number["twin_loss"] > 100
        assert number["score"] == pytest.approx(number["accuracy"] - number["twin_accuracy"] - number["rent"], abs=1e-4)
        assert number["twin_accuracy"] > 40 and number["scratch_score"] < 100 - number["rent"]
    epochs = {(e["episode"], e["task"], e["event"]): e["epoch"] for e in growth_lines("free") if "slot" in e}
    spans = {epoch - epochs[*key[:2], "blending"] for key, epoch in epochs.items() if key[2] == "probationary"}
    assert spans == {1}
    recorded = read_record(Path("free"))["environment"]
    assert recorded["task_code"].startswith("Line ") and recorded["rules"]["blending_epochs"] == 1

    run(compare_runs, "free bound", tiny=False)
    assert [(row["group"], float(row["score"]) < -1000) for row in rows(".", "comparison.csv")] == [
        ("bound", False),
        ("free", True),
    ]
    assert "How free differs from bound\n  --max-growth 50, not 1.0" in capsys.readouterr().out
    run(baselines, "--eval-episodes 4 --run-dir usual")
    assert re.search(
        r"env_id \(line and shapes\).*price_code \(PerParameter", refused(compare_runs, "free usual", tiny=False)
    )


def test_rules_are_flags_that_take_effect_and_are_recorded():
    plan = "--policy schedule --plan 0:block1:cnn.norm:linear min_gradient_ratio=0 --run-dir run"
    run(baselines, plan, "training_epochs=2 blending_epochs=1 min_contribution_points=-100")
    events = [(line["epoch"], line["event"]) for line in growth_lines("run")][:5]
    assert events == [(0, "germinated"), (0, "training"), (2, "blending"), (3, "probationary"), (3, "fossilized")]
    assert read_record(Path("run"))["environment"]["rules"]["training_epochs"] == 2


class Forgetful(list):
    def __iadd__(self, more):
        return self


class Noisy(Task):
    """Its batches and its host's dropout both draw random numbers."""

    slots, steps_per_epoch = ("0",), 2

    def __init__(self):
        self.drawn = []

    def build_host(self, number):
        return nn.Sequential(nn.Linear(2, 4), nn.Dropout(), nn.Linear(4, 2))

    def batches(self, number, split):
        for _ in range(3):
            x = torch.randn(8, 2)
            self.drawn += [x] * (split == "train")
            yield x, (x[:, 0] > 0).long()

    def train_step(self, env, batch):
        torch.rand(len(env.growth.events))  # as a seed with dropout would
        super().train_step(env, batch)


def test_a_tasks_batches_do_not_depend_on_growth_and_its_twin_is_cached_only_with_a_fingerprint(monkeypatch):
    drawn = []
    for plant in (False, True):
        env = Environment(replace(environment().setup, task=Noisy(), slots=("0",)))
        state = env.reset(0)
        for epoch in range(4):
            state = env.play_epoch(state.legal[1] if plant and not epoch else WAIT)
        drawn.append(torch.stack(env.task.drawn))
    assert torch.equal(*drawn) and len(drawn[0].unique(dim=0)) == 8
    monkeypatch.setenv("ESPER_CACHE", "cache")
    twins.twin(env.setup, 0, "val")
    assert not Path("cache").exists()
    env.task.fingerprint, env.task.drawn = "noise", Forgetful()
    first = twins.twin(env.setup, 0, "val")
    (file,) = Path("cache/twins").iterdir()
    file.write_text(re.sub(r'"metric": \d', '"metric": -1', file.read_text()))
    assert twins.twin(env.setup, 0, "val") == first


STORED = nn.Sequential(nn.Linear(2, 4), nn.Linear(4, 2))


def script_with(task):
    args = make_dataclass("Args", [], bases=(baselines.Args,), namespace={"make_task": lambda self: task})
    return SimpleNamespace(Args=args, main=baselines.main)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"build_host": lambda number: STORED}, "the same weights twice"),
        (
            {"batches": lambda number, split: [(torch.tensor([[random.random()] * 2]), torch.zeros(1).long())]},
            "different batches",
        ),
        ({"batches": lambda number, split: [(np.zeros((4, 2)), np.zeros(4))]}, "of tensors"),
        ({"batches": lambda number, split: [(torch.zeros(4, 2), torch.zeros(4, 3))]}, "fails on its first batch"),
        (
            {"train_step": lambda env, batch: env.loss(batch).backward() or env.optimizer.step()},
            "must call env.backward",
        ),
        ({"train_step": lambda env, batch: env.backward(env.loss(batch))}, "must call env.backward and env.update"),
        ({"steps_per_epoch": 0}, "steps_per_epoch of 1 or more"),
        ({"slots": "fc1"}, "a tuple of names"),
    ],
)
def test_a_mistake_in_a_task_is_named(refused, changes, message):
    task = Noisy()
    vars(task).update(changes)
    assert message in refused(script_with(task), "--policy none")


def test_baselines_play_a_task_on_the_identity_seeds(refused):
    task = Noisy()
    task.blueprints, task.rates = IDENTITY_BLUEPRINTS, (0.1, Path("a"))
    for policy in ("random", "everywhere", "schedule --tune-episodes 48 --epochs 2"):
        run(script_with(task), "--run-dir", policy.split()[0], "--policy", policy)
    assert rows("everywhere")[0]["plan"] == "0:0:identity.adapter:linear"
    assert read_record(Path("random"))["environment"]["task.rates"] == [0.1, "a"]
    run(script_with(task), "--policy lookup --run-dir lookup")
    assert all("identity.bypass_low_rank" in row["plan"] for row in rows("lookup"))
    assert "thresholds are for BLUEPRINTS" in refused(script_with(task), "--max-seeds 3")
    setup, keys = replace(environment().setup, task=task), set()
    for task.rates in (torch.zeros(1), torch.ones(1)):
        keys.add(twins.twin_key(setup, 0, "val"))
    assert len(keys) == 2


def test_a_twin_is_keyed_by_every_file_of_esper_and_of_the_task():
    setup = replace(environment().setup, task=Noisy())
    files = twins.code_files(setup, setup.build_host(0))
    assert files >= {
        *ROOT.glob("esper_harness/**/*.py"),
        ROOT / "esper_core.py",
        Path(__file__),
        Path(models.__file__),  # it lies beside the task's file
    }


class TwoHeaded(ppo.Agent):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.extra_head = nn.Linear(2, 2)


def test_init_from_loads_what_there_is_of_an_agent_that_has_gained_a_head(monkeypatch):
    monkeypatch.setattr(ppo, "Agent", TwoHeaded)
    with pytest.warns(UserWarning, match="modules start anew: extra_head$"):
        run(ppo, "--init-from shapes --hidden-size 64 --learning-rate 1e-12 --run-dir run")
    ours, shipped = load_checkpoint("run")["agent"], load_checkpoint("shapes")["agent"]
    assert "extra_head.bias" in ours and torch.allclose(ours["op_head.weight"], shipped["op_head.weight"])


def test_every_event_says_why():
    run(ppo, "--run-dir learned --epochs 8 --total-timesteps 32 --eval-sampled")
    run(baselines, "--run-dir rules --no-wait-for-stabilisation --plateau-epochs 0 --host-kinds faint")
    run(baselines, "--run-dir table --policy lookup --host-kinds faint")
    decided = [line for line in growth_lines("learned") if line["cause"] == "controller"]
    assert {line["episode"] == "evaluation" for line in decided} == {True, False}
    assert all(re.fullmatch(r"probability \d\.\d\d; next best: .+ \d\.\d\d", line["why"]) for line in decided)
    assert all(line["why"] for line in growth_lines("learned"))
    assert growth_lines("rules")[0]["why"].startswith("the rule for_bad_scale")
    assert re.fullmatch(r"the table's cell block\d/faint", growth_lines("table")[0]["why"])


def test_the_odds_of_the_legal_actions_are_the_agents_own_and_add_up_to_one():
    states = [Garden().grower.state, Garden().plant(0, "cnn.norm", wait=1)]
    agent = ppo.Agent(growth_spec(states[0], observe))
    load_agent(agent, load_checkpoint("shapes"))
    obs = agent.normalizer(encode(states, observe, agent.spec)).apply(lambda x: x[None])
    now, actions = (obs, torch.randn(1, 2, 2, 64), torch.zeros(1, 2).bool()), torch.tensor([[WAIT, (Op.CULL, 0, 0, 0)]])
    waiting, culling = action_odds(agent, *now, actions)
    assert not waiting and culling.keys() == set(states[1].legal) and sum(culling.values()) == pytest.approx(1)
    assert culling[Op.CULL, 0, 0, 0] == pytest.approx(agent(*now, actions).logprob[0, 1].sum().exp().item(), rel=1e-4)


def test_slots_change_no_global_setting():
    Garden()
    assert torch.backends.mha.get_fastpath_enabled() and torch.backends.mkldnn.enabled
