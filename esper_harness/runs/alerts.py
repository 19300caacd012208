"""The health monitor. It reads what a script logs anyway; a rule whose tags are not logged stays silent."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from esper_harness.tasks.settings import Alerts

Metrics = Mapping[str, float]
ENTROPY, TRUNK_NORM = "losses/entropy_share/", "health/grad_norm/trunk"


def entropy_collapse(m: Metrics, limits: Alerts) -> str | None:
    share = max(m[ENTROPY + "op"], *(value for tag, value in m.items() if tag.startswith(ENTROPY)))
    early = m["progress"] < 0.5
    return f"no head has more than {share:.1%} of its entropy left" if early and share < limits.alert_entropy else None


def kl_spike(m: Metrics, limits: Alerts) -> str | None:
    return f"approx_kl is {m['losses/approx_kl']:.3g}" if m["losses/approx_kl"] > limits.alert_kl else None


def ratio_explosion(m: Metrics, limits: Alerts) -> str | None:
    where = f"at rollout step {m['health/ratio_max_step']:.0f} of environment {m['health/ratio_max_env']:.0f}"
    return (
        f"a ratio reached {m['health/ratio_max']:.3g}, {where}" if m["health/ratio_max"] > limits.alert_ratio else None
    )


def value_collapse(m: Metrics, limits: Alerts) -> str | None:
    values, returns = m["health/value_std"], m["health/return_std"]
    flat = values < limits.alert_value_spread * returns
    return f"values vary by {values:.2g} while returns vary by {returns:.2g}" if flat else None


def non_finite(m: Metrics, limits: Alerts) -> str | None:
    tags = [tag for tag, value in m.items() if not math.isfinite(value)]
    return f"not finite: {', '.join(tags[:4])}" if tags else None


def gradient_drift(m: Metrics, limits: Alerts) -> str | None:
    norm, usual = m[TRUNK_NORM], m["usual_norm"]
    drifted = max(norm, usual) > limits.alert_gradient_drift * min(norm, usual)
    return f"the trunk's gradient norm is {norm:.3g}, against a usual {usual:.3g}" if drifted else None


def lstm_saturation(m: Metrics, limits: Alerts) -> str | None:
    share = m["health/lstm_saturation"]
    return f"{share:.0%} of the LSTM's outputs are saturated" if share > limits.alert_lstm_saturation else None


def in_episodes(tag: str, what: str) -> Callable[[Metrics, Alerts], str | None]:
    return lambda m, limits: f"{m[tag]:.0%} of recent episodes {what}" if m[tag] > limits.alert_episodes else None


class Rule(NamedTuple):
    name: str
    check: Callable[[Metrics, Alerts], str | None]
    waits_for_warmup: bool
    remedy: str


RULES = (
    Rule("entropy_collapse", entropy_collapse, True, "raise --ent-coef, or set --ent-target"),
    Rule("kl_spike", kl_spike, True, "lower --learning-rate or --target-kl"),
    Rule("ratio_explosion", ratio_explosion, True, "lower --learning-rate or --update-epochs"),
    Rule("value_collapse", value_collapse, True, "raise --vf-coef, or bring returns near 1 with --reward-scale"),
    Rule("non_finite", non_finite, False, "check your reward for NaN, lower --learning-rate, or drop --amp"),
    Rule("gradient_drift", gradient_drift, True, "lower --learning-rate, and look for a jump in reward/*"),
    Rule("lstm_saturation", lstm_saturation, True, "lower --learning-rate, or keep your features between -1 and 1"),
    Rule(
        "ransomware",
        in_episodes("growth/ransomware", "end dependent on a seed that brought no gain"),
        False,
        "look at growth/contribution/* for the blueprint at fault, and remove it or cull sooner",
    ),
    Rule(
        "reward_hacking",
        in_episodes("growth/hacking", "end with a seed that claims over five times the gain"),
        True,
        "pay for accuracy and not for contribution: --reward-mode score",
    ),
    Rule("rollbacks", in_episodes("growth/rolled_back", "were rolled back"), False, "lower --host-lr"),
)


@dataclass(slots=True)
class Monitor:
    """Its fields go into the checkpoint, so a resumed run neither repeats nor forgets an alert."""

    updates: int = 0
    detail_left: int = 0
    usual_norm: float | None = None
    fired: list[str] = field(default_factory=list)

    def check(self, metrics: Metrics, progress: float, limits: Alerts) -> list[dict[str, str]]:
        """The alerts that fire for the first time."""
        self.updates = self.updates + 1
        self.detail_left = max(0, self.detail_left - 1)
        known = {**metrics, "progress": progress} | ({"usual_norm": self.usual_norm} if self.usual_norm else {})
        alerts = []
        for rule in RULES:
            if rule.name in self.fired or (rule.waits_for_warmup and self.updates <= limits.alert_warmup):
                continue
            try:
                finding = rule.check(known, limits)
            except KeyError:
                continue
            if finding:
                self.fired.append(rule.name)
                self.detail_left = limits.alert_detail_updates
                alerts.append({"event": "alert", "alert": rule.name, "finding": finding, "remedy": rule.remedy})
        if math.isfinite(norm := metrics.get(TRUNK_NORM, math.nan)):
            self.usual_norm = 0.9 * (self.usual_norm or norm) + 0.1 * norm
        return alerts
