"""Bounding boxes and square crops of images. A box is (left, top, right, bottom), in pixels."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

BACKGROUND_GREY = 240
"""The 8-bit value that replaces transparent pixels, and pixels outside the photo, in a model's input."""
ALPHA_THRESHOLD = 16
"""Pixels with a higher 8-bit alpha belong to the object."""


def find_object_box(alpha: Image.Image) -> tuple[int, int, int, int] | None:
    """Return the bounding box of the pixels of `alpha` above `ALPHA_THRESHOLD`, or None if there are none."""
    return alpha.point(lambda value: value > ALPHA_THRESHOLD).getbbox()


def compute_square_box(box: Sequence[float] | np.ndarray, fill: float) -> np.ndarray:
    """Return the square box, (4,), centred on `box`, of which the longer edge of `box` spans the fraction `fill`."""
    low, high = np.reshape(box, (2, 2))
    centre = (low + high) / 2
    half_size = (high - low).max() / fill / 2
    return np.concatenate([centre - half_size, centre + half_size])


def crop_square(
    image: Image.Image, box: Sequence[float] | np.ndarray, fill: float, size: int, extend: bool = False
) -> Image.Image:
    """Crop `image` to `compute_square_box(box, fill)`, and resize the crop to `size` x `size` pixels.

    Pixels outside the image are zero, or repeat its edge if `extend` is true.
    """
    square = compute_square_box(box, fill)
    origin = np.tile(square[:2], 2)
    scale = size / (square[2] - square[0])

    # Resample only the overlap with the image, since the square can be many times larger than the image.
    image_box = np.array([0, 0, *image.size])
    start, end = ((image_box - origin) * scale).round().astype(int).reshape(2, 2)
    start = start.clip(0, size - 1)
    end = end.clip(start + 1, size)
    source_box = np.concatenate([start, end]) / scale + origin
    source_box = source_box.clip(0, (*image.size, *image.size))
    overlap = image.resize(tuple((end - start).tolist()), Image.Resampling.LANCZOS, tuple(source_box.tolist()))

    left, top = start
    right, bottom = end
    padding = [(top, size - bottom), (left, size - right)]
    if image.mode != "L":
        padding.append((0, 0))
    return Image.fromarray(np.pad(np.asarray(overlap), padding, "edge" if extend else "constant"))
