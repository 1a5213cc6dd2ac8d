"""Blocking calls to object stores. Each retries transient failures, and ends in a result or a UserError."""

import asyncio
import io
import shutil
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from cpg3d.config.paths import Url
from cpg3d.errors import UserError, require_extra, wrap_errors
from cpg3d.runtime.remote.clients.base import PART_SIZE, Reader, Writer, get_key_prefix, read_part
from cpg3d.runtime.remote.download import download_object, get_version
from cpg3d.runtime.remote.retry import MissingError, describe_error, retry_request


class StoredObject(NamedTuple):
    content: bytes
    version: str
    """For the `expected_version` of `write_object`."""
    age: float
    """A lower bound on the seconds since it was written, by the store's clock."""


@contextmanager
def wrap_client_errors(url: Url) -> Iterator[None]:
    """Report invalid client settings, such as an unreadable credentials file."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"{url}: {describe_error(error)}") from None


def create_writer(url: Url) -> Writer:
    """A client is cheap: fsspec caches a file system for each process, so a forked worker gets its own."""
    with wrap_client_errors(url), require_extra(url.scheme):
        if url.scheme == "s3":
            from cpg3d.runtime.remote.clients.s3 import S3Client

            return S3Client()
        if url.scheme == "gs":
            from cpg3d.runtime.remote.clients.gcs import GcsClient

            return GcsClient()
    raise UserError(f"{url}: {url.scheme}:// cannot be listed or written")


def create_reader(url: Url) -> Reader:
    with wrap_client_errors(url):
        if url.scheme == "hf":
            from cpg3d.runtime.remote.clients.hub import HubClient

            return HubClient()
        if url.scheme in ("http", "https"):
            from cpg3d.runtime.remote.clients.http import HttpClient

            return HttpClient()
    return create_writer(url)


def run_coroutine[T](coroutine: Coroutine[Any, Any, T]) -> T:
    """Run `coroutine` on fsspec's event loop. Unlike `fsspec.asyn.sync`, cancel it on KeyboardInterrupt."""
    from fsspec.asyn import get_loop

    future = asyncio.run_coroutine_threadsafe(coroutine, get_loop())
    try:
        return future.result()
    finally:
        future.cancel()


def resolve_revision(path: Path) -> Path:
    """Return an `hf://` URL with the commit that this process reads as its revision, and any other path unchanged."""
    if not isinstance(path, Url) or path.scheme != "hf":
        return path
    from cpg3d.runtime.remote.clients.hub import HubClient

    with wrap_client_errors(path):
        client = HubClient()
    return run_coroutine(retry_request(path, partial(client.resolve_revision, path)))


def download_file(source: Path, target: Path) -> None:
    """`source` is a URL or a local file. A failed download removes `target`."""
    target.parent.mkdir(parents=True, exist_ok=True)
    if not isinstance(source, Url):
        with wrap_errors(f"cannot copy {source} to {target.parent}"):
            shutil.copyfile(source, target)
        return
    try:
        with wrap_errors(f"cannot write {target}"), target.open("wb") as output:
            run_coroutine(download_object(create_reader(source), source, output))
    except BaseException:
        target.unlink(missing_ok=True)
        raise


def read_object(url: Url) -> StoredObject:
    output = io.BytesIO()
    headers = run_coroutine(download_object(create_reader(url), url, output))
    age = 0.0
    with suppress(KeyError, ValueError, TypeError):
        elapsed = parsedate_to_datetime(headers["date"]) - parsedate_to_datetime(headers["last-modified"])
        # Both timestamps are rounded to a second.
        age = max(0.0, elapsed.total_seconds() - 1)
    return StoredObject(output.getvalue(), get_version(headers), age)


def write_object(url: Url, content: bytes, expected_version: str | None = None) -> None:
    """Raise PreconditionError if `expected_version`, which is ABSENT or from `read_object`, is not the current one."""
    run_coroutine(retry_request(url, partial(create_writer(url).write_object, url, content, expected_version)))


def upload_file(source: Path, target: Url) -> None:
    with wrap_errors(f"cannot read {source}"):
        size = source.stat().st_size
    if size <= PART_SIZE:
        write_object(target, read_part(source, 0, size))
    else:
        run_coroutine(create_writer(target).upload_parts(source, target, size))


def delete_object(url: Url) -> None:
    """An absent object is not an error: an earlier attempt may have deleted it, and lost the response."""
    with suppress(MissingError):
        run_coroutine(retry_request(url, partial(create_writer(url).delete_object, url)))


def list_objects(url: Url) -> list[str]:
    """Return the names of the objects under `url`, at any depth and relative to it."""
    client = create_writer(url)
    keys: list[str] = []
    page_token = None
    while True:
        page_keys, page_token = run_coroutine(retry_request(url, partial(client.list_page, url, page_token)))
        keys += page_keys
        if not page_token:
            return [key.removeprefix(get_key_prefix(url)) for key in keys if not key.endswith("/")]
