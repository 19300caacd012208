"""The generated `shapes` images. Every class has the same amount of ink, so only spatial structure tells them apart."""

import numpy as np
from numpy.typing import NDArray

# Two strokes each, as (x0, y0, x1, y1).
STROKES = (
    ("plus", ((-1, 0, 1, 0), (0, -1, 0, 1))),
    ("cross", ((-0.7, -0.7, 0.7, 0.7), (-0.7, 0.7, 0.7, -0.7))),
    ("rows", ((-1, -0.5, 1, -0.5), (-1, 0.5, 1, 0.5))),
    ("columns", ((-0.5, -1, -0.5, 1), (0.5, -1, 0.5, 1))),
    ("rising", ((-1.05, 0.35, 0.35, -1.05), (-0.35, 1.05, 1.05, -0.35))),
    ("falling", ((-1.05, -0.35, 0.35, 1.05), (-0.35, -1.05, 1.05, 0.35))),
    ("tee", ((-1, -1, 1, -1), (0, -1, 0, 1))),
    ("corner", ((-1, -1, -1, 1), (-1, 1, 1, 1))),
    ("peak", ((-1, 0.87, 0, -0.87), (0, -0.87, 1, 0.87))),
    ("valley", ((-1, -0.87, 0, 0.87), (0, 0.87, 1, -0.87))),
)
CLASSES = tuple(name for name, _ in STROKES)


def draw_shapes(count: int, size: int, seed: int) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    """[count, size, size, 1] images and their labels, with random position, scale, tilt, brightness and noise."""
    rng = np.random.default_rng(seed)
    labels = rng.permutation(count) % len(CLASSES)
    strokes = np.array([lines for _, lines in STROKES], dtype=np.float32)[labels]
    points = strokes[..., 0::2] + 1j * strokes[..., 1::2]  # [count, stroke, end], as complex numbers
    turn = rng.uniform(0.2, 0.32, count) * size * np.exp(1j * rng.uniform(-0.25, 0.25, count))
    centre = (size - 1) / 2 * (1 + 1j) + 0.15 * size * (rng.uniform(-1, 1, count) + 1j * rng.uniform(-1, 1, count))
    points = (points * turn[:, None, None] + centre[:, None, None]).astype(np.complex64)
    grid = (np.arange(size)[None] + 1j * np.arange(size)[:, None]).astype(np.complex64)
    images = np.empty((count, size, size, 1), np.uint8)
    for first in range(0, count, 1000):
        start, end = (points[first : first + 1000, :, i, None, None] for i in (0, 1))
        along = ((grid - start) / (end - start)).real.clip(0, 1)
        distance = np.abs(grid - start - along * (end - start)).min(1)
        ink = (1.2 - distance * 14 / size).clip(0, 1) * rng.uniform(0.35, 0.75, (len(start), 1, 1))
        images[first : first + 1000, ..., 0] = (255 * (0.25 + ink + rng.normal(0, 0.17, ink.shape)).clip(0, 1)).round()
    return images, labels
