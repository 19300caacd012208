"""Versioned files. A checkpoint is tensors and plain types, written atomically, with a checksum."""

import hashlib
import io
import json
import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch

from esper_core import UserError
from esper_harness.base.files import write_atomic
from esper_harness.base.nested import map_tensors
from esper_harness.base.old_files import upgrade_checkpoint

Checkpoint = dict[str, Any]
CHECKPOINT_VERSION = 2
ZIP_END = b"PK\x05\x06"
ZIP_END_BYTES = 22
CHECKSUM_BYTES = 64
MAX_JSON_BYTES = 10_000_000


def save_checkpoint(path: Path, content: Checkpoint) -> None:
    on_cpu = map_tensors(torch.Tensor.cpu, content)  # so that a plain `torch.load` opens a GPU run's file anywhere
    buffer = io.BytesIO()
    torch.save(on_cpu | {"format_version": CHECKPOINT_VERSION}, buffer)
    # The checksum is the zip archive's comment, whose length is the archive's last field. `torch.load` ignores it.
    body = buffer.getvalue()[:-2] + CHECKSUM_BYTES.to_bytes(2, "little")
    write_atomic(path, body + hashlib.sha256(body).hexdigest().encode())


def is_intact(raw: bytes) -> bool:
    has_no_comment = raw[-ZIP_END_BYTES:].startswith(ZIP_END) and raw.endswith(b"\0\0")
    if has_no_comment:  # saved again with plain `torch.save`: only the CRCs are left
        return zipfile.ZipFile(io.BytesIO(raw)).testzip() is None
    return hashlib.sha256(raw[:-CHECKSUM_BYTES]).hexdigest().encode() == raw[-CHECKSUM_BYTES:]


def check_version(path: Path, version: object, newest: int) -> int:
    if not isinstance(version, int) or version < 1:
        raise UserError(f"{path} was not written by Esper: it has no format version")
    if version > newest:
        raise UserError(f"{path} has format version {version}, newer than this Esper's {newest}; upgrade Esper")
    return version


def read_json(path: Path, newest: int) -> dict[str, Any]:
    if path.stat().st_size > MAX_JSON_BYTES:
        raise UserError(f"{path} is over the limit of {MAX_JSON_BYTES // 10**6} MB for a file of settings")
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is damaged: {error}") from error
    check_version(path, content.get("format_version") if isinstance(content, dict) else None, newest)
    return content


def find_checkpoint(name: str | Path) -> Path:
    """A file, a run folder, or a pretrained controller's name."""
    path = Path(name)
    if path.is_file() or (path / "checkpoint.pt").is_file():
        return path if path.is_file() else path / "checkpoint.pt"
    package = Path(__file__).parents[1]  # installed, they are inside the package; in a checkout, beside it
    shipped = {file.stem: file for folder in (package.parent, package) for file in folder.glob("pretrained/*.pt")}
    if path.stem in shipped and str(name) in (path.stem, f"pretrained/{path.stem}.pt"):
        return shipped[path.stem]
    raise UserError(f"there is no checkpoint at {name}. The pretrained controllers are: {', '.join(sorted(shipped))}")


def load_checkpoint(name: str | Path, needs: str | None = None) -> Checkpoint:
    """Load a file, a run folder's checkpoint or a pretrained controller. `needs` is a key that it must have."""
    path = find_checkpoint(name)
    with path.open("rb") as file:  # so that a large file of another kind is not read whole
        start = file.read(1024)
        if b"data.pkl" not in start:
            raise UserError(f"{path} is damaged, or is not a checkpoint: it does not begin as one")
        raw = start + file.read()
    try:
        if not is_intact(raw):
            raise UserError(f"{path} is damaged, or is not a checkpoint: its checksum does not match")
        content = torch.load(io.BytesIO(raw), map_location="cpu", weights_only=True)
    except (RuntimeError, zipfile.BadZipFile, pickle.UnpicklingError) as error:
        raise UserError(f"{path} is damaged, or is not a checkpoint: {str(error).splitlines()[0]}") from error
    version = content.get("format_version") if isinstance(content, dict) else None
    check_version(path, version, CHECKPOINT_VERSION)
    if needs and needs not in content:
        raise UserError(f"{path} holds no {needs}")
    return upgrade_checkpoint(content) | {"path": str(path)}
