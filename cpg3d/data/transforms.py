"""Converting stored bytes to network inputs on the device, with optional augmentation."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from cpg3d.config.schema import AugmentConfig
from cpg3d.geometry.camera import crop_cameras, mirror_cameras
from cpg3d.geometry.cropping import BACKGROUND_GREY

# The columns of `Augmentation.random_values`. Changing them changes every run that is resumed across the change.
BACKGROUND_COLUMNS = slice(0, 3)
ZOOM_COLUMNS = slice(3, 4)
SHIFT_COLUMNS = slice(4, 6)
COLOUR_COLUMNS = slice(6, 9)
CHANNEL_SHUFFLE_COLUMNS = slice(9, 10)
POSE_COLUMNS = slice(10, 17)
FUSION_COLUMN = 17

IMAGE_RANDOM_COUNT = POSE_COLUMNS.start
"""The number of leading columns that affect the image."""
AUGMENTATION_RANDOM_COUNT = FUSION_COLUMN + 1
GATE_RANDOM_COUNT = 4
"""The random values that `Gate.compute_loss` needs for each sample."""
MAX_BACKGROUND_OFFSET = 15
"""The largest change to a background channel, out of 255, when `augment.background` is 1."""
MIN_FUSED_SAMPLES = 2
"""BatchNorm in the prior encoder needs two samples."""


class Augmentation(NamedTuple):
    config: AugmentConfig
    random_values: Tensor
    """(B, AUGMENTATION_RANDOM_COUNT), uniform in [0, 1)."""

    def get_signed_values(self, columns: slice) -> Tensor:
        """Return `columns` of the random values, rescaled to [-1, 1)."""
        return 2 * self.random_values[:, columns] - 1

    def get_crop_window(self, crop: float) -> tuple[Tensor, Tensor]:
        """Return the (B, 2) centres and (B, 1) half widths of the crops, in view coordinates from -1 to 1."""
        zoom = 1 + self.config.zoom * self.get_signed_values(ZOOM_COLUMNS)
        centres = 2 * self.config.shift * self.get_signed_values(SHIFT_COLUMNS)
        return centres, crop * zoom

    def transform_cameras(self, cameras: Tensor, crop: float, mirrored: Tensor) -> Tensor:
        """Convert the (B, 3, 4) cameras of stored views to those of the images from `preprocess_images`."""
        centres, half_widths = self.get_crop_window(crop)
        cameras = crop_cameras(cameras, centres, half_widths, torch)
        return torch.where(mirrored[:, None, None], mirror_cameras(cameras, torch), cameras)

    def get_pose_random_values(self) -> Tensor:
        """Return (B, 7) values for `add_pose_noise`."""
        return self.random_values[:, POSE_COLUMNS]

    def sample_fusion_indices(self) -> Tensor | None:
        """Return the indices of the samples that keep their fused feature, or None if all do.

        Their number is constant, so that the step is compiled once.
        """
        batch_size = len(self.random_values)
        fused_count = max(MIN_FUSED_SAMPLES, round(batch_size * (1 - self.config.drop_fused)))
        if fused_count >= batch_size:
            return None
        return self.random_values[:, FUSION_COLUMN].topk(fused_count).indices


def preprocess_images(
    rgba: Tensor, crop: float, size: int, mirrored: Tensor | None = None, augmentation: Augmentation | None = None
) -> Tensor:
    """Composite (B, H, W, 4) uint8 views on the background, crop them, and resize them.

    Return channels-last (B, 3, size, size) images in [0, 1]. `crop` is the fraction of the width that is kept, and
    `mirrored` is a (B,) mask of the images to flip horizontally.
    """
    pixels = rgba.permute(0, 3, 1, 2).contiguous() / 255
    colour = pixels[:, :3]
    alpha = pixels[:, 3:]
    half_widths = pixels.new_full((len(rgba), 1), crop)
    centres = pixels.new_zeros(len(rgba), 2)
    background = pixels.new_full((1, 1), BACKGROUND_GREY)
    if augmentation:
        config = augmentation.config
        max_offset = MAX_BACKGROUND_OFFSET * config.background
        background = background + max_offset * augmentation.get_signed_values(BACKGROUND_COLUMNS)
        centres, half_widths = augmentation.get_crop_window(crop)
        if config.colour or config.shuffle_channels:
            colour = augment_colour(colour, augmentation)
    images = torch.lerp(background[..., None, None] / 255, colour, alpha)

    row_offsets = half_widths * (torch.arange(size, device=rgba.device) * 2 + 1 - size) / size
    column_offsets = row_offsets
    if mirrored is not None:
        column_offsets = torch.where(mirrored[:, None], -row_offsets, row_offsets)
    x = column_offsets + centres[:, :1]
    y = row_offsets + centres[:, 1:]
    sampling_grid = torch.stack(torch.broadcast_tensors(x[:, None, :], y[:, :, None]), dim=-1)
    images = F.grid_sample(images, sampling_grid, padding_mode="border", align_corners=False)
    return images.contiguous(memory_format=torch.channels_last)


def augment_colour(colour: Tensor, augmentation: Augmentation) -> Tensor:
    """Shuffle the channels of (B, 3, H, W) `colour`, and jitter its saturation, contrast and brightness."""
    config = augmentation.config
    factors = 1 + config.colour * augmentation.get_signed_values(COLOUR_COLUMNS)
    brightness, contrast, saturation = factors[..., None, None].split(1, dim=1)
    if config.shuffle_channels:
        # Values below 1 select the shuffled samples: half have their channels rotated, and half reversed.
        selector = augmentation.random_values[:, CHANNEL_SHUFFLE_COLUMNS, None, None] / config.shuffle_channels
        rotated = colour.roll(1, dims=1)
        colour = torch.where(selector < 1, colour.flip(1), colour)
        colour = torch.where(selector < 0.5, rotated, colour)
    colour = torch.lerp(colour.mean(dim=1, keepdim=True), colour, saturation)
    colour = (colour - 0.5) * contrast + 0.5
    return (colour * brightness).clamp(0, 1)


def unpack_bits(packed: Tensor, mirrored: Tensor | None = None) -> Tensor:
    """Unpack (B, ..., N / 8) bytes to (B, ..., N) zeros and ones. The (B,) mask `mirrored` reverses the last axis."""
    little_endian_shifts = torch.arange(8, dtype=torch.uint8, device=packed.device)
    shifts = 7 - little_endian_shifts
    if mirrored is not None:
        # Reversing the bytes and their bit order is cheaper than reversing the unpacked voxels.
        mirrored = mirrored.view(-1, *[1] * (packed.ndim - 1))
        packed = torch.where(mirrored, packed.flip(-1), packed)
        shifts = torch.where(mirrored[..., None], little_endian_shifts, shifts)
    bits = (packed[..., None] >> shifts) & 1
    return bits.flatten(-2)
