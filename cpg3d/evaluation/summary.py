"""Aggregate scored samples into the JSON result: means, confidence intervals and provenance."""

import hashlib
from typing import Any

import numpy as np

from cpg3d.bundle.format import WEIGHTS_FILE
from cpg3d.bundle.training_shapes import TrainingShapes
from cpg3d.config.schema import OCCUPANCY_THRESHOLD, PRIOR_RESOLUTION
from cpg3d.evaluation.baselines import MODEL_METHOD
from cpg3d.evaluation.evaluator import Evaluator, Sample, SplitEvaluator
from cpg3d.evaluation.metrics import (
    CHAMFER_POINT_COUNT,
    FSCORE_DISTANCE,
    FSCORE_POINT_COUNT,
    Score,
    compute_bootstrap_interval,
)
from cpg3d.evaluation.prediction_evaluator import PredictionEvaluator
from cpg3d.evaluation.published import find_published_results, hash_names
from cpg3d.inference.predictor import Predictor
from cpg3d.runtime.files import hash_file
from cpg3d.storage.manifest import compute_fingerprint
from cpg3d.storage.reader import DatasetReader

GroupMasks = dict[str, np.ndarray]
"""A (samples,) mask for each group name."""


def summarize_samples(evaluator: SplitEvaluator, samples: list[Sample]) -> dict[str, Any]:
    """Return the JSON result for `samples`, the return value of `evaluator.run()`."""
    dataset = evaluator.dataset
    eval_config = evaluator.eval_config
    view_indices = evaluator.view_indices
    shape_indices = dataset.view_shapes[view_indices]
    distinct_shapes = np.unique(shape_indices).tolist()

    tags = sorted({tag for index in view_indices for tag in dataset.tags[index]})
    groups = {
        "classes": build_group_masks(np.array([dataset.get_category(index) for index in shape_indices])),
        "sources": build_group_masks(np.array(dataset.source_names)[dataset.shape_sources[shape_indices]]),
        "subsets": {tag: np.array([tag in dataset.tags[index] for index in view_indices]) for tag in tags},
    }
    leaks = find_leaks(dataset, distinct_shapes, evaluator.training_shapes)
    is_leaked = np.isin(shape_indices, list(leaks))
    is_in_bank = np.array([bool(sample.duplicate_indices) for sample in samples])
    clean_masks = build_clean_masks(bool(evaluator.bank_items), is_in_bank, evaluator.training_shapes, is_leaked)
    summaries = {}
    for method in samples[0].scores:
        scores = np.array([sample.scores[method] for sample in samples])
        summaries[method] = summarize_scores(scores, shape_indices, groups, clean_masks)
    model_summary = summaries.pop(MODEL_METHOD)

    published = None
    if evaluator.views_per_sample == 1:
        published = find_published_results(dataset, view_indices, evaluator.resolution)
    duplicate_ids = {
        dataset.ids[shape_index]: [evaluator.bank_ids[index] for index in sample.duplicate_indices]
        for shape_index, sample in zip(shape_indices, samples, strict=True)
        if sample.duplicate_indices
    }
    voxel_sources = [source.name for source in dataset.sources if source.kind == "voxels"]
    return {
        **model_summary,
        "samples": len(samples),
        "shapes": len(distinct_shapes),
        "baselines": summaries,
        "published": published._asdict() if published else None,
        "rendered_from_voxels": [name for name in voxel_sources if name in groups["sources"]],
        "rejected_shapes": dataset.manifest.rejected.get(eval_config.split, 0),
        "in_bank": duplicate_ids,
        "trained_on": {dataset.ids[shape_index]: ids for shape_index, ids in leaks.items()},
        "leak_check": describe_leak_check(evaluator.training_shapes),
        "protocol": {
            **eval_config.model_dump(mode="json"),
            "resolution": evaluator.resolution,
            "threshold": OCCUPANCY_THRESHOLD,
            "fscore_distance": FSCORE_DISTANCE,
            "fscore_points": FSCORE_POINT_COUNT,
            "chamfer_points": CHAMFER_POINT_COUNT,
        },
        "dataset": describe_dataset(dataset, eval_config.split),
        **describe_method(evaluator),
    }


def find_leaks(dataset: DatasetReader, shapes: list[int], training_shapes: TrainingShapes) -> dict[int, list[str]]:
    """Return the ids of the duplicates in `training_shapes`, for each of the dataset's `shapes` that has any."""
    grids = dataset.get_grid_reader(PRIOR_RESOLUTION).read(np.array(shapes))
    duplicate_ids = map(training_shapes.find_duplicate_ids, dataset.get_global_ids(shapes), grids)
    return {shape: ids for shape, ids in zip(shapes, duplicate_ids, strict=True) if ids}


def build_clean_masks(
    has_bank: bool, is_in_bank: np.ndarray, training_shapes: TrainingShapes, is_leaked: np.ndarray
) -> GroupMasks:
    """Return the samples that each check has cleared. A check without shapes to compare with clears none."""
    return {"not_in_bank": ~is_in_bank & has_bank, "not_trained_on": ~is_leaked & bool(training_shapes.identities)}


def describe_leak_check(training_shapes: TrainingShapes) -> dict[str, Any]:
    return {"shapes": len(training_shapes.identities), "is_complete": training_shapes.is_complete}


def describe_method(evaluator: SplitEvaluator) -> dict[str, Any]:
    """Return the result's `model`, `bank` and `retriever`, or its `predictions` if they are another method's."""
    if isinstance(evaluator, Evaluator):
        return describe_model(evaluator.predictor) | {"retriever": evaluator.prior_origin}
    assert isinstance(evaluator, PredictionEvaluator)
    predictions = {"name": evaluator.name, "ignored_files": evaluator.ignored_file_count}
    return {"model": None, "bank": None, "predictions": predictions}


def describe_dataset(dataset: DatasetReader, split: str) -> dict[str, Any]:
    return {
        "source": dataset.manifest.source,
        "split": dataset.manifest.split,
        "split_hash": hash_names(dataset.ids[index] for index in dataset.get_split_shapes(split)),
        "fingerprint": compute_fingerprint(dataset.manifest.files),
    }


def describe_model(predictor: Predictor) -> dict[str, Any]:
    """Return the result's `model` and `bank` entries."""
    weights_hash = hash_file(predictor.bundle_directory / WEIGHTS_FILE)
    return {
        "model": {"sha256": weights_hash, **predictor.record.model_dump(mode="json")},
        "bank": describe_bank(predictor) if predictor.bank_items else None,
    }


def describe_bank(predictor: Predictor) -> dict[str, Any]:
    """The fingerprint covers each shape's name, mesh digest and grid, and is independent of their order."""
    items = predictor.bank_items
    grids = predictor.bank_grids.cpu().numpy()
    entries = [
        repr((item.name, item.digest)).encode() + grid.tobytes() for item, grid in zip(items, grids, strict=True)
    ]
    return {
        "shapes": len(items),
        "added": sum(item.split == "added" for item in items),
        "fingerprint": hashlib.sha256(b"".join(sorted(entries))).hexdigest()[:16],
    }


def build_group_masks(labels: np.ndarray) -> GroupMasks:
    """Return a mask for each distinct value of `labels`, in sorted order."""
    return {label: labels == label for label in sorted(set(labels.tolist()))}


def summarize_scores(
    scores: np.ndarray, shape_keys: np.ndarray, groups: dict[str, GroupMasks], clean_masks: GroupMasks
) -> dict[str, Any]:
    """Return one method's means, overall and by group, with confidence intervals.

    Args:
        scores: (samples, metrics), in the order of the fields of `Score`.
        shape_keys: (samples,) values that identify each sample's shape, which is the unit of the bootstrap.
        groups: The masks of each grouping. It must include "classes".
        clean_masks: The result of `build_clean_masks`.
    """

    def summarize_group(mask: np.ndarray) -> dict[str, float]:
        means = Score(*scores[mask].mean(axis=0).tolist())
        return {**means._asdict(), "samples": int(mask.sum())}

    group_summaries = {}
    for grouping, masks in groups.items():
        group_summaries[grouping] = {name: summarize_group(mask) for name, mask in masks.items()}
    summary: dict[str, Any] = {}
    for metric, values in zip(Score._fields, scores.T, strict=True):
        class_means = [class_summary[metric] for class_summary in group_summaries["classes"].values()]
        summary[metric] = float(values.mean())
        summary[f"{metric}_interval"] = compute_bootstrap_interval(values[None], shape_keys)
        summary[f"{metric}_by_class_mean"] = float(np.mean(class_means))
    clean_summaries = {name: summarize_group(mask) if mask.any() else None for name, mask in clean_masks.items()}
    return {**summary, **group_summaries, **clean_summaries}
