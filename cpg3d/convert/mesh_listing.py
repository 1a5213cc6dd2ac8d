"""Naming the meshes of files and directories, for the commands that take meshes without converting a dataset."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from cpg3d.convert.sources.mesh_discovery import find_mesh_files
from cpg3d.convert.sources.mesh_layout import MeshFile, index_inferred_layout, normalize_name
from cpg3d.errors import UserError

DEFAULT_CATEGORY = "added"
"""The class of a mesh that is not in a class directory."""


class MeshEntry(NamedTuple):
    category: str
    id: str
    path: Path
    root: Path
    """The directory that the mesh's textures must be in, and that its `source` is relative to."""


def list_meshes(inputs: Sequence[Path]) -> list[MeshEntry]:
    """Return the meshes of the files and directories `inputs`, with classes and ids as in `shard meshes`."""
    entries: dict[tuple[str, str], MeshEntry] = {}
    for input_path in inputs:
        if input_path.is_dir():
            root = input_path
            mesh_files = index_inferred_layout(input_path, find_mesh_files(input_path))
        else:
            root = input_path.parent
            mesh_files = {("", normalize_name(input_path.stem)): MeshFile(input_path, None)}
        if not mesh_files:
            raise UserError(f"{input_path}: no meshes found")
        for (category, shape_id), mesh_file in mesh_files.items():
            entry = MeshEntry(category or DEFAULT_CATEGORY, shape_id, mesh_file.path, root)
            first_entry = entries.setdefault((entry.category, entry.id), entry)
            if first_entry.path != entry.path:
                raise UserError(
                    f"{first_entry.path} and {entry.path}: the bank would have {shape_id} twice; rename one"
                )
    return list(entries.values())
