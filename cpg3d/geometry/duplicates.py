"""Near-duplicate detection, without a table of all pairs.

Two shapes are near-duplicates if their 32^3 grids have an IoU of at least `NEAR_DUPLICATE_IOU`, directly or after
mirroring one, or if they have the same global id. A global id identifies a shape across datasets, as ShapeNet's ids
do; it is None for other shapes.

`packed` arguments are packed grids, (..., 32, 32, 4). The kernels read each grid as 512 words of 64 bits. A grid's
volume is its count of occupied voxels.
"""

from collections.abc import Sequence

import numba
import numpy as np
from numba import uint64

NEAR_DUPLICATE_IOU = 0.95
MAX_DIFFERENCE_FRACTION = (1 - NEAR_DUPLICATE_IOU) / (1 + NEAR_DUPLICATE_IOU)
"""The IoU reaches the threshold exactly when the differing voxels are at most this fraction of the summed volumes."""
MAX_EXACT_SHAPES = 20_000
"""Larger sets are grouped approximately, by locality-sensitive hashing (LSH) of MinHashes."""
LSH_BAND_COUNT = 32
LSH_HASHES_PER_BAND = 16
LSH_WINDOW_SIZE = 16
"""Within an LSH bucket sorted by volume, each shape is compared with this many successors."""
HASH_MULTIPLIER = 1_000_003
"""The base of the polynomial hash that combines the MinHashes of a band."""


class DuplicateFinder:
    """Compares query shapes with a fixed set of n shapes."""

    def __init__(self, ids: Sequence[str], packed: np.ndarray) -> None:
        self.ids = np.array(ids)
        self.words, self.volumes = _to_words(packed)

    def find_duplicates(
        self, global_id: str | None, packed: np.ndarray, candidates: np.ndarray | None = None
    ) -> np.ndarray:
        """Return the mask, (n,), of the near-duplicates of one shape.

        With `candidates`, an array of indices into the set, only those are compared, and the mask has its shape.
        Mirror images match, because training mirrors its samples.
        """
        (words,), (volume,) = _to_words(packed[None])
        indices = np.arange(len(self.ids)) if candidates is None else candidates
        mask = _mask_near_duplicates(words, volume, self.words, self.volumes, indices.ravel()).reshape(indices.shape)
        if global_id is None:
            return mask
        candidate_ids = self.ids if candidates is None else self.ids[candidates]
        return mask | (candidate_ids == global_id)

    def find_duplicates_batch(self, global_ids: Sequence[str | None], packed: np.ndarray) -> np.ndarray:
        """Return the masks, (B, n), of the near-duplicates of B shapes."""
        masks = [self.find_duplicates(global_id, grid) for global_id, grid in zip(global_ids, packed, strict=True)]
        return np.stack(masks)

    def find_nearest(self, packed: np.ndarray, excluded: np.ndarray) -> int:
        """Return the index of the shape that has the highest IoU with one grid, ignoring the mask `excluded`, (n,)."""
        (words,), (volume,) = _to_words(packed[None])
        return _find_highest_iou(words, volume, self.words, np.where(excluded, 0, self.volumes))


def group_duplicates(
    global_ids: Sequence[str | None], packed: np.ndarray, max_exact_shapes: int = MAX_EXACT_SHAPES
) -> np.ndarray:
    """Return each shape's group, (n,): the lowest index in its connected component of near-duplicates."""
    parents = _group_by_id(global_ids)
    words, volumes = _to_words(packed)
    if len(words) <= max_exact_shapes:
        band_keys = np.zeros((1, len(words)), np.uint64)
        window_size = len(words)
    else:
        permutations = _generate_permutations(LSH_BAND_COUNT * LSH_HASHES_PER_BAND, 64 * words.shape[1])
        band_keys = _compute_band_keys(words, permutations.reshape(LSH_BAND_COUNT, LSH_HASHES_PER_BAND, -1))
        window_size = LSH_WINDOW_SIZE

    volume_order = volumes.argsort(kind="stable")
    for keys in band_keys:
        order = volume_order[keys[volume_order].argsort(kind="stable")]
        _merge_near_duplicates(parents, order, keys, window_size, words, volumes)

    # Compress the union-find forest until every shape points to its root.
    while not np.array_equal(parents, parents[parents]):
        parents = parents[parents]
    return parents


def cluster_duplicates(packed: np.ndarray) -> np.ndarray:
    """Return each shape's cluster, (n,), as the index of the cluster's first shape.

    A cluster is that shape and its direct near-duplicates, except those of earlier clusters. Unlike a connected
    component, it cannot chain shapes that are far apart, but it can separate a pair. Identical shapes stay together.
    """
    words, volumes = _to_words(packed)
    clusters = np.arange(len(words))
    remaining = np.arange(len(words))
    while len(remaining):
        centre = remaining[0]
        is_member = _mask_near_duplicates(words[centre], volumes[centre], words, volumes, remaining)
        clusters[remaining[is_member]] = centre
        remaining = remaining[~is_member]
    return clusters


def _to_words(packed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return n packed grids as words, (n, 512), and their volumes, (n,)."""
    words = np.ascontiguousarray(packed).reshape(len(packed), -1).view(np.uint64)
    return words, np.bitwise_count(words).sum(axis=1, dtype=np.int64)


def _group_by_id(global_ids: Sequence[str | None]) -> np.ndarray:
    """Return the index of the first shape with the same global id, (n,). A shape without one gets its own index."""
    parents = np.arange(len(global_ids))
    first_indices: dict[str, int] = {}
    for index, global_id in enumerate(global_ids):
        if global_id:
            parents[index] = first_indices.setdefault(global_id, index)
    return parents


def _generate_permutations(count: int, voxel_count: int) -> np.ndarray:
    """Return fixed permutations of the voxel indices, (count, voxel_count)."""
    # RandomState's stream is frozen, so a dataset's groups do not depend on NumPy's version.
    rng = np.random.RandomState(0)
    return np.stack([rng.permutation(voxel_count).astype(np.uint16) for _ in range(count)])


@numba.njit(cache=True)
def _compute_band_keys(words: np.ndarray, permutations: np.ndarray) -> np.ndarray:
    """Return the LSH keys, (bands, n), for `permutations`, (bands, hashes, voxels).

    A MinHash is the first occupied voxel in a permutation. Each grid is united with its mirror image first, so that
    both have the same keys.
    """
    keys = np.zeros((len(permutations), len(words)), np.uint64)
    for shape in range(len(words)):
        grid = words[shape] | _mirror_words(words[shape])
        for band in range(len(permutations)):
            for permutation in permutations[band]:
                for voxel in permutation:
                    if (grid[voxel >> 6] >> uint64(voxel & 63)) & uint64(1):
                        keys[band, shape] = keys[band, shape] * uint64(HASH_MULTIPLIER) + uint64(voxel)
                        break
    return keys


@numba.njit(cache=True)
def _merge_near_duplicates(
    parents: np.ndarray, order: np.ndarray, keys: np.ndarray, window_size: int, words: np.ndarray, volumes: np.ndarray
) -> None:
    """Unite near-duplicates in the union-find forest `parents`, in place.

    `order` sorts the shapes by key and then by volume. Each is compared with its next `window_size` of equal key.
    """
    for position, first in enumerate(order):
        # Empty until a comparison needs it.
        mirrored = _mirror_words(words[first, :0])
        for second in order[position + 1 : position + 1 + window_size]:
            if keys[second] != keys[first] or volumes[first] < NEAR_DUPLICATE_IOU * volumes[second] - 1:
                break
            first_root = _find_root(parents, first)
            second_root = _find_root(parents, second)
            if first_root == second_root:
                continue
            if not len(mirrored):
                mirrored = _mirror_words(words[first])
            volume_sum = volumes[first] + volumes[second]
            other = words[second]
            if _is_near_duplicate(words[first], other, volume_sum) or _is_near_duplicate(mirrored, other, volume_sum):
                parents[max(first_root, second_root)] = min(first_root, second_root)


@numba.njit(cache=True)
def _find_root(parents: np.ndarray, shape: int) -> int:
    """Return the root of `shape` in the union-find forest `parents`, with path halving."""
    while parents[shape] != shape:
        parents[shape] = parents[parents[shape]]
        shape = parents[shape]
    return shape


@numba.njit(cache=True)
def _mirror_words(grid: np.ndarray) -> np.ndarray:
    """Mirror a grid along z by reversing the bits of each 32-bit half of a word, which is one row."""
    result = grid.copy()
    for shift in (uint64(1), uint64(2), uint64(4), uint64(8), uint64(16)):
        # 0x5555..., 0x3333..., 0x0F0F..., and so on: the low half of each group of `2 * shift` bits.
        low_mask = ~uint64(0) // ((uint64(1) << shift) + uint64(1))
        for index in range(len(grid)):
            result[index] = ((result[index] & low_mask) << shift) | ((result[index] >> shift) & low_mask)
    return result


@numba.njit(cache=True)
def _is_near_duplicate(first: np.ndarray, second: np.ndarray, volume_sum: int) -> bool:
    """Return whether the IoU of two grids reaches the threshold. Counting differences allows an early exit."""
    max_difference = MAX_DIFFERENCE_FRACTION * volume_sum
    difference = 0
    for index in range(len(first)):
        difference += _count_bits(first[index] ^ second[index])
        if difference > max_difference:
            return False
    return True


@numba.njit(cache=True)
def _mask_near_duplicates(
    query: np.ndarray, query_volume: int, words: np.ndarray, volumes: np.ndarray, indices: np.ndarray
) -> np.ndarray:
    """Return which of the grids `words[indices]` are near-duplicates of `query` or of its mirror image."""
    mirrored = _mirror_words(query)
    mask = np.zeros(len(indices), np.bool_)
    for position, shape in enumerate(indices):
        volume_sum = query_volume + volumes[shape]
        if abs(volumes[shape] - query_volume) > MAX_DIFFERENCE_FRACTION * volume_sum:
            continue
        grid = words[shape]
        mask[position] = _is_near_duplicate(query, grid, volume_sum) or _is_near_duplicate(mirrored, grid, volume_sum)
    return mask


@numba.njit(cache=True)
def _find_highest_iou(query: np.ndarray, query_volume: int, words: np.ndarray, volumes: np.ndarray) -> int:
    """Return the index of the grid with the highest IoU with `query`, or of the largest if none overlaps it.

    Grids whose entry in `volumes` is 0 are skipped.
    """
    best_shape = int(np.argmax(volumes))
    best_iou = 0.0
    for shape in range(len(words)):
        # The ratio of the volumes is an upper bound of the IoU.
        if min(query_volume, volumes[shape]) <= best_iou * max(query_volume, volumes[shape]):
            continue
        intersection = 0
        for index in range(len(query)):
            intersection += _count_bits(query[index] & words[shape, index])
        iou = intersection / (query_volume + volumes[shape] - intersection)
        if iou > best_iou:
            best_shape = shape
            best_iou = iou
    return best_shape


@numba.njit(cache=True)
def _count_bits(word: np.uint64) -> int:
    """Return the population count of `word`. LLVM compiles this loop to one instruction."""
    count = 0
    while word:
        word &= word - np.uint64(1)
        count += 1
    return count
