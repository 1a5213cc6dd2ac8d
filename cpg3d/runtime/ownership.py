"""Which existing files cpg3d may replace.

A file is replaceable only if cpg3d recorded its checksum: in a list beside it, or in its first line. A work directory
belongs to cpg3d only if it is empty or contains `MARKER_FILE`.
"""

import hashlib
import os
from collections.abc import Collection, Iterable
from pathlib import Path

from cpg3d.errors import UserError
from cpg3d.runtime.files import hash_file, iter_numbered_paths, write_atomic

MARKER_FILE = ".cpg3d"
"""An empty file that identifies a work directory or an object-store prefix as created by cpg3d."""
HEADER_CHECKSUM_LENGTH = 16


def compute_checksum(content: bytes) -> str:
    """Return the checksum to record for a file with `content`."""
    return hashlib.sha256(content).hexdigest()


def is_replaceable(path: Path, checksums: Collection[str]) -> bool:
    """Return whether `path` is unused, or is a file with one of the recorded `checksums`."""
    if not os.path.lexists(path):
        return True
    return bool(checksums) and path.is_file() and hash_file(path) in checksums


def check_replaceable(paths: Iterable[Path], checksums: Collection[str], advice: str) -> None:
    """Raise a UserError that ends with `advice` for the first of `paths` that is not replaceable."""
    for path in paths:
        if not is_replaceable(path, checksums):
            raise UserError(f"{path} exists and is not an unmodified result of cpg3d; {advice}")


def is_work_directory(entry_names: Collection[str]) -> bool:
    """Return whether a directory or prefix with `entry_names` is empty, or was created by cpg3d."""
    return not entry_names or MARKER_FILE in entry_names


def write_with_checksum(path: Path, text: str, comment_prefix: str, protected_path: Path | None = None) -> Path:
    """Write a text file whose name the user did not choose, with a checksum in its first line. Return its path.

    If `path` is not replaceable, or is `protected_path`, the next numbered path is tried.
    """
    content = add_checksum_line(text.encode(errors="backslashreplace"), comment_prefix)
    for target_path in iter_numbered_paths(path):
        checksums = []
        if target_path.is_file():
            existing_content = target_path.read_bytes()
            if existing_content == content:
                return target_path
            if not (protected_path and target_path.samefile(protected_path)):
                _, _, existing_body = existing_content.partition(b"\n")
                checksums = [compute_checksum(add_checksum_line(existing_body, comment_prefix))]
        if is_replaceable(target_path, checksums):
            break
    write_atomic(target_path, content)
    return target_path


def add_checksum_line(body: bytes, comment_prefix: str) -> bytes:
    checksum = compute_checksum(body)[:HEADER_CHECKSUM_LENGTH]
    return f"{comment_prefix} Written by cpg3d ({checksum})\n".encode() + body
