"""The projected skips and the pose estimate."""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from support import load_toy_config, run_command, run_shard, train_in_process, write_r2n2
from torch.nn import functional as F

from cpg3d.data.dataset import TrainBatches
from cpg3d.data.sampler import SamplerState
from cpg3d.data.transforms import FUSION_COLUMN, Augmentation, preprocess_images, unpack_bits
from cpg3d.geometry.camera import Pose, to_camera_matrices, to_pose_vectors
from cpg3d.models.cpg3d import CPG3D
from cpg3d.models.pose import AZIMUTH_BINS, HYPOTHESIS_COUNT, PoseEstimate
from cpg3d.models.projection import build_voxel_centres, project_voxel_centres
from cpg3d.runtime.distributed import DistributedContext
from cpg3d.storage.reader import DatasetReader
from cpg3d.training.engine import Engine
from cpg3d.training.objective import ModelWithLoss

WITH_PROJECTION = "model.projection=true"


def read_first_batch(data, config):
    batch, _ = TrainBatches(DatasetReader(data), config)[SamplerState()]
    return batch


def test_occupied_voxels_project_onto_the_object_when_mirrored_cropped_and_stretched(data):
    overrides = "augment.zoom=0.3", "augment.shift=0.1", "augment.colour=0", "augment.stretch=0.5"
    config = load_toy_config(data, WITH_PROJECTION, *overrides)
    batch = read_first_batch(data, config)
    batch.images[..., :3] = 0
    augmentation = Augmentation(config.augment, batch.random_values)
    images = preprocess_images(batch.images, config.model.crop, 128, batch.mirrored, augmentation)
    masks = (images[:, :1] < 0.8).float()
    is_occupied = unpack_bits(batch.targets, batch.mirrored).bool()

    def compute_hit_rate(cameras, axis_scales=batch.axis_scales):
        scaled_cameras = cameras * F.pad(axis_scales, (0, 1), value=1)[:, None]
        coordinates, _ = project_voxel_centres(scaled_cameras, build_voxel_centres(32))
        hits = F.grid_sample(masks, coordinates[:, None], "nearest", "border", align_corners=False)
        return hits.view(is_occupied.shape)[is_occupied].mean()

    cameras = augmentation.transform_cameras(batch.cameras, config.model.crop, batch.mirrored)
    assert compute_hit_rate(cameras) > 0.95
    assert compute_hit_rate(cameras, torch.ones(len(cameras), 3)) < compute_hit_rate(cameras) - 0.02
    assert compute_hit_rate(batch.cameras) < 0.92


def test_hypotheses_cover_both_modes_of_the_azimuth():
    logits = torch.full((1, AZIMUTH_BINS), -100.0)
    logits[0, [10, 70]] = 0
    hypotheses = PoseEstimate(logits, torch.zeros(1, 6)).get_hypotheses()[:, 0]
    azimuths = Pose(*hypotheses.T).azimuth
    torch.testing.assert_close(azimuths.rad2deg(), torch.tensor([30.0] * 3 + [210.0] * 3))


@pytest.mark.parametrize("skips", [[1, 2, 3, 4], [1, 3], [2], [4]])
def test_every_parameter_gets_a_gradient_with_any_skips(skips, data):
    overrides = f"model.skips={skips}", "train.batch_size=4", "model.backbone.name=test_convnext"
    config = load_toy_config(data, WITH_PROJECTION, *overrides)
    torch.manual_seed(0)
    model = CPG3D(config.model, 8)
    ModelWithLoss(model, config, "fp32")(read_first_batch(data, config))[0].backward()
    for name, parameter in model.named_parameters():
        assert parameter.grad is not None and parameter.grad.any(), name


def test_the_pose_head_overfits_one_batch(data):
    config = load_toy_config(data, WITH_PROJECTION, "train.batch_size=8", "train.compile=false")
    torch.manual_seed(0)
    engine = Engine(CPG3D(config.model, 8), config, DistributedContext(), "fp32")
    batch = read_first_batch(data, config)
    estimates = []

    def record_median_hypothesis(module, inputs, prediction):
        estimates.append(prediction.pose.get_hypotheses()[HYPOTHESIS_COUNT // 2].detach().cpu())

    engine.model.register_forward_hook(record_median_hypothesis)
    for _ in range(40):
        engine.step([batch.to(engine.context.device)], 1e-3)
    augmentation = Augmentation(config.augment, batch.random_values)
    cameras = augmentation.transform_cameras(batch.cameras, config.model.crop, batch.mirrored)
    expected = Pose(*to_pose_vectors(cameras, torch).T)
    actual = Pose(*estimates[-1].T)
    assert (actual.azimuth - expected.azimuth).cos().min() > 0.98
    assert (actual.log_scale - expected.log_scale).abs().mean() < expected.log_scale.std() / 3


def write_datasets_without_cameras(data, directory):
    """Copy the first view of each test cabinet into two datasets, and return them by the split that holds it."""
    reader = DatasetReader(data)
    shapes = [shape for shape in reader.get_split_shapes("test") if reader.get_category(shape) == "cabinet"]
    for shape, packed in zip(shapes, reader.get_grid_reader(32).read(np.array(shapes)), strict=True):
        grid = np.unpackbits(packed, axis=-1) > 0
        rendering_directory, _ = write_r2n2(directory, "x", reader.ids[shape], grid, views=1)
        Image.fromarray(reader.read_image(reader.first_views[shape])).save(rendering_directory / "00.png")
    ids = [reader.ids[shape] for shape in shapes]
    split_path = directory / "split.json"
    datasets = {split: directory / "datasets" / split for split in ("train", "test")}
    for split, dataset_path in datasets.items():
        split_path.write_text(json.dumps([{"taxonomy_id": "x", "taxonomy_name": "cabinet", split: ids}]))
        run_shard("r2n2", directory, "--split", split_path, "--out", dataset_path, "--no-priors")
    return datasets


@pytest.mark.slow
def test_training_needs_cameras_and_evaluation_does_not(data, tmp_path):
    train_in_process(data, tmp_path / "run", WITH_PROJECTION, "train.max_steps=15", "augment.drop_fused=0.5")
    without_cameras = write_datasets_without_cameras(data, tmp_path)

    def evaluate_iou(dataset_path):
        options = "--views", 1, "--classes", "cabinet", "--no-baselines", "--json", tmp_path / "result.json"
        run_command("evaluate", tmp_path / "run", "--data", dataset_path, *options)
        return json.loads((tmp_path / "result.json").read_text())["iou"]

    assert evaluate_iou(data) == evaluate_iou(without_cameras["test"]) > 0.1
    with pytest.raises(SystemExit, match="no camera"):
        train_in_process(without_cameras["train"], tmp_path / "other", WITH_PROJECTION, "train.batch_size=2")


@pytest.mark.parametrize("voxels_per_pass", [32**3, 2**25])
@torch.no_grad()
def test_the_average_over_hypotheses_equals_decoding_each_separately(voxels_per_pass, data, monkeypatch):
    monkeypatch.setattr("cpg3d.models.cpg3d.CPU_VOXELS_PER_PASS", voxels_per_pass)
    torch.manual_seed(0)
    model = CPG3D(load_toy_config(data, WITH_PROJECTION, "model.priors=0").model, 8)
    images = torch.rand(3, 3, 32, 32)
    priors = torch.zeros(3, 0, 32, 32, 32)
    hypotheses = model.image_encoder(images).pose.get_mode().repeat(4, 1, 1)
    hypotheses[..., 0] = torch.tensor([[0.0, 1, 2], [0, 2, 2], [0, 3, 2], [1, 1, 2]])

    def decode_occupancy(poses):
        return model(images, priors, to_camera_matrices(poses, torch)).refined.sigmoid()

    # These passes in training mode let the BatchNorm statistics converge.
    for _ in range(30):
        decode_occupancy(hypotheses[0])
    model.eval()
    occupancies = torch.stack([decode_occupancy(poses) for poses in hypotheses])
    assert (occupancies[0, 0] - occupancies[3, 0]).abs().max() > 0.01
    encoding = model.image_encoder(images)
    actual = model.average_over_poses(model.fuse_features(encoding, None), encoding, hypotheses)
    torch.testing.assert_close(actual, occupancies.mean(dim=0))


@pytest.mark.parametrize(("drop_fraction", "fused_count"), [(0, 29), (0.7, 9), (1, 2)])
def test_only_the_samples_that_keep_their_fused_feature_depend_on_their_priors(drop_fraction, fused_count, data):
    config = load_toy_config(data, WITH_PROJECTION, f"augment.drop_fused={drop_fraction}")
    torch.manual_seed(0)
    batch = read_first_batch(data, config)
    predictions = []

    def record_prediction(prediction, _):
        predictions.append(prediction)
        return prediction.prior_features.sum()

    objective = ModelWithLoss(CPG3D(config.model, 8).eval(), config, "fp32", [record_prediction])
    objective(batch)
    objective(batch._replace(priors=~batch.priors))
    original, inverted = predictions
    is_changed = (original.coarse != inverted.coarse).flatten(1).any(dim=1)
    expected_indices = batch.random_values[:, FUSION_COLUMN].argsort()[-fused_count:]
    assert set(is_changed.nonzero()[:, 0].tolist()) == set(expected_indices.tolist())
    assert original.prior_features.shape[:2] == original.prior_classes.shape[:2] == (29, 5)
