"""The `r2n2` source, with split files, high-resolution targets, backgrounds and occlusion."""

import io
import json
import re

import numpy as np
import pytest
import trimesh
import webdataset
import zarr
from PIL import Image
from support import build_asymmetric_mesh, compute_mask_iou, run_shard, write_r2n2

from cpg3d.formats.voxels import encode_binvox, read_binvox
from cpg3d.geometry.grids import compute_iou, find_bounding_box, pack_grids, unpack_grids
from cpg3d.geometry.mesh import Mesh
from cpg3d.geometry.voxelize import voxelize_mesh
from cpg3d.storage.reader import DatasetReader

MESH = build_asymmetric_mesh()
GRIDS = voxelize_mesh(Mesh.from_arrays(np.asarray(MESH.vertices), np.asarray(MESH.faces), (1, 1, 1)), [32, 128])
CHAIR_SYNSET = "03001627"
CAR_SYNSET = "02958343"


def test_real_chairs_round_trip_through_dataset_reader_webdataset_and_zarr(real, tmp_path):
    root = real / "samples/r2n2"
    output_directory = tmp_path / "data"
    run_shard("r2n2", root, "--out", output_directory)
    dataset = DatasetReader(output_directory)
    store = zarr.open_group(output_directory / "volumes.zarr", mode="r")
    tar_paths = [str(path) for path in sorted(output_directory.glob("shards/*.tar"))]
    samples = list(webdataset.WebDataset(tar_paths, shardshuffle=False))
    assert len(samples) == len(dataset.view_index) == 6 * 24
    for sample in samples:
        record = json.loads(sample["json"])
        shape_name = f"{CHAIR_SYNSET}/{record['id']}"
        expected_png = (root / f"ShapeNetRendering/{shape_name}/rendering/{record['view']:02d}.png").read_bytes()
        expected_grid = read_binvox(root / f"ShapeNetVox32/{shape_name}/model.binvox")
        assert sample["png"] == expected_png
        assert record["class"] == "chair"
        assert np.array_equal(np.unpackbits(store["grids/32"][record["shape"]], axis=-1), expected_grid)
        view_index = dataset.first_views[record["shape"]] + record["view"]
        assert np.array_equal(dataset.read_image(view_index), Image.open(io.BytesIO(expected_png)))
        assert np.array_equal(unpack_grids(dataset.get_grid_reader(32).read(np.array(record["shape"]))), expected_grid)


def test_real_grids_project_onto_their_masks(real, tmp_path):
    run_shard("r2n2", real / "samples/r2n2", "--out", tmp_path / "data", "--views", 3, "--no-priors")
    dataset = DatasetReader(tmp_path / "data")
    assert compute_mask_iou(dataset, 32) > 0.78
    assert compute_mask_iou(dataset, 32, lambda grid: grid[::-1]) < 0.65


def test_invalid_shapes_are_rejected_with_their_cause_and_valid_shapes_are_converted(tmp_path):
    root = tmp_path / "in #1 ü?"
    output_directory = tmp_path / "out #2?"

    def write_shape(shape_id, grid=GRIDS[32], **options):
        return write_r2n2(root, CHAIR_SYNSET, shape_id, grid, **options)

    write_shape("a.1 #ü")
    rendering_directory, _ = write_shape("b")
    (rendering_directory / "._00.png").write_text("invalid")
    (root / "ShapeNetVox32/.DS_Store").write_text("invalid")

    _, binvox_path = write_shape("truncated_grid")
    binvox_path.write_bytes(binvox_path.read_bytes()[:-10])
    _, binvox_path = write_shape("missing_grid")
    binvox_path.unlink()
    rendering_directory, _ = write_shape("missing_view")
    (rendering_directory / "00.png").unlink()
    rendering_directory, _ = write_shape("truncated_view")
    (rendering_directory / "01.png").write_bytes((rendering_directory / "01.png").read_bytes()[:100])
    write_shape("empty_grid", np.zeros((32, 32, 32), bool))
    write_shape("small_views", size=110)
    expected_patterns = {
        "truncated_grid": "model.binvox: the runs",
        "missing_grid": "model.binvox: No such file",
        "missing_view": "00.png: No such file",
        "truncated_view": "01.png: .*truncated",
        "empty_grid": "model.binvox: the grid is empty",
        "small_views": "views of 110 pixels",
    }

    run_shard("r2n2", root, "--out", output_directory)
    assert sorted(DatasetReader(output_directory).ids) == ["a.1 #ü", "b"]
    rejections = json.loads((output_directory / "rejects.json").read_text())
    causes = {rejection["id"]: rejection["cause"] for rejection in rejections}
    assert causes.keys() == expected_patterns.keys()
    for shape_id, pattern in expected_patterns.items():
        assert re.search(pattern, causes[shape_id])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_split_file_selects_shapes_splits_and_class_names(encoding, tmp_path):
    for shape_id in "abcd":
        write_r2n2(tmp_path, CHAIR_SYNSET, shape_id, GRIDS[32])
    taxonomy = {
        "taxonomy_id": CHAIR_SYNSET,
        "taxonomy_name": "siège",
        "train": ["b"],
        "val": ["c"],
        "test": ["a", "missing"],
    }
    split_path = tmp_path / "split.json"
    split_path.write_text(json.dumps([taxonomy], indent=1, ensure_ascii=False), encoding, newline="\r\n")
    run_shard("r2n2", tmp_path, "--split", split_path, "--out", tmp_path / "out", "--no-priors")
    dataset = DatasetReader(tmp_path / "out")
    assert dataset.ids == ["b", "c", "a"]
    assert dataset.splits.tolist() == ["train", "val", "test"]
    assert dataset.manifest.classes == ["siège"]
    assert dataset.manifest.rejected == {"test": 1}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ([{"taxonomy_id": CHAIR_SYNSET, "train": ["a"], "test": ["a"]}], "both train and test"),
        ([{"taxonomy_id": CHAIR_SYNSET, "train": ["../a"]}], "not a relative path inside"),
        ([{"taxonomy_id": CHAIR_SYNSET, "train": ["a"], "Test": ["b"]}], "Test"),
        ({"train": ["a"]}, "valid list"),
    ],
)
def test_an_invalid_split_file_is_rejected(content, message, tmp_path):
    write_r2n2(tmp_path, CHAIR_SYNSET, "a", GRIDS[32])
    (tmp_path / "split.json").write_text(json.dumps(content))
    with pytest.raises(SystemExit, match=rf"split\.json: .*{message}"):
        run_shard("r2n2", tmp_path, "--split", tmp_path / "split.json", "--out", tmp_path / "out")
    assert not list(tmp_path.glob("out*"))


def test_targets_are_never_upsampled(tmp_path):
    write_r2n2(tmp_path, CHAIR_SYNSET, "a", GRIDS[32])
    with pytest.raises(SystemExit, match="never upsampled"):
        run_shard("r2n2", tmp_path, "--out", tmp_path / "out", "--resolutions", 64)


def write_high_resolution_file(root, file_name, faces_minus_z):
    """Write the shape `a` as a mesh, or as a 128^3 binvox file aligned with the corner of its grid."""
    path = root / CHAIR_SYNSET / "a" / file_name
    path.parent.mkdir(parents=True)
    if path.suffix == ".obj":
        x, y, z = MESH.vertices.T
        vertices = np.stack([z, y, -x] if faces_minus_z else [x, y, z], axis=1)
        trimesh.Trimesh(vertices, MESH.faces).export(path)
    else:
        grid = GRIDS[128].transpose(2, 1, 0)[:, :, ::-1] if faces_minus_z else GRIDS[128]
        shifts = [-extent.start for extent in find_bounding_box(grid)]
        path.write_bytes(encode_binvox(np.roll(grid, shifts, axis=(0, 1, 2))))


@pytest.mark.parametrize(
    "file_name", ["model.obj", "models/model_normalized.obj", "model.binvox", "models/model_normalized.solid.binvox"]
)
def test_finer_reads_both_shapenetcore_versions_and_rejects_misaligned_axes(file_name, tmp_path):
    is_version_2 = "normalized" in file_name
    write_r2n2(tmp_path, CHAIR_SYNSET, "a", GRIDS[32])
    write_high_resolution_file(tmp_path / "aligned", file_name, faces_minus_z=is_version_2)
    write_high_resolution_file(tmp_path / "misaligned", file_name, faces_minus_z=not is_version_2)
    run_shard("r2n2", tmp_path, "--finer", tmp_path / "aligned", "--out", tmp_path / "out", "--no-priors")
    dataset = DatasetReader(tmp_path / "out")
    assert dataset.manifest.resolutions == [32, 64, 128]
    assert compute_iou(dataset.get_grid_reader(128).read(np.array(0)), pack_grids(GRIDS[128])) == 1
    with pytest.raises(SystemExit, match="other axes"):
        run_shard("r2n2", tmp_path, "--finer", tmp_path / "misaligned", "--out", tmp_path / "out2")


def test_selected_classes_are_composited_on_backgrounds(tmp_path):
    write_r2n2(tmp_path, CHAIR_SYNSET, "a", GRIDS[32])
    write_r2n2(tmp_path, CAR_SYNSET, "b", GRIDS[32])
    background_directory = tmp_path / "backgrounds"
    background_directory.mkdir()
    Image.new("RGB", (640, 480), (0, 200, 0)).save(background_directory / "room.PNG")
    (background_directory / "corrupt.jpg").write_text("invalid")
    options = ("--classes", "chair", "--backgrounds", background_directory)
    run_shard("r2n2", tmp_path, *options, "--out", tmp_path / "out", "--no-priors")
    dataset = DatasetReader(tmp_path / "out")
    assert dataset.ids == ["a"]
    image = dataset.read_image(0)
    assert image[0, 0].tolist() == [0, 200, 0, 255], "the background"
    assert image[50, 40].tolist() == [200, 0, 50, 255], "the object"
    assert dataset.manifest.object_fill == pytest.approx(80 / 137)


def test_occluders_cover_the_requested_fraction_in_a_subset_of_views(tmp_path):
    write_r2n2(tmp_path, CHAIR_SYNSET, "a", GRIDS[32], views=20)
    run_shard("r2n2", tmp_path, "--out", tmp_path / "clean", "--no-priors")
    run_shard("r2n2", tmp_path, "--occlusion", 0.3, "--altered", 0.5, "--out", tmp_path / "occluded", "--no-priors")
    clean_images = DatasetReader(tmp_path / "clean").read_images(np.arange(20))
    occluded_images = DatasetReader(tmp_path / "occluded").read_images(np.arange(20))
    object_masks = clean_images[..., 3] > 0
    occluded_masks = (clean_images != occluded_images).any(axis=-1) & object_masks
    fractions = occluded_masks.sum(axis=(1, 2)) / object_masks.sum(axis=(1, 2))
    assert 4 < np.count_nonzero(fractions) < 16
    assert fractions[fractions > 0] == pytest.approx(0.3, abs=0.01)
