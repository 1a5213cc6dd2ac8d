"""Voxel file formats: binvox, NumPy arrays, and the octrees of Octree Generating Networks (OGN).

binvox and OGN order their axes [x, z, y].
The functions here take and return unpacked grids, (N, N, N), indexed [x, y, z].
"""

import re
from pathlib import Path

import numpy as np

from cpg3d.errors import UserError, wrap_errors
from cpg3d.formats.input_errors import InvalidFileError, wrap_parser_errors
from cpg3d.geometry.grids import upsample_nearest

GRID_SUFFIXES = (".binvox", ".npy")
GRID_FILE_RESOLUTIONS = (32, 64, 128, 256, 512)
MAX_BINVOX_HEADER_BYTES = 65536
MAX_BINVOX_RESOLUTION = 512
MAX_BINVOX_RUN_LENGTH = 255
BINVOX_HEADER = re.compile(
    rb"#binvox 1\r?\n"
    rb"(?:#.*\n)*"  # comments
    rb"dim (\d{1,9}) (\d{1,9}) (\d{1,9})\s*\n"
    rb"(?:.*\n){0,8}?"  # `translate` and `scale`, which are ignored
    rb"data\r?\n"
)

OCTREE_HEADER_TOKEN_COUNT = 9
OCTREE_CELL_COUNT_INDEX = 5
"""The index of the header token that holds the number of cells."""
OCTREE_OCCUPIED_VALUE = 1
MAX_OCTREE_BYTES_PER_VOXEL = 16


def read_grid_resolution(path: Path) -> int:
    """Return the resolution, one of `GRID_FILE_RESOLUTIONS`, in the header of a file with one of `GRID_SUFFIXES`."""
    if path.suffix.lower() == ".npy":
        shape = _open_npy(path).shape
    else:
        with wrap_errors(path), path.open("rb") as file:
            shape, _ = _parse_binvox_header(path, file.read(MAX_BINVOX_HEADER_BYTES))
    if shape not in [(resolution,) * 3 for resolution in GRID_FILE_RESOLUTIONS]:
        resolutions = ", ".join(map(str, GRID_FILE_RESOLUTIONS))
        raise UserError(f"{path}: the grid's shape is {shape}; expected (N, N, N), where N is one of {resolutions}")
    return shape[0]


def read_grid_file(path: Path) -> np.ndarray:
    """Read a non-empty grid from a file that `read_grid_resolution` accepts."""
    read_grid_resolution(path)
    grid = _read_npy(path) if path.suffix.lower() == ".npy" else read_binvox(path)
    if not grid.any():
        raise UserError(f"{path}: the grid is empty")
    return grid


def _open_npy(path: Path) -> np.ndarray:
    """Map the array into memory, which neither unpickles it nor allocates the size that its header declares."""
    with wrap_errors(path, InvalidFileError), wrap_parser_errors("it is not a complete .npy array of numbers"):
        return np.lib.format.open_memmap(path, "r")


def _read_npy(path: Path) -> np.ndarray:
    """Accept only binary values. Probabilities and signed distances need a threshold that only the user knows."""
    values = _open_npy(path)
    if values.dtype.kind not in "biuf":
        raise UserError(f"{path}: the array's dtype is {values.dtype}; expected booleans or real numbers")
    grid = np.asarray(values != 0)
    if np.unique(values[grid]).tolist() not in ([], [1], [255]):
        raise UserError(
            f"{path}: the values range from {values.min():g} to {values.max():g} and are not binary; "
            "apply a threshold, and save the grid as booleans"
        )
    return grid


def _parse_binvox_header(path: Path, content: bytes) -> tuple[tuple[int, ...], int]:
    """Return the grid's shape, and the offset of its data in `content`."""
    header = BINVOX_HEADER.match(content)
    if not header:
        raise UserError(f"{path}: no binvox header")
    return tuple(int(size) for size in header.groups()), header.end()


def read_binvox(path: Path) -> np.ndarray:
    """Read a binvox file: a text header, followed by run-length encoded (value, length) byte pairs."""
    with wrap_errors(path):
        if path.stat().st_size > 2 * MAX_BINVOX_RESOLUTION**3:
            raise UserError(f"{path}: the file is too large for a grid of at most {MAX_BINVOX_RESOLUTION}^3")
        content = path.read_bytes()
    shape, data_offset = _parse_binvox_header(path, content)
    resolution = shape[0]
    if len(set(shape)) > 1 or resolution > MAX_BINVOX_RESOLUTION:
        raise UserError(f"{path}: the grid's shape is {shape}; expected a cube of at most {MAX_BINVOX_RESOLUTION}^3")

    runs = np.frombuffer(content, np.uint8, offset=data_offset)
    values = runs[::2]
    lengths = runs[1::2]
    if len(values) != len(lengths) or lengths.sum(dtype=np.int64) != resolution**3:
        raise UserError(f"{path}: the runs do not sum to {resolution}^3 voxels")
    grid = np.repeat(values > 0, lengths).reshape(shape)
    return np.ascontiguousarray(grid.transpose(0, 2, 1))


def encode_binvox(grid: np.ndarray) -> bytes:
    """Return the content of a binvox file in which `grid` spans the unit cube about the origin."""
    resolution = len(grid)
    header = f"#binvox 1\ndim {resolution} {resolution} {resolution}\ntranslate -0.5 -0.5 -0.5\nscale 1\ndata\n"
    voxels = grid.transpose(0, 2, 1).ravel()
    # A run starts at each change of value, and also at regular intervals, so that its length fits in a byte.
    change_indices = np.flatnonzero(voxels[1:] != voxels[:-1]) + 1
    run_starts = np.union1d(change_indices, np.arange(0, voxels.size, MAX_BINVOX_RUN_LENGTH))
    run_lengths = np.diff(run_starts, append=voxels.size)
    runs = np.stack([voxels[run_starts], run_lengths], axis=1).astype(np.uint8)
    return header.encode() + runs.tobytes()


def read_octree(path: Path, resolution: int) -> np.ndarray:
    """Read an OGN octree: a Boost text archive of a header, followed by a (key, value) pair for each cell."""
    with wrap_errors(path, ValueError, OverflowError):
        if path.stat().st_size > MAX_OCTREE_BYTES_PER_VOXEL * resolution**3:
            raise ValueError(f"the file is too large for an octree of {resolution}^3")
        tokens = path.read_bytes().split()
        if len(tokens) < OCTREE_HEADER_TOKEN_COUNT or tokens[1] != b"serialization::archive":
            raise ValueError("not a Boost text archive")
        numbers = np.array(tokens[OCTREE_HEADER_TOKEN_COUNT:]).astype(np.int64)
        keys = numbers[::2]
        values = numbers[1::2]
        if len(keys) != len(values) or len(keys) < int(tokens[OCTREE_CELL_COUNT_INDEX]):
            raise ValueError("the file is truncated")
        return _decode_octree_keys(keys[values == OCTREE_OCCUPIED_VALUE], resolution)


def _decode_octree_keys(keys: np.ndarray, resolution: int) -> np.ndarray:
    """Return the grid in which the cells `keys`, (n,), are occupied.

    A key is a 1 bit followed by a Morton code with three bits for each level: x, z and y, from least significant.
    """
    grid = np.zeros((1, 1, 1), bool)
    decoded_count = 0
    for level in range(resolution.bit_length()):
        grid = upsample_nearest(grid, 2**level)
        bit_count = 3 * level
        level_keys = keys[(keys >> bit_count) == 1]
        bits = ((level_keys[:, None] >> np.arange(bit_count)) & 1).reshape(len(level_keys), level, 3)
        x, z, y = (bits << np.arange(level)[:, None]).sum(axis=1).T
        grid[x, y, z] = True
        decoded_count += len(level_keys)
    if decoded_count < len(keys):
        raise ValueError(f"{len(keys) - decoded_count} keys are not cells of a {resolution}^3 grid")
    return grid
