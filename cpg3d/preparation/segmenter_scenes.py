"""Synthetic photos with known masks, composed from a dataset's cut-outs, on which the segmenter is trained."""

from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageDraw

from cpg3d.config.schema import PRIOR_RESOLUTION
from cpg3d.geometry.camera import look_at
from cpg3d.geometry.cropping import find_object_box
from cpg3d.geometry.grids import unpack_grids
from cpg3d.rendering.backgrounds import compose_photo, crop_view, sample_tight_frame
from cpg3d.rendering.textures import sample_colour
from cpg3d.retrieval.embedding import CROP_FRACTION
from cpg3d.storage.reader import DatasetReader

BATCH_SIZE = 24
SCENE_SIZE = 165
MAX_CUT_OUTS = 2000
MAX_INSPECTED_VIEWS = 10 * MAX_CUT_OUTS
"""The number of views that are read in search of cut-outs."""
EMPTY_SCENE_PROBABILITY = 0.02
OVERLAY_PROBABILITY = 0.2
TIGHT_FRAME_PROBABILITY = 0.25
"""The probability that the photo is cropped tightly about the object."""
WHOLE_PHOTO_PROBABILITY = 0.5
"""The probability that the segmenter's input is the whole photo, and not a crop about the object."""
DEFAULT_CAMERA = look_at(0, 25, 2.2)
"""Used for a view without a camera."""


class CutOut(NamedTuple):
    view: int
    image: Image.Image


class SceneGenerator:
    """Generates the segmenter's inputs from the views of `shapes`: whole photos, and crops about the object."""

    def __init__(self, dataset: DatasetReader, shapes: np.ndarray, seed: int) -> None:
        self.view_shapes = dataset.view_shapes
        self.cameras = dataset.cameras
        self.grid_reader = dataset.get_grid_reader(PRIOR_RESOLUTION)
        self.seed = seed
        self.cut_outs = _load_cut_outs(dataset, shapes, seed)
        """Empty if no view has a transparent background."""

    def generate_batch(self, batch_index: int) -> tuple[np.ndarray, np.ndarray]:
        """Return images and masks, both (B, S, S, 4) uint8. They depend only on the seed and `batch_index`."""
        rng = np.random.default_rng([self.seed, batch_index])
        images, masks = zip(*(self._generate_scene(rng) for _ in range(BATCH_SIZE)), strict=True)
        return np.stack(images), np.stack(masks)

    def _sample_cut_out(self, rng: Generator) -> CutOut:
        return self.cut_outs[rng.integers(len(self.cut_outs))]

    def _sample_clutter_image(self, rng: Generator) -> Image.Image:
        return self._sample_cut_out(rng).image

    def _generate_scene(self, rng: Generator) -> tuple[Image.Image, Image.Image]:
        view, cut_out = self._sample_cut_out(rng)
        object_box = np.array(find_object_box(cut_out.getchannel("A")), float)
        crop_box, photo_box = _sample_framing(object_box, rng)
        camera = self.cameras[view] if np.isfinite(self.cameras[view]).all() else DEFAULT_CAMERA
        cut_out, camera, photo_box = crop_view(cut_out, camera, photo_box, crop_box, SCENE_SIZE)
        if rng.random() < EMPTY_SCENE_PROBABILITY:
            cut_out = Image.new("RGBA", cut_out.size)
        grid = unpack_grids(self.grid_reader.read(np.array(self.view_shapes[view])))
        image, mask = compose_photo(cut_out, camera, grid, self._sample_clutter_image, photo_box, rng)
        if rng.random() < OVERLAY_PROBABILITY:
            _draw_overlay(image, photo_box.clip(0, SCENE_SIZE - 1), mask, rng)
        return image.convert("RGBA"), Image.fromarray(mask).convert("RGBA")


def _load_cut_outs(dataset: DatasetReader, shapes: np.ndarray, seed: int) -> list[CutOut]:
    """Return random views of `shapes` that have both fully transparent and fully opaque pixels."""
    views = np.random.default_rng(seed).permutation(dataset.get_shape_views(shapes))
    image_size = min(SCENE_SIZE, dataset.manifest.image_size)
    cut_outs = []
    for view in views[:MAX_INSPECTED_VIEWS]:
        image = Image.fromarray(dataset.read_image(view)).resize((image_size, image_size))
        if image.getchannel("A").getextrema() == (0, 255):
            cut_outs.append(CutOut(view, image))
            if len(cut_outs) == MAX_CUT_OUTS:
                break
    return cut_outs


def _sample_framing(object_box: np.ndarray, rng: Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return the square that is the segmenter's input, and the photo's edges. Boxes are (left, top, right, bottom)."""
    if rng.random() < TIGHT_FRAME_PROBABILITY:
        photo_box = sample_tight_frame(object_box, rng)
        # The photo may cut the object off, so the crop follows the photo.
        subject_box = photo_box
    else:
        photo_box = _sample_loose_frame(object_box, rng)
        subject_box = object_box

    if rng.random() < WHOLE_PHOTO_PROBABILITY:
        centre, size = _measure_box(photo_box)
        half_width = size.max() / 2 / CROP_FRACTION
    else:
        centre, size = _measure_box(subject_box)
        centre = centre + size.max() * rng.normal(0, 0.05, 2)
        half_width = size.max() / 2 / rng.uniform(0.6, 0.92)
    return np.concatenate([centre - half_width, centre + half_width]), photo_box


def _sample_loose_frame(object_box: np.ndarray, rng: Generator) -> np.ndarray:
    """Return the edges of a photo of random aspect ratio that contains the object, which can be small in it."""
    object_centre, object_size = _measure_box(object_box)
    aspect = np.exp(np.array([0.5, -0.5]) * rng.uniform(-0.6, 0.6))
    object_fill = rng.triangular(0.15, 0.7, 0.95)
    photo_size = aspect * (object_size / aspect).max() / object_fill
    photo_centre = object_centre + (photo_size - object_size) / 2 * rng.normal(0, 0.35, 2).clip(-1, 1)
    return np.concatenate([photo_centre - photo_size / 2, photo_centre + photo_size / 2])


def _measure_box(box: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the (x, y) centre and the (width, height) of `box`."""
    return (box[:2] + box[2:]) / 2, box[2:] - box[:2]


def _draw_overlay(image: Image.Image, photo_box: np.ndarray, mask: np.ndarray, rng: Generator) -> None:
    """Draw bars, a border, a logo or text on `image`, as in shop photos and screenshots, but not over the object."""
    overlay = image.copy()
    draw = ImageDraw.Draw(overlay)
    left, top, right, bottom = photo_box
    rgb = 255 * sample_colour(rng)
    is_black = rng.random() >= 0.6
    colour = (0, 0, 0) if is_black else tuple(rgb.astype(int))
    bar_width, bar_height = rng.uniform(0.02, 0.25) * (photo_box[2:] - photo_box[:2])
    x, y = rng.uniform(photo_box[:2], photo_box[2:])
    match rng.integers(5):
        case 0:  # letterbox
            draw.rectangle([left, top, right, top + bar_height], colour)
            draw.rectangle([left, bottom - bar_height, right, bottom], colour)
        case 1:  # pillarbox
            draw.rectangle([left, top, left + bar_width, bottom], colour)
            draw.rectangle([right - bar_width, top, right, bottom], colour)
        case 2:  # border
            draw.rectangle([left, top, right, bottom], outline=colour, width=int(rng.integers(1, 5)))
        case 3:  # logo
            logo_width, logo_height = rng.uniform(3, 20, 2)
            draw.ellipse([x, y, x + logo_width, y + logo_height], colour)
        case _:  # text
            text = "".join(map(chr, rng.integers(ord("0"), ord("Z") + 1, rng.integers(3, 10))))
            draw.text((x, y), text, colour, anchor="mm", font_size=int(rng.integers(6, 18)))
    image.paste(overlay, mask=Image.fromarray(255 - mask))
