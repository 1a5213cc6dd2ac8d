"""Add backgrounds and occluders to views.

They are added during conversion, not training, so that priors are also retrieved from the corrupted image.
"""

import io
from collections.abc import Callable
from dataclasses import replace
from functools import cache, lru_cache, partial
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from cpg3d.config.convert import ConvertConfig
from cpg3d.convert.records import LoadedShape, ShapeEntry, encode_png
from cpg3d.convert.splits import compute_seeded_hash
from cpg3d.errors import UserError
from cpg3d.formats.discovery import find_files
from cpg3d.formats.images import IMAGE_SUFFIXES, apply_exif, open_image
from cpg3d.runtime.logging import emit_warning

BACKGROUND_SIZE = 256
"""Background images are cached as squares of this many pixels."""


def add_corruptions(entries: list[ShapeEntry], config: ConvertConfig) -> list[ShapeEntry]:
    """Return copies of `entries` whose `load` applies `config.backgrounds` and `config.occlusion`."""
    # The files may have changed since an earlier conversion in this process.
    list_background_files.cache_clear()
    _load_background.cache_clear()
    if config.backgrounds and not list_background_files(config.backgrounds):
        raise UserError(f"{config.backgrounds}: no images found")
    corrupted_entries = []
    for entry in entries:
        seed = compute_seeded_hash(config.seed + 1, entry.id)
        corrupted_entries.append(replace(entry, load=partial(_load_corrupted_shape, entry.load, config, seed)))
    return corrupted_entries


@cache
def list_background_files(directory: Path) -> list[Path]:
    return find_files(directory, IMAGE_SUFFIXES)


def _load_corrupted_shape(load: Callable[[], LoadedShape], config: ConvertConfig, seed: int) -> LoadedShape:
    shape = load()
    rng = np.random.default_rng(seed)
    # A separate generator selects the views, so that the selection does not depend on which corruptions are enabled.
    selections = np.random.default_rng([seed, 1]).random((len(shape.views), 2)) < config.altered
    views = []
    for view, (is_occluded, has_background) in zip(shape.views, selections, strict=True):
        image = Image.open(io.BytesIO(view.png)).convert("RGBA")
        if config.occlusion and is_occluded:
            image = _draw_occluder(image, config.occlusion, rng)
        if config.backgrounds and has_background:
            background = _sample_background(config.backgrounds, view.image_size, rng)
            image = Image.alpha_composite(background, image)
        views.append(replace(view, png=encode_png(image)))
    return replace(shape, views=views)


@lru_cache(maxsize=512)
def _load_background(path: Path) -> Image.Image | None:
    """Return the image's central square at `BACKGROUND_SIZE`, or None if it cannot be read."""
    size = (BACKGROUND_SIZE, BACKGROUND_SIZE)
    try:
        with open_image(path) as image:
            image.draft("RGB", size)
            return ImageOps.fit(apply_exif(image, "RGB"), size)
    except UserError as error:
        emit_warning(f"{error}; not used as a background")
        return None


def _sample_background(directory: Path, image_size: int, rng: np.random.Generator) -> Image.Image:
    """Return a random square crop of a random readable image in `directory`, as RGBA."""
    paths = list_background_files(directory)
    for index in rng.permutation(len(paths)):
        image = _load_background(paths[index])
        if image is not None:
            crop_size = rng.uniform(0.5, 1) * BACKGROUND_SIZE
            left, top = rng.uniform(0, BACKGROUND_SIZE - crop_size, 2)
            box = (left, top, left + crop_size, top + crop_size)
            return image.resize((image_size, image_size), box=box).convert("RGBA")
    raise UserError(f"{directory}: none of the background images can be read")


def _draw_occluder(image: Image.Image, fraction: float, rng: np.random.Generator) -> Image.Image:
    """Cover `fraction` of the object's pixels with an ellipse of a random colour, position and aspect ratio."""
    pixels = np.array(image)
    mask = pixels[..., 3] > 127
    if not mask.any():
        return image
    object_coordinates = np.argwhere(mask)
    centre = rng.uniform(object_coordinates.min(axis=0), object_coordinates.max(axis=0))
    axis_scales = rng.uniform(1, 2, 2)
    colour = rng.integers(256, size=3)
    offsets = np.moveaxis(np.indices(mask.shape), 0, -1) - centre
    distances = np.linalg.norm(offsets * axis_scales, axis=-1)
    radius = np.quantile(distances[mask], fraction)
    pixels[distances < radius] = (*colour, 255)
    return Image.fromarray(pixels)
