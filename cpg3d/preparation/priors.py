"""Adding a prior set to a dataset: a retriever, and the ranked priors of every view.

A retriever returns near-oracle priors for the images that it was fitted on, and a network trained on those learns to
copy them. So each fold of the fitted shapes is ranked by a retriever and a bank that are built from the other folds.
A large train split is fitted on a sample, and its remaining shapes are ranked like the val and test shapes.
"""

import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from cpg3d.config.convert import RetrieverConfig
from cpg3d.config.schema import MAX_PRIORS, PRIOR_RESOLUTION
from cpg3d.errors import UserError, wrap_errors
from cpg3d.preparation.bank_building import fill_bank
from cpg3d.preparation.features import ViewFeatures
from cpg3d.preparation.folds import assign_folds
from cpg3d.preparation.matcher_training import add_matcher
from cpg3d.preparation.ranking import rank_views
from cpg3d.preparation.retriever_training import IMAGES_PER_STEP, RetrievalData, build_retrieval_data, fit_head
from cpg3d.preparation.segmenter_scenes import SceneGenerator
from cpg3d.preparation.segmenter_training import fit_segmenter
from cpg3d.preparation.whitening_training import fit_whitening
from cpg3d.retrieval.embedding import CROP_FRACTION, FeatureExtractor, count_cell_voxels
from cpg3d.retrieval.feature_cache import FeatureCache
from cpg3d.retrieval.retriever import Retriever
from cpg3d.retrieval.whitening import WhitenedEmbedding
from cpg3d.runtime.devices import get_default_device, get_native_precision
from cpg3d.runtime.files import atomic_path, lock_directory, remove_path
from cpg3d.runtime.logging import get_logger
from cpg3d.runtime.progress import track_progress
from cpg3d.segmentation.segmenter import Segmenter
from cpg3d.storage.manifest import PriorSet, describe_files, write_manifest
from cpg3d.storage.reader import PRIOR_WORK_DIRECTORY, DatasetReader
from cpg3d.storage.volumes import write_prior_indices

MAX_DISK_FRACTION = 0.5
"""The fraction of the free disk space that the feature cache may take."""
HEAD_EPOCH_COUNT = 10
MIN_HEAD_STEPS = 300
SEGMENTER_STEPS = 1200
PIXEL_SEGMENTER_STEPS = 600
"""Without a backbone, the segmenter learns little more than plain backgrounds, which takes fewer steps."""
MAX_WHITENING_SHAPES = 1000
MAX_MATCHER_SHAPES = 5000
"""By default, a dataset without templates gets a matcher up to this many training shapes."""
MAX_MATCHER_MESHES = 50_000
"""The same limit for a dataset with templates."""

logger = get_logger(__name__)


def add_priors(root: Path, config: RetrieverConfig) -> str:
    """Add a prior set to the dataset at `root`, and return its name."""
    # Refuse an invalid dataset before locking it. It is read again under the lock.
    DatasetReader(root)
    with lock_directory(root):
        dataset = DatasetReader(root)
        retriever, prior_indices = build_prior_set(dataset, config)
        return write_prior_set(dataset, retriever.save, retriever.settings.model_dump(), prior_indices)


def write_prior_set(
    dataset: DatasetReader,
    save_retriever: Callable[[Path], None],
    settings: dict[str, Any],
    prior_indices: np.ndarray,
    origin: str | None = None,
) -> str:
    """Write a new set into the locked `dataset`, and return its name. `settings` and `origin` are as in `PriorSet`."""
    root = dataset.root
    name = f"v{len(dataset.manifest.priors) + 1}"
    retriever_path = dataset.fetch_retriever(name)
    indices_path = dataset.get_prior_indices_path(name)
    save_retriever(retriever_path)
    remove_path(indices_path)
    with atomic_path(indices_path) as temporary_directory:
        write_prior_indices(temporary_directory, prior_indices)
    files = describe_files(root, [retriever_path, indices_path])
    dataset.manifest.priors[name] = PriorSet(settings=settings, files=files, origin=origin)
    write_manifest(root, dataset.manifest)
    remove_path(root / PRIOR_WORK_DIRECTORY)
    logger.info("added priors %s", name)
    return name


def extract_features(
    dataset: DatasetReader, config: RetrieverConfig, task_index: int = 0, task_count: int = 1
) -> ViewFeatures:
    """Write the missing feature shards of task `task_index` of `task_count`, on all visible GPUs."""
    device = get_default_device()
    extractor = FeatureExtractor(config, pretrained=True, device=device)
    if extractor.backbone:
        max_bytes = min(config.cache_gb * 1e9, MAX_DISK_FRACTION * shutil.disk_usage(dataset.root).free)
        extractor.cache = FeatureCache(
            extractor.backbone,
            CROP_FRACTION,
            extractor.image_size,
            get_native_precision(device),
            dataset_root=dataset.root,
            max_bytes=max_bytes / task_count,
            is_writable=True,
        )
    features = ViewFeatures(dataset, extractor)
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    features.write_shards(gpus or [device], task_index, task_count)
    _flush_feature_cache(extractor)
    return features


def _flush_feature_cache(extractor: FeatureExtractor) -> None:
    if extractor.cache:
        extractor.cache.store.flush_rows()


def build_prior_set(dataset: DatasetReader, config: RetrieverConfig) -> tuple[Retriever, np.ndarray]:
    """Return the complete retriever, and the (views, 2, MAX_PRIORS) priors of each view and its mirror image."""
    if config.pose and not dataset.has_cameras:
        raise UserError(f"{dataset.root}: some training views have no camera, so the retriever cannot learn a pose")
    train_shapes = dataset.get_split_shapes("train", config.without_classes)
    resolved_settings = {
        "pose": dataset.has_cameras and config.pose is not False,
        "match": _should_fit_matcher(dataset, config, len(train_shapes)),
    }
    config = config.model_copy(update=resolved_settings)
    sampled_shapes, shape_folds = assign_folds(dataset, train_shapes, config)
    reused_segmenter = _load_reused_segmenter(config)
    features = extract_features(dataset, config)
    extractor = features.extractor

    retriever, prior_indices = _rank_out_of_fold(features, config, train_shapes, sampled_shapes, shape_folds)
    if reused_segmenter:
        retriever.segmenter = reused_segmenter.to(extractor.device)
    elif (scenes := SceneGenerator(dataset, sampled_shapes, config.seed)).cut_outs:
        step_count = config.steps or (SEGMENTER_STEPS if extractor.backbone else PIXEL_SEGMENTER_STEPS)
        retriever.segmenter = fit_segmenter(scenes, extractor, step_count, extractor.device)
    if config.match:
        add_matcher(retriever, dataset, sampled_shapes[shape_folds == 0])
        _flush_feature_cache(extractor)
    return retriever, prior_indices


def _load_reused_segmenter(config: RetrieverConfig) -> Segmenter | None:
    """Return the segmenter of the retriever file `config.segmenter`, if that is set."""
    if not config.segmenter:
        return None
    source = Retriever.load(config.segmenter)
    if not source.segmenter:
        raise UserError(f"{config.segmenter} has no segmenter")
    if (source.settings.backbone, source.settings.image_size) != (config.backbone, config.image_size):
        raise UserError(
            f"{config.segmenter}: its segmenter reads {source.settings.backbone} at {source.settings.image_size} "
            f"pixels, not {config.backbone} at {config.image_size}"
        )
    return source.segmenter


def _should_fit_matcher(dataset: DatasetReader, config: RetrieverConfig, train_shape_count: int) -> bool:
    is_supported = bool((dataset.template_mask | (dataset.view_counts > 1)).all())
    if config.match and not is_supported:
        raise UserError(f"{dataset.root}: some shapes have one view and no mesh, so there can be no matcher")
    if config.match is not None:
        return config.match
    max_shapes = MAX_MATCHER_MESHES if dataset.has_templates else MAX_MATCHER_SHAPES
    return is_supported and train_shape_count <= max_shapes


def _rank_out_of_fold(
    features: ViewFeatures,
    config: RetrieverConfig,
    train_shapes: np.ndarray,
    sampled_shapes: np.ndarray,
    shape_folds: np.ndarray,
) -> tuple[Retriever, np.ndarray]:
    """Fit one retriever without each fold and one on the whole sample. Return that one, and every view's priors."""
    dataset = features.dataset
    extractor = features.extractor
    data = _load_retrieval_data(features, sampled_shapes, bool(config.pose))
    view_count = len(data.image_shapes) // 2
    step_count = config.steps or max(MIN_HEAD_STEPS, HEAD_EPOCH_COUNT * view_count // IMAGES_PER_STEP)

    # These index `sampled_shapes`. The extra fold is empty, so its subset is the whole sample.
    subsets = [np.flatnonzero(shape_folds != fold) for fold in range(config.folds + 1)]
    heads = [
        fit_head(data, extractor.regions_width, subset, step_count, config.seed)
        for subset in track_progress(subsets, len(subsets), "fitting retrievers")
    ]

    stored_settings = config.model_copy(update={"weights": None})
    prior_indices = np.empty((len(dataset.view_index), 2, MAX_PRIORS), np.int32)
    for fold, subset in track_progress(enumerate(subsets), len(subsets), "ranking priors"):
        whitened_embedding = _fit_whitened_embedding(extractor, data, subset) if extractor.backbone else None
        retriever = Retriever(stored_settings, extractor, heads[fold], whitened_embedding)
        if fold < config.folds:
            bank_shapes = sampled_shapes[subset]
            query_shapes = sampled_shapes[shape_folds == fold]
        else:
            bank_shapes = train_shapes
            query_shapes = np.setdiff1d(np.arange(len(dataset.ids)), sampled_shapes)
        fill_bank(retriever, features, bank_shapes)
        for views, bank_indices in rank_views(retriever, features, query_shapes):
            prior_indices[views] = bank_shapes[bank_indices]
    return retriever, prior_indices


def _load_retrieval_data(features: ViewFeatures, shapes: np.ndarray, pose: bool) -> RetrievalData:
    """Return the head's training data. Its features are mapped from a temporary file, to limit memory."""
    dataset = features.dataset
    grids = torch.from_numpy(dataset.get_grid_reader(PRIOR_RESOLUTION).read(shapes))
    cell_counts = count_cell_voxels(grids).to(features.extractor.device)
    with wrap_errors(f"cannot write in {dataset.root}"), tempfile.TemporaryFile(dir=dataset.root) as file:
        file.writelines(shard_features.data for _, shard_features in features.iter_features(shapes))
        file.flush()
        mapped_features = np.memmap(file, np.float16, "r").reshape(-1, features.extractor.width)
    return build_retrieval_data(dataset, shapes, mapped_features, cell_counts, pose)


def _fit_whitened_embedding(extractor: FeatureExtractor, data: RetrievalData, shapes: np.ndarray) -> WhitenedEmbedding:
    """Fit on evenly spaced `shapes`, which are indices in `data`."""
    shapes = shapes[:: 1 + len(shapes) // MAX_WHITENING_SHAPES]
    image_ranges = np.searchsorted(data.image_shapes, [shapes, shapes + 1]).T
    embedding = WhitenedEmbedding(extractor).to(extractor.device)
    fit_whitening(embedding, [data.load_features(np.arange(start, end)) for start, end in image_ranges])
    return embedding
