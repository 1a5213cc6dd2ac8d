"""`cpg3d evaluate --predictions`, and the exported metrics."""

import json
import shutil

import numpy as np
import pytest
import torch
import trimesh
from scipy.spatial import KDTree
from support import run_command

import cpg3d
from cpg3d.config.schema import EvalConfig
from cpg3d.errors import UserError
from cpg3d.evaluation.metrics import CHAMFER_POINT_COUNT, compute_chamfer_distance, extract_surface
from cpg3d.experiments.comparison import compare_runs
from cpg3d.formats.voxels import encode_binvox
from cpg3d.geometry import surface
from cpg3d.geometry.camera import GLTF_ROTATION, build_axis_rotation, rotate_grid
from cpg3d.geometry.grids import unpack_grids
from cpg3d.storage.reader import DatasetReader

OPTIONS = {"views": 1, "classes": ["chair"], "baselines": False}


@pytest.fixture
def targets(data, tmp_path):
    """The grids of the test chairs, by their prediction's path without a suffix."""
    dataset = DatasetReader(data)
    shapes = np.flatnonzero((dataset.splits == "test") & dataset.get_class_mask(["chair"]))
    grids = unpack_grids(dataset.get_grid_reader(32).read(shapes))
    for shape in shapes:
        (tmp_path / dataset.ids[shape]).mkdir()
    return {tmp_path / dataset.ids[shape] / "0": grid for shape, grid in zip(shapes, grids, strict=True)}


def save_grids(targets, transform=np.asarray):
    for stem, grid in targets.items():
        np.save(stem, transform(grid))


@pytest.fixture(scope="module")
def saved(trained, data, tmp_path_factory):
    """The predictions of `trained`, with its result beside them."""
    directory = tmp_path_factory.mktemp("saved") / "ours"
    outputs = ["--save-predictions", directory, "--json", directory.with_suffix(".json")]
    run_command("evaluate", trained, "--data", data, "--views", 1, *outputs)
    return directory


def test_saved_predictions_get_the_scores_of_their_model(saved, data, tmp_path):
    report_path = tmp_path / "report.html"
    outputs = ["--json", tmp_path / "result.json", "--csv", tmp_path / "rows.csv", "--latex", tmp_path / "tables.tex"]
    run_command("evaluate", "--predictions", saved, "--data", data, "--views", 1, *outputs, "--report", report_path)
    assert 'data-role="prediction"' in report_path.read_text()
    result = json.loads((tmp_path / "result.json").read_text())
    expected = json.loads(saved.with_suffix(".json").read_text())
    for key in ("iou", "fscore", "chamfer", "chamfer_interval", "classes", "trained_on"):
        assert result[key] == expected[key]
    assert result["baselines"].keys() == {"mean shape", "class mean", "Oracle NN"}
    assert result["baselines"]["Oracle NN"]["iou"] == expected["baselines"]["Oracle NN"]["iou"]
    assert f"ours & {result['iou']:.3f}" in (tmp_path / "tables.tex").read_text()


def test_compare_pairs_predictions_with_a_run(saved, trained, data, tmp_path):
    empty = shutil.copytree(saved, tmp_path / "empty")
    for path in empty.glob("*/0.npy"):
        np.save(path, np.zeros((32, 32, 32), bool))
    (_, differences), _ = compare_runs([trained, saved, empty], data, EvalConfig(views=1, baselines=False))
    expected = json.loads(saved.with_suffix(".json").read_text())
    low, high = expected["iou_interval"]
    assert differences.rows[0][1:] == ["+0.000 (+0.000 to +0.000)"] * 3
    assert differences.rows[1][1] == f"-{expected['iou']:.3f} (-{high:.3f} to -{low:.3f})"
    with pytest.raises(SystemExit, match="compared only with --data"):
        run_command("compare", trained, saved)


@pytest.mark.parametrize(
    "transform",
    [lambda grid: np.where(grid, 0.41, 0.39), lambda grid: grid.astype(np.uint8), lambda grid: grid[None, None]],
)
def test_probabilities_integers_and_leading_axes_are_accepted(transform, targets, data, tmp_path):
    save_grids(targets, transform)
    assert cpg3d.evaluate_predictions(tmp_path, data, **OPTIONS)["iou"] == 1


def test_binvox_files_and_class_directories_are_accepted_and_extra_files_are_counted(targets, data, tmp_path):
    (tmp_path / "chair").mkdir()
    for stem, grid in targets.items():
        stem.with_suffix(".binvox").write_bytes(encode_binvox(grid))
        stem.parent.rename(tmp_path / "chair" / stem.parent.name)
    (tmp_path / "extra.npy").write_text("junk")
    result = cpg3d.evaluate_predictions(tmp_path, data, **OPTIONS)
    assert result["iou"] == 1
    assert result["predictions"]["ignored_files"] == 1


def test_meshes_are_fitted_to_the_grid(targets, data, tmp_path):
    for stem, grid in targets.items():
        mesh = surface.extract_surface(grid.astype(np.float32), 0.9)
        trimesh.Trimesh(500 * mesh.vertices @ GLTF_ROTATION + 7, mesh.faces).export(stem.with_suffix(".glb"))
    assert cpg3d.evaluate_predictions(tmp_path, data, **OPTIONS)["iou"] > 0.7


def test_rotated_predictions_are_rejected_with_their_axes(targets, data, tmp_path):
    save_grids(targets, lambda grid: rotate_grid(grid, build_axis_rotation("+z", "-y").T))
    with pytest.raises(UserError, match=r"--up=\+z --front=-y"):
        cpg3d.evaluate_predictions(tmp_path, data, **OPTIONS)
    assert cpg3d.evaluate_predictions(tmp_path, data, up="+z", front="-y", **OPTIONS)["iou"] == 1


@pytest.mark.parametrize(
    ("write_file", "message"),
    [
        (lambda path: path.unlink(), r"1 of \d+ samples have no grid or mesh"),
        (lambda path: path.with_suffix(".obj").touch(), "are predictions for the same view"),
        (lambda path: path.write_bytes(b""), r"0\.npy: "),
        (lambda path: path.write_bytes(path.read_bytes()[:200]), r"0\.npy: "),
        (lambda path: np.save(path, np.array([{}])), r"0\.npy: "),
        (lambda path: np.save(path, np.zeros((64, 64, 64))), r"0\.npy: the grid is 64\^3"),
        (lambda path: np.save(path, np.zeros((32, 32))), r"0\.npy: the array's shape is \(32, 32\)"),
        (lambda path: np.save(path, np.full((32, 32, 32), -3.0)), r"0\.npy: the values range from -3"),
        (lambda path: np.save(path, np.full((32, 32, 32), np.nan)), r"0\.npy: the values range from nan"),
    ],
)
def test_an_invalid_prediction_is_named(write_file, message, targets, data, tmp_path):
    save_grids(targets)
    write_file(list(targets)[-1].with_suffix(".npy"))
    with pytest.raises(UserError, match=message):
        cpg3d.evaluate_predictions(tmp_path, data, **OPTIONS)


def test_coarser_grids_are_upsampled_only_on_request(targets, data, tmp_path):
    save_grids(targets, lambda grid: np.where(grid[::2, ::2, ::2], 0.9, 0.1))
    with pytest.raises(UserError, match=r"the grid is 16\^3, but .* has only"):
        cpg3d.evaluate_predictions(tmp_path, data, **OPTIONS)
    assert 0.2 < cpg3d.evaluate_predictions(tmp_path, data, resolution=32, **OPTIONS)["iou"] < 1


def test_chamfer_distance_equals_that_of_a_k_d_tree(targets):
    surfaces = [extract_surface(grid) for grid in list(targets.values())[:2]]
    rng = np.random.default_rng(0)
    first, second = (grid_surface.sample_points(rng, CHAMFER_POINT_COUNT) for grid_surface in surfaces)
    expected = KDTree(first).query(second)[0].mean() + KDTree(second).query(first)[0].mean()
    assert compute_chamfer_distance(*surfaces, np.random.default_rng(0)) == pytest.approx(expected, rel=1e-4)


def test_the_exported_metrics_take_arrays_and_tensors():
    target = np.zeros((32, 32, 32), bool)
    target[8:24, 8:24, 8:24] = True
    shifted = torch.from_numpy(np.roll(target, 8, axis=0)) * 0.5
    assert cpg3d.compute_iou(shifted, target) == pytest.approx(1 / 3)
    assert cpg3d.compute_fscore(shifted, target) < cpg3d.compute_fscore(target, target) / 2
    assert cpg3d.compute_chamfer_distance(shifted, target) > 2 * cpg3d.compute_chamfer_distance(target, target)
    assert cpg3d.compute_chamfer_distance(0 * shifted, target) == pytest.approx(2 * 3**0.5)
    with pytest.raises(UserError, match=r"predicted is 16\^3, but target is 32\^3"):
        cpg3d.compute_iou(target[::2, ::2, ::2], target)
