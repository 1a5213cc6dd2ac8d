"""The stretch augmentation: random anisotropic scaling of bit-packed grids."""

import numba
import numpy as np
from numba import uint32

STRETCH_RANDOM_COUNT = 4
"""The random values for one sample: one that decides whether it is stretched, and one for each axis."""
STRETCH_PROBABILITY = 0.7
WORD_BITS = 32
SAMPLING_MARGIN = 0.08
"""Widens the interval that each output voxel samples, in source voxels, so that thin structures are not skipped."""


def sample_axis_scales(box_extents: np.ndarray, stretch: float, random_values: np.ndarray) -> np.ndarray:
    """Return (B, 3) ratios of source length to output length, for shapes with (B, 3) `box_extents`.

    Each axis is scaled by a factor between e^-stretch and e^stretch, and the shape is refitted to the grid.
    """
    apply_values, axis_values = np.hsplit(random_values, [1])
    is_stretched = apply_values < STRETCH_PROBABILITY
    factors = np.exp(stretch * (2 * axis_values - 1) * is_stretched)
    growth = (box_extents * factors).max(axis=1, keepdims=True) / box_extents.max(axis=1, keepdims=True)
    return growth / factors


def stretch_grid(packed: np.ndarray, axis_scales: np.ndarray) -> np.ndarray:
    """Resample an (N, N, N / 8) packed grid about its centre, with (3,) `axis_scales`.

    Along each axis, an output voxel is the union of the source voxels at both ends of its sampling interval.
    """
    if (axis_scales == 1).all():
        return packed
    resolution = len(packed)
    axis_scales = axis_scales[:, None]
    centres = (np.arange(resolution) + 0.5 - resolution / 2) * axis_scales + resolution / 2
    radii = (axis_scales - 1).clip(min=0) / 2 + SAMPLING_MARGIN
    source_indices = np.floor([centres - radii, centres + radii]).astype(int)
    lower_indices, upper_indices = source_indices
    is_inside = (upper_indices >= 0) & (lower_indices < resolution)
    source_indices = source_indices.clip(0, resolution - 1)

    z_mapping = np.zeros((resolution, resolution), bool)
    z_mapping[source_indices[:, 2], np.arange(resolution)] = is_inside[2]
    z_masks = np.packbits(z_mapping, axis=1).view(np.uint32)
    word_indices = tuple(range(resolution // WORD_BITS))
    return rescale_packed_grid(packed, source_indices, is_inside, z_masks, word_indices).view(np.uint8)


@numba.njit(cache=True)
def rescale_packed_grid(
    packed: np.ndarray,
    source_indices: np.ndarray,
    is_inside: np.ndarray,
    z_masks: np.ndarray,
    word_indices: tuple[int, ...],
) -> np.ndarray:
    """Return the resampled grid as (N, N, N / 32) words. A row is the voxels along z.

    `source_indices` is (2, 3, N): the lower and upper source index, by axis and output index. `is_inside` is (3, N).
    `z_masks[z]` is the output row for a source row in which only voxel z is set. `word_indices` has an entry for each
    word of a row: a tuple's length is a compile-time constant, so the loops over words are unrolled.
    """
    word_count = len(word_indices)
    resolution = WORD_BITS * word_count
    byte_count = resolution // 8
    # The output bits for each value of each byte of a source row.
    lookup_table = np.zeros((byte_count, 256, word_count), np.uint32)
    for byte in range(byte_count):
        for bit in range(8):
            z = 8 * byte + 7 - bit
            for value in range(1 << bit):
                for word in range(word_count):
                    lookup_table[byte, value | 1 << bit, word] = lookup_table[byte, value, word] | z_masks[z, word]

    output = np.zeros((resolution, resolution, word_count), np.uint32)
    source = packed.view(np.uint32)
    merged_row = np.zeros(word_count, np.uint32)
    for x in np.flatnonzero(is_inside[0]):
        lower_plane = source[source_indices[0, 0, x]]
        upper_plane = source[source_indices[1, 0, x]]
        output_plane = output[x]
        merged_row[:] = 0
        for y in range(resolution):
            lower_y = uint32(source_indices[0, 1, y])
            upper_y = uint32(source_indices[1, 1, y])
            has_changed = False
            for word in range(word_count):
                lower_bits = lower_plane[lower_y, word] | lower_plane[upper_y, word]
                upper_bits = upper_plane[lower_y, word] | upper_plane[upper_y, word]
                value = (lower_bits | upper_bits) * is_inside[1, y]
                has_changed |= value != merged_row[word]
                merged_row[word] = value
            # Most rows equal the previous row, whose output is then copied.
            if has_changed:
                for byte in range(byte_count):
                    value = (merged_row[byte >> 2] >> 8 * (byte & 3)) & 255
                    for word in range(word_count):
                        output_plane[y, word] |= lookup_table[byte, value, word]
            elif y > 0:
                for word in range(word_count):
                    output_plane[y, word] = output_plane[y - 1, word]
    return output
