"""Does a controller watch its host and its prices? It plays zoo tasks at other prices, and with its plans shuffled.

python benchmarks/zoo_checks.py --controller general --figure prices.png
"""

import json
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

from matplotlib.figure import Figure

from esper_core import WAIT, Action, Controller, Episode, Op, Prices, State
from esper_harness import load_controller
from esper_harness.base import estimate, write_atomic
from esper_harness.base.checkpoint import find_checkpoint
from esper_harness.base.files import digest
from esper_harness.episodes import Pool
from esper_harness.runs import cli
from esper_harness.runs.plots import png
from esper_harness.runs.prepare import prepare
from esper_harness.tasks import Experiment, task_id

TASKS_AT_ONCE = 48
Played = dict[str, Any]


@dataclass(slots=True)
class Args:
    __doc__ = __doc__

    controller: str = "general"
    """a pretrained controller, a checkpoint or a run folder"""
    task_set: Literal["tuning", "test"] = "tuning"
    """either way the scores are on validation data"""
    tasks: int = 200
    """for the shuffled plans"""
    price_tasks: int = 48
    """the first of those, for each other price"""
    prices: tuple[float, ...] = (0.0, 6.0)
    """each is tried as the rent and as the compute rent, with the other at 2"""
    figure: Path = Path("prices.png")
    """where the figure of growth against price goes"""
    file: Path = Path("runs/zoo_checks.json")
    """keeps what has been played, so that the same command continues"""


class Replay:
    """Each episode's actions come from another. A slot goes by its depth, and an action that is illegal is left out."""

    def __init__(self, donors: Sequence[Played]) -> None:
        self.donors = donors

    def act(self, states: Sequence[State], memory: Any) -> tuple[list[Action], None]:
        actions = []
        for state, donor in zip(states, self.donors, strict=True):
            action = Action(*donor["actions"][state.epoch])
            action = action._replace(slot=round(action.slot * (len(state.slots) - 1) / (donor["slots"] - 1)))
            actions.append(action if action in state.legal else WAIT)
        return actions, None


def summary(episode: Episode) -> Played:
    last = episode.states[-1]
    return {
        "kind": episode.kind,
        "score": episode.validation_score,
        "slots": len(last.slots),
        "actions": episode.actions,
        "seeds": sum(action.op == Op.GERMINATE for action in episode.actions),
        "params": 100 * sum(slot.params for slot in last.slots) / last.host_params,
        "flops": 100 * (last.train_flops / last.twin_flops - 1),
    }


def shuffled(played: list[Played], group_of: Callable[[str], str]) -> list[Played]:
    """Each task gets the plan of the one before it in its group. A task alone in its group keeps its own."""
    groups: dict[str, list[int]] = defaultdict(list)
    for i, episode in enumerate(played):
        groups[group_of(episode["kind"])].append(i)
    donors = {i: members[place - 1] for members in groups.values() for place, i in enumerate(members)}
    return [played[donors[i]] for i in range(len(played))]


def price_figure(sweeps: dict[str, dict[float, list[Played]]]) -> Figure:
    figure = Figure(figsize=(9, 2.8), layout="constrained")
    titles = {"seeds": "seeds planted", "params": "parameters added, %", "flops": "training FLOPs added, %"}
    for axes, (column, title) in zip(figure.subplots(1, 3), titles.items(), strict=True):
        for name, sweep in sweeps.items():
            means, lows, highs = zip(*(estimate([e[column] for e in played]) for played in sweep.values()), strict=True)
            axes.plot(list(sweep), means, marker="o", label=name.replace("_", " "))
            axes.fill_between(list(sweep), lows, highs, alpha=0.15)
        axes.set(title=title, xlabel="price, points for a doubling", ylim=(0, None))
    axes.legend(title="the price that varies")
    return figure


def main(args: Args) -> None:
    experiment = Experiment(env_id="zoo")
    weights = digest(find_checkpoint(args.controller).read_bytes())
    experiment.machine.claim_process()
    learned = load_controller(args.controller)
    setup = prepare(experiment, learned.blueprint_table)
    known: dict[str, list[Played]] = json.loads(args.file.read_bytes()) if args.file.exists() else {}

    def play(name: str, count: int, prices: Prices, donors: Sequence[Played] = ()) -> list[Played]:
        played = known.setdefault(f"{weights} {args.task_set} {name} {prices}", [])
        if len(played) < count:
            with Pool(replace(setup, prices=prices), TASKS_AT_ONCE) as pool:
                for first in range(len(played), count, TASKS_AT_ONCE):
                    numbers = range(first, min(count, first + TASKS_AT_ONCE))
                    controller: Controller = Replay([donors[n] for n in numbers]) if donors else learned
                    played += map(summary, pool.play(controller, [task_id(args.task_set, 0, n) for n in numbers]))
                    write_atomic(args.file, json.dumps(known))
        return played[:count]

    own = play("own", args.tasks, setup.prices)
    for name, group_of in (("family", lambda kind: kind.split("/")[0]), ("family and start", str)):
        replayed = play(f"{name} of {args.tasks}", args.tasks, setup.prices, shuffled(own, group_of))
        difference = estimate(*([episode["score"] for episode in side] for side in (replayed, own)))
        print(f"plans shuffled within a {name}, less its own: {difference}", flush=True)
    sweeps = {}
    for name in ("rent", "compute_rent"):
        values = sorted({*args.prices, getattr(setup.prices, name)})
        sweeps[name] = {v: play("own", args.price_tasks, replace(setup.prices, **{name: v})) for v in values}
        for value, played in sweeps[name].items():
            seeds, params, flops = (fmean(e[column] for e in played) for column in ("seeds", "params", "flops"))
            print(f"{name} {value:g}: {seeds:.2f} seeds, {params:+.0f}% parameters, {flops:+.0f}% training FLOPs")
    write_atomic(args.figure, png(price_figure(sweeps)))


if __name__ == "__main__":
    cli(Args, main)
