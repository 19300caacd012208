"""The CUDA path. Without a GPU these tests run on a stand-in for one; `--device cpu` rehearses them all."""

import copy
import math
import warnings
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from fake_gpu import pretend_to_have_a_gpu
from helpers import TINY, TINY_PPO, curve, environment, finish, planting, rows, run, start, weights
from torch import nn
from torch.export.passes import move_to_device_pass

import bc_factored as bc
import branching_factored as branching
import esper_core as core
import heuristic_baseline as baselines
import iql_factored as iql
import ppo_lstm_factored as ppo
import ppo_lstm_factored_ddp as ddp
from esper_core import WAIT
from esper_harness import merge_seeds
from esper_harness.base.machine import Machine
from esper_harness.growth.host_calls import cross_entropy
from esper_harness.growth.seed_sets import IDENTITY_BLUEPRINTS, KNOWN_BLUEPRINTS
from esper_harness.own_loop.grower import Grower
from esper_harness.own_loop.loading import load_grown

PLAN = "--policy schedule --plan 0:block1:cnn.conv_light:gated 1:block2:cnn.norm:linear"


@pytest.fixture(autouse=True)
def device(request, stand_in, monkeypatch):
    with pretend_to_have_a_gpu(monkeypatch) if stand_in else nullcontext():
        yield torch.device(request.config.getoption("--device") or "cuda")


@pytest.fixture
def stand_in(request):
    return request.config.getoption("--device") is None and not torch.cuda.is_available()


@pytest.fixture
def no_stand_in(stand_in):
    if stand_in:
        pytest.skip("the stand-in does not reach other processes, compiled code or autocast")


@pytest.fixture
def there(device):
    """The flag that puts a script on the device."""
    return "--cuda" if device.type == "cuda" else "--no-cuda"


@pytest.fixture
def real_gpu(device, stand_in):
    if stand_in or device.type != "cuda":
        pytest.skip("a CPU cannot rehearse this")


def scores(folder):
    return [float(row["score"]) for row in rows(folder)]


def test_the_stand_in_notices_a_missing_move(stand_in, monkeypatch):
    if not stand_in:
        pytest.skip("a real device needs no such test")
    with pytest.raises(RuntimeError, match="same device"):
        nn.Linear(2, 2).to("cuda")(torch.ones(1, 2))
    loop = Loop(torch.device("cuda"))
    monkeypatch.setattr("esper_harness.growth.batches.to_device", lambda batch, device: batch)
    with pytest.raises(RuntimeError, match="same device"):
        loop.epoch()


@pytest.mark.parametrize(
    ("script", "flags"),
    [(ddp, ""), *((ppo, flags) for flags in ("--amp --amp-dtype fp16", "--amp", "--num-workers 2", "--compile"))],
)
def test_ppo_trains_and_evaluates(there, device, script, flags, capsys, request):
    if flags in ("--amp", "--num-workers 2", "--compile"):
        request.getfixturevalue("no_stand_in")
    run(script, there, "--host-kinds healthy --total-timesteps 64 --run-dir run", flags)
    assert f"shapes on {device.type}" in capsys.readouterr().out
    assert all(map(math.isfinite, scores("run"))) and sum(curve("run", "growth/germinations")) > 0
    assert all(x.isfinite().all() and x.device.type == "cpu" for x in weights("run").values())
    assert "fp16" in flags or curve("run", "health/skipped_steps")[-1] == 0


@pytest.mark.parametrize("flags", ["", "--amp", "--compile"])
def test_the_stream_trains_and_its_twins_agree_with_the_cpus(there, flags, request):
    if flags:
        request.getfixturevalue("no_stand_in")
    small = "--env-id stream --epochs 3 --num-envs 8 --total-timesteps 48 --eval-episodes 24 --eval-every 0"
    run(ppo, small, there, flags, "--run-dir device", tiny=False)
    run(ppo, small, "--no-cuda --run-dir cpu", tiny=False)
    ours, theirs = (sum(float(row["twin_accuracy"]) for row in rows(folder)) / 24 for folder in ("device", "cpu"))
    assert ours == pytest.approx(theirs, abs=2) and all(x.isfinite().all() for x in weights("device").values())


def test_one_rank_under_torchrun_and_its_checkpoint_moves_to_the_cpu_and_back(there, no_stand_in):
    launcher = "-m torch.distributed.run --standalone --nproc-per-node 1 -m ppo_lstm_factored_ddp"
    finish(start(launcher, TINY, TINY_PPO, there, "--run-dir run"))
    run(ppo, there, "--run-dir plain")
    torch.testing.assert_close(weights("run"), weights("plain"), atol=2e-2, rtol=0)
    run(ppo, "--resume run --total-timesteps 48 --no-cuda", tiny=False)
    run(ppo, "--resume run --total-timesteps 64", there, tiny=False)
    assert len(curve("run", "losses/value_loss")) == 4


@pytest.mark.parametrize("flags", ["", "--env-id text --data a.txt"])
def test_waiting_scores_zero(there, flags):
    Path("a.txt").write_text("to be or not to be, that is the question. " * 200)
    run(baselines, there, "--policy none --host-batches 4 --eval-episodes 6 --run-dir run", flags)
    assert scores("run") == pytest.approx([0] * 6, abs=0.1)


def test_an_episode_and_its_controls_agree_with_the_cpus(there):
    flags = "--host-kinds healthy --host-optimizer adamw --host-lr 0.003 --host-batches 2 --epochs 6 --controls"
    run(baselines, PLAN, flags, "--run-dir cpu")
    run(baselines, PLAN, flags, there, "--run-dir device")
    for ours, theirs in zip(rows("device"), rows("cpu"), strict=True):
        for column in ("plan", "final_params", "train_flops", "twin_train_flops", "inference_flops"):
            assert ours[column] == theirs[column]
        assert float(ours["loss"]) == pytest.approx(float(theirs["loss"]), rel=0.02)
        assert float(ours["scratch_score"]) == pytest.approx(float(theirs["scratch_score"]), abs=3)


@pytest.mark.parametrize("script", [bc, iql])
def test_offline_learners_train(there, script):
    run(baselines, there, PLAN, "--record teacher.gz --record-episodes 4 --run-dir teacher")
    run(script, there, "--recording teacher.gz --hidden-size 16 --batch-episodes 4 --total-timesteps 64 --run-dir run")
    assert all(x.isfinite().all() for x in weights("run").values()) and len(scores("run")) == 2


@pytest.mark.usefixtures("brief_zoo")
def test_the_zoo_is_explored_cloned_and_trained_on(there, monkeypatch):
    monkeypatch.setattr(branching, "FIT_STEPS", 5)
    zoo = f"--env-id zoo --host-kinds table cnn/probe gpt/frozen --epochs 3 --num-envs 4 --hidden-size 16 {there}"
    small = "--branches 2 --episodes 4 --exploration 3 --clone-states 20 --clone-steps 3"
    run(branching, zoo, small, "--eval-episodes 0 --run-dir start", tiny=False)
    run(ppo, zoo, "--init-from start --group-size 2 --total-timesteps 12 --eval-episodes 3 --run-dir run", tiny=False)
    assert len(scores("run")) == 3 and all(map(math.isfinite, scores("run")))


@torch.no_grad()
def test_an_export_runs_on_either_device(there, device):
    with torch.enable_grad():
        run(baselines, there, PLAN, "--epochs 6 --host-kinds healthy --export grown.pt2 --run-dir run")
    x, program, module = torch.randn(5, 1, 14, 14), torch.export.load("grown.pt2"), load_grown("grown.pt2").eval()
    expected = program.module()(x)
    assert any(slot.state.alpha > 0 for slot in module.slots)
    moved = move_to_device_pass(torch.export.load("grown.pt2"), device).module()
    for model in (moved, program.module().to(device), module.to(device)):
        with Machine().full_precision():
            torch.testing.assert_close(model(x.to(device)).cpu(), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("flags", ["", "--amp", "--host-optimizer adamw --amp --amp-dtype fp16"])
def test_an_epoch_waits_for_the_device_once(real_gpu, flags):
    env = environment("--cuda --host-batches 3 --epochs 8 --host-kinds healthy", flags)
    env.play_epoch(planting(env.reset(0), 0, "cnn.conv_light", "gated"))
    env = env.fork()
    env.play_epoch(WAIT)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            env.play_epoch(WAIT)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    syncs = [f"{Path(w.filename).name}:{w.lineno}" for w in caught if "called a synchronizing" in str(w.message)]
    assert len(syncs) == 1, syncs


def test_the_data_stays_on_the_device_and_can_be_released(real_gpu):
    env = environment("--cuda")
    held, size = torch.cuda.memory_allocated(), env.task.data.tensors["train_x"].nbytes
    del env
    assert torch.cuda.memory_allocated() <= held - size


class Loop:
    """A user's loop. Its validation batch stays on the CPU, as a DataLoader's would."""

    def __init__(self, device, tokens=False, wrap=lambda host: host, **options):
        torch.manual_seed(0)
        self.x = torch.randint(4, (32, 6)) if tokens else torch.randn(32, 1, 6, 6)
        self.y = self.x.roll(1, 1) if tokens else torch.arange(32) % 4
        self.host = (core.gpt_host(6, 4, (16, 16), {}) if tokens else core.cnn_host(1, 4, (8, 8), {})).to(device)
        self.model, self.optimizer = wrap(self.host), torch.optim.AdamW(self.host.parameters(), 0.01)
        self.grower = Grower(self.model, self.optimizer, [(self.x, self.y)], 8, **options)
        self.scaler = torch.amp.GradScaler(device.type, enabled=False)

    def epoch(self, action=WAIT, dtype=None):
        device = next(self.host.parameters()).device
        self.grower.act(action)
        for _ in range(4):
            with torch.autocast(device.type, dtype, enabled=dtype is not None):
                loss = cross_entropy(self.model(self.x.to(device)), self.y.to(device))
            self.scaler.scale(loss).backward()
            self.grower.step(loss, self.scaler)
            self.scaler.step(self.optimizer)
            self.scaler.update()
            self.optimizer.zero_grad()
        return self.grower.end_epoch()

    def plant(self, name="identity.bypass_conv", dtype=None):
        return self.epoch(planting(self.grower.state, 1, name), dtype)


@pytest.mark.parametrize("dtype", [None, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", [name for name in KNOWN_BLUEPRINTS if not name.endswith(("_onward", "identity.lora"))])
def test_every_seed_learns_in_a_users_loop(device, name, dtype, request):
    if dtype is not None:
        request.getfixturevalue("no_stand_in")
    tokens = name.startswith("transformer.") or name == "identity.attention"
    loop = Loop(device, tokens, blueprints={name: KNOWN_BLUEPRINTS[name]}, slots=("block1", "block2"))
    loop.scaler = torch.amp.GradScaler(device.type, init_scale=1024.0, enabled=dtype == torch.float16)
    loop.plant(name, dtype)
    seed = loop.grower.model.slots[1].seed
    before = copy.deepcopy(seed.state_dict())
    state = [loop.epoch(dtype=dtype) for _ in range(2)][-1]
    assert state.slots[1].alpha > 0 and state.val_loss < state.start_loss and state.rollbacks == 0
    assert all(x.device.type == device.type and x.isfinite().all() for x in seed.parameters())
    assert any(not torch.equal(x, before[key]) for key, x in seed.state_dict().items())


def test_a_rollback_restores_the_weights(device):
    loop = Loop(device)
    loop.epoch()
    good = copy.deepcopy(loop.host.state_dict())
    loop.host.head[1].bias.data.fill_(math.nan)
    assert loop.epoch().rollbacks == 1
    torch.testing.assert_close(loop.host.state_dict(), good, atol=0, rtol=0)


@pytest.mark.parametrize("onto_the_device", [False, True])
def test_a_growers_state_is_saved_on_one_device_and_goes_on_on_the_other(device, onto_the_device):
    cpu = torch.device("cpu")
    first, second = (
        Loop(d, blueprints=IDENTITY_BLUEPRINTS) for d in ((cpu, device) if onto_the_device else (device, cpu))
    )
    first.plant()
    for part in ("host", "optimizer", "grower"):
        torch.save(getattr(first, part).state_dict(), "state.pt")
        getattr(second, part).load_state_dict(torch.load("state.pt", weights_only=True))
    assert second.epoch().val_loss == pytest.approx(first.epoch().val_loss, rel=0.02)


def test_a_host_may_move_to_the_device_after_it_got_its_grower(device):
    loop = Loop(torch.device("cpu"), blueprints=IDENTITY_BLUEPRINTS)
    planted = loop.plant()
    loop.host.to(device)
    loop.optimizer.load_state_dict(loop.optimizer.state_dict())
    loop.epoch(planting(planted, 0, "identity.conv"))
    assert loop.epoch().val_loss < planted.val_loss


def test_a_grower_works_inside_ddp(device):
    backend = "nccl" if device.type == "cuda" else "gloo"
    torch.distributed.init_process_group(backend, store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        wrapped = Loop(device, wrap=nn.parallel.DistributedDataParallel, blueprints=IDENTITY_BLUEPRINTS)
        losses = [
            (loop.plant(), loop.epoch())[1].val_loss for loop in (wrapped, Loop(device, blueprints=IDENTITY_BLUEPRINTS))
        ]
    finally:
        torch.distributed.destroy_process_group()
    assert losses[0] == pytest.approx(losses[1], rel=0.01)


def test_a_pretrained_controller_grows_a_compiled_model(device, no_stand_in):
    loop = Loop(device, wrap=torch.compile, controller=ppo.load_controller("shapes"))
    states = [loop.epoch(loop.grower.decide()) for _ in range(4)]
    assert any(slot.alpha > 0 for slot in states[-1].slots) and states[-1].val_loss < states[0].val_loss


@pytest.mark.parametrize("controller", ["general", baselines.Everywhere("identity.lora")], ids=["general", "lora"])
def test_a_frozen_transformer_is_adapted(device, controller):
    host, x = core.gpt_host(6, 4, (16, 16), {}).requires_grad_(False).to(device), torch.randint(4, (32, 6))
    y = (x + 1) % 4
    grower = Grower(host, None, [(x, y)], controller=controller, steps=32)
    for _ in range(32):
        (loss := cross_entropy(host(x.to(device)), y.to(device))).backward()
        grower.step(loss)
    assert grower.state.done and grower.state.val_accuracy > grower.state.start_accuracy + 20
    if controller != "general":
        logits = host(x.to(device)).cpu()
        assert torch.allclose(merge_seeds(host)(x.to(device)).cpu(), logits, atol=1e-3)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.rnn, self.head = nn.Linear(3, 8), nn.LSTM(8, 8, batch_first=True), nn.Linear(8, 1)

    def forward(self, x):
        return self.head(self.rnn(self.embed(x))[0][:, -1])


def test_a_recurrent_regression_grows_and_costs_the_flops_that_it_costs_on_the_cpu(device):
    x, flops = torch.randn(16, 5, 3), []
    for where in (device, torch.device("cpu")):
        host, y = Recurrent().to(where), x.sum((1, 2))[:, None]
        optimizer = torch.optim.AdamW(host.parameters())
        grower = Grower(host, optimizer, [(x, y)], 2, baselines.Everywhere("identity.mlp"), slots=["embed"])
        for _ in range(2):
            (loss := F.mse_loss(host(x.to(where)), y.to(where))).backward()
            grower.step(loss)
            optimizer.step()
            grower.end_epoch()
        flops.append((grower.state.train_flops, grower.state.twin_flops))
    assert flops[0] == flops[1] and flops[0][0] > flops[0][1] > 0
