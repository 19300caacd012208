"""What users store must open in every later release. `samples/` has one of each format, at each version."""

import gzip
import json
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import ROOT, SAMPLES, Garden, rows, run
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import branching_factored as branching
import compare_runs
import esper_core as core
import esper_harness
import heuristic_baseline as baselines
import ppo_lstm_factored as ppo
from esper_core import Op, UserError
from esper_harness import Everywhere
from esper_harness.base.checkpoint import load_checkpoint
from esper_harness.controllers.saved_agents import AgentController
from esper_harness.growth import IDENTITY_BLUEPRINTS
from esper_harness.growth.host_calls import slots_of
from esper_harness.growth.observe_blended import observe
from esper_harness.own_loop.grower import Grower
from esper_harness.own_loop.loading import load_grown
from esper_harness.runs.recording import load_transitions, read_recording
from esper_harness.runs.run_folder import read_record

pytestmark = pytest.mark.usefixtures("whole_shapes")
V1, V2, V3, V4 = (SAMPLES / f"v{version}" for version in (1, 2, 3, 4))


def test_a_version_1_run_folder_resumes_compares_and_evaluates():
    shutil.copytree(V1 / "run", "run")
    run(compare_runs, "run", tiny=False)
    assert float(rows(".", "comparison.csv")[0]["accuracy"]) == pytest.approx(
        sum(float(row["accuracy"]) for row in rows("run")) / 2, abs=1e-3
    )
    run(ppo, "--resume run --total-timesteps 48", tiny=False)
    assert load_checkpoint("run")["step"] == 48


def test_a_version_1_tuner_folder_gives_its_parameters():
    run(baselines, "--policy schedule --run-dir run --params-from", V1 / "tuned")
    assert Path("run/params.json").read_text() == (V1 / "tuned/params.json").read_text()
    assert len(load_checkpoint(V1 / "tuned")["tuner"]) == 30


def test_a_version_1_export_runs_and_reloads():
    about = {"esper.json": ""}
    program, x = torch.export.load(V1 / "model.pt2", extra_files=about).module(), torch.randn(3, 1, 14, 14)
    assert json.loads(about["esper.json"])["seeds"] == {"block1": "cnn.norm"}
    assert torch.allclose(program(x), load_grown(V1 / "model.pt2").eval()(x), atol=1e-4)


def test_a_version_1_recording_loads():
    data = load_transitions([V1 / "recording.jsonl.gz"], observe)
    assert data.actions.shape == (4, 2, 4)
    assert data.actions[0, :, 0].tolist() == [Op.GERMINATE] * 2


@pytest.mark.parametrize("samples", [V2, V3, V4], ids=lambda folder: folder.name)
def test_a_later_versions_run_folder_export_and_recording_open(samples):
    shutil.copytree(samples / "run", "run")
    run(compare_runs, "run", tiny=False)
    run(ppo, "--resume run --total-timesteps 48 --record None --export None --eval-episodes 0", tiny=False)
    assert load_checkpoint("run")["step"] == 48
    program, x = torch.export.load(samples / "model.pt2").module(), torch.randn(3, 1, 14, 14)
    assert torch.allclose(program(x), load_grown(samples / "model.pt2").eval()(x), atol=1e-4)
    assert all(episode.states[-1].train_flops > 0 for episode in read_recording(samples / "recording.jsonl.gz"))


def test_a_version_3_run_folder_goes_on_with_its_learning_curve():
    shutil.copytree(V3 / "run_with_curve", "run")
    run(ppo, "--resume run --total-timesteps 48", tiny=False)
    assert [point.step for point in EventAccumulator("run").Reload().Scalars("eval/score")][-1] == 48


def test_a_version_2_branching_folder_explores_further_from_its_recordings_on_todays_zoo(capsys):
    shutil.copytree(V2 / "branching", "run")
    assert read_record(Path("run"))["environment"]["zoo_version"] == 1
    for episodes in (8, 9):
        run(branching, f"--resume run --episodes {episodes} --eval-episodes 0", tiny=False)
        assert "began on version 1 of the zoo, and goes on on version 2" in capsys.readouterr().err
        assert read_record(Path("run"))["environment"]["zoo_version"] == "1 and then 2"
    first, *later = sorted(Path("run/branches").iterdir())
    assert later and first.read_bytes() == (V2 / "branching/branches" / first.name).read_bytes()


def test_two_versions_of_the_zoo_are_not_paired(refused, brief_zoo):
    run(baselines, "--env-id zoo --policy none --epochs 1 --eval-episodes 1 --run-dir today", tiny=False)
    assert "zoo_version (1 and 2)" in refused(compare_runs, V2 / "branching", "today", tiny=False)


def test_every_kind_of_seed_that_the_second_release_saved_loads_into_a_fresh_host_with_the_same_outputs():
    for name, saved in torch.load(V2 / "whole_models.pt", weights_only=False).items():
        host = getattr(saved["model"], "host", saved["model"])
        state = {key.removeprefix("host."): x for key, x in saved["state_dict"].items() if key != "_extra_state"}
        for slot in slots_of(host):
            slot.remove_from(host)
        assert not torch.allclose(host(saved["x"]), saved["output"], atol=1e-4), name
        assert torch.allclose(load_grown(state, host)(saved["x"]), saved["output"], atol=1e-5), name


def test_a_version_2_lookup_for_the_zoo_gives_its_parameters():
    flags = "--env-id zoo --policy lookup --eval-episodes 0 --run-dir run --params-from"
    run(baselines, flags, V2 / "tuned", tiny=False)
    assert json.loads(Path("run/params.json").read_bytes()) == json.loads((V2 / "tuned/params.json").read_bytes())


def test_a_version_2_state_dict_and_a_growers_state_open():
    def fresh():
        return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 2))

    saved, host = torch.load(V2 / "own_loop.pt", weights_only=True), fresh()
    assert torch.allclose(load_grown(saved["model"], fresh())(saved["x"]), saved["output"], atol=1e-6)
    data, controller = [(saved["x"], torch.arange(16) % 2)], baselines.Everywhere("identity.bypass_low_rank")
    grower = Grower(host, torch.optim.AdamW(host.parameters()), data, 6, controller)
    grower.load_state_dict(saved["grower"])
    host.load_state_dict(saved["model"])
    assert torch.allclose(host(saved["x"]), saved["output"], atol=1e-6) and grower.end_epoch().epoch == 4


def test_a_frozen_hosts_grower_goes_on_from_the_middle_of_a_version_1_state():
    saved = torch.load(V2 / "frozen_loop.pt", weights_only=True)
    host = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 2))
    x, y, controller = saved["x"], saved["y"], ppo.load_controller("general")
    grower = Grower(host.requires_grad_(False), None, [(x, y)], controller=controller, steps=32, rent=0.0)
    host.load_state_dict(saved["model"])
    grower.load_state_dict(saved["grower"])
    assert torch.allclose(host(x), saved["output"], atol=1e-6)
    for _ in range(25):
        (loss := nn.functional.cross_entropy(host(x), y)).backward()
        grower.step(loss)
    assert grower.state.done and grower.state.val_loss < nn.functional.cross_entropy(saved["output"], y)


def test_a_version_1_state_goes_on_in_a_grower_that_now_has_more_slots_and_offers():
    saved, host = torch.load(V2 / "deep_loop.pt", weights_only=True), core.gpt_host(4, 4, (8,) * 10, {})
    x, y = saved["x"], saved["y"]
    then = json.loads(saved["grower"]["states"])[-1]
    seeds = {place["name"]: slot["blueprint"] for place, slot in zip(then["places"], then["slots"], strict=True)}
    grower = Grower(host.requires_grad_(False), None, [(x, y)], None, ppo.load_controller("general"), steps=32, rent=0)
    host.load_state_dict(saved["model"])
    grower.load_state_dict(saved["grower"])
    now = {place.name: slot.blueprint for place, slot in zip(grower.state.places, grower.state.slots, strict=True)}
    planted = {name: blueprint for name, blueprint in seeds.items() if blueprint}
    assert len(now) > len(seeds) and len(planted) == 4 and planted.items() <= now.items()
    assert torch.allclose(host(x), saved["output"], atol=1e-5)
    for _ in range(23):
        (loss := nn.functional.cross_entropy(host(x).flatten(0, 1), y.flatten())).backward()
        grower.step(loss)
    assert grower.state.done and grower.state.val_loss < then["val_loss"]


def test_general_picks_the_slots_that_it_picked_and_still_plays_a_table_of_single_seeds():
    x, y = torch.randn(8, 4), torch.arange(8) % 2

    def grower(**options):
        host = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(40)), nn.Linear(4, 2))
        return Grower(host.requires_grad_(False), None, [(x, y)], 4, ppo.load_controller("general"), **options)

    singly, together = grower(blueprints=IDENTITY_BLUEPRINTS), grower()
    assert {place.name for place in singly.state.places} < {place.name for place in together.state.places}
    assert singly.decide() in singly.state.legal


def test_version_3_seeds_and_a_version_2_growers_state_open():
    def fresh():
        return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 2))

    saved, host = torch.load(V3 / "own_loop.pt", weights_only=True), fresh().requires_grad_(False)
    x, y, base = saved["x"], saved["y"], fresh()
    base.load_state_dict(saved["base"])
    for model in (load_grown(saved["model"], fresh()), load_grown(V3 / "seeds.safetensors", base)):
        assert torch.allclose(model(x), saved["output"], atol=1e-6)
    plan = baselines.Everywhere("identity.bypass_low_rank", at_once=True)
    grower = Grower(host, None, [(x, y)], controller=plan, steps=32)
    host.load_state_dict(saved["model"])
    grower.load_state_dict(saved["grower"])
    for _ in range(25):
        (loss := nn.functional.cross_entropy(host(x), y)).backward()
        grower.step(loss)
    assert grower.state.done and grower.state.val_loss < nn.functional.cross_entropy(saved["output"], y)


def small_mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 2))


def test_a_version_4_run_on_the_stream_resumes():
    shutil.copytree(V4 / "stream_run", "run")
    run(ppo, "--resume run --total-timesteps 64", tiny=False)
    assert load_checkpoint("run")["step"] == 64


def test_a_version_4_model_with_seeds_that_merge_loads_merges_and_grows_on():
    saved = torch.load(V4 / "own_loop.pt", weights_only=True)
    x, y, base, host = saved["x"], saved["y"], small_mlp(), small_mlp().requires_grad_(False)
    base.load_state_dict(saved["base"])
    pickled = torch.load(V4 / "whole_model.pt", weights_only=False)
    for model in (load_grown(saved["model"], small_mlp()), load_grown(V4 / "seeds.safetensors", base), pickled):
        assert torch.allclose(model(x), saved["output"], atol=1e-6)
        assert torch.allclose(esper_harness.merge_seeds(model)(x), saved["output"], atol=1e-5)
    grower = Grower(host, None, [(x, y)], controller=Everywhere("identity.lora", rank=2), steps=32)
    host.load_state_dict(saved["model"])
    grower.load_state_dict(saved["grower"])
    for _ in range(25):
        (loss := F.cross_entropy(host(x), y)).backward()
        grower.step(loss)
    assert grower.state.done and grower.state.val_loss < F.cross_entropy(saved["output"], y)


@pytest.mark.xdist_group("other libraries")
@pytest.mark.filterwarnings("ignore")
def test_a_trainers_checkpoint_of_version_3_loads_and_resumes():
    from transformers import Trainer, TrainingArguments

    class Classifier(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = small_mlp()
            self.layers[:4].requires_grad_(False)

        def forward(self, x, labels=None):
            logits = self.layers(x)
            return {"logits": logits} | ({} if labels is None else {"loss": F.cross_entropy(logits, labels)})

    then, folder = torch.load(V3 / "trainers_outputs.pt"), V3 / "trainer_checkpoint"
    assert torch.allclose(load_grown(folder, Classifier()).layers(then["x"]), then["trainer_saved"], atol=1e-6)
    data = [{"x": x, "labels": y} for x, y in zip(then["x"], then["y"], strict=True)]
    flags = {"max_steps": 32, "per_device_train_batch_size": 8, "learning_rate": 0.01, "save_strategy": "no"}
    settings = TrainingArguments("run", report_to=[], use_cpu=True, disable_tqdm=True, **flags)
    trainer = Trainer(Classifier(), settings, train_dataset=data, eval_dataset=data)
    plan = Everywhere("identity.bypass_low_rank", at_once=True)
    trainer.add_callback(esper_harness.GrowerCallback(trainer, controller=plan, epochs=4))
    trainer.train(str(folder))
    assert torch.allclose(trainer.model.layers(then["x"]), then["trainer"], atol=0.02)


@pytest.mark.xdist_group("other libraries")
@pytest.mark.filterwarnings("ignore")
def test_a_lightning_checkpoint_of_version_3_loads_and_resumes():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = small_mlp()

        def forward(self, x):
            return self.layers(x)

        def training_step(self, batch, index):
            return F.cross_entropy(self(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 0.01)

    then, file, module = torch.load(V3 / "trainers_outputs.pt"), V3 / "lightning.ckpt", Module()
    assert torch.allclose(load_grown(file, Module())(then["x"]), then["lightning_saved"], atol=1e-6)
    loader = DataLoader(TensorDataset(then["x"], then["y"]), 8)
    options = {"controller": Everywhere("identity.mlp"), "epochs": 4, "loss_function": F.cross_entropy}
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "accelerator": "cpu"}
    trainer = lightning.Trainer(max_epochs=8, callbacks=[esper_harness.LightningGrower(loader, **options)], **quiet)
    trainer.fit(module, loader, ckpt_path=file)
    assert torch.allclose(module(then["x"]), then["lightning"], atol=0.02)


def test_a_checkpoint_is_plain_data_that_torch_loads_safely():
    run(ppo, "--run-dir ppo --amp --amp-dtype fp16 --export model.pt2")
    run(baselines, "--run-dir tuner --tune-episodes 48 --epochs 1 --eval-episodes 0")
    for file in ("ppo/checkpoint.pt", "tuner/checkpoint.pt", "model.grown.pt"):
        assert torch.load(file, weights_only=True)["format_version"] == 2


def test_another_observation_layout_is_refused_by_feature_name():
    def richer(state):
        features = observe(state)
        features.scalars["mood"] = 0.0
        return features

    with pytest.raises(UserError, match=r"checkpoint\.pt was trained on another observation layout.*mood"):
        AgentController(ppo.Agent, V1 / "run", richer).act([Garden().grower.state], None)


def test_a_newer_run_folder_is_refused(refused):
    shutil.copytree(V1 / "run", "run")
    Path("run/args.json").write_text(Path("run/args.json").read_text().replace('_version": 1', '_version": 9'))
    assert "args.json has format version 9" in refused(ppo, "--resume run", tiny=False)
    assert "args.json has format version 9" in refused(baselines, "--policy schedule --plan-from run")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{", "is damaged"),
        ("{}", "no format version"),
        ('{"format_version": 1}', "is damaged"),
        ('{"format_version": 2}', "version 2"),
    ],
)
def test_bad_parameters_are_refused_by_name(refused, text, cause):
    Path("params.json").write_text(text)
    message = refused(baselines, "--params-from .")
    assert "params.json" in message and cause in message


@pytest.mark.parametrize(
    ("policy", "params", "cause"),
    [
        ("heuristic", {"for_blind": "Depthwise"}, "for_blind must be one of auto, none, attention"),
        ("heuristic", {"deepest_first": "false"}, "deepest_first must be true or false"),
        ("heuristic", {"max_rent": "4.0"}, "max_rent must be a number"),
        ("heuristic", {"max_seeds": None}, "max_seeds must be a whole number"),
        ("heuristic", {"max_seeds": True}, "max_seeds must be a whole number"),
        ("heuristic", {"blend": "Linear"}, "one of linear, sigmoid, gated"),
        ("heuristic", {"max_seed": 2}, "unknown key 'max_seed'. The keys here are: first_epoch"),
        ("schedule", {"block1": [0, "cnn.Norm", "linear"]}, "block1 must be null, or [epoch, blueprint, blend]"),
        ("lookup", {"block1/faint": ["0", "cnn.norm", "linear"]}, "block1/faint must be null"),
    ],
)
def test_parameters_are_checked_against_their_flags_types_and_choices(refused, policy, params, cause):
    Path("params.json").write_text(json.dumps({"format_version": 1, "policy": policy, "params": params}), "utf-8-sig")
    assert cause in refused(baselines, "--params-from . --policy", policy)


@pytest.mark.usefixtures("brief_zoo")
@pytest.mark.parametrize("folder", sorted(ROOT.glob("benchmarks/results/tuned_*")), ids=lambda folder: folder.name)
def test_the_published_parameters_pass_that_check(folder):
    flags = "--eval-episodes 0 --run-dir run --policy", folder.name.rpartition("_")[2], "--params-from", folder
    run(baselines, *flags, *["--env-id zoo"] * ("zoo" in folder.name), tiny="zoo" not in folder.name)
    assert json.loads(Path("run/params.json").read_bytes()) == json.loads((folder / "params.json").read_bytes())


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda raw: b"", "is empty"),
        (lambda raw: gzip.compress(b""), "is empty"),
        (lambda raw: raw[:-30], "is cut short"),
        (lambda raw: b"".join(gzip.decompress(raw).splitlines(True)[:-1]), "has 1 of 2 episodes"),
        (lambda raw: gzip.decompress(raw).replace(b'_version": 1', b'_version": 9'), "has format version 9"),
        (lambda raw: b"task,score\n1,2\n", "not a recording"),
    ],
)
def test_a_bad_recording_is_refused_by_name(change, cause):
    Path("bad.gz").write_bytes(change((V1 / "recording.jsonl.gz").read_bytes()))
    with pytest.raises(UserError, match=f"bad.gz .*{cause}"):
        read_recording(Path("bad.gz"))
