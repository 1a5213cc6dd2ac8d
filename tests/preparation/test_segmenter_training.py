import numpy as np
import pytest
from support import run_shard, train_in_process

from cpg3d import load
from cpg3d.preparation import priors
from cpg3d.preparation.segmenter_scenes import SceneGenerator
from cpg3d.storage.reader import DatasetReader


def compute_foreground_iou(first_image, second_image):
    first_mask = first_image.mask > 127
    second_mask = second_image.mask > 127
    return (first_mask & second_mask).sum() / (first_mask | second_mask).sum()


def test_scenes_use_only_the_given_shapes(data):
    dataset = DatasetReader(data)
    scenes = SceneGenerator(dataset, dataset.get_split_shapes("train"), seed=0)
    assert {dataset.splits[dataset.view_shapes[cut_out.view]] for cut_out in scenes.cut_outs} == {"train"}


def test_scene_batches_are_deterministic(data):
    dataset = DatasetReader(data)
    scenes = SceneGenerator(dataset, dataset.get_split_shapes("train"), seed=0)
    assert all(map(np.array_equal, scenes.generate_batch(3), scenes.generate_batch(3)))


@pytest.mark.slow
def test_briefly_trained_segmenter_finds_the_same_chair_in_difficult_photos(real, tmp_path, monkeypatch):
    # `--retriever-steps` would also set the steps of the retrieval heads, which this test does not use.
    monkeypatch.setattr(priors, "SEGMENTER_STEPS", 200)
    monkeypatch.setattr(priors, "MIN_HEAD_STEPS", 1)
    run_shard(
        *("synthetic", "--out", tmp_path / "data", "--shapes", 80, "--views", 2, "--resolutions", 32),
        *("--retriever", "vit_small_patch14_dinov2.lvd142m", "--retriever-size", 98),
        *("--no-retriever-match", "--no-retriever-pose"),
    )
    train_in_process(tmp_path / "data", tmp_path / "run", "train.max_steps=1")
    preprocessor = load(tmp_path / "run", "cpu").preprocessor
    inputs = real / "inputs"

    control = preprocessor.preprocess_image(inputs / "photos/control_cut_out.png")
    # A white object on white needs a full-length fit, on views that include white objects.
    photos = set((inputs / "photos").iterdir()) - {inputs / "photos/white_on_white.png"}
    for photo in sorted(photos):
        assert compute_foreground_iou(preprocessor.preprocess_image(photo), control) > 0.6, photo

    masked_images = [
        preprocessor.preprocess_image(photo, inputs / "masks" / photo.name)
        for photo in sorted((inputs / "masked").iterdir())
    ]
    assert min(compute_foreground_iou(image, masked_images[1]) for image in masked_images) > 0.95
