"""Datasets on the Hugging Face Hub."""

import hashlib
import pickle
import sys
import time

import pytest
from support import start_process, wait_for_process

from cpg3d.config.paths import parse_readable_path
from cpg3d.errors import UserError
from cpg3d.runtime.remote import operations as remote
from cpg3d.storage.cache import DatasetFiles
from cpg3d.storage.manifest import StoredFile

pytest_plugins = ["store_fixtures"]

DATASET = parse_readable_path("hf://datasets/team/shapes")
FILES = {f"grids/{index}": f"grid {index}".encode() for index in range(10)}


def build_dataset_files():
    manifest_files = {
        name: StoredFile(size=len(content), sha256=hashlib.sha256(content).hexdigest())
        for name, content in FILES.items()
    }
    return DatasetFiles(DATASET, manifest_files, None)


def test_one_api_request_serves_every_file_from_one_commit(hub):
    hub.add_commit(FILES | {"manifest.json": b"first"})
    assert remote.read_object(DATASET / "manifest.json").content == b"first"
    hub.add_commit(dict.fromkeys(FILES, b"second"))
    files = build_dataset_files()
    files.fetch_files(FILES)
    assert {name: files.fetch_file(name).read_bytes() for name in FILES} == FILES
    assert sum(request.path.startswith("/api/") for request in hub.requests) == 1


def test_a_spawned_worker_reads_the_commit_of_its_parent(hub, tmp_path):
    hub.add_commit(FILES)
    (tmp_path / "files.pickle").write_bytes(pickle.dumps(build_dataset_files()))
    hub.add_commit(dict.fromkeys(FILES, b"second"))
    script = "import pickle, sys; print(pickle.load(open(sys.argv[1], 'rb')).fetch_file('grids/3').read_text())"
    assert "grid 3" in wait_for_process(start_process([sys.executable, "-c", script, tmp_path / "files.pickle"]))


@pytest.mark.parametrize("revision", ["refs/pr/1", "refs%2Fpr%2F1"])
def test_a_url_selects_a_revision_and_a_directory(hub, revision):
    hub.add_commit({"small/a #1": b"main"})
    hub.add_commit({"small/a #1": b"pull request"}, branch="refs/pr/1")
    assert remote.read_object(parse_readable_path(f"{DATASET}@{revision}/small") / "a #1").content == b"pull request"


def test_the_token_goes_to_the_hub_and_not_to_its_cdn(hub, tmp_path, monkeypatch):
    (tmp_path / "netrc").write_text("default login anonymous password none\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    hub.add_commit(FILES)
    remote.read_object(DATASET / "grids/0")
    assert {request.headers["Authorization"] for request in hub.requests} == {"Bearer hf_test"}
    assert ["hf_test" in str(request.headers) for request in hub.cdn.requests] == [False]


def test_stalled_and_cut_requests_are_retried(hub, monkeypatch):
    monkeypatch.setenv("CPG3D_STORE_SECONDS", "1")
    hub.add_commit(FILES)
    hub.set_faults(["silent", (429, {}, b"")])
    hub.cdn.set_faults(["cut"])
    start_time = time.monotonic()
    assert remote.read_object(DATASET / "grids/0").content == b"grid 0"
    assert time.monotonic() - start_time < 10
    assert hub.cdn.requests[-1].headers["Range"] == "bytes=3-5"


def test_a_gated_dataset_is_not_retried(hub, monkeypatch):
    monkeypatch.setenv("CPG3D_STORE_SECONDS", "4")
    hub.add_commit(FILES)
    gated_response = (403, {"X-Error-Code": "GatedRepo"}, b"")
    hub.set_faults([gated_response] * 100, lambda request: "/resolve/" in request.path)
    with pytest.raises(UserError, match="grids/0: the dataset is gated"):
        remote.read_object(DATASET / "grids/0")
    assert len(hub.faults) == 99


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("hf://datasets/team/private/grids/0", "the dataset is private or does not exist"),
        ("hf://datasets/team/shapes@v9/grids/0", "the dataset has no revision v9"),
        ("hf://datasets/team/shapes/absent", "absent: missing"),
        ("hf://team/shapes/grids/0", "is written hf://datasets/OWNER/NAME"),
    ],
)
def test_an_unreadable_url_is_reported_with_its_cause(hub, url, message):
    hub.add_commit(FILES)
    with pytest.raises(UserError, match=message):
        remote.read_object(parse_readable_path(url))
