"""One writer at a time for a run in an object store."""

import json
import os
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
from stores import build_s3_error
from support import start_process, wait_for_process, wait_until

from cpg3d.config.paths import parse_readable_path
from cpg3d.errors import UserError
from cpg3d.training.run_directory import RunDirectory

pytest_plugins = ["store_fixtures"]

CONTEXT = SimpleNamespace(run_on_main=lambda work: work(), is_main_process=True)

OWNER_SCRIPT = """
import sys, time
from cpg3d.config.paths import Url
from cpg3d.runtime.remote.lease import Lease

lease = Lease(Url(sys.argv[1]))
lease.wait_until_available()
lease.acquire_ownership()
print("acquired", flush=True)
time.sleep(100)
"""


@pytest.fixture
def url(scheme, server, tmp_path):
    """A run on `server` that no other test uses. Its prefix is `url.name`."""
    return parse_readable_path(f"{scheme}://box/{tmp_path.name}")


@pytest.fixture
def short_lease(node, monkeypatch):
    """A lease of 2 s, renewed every 0.33 s."""
    monkeypatch.setenv("CPG3D_STORE_SECONDS", "4")


@contextmanager
def start_job(url):
    with RunDirectory.open(url, CONTEXT) as run:
        run.acquire_lease()
        yield run


def save_metrics(run, text):
    (run.path / "metrics.jsonl").write_text(text)
    run.upload_changes()


def read_lease(server, url):
    return json.loads(server.read_object(f"{url.name}/.cpg3d-job"))


def write_remote_lease(server, url, duration):
    """Leave the lease of a job on another node that was killed."""
    owner = {"token": "", "host": "n9", "pid": 1, "pid_namespace": "", "slurm_job": "", "slurm_restart_count": 0}
    server.write_object(f"{url.name}/.cpg3d-job", json.dumps({"owner": owner, "duration": duration}).encode())


def is_lease_write(request):
    return request.method != "GET" and ".cpg3d-job" in request.target


def test_a_second_job_is_refused_while_the_first_runs(server, url, short_lease):
    with start_job(url) as first_run:
        message = rf"another job is writing to this run \(process {os.getpid()} on"
        with pytest.raises(UserError, match=message), start_job(url):
            pass
        save_metrics(first_run, "first")
    assert server.read_object(f"{url.name}/metrics.jsonl") == b"first"


def test_a_job_that_exits_with_an_error_releases_the_run(server, url, capsys):
    server.write_object(f"{url.name}/notes.txt", b"mine")
    with pytest.raises(ZeroDivisionError), start_job(url) as run:
        save_metrics(run, "first")
        raise ZeroDivisionError
    with start_job(url) as run:
        assert (run.path / "metrics.jsonl").read_text() == "first"
    assert "waiting" not in capsys.readouterr().out
    assert server.read_object(f"{url.name}/notes.txt") == b"mine"
    assert not list(Path(os.environ["TMPDIR"]).iterdir())


def test_a_job_whose_download_is_stale_cannot_claim_the_run(url):
    with RunDirectory.open(url, CONTEXT) as slow_run:
        with start_job(url) as run:
            save_metrics(run, "newer")
        with pytest.raises(UserError, match="another job is writing"):
            slow_run.acquire_lease()


@pytest.mark.parametrize("has_previous_job", [False, True])
def test_a_conditional_write_decides_a_race(server, url, has_previous_job):
    """The other job's write arrives between this job's read and its write."""

    def write_competing_lease(request):
        if is_lease_write(request):
            write_remote_lease(server, url, duration=60)

    if has_previous_job:
        server.write_object(f"{url.name}/.cpg3d-job", b"0" * 32)
    server.set_faults([], write_competing_lease)
    with pytest.raises(UserError, match=r"another job is writing to this run \(process 1 on n9\)"), start_job(url):
        pass


def test_a_lost_response_to_the_claim_is_not_a_conflict(server, url):
    server.set_faults(["lost"], is_lease_write)
    with start_job(url) as run:
        save_metrics(run, "first")
    assert not server.faults
    assert read_lease(server, url)["is_released"]


@pytest.mark.parametrize("scheme", ["s3"])
@pytest.mark.parametrize("response", [build_s3_error(501, "NotImplemented"), build_s3_error(412, "PreconditionFailed")])
def test_a_store_without_conditional_writes_still_refuses_a_second_job(server, url, short_lease, response):
    server.set_faults([response] * 100, lambda request: request.headers["If-Match"] or request.headers["If-None-Match"])
    with start_job(url), pytest.raises(UserError, match="another job is writing"), start_job(url):
        pass


@pytest.mark.parametrize("scheme", ["s3"])
def test_a_run_starts_if_its_absent_lease_cannot_be_read(server, url):
    """S3 answers 403 for an absent key if s3:ListBucket has a prefix condition."""

    def is_absent_lease_read(request):
        return request.path.endswith(".cpg3d-job") and not any(map(is_lease_write, server.requests))

    server.set_faults([build_s3_error(403, "AccessDenied")] * 100, is_absent_lease_read)
    with start_job(url):
        assert read_lease(server, url)["owner"]["pid"] == os.getpid()


@pytest.mark.parametrize("scheme", ["s3"])
def test_a_job_killed_on_this_machine_is_replaced_at_once(server, url, capsys):
    process = start_process([sys.executable, "-c", OWNER_SCRIPT, url / ".cpg3d-job"])
    try:
        assert process.stdout.readline() == "acquired\n"
    finally:
        process.kill()
        wait_for_process(process, expect_success=False)
    with start_job(url):
        assert read_lease(server, url)["owner"]["pid"] == os.getpid()
    assert "waiting" not in capsys.readouterr().out


def test_a_job_killed_on_another_node_is_replaced_when_its_lease_expires(server, url, capsys):
    start_time = time.monotonic()
    write_remote_lease(server, url, duration=0.5)
    with start_job(url):
        assert 0.5 <= time.monotonic() - start_time < 10
    assert "the lease of process 1 on n9 has expired" in capsys.readouterr().out


@pytest.mark.parametrize("scheme", ["gs"])
def test_a_lease_that_is_old_by_the_stores_clock_needs_no_wait(server, url, capsys):
    write_remote_lease(server, url, duration=60)
    server.objects[f"{url.name}/.cpg3d-job"].write_time -= 100
    with start_job(url):
        assert "waiting" not in capsys.readouterr().out


def test_a_requeued_job_takes_over_and_its_predecessor_stops_writing(server, url, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("SLURM_RESTART_COUNT", "0")
    with start_job(url) as first_run:
        monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
        with start_job(url) as second_run:
            save_metrics(second_run, "second")
            with pytest.raises(UserError, match=r"another job has taken over this run \(.*Slurm job 7\)"):
                save_metrics(first_run, "first")
    assert server.read_object(f"{url.name}/metrics.jsonl") == b"second"
    assert read_lease(server, url)["owner"]["slurm_restart_count"] == 1


@pytest.mark.parametrize("scheme", ["gs"])
def test_a_second_step_of_one_slurm_job_is_refused(url, short_lease, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    with start_job(url), pytest.raises(UserError, match="another job is writing"), start_job(url):
        pass


@pytest.mark.parametrize("scheme", ["gs"])
def test_the_heartbeat_continues_after_an_error(server, url, short_lease):
    with start_job(url):
        server.set_faults([(403, {}, b"")], is_lease_write)
        wait_until(lambda: not server.faults and read_lease(server, url)["renewal_count"] > 1, timeout=10)
        assert not read_lease(server, url)["is_released"]


def test_a_run_with_the_bare_token_of_version_0_7_continues(server, url, capsys):
    server.write_object(f"{url.name}/.cpg3d-job", b"0123456789abcdef" * 2)
    server.write_object(f"{url.name}/metrics.jsonl", b"old")
    with start_job(url) as run:
        save_metrics(run, (run.path / "metrics.jsonl").read_text() + " new")
    assert server.read_object(f"{url.name}/metrics.jsonl") == b"old new"
    assert "last written by cpg3d 0.7 or older" in capsys.readouterr().out


@pytest.mark.parametrize("scheme", ["gs"])
def test_a_foreign_object_with_the_leases_name_is_not_replaced(server, url):
    server.write_object(f"{url.name}/.cpg3d-job", b"mine")
    with pytest.raises(UserError, match=r"\.cpg3d-job: not a lease that cpg3d wrote"), start_job(url):
        pass
    assert server.read_object(f"{url.name}/.cpg3d-job") == b"mine"
