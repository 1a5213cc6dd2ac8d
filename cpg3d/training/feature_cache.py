"""Deciding whether a run reads its backbone's feature maps from a cache."""

import psutil

from cpg3d.config.schema import Config
from cpg3d.models.cpg3d import CPG3D
from cpg3d.retrieval.feature_cache import FeatureCache
from cpg3d.storage.reader import DatasetReader

MAX_MEMORY_FRACTION = 0.5
"""The fraction of a node's available memory that the caches of all its ranks may use."""


def build_feature_cache(
    model: CPG3D, reader: DatasetReader, config: Config, precision: str, local_rank_count: int
) -> FeatureCache | None:
    """Return None on a GPU, whose step is captured whole, or if a view's features can change between steps.

    The cache reads the maps that the dataset's priors were prepared with. It keeps others in memory, since a run never
    writes to its dataset.
    """
    is_frozen = config.model.backbone.frozen and "backbone" not in model.parts
    is_on_cpu = next(model.parameters()).is_cpu
    if not (model.image_encoder and is_frozen and config.augment.is_mirror_only and is_on_cpu):
        return None
    available_bytes = psutil.virtual_memory().available * MAX_MEMORY_FRACTION / local_rank_count
    return FeatureCache(
        model.image_encoder.backbone,
        config.model.crop,
        config.model.backbone.image_size,
        precision,
        dataset_root=reader.root,
        max_bytes=min(config.train.feature_cache_gb * 1e9, available_bytes),
        is_writable=False,
    )
