"""Retries, timeouts and errors of requests to object stores."""

import random
import sys
import time

import fsspec.config
import pytest
from google.oauth2.credentials import Credentials
from stores import build_json_response, build_s3_error
from support import start_process, wait_for_process

from cpg3d.config.paths import parse_readable_path
from cpg3d.errors import UserError
from cpg3d.runtime.remote import operations as remote

pytest_plugins = ["store_fixtures"]

LARGE_CONTENT_SIZE = 50 * 2**20
"""Four parts of an upload."""

FORK_SCRIPT = """
import gc, multiprocessing
from pathlib import Path
from tempfile import mkdtemp
from cpg3d.config.paths import Url
from cpg3d.runtime.remote import operations as remote

def download_shard():
    gc.collect()
    target = Path(mkdtemp(), "shard")
    remote.download_file(Url("gs://box/shard"), target)
    assert target.read_bytes() == b"content"

download_shard()
workers = [multiprocessing.get_context("fork").Process(target=download_shard, daemon=True) for _ in range(3)]
for worker in workers:
    worker.start()
for worker in workers:
    worker.join(20)
download_shard()
print("exit codes", [worker.exitcode for worker in workers])
"""


@pytest.fixture(scope="module")
def large_content():
    return random.Random(0).randbytes(LARGE_CONTENT_SIZE)


@pytest.fixture
def url(scheme, server, tmp_path):
    """An object of `server` that no other test uses. Its key is `url.name`."""
    bucket = server.public_url if scheme == "http" else f"{scheme}://box"
    return parse_readable_path(f"{bucket}/{tmp_path.name}")


def get_body_size(request):
    return int(request.headers.get("Content-Length", 0))


def is_late_upload(server, request):
    """Return whether `request` carries the last 10% of a large upload."""
    sent_size = sum(get_body_size(earlier) for earlier in server.requests)
    return get_body_size(request) > 2**20 and sent_size > 0.9 * LARGE_CONTENT_SIZE


def test_forked_workers_download_from_gcs_without_grpc(gs, tmp_path):
    """gcsfs skips gRPC for a plain-HTTP endpoint, so the mock serves HTTPS."""
    certificate = gs.enable_tls(tmp_path)
    gs.write_object("shard", b"content")
    process = start_process(
        [sys.executable, "-c", FORK_SCRIPT],
        STORAGE_EMULATOR_HOST=gs.endpoint,
        SSL_CERT_FILE=certificate,
        GRPC_DEFAULT_SSL_ROOTS_FILE_PATH=certificate,
    )
    output = wait_for_process(process)
    assert "exit codes [0, 0, 0]" in output
    assert gs.grpc_connection_count == 0


@pytest.mark.parametrize("content", [b"", b"content"])
def test_objects_are_written_listed_and_read(url, tmp_path, content):
    names = ["a #1+%20.txt", "b/c", "b/ü", "d"]
    (tmp_path / "source").write_bytes(content)
    for name in names:
        remote.upload_file(tmp_path / "source", url / name)
    remote.write_object(url.with_name(f"{url.name}-sibling"), b"")
    assert remote.list_objects(url) == names
    assert [remote.read_object(url / name).content for name in names] == [content] * len(names)


def test_the_retry_timeout_starts_at_the_first_failure(gs, tmp_path, monkeypatch):
    """The first attempt outlasts the retry timeout, but never stalls."""
    monkeypatch.setenv("CPG3D_STORE_SECONDS", "1")
    gs.write_object("slow", bytes(100))
    gs.set_faults(["slow cut", "failed"])
    url = parse_readable_path(f"{gs.endpoint}/download/storage/v1/b/box/o/slow")
    remote.download_file(url, tmp_path / "target")
    assert (tmp_path / "target").read_bytes() == bytes(100)
    assert not gs.faults


def test_each_fault_of_a_long_download_has_its_own_retry_timeout(gs, monkeypatch):
    monkeypatch.setenv("CPG3D_STORE_SECONDS", "1")
    gs.write_object("slow", bytes(200))
    gs.set_faults(["cut", "slow cut"])
    assert remote.read_object(parse_readable_path("gs://box/slow")).content == bytes(200)
    assert not gs.faults


@pytest.mark.parametrize("scheme", ["s3", "gs", "http"])
def test_a_download_resumes_after_a_late_fault(server, url, tmp_path):
    content = random.Random(0).randbytes(8 * 2**20)
    server.write_object(url.name, content)
    server.set_faults(["cut late"])
    remote.download_file(url, tmp_path / "target")
    assert (tmp_path / "target").read_bytes() == content
    assert not server.faults
    assert sum(request.response_size for request in server.requests) < 1.3 * len(content)


def test_a_download_in_segments_retries_each_segment(server, url, monkeypatch):
    monkeypatch.setattr("cpg3d.runtime.remote.download.SEGMENT_SIZE", 1000)
    content = random.Random(0).randbytes(9500)
    server.write_object(url.name, content)
    server.set_faults([None, "cut", "failed", "lost"])
    assert remote.read_object(url).content == content
    assert len(server.requests) == 10 + 3


@pytest.mark.parametrize(("scheme", "new_size"), [("s3", 1000), ("s3", 10), ("gs", 1000)])
def test_a_download_restarts_if_the_object_is_replaced(server, url, new_size):
    def replace_before_retry(request):
        if "Range" in request.headers:
            server.write_object(url.name, b"n" * new_size)
        return True

    server.write_object(url.name, b"o" * 1000)
    server.set_faults(["cut"], replace_before_retry)
    assert remote.read_object(url).content == b"n" * new_size


def test_a_download_resumes_from_a_server_that_ignores_ranges(s3):
    content = random.Random(0).randbytes(1000)
    truncated_response = (200, {"Content-Length": 1000}, content[:600])
    s3.set_faults([truncated_response, (200, {}, content)])
    assert remote.read_object(parse_readable_path(f"{s3.public_url}/static")).content == content


@pytest.mark.parametrize(("scheme", "fault"), [("s3", "failed"), ("gs", "failed"), ("gs", "lost")])
def test_an_upload_repeats_only_the_part_that_failed(server, url, large_content, tmp_path, fault):
    (tmp_path / "source").write_bytes(large_content)
    server.set_faults([fault], lambda request: is_late_upload(server, request))
    remote.upload_file(tmp_path / "source", url)
    assert server.read_object(url.name) == large_content
    assert not server.faults
    assert sum(map(get_body_size, server.requests)) < 1.5 * LARGE_CONTENT_SIZE


def test_an_s3_upload_survives_losing_its_final_response(s3, large_content, tmp_path):
    (tmp_path / "source").write_bytes(large_content)
    s3.set_faults(["lost"], lambda request: request.method == "POST" and "uploadId" in request.query)
    remote.upload_file(tmp_path / "source", parse_readable_path("s3://box/completed"))
    assert s3.read_object("completed") == large_content
    assert not s3.faults


def test_a_failed_s3_upload_leaves_no_parts(s3, large_content, tmp_path):
    (tmp_path / "source").write_bytes(large_content)
    s3.set_faults([build_s3_error(403, "AccessDenied")], lambda request: request.query.get("partNumber") == "4")
    with pytest.raises(UserError, match="s3://box/aborted: access is refused"):
        remote.upload_file(tmp_path / "source", parse_readable_path("s3://box/aborted"))
    assert "Uploads" not in s3.file_system.call_s3("list_multipart_uploads", Bucket="box", Prefix="aborted")


def test_a_stalled_upload_times_out_and_is_retried(server, url, monkeypatch):
    """The body is larger than the socket's buffers, so the client blocks while it writes."""
    monkeypatch.setenv("CPG3D_STORE_SECONDS", "3")
    content = bytes(12 * 2**20)
    server.set_faults(["silent"], lambda request: get_body_size(request) > 0)
    start_time = time.monotonic()
    remote.write_object(url, content)
    assert time.monotonic() - start_time < 10
    assert not server.faults
    assert server.read_object(url.name) == content


@pytest.mark.slow
def test_a_slow_upload_does_not_time_out(server, url, large_content, monkeypatch):
    """It lasts twice the stall timeout."""
    monkeypatch.setenv("CPG3D_STORE_SECONDS", "4")
    monkeypatch.setattr(server, "build_response", lambda request: (200, {}, b""))
    server.set_faults(["slow read"])
    remote.write_object(url, large_content)
    assert len(server.requests) == 1


def test_a_stalled_gcs_listing_times_out_and_is_retried(gs, monkeypatch):
    monkeypatch.setenv("CPG3D_STORE_SECONDS", "1")
    gs.write_object("run/config.yaml", b"")
    gs.set_faults(["silent"])
    start_time = time.monotonic()
    assert remote.list_objects(parse_readable_path("gs://box/run")) == ["config.yaml"]
    assert time.monotonic() - start_time < 4


@pytest.mark.parametrize(
    ("scheme", "response", "message"),
    [
        ("gs", build_json_response(403, {"error": {"message": "no objects.get"}}), "access is refused: no objects.get"),
        ("gs", build_json_response(400, {"error": {"message": "requester pays"}}), "HTTP 400: requester pays"),
        ("s3", build_s3_error(400, "ExpiredToken"), "access is refused: ExpiredToken message"),
        ("s3", build_s3_error(400, "InvalidBucketName"), "HTTP 400: InvalidBucketName message"),
        ("http", (410, {}, b""), "HTTP 410: Gone"),
    ],
)
def test_a_permanent_error_is_not_retried(server, url, monkeypatch, response, message):
    monkeypatch.setenv("CPG3D_STORE_SECONDS", "4")
    server.set_faults([response] * 1000)
    with pytest.raises(UserError) as error:
        remote.read_object(url)
    assert str(error.value) == f"{url}: {message}"
    assert len(server.requests) == 1


@pytest.mark.parametrize("scheme", ["s3", "gs", "http"])
def test_a_full_disk_is_not_retried(server, url, tmp_path, monkeypatch):
    monkeypatch.setenv("CPG3D_STORE_SECONDS", "4")
    server.write_object(url.name, bytes(2**20))
    (tmp_path / "target").symlink_to("/dev/full")
    with pytest.raises(UserError, match=r"^cannot write \S+/target: No space left on device$"):
        remote.download_file(url, tmp_path / "target")
    assert len(server.requests) == 1


@pytest.mark.parametrize("client_scheme", ["s3", "gs"])
def test_an_untrusted_certificate_is_not_retried(client_scheme, s3, gs, tmp_path, monkeypatch):
    gs.enable_tls(tmp_path)
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", gs.endpoint)
    monkeypatch.setitem(fsspec.config.conf, "s3", {"endpoint_url": gs.endpoint})
    with pytest.raises(UserError, match=r"SSL|certificate") as error:
        remote.read_object(parse_readable_path(f"{client_scheme}://box/object"))
    assert "gave up" not in str(error.value)


def test_deleting_an_absent_object_is_not_an_error(server, url):
    remote.delete_object(url / "absent")
    server.write_object(f"{url.name}/present", b"")
    server.set_faults(["lost"], lambda request: request.method == "DELETE")
    remote.delete_object(url / "present")
    assert remote.list_objects(url) == []


@pytest.fixture
def expired_credentials(gs, monkeypatch):
    """GCS credentials that `gs` must refresh before their first use."""
    credentials = Credentials(
        None, refresh_token="r", client_id="i", client_secret="s", token_uri=f"{gs.endpoint}/token"
    )
    monkeypatch.setitem(fsspec.config.conf, "gs", {"token": credentials, "skip_instance_cache": True})


def test_a_gcs_token_refresh_is_retried(gs, expired_credentials):
    gs.write_object("object", b"content")
    token_response = build_json_response(200, {"access_token": "fresh", "expires_in": 3600})
    gs.set_faults(["lost", token_response], lambda request: request.path == "/token")
    assert remote.read_object(parse_readable_path("gs://box/object")).content == b"content"
    assert gs.requests[-1].headers["Authorization"] == "Bearer fresh"


def test_revoked_gcs_credentials_are_not_retried(gs, expired_credentials):
    gs.set_faults([build_json_response(400, {"error": "invalid_grant"})] * 100)
    with pytest.raises(UserError, match=r"gs://box/object: access is refused: .*invalid_grant"):
        remote.read_object(parse_readable_path("gs://box/object"))
    assert len(gs.requests) == 1


@pytest.mark.parametrize("value", ["soon", "-1", "nan"])
def test_an_invalid_retry_timeout_is_reported(gs, monkeypatch, value):
    monkeypatch.setenv("CPG3D_STORE_SECONDS", value)
    with pytest.raises(UserError, match=r"^CPG3D_STORE_SECONDS: "):
        remote.read_object(parse_readable_path("gs://box/object"))
