"""How the time and memory of preparing data grow with its size. Linux only.

python benchmarks/data_scaling.py npz
python benchmarks/data_scaling.py folders
"""

import argparse
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

from esper_harness.data import prepare_data
from esper_harness.readers import ImageOptions

SIZES = ((60_000, 10), (600_000, 1_000))  # images and classes
SHAPE = (28, 28)


def write(path: Path, count: int, classes: int) -> None:
    rng = np.random.default_rng(0)
    if path.suffix == ".npz":
        np.savez(path, x=rng.integers(256, size=(count, *SHAPE), dtype=np.uint8), y=np.arange(count) % classes)
        return
    for label in range(classes):
        (path / str(label)).mkdir(parents=True)
        Image.fromarray(rng.integers(256, size=SHAPE, dtype=np.uint8)).save(first := path / f"{label}/0.png")
        for i in range(1, count // classes):  # hard links cost as much to read, and are quick to make
            os.link(first, first.with_stem(str(i)))


def resident_bytes(key: str) -> int:
    return 1024 * int(Path("/proc/self/status").read_text().split(f"{key}:")[1].split()[0])


def measure(path: Path) -> tuple[float, int]:
    """Seconds, and the peak memory beyond what the imports took."""
    before, began = resident_bytes("VmRSS"), time.perf_counter()
    prepare_data("images", path, ImageOptions(), 0)
    return time.perf_counter() - began, resident_bytes("VmHWM") - before


def main(form: str) -> None:
    times = []
    for count, classes in SIZES:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["ESPER_CACHE"] = f"{folder}/cache"
            write(path := Path(folder, "data.npz" if form == "npz" else "data"), count, classes)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                seconds, peak = fresh.submit(measure, path).result()
        times.append(seconds)
        print(
            f"{count:,} images in {classes:,} classes: {seconds:.1f} s, {peak / count / np.prod(SHAPE):.2f}x their size"
        )
    print(f"ten times the images: {times[1] / times[0]:.1f}x the time")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("form", choices=("npz", "folders"))
    main(parser.parse_args().form)
