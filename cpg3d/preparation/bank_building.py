"""Building a retriever's bank of a dataset's shapes, from the cached features of their views."""

import numpy as np
import torch
from torch import Tensor

from cpg3d.config.schema import PRIOR_RESOLUTION
from cpg3d.preparation.features import ViewFeatures
from cpg3d.preparation.index_training import calibrate_index, fit_index
from cpg3d.preparation.retriever_training import find_nearest_images
from cpg3d.retrieval.bank import Bank, BankItem
from cpg3d.retrieval.retriever import Retriever
from cpg3d.storage.reader import DatasetReader

MAX_EXACT_SEARCH_SHAPES = 32_000
"""A larger bank gets an index."""
INDEX_QUERY_COUNT = 1024
"""The maximum number of the dataset's images on which an index is fitted and calibrated."""


def build_bank_item(dataset: DatasetReader, shape: int) -> BankItem:
    fields = {"id": dataset.ids[shape], "category": dataset.get_category(shape), "split": str(dataset.splits[shape])}
    return BankItem.model_validate(fields | dataset.get_mesh_origin(shape))


def fill_bank(retriever: Retriever, features: ViewFeatures, shapes: np.ndarray) -> None:
    """Set the retriever's bank to the dataset's sorted `shapes`, with an index if they are many."""
    items = [build_bank_item(features.dataset, shape) for shape in shapes]
    rows = _compute_rows(retriever, features, shapes)
    if len(shapes) <= MAX_EXACT_SEARCH_SHAPES:
        retriever.set_bank(Bank.from_rows(items, rows))
        return
    queries = _sample_queries(retriever, features)
    rows = retriever.add_shape_embeddings(rows)
    retriever.index = fit_index(retriever.get_embedding_parts(rows), queries, retriever.settings.seed)
    retriever.set_bank(Bank.from_rows(items, rows))
    calibrate_index(retriever.index, queries)


def _compute_rows(retriever: Retriever, features: ViewFeatures, shapes: np.ndarray) -> dict[str, Tensor]:
    """Return the rows `grids`, and `views` and `prototypes` if the retriever uses them."""
    dataset = features.dataset
    rows = {"grids": torch.from_numpy(dataset.get_grid_reader(PRIOR_RESOLUTION).read(shapes))}
    start = 0
    for shard_shapes, shard_features in features.iter_features(shapes):
        image_features = torch.from_numpy(shard_features).to(retriever.extractor.device)
        shard_rows = {}
        if retriever.head.pose:
            nearest_images = torch.from_numpy(find_nearest_images(dataset, shard_shapes))
            shard_rows["views"] = retriever.head.embed_views(image_features[:, None])[nearest_images].flatten(1)
        if retriever.whitened_embedding:
            shape_features = image_features.split((2 * dataset.view_counts[shard_shapes]).tolist())
            prototypes = list(map(retriever.whitened_embedding.compute_prototype, shape_features))
            shard_rows["prototypes"] = torch.stack(prototypes)
        # The rows are preallocated, because concatenation would double the peak memory of a large bank.
        for key, values in shard_rows.items():
            if key not in rows:
                rows[key] = values.new_empty(len(shapes), values.shape[1])
            rows[key][start : start + len(shard_shapes)] = values
        start += len(shard_shapes)
    return rows


def _sample_queries(retriever: Retriever, features: ViewFeatures) -> Tensor:
    """Return the (B, D) queries of random images of the dataset."""
    rng = np.random.default_rng(retriever.settings.seed)
    shapes = np.unique(rng.choice(len(features.dataset.ids), INDEX_QUERY_COUNT))
    sampled_features = []
    for shard_shapes, shard_features in features.iter_features(shapes):
        sampled_features.append(shard_features[rng.choice(len(shard_features), len(shard_shapes), replace=False)])
    return retriever.compute_queries(torch.from_numpy(np.concatenate(sampled_features)).to(retriever.extractor.device))
