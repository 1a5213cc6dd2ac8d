"""Rejecting a large mesh file by its face count, in constant memory and before it is parsed.

Each count is a lower bound, and a file that is too damaged to count has 0. The readers check the exact count.
"""

import json
import re
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO

import numpy as np

from cpg3d.formats.input_errors import InvalidFileError
from cpg3d.formats.meshes.files import GLB_JSON_LENGTH_FIELD, GLB_JSON_OFFSET, MAX_BYTES, MAX_FACES
from cpg3d.formats.meshes.sanitizing import STL_COMMENT_BYTES, STL_FACE_BYTES, STL_HEADER_BYTES, split_off_header

MIN_SCANNED_BYTES = 2 * MAX_FACES
"""A smaller file is quick to parse, and has fewer than MAX_FACES faces unless it is compressed or has instances."""
CHUNK_BYTES = 2**20
GLTF_TRIANGLES_MODE = 4
DAMAGED_FILE_ERRORS = (
    InvalidFileError,
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
    EOFError,
    RuntimeError,
    zipfile.BadZipFile,
    zlib.error,
)


def check_stored_face_count(path: Path) -> None:
    """Raise `InvalidFileError` if the file at `path` stores more than MAX_FACES triangles."""
    iter_counts = COUNTERS.get(path.suffix.lower())
    if not (iter_counts and path.is_file() and MIN_SCANNED_BYTES <= path.stat().st_size <= MAX_BYTES):
        return
    face_count = 0
    with path.open("rb") as file, suppress(*DAMAGED_FILE_ERRORS):
        for count in iter_counts(file):
            face_count += count
            if face_count > MAX_FACES:
                break
    if face_count > MAX_FACES:
        raise InvalidFileError(f"at least {face_count:,} faces; the limit is {MAX_FACES:,}")


def _iter_chunks(file: IO[bytes]) -> Iterator[bytes]:
    """Yield chunks that end at a line break, unless a line is longer than CHUNK_BYTES."""
    while chunk := file.read(CHUNK_BYTES):
        yield chunk + file.readline(CHUNK_BYTES)


def _iter_obj_counts(file: IO[bytes]) -> Iterator[int]:
    """A face with n vertices is n - 2 triangles."""
    for chunk in _iter_chunks(file):
        if b"f" not in chunk:
            continue
        text = re.sub(rb"#[^\r\n]*", b"", chunk) if b"#" in chunk else chunk
        characters = np.frombuffer(b"\n" + text + b"\n\n\n", np.uint8)
        is_space = characters <= ord(" ")
        token_ends = np.flatnonzero(is_space[1:] > is_space[:-1])
        line_breaks = np.flatnonzero((characters[:-2] == ord("\n")) | (characters[:-2] == ord("\r")))
        token_counts = np.diff(np.searchsorted(token_ends, line_breaks))
        is_face = (characters[line_breaks[:-1] + 1] == ord("f")) & is_space[line_breaks[:-1] + 2]
        yield int((token_counts[is_face] - 3).clip(min=0).sum())


def _iter_stl_counts(file: IO[bytes]) -> Iterator[int]:
    declared_count = int.from_bytes(file.read(STL_HEADER_BYTES)[STL_COMMENT_BYTES:], "little")
    # Text in the position of the count is a number that no file within MAX_BYTES could hold.
    if STL_FACE_BYTES * declared_count <= MAX_BYTES:
        yield declared_count
    else:
        yield from (chunk.count(b"endfacet") for chunk in _iter_chunks(file))


def _iter_ply_counts(file: IO[bytes]) -> Iterator[int]:
    header, _, _ = file.read(CHUNK_BYTES).partition(b"end_header")
    yield from map(int, re.findall(rb"\nelement +face +(\d{1,99})", header))


def _iter_off_counts(file: IO[bytes]) -> Iterator[int]:
    _, face_count, _ = split_off_header(file.read(CHUNK_BYTES))
    yield face_count


def _iter_glb_counts(file: IO[bytes]) -> Iterator[int]:
    """Count each mesh that a node uses once."""
    json_length = int.from_bytes(file.read(GLB_JSON_OFFSET)[GLB_JSON_LENGTH_FIELD], "little")
    document = json.loads(file.read(min(json_length, MAX_BYTES)))
    for mesh_index in {node["mesh"] for node in document["nodes"] if "mesh" in node}:
        for primitive in document["meshes"][mesh_index]["primitives"]:
            if primitive.get("mode", GLTF_TRIANGLES_MODE) == GLTF_TRIANGLES_MODE:
                yield document["accessors"][primitive.get("indices", primitive["attributes"]["POSITION"])]["count"] // 3


def _iter_collada_counts(file: IO[bytes]) -> Iterator[int]:
    for chunk in _iter_chunks(file):
        yield from map(int, re.findall(rb'<(?:triangles|polylist) [^>]*?count="(\d{1,99})"', chunk))


def _iter_3mf_counts(file: IO[bytes]) -> Iterator[int]:
    with zipfile.ZipFile(file) as archive:
        for member in archive.infolist():
            if member.filename.lower().endswith(".model") and member.file_size <= MAX_BYTES:
                with archive.open(member) as model_file:
                    yield from (chunk.count(b"<triangle ") for chunk in _iter_chunks(model_file))


COUNTERS: dict[str, Callable[[IO[bytes]], Iterable[int]]] = {
    ".obj": _iter_obj_counts,
    ".stl": _iter_stl_counts,
    ".ply": _iter_ply_counts,
    ".off": _iter_off_counts,
    ".glb": _iter_glb_counts,
    ".dae": _iter_collada_counts,
    ".3mf": _iter_3mf_counts,
}
"""By suffix, a function that yields the triangle counts of a file's parts."""
