"""Score photos against their ground-truth meshes, with the preprocessing and options of `cpg3d reconstruct`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cpg3d.bundle.training_shapes import TrainingShapes
from cpg3d.config.schema import OCCUPANCY_THRESHOLD, PRIOR_RESOLUTION
from cpg3d.convert.mesh_listing import MeshEntry
from cpg3d.convert.sources.mesh_layout import normalize_name
from cpg3d.errors import UserError
from cpg3d.evaluation.metrics import WORST_SCORE, PreparedGrid, Score, compute_score
from cpg3d.evaluation.reporting.tables import build_leak_notes, describe_samples, format_model_note
from cpg3d.evaluation.summary import (
    build_clean_masks,
    build_group_masks,
    describe_leak_check,
    describe_model,
    summarize_scores,
)
from cpg3d.formats.meshes import MeshFiles, read_mesh
from cpg3d.geometry.grids import compute_iou, pack_grids
from cpg3d.geometry.voxelize import voxelize_mesh
from cpg3d.inference.photo_pairing import SamplesByMesh
from cpg3d.inference.preprocessing import PreprocessedImage
from cpg3d.inference.reconstructor import Reconstructor, ShapeKind
from cpg3d.runtime.progress import track_progress
from cpg3d.storage.shapenet import get_global_id


class PhotoScore(NamedTuple):
    photo: str
    """The path of the sample's first photo."""
    category: str
    id: str
    in_bank: bool
    """Whether the bank has the target or a near-duplicate of it."""
    trained_on: list[str]
    """The ids of the training shapes that are the target or its near-duplicates."""
    score: Score = WORST_SCORE
    warnings: tuple[str, ...] = ()
    match: str | None = None
    shape: str | None = None
    """The origin of the scored geometry: "network", "fitted" or "match"."""
    error: str | None = None
    """Why reconstruction failed. The score is then WORST_SCORE."""

    @property
    def subset(self) -> str:
        if self.error:
            return "failed"
        return "doubtful" if self.warnings else "not in doubt"

    def to_record(self) -> dict[str, Any]:
        """Return its entry in the JSON result's `photos`."""
        return {
            "photo": self.photo,
            "class": self.category,
            "id": self.id,
            **self.score._asdict(),
            "in_bank": self.in_bank,
            "trained_on": self.trained_on,
            "match": self.match,
            "shape": self.shape,
            "doubts": list(self.warnings),
            "error": self.error,
        }


class Target(NamedTuple):
    grid: np.ndarray
    """(N, N, N) booleans, at the model's resolution."""
    duplicate_mask: Tensor
    """(1, bank): the bank shapes that are the target or its near-duplicates."""
    coarse_grid: np.ndarray
    """Packed, at PRIOR_RESOLUTION."""

    def compute_iou(self, grid: np.ndarray) -> float:
        return float(compute_iou(pack_grids(grid), pack_grids(self.grid)))


def load_target(model: Reconstructor, mesh: MeshEntry, axes: np.ndarray) -> Target:
    """Voxelize `mesh`, rotated by `axes` into the dataset's frame, and find its duplicates in the model's bank."""
    resolution = model.predictor.config.resolution
    grids = voxelize_mesh(read_mesh(MeshFiles(mesh.path, mesh.root), axes), [PRIOR_RESOLUTION, resolution])
    coarse_grid = pack_grids(grids[PRIOR_RESOLUTION])
    if retriever := model.predictor.retriever:
        duplicate_mask = retriever.find_duplicates([None], coarse_grid[None])
    else:
        duplicate_mask = torch.zeros(1, 0, dtype=torch.bool)
    return Target(grids[resolution], duplicate_mask, coarse_grid)


def preprocess_photos(model: Reconstructor, paths: list[Path]) -> list[PreprocessedImage]:
    """Skip the photos that fail, as `cpg3d reconstruct` does. If all fail, raise the first error."""
    photos = []
    errors = []
    for path in paths:
        try:
            photos.append(model.preprocessor.preprocess_image(path))
        except UserError as error:
            errors.append(error)
    if not photos:
        raise errors[0]
    return photos


def score_photos(
    model: Reconstructor,
    samples_by_mesh: SamplesByMesh,
    axes: np.ndarray,
    training_shapes: TrainingShapes,
    shape: ShapeKind | None,
) -> Iterator[PhotoScore]:
    """Score each sample, with its target and the target's near-duplicates excluded from retrieval and matching."""
    model.predictor.drop_held_out_shapes()
    for mesh, samples in track_progress(samples_by_mesh.items(), len(samples_by_mesh), "scoring photos"):
        target = load_target(model, mesh, axes)
        prepared_target = PreparedGrid.from_grid(target.grid)
        trained_on = training_shapes.find_duplicate_ids(get_global_id("meshes", mesh.id), target.coarse_grid)
        for paths in samples:
            row = PhotoScore(
                photo=normalize_name(str(paths[0])),
                category=mesh.category,
                id=mesh.id,
                in_bank=bool(target.duplicate_mask.any()),
                trained_on=trained_on,
            )
            try:
                (result,) = model.reconstruct_objects(
                    [preprocess_photos(model, paths)], excluded=target.duplicate_mask, shape=shape, candidates="all"
                )
            except UserError as error:
                yield row._replace(error=str(error).removeprefix(f"{paths[0]}: "))
                continue
            score = compute_score(PreparedGrid.from_grid(result.grid), prepared_target, seed=0)
            yield row._replace(score=score, warnings=tuple(result.doubts), match=result.match, shape=result.shape)


def summarize_photos(model: Reconstructor, rows: list[PhotoScore], training_shapes: TrainingShapes) -> dict[str, Any]:
    """Return the JSON result. Keys that `summarize_samples` also returns have the same meaning."""
    scores = np.array([row.score for row in rows])
    shape_names = np.array([f"{row.category}/{row.id}" for row in rows])
    groups = {
        "classes": build_group_masks(np.array([row.category for row in rows])),
        "subsets": build_group_masks(np.array([row.subset for row in rows])),
    }
    clean_masks = build_clean_masks(
        has_bank=model.predictor.retriever is not None,
        is_in_bank=np.array([row.in_bank for row in rows]),
        training_shapes=training_shapes,
        is_leaked=np.array([bool(row.trained_on) for row in rows]),
    )
    return {
        **summarize_scores(scores, shape_names, groups, clean_masks),
        "samples": len(rows),
        "shapes": len(set(shape_names)),
        "trained_on": {f"{row.category}/{row.id}": row.trained_on for row in rows if row.trained_on},
        "leak_check": describe_leak_check(training_shapes),
        "protocol": {"resolution": model.predictor.config.resolution, "threshold": OCCUPANCY_THRESHOLD},
        **describe_model(model.predictor),
        "photos": [row.to_record() for row in rows],
    }


def format_photo_notes(result: dict[str, Any]) -> list[str]:
    """Return the lines that follow the tables of a photo or matching `result`."""
    photos = result["photos"]
    protocol = result["protocol"]
    lines = [f"{photo['photo']} scores 0: {photo['error']}" for photo in photos if photo["error"]]
    lines.append(format_model_note(result))
    lines.append(
        f"{describe_samples(result, 'photos')} of {result['shapes']} shapes at {protocol['resolution']}^3, "
        f"threshold {protocol['threshold']}."
    )
    in_bank_count = sum(photo.get("in_bank", False) for photo in photos)
    if in_bank_count:
        lines.append(
            f"{in_bank_count} photos show a shape that is in the bank, or a near-duplicate; it was not their prior."
        )
    if "leak_check" in result:
        lines += build_leak_notes(result)
    return lines
