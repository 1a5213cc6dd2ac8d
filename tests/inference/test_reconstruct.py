"""The `reconstruct` command's files, and batching in the Python API."""

import json
import shutil
import signal

import numpy as np
import pytest
import trimesh
from PIL import Image
from support import ROOT, build_asymmetric_mesh, flip_byte, read_directory, run_command

import cpg3d
from cpg3d.inference import output_files
from cpg3d.runtime.files import write_atomic
from cpg3d.storage.reader import DatasetReader

CHAIR_PATH = ROOT / "docs/chair.png"


@pytest.fixture
def bundle_copy(trained, tmp_path):
    return shutil.copytree(trained / "model", tmp_path / "bundle")


def test_a_moved_bundle_writes_a_mesh_and_a_preview_after_an_invalid_image(bundle_copy, tmp_path, capsys):
    output_directory = tmp_path / "out"
    invalid_image = tmp_path / "bad.jpg"
    invalid_image.write_text("invalid")
    with pytest.raises(SystemExit, match="1 of 2 images failed"):
        run_command("reconstruct", bundle_copy, invalid_image, CHAIR_PATH, "--out", output_directory)
    captured = capsys.readouterr()
    assert "bad.jpg: not an image" in captured.err
    assert f"{CHAIR_PATH} -> {output_directory / 'chair.glb'}" in captured.out
    assert sorted(path.name for path in output_directory.iterdir()) == ["chair.glb", "chair.preview.png"]
    assert trimesh.load_mesh(output_directory / "chair.glb").volume > 0


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_job_has_a_record_for_each_mesh(signal_number, trained, tmp_path, monkeypatch):
    def write_and_interrupt(path, content):
        write_atomic(path, content)
        if path.name == "b.glb":
            signal.raise_signal(signal_number)

    monkeypatch.setattr(output_files, "write_atomic", write_and_interrupt)
    images = [shutil.copy(CHAIR_PATH, tmp_path / f"{name}.png") for name in "abc"]
    records_path = tmp_path / "records.json"
    with pytest.raises(SystemExit) as exit_info:
        run_command("reconstruct", trained, *images, "--out", tmp_path, "--json", records_path)
    assert exit_info.value.code == 128 + signal_number
    expected = [str(tmp_path / "a.glb"), str(tmp_path / "b.glb")]
    assert sorted(map(str, tmp_path.glob("*.glb"))) == expected
    assert [path for record in json.loads(records_path.read_text()) for path in record["files"]] == expected


def test_an_invalid_size_is_rejected_before_the_model_is_loaded(tmp_path):
    with pytest.raises(SystemExit, match="size must be from"):
        run_command("reconstruct", tmp_path, CHAIR_PATH, "--out", tmp_path / "out", "--size", "1e40")


def test_a_corrupt_bundle_is_rejected(bundle_copy, tmp_path):
    flip_byte(bundle_copy / "model.safetensors", 100_000)
    with pytest.raises(SystemExit, match=r"model\.safetensors is damaged"):
        run_command("reconstruct", bundle_copy, CHAIR_PATH, "--out", tmp_path / "out")


def test_images_with_the_same_name_get_distinct_files_and_previews_are_not_inputs(trained, tmp_path):
    for name in ("in/chair.png", "in/Chair.webp", "in/deep/chair.png", "other/chair.png", "in/.hidden.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.open(CHAIR_PATH).save(tmp_path / name)
    inputs = [tmp_path / "in", tmp_path / "other/chair.png", tmp_path / "in/chair.png"]
    output_directory = tmp_path / "in/out"
    options = ["--out", output_directory, "--format", "stl", "--format", "npy", "--size", 850]
    # The second run finds the first one's previews in its input directory.
    for _ in range(2):
        run_command("reconstruct", trained, *inputs, *options)

    mesh_names = sorted(str(path.relative_to(output_directory)) for path in output_directory.rglob("*.stl"))
    assert mesh_names == ["Chair.webp.stl", "chair.png-2.stl", "chair.png.stl", "deep/chair.stl"]
    assert len(list(output_directory.rglob("*.npy"))) == 4
    assert trimesh.load_mesh(output_directory / "deep/chair.stl").extents.max() == pytest.approx(850)
    preview_path = output_directory / "deep/chair.preview.png"
    with pytest.raises(SystemExit, match="a preview would replace it"):
        run_command("reconstruct", trained, CHAIR_PATH, preview_path, "--out", preview_path.parent)


def test_only_unmodified_results_are_replaced(trained, tmp_path):
    def reconstruct_in_directory(file_format, *options):
        run_command("reconstruct", trained, tmp_path, "--out", tmp_path, "--format", file_format, *options)

    shutil.copy(CHAIR_PATH, tmp_path)
    user_file = tmp_path / "chair.obj"
    user_file.write_text("user content")
    initial_contents = read_directory(tmp_path)
    with pytest.raises(SystemExit, match=r"chair\.obj exists"):
        reconstruct_in_directory("obj")
    with pytest.raises(SystemExit, match="--json takes the file to write"):
        reconstruct_in_directory("stl", "--json", tmp_path / "chair.png")
    assert read_directory(tmp_path) == initial_contents

    for file_format, size in (("stl", 1), ("ply", 2), ("stl", 3)):
        reconstruct_in_directory(file_format, "--size", size)
    assert trimesh.load_mesh(tmp_path / "chair.stl").extents.max() == pytest.approx(3)

    build_asymmetric_mesh().export(tmp_path / "chair.ply")
    for file_format in ("obj", "ply"):
        with pytest.raises(SystemExit, match=rf"chair\.{file_format} exists"):
            reconstruct_in_directory(file_format)
    assert user_file.read_text() == "user content"
    reconstruct_in_directory("obj", "--overwrite")
    assert trimesh.load_mesh(user_file).volume > 0


def test_a_result_is_independent_of_its_batch_and_mirrors_with_its_image(trained, data):
    dataset = DatasetReader(data)
    model = cpg3d.load(trained)
    images = dataset.read_images(dataset.get_split_views("test", 1)[:12])
    for image, batched in zip(images, model.reconstruct(images), strict=True):
        single = model.reconstruct(image)
        assert [prior.id for prior in batched.priors] == [prior.id for prior in single.priors]
        np.testing.assert_allclose(single.occupancy, batched.occupancy, atol=1e-5)
        original, mirrored = model.reconstruct([image, image[:, ::-1]], match=False)
        assert np.abs(mirrored.occupancy[..., ::-1] - original.occupancy).mean() < 1e-3
