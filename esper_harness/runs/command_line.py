"""From the command line to a checked experiment, and from an exception to a message and an exit status."""

import errno
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn, TypeVar

import tyro

from esper_core import WAIT, Blueprints, Op, State, UserError
from esper_harness.base.errors import RunFailure, compile_failure
from esper_harness.episodes.pool import Pool
from esper_harness.growth.seed_sets import SeedSet
from esper_harness.runs.export import check_exportable
from esper_harness.runs.learning_curve import LearningCurve, PoolTrials
from esper_harness.runs.prepare import check_picklable, describe_environment, prepare
from esper_harness.runs.run import Run
from esper_harness.runs.run_folder import check_resumable, read_record, resumed_folder
from esper_harness.tasks.environment import Environment, Setup
from esper_harness.tasks.settings import Experiment, unflatten
from esper_harness.tasks.task import task_id

T = TypeVar("T")
# Flags that belong to one command, and are not settings to restore.
NOT_RESTORED = ("resume", "run_dir", "num_workers", "profile")


class Terminated(BaseException):
    """SIGTERM. Checkpoints are atomic, so stopping at once loses at most the update in hand."""


def parse(kind: type[T], argv: Sequence[str] | None = None) -> T:
    """With --resume, a flag that was not typed has its saved value."""
    config = (tyro.conf.OmitArgPrefixes,)
    args = tyro.cli(kind, args=argv, config=config)
    if isinstance(args, Experiment) and (folder := resumed_folder(args)):
        saved = {name: value for name, value in read_record(folder)["args"].items() if name not in NOT_RESTORED}
        return tyro.cli(kind, args=argv, config=config, default=unflatten(kind(), saved))
    return args


def leave(status: int, message: str) -> NoReturn:
    print(message, file=sys.stderr, flush=True)
    if "RANK" in os.environ:  # a normal exit would wait in the process group's destructor for ranks that are gone
        os._exit(status)
    sys.exit(status)


def cli(kind: type[T], main: Callable[[T], Any], argv: Sequence[str] | None = None) -> None:
    """Exit status: 2 for a user's mistake, 1 for a failure, 130 for Ctrl-C and 143 for SIGTERM."""

    def terminate(number: int, frame: object) -> None:
        raise Terminated

    def thread_failed(failure: threading.ExceptHookArgs) -> None:
        if not isinstance(failure.exc_value, OSError):  # TensorBoard's writer raises that again in the main thread
            usual_hook(failure)

    previous = signal.signal(signal.SIGTERM, terminate)
    usual_hook = threading.excepthook
    threading.excepthook = thread_failed
    try:
        main(parse(kind, argv))
    except UserError as error:
        leave(2, f"error: {error}")
    except RunFailure as error:
        leave(1, f"failed: {error}")
    except OSError as error:
        full = "the disk is full: " if error.errno in (errno.ENOSPC, errno.EDQUOT) else ""
        leave(2 if isinstance(error, PermissionError) else 1, f"failed: {full}{error}")
    except Exception as error:
        if failure := compile_failure(error):
            leave(1, f"failed: {failure}")
        raise
    except KeyboardInterrupt:
        leave(130, "interrupted")
    except Terminated:
        leave(143, "terminated")
    finally:
        signal.signal(signal.SIGTERM, previous)
        threading.excepthook = usual_hook


def introduce(setup: Setup) -> str:
    task = setup.task
    episode = f"{task.name} on {setup.machine.device}. An episode is {setup.epochs} epochs"
    if task.has_variants():
        lines = [f"{episode}, and each task has its own host, slots and length."]
    else:
        lines = [f"{episode} of {task.epoch_summary()}.", f"Slots: {' '.join(setup.slots)}"]
    return "\n".join([*task.data_summary(), *lines])


@contextmanager
def experiment(
    args: Experiment,
    script: str,
    blueprints: Blueprints | None = None,
    vet: Callable[[State], object] | None = None,
    usual: SeedSet | None = None,
) -> Iterator[tuple[Run, Pool]]:
    """Check the flags, the data and the host; then start the workers and open the run folder.

    `vet` gets a first state before anything is written, so that a script can refuse flags that do not fit the host.
    `usual` is the set of seeds where neither `blueprints` nor a user's task names one.
    """
    args.check()
    check_resumable(args)
    args.machine.claim_process()
    setup = prepare(args, blueprints, usual)
    pool = Pool(setup, args.num_envs, args.num_workers)
    if pool.num_workers or (setup.task.fingerprint and args.make_task()):
        check_picklable(setup)
    state = pool.sample_state
    if vet:
        vet(state)
    if args.export:
        check_exportable(setup)
    with pool, Run(args, script, describe_environment(setup)) as run:
        run.say(introduce(setup))
        run.curve = LearningCurve(run, PoolTrials(pool))
        if args.profile:  # the profiler cannot see into the workers, so one episode runs here
            with run.profiling("episode"):
                env = Environment(setup)
                state = env.reset(task_id("train", args.seed, 0))
                while not state.done:
                    state = env.play_epoch(next((a for a in reversed(state.legal) if a.op != Op.CULL), WAIT))
        yield run, pool
