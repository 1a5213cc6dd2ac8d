"""`--style photo`: varied cameras, and generated scenes around the object."""

import json

import numpy as np
from support import build_asymmetric_mesh, compute_mask_iou, read_directory, run_shard

from cpg3d.convert.compositing import SceneCompositor
from cpg3d.convert.staging import StagedShape
from cpg3d.geometry.camera import to_pose_vectors
from cpg3d.storage.reader import DatasetReader


def convert_meshes(directory, output_name, *options):
    """Convert the training meshes `a` and `b`, and the test mesh `held_out`."""
    input_directory = directory / "in"
    input_directory.mkdir(exist_ok=True)
    for index, name in enumerate(("a", "b", "held_out")):
        build_asymmetric_mesh().apply_scale([1, 1 + index / 2, 1]).export(input_directory / f"{name}.stl")
    split_path = directory / "split.json"
    split_path.write_text(json.dumps([{"taxonomy_id": "x", "train": ["a", "b"], "test": ["held_out"]}]))
    output_directory = directory / output_name
    run_shard("meshes", input_directory, "--split", split_path, "--out", output_directory, "--no-priors", *options)
    return DatasetReader(output_directory)


def test_views_have_scenes_and_varied_cameras_and_do_not_depend_on_workers(tmp_path):
    dataset = convert_meshes(tmp_path, "one_worker", "--workers", 1)
    is_opaque = (dataset.read_images(np.arange(24))[..., 3] == 255).all(axis=(1, 2))
    assert np.flatnonzero(~is_opaque).tolist() == [0, 6, 12, 18]
    assert compute_mask_iou(dataset, 128) > 0.85
    assert compute_mask_iou(dataset, 128, lambda grid: grid[:, :, ::-1]) < 0.7
    assert (to_pose_vectors(dataset.cameras).std(axis=0) > [1, 0.15, 0.02, 0.2, 0.05, 0.02, 0.02]).all()
    parallel_dataset = convert_meshes(tmp_path, "two_workers", "--workers", 2)
    assert read_directory(dataset.root) == read_directory(parallel_dataset.root)


def test_only_training_shapes_are_used_as_props(tmp_path, monkeypatch):
    read_view = StagedShape.read_view
    sample_prop = SceneCompositor.sample_prop
    read_sources = []
    prop_sources = set()

    def read_and_record_view(shape, view_number):
        read_sources.append(shape.origin["source"])
        return read_view(shape, view_number)

    def sample_and_record_prop(compositor, category, rng):
        read_sources.clear()
        image = sample_prop(compositor, category, rng)
        prop_sources.update(read_sources)
        return image

    monkeypatch.setattr(StagedShape, "read_view", read_and_record_view)
    monkeypatch.setattr(SceneCompositor, "sample_prop", sample_and_record_prop)
    convert_meshes(tmp_path, "out", "--workers", 1, "--resolutions", 32)
    assert prop_sources == {"a.stl", "b.stl"}
