"""Reconstruction and evaluation from several photos of one object."""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from support import run_command, train_in_process

from cpg3d import evaluate, load
from cpg3d.config.schema import OCCUPANCY_THRESHOLD
from cpg3d.errors import UserError
from cpg3d.inference.silhouette_fit import fit_to_silhouettes
from cpg3d.inference.silhouettes import Silhouettes
from cpg3d.storage.reader import DatasetReader


@pytest.fixture
def views(data):
    """Two views of each of three shapes."""
    dataset = DatasetReader(data)
    return dataset.read_images(dataset.get_split_views("test")[:6])


@pytest.fixture(scope="module")
def projection_run(data, tmp_path_factory):
    """A briefly trained run whose model estimates cameras."""
    run = tmp_path_factory.mktemp("projection")
    train_in_process(data, run, "model.projection=true", "model.backbone.image_size=64", "train.max_steps=20")
    return run


def test_result_is_independent_of_photo_order(trained, views):
    model = load(trained)
    forward = model.reconstruct(views[:3], together=True)
    backward = model.reconstruct(views[2::-1], together=True)
    assert np.array_equal(forward.occupancy, backward.occupancy)
    assert [shape.id for shape in forward.nearest] == [shape.id for shape in backward.nearest]


def test_together_equals_single_photo_result_only_for_one_photo(trained, views):
    model = load(trained)
    single = model.reconstruct(views[0])
    np.testing.assert_allclose(model.reconstruct(views[:1], together=True).occupancy, single.occupancy, atol=1e-5)
    fused = model.reconstruct(views[:3], together=True)
    assert fused.nearest[0].score != single.nearest[0].score
    assert np.abs(fused.occupancy - single.occupancy).max() > 0.01
    with pytest.raises(UserError, match="from 1 to 32 photos"):
        model.reconstruct([], together=True)


def test_command_groups_named_files_and_each_directory_and_skips_invalid_photos(trained, views, tmp_path):
    names = ["in/oak/1.png", "in/oak/2.png", "in/deep/elm/1.png", "in/loose.png", "b.png", "a.png"]
    for name, view in zip(names, views, strict=True):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(view).save(tmp_path / name)
    (tmp_path / "in/oak/invalid.png").write_text("not an image")
    inputs = [tmp_path / "b.png", tmp_path / "in", tmp_path / "a.png"]
    output_directory = tmp_path / "out"
    json_path = tmp_path / "records.json"
    options = ["--together", "--out", output_directory, "--format", "npy", "--json", json_path]

    with pytest.raises(SystemExit, match="1 of 7 images failed"):
        run_command("reconstruct", trained, *inputs, *options)

    photo_counts = {record["files"][0]: len(record["photos"]) for record in json.loads(json_path.read_text())}
    expected_counts = {"a": 2, "oak": 2, "deep/elm": 1, "in": 1}
    assert photo_counts == {f"{output_directory}/{name}.npy": count for name, count in expected_counts.items()}
    expected_grid = load(trained).reconstruct(views[:2], together=True).grid
    assert np.array_equal(np.load(output_directory / "oak.npy"), expected_grid)


def test_evaluation_makes_one_prediction_per_shape_from_its_first_views(trained, data):
    first_view = evaluate(trained, data, baselines=False, views=1)
    one_together = evaluate(trained, data, baselines=False, together=1)
    two_together = evaluate(trained, data, baselines=False, together=2)
    assert one_together["iou"] == first_view["iou"] < two_together["iou"]
    assert two_together["samples"] == first_view["samples"]
    with pytest.raises(UserError, match="2 views, too few"):
        evaluate(trained, data, together=3)


def test_each_photo_gets_its_own_refined_camera_in_any_order(projection_run, views):
    model = load(projection_run)
    permutation = [2, 0, 1]
    result = model.reconstruct(views[:3], together=True, match=False)
    permuted = model.reconstruct(views[permutation], together=True, match=False)
    assert np.array_equal(result.occupancy, permuted.occupancy)
    assert [result.cameras[index] for index in permutation] == permuted.cameras
    assert len(set(result.cameras)) == 3
    assert result.camera != model.reconstruct(views[0]).camera


def test_evaluation_of_several_views_refines_poses_and_fits_silhouettes(projection_run, data, tmp_path):
    options = ["--together", 2, "--classes", "table", "--no-baselines", "--save-predictions", tmp_path / "grids"]
    run_command("evaluate", projection_run, "--data", data, *options, "--json", tmp_path / "result.json")
    in_bank = json.loads((tmp_path / "result.json").read_text())["in_bank"]
    path = min(path for path in tmp_path.glob("grids/*/*.npy") if path.parent.name not in in_bank)

    dataset = DatasetReader(data)
    first_view_index = dataset.first_views[dataset.ids.index(path.parent.name)]
    views = dataset.read_images(first_view_index + np.arange(2))
    predictor = load(projection_run).predictor
    predictor.drop_held_out_shapes()
    features = predictor.encode_views(torch.from_numpy(views))
    prior_indices = predictor.retrieve_shapes(features, top_k=5).indices
    photos = [predictor.preprocessor.preprocess_dataset_view(view, segment=True) for view in views]
    silhouettes = Silhouettes.from_photos(photos, predictor.config.crop)

    def predict_grid(refine_poses, fit_silhouettes):
        output = predictor.predict(features, prior_indices, silhouettes=silhouettes if refine_poses else None)
        occupancy = output.occupancy.mean(dim=0)
        if fit_silhouettes:
            occupancy = fit_to_silhouettes(occupancy, output.poses, silhouettes)
        return occupancy.cpu().numpy() > OCCUPANCY_THRESHOLD

    evaluated_grid = np.load(path)
    assert np.array_equal(evaluated_grid, predict_grid(refine_poses=True, fit_silhouettes=True))
    assert not np.array_equal(evaluated_grid, predict_grid(refine_poses=False, fit_silhouettes=True))
    assert not np.array_equal(evaluated_grid, predict_grid(refine_poses=True, fit_silhouettes=False))
