import json
from pathlib import Path

import models
import numpy as np
import pytest
import torch
from helpers import ROOT, Garden, environment, finish, parse, rows, run, same, start
from torch.utils.data import DataLoader, TensorDataset

import esper_core as core
import heuristic_baseline as baselines
import ppo_lstm_factored as ppo
from esper_core import WAIT, UserError
from esper_harness.growth.host_calls import cross_entropy
from esper_harness.growth.seed_sets import BLENDED
from esper_harness.growth.tracing import trace
from esper_harness.own_loop.grower import Grower
from esper_harness.own_loop.loading import load_grown
from esper_harness.own_loop.slot_picking import pick_slots
from esper_harness.runs import evaluation
from esper_harness.runs.prepare import prepare
from esper_harness.tasks.data.shapes import draw_shapes
from esper_harness.tasks.host_file import load_builder

MODELS = ROOT / "tests/tasks/models.py"
AT_ONCE = "--no-wait-for-stabilisation --plateau-epochs 0 --min-epochs-left 0"
EIGHT = "--slots " + " ".join(f"layer{i}.{j}" for i in range(1, 5) for j in range(2))
# Needs torch and numpy alone, and fails if anything imports Esper.
SCORE_EXPORT = """
import json, sys, numpy, torch
sys.modules["esper_core"] = sys.modules["esper_harness"] = None
data, about = numpy.load("data.npz"), {"esper.json": ""}
for name in sys.argv[1:]:
    model = torch.export.load(name, extra_files=about).module()
    facts = json.loads(about["esper.json"])
    x = (torch.from_numpy(data["x_test"]).float() - torch.tensor(facts["mean"])) / torch.tensor(facts["std"])
    guesses = torch.cat([model(part.permute(0, 3, 1, 2)).argmax(1) for part in x.split([1, 7, len(x) - 8])])
    print(100 * (numpy.array(facts["classes"])[guesses] == data["y_test"]).mean())
"""


def score_exports(*names):
    Path("score.py").write_text(SCORE_EXPORT)
    return list(map(float, finish(start("score.py", *names)).splitlines()[-len(names) :]))


def host(name):
    return Path(f"{MODELS}:{name}")


@pytest.fixture
def own():
    """Flags for a small colour data set of the user's."""
    (x, y), (x_test, y_test) = draw_shapes(200, 16, 0), draw_shapes(50, 16, 1)
    names = np.array(list("jihgfedcba"))
    np.savez("data.npz", x_train=x.repeat(3, 3), y_train=names[y], x_test=x_test.repeat(3, 3), y_test=names[y_test])
    return "--data data.npz --eval-episodes 1 --host-batch-size 8 --host"


def test_ordinary_models_grow_under_both_controllers_and_their_exports_give_the_reported_accuracy(own, monkeypatch):
    export = evaluation.export  # here of the grown model, also where its twin is better
    monkeypatch.setattr(evaluation, "export", lambda best, *rest: export(best._replace(lead=0), *rest))
    monkeypatch.setattr("esper_harness.runs.command_line.check_exportable", lambda setup: None)  # it traces again
    cases = {"resnet": EIGHT, "mobilenet": "", "Encoder": "", "sequence_first": "--slots encoder.layers.0 patches"}
    for name, slots in cases.items():
        run(ppo, own, host(name), slots, f"--eval-only fashion-mnist --run-dir learned_{name} --epochs 3")
        run(baselines, own, host(name), slots, AT_ONCE, f"--run-dir {name} --export {name}.pt2 --epochs 3")
        assert rows(name)[0]["plan"] and rows(name)[0]["twin_accuracy"] == rows(f"learned_{name}")[0]["twin_accuracy"]
    assert score_exports(*(f"{name}.pt2" for name in cases)) == pytest.approx(
        [float(rows(name)[0]["accuracy"]) for name in cases]
    )


@pytest.mark.parametrize("name", ["resnet", "mobilenet", "Encoder"])
def test_with_no_growth_a_model_trains_exactly_as_without_slots(own, name):
    hooked, plain = (environment(own, host(name), "--epochs 2") for _ in range(2))
    hooked.reset(0)
    model, batches = plain.setup.build_host(0), plain.setup.batches(0, "train")
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, fused=True)
    for epoch in range(2):
        hooked.play_epoch(WAIT)
        x, y = next(batches)
        with core.random_stream(core.derive_seed(0, 4, epoch)):
            torch.nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert same(model.state_dict(), hooked.host.state_dict())


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (models.resnet, ["maxpool", "layer1", "layer3", "layer4"]),
        (models.mobilenet, ["features.0", "features.4", "features.8", "features.12"]),
        (models.Encoder, ["patches", "encoder.layers.0", "encoder.layers.1", "encoder.layers.2"]),
    ],
)
def test_slots_are_picked_at_the_ends_of_blocks(build, expected):
    model = build(10)
    assert pick_slots(model, trace(model, torch.zeros(2, 3, 32, 32)), BLENDED) == expected


def test_own_host_and_data_default_to_one_task_whole_passes_and_their_own_size(own):
    args = parse(ppo.Args, ["--data", "data.npz", "--host", str(host("Encoder")), "--host-batch-size", "20"])
    args.check()
    task = prepare(args).task
    assert (task.eval_episodes, task.steps_per_epoch, task.data.shape) == (1, 9, (3, 16, 16))


def test_the_builders_weights_are_kept_and_a_model_that_needs_nchw_gets_it():
    env = environment("--host", host("Awkward"), "--slots conv")
    env.reset(0)
    assert (env.host.head.bias == 0.25).all() and not env.task.channels_last


@pytest.mark.parametrize(("name", "channels_last"), [("strided", False), ("wide_strided", True)])
def test_a_narrow_strided_1x1_convolution_is_kept_out_of_channels_last(name, channels_last):
    assert environment("--host", host(name), "--slots 1").task.channels_last == channels_last


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("Awkward", "--slots covn", "no module 'covn'. Valid names: conv rnn head"),
        ("Awkward", "--slots act", "'act' fires 2 times"),
        ("Awkward", "--slots unused", "'unused' never fires"),
        ("Awkward", "--slots head.weight", "no module 'head.weight'"),
        ("Awkward", "--slots conv conv", "'conv' is listed twice"),
        ("wrong_width", "", "must return logits (2, 10), not (2, 11)"),
        ("resnet", "", "--host-channels"),
        ("lazy", "", "lazy modules"),
        ("missing", "", "has no function 'missing'"),
        ("Branching", "--slots conv --export x.pt2", "torch.export cannot trace this host"),
    ],
)
def test_an_unusable_host_or_slot_is_refused_by_name(refused, name, flags, message):
    assert message in refused(baselines, "--host", host(name), flags)


def test_a_twin_that_is_better_is_exported_instead_and_the_verdict_is_plain(own, monkeypatch, capsys):
    def ruinous(self, x, source):
        return torch.zeros_like(x) + 0 * sum(p.sum() for p in self.seed.parameters())

    monkeypatch.setattr(core.SeedSlot, "run_seed", ruinous)
    y = np.arange(200) % 2
    x = (np.random.default_rng(0).integers(100, size=(200, 16, 16, 3)) + 150 * y[:, None, None, None]).astype(np.uint8)
    names = np.array(["dark", "light"])[y]
    np.savez("data.npz", x_train=x[:150], y_train=names[:150], x_test=x[150:], y_test=names[150:])
    flags = "--policy everywhere cull_harmful=false --host-batches 8 --slots encoder.layers.1 --controls"
    run(baselines, own, host("Encoder"), flags, "--export model.pt2 --run-dir run")
    printed, (row,) = capsys.readouterr().out, rows("run")
    assert "Exported the never-grown twin" in printed and "not run: this host cannot be widened" in printed
    assert printed.splitlines()[-1].startswith("Verdict: one task cannot tell")
    assert "% more training FLOPs" in printed.splitlines()[-1]
    (scored,) = score_exports("model.pt2")
    assert scored == pytest.approx(float(row["twin_accuracy"])) and row["twin_accuracy"] != row["accuracy"]


@pytest.mark.parametrize(
    ("gains", "validation_gain", "changes", "words"),
    [
        ([0], 0, {"plan": "", "final_params": 10}, "nothing was planted"),
        ([2, 3, 2, 3], 1, {}, "growth helped"),
        ([17], 1, {}, "one task cannot tell"),
        ([-2, 3], 1, {}, "no clear difference"),
        ([2], 1, {"final_params": 10}, "every seed was removed"),
        ([17, 17.1], -2.5, {}, "no clear difference"),
        ([-3], 2.5, {}, "On validation data the difference is +2.50"),
    ],
)
def test_the_verdict_follows_the_evidence(gains, validation_gain, changes, words):
    shared = {"twin_accuracy": 50, "plan": "x", "final_params": 11, "host_params": 10} | changes
    shared |= {"train_flops": 3, "twin_train_flops": 2}
    results = [shared | {"accuracy": 50 + gain} for gain in gains]
    assert words in evaluation.verdict(results, "test", "accuracy", validation_gain)


def test_the_export_is_the_best_by_validation_and_reloads_for_more_training():
    run(baselines, AT_ONCE, "--run-dir run --export model.pt2 --eval-episodes 4")
    about = {"esper.json": ""}
    program = torch.export.load("model.pt2", extra_files=about).module()
    best = max(rows("run"), key=lambda row: float(row["validation_score"]))
    assert json.loads(about["esper.json"])["task"] == int(best["task"])
    assert str(ROOT).encode() not in Path("model.pt2").read_bytes()
    model, x = load_grown("model.pt2"), torch.randn(5, 1, 14, 14)
    assert torch.allclose(model.eval()(x), program(x), atol=1e-4)
    model.train()(x).square().sum().backward()
    assert core.count_params(model) == int(best["final_params"])
    assert all(p.grad is not None for p in model.parameters())


def test_a_text_model_exports_and_scores_next_token_accuracy():
    Path("a.txt").write_text("to be or not to be " * 200)
    run(baselines, AT_ONCE, "--data a.txt --host-kinds no_attention --host-batches 4 --run-dir run --export model.pt2")
    x = torch.tensor([list(b"to be or not to ")])
    assert torch.export.load("model.pt2").module()(x).shape == load_grown("model.pt2")(x).shape == (1, 16, 256)
    assert float(rows("run")[0]["accuracy"]) > 40 and float(rows("run")[0]["loss"]) < 3


def test_in_an_own_loop_an_idle_grower_changes_nothing_and_misuse_is_named():
    data = TensorDataset(torch.randn(32, 3, 8, 8), torch.randint(4, (32,)))
    results = []
    for attach in (False, True):
        torch.manual_seed(1)
        model = models.Encoder(4)
        optimizer = torch.optim.Adam(model.parameters())
        grower = attach and Grower(model, optimizer, DataLoader(data, 16), 2)
        for _ in range(2):
            for x, y in DataLoader(data, 16, shuffle=True):
                optimizer.zero_grad()
                (loss := cross_entropy(model(x), y)).backward()
                if grower:
                    grower.step(loss)
                optimizer.step()
            if grower:
                grower.end_epoch()
        results.append(model.state_dict())
    assert same(*results)
    with pytest.raises(ValueError, match="2 epochs are over"):
        grower.act(grower.state.legal[0])
    with pytest.raises(UserError, match="list or DataLoader"):
        Grower(models.Encoder(4), optimizer, iter(DataLoader(data)), 2)


def test_tasks_never_share_weights_that_the_builder_reuses_and_flops_cope_with_views_of_weights():
    run(baselines, "--policy none --slots features --host-lr 0.1 --run-dir run --host", host("Pooled"))
    assert all(row["loss"] == row["twin_loss"] and float(row["inference_flops"]) > 0 for row in rows("run"))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_seeds_have_float32_weights_or_better(dtype):
    data = torch.randn(8, 1, 6, 6, dtype=dtype), torch.arange(8) % 4
    garden = Garden(host=core.cnn_host(1, 4, (8, 8), {}).to(dtype), data=data)
    assert garden.plant(0, "cnn.conv_light", "gated", wait=2).slots[0].alpha > 0
    assert {p.dtype for p in garden.model.slots[0].parameters()} == {torch.promote_types(dtype, torch.float32)}


def test_weights_that_a_host_file_makes_on_import_do_not_depend_on_when_it_is_imported():
    Path("early.py").write_text("import torch\nnet = torch.nn.Linear(2, 2)\nbuild = lambda num_classes: net\n")
    first, second = (load_builder("early.py:build")(2) for _ in range(2))
    assert torch.equal(first.weight, second.weight)
