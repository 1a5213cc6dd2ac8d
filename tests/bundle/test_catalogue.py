"""The bank as a catalogue: matching photos, and adding and removing shapes."""

import json
import shutil
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pytest
import torch
import trimesh
from support import build_asymmetric_mesh, read_directory, run_command, run_shard, train_in_process

from cpg3d import evaluate, load
from cpg3d.convert.sources.synthetic import FURNITURE_GENERATORS
from cpg3d.formats.meshes import MeshFiles, read_mesh
from cpg3d.geometry.camera import GLTF_ROTATION, look_at
from cpg3d.geometry.mesh import Mesh
from cpg3d.geometry.voxelize import voxelize_mesh
from cpg3d.rendering.rasterizer import render_mesh
from cpg3d.runtime.files import LOCK_FILE
from cpg3d.storage.reader import DatasetReader

CONVERSION_OPTIONS = "--style", "r2n2", "--views", 4, "--resolutions", 32, 64, "--workers", 1
MESH_COUNT = 48


class PhotoSample(NamedTuple):
    mesh_path: Path
    photo: Any
    grid: np.ndarray
    """The mesh at 64^3."""


def write_mesh(path, category, seed):
    rng = np.random.default_rng(seed)
    colours = [tuple(colour) for colour in rng.uniform(0.1, 0.9, (2, 3))]
    mesh = Mesh.from_parts(list(FURNITURE_GENERATORS[category](rng, *colours)))
    path.parent.mkdir(parents=True, exist_ok=True)
    trimesh.Trimesh(mesh.vertices @ GLTF_ROTATION, mesh.faces, face_colors=mesh.colours, process=False).export(path)
    return path


def render_sample(mesh_path, azimuth=50):
    """Render an RGBA photo from a camera that no template has."""
    mesh = read_mesh(MeshFiles(mesh_path, mesh_path.parent), GLTF_ROTATION).fit_to_unit_cube()
    photo = render_mesh(mesh, look_at(azimuth, 28, 2.6), 300)
    return PhotoSample(mesh_path, photo, voxelize_mesh(mesh, [64])[64])


def list_bank(run, capsys):
    """Return the records of `bank list --json`, by id."""
    capsys.readouterr()
    run_command("bank", "list", run, "--json")
    return {record["id"]: record for record in json.loads(capsys.readouterr().out)}


@pytest.fixture(scope="module")
def catalogue(tmp_path_factory):
    """A directory with meshes, their dataset, and a run at 64^3. Read only."""
    directory = tmp_path_factory.mktemp("catalogue")
    for index, category in enumerate(list(FURNITURE_GENERATORS) * 6):
        write_mesh(directory / f"meshes/{category}/{category}{index}.ply", category, seed=index)
    retriever_options = "--retriever-size", 98, "--retriever-steps", 40
    run_shard("meshes", directory / "meshes", "--out", directory / "data", *CONVERSION_OPTIONS, *retriever_options)
    overrides = "model.resolution=64", "model.prior_vote=0.3", "model.projection=true", "train.batch_size=8"
    train_in_process(directory / "data", directory / "run", *overrides, "train.max_steps=12")
    return directory


@pytest.fixture
def bundle(catalogue, tmp_path):
    directory = shutil.copytree(catalogue / "run/model", tmp_path / "bundle")
    # Editing creates this file, and tests compare the directory before and after.
    (directory / LOCK_FILE).touch()
    return directory


def test_a_photo_of_a_shape_in_the_bank_gives_that_shape(catalogue):
    model = load(catalogue / "run")
    samples = [render_sample(path) for path in sorted(catalogue.glob("meshes/*/*"))[::3]]
    results = model.reconstruct([sample.photo for sample in samples], nearest=7)
    pairs = list(zip(samples, results, strict=True))
    assert np.mean([result.nearest[0].id == sample.mesh_path.stem for sample, result in pairs]) >= 0.75
    matched_pairs = [(sample, result) for sample, result in pairs if result.match == sample.mesh_path.stem]
    assert len(matched_pairs) >= 4
    for sample, result in matched_pairs:
        best = result.nearest[0]
        scores = [shape.score for shape in result.nearest]
        assert np.array_equal(result.grid, sample.grid)
        assert best.source == f"{best.category}/{sample.mesh_path.name}"
        assert best.size == pytest.approx(trimesh.load_mesh(sample.mesh_path).extents, rel=1e-4)
        assert len(scores) == 7
        assert scores == sorted(scores, reverse=True)

    sample, matched_result = matched_pairs[0]
    unmatched_result = model.reconstruct(sample.photo, match=False)
    assert unmatched_result.match is None
    assert unmatched_result.nearest[0].id == matched_result.match
    assert (unmatched_result.grid & sample.grid).sum() / (unmatched_result.grid | sample.grid).sum() < 0.8


def test_an_unknown_shape_and_noise_match_nothing(catalogue, tmp_path, monkeypatch):
    # Without resemblance, which cannot reach the threshold, a score is the matcher's probability.
    monkeypatch.setattr("cpg3d.inference.match_verification.MAX_UNMATCHED_SCORE", 0)
    model = load(catalogue / "run")
    build_asymmetric_mesh().export(tmp_path / "unknown.stl")
    noise = np.random.default_rng(0).integers(256, size=(200, 200, 3), dtype=np.uint8)
    for result in (
        model.reconstruct(render_sample(tmp_path / "unknown.stl").photo),
        model.reconstruct(noise, noise[..., 0]),
    ):
        assert result.match is None
        assert result.nearest[0].score < 0.2


def test_an_added_mesh_is_matched_even_beside_a_copy_until_it_is_removed(bundle, tmp_path):
    mesh_path = tmp_path / "odd.stl"
    photo_path = tmp_path / "photo.png"
    build_asymmetric_mesh().export(mesh_path)
    sample = render_sample(mesh_path, azimuth=37.5)
    sample.photo.save(photo_path)
    original_weights = (bundle / "model.safetensors").read_bytes()

    def reconstruct_photo():
        options = "--out", tmp_path / "out", "--format", "npy", "--json", tmp_path / "result.json", "--nearest", 3
        run_command("reconstruct", bundle, photo_path, *options)
        return json.loads((tmp_path / "result.json").read_text())[0]

    run_command("bank", "add", bundle, mesh_path)
    record = reconstruct_photo()
    assert record["photos"] == [str(photo_path)]
    assert record["files"] == [str(tmp_path / "out/photo.npy")]
    assert record["match"] == "odd"
    assert [shape["source"] for shape in record["nearest"]] == ["odd.stl"]
    assert record["camera"].keys() == {"azimuth", "elevation", "roll", "distance"}
    assert load(bundle).reconstruct(sample.photo, nearest=3).record().items() <= record.items()
    assert np.array_equal(np.load(tmp_path / "out/photo.npy"), sample.grid)

    run_command("bank", "add", bundle, shutil.copy(mesh_path, tmp_path / "copy.stl"))
    assert reconstruct_photo()["match"] in ("odd", "copy")
    run_command("bank", "remove", bundle, "odd", "added/copy")
    assert reconstruct_photo()["match"] is None
    assert (bundle / "model.safetensors").read_bytes() == original_weights


def test_without_a_split_file_the_bank_has_every_split_but_scores_use_only_train(catalogue, bundle, capsys):
    dataset = DatasetReader(catalogue / "data")
    bank_splits = {shape_id: record["split"] for shape_id, record in list_bank(bundle, capsys).items()}
    assert bank_splits == dict(zip(dataset.ids, dataset.splits, strict=True))
    original_result = evaluate(bundle, dataset.root, views=1)
    assert original_result["bank"]["shapes"] == len(dataset.get_split_shapes("train"))
    assert original_result["in_bank"] == {}

    held_out_ids = [shape_id for shape_id, split in bank_splits.items() if split != "train"]
    run_command("bank", "remove", bundle, *held_out_ids)
    assert evaluate(bundle, dataset.root, views=1) == original_result
    run_command("bank", "remove", bundle, dataset.ids[0])
    changed_result = evaluate(bundle, dataset.root, views=1, baselines=False)
    assert changed_result["bank"]["fingerprint"] != original_result["bank"]["fingerprint"]


@pytest.mark.slow
def test_with_a_split_file_the_bank_is_the_train_split_at_the_resolution_of_the_model(catalogue, tmp_path, capsys):
    meshes = catalogue / "meshes"
    split = []
    for category in FURNITURE_GENERATORS:
        ids = sorted(path.stem for path in (meshes / category).iterdir())
        split.append({"taxonomy_id": category, "train": ids[:3], "val": [], "test": ids[3:4]})
    split_path = tmp_path / "split.json"
    split_path.write_text(json.dumps(split))
    data = tmp_path / "data"
    retriever_options = "--retriever", "pixels", "--retriever-steps", 2
    run_shard("meshes", meshes, "--split", split_path, "--out", data, *CONVERSION_OPTIONS, *retriever_options)

    fine_run = tmp_path / "fine"
    coarse_run = tmp_path / "coarse"
    overrides = "train.max_steps=1", "train.batch_size=2"
    train_in_process(data, fine_run, *overrides, "model.resolution=64")
    run_command("bank", "add", fine_run, write_mesh(tmp_path / "new.ply", "chair", seed=99))
    train_in_process(data, coarse_run, *overrides, f"train.init_from={fine_run}")

    train_ids = {shape_id for entry in split for shape_id in entry["train"]}
    for run, resolution in ((fine_run, 64), (coarse_run, 32)):
        records = list_bank(run, capsys)
        assert records.keys() == train_ids | {"new"}
        assert {record["resolution"] for record in records.values()} == {resolution}
    assert not any(load(coarse_run).predictor.retriever.bank.fine_grids)


@pytest.mark.slow
def test_unchanged_meshes_are_skipped_and_a_changed_one_needs_replace(catalogue, bundle, tmp_path, capsys):
    meshes = shutil.copytree(catalogue / "meshes", tmp_path / "meshes")
    original_files = read_directory(bundle)
    original_ids = list(list_bank(bundle, capsys))
    run_command("bank", "add", bundle, meshes)
    assert f"added 0, replaced 0, {MESH_COUNT} unchanged" in capsys.readouterr().out

    changed_path = write_mesh(min(meshes.glob("chair/*")), "chair", seed=99)
    write_mesh(meshes / "bed/new.ply", "bed", seed=99)
    with pytest.raises(SystemExit, match=rf"{changed_path.name}: the bank has another chair/.*--replace"):
        run_command("bank", "add", bundle, meshes)
    assert read_directory(bundle) == original_files

    run_command("bank", "add", bundle, meshes, "--replace")
    assert f"added 1, replaced 1, {MESH_COUNT - 1} unchanged" in capsys.readouterr().out
    assert list(list_bank(bundle, capsys)) == [*original_ids, "new"]
    old_bank = load(catalogue / "run").predictor.retriever.bank
    new_bank = load(bundle).predictor.retriever.bank
    changed_index = original_ids.index(changed_path.stem)
    assert np.array_equal(new_bank.get_grid(changed_index), render_sample(changed_path).grid)
    unchanged_indices = [index for index in range(MESH_COUNT) if index != changed_index]
    expected_tensors = old_bank.select_items(unchanged_indices).to_tensors()
    torch.testing.assert_close(new_bank.select_items(unchanged_indices).to_tensors(), expected_tensors, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("subcommand", "arguments", "message"),
    [
        ("add", ["good.stl", "bad.obj"], r"bad\.obj: it has no faces"),
        ("add", ["good.stl", "good.ply"], "good twice"),
        ("remove", ["chair/", "ghost"], "the bank has no ghost"),
        ("remove", [f"{category}/" for category in FURNITURE_GENERATORS], "would leave 0 shapes"),
    ],
)
def test_a_failed_command_leaves_the_bundle_unchanged(subcommand, arguments, message, bundle, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    build_asymmetric_mesh().export("good.stl")
    for name in ("bad.obj", "good.ply"):
        (tmp_path / name).write_text("v 0 0 0")
    original_files = read_directory(bundle)
    with pytest.raises(SystemExit, match=message):
        run_command("bank", subcommand, bundle, *arguments)
    assert read_directory(bundle) == original_files


def test_matching_is_scored_with_and_without_each_shape_and_leaves_the_bundle_unchanged(bundle, tmp_path):
    meshes = tmp_path / "meshes"
    photos = tmp_path / "photos"
    meshes.mkdir()
    (photos / "odd").mkdir(parents=True)
    build_asymmetric_mesh().export(meshes / "odd.stl")
    render_sample(meshes / "odd.stl", azimuth=37.5).photo.save(photos / "odd/a.png")
    (photos / "odd/bad.png").write_text("not an image")
    original_files = read_directory(bundle)

    result_path = tmp_path / "result.json"
    run_command("evaluate", bundle, "--photos", photos, "--meshes", meshes, "--matching", "--json", result_path)
    result = json.loads(result_path.read_text())
    assert result["first"] == result["matched_rightly"] == result["iou"] == 0.5
    assert result["matched_when_absent"] == 0
    assert result["iou_when_absent"] < 0.3
    assert result["bank"]["added"] == 1
    assert read_directory(bundle) == original_files
