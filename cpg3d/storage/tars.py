"""WebDataset tars, and the index for reading one image without scanning them."""

import io
import json
import tarfile
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from cpg3d.errors import UserError
from cpg3d.storage.cache import DatasetFiles

VIEW_INDEX_DTYPE = np.dtype(
    [("tar", "<u4"), ("offset", "<u8"), ("size", "<u4"), ("crc32", "<u4"), ("camera", "<f4", (3, 4))]
)
"""For each view: its tar's index in the manifest, the byte range and CRC of its PNG, and its camera or NaN."""


class CorruptImageError(UserError):
    """The bytes of an image do not match the CRC in the index."""


def get_slot_view(slots: Any, shapes: Any, view_counts: Any) -> Any:
    """Return which view of each training shape is in tar number `slots` of its block. Takes integers or arrays.

    The offset by shape index gives every tar a mixture of view numbers.
    """
    return (slots + shapes) % view_counts


def write_tar(path: Path, tar_index: int, views: Iterable[tuple[bytes, dict[str, Any]]]) -> np.ndarray:
    """Write (PNG, record) pairs, and return their rows of the view index."""
    from webdataset import TarWriter

    rows = []
    with path.open("wb") as file, TarWriter(file, encoder=False, mtime=0) as writer:
        for png, record in views:
            # The key omits the shape's id, since WebDataset would cut it at a dot and merge samples.
            key = f"{record['shape']:07d}_{record['view']:02d}"
            writer.write({"__key__": key, "json": json.dumps(record).encode(), "png": png})
            # Members are written in name order, so the PNG is the last one, padded to whole blocks.
            padding = -len(png) % tarfile.BLOCKSIZE
            offset = writer.tarstream.offset - padding - len(png)
            camera = record["matrix"] or np.full((3, 4), np.nan)
            rows.append((tar_index, offset, len(png), zlib.crc32(png), camera))
    return np.array(rows, VIEW_INDEX_DTYPE)


def read_png(files: DatasetFiles, tar_name: str, offset: int, size: int, crc32: int) -> bytes:
    """Return the verified bytes of an image. If a cached tar is corrupt, it is downloaded again once."""
    png = files.read_range(tar_name, offset, size)
    is_intact = zlib.crc32(png) == crc32
    if not is_intact and files.discard_copy(tar_name):
        png = files.read_range(tar_name, offset, size)
        is_intact = zlib.crc32(png) == crc32
    if not is_intact:
        raise CorruptImageError(f"{files.root / tar_name}: the image at byte {offset} is corrupt")
    return png


def decode_png(png: bytes) -> np.ndarray:
    """Return (H, W, 4) uint8 RGBA."""
    image = Image.open(io.BytesIO(png), formats=["PNG"])
    return np.asarray(image if image.mode == "RGBA" else image.convert("RGBA"))
