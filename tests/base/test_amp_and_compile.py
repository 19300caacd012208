import math
from pathlib import Path

import pytest
import torch
from helpers import (
    LENIENT,
    TINY,
    TINY_PPO,
    Garden,
    curve,
    environment,
    finish,
    growth_batch,
    noise_for,
    only,
    planting,
    replay,
    run,
    same,
    start,
    weights,
)

import ppo_lstm_factored as ppo
from esper_core import WAIT
from esper_harness.base.checkpoint import load_checkpoint, save_checkpoint
from esper_harness.base.machine import Machine
from esper_harness.tasks.environment import Environment, compiled_caller


def test_no_grad_inside_autocast_leaves_later_steps_their_gradients():
    layer, x = torch.nn.Linear(2, 2), torch.ones(1, 2)
    with Machine(cuda=False, amp=True).autocast():
        with torch.no_grad():
            layer(x)
        y = layer(x)
    y.sum().backward()
    assert y.dtype == torch.bfloat16 and layer.weight.grad.all()


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_hosts_and_seeds_learn_under_amp_as_they_do_without(dtype):
    losses = []
    for flags in ("", f"--amp --amp-dtype {dtype}"):
        env = environment("--host-kinds healthy --host-optimizer adamw --host-lr 0.003 --host-batches 2", flags)
        env.play_epoch(planting(env.reset(0), 0, "cnn.conv_light", "gated"))
        states = [env.play_epoch(WAIT) for _ in range(3)]
        losses.append((states[-1].train_loss, states[-1].slots[0].gradient_rms))
    assert losses[1] != losses[0]
    assert losses[1] == pytest.approx(losses[0], rel=0.25)  # so the seed's gradient was unscaled


def test_bf16_works_on_a_cpu_without_it():
    old_cpu = {"ONEDNN_MAX_CPU_ISA": "AVX2", "ATEN_CPU_CAPABILITY": "default"}
    finish(
        start("-m ppo_lstm_factored", TINY, TINY_PPO, "--amp --run-dir run --eval-episodes 0", env=old_cpu, cold=True)
    )
    assert curve("run", "health/skipped_steps") == [0, 0]


def test_each_environment_has_its_own_scaler_and_an_overflow_stays_in_it():
    first = environment("--amp --amp-dtype fp16 --host-kinds healthy")
    second = Environment(first.setup)
    for env in (first, second):
        env.reset(0)
    hook = first.host.head[1].weight.register_hook(lambda grad: grad * math.inf)
    assert [env.play_epoch(WAIT).rollbacks for env in (first, second)] == [0, 0]
    assert (first.scaler.get_scale(), second.scaler.get_scale()) == (512, 1024)
    assert not first.optimizer.state  # no momentum from the skipped step
    hook.remove()
    assert first.play_epoch(WAIT).rollbacks == 0


def test_a_scaler_copes_with_optimisers_that_have_no_gradients():
    env = environment("--amp --amp-dtype fp16")
    env.reset(0)
    env.host.requires_grad_(False)
    env.play_epoch(planting(env.play_epoch(WAIT), 0, "cnn.conv_light", "gated"))
    assert env.play_epoch(WAIT).rollbacks == 0
    assert env.growth.trainer.optimizers[env.growth.model.slots[0],].state


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize(("factor", "moves"), [(1.0, True), (math.inf, False)])
def test_a_seeds_overflow_is_skipped_and_never_reaches_its_weights(scaled, factor, moves):
    garden = Garden(blueprints=only(lambda x, w, _: x * w), rules=LENIENT)
    garden.grower.act(planting(garden.grower.state, 0, "cnn.test"))
    weight = garden.model.slots[0].seed.weight
    weight.register_hook(lambda grad: grad * factor)
    garden.grower.step(garden.backward(), torch.amp.GradScaler("cpu", init_scale=1.0, enabled=scaled))
    garden.optimizer.step()
    assert math.isfinite(weight.item()) and (weight.item() != 1) == moves


def test_the_policys_scaler_is_saved_and_restored():
    run(ppo, "--amp --amp-dtype fp16 --run-dir run --eval-episodes 0 --target-kl None")
    saved = load_checkpoint("run")
    save_checkpoint(Path("run/checkpoint.pt"), saved | {"scaler": saved["scaler"] | {"scale": 2.0}})
    run(ppo, "--resume run --total-timesteps 48", tiny=False)
    assert load_checkpoint("run")["scaler"]["scale"] == 2


@pytest.fixture
def graphs(monkeypatch):
    """Compile with a backend that notes each graph."""
    seen, real = [], torch.compile
    torch.compiler.reset()
    compiled_caller.cache_clear()

    def noting(graph, inputs):
        seen.append(graph.code)
        return graph.forward

    monkeypatch.setattr(torch, "compile", lambda function, **options: real(function, **options | {"backend": noting}))
    yield seen
    compiled_caller.cache_clear()


def test_the_update_compiles_once_without_breaks_and_checkpoints_move_both_ways(graphs):
    flags = "--host-kinds healthy --eval-episodes 0 anneal_lr=false anneal_ent=false"
    run(ppo, flags, "--run-dir plain --total-timesteps 80")
    run(ppo, flags, "--run-dir mixed --total-timesteps 16")
    run(ppo, "--resume mixed --total-timesteps 64 --compile", tiny=False)
    run(ppo, "--resume mixed --total-timesteps 80 --no-compile", tiny=False)
    assert len(set(curve("mixed", "growth/germinations"))) > 1
    assert sum("lstm_cell" in code for code in graphs) == sum("logratio" in code for code in graphs) == 1
    torch.testing.assert_close(weights("mixed"), weights("plain"), atol=1e-4, rtol=1e-4)


def test_host_blocks_do_not_recompile_as_seeds_come_and_go(graphs):
    env = environment("--compile --host-kinds healthy --epochs 8")
    env.reset(0)
    state, count = env.play_epoch(WAIT), len(graphs)
    for slot, blueprint in enumerate(("cnn.norm", "cnn.conv_heavy", "cnn.attention")):
        state = env.play_epoch(planting(state, slot, blueprint))
    env.play_epoch(next(action for action in state.legal if action.op == 2))
    env.reset(10)
    env.play_epoch(WAIT)
    assert len(graphs) == count > 0


def test_more_kinds_of_block_are_compiled_than_torch_keeps_for_one_function(graphs):
    env = environment("--compile")
    for number in range(8):
        env.reset(number)
        env.play_epoch(WAIT)
    assert len(graphs) >= compiled_caller.cache_info().currsize > 8


def test_a_failed_compile_is_reported(monkeypatch, refused):
    def broken(graph, inputs):
        raise RuntimeError("no C++ compiler")

    real = torch.compile
    torch.compiler.reset()
    compiled_caller.cache_clear()
    monkeypatch.setattr(torch, "compile", lambda function, **options: real(function, **options | {"backend": broken}))
    message = refused(ppo, "--compile", status=1)
    compiled_caller.cache_clear()
    assert "--compile" in message and "no C++ compiler" in message


def test_checkpointing_the_lstm_gives_the_same_gradients_with_less_memory():
    spec, obs, _ = growth_batch(48)
    results = []
    for recompute in (False, True):
        torch.manual_seed(0)
        agent, kept = ppo.Agent(spec, 32, 2, checkpoint_lstm=recompute), {}

        def keep(x, kept=kept):
            kept[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
            return x

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x):
            out = replay(agent, obs, noise=noise_for(obs))
        (out.logprob.sum() + out.value.sum()).backward()
        results.append(({name: p.grad for name, p in agent.named_parameters()}, sum(kept.values())))
    assert same(results[0][0], results[1][0])
    assert results[1][1] < 0.8 * results[0][1]


def test_timings_synchronise_the_device(monkeypatch):
    synced = []
    monkeypatch.setattr(Machine, "device", torch.device("cuda", 1))
    monkeypatch.setattr(torch.cuda, "synchronize", synced.append)
    Machine().synchronize()
    assert synced == [torch.device("cuda", 1)]


def test_an_epoch_costs_one_sync(monkeypatch):
    env, syncs = environment("--host-batches 3"), []
    env.play_epoch(planting(env.reset(0), 0, "cnn.conv_light"))
    for name in ("item", "tolist", "__bool__", "__float__", "__int__"):
        real = getattr(torch.Tensor, name)
        monkeypatch.setattr(torch.Tensor, name, lambda self, name=name, real=real: syncs.append(name) or real(self))
    env.play_epoch(WAIT)
    assert syncs == ["tolist"]
