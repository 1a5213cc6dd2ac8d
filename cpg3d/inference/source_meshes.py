"""Finding and verifying the mesh files that the bank's shapes were converted from."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np

from cpg3d.convert.sources.mesh_layout import normalize_name
from cpg3d.convert.sources.meshes import describe_mesh_origin
from cpg3d.errors import UserError
from cpg3d.formats.discovery import find_files
from cpg3d.formats.meshes import MESH_SUFFIXES, MeshFiles, read_mesh
from cpg3d.formats.meshes.files import MAX_TEXTURE_SIZE
from cpg3d.geometry.camera import ALL_ROTATIONS
from cpg3d.geometry.mesh import Mesh
from cpg3d.retrieval.bank import BankItem

SIZE_TOLERANCE = 1e-4
"""Relative. `BankItem.size` is rounded to six significant digits."""
MAX_EXPORTED_TEXTURE_SIZE = 4096


class SourceFile(NamedTuple):
    path: Path
    root: Path
    """The directory that its textures must be in."""


class SourceMesh(NamedTuple):
    path: Path
    mesh: Mesh
    """In world space."""
    transform: np.ndarray
    """(4, 4), from the file's coordinates to those of `mesh`."""

    def apply_transform(self, transform: np.ndarray) -> "SourceMesh":
        return SourceMesh(self.path, self.mesh.create_instances(transform[None]), transform @ self.transform)


class MeshDirectory:
    """The files under `root`, at any depth, whose path ends with the `source` of one of `items`."""

    def __init__(self, root: Path, items: list[BankItem]) -> None:
        if not root.is_dir():
            raise UserError(f"{root}: meshes must be a directory")
        self.root = root
        self.items = items
        paths_by_suffix = defaultdict(list)
        for path in find_files(root, MESH_SUFFIXES):
            parts = PurePosixPath(normalize_name(path.as_posix())).parts
            for start in range(1, len(parts)):
                paths_by_suffix["/".join(parts[start:])].append(path)
        self.paths_by_shape = [paths_by_suffix.get(item.source or "", []) for item in items]
        self.has_file = np.array([bool(paths) for paths in self.paths_by_shape], bool)

    def filter_shapes(self, mask: np.ndarray) -> np.ndarray:
        """Return the (bank,) `mask` without the shapes that have no file. Raise UserError if none remains."""
        if (mask & self.has_file).any():
            return mask & self.has_file
        sources = [item.source for item in self.items if item.source]
        if not sources:
            raise UserError(f"{self.root}: no shape of the bank was converted from a mesh file, so omit meshes")
        raise UserError(f"{self.root}: it has none of the bank's source meshes, such as {sources[-1]}")

    def get_files(self, bank_index: int) -> list[SourceFile]:
        return [SourceFile(path, self.root) for path in self.paths_by_shape[bank_index]]


def load_source_mesh(item: BankItem, files: Sequence[SourceFile]) -> SourceMesh:
    """Return the first of `files` that has the digest of `item`, rotated to world space, in the file's units."""
    for file in files:
        mesh = read_mesh(MeshFiles(*file), np.eye(3), allow_ground_plane=True)
        rotation = find_rotation(item, mesh, file)
        if rotation is None:
            continue
        # The digest is that of downscaled textures.
        if (mesh.textures.layouts[:, 1:] == MAX_TEXTURE_SIZE).any():
            mesh = read_mesh(MeshFiles(*file, MAX_EXPORTED_TEXTURE_SIZE), np.eye(3), allow_ground_plane=True)
        transform = np.eye(4)
        transform[:3, :3] = rotation
        return SourceMesh(file.path, mesh, np.eye(4)).apply_transform(transform)
    raise UserError(
        f"{files[0].path}: the mesh or its textures differ from the bank's {item.name} (digest {item.digest}); "
        "restore the file, or run `cpg3d bank add --replace`"
    )


def find_rotation(item: BankItem, mesh: Mesh, file: SourceFile) -> np.ndarray | None:
    """Return the rotation with which `mesh` has the digest of `item`, or None. The bank does not store it."""
    if item.size is None:
        return None
    extents = np.ptp(mesh.vertices, axis=0)
    for rotation in ALL_ROTATIONS:
        if not np.allclose(np.abs(rotation) @ extents, item.size[::-1], rtol=SIZE_TOLERANCE):
            continue
        rotated_mesh = replace(mesh, vertices=mesh.vertices @ rotation.T)
        if describe_mesh_origin(rotated_mesh, file.path, file.root)["digest"] == item.digest:
            return rotation
    return None
