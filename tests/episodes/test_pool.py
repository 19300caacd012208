"""Episodes of one task share their work."""

import pytest
import torch
from helpers import environment, planting, same

from esper_core import WAIT
from esper_harness.episodes.pool import Pool
from esper_harness.tasks.environment import Environment


@pytest.mark.parametrize("flags", ["", "--host-optimizer adamw --amp --amp-dtype fp16"])
def test_a_group_shares_its_work_while_it_acts_alike_and_each_member_gets_what_it_would_alone(flags, monkeypatch):
    setup = environment("--epochs 6 --host-kinds healthy", flags).setup
    first = Environment(setup).reset(0)
    conv, norm = planting(first, 0, "cnn.conv_light", "gated"), planting(first, 1, "cnn.norm")
    plans = [[WAIT] * 6, [WAIT, conv, *[WAIT] * 4], [WAIT, conv, WAIT, norm, WAIT, WAIT], [WAIT] * 6]
    epochs, real, results = [], Environment.train_epoch, []
    monkeypatch.setattr(Environment, "train_epoch", lambda env, action: epochs.append(1) or real(env, action))
    for copyable in (True, False):
        monkeypatch.setattr(setup.task, "copyable", copyable)
        pool = Pool(setup, 4, 0)
        pool.reset([0] * 4)
        for actions in zip(*plans, strict=True):
            pool.play_epoch(actions)
        results.append((pool.episodes, [env.host.state_dict() for env in pool.local.envs.values()], len(epochs)))
    assert results[0][0] == results[1][0] and all(map(same, results[0][1], results[1][1]))
    assert [count for *_, count in results] == [6 + 5 + 3, 14 + 4 * 6]


def test_a_forks_optimiser_still_unscales_by_itself(monkeypatch):
    env = environment("--amp --amp-dtype fp16")
    monkeypatch.setattr(
        type(env.task), "optimizer", lambda _, host, m: torch.optim.AdamW(host.parameters(), fused=True)
    )
    env.reset(0)
    fork = env.fork()
    for member in (env, fork):
        member.host.head[1].weight.register_hook(lambda grad: grad * torch.inf)
        member.play_epoch(WAIT)
    assert fork.growth.progress.steps == env.growth.progress.steps == 1
