"""Find input files in a directory tree."""

import os
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import NoReturn

from cpg3d.errors import UserError

ARCHIVE_SUFFIXES = (".zip", ".tar", ".tgz", ".gz", ".bz2", ".xz", ".zst", ".7z", ".rar")
IGNORED_PREFIXES = (".", "__MACOSX", "lost+found")
"""Directories whose names start with one of these are hidden, or were created by an archiver or the file system."""
APPLE_DOUBLE_PREFIX = "._"
"""macOS stores the metadata of a file under its name with this prefix."""


def raise_unreadable_directory(directory: Path, cause: str) -> NoReturn:
    raise UserError(f"{directory}: {cause}")


def find_files(
    root: Path,
    suffixes: Collection[str] | None,
    on_unreadable: Callable[[Path, str], None] = raise_unreadable_directory,
    on_hidden: Callable[[Path], None] | None = None,
) -> list[Path]:
    """Return the sorted files at any depth under `root` whose lower-case suffix is in `suffixes` (None: any).

    Hidden files and directories with `IGNORED_PREFIXES` are skipped. Symbolic links are followed, and each directory
    is visited once. `on_unreadable(path, cause)` is called for each directory that cannot be listed, and for each
    broken link without a suffix, which may have pointed to a directory. `on_hidden(path)` is called for each
    file with one of `suffixes` that is skipped because it or its directory is hidden.
    """

    def handle_error(error: OSError) -> None:
        on_unreadable(Path(error.filename), error.strerror or "it cannot be read")

    def has_suffix(path: Path) -> bool:
        return suffixes is None or path.suffix.lower() in suffixes

    paths = []
    visited_directories = set()
    for directory, subdirectories, file_names in os.walk(root, onerror=handle_error, followlinks=True):
        resolved_directory = os.path.realpath(directory)
        if resolved_directory in visited_directories:
            subdirectories.clear()
            continue
        visited_directories.add(resolved_directory)
        if on_hidden:
            for path in _iter_hidden_files(Path(directory), subdirectories, file_names):
                if has_suffix(path) and not path.name.startswith(APPLE_DOUBLE_PREFIX):
                    on_hidden(path)
        subdirectories[:] = sorted(name for name in subdirectories if not name.startswith(IGNORED_PREFIXES))
        for file_name in file_names:
            if file_name.startswith("."):
                continue
            path = Path(directory, file_name)
            if has_suffix(path):
                paths.append(path)
            elif not path.suffix:
                try:
                    path.stat()
                except OSError as error:
                    handle_error(error)
    return sorted(paths)


def _iter_hidden_files(directory: Path, subdirectories: list[str], file_names: list[str]) -> Iterator[Path]:
    """Yield the hidden files of `directory`, and the files at any depth in its ignored subdirectories."""
    yield from (directory / name for name in file_names if name.startswith("."))
    for subdirectory in subdirectories:
        if subdirectory.startswith(IGNORED_PREFIXES):
            for parent, _, names in os.walk(directory / subdirectory):
                yield from (Path(parent, name) for name in names)
