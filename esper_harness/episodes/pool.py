"""Carries calls to environments in single-threaded worker processes, and keeps the episodes that they play."""

import functools
import multiprocessing
import signal
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, Self

import torch

from esper_core import Action, Controller, Episode, State, UserError
from esper_harness.base.errors import RunFailure, compile_failure, describe
from esper_harness.base.ranks import local_cores
from esper_harness.episodes import twins
from esper_harness.tasks.environment import Environment, Setup
from esper_harness.tasks.task import task_id

MAX_GPU_WORKERS = 4  # each has a CUDA context and a copy of the data
GPU_STREAMS = 2  # in each worker. The allocator keeps a step's worth of memory for every stream
Jobs = dict[int, Any]  # environment number -> its argument


class Worker:
    """Environments with one task are one object for as long as they get the same actions."""

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.device = setup.machine.device
        self.envs: dict[int, Environment] = {}
        self.aside: dict[int, Environment] = {}
        self.streams = [
            torch.cuda.Stream(self.device) if self.device.type == "cuda" else None for _ in range(GPU_STREAMS)
        ]

    def reset(self, jobs: Jobs) -> Jobs:
        self.envs = {}
        begun: dict[int, Environment] = {}
        for i, number in jobs.items():
            if number not in begun or not self.setup.can_fork:
                begun[number] = Environment(self.setup, self.streams[len(begun) % GPU_STREAMS])
                begun[number].reset(number)
            self.envs[i] = begun[number]
        return {i: env.growth.state for i, env in self.envs.items()}

    def set_aside(self, jobs: Jobs) -> Jobs:
        self.aside = self.envs
        self.envs = {}
        return {}

    def take_back(self, jobs: Jobs) -> Jobs:
        self.envs = self.aside
        self.aside = {}
        return {}

    def part_ways(self, jobs: Jobs) -> dict[Environment, Action]:
        """Fork each environment that gets several actions. It returns each distinct environment's action."""
        ways: dict[Environment, dict[Any, Environment]] = {}
        for i, action in jobs.items():
            env = self.envs[i]
            choice = (action, getattr(action, "why", None))
            forks = ways.setdefault(env, {choice: env})
            if choice not in forks:
                forks[choice] = env.fork()
            self.envs[i] = forks[choice]
        return {self.envs[i]: action for i, action in jobs.items()}

    def play_epoch(self, jobs: Jobs) -> Jobs:
        actions = self.part_ways(jobs)
        if self.device.type == "cpu":  # one at a time, while its weights are in the cache
            states = {env: env.play_epoch(action) for env, action in actions.items()}
        else:
            for env, action in actions.items():
                env.train_epoch(action)
            states = {env: env.end_epoch() for env in actions}
        return {i: states[self.envs[i]] for i in jobs}

    def events(self, jobs: Jobs) -> Jobs:
        return {i: self.envs[i].growth.events for i in jobs}

    def finish(self, jobs: Jobs) -> Jobs:
        return {i: twins.finish(self.envs[i], *options) for i, options in jobs.items()}

    def twin(self, jobs: Jobs) -> Jobs:
        return {i: twins.twin(self.setup, number, split, self.streams[0]) for i, (number, split) in jobs.items()}

    def run(self, method: str, jobs: Jobs) -> Jobs | Exception:
        try:
            return getattr(self, method)(jobs)
        except (UserError, OSError) as error:
            return error
        except Exception as error:
            failure = compile_failure(error) or RunFailure(f"a host or one of its seeds failed with {describe(error)}")
            failure.add_note(traceback.format_exc())
            return failure


def serve(connection: Connection, setup: Setup) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the main process, which then stops the workers
    setup.machine.claim_process()
    worker = Worker(setup)
    with suppress(EOFError, ConnectionError):  # the main process is gone
        while True:
            connection.send(worker.run(*connection.recv()))


@contextmanager
def holding_interrupts() -> Iterator[None]:
    """A child starts with its parent's blocked signals, so Ctrl-C cannot land in the middle of its imports."""
    if sys.platform == "win32":  # which has no signal masks
        yield
        return
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)


class Pool:
    """Neighbouring environments, which share a task and cost much the same, go to different workers.

    `experiment` makes it. Scripts may rely on `play`, `episodes`, `kind`, `has_usual_terms`, `num_envs` and
    `sample_state`.
    """

    def __init__(self, world: Setup, num_envs: int, num_workers: int | None = None) -> None:
        self.setup = world
        self.num_envs = num_envs
        if num_workers is None:
            cores = min(local_cores(), MAX_GPU_WORKERS) if world.machine.device.type == "cuda" else local_cores()
            num_workers = cores if min(cores, num_envs) > 1 else 0
        self.num_workers = min(num_workers, num_envs)
        self.local = Worker(world)
        self.workers: list[tuple[BaseProcess, Connection]] = []
        self.episodes: list[Episode] = []

    @functools.cached_property
    def sample_state(self) -> State:
        """For the names of the blueprints and features, which every task shares; so do the slots, outside the zoo."""
        return Environment(self.setup).reset(task_id("train", 0, 0))

    def __enter__(self) -> Self:
        context = multiprocessing.get_context("spawn")
        for _ in range(self.num_workers):
            ours, theirs = context.Pipe()
            process = context.Process(target=serve, args=(theirs, self.setup), daemon=True)
            with holding_interrupts():
                process.start()
                self.workers.append((process, ours))
            theirs.close()
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        for _, connection in self.workers:
            connection.close()
        for process, _ in self.workers:
            if error is None and self.setup.machine.compile:  # the compiler has semaphores to release
                process.join(10)
            process.kill()
            process.join()
        self.workers = []
        self.local.envs = {}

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
            hint = "; the machine may have run out of memory" if how.endswith("SIGKILL") else ""
            raise RunFailure(f"worker process {process.pid} {how}{hint}") from None
        for reply in replies:
            if isinstance(reply, Exception):
                raise reply
            jobs |= reply
        return list(jobs.values())

    @contextmanager
    def setting_aside(self) -> Iterator[None]:
        """Other episodes may be played meanwhile. Afterwards, those that were under way go on."""
        episodes = self.episodes
        self.call("set_aside", [])
        yield
        self.call("take_back", [])
        self.episodes = episodes

    def kind(self, task: int) -> str:
        return self.setup.task.variant(task).kind(task)

    def has_usual_terms(self, task: int) -> bool:
        """Whether its prices and rules are those of the flags, as in evaluation."""
        usual = self.setup.prices, self.setup.rules
        return self.setup.task.terms(task, *usual) == usual

    def reset(self, tasks: Sequence[int]) -> list[State]:
        states = self.call("reset", tasks)
        self.episodes = [Episode(n, [state], kind=self.kind(n)) for n, state in zip(tasks, states, strict=True)]
        return states

    def play_epoch(self, actions: Sequence[Action]) -> list[State]:
        for episode, action in zip(self.episodes, actions, strict=True):
            if action not in episode.states[-1].legal:
                raise ValueError(f"the controller chose {action}, which is illegal in task {episode.task}")
            episode.actions.append(action)
        states = self.call("play_epoch", actions)
        for episode, state in zip(self.episodes, states, strict=True):
            episode.states.append(state)
        if states[0].done:
            for episode, events in zip(self.episodes, self.call("events", actions), strict=True):
                episode.events = events
        return states

    def play(self, controller: Controller, tasks: Sequence[int]) -> list[Episode]:
        """One whole episode for each task, side by side."""
        states = self.reset(tasks)
        memory = None
        while not states[0].done:
            actions, memory = controller.act(states, memory)
            states = self.play_epoch(actions)
        return self.episodes

    def play_with_twins(
        self, controller: Controller, tasks: Sequence[int], split: str, controls: bool = False, weights: bool = False
    ) -> Iterator[tuple[Episode, twins.Finish, dict[str, Any]]]:
        """Each task's episode, what it measures on this split, and its twin."""
        episodes = self.play(controller, tasks)
        finishes = self.call("finish", [(split, controls, weights)] * len(tasks))
        return zip(episodes, finishes, self.call("twin", [(task, split) for task in tasks]), strict=True)
