import gzip
import os
import pickle
import struct
import tempfile
import unicodedata
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import environment, finish, run, start
from PIL import Image
from properties import HealthCheck, given, settings, st

import heuristic_baseline as baselines
from esper_core import UserError
from esper_harness.tasks.data.dataset import Data, prepare_data
from esper_harness.tasks.data.readers import ImageOptions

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


def deep(image, factor):
    return Image.fromarray(np.asarray(image).astype(np.uint16) * factor)


def ink(image, grey):
    """One colour, with the picture in the alpha channel."""
    return Image.merge("LA", (image.point(lambda _: grey), image.point(lambda value: 255 - value)))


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
        (lambda: npz(x=GREY, y=LABELS.astype(object)), "Object arrays cannot be loaded"),
        (lambda: npz(x=GREY.reshape(30, 64), y=LABELS), "flat vectors.*reshape"),
        (lambda: npz(x=GREY, y=LABELS, x_eval=GREY, y_eval=LABELS), "x_eval and y_eval look like a split"),
        (lambda: npz(x=GREY / 127.5 - 1, y=LABELS, x_test=GREY + 0.3, y_test=LABELS), "differ in pixel scale"),
        (lambda: npz(x=GREY / 128 - 1, y=LABELS, x_test=GREY / 256, y_test=LABELS), "differ in pixel scale"),
        (lambda: npz(x=GREY, y=LABELS, x_test=GREY / 256, y_test=LABELS), "differ in pixel scale"),
        (
            lambda: [folders(f"d/{s}", lambda x, i, f=f: deep(x, f)) for s, f in (("train", 200), ("test", 1))] and "d",
            "pixel scale",
        ),
        (lambda: npz(x=GREY[[3] * 30], y=LABELS), "no variation"),
        (lambda: folders("d", lambda image, i: image.point(lambda _: 7)), "no variation"),
        (lambda: (folders("d/learn"), folders("d/check")) and "d", "check, learn in d would be read as the classes"),
        (lambda: (folders("d/a/a"), folders("d/b/b")) and "d", "each holds a, b, c"),
        (lambda: folders("d", classes=("trainImages", "test_images", "other")), "named like splits"),
        (lambda: (folders("d/train"), folders("d", classes=["test"] * 3)) and "d", "test has images.*no labels"),
        (lambda: Path(folders("d"), "a/again").symlink_to("..") or "d", "a link makes d/a/again"),
        (lambda: Path(folders("d"), "alias").symlink_to("a") or "d", "a link makes d/alias the same folder as d/a"),
        (lambda: folders("d", lambda image, i: deep(image, 16) if i % 2 else image), "mixes 16-bit and 8-bit"),
        (lambda: folders("d", lambda image, i: ink(image, 255)), "white on transparent"),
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


def turned(image, file):
    """As a camera saves a portrait: on its side, with a tag that says so."""
    exif = Image.Exif()
    exif[274] = 6
    image.transpose(Image.Transpose.ROTATE_90).save(file, exif=exif)


SAVERS = {
    ".png": lambda image, file: image.save(file),
    ".BMP": lambda image, file: image.convert("RGB").save(file),
    ".tga": lambda image, file: image.convert("RGBA").save(file),
    ".gif": lambda image, file: image.save(file),
    ".webp": lambda image, file: image.save(file, lossless=True),
    ".deep.tif": lambda image, file: deep(image, 257).save(file),
    ".ink.png": lambda image, file: ink(image, 0).save(file),
    ".turned.png": turned,
    ".turned.tiff": turned,
}
SPLIT_FOLDERS = [("train", "val", "test"), ("Training", "valid", "Testing"), ("train/train", "dev/dev", "test/test")]
NAMES = ["__background__", "café", "thé"]


def save_as_folders(root, splits, data):
    root = root / data.draw(st.sampled_from(["", "outer", "outer/outer"]))
    kinds = data.draw(st.lists(st.sampled_from(sorted(SAVERS)), min_size=1, max_size=3))
    for folder, (images, labels) in zip(data.draw(st.sampled_from(SPLIT_FOLDERS)), splits, strict=True):
        form = data.draw(st.sampled_from(["NFC", "NFD"]))
        for i, (pixels, label) in enumerate(zip(images, labels, strict=True)):
            file = root / folder / unicodedata.normalize(form, NAMES[label]) / f"{i}{kinds[i % len(kinds)]}"
            file.parent.mkdir(parents=True, exist_ok=True)
            SAVERS[kinds[i % len(kinds)]](Image.fromarray(pixels), file)
            file.with_name(data.draw(st.sampled_from([".DS_Store", "Thumbs.db", "notes.txt"]))).touch()


def save_as_npz(file, splits, data):
    opaque = np.full((6, 7, 5), 255, np.uint8)
    scales = [lambda x: x, lambda x: x / 255, lambda x: x.astype(">i4")]
    layouts = [lambda x: x, lambda x: x[:, None], np.asfortranarray, lambda x: np.stack([x, x.max() + 0 * opaque], -1)]
    words = np.array(NAMES)
    spellings = [
        lambda y: y + 1,
        lambda y: np.eye(3)[y],
        lambda y: words[y],
        lambda y: np.char.encode(words[y], "utf-8"),
    ]
    scale, layout, spell = (data.draw(st.sampled_from(forms)) for forms in (scales, layouts, spellings))
    pattern, arrays = data.draw(st.sampled_from([("x_{}", "y_{}"), ("{}_images", "{}_labels"), ("X-{}", "Y-{}")])), {}
    for split, (images, labels) in zip(("train", "valid", "test"), splits, strict=True):
        arrays |= {
            pattern[0].format(split): scale(layout(images).astype(np.uint8)),
            pattern[1].format(split): spell(labels),
        }
    data.draw(st.sampled_from([np.savez, np.savez_compressed]))(file, **arrays)


@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.data())
def test_one_data_set_gives_the_same_tensors_in_any_form(data):
    rng, labels = np.random.default_rng(data.draw(st.integers(0, 99))), np.arange(6) // 2
    splits = [(rng.integers(256, size=(6, 7, 5), dtype=np.uint8), labels) for _ in range(3)]
    path = Path(tempfile.mkdtemp(dir="."))
    if data.draw(st.booleans()):
        save_as_folders(path, splits, data)
    else:
        save_as_npz(path := path / "data.npz", splits, data)
    read = load(path)
    for split, (images, _) in zip(("train", "val", "test"), splits, strict=True):
        assert np.array_equal(read.tensors[f"{split}_x"], images[..., None])
        assert np.array_equal(read.tensors[f"{split}_y"], labels)
    assert read.classes == NAMES or path.suffix == ".npz"


def test_deep_images_keep_their_levels_and_bands_that_vary_are_kept():
    twelve = load(folders("twelve", lambda image, i: deep(image, 16)))
    assert torch.equal(twelve.tensors["train_x"], 16.0 * load(folders("clean")).tensors["train_x"])
    bands = np.random.default_rng(0).normal(size=(30, 8, 8, 4))
    assert load(npz(x=bands, y=LABELS)).shape == (4, 8, 8)
    assert torch.equal(load("clean.npz", channels=3).tensors["val_x"], load("clean.npz").tensors["val_x"][..., :3])
    opaque = np.concatenate([COLOUR, 0 * COLOUR[..., :1] + 255], -1)
    assert load(npz(x=opaque - np.eye(8, 4, dtype=np.uint8), y=LABELS, x_test=opaque, y_test=LABELS)).shape == (4, 8, 8)


def test_what_is_no_part_of_the_data_does_not_get_it_refused():
    clean = load(folders("clean", classes=("a", "b", "c"))).fingerprint
    folders("d", classes=("cat", "test_tube", "train_station"))
    for clutter in ("d/__backup", "d/cat/@eaDir"):
        folders(clutter)
    Path("d/logs/1").mkdir(parents=True)
    Path("d/logs/latest").symlink_to("1")
    Path("d/README.md").symlink_to("nowhere")
    assert load("d").fingerprint == clean
    read = load(npz(x=GREY, y=LABELS, image_ids=np.arange(30), label_names=np.array(["a"], object), x_mean=GREY[:1]))
    assert read.notes[0] == "left out the arrays image_ids, label_names, x_mean"
    assert "the test split has no image of 2" in load(npz(x=GREY, y=LABELS, x_test=GREY, y_test=0 * LABELS)).notes[0]
    Path(idx("mnist"), "t10k-images-idx3-ubyte (1).gz").touch()
    assert "Left out: mnist/t10k" in load("mnist").notes[0]


def test_a_run_says_what_it_found_and_what_it_left_out_also_from_the_cache(capsys):
    folders("d", suffix=".jfif", classes=("1", "2", "10"))
    for stray in ("d/fox/a.heic", "d/fox/b.heic", "d/1/labels.xml"):
        Path(stray).parent.mkdir(exist_ok=True)
        Path(stray).touch()
    Image.new("L", (8, 8)).save("d/loose.png")
    for _ in range(2):
        run(baselines, "--data d --eval-episodes 0 --host-batch-size 4")
        printed = capsys.readouterr().out
        assert "Data: 24 train, 3 val, 3 test images of shape (1, 8, 8), from " in printed
        assert "3 classes: 1, 2, 10\n" in printed and "ImageFolder puts 10 before 2" in printed
        assert all(
            text in printed for text in ("d/fox/a.heic and 1 like it", "labels.xml", "loose.png", "val and test")
        )


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "name,review\nAnn,fine\n" * 200, "is a table.*own_loop.py"),
        ("a.txt", "1.5 2e3 -4\n" * 400, "is a table"),
        ("a.csv.gz", "x", "is a table"),
        ("a.npy", "x", "together as .npz"),
        ("a.tar.gz", "x", "is an archive"),
        ("a.png", "x", "name a folder"),
        ("a.txt", "a" * 4000, "no variation"),
    ],
)
def test_a_file_that_is_not_prose_is_named_for_what_it_is(name, content, cause):
    Path(name).write_text(content)
    with pytest.raises(UserError, match=cause):
        environment("--data", name)
    if len(set(content)) > 1:
        assert environment("--env-id text --data", name).task.data.context == 16


@pytest.mark.parametrize("damage", [lambda raw: raw[:-99], lambda raw: raw.replace(b"dog", b"cog"), None])
def test_a_damaged_cache_file_is_rebuilt(damage):
    source = Path(npz(x=GREY, y=np.array(["cat", "dog", "eel"])[LABELS]))
    file = prepare_data("images", source, ImageOptions(), 0)
    good, pixels = file.read_bytes(), load(source).tensors["val_x"].numpy().tobytes()
    file.unlink()  # it is still mapped
    file.write_bytes(damage(good) if damage else good.replace(pixels, bytes(len(pixels))))
    data = load(source)
    assert data.classes == ["cat", "dog", "eel"] and data.tensors["val_x"].numpy().tobytes() == pixels


def test_a_damaged_download_is_fetched_again(monkeypatch):
    monkeypatch.setenv("ESPER_CACHE", "cache")
    overwrite(idx("cache/downloads/fashion-mnist/raw") + "/train-images-idx3-ubyte", lambda raw: raw[:-9])
    monkeypatch.setattr("torchvision.datasets.FashionMNIST", lambda root, download: idx(f"{root}/raw"))
    assert environment("--env-id fashion-mnist").task.data.count("train") == 24


# Each must be refused for its own cause, in a process that cannot take 1.5 GB more than its imports did.
CAPPED = """
import os, resource, sys, torch
import heuristic_baseline as baselines, ppo_lstm_factored as ppo, bc_factored as bc
from esper_harness.runs.command_line import cli
cap = int(open("/proc/self/statm").read().split()[0]) * os.sysconf("SC_PAGE_SIZE") + 1_500_000_000
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
for case in sys.argv[1:]:
    script, *flags = case.split(",")
    try:
        cli(globals()[script].Args, globals()[script].main, ["--no-cuda", *flags])
    except SystemExit as end:
        assert end.code == 2
"""


@pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="reads /proc")
def test_input_past_a_limit_is_refused_under_a_cap_on_memory():
    with zipfile.ZipFile("claims.npz", "w") as archive:
        for name, shape in (("x.npy", (10**8, 28, 28)), ("y.npy", (10**8,))):
            with archive.open(name, "w") as file:
                np.lib.format.write_array_header_1_0(file, {"descr": "|u1", "fortran_order": False, "shape": shape})
    for name in ("big.zip", "big.bin", "params.json"):
        with open(name, "wb") as file:
            file.truncate(3 * 10**9)
    Path("bomb.gz").write_bytes(gzip.compress(b" " * 10**7) * 400)
    cases = {
        "baselines,--data,claims.npz": "claims.npz is damaged",
        "baselines,--data,big.zip": "is an archive",
        "baselines,--env-id,text,--data,big.bin": "NUL bytes",
        "baselines,--params-from,.": "limit of 10 MB",
        "baselines,--host-image-size,4000": "over the limit of 4 GB",
        "bc,--recording,bomb.gz": "unpacks to more than the limit",
        "ppo,--eval-only,big.bin": "not a checkpoint",
        "ppo,--hidden-size,1000000": "limit of 2,048",
        "ppo,--eval-episodes,1000000000": "limit of 1,000,000",
        "ppo,--num-envs,100000": "limit of 4,096",
        "ppo,--num-steps,1600000,--total-timesteps,999999999": "steps at once",
    }
    Path("capped.py").write_text(CAPPED)
    lines = finish(start("capped.py", *cases)).splitlines()
    lines = [line for line in lines if not line.startswith("The environment is")]
    assert [cause for cause, line in zip(cases.values(), lines, strict=True) if cause not in line] == []
