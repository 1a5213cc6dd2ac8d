import numpy as np
import torch

from cpg3d.geometry.camera import to_pose_vectors
from cpg3d.retrieval.embedding import AZIMUTH_BINS, SHAPE_EMBEDDING_DIM
from cpg3d.retrieval.retriever import Retriever
from cpg3d.storage.reader import DatasetReader


def load_test_features(data):
    """Return the dataset, its retriever, its test views and their features."""
    dataset = DatasetReader(data)
    retriever = Retriever.load(dataset.fetch_retriever("v1"))
    views = dataset.get_split_views("test")
    features = retriever.extractor(torch.from_numpy(dataset.read_images(views)))
    return dataset, retriever, views, features


def test_loaded_retriever_reproduces_stored_priors(data):
    dataset, retriever, views, features = load_test_features(data)
    shapes = dataset.view_shapes[views]
    shape_ids = [dataset.ids[shape] for shape in shapes]
    excluded = retriever.find_duplicates(shape_ids, dataset.get_grid_reader(32).read(shapes))
    _, indices = retriever.rank_bank(features, 1, excluded)
    expected_indices = dataset.read_prior_indices("v1")[views, 0, 0]
    assert (indices.numpy()[:, 0] == expected_indices).mean() > 0.95


def test_head_estimates_azimuth_up_to_quarter_turns(data):
    dataset, retriever, views, features = load_test_features(data)
    azimuth_bins = retriever.head.embed_images(features).azimuth_logits.argmax(dim=1).numpy()
    errors = np.radians(15 * azimuth_bins) - to_pose_vectors(dataset.cameras[views])[:, 0]
    assert np.cos(4 * errors).mean() > 0.3


def test_score_averages_grid_similarity_and_view_similarity_at_estimated_azimuth(data):
    _, retriever, _, features = load_test_features(data)
    embedding = retriever.head.embed_images(features)
    scores, indices = retriever.rank_bank(features, 1)
    best_shapes = indices[:, 0]

    bank_views = retriever.bank.rows["views"].float().unflatten(1, (AZIMUTH_BINS, -1))[best_shapes]
    view_cosines = (bank_views * embedding.view_embedding[:, None]).sum(dim=2)
    view_scores = (view_cosines * embedding.azimuth_logits.softmax(dim=1)).sum(dim=1)
    grid_scores = (retriever.embeddings[best_shapes, :SHAPE_EMBEDDING_DIM] * embedding.shape_embedding).sum(dim=1)
    torch.testing.assert_close(scores[:, 0], (view_scores + grid_scores) / 2)
