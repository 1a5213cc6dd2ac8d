"""Validation during training: its schedule, the IoU of the val split, and preview images."""

import math
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from cpg3d.config.schema import OCCUPANCY_THRESHOLD
from cpg3d.data.dataset import Batch
from cpg3d.data.loader import BatchLoader
from cpg3d.data.transforms import preprocess_images, unpack_bits
from cpg3d.errors import UserError
from cpg3d.geometry.grids import compute_iou_from_counts
from cpg3d.models.losses import GRID_DIMS
from cpg3d.rendering.previews import render_grid, tile_images
from cpg3d.runtime.devices import autocast
from cpg3d.training.engine import Engine, invert_batches
from cpg3d.training.gradients import copy_tensors
from cpg3d.training.progress import TrainingProgress
from cpg3d.training.rate_limit import RateLimiter

PREVIEW_COUNT = 4
GRAPH_NAME = "validation scores"
"""The key of the captured `score_batch` in `Engine.replays`."""


class Validator:
    """Decides when to validate, and scores the val split, which is divided among the ranks.

    Batches are copied into static buffers, so that a CUDA graph can score them. The scores are copied to the host
    once per validation.
    """

    def __init__(self, engine: Engine, loader: BatchLoader) -> None:
        config = engine.config
        self.engine = engine
        self.loader = loader
        self.dataset = loader.get_batches(config.data.priors).dataset
        self.views = self.dataset.get_split_views("val", config.train.validation_views)
        if config.train.early_stop_validations and not len(self.views):
            raise UserError(f"train.early_stop_validations needs val shapes, and {config.data.path} has none")
        self.rank_views = engine.context.get_rank_slice(self.views)
        self.batch: Batch | None = None
        self.ious = torch.zeros(config.train.batch_size, dtype=torch.float64, device=engine.context.device)
        self.preview_limiter = RateLimiter()

    def should_validate(self, progress: TrainingProgress) -> bool:
        return progress.is_complete or self.is_scheduled(progress)

    def is_scheduled(self, progress: TrainingProgress) -> bool:
        """Return whether the latest step has reached a multiple of the validation interval."""
        config = self.engine.config.train
        if config.validate_every_steps:
            return progress.step % config.validate_every_steps == 0
        return progress.epoch // config.validate_every_epochs > progress.previous_epoch // config.validate_every_epochs

    def estimate_validation_count(self, progress: TrainingProgress) -> int:
        """Return the number of validations in the remaining steps, of which there must be at least one."""
        if not len(self.views):
            return 0
        config = self.engine.config.train
        if config.validate_every_steps:
            return math.ceil(progress.remaining_steps / config.validate_every_steps)
        # This exceeds `progress.remaining_steps` if `train.max_steps` ends the run early.
        steps_to_last_epoch = progress.sampler.count_remaining_steps(progress.cursor, config.epochs)
        epoch_count = (config.epochs - progress.epoch) * progress.remaining_steps / steps_to_last_epoch
        return min(progress.remaining_steps, math.ceil(epoch_count / config.validate_every_epochs))

    def compute_mean_iou(self) -> float | None:
        """Return None if the dataset has no val split. Every rank must call this."""
        if not len(self.views):
            return None
        self.engine.broadcast_statistics()
        rank_iou_sum = float(self.compute_ious(self.rank_views).sum())
        (iou_sum,) = self.engine.context.reduce_sum([rank_iou_sum])
        return iou_sum / len(self.views)

    def compute_ious(self, views: np.ndarray) -> Tensor:
        """Return the IoU of each view, on the device. The last batch is padded, so that all have one shape."""
        engine = self.engine
        batch_size = len(self.ious)
        keys = (np.resize(views[start : start + batch_size], batch_size) for start in range(0, len(views), batch_size))
        ious = [self.ious[:0]]
        with (
            self.use_eval_mode(),
            closing(self.loader.load(keys, engine.config.data.priors, self.ious.device)) as loaded_batches,
        ):
            for batch, _ in loaded_batches:
                if self.batch is None:
                    self.init_buffers(batch)
                else:
                    copy_tensors(self.batch, batch)
                self.score_batch_buffers()
                ious.append(self.ious.clone())
        return torch.cat(ious)[: len(views)]

    def init_buffers(self, batch: Batch) -> None:
        """Use the tensors of `batch` as the static buffers, and capture `score_batch` if CUDA graphs are enabled."""
        self.batch = batch
        if self.engine.should_capture:
            perturb_inputs = partial(invert_batches, [batch])
            self.engine.try_capture(GRAPH_NAME, self.score_batch, {"IoUs": [self.ious]}, batch, perturb_inputs)

    def score_batch_buffers(self) -> None:
        """Replay the captured `score_batch`, or call it if there is no graph."""
        self.engine.replays.get(GRAPH_NAME, self.score_batch)()

    def score_batch(self) -> None:
        """Write the (B,) IoUs of `self.batch` to `self.ious`, without host synchronization."""
        assert self.batch is not None
        predicted = self.predict_occupancy(self.batch) > OCCUPANCY_THRESHOLD
        expected = unpack_bits(self.batch.targets).bool()
        intersections = torch.count_nonzero(predicted & expected, GRID_DIMS)
        unions = torch.count_nonzero(predicted | expected, GRID_DIMS)
        self.ious.copy_(compute_iou_from_counts(intersections.double(), unions))

    @torch.no_grad()
    def predict_occupancy(self, batch: Batch) -> Tensor:
        """Return (B, N, N, N) occupancy probabilities."""
        config = self.engine.config.model
        images = preprocess_images(batch.images, config.crop, config.backbone.image_size)
        feature_maps = self.engine.objective.get_cached_maps(batch)
        with autocast(images.device, self.engine.precision):
            return self.engine.model.predict(images, unpack_bits(batch.priors), feature_maps).occupancy

    def render_preview_if_due(self, progress: TrainingProgress) -> Image.Image | None:
        """Return a preview on rank 0: at the last step, and whenever the rate limiter allows one."""
        is_due = progress.is_complete or self.preview_limiter.is_allowed
        if not (is_due and self.engine.context.is_main_process):
            return None
        with self.preview_limiter.measure_work():
            return self.render_preview()

    def render_preview(self) -> Image.Image:
        """Return a row for each of PREVIEW_COUNT val views: its image, first prior, prediction and target."""
        stride = max(1, len(self.views) // PREVIEW_COUNT)
        batch = self.dataset.read(self.views[::stride][:PREVIEW_COUNT])
        with self.use_eval_mode():
            occupancy = self.predict_occupancy(batch.to(self.ious.device)).cpu()
        rows = []
        for image, priors, predicted, target in zip(batch.images, batch.priors, occupancy, batch.targets, strict=True):
            grids = [*unpack_bits(priors[:1]), predicted, unpack_bits(target)]
            renderings = [render_grid(grid.numpy(), OCCUPANCY_THRESHOLD) for grid in grids]
            rows.append([Image.fromarray(image.numpy()), *renderings])
        return tile_images(rows)

    @contextmanager
    def use_eval_mode(self) -> Iterator[None]:
        self.engine.model.eval()
        try:
            yield
        finally:
            self.engine.model.train()
