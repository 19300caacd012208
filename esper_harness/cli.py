"""From the command line to a checked experiment, and from an exception to a message and an exit status."""

import errno
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import tyro

from esper_core import BLUEPRINTS, WAIT, Blueprint, Op, State, UserError
from esper_harness.env import Environment, World, prepare, task_id
from esper_harness.errors import RunFailure, compile_failure
from esper_harness.export import check_exportable
from esper_harness.files import digest
from esper_harness.folder import check_resumable, read_record, resumed_folder
from esper_harness.hosts import host_file
from esper_harness.pool import Pool
from esper_harness.run import Run
from esper_harness.settings import Experiment, unflatten

__all__ = ["cli", "experiment"]

T = TypeVar("T")
# Flags that belong to one command, and are not settings to restore.
NOT_RESTORED = ("resume", "run_dir", "num_workers", "profile")


class Terminated(BaseException):
    """SIGTERM. Checkpoints are atomic, so stopping at once loses at most the update in hand."""


def parse(kind: type[T], argv: Sequence[str] | None = None) -> T:
    """With --resume, the saved settings take the place of the defaults."""
    config = (tyro.conf.OmitArgPrefixes,)
    args = tyro.cli(kind, args=argv, config=config)
    if isinstance(args, Experiment) and (folder := resumed_folder(args)):
        saved = {name: value for name, value in read_record(folder)["args"].items() if name not in NOT_RESTORED}
        args = tyro.cli(kind, args=argv, config=config, default=unflatten(kind(), saved))
    return args


def cli(kind: type[T], main: Callable[[T], Any], argv: Sequence[str] | None = None) -> None:
    """Exit status: 2 for a user's mistake, 1 for a failure, 130 for Ctrl-C and 143 for SIGTERM."""

    def terminate(number: int, frame: object) -> None:
        raise Terminated

    def thread_failed(failure: threading.ExceptHookArgs) -> None:
        if not isinstance(failure.exc_value, OSError):  # TensorBoard's writer raises that again in the main thread
            usual_hook(failure)

    previous = signal.signal(signal.SIGTERM, terminate)
    usual_hook, threading.excepthook = threading.excepthook, thread_failed
    try:
        main(parse(kind, argv))
        return
    except UserError as error:
        status, message = 2, f"error: {error}"
    except RunFailure as error:
        status, message = 1, f"failed: {error}"
    except OSError as error:
        full = "the disk is full: " if error.errno in (errno.ENOSPC, errno.EDQUOT) else ""
        status, message = 2 if isinstance(error, PermissionError) else 1, f"failed: {full}{error}"
    except Exception as error:
        if not (failure := compile_failure(error)):
            raise
        status, message = 1, f"failed: {failure}"
    except KeyboardInterrupt:
        status, message = 130, "interrupted"
    except Terminated:
        status, message = 143, "terminated"
    finally:
        signal.signal(signal.SIGTERM, previous)
        threading.excepthook = usual_hook
    print(message, file=sys.stderr, flush=True)
    if "RANK" in os.environ:  # a normal exit would wait in the process group's destructor for ranks that are gone
        os._exit(status)
    sys.exit(status)


def describe_environment(world: World) -> dict[str, Any]:
    """The facts that make two runs' tasks the same tasks."""
    config = world.config
    names = ("env_id", "epochs", "rent", "optimizer", "lr", "max_grad_norm", "batch_size", "batches", "val_size")
    host = digest(host_file(config.host).read_bytes(), config.host.rpartition(":")[2]) if config.host else None
    return {name: getattr(config, name) for name in names} | {
        "data": world.data.fingerprint,
        "host": host,
        "kinds": list(config.kinds),
        "slots": list(config.slots),
    }


@contextmanager
def experiment(
    args: Experiment,
    script: str,
    blueprints: Mapping[str, Blueprint] = BLUEPRINTS,
    vet: Callable[[State], object] | None = None,
) -> Iterator[tuple[Run, Pool]]:
    """Check the flags, the data and the host; then start the workers and open the run folder.

    `vet` gets a first state before anything is written, so that a script can refuse flags that do not fit the host.
    """
    args.check()
    check_resumable(args)
    args.machine.claim_process()
    world = prepare(args, blueprints)
    config = world.config
    if vet:
        vet(world.sample_state)
    if args.export:
        check_exportable(world, task_id("train", 0, 0))
    with Pool(world, args.num_envs, args.num_workers) as pool, Run(args, script, describe_environment(world)) as run:
        run.say(
            f"{config.env_id} on {world.device}: inputs {world.data.shape}, {len(world.data.classes)} classes. "
            f"An episode is {config.epochs} epochs of {config.batches} batches of {config.batch_size}, "
            f"with {config.optimizer} at {config.lr:g}.\nSlots: {' '.join(config.slots)}"
        )
        if args.profile:  # the profiler cannot see into the workers, so one episode runs here
            with run.profiling("episode"):
                env = Environment(world)
                state = env.reset(task_id("train", args.seed, 0))
                while not state.done:
                    state = env.step(next((a for a in reversed(state.legal) if a.op != Op.CULL), WAIT))
        yield run, pool
