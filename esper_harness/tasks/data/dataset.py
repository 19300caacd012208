"""Decode a data set once into one file, which every process maps, and cut batches from it."""

import errno
import math
import os
import shutil
import sys
import tempfile
import unicodedata
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from esper_core import UserError
from esper_harness.base.files import atomic, cache_folder, digest, printable
from esper_harness.tasks.data import class_folders, readers, shapes
from esper_harness.tasks.data.class_folders import Folder
from esper_harness.tasks.data.readers import Array, DamagedData, ImageOptions, Split, Splits

SPLITS = ("train", "val", "test")
SHAPES_COUNTS = (20_000, 4_000, 4_000)
HELD_OUT_SHARE, MAX_HELD_OUT = 0.1, 10_000
TEXT_HELD_OUT_SHARE, MAX_TEXT_HELD_OUT = 0.05, 200_000
VALUES_AT_ONCE = 1 << 18  # small batches are cut from one larger piece, which spares calls
DOWNLOADS = (("fashion-mnist", "FashionMNIST"), ("cifar10", "CIFAR10"))


def download(source: str) -> Path:
    """Fetch a data set with torchvision, unless it is in the cache. Of jobs that start together, the first one wins."""
    root = cache_folder() / "downloads" / source
    if root.exists():
        return root
    import torchvision  # takes a second, and nothing else needs it

    root.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=root.parent) as scratch:
        try:
            getattr(torchvision.datasets, dict(DOWNLOADS)[source])(f"{scratch}/{source}", download=True)
        except (OSError, RuntimeError) as error:
            what = "the four IDX files" if source == "fashion-mnist" else "cifar-10-batches-py, or class folders"
            raise UserError(
                f"could not download {source} ({str(error).strip().splitlines()[-1]}). "
                f"Get it another way, and pass --data with the folder that holds {what}"
            ) from error
        with suppress(OSError):  # another job was first
            Path(scratch, source).rename(root)
    return root


def prepare_data(source: str, path: Path | None, options: ImageOptions, context: int) -> Path:
    """The decoded file for `path`, or for the named source if there is no path. Text has a `context` above 0."""
    if path is None and context:
        raise UserError("--data: text environments need a text file, such as Tiny Shakespeare or TinyStories")
    if path is not None and not path.exists():
        raise UserError(f"--data: {path} does not exist")
    if path is not None or source == "shapes":
        return decode_once(path, options, context)
    try:
        return decode_once(download(source), options, context)
    except DamagedData as error:
        print(f"warning: {error}; downloading it again", file=sys.stderr)
        shutil.rmtree(download(source))
        return decode_once(download(source), options, context)


def decode_once(path: Path | None, options: ImageOptions, context: int) -> Path:
    tree = list_files(path) if path else None
    stamps = map(stamp, tree.files if tree else ())
    code = [file.read_bytes() for file in sorted(Path(__file__).parent.glob("*.py"))]
    file = cache_folder() / "data" / f"{digest(*stamps, options.size, options.channels, context, *code)}.pt"
    if is_whole(file):
        options.check(path or "shapes", file.stat().st_size)
        return file
    notes: list[str] = []
    if tree is None:
        content = pack_images(Path("shapes"), draw_shapes(options), notes)
    elif context:
        content = pack_text(tree.path, readers.read_text(tree.path, options), context)
    elif splits := readers.read_arrays(tree.path, tree.files, options, notes):
        check_one_scale(tree.path, splits)
        content = pack_images(tree.path, splits, notes)
    else:
        splits = class_folders.read_folders(tree, options, notes)
        if any(split.images.dtype != np.uint8 for split in splits.values()):  # 8-bit files have one scale
            check_one_scale(tree.path, splits)
        content = pack_images(tree.path, splits, notes)
        if content["classes"] != sorted(content["classes"]):
            notes.append("the classes are in the order of their numbers; torchvision's ImageFolder puts 10 before 2")
    tensors = [value for value in content.values() if isinstance(value, Tensor)]
    fingerprint = digest(context, *(t.shape for t in tensors), *(t.numpy().data for t in tensors))
    with atomic(file) as output:
        if shutil.disk_usage(file.parent).free < sum(t.nbytes for t in tensors):  # torch.save would hide the cause
            raise OSError(errno.ENOSPC, "No space left on device")
        torch.save(content | {"context": context, "notes": notes, "fingerprint": fingerprint}, output)
    return file


def list_files(path: Path) -> Folder:
    """One IDX file stands for all those beside it."""
    if readers.IDX_NAME.fullmatch(path.name):
        beside = [file for file in sorted(path.parent.glob("[!.]*")) if "ubyte" in file.name.lower()]
        return Folder(path.parent, [str(file) for file in beside if file.is_file()], [])
    return class_folders.walk(path) if path.is_dir() else Folder(path, [str(path)], [])


def stamp(file: str) -> str:
    """It changes when the file does."""
    status = os.stat(file) if os.path.exists(file) else os.lstat(file)  # a link may lead nowhere
    return ascii((os.path.abspath(file), status.st_size, status.st_mtime_ns))


def is_whole(file: Path) -> bool:
    """Torch's files are zip archives, with a checksum for each part."""
    try:
        with zipfile.ZipFile(file) as archive:
            return archive.testzip() is None
    except Exception:  # it is missing; and a damaged archive can raise nearly anything
        return False


def draw_shapes(options: ImageOptions) -> Splits:
    size = options.size or 14
    splits = {}
    options.check("shapes", sum(SHAPES_COUNTS) * size * size * (options.channels or 1))
    for seed, (split, count) in enumerate(zip(SPLITS, SHAPES_COUNTS, strict=True)):
        images, labels = shapes.draw_shapes(count, size, seed)
        splits[split] = Split(readers.resize("shapes", images, options), np.array(shapes.CLASSES)[labels])
    return splits


def check_one_scale(path: Path, splits: Splits) -> None:
    """Arrays say nothing of their scale, so splits that were scaled apart show only in their values."""
    samples = {name: x[:: max(1, x.size // readers.CHUNK)].astype(np.float32) for name, (x, _) in splits.items()}
    spreads = [x.std() for x in samples.values()]
    widths = [np.ptp(x) for x in samples.values()]
    stretched = max(spreads) > 1.8 * min(spreads) and max(widths) > 1.8 * min(widths)
    shifted = np.ptp([x.mean() for x in samples.values()]) > 1.5 * max(spreads)
    if stretched or shifted or len({split.images.dtype for split in splits.values()}) > 1:
        found = ", ".join(
            f"{name} {x.min():.4g} to {x.max():.4g} ({splits[name].images.dtype})" for name, x in samples.items()
        )
        raise UserError(f"--data: the splits of {path} seem to differ in pixel scale: {found}. Scale them alike")


def pack_text(path: Path, text: readers.Array, context: int) -> dict[str, Any]:
    held_out = min(int(TEXT_HELD_OUT_SHARE * len(text)), MAX_TEXT_HELD_OUT)
    if held_out <= 2 * context:
        needed = int((2 * context + 1) / TEXT_HELD_OUT_SHARE)
        raise UserError(f"--data: {path} has {len(text)} bytes; three splits need at least {needed}")
    if text.min() == text.max():
        raise UserError(f"--data: {path} has no variation: it repeats one byte")
    parts = np.split(text, [len(text) - 2 * held_out, len(text) - held_out])
    tensors = {f"{split}_x": torch.from_numpy(part.copy()) for split, part in zip(SPLITS, parts, strict=True)}
    return tensors | {"classes": list(map(str, range(256))), "mean": [], "std": [], "range": []}


def class_name(label: str | bytes | float) -> str:
    """In one Unicode form, since macOS and Linux save accents differently. A byte that is not UTF-8 becomes \\xNN."""
    if not isinstance(label, str | bytes):
        return str(int(label))
    return unicodedata.normalize("NFC", os.fsencode(label).decode(errors="backslashreplace"))


def number_classes(path: Path, splits: Splits) -> tuple[list[str], dict[str, Array]]:
    """The classes' names in order, and each split's labels as indices into them."""
    found = np.unique(splits["train"].labels)
    if len(found) > readers.MAX_CLASSES:
        raise UserError(f"--data: {len(found):,} classes are over the limit of {readers.MAX_CLASSES:,}")
    classes = sorted(set(map(class_name, found)))
    if all(name.removeprefix("-").isdecimal() for name in classes):
        classes.sort(key=int)
    if len(classes) < 2:
        raise UserError(f"--data: {path} has only the class {classes[0]!r}")
    numbers = {name: i for i, name in enumerate(classes)}
    labels = {}
    for split in splits:
        values, indices = np.unique(splits[split].labels, return_inverse=True)
        names = list(map(class_name, values))
        if unknown := sorted(set(names) - numbers.keys()):
            raise UserError(f"--data: the {split} split of {path} has classes that train lacks: {unknown[:5]}")
        labels[split] = np.array([numbers[name] for name in names])[indices]
    return classes, labels


def hold_out(path: Path, labels: Array, classes: list[str], parts: int) -> Array:
    """For each training image: 0 if it stays, or which of `parts` new splits takes it. Each takes from every class."""
    share = min(HELD_OUT_SHARE, MAX_HELD_OUT / len(labels))
    owner = np.zeros(len(labels), np.uint8)
    order = np.random.default_rng(0).permutation(len(labels))
    by_class = np.split(order[labels[order].argsort(kind="stable")], np.bincount(labels).cumsum()[:-1])
    for name, members in zip(classes, by_class, strict=True):
        if len(members) <= parts:
            raise UserError(f"--data: class {name!r} in {path} has {len(members)} images, too few for three splits")
        count = max(1, round(share * len(members)))
        for part in range(parts):
            owner[members[part * count : (part + 1) * count]] = part + 1
    return owner


def pack_images(path: Path, splits: Splits, notes: list[str]) -> dict[str, Any]:
    if "train" not in splits:
        raise UserError(f"--data: {path} has no training split")
    if len({split.images.shape[1:] for split in splits.values()}) > 1:
        found = ", ".join(f"{name} {split.images.shape[1:]}" for name, split in splits.items())
        raise UserError(f"--data: the splits of {path} differ in image size or channels: {found}")
    classes, labels = number_classes(path, splits)
    for name in splits:
        if absent := len(classes) - len(np.unique(labels[name])):
            notes.append(f"the {name} split has no image of {absent:,} of the {len(classes):,} classes")
    images = {name: split.images for name, split in splits.items()}
    if all((images["train"][part] == images["train"][0]).all() for part in readers.chunks(images["train"])):
        raise UserError(f"--data: {path} has no variation: all its training images are the same")
    if missing := [split for split in SPLITS if split not in splits]:
        owner = hold_out(path, labels["train"], classes, len(missing))
        for part, split in reversed(list(enumerate(["train", *missing]))):
            images[split] = images["train"][owner == part]
            labels[split] = labels["train"][owner == part]
        notes.append(f"{' and '.join(missing)}: taken from the training images")
    content: dict[str, Any] = {"classes": classes}
    for split in SPLITS:
        # A copy, unless it is a whole array of its own: torch.save would write all that a view is cut from.
        content[f"{split}_x"] = torch.from_numpy(np.require(images.pop(split), requirements=["C", "W", "O"]))
        content[f"{split}_y"] = torch.from_numpy(labels[split].astype(np.int64))
    train = content["train_x"]
    sample = train[:: max(1, train.numel() // 4_000_000)].flatten(0, 2).double()
    scaling = {"mean": sample.mean(0).tolist(), "std": sample.std(0).clamp(min=1e-6).tolist()}
    return content | scaling | {"range": [train.min().item(), train.max().item()]}


class Data:
    """A decoded data set. On the CPU it stays a mapping of the file; a GPU gets one copy, freed with this object."""

    def __init__(self, file: Path, device: torch.device) -> None:
        content = torch.load(file, mmap=True, weights_only=True)
        self.file = file
        self.device = device
        self.fingerprint = content["fingerprint"]
        self.context = content["context"]
        self.classes: list[str] = content["classes"]
        self.range, self.notes = content["range"], content["notes"]
        self.scaling = {"mean": content["mean"], "std": content["std"]}
        self.mean, self.std = (torch.tensor(content[key], device=device) for key in ("mean", "std"))
        self.tensors = {key: value.to(device) for key, value in content.items() if isinstance(value, Tensor)}
        if self.context:
            for split in SPLITS:  # windows that share one byte: the last label of one is the first input of the next
                self.tensors[f"{split}_x"] = self.tensors[f"{split}_x"].unfold(0, self.context + 1, self.context)
        self.shape = (self.context,) if self.context else tuple(self.tensors["train_x"].permute(0, 3, 1, 2).shape[1:])
        if device.type == "cuda":
            torch.cuda.synchronize(device)  # environments read it from streams of their own

    def __reduce__(self) -> tuple[Any, ...]:
        """Each process maps the file for itself."""
        return Data, (self.file, self.device)

    def summary(self) -> str:
        """What was found, for the user to check."""
        sizes = ", ".join(f"{self.count(split):,} {split}" for split in SPLITS)
        if self.context:
            return f"Data: text, in windows of {self.context} bytes: {sizes}."
        names = ", ".join(map(printable, self.classes[:5])) + ", ..." * (len(self.classes) > 5)
        found = f"{sizes} images of shape {self.shape}, from {self.range[0]:.4g} to {self.range[1]:.4g}"
        notes = [f"Note: {printable(note)}" for note in self.notes]
        return "\n".join([f"Data: {found}. {len(self.classes):,} classes: {names}", *notes])

    def about(self) -> dict[str, Any]:
        """What the user of an exported model has to know."""
        return {
            "classes": self.classes,
            "input": "bytes as int64" if self.context else "(pixels - mean) / std for each channel, as float32",
            "pixel_range": [0, 255] if self.tensors["train_x"].dtype == torch.uint8 else "as in the data",
            **self.scaling,
        }

    def count(self, split: str) -> int:
        return len(self.tensors[f"{split}_x"])

    def batches(self, split: str, indices: Tensor, size: int, channels_last: bool) -> Iterator[tuple[Tensor, Tensor]]:
        if self.device.type == "cuda":
            indices = indices.pin_memory().to(self.device, non_blocking=True)
        for chunk in indices.split(size * max(1, VALUES_AT_ONCE // (size * math.prod(self.shape)))):
            x = self.tensors[f"{split}_x"].index_select(0, chunk)
            if self.context:
                x, y = x[:, :-1].long(), x[:, 1:].long()
            else:
                x = x.float().sub_(self.mean).div_(self.std).permute(0, 3, 1, 2)
                x = x if channels_last else x.clone(memory_format=torch.contiguous_format)
                y = self.tensors[f"{split}_y"].index_select(0, chunk)
            for first in range(0, len(chunk), size):
                yield x[first : first + size], y[first : first + size]
