"""A conversion's work directory, and publishing its dataset without deleting any file that cpg3d did not write."""

import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NoReturn

from cpg3d.errors import UserError
from cpg3d.runtime.files import LOCK_FILE, get_scratch_directory, lock_dataset_file, lock_directory, remove_path
from cpg3d.runtime.ownership import MARKER_FILE, is_work_directory
from cpg3d.storage.manifest import MANIFEST_FILE, read_manifest
from cpg3d.storage.reader import FEATURE_CACHE_DIRECTORY, PRIOR_WORK_DIRECTORY, SHAPES_FILE, VIEW_INDEX_FILE
from cpg3d.storage.volumes import ZARR_STORE

REJECTS_FILE = "rejects.json"
WORK_SUFFIX = ".partial"
"""The work directory is `OUT.partial` or `OUT/.partial`."""
PUBLISH_ORDER = (
    "shards",
    "templates",
    "retrievers",
    ZARR_STORE,
    SHAPES_FILE,
    VIEW_INDEX_FILE,
    REJECTS_FILE,
    PRIOR_WORK_DIRECTORY,
    MANIFEST_FILE,
)
"""The top-level entries of a dataset. The first always exists, and the manifest is last."""
EMPTY_DIRECTORY_ENTRIES = {WORK_SUFFIX, LOCK_FILE, "lost+found", ".DS_Store"}
"""A directory that contains only these counts as empty."""
UNLISTED_FILE_PATTERN = re.compile(
    rf"{MANIFEST_FILE}|{REJECTS_FILE}|{LOCK_FILE}"
    r"|(.*/)?\.DS_Store"
    r"|(.*/)?\.[^/]+\.tmp(/.*)?"
    r"|retrievers/v\d+\.safetensors"
    rf"|{ZARR_STORE}/priors/v\d+/(zarr\.json|c/0/0/0)"
)
"""Files that may be deleted although the manifest does not list them, such as an interrupted `shard priors` leaves."""


class OutputDirectory:
    """The dataset's final `path`, and the work directory in which the conversion builds it.

    If `path` exists, the work directory is inside it, because `path` may be a mount point or the only writable
    directory. Otherwise it is a sibling of `path`. It contains:

        staged/     one file for each converted shape
        dataset/    the new dataset, until it is published
        replaced/   the previous dataset, while the new one is being published
    """

    def __init__(self, path: Path, overwrite: bool, operation: str = "--overwrite") -> None:
        """`operation` is how errors name the replacement of an existing dataset."""
        self.path = path.resolve()
        self.overwrite = overwrite
        self.operation = operation
        sibling_directory = self.path.parent / f"{self.path.name}{WORK_SUFFIX}"
        if self.path.is_dir() and not (sibling_directory / MARKER_FILE).exists():
            self.work_directory = self.path / WORK_SUFFIX
        else:
            self.work_directory = sibling_directory
        self.staging_directory = self.work_directory / "staged"
        self.pending_directory = self.work_directory / "dataset"
        self.replaced_directory = self.work_directory / "replaced"
        self.is_resuming = (self.work_directory / MARKER_FILE).exists()

    @property
    def has_dataset(self) -> bool:
        return (self.path / MANIFEST_FILE).is_file() and (self.path / ZARR_STORE).is_dir()

    def check_writable(self) -> None:
        """Raise `UserError` if the conversion would delete a user's file, or replace a dataset without `overwrite`."""
        if self.work_directory.exists() and not self._is_work_directory_reusable():
            raise UserError(
                f"work directory {self.work_directory} exists and was not created by cpg3d. Move it, or change --out"
            )
        if not self.path.exists() or self._is_partly_published():
            return
        if not self.has_dataset:
            if not self._is_empty_directory():
                raise UserError(f"{self.path}: exists and is not a dataset; choose another --out")
        elif self.overwrite:
            if foreign_path := next(self._iter_foreign_files(), None):
                raise UserError(f"{foreign_path}: not part of the dataset, and {self.operation} would delete it")
        elif not self.is_resuming:
            self.raise_dataset_exists()

    def raise_dataset_exists(self) -> NoReturn:
        raise UserError(f"{self.path}: holds a dataset already; pass --overwrite to replace it")

    def create_work_directory(self) -> None:
        self.work_directory.mkdir(parents=True, exist_ok=True)
        (self.work_directory / MARKER_FILE).touch()

    @contextmanager
    def acquire_locks(self) -> Iterator[None]:
        """Exclude other conversions and, if a dataset is to be replaced, every job that uses it.

        Once locked, an interrupted `publish_dataset` is completed, and only the staged files are kept.
        """
        with ExitStack() as stack:
            if self.overwrite and self.has_dataset:
                stack.enter_context(lock_directory(self.path))
                if (self.path / SHAPES_FILE).exists():
                    stack.enter_context(lock_dataset_file(self.path / SHAPES_FILE, exclusive=True))
            self.create_work_directory()
            stack.enter_context(lock_directory(self.work_directory))
            if self._is_partly_published():
                self._swap_entries()
            remove_path(self.replaced_directory)
            remove_path(self.pending_directory)
            yield

    def link_feature_cache(self) -> None:
        """Let the pending dataset use the feature cache of the dataset that it replaces, which stays where it is."""
        if (self.path / FEATURE_CACHE_DIRECTORY).is_dir():
            (self.pending_directory / FEATURE_CACHE_DIRECTORY).symlink_to(self.path / FEATURE_CACHE_DIRECTORY)

    def publish_dataset(self) -> None:
        """Move the pending dataset to `path`.

        A new directory appears atomically. An existing one has no manifest until all other entries are replaced.
        """
        self.check_writable()
        if self.path.exists():
            self.replaced_directory.mkdir()
            self._swap_entries()
        else:
            self.pending_directory.rename(self.path)

    def remove_work_directory(self) -> None:
        """Delete the entries that a conversion creates, the marker last, and then the directory if it is empty."""
        for path in (
            self.replaced_directory,
            self.pending_directory,
            get_scratch_directory(self.pending_directory),
            self.staging_directory,
            self.work_directory / LOCK_FILE,
            self.work_directory / MARKER_FILE,
        ):
            remove_path(path)
        with suppress(OSError):
            self.work_directory.rmdir()

    def remove_unused_work_directory(self) -> None:
        """Delete the work directory, unless it has staged files that a corrected command can reuse."""
        if not any(self.staging_directory.glob("*/*")):
            self.remove_work_directory()

    def _is_work_directory_reusable(self) -> bool:
        if not self.work_directory.is_dir():
            return False
        # Concurrent tasks create the marker before any other entry, so a single listing has no race condition.
        return is_work_directory({path.name for path in self.work_directory.iterdir()})

    def _is_empty_directory(self) -> bool:
        return self.path.is_dir() and all(path.name in EMPTY_DIRECTORY_ENTRIES for path in self.path.iterdir())

    def _is_partly_published(self) -> bool:
        return (
            self.is_resuming and self.replaced_directory.exists() and (self.pending_directory / MANIFEST_FILE).exists()
        )

    def _iter_foreign_files(self) -> Iterator[Path]:
        """Yield the files and symbolic links under `path` that do not belong to its dataset."""
        listed_names = read_manifest(self.path).get_all_files()
        skipped_directories = (self.work_directory, self.path / "lost+found", self.path / FEATURE_CACHE_DIRECTORY)
        for directory, subdirectories, file_names in os.walk(self.path):
            subdirectories[:] = [name for name in subdirectories if Path(directory, name) not in skipped_directories]
            for name in sorted(file_names + subdirectories):
                path = Path(directory, name)
                if path.is_dir() and not path.is_symlink():
                    continue
                relative_name = path.relative_to(self.path).as_posix()
                if relative_name not in listed_names and not UNLISTED_FILE_PATTERN.fullmatch(relative_name):
                    yield path

    def _swap_entries(self) -> None:
        """Move all old entries out of `path`, then the new ones in. It is safe to repeat after an interruption."""
        # Once the first new entry has moved, everything in `path` belongs to the new dataset.
        if (self.pending_directory / PUBLISH_ORDER[0]).exists():
            for name in reversed(PUBLISH_ORDER):
                with suppress(FileNotFoundError):
                    (self.path / name).rename(self.replaced_directory / name)
        pending_cache = self.pending_directory / FEATURE_CACHE_DIRECTORY
        if pending_cache.is_dir() and not (self.path / FEATURE_CACHE_DIRECTORY).exists():
            pending_cache.rename(self.path / FEATURE_CACHE_DIRECTORY)
        for name in PUBLISH_ORDER:
            if (self.pending_directory / name).exists():
                (self.pending_directory / name).rename(self.path / name)
