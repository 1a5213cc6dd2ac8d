"""Metric learning for the retrieval head: an image is embedded near the shapes that overlap its own shape."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from cpg3d.geometry.camera import to_pose_vectors
from cpg3d.models.pose import compute_azimuth_loss
from cpg3d.preparation.optimization import get_training_precision, run_optimizer
from cpg3d.retrieval.embedding import AZIMUTH_BINS, VOXELS_PER_CELL, RetrievalHead
from cpg3d.runtime.devices import autocast
from cpg3d.storage.reader import DatasetReader

IMAGES_PER_STEP = 256
CANDIDATES_PER_STEP = 256
AZIMUTHS_PER_STEP = 2
"""A step draws its images from this many azimuth bins, so that it embeds only that many views of each candidate."""
LEARNING_RATE = 2e-3
WEIGHT_DECAY = 0.05
WARMUP_SLOPE = 10
SIMILARITY_TEMPERATURE = 0.1
"""The softmax temperature of the predicted cosines."""
IOU_TEMPERATURE = 0.05
"""The softmax temperature of the IoUs that form the target distribution."""
AZIMUTH_CONCENTRATION = 40
"""The concentration of the target distribution about an image's true azimuth."""


class RetrievalData(NamedTuple):
    """The images of N shapes. Image 2v is view v, and image 2v + 1 is its mirror image."""

    features: np.ndarray
    """(images, F)."""
    image_shapes: np.ndarray
    """(images,) sorted shape indices below N."""
    azimuths: np.ndarray
    """(images,) in radians."""
    nearest_images: np.ndarray | None
    """(N, AZIMUTH_BINS): each shape's image nearest to each azimuth bin; None without pose."""
    cell_counts: Tensor
    """(N, 16, 16, 16), from `count_cell_voxels`, on the training device."""

    def load_features(self, images: np.ndarray) -> Tensor:
        return torch.from_numpy(self.features[images]).to(self.cell_counts.device)


def build_retrieval_data(
    dataset: DatasetReader, shapes: np.ndarray, features: np.ndarray, cell_counts: Tensor, pose: bool
) -> RetrievalData:
    """Return the training data of the dataset's `shapes`, which are renumbered from 0."""
    return RetrievalData(
        features=features,
        image_shapes=np.arange(len(shapes)).repeat(2 * dataset.view_counts[shapes]),
        azimuths=_compute_image_azimuths(_read_view_azimuths(dataset, shapes)),
        nearest_images=find_nearest_images(dataset, shapes) if pose else None,
        cell_counts=cell_counts,
    )


def find_nearest_images(dataset: DatasetReader, shapes: np.ndarray) -> np.ndarray:
    """Return (len(shapes), AZIMUTH_BINS) indices among the images of `shapes`: each shape's nearest to each bin."""
    view_counts = dataset.view_counts[shapes]
    first_views = view_counts.cumsum() - view_counts
    shape_azimuths = np.split(_read_view_azimuths(dataset, shapes), first_views[1:])
    return 2 * first_views[:, None] + np.stack([assign_images_to_bins(azimuths) for azimuths in shape_azimuths])


def assign_images_to_bins(view_azimuths: np.ndarray) -> np.ndarray:
    """Return the (AZIMUTH_BINS,) index of the image nearest to each bin, from one shape's view azimuths in degrees."""
    bin_azimuths = np.arange(AZIMUTH_BINS) * (2 * math.pi / AZIMUTH_BINS)
    return np.cos(_compute_image_azimuths(view_azimuths)[:, None] - bin_azimuths).argmax(axis=0)


def _read_view_azimuths(dataset: DatasetReader, shapes: np.ndarray) -> np.ndarray:
    """Return the azimuth of each view of `shapes`, in degrees."""
    poses = to_pose_vectors(dataset.cameras[dataset.get_shape_views(shapes)])
    return np.degrees(poses[:, 0])


def _compute_image_azimuths(view_azimuths: np.ndarray) -> np.ndarray:
    """Map (V,) azimuths in degrees to (2V,) in radians: each view's, then its mirror image's."""
    return np.radians(np.stack([view_azimuths, -view_azimuths], axis=1).ravel())


def fit_head(data: RetrievalData, width: int, shapes: np.ndarray, step_count: int, seed: int) -> RetrievalHead:
    """Train a head on the images of `shapes`, to rank the other `shapes` by their IoU with an image's own shape.

    An image's own shape is masked out, because it is not in the bank at test time.
    """
    has_pose = data.nearest_images is not None
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)
    head = RetrievalHead(width, has_pose).to(data.cell_counts.device)

    images = np.flatnonzero(np.isin(data.image_shapes, shapes))
    image_bins = np.zeros_like(images)
    if has_pose:
        image_bins = np.round(data.azimuths[images] * AZIMUTH_BINS / (2 * math.pi)).astype(int) % AZIMUTH_BINS
    images_by_bin = {azimuth_bin: images[image_bins == azimuth_bin] for azimuth_bin in np.unique(image_bins)}

    def compute_step_loss(_step: int) -> Tensor:
        bins = rng.choice(image_bins, AZIMUTHS_PER_STEP)
        images_per_bin = IMAGES_PER_STEP // AZIMUTHS_PER_STEP
        batch = np.concatenate([rng.choice(images_by_bin[azimuth_bin], images_per_bin) for azimuth_bin in bins])
        candidates = rng.choice(shapes, min(CANDIDATES_PER_STEP, len(shapes)), replace=False)
        return _compute_batch_loss(head, data, batch, candidates, bins)

    optimizer = torch.optim.AdamW(head.parameters(), LEARNING_RATE, weight_decay=WEIGHT_DECAY, fused=True)
    run_optimizer(optimizer, compute_step_loss, step_count, WARMUP_SLOPE)
    return head.eval().requires_grad_(False)


def _compute_batch_loss(
    head: RetrievalHead, data: RetrievalData, images: np.ndarray, candidates: np.ndarray, bins: np.ndarray
) -> Tensor:
    """Return the loss of ranking the shapes `candidates` for `images`, which are grouped by the azimuth `bins`."""
    device = data.cell_counts.device
    image_count = len(images)
    image_shapes = data.image_shapes[images]
    candidate_cells = data.cell_counts[candidates]

    is_own_shape = torch.from_numpy(image_shapes[:, None] == candidates).to(device)
    is_mirrored = torch.from_numpy(images % 2 > 0).to(device).view(-1, 1, 1, 1)
    own_cells = data.cell_counts[image_shapes]
    own_cells = torch.where(is_mirrored, own_cells.flip(-1), own_cells)
    target_logits = _estimate_pairwise_iou(own_cells, candidate_cells) / IOU_TEMPERATURE
    targets = target_logits.masked_fill(is_own_shape, -torch.inf).softmax(dim=1)

    def compute_ranking_loss(cosines: Tensor) -> Tensor:
        return F.cross_entropy((cosines / SIMILARITY_TEMPERATURE).masked_fill(is_own_shape, -1e4), targets)

    # With pose, each candidate's view at each of the bins is embedded in the same batch, after `images`.
    all_images = images
    if data.nearest_images is not None:
        all_images = np.concatenate([images, data.nearest_images[candidates, bins[:, None]].ravel()])
    with autocast(device, get_training_precision(device)):
        embedding = head.embed_images(data.load_features(all_images))
        candidate_embeddings = head.embed_shapes(candidate_cells)
    shape_loss = compute_ranking_loss(embedding.shape_embedding[:image_count] @ candidate_embeddings.T)
    if not head.pose:
        return shape_loss

    query_views, candidate_views = embedding.view_embedding.tensor_split([image_count])
    query_views = query_views.unflatten(0, (len(bins), -1))
    candidate_views = candidate_views.unflatten(0, (len(bins), -1))
    view_loss = compute_ranking_loss((query_views @ candidate_views.mT).flatten(0, 1))
    azimuths = torch.from_numpy(data.azimuths[images]).to(device)
    azimuth_loss = compute_azimuth_loss(embedding.azimuth_logits[:image_count], azimuths, AZIMUTH_CONCENTRATION)
    return shape_loss + view_loss + azimuth_loss


def _estimate_pairwise_iou(first_counts: Tensor, second_counts: Tensor) -> Tensor:
    """Return the (A, B) IoU of A and B grids of cell counts, assuming independent voxels within each cell."""
    first_occupancy = first_counts.flatten(1) / VOXELS_PER_CELL
    second_occupancy = second_counts.flatten(1) / VOXELS_PER_CELL
    intersection = first_occupancy @ second_occupancy.T
    union = first_occupancy.sum(dim=1, keepdim=True) + second_occupancy.sum(dim=1) - intersection
    return intersection / union
