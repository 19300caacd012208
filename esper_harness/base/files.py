"""Write files so that a crash leaves the old content or the new, and name caches by what they depend on."""

import csv
import hashlib
import io
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO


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


def printable(text: str) -> str:
    """Line breaks, control characters and undecodable bytes are written as escapes."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def write_csv(path: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    """Text that a spreadsheet would run as a formula gets an apostrophe in front."""

    def cell(value: Any) -> Any:
        if not isinstance(value, str):
            return value
        return "'" * value.lstrip().startswith(("=", "+", "-", "@")) + printable(value)

    text = io.StringIO()
    columns = list(dict.fromkeys(name for row in rows for name in row))
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(cell, columns))
    writer.writerows([cell(row.get(name, "")) for name in columns] for row in rows)
    write_atomic(path, text.getvalue())


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "esper"
    return Path(os.environ.get("ESPER_CACHE") or default).resolve()


def digest(*parts: object) -> str:
    """Bytes and memory views count by content, everything else by its `repr`."""
    hasher = hashlib.sha256()
    for part in parts:
        hasher.update(hashlib.sha256(part if isinstance(part, bytes | memoryview) else repr(part).encode()).digest())
    return hasher.hexdigest()[:24]
