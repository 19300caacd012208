"""Tune the numbers of a controller for the stream, by an evolution strategy."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch

from esper_core import derive_seed
from esper_harness.episodes.stream import Stream
from esper_harness.runs.run import Run
from esper_harness.runs.stream_runs import STACK, StreamController, play
from esper_harness.tasks.task import task_id

PAIRS = 4  # of opposite changes on each task, so that a task's luck cancels
FIRST_SPREAD, LAST_SPREAD = 0.5, 0.2  # of the changes
RATE = 0.1  # Adam's; it falls linearly to 0
Numbers = Mapping[str, Any]  # a float each, or a tensor with one for each episode


def evolve(
    build: Callable[[Numbers], StreamController], start: Numbers, budget: int, run: Run, stream: Stream
) -> dict[str, float]:
    """Every training episode plays its own random change to the numbers, and they move towards the better ones."""
    numbers = torch.tensor(list(start.values())).float()
    optimizer = torch.optim.Adam([numbers])
    rounds = math.ceil(budget / STACK)
    tasks = STACK // (2 * PAIRS)
    saved = run.checkpoint or {"round": 0}
    if saved["round"]:
        numbers.copy_(saved["numbers"])
        optimizer.load_state_dict(saved["optimizer"])
    for done in range(saved["round"], rounds):
        left = 1 - done / rounds
        generator = torch.Generator().manual_seed(derive_seed(run.args.seed, done))
        noise = torch.randn(tasks * PAIRS, len(numbers), generator=generator)
        changes = torch.stack([noise, -noise], 1).flatten(0, 1)  # [episodes, numbers]
        trials = numbers + (LAST_SPREAD + left * (FIRST_SPREAD - LAST_SPREAD)) * changes
        stream.begin([task_id("train", run.args.seed, done * tasks + n) for n in range(tasks)], 2 * PAIRS)
        played = play(stream, build(dict(zip(start, trials.T, strict=True))))
        scores = (played.accuracy - played.rent).mean(0).cpu()
        numbers.grad = -(scores @ changes) / STACK
        optimizer.param_groups[0]["lr"] = RATE * left
        optimizer.step()
        run.save({"round": done + 1, "numbers": numbers, "optimizer": optimizer.state_dict()})
        run.progress("tuning", (done + 1) * STACK, rounds * STACK, f"validation score {scores.mean():.1f}")
    return {name: round(value, 2) for name, value in zip(start, numbers.tolist(), strict=True)}
