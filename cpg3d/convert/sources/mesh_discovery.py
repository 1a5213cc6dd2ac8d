"""Find the mesh or grid files of a directory, one for each object, and count the files that are skipped."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

from cpg3d.convert.records import ShapeEntry
from cpg3d.errors import UserError
from cpg3d.formats.discovery import ARCHIVE_SUFFIXES, find_files, raise_unreadable_directory
from cpg3d.formats.images import IMAGE_SUFFIXES
from cpg3d.formats.meshes import MESH_SUFFIXES, UNSUPPORTED_SUFFIXES
from cpg3d.runtime.logging import emit_warning

VOXEL_SUFFIXES = (".binvox", ".vox", ".ot", ".vdb")
ARRAY_SUFFIXES = (".npy", ".npz", ".mat", ".h5", ".hdf5")
POINT_CLOUD_SUFFIXES = (".pcd", ".xyz", ".pts", ".las", ".laz", ".e57", ".splat")
SKIPPED_FILE_MESSAGES = {
    ARCHIVE_SUFFIXES: "skipped {count} archives, such as {path}; extract it to read its {kind}",
    MESH_SUFFIXES: "skipped {count} meshes, such as {path}; `shard meshes` converts them",
    UNSUPPORTED_SUFFIXES: "skipped {count} files in unsupported 3D formats, such as {path}",
    VOXEL_SUFFIXES: "skipped {count} voxel grids, such as {path}; `shard voxels` converts .binvox and .npy grids",
    ARRAY_SUFFIXES: "skipped {count} array files, such as {path}; `shard voxels` converts .binvox and .npy grids",
    POINT_CLOUD_SUFFIXES: "skipped {count} point clouds, such as {path}",
    tuple(IMAGE_SUFFIXES): "found {count} images, such as {path}; only those that a mesh references are read",
}


type UnreadableHandler = Callable[[Path, str], None]

COLLISION_WORDS = {"collision", "collisions", "collider", "colliders", "vhacd", "coacd", "ucx"}
GENERIC_WORD_RANKS = {
    "textured": 1,
    "visual": 1,
    "normalized": 1,
    "model": 0,
    "mesh": 0,
    "scene": 0,
    "object": 0,
    "raw": -1,
    "simple": -1,
    "simplified": -1,
    "nontextured": -2,
    "untextured": -2,
    "convex": -3,
    "hull": -3,
}
"""Words in a file name that identify no object. Of an object's variants, the one with the highest sum is read."""


def find_mesh_files(root: Path, on_unreadable: UnreadableHandler = raise_unreadable_directory) -> list[Path]:
    return find_input_files(root, MESH_SUFFIXES, "meshes", on_unreadable)


def find_input_files(root: Path, suffixes: Sequence[str], kind: str, on_unreadable: UnreadableHandler) -> list[Path]:
    """Return the files under `root` with `suffixes`, and log the count of other 3D files, archives and images.

    If there are only such other files, raise `UserError` with the counts. `kind` is the plural name of the files
    that are read. `on_unreadable` is as in `find_files`.
    """
    hidden_paths: list[Path] = []
    paths = find_files(root, set(suffixes).union(*SKIPPED_FILE_MESSAGES), on_unreadable, on_hidden=hidden_paths.append)
    input_paths = [path for path in paths if path.suffix.lower() in suffixes]
    other_paths = [path for path in paths if path.suffix.lower() not in suffixes]
    messages = []
    for skipped_suffixes, template in SKIPPED_FILE_MESSAGES.items():
        if skipped_paths := [path for path in other_paths if path.suffix.lower() in skipped_suffixes]:
            messages.append(template.format(count=len(skipped_paths), path=skipped_paths[0], kind=kind))
    if hidden_inputs := [path for path in hidden_paths if path.suffix.lower() in suffixes]:
        messages.append(f"skipped {len(hidden_inputs)} hidden {kind}, such as {min(hidden_inputs)}")

    if messages and not input_paths:
        raise UserError("\n".join([f"{root}: no {kind} found", *messages]))
    for message in messages:
        emit_warning(message)
    return input_paths


def find_with_unreadable_entries(
    root: Path, find_paths: Callable[[UnreadableHandler], list[Path]]
) -> tuple[list[Path], list[ShapeEntry]]:
    """Return the result of `find_paths`, and an entry for each directory under `root` that it cannot list."""
    unreadable_entries = []

    def record_unreadable_directory(directory: Path, cause: str) -> None:
        components = directory.relative_to(root).parts
        category = components[0] if components else ""
        unreadable_entries.append(ShapeEntry.from_unreadable_directory(category, directory, cause))

    return find_paths(record_unreadable_directory), unreadable_entries


def select_object_meshes(root: Path, paths: Sequence[Path]) -> list[Path]:
    """Return `paths`, which are under `root`, without collision meshes and the secondary variants of an object."""
    paths_by_directory = defaultdict(list)
    for path in _drop_collision_meshes(root, paths):
        paths_by_directory[path.parent].append(path)
    selected_paths = []
    for directory_paths in paths_by_directory.values():
        if all(map(has_generic_name, directory_paths)):
            selected_paths.append(max(directory_paths, key=_rank_variant))
        else:
            selected_paths.extend(directory_paths)
    return sorted(selected_paths)


def has_generic_name(path: Path) -> bool:
    """Return whether the file is named like `model.obj`, so that only its directory identifies the object."""
    words = _split_words(path.stem)
    return bool(words) and all(word in GENERIC_WORD_RANKS for word in words)


def _split_words(name: str) -> tuple[str, ...]:
    """Split `name` into lower-case words and numbers."""
    return tuple(re.findall(r"[^\W\d_]+|\d+", name.lower()))


def _rank_variant(path: Path) -> tuple[int, int]:
    """Ties are broken by the order of `MESH_SUFFIXES`, in which the formats with textures precede STL and PLY."""
    name_rank = sum(GENERIC_WORD_RANKS[word] for word in _split_words(path.stem))
    return name_rank, -MESH_SUFFIXES.index(path.suffix.lower())


def _drop_collision_meshes(root: Path, paths: Sequence[Path]) -> list[Path]:
    """Drop each mesh that is named as a collision mesh, provided that a visual mesh of its object exists."""
    candidates = {path for path in paths if COLLISION_WORDS & set(_split_words(str(path.relative_to(root))))}
    if not candidates:
        return list(paths)
    visual_paths = [path for path in paths if path not in candidates]
    visual_names = {(path.parent, _split_words(path.stem)) for path in visual_paths}
    visual_directories = {directory for path in visual_paths for directory in path.parents}

    def is_collision_mesh(path: Path) -> bool:
        # The name of a visual mesh, with a collision word and an optional index: `UCX_chair_01.fbx`.
        words = tuple(word for word in _split_words(path.stem) if word not in COLLISION_WORDS)
        if words and words[-1].isdecimal() and (path.parent, words[:-1]) in visual_names:
            return True
        if (path.parent, words) in visual_names:
            return True
        # A file or directory that names no object: `collision_0.obj` or `collision/chair.obj`.
        for component in (path.with_suffix(""), *path.parents):
            if component.parent.is_relative_to(root) and _is_generic_collision_name(component.name):
                return component.parent in visual_directories
        return False

    return [path for path in paths if path not in candidates or not is_collision_mesh(path)]


def _is_generic_collision_name(name: str) -> bool:
    words = {word for word in _split_words(name) if not word.isdecimal()}
    return bool(words & COLLISION_WORDS) and words <= {*COLLISION_WORDS, *GENERIC_WORD_RANKS, "meshes"}
