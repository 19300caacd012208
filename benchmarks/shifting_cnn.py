"""The frozen CNN of examples/shifting_data.py under `stream`, and under its peers, scored as on the stream.

python benchmarks/shifting_cnn.py
"""

import copy
import gc
import itertools
import math
import runpy
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from esper_core import WAIT, Action, State
from esper_harness.base import estimate
from esper_harness.controllers import Everywhere, Policy, germinate
from esper_harness.growth import SEED_SETS
from esper_harness.growth.stream_seeds import rent_at
from esper_harness.runs import cli

ADAMS = tuple(itertools.product((3e-4, 1e-3, 3e-3, 1e-2), ((0.9, 0.999), (0.6, 0.9))))  # rates and betas
TUNING_EPISODES, FIRST_TUNING_EPISODE = 24, 10**5


@dataclass(slots=True)
class Args:
    __doc__ = __doc__

    root: Path = Path("runs/data")
    """where torchvision keeps Fashion-MNIST"""
    controller: str = "stream"
    """a shipped controller, a checkpoint or a run folder"""
    episodes: int = 200
    """each has its own shifts and batches, from the test images"""


class InTheLastSlot(Policy):
    blueprint_table = SEED_SETS["stream"]

    def decide(self, state: State, memory: dict[str, Any]) -> Action:
        return germinate(state, len(state.slots) - 1, self["blueprint"], "linear") or WAIT


def main(args: Args) -> None:
    torch.set_num_threads(1)
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples/shifting_data.py"))
    training, test = (example["fashion"](args.root, train) for train in (True, False))
    frozen = example["pretrained_cnn"](*training)
    gc.freeze()  # or each of thousands of growers searches all objects for moving averages

    def play(controller: Any, adam: Any = None, tuning: bool = False) -> list[tuple[float, float, State]]:
        """Each episode's mean accuracy and rent, and its last state."""
        played = []
        for episode in range(TUNING_EPISODES if tuning else args.episodes):
            data = example["Shifting"](training if tuning else test, episode + tuning * FIRST_TUNING_EPISODE)
            model = copy.deepcopy(frozen)
            optimizer = adam and torch.optim.AdamW(model.requires_grad_().parameters(), *adam)
            _, accuracies, states = zip(*example["live"](model, data, controller, optimizer), strict=True)
            played.append((fmean(accuracies), fmean(map(rent_at, states)), states[-1]))
        return played

    twins = play(Policy({}))
    best = max(ADAMS, key=lambda adam: fmean(accuracy for accuracy, *_ in play(None, adam, tuning=True)))
    methods = {
        args.controller: (args.controller, None),
        f"the whole model, at {best}": (None, best),
        "stream.linear_6 in every slot": (Everywhere("stream.linear_6"), None),
        "stream.relu_16 in every slot": (Everywhere("stream.relu_16"), None),
        "stream.relu_16 in the last slot": (InTheLastSlot({"blueprint": "stream.relu_16"}), None),
        "general": ("general", None),
    }
    print(f"Without growth the accuracy is {fmean(accuracy for accuracy, *_ in twins):.1f}, and the score 0.")
    print(f"| Method | Score | Less {args.controller} | Accuracy | Rent |\n|---|---|---|---|---|")
    first: list[float] = []
    for name, method in methods.items():
        results = []
        for (accuracy, rent, last), (twin_accuracy, _, twin) in zip(play(*method), twins, strict=True):
            rent += last.prices[1] * math.log2(last.twin_flops / twin.twin_flops)  # a model that trains costs more
            results.append((accuracy - rent - twin_accuracy, accuracy, rent))
        scores, accuracies, rents = map(list, zip(*results, strict=True))
        difference = estimate(scores, first) if first else ""
        first = first or scores
        print(
            f"| {name} | {estimate(scores)} | {difference} | {fmean(accuracies):.1f} | {fmean(rents):.2f} |", flush=True
        )


if __name__ == "__main__":
    cli(Args, main)
