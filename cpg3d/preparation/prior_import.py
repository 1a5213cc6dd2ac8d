"""A prior set that a user's own retriever has ranked, read from a file or from a function, and checked for leaks."""

import shutil
from collections.abc import Iterator
from itertools import batched
from pathlib import Path
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel, ConfigDict, NonNegativeInt, ValidationError

from cpg3d.config.convert import RetrieverConfig
from cpg3d.config.loading import format_validation_error
from cpg3d.config.schema import MAX_PRIORS, PRIOR_RESOLUTION
from cpg3d.errors import UserError, wrap_errors
from cpg3d.geometry.duplicates import DuplicateFinder
from cpg3d.geometry.grids import compute_iou
from cpg3d.preparation.priors import build_prior_set, write_prior_set
from cpg3d.retrieval.shape_names import RankShapes, ShapeNames, get_retriever_name
from cpg3d.runtime.files import atomic_path, lock_directory
from cpg3d.runtime.logging import emit_warning, get_logger
from cpg3d.runtime.progress import track_progress
from cpg3d.storage.reader import DatasetReader

logger = get_logger(__name__)

UNRANKED = -1
VIEWS_PER_BATCH = 32
MAX_CHECKED_SHAPES = 5000
"""The overfitting check samples this many training shapes, and this many others."""
MAX_IOU_GAP = 0.03
"""The first prior's mean IoU may be this much higher in training, plus MAX_STANDARD_ERRORS of the difference."""
MAX_STANDARD_ERRORS = 3
MIN_CHECKED_SHAPES = 5


class RankingLine(BaseModel):
    """One line of a rankings file."""

    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    id: str
    view: NonNegativeInt | None = None
    """None stands for every view of the shape."""
    mirrored: bool = False
    priors: list[str]


class Ranking(NamedTuple):
    """The priors of some views of one shape."""

    views: np.ndarray
    is_mirrored: bool
    shapes: np.ndarray
    """Shape indices, best first."""
    location: str
    """Its origin, for error messages."""


def import_priors(root: Path, rankings: Path | RankShapes, config: RetrieverConfig, allow_overfit: bool) -> str:
    """Add a prior set with `rankings` to the dataset at `root`, and return its name.

    The set also holds a built-in retriever, which finds and matches objects in photos: that of the newest set with the
    same `config.without_classes`. If there is none, or if `config` has other settings, one is fitted.
    """
    DatasetReader(root)
    with lock_directory(root):
        dataset = DatasetReader(root)
        names = ShapeNames(dataset.ids, [dataset.get_category(shape) for shape in range(len(dataset.ids))], root)
        if isinstance(rankings, Path):
            origin = rankings.name
            imported_rankings = _read_rankings(rankings, dataset, names)
        else:
            origin = get_retriever_name(rankings)
            imported_rankings = _compute_rankings(rankings, dataset, names)
        prior_indices = _collect_priors(imported_rankings, dataset, names, config, origin)
        _check_overfitting(prior_indices, dataset, origin, allow_overfit)

        prior_sets = dataset.find_prior_sets(config.without_classes)
        if not prior_sets or config.model_fields_set - {"without_classes"}:
            retriever, _ = build_prior_set(dataset, config.resolve_backbone(dataset.manifest.source))
            return write_prior_set(dataset, retriever.save, retriever.settings.model_dump(), prior_indices, origin)
        newest_set = dataset.manifest.priors[prior_sets[-1]]
        dataset.verify_files(newest_set.files)

        def copy_retriever(path: Path) -> None:
            with atomic_path(path) as scratch_path:
                shutil.copyfile(dataset.fetch_retriever(prior_sets[-1]), scratch_path)

        return write_prior_set(dataset, copy_retriever, newest_set.settings, prior_indices, origin)


def _read_rankings(path: Path, dataset: DatasetReader, names: ShapeNames) -> Iterator[Ranking]:
    with wrap_errors(path, UnicodeError), path.open(encoding="utf-8-sig") as file:
        for line_number, text in enumerate(file, start=1):
            if not text.strip():
                continue
            location = f"{path}, line {line_number}"
            try:
                line = RankingLine.model_validate_json(text)
                views = dataset.get_shape_views(np.array([names.find_index(line.id)]))
                if line.view is not None and line.view >= len(views):
                    raise UserError(f"{line.id} has views 0 to {len(views) - 1}, and no view {line.view}")
                selected_views = views if line.view is None else views[[line.view]]
                yield Ranking(selected_views, line.mirrored, names.find_indices(line.priors), location)
            except ValidationError as error:
                raise UserError(f"{location}: {format_validation_error(RankingLine, error.errors()[0], {})}") from error
            except UserError as error:
                raise UserError(f"{location}: {error}") from error


def _compute_rankings(rank_shapes: RankShapes, dataset: DatasetReader, names: ShapeNames) -> Iterator[Ranking]:
    """Rank every view, and the mirror image of each training view."""
    batches = list(batched(range(len(dataset.view_index)), VIEWS_PER_BATCH))
    for batch in track_progress(batches, len(batches), "ranking priors"):
        views = np.array(batch)
        images = dataset.read_images(views)
        is_train = dataset.splits[dataset.view_shapes[views]] == "train"
        rankings = names.rank_views(rank_shapes, np.concatenate([images, images[is_train, :, ::-1]]))
        for row, view in enumerate([*views, *views[is_train]]):
            yield Ranking(np.array([view]), row >= len(views), rankings[row], get_retriever_name(rank_shapes))


def _collect_priors(
    rankings: Iterator[Ranking], dataset: DatasetReader, names: ShapeNames, config: RetrieverConfig, origin: str
) -> np.ndarray:
    """Return (views, 2, MAX_PRIORS) shape indices, without each view's own shape and its near-duplicates.

    A mirror image without a ranking gets that of its view.
    """
    grids = dataset.get_grid_reader(PRIOR_RESOLUTION).read(np.arange(len(dataset.ids)))
    duplicate_finder = DuplicateFinder(dataset.ids, grids)
    is_in_bank = np.zeros(len(dataset.ids), bool)
    is_in_bank[dataset.get_split_shapes("train", config.without_classes)] = True
    prior_indices = np.full((len(dataset.view_index), 2, MAX_PRIORS), UNRANKED, np.int32)
    removed_count = 0
    for views, is_mirrored, priors, location in rankings:
        shape = dataset.view_shapes[views[0]]
        name = names.names[shape]
        if (prior_indices[views, int(is_mirrored), 0] != UNRANKED).any():
            raise UserError(f"{location}: a view of {name} is ranked twice")
        (global_id,) = dataset.get_global_ids([shape])
        is_duplicate = duplicate_finder.find_duplicates(global_id, grids[shape], priors)
        removed_count += int(is_duplicate.any())
        priors = priors[~is_duplicate]
        if len(held_out_priors := priors[~is_in_bank[priors]]):
            raise UserError(
                f"{location}: the prior {names.names[held_out_priors[0]]} of {name} is held out from training, "
                "and would leak into it"
            )
        if len(priors) < MAX_PRIORS:
            raise UserError(
                f"{location}: {name} has {len(priors)} priors besides itself and its near-duplicates; "
                f"list {MAX_PRIORS} or more"
            )
        prior_indices[views, int(is_mirrored)] = priors[:MAX_PRIORS]

    is_unranked = prior_indices[..., 0] == UNRANKED
    if len(unranked_views := np.flatnonzero(is_unranked[:, 0])):
        shape = dataset.view_shapes[unranked_views[0]]
        raise UserError(
            f"{origin}: {len(unranked_views)} views have no ranking, such as view "
            f"{unranked_views[0] - dataset.first_views[shape]} of {names.names[shape]}. Every split needs them"
        )
    prior_indices[is_unranked[:, 1], 1] = prior_indices[is_unranked[:, 1], 0]
    if removed_count:
        logger.info("removed the view's own shape, or a near-duplicate of it, from %d rankings", removed_count)
    return prior_indices


def _check_overfitting(prior_indices: np.ndarray, dataset: DatasetReader, origin: str, allow_overfit: bool) -> None:
    """Reject priors that are better for training shapes than for others, since a network would learn to copy them."""
    is_train = dataset.splits == "train"
    train_ious = _sample_first_prior_ious(prior_indices, dataset, np.flatnonzero(is_train))
    other_ious = _sample_first_prior_ious(prior_indices, dataset, np.flatnonzero(~is_train))
    if min(len(train_ious), len(other_ious)) < MIN_CHECKED_SHAPES:
        emit_warning(f"{dataset.root} has too few shapes outside train to check {origin} for overfitting")
        return
    summary = f"the first prior's mean IoU is {train_ious.mean():.3f} in train, and {other_ious.mean():.3f} elsewhere"
    standard_error = np.sqrt(sum(ious.var(ddof=1) / len(ious) for ious in (train_ious, other_ious)))
    is_overfitted = train_ious.mean() - other_ious.mean() > MAX_IOU_GAP + MAX_STANDARD_ERRORS * standard_error
    if is_overfitted and not allow_overfit:
        raise UserError(
            f"{origin}: {summary}, so a network would learn to copy its priors. Rank each training shape with a "
            "retriever that was not fitted on it, or pass --allow-overfit"
        )
    logger.info(summary)


def _sample_first_prior_ious(prior_indices: np.ndarray, dataset: DatasetReader, shapes: np.ndarray) -> np.ndarray:
    """Return the IoU of evenly spaced `shapes` with the first prior of one view of each."""
    shapes = shapes[:: 1 + len(shapes) // MAX_CHECKED_SHAPES]
    views = dataset.first_views[shapes] + shapes % dataset.view_counts[shapes]
    grid_reader = dataset.get_grid_reader(PRIOR_RESOLUTION)
    return compute_iou(grid_reader.read(shapes), grid_reader.read(prior_indices[views, 0, 0]))
