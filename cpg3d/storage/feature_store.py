"""A store of equally long byte rows by key, for the backbone's feature maps: immutable files, and a part in memory."""

import hashlib
import zlib
from pathlib import Path

import numpy as np

from cpg3d.runtime.files import atomic_path

KEY_BYTES = 16
ROWS_PER_FILE = 256


class FeatureStore:
    """Reads the files in `directory`. Rows that are added are written there if `is_writable`, or else kept in memory.

    Several processes may write at once, since a file is named after its keys. A damaged row counts as missing.
    """

    def __init__(self, directory: Path | None, max_bytes: float, is_writable: bool) -> None:
        """`max_bytes` limits the files if `is_writable`, and otherwise the rows in memory."""
        self.directory = directory
        self.is_writable = is_writable
        self.free_bytes = max_bytes
        self.unwritten_rows: dict[bytes, np.ndarray] = {}
        self.locations: dict[bytes, tuple[Path, int, int, int]] = {}
        """For each written row: its file, offset, size and CRC-32."""
        for path in sorted(directory.glob("*.npy")) if directory else ():
            self._index_file(path)

    def __contains__(self, key: bytes) -> bool:
        return key in self.unwritten_rows or key in self.locations

    def read_row(self, key: bytes) -> np.ndarray | None:
        """Return the uint8 row of `key`, or None."""
        if key not in self.locations:
            return self.unwritten_rows.get(key)
        path, offset, size, expected_crc32 = self.locations[key]
        try:
            row = np.fromfile(path, np.uint8, size, offset=offset)
        except OSError:
            row = np.empty(0, np.uint8)
        if zlib.crc32(row.data) == expected_crc32:
            return row
        del self.locations[key]
        return None

    def add_row(self, key: bytes, row: np.ndarray) -> None:
        """Keep a copy of the uint8 `row`, unless the store is full."""
        if key in self or row.nbytes > self.free_bytes:
            return
        self.free_bytes -= row.nbytes
        self.unwritten_rows[key] = row.copy()
        if len(self.unwritten_rows) >= ROWS_PER_FILE:
            self.flush_rows()

    def flush_rows(self) -> None:
        """Write the rows in memory as one file, if the store is writable."""
        if not (self.is_writable and self.directory and self.unwritten_rows):
            return
        keys = b"".join(self.unwritten_rows)
        rows = np.stack(list(self.unwritten_rows.values()))
        record = np.empty(1, _build_file_dtype(*rows.shape))
        record["keys"] = np.frombuffer(keys, np.uint8).reshape(-1, KEY_BYTES)
        record["crc32"] = [zlib.crc32(row.data) for row in rows]
        record["rows"] = rows
        path = self.directory / f"{compute_key(keys).hex()}.npy"
        with atomic_path(path, durable=False) as temporary_path:
            np.save(temporary_path, record)
        self.unwritten_rows.clear()
        # `_index_file` counts these bytes again.
        self.free_bytes += rows.nbytes
        self._index_file(path)

    def _index_file(self, path: Path) -> None:
        """Add the rows of `path` to `locations`. A truncated or unreadable file is skipped."""
        try:
            record = np.load(path, mmap_mode="r")
            row_count, row_bytes = record.dtype["rows"].shape
        except (OSError, ValueError, EOFError, KeyError):
            return
        first_offset = record.offset + record.dtype.fields["rows"][1]
        keys = np.array(record["keys"][0])
        for index, crc32 in enumerate(record["crc32"][0].tolist()):
            self.locations[keys[index].tobytes()] = (path, first_offset + index * row_bytes, row_bytes, crc32)
        if self.is_writable:
            self.free_bytes -= row_count * row_bytes


def compute_key(content: bytes | memoryview) -> bytes:
    return hashlib.sha256(content).digest()[:KEY_BYTES]


def _build_file_dtype(row_count: int, row_bytes: int) -> np.dtype:
    """A file is one record. Its keys come first, so that indexing it reads two pages."""
    return np.dtype(
        [
            ("keys", np.uint8, (row_count, KEY_BYTES)),
            ("crc32", "<u4", (row_count,)),
            ("rows", np.uint8, (row_count, row_bytes)),
        ]
    )
