"""What PPO logs about an update, and what the alerts watch."""

import math
from typing import Any

from torch import Tensor

from esper_harness.base.machine import fetch
from esper_harness.base.ranks import gather_columns
from esper_harness.controllers.encoding import HEADS


def ppo_metrics(history: list[dict[str, float]], rollout: Any, advantages: Tensor, ratios: Tensor) -> dict[str, float]:
    """`history` has each gradient step's statistics. The tensors are [steps, envs]."""
    good = [stats for stats in history if all(map(math.isfinite, stats.values()))]
    metrics = {tag: sum(stats[tag] for stats in good or history) / len(good or history) for tag in history[0]}
    metrics["charts/gradient_steps"] = len(history)
    metrics["health/skipped_steps"] = len(history) - len(good)
    metrics["losses/entropy"] = sum(metrics[f"losses/head_entropy/{head}"] for head in HEADS)
    for head in HEADS:
        if (most := metrics.pop(f"losses/max_entropy/{head}")) > 0:
            metrics[f"losses/entropy_share/{head}"] = metrics[f"losses/head_entropy/{head}"] / most

    advantages, values, ratios = map(gather_columns, (advantages, rollout.values, ratios))
    health = {
        "health/advantage_mean": advantages.mean(),
        "health/advantage_std": advantages.std(correction=0),
        "health/return_std": (advantages + values).std(correction=0),
        "health/value_std": values.std(correction=0),
        "health/ratio_max": ratios.max(),
        "health/ratio_max_step": ratios.argmax() // ratios.shape[1],
        "health/ratio_max_env": ratios.argmax() % ratios.shape[1],
    }
    if len(rollout.memory):
        health["health/lstm_saturation"] = (rollout.memory[:, 0].abs() > 0.99).float().mean()
        health["health/lstm_cell_rms"] = rollout.memory[:, -1].square().mean().sqrt()  # of a GRU, its only state
    metrics |= fetch(health)
    if not values.any():  # there is no critic
        del metrics["health/value_std"]
        return metrics
    unexplained = metrics["health/advantage_std"] / max(metrics["health/return_std"], 1e-8)
    return metrics | {"losses/explained_variance": 1 - unexplained * unexplained}
