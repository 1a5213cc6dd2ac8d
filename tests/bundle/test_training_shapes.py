"""What a bundle records of its training data: the shapes for the leak check, their terms, and no benchmark's test."""

import json
import shutil

import numpy as np
import pytest
from support import flip_byte, run_command, run_shard, train_in_process, write_r2n2

import cpg3d
from cpg3d.bundle.data_terms import SHAPENET_TERMS, get_data_terms
from cpg3d.bundle.format import RETRIEVER_FILE, TRAINING_SHAPES_FILE, load_record
from cpg3d.geometry.grids import unpack_grids
from cpg3d.preparation.bank_building import build_bank_item
from cpg3d.retrieval.retriever import read_retriever, save_retriever
from cpg3d.storage.manifest import SourceRecord
from cpg3d.storage.reader import DatasetReader
from cpg3d.training.bank_changes import describe_bank_changes
from cpg3d.training.retriever_export import export_retriever, find_benchmark_items
from cpg3d.training.training_shapes_export import export_training_shapes

SHAPENET_ID = "0123456789abcdef0123456789abcdef"


@pytest.fixture(scope="module")
def recorded_run(data, tmp_path_factory):
    directory = tmp_path_factory.mktemp("recorded") / "run"
    train_in_process(data, directory, "train.max_steps=1", "train.trackers=[]")
    return directory


@pytest.fixture
def run(recorded_run, tmp_path):
    return shutil.copytree(recorded_run, tmp_path / "run")


@pytest.fixture(scope="module")
def other_data(data, tmp_path_factory):
    """Its test split has the mirror image of the first training shape of `data`, and a new shape."""
    root = tmp_path_factory.mktemp("other")
    grids = unpack_grids(DatasetReader(data).get_grid_reader(32).read(np.arange(3)))
    write_r2n2(root, "x", "copy", grids[0][..., ::-1])
    write_r2n2(root, "x", "new", ~grids[1])
    write_r2n2(root, "x", SHAPENET_ID, ~grids[2])
    (root / "split.json").write_text(
        json.dumps([{"taxonomy_id": "x", "train": [SHAPENET_ID], "test": ["copy", "new"]}])
    )
    run_shard("r2n2", root, "--split", root / "split.json", "--out", root / "data", "--no-priors", "--workers", 1)
    return root / "data"


def test_a_shape_that_is_removed_from_the_bank_is_still_reported(run, data, other_data):
    duplicate_ids = cpg3d.evaluate(run, other_data, baselines=False)["in_bank"]["copy"]
    run_command("bank", "remove", run, *duplicate_ids)
    result = cpg3d.evaluate(run, other_data, baselines=False)
    assert result["in_bank"] == {}
    assert result["trained_on"] == {"copy": duplicate_ids}
    assert result["not_trained_on"]["samples"] == 2
    assert result["leak_check"] == {"shapes": len(DatasetReader(data).get_split_shapes("train")), "is_complete": True}


def test_without_its_record_a_bundle_is_checked_against_its_bank_and_says_so(run, other_data, capsys):
    (run / "model" / TRAINING_SHAPES_FILE).unlink()
    run_command("evaluate", run, "--data", other_data, "--no-baselines")
    output = capsys.readouterr().out
    assert "1 of the shapes are among the model's training shapes" in output
    assert "does not record every shape that it was trained on" in output


def test_shapes_and_terms_are_inherited_through_a_chain_of_runs(run, data, other_data, tmp_path):
    export_training_shapes(run / "model", DatasetReader(other_data), (), init_from=None, has_trained_model=True)
    overrides = ["train.trackers=[]", "model.priors=0"]
    train_in_process(data, tmp_path / "next", f"train.init_from={run}", "train.max_steps=1", *overrides)
    shutil.rmtree(run)
    train_in_process(data, tmp_path / "next", "train.max_steps=2", *overrides)
    result = cpg3d.evaluate(tmp_path / "next", other_data, split="train", baselines=False)
    assert result["trained_on"] == {SHAPENET_ID: [SHAPENET_ID]}
    assert result["not_trained_on"] is None
    assert load_record(tmp_path / "next").data_terms == [SHAPENET_TERMS]


def test_a_damaged_record_is_rebuilt(run, data):
    path = run / "model" / TRAINING_SHAPES_FILE
    original_content = path.read_bytes()
    flip_byte(path, 5000)
    train_in_process(data, run, "train.max_steps=1", "train.trackers=[]")
    assert path.read_bytes() == original_content


def test_terms_are_those_of_the_recipe_and_of_shapenet(data, other_data):
    dataset = DatasetReader(data)
    assert get_data_terms(dataset) == []
    dataset.sources = [dataset.sources[0].model_copy(update={"licence": "CC BY 4.0"})]
    assert get_data_terms(dataset) == ["CC BY 4.0"]
    assert get_data_terms(DatasetReader(other_data)) == [SHAPENET_TERMS]


def test_only_the_held_out_shapes_of_a_catalogue_may_be_in_a_bundle(data):
    dataset = DatasetReader(data)
    dataset.sources = [
        SourceRecord(name="catalogue", kind="meshes", split="hash of the id"),
        SourceRecord(name="benchmark", kind="meshes", split="split.json"),
        SourceRecord(name="shapenet", kind="voxels", split="hash of the id"),
    ]
    shapes = [0, *dataset.get_split_shapes("test")[:3]]
    dataset.shape_sources[shapes] = [1, 0, 1, 2]
    dataset.ids[shapes[-1]] = SHAPENET_ID
    assert find_benchmark_items([build_bank_item(dataset, shape) for shape in shapes], dataset) == {2, 3}


def test_omitting_a_test_shape_from_the_export_is_not_a_change_of_the_bank(data, tmp_path):
    dataset = DatasetReader(data)
    settings, weights, bank = read_retriever(dataset.fetch_retriever("v1"))
    bank.items[0] = build_bank_item(dataset, dataset.get_split_shapes("test")[0])
    source_path = tmp_path / "source.safetensors"
    save_retriever(source_path, settings, weights, bank)
    dataset.fetch_retriever = lambda _: source_path
    dataset.manifest.priors["v1"].settings["match"] = True
    dataset.sources = [SourceRecord(name="benchmark", kind="meshes", split="split.json")]

    export_retriever(tmp_path, dataset, "v1", 32, init_from=None)

    assert read_retriever(tmp_path / RETRIEVER_FILE)[2].items == bank.items[1:]
    assert describe_bank_changes(tmp_path / RETRIEVER_FILE, source_path, dataset) is None
