"""The `pix3d` source."""

import csv
import json

import numpy as np
import pytest
import scipy.io
import trimesh
from PIL import Image
from support import run_command, run_shard

from cpg3d.geometry.camera import ALL_ROTATIONS, rotate_grid
from cpg3d.geometry.grids import max_pool_grid, unpack_grids, upsample_nearest
from cpg3d.storage.reader import DatasetReader

GRID = upsample_nearest(np.random.default_rng(0).random((8, 8, 8)) < 0.3, 128)
SENSOR_WIDTH_MM = 32


def test_real_pix3d_grids_face_forward_and_project_onto_their_masks(real, tmp_path):
    root = real / "samples/pix3d"
    run_shard("pix3d", root, "--out", tmp_path / "out")
    dataset = DatasetReader(tmp_path / "out")
    assert dataset.tags == [["clear"], ["truncated", "occluded"], ["slightly occluded"]]
    annotation = json.loads((root / "pix3d.json").read_text())[0]
    mask = np.asarray(Image.open(root / annotation["mask"]).convert("L").reduce(4)) > 127
    max_extent = trimesh.load_mesh(root / annotation["model"]).extents.max()
    focal_length_pixels = annotation["focal_length"] / SENSOR_WIDTH_MM * mask.shape[1]

    def compute_silhouette_iou(grid):
        x, y, z = ((np.argwhere(grid) + 0.5) / 128 - 0.5).T * max_extent
        # Pix3D's models face -z. In its camera frame, x points left and y points up.
        camera_points = np.stack([z, y, -x], axis=1) @ np.array(annotation["rot_mat"]).T + annotation["trans_mat"]
        camera_x, camera_y, depth = camera_points.T
        rows = mask.shape[0] / 2 - camera_y / depth * focal_length_pixels
        columns = mask.shape[1] / 2 - camera_x / depth * focal_length_pixels
        point_counts, _, _ = np.histogram2d(rows, columns, mask.shape, [[0, size] for size in mask.shape])
        silhouette = point_counts > 0
        return (silhouette & mask).sum() / (silhouette | mask).sum()

    grid = unpack_grids(dataset.get_grid_reader(128).read(np.array(0)))
    iou = compute_silhouette_iou(grid)
    assert iou > 0.85
    assert iou >= max(compute_silhouette_iou(rotate_grid(grid, rotation)) for rotation in ALL_ROTATIONS)
    x, y, _ = np.nonzero(grid)
    assert x[y == y.max()].max() < 20, "the bed's headboard must be at the back"


@pytest.fixture
def pix3d_data(tmp_path):
    """A dataset converted from two voxel files and four annotations, of which one names a corrupt image."""
    root = tmp_path / "pix3d"
    (root / "model/chair/A").mkdir(parents=True)
    for name in ("voxel", "voxel_2"):
        scipy.io.savemat(root / f"model/chair/A/{name}.mat", {"voxel": GRID.transpose(2, 0, 1).astype(np.uint8)})
    photo = Image.new("RGB", (120, 80), (0, 0, 200))
    photo.paste((200, 0, 0), (10, 20, 90, 60))
    photo.save(root / "a.tiff")
    photo.convert("L").save(root / "grey.jpeg", exif=b"Exif\0\0II*\0\xff\xff")
    (root / "corrupt.jpg").write_text("invalid")
    mask = Image.new("L", (60, 40))
    mask.paste(255, (5, 10, 45, 30))
    mask.save(root / "mask.png")
    defaults = {
        "category": "chair",
        "mask": "mask.png",
        "img_size": [120, 80],
        "bbox": [10, 20, 90, 60],
        "voxel": "model/chair/A/voxel.mat",
        "truncated": False,
        "occluded": False,
        "slightly_occluded": False,
    }
    annotations = [
        defaults | {"img": "a.tiff"},
        defaults | {"img": "corrupt.jpg"},
        defaults | {"img": "grey.jpeg", "occluded": True},
        defaults | {"img": "a.tiff", "voxel": "model/chair/A/voxel_2.mat"},
    ]
    (root / "pix3d.json").write_text(json.dumps(annotations))
    run_shard("pix3d", root, "--out", tmp_path / "out")
    return tmp_path / "out"


def test_pix3d_views_are_square_crops_with_masks_and_tags(pix3d_data):
    dataset = DatasetReader(pix3d_data)
    assert dataset.ids == ["A", "A/voxel_2"]
    assert dataset.manifest.rejected == {"test": 1}
    assert dataset.tags == [["clear", "clear chairs"], ["occluded"], ["clear", "clear chairs"]]
    image = dataset.read_image(0)
    assert image[10, 112].tolist() == [0, 0, 200, 0], "the background above the object"
    assert image[112, 8].tolist() == [200, 0, 0, 255], "the object's left edge"
    assert image[112, 215].tolist() == [200, 0, 0, 255], "the object's right edge"
    assert np.array_equal(unpack_grids(dataset.get_grid_reader(32).read(np.array(0))), max_pool_grid(GRID, 32))


def test_evaluation_on_pix3d_reports_subsets_and_rejected_photos(pix3d_data, trained, tmp_path, capsys):
    json_path = tmp_path / "result.json"
    latex_path = tmp_path / "result.tex"
    html_path = tmp_path / "result.html"
    csv_path = tmp_path / "result.csv"
    output_options = ("--json", json_path, "--latex", latex_path, "--report", html_path, "--csv", csv_path)
    run_command("evaluate", trained, "--data", pix3d_data, *output_options)
    result = json.loads(json_path.read_text())
    sample_counts = {tag: scores["samples"] for tag, scores in result["subsets"].items()}
    assert sample_counts == {"clear": 2, "clear chairs": 2, "occluded": 1}
    assert result["rejected_shapes"] == 1
    for text in (capsys.readouterr().out, latex_path.read_text(), html_path.read_text()):
        assert "This split is incomplete" in text
    assert all(row["split_rejects"] == "1" for row in csv.DictReader(csv_path.read_text().splitlines()))

    run_command("evaluate", trained, "--data", pix3d_data, "--masked", "--json", tmp_path / "masked.json")
    assert json.loads((tmp_path / "masked.json").read_text())["iou"] != result["iou"]
