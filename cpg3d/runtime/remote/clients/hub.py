"""`hf://datasets/`: one API request resolves the revision to a commit, and files are downloaded by URL."""

import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import NamedTuple
from urllib.parse import quote, unquote

import aiohttp
import fsspec
from huggingface_hub import constants, hf_hub_url
from huggingface_hub.utils import build_hf_headers

from cpg3d.config.paths import Url
from cpg3d.errors import UserError
from cpg3d.runtime.remote.clients.base import Response
from cpg3d.runtime.remote.clients.http import HttpClient, build_download_headers, check_status, convert_response
from cpg3d.runtime.remote.retry import AccessDeniedError

DATASET_URL = re.compile(
    r"hf://datasets/(?P<repository>\w[\w.-]*/\w[\w.-]*)"
    r"(@(?P<revision>refs/(pr|convert)/[^/]+|[^/]+))?"
    r"(/(?P<path>.+))?",
    re.ASCII,
)
COMMIT_HASH = re.compile(r"[0-9a-f]{40}")

RESOLVED_COMMITS: dict[tuple[str, str], str] = {}
"""The commit of each (repository, revision) that this process has read. Forked workers inherit it."""


class HubPath(NamedTuple):
    repository: str
    revision: str
    path: str


def parse_dataset_url(url: Url) -> HubPath:
    match = DATASET_URL.fullmatch(str(url))
    if not match:
        raise UserError(f"{url}: a dataset on the Hub is written hf://datasets/OWNER/NAME[@REVISION][/DIRECTORY]")
    return HubPath(match["repository"], unquote(match["revision"] or "main"), match["path"] or "")


class HubClient(HttpClient):
    """It uses aiohttp, since huggingface_hub's HTTP client has no default timeout."""

    def __init__(self) -> None:
        super().__init__()
        options = fsspec.config.conf.get("hf", {})
        self.endpoint = options.get("endpoint") or constants.ENDPOINT
        self.headers = build_hf_headers(token=options.get("token"))

    async def resolve_revision(self, url: Url) -> Url:
        """Return `url` with a commit hash as its revision."""
        repository, revision, path = parse_dataset_url(url)
        if COMMIT_HASH.fullmatch(revision):
            return url
        if (repository, revision) not in RESOLVED_COMMITS:
            address = f"{self.endpoint}/api/datasets/{repository}/revision/{quote(revision, safe='')}?expand=sha"
            async with self.send_request(url, address, None) as response:
                RESOLVED_COMMITS.setdefault((repository, revision), (await response.json())["sha"])
        return Url("hf:", "datasets", f"{repository}@{RESOLVED_COMMITS[repository, revision]}", path)

    @asynccontextmanager
    async def open_object(self, url: Url, byte_range: str | None) -> AsyncIterator[Response]:
        repository, commit, path = parse_dataset_url(await self.resolve_revision(url))
        address = hf_hub_url(repository, path, repo_type="dataset", revision=commit, endpoint=self.endpoint)
        async with self.send_request(url, address, byte_range) as response:
            yield convert_response(response)

    @asynccontextmanager
    async def send_request(
        self, url: Url, address: str, byte_range: str | None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        if constants.HF_HUB_OFFLINE:
            raise UserError(f"{url}: cannot be read while HF_HUB_OFFLINE is set")
        session = await self.file_system.set_session()
        headers = build_download_headers(byte_range)
        async with session.get(address, headers=headers, middlewares=[self.add_token]) as response:
            check_repository_access(url, response)
            await check_status(url, response)
            yield response

    async def add_token(
        self, request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
    ) -> aiohttp.ClientResponse:
        """Authenticate to the Hub, but not to its CDN. As a request header, the token would conflict with ~/.netrc."""
        if request.url.origin() == self.file_system.encode_url(self.endpoint).origin():
            request.headers.update(self.headers)
        return await send(request)


def check_repository_access(url: Url, response: aiohttp.ClientResponse) -> None:
    """Raise the Hub's own errors. It answers alike for a private dataset and for one that does not exist."""
    code = response.headers.get("X-Error-Code")
    if code == "GatedRepo":
        raise AccessDeniedError(f"{url}: the dataset is gated; request access on the Hub, and set HF_TOKEN")
    if code == "RevisionNotFound":
        raise UserError(f"{url}: the dataset has no revision {parse_dataset_url(url).revision}")
    if code == "RepoNotFound" or response.status == 401:
        raise AccessDeniedError(f"{url}: the dataset is private or does not exist; check its name and HF_TOKEN")
