import numpy as np
import pytest

from cpg3d.geometry.duplicates import DuplicateFinder, group_duplicates
from cpg3d.geometry.grids import compute_iou, pack_grids

BASE_COUNT = 5
VARIANT_COUNT = 8
SHAPE_COUNT = BASE_COUNT * VARIANT_COUNT
IDS = [str(index) for index in range(SHAPE_COUNT)]


@pytest.fixture(scope="module")
def packed():
    """Noisy variants of random base grids. The IoUs between variants lie on both sides of the threshold."""
    rng = np.random.default_rng(0)
    bases = rng.random((BASE_COUNT, 1, 32, 32, 32)) < 0.3
    noise = rng.random((BASE_COUNT, VARIANT_COUNT, 32, 32, 32))
    flip_probabilities = rng.uniform(0, 0.016, (BASE_COUNT, VARIANT_COUNT, 1, 1, 1))
    return pack_grids(bases ^ (noise < flip_probabilities)).reshape(SHAPE_COUNT, 32, 32, 4)


@pytest.fixture(scope="module")
def pairwise_iou(packed):
    return compute_iou(packed[:, None], packed)


def test_duplicates_match_the_pairwise_iou(packed, pairwise_iou):
    expected = pairwise_iou >= 0.95
    assert SHAPE_COUNT < expected.sum() < BASE_COUNT * VARIANT_COUNT**2
    finder = DuplicateFinder(IDS, packed)
    assert np.array_equal([finder.find_duplicates(None, grid) for grid in packed], expected)


def test_nearest_shape_matches_the_pairwise_iou(packed, pairwise_iou):
    finder = DuplicateFinder(IDS, packed)
    is_query = np.eye(SHAPE_COUNT, dtype=bool)
    actual = [finder.find_nearest(grid, excluded) for grid, excluded in zip(packed, is_query, strict=True)]
    assert actual == (pairwise_iou - is_query).argmax(axis=1).tolist()


def test_groups_contain_every_duplicate_pair(packed, pairwise_iou):
    groups = group_duplicates(IDS, packed)
    is_same_group = groups[:, None] == groups
    assert is_same_group[pairwise_iou >= 0.95].all()
    assert len(set(groups)) >= BASE_COUNT


def test_shape_with_the_same_global_id_is_a_duplicate(packed):
    assert DuplicateFinder(IDS, packed).find_duplicates(IDS[-1], packed[0])[-1]


def test_lsh_finds_the_same_groups_as_exact_search():
    rng = np.random.default_rng(0)
    coarse_grids = rng.random((60, 8, 8, 8)) < rng.uniform(0.02, 0.6, (60, 1, 1, 1))
    grids = coarse_grids.repeat(4, 1).repeat(4, 2).repeat(4, 3)
    # Dropping 3% of the voxels gives a near-duplicate, and dropping 8% does not.
    variants = grids & (rng.random(grids.shape) > rng.choice([0.03, 0.08], (60, 1, 1, 1)))
    packed = pack_grids(np.concatenate([grids, variants[..., ::-1]]))
    global_ids = ["same", "same", *[None] * 118]

    expected = group_duplicates(global_ids, packed)

    assert expected[1] == 0
    assert 75 < len(set(expected)) < 105
    assert np.array_equal(group_duplicates(global_ids, packed, max_exact_shapes=0), expected)
