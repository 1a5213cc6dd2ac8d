import re
from contextlib import suppress
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import encode_octree

from cpg3d.errors import UserError
from cpg3d.formats.voxels import encode_binvox, read_binvox, read_octree
from cpg3d.geometry.grids import upsample_nearest

BINVOX_HEADER = b"#binvox 1\ndim 2 2 2\ntranslate 0 0 0\nscale 1\ndata\n"


@st.composite
def grids(draw):
    """Blocks with noise, which give long runs and large octree cells as well as single voxels."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    resolution = draw(st.sampled_from([2, 4, 8, 16]))
    block_probability = draw(st.floats(0, 1))
    flip_probability = draw(st.sampled_from([0, 0.01, 0.5]))
    blocks = upsample_nearest(rng.random((2, 2, 2)) < block_probability, resolution)
    return blocks ^ (rng.random(blocks.shape) < flip_probability)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("voxels") / "shape"


def encode_all_formats(grid):
    """Return the file content and the reader for each format."""
    return [
        (encode_binvox(grid), read_binvox),
        (encode_octree(grid).encode(), partial(read_octree, resolution=len(grid))),
    ]


@given(grid=grids())
def test_binvox_round_trip(grid, path):
    path.write_bytes(encode_binvox(grid))
    assert np.array_equal(read_binvox(path), grid)


@pytest.mark.parametrize("header", [BINVOX_HEADER, BINVOX_HEADER.replace(b"\n", b"\r\n")])
def test_binvox_runs_are_in_xzy_order_and_may_be_empty(header, path):
    path.write_bytes(header + bytes([0, 1, 1, 0, 1, 1, 0, 6]))
    assert np.argwhere(read_binvox(path)).tolist() == [[0, 1, 0]]


def test_oversized_binvox_resolution_is_rejected(path):
    path.write_bytes(BINVOX_HEADER.replace(b"2 2 2", b"99999 99999 99999"))
    with pytest.raises(UserError, match="at most 512"):
        read_binvox(path)


@given(grid=grids())
def test_octree_round_trip(grid, path):
    path.write_text(encode_octree(grid))
    assert np.array_equal(read_octree(path, len(grid)), grid)


def test_octree_key_bits_are_in_xzy_order(path):
    # Key 9 is 0b1_001, an octant. Key 66 is 0b1_000_010, a voxel.
    path.write_text("22 serialization::archive 12 0 0 2 0 0 0 9 1 66 1")
    expected = np.zeros((4, 4, 4), bool)
    expected[2:, :2, :2] = True
    expected[0, 0, 1] = True
    assert np.array_equal(read_octree(path, 4), expected)


@given(grid=grids(), kept_fraction=st.floats(0, 0.99))
def test_truncated_file_is_rejected(grid, kept_fraction, path):
    for content, read_grid in encode_all_formats(grid):
        path.write_bytes(content[: int(len(content) * kept_fraction)])
        with pytest.raises(UserError, match=re.escape(str(path))):
            read_grid(path)


@given(grid=grids(), relative_offset=st.floats(0, 1), inserted_bytes=st.binary(min_size=1, max_size=30))
def test_corrupt_file_gives_a_grid_or_a_user_error(grid, relative_offset, inserted_bytes, path):
    for content, read_grid in encode_all_formats(grid):
        offset = int(len(content) * relative_offset)
        path.write_bytes(content[:offset] + inserted_bytes + content[offset:])
        with suppress(UserError):
            assert read_grid(path).shape == grid.shape
