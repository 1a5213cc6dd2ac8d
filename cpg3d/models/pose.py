"""Estimating the camera pose of the network's input image. geometry/camera.py defines the seven pose parameters."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cpg3d.geometry.camera import Pose

HIDDEN_WIDTH = 128
POOLED_SIZE = 3
"""The height and width of the feature map that the last layer reads."""
AZIMUTH_BINS = 120
AZIMUTH_BIN_RADIANS = 2 * math.pi / AZIMUTH_BINS
HARMONICS = (1, 2, 3, 4, 6, 8)
"""The frequencies of the Fourier series that gives the azimuth logits."""
FOURIER_COEFFICIENT_COUNT = 2 * len(HARMONICS)
AZIMUTH_CONCENTRATION = 300
"""The concentration of the von Mises target distribution. Its standard deviation is about three degrees."""

POSE_MEAN = Pose(azimuth=0, elevation=0.48, roll=0, log_distance=0.9, log_scale=0.2, x=0, y=0)
POSE_STD = Pose(azimuth=1, elevation=0.15, roll=0.08, log_distance=0.5, log_scale=0.1, x=0.08, y=0.08)
"""The parameters other than the azimuth are regressed as `(value - POSE_MEAN) / POSE_STD`."""
POSE_NOISE_STD = Pose(azimuth=0.075, elevation=0.06, roll=0.025, log_distance=0.2, log_scale=0.04, x=0.025, y=0.025)
"""The typical error of an estimate."""
REGRESSION_LOSS_WEIGHT = 3
SMOOTH_L1_BETA = 0.2

HYPOTHESIS_COUNT = 6
HYPOTHESIS_INVERSE_TEMPERATURE = 0.7
"""It flattens the azimuth distribution from which the hypotheses are taken."""


class PoseEstimate(NamedTuple):
    azimuth_logits: Tensor
    """(B, AZIMUTH_BINS)."""
    regressed_parameters: Tensor
    """(B, 6): the pose parameters after the azimuth."""

    def get_hypotheses(self, count: int = HYPOTHESIS_COUNT) -> Tensor:
        """Return (count, B, 7) poses at evenly spaced azimuth quantiles, which cover every likely mode."""
        probabilities = (self.azimuth_logits * HYPOTHESIS_INVERSE_TEMPERATURE).softmax(dim=1)
        cumulative = probabilities.cumsum(dim=1)
        quantiles = (torch.arange(count, device=cumulative.device) + 0.5) / count
        bin_indices = (cumulative < quantiles[:, None, None]).sum(dim=2, keepdim=True)
        azimuths = bin_indices * AZIMUTH_BIN_RADIANS
        return torch.cat([azimuths, self.regressed_parameters.expand(count, -1, -1)], dim=-1)

    def get_mode(self) -> Tensor:
        """Return the most probable poses, (B, 7)."""
        azimuths = self.azimuth_logits.argmax(dim=1, keepdim=True) * AZIMUTH_BIN_RADIANS
        return torch.cat([azimuths, self.regressed_parameters], dim=1)

    def compute_loss(self, poses: Tensor) -> Tensor:
        """Return the loss against the true (B, 7) `poses`."""
        errors = (self.regressed_parameters - poses[:, 1:]) / create_constant(POSE_STD[1:], poses)
        regression_loss = F.smooth_l1_loss(errors, torch.zeros_like(errors), beta=SMOOTH_L1_BETA)
        azimuth_loss = compute_azimuth_loss(self.azimuth_logits, poses[:, 0], AZIMUTH_CONCENTRATION)
        return azimuth_loss + REGRESSION_LOSS_WEIGHT * regression_loss


def add_pose_noise(poses: Tensor, random_values: Tensor) -> Tensor:
    """Add truncated Gaussian noise to (B, 7) `poses`, from (B, 7) uniform `random_values`.

    The noise is at most half of the batch's standard deviation, so a parameter that is constant in a dataset gets none.
    """
    noise_std = torch.minimum(create_constant(POSE_NOISE_STD, poses), poses.std(dim=0) / 2)
    # The inverse normal CDF, on the central 99% of the distribution.
    noise = noise_std * torch.erfinv(1.98 * random_values - 0.99) * math.sqrt(2)
    return poses + noise


def create_constant(values: tuple[float, ...], reference: Tensor) -> Tensor:
    """Return `values` with the dtype and device of `reference`, without a synchronizing copy from the host."""
    return torch.stack([reference.new_full((), value) for value in values])


def build_bin_azimuths(bin_count: int, device: torch.device) -> Tensor:
    """Return the azimuth of each bin, (bin_count,), in radians."""
    return torch.arange(bin_count, device=device) * (2 * math.pi / bin_count)


def build_fourier_basis(bin_count: int, device: torch.device) -> Tensor:
    """Return the cosines and sines of each harmonic at each bin, (FOURIER_COEFFICIENT_COUNT, bin_count)."""
    angles = torch.stack([harmonic * build_bin_azimuths(bin_count, device) for harmonic in HARMONICS])
    return torch.cat([angles.cos(), angles.sin()])


def compute_azimuth_logits(coefficients: Tensor, basis: Tensor) -> Tensor:
    """Evaluate (B, FOURIER_COEFFICIENT_COUNT) `coefficients` at each bin, giving (B, bins) logits.

    The higher harmonics give the orientation of a symmetric object, independently of which face is its front.
    """
    return (coefficients[:, :, None] * basis).sum(dim=1)


def compute_azimuth_loss(logits: Tensor, azimuths: Tensor, concentration: float) -> Tensor:
    """Return the cross-entropy of (B, bins) `logits` with von Mises distributions about the true (B,) `azimuths`."""
    differences = build_bin_azimuths(logits.shape[1], azimuths.device) - azimuths[:, None]
    targets = (differences.cos() * concentration).softmax(dim=1)
    return F.cross_entropy(logits, targets)


class PaddedConv2d(nn.Conv2d):
    """Pads its input explicitly, by one pixel.

    With built-in padding, the bf16 CPU kernel leaves the gradient uninitialized for weights that overlap only padding.
    """

    def forward(self, feature_map: Tensor) -> Tensor:
        return super().forward(F.pad(feature_map, (1, 1, 1, 1)))


def build_downsampling_layers() -> list[nn.Module]:
    return [
        nn.GELU(),
        PaddedConv2d(HIDDEN_WIDTH, HIDDEN_WIDTH, kernel_size=3, stride=2, bias=False),
        nn.BatchNorm2d(HIDDEN_WIDTH),
    ]


class PoseHead(nn.Module):
    basis: Tensor
    pose_mean: Tensor
    pose_std: Tensor

    def __init__(self, in_channels: int) -> None:
        super().__init__()
        self.proj = nn.Linear(in_channels, HIDDEN_WIDTH)
        self.layers = nn.Sequential(
            *build_downsampling_layers(),
            *build_downsampling_layers(),
            nn.GELU(),
            nn.AdaptiveAvgPool2d(POOLED_SIZE),
            nn.Flatten(),
        )
        self.head = nn.Linear(POOLED_SIZE**2 * HIDDEN_WIDTH, FOURIER_COEFFICIENT_COUNT + len(POSE_MEAN[1:]))
        self.register_buffer("basis", build_fourier_basis(AZIMUTH_BINS, self.head.weight.device), persistent=False)
        self.register_buffer("pose_mean", torch.tensor(POSE_MEAN[1:]), persistent=False)
        self.register_buffer("pose_std", torch.tensor(POSE_STD[1:]), persistent=False)

    def forward(self, pixels: Tensor) -> PoseEstimate:
        """`pixels` is a (B, H, W, in_channels) feature map."""
        hidden = self.proj(pixels).permute(0, 3, 1, 2)
        hidden = self.layers(hidden)
        output = self.head(hidden).float()
        coefficients, standardized = output.tensor_split([FOURIER_COEFFICIENT_COUNT], dim=1)
        return PoseEstimate(
            azimuth_logits=compute_azimuth_logits(coefficients, self.basis),
            regressed_parameters=self.pose_mean + self.pose_std * standardized,
        )
