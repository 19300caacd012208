"""Read images that are sorted into a folder for each class, with or without folders for the splits."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps

from esper_core import UserError
from esper_harness.tasks.data.readers import (
    MAX_IMAGES,
    TABLES,
    Array,
    ImageOptions,
    Split,
    Splits,
    as_bytes,
    reading,
    split_of,
)

# Hidden files, and what archivers, Python, Windows and network drives leave behind. `__background__` can be a class.
CLUTTER = re.compile(r"\..*|__(?!.*__$).*|__pycache__|Thumbs\.db|desktop\.ini|@eaDir")
MAX_DEPTH = 32
NOT_PICTURES = ("BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF")  # Pillow knows their suffixes, and cannot decode them
DEEP_COLOUR = "have 16-bit colour, of which Pillow reads the upper 8 bits"
DEEP_TILE = re.compile(r"RGBA?;16[BLN]|LA;16|'RGB', 65535")  # in Pillow's description of how to decode a file
LAYOUTS = "Esper reads ROOT/CLASS/image, or ROOT/{train,val,test}/CLASS/image"


class Folder(NamedTuple):
    path: Path
    entries: "list[str | Folder]"  # file names and folders, in the order of their names

    @property
    def folders(self) -> "list[Folder]":
        return [entry for entry in self.entries if isinstance(entry, Folder)]

    def files(self) -> Iterator[str]:
        """Every file's path, at any depth."""
        for entry in self.entries:
            yield from entry.files() if isinstance(entry, Folder) else [os.path.join(self.path, entry)]


def walk(root: Path) -> Folder:
    count = 0

    def visit(path: Path, depth: int) -> Folder:
        nonlocal count
        if (
            depth
            and path.is_symlink()
            and any(p.resolve().is_relative_to(path.resolve()) for p in path.parents[:depth])
        ):
            raise UserError(f"--data: a link makes {path} the same folder as one that holds it; remove the link")
        with os.scandir(path) as listing:
            found = sorted((e.name, e.is_dir()) for e in listing if not CLUTTER.fullmatch(e.name))
        count += len(found)
        if count > MAX_IMAGES or depth > MAX_DEPTH:
            raise UserError(f"--data: {root} is over the limit of {MAX_IMAGES:,} files, or of {MAX_DEPTH} levels")
        return Folder(path, [visit(path / name, depth + 1) if is_folder else name for name, is_folder in found])

    return visit(root, 0)


class Sorter:
    """Finds which image belongs to which split and class."""

    def __init__(self) -> None:
        kinds = Image.registered_extensions().items()
        self.suffixes = tuple(suffix for suffix, kind in kinds if kind in Image.OPEN and kind not in NOT_PICTURES)

    def images(self, folder: Folder) -> Iterator[str]:
        return (file for file in folder.files() if file.lower().endswith(self.suffixes))

    def inside(self, folder: Folder) -> list[Folder]:
        """Its folders that hold images. Unpacking an archive may have put a folder inside one of the same name."""
        found = [child for child in folder.folders if any(self.images(child))]
        doubled = len(found) == 1 and found[0].path.name == folder.path.name and found[0].folders
        return self.inside(found[0]) if doubled else found

    def splits(self, root: Folder) -> dict[str, list[Folder]]:
        """Each split's class folders."""
        folders = self.inside(root)
        if len(folders) == 1 and folders[0].folders and not split_of(folders[0].path.name):  # an archive's outer folder
            return self.splits(folders[0])
        if not folders:
            tables = f". {TABLES}" if any(file.lower().endswith((".csv", ".tsv")) for file in root.files()) else ""
            raise UserError(
                f"--data: {root.path} has no class folders with images, IDX files or CIFAR-10 batches{tables}"
            )
        # "train" may also be a class, beside "bus" and "car": a split has folders inside it.
        splits = [folder for folder in folders if split_of(folder.path.name) and self.inside(folder)]
        if not splits:
            self.check_not_splits(folders)
            return {"train": folders}
        for other in (folder for folder in folders if not any(folder is split for split in splits)):
            cause = "its images have no labels" if split_of(other.path.name) else "it is not named train, val or test"
            raise UserError(f"--data: {other.path} has images, but is not a split: {cause}. Move it away. {LAYOUTS}")
        if len({split_of(split.path.name) for split in splits}) < len(splits):
            names = ", ".join(split.path.name for split in splits)
            raise UserError(f"--data: {root.path} has two folders for one split: {names}")
        return {str(split_of(split.path.name)): self.inside(split) for split in splits}

    def check_not_splits(self, folders: list[Folder]) -> None:
        """Refuse folders that may as well be splits: they are named like some, or hold the same classes."""
        names = [folder.path.name for folder in folders]
        words = [re.split(r"[^a-z]+", re.sub("([a-z])([A-Z])", r"\1 \2", name).lower()) for name in names]
        # Such as train_images and test_images; but not train_station and test_tube.
        stems = Counter(tuple(w for w in parts if not split_of(w)) for parts in words if any(map(split_of, parts)))
        inner = Counter(child.path.name for folder in folders for child in self.inside(folder))
        shared = sorted(name for name, count in inner.items() if count > 1)
        if len(shared) > 1 or max(stems.values(), default=0) > 1 or all(map(split_of, names)):
            sign = f"each holds {', '.join(shared[:3])}" if len(shared) > 1 else "they are named like splits"
            raise UserError(
                f"--data: {', '.join(names[:5])} in {folders[0].path.parent} would be read as the classes, but {sign}. "
                f"If they are splits, name them train, val and test, with a folder for each class's label inside. "
                f"If they are classes, move them into a folder named train"
            )

    def strays(self, folder: Folder, classes: set[Path]) -> Iterator[str]:
        """Whatever is not read."""
        if folder.path in classes:
            yield from (file for file in folder.files() if not file.lower().endswith(self.suffixes))
        elif not folder.entries:
            yield f"the empty folder {folder.path}"
        else:
            for entry in folder.entries:
                yield from self.strays(entry, classes) if isinstance(entry, Folder) else [str(folder.path / entry)]


class Header(NamedTuple):
    size: tuple[int, int]  # upright
    colour: bool
    depth: str  # "8-bit", "16-bit" or "float"
    note: str


def read_header(file: str) -> Header:
    with reading(file), Image.open(file) as image:
        # Pillow turns a TIFF's size itself, and would decode a whole PNG to look for an orientation.
        tagged = image.format != "TIFF" and "exif" in image.info
        turned = tagged and image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        depth = "16-bit" if image.mode.startswith("I") else "float" if image.mode == "F" else "8-bit"
        note = ""
        if getattr(image, "is_animated", False) and image.format != "MPO":
            note = "have several frames, of which the first is read"
        elif depth == "8-bit" and any(DEEP_TILE.search(str(tile.args)) for tile in image.tile):
            note = DEEP_COLOUR
        return Header(image.size[::-1] if turned else image.size, Image.getmodebase(image.mode) != "L", depth, note)


def decode(file: str, size: tuple[int, int], channels: int) -> tuple[Array, bool]:
    """[rows, columns, channels] on the file's own scale, and whether it has transparent pixels."""
    # Opened here, since Pillow scrambles an uncompressed TIFF that it maps by name and then has to turn.
    with reading(file), open(file, "rb") as raw, Image.open(raw) as opened:
        image = ImageOps.exif_transpose(opened)
        transparent = False
        if image.mode.startswith(("I", "F")):
            image = Image.fromarray(np.asarray(image, np.float32))
        else:
            if image.has_transparency_data:
                layer = image.convert("RGBA")
                transparent = np.asarray(layer)[..., 3].min() < 255
                image = Image.alpha_composite(Image.new("RGBA", layer.size, "white"), layer)
                if transparent and np.asarray(image).min() == 255 and np.asarray(layer)[..., 3].max() > 0:
                    raise UserError(
                        f"--data: {file} is white on transparent, and is read on white; give it a background"
                    )
            image = image.convert("RGB" if channels == 3 else "L")
        method = Image.Resampling.BOX if image.width >= size[0] else Image.Resampling.BILINEAR
        return np.asarray(image.resize(size, method)).reshape(size[1], size[0], -1), transparent


def check_no_folder_twice(files: list[str]) -> None:
    seen: dict[str, str] = {}
    for folder in dict.fromkeys(map(os.path.dirname, files)):
        if (first := seen.setdefault(os.path.realpath(folder), folder)) != folder:
            raise UserError(f"--data: a link makes {folder} the same folder as {first}; remove the link")


def read_folders(root: Folder, options: ImageOptions, notes: list[str]) -> Splits:
    sorter = Sorter()
    classes = sorter.splits(root)
    files = {split: [list(sorter.images(folder)) for folder in folders] for split, folders in classes.items()}
    everything = [file for by_class in files.values() for members in by_class for file in members]
    strays = list(sorter.strays(root, {folder.path for folders in classes.values() for folder in folders}))
    for suffix, count in Counter(os.path.splitext(file)[1].lower() for file in strays).most_common(8):
        example = next(file for file in strays if os.path.splitext(file)[1].lower() == suffix)
        notes.append(
            f"left out, as not an image in a class folder: {example}" + f" and {count - 1:,} like it" * (count > 1)
        )
    check_no_folder_twice(everything)
    class_paths = {str(folder.path) for folders in classes.values() for folder in folders}
    if nested := next((file for file in everything if os.path.dirname(file) not in class_paths), None):
        notes.append(f"images in folders inside a class's folder are read too, such as {nested}")
    if options.size:  # before any file is opened
        options.check(root.path, len(everything) * options.size**2 * (options.channels or 1))
    kinds: dict[Header, Header] = {}  # one object for each, to keep the memory small
    headers = [kinds.setdefault(header := read_header(file), header) for file in everything]
    sizes = Counter(header.size for header in headers)
    depths = {header.depth for header in kinds}
    size = (options.size, options.size) if options.size else sizes.most_common(1)[0][0]
    channels = options.channels or (3 if any(header.colour for header in kinds) else 1)
    dtype = np.dtype(np.uint8 if depths == {"8-bit"} else np.float32)
    options.check(root.path, len(everything) * size[0] * size[1] * channels * dtype.itemsize)
    images = np.empty((len(everything), size[1], size[0], channels), dtype)
    transparent = 0
    for i, file in enumerate(everything):
        images[i], see_through = decode(file, size, channels)
        transparent += see_through
    if len(sizes) > 1:
        notes.append(f"the images have {len(sizes):,} sizes, and all are resized to {size[0]}x{size[1]}")
    if transparent:
        notes.append(f"{transparent:,} images have transparent pixels, and are laid on white")
    notes += [f"{count:,} images {note}" for note, count in Counter(h.note for h in headers).items() if note]
    images = to_one_scale(root.path, images, headers)
    if not options.channels and all((part == part[..., :1]).all() for part in np.array_split(images, 64)):
        images = images[..., :1]  # grey, saved as colour
    splits = {}
    first = 0
    for split, by_class in files.items():
        labels = np.repeat(np.arange(len(by_class)), [len(members) for members in by_class])
        splits[split] = Split(images[first : first + len(labels)], labels, [f.path.name for f in classes[split]])
        first += len(labels)
    return splits


def to_one_scale(root: Path, images: Array, headers: list[Header]) -> Array:
    """Deep images keep their values. Beside 8-bit ones they are divided by 257, if they plainly use all 16 bits."""
    depths = {header.depth for header in headers}
    deep_colour = np.array([header.note == DEEP_COLOUR for header in headers])
    if deep_colour.any() and images[deep_colour].max() < 64:
        raise UserError(
            f"--data: {root} has 16-bit colour images whose upper 8 bits are nearly empty; save them as .npz"
        )
    if depths == {"8-bit"}:
        return images
    if not np.isfinite(images).all():
        raise UserError(f"--data: some pixels in {root} are NaN or infinite")
    if len(depths) > 1:
        deep = np.array([header.depth != "8-bit" for header in headers])
        if "float" in depths or not 2**14 <= images[deep].max() < 2**16:
            found = " and ".join(sorted(depths))
            raise UserError(f"--data: {root} mixes {found} images, and their common scale is unclear; save them alike")
        images[deep] = (images[deep] / 257).round()
    return as_bytes(images, white=2**16 - 1)
