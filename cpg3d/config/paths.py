"""Parsing of the paths and URLs that users give in options, in YAML files and in Python."""

import errno
import re
from pathlib import Path, PosixPath
from typing import Self

from cpg3d.errors import UserError

HUB_URL_PATTERN = re.compile(r"hf:/(\w[\w.-]*/\w[\w.-]*)(?:@([\w.-]+))?", re.ASCII)
"""`hf://OWNER/NAME[@REVISION]` after `Path` has collapsed the double slash."""

SCHEME_PATTERN = re.compile(r"([a-zA-Z][\w+.-]+):(/|$)")
"""The scheme of any URL, after `Path` has collapsed the double slash."""

WRITABLE_SCHEMES = ("s3", "gs")
READABLE_SCHEMES = (*WRITABLE_SCHEMES, "hf", "http", "https")


class PathError(UserError, ValueError):
    """An invalid path. It is a ValueError so that pydantic reports it with the key."""


class Url(PosixPath):
    """A URL in an object store. It can be joined and printed like a path, but not passed to the file system."""

    @property
    def scheme(self) -> str:
        return self.parts[0].removesuffix(":")

    def __str__(self) -> str:
        return f"{self.scheme}://{'/'.join(self.parts[1:])}"

    def __fspath__(self) -> str:
        raise PathError(f"{self}: this operation requires a directory on a mounted file system")

    def resolve(self, strict: bool = False) -> Self:
        return self


def parse_local_path(value: str | Path) -> Path:
    """Return a path on a mounted file system. `~` is expanded, which a shell does not do after `=`."""
    path = Path(value)
    if match := SCHEME_PATTERN.match(str(path)):
        raise PathError(f"{match[1]}:// is not supported here; give a path on a mounted file system")
    try:
        path = path.expanduser()
        path.stat()
    except RuntimeError:
        raise PathError(f"{path}: no such home directory") from None
    except OSError as error:
        # The path need not exist, but it must be one that could.
        if error.errno in (errno.ELOOP, errno.ENAMETOOLONG):
            raise PathError(f"{path}: {error.strerror}") from None
    return path


def parse_readable_path(value: str | Path) -> Path:
    """Return a local path, or a Url with one of READABLE_SCHEMES."""
    prefix, *parts = Path(value).parts or [""]
    if not prefix.endswith(":") or prefix[:-1] not in READABLE_SCHEMES:
        return parse_local_path(value)
    # User information and queries hold credentials, so such a URL is neither stored nor included in the message.
    if not parts or "@" in parts[0] or "?" in "".join(parts):
        raise PathError(
            f"expected {prefix}//HOST/PATH, without a password or a query; docs/stores.md explains credentials"
        )
    return Url(prefix, *parts)


def parse_writable_path(value: str | Path) -> Path:
    """Return a local path, or a Url with one of WRITABLE_SCHEMES."""
    path = parse_readable_path(value)
    if isinstance(path, Url) and path.scheme not in WRITABLE_SCHEMES:
        raise PathError(f"{path.scheme}:// can only be read; give a directory, or an s3:// or gs:// URL")
    return path


def parse_model_path(value: str | Path) -> Path:
    """Return the path or Url of a run or a bundle, or `hf://OWNER/NAME[@REVISION]` as a Path."""
    path = Path(value)
    if path.parts[:1] != ("hf:",):
        return parse_readable_path(path)
    if not HUB_URL_PATTERN.fullmatch(str(path)):
        raise PathError("a model on the Hub has the form hf://OWNER/NAME or hf://OWNER/NAME@REVISION")
    return path


def parse_output_file(value: str | Path) -> Path:
    """Return a local path that is not an existing directory."""
    path = parse_local_path(value)
    if path.is_dir():
        raise PathError(f"{path} is a directory; expected a file")
    return path
