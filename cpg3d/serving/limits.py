"""Limits on the size, the duration and the number of requests."""

import asyncio
from dataclasses import dataclass
from http import HTTPStatus

from fastapi import HTTPException
from fastapi.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

MAX_UPLOAD_BYTES = 100_000_000
"""The maximum size of a request's body."""

MAX_CONCURRENT_REQUESTS = 16
"""The maximum number of requests that are queued or running. Incomplete uploads do not count."""

MAX_BUFFERED_BYTES = MAX_CONCURRENT_REQUESTS * MAX_UPLOAD_BYTES
"""The maximum total size of the bodies in memory and in temporary files, including incomplete ones."""

UPLOAD_TIMEOUT_SECONDS = 20
"""The maximum time without data during an upload."""

MIN_UPLOAD_BYTES_PER_SECOND = 1000
"""An upload times out when it is UPLOAD_TIMEOUT_SECONDS behind this rate."""


@dataclass
class ServerLoad:
    """What all current requests hold."""

    request_count: int = 0
    buffered_bytes: int = 0

    def check_capacity(self) -> None:
        if self.request_count >= MAX_CONCURRENT_REQUESTS or self.buffered_bytes > MAX_BUFFERED_BYTES:
            detail = "too many requests are in progress; retry later"
            raise HTTPException(HTTPStatus.TOO_MANY_REQUESTS, detail, headers={"Retry-After": "1"})


class LimitedUpload:
    """Receives one request's body, and raises an HTTPException as soon as it exceeds a limit."""

    def __init__(self, receive: Receive, load: ServerLoad) -> None:
        self.receive = receive
        self.load = load
        self.received_bytes = 0
        self.is_complete = False
        self.remaining_seconds: float = UPLOAD_TIMEOUT_SECONDS

    async def receive_message(self) -> Message:
        if self.is_complete:
            return await self.receive()
        message = await self.receive_with_timeout()
        if message["type"] != "http.request":
            return message
        # A chunked request has no Content-Length, so the bytes are counted as they arrive.
        byte_count = len(message.get("body", b""))
        self.received_bytes += byte_count
        self.load.buffered_bytes += byte_count
        extension_seconds = byte_count / MIN_UPLOAD_BYTES_PER_SECOND
        self.remaining_seconds = min(self.remaining_seconds + extension_seconds, UPLOAD_TIMEOUT_SECONDS)
        check_upload_size(self.received_bytes)
        self.load.check_capacity()
        if not message.get("more_body", False):
            self.is_complete = True
            self.load.request_count += 1
        return message

    async def receive_with_timeout(self) -> Message:
        loop = asyncio.get_running_loop()
        deadline = loop.time() + self.remaining_seconds
        try:
            async with asyncio.timeout_at(deadline):
                message = await self.receive()
        except TimeoutError:
            detail = f"the upload stalled, or was slower than {MIN_UPLOAD_BYTES_PER_SECOND} bytes per second"
            raise HTTPException(HTTPStatus.REQUEST_TIMEOUT, detail, headers={"Connection": "close"}) from None
        self.remaining_seconds = deadline - loop.time()
        return message

    def release_capacity(self) -> None:
        self.load.buffered_bytes -= self.received_bytes
        if self.is_complete:
            self.load.request_count -= 1


class RequestLimitMiddleware:
    """Rejects a POST request that exceeds a limit, if possible before its body is read."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app
        self.load = ServerLoad()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST":
            await self.app(scope, receive, send)
            return
        try:
            check_upload_size(int(dict(scope["headers"]).get(b"content-length", 0)))
            self.load.check_capacity()
        except HTTPException as error:
            await JSONResponse({"detail": error.detail}, error.status_code, error.headers)(scope, receive, send)
            return
        upload = LimitedUpload(receive, self.load)
        try:
            await self.app(scope, upload.receive_message, send)
        finally:
            upload.release_capacity()


def check_upload_size(byte_count: int) -> None:
    if byte_count > MAX_UPLOAD_BYTES:
        detail = f"the upload exceeds the limit of {MAX_UPLOAD_BYTES // 10**6} MB"
        raise HTTPException(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, detail)
