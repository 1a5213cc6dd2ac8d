"""The interface of the clients, and the helpers that they share. All coroutines run on fsspec's event loop."""

import asyncio
import io
import mimetypes
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Any, NamedTuple

from cpg3d.config.paths import Url
from cpg3d.errors import UserError, wrap_errors
from cpg3d.runtime.files import read_range
from cpg3d.runtime.remote.retry import TransientError, get_stall_timeout

PART_SIZE = 16 * 2**20
"""A larger file is uploaded in parts of this many bytes, and each part is retried separately."""
MAX_CONCURRENT_PARTS = 8
"""The limit on the simultaneous requests of one transfer."""
ABORT_TIMEOUT = 5
"""Seconds allowed for the request that discards the parts of a failed upload."""
ABSENT = "0"
"""The version of an object that does not exist, for conditional writes."""

FILE_SYSTEMS: set[Any] = set()
"""Never emptied: a forked worker that garbage-collected its parent's file system would close the parent's sockets."""


class Response(NamedTuple):
    headers: Mapping[str, str]
    """With lowercase names."""
    read_chunk: Callable[[], Awaitable[bytes]]
    """Returns the next bytes of the body, and b"" at its end."""


class Reader(ABC):
    @abstractmethod
    def open_object(self, url: Url, byte_range: str | None) -> AbstractAsyncContextManager[Response]:
        """Send one GET, with `byte_range` as its Range header."""


class Writer(Reader):
    """Each method makes one attempt, except `upload_parts`."""

    @abstractmethod
    async def write_object(self, url: Url, content: bytes, expected_version: str | None) -> None:
        """Write `content`. Raise PreconditionError if `expected_version` is given and is not the current one."""

    @abstractmethod
    async def upload_parts(self, source: Path, url: Url, size: int) -> None:
        """Upload the `size` bytes of `source` in parts, and retry each request."""

    @abstractmethod
    async def delete_object(self, url: Url) -> None:
        """May raise MissingError if the object does not exist."""

    @abstractmethod
    async def list_page(self, url: Url, page_token: str | None) -> tuple[list[str], str | None]:
        """Return one page of the keys under `url`, and the token of the next page."""


class MonitoredBody(io.BytesIO):
    """A request body that postpones `timeout` whenever the HTTP client reads from it."""

    def __init__(self, content: bytes, timeout: asyncio.Timeout) -> None:
        super().__init__(content)
        self.timeout: asyncio.Timeout | None = timeout
        self.loop = asyncio.get_running_loop()

    def read(self, size: int | None = -1) -> bytes:
        self.loop.call_soon_threadsafe(self.extend_timeout)
        return super().read(size)

    def extend_timeout(self) -> None:
        if self.timeout and not self.timeout.expired():
            self.timeout.reschedule(self.loop.time() + get_stall_timeout())


async def send_body[T](content: bytes, send: Callable[[io.BytesIO], Awaitable[T]]) -> T:
    """Await `send(body)`, and fail if it stalls. aiohttp's read timeout starts only after the body is written."""
    try:
        async with asyncio.timeout(get_stall_timeout()) as timeout:
            body = MonitoredBody(content, timeout)
            try:
                return await send(body)
            finally:
                body.timeout = None
    except TimeoutError:
        raise TransientError(f"the upload stalled for {get_stall_timeout():g} s") from None


async def map_concurrently[T, R](function: Callable[[T], Awaitable[R]], items: Iterable[T]) -> list[R]:
    """Return the results in the order of `items`. The first error cancels the other calls, and is raised."""
    semaphore = asyncio.Semaphore(MAX_CONCURRENT_PARTS)

    async def call_function(item: T) -> R:
        async with semaphore:
            return await function(item)

    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(call_function(item)) for item in items]
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return [task.result() for task in tasks]


def read_part(source: Path, offset: int, size: int) -> bytes:
    with wrap_errors(f"cannot read {source}"):
        content = read_range(source, offset, size)
    if len(content) != size:
        raise UserError(f"{source}: truncated during its upload")
    return content


def get_bucket(url: Url) -> str:
    return url.parts[1]


def get_key(url: Url) -> str:
    return "/".join(url.parts[2:])


def get_key_prefix(url: Url) -> str:
    """Return the prefix of the keys under `url`: empty for a bucket, and otherwise ending in a slash."""
    return "".join(f"{part}/" for part in url.parts[2:])


def get_content_type(url: Url) -> str:
    return mimetypes.guess_type(url.name)[0] or "application/octet-stream"
