"""Access to a mesh file and the files that it references (materials, textures and buffers), with size limits."""

import base64
import io
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

import numpy as np

from cpg3d.errors import UserError
from cpg3d.formats.images import convert_mode, open_image
from cpg3d.formats.input_errors import (
    InvalidFileError,
    LfsPointerError,
    check_lfs_pointer,
    raise_if_resource_error,
    wrap_parser_errors,
)
from cpg3d.geometry.mesh import Mesh

MAX_BYTES = 512 * 2**20
"""The size limit of one file, and of its decompressed data."""
MAX_FACES = 5_000_000
"""The face limit of one mesh, counting every instance."""
MAX_TEXTURE_SIZE = 256
"""By default, textures are downscaled to at most this width and height."""
DEFAULT_COLOUR = (0.7, 0.7, 0.7)
"""The sRGB colour of faces for which the file specifies none."""
RESOURCE_DIRECTORIES = ("textures", "texture", "tex", "maps", "images", "materials", "materials/textures")
"""Where a referenced file is searched for by its name, in the mesh's directory and in the parent of that."""

GLB_MAGIC = b"glTF"
GLB_LENGTH_FIELD = slice(8, 12)
"""The bytes of a GLB header that hold the file's length."""
GLB_JSON_LENGTH_FIELD = slice(12, 16)
GLB_JSON_OFFSET = 20


class Part(NamedTuple):
    """A mesh of a scene, and its instances."""

    mesh: Mesh
    transforms: np.ndarray
    """(n, 4, 4): the transform of each instance to the scene's coordinates."""


class Texture(NamedTuple):
    image: np.ndarray
    """(H, W, 3) uint8."""
    max_alpha: float
    """In [0, 1]. It is 0 for a fully transparent texture."""


class MeshFiles:
    """Resolves the references of the mesh file at `path`. Files outside the directory `root` are never read."""

    def __init__(self, path: Path, root: Path, max_texture_size: int = MAX_TEXTURE_SIZE) -> None:
        self.path = path
        self.max_texture_size = max_texture_size
        self.root = Path(os.path.realpath(root))
        self.search_directories = [path.parent]
        self.probed_paths: dict[Path, None] = {}
        """The ordered set of the candidate paths that were tried, whether or not they exist."""
        self.missing_names: list[str] = []
        """References to textures and material files that are missing or cannot be decoded."""
        self._textures: dict[str, Texture | None] = {}

    def resolve_reference(self, reference: str) -> Path | None:
        """Return the existing file under `root` that `reference` names, or None."""
        reference = reference.strip().strip('"').replace("\\", "/")
        if "\0" in reference or "%00" in reference:
            return None
        for path in self._iter_candidates(reference):
            self.probed_paths[path] = None
            if Path(os.path.realpath(path)).is_relative_to(self.root) and os.path.isfile(path):  # noqa: PTH113
                return path
        return None

    def read_reference(self, reference: str) -> bytes:
        """Return the content of `reference`, a file name or a data URI."""
        if reference.startswith("data:"):
            with wrap_parser_errors("a data URI is not valid Base64"):
                return base64.b64decode(reference.partition(",")[2])
        path = self.resolve_reference(reference)
        if path is None:
            raise FileNotFoundError(f"it references {reference}, which is not in the input directory")
        return read_limited_bytes(path)

    def load_texture(self, name: str, read_content: Callable[[], bytes | memoryview] | None = None) -> Texture | None:
        """Return the texture `name`, or None if it is missing or cannot be decoded. Results are cached by `name`.

        `read_content` returns the encoded image. By default, `name` is read as a reference.
        """
        if name not in self._textures:
            try:
                content = read_content() if read_content else self.read_reference(name)
                self._textures[name] = _decode_texture(content, self.max_texture_size)
            except LfsPointerError:
                raise
            except (UserError, OSError, InvalidFileError) as error:
                raise_if_resource_error(error)
                self._textures[name] = None
                self.missing_names.append(name)
        return self._textures[name]

    def _iter_candidates(self, reference: str) -> Iterator[Path]:
        """Yield `reference` verbatim, then each of its path suffixes, and then its name in `RESOURCE_DIRECTORIES`.

        Exporters write absolute paths of the author's machine, often Windows, so the fallbacks ignore case.
        """
        for directory in self.search_directories:
            yield directory / reference
        components = [component for component in unquote(reference).split("/") if component]
        for start in range(len(components)):
            for directory in self.search_directories:
                yield _join_case_insensitive(directory, components[start:])
        # Other sibling directories are not searched, since they may hold another object's file of the same name.
        for directory in dict.fromkeys([*self.search_directories, self.path.parent / ".."]):
            if Path(os.path.realpath(directory)).is_relative_to(self.root):
                for resource_directory in RESOURCE_DIRECTORIES:
                    yield _join_case_insensitive(directory, [*resource_directory.split("/"), *components[-1:]])


def read_limited_bytes(path: Path) -> bytes:
    """Return the content of `path`. Raise `InvalidFileError` if it exceeds `MAX_BYTES`."""
    check_lfs_pointer(path)
    if path.stat().st_size > MAX_BYTES:
        raise InvalidFileError(f"the file is larger than the limit of {MAX_BYTES // 2**20} MiB")
    return path.read_bytes()


def check_face_count(face_count: int) -> None:
    """Raise `InvalidFileError` if `face_count` exceeds `MAX_FACES`."""
    if face_count > MAX_FACES:
        raise InvalidFileError(f"{face_count:,} faces; the limit is {MAX_FACES:,}")


def check_vertex_indices(indices: np.ndarray, vertex_count: int) -> None:
    """Raise `InvalidFileError` if any of the zero-based `indices` is negative, or is `vertex_count` or higher."""
    if len(indices) and (indices.min() < 0 or indices.max() >= vertex_count):
        raise InvalidFileError(f"a face has a vertex index out of range; there are {vertex_count:,} vertices")


def _join_case_insensitive(directory: Path, components: list[str]) -> Path:
    """Join `components` to `directory`. One that does not exist is replaced by an entry that differs only in case."""
    path = directory
    for component in components:
        child = path / component
        if path.is_dir() and not os.path.lexists(child):
            matches = (name for name in os.listdir(path) if name.lower() == component.lower())  # noqa: PTH208
            child = path / min(matches, default=component)
        path = child
    return path


def _decode_texture(content: bytes | memoryview, max_size: int) -> Texture:
    with open_image(io.BytesIO(content)) as image:
        # Let the JPEG decoder downscale, which is faster than decoding at full size.
        image.draft(None, (2 * max_size, 2 * max_size))
        max_alpha = 1.0
        if image.has_transparency_data:
            max_alpha = float(np.asarray(convert_mode(image, "RGBA").getchannel("A")).max()) / 255
        thumbnail = convert_mode(image, "RGB")
        thumbnail.thumbnail((max_size, max_size))
    return Texture(np.array(thumbnail), max_alpha)
