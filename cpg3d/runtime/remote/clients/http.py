"""`http://` and `https://`, and the handling of HTTP responses for `gs://` and `hf://`."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import aiohttp
import fsspec

from cpg3d.config.paths import Url
from cpg3d.runtime.remote.clients.base import FILE_SYSTEMS, Reader, Response
from cpg3d.runtime.remote.retry import build_response_error, get_stall_timeout


def build_client_timeout() -> aiohttp.ClientTimeout:
    """Return timeouts without a total, so that a slow transfer lasts for as long as data arrives."""
    seconds = get_stall_timeout()
    return aiohttp.ClientTimeout(sock_connect=seconds, sock_read=seconds)


def build_download_headers(byte_range: str | None) -> dict[str, str]:
    headers = {"Accept-Encoding": "identity"}
    if byte_range:
        headers["Range"] = byte_range
    return headers


async def check_status(url: Url, response: aiohttp.ClientResponse) -> None:
    if response.ok:
        return
    message = response.headers.get("X-Error-Message") or response.reason or ""
    with suppress(aiohttp.ClientError, ValueError, KeyError, TypeError):
        message = str((await response.json())["error"]["message"])
    raise build_response_error(url, response.status, message)


def convert_response(response: aiohttp.ClientResponse) -> Response:
    headers = {name.lower(): value for name, value in response.headers.items()}
    if headers.get("content-encoding", "identity") != "identity":
        # aiohttp decompresses the body, so this is not its length.
        headers.pop("content-length", None)
    return Response(headers, response.content.readany)


class HttpClient(Reader):
    def __init__(self) -> None:
        client_options = {"timeout": build_client_timeout(), "trust_env": True}
        self.file_system = fsspec.filesystem("http", client_kwargs=client_options)
        FILE_SYSTEMS.add(self.file_system)

    @asynccontextmanager
    async def open_object(self, url: Url, byte_range: str | None) -> AsyncIterator[Response]:
        session = await self.file_system.set_session()
        options = dict(self.file_system.kwargs)
        options["headers"] = options.get("headers", {}) | build_download_headers(byte_range)
        async with session.get(self.file_system.encode_url(str(url)), **options) as response:
            await check_status(url, response)
            yield convert_response(response)
