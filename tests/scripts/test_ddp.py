import os
import signal
from difflib import SequenceMatcher
from pathlib import Path

import pytest
import torch
from helpers import (
    ROOT,
    TINY,
    TINY_PPO,
    curve,
    finish,
    free_port,
    growth_lines,
    rows,
    run,
    same,
    start,
    start_ranks,
    wait_until,
    weights,
)

import ppo_lstm_factored as ppo
import ppo_lstm_factored_ddp as ddp
from esper_core import UserError
from esper_harness.base.checkpoint import load_checkpoint
from esper_harness.base.machine import Machine
from esper_harness.base.ranks import local_cores
from esper_harness.runs.recording import read_recording

# Several runs in one pair of ranks. Each rank saves its own final weights.
RANKS = """
import math, sys, torch, torch.distributed as dist
import ppo_lstm_factored_ddp as ddp
from esper_core import WAIT, Op
from esper_harness.runs import evaluation
from helpers import parse
from helpers import TINY, TINY_PPO, words

evaluation.draw_timeline = lambda *arguments: None
dist.init_process_group("gloo")
me, train, encode = dist.get_rank(), ddp.train, sys.modules["esper_harness.episodes.vector"].encode

def go(name, flags, reward=None):
    def keeping(*arguments):
        agent = train(*arguments)
        torch.save(agent.state_dict(), f"{name}{me}.pt")
        return agent
    ddp.train = keeping
    ddp.main.__wrapped__(parse(ddp.Args, words(TINY, TINY_PPO, "--run-dir", name, flags)), reward=reward)

go("first", "--total-timesteps 16 --num-envs 4 --eval-episodes 5 --record first.gz --record-episodes 5 --eval-every 1")
go("ungrouped", "--total-timesteps 16 --group-size 1 --eval-episodes 0")
go("stopped", "--target-kl 1e-12 --eval-episodes 0")
calls = iter(range(999))
go("skipped", "--total-timesteps 48 --eval-episodes 0",
   lambda before, action, after: {"x": math.nan if next(calls) == 9 and me == 1 else after.val_accuracy / 100})
go("amp", "--amp --amp-dtype fp16 --eval-episodes 0")
go("compiled", "--amp --compile --compile-backend aot_eager --epochs 1 --total-timesteps 8 --slots head.0 "
   "--host-kinds healthy --eval-episodes 0")

def only_waiting(states, *rest):
    obs = encode(states, *rest)
    obs.legal[:, 1:] &= me == 0
    return obs

sys.modules["esper_harness.episodes.vector"].encode = only_waiting
go("idle", "--eval-episodes 0")
dist.destroy_process_group()
"""


def test_the_ddp_script_differs_from_the_plain_one_only_in_its_marked_lines():
    plain, marked = ((ROOT / f"ppo_lstm_factored{end}.py").read_text().splitlines() for end in ("", "_ddp"))
    for change, first, last, start_of_new, end_of_new in SequenceMatcher(None, plain, marked, False).get_opcodes():
        new = marked[start_of_new:end_of_new]
        if change != "equal":  # marked lines may take the place of one plain line
            assert new and all(line.endswith("# ddp") for line in new) and last - first <= 1, (plain[first:last], new)


def test_one_rank_without_torchrun_reproduces_the_plain_script_and_they_resume_each_other():
    constant = "anneal_lr=false anneal_ent=false"
    run(ppo, constant, "--run-dir plain --total-timesteps 64")
    run(ddp, constant, "--run-dir mixed --total-timesteps 16")
    run(ppo, "--resume mixed --total-timesteps 32", tiny=False)
    run(ddp, "--resume mixed --total-timesteps 64", tiny=False)
    assert same(weights("plain"), weights("mixed"))
    assert rows("plain") == rows("mixed")


def test_two_ranks_agree_with_each_other_and_with_one_rank():
    Path("ranks.py").write_text(RANKS)
    for process in start_ranks("ranks.py"):
        finish(process)
    for name in ("first", "ungrouped", "stopped", "skipped", "amp", "compiled", "idle"):
        assert same(torch.load(f"{name}0.pt"), torch.load(f"{name}1.pt")), name
    assert curve("stopped", "charts/gradient_steps") == [2, 2]
    assert curve("skipped", "health/skipped_steps") == [0, 4, 0]
    assert {line["episode"] % 4 for line in growth_lines("idle")} == {0, 1}
    assert len({line["task"] for line in growth_lines("first") if line["episode"] != "evaluation"}) == 2

    run(ppo, "--run-dir one_first --total-timesteps 16 --eval-episodes 5 --record one.gz --record-episodes 5")
    run(ppo, "--resume one_first --eval-every 1", tiny=False)
    assert curve("first", "eval/score")[-1] == pytest.approx(curve("one_first", "eval/score")[-1], abs=1e-4)
    run(ppo, "--run-dir one_ungrouped --total-timesteps 16 --group-size 1 --eval-episodes 0")
    for name in ("first", "ungrouped"):
        torch.testing.assert_close(weights(name), weights(f"one_{name}"), atol=2e-5, rtol=1e-4)
        for tag in ("losses/policy_loss", "losses/entropy", "health/advantage_std", "health/grad_norm/trunk"):
            assert curve(name, tag) == pytest.approx(curve(f"one_{name}", tag), rel=1e-3, abs=1e-6)
    assert rows("first") == rows("one_first")
    assert len(read_recording(Path("first.gz"))) == 5


def test_torchrun_starts_the_script_on_two_nodes():
    nodes = f"-m torch.distributed.run --nnodes 2 --master-addr 127.0.0.1 --master-port {free_port()} --node-rank"
    flags = TINY, TINY_PPO, "--total-timesteps 16 --eval-episodes 0 --run-dir run"
    for node in [start(nodes, rank, "--run-path", ROOT / "ppo_lstm_factored_ddp.py", *flags) for rank in "01"]:
        finish(node)
    assert len(curve("run", "charts/episodic_return")) == 4


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "silent"])
def test_a_lost_rank_ends_the_other_with_a_message(number):
    flags = TINY, TINY_PPO, "--total-timesteps 1000000 --run-dir run --ddp-timeout 6"
    first, second = start_ranks("-m ppo_lstm_factored_ddp", *flags)
    try:
        wait_until(Path("run/checkpoint.pt").exists)
        os.kill(second.pid, number)
        assert "rank 0 lost contact with another rank" in finish(first, 1)
    finally:
        for process in (first, second):
            process.communicate(timeout=0)
    step, real = load_checkpoint("run")["step"], ppo.Run.save

    def stop(self, content):
        real(self, content)
        raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(ppo.Run, "save", stop)
        run(ddp, "--resume run", tiny=False)
    assert load_checkpoint("run")["step"] == step + 16


def test_a_rank_takes_its_gpu_from_local_rank_and_its_share_of_the_cores(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(12), raising=False)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "3")
    monkeypatch.setattr("esper_harness.base.ranks.CPU_QUOTA", Path("cpu.max"))
    for quota, cores in (("550000 100000", 2), ("max 100000", 4)):
        Path("cpu.max").write_text(quota)
        assert local_cores() == cores
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert (Machine().device, local_cores()) == (torch.device("cuda", 1), 4)
    monkeypatch.setenv("LOCAL_RANK", "2")
    with pytest.raises(UserError, match="local rank 2 has no GPU"):
        Machine().check()


def test_a_distributed_error_that_is_no_lost_contact_keeps_its_own_cause(monkeypatch, refused):
    def fail(*arguments):
        raise torch.distributed.DistBackendError("NCCL error: invalid usage\nLast error:\nDuplicate GPU detected")

    monkeypatch.setattr(ddp, "train", fail)
    message = refused(ddp, status=1)
    assert "Duplicate GPU detected" in message and "lost contact" not in message
