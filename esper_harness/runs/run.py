"""A run: its logs, progress, alerts and checkpoints. In a distributed run, only rank 0 writes."""

import json
import os
import shlex
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self, TypeVar

import torch
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from esper_core import Controller, UserError
from esper_harness.base.checkpoint import Checkpoint, load_checkpoint, save_checkpoint
from esper_harness.base.ranks import gather, patient_group, rank, world_size
from esper_harness.controllers.saved_agents import load_agent, saved_agent
from esper_harness.episodes.episode_log import CURVE_TAG, Finished, average, layout
from esper_harness.runs import run_folder
from esper_harness.runs.alerts import Monitor
from esper_harness.tasks.settings import Experiment

T = TypeVar("T")
SECONDS_BETWEEN_LINES = 20.0


class ProgressBar:
    """A bar on a terminal, and a plain line now and then anywhere else."""

    def __init__(self, label: str, total: int, done: int = 0) -> None:
        self.label = label
        self.total = total
        self.first = done
        self.started = self.printed = time.monotonic()
        self.bar = tqdm(desc=label, total=total, initial=done, smoothing=0.1, disable=not sys.stderr.isatty())

    def show(self, done: int, status: str) -> None:
        now = time.monotonic()
        if not self.bar.disable:
            self.bar.set_postfix_str(status, refresh=False)
            self.bar.update(done - self.bar.n)
        elif done >= self.total or now - self.printed > SECONDS_BETWEEN_LINES:
            left = (now - self.started) * max(0, self.total - done) / max(1, done - self.first)
            print(f"{self.label} {done}/{self.total}, {tqdm.format_interval(left)} left, {status}", flush=True)
            self.printed = now
        if done >= self.total:
            self.bar.close()


class Run:
    """A context manager. `step` counts environment steps; `checkpoint` is what a resumed run last saved, or None."""

    def __init__(
        self, args: Experiment, script: str | Path, environment: dict[str, Any] | None = None, code: Path | None = None
    ) -> None:
        """`code` is the environment's file, if it has one that a user may edit."""
        args.resolve()
        self.code = code
        self.args = args
        self.script = Path(script)
        self.environment = environment or {}
        self.step = 0
        self.monitor = Monitor()
        self.writes = rank() == 0
        self.checkpoint: Checkpoint | None = None
        self.episodes: list[tuple[int, Finished]] = []
        self.bars: dict[str, ProgressBar] = {}
        self.profiled: set[str] = set()
        self.curve: Any = None  # the `LearningCurve`, where the problem has one
        self.curve_point: tuple[int, float] | None = None  # the learning curve's latest step and score

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self.folder = Path()
            refusal = None
            try:
                if self.writes:
                    self.open_folder(stack)
            except UserError as error:
                refusal = error
            self.folder, self.checkpoint, refusal = gather([(self.folder, self.checkpoint, refusal)])[0]  # rank 0's
            if refusal:
                raise refusal
            if self.checkpoint:
                self.step = self.checkpoint["step"]
                self.monitor = Monitor(**self.checkpoint["monitor"])
                self.curve_point = self.checkpoint.get("curve_point")
            self.resources = stack.pop_all()
        self.group = patient_group()
        self.first_step = self.step
        self.started = time.monotonic()
        self.say(f"Run folder: {self.folder}" + (f" (resumed at step {self.step})" if self.step else ""))
        return self

    def open_folder(self, stack: ExitStack) -> None:
        self.folder, lock = run_folder.claim_folder(
            self.args, self.script, self.environment.get("env_id", self.args.env_id)
        )
        stack.enter_context(lock)
        if (self.folder / "checkpoint.pt").exists():
            self.checkpoint = load_checkpoint(self.folder, needs="step")
        run_folder.write_record(self.folder, self.args, self.script, self.environment, self.code)
        # Whatever was logged after the checkpoint is about to happen again.
        saved = self.checkpoint or {"step": 0, "growth_bytes": 0}
        self.growth = stack.enter_context((self.folder / "growth.jsonl").open("ab"))
        self.growth.truncate(min(saved["growth_bytes"], self.growth.tell()))
        newest = max((file.stat().st_mtime for file in self.folder.glob("events.out.*")), default=0)
        time.sleep(min(1.0, max(0.0, newest + 1 - time.time())))  # event files are read in the order of their second
        self.writer = SummaryWriter(
            str(self.folder), purge_step=saved["step"] + 1 if saved["step"] else 0, max_queue=999
        )
        stack.callback(self.writer.close)
        self.writer.add_custom_scalars(layout())

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        for progress in self.bars.values():
            progress.bar.close()
        try:
            with self.resources:
                if self.writes and isinstance(error, Exception) and not isinstance(error, UserError):
                    (self.folder / "error.txt").write_text("".join(traceback.format_exception(error)))
        except OSError:
            if error is None:  # otherwise the first failure is the one to report
                raise
        if self.writes and error is not None and (self.folder / "checkpoint.pt").exists():
            print(
                f"The last checkpoint is kept. Continue with: --resume {shlex.quote(str(self.folder))}", file=sys.stderr
            )

    def say(self, text: str) -> None:
        if self.writes:
            tqdm.write(text)
            sys.stdout.flush()

    def progress(self, label: str, done: int, total: int, status: str, first: int = 0) -> None:
        if self.writes:
            if label not in self.bars:
                self.bars[label] = ProgressBar(label, total, first)
            self.bars[label].show(done, status)

    def share_out(self, play: Callable[[list[int]], list[T]], tasks: list[int], at_once: int) -> Iterator[list[T]]:
        """The results of each batch of `at_once` tasks, in order and on every rank. Each rank plays its part."""
        for first in range(0, len(tasks), at_once):
            batch = tasks[first : first + at_once]
            mine = batch[len(batch) * rank() // world_size() : len(batch) * (rank() + 1) // world_size()]
            yield gather(play(mine) if mine else [], self.group)

    def advance(self, steps: int, finished: Sequence[Finished] = ()) -> None:
        """Count one step of all environments. Episodes that end together each get a TensorBoard step of their own."""
        self.episodes += [(self.step + episode.env + 1, episode) for episode in finished]
        self.step += steps

    def log(self, metrics: Mapping[str, float], total_steps: int, details: Mapping[str, Tensor] | None = None) -> None:
        """One update's metrics, with the episodes since the last. `details` become histograms after an alert."""
        episodes = sorted(gather(self.episodes), key=lambda pair: pair[0])
        self.episodes = []
        if not self.writes:
            return
        for step, episode in episodes:
            self.scalars({"charts/episodic_return": episode.episodic_return}, step)
            self.scalars({"charts/episodic_length": episode.episodic_length}, step)
            self.events(episode.events)
        speed = (self.step - self.first_step) / (time.monotonic() - self.started)
        metrics = {**metrics, **average([episode for _, episode in episodes]), "charts/SPS": speed}
        self.scalars(metrics, self.step)
        self.check_health(metrics, self.step / total_steps, self.step)
        for name, values in (details or {}).items() if self.monitor.detail_left else ():
            if (finite := values[values.isfinite()]).numel():
                self.writer.add_histogram(f"detail/{name}", finite.detach().float().cpu(), self.step)
        status = f"{speed:.0f} steps/s"
        if self.curve_point:
            status = f"{CURVE_TAG} {self.curve_point[1]:+.1f}, {status}"
        self.progress("training", self.step, total_steps, status, self.first_step)

    def check_health(self, metrics: Mapping[str, float], progress: float, step: int) -> None:
        for alert in self.monitor.check(metrics, progress, self.args.alerts):
            text = f"{alert['finding']}. Try: {alert['remedy']}"
            self.say(f"ALERT {alert['alert']} at step {step}: {text}")
            self.writer.add_text(f"alerts/{alert['alert']}", text, step)
            self.scalars({f"health/alert/{alert['alert']}": 1.0}, step)
            self.events([alert | {"step": step}])

    def scalars(self, metrics: Mapping[str, float], step: int) -> None:
        for tag, value in metrics.items() if self.writes else ():
            self.writer.add_scalar(tag, value, step)

    def events(self, lines: Sequence[Mapping[str, Any]]) -> None:
        if self.writes:
            self.growth.write("".join(json.dumps(line) + "\n" for line in lines).encode())

    def follow(self, controller: Controller, updates_done: int, total_steps: int) -> None:
        """Add a point to the learning curve, if one is due. Call it before the first update, and before each `save`."""
        if self.curve and self.curve.is_due(updates_done, total_steps):
            self.curve.add(controller, [self.step])

    def restore(self, agent: Any, parts: Mapping[str, Any]) -> None:
        """In a resumed run, load what `save_agent` saved."""
        if not self.checkpoint:
            return
        load_agent(agent, self.checkpoint)
        for name, part in parts.items():
            if isinstance(part, Tensor):
                part.copy_(self.checkpoint[name])
            elif self.checkpoint[name]:  # a scaler that was off saved nothing
                part.load_state_dict(self.checkpoint[name])

    def save_agent(self, agent: Any, parts: Mapping[str, Any]) -> None:
        """With the other `parts` of its learner: tensors, or things with a state dict."""
        states = {name: part if isinstance(part, Tensor) else part.state_dict() for name, part in parts.items()}
        self.save(saved_agent(agent) | states)

    def save(self, content: Checkpoint) -> None:
        """Logs first, so that a checkpoint never claims more than they hold."""
        if self.writes:
            self.writer.flush()
            self.growth.flush()
            logs = {"step": self.step, "growth_bytes": os.fstat(self.growth.fileno()).st_size}
            watched = {"monitor": asdict(self.monitor), "curve_point": self.curve_point}
            save_checkpoint(self.folder / "checkpoint.pt", content | logs | watched)

    @contextmanager
    def profiling(self, name: str) -> Iterator[None]:
        """With --profile, trace the first block of this name into `profile_NAME.json`."""
        if not (self.args.profile and self.writes) or name in self.profiled:
            yield
            return
        self.profiled.add(name)
        with torch.profiler.profile(record_shapes=True) as profiler:
            yield
            self.args.machine.synchronize()
        profiler.export_chrome_trace(str(self.folder / f"profile_{name}.json"))
