"""Atomic writes of files and directories, checksums, and file locks."""

import errno
import fcntl
import hashlib
import itertools
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from cpg3d.errors import UserError, wrap_errors

LOCK_FILE = ".lock"
UNSUPPORTED_LOCK_ERRNOS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
"""How a file system without locks fails."""


@contextmanager
def atomic_path(path: Path, durable: bool = True) -> Iterator[Path]:
    """Yield a scratch path at which to create a file or directory. It replaces `path` unless the block raises.

    `durable` syncs it to disk, so that a power failure also leaves either the old version or the new one.
    """
    scratch_directory = get_scratch_directory(path)
    scratch_path = scratch_directory / path.name
    with wrap_errors(f"cannot write {path}"):
        remove_path(scratch_directory)
        scratch_directory.mkdir(parents=True)
        try:
            yield scratch_path
            if durable:
                for written_path in (*scratch_path.rglob("*"), scratch_path):
                    sync_to_disk(written_path)
            scratch_path.replace(path)
            if durable:
                sync_to_disk(path.parent)
        finally:
            remove_path(scratch_directory)


def get_scratch_directory(path: Path) -> Path:
    """Return the directory that holds all that a killed `atomic_path` leaves, including a library's temporary files."""
    return path.parent / f".{path.name}.tmp"


def is_stream(path: Path) -> bool:
    """Return whether `path` is a device or a pipe, such as /dev/stdout, which cannot be replaced."""
    return path.is_char_device() or path.is_fifo() or path.parent == Path("/dev")


def write_atomic(path: Path, content: bytes | str, durable: bool = True) -> None:
    """Replace `path` with `content`. A device or a pipe, such as /dev/stdout, is written to instead of replaced."""
    if isinstance(content, str):
        content = content.encode(errors="backslashreplace")
    if is_stream(path):
        path.write_bytes(content)
        return
    with atomic_path(path, durable) as scratch_path:
        scratch_path.write_bytes(content)


def iter_numbered_paths(path: Path) -> Iterator[Path]:
    """Yield `path`, then STEM-2.SUFFIX, STEM-3.SUFFIX and so on."""
    yield path
    for number in itertools.count(2):
        yield path.with_stem(f"{path.stem}-{number}")


def rename_with_suffix(path: Path, suffix: str) -> Path:
    """Rename `path` to the first unused numbered path with `suffix`, and return that."""
    candidates = iter_numbered_paths(path.with_suffix(suffix))
    return path.rename(next(candidate for candidate in candidates if not os.path.lexists(candidate)))


def sync_to_disk(path: Path) -> None:
    """Call fsync on a file or a directory."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def remove_path(path: Path) -> None:
    """Remove a file, a symbolic link or a directory tree, if it exists."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def hash_file(path: Path) -> str:
    """Return the file's SHA-256 in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read_range(path: str | Path, offset: int, size: int) -> bytes:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return os.pread(descriptor, size, offset)
    finally:
        os.close(descriptor)


@contextmanager
def lock_directory(directory: Path, wait: bool = False) -> Iterator[None]:
    """Hold the write lock of `directory`. If another process holds it, raise UserError, or block with `wait`.

    This is a POSIX lock: it ends with the process, and forked children do not inherit it. filelock is not used, since
    `lock_dataset_file` also needs a shared lock on a file that may be read-only.
    """
    directory.mkdir(parents=True, exist_ok=True)
    operation = fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB
    with (directory / LOCK_FILE).open("a") as file:
        with wrap_lock_errors(directory, "another job is writing to this directory"):
            fcntl.lockf(file, operation)
        yield


@contextmanager
def lock_dataset_file(path: Path, exclusive: bool = False) -> Iterator[None]:
    """Hold a shared lock on `path` to read its dataset, or an `exclusive` one to replace it.

    This is `flock`, because a POSIX lock would end as soon as the job read the file and closed it.
    """
    if exclusive:
        mode = "r+b"
        operation = fcntl.LOCK_EX
        busy_message = "another job is using this dataset"
    else:
        mode = "rb"
        operation = fcntl.LOCK_SH
        busy_message = "another job is replacing this dataset"
    with path.open(mode) as file:
        with wrap_lock_errors(path.parent, busy_message):
            try:
                fcntl.flock(file, operation | fcntl.LOCK_NB)
            except OSError as error:
                # No job can write on a file system without locks, so a reader needs none there.
                if exclusive or error.errno not in UNSUPPORTED_LOCK_ERRNOS:
                    raise
        yield


@contextmanager
def wrap_lock_errors(directory: Path, busy_message: str) -> Iterator[None]:
    try:
        yield
    except (BlockingIOError, PermissionError):
        raise UserError(f"{directory}: {busy_message}") from None
    except OSError as error:
        if error.errno not in UNSUPPORTED_LOCK_ERRNOS:
            raise
        raise UserError(
            f"{directory}: this file system has no file locks, which prevent two jobs from writing to one directory. "
            "Choose another, or have it mounted with locks (on Lustre, the option flock)"
        ) from None
