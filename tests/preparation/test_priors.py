import json

import numpy as np
import pytest
import torch
import zarr
from support import read_directory, run_shard, write_r2n2

from cpg3d.config.convert import RetrieverConfig
from cpg3d.geometry.grids import compute_iou, unpack_grids
from cpg3d.preparation import bank_building, features, folds, index_training, priors, ranking
from cpg3d.preparation.retriever_training import assign_images_to_bins, fit_head
from cpg3d.retrieval.embedding import FeatureExtractor
from cpg3d.retrieval.retriever import Retriever
from cpg3d.storage.reader import DatasetReader

FAST_RETRIEVER_OPTIONS = ("--retriever", "pixels", "--retriever-steps", 5)
OPTIONS_WITHOUT_MATCHER = (*FAST_RETRIEVER_OPTIONS, "--no-retriever-match")


def read_all_grids(dataset):
    return dataset.get_grid_reader(32).read(np.arange(len(dataset.ids)))


def write_duplicated_source(root, grids):
    """Write each grid three times: as it is, shifted under the same id, and nearly unchanged under another id."""
    ids = [str(index) for index in range(len(grids))]
    copy_ids = [f"{shape_id}-copy" for shape_id in ids]
    near_duplicates = grids.copy()
    near_duplicates[:, 0, 0, 0] = True
    classes = {"a": (ids, grids), "b": (ids, np.roll(grids, 1, axis=2)), "c": (copy_ids, near_duplicates)}
    for class_name, (class_ids, class_grids) in classes.items():
        for shape_id, grid in zip(class_ids, class_grids, strict=True):
            write_r2n2(root, class_name, shape_id, grid)
    split = [
        {"taxonomy_id": "a", "train": ids, "test": []},
        {"taxonomy_id": "b", "train": ids[:20], "test": ids[20:]},
        {"taxonomy_id": "c", "train": copy_ids[:20], "test": copy_ids[20:]},
    ]
    (root / "split.json").write_text(json.dumps(split))


def test_priors_are_training_shapes_other_than_the_query_and_its_near_duplicates(data, tmp_path):
    source_grids = unpack_grids(DatasetReader(data).get_grid_reader(32).read(np.arange(0, 200, 8)))
    write_duplicated_source(tmp_path, source_grids)
    output_directory = tmp_path / "out"
    run_shard("r2n2", tmp_path, "--split", tmp_path / "split.json", "--out", output_directory, *FAST_RETRIEVER_OPTIONS)

    dataset = DatasetReader(output_directory)
    prior_indices = dataset.read_prior_indices("v1")
    ids = np.array(dataset.ids)
    query_shapes = dataset.view_shapes[:, None, None]
    grids = read_all_grids(dataset)
    assert np.array_equal(prior_indices, zarr.open_group(output_directory / "volumes.zarr", mode="r")["priors/v1"][:])
    assert prior_indices.shape == (150, 2, 10)
    assert set(dataset.splits[prior_indices].ravel()) == {"train"}
    assert not (ids[prior_indices] == ids[query_shapes]).any()
    assert compute_iou(grids[prior_indices], grids[query_shapes]).max() < 0.95
    assert (np.diff(np.sort(prior_indices), axis=-1) > 0).all()
    retriever = Retriever.load(dataset.fetch_retriever("v1"))
    assert np.array_equal(retriever.grids, grids[dataset.get_split_shapes("train")])


def test_training_views_are_ranked_out_of_fold(own_data, monkeypatch):
    fitted_sets = []

    def record_fit(data, width, shapes, step_count, seed):
        fitted_sets.append(set(shapes.tolist()))
        return fit_head(data, width, shapes, step_count, seed)

    monkeypatch.setattr(priors, "fit_head", record_fit)
    files_before = read_directory(own_data)
    run_shard("priors", own_data, *OPTIONS_WITHOUT_MATCHER)

    dataset = DatasetReader(own_data)
    prior_indices = dataset.read_prior_indices("v2")
    *fold_sets, full_set = fitted_sets
    assert full_set == set(dataset.get_split_shapes("train").tolist())
    for view in dataset.get_split_views("train"):
        (other_folds,) = [shapes for shapes in fold_sets if dataset.view_shapes[view] not in shapes]
        assert set(prior_indices[view].ravel().tolist()) <= other_folds <= full_set
    files_after = read_directory(own_data)
    assert [str(path) for path in files_before if files_before[path] != files_after[path]] == ["manifest.json"]
    run_shard("verify", own_data)


def test_priors_exceed_random_iou_and_are_no_better_for_train_than_for_test(data):
    dataset = DatasetReader(data)
    grids = read_all_grids(dataset)
    best_priors = dataset.read_prior_indices("v1")[:, 0, 0]
    view_ious = compute_iou(grids[best_priors], grids[dataset.view_shapes])
    train_iou = view_ious[dataset.get_split_views("train")].mean()
    test_iou = view_ious[dataset.get_split_views("test")].mean()
    random_iou = compute_iou(grids[::8, None], grids[::7]).mean()
    assert test_iou > 1.5 * random_iou
    assert train_iou < test_iou + 0.06


def test_azimuth_bins_get_the_nearest_view_or_mirror_image():
    nearest_images = assign_images_to_bins(np.array([10.0, 100.0]))
    assert nearest_images[[0, 7, 17, 23]].tolist() == [0, 2, 3, 1]


def test_bank_has_no_view_embeddings_without_pose(tmp_path):
    options = ("--shapes", 40, "--views", 2, "--resolutions", 32, "--workers", 1, "--no-retriever-pose")
    run_shard("synthetic", "--out", tmp_path / "data", *options, *FAST_RETRIEVER_OPTIONS)
    retriever = Retriever.load(DatasetReader(tmp_path / "data").fetch_retriever("v1"))
    assert retriever.matcher
    assert "views" not in retriever.bank.rows


@pytest.mark.slow
def test_tasks_partition_feature_shards_and_the_final_job_computes_only_missing_ones(own_data, monkeypatch):
    run_shard("priors", own_data, *OPTIONS_WITHOUT_MATCHER)
    monkeypatch.setattr(features, "VIEWS_PER_SHARD", 150)
    run_shard("priors", own_data, *OPTIONS_WITHOUT_MATCHER, "--task", "0/3")
    dataset = DatasetReader(own_data)
    extractor = FeatureExtractor(RetrieverConfig(backbone="pixels"), pretrained=False)
    view_features = features.ViewFeatures(dataset, extractor)
    view_features.write_shards([torch.device("cpu")] * 3, task_index=1, task_count=3)
    assert [path.exists() for path in view_features.shard_paths[:3]] == [True, True, False]
    assert list(dataset.manifest.priors) == ["v1", "v2"]

    batch_sizes = []
    encode_mixed_precision = FeatureExtractor.encode_mixed_precision

    def record_batch(self, rgba, mirrored=None):
        # Only feature extraction passes `mirrored`.
        if mirrored is not None:
            batch_sizes.append(len(rgba))
        return encode_mixed_precision(self, rgba, mirrored)

    monkeypatch.setattr(FeatureExtractor, "encode_mixed_precision", record_batch)
    run_shard("priors", own_data, *OPTIONS_WITHOUT_MATCHER)
    missing_view_count = sum(np.diff(view_features.shard_offsets)[2::3])
    assert sum(batch_sizes) == 2 * missing_view_count
    dataset = DatasetReader(own_data)
    assert (dataset.read_prior_indices("v2") == dataset.read_prior_indices("v3")).mean() > 0.99
    assert not list(own_data.glob(".features*"))


def test_task_index_out_of_range_is_refused(own_data):
    with pytest.raises(SystemExit, match="I must be less than N"):
        run_shard("priors", own_data, "--task", "3/3")


@pytest.mark.slow
def test_large_dataset_is_fitted_on_a_sample_and_searched_through_an_index(own_data, monkeypatch):
    monkeypatch.setattr(folds, "MAX_FITTED_SHAPES", 60)
    monkeypatch.setattr(bank_building, "MAX_EXACT_SEARCH_SHAPES", 60)
    monkeypatch.setattr(ranking, "MAX_CANDIDATES", 2000)
    monkeypatch.setattr(index_training, "MIN_CELL_SIZE", 4)
    monkeypatch.setattr(index_training, "MIN_SCORED_SHAPES", 1)
    run_shard("priors", own_data, "--retriever", "pixels", "--retriever-steps", 30, "--no-retriever-match")

    dataset = DatasetReader(own_data)
    retriever = Retriever.load(dataset.fetch_retriever("v2"))
    train_shapes = dataset.get_split_shapes("train")
    test_views = dataset.get_split_views("test")
    sampled_shapes, shape_folds = folds.assign_folds(dataset, train_shapes, retriever.settings)
    assert 50 < len(sampled_shapes) <= 60 < len(train_shapes) == len(retriever.grids)
    prior_indices = dataset.read_prior_indices("v2")
    grids = read_all_grids(dataset)
    assert compute_iou(grids[prior_indices], grids[dataset.view_shapes[:, None, None]]).max() < 0.95
    first_fold_views = dataset.get_shape_views(sampled_shapes[shape_folds == 0])
    assert np.isin(prior_indices[first_fold_views], sampled_shapes[shape_folds != 0]).all()
    assert not np.isin(prior_indices[test_views], sampled_shapes).all()

    queries = retriever.compute_queries(retriever.extractor(torch.from_numpy(dataset.read_images(test_views))))
    embeddings = torch.cat(retriever.index.embedding_parts, dim=1).float()
    _, indices = retriever.search_bank(queries, 5)
    exact_indices = (queries @ embeddings.T).topk(5).indices
    recall = (indices[:, None] == exact_indices[..., None]).any(dim=2).float().mean()
    assert retriever.index.probes < len(retriever.index.centroids)
    assert recall > 0.95

    # Rows without cells, as `bank add` creates them, are assigned to the same cells again.
    rows = {key: tensor for key, tensor in retriever.bank.rows.items() if key not in ("shapes", "cells")}
    assert retriever.add_index_rows(rows)["cells"].equal(retriever.bank.rows["cells"])
    retriever.set_bank(retriever.bank.select_items(range(len(train_shapes))[::-1]))
    _, reversed_indices = retriever.search_bank(queries, 5)
    assert (len(train_shapes) - 1 - reversed_indices).equal(indices)


def test_missing_backbone_weights_leave_a_valid_dataset_and_name_the_next_command(tmp_path):
    options = ("--shapes", 30, "--views", 1, "--retriever", "test_resnet", "--retriever-weights", tmp_path)
    with pytest.raises(SystemExit, match=r"(?s)no such file.*python -m cpg3d.shard priors"):
        run_shard("synthetic", "--out", tmp_path / "out", "--resolutions", 32, *options)
    assert DatasetReader(tmp_path / "out").manifest.priors == {}
