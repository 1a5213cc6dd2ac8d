"""Photos of known meshes as a dataset's views. A trained model frames each one and estimates its camera."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from cpg3d.bundle.format import WEIGHTS_FILE
from cpg3d.config.schema import PRIOR_RESOLUTION
from cpg3d.convert.build import ListedSource
from cpg3d.convert.records import PHOTO_TAG, EncodedView, LoadedShape, ShapeEntry
from cpg3d.errors import UserError
from cpg3d.formats.meshes import MeshFiles, read_mesh
from cpg3d.geometry.cropping import BACKGROUND_GREY
from cpg3d.geometry.voxelize import voxelize_mesh
from cpg3d.inference.camera_estimation import estimate_camera
from cpg3d.inference.photo_pairing import pair_photos
from cpg3d.inference.predictor import Predictor
from cpg3d.runtime.devices import get_default_device
from cpg3d.runtime.logging import get_logger
from cpg3d.runtime.progress import track_progress

logger = get_logger(__name__)

MIN_SILHOUETTE_IOU = 0.5
"""A photo whose mask fits its mesh worse is rejected: it shows another object, or its mask or camera is wrong."""


def attach_photos(source: ListedSource) -> ListedSource:
    """Return `source`, in which a mesh that has photos gets them as its first views, and as many rendered views."""
    config = source.config
    assert config.photos and config.photo_model
    samples_by_mesh = pair_photos(config.photos, config.input_directory, together=None)
    photos_by_path = {mesh.path: [photo for (photo,) in samples] for mesh, samples in samples_by_mesh.items()}
    predictor = Predictor(config.photo_model, get_default_device())
    entries = []
    photo_count = 0
    all_errors = []
    for entry in track_progress(source.entries, len(source.entries), "estimating cameras"):
        paths = photos_by_path.get(entry.inputs[0]) if entry.axes else None
        if not paths:
            entries.append(entry)
            continue
        views, errors = _prepare_views(predictor, entry, config.input_directory, paths)
        photo_count += len(views)
        all_errors += errors
        inputs = [*entry.inputs, *paths, predictor.bundle_directory / WEIGHTS_FILE]
        entries.append(replace(entry, load=partial(_load_with_photos, entry, views, errors), inputs=inputs))
    if not photo_count:
        cause = f"First error: {all_errors[0]}" if all_errors else "None shows a mesh that is being converted"
        raise UserError(f"{config.photos}: no photo can be used. {cause}")
    logger.info(f"{config.photos}: {photo_count} photos are used, and {len(all_errors)} rejected")
    return source._replace(entries=entries)


def _prepare_views(
    predictor: Predictor, entry: ShapeEntry, root: Path, paths: list[Path]
) -> tuple[list[EncodedView], list[str]]:
    """Return the views of the usable photos among `paths`, and an error message for each other one."""
    assert entry.axes
    try:
        mesh = read_mesh(MeshFiles(entry.inputs[0], root), entry.axes.rotation)
    except UserError as error:
        return [], [str(error)]
    grid = voxelize_mesh(mesh, [PRIOR_RESOLUTION])[PRIOR_RESOLUTION]
    views = []
    errors = []
    for path in paths:
        try:
            views.append(_prepare_view(predictor, path, grid))
        except UserError as error:
            errors.append(f"{path}: {str(error).removeprefix(f'{path}: ')}")
    return views, errors


def _prepare_view(predictor: Predictor, path: Path, grid: np.ndarray) -> EncodedView:
    photo = predictor.preprocessor.preprocess_image(path)
    if photo.warnings:
        raise UserError(photo.warnings[0])
    camera = None
    if predictor.config.has_projected_skips:
        camera, silhouette_iou = estimate_camera(predictor, photo, grid)
        if silhouette_iou < MIN_SILHOUETTE_IOU:
            raise UserError(f"the mesh's silhouette has an IoU of only {silhouette_iou:.2f} with the object's mask")
    image = Image.fromarray(photo.view)
    if not np.array_equal(photo.mask, photo.view[..., 3]):
        # Only a cut-out may keep its transparency, which the segmenter's training takes for the object's mask.
        image = Image.alpha_composite(Image.new("RGBA", image.size, (*[BACKGROUND_GREY] * 3, 255)), image)
    return replace(EncodedView.from_image(image, camera), object_fill=predictor.record.object_fill, tags=(PHOTO_TAG,))


def _load_with_photos(entry: ShapeEntry, photos: list[EncodedView], errors: list[str]) -> LoadedShape:
    shape = entry.load()
    rendered_views = shape.views[-len(photos) :] if photos else shape.views
    photo_views = [photo.resize(rendered_views[0].image_size) for photo in photos]
    return replace(shape, views=photo_views + rendered_views, view_errors=errors)
