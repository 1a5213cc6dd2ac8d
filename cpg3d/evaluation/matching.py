"""Score matching: how often a photo's own shape is found in the bank, and how often a match is declared without it."""

from pathlib import Path
from typing import Any

import numpy as np

from cpg3d.bundle.catalogue import add_meshes
from cpg3d.config.schema import OCCUPANCY_THRESHOLD
from cpg3d.convert.mesh_listing import MeshEntry
from cpg3d.convert.sources.mesh_layout import normalize_name
from cpg3d.errors import UserError
from cpg3d.evaluation.metrics import compute_bootstrap_interval
from cpg3d.evaluation.photos import Target, load_target, preprocess_photos
from cpg3d.evaluation.summary import describe_model
from cpg3d.inference.photo_pairing import SamplesByMesh
from cpg3d.inference.reconstructor import Reconstructor
from cpg3d.retrieval.bank import BankItem
from cpg3d.runtime.console import Table
from cpg3d.runtime.progress import track_progress

METRIC_LABELS = {
    "first": "own shape first",
    "among_five": "own shape among five",
    "matched_rightly": "declared a match, rightly",
    "matched_wrongly": "declared a match, wrongly",
    "iou": "IoU of the answer",
    "matched_when_absent": "own shape absent: declared a match",
    "iou_when_absent": "own shape absent: IoU of the answer",
}
"""Each metric's key in the JSON result, and its row label in the table."""


def score_matching(
    model: Reconstructor, samples_by_mesh: SamplesByMesh, meshes: list[MeshEntry], axes: np.ndarray
) -> dict[str, Any]:
    """Add `meshes` to the model's bank in memory, score every sample, and return the JSON result."""
    predictor = model.predictor
    if not (predictor.retriever and predictor.retriever.matcher):
        raise UserError(f"{predictor.bundle_directory}: this model has no matcher; rank priors and train again")
    added = add_meshes(predictor.retriever, predictor.record, meshes, axes, True)
    bank_indices = dict(zip(meshes, added.indices, strict=True))

    rows = []
    for mesh, samples in track_progress(samples_by_mesh.items(), len(samples_by_mesh), "scoring photos"):
        target = load_target(model, mesh, axes)
        target_item = predictor.bank_items[bank_indices[mesh]]
        for paths in samples:
            row: dict[str, Any] = {
                "photo": normalize_name(str(paths[0])),
                "class": mesh.category,
                "id": mesh.id,
                **dict.fromkeys(METRIC_LABELS, 0),
                "match": None,
                "error": None,
            }
            try:
                row |= compute_matching_metrics(model, paths, target, target_item)
            except UserError as error:
                row["error"] = str(error).removeprefix(f"{paths[0]}: ")
            rows.append(row)

    shape_names = np.array([f"{row['class']}/{row['id']}" for row in rows])
    means: dict[str, Any] = {}
    for metric in METRIC_LABELS:
        values = np.array([row[metric] for row in rows], float)
        means[metric] = float(values.mean())
        means[f"{metric}_interval"] = compute_bootstrap_interval(values[None], shape_names)
    return {
        **means,
        "samples": len(rows),
        "shapes": len(samples_by_mesh),
        "protocol": {"resolution": predictor.config.resolution, "threshold": OCCUPANCY_THRESHOLD, "matching": True},
        **describe_model(predictor),
        "photos": rows,
    }


def compute_matching_metrics(
    model: Reconstructor, paths: list[Path], target: Target, target_item: BankItem
) -> dict[str, Any]:
    """Reconstruct one sample twice: with the whole bank, and without `target` and its near-duplicates."""
    objects = [preprocess_photos(model, paths)]
    (with_target,) = model.reconstruct_objects(objects, candidates="all", shape="network")
    (without_target,) = model.reconstruct_objects(
        objects, excluded=target.duplicate_mask, candidates="all", shape="network"
    )
    is_target = [shape.category == target_item.category and shape.id == target_item.id for shape in with_target.nearest]
    is_matched = bool(with_target.match)
    return {
        "match": with_target.match,
        "first": is_target[0],
        "among_five": any(is_target),
        "matched_rightly": is_matched and is_target[0],
        "matched_wrongly": is_matched and not is_target[0],
        "iou": target.compute_iou(with_target.grid),
        "matched_when_absent": bool(without_target.match),
        "iou_when_absent": target.compute_iou(without_target.grid),
    }


def build_matching_tables(result: dict[str, Any]) -> list[Table]:
    rows = []
    for metric, label in METRIC_LABELS.items():
        low, high = result[f"{metric}_interval"]
        rows.append([label, f"{result[metric]:.3f}", f"{low:.3f}-{high:.3f}"])
    return [Table(["", "mean over photos", "95%"], rows)]
