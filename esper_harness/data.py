"""Decode a data set once into one file, which every process maps, and cut batches from it."""

import errno
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from esper_core import UserError
from esper_harness import readers, shapes
from esper_harness.files import atomic, cache_folder, digest
from esper_harness.readers import ImageOptions, Splits

__all__: list[str] = []

SPLITS = ("train", "val", "test")
SHAPES_COUNTS = (20_000, 4_000, 4_000)
HELD_OUT_SHARE, MAX_HELD_OUT = 0.1, 10_000
TEXT_HELD_OUT_SHARE, MAX_TEXT_HELD_OUT = 0.05, 200_000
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
        try:
            Path(scratch, source).rename(root)
        except OSError:
            if not root.exists():
                raise
    return root


def prepare_data(source: str, path: Path | None, options: ImageOptions, context: int) -> Path:
    """The decoded file for `path`, or for the named source if there is no path. Text has a `context` above 0."""
    if path is None and context:
        raise UserError("--data: text environments need a text file, such as Tiny Shakespeare or TinyStories")
    if path is None and source != "shapes":
        path = download(source)
    if path is not None and not path.exists():
        raise UserError(f"--data: {path} does not exist")
    files = readers.files_under(path.parent if readers.IDX_NAME.fullmatch(path.name) else path) if path else []
    stamps = [(str(f.absolute()), f.stat().st_size, f.stat().st_mtime_ns) for f in files if f.exists()]
    code = [Path(str(file)).read_bytes() for file in (__file__, readers.__file__, shapes.__file__)]
    file = cache_folder() / "data" / f"{digest(stamps, options.size, options.channels, context, *code)}.pt"
    if file.exists():
        options.check(path or Path(source), file.stat().st_size)
        return file
    if path is None:
        size = options.size or 14
        options.check(Path(source), sum(SHAPES_COUNTS) * size * size * (options.channels or 1))
        drawn = [shapes.draw_shapes(count, size, seed) for seed, count in enumerate(SHAPES_COUNTS)]
        named = [(readers.resize(source, x, options), np.array(shapes.CLASSES)[y]) for x, y in drawn]
        content = pack_images(Path(source), dict(zip(SPLITS, named, strict=True)))
    elif context:
        content = pack_text(path, readers.read_text(path, options), context)
    else:
        content = pack_images(path, readers.read_images(path, options))
    tensors = [value for value in content.values() if isinstance(value, Tensor)]
    content["fingerprint"] = digest(context, *(t.shape for t in tensors), *(t.numpy().data for t in tensors))
    with atomic(file) as output:
        if shutil.disk_usage(file.parent).free < sum(t.nbytes for t in tensors):  # torch.save would hide the cause
            raise OSError(errno.ENOSPC, "No space left on device")
        torch.save(content, output)
    return file


def pack_text(path: Path, text: readers.Array, context: int) -> dict[str, Any]:
    held_out = min(int(TEXT_HELD_OUT_SHARE * len(text)), MAX_TEXT_HELD_OUT)
    if held_out <= 2 * context:
        needed = int((2 * context + 1) / TEXT_HELD_OUT_SHARE)
        raise UserError(f"--data: {path} has {len(text)} bytes; three splits need at least {needed}")
    parts = np.split(text, [len(text) - 2 * held_out, len(text) - held_out])
    tensors = {f"{split}_x": torch.from_numpy(part.copy()) for split, part in zip(SPLITS, parts, strict=True)}
    return tensors | {"classes": [str(byte) for byte in range(256)], "context": context, "mean": [], "std": []}


def pack_images(path: Path, splits: Splits) -> dict[str, Any]:
    """Number the classes, and take any missing split from each class of the training images."""
    if "train" not in splits:
        raise UserError(f"--data: {path} has no training split")
    if len({(x.shape[1:], x.dtype) for x, _ in splits.values()}) > 1:
        found = ", ".join(f"{split} {x.shape[1:]} {x.dtype}" for split, (x, _) in splits.items())
        raise UserError(f"--data: the splits of {path} differ in image size or pixel scale: {found}")
    classes = sorted(map(str, np.unique(splits["train"][1])))
    if all(name.removeprefix("-").isdecimal() for name in classes):
        classes.sort(key=int)
    if len(classes) < 2:
        raise UserError(f"--data: {path} has only the class {classes[0]!r}")
    for split, (_, labels) in splits.items():
        if unknown := sorted(set(map(str, labels)) - set(classes)):
            raise UserError(f"--data: the {split} split of {path} has classes that train lacks: {unknown[:5]}")
    images, labels = splits["train"]
    missing = [split for split in SPLITS if split not in splits]
    share, owner = min(HELD_OUT_SHARE, MAX_HELD_OUT / len(labels)), np.full(len(labels), "train")
    order = np.random.default_rng(0).permutation(len(labels))
    for name in classes:
        members = order[labels[order] == name]
        if len(members) <= len(missing):
            raise UserError(f"--data: class {name!r} in {path} has {len(members)} images, too few for three splits")
        count = max(1, round(share * len(members)))
        for i, split in enumerate(missing):
            owner[members[i * count : (i + 1) * count]] = split
    splits = splits | {split: (images[owner == split], labels[owner == split]) for split in ("train", *missing)}
    content: dict[str, Any] = {"classes": classes, "context": 0}
    numbers = {name: i for i, name in enumerate(classes)}
    for split in SPLITS:
        content[f"{split}_x"] = torch.from_numpy(np.array(splits[split][0], order="C"))
        content[f"{split}_y"] = torch.tensor([numbers[label] for label in splits[split][1]])
    train = content["train_x"]
    sample = train[:: max(1, train.numel() // 4_000_000)].flatten(0, 2).double()
    return content | {"mean": sample.mean(0).tolist(), "std": sample.std(0).clamp(min=1e-6).tolist()}


class Data:
    """A decoded data set. On the CPU it stays a mapping of the file; a GPU gets one copy, freed with this object."""

    def __init__(self, file: Path, device: torch.device) -> None:
        content = torch.load(file, mmap=True, weights_only=True)
        self.device, self.fingerprint, self.context = device, content["fingerprint"], content["context"]
        self.classes: list[str] = content["classes"]
        self.scaling = {"mean": content["mean"], "std": content["std"]}
        self.mean, self.std = (torch.tensor(content[key], device=device) for key in ("mean", "std"))
        self.tensors = {key: value.to(device) for key, value in content.items() if isinstance(value, Tensor)}
        if self.context:
            for split in SPLITS:  # windows that share one byte: the last label of one is the first input of the next
                self.tensors[f"{split}_x"] = self.tensors[f"{split}_x"].unfold(0, self.context + 1, self.context)
        self.shape = (self.context,) if self.context else tuple(self.tensors["train_x"].permute(0, 3, 1, 2).shape[1:])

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
        for chunk in indices.split(size):
            x = self.tensors[f"{split}_x"].index_select(0, chunk)
            if self.context:
                yield x[:, :-1].long(), x[:, 1:].long()
            else:
                x = x.float().sub_(self.mean).div_(self.std).permute(0, 3, 1, 2)
                x = x if channels_last else x.clone(memory_format=torch.contiguous_format)
                yield x, self.tensors[f"{split}_y"].index_select(0, chunk)
