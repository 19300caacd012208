"""`python ARGUMENTS` in a process of its own, forked from a server that has imported torch, which takes seconds.

The server imports nothing of Esper's, so each process still imports that for itself.
"""

import gc
import multiprocessing
import os
import runpy
import signal
import sys
import tempfile
from pathlib import Path

LIBRARIES = [
    "torch",
    "torch._dynamo",
    "torch.export",
    "torch._export.serde.serialize",
    "torch._functorch.aot_autograd",
    "torch.distributed.run",
    "torchvision",
    "torch.utils.tensorboard",
    "tyro",
    "matplotlib.figure",
]
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(LIBRARIES)


def be_python(arguments, folder, env, log, fork_workers):
    gc.freeze()
    gc.set_threshold(100_000)
    os.setsid()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # also where the tests run in the background
    os.chdir(folder)
    multiprocessing.process.ORIGINAL_DIR = str(folder)  # where its own children look for the script
    os.environ.clear()
    os.environ.update(env)
    with open(log, "ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    if fork_workers:
        forking = multiprocessing.get_context("fork")
        multiprocessing.get_context = lambda method: forking
    sys.path[:0] = env["PYTHONPATH"].split(os.pathsep)
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = arguments
        sys.path.insert(0, str(Path(arguments[0]).resolve().parent))
        runpy.run_path(arguments[0], run_name="__main__")


class WarmPython:
    """As much of `subprocess.Popen` as the tests use. With `fork_workers`, its own children start as quickly."""

    def __init__(self, arguments, env, fork_workers):
        self.log = tempfile.NamedTemporaryFile("r")  # noqa: SIM115
        self.process = CONTEXT.Process(target=be_python, args=(arguments, Path.cwd(), env, self.log.name, fork_workers))
        self.process.start()
        self.pid = self.process.pid

    @property
    def returncode(self):
        return self.process.exitcode

    def communicate(self, timeout):
        self.process.join(timeout)
        self.process.kill()
        return self.log.read(), None
