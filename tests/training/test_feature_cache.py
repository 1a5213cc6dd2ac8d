"""The cache of a frozen backbone's features."""

import numpy as np
import pytest
import torch
from support import assert_same_state, load_last_checkpoint, load_toy_config, train_in_process

from cpg3d.config.convert import RetrieverConfig
from cpg3d.config.schema import BackboneConfig
from cpg3d.data.transforms import preprocess_images
from cpg3d.models.backbone import Backbone
from cpg3d.models.cpg3d import CPG3D
from cpg3d.preparation import priors
from cpg3d.retrieval.embedding import FeatureExtractor
from cpg3d.retrieval.feature_cache import FeatureCache
from cpg3d.storage.reader import DatasetReader
from cpg3d.training.feature_cache import build_feature_cache

CACHEABLE_OVERRIDES = [
    "model.backbone.frozen=true",
    "model.projection=true",
    "model.priors=0",
    "model.refiner=false",
    "augment.colour=0",
    "augment.background=0",
    "augment.shift=0",
    "augment.stretch=0.2",
    "train.epochs=2",
]
IMAGE_COUNT = 8


@pytest.fixture(scope="module")
def backbone():
    return Backbone(BackboneConfig(name="resnet10t", frozen=True), pretrained=False)


@pytest.fixture
def images(data):
    rgba = torch.from_numpy(DatasetReader(data).read_images(np.arange(IMAGE_COUNT)))
    return rgba, torch.arange(IMAGE_COUNT) % 2 == 1


@pytest.fixture
def computed_counts(monkeypatch):
    """The number of images in each call of `FeatureCache.compute_rows`."""
    counts = []
    compute_rows = FeatureCache.compute_rows

    def count_rows(self, rgba, mirrored):
        counts.append(len(rgba))
        return compute_rows(self, rgba, mirrored)

    monkeypatch.setattr(FeatureCache, "compute_rows", count_rows)
    return counts


def open_cache(backbone, root, max_bytes=1e9):
    return FeatureCache(
        backbone, crop=1, image_size=64, precision="fp32", dataset_root=root, max_bytes=max_bytes, is_writable=True
    )


def fill_cache(backbone, root, images, max_bytes=1e9):
    cache = open_cache(backbone, root, max_bytes)
    maps, _ = cache.get_features(*images)
    cache.store.flush_rows()
    return maps


def test_quantized_maps_are_within_half_a_step_of_the_backbones(backbone, images, tmp_path):
    rgba, mirrored = images
    expected_maps = backbone(preprocess_images(rgba, 1, 64, mirrored))
    for actual, expected in zip(fill_cache(backbone, tmp_path, images), expected_maps, strict=True):
        steps = (expected.amax((2, 3), keepdim=True) - expected.amin((2, 3), keepdim=True)) / 255
        assert ((actual - expected).abs() <= 0.51 * steps + 1e-5).all()


def test_another_process_reads_equal_maps_without_computing(backbone, images, tmp_path, computed_counts):
    first_maps = fill_cache(backbone, tmp_path, images)
    second_maps = fill_cache(backbone, tmp_path, images)
    assert computed_counts == [IMAGE_COUNT]
    assert all(first.equal(second) for first, second in zip(first_maps, second_maps, strict=True))


def test_other_weights_do_not_read_the_store(backbone, images, tmp_path, computed_counts):
    fill_cache(backbone, tmp_path, images)
    fill_cache(Backbone(BackboneConfig(name="resnet10t", frozen=True), pretrained=False), tmp_path, images)
    assert computed_counts == [IMAGE_COUNT, IMAGE_COUNT]


@pytest.mark.parametrize(("damage", "expected_count"), [("flip", 1), ("truncate", IMAGE_COUNT)])
def test_damaged_rows_are_computed_again(damage, expected_count, backbone, images, tmp_path, computed_counts):
    expected_maps = fill_cache(backbone, tmp_path, images)
    (path,) = tmp_path.rglob("*.npy")
    content = path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]) if damage == "flip" else content[:-1])
    actual_maps = fill_cache(backbone, tmp_path, images)
    assert computed_counts == [IMAGE_COUNT, expected_count]
    assert all(actual.equal(expected) for actual, expected in zip(actual_maps, expected_maps, strict=True))


def test_the_size_limit_includes_earlier_files(backbone, images, tmp_path, computed_counts):
    max_bytes = 3 * open_cache(backbone, tmp_path).row_bytes
    for _ in range(3):
        fill_cache(backbone, tmp_path, images, max_bytes)
    assert computed_counts == [IMAGE_COUNT, IMAGE_COUNT - 3, IMAGE_COUNT - 3]


def test_training_reads_the_maps_that_preparation_stored(own_data, computed_counts, monkeypatch):
    monkeypatch.setattr(priors, "FeatureExtractor", lambda config, **_: FeatureExtractor(config, pretrained=False))
    monkeypatch.setattr("cpg3d.retrieval.embedding.BACKBONE_STAGES", {"resnet10t": (-4, -3, -2, -1)})
    reader = DatasetReader(own_data)
    extractor = priors.extract_features(reader, RetrieverConfig(backbone="resnet10t", image_size=32)).extractor
    assert sum(computed_counts) == 2 * len(reader.view_index)

    backbone_overrides = ["model.backbone.name=resnet10t", "model.backbone.image_size=32"]
    config = load_toy_config(own_data, *CACHEABLE_OVERRIDES, *backbone_overrides, "model.backbone.stages=[1,2,3,4]")
    model = CPG3D(config.model, 8, pretrained=False)
    model.image_encoder.backbone.load_state_dict(extractor.backbone.state_dict())
    cache = build_feature_cache(model, reader, config, extractor.cache.precision, local_rank_count=1)
    computed_counts.clear()
    cache.get_features(torch.from_numpy(reader.read_images(np.arange(4))), torch.tensor([False, True] * 2))
    assert not computed_counts


@pytest.mark.slow
def test_the_cache_size_does_not_change_the_weights(data, tmp_path, computed_counts):
    totals = []
    for name, cache_gb in {"full": 1, "empty": 0}.items():
        computed_counts.clear()
        train_in_process(data, tmp_path / name, *CACHEABLE_OVERRIDES, f"train.feature_cache_gb={cache_gb}")
        totals.append(sum(computed_counts))
    assert 0 < totals[0] < totals[1]
    assert_same_state(load_last_checkpoint(tmp_path / "full"), load_last_checkpoint(tmp_path / "empty"))
    assert not (data / "features").exists()


@pytest.mark.parametrize("override", ["model.backbone.frozen=false", "augment.background=0.1"])
def test_features_that_change_between_steps_are_not_cached(override, data):
    config = load_toy_config(data, *CACHEABLE_OVERRIDES, override)
    assert build_feature_cache(CPG3D(config.model, 8), DatasetReader(data), config, "fp32", 1) is None
