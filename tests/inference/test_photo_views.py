"""Photos of known meshes as training views, and the estimation of their cameras."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image
from support import build_asymmetric_mesh, project_silhouette, read_losses, run_shard, train_in_process

import cpg3d
from cpg3d.errors import UserError
from cpg3d.formats.meshes import MeshFiles, read_mesh
from cpg3d.geometry.camera import GLTF_ROTATION, look_at
from cpg3d.geometry.grids import unpack_grids
from cpg3d.rendering.rasterizer import render_mesh
from cpg3d.storage.reader import DatasetReader

AZIMUTHS = (20, 130, 250)


@pytest.fixture(scope="module")
def posing_run(three_class_data, tmp_path_factory):
    """Its pose head is nearly untrained, so the cameras depend on the silhouettes."""
    run = tmp_path_factory.mktemp("posing") / "run"
    overrides = "model.projection=true", "train.batch_size=4", "train.max_steps=1", "optim.lr=1e-9"
    train_in_process(three_class_data, run, *overrides)
    return run


@pytest.fixture
def inputs(tmp_path):
    """A directory with `meshes`, and with `photos` of one of them."""
    (tmp_path / "meshes/odd/train").mkdir(parents=True)
    (tmp_path / "photos/train/shown").mkdir(parents=True)
    path = tmp_path / "meshes/odd/train/shown.stl"
    build_asymmetric_mesh().export(path)
    (tmp_path / "meshes/odd/test").mkdir()
    build_asymmetric_mesh().apply_scale([1, 2, 1]).export(tmp_path / "meshes/odd/test/other.stl")
    mesh = read_mesh(MeshFiles(path, tmp_path), GLTF_ROTATION).fit_to_unit_cube()
    for index, azimuth in enumerate(AZIMUTHS):
        render_mesh(mesh, look_at(azimuth, 27, 2.4), 300).save(tmp_path / f"photos/train/shown/{index}.png")
    return tmp_path


def convert_with_photos(inputs, run, **options):
    options |= {"views": 5, "resolutions": [32], "priors": False, "workers": 1, "check_axes": False}
    photo_options = {"photos": inputs / "photos", "photo_model": run}
    return DatasetReader(
        cpg3d.convert_dataset("meshes", inputs / "meshes", out=inputs / "data", **options | photo_options)
    )


def test_photos_become_half_of_their_meshs_views_with_cameras_that_fit(inputs, posing_run):
    (inputs / "photos/train/shown/broken.png").write_bytes(b"not an image")
    dataset = convert_with_photos(inputs, posing_run)
    assert dataset.view_counts.tolist() == [6, 5]
    assert dataset.tags[:6] == [["photo"]] * 3 + [[]] * 3
    grid = unpack_grids(dataset.get_grid_reader(32).read(np.array(0)))
    for view in range(len(AZIMUTHS)):
        mask = dataset.read_image(view)[..., 3] > 127
        silhouette = project_silhouette(grid, dataset.cameras[view], len(mask))
        assert (mask & silhouette).sum() / (mask | silhouette).sum() > 0.65
    (rejection,) = json.loads((dataset.root / "rejects.json").read_text())
    assert "broken.png" in rejection["cause"]


def test_a_photo_of_another_object_is_rejected(inputs, posing_run):
    ring = np.zeros((200, 200, 4), np.uint8)
    ring[20:180, 20:180] = 255
    ring[30:170, 30:170] = 0
    for path in inputs.glob("photos/train/shown/*"):
        Image.fromarray(ring).save(path)
    with pytest.raises(UserError, match=r"no photo can be used.*0\.png: the mesh's silhouette has an IoU of only"):
        convert_with_photos(inputs, posing_run)
    assert not (inputs / "data").exists()


def test_added_photos_are_trained_on_by_a_fine_tuning_run(inputs, posing_run, three_class_data):
    data = shutil.copytree(three_class_data, inputs / "extended")
    options = "--photos", inputs / "photos", "--photo-model", posing_run, "--no-check-axes", "--views", 2
    run_shard("add", data, inputs / "meshes", *options, "--workers", 1)
    dataset = DatasetReader(data)
    assert dataset.has_cameras
    assert sum("photo" in tags for tags in dataset.tags) == len(AZIMUTHS)
    overrides = "model.projection=true", "train.batch_size=22", "train.max_steps=1", f"train.init_from={posing_run}"
    train_in_process(data, inputs / "tuned", *overrides)
    assert np.isfinite(read_losses(inputs / "tuned")).all()
