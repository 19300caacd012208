import copy
import math

import pytest
import torch
from helpers import LENIENT, Garden, curve, growth_lines, only, rows, run, same

import ppo_lstm_factored as ppo
from esper_core import WAIT, RewardConfig, Stage, make_reward


def trained(**options):
    garden = Garden(rules=LENIENT, **options)
    for _ in range(4):
        garden.epoch(batches=8)
    return garden


@pytest.mark.parametrize(
    ("cause", "damage"),
    [
        ("non-finite loss", lambda head: head.bias.fill_(math.nan)),
        ("loss spike", lambda head: head.weight.mul_(-20)),
    ],
)
def test_a_ruined_epoch_is_undone_and_never_snapshotted(cause, damage):
    garden = trained()
    good = copy.deepcopy(garden.host.state_dict())
    with torch.no_grad():
        damage(garden.host.head[1])
    assert garden.epoch().rollbacks == 1
    assert garden.grower.events[0].items() > {"event": "rollback", "epoch": 5, "cause": cause}.items()
    assert same(good, garden.host.state_dict())
    assert not garden.optimizer.state
    garden.host.block1[0].weight.data.fill_(math.inf)
    assert garden.epoch().rollbacks == 2
    assert same(good, garden.host.state_dict())


def test_a_blending_seed_that_emits_nan_is_culled_the_controller_pays_and_training_goes_on():
    garden = trained(blueprints=only(lambda x, w, training: x * w * (math.nan if training else 1.0)))
    before = garden.plant(0, "cnn.test")
    assert before.slots[0].stage == Stage.BLENDING
    after = garden.epoch()
    assert (after.rollbacks, after.slots[0].stage, after.val_loss) == (1, Stage.EMBARGOED, before.val_loss)
    assert make_reward(RewardConfig(), 1.0)(before, WAIT, after)["rollback"] == pytest.approx(-0.2)
    assert garden.epoch(batches=8).val_loss < after.val_loss


def test_a_diverging_learning_rate_is_rolled_back_penalised_and_reported():
    run(ppo, "--host-lr 1e18 --host-max-grad-norm 0 --host-batches 2 --run-dir run")
    assert all(penalty < 0 for penalty in curve("run", "reward/rollback"))
    assert all(int(row["rollbacks"]) > 0 and math.isfinite(float(row["score"])) for row in rows("run"))
    assert [line["alert"] for line in growth_lines("run") if "alert" in line] == ["rollbacks"]
