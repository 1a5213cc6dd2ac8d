"""`gs://`, through the JSON API on gcsfs's session and credentials.

gcsfs's own methods are not used. Their fixed retries ignore the retry timeout, and they report a 403 as a bare OSError.
"""

import asyncio
import io
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import Any
from urllib.parse import quote

import aiohttp
from gcsfs.core import GCSFileSystem
from gcsfs.retry import HttpError, NonRetryableError
from google.auth.exceptions import GoogleAuthError, TransportError

from cpg3d.config.paths import Url
from cpg3d.runtime.remote.clients.base import (
    ABORT_TIMEOUT,
    FILE_SYSTEMS,
    PART_SIZE,
    Response,
    Writer,
    get_bucket,
    get_content_type,
    get_key,
    get_key_prefix,
    read_part,
    send_body,
)
from cpg3d.runtime.remote.clients.http import (
    build_client_timeout,
    build_download_headers,
    check_status,
    convert_response,
)
from cpg3d.runtime.remote.retry import AccessDeniedError, TransientError, describe_error, iter_causes, retry_request


class GcsClient(Writer):
    def __init__(self) -> None:
        # `gcsfs.GCSFileSystem` is a subclass that opens gRPC channels, which crash a forked process.
        self.file_system = GCSFileSystem()
        FILE_SYSTEMS.add(self.file_system)

    def get_collection_address(self, url: Url, service: str = "") -> str:
        return f"{self.file_system._location}{service}/storage/v1/b/{get_bucket(url)}/o"

    def get_object_address(self, url: Url, service: str = "") -> str:
        return f"{self.get_collection_address(url, service)}/{quote(get_key(url), safe='')}"

    def add_credentials(self, url: Url, headers: dict[str, str] | None) -> dict[str, str]:
        """Return `headers` with an access token, which is refreshed if it is about to expire."""
        try:
            return self.file_system._get_headers(headers)
        except (GoogleAuthError, HttpError, NonRetryableError) as error:
            causes = list(iter_causes(error))
            if any(isinstance(cause, TransportError) or getattr(cause, "retryable", False) for cause in causes):
                raise TransientError(f"cannot refresh the access token: {describe_error(causes[-1])}") from None
            raise AccessDeniedError(f"{url}: access is refused: {describe_error(error.__cause__ or error)}") from None

    @asynccontextmanager
    async def send_request(
        self,
        url: Url,
        method: str,
        address: str,
        headers: dict[str, str] | None = None,
        body: io.BytesIO | None = None,
        **query: Any,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Send one request. Parameters of `query` that are None are omitted."""
        session = await self.file_system._set_session()
        async with session.request(
            method,
            address,
            params=self.file_system._get_params(query),
            headers=self.add_credentials(url, headers),
            data=body,
            timeout=build_client_timeout(),
        ) as response:
            await check_status(url, response)
            yield response

    async def send_content(
        self, url: Url, method: str, address: str, headers: dict[str, str], content: bytes, **query: Any
    ) -> aiohttp.ClientResponse:
        async def send_and_read(body: io.BytesIO) -> aiohttp.ClientResponse:
            async with self.send_request(url, method, address, headers, body, **query) as response:
                await response.read()
                return response

        return await send_body(content, send_and_read)

    @asynccontextmanager
    async def open_object(self, url: Url, byte_range: str | None) -> AsyncIterator[Response]:
        address = self.get_object_address(url, "/download")
        async with self.send_request(url, "GET", address, build_download_headers(byte_range), alt="media") as response:
            yield convert_response(response)

    async def write_object(self, url: Url, content: bytes, expected_version: str | None) -> None:
        address = self.get_collection_address(url, "/upload")
        headers = {"Content-Type": get_content_type(url)}
        query = {"uploadType": "media", "name": get_key(url), "ifGenerationMatch": expected_version}
        await self.send_content(url, "POST", address, headers, content, **query)

    async def upload_parts(self, source: Path, url: Url, size: int) -> None:
        session_address = await retry_request(url, partial(self.start_upload, url))
        offset = 0
        try:
            while offset < size:
                content = read_part(source, offset, min(PART_SIZE, size - offset))
                offset = await retry_request(
                    url, partial(self.upload_part, url, session_address, content, offset, size)
                )
        except BaseException:
            with suppress(Exception):
                await asyncio.wait_for(self.send_content(url, "DELETE", session_address, {}, b""), ABORT_TIMEOUT)
            raise

    async def start_upload(self, url: Url) -> str:
        """Return the address of a new resumable upload session."""
        address = self.get_collection_address(url, "/upload")
        headers = {"Content-Type": "application/json", "X-Upload-Content-Type": get_content_type(url)}
        query = {"uploadType": "resumable", "name": get_key(url)}
        response = await self.send_content(url, "POST", address, headers, b"{}", **query)
        return response.headers["Location"]

    async def upload_part(self, url: Url, session_address: str, content: bytes, offset: int, size: int) -> int:
        """Return how many bytes of the object GCS has persisted. It ignores bytes that a retry sends again."""
        headers = {"Content-Range": f"bytes {offset}-{offset + len(content) - 1}/{size}"}
        response = await self.send_content(url, "PUT", session_address, headers, content)
        if response.status != HTTPStatus.PERMANENT_REDIRECT:
            return size
        persisted_range = response.headers.get("Range")
        persisted_size = int(persisted_range.rpartition("-")[2]) + 1 if persisted_range else 0
        if persisted_size <= offset:
            raise TransientError(f"the store persisted nothing after byte {offset}")
        return persisted_size

    async def delete_object(self, url: Url) -> None:
        async with self.send_request(url, "DELETE", self.get_object_address(url)) as response:
            await response.read()

    async def list_page(self, url: Url, page_token: str | None) -> tuple[list[str], str | None]:
        address = self.get_collection_address(url)
        async with self.send_request(url, "GET", address, prefix=get_key_prefix(url), pageToken=page_token) as response:
            page = await response.json()
        return [entry["name"] for entry in page.get("items", [])], page.get("nextPageToken")
