"""A run on the stream: its folder, its learning curve, and its paired evaluation."""

import copy
import inspect
import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from statistics import fmean
from typing import Any, Protocol

import torch
from torch import Tensor

from esper_harness.controllers.encoding import HEADS, Obs, Spec
from esper_harness.episodes.stream import Epoch, Stream
from esper_harness.runs.evaluation import Outcome, conclude, score_tasks
from esper_harness.runs.learning_curve import FIRST_TASK, LearningCurve
from esper_harness.runs.run import Run
from esper_harness.runs.run_folder import check_resumable
from esper_harness.tasks.settings import STREAM, StreamOrTask
from esper_harness.tasks.task import task_id

STACK = 256  # tasks that are played at once
CURVE_TASKS, FINAL_TASKS = 256, 1024


class StreamController(Protocol):
    def choose(self, obs: Obs, spec: Spec, memory: Any) -> tuple[Tensor, Any]:
        """[envs, heads] legal actions. `memory` is None when the episodes begin."""


def play(stream: Stream, controller: StreamController | None) -> Epoch:
    """Episodes that have begun, to their end. With no controller, they are the twins."""
    memory = None
    while not stream.done:
        if controller is None:
            actions = torch.zeros(len(stream.hosts.rate), len(HEADS), dtype=torch.long)
        else:
            actions, memory = controller.choose(stream.observe().apply(Tensor.cpu), stream.spec, memory)
        stream.play_epoch(actions)
    return stream.whole_log()


class Stack:
    """Some tasks, with their hosts pretrained and their twins played once."""

    def __init__(self, stream: Stream, tasks: Sequence[int]) -> None:
        self.tasks = tasks
        self.begun = copy.copy(stream)
        self.begun.begin(tasks)
        self.twins = play(copy.deepcopy(self.begun), None)

    def play(self, controller: StreamController) -> tuple[Stream, Tensor]:
        """The finished episodes, and their scores."""
        stream = copy.deepcopy(self.begun)
        grown = play(stream, controller)
        return stream, (grown.accuracy - self.twins.accuracy - grown.rent).mean(0)


class StreamTrials:
    """Scores a controller on the learning curve's tasks."""

    final_tasks = FINAL_TASKS
    at_once = CURVE_TASKS  # so a rank's part is always the same stack

    def __init__(self, stream: Stream) -> None:
        self.stream = stream
        self.tasks = [task_id("tuning", 0, FIRST_TASK + number) for number in range(CURVE_TASKS)]
        self.stack: Stack | None = None

    def scores(self, controller: StreamController, tasks: Sequence[int]) -> list[float]:
        self.stack = self.stack or Stack(self.stream, tasks)
        return self.stack.play(controller)[1].tolist()


@contextmanager
def stream_experiment(args: StreamOrTask, script: str, stream: Stream) -> Iterator[Run]:
    check_resumable(args)
    environment = {"env_id": STREAM, "epochs": args.epochs, "rules": {}} | asdict(stream.prices)
    with Run(args, script, environment, Path(inspect.getfile(type(stream)))) as run:
        run.say(f"The stream on {args.machine.device}. An episode is {args.epochs} epochs.")
        run.curve = LearningCurve(run, StreamTrials(stream))
        yield run


def lanes_of(blueprints: list[list[int]], fossils: list[list[bool]], names: Sequence[str]) -> dict[str, list[Any]]:
    """From [slots][epochs]: for each slot, the epochs at which its seed's stage changed."""
    lanes: dict[str, list[Any]] = {}
    for slot, lives in enumerate(zip(blueprints, fossils, strict=True)):
        lane = lanes[f"block{slot + 1}"] = []
        for epoch, (before, (blueprint, fossil)) in enumerate(
            itertools.pairwise([(-1, False), *zip(*lives, strict=True)])
        ):
            if blueprint >= 0 and blueprint != before[0]:
                lane += [[epoch, stage, names[blueprint]] for stage in ("germinated", "probationary")]
            elif (blueprint, fossil) != before:
                stage = "culled" if blueprint < 0 else "fossilized" if fossil else "probationary"
                lane.append([epoch, stage, names[before[0]]])
    return lanes


def outcomes(stack: Stack, controller: StreamController) -> Iterator[Outcome]:
    stream, scores = stack.play(controller)
    by_task = (zip(*(x.movedim(0, -1).tolist() for x in log), strict=True) for log in (stream.whole_log(), stack.twins))
    start = stream.measured[0].accuracy.tolist()
    for i, (ours, theirs, summary) in enumerate(zip(*by_task, stream.finished(), strict=True)):
        grown: Any = Epoch(*ours)  # of lists, with the epochs last
        twin: Any = Epoch(*theirs)
        lanes = lanes_of(grown.blueprint, grown.fossil, stream.spec.blueprints)
        planted = sorted(
            (epoch, slot, name) for slot in lanes for epoch, stage, name in lanes[slot] if stage == "germinated"
        )
        about = {"task": stack.tasks[i], "kind": "training" if stream.hosts.rate[i] > 0 else "frozen"}
        row = {
            "task": about["task"],
            "accuracy": fmean(grown.accuracy),
            "twin_accuracy": fmean(twin.accuracy),
            "host_params": round(twin.params[-1]),
            "final_params": round(grown.params[-1]),
            "rent": fmean(grown.rent),
            "score": float(scores[i]),
            "kind": about["kind"],
            "plan": " ".join(f"{epoch}:{slot}:{name}:linear" for epoch, slot, name in planted),
            "culls": round(summary.metrics["growth/culls"]),
            "train_flops": sum(grown.flops),
            "twin_train_flops": sum(twin.flops),
        }
        curves = {"accuracy": [start[i], *grown.accuracy], "twin": [start[i], *twin.accuracy]}
        timeline = {name: [round(value, 1) for value in curve] for name, curve in curves.items()}
        shifts = [epoch for epoch, shifted in enumerate(grown.after_shift) if shifted]
        yield row, about | timeline | {"metric": "accuracy", "lanes": lanes, "shifts": shifts}, summary


def evaluate_on_stream(controller: StreamController, run: Run, stream: Stream, flat_line_until: int = 0) -> None:
    """Score `controller` and print the table. If the run has no learning curve, it gets a level."""

    def play_stack(tasks: Sequence[int]) -> Iterator[Outcome]:
        with run.profiling("episode"):
            yield from outcomes(Stack(stream, tasks), controller)

    rows, timelines = score_tasks(play_stack, FINAL_TASKS, STACK, run, flat_line_until)
    conclude(controller, rows, timelines, run, flat_line_until)
