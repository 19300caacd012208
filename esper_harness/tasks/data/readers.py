"""Read data that comes as arrays or as text: .npz, IDX, CIFAR-10 batches and text files."""

import codecs
import gzip
import io
import itertools
import json
import math
import os
import pickle
import re
import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from PIL import Image

from esper_core import UserError

Array = NDArray[Any]
SPLIT_NAMES = (
    ("train", ("train", "training")),
    ("val", ("val", "valid", "validation", "dev")),
    ("test", ("test", "testing", "t10k")),
)
IMAGE_WORDS = ("x", "images", "image", "data", "inputs")
LABEL_WORDS = ("y", "labels", "label", "targets", "target")
TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".psv", ".xls", ".xlsx", ".ods", ".parquet", ".feather", ".arff")
TABLES = "A table is not a --data format: load it in your own training loop, as examples/own_loop.py does its data"
ARCHIVE_SUFFIXES = (".zip", ".tar", ".gz", ".tgz", ".bz2", ".xz", ".7z", ".rar", ".zst")
NOT_PICTURES = ("BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF")  # Pillow knows their suffixes, and cannot decode them
MAX_IMAGES, MAX_CLASSES = 20_000_000, 100_000
CHUNK = 2**22  # numbers that are converted at a time
IDX_NAME = re.compile(r".*(images|labels)[-_.]idx\d[-_.]ubyte(\.gz)?", re.IGNORECASE)
IDX_TYPES = ((8, "u1"), (9, "i1"), (11, ">i2"), (12, ">i4"), (13, ">f4"), (14, ">f8"))
DAMAGE = (OSError, EOFError, ValueError, KeyError, SyntaxError, struct.error, zlib.error, zipfile.BadZipFile)


class Split(NamedTuple):
    images: Array  # [count, rows, columns, channels]
    labels: Array  # [count]: numbers or names


Splits = dict[str, Split]  # by "train", "val" and "test"


class DamagedData(UserError):
    pass


@dataclass(frozen=True, slots=True)
class ImageOptions:
    size: int | None = None  # None keeps the data's own
    channels: int | None = None
    max_gb: float = 4.0

    def check(self, path: Path | str, size_bytes: float) -> None:
        if size_bytes > self.max_gb * 1e9:
            raise UserError(
                f"{path} would take {size_bytes / 1e9:.3g} GB in memory, over the limit of {self.max_gb:g} GB; "
                "raise --max-data-gb, or use less or smaller data"
            )


@contextmanager
def reading(path: Path | str) -> Iterator[None]:
    try:
        yield
    except (*DAMAGE, MemoryError, pickle.UnpicklingError, Image.DecompressionBombError) as error:
        raise DamagedData(f"{path} is damaged or unreadable: {error}") from error


def split_of(*words: str) -> str:
    """The split that the first such word names, or ""."""
    return next((split for word in words for split, names in SPLIT_NAMES if word.lower() in names), "")


def is_image(file: str) -> bool:
    kind = Image.registered_extensions().get(os.path.splitext(file)[1].lower())
    return kind in Image.OPEN and kind not in NOT_PICTURES


def is_text(path: Path) -> bool:
    return path.is_file() and path.suffix.lower() != ".npz" and not IDX_NAME.fullmatch(path.name)


def refuse_other_formats(path: Path) -> None:
    """Name what a file is, where only --env-id text would take it, or nothing would."""
    suffixes = [suffix.lower() for suffix in path.suffixes[-2:]] or [""]
    with reading(path), path.open("rb") as file:
        start = file.read(2**16).replace(b"\0", b"")
    cells = re.split(rb'[\s,;|"]+', start.strip())[-2000:]
    numbers = sum(re.fullmatch(rb"[-+]?[\d.]*\d([eE][-+]?\d+)?", cell) is not None for cell in cells)
    if suffixes[-1] in ARCHIVE_SUFFIXES and suffixes[0] not in TABLE_SUFFIXES:
        raise UserError(f"--data: {path} is an archive; unpack it, and name the folder")
    if suffixes[-1] in (".npy", ".pt", ".pth"):
        raise UserError(f"--data: {path} is not read; save images and labels together as .npz: np.savez(f, x=x, y=y)")
    if suffixes[-1] in Image.registered_extensions():
        raise UserError(f"--data: {path} is one file of another format; name a folder of class folders, or an .npz")
    if set(suffixes) & set(TABLE_SUFFIXES) or (numbers > 0.7 * len(cells) and start.count(b"\n") > 1):
        raise UserError(f"--data: {path} is a table. {TABLES}. To model its bytes as text, add --env-id text")


def read_text(path: Path, options: ImageOptions) -> Array:
    """UTF-8 bytes with Unix line ends and no byte-order mark. Bytes in another 8-bit encoding stay as they are."""
    if not is_text(path):
        raise UserError(f"--data: {path} is not a text file")
    options.check(path, path.stat().st_size)
    with reading(path), path.open("rb") as file:
        encoding = json.detect_encoding(file.peek(4))
        text = io.TextIOWrapper(file, encoding, "surrogateescape")
        start = text.read(2**16)
        if "\0" in start or "\0" in (rest := text.read()):
            refuse_other_formats(path)
            raise UserError(f"--data: {path} holds NUL bytes, so it is not text. Unpack it, if it is an archive")
        return np.frombuffer((start + rest).encode(errors="surrogateescape"), np.uint8)


def read_arrays(path: Path, files: list[str], options: ImageOptions, notes: list[str]) -> Splits:
    """Nothing, for a folder that has neither IDX files nor CIFAR-10 batches among its `files`."""
    if path.is_dir():
        splits = read_data_set(path, files, options, notes)
    elif path.suffix.lower() == ".npz":
        splits = read_npz(path, options, notes)
    else:
        refuse_other_formats(path)
        raise UserError(f"--data: {path} is not a folder, an .npz or an IDX file; for text use --env-id text")
    if all(images.shape[3] in (2, 4) for images, _ in splits.values()):
        opaque = all(images[..., -1].min() == images[..., -1].max() for images, _ in splits.values())
        if opaque or options.channels:
            splits = {name: Split(images[..., :-1], labels) for name, (images, labels) in splits.items()}
        if not opaque:
            notes.append("the last band varies; it is " + ("dropped" if options.channels else "kept as a channel"))
    return {name: Split(resize(path, images, options), labels) for name, (images, labels) in splits.items()}


def read_data_set(root: Path, files: list[str], options: ImageOptions, notes: list[str]) -> Splits:
    """The IDX files or CIFAR-10 batches in `root`, or else below it, where torchvision keeps them."""
    idx = [Path(file) for file in files if IDX_NAME.fullmatch(os.path.basename(file))]
    cifar = [Path(file).parent for file in files if os.path.basename(file) == "data_batch_1"]
    folders = [*dict.fromkeys(file.parent for file in idx), *cifar]
    folders = [folder for folder in folders if folder == root] or folders
    if not folders:
        return {}
    if len(folders) > 1:
        advice = "name one or, if they are splits of one, put their files into one folder"
        raise UserError(f"--data: {root} holds several data sets ({', '.join(map(str, folders))}); {advice}")
    idx = [file for file in idx if file.parent == folders[0]]
    if unread := [file for file in files if is_image(file) or ("ubyte" in file.lower() and Path(file) not in idx)]:
        notes.append(f"only {folders[0]} is read. Left out: {unread[0]}, and {len(unread) - 1:,} more")
    return read_idx(idx, options) if idx else read_cifar(folders[0], options)


def chunks(images: Array) -> list[slice]:
    step = max(1, CHUNK // max(1, images[0].size))
    return [slice(first, first + step) for first in range(0, len(images), step)]


def as_bytes(source: Path | str, images: Array, white: int = 255) -> Array:
    """Bytes, if these are 8-bit pixel values on a scale of 1, 255 or `white`. Otherwise the same values, as float32."""
    if images.dtype == np.uint8:
        return images
    low, high = float(images.min()), float(images.max())
    if not math.isfinite(high - low):
        raise UserError(f"{source}: some pixels are NaN or infinite")
    factor = 255 if high <= 1 else 1 if high <= 255 else 255 / white
    if low >= 0 and high <= white:
        pixels = np.empty(images.shape, np.uint8)
        for part in chunks(images):
            scaled = images[part].astype(np.float32) * np.float32(factor)
            pixels[part] = scaled.round()
            if np.abs(scaled - pixels[part]).max() > 1e-3:
                break
        else:
            return pixels
    return images.astype(np.float32, copy=False)


def channels_last(source: str, images: Array) -> Array:
    if images.ndim == 2 and images.dtype.kind in "buif":
        advice = f"If they are images, reshape them to [count, rows, columns]. {TABLES}"
        raise UserError(f"{source}: {images.shape} is flat vectors. {advice}")
    if images.ndim not in (3, 4) or images.dtype.kind not in "buif" or images.size == 0:
        raise UserError(f"{source}: expected images as numbers with 3 or 4 axes, not {images.dtype} {images.shape}")
    if images.ndim == 3:
        return images[..., None]
    if images.shape[1] <= 4 < images.shape[3]:
        return images.transpose(0, 2, 3, 1)
    if not images.shape[3] <= 4 < images.shape[1]:
        raise UserError(f"{source}: cannot tell which axis of {images.shape} holds the 1 to 4 channels")
    return images


def plain_labels(source: str, labels: Array, count: int) -> Array:
    """A whole number or a name for each image."""
    if labels.ndim == 2 and labels.shape[1] > 1 and labels.dtype.kind in "buif":
        if (np.count_nonzero(labels, 1) == 1).all() and (labels.sum(1) == 1).all():
            labels = labels.argmax(1)
    if labels.size != count:
        raise UserError(f"{source}: {count} images, but labels of shape {labels.shape}")
    whole = labels.dtype.kind == "f" and np.isfinite(labels).all() and (labels == labels.round()).all()
    if labels.dtype.kind not in "buiSU" and not whole:
        raise UserError(f"{source}: labels must be whole numbers or strings; some are fractions, NaN or neither")
    return np.strings.strip(labels.ravel()) if labels.dtype.kind in "SU" else labels.ravel()


def conform(source: str, images: Array, labels: Array, options: ImageOptions) -> Split:
    """Channels last, and bytes where the values are whole pixels."""
    images = channels_last(source, images)
    if len(images) > MAX_IMAGES:
        raise UserError(f"{source}: {len(images):,} images are over the limit of {MAX_IMAGES:,}")
    options.check(source, images.size * (1 if images.dtype == np.uint8 else min(4, 2 * images.itemsize)))
    return Split(as_bytes(source, images), plain_labels(source, labels, len(images)))


def resize(source: Path | str, images: Array, options: ImageOptions) -> Array:
    size = (options.size, options.size) if options.size else images.shape[1:3]
    channels = options.channels or images.shape[3]
    if (*size, channels) == images.shape[1:]:
        return images
    options.check(source, len(images) * math.prod(size) * channels * images.itemsize)
    resized = np.empty((len(images), *size, channels), images.dtype)
    for part in chunks(images if images[0].size > resized[0].size else resized):
        x = torch.from_numpy(images[part].astype(np.float32)).permute(0, 3, 1, 2)
        x = F.interpolate(x, size, mode="area" if size[0] <= x.shape[2] else "bilinear").permute(0, 2, 3, 1)
        if x.shape[3] == 3 and channels == 1:
            x = x @ torch.tensor([[0.299], [0.587], [0.114]])
        resized[part] = (x.round() if images.dtype == np.uint8 else x).numpy()
    return resized


def name_parts(name: str) -> tuple[str, list[str]]:
    """The split that an array's or a file's name gives, and its other words."""
    words = re.split(r"[-_. ]", {"arr_0": "x", "arr_1": "y"}.get(name, name).lower())
    return split_of(*words) or "train", [word for word in words if not split_of(word)]


def pair_up(path: Path, images: list[str], labels: list[str]) -> dict[str, tuple[str, str]]:
    """The names of each split's images and labels."""
    pairs = {}
    for split in dict.fromkeys(name_parts(name)[0] for name in images + labels):
        x, y = ([name for name in names if name_parts(name)[0] == split] for names in (images, labels))
        if not x or not y:
            raise UserError(f"{path}: {(x or y)[0]} has no matching {'labels' if x else 'images'}")
        if len(x) > 1 or len(y) > 1:
            raise UserError(f"{path}: {' and '.join(x if len(x) > 1 else y)} could each be the {split} data; keep one")
        pairs[split] = x[0], y[0]
    return pairs


def read_npz(path: Path, options: ImageOptions, notes: list[str]) -> Splits:
    with reading(path), zipfile.ZipFile(path) as archive, np.load(path) as arrays:
        options.check(path, sum(member.file_size for member in archive.infolist()))
        words = {name: name_parts(name)[1] for name in arrays}
        images = [name for name in arrays if " ".join(words[name]) in IMAGE_WORDS]
        labels = [name for name in arrays if " ".join(words[name]) in LABEL_WORDS]
        expected = "expected arrays x and y, or x_train, y_train, x_val, y_val, x_test and y_test"
        if not images or "arr_2" in arrays:
            raise UserError(f"{path}: {expected}; found {list(arrays)}")
        others = [name for name in arrays if name not in images + labels]
        for x, y in itertools.permutations(others, 2):
            named = set(words[x]) & set(IMAGE_WORDS) and set(words[y]) & set(LABEL_WORDS)
            if named and arrays[x].ndim > 2 and len(arrays[x]) > 1:
                raise UserError(f"{path}: {x} and {y} look like a split, but not which one; {expected}")
        if others:
            notes.append(f"left out the arrays {', '.join(others)}")
        pairs = pair_up(path, images, labels)
        return {split: conform(f"{path} ({x})", arrays[x], arrays[y], options) for split, (x, y) in pairs.items()}


def read_idx(files: list[Path], options: ImageOptions) -> Splits:
    folder = files[0].parent
    # torchvision keeps each file twice: packed and unpacked.
    names = [file.name for file in files if not (file.suffix.lower() == ".gz" and file.with_suffix("") in files)]
    labels = [name for name in names if re.search("labels.idx", name.lower())]
    images = [name for name in names if name not in labels]
    return {
        split: conform(str(folder / x), idx_array(folder / x, options), idx_array(folder / y, options), options)
        for split, (x, y) in pair_up(folder, images, labels).items()
    }


def idx_array(path: Path, options: ImageOptions) -> Array:
    with reading(path), path.open("rb") as raw:
        file = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
        zero, code, axes = struct.unpack(">HBB", file.read(4))
        if zero or code not in dict(IDX_TYPES):
            raise ValueError("it does not start with an IDX header")
        shape = struct.unpack(f">{axes}I", file.read(4 * axes))
        dtype = np.dtype(dict(IDX_TYPES)[code])
        expected = math.prod(shape) * dtype.itemsize
        options.check(path, expected)
        body = file.read(expected + 1)
        if len(body) != expected:
            raise ValueError(f"its header promises {expected} bytes, which is not what follows")
        return np.frombuffer(body, dtype).reshape(shape)


class ArrayUnpickler(pickle.Unpickler):
    """CIFAR-10's batches are pickles. This reads arrays and plain types, and runs nothing else."""

    def find_class(self, module: str, name: str) -> Any:
        if module.split(".")[0] == "numpy" and name in ("_reconstruct", "_frombuffer", "ndarray", "dtype"):
            return super().find_class(module.replace("numpy.core", "numpy._core"), name)
        if (module, name) == ("_codecs", "encode"):
            return codecs.encode
        raise pickle.UnpicklingError(f"it asks to run {module}.{name}")


def read_cifar(folder: Path, options: ImageOptions) -> Splits:
    def load(name: str, *keys: str) -> list[Array]:
        with reading(folder / name), (folder / name).open("rb") as file:
            content = ArrayUnpickler(file, encoding="latin1").load()
            content = {key.decode() if isinstance(key, bytes) else key: value for key, value in content.items()}
            return [np.asarray(content[key]) for key in keys]

    def batch(name: str) -> tuple[Array, Array]:
        images, labels = load(name, "data", "labels")
        if images.shape[1:] != (3072,) or labels.max() >= len(names):
            raise UserError(f"{folder / name} is not a CIFAR-10 batch")
        return images.reshape(-1, 3, 32, 32), names[labels]

    options.check(folder, sum(file.stat().st_size for file in folder.glob("*_batch*")))
    (names,) = load("batches.meta", "label_names")
    images, labels = zip(*(batch(f"data_batch_{i}") for i in range(1, 6)), strict=True)
    train = conform(str(folder), np.concatenate(images), np.concatenate(labels), options)
    return {"train": train, "test": conform(str(folder / "test_batch"), *batch("test_batch"), options)}
