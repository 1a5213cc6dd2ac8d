"""`cpg3d evaluate --photos`."""

import json
import shutil

import numpy as np
import pytest
import trimesh
from support import run_command

from cpg3d import load
from cpg3d.convert.sources.synthetic import FURNITURE_GENERATORS
from cpg3d.geometry.camera import GLTF_ROTATION, look_at
from cpg3d.geometry.mesh import Mesh
from cpg3d.geometry.voxelize import voxelize_mesh
from cpg3d.rendering.rasterizer import render_mesh

PHOTO_NAMES = {"cabinet": "cabinet1.png", "sofa": "sofa1/front.png", "bed": "bed/bed1/side.png"}
"""One photo for each naming convention, by class."""
BROWN = (0.5, 0.3, 0.2)


@pytest.fixture
def targets(tmp_path):
    """Write `meshes` and `photos` directories under `tmp_path`. Return each photo's ground-truth grid, by path."""
    grids = {}
    for category, photo_name in PHOTO_NAMES.items():
        parts = FURNITURE_GENERATORS[category](np.random.default_rng(1), BROWN, BROWN)
        mesh = Mesh.from_parts(list(parts)).fit_to_unit_cube()
        mesh_path = tmp_path / f"meshes/{category}/{category}1.ply"
        photo_path = tmp_path / "photos" / photo_name
        mesh_path.parent.mkdir(parents=True)
        photo_path.parent.mkdir(parents=True, exist_ok=True)
        trimesh.Trimesh(mesh.vertices @ GLTF_ROTATION, mesh.faces).export(mesh_path)
        render_mesh(mesh, look_at(30, 25, 2.5), 300).save(photo_path)
        grids[str(photo_path)] = voxelize_mesh(mesh, [32])[32]
    return grids


def evaluate_photos(run, directory, *options):
    json_path = directory / "result.json"
    inputs = ["--photos", directory / "photos", "--meshes", directory / "meshes"]
    run_command("evaluate", run, *inputs, "--json", json_path, *options)
    return json.loads(json_path.read_text())


def get_photo_record(result, shape_id):
    (record,) = [record for record in result["photos"] if record["id"] == shape_id]
    return record


def test_scores_match_reconstruct_and_an_invalid_photo_scores_zero(trained, targets, tmp_path, capsys):
    (tmp_path / "photos/sofa1/invalid.jpg").write_text("junk")
    result = evaluate_photos(trained, tmp_path)
    assert "invalid.jpg scores 0: not an image" in capsys.readouterr().out

    model = load(trained)
    expected_ious = []
    for photo_path, target in targets.items():
        grid = model.reconstruct(photo_path).grid
        expected_ious.append((grid & target).sum() / (grid | target).sum())
    assert result["samples"] == 4
    assert result["subsets"]["failed"]["samples"] == 1
    assert result["iou"] == pytest.approx(sum(expected_ious) / 4, abs=0.01)
    with_wrong_axes = evaluate_photos(trained, tmp_path, "--up", "z", "--front", "x")
    assert result["iou"] > with_wrong_axes["iou"] + 0.05


def test_together_makes_one_sample_per_mesh_and_requires_enough_photos(trained, targets, tmp_path):
    (tmp_path / "photos/sofa1/extra.jpg").write_text("junk")
    result = evaluate_photos(trained, tmp_path, "--together", 1)
    assert result["samples"] == 3
    assert result["protocol"]["together"] == 1
    with pytest.raises(SystemExit, match="too few for --together 2"):
        evaluate_photos(trained, tmp_path, "--together", 2)


def test_target_in_the_bank_is_excluded_from_its_own_priors(trained, targets, tmp_path):
    before = get_photo_record(evaluate_photos(trained, tmp_path), "sofa1")
    bundle = shutil.copytree(trained / "model", tmp_path / "bundle")
    run_command("bank", "add", bundle, tmp_path / "meshes/sofa/sofa1.ply")
    after = get_photo_record(evaluate_photos(bundle, tmp_path), "sofa1")
    assert after["in_bank"] is True
    assert after["trained_on"] == before["trained_on"]
    assert after["iou"] == before["iou"]


@pytest.mark.parametrize("shape", ["network", "fitted"])
def test_the_shape_option_selects_the_scored_geometry(shape, trained, targets, tmp_path):
    result = evaluate_photos(trained, tmp_path, "--shape", shape)
    assert {photo["shape"] for photo in result["photos"]} == {shape}


def test_dataset_option_is_rejected(trained, targets, tmp_path, capsys):
    with pytest.raises(SystemExit):
        evaluate_photos(trained, tmp_path, "--views", 2)
    assert "--views does not go with --photos" in capsys.readouterr().err


def test_photo_without_a_mesh_is_rejected(trained, targets, tmp_path):
    shutil.copy(next(iter(targets)), tmp_path / "photos/unpaired.png")
    with pytest.raises(SystemExit, match=r"unpaired\.png: .* has no mesh"):
        evaluate_photos(trained, tmp_path)
