"""Derive the class, id and split of each mesh or grid file from its path.

A depth is an index into the names of a file's parent directories, below the root.
"""

import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from cpg3d.convert.sources.mesh_discovery import has_generic_name, select_object_meshes
from cpg3d.convert.splits import SPLIT_ALIASES, SplitEntry
from cpg3d.errors import UserError
from cpg3d.runtime.logging import emit_warning

MAX_SINGLETON_CLASSES = 8
"""More directories than this, with fewer than two meshes each on average, are per-object directories, not classes."""
GENERIC_DIRECTORY_NAME = re.compile(
    r"(?i)(3d[-_ ]?)?models?|mesh(es)?|objects|assets|data|files|raw|original|source|visuals?|"
    r"(obj|glb|gltf|stl|ply|off|fbx|dae|3mf)s?"
)
"""The name of a directory that is neither a class nor an object."""
SHARD_DIRECTORY_NAME = re.compile(
    r"(?i)\d+-\d+|\d{3,5}|[0-9a-f]{2}|(shard|part|chunk|batch|bucket|vol|volume)[-_ ]?\d+([-_]of[-_]\d+)?"
)
"""The name of a storage shard: a range as in Objaverse, a padded index, a hash prefix, or a numbered part."""
MAX_SHARD_KEY_LENGTH = 2
"""A storage shard may also be named after this many first or last characters of its entries."""
SYNSET_DIRECTORY_NAME = re.compile(r"\d{8}")

type ParentNames = dict[Path, tuple[str, ...]]


class MeshFile(NamedTuple):
    path: Path
    split: str | None
    """The split that a parent directory names, if any."""


type MeshIndex = dict[tuple[str, str], MeshFile]
"""Files by (class directory, shape id). The class directory is "" if there is none."""


def normalize_name(name: str) -> str:
    """Return the file name `name` as valid Unicode in normal form NFC, whichever operating system wrote it."""
    return unicodedata.normalize("NFC", os.fsencode(name).decode("utf-8", "backslashreplace"))


def index_inferred_layout(root: Path, paths: Sequence[Path]) -> MeshIndex:
    """Index one of `paths` for each object, and infer the classes and splits from the directories under `root`."""
    object_paths = select_object_meshes(root, paths)
    if skipped_paths := set(paths) - set(object_paths):
        emit_warning(
            f"skipped {len(skipped_paths)} collision meshes or variants of another mesh, such as {min(skipped_paths)}"
        )
    return index_object_files(root, object_paths)


def index_object_files(root: Path, object_paths: Sequence[Path]) -> MeshIndex:
    """Index files that each hold one object, and infer the classes and splits from the directories under `root`."""
    parent_names = {path: path.relative_to(root).parts[:-1] for path in object_paths}
    split_depths = _find_split_depths(parent_names)
    class_depths = _find_class_depths(parent_names, split_depths)

    # A wrapper directory contains every mesh, and lies above the classes and splits.
    wrapper_count = _count_common_directories(parent_names)
    wrapper_count = min([wrapper_count, *class_depths.values(), *split_depths.values()])
    if len(object_paths) == 1 and has_generic_name(object_paths[0]) and not class_depths:
        # Only the directories name the object.
        wrapper_count = 0
    return _build_index(parent_names, wrapper_count, class_depths, split_depths)


def collect_listed_names(split_entries: Sequence[SplitEntry]) -> set[str]:
    """Return the first path component of each class directory and each id."""
    names = {name for split_entry in split_entries for name in (split_entry.class_directory, split_entry.id)}
    return {normalize_name(name).partition("/")[0] for name in names}


def index_listed_layout(root: Path, paths: Sequence[Path], listed_names: Collection[str]) -> MeshIndex:
    """Index `paths` for a split file, whose class directories and ids start with one of `listed_names`.

    The class directory is the first one under `root` that is not a wrapper: an unlisted directory with every mesh.
    """
    parent_names = {path: path.relative_to(root).parts[:-1] for path in paths}
    common_names = next(iter(parent_names.values()), ())[: _count_common_directories(parent_names)]
    listed_depths = (depth for depth, name in enumerate(common_names) if normalize_name(name) in listed_names)
    wrapper_count = next(listed_depths, len(common_names))
    class_depths = {path: wrapper_count for path, names in parent_names.items() if wrapper_count < len(names)}
    return _build_index(parent_names, wrapper_count, class_depths, split_depths={})


def _build_index(
    parent_names: ParentNames, wrapper_count: int, class_depths: dict[Path, int], split_depths: dict[Path, int]
) -> MeshIndex:
    """An id is the path without wrappers and class directory, and without the suffix unless two files share a stem."""
    stem_counts = Counter(path.with_suffix("") for path in parent_names)
    files: MeshIndex = {}
    for path, names in parent_names.items():
        id_components = list(names)
        class_directory = id_components.pop(class_depths[path]) if path in class_depths else ""
        id_components.append(path.name if stem_counts[path.with_suffix("")] > 1 else path.stem)
        key = (normalize_name(class_directory), normalize_name("/".join(id_components[wrapper_count:])))
        if key in files:
            raise UserError(f"{files[key].path} and {path} would have the same id; rename one")
        split = SPLIT_ALIASES[names[split_depths[path]].lower()] if path in split_depths else None
        files[key] = MeshFile(path, split)
    return files


def _count_common_directories(parent_names: ParentNames) -> int:
    """Return the number of leading directories that all files share."""
    levels = zip(*parent_names.values(), strict=False)
    return sum(1 for _ in takewhile(lambda names: len(set(names)) == 1, levels))


def _find_split_depths(parent_names: ParentNames) -> dict[Path, int]:
    """Return the depth of the split directory of each file that is in one.

    `train` is also a class of vehicles. The directories at a depth therefore count as splits only if they name at
    least two splits, or if all files are in `val`, or all in `test`.
    """
    splits_by_depth: dict[int, dict[Path, str]] = defaultdict(dict)
    for path, names in parent_names.items():
        for depth, name in enumerate(names):
            if name.lower() in SPLIT_ALIASES:
                splits_by_depth[depth][path] = SPLIT_ALIASES[name.lower()]
    split_depths: dict[Path, int] = {}
    for depth, splits in sorted(splits_by_depth.items(), key=lambda item: (-len(item[1]), item[0])):
        split_names = set(splits.values())
        if len(split_names) > 1 or (len(splits) == len(parent_names) and split_names != {"train"}):
            split_depths = dict.fromkeys(splits, depth) | split_depths
    return split_depths


def _find_class_depths(parent_names: ParentNames, split_depths: dict[Path, int]) -> dict[Path, int]:
    """Return the depth of the class directory of each file that is in one."""
    # The search ignores split directories, which may lie above or below the classes.
    candidate_depths = {
        path: [depth for depth in range(len(names)) if depth != split_depths.get(path)]
        for path, names in parent_names.items()
    }
    class_depths: dict[Path, int] = {}
    for level in range(max(map(len, candidate_depths.values()), default=0)):
        depths = {path: candidates[level] for path, candidates in candidate_depths.items() if level < len(candidates)}
        # For each file, the names from its directory at this level down to its own stem.
        branches = {path: (*parent_names[path][depth:], path.stem) for path, depth in depths.items()}
        names = {branch[0] for branch in branches.values()}
        if all(map(GENERIC_DIRECTORY_NAME.fullmatch, names)):
            continue
        if _are_object_directories(branches, max_class_count=1 if class_depths else MAX_SINGLETON_CLASSES):
            break
        if _are_storage_shards(branches.values()):
            class_depths = {}
            continue
        # A single directory is the class only if no classes lie below it. Otherwise it is a wrapper.
        class_depths = depths
        if len(names) > 1 or SYNSET_DIRECTORY_NAME.fullmatch(min(names)):
            break

    # Several directories that each contain the splits are the classes, at any depth.
    split_parent_depths = {path: depth - 1 for path, depth in split_depths.items() if depth > 0}
    split_parent_names = {parent_names[path][depth] for path, depth in split_parent_depths.items()}
    class_names = {
        name
        for name in split_parent_names
        if not GENERIC_DIRECTORY_NAME.fullmatch(name) and not SHARD_DIRECTORY_NAME.fullmatch(name)
    }
    if class_depths and len(class_names) > 1:
        class_depths |= split_parent_depths
    return class_depths


def _are_storage_shards(branches: Collection[tuple[str, ...]]) -> bool:
    """Return whether the first name of each of `branches` is a directory that only limits the size of a listing."""
    if all(SHARD_DIRECTORY_NAME.fullmatch(branch[0]) for branch in branches):
        return True
    for directory_name, entry_name, *_ in branches:
        key = directory_name.lower()
        is_affix = entry_name.lower().startswith(key) or entry_name.lower().endswith(key)
        if len(key) > MAX_SHARD_KEY_LENGTH or not is_affix:
            return False
    return len({branch[0] for branch in branches}) > MAX_SINGLETON_CLASSES


def _are_object_directories(branches: dict[Path, tuple[str, ...]], max_class_count: int) -> bool:
    """Return whether the first name of each of `branches` is the directory of one object.

    That is so if no name below it identifies an object, or if there are more than `max_class_count` directories with
    fewer than two meshes each on average.
    """
    directory_count = len({branch[0] for branch in branches.values()})
    if directory_count > max(max_class_count, len(branches) / 2):
        return True
    return all(
        has_generic_name(path) and all(map(GENERIC_DIRECTORY_NAME.fullmatch, branch[1:-1]))
        for path, branch in branches.items()
    )
