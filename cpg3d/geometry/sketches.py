"""Fixed-size sketches of 32^3 grids, which identify near-duplicates without storing the grids.

These are odd sketches (Mitzenmacher, Pagh and Pham, "Efficient Estimation for High Similarities using Odd Sketches",
2014). Each voxel belongs to one of `SKETCH_BITS` bins, and a bit is the parity of its bin's occupied voxels. The XOR
of two sketches is then the sketch of the voxels in which the grids differ, and its set bits estimate their count.
"""

from functools import cache

import numpy as np

from cpg3d.config.schema import PRIOR_RESOLUTION
from cpg3d.geometry.duplicates import MAX_DIFFERENCE_FRACTION
from cpg3d.geometry.grids import pack_grids, unpack_grids

SKETCH_BITS = 2048
VOXELS_PER_BIN = PRIOR_RESOLUTION**3 // SKETCH_BITS
BATCH_SIZE = 256


@cache
def _get_bin_voxels() -> np.ndarray:
    """Return the voxel indices of the bins, (VOXELS_PER_BIN, SKETCH_BITS)."""
    # Stored sketches depend on this permutation. RandomState's stream is the same in every version of NumPy.
    return np.random.RandomState(0).permutation(PRIOR_RESOLUTION**3).reshape(VOXELS_PER_BIN, SKETCH_BITS)


def compute_sketches(packed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the sketches, (n, SKETCH_BITS / 8) uint8, and the occupied voxel counts, (n,), of n packed grids."""
    sketches = np.empty((len(packed), SKETCH_BITS // 8), np.uint8)
    volumes = np.empty(len(packed), np.int32)
    for start in range(0, len(packed), BATCH_SIZE):
        batch = slice(start, start + BATCH_SIZE)
        voxels = unpack_grids(packed[batch]).reshape(-1, PRIOR_RESOLUTION**3)
        sketches[batch] = np.bitwise_xor.reduce(pack_grids(voxels.take(_get_bin_voxels(), axis=1)), axis=1)
        volumes[batch] = np.bitwise_count(packed[batch]).sum(axis=(1, 2, 3))
    return sketches, volumes


def find_sketch_duplicates(packed: np.ndarray, sketches: np.ndarray, volumes: np.ndarray) -> np.ndarray:
    """Return the mask, (n,), of the n sketched shapes that nearly duplicate one packed grid or its mirror image."""
    mirrored = pack_grids(unpack_grids(packed)[..., ::-1])
    query_sketches, (volume, _) = compute_sketches(np.stack([packed, mirrored]))
    max_differences = MAX_DIFFERENCE_FRACTION * (volumes + volume)
    # The difference of the volumes is a lower bound of the count of differing voxels.
    mask = np.abs(volumes - volume) <= max_differences
    differing_bits = sketches[mask].view(np.uint64) ^ query_sketches.view(np.uint64)[:, None]
    bit_counts = np.bitwise_count(differing_bits).sum(axis=2).min(axis=0)
    # The expected count of set bits, if each voxel differs independently with this probability.
    probabilities = max_differences[mask] / PRIOR_RESOLUTION**3
    max_bit_counts = SKETCH_BITS / 2 * (1 - (1 - 2 * probabilities) ** VOXELS_PER_BIN)
    mask[mask] = bit_counts <= max_bit_counts
    return mask
