"""The Python API of docs/python.md."""

import json
import pickle
import re
import sys

import numpy as np
import pytest
import torch
from forked_process import fork_process
from support import (
    ROOT,
    TOY_CONFIG,
    assert_same_state,
    build_launch_command,
    load_last_checkpoint,
    load_toy_config,
    read_losses,
    run_command,
    start_process,
    wait_for_process,
)
from torch import nn

import cpg3d
from cpg3d.data.dataset import TrainBatches
from cpg3d.data.sampler import SamplerState
from cpg3d.data.transforms import preprocess_images, unpack_bits
from cpg3d.errors import UserError
from cpg3d.storage.reader import DatasetReader
from cpg3d.training.metric_logger import read_metrics

CHAIR_PATH = ROOT / "docs/chair.png"
DEFAULT_CROP = 128 / 137


class PoolingBackbone(nn.Module):
    channels = (4, 4, 4, 4)

    def __init__(self, config):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, kernel_size=2, stride=2)

    def forward(self, images):
        return [nn.functional.avg_pool2d(self.conv(images), 2**level) for level in range(4)]


class LinearEncoder(nn.Sequential):
    def __init__(self, config):
        super().__init__(nn.AvgPool3d(8), nn.Flatten(), nn.Linear(64, config.features))


class MeanFusion(nn.Module):
    def __init__(self, config):
        super().__init__()

    def forward(self, features):
        return features.mean(dim=1)


class LinearDecoder(nn.Module):
    """Ignores the skips, and uses the random number generator."""

    def __init__(self, config):
        super().__init__()
        self.layers = nn.Sequential(nn.Dropout(0.3), nn.Linear(config.features, 8**3), nn.Unflatten(1, (1, 8, 8, 8)))

    def forward(self, feature, skips):
        return nn.functional.interpolate(self.layers(feature), 32)[:, 0]


def compute_volume_loss(prediction, batch):
    return (prediction.coarse.sigmoid().mean() - batch["voxels"].mean()).abs()


CUSTOM_PARTS = {
    "backbone": PoolingBackbone,
    "prior_encoder": LinearEncoder,
    "fusion": MeanFusion,
    "decoder": LinearDecoder,
}
CUSTOM_LOSSES = {"volume": compute_volume_loss}


def fit_toy_model(data, run, max_steps, **extensions):
    overrides = {"data.path": data, "run.dir": run, "train": {"max_steps": max_steps}, "model.refiner": False}
    return cpg3d.fit(TOY_CONFIG, overrides, **extensions)


IMPORT_SCRIPT = """import sys
import cpg3d
print(cpg3d.__version__, cpg3d.errors.UserError.__name__, "Reconstructor" in dir(cpg3d), "torch" in sys.modules)
"""


def test_importing_the_package_provides_the_version_and_errors_without_torch():
    output = wait_for_process(start_process([sys.executable, "-c", IMPORT_SCRIPT]))
    assert output.split() == [cpg3d.__version__, "UserError", "True", "False"]


def test_every_name_that_is_exported_or_used_in_the_manual_exists():
    documented_names = re.findall(r"\bcpg3d\.(\w+)", (ROOT / "docs/python.md").read_text())
    for name in {*documented_names, *cpg3d.__all__, "Reconstruction", "Reconstructor"}:
        assert hasattr(cpg3d, name), name


def test_the_manuals_examples_run(trained, data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, target in {"runs/demo": trained, "shards/synthetic": data, "docs": ROOT / "docs"}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).symlink_to(target)
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.S)
    namespace = {}
    exec("\n".join(examples), namespace)
    assert (tmp_path / "out/chair.obj").exists()
    assert type(namespace["model"].predictor.model.refiner) is namespace["SmoothingRefiner"]
    assert read_metrics(tmp_path / "runs/own")[0]["symmetry"] > 0


def test_dataset_items_equal_the_trainers_batch(data):
    config = load_toy_config(data, "augment.mirror=0", "model.resolution=64")
    expected = TrainBatches(DatasetReader(data), config)[SamplerState()][0]
    dataset = pickle.loads(pickle.dumps(cpg3d.ShapeDataset(str(data), resolution=64, image_size=48)))
    loader = torch.utils.data.DataLoader(dataset, batch_sampler=[expected.views.tolist()], num_workers=1)
    items = next(iter(loader))

    assert torch.equal(items["voxels"], unpack_bits(expected.targets).float())
    assert torch.equal(items["priors"], unpack_bits(expected.priors).float())
    torch.testing.assert_close(items["image"], preprocess_images(expected.images, DEFAULT_CROP, 48))
    assert items["class"] == [dataset.classes[label] for label in expected.labels]
    assert items["class"] == [shape_id.split("_")[0] for shape_id in items["id"]]
    row_scales = torch.tensor([[DEFAULT_CROP], [DEFAULT_CROP], [1]])
    torch.testing.assert_close(items["camera"] * row_scales, expected.cameras)


def test_a_dataset_with_one_view_has_an_item_for_each_shape_of_its_split(data):
    reader = DatasetReader(data)
    dataset = cpg3d.ShapeDataset(data, "test", views=1, priors=0)
    assert len(dataset) == len(reader.get_split_shapes("test"))
    expected = [(shape_id, 0) for shape_id in reader.ids[-len(dataset) :]]
    assert [(item["id"], item["view"]) for item in dataset] == expected


def test_custom_parts_and_losses_train_are_logged_and_resume_bit_for_bit(data, tmp_path):
    uninterrupted = fit_toy_model(data, tmp_path / "uninterrupted", 4, parts=CUSTOM_PARTS, losses=CUSTOM_LOSSES)
    for max_steps in (2, 4):
        resumed = fit_toy_model(data, tmp_path / "resumed", max_steps, parts=CUSTOM_PARTS, losses=CUSTOM_LOSSES)
    assert_same_state(load_last_checkpoint(uninterrupted), load_last_checkpoint(resumed))

    first_step, second_step, *_ = read_metrics(uninterrupted)
    assert first_step["loss"] == pytest.approx(sum(first_step[name] for name in ("l2d", "l3d", "decoder", "volume")))
    without_custom_loss = fit_toy_model(data, tmp_path / "without", 2, parts=CUSTOM_PARTS)
    assert read_metrics(without_custom_loss)[1]["decoder"] != second_step["decoder"]
    with pytest.raises(UserError, match=r"losses was \['volume'\], now \[\]"):
        fit_toy_model(data, uninterrupted, 5, parts=CUSTOM_PARTS)


def test_a_bundle_with_custom_parts_requires_their_classes(data, tmp_path):
    run = fit_toy_model(data, tmp_path, 2, parts=CUSTOM_PARTS)
    result = cpg3d.evaluate(run, data, parts=CUSTOM_PARTS, split="val", views=1)
    assert result["iou"] == pytest.approx(read_metrics(run)[-1]["val_iou"], abs=2e-3)
    assert cpg3d.load(run, parts=CUSTOM_PARTS).reconstruct(CHAIR_PATH).occupancy.shape == (32, 32, 32)
    with pytest.raises(SystemExit, match=r'cpg3d\.load .*"fusion": MeanFusion'):
        run_command("reconstruct", run, CHAIR_PATH, "--out", tmp_path / "out")

    class MeanFusion(nn.Linear):
        """Has the name of the stored part, and different parameters."""

        def __init__(self, config):
            super().__init__(2, 2)

    with pytest.raises(UserError, match=r"do not fit these parts, at fusion\.bias"):
        cpg3d.load(run, parts=CUSTOM_PARTS | {"fusion": MeanFusion})


@pytest.mark.parametrize(
    ("extensions", "message"),
    [
        ({"parts": {"refiner": MeanFusion}}, "has no refiner, only backbone"),
        ({"losses": {"refiner": None}}, "has a refiner already"),
    ],
)
def test_an_unused_part_or_a_reserved_loss_name_is_rejected(extensions, message, data, tmp_path):
    with pytest.raises(UserError, match=message):
        fit_toy_model(data, tmp_path, 1, **extensions)


DISTRIBUTED_SCRIPT = """import sys
sys.path.insert(0, {tests!r})
import cpg3d
from test_api import CUSTOM_LOSSES, CUSTOM_PARTS, fit_toy_model
for max_steps in (1, 2):
    run = fit_toy_model({data!r}, {run!r}, max_steps, parts=CUSTOM_PARTS, losses=CUSTOM_LOSSES)
print("samples", cpg3d.evaluate(run, {data!r}, parts=CUSTOM_PARTS, views=1, baselines=False)["samples"])
"""


@pytest.mark.parametrize("launcher", ["cpu", pytest.param("zero2", marks=pytest.mark.slow)])
def test_a_script_fits_twice_and_evaluates_under_accelerate_launch(launcher, data, tmp_path):
    script = tmp_path / "script.py"
    run = tmp_path / "run"
    script.write_text(DISTRIBUTED_SCRIPT.format(tests=str(ROOT / "tests"), data=str(data), run=str(run)))
    output = wait_for_process(fork_process([*build_launch_command(launcher), script]))
    assert output.count("ranks 2 (cpu)") == 2
    assert len(read_losses(run)) == 2
    test_shape_count = len(DatasetReader(data).get_split_shapes("test"))
    assert output.count(str(test_shape_count)) >= 2
    assert "Traceback" not in output


TRACKED_RUN_SCRIPT = """import json
import cpg3d
for max_steps in (2, 3):
    cpg3d.fit({config!r}, {overrides!r} | {{"train.max_steps": max_steps}})

import mlflow
client = mlflow.MlflowClient()
runs = client.search_runs([client.get_experiment_by_name("cpg3d").experiment_id])
histories = [client.get_metric_history(run.info.run_id, "decoder_loss") for run in runs]
print(json.dumps([[[metric.step, metric.value] for metric in history] for history in histories]))
"""


@pytest.mark.slow
def test_a_resumed_run_continues_the_same_tracked_runs(data, tmp_path):
    environment = {
        "MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/mlflow.db",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
    }
    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        environment[name] = tmp_path / name
    overrides = {"data.path": str(data), "run.dir": "run", "train.trackers": ["wandb", "mlflow"]}
    script = TRACKED_RUN_SCRIPT.format(config=str(TOY_CONFIG), overrides=overrides)
    output = wait_for_process(start_process(["env", "-C", tmp_path, sys.executable, "-c", script], **environment))

    (mlflow_history,) = json.loads(re.search(r"^\[\[\[.*", output, re.M)[0])
    expected = [[line["step"], line["decoder"]] for line in read_metrics(tmp_path / "run") if "decoder" in line]
    np.testing.assert_allclose(mlflow_history, expected)

    # Each start writes one file, which is named after the tracked run's id.
    wandb_files = sorted(tmp_path.glob("run/wandb/offline-run-*/*.wandb"))
    assert len(wandb_files) == 2
    assert len({path.name for path in wandb_files}) == 1
    for path in wandb_files:
        assert b"refiner_loss" in path.read_bytes()
        assert b"val_iou" in path.read_bytes()
    assert not re.search(r"(?i)warning: wandb", output)
    assert not (tmp_path / "run/tensorboard").exists()
