"""What is logged about a finished episode, and how TensorBoard lays it out."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from esper_core import Episode, is_hacking, is_ransomware

COUNTED_EVENTS = (("germinated", "germinations"), ("culled", "culls"), ("fossilized", "fossils"))
CURVE_TAG = "eval/score"
# Section, chart, and a pattern for the chart's tags.
CHARTS = (
    ("0 Learning curve", "score on the same tuning tasks", CURVE_TAG),
    ("1 Training episodes", "validation score", "charts/validation_score"),
    ("1 Training episodes", "episodic return", "charts/episodic_return"),
    ("2 Growth", "seeds per episode", "growth/(germinations|culls|fossils)$"),
    ("2 Growth", "fossils by blueprint", "growth/fossils/"),
    ("2 Growth", "contribution by blueprint", "growth/contribution/"),
    ("2 Growth", "warning signs", "growth/(ransomware|hacking|rolled_back)"),
    ("3 Policy", "entropy, share of maximum", "losses/entropy_share/"),
    ("3 Policy", "gradient norm before clipping", "health/grad_norm/"),
    ("3 Policy", "KL and clipping", "losses/(approx_kl|clipfrac)"),
    ("3 Policy", "explained variance", "losses/explained_variance"),
    ("4 Reward", "components per episode", "reward/"),
)


@dataclass(slots=True)
class Finished:
    env: int  # among all ranks' environments
    episodic_return: float
    episodic_length: int
    metrics: dict[str, float] = field(default_factory=dict)  # averaged over an update's episodes
    events: list[dict[str, Any]] = field(default_factory=list)  # lines for growth.jsonl


def summarise(episode: Episode, env: int, labels: dict[str, Any]) -> Finished:
    last = episode.states[-1]
    metrics = {
        "charts/validation_score": episode.validation_score,
        "growth/rent": last.rent_points,
        "growth/train_flops_over_twin": last.train_flops / last.twin_flops if last.twin_flops else 1.0,
        "growth/rolled_back": float(last.rollbacks > 0),
        "growth/ransomware": float(any(map(is_ransomware, last.slots))),
        "growth/hacking": float(any(map(is_hacking, last.slots))),
    }
    for event, tag in COUNTED_EVENTS:
        names = [line["blueprint"] for line in episode.events if line["event"] == event]
        metrics[f"growth/{tag}"] = len(names)
        metrics |= {f"growth/{tag}/{blueprint.name}": names.count(blueprint.name) for blueprint in last.blueprints}
    for name in {slot.blueprint for slot in last.slots if slot.contribution_points is not None}:
        points = [
            s.contribution_points for s in last.slots if s.blueprint == name and s.contribution_points is not None
        ]
        metrics[f"growth/contribution/{name}"] = fmean(points)
    events = [labels | {"task": episode.task} | line for line in episode.events]
    return Finished(env, 0.0, len(episode.actions), metrics, events)


def average(episodes: Sequence[Finished]) -> dict[str, float]:
    tags = sorted({tag for episode in episodes for tag in episode.metrics})
    values = {tag: [e.metrics[tag] for e in episodes if tag in e.metrics] for tag in tags}
    return {tag: sum(numbers) / len(numbers) for tag, numbers in values.items()}


def layout() -> dict[str, dict[str, list[Any]]]:
    sections: dict[str, dict[str, list[Any]]] = {}
    for section, chart, pattern in CHARTS:
        sections.setdefault(section, {})[chart] = ["Multiline", [pattern]]
    return sections
