"""The unmodified Pix3D download. Each voxel file is a shape in the test split, and its photos are its views."""

from collections import defaultdict
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import scipy.io
from PIL import Image
from pydantic import BaseModel

from cpg3d.config.convert import ConvertConfig
from cpg3d.convert.records import EncodedView, LoadedShape, ShapeEntry
from cpg3d.convert.splits import RelativeName, read_json_list
from cpg3d.errors import UserError, wrap_errors
from cpg3d.formats.images import apply_exif, convert_mode, open_image
from cpg3d.geometry.cropping import crop_square
from cpg3d.geometry.grids import max_pool_grid
from cpg3d.storage.reader import CLEAR_CHAIRS_TAG

ANNOTATIONS_FILE = "pix3d.json"
IMAGE_SIZE = 224
"""The size of the stored views, in pixels."""
GRID_RESOLUTION = 128
"""The resolution of Pix3D's voxel files."""
VISIBILITY_FLAGS = ("truncated", "occluded", "slightly_occluded")


class Annotation(BaseModel):
    """One photo in `pix3d.json`, with Pix3D's field names."""

    img: RelativeName
    mask: RelativeName
    voxel: RelativeName
    category: str
    img_size: tuple[int, int]
    bbox: tuple[int, int, int, int]
    truncated: bool
    occluded: bool
    slightly_occluded: bool

    def get_tags(self) -> tuple[str, ...]:
        """Return the evaluation subsets that contain this photo."""
        tags = tuple(flag.replace("_", " ") for flag in VISIBILITY_FLAGS if getattr(self, flag))
        if tags:
            return tags
        if self.category == "chair":
            return ("clear", CLEAR_CHAIRS_TAG)
        return ("clear",)


def list_entries(config: ConvertConfig) -> list[ShapeEntry]:
    root = config.input_directory
    annotations_by_shape = defaultdict(list)
    for annotation in read_json_list(root / ANNOTATIONS_FILE, Annotation):
        annotations_by_shape[annotation.category, annotation.voxel].append(annotation)
    entries = []
    for (category, voxel_name), annotations in annotations_by_shape.items():
        # For example, model/chair/A/voxel.mat gets the id A, and model/chair/A/voxel_2.mat gets A/voxel_2.
        shape_id = Path(voxel_name).with_suffix("").as_posix().removeprefix(f"model/{category}/").removesuffix("/voxel")
        image_names = [name for annotation in annotations for name in (annotation.img, annotation.mask)]
        entry = ShapeEntry(
            category=category,
            id=shape_id,
            split="test",
            load=partial(_load_shape, root, annotations, config.stored_resolutions),
            inputs=[root / name for name in (ANNOTATIONS_FILE, *image_names, voxel_name)],
        )
        entries.append(entry)
    return entries


def _load_shape(root: Path, annotations: list[Annotation], resolutions: list[int]) -> LoadedShape:
    """Load a shape with its readable photos. Raise `UserError` if there are none."""
    grid = _read_grid(root / annotations[0].voxel)
    views = []
    view_errors = []
    for annotation in annotations:
        try:
            views.append(_read_view(root, annotation))
        except UserError as error:
            view_errors.append(str(error))
    if not views:
        raise UserError(view_errors[0])
    grids = {resolution: max_pool_grid(grid, resolution) for resolution in resolutions}
    return LoadedShape(grids, views, view_errors=view_errors)


def _read_grid(path: Path) -> np.ndarray:
    """Return the boolean 128^3 grid of a MATLAB file, in the dataset's axes."""
    # SciPy raises many exception types for a corrupt file.
    with wrap_errors(path, Exception), path.open("rb") as file:
        variables = [(name, shape) for name, shape, _ in scipy.io.whosmat(file)]
        if ("voxel", (GRID_RESOLUTION,) * 3) not in variables:
            raise ValueError(f"the file contains no {GRID_RESOLUTION}^3 array named voxel")
        return scipy.io.loadmat(file, variable_names=["voxel"])["voxel"].transpose(1, 2, 0) > 0


def _read_view(root: Path, annotation: Annotation) -> EncodedView:
    """Return the benchmark's square crop. The alpha channel is the mask, and the RGB channels keep the background."""
    with open_image(root / annotation.img) as file:
        # Boxes refer to the stored pixels, unless `img_size` shows that the EXIF orientation was applied first.
        image = convert_mode(file, "RGB") if file.size == annotation.img_size else apply_exif(file, "RGB")
        if image.size != annotation.img_size:
            raise ValueError(f"the image size is {image.size}, but {ANNOTATIONS_FILE} has {annotation.img_size}")
        left, top, right, bottom = annotation.bbox
        if not (0 < right - left <= 2 * image.width and 0 < bottom - top <= 2 * image.height):
            raise ValueError(f"{ANNOTATIONS_FILE} has an invalid bbox for this image: {annotation.bbox}")
    with open_image(root / annotation.mask) as file:
        mask = convert_mode(file, "L").resize(image.size, Image.Resampling.NEAREST)
    crop = crop_square(image, annotation.bbox, 1, IMAGE_SIZE, extend=True)
    crop.putalpha(crop_square(mask, annotation.bbox, 1, IMAGE_SIZE, extend=False))
    return replace(EncodedView.from_image(crop), tags=annotation.get_tags())
