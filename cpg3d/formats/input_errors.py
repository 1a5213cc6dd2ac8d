"""Distinguishing an invalid input file from an incomplete download, and from a failure of the machine."""

import errno
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from cpg3d.errors import UserError

LFS_POINTER_HEADER = re.compile(rb"version https://git-lfs\.github\.com/spec/v1\r?\n")
MAX_LFS_POINTER_BYTES = 1024
RESOURCE_ERROR_NUMBERS = (errno.ENOMEM, errno.ENOSPC, errno.EDQUOT, errno.EMFILE, errno.ENFILE, errno.EAGAIN)
"""The process has exhausted memory, disk space, file descriptors or its process limit."""


class InvalidFileError(Exception):
    """A reader has found a defect in its input. The message is the cause, without the file's name.

    Only this type rejects a mesh. A `ValueError` or a `LookupError` may come from a bug in the reader.
    """


class LfsPointerError(UserError):
    """A file of a Git repository was checked out without its content."""


def check_lfs_pointer(path: Path) -> None:
    """Raise `LfsPointerError` if `path` is a Git LFS pointer. A path that cannot be read is ignored."""
    with suppress(OSError):
        is_small_file = path.is_file() and path.stat().st_size < MAX_LFS_POINTER_BYTES
        if is_small_file and LFS_POINTER_HEADER.match(path.read_bytes()):
            raise LfsPointerError(f"{path}: it is a Git LFS pointer; run `git lfs pull` to download its content")


def raise_if_resource_error(error: BaseException) -> None:
    """Raise `error` or its cause if that is resource exhaustion, which must fail the job and not reject a file."""
    for candidate in (error, error.__cause__):
        if isinstance(candidate, MemoryError):
            raise candidate from None
        if isinstance(candidate, OSError) and candidate.errno in RESOURCE_ERROR_NUMBERS:
            raise candidate from None


@contextmanager
def wrap_parser_errors(message: str) -> Iterator[None]:
    """Convert the errors of a third-party parser to `InvalidFileError`. For a corrupt file, any type occurs."""
    try:
        yield
    except Exception as error:
        raise_if_resource_error(error)
        raise InvalidFileError(f"{message} ({error})" if str(error) else message) from error
