"""Fitting the segmenter on synthetic scenes."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from cpg3d.data.transforms import preprocess_images
from cpg3d.data.workers import load_batches
from cpg3d.models.losses import compute_mask_loss
from cpg3d.preparation.optimization import get_training_precision, run_optimizer
from cpg3d.preparation.segmenter_scenes import BATCH_SIZE, SceneGenerator
from cpg3d.retrieval.embedding import CROP_FRACTION, FeatureExtractor
from cpg3d.runtime.devices import autocast
from cpg3d.runtime.progress import track_progress
from cpg3d.segmentation.segmenter import MASK_SIZE, Segmenter

EPOCH_COUNT = 6
"""The backbone encodes each scene once, and the segmenter trains on it this many times on average."""
LEARNING_RATE = 3e-3
WEIGHT_DECAY = 0.05
WARMUP_SLOPE = 20


class EncodedScenes(NamedTuple):
    """N scenes in fp16."""

    images: Tensor
    """(N, 3, MASK_SIZE, MASK_SIZE)."""
    masks: Tensor
    """(N, MASK_SIZE, MASK_SIZE) in [0, 1]."""
    last_maps: Tensor | None
    """The backbone's (N, C, H, W) last maps; None without a backbone."""


def fit_segmenter(
    scenes: SceneGenerator, extractor: FeatureExtractor, step_count: int, device: torch.device
) -> Segmenter:
    """Return a frozen segmenter, trained for `step_count` steps on the extractor's encoding of `scenes`."""
    data = _encode_scenes(scenes, extractor, math.ceil(step_count / EPOCH_COUNT), device)
    precision = get_training_precision(device)
    torch.manual_seed(scenes.seed)
    segmenter = Segmenter(extractor.channels)
    segmenter.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def compute_step_loss(_step: int) -> Tensor:
        batch = torch.randint(len(data.images), (BATCH_SIZE,))
        last_maps = None if data.last_maps is None else data.last_maps[batch].float()
        with autocast(device, precision):
            logits = segmenter(data.images[batch].float(), last_maps)
        return compute_mask_loss(logits.float(), data.masks[batch].float())

    optimizer = torch.optim.AdamW(segmenter.parameters(), LEARNING_RATE, weight_decay=WEIGHT_DECAY, fused=True)
    run_optimizer(optimizer, compute_step_loss, step_count, WARMUP_SLOPE, progress_label="fitting the segmenter")
    return segmenter.eval().requires_grad_(False)


def _encode_scenes(
    scenes: SceneGenerator, extractor: FeatureExtractor, batch_count: int, device: torch.device
) -> EncodedScenes:
    images = []
    masks = []
    last_maps = []
    batches = load_batches(scenes.generate_batch, range(batch_count), device)
    for rgba, rgba_masks in track_progress(batches, batch_count, "generating scenes for the segmenter"):
        encoded = extractor.encode_mixed_precision(rgba.to(device))
        images.append(F.interpolate(encoded.images, MASK_SIZE, mode="bilinear").half())
        # Masks are cropped at twice the size and then averaged, which antialiases their edges.
        large_masks = preprocess_images(rgba_masks.to(device), CROP_FRACTION, 2 * MASK_SIZE)[:, :1]
        masks.append(F.avg_pool2d(large_masks, 2)[:, 0].half())
        if encoded.last_map is not None:
            last_maps.append(encoded.last_map.half())
    return EncodedScenes(torch.cat(images), torch.cat(masks), torch.cat(last_maps) if last_maps else None)
