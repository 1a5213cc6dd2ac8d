"""Which failures of an object store are retried, for how long, and how the others are reported."""

import asyncio
import math
import os
import re
import ssl
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import Self

from cpg3d.config.paths import Url
from cpg3d.errors import UserError, wrap_errors

RETRY_TIMEOUT_VARIABLE = "CPG3D_STORE_SECONDS"
DEFAULT_RETRY_TIMEOUT = 120
INITIAL_RETRY_DELAY = 0.1

RETRYABLE_STATUSES = {408, 429, 500, 502, 503, 504}
RETRYABLE_S3_CODES = {
    "BadDigest",
    "ConditionalRequestConflict",
    "IncompleteBody",
    "OperationAborted",
    "RequestTimeout",
    "XAmzContentSHA256Mismatch",
}
"""Transient errors that S3 reports with status 400 or 409."""
CREDENTIAL_S3_CODES = {"ExpiredToken", "InvalidToken", "InvalidTokenId", "TokenRefreshRequired"}
"""Authentication errors that S3 reports with status 400."""

URL_SECRETS = re.compile(r"(?<=//)[^/\s]*@|\?[^\s'\"]+")
"""In a library's message, the URL of an endpoint or a redirect may contain a password or a signature."""


class MissingError(UserError):
    """The object or its bucket does not exist."""


class AccessDeniedError(UserError):
    """The credentials are absent, invalid or insufficient."""


class PreconditionError(UserError):
    """A conditional write found another version of the object."""


class ObjectReplacedError(UserError):
    """The object changed between two requests of one download."""

    @classmethod
    def from_url(cls, url: Url) -> Self:
        return cls(f"{url}: replaced while it was being downloaded")


class UnsupportedRequestError(UserError):
    """The store does not implement a header of the request."""


class TransientError(Exception):
    """A failure that a retry may not repeat."""


def get_retry_timeout() -> float:
    """Return how many seconds a request is retried after its first failure."""
    with wrap_errors(RETRY_TIMEOUT_VARIABLE, ValueError):
        seconds = float(os.environ.get(RETRY_TIMEOUT_VARIABLE, DEFAULT_RETRY_TIMEOUT))
    if not 0 <= seconds < math.inf:
        raise UserError(f"{RETRY_TIMEOUT_VARIABLE}: expected a finite number of seconds, 0 or more; got {seconds:g}")
    return seconds


def get_stall_timeout() -> float:
    """Return how many seconds an attempt may transfer nothing before it fails."""
    return (get_retry_timeout() or DEFAULT_RETRY_TIMEOUT) / 4


def describe_error(error: BaseException | str) -> str:
    """Return the first line of the message, without credentials."""
    first_line = str(error).strip().split("\n")[0]
    return URL_SECRETS.sub("", first_line) or type(error).__name__


def build_response_error(url: Url, status: int, message: str, code: str = "") -> Exception:
    """Return the exception for an error response with HTTP `status` and, from S3, an error `code`."""
    cause = describe_error(message) if message else "no message"
    if status in RETRYABLE_STATUSES or code in RETRYABLE_S3_CODES:
        return TransientError(f"HTTP {status}: {cause}")
    if status in (401, 403) or code in CREDENTIAL_S3_CODES:
        return AccessDeniedError(f"{url}: access is refused: {cause}")
    if status == 404:
        return MissingError(f"{url}: missing")
    if status == 412:
        return PreconditionError(f"{url}: changed by another writer")
    if status == 416:
        return ObjectReplacedError.from_url(url)
    error_type = UnsupportedRequestError if status == 501 else UserError
    return error_type(f"{url}: HTTP {status}: {cause}")


def iter_causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield `error` and the exceptions that it was raised from."""
    while error:
        yield error
        error = error.__cause__ or error.__context__


def is_retryable(error: Exception) -> bool:
    import aiohttp

    if any(isinstance(cause, ssl.SSLCertVerificationError) for cause in iter_causes(error)):
        return False
    if isinstance(error, aiohttp.ClientHttpProxyError):
        return error.status in RETRYABLE_STATUSES
    return isinstance(error, TransientError | TimeoutError | aiohttp.ClientConnectionError | aiohttp.ClientPayloadError)


async def retry_request[T](
    url: Url, send: Callable[[], Awaitable[T]], get_progress: Callable[[], int] = lambda: 0
) -> T:
    """Await `send` until it succeeds, with exponential backoff. Every failure ends in a UserError that names `url`.

    The retry timeout starts at the first failure, and again whenever `get_progress`, a byte count, has increased.
    """
    timeout = get_retry_timeout()
    progress = -1
    while True:
        try:
            return await send()
        except UserError:
            raise
        except Exception as error:
            cause = describe_error(error)
            if not is_retryable(error):
                raise UserError(f"{url}: {cause}") from None
        if get_progress() > progress:
            progress = get_progress()
            deadline = time.monotonic() + timeout
            delay = INITIAL_RETRY_DELAY
            failure_count = 0
        failure_count += 1
        if time.monotonic() >= deadline:
            raise UserError(f"{url}: {cause}; gave up after {failure_count} tries")
        await asyncio.sleep(min(delay, timeout / 20))
        delay *= 2
