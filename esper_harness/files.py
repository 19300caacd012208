"""Write files so that a crash leaves the old content or the new, and name caches by what they depend on."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

__all__ = ["write_atomic"]


@contextmanager
def atomic(path: Path) -> Iterator[BinaryIO]:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        error.filename = str(path)
        raise
    finally:
        partial.unlink(missing_ok=True)


def write_atomic(path: Path, content: str | bytes) -> None:
    with atomic(path) as file:
        file.write(content.encode() if isinstance(content, str) else content)


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "esper"
    return Path(os.environ.get("ESPER_CACHE") or default).resolve()


def digest(*parts: object) -> str:
    """Bytes and memory views count by content, everything else by its `repr`."""
    hasher = hashlib.sha256()
    for part in parts:
        hasher.update(hashlib.sha256(part if isinstance(part, bytes | memoryview) else repr(part).encode()).digest())
    return hasher.hexdigest()[:24]
