"""Timing the training step of the engine and of the baselines, on a random batch."""

import shutil
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils.flop_counter import FlopCounterMode

from cpg3d.config.schema import PRIOR_RESOLUTION, Config
from cpg3d.data.dataset import Batch
from cpg3d.data.transforms import AUGMENTATION_RANDOM_COUNT, GATE_RANDOM_COUNT, Augmentation, unpack_bits
from cpg3d.data.workers import get_default_worker_count
from cpg3d.errors import UserError
from cpg3d.geometry.camera import VIEW_SIZE, to_camera_matrices, to_pose_vectors
from cpg3d.models.backbone import Backbone
from cpg3d.models.cpg3d import CPG3D
from cpg3d.models.losses import compute_losses
from cpg3d.models.pose import POSE_MEAN
from cpg3d.performance.baseline import BaselineDataset, build_baseline_model, compute_baseline_voxel_loss
from cpg3d.performance.timer import Timer
from cpg3d.runtime.devices import autocast, get_default_device
from cpg3d.runtime.distributed import DistributedContext
from cpg3d.runtime.processes import tune_allocator
from cpg3d.training.compiler import should_compile
from cpg3d.training.engine import Engine
from cpg3d.training.metric_logger import get_peak_memory_bytes
from cpg3d.training.objective import ModelWithLoss

CLASS_COUNT = 13
MIN_SHARED_MEMORY_BYTES = 3e9
"""Eight workers hold two batches each, of 83 MB at 128^3, and the report runs two such loaders at once."""


class StepMeasurement(NamedTuple):
    seconds: float
    peak_memory_gb: float
    seconds_without_backbone: float | None


def generate_random_batch(config: Config) -> Batch:
    batch_size = config.train.batch_size
    resolution = config.model.resolution
    prior_count = config.model.priors
    packed_prior_shape = (PRIOR_RESOLUTION, PRIOR_RESOLUTION, PRIOR_RESOLUTION // 8)

    def generate_bytes(*shape: int, high: int = 256) -> Tensor:
        return torch.randint(high, (batch_size, *shape), dtype=torch.uint8)

    return Batch(
        views=torch.arange(batch_size),
        images=generate_bytes(VIEW_SIZE, VIEW_SIZE, 4),
        targets=generate_bytes(resolution, resolution, resolution // 8, high=4),
        shapes=generate_bytes(*packed_prior_shape, high=4),
        labels=generate_bytes(high=CLASS_COUNT).long(),
        priors=generate_bytes(prior_count, *packed_prior_shape),
        prior_labels=generate_bytes(prior_count, high=CLASS_COUNT).long(),
        mirrored=generate_bytes(high=2).bool(),
        cameras=to_camera_matrices(torch.tensor(POSE_MEAN) + torch.rand(batch_size, len(POSE_MEAN)) / 10, torch),
        axis_scales=torch.ones(batch_size, 3),
        random_values=torch.rand(batch_size, AUGMENTATION_RANDOM_COUNT),
        gate_random_values=torch.rand(batch_size, GATE_RANDOM_COUNT),
    )


def count_step_flops(config: Config) -> int:
    """Return the FLOPs of the convolutions and matrix products in one forward and backward pass."""
    module = ModelWithLoss(CPG3D(config.model, CLASS_COUNT, pretrained=False), config, "fp32")
    with FakeTensorMode(allow_non_fake_inputs=True), FlopCounterMode(display=False) as counter:
        module(generate_random_batch(config))[0].backward()
    return counter.get_total_flops()


class CachedBackbone(nn.Module):
    """A stub that returns fixed outputs of `backbone`. They require gradients unless `backbone` is frozen."""

    def __init__(self, backbone: Backbone, config: Config, precision: str, memory_format: torch.memory_format) -> None:
        super().__init__()
        self.frozen = backbone.frozen
        device = get_default_device()
        image_size = config.model.backbone.image_size
        with torch.no_grad(), autocast(device, precision):
            images = torch.rand(config.train.batch_size, 3, image_size, image_size, device=device)
            self.feature_maps = backbone(images.contiguous(memory_format=memory_format))

    def forward(self, images: Tensor) -> list[Tensor]:
        return [feature_map.detach().requires_grad_(not self.frozen) for feature_map in self.feature_maps]


def measure_step(
    build_step: Callable[[], Callable[[], object]],
    model: CPG3D,
    build_stub: Callable[[Backbone], CachedBackbone],
    timer: Timer,
) -> StepMeasurement:
    """Time the function that `build_step` returns. On a CPU, time it again with a stub as the model's backbone.

    A GPU skips the second measurement, which would compile the step again.
    """
    device = get_default_device()
    seconds = timer.measure_median(build_step())
    peak_memory_gb = get_peak_memory_bytes(device) / 1e9
    seconds_without_backbone = None
    if device.type == "cpu" and model.image_encoder:
        model.image_encoder.set_submodule("backbone", build_stub(model.image_encoder.backbone))
        seconds_without_backbone = timer.measure_median(build_step())
    return StepMeasurement(seconds, peak_memory_gb, seconds_without_backbone)


def measure_engine_step(config: Config, precision: str, timer: Timer) -> StepMeasurement:
    tune_allocator()
    torch.backends.cudnn.benchmark = True
    model = CPG3D(config.model, CLASS_COUNT, pretrained=False)
    context = DistributedContext()
    batch = generate_random_batch(config).to(context.device)

    def build_step() -> Callable[[], object]:
        engine = Engine(model, config, context, precision)
        return lambda: engine.step([batch], config.optim.lr)

    build_stub = partial(CachedBackbone, config=config, precision=precision, memory_format=torch.channels_last)
    return measure_step(build_step, model, build_stub, timer)


class Baseline(NamedTuple):
    precision: str
    is_tuned: bool = False
    """Channels-last weights and fused Adam."""
    is_compiled: bool = False
    """`torch.compile(mode="reduce-overhead")`, which replays CUDA graphs."""


def list_baselines(config: Config, precision: str) -> dict[str, Baseline]:
    """Return the baselines by label. A compiled one is included if the engine's step is compiled."""
    baselines = {f"plain {kind}": Baseline(kind) for kind in (precision, "fp32")}
    baselines["tuned eager"] = Baseline(precision, is_tuned=True)
    if should_compile(config, get_default_device()):
        baselines["tuned compiled"] = Baseline(precision, is_tuned=True, is_compiled=True)
    return baselines


class BaselineTrainer:
    """A training loop in plain PyTorch, with as many loader workers as the engine's loader."""

    def __init__(self, config: Config, baseline: Baseline) -> None:
        self.config = config
        self.baseline = baseline
        device = get_default_device()
        self.device = device
        is_gpu = device.type == "cuda"
        torch.backends.cudnn.benchmark = is_gpu
        batch = generate_random_batch(config)
        worker_count = get_default_worker_count(device)
        if worker_count and shutil.disk_usage("/dev/shm").free < MIN_SHARED_MEMORY_BYTES:
            raise UserError(
                f"the baseline's DataLoader needs {MIN_SHARED_MEMORY_BYTES / 1e9:.0f} GB free in /dev/shm; "
                "in a container, raise --shm-size"
            )
        self.loader = torch.utils.data.DataLoader(
            BaselineDataset(batch, config),
            config.train.batch_size,
            num_workers=worker_count,
            pin_memory=is_gpu,
            multiprocessing_context="fork" if worker_count else None,
        )
        self.samples = iter(self.loader)
        self.batch = batch.to(device)
        self.poses = to_pose_vectors(self.batch.cameras, torch)
        self.shapes = unpack_bits(self.batch.shapes).float()
        self.fusion_indices = Augmentation(config.effective_augment, self.batch.random_values).sample_fusion_indices()
        model = CPG3D(config.model, CLASS_COUNT, pretrained=False)
        self.model = build_baseline_model(model, is_channels_last=baseline.is_tuned).to(device)
        self.optimizer = torch.optim.Adam(self.model.parameters(), config.optim.lr, fused=baseline.is_tuned or None)
        self.scaler = torch.GradScaler(device.type, enabled=baseline.precision == "fp16")
        self.objective = torch.compile(self.compute_loss, mode="reduce-overhead", disable=not baseline.is_compiled)

    def load_inputs(self) -> list[Tensor]:
        """Return the next images, priors and targets, on the device."""
        return [tensor.to(self.device, non_blocking=True) for tensor in next(self.samples)]

    def compute_loss(self, images: Tensor, priors: Tensor, targets: Tensor) -> Tensor:
        batch = self.batch
        rows = slice(None) if self.fusion_indices is None else self.fusion_indices
        priors = priors.float()
        if self.baseline.is_tuned:
            images = images.contiguous(memory_format=torch.channels_last)
        with autocast(self.device, self.baseline.precision):
            prediction = self.model(images, priors[rows], batch.cameras, self.fusion_indices)
        gate_loss = None
        if self.model.gate:
            gate_loss = self.model.gate.compute_loss(
                prediction.get_final_logits(), priors, self.shapes, batch.gate_random_values
            )
        losses = compute_losses(
            prediction,
            targets.float(),
            batch.labels,
            batch.prior_labels[rows],
            self.poses,
            self.config.loss,
            voxel_loss=compute_baseline_voxel_loss,
            gate=gate_loss,
        )
        return losses[0]

    def step(self, inputs: list[Tensor]) -> None:
        self.optimizer.zero_grad()
        self.scaler.scale(self.objective(*inputs)).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()


def measure_baseline_step(config: Config, baseline: Baseline, timer: Timer) -> StepMeasurement:
    trainer = BaselineTrainer(config, baseline)
    memory_format = torch.channels_last if baseline.is_tuned else torch.contiguous_format

    def run_step() -> None:
        trainer.step(trainer.load_inputs())

    build_stub = partial(CachedBackbone, config=config, precision=baseline.precision, memory_format=memory_format)
    return measure_step(lambda: run_step, trainer.model, build_stub, timer)
