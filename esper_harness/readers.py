"""Read the data files that people have: class folders, .npz, IDX, CIFAR-10 batches and text."""

import codecs
import gzip
import math
import pickle
import re
import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from PIL import Image, ImageOps

from esper_core import UserError

__all__: list[str] = []

Array = NDArray[Any]
Splits = dict[str, tuple[Array, Array]]  # "train", "val", "test" -> [count, rows, columns, channels] and labels
SPLIT_NAMES = (
    ("train", ("train", "training")),
    ("val", ("val", "valid", "validation", "dev")),
    ("test", ("test", "testing", "t10k")),
)
IMAGE_WORDS, LABEL_WORDS = ("x", "images", "image", "data", "inputs"), ("y", "labels", "label", "targets", "target")
IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".pgm", ".ppm")
GREY_MODES = ("1", "L", "LA", "I", "I;16", "I;16B", "F")
IDX_NAME = re.compile(r"(.*?)[-_.]?(images|labels)[-_.]idx\d[-_.]ubyte(\.gz)?", re.IGNORECASE)
IDX_TYPES = ((8, "u1"), (9, "i1"), (11, ">i2"), (12, ">i4"), (13, ">f4"), (14, ">f8"))
DAMAGE = (OSError, EOFError, ValueError, KeyError, SyntaxError, struct.error, zlib.error, zipfile.BadZipFile)


@dataclass(frozen=True, slots=True)
class ImageOptions:
    size: int | None = None  # None keeps the data's own
    channels: int | None = None
    max_gb: float = 4.0

    def check(self, path: Path, size_bytes: float) -> None:
        if size_bytes > self.max_gb * 1e9:
            raise UserError(
                f"{path} would take {size_bytes / 1e9:.3g} GB in memory, over the limit of {self.max_gb:g} GB; "
                "raise --max-data-gb, or use less or smaller data"
            )


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (*DAMAGE, pickle.UnpicklingError, Image.DecompressionBombError) as error:
        raise UserError(f"{path} is damaged or unreadable: {error}") from error


def split_of(word: str) -> str | None:
    return next((split for split, names in SPLIT_NAMES if word.lower() in names), None)


def listing(folder: Path) -> list[Path]:
    return sorted(p for p in folder.iterdir() if not p.name.startswith((".", "__")))


def files_under(path: Path) -> list[Path]:
    return [file for child in listing(path) for file in files_under(child)] if path.is_dir() else [path]


def is_text(path: Path) -> bool:
    return path.is_file() and path.suffix.lower() != ".npz" and not IDX_NAME.fullmatch(path.name)


def read_text(path: Path, options: ImageOptions) -> Array:
    """UTF-8 bytes with Unix line ends and no byte-order mark. Bytes in another 8-bit encoding stay as they are."""
    if not is_text(path):
        raise UserError(f"--data: {path} is not a text file")
    options.check(path, path.stat().st_size)
    with reading(path):
        raw = path.read_bytes()
        if raw.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
            raw = raw.decode("utf-32").encode()
        elif raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            raw = raw.decode("utf-16").encode()
    if b"\0" in raw:
        raise UserError(f"--data: {path} holds NUL bytes, so it is not text. Unpack an archive; save UTF-16 as UTF-8")
    raw = raw.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    return np.frombuffer(raw, np.uint8).copy()


def read_images(path: Path, options: ImageOptions) -> Splits:
    if path.suffix.lower() == ".npz" and path.is_file():
        return read_npz(path, options)
    if IDX_NAME.fullmatch(path.name):
        return read_idx(path.parent, options)
    if not path.is_dir():
        raise UserError(f"--data: {path} is not a folder, an .npz or an IDX file; for text use --env-id text")
    # torchvision keeps its files up to two folders below the root that it was given.
    folders = [path, *sorted(path.glob("*/")), *sorted(path.glob("*/raw/"))]
    for candidates in (folders[:1], folders[1:]):
        idx = [f for f in candidates if f.is_dir() and any(IDX_NAME.fullmatch(p.name) for p in listing(f))]
        cifar = [f for f in candidates if (f / "data_batch_1").is_file()]
        if len(idx + cifar) > 1:
            raise UserError(f"--data: {path} holds several data sets ({', '.join(map(str, idx + cifar))}); name one")
        if idx or cifar:
            return read_idx(idx[0], options) if idx else read_cifar(cifar[0], options)
    return read_folders(path, options)


def conform(source: str, images: Array, labels: Array, options: ImageOptions) -> tuple[Array, Array]:
    """Channels last, bytes where the values are whole pixels, and the size asked for."""
    if images.ndim not in (3, 4) or images.dtype.kind not in "buif" or images.size == 0:
        raise UserError(f"{source}: expected images as numbers with 3 or 4 axes, not {images.dtype} {images.shape}")
    if images.ndim == 3:
        images = images[..., None]
    elif images.shape[1] <= 4 < images.shape[3]:
        images = images.transpose(0, 2, 3, 1)
    elif not images.shape[3] <= 4 < images.shape[1]:
        raise UserError(f"{source}: cannot tell which axis of {images.shape} holds the 1 to 4 channels")
    if labels.ndim == 2 and labels.shape[1] > 1 and np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all():
        labels = labels.argmax(1)
    if labels.size != len(images):
        raise UserError(f"{source}: {len(images)} images, but labels of shape {labels.shape}")
    if labels.dtype.kind == "f" and not (np.isfinite(labels).all() and (labels == labels.round()).all()):
        raise UserError(f"{source}: labels must be whole numbers or strings; some are fractions or NaN")
    labels = np.char.decode(labels) if labels.dtype.kind == "S" else labels
    labels = np.char.strip(labels) if labels.dtype.kind == "U" else labels.astype(np.int64).astype(str)
    if images.dtype != np.uint8:
        if not np.isfinite(images).all():
            raise UserError(f"{source}: some pixels are NaN or infinite")
        images = images.astype(np.float32)
        pixels = images * 255 if images.max() <= 1 else images
        if pixels.min() >= 0 and pixels.max() <= 255 and np.abs(pixels - pixels.round()).max() < 1e-3:
            images = pixels.round().astype(np.uint8)
    return resize(source, images, options), labels.reshape(-1)


def resize(source: str, images: Array, options: ImageOptions) -> Array:
    images = images[..., : 1 if images.shape[3] < 3 else 3]  # no alpha channel
    size = (options.size, options.size) if options.size else images.shape[1:3]
    channels = options.channels or images.shape[3]
    if (*size, channels) == images.shape[1:]:
        return images
    options.check(Path(source), len(images) * math.prod(size) * channels * images.itemsize)
    resized = np.empty((len(images), *size, channels), images.dtype)
    for first in range(0, len(images), 1000):
        x = torch.from_numpy(images[first : first + 1000].astype(np.float32)).permute(0, 3, 1, 2)
        x = F.interpolate(x, size, mode="area" if size[0] <= x.shape[2] else "bilinear").permute(0, 2, 3, 1)
        if x.shape[3] == 3 and channels == 1:
            x = x @ torch.tensor([[0.299], [0.587], [0.114]])
        resized[first : first + 1000] = (x.round() if images.dtype == np.uint8 else x).numpy()
    return resized


def pair_up(path: Path, found: dict[tuple[str, str], list[Any]]) -> dict[str, tuple[Any, Any]]:
    """Match each split's images with its labels."""
    for (split, role), names in found.items():
        other = "labels" if role == "images" else "images"
        if len(names) > 1:
            raise UserError(f"{path}: {' and '.join(map(str, names))} could each be the {split} {role}; keep one")
        if (split, other) not in found:
            raise UserError(f"{path}: {names[0]} has no matching {other}")
    return {split: (found[split, "images"][0], found[split, "labels"][0]) for split, _ in found}


def read_npz(path: Path, options: ImageOptions) -> Splits:
    with reading(path):
        with zipfile.ZipFile(path) as archive:
            options.check(path, sum(member.file_size for member in archive.infolist()))
        with np.load(path, allow_pickle=False) as arrays:
            found: dict[tuple[str, str], list[Any]] = {}
            for key in arrays:
                words = re.split(r"[-_ ]", {"arr_0": "x", "arr_1": "y"}.get(key, key).lower())
                rest = [word for word in words if not split_of(word)]
                if len(rest) == 1 and rest[0] in IMAGE_WORDS + LABEL_WORDS:
                    split = next(filter(None, map(split_of, words)), "train")
                    found.setdefault((split, "images" if rest[0] in IMAGE_WORDS else "labels"), []).append(key)
            if not found or "arr_2" in arrays:
                raise UserError(f"{path}: expected arrays x and y, or x_train, y_train and so on; found {list(arrays)}")
            pairs = pair_up(path, found)
            return {s: conform(f"{path} ({x})", arrays[x], arrays[y], options) for s, (x, y) in pairs.items()}


def read_idx(folder: Path, options: ImageOptions) -> Splits:
    found: dict[tuple[str, str], list[Any]] = {}
    for file in listing(folder):
        match = IDX_NAME.fullmatch(file.name)
        # torchvision keeps each file twice: packed and unpacked.
        if match and file.is_file() and not (match[3] and file.with_suffix("").is_file()):
            split = next(filter(None, map(split_of, re.split(r"[-_.]", match[1]))), "train")
            found.setdefault((split, match[2].lower()), []).append(file)
    if not found:
        raise UserError(f"--data: {folder} has no IDX files")
    pairs = pair_up(folder, found)
    return {s: conform(str(x), idx_array(x, options), idx_array(y, options), options) for s, (x, y) in pairs.items()}


def idx_array(path: Path, options: ImageOptions) -> Array:
    with reading(path), path.open("rb") as raw:
        file = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
        zero, code, axes = struct.unpack(">HBB", file.read(4))
        if zero or code not in dict(IDX_TYPES):
            raise ValueError("it does not start with an IDX header")
        shape, dtype = struct.unpack(f">{axes}I", file.read(4 * axes)), np.dtype(dict(IDX_TYPES)[code])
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
        return conform(str(folder / name), images.reshape(-1, 3, 32, 32), names[labels], options)

    options.check(folder, sum(file.stat().st_size for file in folder.glob("*_batch*")))
    (names,) = load("batches.meta", "label_names")
    images, labels = zip(*(batch(f"data_batch_{i}") for i in range(1, 6)), strict=True)
    return {"train": (np.concatenate(images), np.concatenate(labels)), "test": batch("test_batch")}


def images_in(folder: Path) -> list[Path]:
    return [file for file in files_under(folder) if file.suffix.lower() in IMAGE_SUFFIXES]


def class_folders(root: Path) -> dict[str, list[tuple[Path, str]]]:
    """Each split's image files with their classes."""
    folders = [p for p in listing(root) if p.is_dir() and images_in(p)]
    if len(folders) == 1 and any(p.is_dir() for p in listing(folders[0])):  # an unpacked archive's outer folder
        return class_folders(folders[0])
    # "train" may also be a class, beside "bus" and "car": a split has folders inside it.
    splits = [p for p in folders if split_of(p.name) and any(c.is_dir() and images_in(c) for c in listing(p))]
    if not splits:
        if not folders:
            raise UserError(f"--data: {root} has no class folders with images, no IDX files and no CIFAR-10 batches")
        if all(split_of(p.name) for p in folders):
            raise UserError(f"--data: the images in {folders[0]} need a folder for each class")
        return {"train": [(file, p.name) for p in folders for file in images_in(p)]}
    if others := [p for p in folders if p not in splits]:
        raise UserError(f"--data: {others[0]} has images, but is not a train, val or test folder of class folders")
    files = {
        str(split_of(split.name)): [(file, p.name) for p in listing(split) if p.is_dir() for file in images_in(p)]
        for split in splits
    }
    if len(files) < len(splits):
        raise UserError(f"--data: {root} has two folders for one split: {', '.join(p.name for p in splits)}")
    return files


def read_folders(root: Path, options: ImageOptions) -> Splits:
    """Images of mixed sizes are resized to the commonest one."""
    files = class_folders(root)
    sizes: dict[tuple[int, int], int] = {}
    colour = False
    for file, _ in (pair for pairs in files.values() for pair in pairs):
        with reading(file), Image.open(file) as image:  # reads the header only
            sizes[image.size] = sizes.get(image.size, 0) + 1
            colour |= image.mode not in GREY_MODES
    width, height = (options.size, options.size) if options.size else max(sizes, key=lambda size: sizes[size])
    channels = options.channels or (3 if colour else 1)
    options.check(root, sum(sizes.values()) * width * height * channels)
    splits = {}
    for split, pairs in files.items():
        images = np.empty((len(pairs), height, width, channels), np.uint8)
        for i, (file, _) in enumerate(pairs):
            images[i] = decode(file, (width, height), channels)
        splits[split] = images, np.array([label for _, label in pairs])
    if not options.channels and all((x == x[..., :1]).all() for x, _ in splits.values()):  # grey, saved as colour
        return {split: (x[..., :1], y) for split, (x, y) in splits.items()}
    return splits


def decode(file: Path, size: tuple[int, int], channels: int) -> Array:
    with reading(file), Image.open(file) as opened:
        image = ImageOps.exif_transpose(opened)
        if image.mode.startswith("I"):  # 16 bits: `convert` would clip, not scale
            image = Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
        elif image.mode == "F":
            raise ValueError("its pixels are floats with no fixed range; save the data as .npz")
        image = image.convert("RGBA" if image.mode == "P" else image.mode).convert("RGB" if channels == 3 else "L")
        method = Image.Resampling.BOX if image.width >= size[0] else Image.Resampling.BILINEAR
        return np.asarray(image.resize(size, method)).reshape(size[1], size[0], channels)
