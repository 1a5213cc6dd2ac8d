"""`s3://`, through s3fs. Its retries and botocore's are disabled, since they would ignore the retry timeout."""

import asyncio
import math
import secrets
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import fsspec
import s3fs
from botocore import exceptions
from botocore.parsers import ResponseParserError

from cpg3d.config.paths import Url
from cpg3d.errors import UserError
from cpg3d.runtime.remote.clients.base import (
    ABORT_TIMEOUT,
    ABSENT,
    FILE_SYSTEMS,
    PART_SIZE,
    Response,
    Writer,
    get_bucket,
    get_content_type,
    get_key,
    get_key_prefix,
    map_concurrently,
    read_part,
    send_body,
)
from cpg3d.runtime.remote.retry import (
    AccessDeniedError,
    MissingError,
    TransientError,
    build_response_error,
    describe_error,
    get_stall_timeout,
    retry_request,
)

MAX_PART_COUNT = 10_000
"""S3's limit for one multipart upload."""
MAX_CONNECTIONS = 64
"""More than the concurrent requests of a process, since a wait for a connection would count as a stall."""
READ_SIZE = 2**20
UPLOAD_TAG = "cpg3d-upload"
"""The metadata key that identifies the multipart upload that produced an object."""

RETRYABLE_ERRORS = (
    exceptions.ConnectionError,
    exceptions.FlexibleChecksumError,
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
    ResponseParserError,
)
CREDENTIAL_ERRORS = (
    exceptions.CredentialRetrievalError,
    exceptions.NoCredentialsError,
    exceptions.PartialCredentialsError,
    exceptions.SSOError,
    exceptions.TokenRetrievalError,
)


@contextmanager
def translate_errors(url: Url) -> Iterator[None]:
    try:
        yield
    except RETRYABLE_ERRORS as error:
        raise TransientError(describe_error(error)) from error
    except CREDENTIAL_ERRORS as error:
        raise AccessDeniedError(f"{url}: access is refused: {describe_error(error)}") from None
    except OSError as error:
        # s3fs converts an error response to an OSError, and keeps the original as its cause.
        if not isinstance(error.__cause__, exceptions.ClientError):
            raise
        response = error.__cause__.response
        status = response["ResponseMetadata"]["HTTPStatusCode"]
        details = response["Error"]
        code = details.get("Code", "")
        message = details.get("Message", "")
        if code == "AccessDenied" and error.__cause__.operation_name == "GetObject":
            message += " (without s3:ListBucket, a missing object is also refused)"
        raise build_response_error(url, status, message, code) from None


class S3Client(Writer):
    def __init__(self) -> None:
        default_options = {
            "connect_timeout": get_stall_timeout(),
            "read_timeout": get_stall_timeout(),
            "retries": {"total_max_attempts": 1},
            "max_pool_connections": MAX_CONNECTIONS,
        }
        user_options = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
        self.file_system = s3fs.S3FileSystem(config_kwargs=default_options | user_options)
        self.file_system.retries = 1
        FILE_SYSTEMS.add(self.file_system)

    async def call_api(self, operation: str, url: Url, **parameters: Any) -> dict[str, Any]:
        """Send one request. s3fs drops the `parameters` that `operation` does not take, such as a listing's Key."""
        with translate_errors(url):
            return await self.file_system._call_s3(operation, Bucket=get_bucket(url), Key=get_key(url), **parameters)

    async def send_content(self, operation: str, url: Url, content: bytes, **parameters: Any) -> dict[str, Any]:
        return await send_body(content, lambda body: self.call_api(operation, url, Body=body, **parameters))

    @asynccontextmanager
    async def open_object(self, url: Url, byte_range: str | None) -> AsyncIterator[Response]:
        parameters = {"Range": byte_range} if byte_range else {}
        response = await self.call_api("get_object", url, **parameters)
        body = response["Body"]
        try:
            with translate_errors(url):
                yield Response(response["ResponseMetadata"]["HTTPHeaders"], partial(body.read, READ_SIZE))
        finally:
            body.close()

    async def write_object(self, url: Url, content: bytes, expected_version: str | None) -> None:
        parameters = {"ContentType": get_content_type(url)}
        if expected_version == ABSENT:
            parameters["IfNoneMatch"] = "*"
        elif expected_version:
            parameters["IfMatch"] = expected_version
        await self.send_content("put_object", url, content, **parameters)

    async def upload_parts(self, source: Path, url: Url, size: int) -> None:
        part_size = max(PART_SIZE, math.ceil(size / MAX_PART_COUNT))
        tag = secrets.token_hex(16)
        create_upload = partial(
            self.call_api, "create_multipart_upload", url, ContentType=get_content_type(url), Metadata={UPLOAD_TAG: tag}
        )
        upload_id = (await retry_request(url, create_upload))["UploadId"]

        async def upload_part(offset: int) -> dict[str, Any]:
            number = offset // part_size + 1
            content = read_part(source, offset, min(part_size, size - offset))
            send = partial(self.send_content, "upload_part", url, content, UploadId=upload_id, PartNumber=number)
            response = await retry_request(url, send)
            return {"PartNumber": number, "ETag": response["ETag"]}

        try:
            parts = await map_concurrently(upload_part, range(0, size, part_size))
            await retry_request(url, partial(self.finish_upload, url, upload_id, parts, tag))
        except BaseException:
            with suppress(Exception):
                await asyncio.wait_for(self.call_api("abort_multipart_upload", url, UploadId=upload_id), ABORT_TIMEOUT)
            raise

    async def finish_upload(self, url: Url, upload_id: str, parts: list[dict[str, Any]], tag: str) -> None:
        try:
            await self.call_api("complete_multipart_upload", url, UploadId=upload_id, MultipartUpload={"Parts": parts})
        except MissingError:
            # An earlier attempt may have succeeded although its response was lost.
            metadata = (await self.call_api("head_object", url))["Metadata"]
            if metadata.get(UPLOAD_TAG) != tag:
                raise UserError(f"{url}: the store aborted the multipart upload") from None

    async def delete_object(self, url: Url) -> None:
        await self.call_api("delete_object", url)

    async def list_page(self, url: Url, page_token: str | None) -> tuple[list[str], str | None]:
        parameters = {"ContinuationToken": page_token} if page_token else {}
        page = await self.call_api("list_objects_v2", url, Prefix=get_key_prefix(url), **parameters)
        return [entry["Key"] for entry in page.get("Contents", [])], page.get("NextContinuationToken")
