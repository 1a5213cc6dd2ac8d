"""Downloads that resume at the byte where they failed."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import BinaryIO

from cpg3d.config.paths import WRITABLE_SCHEMES, Url
from cpg3d.errors import wrap_errors
from cpg3d.runtime.remote.clients.base import Reader, map_concurrently
from cpg3d.runtime.remote.retry import ObjectReplacedError, TransientError, retry_request

SEGMENT_SIZE = 64 * 2**20
"""A larger object on S3 or GCS is downloaded in concurrent segments of this many bytes."""
MAX_DOWNLOAD_COUNT = 3
"""How many times a download starts, if the object keeps being replaced while it is read."""
CONTENT_RANGE = re.compile(r"bytes (?P<start>\d+)-\d+/(?P<size>\d+)")


@dataclass
class Segment:
    start: int
    end: int | None
    """Exclusive. None until the size of the object is known."""
    received_size: int = 0


def get_version(headers: Mapping[str, str]) -> str:
    """Return the value that identifies this version of the object, or "" if the server sends none."""
    return headers.get("x-goog-generation") or headers.get("etag") or headers.get("last-modified", "")


class Download:
    """Copies one version of an object to `output`, which must be seekable."""

    def __init__(self, client: Reader, url: Url, output: BinaryIO) -> None:
        self.client = client
        self.url = url
        self.output = output
        self.headers: Mapping[str, str] | None = None
        self.size: int | None = None

    async def copy_object(self) -> Mapping[str, str]:
        """Return the headers of the first response."""
        first_segment = Segment(start=0, end=None)
        await self.copy_segment(first_segment)
        if self.size and first_segment.end:
            starts = range(first_segment.end, self.size, SEGMENT_SIZE)
            segments = [Segment(start, min(start + SEGMENT_SIZE, self.size)) for start in starts]
            await map_concurrently(self.copy_segment, segments)
        return self.headers or {}

    async def copy_segment(self, segment: Segment) -> None:
        await retry_request(self.url, partial(self.request_segment, segment), lambda: segment.received_size)

    async def request_segment(self, segment: Segment) -> None:
        """Request the bytes that `segment` lacks. A server that ignores Range sends the object from byte 0."""
        resume_offset = segment.start + segment.received_size
        if resume_offset == segment.end:
            # The last attempt received every byte, and then failed the store's checksum.
            resume_offset = segment.start
        byte_range = f"bytes={resume_offset}-{segment.end - 1}" if resume_offset and segment.end else None
        async with self.client.open_object(self.url, byte_range) as response:
            offset = self.check_response(response.headers)
            if segment.end is None and self.size is not None:
                segment.end = min(self.size, SEGMENT_SIZE) if self.url.scheme in WRITABLE_SCHEMES else self.size
            while chunk := await response.read_chunk():
                self.write_chunk(chunk, offset)
                offset += len(chunk)
                segment.received_size = max(segment.received_size, offset - segment.start)
                if segment.end and segment.end != self.size and offset >= segment.end:
                    return
        if segment.end and offset < segment.end:
            raise TransientError(f"the response ended at byte {offset} of {self.size}")

    def check_response(self, headers: Mapping[str, str]) -> int:
        """Return the offset at which the body starts. Raise ObjectReplacedError if the version has changed."""
        offset = 0
        size = int(headers["content-length"]) if "content-length" in headers else None
        if content_range := CONTENT_RANGE.fullmatch(headers.get("content-range", "")):
            offset = int(content_range["start"])
            size = int(content_range["size"])
        if self.headers is None:
            self.headers = headers
            self.size = size
        elif (get_version(headers), size) != (get_version(self.headers), self.size):
            raise ObjectReplacedError.from_url(self.url)
        return offset

    def write_chunk(self, chunk: bytes, offset: int) -> None:
        with wrap_errors(f"cannot write {getattr(self.output, 'name', self.url)}"):
            self.output.seek(offset)
            self.output.write(chunk)


async def download_object(client: Reader, url: Url, output: BinaryIO) -> Mapping[str, str]:
    """Copy the object at `url` to `output`, and return the response headers."""
    for _ in range(MAX_DOWNLOAD_COUNT - 1):
        try:
            return await Download(client, url, output).copy_object()
        except ObjectReplacedError:
            output.truncate(0)
    return await Download(client, url, output).copy_object()
