import functools
import math

import pytest
import torch
from helpers import ROOT, Recall, curve, events, growth_lines, parasitised, train_on

import ppo_lstm_factored as ppo
from esper_core import Episode
from esper_harness.episodes.episode_log import summarise
from esper_harness.runs.alerts import RULES, Monitor
from esper_harness.tasks.settings import Alerts


def alerts():
    return {line["alert"]: line for line in growth_lines("run") if line["event"] == "alert"}


def paying(pay):
    return functools.partial(Recall, pay=pay)


def test_no_alert_fires_on_a_healthy_run():
    train_on(Recall, "--update-epochs 2", updates=16)
    assert not alerts()
    assert not events("run").Tags()["histograms"]


def deaf_value(agent):
    agent.value_head[0].requires_grad_(False).weight.zero_()


def saturated(agent):
    agent.lstm[0].bias_hh.data.fill_(20)


def certain(agent):
    agent.op_head.bias.data[0] = 20


@pytest.mark.parametrize(
    ("alert", "envs", "flags", "sabotage"),
    [
        ("entropy_collapse", Recall, "", certain),
        ("kl_spike", Recall, "--learning-rate 1 --target-kl None", None),
        ("ratio_explosion", Recall, "--learning-rate 0.5 --clip-coef 1e6 alert_ratio=1.9", None),
        ("value_collapse", Recall, "", deaf_value),
        ("non_finite", paying(lambda reward, step: reward * (math.nan if step == 9 else 1)), "", None),
        ("gradient_drift", paying(lambda reward, step: reward * (1e5 if step > 16 else 1)), "", None),
        ("lstm_saturation", Recall, "", saturated),
    ],
)
def test_each_alert_fires_once_on_its_fault(monkeypatch, capsys, alert, envs, flags, sabotage):
    real = ppo.parameter_groups
    monkeypatch.setattr(ppo, "parameter_groups", lambda agent: (sabotage and sabotage(agent), real(agent))[1])
    train_on(envs, "alert_warmup=0 --warmup-updates 0 --update-epochs 2", flags, updates=5)
    assert alert in alerts()
    assert capsys.readouterr().out.count(f"ALERT {alert}") == 1
    assert curve("run", f"health/alert/{alert}") == [1]
    assert "detail/ratios" in events("run").Tags()["histograms"]
    if alert == "ratio_explosion":
        assert "at rollout step" in alerts()[alert]["finding"]


def test_ransomware_and_hacking_alerts_fire_on_episodes_with_a_parasite():
    metrics = summarise(Episode(0, [parasitised()]), 0, {}).metrics
    fired = Monitor().check(metrics, 0.5, Alerts(alert_warmup=0))
    assert [alert["alert"] for alert in fired] == ["ransomware", "reward_hacking"]


def test_alerts_wait_for_the_warm_up_follow_their_flags_and_detail_ends():
    monitor, limits = Monitor(), Alerts(alert_warmup=2, alert_kl=0.1, alert_detail_updates=2)
    seen = [(len(monitor.check({"losses/approx_kl": 0.2}, 0, limits)), monitor.detail_left) for _ in range(5)]
    assert seen == [(0, 0), (0, 0), (1, 2), (0, 1), (0, 0)]
    assert not Monitor().check({"losses/approx_kl": 0.2}, 0, Alerts(alert_warmup=0))


def test_the_docs_explain_every_alert():
    page = (ROOT / "docs/runs.md").read_text()
    assert all(f"| `{rule.name}` |" in page for rule in RULES)


def test_statistics_cost_one_sync(monkeypatch):
    syncs, real = [], torch.Tensor.tolist
    monkeypatch.setattr(torch.Tensor, "tolist", lambda self: syncs.append(self.shape) or real(self))
    train_on(Recall, "--update-epochs 2 --target-kl None", updates=1)
    # The environment's 8; one for each gradient step's losses and norms; one for the advantage and LSTM statistics.
    assert len(syncs) == 8 + 4 + 1
