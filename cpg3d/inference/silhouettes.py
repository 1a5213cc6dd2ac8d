"""The object's masks in the network's image frame, as constraints on the cameras and the shape."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from cpg3d.inference.preprocessing import PreprocessedImage

SILHOUETTE_SIZE = 154
DIRECTION_COUNT = 24
DIRECTION_ANGLES = np.arange(DIRECTION_COUNT) * np.pi / (DIRECTION_COUNT / 2)
DIRECTIONS = np.stack([np.cos(DIRECTION_ANGLES), np.sin(DIRECTION_ANGLES)])
"""(2, DIRECTION_COUNT) unit vectors in the image plane."""
EMPTY_SUPPORT = -2
"""The support of an empty mask: below that of any pixel, since image coordinates are in [-1, 1]."""


class Support(NamedTuple):
    """The support function of each mask: its largest projection on each of DIRECTIONS."""

    values: np.ndarray
    """(photos, DIRECTION_COUNT), in normalized image coordinates."""
    is_valid: np.ndarray
    """(photos, DIRECTION_COUNT). False where the extreme pixel borders an invalid region, which may hide more."""


class Silhouettes(NamedTuple):
    masks: Tensor
    """(photos, 1, SILHOUETTE_SIZE, SILHOUETTE_SIZE) in [0, 1]."""
    validity: Tensor
    """The same shape. It is 0 outside a photo's bounds, and everywhere in a photo with an unreliable mask."""

    @classmethod
    def from_photos(cls, photos: Sequence[PreprocessedImage], crop_fraction: float) -> Self:
        """Resample the central `crop_fraction` of each mask, which is the region that the network sees."""
        masks = np.stack([photo.mask for photo in photos])
        alphas = np.stack([photo.view[..., 3] for photo in photos])
        # In a cut-out, transparency marks the background. In any other view, it marks padding outside the photo.
        is_cut_out = (masks == alphas).all(axis=(1, 2), keepdims=True)
        is_reliable = np.array([not photo.warnings and photo.mask.min() < 128 <= photo.mask.max() for photo in photos])
        is_valid = ((alphas > 127) | is_cut_out) & is_reliable[:, None, None]

        channels = torch.from_numpy(np.stack([masks / 255, is_valid], axis=1)).float()
        transforms = crop_fraction * torch.eye(2, 3).expand(len(photos), 2, 3)
        grid = F.affine_grid(transforms, [len(photos), 2, SILHOUETTE_SIZE, SILHOUETTE_SIZE], align_corners=False)
        cropped = F.grid_sample(channels, grid, padding_mode="border", align_corners=False)
        return cls(*cropped.split(1, dim=1))

    @property
    def photo_count(self) -> int:
        return len(self.masks)

    def compute_support(self) -> Support:
        is_inside = self.masks > 0.5
        is_truncated = (dilate_masks(is_inside.float()) > 0) & (self.validity < 0.5)
        values = np.stack([compute_mask_support(mask) for mask in is_inside[:, 0]])
        truncated_values = np.stack([compute_mask_support(mask) for mask in is_truncated[:, 0]])
        return Support(values, is_valid=truncated_values < values)


def dilate_masks(masks: Tensor) -> Tensor:
    """Dilate (photos, 1, H, W) `masks` by two pixels."""
    return F.max_pool2d(masks, kernel_size=5, stride=1, padding=2)


def compute_mask_support(mask: Tensor) -> np.ndarray:
    """Return the (DIRECTION_COUNT,) support of one boolean (SILHOUETTE_SIZE, SILHOUETTE_SIZE) mask."""
    pixel_xy = mask.nonzero().flip(1).numpy()
    coordinates = (pixel_xy + 0.5) * 2 / SILHOUETTE_SIZE - 1
    return (coordinates @ DIRECTIONS).max(axis=0, initial=EMPTY_SUPPORT)
