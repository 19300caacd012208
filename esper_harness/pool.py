"""Environments spread over single-threaded worker processes, and whole episodes played on them."""

import multiprocessing
import pickle
import signal
import traceback
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, Self

from esper_core import Action, Controller, State, UserError
from esper_harness.env import Environment, World
from esper_harness.errors import RunFailure, compile_failure, describe
from esper_harness.presets import EnvConfig
from esper_harness.ranks import local_cores
from esper_harness.scoring import Scorer

__all__ = ["Episode", "Pool"]

MAX_GPU_WORKERS = 4  # each has a CUDA context and a copy of the data
Jobs = dict[int, Any]  # environment number -> its argument


@dataclass(slots=True)
class Episode:
    task: int
    states: list[State]  # one more than there are actions
    actions: list[Action] = field(default_factory=list)
    kind: str = ""  # the host's faults: for reports, never for controllers
    events: list[dict[str, Any]] = field(default_factory=list)

    @property
    def validation_score(self) -> float:
        """Final validation accuracy less rent. It needs no twin, and does not depend on the reward."""
        return self.states[-1].val_accuracy - self.states[-1].rent_points


class Worker:
    def __init__(self, world: World) -> None:
        self.world, self.scorer = world, Scorer(world)
        self.envs: dict[int, Environment] = {}

    def reset(self, jobs: Jobs) -> Jobs:
        self.envs = {i: self.envs.get(i) or Environment(self.world) for i in jobs}
        return {i: self.envs[i].reset(task) for i, task in jobs.items()}

    def step(self, jobs: Jobs) -> Jobs:
        if self.world.device.type == "cpu":  # one at a time, while its weights are in the cache
            return {i: self.envs[i].step(action) for i, action in jobs.items()}
        for i, action in jobs.items():
            self.envs[i].train_epoch(action)
        return {i: self.envs[i].end_epoch() for i in jobs}

    def report(self, jobs: Jobs) -> Jobs:
        return {i: (self.world.faults(self.envs[i].task)[0], self.envs[i].grower.events) for i in jobs}

    def finish(self, jobs: Jobs) -> Jobs:
        return {i: self.scorer.finish(self.envs[i], *options) for i, options in jobs.items()}

    def twin(self, jobs: Jobs) -> Jobs:
        return {i: self.scorer.twin(*task_and_split) for i, task_and_split in jobs.items()}

    def run(self, method: str, jobs: Jobs) -> Jobs | Exception:
        try:
            return getattr(self, method)(jobs)
        except (UserError, OSError) as error:
            return error
        except Exception as error:
            failure = compile_failure(error) or RunFailure(f"a host or one of its seeds failed with {describe(error)}")
            failure.add_note(traceback.format_exc())
            return failure


def serve(connection: Connection, config: EnvConfig) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the main process, which then stops the workers
    config.machine.claim_process()
    worker = Worker(World(config))
    with suppress(EOFError, ConnectionError):  # the main process is gone
        while True:
            connection.send(worker.run(*connection.recv()))


class Pool:
    """Neighbouring environments, which share a task and cost much the same, go to different workers.

    `experiment` makes it. Scripts may rely on `play`, `num_envs` and `sample_state`.
    """

    def __init__(self, world: World, num_envs: int, num_workers: int | None = None) -> None:
        self.world, self.config, self.num_envs = world, world.config, num_envs
        if num_workers is None:
            cores = min(local_cores(), MAX_GPU_WORKERS) if world.device.type == "cuda" else local_cores()
            num_workers = cores if min(cores, num_envs) > 1 else 0
        self.num_workers = min(num_workers, num_envs)
        self.local = Worker(world)
        self.workers: list[tuple[BaseProcess, Connection]] = []
        self.episodes: list[Episode] = []
        try:
            pickle.dumps(self.config.blueprints if self.num_workers else None)
        except (pickle.PicklingError, AttributeError) as error:
            raise UserError(
                f"a blueprint cannot be sent to the workers ({error}). Build it with a top-level function or class"
            ) from error

    @property
    def sample_state(self) -> State:
        return self.world.sample_state

    def __enter__(self) -> Self:
        context = multiprocessing.get_context("spawn")
        for _ in range(self.num_workers):
            ours, theirs = context.Pipe()
            process = context.Process(target=serve, args=(theirs, self.config), daemon=True)
            # A child starts with its parent's blocked signals, so Ctrl-C cannot land in the middle of its imports.
            blocked = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
            try:
                process.start()
                self.workers.append((process, ours))
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
            theirs.close()
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        for _, connection in self.workers:
            connection.close()
        for process, _ in self.workers:
            if error is None and self.config.machine.compile:  # the compiler has semaphores to release
                process.join(10)
            process.kill()
            process.join()
        self.workers, self.local.envs = [], {}

    def call(self, method: str, arguments: Sequence[Any]) -> list[Any]:
        """Run a `Worker` method with one argument for each of the first environments."""
        jobs = dict(enumerate(arguments))
        replies = [] if self.workers else [self.local.run(method, jobs)]
        try:
            for number, (process, connection) in enumerate(self.workers):  # noqa: B007 (the handler names `process`)
                connection.send((method, {i: job for i, job in jobs.items() if i % len(self.workers) == number}))
            for process, connection in self.workers:  # noqa: B007
                replies.append(connection.recv())
        except (EOFError, ConnectionError):
            process.join(5)
            code = process.exitcode or 0
            how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
            hint = "; the machine may have run out of memory" if code == -signal.SIGKILL else ""
            raise RunFailure(f"worker process {process.pid} {how}{hint}") from None
        for reply in replies:
            if isinstance(reply, Exception):
                raise reply
            jobs |= reply
        return list(jobs.values())

    def reset(self, tasks: Sequence[int]) -> list[State]:
        states = self.call("reset", tasks)
        self.episodes = [Episode(task, [state]) for task, state in zip(tasks, states, strict=True)]
        return states

    def step(self, actions: Sequence[Action]) -> list[State]:
        for episode, action in zip(self.episodes, actions, strict=True):
            if action not in episode.states[-1].legal:
                raise ValueError(f"the controller chose {action}, which is illegal in task {episode.task}")
            episode.actions.append(action)
        states = self.call("step", actions)
        for episode, state in zip(self.episodes, states, strict=True):
            episode.states.append(state)
        if states[0].done:
            for episode, report in zip(self.episodes, self.call("report", actions), strict=True):
                episode.kind, episode.events = report
        return states

    def play(self, controller: Controller, tasks: Sequence[int]) -> list[Episode]:
        """One whole episode for each task, side by side."""
        states, memory = self.reset(tasks), None
        while not states[0].done:
            actions, memory = controller.act(states, memory)
            states = self.step(actions)
        return self.episodes
