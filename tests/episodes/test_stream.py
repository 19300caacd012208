"""The stream is real training, its seeds are a set like any other, and every script's plumbing works on it."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import (
    ROOT,
    SAMPLES,
    curve,
    events,
    finish,
    parse,
    planting,
    rows,
    run,
    same,
    start,
    start_ranks,
    weights,
    words,
)
from torch import nn

import bc_factored as bc
import compare_runs
import heuristic_baseline as baselines
import ppo_lstm_factored as ppo
from esper_core import WAIT, Action, Op, UserError
from esper_harness import Grower, load_controller
from esper_harness.controllers import encode, growth_spec
from esper_harness.episodes import stream
from esper_harness.episodes.stream import Stream
from esper_harness.growth import SEED_SETS, observe
from esper_harness.runs import stream_runs
from esper_harness.runs.run_folder import read_record
from esper_harness.runs.stream_runs import Stack
from esper_harness.tasks import task_id

SMALL = "--epochs 4 --num-envs 8 --eval-episodes 6 --eval-every 0 --no-cuda"
SHORT = f"{SMALL} --group-size 2 --num-minibatches 2 --hidden-size 16 --total-timesteps 64"
TASKS = [task_id("tuning", 0, number) for number in range(16)]
# A large seed, a linear one, a fossil, a cull, and a new seed where that one was.
PLAN = [(1, 1, 4, 0), (1, 2, 1, 0), (3, 1, 0, 0), (2, 2, 0, 0), (1, 0, 2, 0), (1, 2, 3, 0), (0, 0, 0, 0)]


@pytest.fixture(autouse=True)
def few_tasks(monkeypatch):
    monkeypatch.setattr(stream_runs, "CURVE_TASKS", 8)


def begun(tasks=TASKS):
    envs = Stream(parse(baselines.Args, ["--no-cuda"]))
    envs.begin(tasks)
    return envs


def one_that(envs, trains):
    return int(((envs.hosts.rate > 0) == trains).nonzero()[0])


def linear(weight, bias):
    layer = nn.Linear(*weight.shape)
    layer.load_state_dict({"weight": weight.T, "bias": bias})
    return layer


class Block(nn.Module):
    def __init__(self, hosts, row, block):
        super().__init__()
        self.residual = bool(hosts.residual[row])
        self.own = self.part(hosts, row, block, slice(int(hosts.units[row, block])), stream.HOST_ONE, nn.ReLU())
        self.seed = None

    @staticmethod
    def part(hosts, row, block, units, one, activation):
        inner, bias, outer = (x[row].detach() for x in hosts.weights[3 * block : 3 * block + 3])
        return nn.Sequential(linear(inner[:, units], bias[0, units]), activation, linear(outer[units], outer[one]))

    def forward(self, x):
        return self.residual * x + self.own(x) + (self.seed(x) if self.seed else 0)


def plain_host(hosts, row):
    head = linear(hosts.weights[-2][row].detach(), hosts.weights[-1][row, 0].detach())
    model = nn.Sequential(*(Block(hosts, row, block) for block in range(3)), head)
    return model.requires_grad_(bool(hosts.rate[row] > 0))


@pytest.mark.parametrize("trains", [True, False])
def test_a_host_of_the_stack_trains_as_a_plain_module_does_in_a_plain_loop(trains, monkeypatch):
    envs = begun()
    row, drawn, samples = one_that(envs, trains), [], envs.samples
    monkeypatch.setattr(envs, "samples", lambda count: drawn.append(samples(count)) or drawn[-1])
    for moment in (*envs.hosts.means, *envs.hosts.squares):
        moment.zero_()
    model, moments = plain_host(envs.hosts, row), {}
    for action in PLAN:
        op, slot, blueprint, _ = action
        if op == Op.GERMINATE:
            units, nonlinear = list(stream.SHAPES.values())[blueprint]
            first = envs.hosts.first_seed_weights[row, slot, :, 16 : 16 + units]
            layers = linear(first, torch.zeros(units)), linear(torch.zeros(units, 16), torch.zeros(16))
            model[slot].seed = nn.Sequential(layers[0], nn.ReLU() if nonlinear else nn.Identity(), layers[1])
        elif op == Op.CULL:
            model[slot].seed = None
        elif op == Op.FOSSILIZE:
            model[slot].seed.requires_grad_(False)
        epoch = envs.play_epoch(torch.tensor([action] * len(TASKS)))
        hits = []
        for x, y in zip(*(part[row].split(16) for part in drawn[-2]), strict=True):
            logits = model(x)
            hits.append(logits.argmax(1) == y)
            model.zero_grad()
            if logits.requires_grad:
                F.cross_entropy(logits, y).backward()
            for name, p in ((name, p) for name, p in model.named_parameters() if p.grad is not None):
                mean, square = moments.get(p, (0, 0))
                moments[p] = mean, square = 0.6 * mean + 0.4 * p.grad, 0.9 * square + 0.1 * p.grad**2
                p.data -= (0.02 if "seed" in name else envs.hosts.rate[row]) * mean / (square + 1e-12).sqrt()
        assert epoch.accuracy[row] == pytest.approx(100 * torch.cat(hits).float().mean())
        assert epoch.params[row] == sum(p.numel() for p in model.parameters())
        x, y = (part[row] for part in drawn[-1])
        assert envs.measured[-1].loss[row] == pytest.approx(F.cross_entropy(model(x), y).item(), rel=2e-3)
    model[2].seed = None
    assert envs.measured[-1].loss_without[row, 2] == pytest.approx(F.cross_entropy(model(x), y).item(), rel=2e-3)


@pytest.mark.parametrize("trains", [True, False])
def test_the_observation_of_the_tensors_is_that_of_a_state(trains):
    """A grower finds the sizes, FLOPs, rents, ages and legal actions for itself. What is measured is copied over."""
    envs = begun()
    row = one_that(envs, trains)
    model = plain_host(envs.hosts, row)
    optimizer = torch.optim.SGD(model.parameters(), 0.01) if trains else None
    x, y = (part[row] for part in envs.samples(64))
    grower = Grower(model, optimizer, [(x, y)], 16, blueprints=SEED_SETS["stream"], compute_rent=2)
    for action in PLAN:
        envs.play_epoch(torch.tensor([action] * len(TASKS)))
        grower.act(Action(*action))
        (loss := F.cross_entropy(model(x), y)).backward()
        grower.step(loss)
        state = grower.end_epoch()
        *earlier, now = (stream.Measured(*(part[row].tolist() for part in seen)) for seen in envs.measured)
        slots = zip(state.slots, now.accuracy_without, strict=True)
        state = replace(
            state,
            val_accuracy=now.accuracy,
            val_loss=now.loss,
            train_loss=float(envs.log[-1].loss[row]),
            start_accuracy=earlier[0].accuracy,
            start_loss=earlier[0].loss,
            accuracy_history=tuple(seen.accuracy for seen in earlier[-3:]),
            loss_history=tuple(seen.loss for seen in earlier[-3:]),
            slots=tuple(replace(slot, contribution_points=now.accuracy - without) for slot, without in slots),
            loss_contributions=tuple(without - now.loss for without in now.loss_without),
        )
        assert growth_spec(state, observe) == envs.spec
        for ours, theirs in zip(encode([state], observe, envs.spec), envs.observe(), strict=True):
            torch.testing.assert_close(ours[0], theirs[row], atol=1e-5, rtol=0)


def test_a_task_is_the_same_in_any_stack_and_waiting_reproduces_its_twin():
    heuristic = baselines.StreamHeuristic(baselines.usual_numbers("heuristic"))
    stack = Stack(begun(), TASKS)
    assert not stack.play(baselines.StreamPolicy({}))[1].any()
    scores = stack.play(heuristic)[1]
    assert scores.mean() > 2 and Stack(begun(), TASKS[5:8]).play(heuristic)[1].tolist() == pytest.approx(
        scores[5:8].tolist(), abs=0.3
    )


def test_the_shipped_controller_leads_the_heuristic_which_leads_the_plan():
    stack = Stack(begun(), [task_id("tuning", 0, number) for number in range(256)])
    heuristic = baselines.StreamHeuristic(baselines.usual_numbers("heuristic"))
    controllers = load_controller("stream"), heuristic, baselines.StreamPlan(baselines.usual_numbers("schedule"))
    learned, reacting, fixed, random = (stack.play(it)[1].mean() for it in (*controllers, baselines.StreamRandom(0)))
    assert learned > reacting > fixed > random


@pytest.mark.parametrize("length", [{"epochs": 8}, {"steps": 16, "epochs": 8}])
def test_in_a_grower_nothing_stale_is_measured_and_a_fossil_stops_learning(length):
    x = torch.randn(64, 4)
    validation = [(x, (x[:, 0] > 0).long())]
    model = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 8), nn.Linear(8, 2)).requires_grad_(False)
    grower = Grower(model, None, validation, blueprints=SEED_SETS["stream"], **length)
    plan = {0: planting(grower.state, 1, "stream.relu_6"), 2: Action(Op.FOSSILIZE, 1)}
    for epoch in range(8):
        grower.act(plan.get(epoch, WAIT))
        before = model(x).detach()
        validation[0] = inputs, labels = torch.randn(64, 4), torch.randint(2, (64,))
        for _ in range(2):
            (loss := F.cross_entropy(model(inputs), labels)).backward()
            grower.step(loss)
        state = grower.end_epoch()
        assert state.val_loss == pytest.approx(F.cross_entropy(model(inputs), labels).item(), rel=1e-4)
        assert state.loss_contributions[1] != 0 and torch.equal(model(x), before) == (epoch >= 2)
    with pytest.raises(UserError, match="list or a DataLoader"):
        Grower(model, None, iter(validation), controller="stream", steps=16)


def test_it_is_the_default_and_a_resumed_run_ends_as_one_that_was_never_stopped(monkeypatch):
    run(ppo, SHORT, "--run-dir whole --eval-every 1", tiny=False)
    assert read_record(Path("whole"))["environment"]["env_id"] == "stream"
    assert len(curve("whole", "eval/score")) == 3 and len(curve("whole", "charts/episodic_return")) == 16
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        save = ppo.Run.save
        patch.setattr(ppo.Run, "save", lambda *arguments: (save(*arguments), exit(1)))
        run(ppo, SHORT, "--run-dir cut", tiny=False)
    run(ppo, "--resume cut", tiny=False)
    assert same(weights("whole"), weights("cut")) and rows("whole") == rows("cut")
    run(ppo, SMALL, "--eval-only whole --run-dir again", tiny=False)
    assert rows("again") == rows("whole") and {int(row["task"]) % 10 for row in rows("whole")} == {2}


def test_two_ranks_learn_what_one_does():
    for process in start_ranks(ROOT / "ppo_lstm_factored_ddp.py", SHORT, "--total-timesteps 32 --run-dir two"):
        finish(process)
    run(ppo, SHORT, "--total-timesteps 32 --run-dir one", tiny=False)
    torch.testing.assert_close(weights("two"), weights("one"), atol=2e-4, rtol=1e-3)
    assert [row["twin_accuracy"] for row in rows("two")] == [row["twin_accuracy"] for row in rows("one")]


@pytest.mark.parametrize("flags", ["--amp", "--amp --amp-dtype fp16", "--compile --compile-backend aot_eager"])
def test_precision_and_compiling_hardly_change_a_plans_score(flags):
    for folder, more in (("plain", ""), ("other", flags)):
        run(baselines, SMALL, f"--policy schedule --eval-episodes 128 --run-dir {folder}", more, tiny=False)
    plain, other = (sum(float(row["accuracy"]) for row in rows(folder)) / 128 for folder in ("plain", "other"))
    assert other == pytest.approx(plain, abs=1.5)


@pytest.mark.draws
def test_the_prices_reach_the_score_and_an_episode_is_drawn():
    for price in (0, 4):
        run(baselines, SMALL, f"--policy schedule --rent 0 --compute-rent {price} --run-dir {price}", tiny=False)
    for free, dear in zip(rows("0"), rows("4"), strict=True):
        assert (
            float(free["rent"])
            == 0
            < float(dear["rent"])
            == pytest.approx(float(free["score"]) - float(dear["score"]), abs=1e-3)
        )
    assert Path("4/timeline.png").exists() and events("4").Tags()["images"] == ["growth/timeline"]


def test_the_tuner_improves_a_poor_plan_and_its_numbers_can_be_read_back():
    poor = {name: 0.1 for name in baselines.usual_numbers("schedule")}
    Path("params.json").write_text(json.dumps({"format_version": 1, "policy": "schedule", "params": poor}))
    flags = f"{SMALL} --policy schedule --rent 20 --eval-episodes 64 --params-from"
    run(baselines, flags, ". --run-dir poor", tiny=False)
    run(baselines, flags, ". --tune-episodes 2560 --run-dir tuned", tiny=False)
    run(baselines, flags, "tuned --run-dir read", tiny=False)
    before, after = (sum(float(row["score"]) for row in rows(folder)) / 64 for folder in ("poor", "tuned"))
    assert after > before + 0.5 and rows("read") == rows("tuned")


@pytest.mark.parametrize(
    ("script", "flags", "named"),
    [
        *((ppo, flags, flags.split()[0]) for flags in ("--host a.py:b", "--host-lr 1", "--controls", "--record a.gz")),
        *((ppo, flags, flags.split()[0]) for flags in ("--export a.pt2", "--reward-mode loss", "--num-workers 2")),
        (ppo, "--eval-only general", "general"),
        (ppo, "--init-from shapes", "shapes"),
        *((baselines, flags, flags.split()[0]) for flags in ("--policy lookup", "--explore 0.1")),
        (baselines, f"--params-from {ROOT}/benchmarks/results/tuned_heuristic", "tuned_heuristic"),
    ],
)
def test_what_the_stream_lacks_means_shapes_or_is_refused_by_name(script, flags, named, refused):
    args = parse(script.Args, words(flags))
    args.resolve()
    assert (args.env_id, args.num_envs) == ("shapes", 24)
    with pytest.raises(UserError, match=f"stream cannot take .*{named}"):
        parse(script.Args, words("--env-id stream", flags)).check()


def test_a_reward_of_ones_own_means_shapes_and_other_scripts_refuse_the_stream(refused):
    flags = "--epochs 1 --num-envs 4 --total-timesteps 4 --eval-episodes 0 --eval-every 0 --num-workers 0 --run-dir run"
    ppo.main(parse(ppo.Args, words(flags)), reward=lambda *step: {"one": 1.0})
    assert read_record(Path("run"))["environment"]["env_id"] == "shapes"
    assert "stream" in refused(bc, "--env-id stream --recording", SAMPLES / "v3/recording.jsonl.gz")


def test_a_copy_of_the_stream_is_never_left_unused_paired_with_another_problem_or_changed_under_a_resume(refused):
    source = (ROOT / "esper_harness/episodes/stream.py").read_text()
    Path("own.py").write_text(source.replace("SEED_RATE = 48,", "SEED_RATE = 2,"))
    script = (ROOT / "ppo_lstm_factored.py").read_text().replace("esper_harness.episodes.stream import", "own import")
    Path("mine.py").write_text(script)
    assert "cannot take --host-lr" in finish(start("mine.py --host-lr 1"), status=2)
    finish(start("mine.py", SHORT, "--run-dir edited"))
    run(ppo, SHORT, "--run-dir usual", tiny=False)
    assert "their twins" in refused(compare_runs, "usual edited", tiny=False)
    Path("own.py").write_text(source + "\n")
    assert "own.py is not what it was" in finish(start("mine.py --resume edited"), status=2)


def test_a_warm_start_keeps_the_usual_ops_beside_a_new_one():
    spec = begun().spec
    agent = ppo.Agent(replace(spec, op_prior=(*spec.op_prior, -7.0), heads_used=(*spec.heads_used, spec.heads_used[2])))
    ppo.start_from(agent, "stream")
    assert agent.op_head.bias.tolist() == [*weights("stream")["op_head.bias"].tolist(), -7.0]
