"""`shard voxels`: layouts, resolutions, invalid files, and the views that are rendered from grids."""

import json

import numpy as np
import pytest
from support import compute_mask_iou, run_shard

from cpg3d.config.convert import ConvertConfig
from cpg3d.convert.sources.voxels import detect_resolutions, list_entries
from cpg3d.errors import CPG3DWarning, UserError
from cpg3d.formats.voxels import encode_binvox
from cpg3d.geometry.grids import unpack_grids, upsample_nearest
from cpg3d.storage.reader import DatasetReader


def build_chair(seat_height=14):
    """Return a 32^3 chair that faces +x, with legs of one voxel and an arm on one side."""
    grid = np.zeros((32, 32, 32), bool)
    grid[6:26, seat_height : seat_height + 2, 6:26] = True
    grid[6:8, seat_height:, 6:26] = True
    grid[6:26, seat_height : seat_height + 8, 6:8] = True
    grid[6:26:19, :seat_height, 6:26:19] = True
    return grid


def write_grid(path, grid):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".npy":
        np.save(path, grid)
    else:
        path.write_bytes(encode_binvox(grid))


def convert_grids(root, *options, output_name="out"):
    output_directory = root.parent / output_name
    run_shard("voxels", root, "--out", output_directory, "--no-priors", "--workers", 1, "--no-check-axes", *options)
    return DatasetReader(output_directory)


def read_grid(dataset, shape_id, resolution=32):
    return unpack_grids(dataset.get_grid_reader(resolution).read(np.array(list(dataset.ids).index(shape_id))))


def list_grids(root, **settings):
    return list_entries(ConvertConfig(source="voxels", root=root, out=root / "out", views=1, **settings))


def test_each_layout_stores_its_grid_unchanged(tmp_path):
    names = {"a": "03001627/a/model.binvox", "b": "03001627/b.binvox", "c": "03001627/c.npy"}
    grids = {shape_id: build_chair(8 + 4 * index) for index, shape_id in enumerate(names)}
    for shape_id, name in names.items():
        write_grid(tmp_path / "in/ShapeNetVox32" / name, grids[shape_id])
    dataset = convert_grids(tmp_path / "in", "--views", 1)
    assert dataset.manifest.classes == ["chair"]
    for shape_id, grid in grids.items():
        np.testing.assert_array_equal(read_grid(dataset, shape_id), grid)


@pytest.mark.parametrize("class_directory", ["03001627", "chair"])
def test_split_file_finds_a_class_by_synset_id_or_name(class_directory, tmp_path):
    for shape_id in ("a", "unlisted"):
        write_grid(tmp_path / "in" / class_directory / shape_id / "model.binvox", build_chair())
    split_path = tmp_path / "split.json"
    split_path.write_text(json.dumps([{"taxonomy_id": "03001627", "train": ["missing"], "test": ["a"]}]))
    missing_entry, entry = list_grids(tmp_path / "in", split=split_path)
    assert (entry.id, entry.split) == ("a", "test")
    np.testing.assert_array_equal(entry.load().grids[32], build_chair())
    with pytest.raises(UserError, match="missing: no grid file"):
        missing_entry.load()


def test_axis_options_rotate_the_grid(tmp_path):
    # In the file, +z is up and +y is the front.
    write_grid(tmp_path / "chair/a.npy", build_chair().transpose(2, 0, 1))
    (entry,) = list_grids(tmp_path, up="z", front="y")
    np.testing.assert_array_equal(entry.load().grids[32], build_chair())


@pytest.mark.parametrize("style", ["photo", "r2n2"])
def test_views_align_with_the_grid(style, tmp_path):
    write_grid(tmp_path / "in/chair/a.npy", build_chair())
    dataset = convert_grids(tmp_path / "in", "--views", 7, "--style", style)
    iou = compute_mask_iou(dataset, 32)
    assert iou > 0.7
    assert compute_mask_iou(dataset, 32, lambda grid: grid[:, :, ::-1]) < iou - 0.03


def test_fine_grids_give_their_coarser_resolutions(tmp_path):
    fine_grid = upsample_nearest(build_chair(), 64)
    fine_grid[::2] = False
    write_grid(tmp_path / "in/chair/a.binvox", fine_grid)
    dataset = convert_grids(tmp_path / "in", "--views", 1)
    np.testing.assert_array_equal(read_grid(dataset, "a", 64), fine_grid)
    np.testing.assert_array_equal(read_grid(dataset, "a", 32), build_chair())


def test_mixed_resolutions_give_a_warning_or_a_rejection(tmp_path):
    write_grid(tmp_path / "chair/coarse.npy", build_chair())
    write_grid(tmp_path / "chair/fine.npy", upsample_nearest(build_chair(), 64))
    with pytest.warns(CPG3DWarning, match=r"coarse\.npy, are only 32\^3"):
        assert detect_resolutions(list_grids(tmp_path)) == (32,)
    coarse_entry, _ = list_grids(tmp_path, resolutions=(64,))
    with pytest.raises(UserError, match="never upsampled"):
        coarse_entry.load()


@pytest.mark.parametrize("occupied_value", [np.float32(1), np.uint8(255), np.int64(1)])
def test_binary_numbers_are_read_as_booleans(occupied_value, tmp_path):
    write_grid(tmp_path / "chair/a.npy", build_chair() * occupied_value)
    (entry,) = list_grids(tmp_path)
    np.testing.assert_array_equal(entry.load().grids[32], build_chair())


INVALID_FILES = {
    "empty.npy": (np.zeros((32, 32, 32), bool), "the grid is empty"),
    "non-cubic.npy": (np.ones((32, 32, 16), bool), r"shape is \(32, 32, 16\)"),
    "size.binvox": (np.ones((30, 30, 30), bool), r"shape is \(30, 30, 30\)"),
    "probabilities.npy": (build_chair() * 0.9, "not binary"),
    "nan.npy": (np.where(build_chair(), np.nan, 0), "not binary"),
    "strings.npy": (np.full((32, 32, 32), "a"), "dtype"),
    "pickled.npy": (build_chair().astype(object), "not a complete .npy array"),
    "zero bytes.npy": (b"", "not a complete .npy array"),
    "truncated.binvox": (encode_binvox(build_chair())[:-10], "do not sum"),
}


@pytest.mark.parametrize("name", INVALID_FILES)
def test_invalid_grid_is_rejected_with_its_cause(name, tmp_path):
    content, expected_cause = INVALID_FILES[name]
    if isinstance(content, bytes):
        (tmp_path / name).write_bytes(content)
    else:
        write_grid(tmp_path / name, content)
    (entry,) = list_grids(tmp_path)
    with pytest.raises(UserError, match=f"{name}: .*{expected_cause}"):
        entry.load()


def test_other_files_are_counted_alone_and_beside_grids(tmp_path):
    for name in ("a.obj", "b.npz"):
        (tmp_path / name).touch()
    with pytest.raises(UserError, match=r"no voxel grids found\n.*1 meshes.*\n.*1 array files"):
        list_grids(tmp_path)
    write_grid(tmp_path / "chair/a.npy", build_chair())
    (tmp_path / "b.npz").unlink()
    with pytest.warns(CPG3DWarning, match="`shard meshes` converts them"):
        assert len(list_grids(tmp_path)) == 1


def test_small_shape_in_a_corner_gives_a_warning_and_a_complete_view(tmp_path):
    grid = np.zeros((32, 32, 32), bool)
    grid[:4, :4, :4] = True
    write_grid(tmp_path / "box/a.npy", grid)
    with pytest.warns(CPG3DWarning, match="not centred"):
        (entry,) = list_grids(tmp_path)
    (view,) = entry.load().views
    corners = np.argwhere(grid) / 32 - 0.5
    assert (corners @ view.camera[2, :3] + view.camera[2, 3] > 0).all()
    assert 0.7 < view.object_fill < 0.95


def test_single_views_vary_in_colour_and_scene(tmp_path):
    shape_count = 18
    for index in range(shape_count):
        write_grid(tmp_path / f"in/chair/{index}.npy", build_chair())
    images = convert_grids(tmp_path / "in", "--views", 1).read_images(np.arange(shape_count))
    is_scene = (images[..., 3] == 255).all(axis=(1, 2))
    assert shape_count / 2 < is_scene.sum() < shape_count
    cut_out_colours = [image[image[..., 3] == 255, :3].mean(axis=0) for image in images[~is_scene]]
    assert np.ptp(cut_out_colours, axis=0).max() > 40


@pytest.mark.parametrize("seed", [0, 1])
def test_a_small_train_split_has_a_cut_out_for_the_segmenter(seed, tmp_path):
    write_grid(tmp_path / "in/chair/a.npy", build_chair())
    split_path = tmp_path / "split.json"
    split_path.write_text(json.dumps([{"taxonomy_id": "chair", "train": ["a"]}]))
    dataset = convert_grids(tmp_path / "in", "--views", 1, "--seed", seed, "--split", split_path)
    assert dataset.read_image(0)[..., 3].min() == 0


def test_scenes_do_not_depend_on_other_classes(tmp_path):
    images = []
    for variant, other_grid in enumerate([np.ones((32, 32, 32), bool), build_chair(24)]):
        root = tmp_path / str(variant) / "in"
        write_grid(root / "chair/a.npy", build_chair())
        write_grid(root / "other/b.npy", other_grid)
        split_path = root / "split.json"
        split_path.write_text(
            json.dumps([{"taxonomy_id": "chair", "train": ["a"]}, {"taxonomy_id": "other", "train": ["b"]}])
        )
        dataset = convert_grids(root, "--views", 8, "--split", split_path)
        images.append(dataset.read_images(dataset.get_shape_views(np.array([list(dataset.ids).index("a")]))))
    np.testing.assert_array_equal(*images)


def test_a_small_shape_far_from_the_centre_is_visible_in_r2n2_views(tmp_path):
    grid = np.zeros((32, 32, 32), bool)
    grid[14:18, :4, 14:18] = True
    write_grid(tmp_path / "grids/lamp/low.npy", grid)
    dataset = convert_grids(tmp_path / "grids", "--style", "r2n2", "--views", 4)
    assert dataset.read_images(np.arange(4))[..., 3].any(axis=(1, 2)).all()
