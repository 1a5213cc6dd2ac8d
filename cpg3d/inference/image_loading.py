"""Decode an input image, and apply the mask, box or alpha channel that marks its object."""

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from PIL import Image

from cpg3d.config.paths import parse_local_path
from cpg3d.errors import UserError, wrap_errors
from cpg3d.formats.images import convert_array_to_image, decode_image, decode_photo, open_image
from cpg3d.geometry.cropping import find_object_box
from cpg3d.inference.alpha_frames import flatten_alpha, is_alpha_frame

ImageLike = str | Path | bytes | BinaryIO | Image.Image | np.ndarray
Box = Sequence[float]
"""(left, top, right, bottom) in pixels of the upright image."""

WORKING_SIZE = 1024
"""A larger image is reduced by an integer factor, until its longer side is below twice this size."""
MIN_TRANSPARENT_FRACTION = 0.01
"""An alpha channel is treated as a mask if at least this fraction of the image is transparent."""
INVERTED_BORDER_FRACTION = 0.75
"""A mask may be inverted (dark on the object) if more than this fraction of its border is bright."""
ASPECT_RATIO_TOLERANCE = 0.02
"""The largest relative difference between the aspect ratios of an image and its mask."""
BOX_MARGIN = 0.1
"""The fraction of a box's size that is added on each side to look for edges, since a tight box excludes the outline."""
EDGE_GRID_SIZE = 32
"""A box is averaged to this width and height, which removes noise, to look for edges."""
MIN_EDGE_CONTRAST = 6
"""A box is blank if all adjacent cells of that grid differ by less than this 8-bit value."""


class LoadedImage(NamedTuple):
    image: Image.Image
    """Upright RGBA."""
    has_mask: bool
    """Whether the alpha channel marks the object."""
    has_box: bool
    """Whether the user selected this region of the image."""


def load_image(source: ImageLike, mask: ImageLike | None, box: Box | None) -> LoadedImage:
    """Decode `source`, put `mask` in its alpha channel, crop it to `box` and to the mask, and reduce its size."""
    # A draft is too coarse for the region of a `mask` or a `box`.
    image, full_size = decode_source(source, allow_draft=mask is None and box is None)
    if mask is not None:
        image.putalpha(read_mask(mask, full_size).resize(image.size))
    elif has_transparency(image) and is_alpha_frame(image):
        image = flatten_alpha(image)
    if box is not None:
        image = crop_to_box(image, box, full_size, requires_edges=mask is None)

    has_mask = mask is not None or has_transparency(image)
    if has_mask:
        object_box = find_object_box(image.getchannel("A"))
        if not object_box:
            raise UserError("the image is blank" if mask is None else "the mask is blank")
        image = image.crop(object_box)
    elif box is None and is_single_colour(image):
        raise UserError("the image is blank")
    return LoadedImage(image.reduce(max(1, max(image.size) // WORKING_SIZE)), has_mask, has_box=box is not None)


def decode_source(source: ImageLike, allow_draft: bool) -> tuple[Image.Image, tuple[int, int]]:
    """Return `source` as upright sRGB RGBA, which may be reduced, and the full size that boxes refer to.

    With `allow_draft`, a JPEG is decoded at a reduced size, with sides of at least half of WORKING_SIZE.
    """
    with open_image_source(source, "the image") as file:
        stored_size = file.size
        if allow_draft and not isinstance(source, Image.Image):
            file.draft(None, (WORKING_SIZE // 2, WORKING_SIZE // 2))
        image = decode_photo(file, str(source) if isinstance(source, str | Path) else "the image")
    return image, get_upright_size(stored_size, image)


@contextmanager
def open_image_source(source: ImageLike, label: str) -> Iterator[Image.Image]:
    """Open `source` as a Pillow image. `label` names it in error messages, unless it is a path."""
    if isinstance(source, str | Path):
        with open_image(parse_local_path(source)) as file:
            yield file
    elif isinstance(source, bytes | bytearray | memoryview) or hasattr(source, "read"):
        stream = source if hasattr(source, "read") else io.BytesIO(source)
        with open_image(stream, label) as file:  # type: ignore[arg-type]
            yield file
    else:
        with wrap_errors(label, ValueError, TypeError):
            yield source if isinstance(source, Image.Image) else convert_array_to_image(np.asarray(source))


def get_upright_size(stored_size: tuple[int, int], decoded: Image.Image) -> tuple[int, int]:
    """Return a file's `stored_size` in the orientation of `decoded`, which may have been rotated and reduced."""
    shorter_side, longer_side = sorted(stored_size)
    return (longer_side, shorter_side) if decoded.width > decoded.height else (shorter_side, longer_side)


def has_transparency(image: Image.Image) -> bool:
    transparent_count = sum(image.getchannel("A").histogram()[:128])
    return transparent_count >= MIN_TRANSPARENT_FRACTION * image.width * image.height


def is_single_colour(image: Image.Image) -> bool:
    return all(low == high for low, high in image.convert("RGB").getextrema())  # type: ignore[misc]


def read_mask(source: ImageLike, image_size: tuple[int, int]) -> Image.Image:
    """Return the mask as a greyscale image with the aspect ratio of `image_size`, bright on the object.

    The alpha channel is used if it has transparency. Otherwise the values are thresholded at half of their maximum,
    which accepts labels of 0 and 1 as well as 0 and 255.
    """
    with open_image_source(source, "the mask") as file:
        mask = decode_image(file, "I" if file.mode.startswith("I") else "RGBA")
        mask_width, mask_height = get_upright_size(file.size, mask)
    width, height = image_size
    if abs(mask.width * height / (mask.height * width) - 1) > ASPECT_RATIO_TOLERANCE:
        raise UserError(f"the mask is {mask_width} x {mask_height}, and the image {width} x {height}")
    if mask.mode == "RGBA" and has_transparency(mask):
        return mask.getchannel("A")
    values = np.asarray(mask if mask.mode == "I" else mask.convert("L"))
    is_bright = values > values.max() / 2
    is_object = ~is_bright if is_mask_inverted(is_bright) else is_bright
    return convert_array_to_image(is_object).convert("L")


def is_mask_inverted(is_bright: np.ndarray) -> bool:
    border = np.concatenate([is_bright[0], is_bright[-1], is_bright[:, 0], is_bright[:, -1]])
    bright_fraction = border.mean()
    # An object that is truncated on every side also gives a bright border, but its interior is bright as well.
    return bright_fraction > INVERTED_BORDER_FRACTION and bright_fraction > is_bright.mean() + (1 - bright_fraction)


def crop_to_box(image: Image.Image, box: Box, full_size: tuple[int, int], requires_edges: bool) -> Image.Image:
    """Crop `image` to `box`, which is in the pixels of `full_size`. With `requires_edges`, reject a blank box."""
    corners = np.clip(np.reshape(box, (2, 2)), 0, full_size)
    if not (corners[1] - corners[0] >= 2).all():
        width, height = full_size
        raise UserError(
            f"the box (left, top, right, bottom) covers less than 2 x 2 pixels of the {width} x {height} image"
        )
    corners = corners * image.size / full_size
    if requires_edges and not has_edges(image, corners):
        raise UserError("the image is blank inside the box")
    return image.crop(tuple(corners.ravel().tolist()))


def has_edges(image: Image.Image, corners: np.ndarray) -> bool:
    """Return whether `image` has an edge in or near the box with the (2, 2) `corners`."""
    margin = np.maximum(BOX_MARGIN * (corners[1] - corners[0]), 1)
    region = np.clip([corners[0] - margin, corners[1] + margin], 0, image.size)
    grid = image.resize((EDGE_GRID_SIZE, EDGE_GRID_SIZE), Image.Resampling.BOX, tuple(region.ravel().tolist()))
    cells = np.asarray(grid).astype(int)
    return any(np.abs(np.diff(cells, axis=axis)).max() >= MIN_EDGE_CONTRAST for axis in (0, 1))
