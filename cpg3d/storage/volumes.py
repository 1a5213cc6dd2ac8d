"""The Zarr store: bit-packed grids and ranked priors.

Grids are read by byte range, because zarr's own reader is too slow for each grid to keep a GPU busy.
"""

import json
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numcodecs import zstd

from cpg3d.errors import UserError, wrap_errors
from cpg3d.storage.cache import DatasetFiles

ZARR_STORE = "volumes.zarr"
GRIDS_PER_SHARD = 128
MAX_PRELOADED_BYTES = 2**28
"""The packed grids of one resolution are kept in memory up to this total size."""
ZSTD_CODEC: Any = {"name": "zstd", "configuration": {"level": 3, "checksum": True}}
SHARD_INDEX_SIZE = GRIDS_PER_SHARD * 16
"""A shard ends with its index, a uint64 offset and size for each chunk, and then the index's checksum."""
SHARD_CHECKSUM_SIZE = 4


def get_packed_shape(resolution: int) -> tuple[int, int, int]:
    return resolution, resolution, resolution // 8


def create_grids(root: Path, resolutions: list[int], shape_count: int) -> None:
    """Create the store, with an empty (shape_count, N, N, N / 8) array for each resolution N."""
    import zarr

    attributes = {"axes": "shape, x, y, z; z is bit-packed, high bit first"}
    store = zarr.create_group(root / ZARR_STORE, attributes=attributes)
    store.create_group("priors")
    for resolution in resolutions:
        packed_shape = get_packed_shape(resolution)
        store.create_array(
            f"grids/{resolution}",
            shape=(shape_count, *packed_shape),
            chunks=(1, *packed_shape),
            shards=(GRIDS_PER_SHARD, *packed_shape),
            dtype="uint8",
            compressors=[ZSTD_CODEC],
        )


def write_grids(root: Path, resolution: int, first_shape: int, packed_grids: np.ndarray) -> None:
    """Write (n, N, N, N / 8) grids. They must be one whole shard, so that workers never write to the same file."""
    import zarr

    array = zarr.open_array(root / ZARR_STORE / "grids" / str(resolution), mode="r+")
    array[first_shape : first_shape + len(packed_grids)] = packed_grids


class GridReader:
    """The packed grids of one resolution, by shape index."""

    def __init__(self, files: DatasetFiles, resolution: int, shape_count: int) -> None:
        self.files = files
        self.packed_shape = get_packed_shape(resolution)
        self.shape_count = shape_count
        shard_count = math.ceil(shape_count / GRIDS_PER_SHARD)
        self.shard_names = [f"{ZARR_STORE}/grids/{resolution}/c/{shard}/0/0/0" for shard in range(shard_count)]
        self.chunk_ranges: dict[str, np.ndarray] = {}
        self.preloaded_grids: np.ndarray | None = None

    def prepare_random_access(self) -> None:
        """Fetch every shard. Up to MAX_PRELOADED_BYTES, also load the grids into memory, which forked workers share."""
        if self.preloaded_grids is not None:
            return
        self.files.fetch_files(self.shard_names)
        if self.shape_count * math.prod(self.packed_shape) <= MAX_PRELOADED_BYTES:
            self.preloaded_grids = self.read(np.arange(self.shape_count))

    def prefetch_shards(self, shapes: Iterable[int]) -> None:
        self.files.prefetch_files(self.shard_names[shape // GRIDS_PER_SHARD] for shape in shapes)

    def read(self, shapes: np.ndarray) -> np.ndarray:
        """Return (*shapes.shape, N, N, N / 8) uint8 grids, for an array of shape indices."""
        if self.preloaded_grids is not None:
            return self.preloaded_grids.take(shapes, axis=0)
        packed_grids = np.empty((shapes.size, *self.packed_shape), np.uint8)
        for packed_grid, shape in zip(packed_grids, shapes.ravel().tolist(), strict=True):
            shard_index, chunk_index = divmod(shape, GRIDS_PER_SHARD)
            shard_name = self.shard_names[shard_index]
            try:
                offset, size = self.get_chunk_ranges(shard_name)[chunk_index].tolist()
                zstd.decompress(self.files.read_range(shard_name, offset, size), packed_grid)
            except (OSError, RuntimeError, ValueError, OverflowError, MemoryError) as error:
                self.files.discard_copy(shard_name)
                raise UserError(f"{self.files.root / shard_name}: grid {shape} is corrupt: {error}") from error
        return packed_grids.reshape(*shapes.shape, *self.packed_shape)

    def get_chunk_ranges(self, shard_name: str) -> np.ndarray:
        """Return the (GRIDS_PER_SHARD, 2) offsets and sizes of a shard's chunks, which are read on first use."""
        if shard_name not in self.chunk_ranges:
            offset = self.files.manifest_files[shard_name].size - SHARD_CHECKSUM_SIZE - SHARD_INDEX_SIZE
            content = self.files.read_range(shard_name, offset, SHARD_INDEX_SIZE)
            self.chunk_ranges[shard_name] = np.frombuffer(content, "<u8").reshape(-1, 2)
        return self.chunk_ranges[shard_name]


def write_prior_indices(directory: Path, prior_indices: np.ndarray) -> None:
    """Store (views, 2, top_k) shape indices as one uncompressed chunk, which a node's ranks can map and share."""
    import zarr

    zarr.create_array(
        directory,
        data=prior_indices.astype("<i4"),
        chunks=prior_indices.shape,
        compressors=None,
        attributes={"axes": "view, mirrored, rank; values are shape indices"},
        config={"write_empty_chunks": True},
    )


def read_prior_indices(files: DatasetFiles, array_name: str) -> np.ndarray:
    """Return (views, 2, top_k) shape indices. The array's metadata says whether its chunk is compressed."""
    with wrap_errors(f"{files.root / array_name} is corrupt", RuntimeError, ValueError, KeyError):
        metadata = json.loads(files.fetch_file(f"{array_name}/zarr.json").read_bytes())
        chunk_path = files.fetch_file(f"{array_name}/c/0/0/0")
        is_compressed = len(metadata["codecs"]) != 1
        content = zstd.decompress(chunk_path.read_bytes()) if is_compressed else np.memmap(chunk_path, mode="r")
        return np.frombuffer(content, "<i4").reshape(metadata["shape"])
