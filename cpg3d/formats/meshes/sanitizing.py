"""Rewriting mesh files to the subset of each format that Assimp reads correctly.

Input that Assimp would silently misread, and that cannot be repaired, raises `InvalidFileError`.
The patterns assume text from `decode_text`, in which a line feed precedes every line.
"""

import codecs
import io
import re
import zipfile
from bisect import bisect
from collections.abc import Sequence
from contextlib import suppress

import mapbox_earcut
import numpy as np

from cpg3d.formats.input_errors import InvalidFileError, wrap_parser_errors
from cpg3d.formats.meshes.files import MAX_BYTES, MeshFiles, check_face_count, check_vertex_indices, read_limited_bytes

MATERIAL_LIBRARY_NAME = "mesh.mtl"
"""The only material library that a sanitized OBJ references."""
OBJ_VERTEX = re.compile(r"\nv +(\S+) +(\S+) +(\S+)")
OBJ_POLYGON = re.compile(r"\nf((?: +\S+){5,})")
"""A face with at least five vertices."""
OBJ_IGNORED_STATEMENT = re.compile(r"\n(?:(?:mtllib|[lp]\S*) [^\n]*|f(?: +\S+){0,2} *(?=\n))")
"""A material library, a line, a point, or a face with fewer than three vertices."""
LARGE_NUMBER = re.compile(r"-?\d{4}|.*[eE]\+?0*[3-9]")
"""A number with four integer digits, or with an exponent that starts with 3 to 9."""

STL_COMMENT_BYTES = 80
STL_HEADER_BYTES = 84
"""The comment, and the face count as uint32."""
STL_FACE_BYTES = 50


def decode_text(content: bytes) -> str:
    """Decode UTF-8 or UTF-16 to text without CRs, tabs, NULs or indentation, and with a line feed at each end."""
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = content.decode("utf-16" if is_utf16 else "utf-8-sig", "replace")
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    text = text.replace("\t", " ").replace("\0", "")
    return re.sub("\n +", "\n", f"\n{text}\n")


def _parse_numbers[T: (int, float)](tokens: Sequence[str], number_type: type[T]) -> list[T]:
    try:
        return list(map(number_type, tokens))
    except ValueError:
        raise InvalidFileError(f"expected {number_type.__name__} values; found {' '.join(tokens)!r:.80}") from None


def sanitize_obj(text: str, files: MeshFiles) -> tuple[str, str]:
    """Return the sanitized OBJ, and its concatenated material libraries, to be saved as `MATERIAL_LIBRARY_NAME`."""
    if "#" in text:
        # Remove trailing comments.
        text = re.sub(r"(\n(?:f|v|vt|vn) [^\n#]*)#[^\n]*", r"\1", text)
    if "\\" in text:
        # Join continuation lines.
        text = re.sub(r"\\ *\n", " ", text)
    if re.search(r"\nf (?:[^\n]* )?0[ /\n]", text):
        raise InvalidFileError("a face has vertex index 0, but OBJ indices start at 1")
    if "\nf " not in text:
        raise InvalidFileError("it has no faces")
    materials = _read_material_libraries(text, files)

    # Faces may reference texture coordinates or normals that the file does not contain.
    if "\nvt " not in text:
        text = re.sub(r"( -?\d+)/[-\d/]*", r"\1", text)
    elif "\nvn " not in text:
        text = re.sub(r"( -?\d+/-?\d*)/-?\d*", r"\1", text)
    text = OBJ_IGNORED_STATEMENT.sub("", text)
    text = _translate_to_origin(text)
    text = _triangulate_polygons(text)
    return f"mtllib {MATERIAL_LIBRARY_NAME}{text}", materials


def _read_material_libraries(text: str, files: MeshFiles) -> str:
    """Return the concatenated material libraries that the OBJ `text` references."""
    materials = ""
    for argument in dict.fromkeys(re.findall(r"\nmtllib +([^\n]*\S)", text)):
        # The argument is either one name that may contain spaces, or several names.
        names = [argument] if files.resolve_reference(argument) else re.split(r"(?i)(?<=\.mtl) +", argument)
        for name in names:
            path = files.resolve_reference(name) or files.resolve_reference(f"{files.path.stem}.mtl")
            if path is None:
                files.missing_names.append(name)
                continue
            files.search_directories.append(path.parent)
            materials += decode_text(read_limited_bytes(path))
    # Exporters disagree on whether `Tr` is transparency or opacity, whereas `d` is always opacity.
    if "\nd " in materials:
        materials = re.sub(r"\nTr [^\n]*", "", materials)
    return materials


def _translate_to_origin(text: str) -> str:
    """Move the first vertex to the origin if it has a large coordinate. CAD and survey data exceed float32."""
    first_vertex = OBJ_VERTEX.search(text)
    if not first_vertex or not any(LARGE_NUMBER.match(coordinate) for coordinate in first_vertex.groups()):
        return text
    origin_x, origin_y, origin_z = _parse_numbers(first_vertex.groups(), float)

    def translate_vertex(vertex: re.Match[str]) -> str:
        x, y, z = _parse_numbers(vertex.groups(), float)
        return f"\nv {x - origin_x} {y - origin_y} {z - origin_z}"

    return OBJ_VERTEX.sub(translate_vertex, text)


def _triangulate_polygons(text: str) -> str:
    """Replace each `OBJ_POLYGON` with triangles. Assimp 5 drops part of a polygon that is small or has a hole."""
    if not OBJ_POLYGON.search(text):
        return text
    vertex_offsets = [vertex.start() for vertex in OBJ_VERTEX.finditer(text)]
    vertices = np.array([_parse_numbers(tokens, float) for tokens in OBJ_VERTEX.findall(text)])

    def replace_polygon(polygon: re.Match[str]) -> str:
        tokens = polygon[1].split()
        obj_indices = np.array(_parse_numbers([token.partition("/")[0] for token in tokens], int))
        # A negative index is relative to the vertices that precede the face.
        preceding_count = bisect(vertex_offsets, polygon.start())
        indices = np.where(obj_indices < 0, preceding_count + obj_indices, obj_indices - 1)
        check_vertex_indices(indices, len(vertices))
        triangles = _triangulate_polygon(vertices[indices])
        return "".join(f"\nf {tokens[i]} {tokens[j]} {tokens[k]}" for i, j, k in triangles.tolist())

    return OBJ_POLYGON.sub(replace_polygon, text)


def _triangulate_polygon(points: np.ndarray) -> np.ndarray:
    """Return triangles, (T, 3) indices into the polygon's `points`, (n, 3), with the polygon's winding."""
    points = points - points[0]
    normal = np.cross(points, np.roll(points, -1, axis=0)).sum(axis=0)
    projected = np.ascontiguousarray(np.delete(points, np.abs(normal).argmax(), axis=1))
    ring_ends = np.array([len(points)], np.uint32)
    triangles = mapbox_earcut.triangulate_float64(projected, ring_ends).reshape(-1, 3)
    first, second, third = points[triangles.T]
    is_reversed = np.cross(second - first, third - first) @ normal < 0
    return np.where(is_reversed[:, None], triangles[:, ::-1], triangles)


def sanitize_stl(content: bytes) -> bytes:
    """Return an ASCII STL as one lower-case solid, or a binary STL without its comment and its trailing padding."""
    face_count = int.from_bytes(content[STL_COMMENT_BYTES:STL_HEADER_BYTES], "little")
    binary_size = STL_HEADER_BYTES + STL_FACE_BYTES * face_count
    # The comment of a binary file may also start with "solid".
    if len(content) != binary_size and re.match(r"(?is)\s*solid.*?\n(facet|endsolid)", decode_text(content[:4096])):
        return _sanitize_ascii_stl(content)
    if len(content) < binary_size:
        raise InvalidFileError(f"the file is truncated, or is not STL: {face_count:,} faces need {binary_size:,} bytes")
    check_face_count(face_count)
    trailing_data = content[binary_size:].strip(b"\0 \r\n\x1a")
    if len(trailing_data) >= STL_FACE_BYTES:
        raise InvalidFileError(f"the file contains more than the {face_count:,} faces that its header declares")
    return bytes(STL_COMMENT_BYTES) + content[STL_COMMENT_BYTES:binary_size]


def _sanitize_ascii_stl(content: bytes) -> bytes:
    text = decode_text(content).lower()
    _, _, after_last_facet = text.rpartition("endfacet")
    if "endsolid" not in after_last_facet:
        raise InvalidFileError("the file is truncated: `endsolid` is missing")
    facets = re.sub(r"\n(end)?solid[^\n]*", "", text)
    return f"solid mesh{facets}endsolid mesh\n".encode("ascii", "replace")


def sanitize_ply(content: bytes) -> bytes:
    """Check a PLY's element counts, and normalize the whitespace of an ASCII file."""
    header, terminator, body = content.removeprefix(codecs.BOM_UTF8).partition(b"end_header")
    element_counts = {name: int(count) for name, count in re.findall(rb"element +(\S+) +(\d{1,99})", header)}
    if terminator and not element_counts.get(b"face") and not element_counts.get(b"tristrips"):
        raise InvalidFileError("it has no faces")
    check_face_count(element_counts.get(b"face", 0))
    # Assimp allocates memory for the declared counts before it reads the data.
    if sum(element_counts.values()) > len(body):
        raise InvalidFileError(
            f"the file is truncated: {sum(element_counts.values()):,} elements in {len(body):,} bytes"
        )

    if b"format ascii" not in header:
        # Assimp would skip a first data byte of LF, FF or CR as part of the header's line break. In a little-endian
        # file it is the least significant byte of a coordinate, so replacing it has a negligible effect.
        body_start = re.sub(rb"^(\r?\n)[\n\f\r]", b"\\1\x0e", body[:3])
        return header + terminator + body_start + body[3:]

    rows = [row for row in decode_text(body).strip().split("\n") if row]
    last_element = next(reversed(element_counts), None)
    _check_row_count(rows, sum(element_counts.values()), ends_with_face=last_element == b"face")
    return (decode_text(header + terminator).lstrip() + "\n".join(rows) + "\n").encode()


def split_off_header(content: bytes) -> tuple[int, int, str]:
    """Return an OFF file's vertex count, its face count, and its remaining text without comments."""
    text = re.sub("#[^\n]*", "", decode_text(content))
    # ModelNet's files have no line break between the keyword and the counts.
    header = re.match(r"\s*(?:\w*OFF)?\s*(?P<vertex_count>\d{1,99}) +(?P<face_count>\d{1,99})[^\n]*\n", text)
    if not header:
        raise InvalidFileError("it has no OFF header")
    return int(header["vertex_count"]), int(header["face_count"]), text[header.end() :]


def convert_off_to_obj(content: bytes) -> str:
    """Return an OFF file as OBJ text. Assimp's OFF reader drops large polygons and accepts invalid indices."""
    vertex_count, face_count, body = split_off_header(content)
    check_face_count(face_count)
    rows = [row for row in body.split("\n") if row.strip()]
    _check_row_count(rows, vertex_count + face_count, ends_with_face=True)

    lines = ["v " + " ".join(row.split()[:3]) for row in rows[:vertex_count]]
    return "\n".join(["", *lines, ""]) + _convert_off_faces(rows[vertex_count : vertex_count + face_count])


def _convert_off_faces(rows: list[str]) -> str:
    """Return an OBJ line for each of `rows`: a count, that many zero-based vertex indices, and an optional colour."""
    if rows and rows[0].startswith("3 "):
        # Most files have only triangles, which NumPy parses several times faster.
        with suppress(ValueError):
            table = np.loadtxt(rows, np.int64, usecols=range(4), ndmin=2)
            if (table[:, 0] == 3).all():
                return ("f %d %d %d\n" * len(table)) % tuple((table[:, 1:] + 1).ravel().tolist())
    lines = []
    for row in rows:
        count_token, *tokens = row.split()
        (index_count,) = _parse_numbers([count_token], int)
        lines.append("f " + " ".join(str(index + 1) for index in _parse_numbers(tokens[:index_count], int)) + "\n")
    return "".join(lines)


def _check_row_count(rows: list[str], expected_count: int, ends_with_face: bool) -> None:
    """Raise `InvalidFileError` for fewer than `expected_count` non-blank rows, or for an incomplete last face."""
    rows = [row for row in rows if row.strip()]
    if len(rows) < expected_count:
        raise InvalidFileError(f"the file is truncated: it has {len(rows):,} of {expected_count:,} declared rows")
    if ends_with_face and expected_count:
        count_token, *indices = rows[expected_count - 1].split()
        (index_count,) = _parse_numbers([count_token], int)
        if len(indices) < index_count:
            raise InvalidFileError(f"the file is truncated: its last face has {len(indices)} of {index_count} indices")


def check_3mf(content: bytes) -> None:
    """Raise `InvalidFileError` if a 3MF archive is too large when decompressed, or contains several model files."""
    with wrap_parser_errors("it is not a valid 3MF file"), zipfile.ZipFile(io.BytesIO(content)) as archive:
        members = archive.infolist()
    if sum(member.file_size for member in members) > MAX_BYTES:
        raise InvalidFileError(f"its decompressed size is larger than the limit of {MAX_BYTES // 2**20} MiB")
    if sum(member.filename.lower().endswith(".model") for member in members) > 1:
        raise InvalidFileError("it requires 3MF's production extension, which is not supported; export it as STL")
