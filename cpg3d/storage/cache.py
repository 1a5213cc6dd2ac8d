"""Access to a dataset's files: directly, or through a cache directory that the processes of a node share."""

import fcntl
import os
import re
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.pool import AsyncResult, ThreadPool
from pathlib import Path
from typing import NamedTuple, Self

from cpg3d.config.paths import Url
from cpg3d.config.schema import DEFAULT_CACHE_GB
from cpg3d.errors import UserError, wrap_errors
from cpg3d.runtime.files import read_range
from cpg3d.runtime.remote.operations import download_file, resolve_revision
from cpg3d.storage.manifest import StoredFile, verify_file

DOWNLOAD_THREAD_COUNT = 4
MAX_DOWNLOAD_ATTEMPTS = 3
"""How many times a file is downloaded if its size or checksum is wrong."""
STALE_DOWNLOAD_SECONDS = 3600
"""A partial download that has not been written for this long may be evicted."""
PARTIAL_SUFFIX = ".part"
LOCK_DIRECTORY = "locks"
EVICTION_LOCK = "room"
"""The name is fixed, since jobs of other cpg3d versions may share the cache."""

ENTRY_NAME = re.compile(r"[0-9a-f]{64}-(?P<size>\d+)(?P<partial>\.part)?")
"""The checksum and the final size, so that a download counts in full towards the limit from its start."""
EVICTABLE_FILE = re.compile(r".*\.tar|.*/grids/(64|128)/.*")
"""The files that an epoch streams. A job needs the others throughout, so they are pinned and outside the limit."""


class CacheEntry(NamedTuple):
    last_use_time: float
    size: int
    is_partial: bool
    name: str


def get_entry_name(stored_file: StoredFile) -> str:
    return f"{stored_file.sha256}-{stored_file.size}"


class FileCache(NamedTuple):
    """A content-addressed directory of whole files, with least-recently-used eviction."""

    directory: Path
    max_bytes: float

    @classmethod
    def from_settings(cls, stage_to: Path | None, cache_gb: float = DEFAULT_CACHE_GB) -> Self:
        """Create this user's cache in `stage_to`, or by default in the temporary directory."""
        parent = Path(os.path.expandvars(stage_to or tempfile.gettempdir()))
        if "$" in str(parent):
            raise UserError(f"data.stage_to: {parent} names a variable that is not set")
        directory = parent / f"cpg3d-cache-{os.getuid()}"
        with wrap_errors(f"cannot use {directory}"):
            directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            if directory.lstat().st_uid != os.getuid():
                raise UserError(f"{directory} belongs to another user; set TMPDIR or data.stage_to")
            (directory / LOCK_DIRECTORY).mkdir(exist_ok=True)
        return cls(directory, max_bytes=cache_gb * 1e9)

    def fetch_file(self, source: Path, stored_file: StoredFile, pinned_entries: set[str]) -> None:
        """Download `source` unless it is cached. One thread of the node downloads it, and the others wait."""
        path = self.directory / get_entry_name(stored_file)
        # Entries share a lock by the start of their checksum, which bounds the number of lock files.
        with self.acquire_lock(stored_file.sha256[:3]):
            if verify_file(path, stored_file, checksums=False) is None:
                return
            partial_path = path.with_suffix(PARTIAL_SUFFIX)
            with self.acquire_lock(EVICTION_LOCK):
                partial_path.touch()
                self.evict_entries(pinned_entries)
            try:
                for _ in range(MAX_DOWNLOAD_ATTEMPTS):
                    download_file(source, partial_path)
                    problem = verify_file(partial_path, stored_file, checksums=True)
                    if problem is None:
                        partial_path.replace(path)
                        return
                raise UserError(f"{source}: {problem}")
            finally:
                partial_path.unlink(missing_ok=True)

    def evict_entries(self, pinned_entries: set[str]) -> None:
        """Delete the least recently used entries down to `max_bytes`. A process that has one open can still read it."""
        stale_time = time.time() - STALE_DOWNLOAD_SECONDS
        entries = self.list_evictable_entries(pinned_entries)
        total_size = sum(entry.size for entry in entries)
        for entry in sorted(entries):
            is_downloading = entry.is_partial and entry.last_use_time >= stale_time
            if total_size > self.max_bytes and not is_downloading:
                (self.directory / entry.name).unlink(missing_ok=True)
                total_size -= entry.size

    def list_evictable_entries(self, pinned_entries: set[str]) -> list[CacheEntry]:
        entries = []
        for file in os.scandir(self.directory):
            match = ENTRY_NAME.fullmatch(file.name)
            if not match or file.name.removesuffix(PARTIAL_SUFFIX) in pinned_entries:
                continue
            with suppress(FileNotFoundError):
                entry = CacheEntry(
                    last_use_time=file.stat().st_mtime,
                    size=int(match["size"]),
                    is_partial=bool(match["partial"]),
                    name=file.name,
                )
                entries.append(entry)
        return entries

    @contextmanager
    def acquire_lock(self, name: str) -> Iterator[None]:
        """Hold the lock `name` against other processes, and against the other threads of this one."""
        with (self.directory / LOCK_DIRECTORY / name).open("a") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            try:
                yield
            finally:
                # Closing the file would not release the lock while a forked child shares the descriptor.
                fcntl.flock(file, fcntl.LOCK_UN)


class Prefetcher(NamedTuple):
    pool: ThreadPool
    downloads: dict[str, AsyncResult]
    """The latest download of each file name."""


class DatasetFiles:
    """A dataset's files, by their names in the manifest. If `root` is a URL, they always pass through a cache."""

    def __init__(self, root: Path, manifest_files: dict[str, StoredFile], cache: FileCache | None) -> None:
        self.root = resolve_revision(root)
        """A Hub dataset's URL names a commit, so a worker that unpickles this object reads the same one."""
        self.manifest_files = manifest_files
        if cache is None and isinstance(root, Url):
            cache = FileCache.from_settings(stage_to=None)
        self.cache = cache
        self.pinned_entries: set[str] = set()
        if cache:
            self.pinned_entries = {
                get_entry_name(file) for name, file in manifest_files.items() if not EVICTABLE_FILE.fullmatch(name)
            }
        self.prefetchers: dict[int, Prefetcher] = {}
        """By process id, since threads do not survive a fork."""

    def get_local_path(self, name: str) -> str:
        """Return where the file is read from, without fetching it. A string, since a Path is slow to build."""
        if not self.cache:
            return f"{self.root}/{name}"
        if name not in self.manifest_files:
            raise UserError(f"{self.root / name}: not in the manifest")
        return f"{self.cache.directory}/{get_entry_name(self.manifest_files[name])}"

    def fetch_file(self, name: str) -> Path:
        """Return the file's local path, after downloading it if necessary."""
        path = Path(self.get_local_path(name))
        if self.cache:
            self.cache.fetch_file(self.root / name, self.manifest_files[name], self.pinned_entries)
        return path

    def read_range(self, name: str, offset: int, size: int) -> bytes:
        path = self.get_local_path(name)
        if not self.cache:
            return read_range(path, offset, size)
        # The entry may be absent, or be evicted between the download and the read.
        while True:
            with suppress(FileNotFoundError):
                os.utime(path)
                return read_range(path, offset, size)
            self.fetch_file(name)

    def discard_copy(self, name: str) -> bool:
        """Delete a corrupt cached copy. Return False if there is no cache, so the dataset's own file is corrupt."""
        if not self.cache:
            return False
        Path(self.get_local_path(name)).unlink(missing_ok=True)
        return True

    def fetch_files(self, names: Iterable[str]) -> None:
        """Download concurrently. No thread remains, so the process may fork afterwards."""
        if self.cache:
            with ThreadPool(DOWNLOAD_THREAD_COUNT) as pool:
                list(pool.imap(self.fetch_file, set(names)))

    def prefetch_files(self, names: Iterable[str]) -> None:
        """Download in the background. A failed download is not repeated here; the next read retries and reports it."""
        if not self.cache:
            return
        pid = os.getpid()
        if pid not in self.prefetchers:
            self.prefetchers[pid] = Prefetcher(ThreadPool(DOWNLOAD_THREAD_COUNT), downloads={})
        pool, downloads = self.prefetchers[pid]
        for name in dict.fromkeys(names):
            try:
                os.utime(self.get_local_path(name))
            except FileNotFoundError:
                previous = downloads.get(name)
                # A file that is absent after a successful download has been evicted.
                if previous is None or (previous.ready() and previous.successful()):
                    downloads[name] = pool.apply_async(self.fetch_file, (name,))

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"prefetchers": {}}
