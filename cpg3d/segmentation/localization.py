"""Localize an object: from the segmenter's logits, or an alpha channel, to a bounding box and a mask.

A box is (left, top, right, bottom) in pixels.
"""

from typing import NamedTuple

import numpy as np
from PIL import Image
from scipy import ndimage, special

from cpg3d.geometry.cropping import compute_square_box, find_object_box

PROBABILITY_MAP_SIZE = 264
"""The segmenter's logits are upsampled to this height and width."""
MAX_COMPONENT_GAP = 0.04
"""Regions closer than this fraction of the mask's size are one component."""
MIN_COMPONENT_AREA = 0.02
"""A component with less than this fraction of the largest one's area does not count towards the bounding box."""


class SegmentationPass(NamedTuple):
    """The segmenter's result for one square region of an image."""

    region: np.ndarray
    """The box of the image that `probabilities` covers."""
    probabilities: np.ndarray
    """(PROBABILITY_MAP_SIZE, PROBABILITY_MAP_SIZE), zero outside the main component."""

    def find_box(self, relative_threshold: float = 0.5) -> np.ndarray:
        """Return the image's box around the pixels with at least `relative_threshold` of the peak probability."""
        rows, columns = np.nonzero(self.probabilities >= relative_threshold * self.probabilities.max())
        map_box = np.array([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])
        left, top, right, _ = self.region
        return np.array([left, top, left, top]) + map_box * (right - left) / PROBABILITY_MAP_SIZE

    def render_mask(self, box: np.ndarray, mask_size: int) -> np.ndarray:
        """Return the (mask_size, mask_size) uint8 mask of the image's square `box`."""
        left, top, right, _ = self.region
        extent = (box - np.array([left, top, left, top])) * PROBABILITY_MAP_SIZE / (right - left)
        opacity = (2 * self.probabilities / self.probabilities.max() - 0.5).clip(0, 1)
        mask = Image.fromarray((255 * opacity).astype(np.uint8))
        mask = mask.transform((mask_size, mask_size), Image.Transform.EXTENT, extent, Image.Resampling.BILINEAR)
        return np.asarray(mask)

    def estimate_iou(self) -> float:
        """Return the expected IoU of the thresholded mask, assuming calibrated probabilities."""
        is_foreground = self.probabilities >= self.probabilities.max() / 2
        intersection = self.probabilities[is_foreground].sum()
        union = is_foreground.sum() + self.probabilities[~is_foreground].sum()
        return float(intersection / union)


def compute_probability_map(logits: np.ndarray, view: np.ndarray, crop_fraction: float) -> np.ndarray:
    """Upsample `logits`, which cover the central `crop_fraction` of the (S, S, 4) `view`, to probabilities.

    The result is (PROBABILITY_MAP_SIZE, PROBABILITY_MAP_SIZE), and zero where `view` is transparent.
    """
    map_size = (PROBABILITY_MAP_SIZE, PROBABILITY_MAP_SIZE)
    upsampled = Image.fromarray(logits).resize(map_size, Image.Resampling.BILINEAR)
    crop_box = compute_square_box((0, 0, len(view), len(view)), 1 / crop_fraction)
    alpha = Image.fromarray(view[..., 3]).resize(map_size, box=crop_box.tolist())
    return special.expit(np.asarray(upsampled)) * (np.asarray(alpha) > 127)


def find_components(mask: np.ndarray) -> np.ndarray:
    """Label the components of `mask` from 1. It is dilated first, since thin parts are often segmented in fragments."""
    dilated = ndimage.maximum_filter(mask, 1 + int(MAX_COMPONENT_GAP * max(mask.shape)))
    labels, _ = ndimage.label(dilated)
    return labels


def keep_main_component(probabilities: np.ndarray) -> np.ndarray:
    """Set `probabilities` to zero outside the component with the largest sum of squares."""
    labels = find_components(probabilities > probabilities.max() / 4)
    sums_of_squares = np.bincount(labels.ravel(), np.square(probabilities).ravel())
    main_label = 1 + sums_of_squares[1:].argmax()
    return probabilities * (labels == main_label)


def find_alpha_box(alpha: Image.Image) -> np.ndarray:
    """Return the box around the object in an alpha channel, ignoring components below MIN_COMPONENT_AREA."""
    values = np.asarray(alpha)
    labels = find_components(values > 16)
    areas = np.bincount(labels.ravel(), values.ravel())
    is_large = areas >= MIN_COMPONENT_AREA * areas.max()
    box = find_object_box(Image.fromarray(is_large[labels] * values))
    return np.array(box or (0, 0, *alpha.size))
