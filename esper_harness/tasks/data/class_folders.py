"""Read images that are sorted into a folder for each class, with or without folders for the splits."""

import itertools
import os
import re
from collections import Counter, defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps

from esper_core import UserError
from esper_harness.tasks.data import readers
from esper_harness.tasks.data.readers import MAX_IMAGES, Array, ImageOptions, Split, Splits, is_image, reading, split_of

# Hidden files, and what archivers, Python, Windows and network drives leave behind. `__background__` can be a class.
CLUTTER = re.compile(r"\..*|__(?!.*__$).*|__pycache__|Thumbs\.db|desktop\.ini|@eaDir")
MAX_DEPTH = 32
DEEP_COLOUR = "have 16-bit colour, of which Pillow reads the upper 8 bits"
DEEP_TILE = re.compile(r"RGBA?;16[BLN]|LA;16|'RGB', 65535")  # in Pillow's description of how to decode a file
LAYOUTS = "Esper reads ROOT/CLASS/image, or ROOT/{train,val,test}/CLASS/image"


class Folder(NamedTuple):
    path: Path
    files: list[str]  # at any depth, in the order of their names. An empty folder counts as one
    folders: "list[Folder]"  # those directly inside it that hold images


def walk(path: Path, above: tuple[Path, ...] = ()) -> Folder:
    """`above` is where the folders that hold this one really are."""
    real = path.resolve()
    if any(other.is_relative_to(real) for other in above):
        raise UserError(f"--data: a link makes {path} the same folder as one that holds it; remove the link")
    files: list[str] = []
    folders = []
    for entry in sorted(os.scandir(path), key=lambda entry: entry.name):
        if len(files) >= MAX_IMAGES or len(above) > MAX_DEPTH:
            raise UserError(f"--data: {path} is over the limit of {MAX_IMAGES:,} files, or of {MAX_DEPTH} levels")
        if CLUTTER.fullmatch(entry.name):
            continue
        if entry.is_dir():
            folders.append(walk(path / entry.name, (*above, real)))
            files += folders[-1].files or [entry.path + os.sep]
        else:
            files.append(entry.path)
    return Folder(path, files, [folder for folder in folders if any(map(is_image, folder.files))])


def inside(folder: Folder) -> list[Folder]:
    """Its folders that hold images. Unpacking an archive may have put a folder inside one of the same name."""
    found = folder.folders
    doubled = len(found) == 1 and found[0].path.name == folder.path.name and found[0].folders
    return inside(found[0]) if doubled else found


def find_classes(root: Folder) -> dict[str, list[Folder]]:
    """Each split's class folders."""
    folders = inside(root)
    if len(folders) == 1 and folders[0].folders and not split_of(folders[0].path.name):  # an archive's outer folder
        return find_classes(folders[0])
    if not folders:
        tables = f". {readers.TABLES}" if any(file.lower().endswith((".csv", ".tsv")) for file in root.files) else ""
        raise UserError(f"--data: {root.path} has no class folders with images, IDX files or CIFAR-10 batches{tables}")
    # "train" may also be a class, beside "bus" and "car": a split has folders inside it.
    if not any(split_of(folder.path.name) and folder.folders for folder in folders):
        check_not_splits(folders)
        return {"train": folders}
    classes = {}
    for folder in folders:
        split = split_of(folder.path.name)
        if not split or not folder.folders:
            cause = "its images have no labels" if split else "it is not named train, val or test"
            raise UserError(f"--data: {folder.path} has images, but is not a split: {cause}. Move it away. {LAYOUTS}")
        if split in classes:
            raise UserError(f"--data: {root.path} has two folders for one split: {[f.path.name for f in folders]}")
        classes[split] = inside(folder)
    return classes


def check_not_splits(folders: list[Folder]) -> None:
    """Refuse folders that may as well be splits: they are named like some, or hold the same classes."""
    names = [folder.path.name for folder in folders]
    words = [re.split(r"[^a-z]+", re.sub("([a-z])([A-Z])", r"\1 \2", name).lower()) for name in names]
    # Such as train_images and test_images; but not train_station and test_tube.
    stems = Counter(tuple(w for w in parts if not split_of(w)) for parts in words if any(map(split_of, parts)))
    inner = Counter(child.path.name for folder in folders for child in inside(folder))
    shared = sorted(name for name, count in inner.items() if count > 1)
    if len(shared) > 1 or max(stems.values(), default=0) > 1 or all(map(split_of, names)):
        sign = f"each holds {', '.join(shared[:3])}" if len(shared) > 1 else "they are named like splits"
        raise UserError(
            f"--data: {', '.join(names[:5])} in {folders[0].path.parent} would be read as the classes, but {sign}. "
            f"If they are splits, name them train, val and test, with a folder for each class's label inside. "
            f"If they are classes, move them into a folder named train"
        )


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


def decode(file: str, size: tuple[int, int], channels: int, changes: Counter[str]) -> Array:
    """[rows, columns, channels] on the file's own scale. It counts what it does to the image in `changes`."""
    # Opened here, since Pillow scrambles an uncompressed TIFF that it maps by name and then has to turn.
    with reading(file), open(file, "rb") as raw, Image.open(raw) as opened:
        image = ImageOps.exif_transpose(opened)
        if image.mode.startswith(("I", "F")):
            image = Image.fromarray(np.asarray(image, np.float32))
        elif image.has_transparency_data:
            layer = image.convert("RGBA")
            alpha = np.asarray(layer)[..., 3]
            image = Image.alpha_composite(Image.new("RGBA", layer.size, "white"), layer)
            changes["have transparent pixels, and are laid on white"] += int(alpha.min() < 255)
            if alpha.min() < 255 and alpha.max() > 0 and np.asarray(image).min() == 255:
                raise UserError(f"--data: {file} is white on transparent, and is read on white; give it a background")
        if image.mode != "F":
            image = image.convert("RGB" if channels == 3 else "L")
        method = Image.Resampling.BOX if image.width >= size[0] else Image.Resampling.BILINEAR
        return np.asarray(image.resize(size, method)).reshape(size[1], size[0], -1)


def read_images(root: Path, files: list[str], options: ImageOptions, notes: list[str]) -> Array:
    """[count, rows, columns, channels], at the commonest size unless `options` give one."""
    if options.size:  # before any file is opened
        options.check(root, len(files) * options.size**2 * (options.channels or 1))
    headers = list(map(read_header, files))
    sizes = Counter(header.size for header in headers)
    size = (options.size, options.size) if options.size else sizes.most_common(1)[0][0]
    channels = options.channels or (3 if any(header.colour for header in headers) else 1)
    dtype = np.dtype(np.uint8 if all(header.depth == "8-bit" for header in headers) else np.float32)
    options.check(root, len(files) * size[0] * size[1] * channels * dtype.itemsize)
    images = np.empty((len(files), size[1], size[0], channels), dtype)
    changes = Counter(header.note for header in headers if header.note)
    for i, file in enumerate(files):
        images[i] = decode(file, size, channels, changes)
    if len(sizes) > 1:
        notes.append(f"the images have {len(sizes):,} sizes, and all are resized to {size[0]}x{size[1]}")
    notes += [f"{count:,} images {change}" for change, count in changes.items() if count]
    images = to_one_scale(root, images, headers)
    if not options.channels and all((part == part[..., :1]).all() for part in np.array_split(images, 64)):
        return images[..., :1]  # grey, saved as colour
    return images


def to_one_scale(root: Path, images: Array, headers: list[Header]) -> Array:
    """Deep images keep their values. Beside 8-bit ones they are divided by 257, if they plainly use all 16 bits."""
    depths = {header.depth for header in headers}
    deep_colour = np.array([header.note == DEEP_COLOUR for header in headers])
    if deep_colour.any() and images[deep_colour].max() < 64:
        raise UserError(f"--data: {root} has 16-bit colour whose upper 8 bits are nearly empty; save it as .npz")
    if len(depths) > 1:
        deep = np.array([header.depth != "8-bit" for header in headers])
        if "float" in depths or not 2**14 <= images[deep].max() < 2**16:
            found = " and ".join(sorted(depths))
            raise UserError(f"--data: {root} mixes {found} images, and their common scale is unclear; save them alike")
        images[deep] = (images[deep] / 257).round()
    return readers.as_bytes(root, images, white=2**16 - 1)


def read_folders(root: Folder, options: ImageOptions, notes: list[str]) -> Splits:
    files: list[str] = []
    labelled = {}
    for split, folders in find_classes(root).items():
        members = [list(filter(is_image, folder.files)) for folder in folders]
        files += itertools.chain(*members)
        labelled[split] = np.repeat([folder.path.name for folder in folders], list(map(len, members)))
        if nested := [child.path for folder in folders for child in folder.folders]:
            notes.append(f"images in folders inside a class's folder are read too, such as those in {nested[0]}")
    seen: dict[str, str] = {}
    for folder in dict.fromkeys(map(os.path.dirname, files)):
        if (first := seen.setdefault(os.path.realpath(folder), folder)) != folder:
            raise UserError(f"--data: a link makes {folder} the same folder as {first}; remove the link")
    strays = defaultdict(list)  # by suffix
    for file in sorted(set(root.files) - set(files)):
        strays[os.path.splitext(file)[1].lower()].append(file)
    for first, *rest in sorted(strays.values(), key=len, reverse=True)[:8]:
        more = f" and {len(rest):,} like it" if rest else ""
        notes.append(f"left out, as not an image in a class folder: {first}{more}")
    images = read_images(root.path, files, options, notes)
    parts = np.split(images, np.cumsum([len(labels) for labels in labelled.values()])[:-1])
    return {split: Split(part, labelled[split]) for split, part in zip(labelled, parts, strict=True)}
