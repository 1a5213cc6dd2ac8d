"""The gate: it blends the priors into the network's occupancy, with weights for each of 8^3 regions."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cpg3d.config.schema import PRIOR_RESOLUTION
from cpg3d.models.losses import compute_probability_loss

HIDDEN_WIDTH = 16
REGION_RESOLUTION = 8
REGION_FEATURE_COUNT = 4
"""The network's occupancy, the prior's, their product, and the variance of the network's."""
GLOBAL_FEATURE_COUNT = 3
"""The soft IoU of the prior with the network, the network's relative variance, and a zero that stored weights read."""

TRAINING_SAMPLE_COUNT = 8
"""The samples of each batch that train the gate. It has few parameters, so more would only slow the step."""
MAX_SHIFT_VOXELS = 1.3
"""The largest random translation of the network's occupancy along each axis, in training."""
NEGATIVE_FRACTION = 0.2
"""The fraction of training samples whose last prior is replaced by another sample's shape."""
OFFSET_PENALTY = 0.02
"""The weight of an L2 penalty on the logit offsets. Without it, the gate overfits the simulated errors."""


class Gate(nn.Module):
    """Predicts offsets to the log weights of the priors, from their local and global agreement with the network.

    The offsets start at zero, which gives the mean of the priors the weight `vote`, and the network the rest.
    """

    pooling_matrix: Tensor

    def __init__(self, vote: float) -> None:
        super().__init__()
        self.vote = vote
        region_size = PRIOR_RESOLUTION // REGION_RESOLUTION
        pooling_matrix = torch.eye(REGION_RESOLUTION).repeat_interleave(region_size, dim=0) / region_size
        self.register_buffer("pooling_matrix", pooling_matrix, persistent=False)
        self.stem = nn.Sequential(nn.Conv3d(REGION_FEATURE_COUNT, HIDDEN_WIDTH, 3, padding=1), nn.GELU())
        self.mlp = nn.Sequential(
            nn.Linear(HIDDEN_WIDTH + GLOBAL_FEATURE_COUNT, HIDDEN_WIDTH),
            nn.GELU(),
            nn.Linear(HIDDEN_WIDTH, HIDDEN_WIDTH),
        )
        self.head = nn.Conv3d(HIDDEN_WIDTH, 1, 1)
        for parameter in self.head.parameters():
            nn.init.zeros_(parameter)

    def forward(self, occupancy: Tensor, priors: Tensor) -> Tensor:
        """Blend (B, P, 32, 32, 32) `priors` into (B, N, N, N) `occupancy`."""
        with torch.autocast(occupancy.device.type, enabled=False):
            priors = priors.float()
            offsets = self.compute_logit_offsets(max_pool_grid(occupancy), priors)
            weights = self.compute_prior_weights(offsets)
            return blend_priors(occupancy, priors, weights)

    def compute_logit_offsets(self, occupancy: Tensor, priors: Tensor) -> Tensor:
        """Return the offsets to the priors' log weights, (B, P, 8, 8, 8). `occupancy` is (B, 32, 32, 32)."""
        occupancy = occupancy[:, None]
        voxel_features = (occupancy, priors, occupancy * priors, occupancy - occupancy**2)
        pooled_features = [apply_separable_filter(feature, self.pooling_matrix) for feature in voxel_features]
        region_features = torch.stack(torch.broadcast_tensors(*pooled_features), dim=2)
        region_features = region_features.flatten(0, 1) + 1e-4  # (B * P, 4, 8, 8, 8), positive

        volume, prior_volume, intersection, variance = region_features.mean(dim=(2, 3, 4)).unbind(1)
        iou = intersection / (volume + prior_volume - intersection)
        global_features = torch.stack([iou, variance / volume, torch.zeros_like(iou)], dim=1)

        hidden = self.stem(region_features.sqrt())
        # The global features are rescaled from [0, 1] to [-2, 2].
        context = torch.cat([hidden.mean(dim=(2, 3, 4)), 4 * global_features - 2], dim=1)
        context = self.mlp(context)
        hidden = F.gelu(hidden + context[..., None, None, None])
        offsets = self.head(hidden)[:, 0]
        return offsets.unflatten(0, priors.shape[:2])

    def compute_prior_weights(self, offsets: Tensor) -> Tensor:
        """Return the prior weights, (B, P, 8, 8, 8). The network's weight is `1 - weights.sum(dim=1)`."""
        prior_log_odds = math.log(self.vote / offsets.shape[1] / (1 - self.vote))
        # Index 0 of axis 1 is the network, whose logit is zero.
        logits = F.pad(offsets + prior_log_odds, (0, 0, 0, 0, 0, 0, 1, 0))
        return logits.softmax(dim=1)[:, 1:]

    def compute_loss(self, logits: Tensor, priors: Tensor, shapes: Tensor, random_values: Tensor) -> Tensor:
        """Return BCE plus Dice of the blend against the (B, 32, 32, 32) `shapes`. No gradient reaches `logits`.

        On training shapes the network is too accurate to benefit from a prior. Its error on unseen shapes is simulated
        by a random translation, and by the stretch augmentation, which applies to `logits` but not to `shapes`.
        `random_values` is (B, 4), uniform in [0, 1).
        """
        logits = logits[:TRAINING_SAMPLE_COUNT]
        priors = priors[:TRAINING_SAMPLE_COUNT]
        shapes = shapes[:TRAINING_SAMPLE_COUNT]
        shift_values, negative_values = random_values[:TRAINING_SAMPLE_COUNT].split([3, 1], dim=1)

        occupancy = max_pool_grid(logits.detach().float().sigmoid())
        occupancy = translate_grids(occupancy, MAX_SHIFT_VOXELS * (2 * shift_values - 1))
        priors = insert_negatives(priors, shapes, negative_values)
        offsets = self.compute_logit_offsets(occupancy, priors)
        weights = self.compute_prior_weights(offsets)
        blended = blend_priors(occupancy, priors, weights)
        loss = compute_probability_loss(blended.flatten(1), shapes.flatten(1).float())
        return loss + OFFSET_PENALTY * offsets.square().mean()


def insert_negatives(priors: Tensor, shapes: Tensor, random_values: Tensor) -> Tensor:
    """Return `priors` as floats. (B, 1) `random_values` select samples whose last prior becomes another's shape."""
    prior_count = priors.shape[1]
    is_last = torch.arange(prior_count, device=priors.device) == prior_count - 1
    is_negative = (random_values < NEGATIVE_FRACTION) & is_last
    return torch.where(is_negative[..., None, None, None], shapes.roll(1, 0)[:, None], priors).float()


def blend_priors(occupancy: Tensor, priors: Tensor, weights: Tensor) -> Tensor:
    """Return the weighted sum of (B, N, N, N) `occupancy` and (B, P, 32, 32, 32) `priors`, as (B, N, N, N)."""
    resolution = occupancy.shape[-1]
    network_weight = upsample_trilinear(1 - weights.sum(dim=1), PRIOR_RESOLUTION)
    network_weight = upsample_trilinear(network_weight, resolution)
    weighted_priors = upsample_trilinear(weights, PRIOR_RESOLUTION) * priors
    prior_sum = upsample_trilinear(weighted_priors.sum(dim=1), resolution)
    return torch.addcmul(prior_sum, occupancy, network_weight)


def apply_separable_filter(grids: Tensor, matrix: Tensor) -> Tensor:
    """Multiply each spatial axis of (..., n, n, n) `grids` by the (n, m) `matrix`, giving (..., m, m, m).

    On a CPU this is faster than torch's 3D pooling and interpolation kernels.
    """
    output_resolution = matrix.shape[1]
    grids = grids @ matrix  # z
    grids = matrix.T @ grids  # y
    grids = matrix.T @ grids.flatten(-2)  # x
    return grids.unflatten(-1, (output_resolution, output_resolution))


def upsample_trilinear(grids: Tensor, resolution: int) -> Tensor:
    """Interpolate the last three axes of `grids` to `resolution`."""
    if grids.shape[-1] == resolution:
        return grids
    identity = torch.eye(grids.shape[-1], device=grids.device)
    interpolation_matrix = F.interpolate(identity[None], resolution, mode="linear")[0]
    return apply_separable_filter(grids, interpolation_matrix)


def max_pool_grid(occupancy: Tensor) -> Tensor:
    """Reduce (B, N, N, N) to the priors' resolution, (B, 32, 32, 32)."""
    factor = occupancy.shape[-1] // PRIOR_RESOLUTION
    if factor <= 1:
        return occupancy
    return F.max_pool3d(occupancy[:, None], factor)[:, 0]


def translate_grids(grids: Tensor, shifts: Tensor) -> Tensor:
    """Translate (B, n, n, n) `grids` by (B, 3) `shifts` in voxels, with linear interpolation and zero padding."""
    indices = torch.arange(grids.shape[-1], device=grids.device)
    for shift in shifts.unbind(1):
        distances = (indices[:, None] - indices + shift[:, None, None]).abs()
        weights = (1 - distances).clamp(min=0)
        # Each product resamples the first spatial axis and moves it last, so three restore the order of the axes.
        grids = (grids.flatten(2).mT @ weights).view(grids.shape)
    return grids
