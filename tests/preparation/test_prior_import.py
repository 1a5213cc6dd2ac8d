"""A user's own retriever: imported rankings, their leak checks, and their use in evaluation and inference."""

import json

import numpy as np
import pytest
from support import ROOT, read_directory, run_shard, train_in_process

import cpg3d
from cpg3d.errors import CPG3DWarning, UserError
from cpg3d.geometry.grids import compute_iou
from cpg3d.storage.reader import DatasetReader

CHAIR_PATH = ROOT / "docs/chair.png"
TOP_PRIOR = "top-1 retrieval"


def rank_by_true_iou(dataset):
    """Return each shape's line of a rankings file. A training shape lists itself first."""
    grids = dataset.get_grid_reader(32).read(np.arange(len(dataset.ids)))
    train_shapes = dataset.get_split_shapes("train")
    lines = []
    for shape_id, grid in zip(dataset.ids, grids, strict=True):
        order = np.argsort(-compute_iou(grid, grids[train_shapes]), kind="stable")
        lines.append({"id": shape_id, "priors": [dataset.ids[shape] for shape in train_shapes[order[:40]]]})
    return lines


def write_rankings(path, lines):
    path.write_text("".join(json.dumps(line) + "\r\n" for line in lines), encoding="utf-8-sig")
    return path


@pytest.fixture(scope="module")
def oracle_lines(data):
    return rank_by_true_iou(DatasetReader(data))


def test_imported_priors_are_trained_on_and_evaluated_with(own_data, oracle_lines, tmp_path):
    run_shard("priors", own_data, "--rankings", write_rankings(tmp_path / "oracle.jsonl", oracle_lines))
    dataset = DatasetReader(own_data)
    prior_indices = dataset.read_prior_indices("v2")
    grids = dataset.get_grid_reader(32)
    assert (dataset.splits[prior_indices] == "train").all()
    assert compute_iou(grids.read(prior_indices[:, 0]), grids.read(dataset.view_shapes)[:, None]).max() < 0.95
    assert (prior_indices[:, 0] == prior_indices[:, 1]).all()

    run = tmp_path / "run"
    train_in_process(own_data, run, "train.batch_size=4", "train.max_steps=1")
    options = {"views": 1, "classes": ["chair"]}
    imported = cpg3d.evaluate(run, own_data, **options)
    assert imported["retriever"] == "oracle.jsonl"
    assert not imported["in_bank"]
    assert imported["baselines"][TOP_PRIOR]["iou"] == pytest.approx(imported["baselines"]["Oracle NN"]["iou"])
    with pytest.warns(CPG3DWarning, match="trained on priors from oracle.jsonl"):
        built_in = cpg3d.evaluate(run, own_data, priors="v1", **options)
    assert built_in["baselines"][TOP_PRIOR]["iou"] < imported["baselines"][TOP_PRIOR]["iou"]


def test_leaks_and_invalid_lines_are_rejected_and_change_nothing(own_data, oracle_lines, tmp_path):
    dataset = DatasetReader(own_data)
    first, *others = oracle_lines
    fixed_ranking = dataset.ids[:40]
    overfitted_lines = [
        line if split == "train" else line | {"priors": fixed_ranking}
        for line, split in zip(oracle_lines, dataset.splits, strict=True)
    ]
    expected_messages = {
        "line 1: the prior .* is held out": [first | {"priors": [*first["priors"], dataset.ids[-1]]}, *others],
        "line 1: .* has no unknown": [first | {"priors": ["unknown"]}, *others],
        "line 1: .* list 10 or more": [first | {"priors": first["priors"][:10]}, *others],
        "line 1: .* no view 2": [first | {"view": 2}, *others],
        "line 1: unknown key prior; the nearest is priors": [first | {"prior": []}, *others],
        "line 2: a view of .* is ranked twice": [first, first | {"view": 1}, *others],
        "1 views have no ranking, such as view 1 of": [first | {"view": 0}, *others],
        "would learn to copy": overfitted_lines,
    }
    original_files = read_directory(own_data)
    for message, lines in expected_messages.items():
        with pytest.raises(UserError, match=message):
            cpg3d.add_priors(own_data, write_rankings(tmp_path / "rankings.jsonl", lines))
    assert read_directory(own_data) == original_files
    assert cpg3d.add_priors(own_data, tmp_path / "rankings.jsonl", allow_overfit=True) == "v2"


def test_a_function_ranks_each_view_and_mirror_image(own_data):
    dataset = DatasetReader(own_data)

    def compute_offset(image):
        return int(image[:, : len(image) // 2, 3].sum()) % 100

    def rank_by_left_half(images):
        return [dataset.ids[compute_offset(image) :][:30] for image in images]

    assert cpg3d.add_priors(own_data, rank_by_left_half) == "v2"
    prior_indices = DatasetReader(own_data).read_prior_indices("v2")
    view = dataset.get_split_views("train")[-1]
    image = dataset.read_image(view)
    assert prior_indices[view, :, 0].tolist() == [compute_offset(image), compute_offset(image[:, ::-1])]


def test_a_function_supplies_the_priors_of_photos_and_scores(trained, data):
    dataset = DatasetReader(data)
    names = [f"{dataset.get_category(shape)}/{dataset.ids[shape]}" for shape in range(20)]

    def rank_fixed(images):
        return [names] * len(images)

    result = cpg3d.load(trained, retriever=rank_fixed).reconstruct(CHAIR_PATH, match=False)
    assert [prior.id for prior in result.priors] == dataset.ids[:5]
    assert not np.array_equal(result.occupancy, cpg3d.load(trained).reconstruct(CHAIR_PATH, match=False).occupancy)

    scores = cpg3d.evaluate(trained, data, retriever=rank_fixed, views=1, classes=["chair"])
    chairs = np.flatnonzero((dataset.splits == "test") & dataset.get_class_mask(["chair"]))
    grids = dataset.get_grid_reader(32)
    expected_iou = compute_iou(grids.read(chairs), grids.read(np.array(0))).mean()
    assert scores["baselines"][TOP_PRIOR]["iou"] == pytest.approx(expected_iou)

    expected_messages = {"ranked 2 usable shapes": [names[:2]] * 2, "1 rankings for 2 images": [names], "a list": "ab"}
    for message, rankings in expected_messages.items():
        with pytest.raises(UserError, match=message):
            cpg3d.load(trained, retriever=lambda images, rankings=rankings: rankings).reconstruct(CHAIR_PATH)
