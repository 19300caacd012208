import gzip
import os
import pickle
import struct
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import environment
from PIL import Image

from esper_core import UserError
from esper_harness.data import Data, prepare_data
from esper_harness.readers import ImageOptions

LABELS = np.arange(30) % 3
GREY = (8 * np.arange(30)[:, None, None] + np.arange(64).reshape(8, 8) % 8).astype(np.uint8)
COLOUR = np.stack([GREY, 255 - GREY, GREY // 2], -1)
TEXT = "Thou art more lovely,\nand more températe.\n" * 40


def load(path, context=0, **wanted):
    return Data(prepare_data("images", Path(path), ImageOptions(**wanted), context), torch.device("cpu"))


def npz(name="clean.npz", **arrays):
    np.savez(name, **arrays)
    return name


def idx(folder, pack=lambda raw: raw, suffix=""):
    Path(folder).mkdir(parents=True)
    for name, array in (("images-idx3", GREY), ("labels-idx1", LABELS.astype(np.uint8))):
        raw = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()
        Path(folder, f"train-{name}-ubyte{suffix}").write_bytes(pack(raw))
    return folder


def folders(root, change=lambda image, i: image, suffix=".png", classes="abc"):
    for i, (pixels, label) in enumerate(zip(GREY, LABELS, strict=True)):
        Path(root, classes[label]).mkdir(parents=True, exist_ok=True)
        change(Image.fromarray(pixels), i).save(Path(root, classes[label], f"{i:02}{suffix}"))
    return root


@pytest.mark.parametrize(
    "make",
    [
        lambda: npz("a.npz", images=GREY[:, None], labels=LABELS + 1),
        lambda: npz("a.npz", X_train=GREY[..., None] / 255, Y_train=np.array(["a", "b", "c"])[LABELS]),
        lambda: npz("a.npz", x=GREY.astype(np.int64), y=np.eye(3)[LABELS], notes=np.zeros(2)),
        lambda: npz("a.npz", arr_0=GREY, arr_1=np.array([2.0, 9.0, 10.0])[LABELS, None]),
        lambda: idx("plain"),
        lambda: idx("packed", gzip.compress, ".gz"),
        lambda: idx("root/FashionMNIST/raw") and "root",
    ],
)
def test_arrays_give_the_clean_result_however_they_were_saved(make):
    assert load(make()).fingerprint == load(npz(x=GREY, y=LABELS)).fingerprint


def test_colour_may_come_first_or_last():
    first, last = load(npz("a.npz", x=COLOUR.transpose(0, 3, 1, 2), y=LABELS)), load(npz(x=COLOUR, y=LABELS))
    assert first.fingerprint == last.fingerprint and last.shape == (3, 8, 8)
    assert load("clean.npz", size=4, channels=1).shape == (1, 4, 4)


def test_messy_class_folders_give_the_clean_result():
    def mess(image, i):
        if i % 5 == 4:
            return Image.fromarray(np.asarray(image).astype(np.uint16) * 257)
        image = image.resize((16, 16), Image.Resampling.NEAREST) if i % 7 == 0 else image
        return image.convert(("RGB", "RGBA", "P", "LA")[i % 5])

    folders("messy/outer", mess, ".PNG")
    for stray in ("README.txt", ".DS_Store", "a/Thumbs.db", "a/._00.PNG"):
        Path("messy/outer", stray).write_text("not an image")
    assert load("messy").fingerprint == load(folders("clean")).fingerprint
    assert load("messy").classes == ["a", "b", "c"]


def test_given_splits_are_kept_and_missing_ones_come_from_train_without_overlap():
    folders("data/Train")
    folders("data/test")
    data = load("data")
    assert [data.count(split) for split in ("train", "val", "test")] == [27, 3, 30]
    corners = [set(data.tensors[f"{split}_x"][:, 0, 0, 0].tolist()) for split in ("train", "val")]
    assert not corners[0] & corners[1]
    assert load(folders("vehicles", classes=("bus", "car", "train"))).classes == ["bus", "car", "train"]


def cifar(content=None):
    Path("cifar/cifar-10-batches-py").mkdir(parents=True)
    images = COLOUR.repeat(4, 1).repeat(4, 2)
    batch = content or {b"data": images.transpose(0, 3, 1, 2).reshape(30, -1), b"labels": LABELS.tolist()}
    files = dict.fromkeys(("test_batch", *(f"data_batch_{i}" for i in range(1, 6))), batch)
    for name, part in (files | {"batches.meta": {"label_names": ["cat", "dog", "eel"]}}).items():
        Path("cifar/cifar-10-batches-py", name).write_bytes(pickle.dumps(part, 2))
    return images


def test_cifar_batches_are_read_and_feed_every_cifar_environment():
    images, data = cifar(), load("cifar")
    assert np.array_equal(data.tensors["test_x"], images) and data.classes == ["cat", "dog", "eel"]
    for env_id, kernels in (("cifar10", [3] * 3), ("cifar10-deep", [3] * 5), ("cifar10-blind", [1] * 3)):
        assert [p.kernel_size for p in environment("--data cifar --env-id", env_id).reset(0).places] == kernels


@pytest.mark.parametrize(
    "raw",
    [TEXT.encode("utf-8-sig"), TEXT.replace("\n", "\r\n").encode(), TEXT.replace("\n", "\r\n").encode("utf-16")],
    ids=["mark", "crlf", "utf16"],
)
def test_text_gives_the_clean_result(raw):
    Path("clean.txt").write_bytes(TEXT.encode())
    Path("other.TXT").write_bytes(raw)
    assert load("other.TXT", 8).fingerprint == load("clean.txt", 8).fingerprint
    x, y = next(load("clean.txt", 8).batches("train", torch.tensor([0]), 1, False))
    assert (bytes(x[0].tolist()), bytes(y[0].tolist())) == (b"Thou art", b"hou art ")


def overwrite(path, change, result=None):
    Path(path).write_bytes(change(Path(path).read_bytes()))
    return result or path


class Command:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: overwrite(folders("d") + "/b/01.png", lambda raw: raw[:50], "d"), "01.png is damaged"),
        (lambda: overwrite(npz(x=GREY, y=LABELS), lambda raw: raw[:900]), "clean.npz is damaged"),
        (lambda: overwrite(idx("d") + "/train-images-idx3-ubyte", lambda raw: raw[:-1]), "ubyte is damaged.*promises"),
        (lambda: npz(x=GREY, y=LABELS[1:]), "clean.npz.*30 images, but labels"),
        (lambda: npz(x=GREY, images=GREY, y=LABELS), "x and images could each be"),
        (lambda: npz(x=np.zeros((30, 3, 3, 3)), y=LABELS), "cannot tell which axis"),
        (lambda: npz(x=GREY * np.nan, y=LABELS), "NaN"),
        (lambda: npz(x=GREY, y=LABELS / 2), "whole numbers or strings"),
        (lambda: npz(x=GREY, y=0 * LABELS), "only the class"),
        (lambda: npz(x=GREY, y=LABELS, x_test=GREY, y_test=LABELS + 1), "classes that train lacks"),
        (lambda: npz(x=GREY, y=LABELS.astype(object)), "clean.npz is damaged"),
        (lambda: (folders("d/train"), folders("d/extra")) and "d", "extra has images, but is not"),
        (lambda: cifar({b"data": Command()}).size and "cifar", "asks to run"),
    ],
)
def test_damaged_or_ambiguous_data_is_refused_by_name(make, message):
    with pytest.raises(UserError, match=message):
        load(make())
    assert not Path("ran").exists()


def test_data_over_the_limit_is_refused_from_its_header():
    overwrite(idx("d") + "/train-images-idx3-ubyte", lambda raw: struct.pack(">HBB3I", 0, 8, 3, 10**6, 100, 100))
    with pytest.raises(UserError, match="10 GB in memory, over the limit of 4 GB"):
        load("d")


def test_the_data_is_a_mapping_of_one_file_and_follows_its_source():
    before = load(npz(x=GREY, y=LABELS))
    assert load(npz(x=255 - GREY, y=LABELS)).fingerprint != before.fingerprint
    if (maps := Path("/proc/self/maps")).exists():
        spans = [line.split()[0].split("-") for line in maps.read_text().splitlines() if line.endswith(".pt")]
        assert any(int(low, 16) <= before.tensors["train_x"].data_ptr() < int(high, 16) for low, high in spans)


def test_a_download_appears_whole_and_a_job_that_lost_the_race_uses_the_winners(monkeypatch):
    monkeypatch.setenv("ESPER_CACHE", "cache")

    def fetch(root, download):
        assert not Path("cache/downloads/fashion-mnist").exists()
        idx(f"{root}/FashionMNIST/raw")
        idx("cache/downloads/fashion-mnist/FashionMNIST/raw")

    monkeypatch.setattr("torchvision.datasets.FashionMNIST", fetch)
    assert environment("--env-id fashion-mnist").task.data.shape == (1, 14, 14)
    assert os.listdir("cache/downloads") == ["fashion-mnist"]
