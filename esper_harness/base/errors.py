"""Failures that are not a user's mistake, and how to put an exception in one line."""

import traceback


class RunFailure(Exception):
    """The run cannot go on. The message names the cause; scripts exit with status 1 and keep the last checkpoint."""


def compile_failure(error: BaseException) -> RunFailure | None:
    if not type(error).__module__.startswith(("torch._dynamo", "torch._inductor")):
        return None
    cause = " ".join(str(error).strip().split("\n\n")[0].split())
    return RunFailure(f"--compile did not work ({cause}). Drop it, or try another --compile-backend")


def describe(error: BaseException) -> str:
    """An exception with the innermost frame that is not a library's."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [f for f in frames if "site-packages" not in f.filename and not f.filename.startswith("<")] or frames
    return f"{type(error).__name__}: {error}" + (f" ({own[-1].filename}, line {own[-1].lineno})" if own else "")
