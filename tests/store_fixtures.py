"""A pytest plugin. Each fixture points a client at a loopback server, and disables its lookups of cloud metadata."""

import shutil
from contextlib import closing

import fsspec.config
import pytest
from huggingface_hub import constants
from stores import ACCESS_KEY, SECRET_KEY, GcsMock, HubMock, MinioProxy


@pytest.fixture
def node(tmp_path, monkeypatch):
    """The environment of a node with an empty cache, outside Slurm."""
    directory = tmp_path / "node"
    directory.mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(directory))
    monkeypatch.setenv("TMPDIR", str(directory))
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("CPG3D_STORE_SECONDS", "20")
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    if not shutil.which("minio"):
        pytest.skip("needs minio, such as conda-forge's minio-server")
    with closing(MinioProxy(tmp_path_factory.mktemp("minio"))) as server:
        try:
            server.start_minio()
            server.make_bucket()
            yield server
        finally:
            server.stop_minio()


@pytest.fixture
def s3(minio, node, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", ACCESS_KEY)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET_KEY)
    monkeypatch.setenv("AWS_ENDPOINT_URL", minio.endpoint)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    minio.reset_requests()
    return minio


@pytest.fixture
def gs(node, monkeypatch):
    with closing(GcsMock()) as server:
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", server.endpoint)
        monkeypatch.setenv("NO_GCE_CHECK", "true")
        monkeypatch.setenv("GCSFS_NO_TELEMETRY", "true")
        monkeypatch.setenv("FSSPEC_GS_TOKEN", "anon")
        monkeypatch.delenv("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", raising=False)
        monkeypatch.setitem(fsspec.config.conf, "gs", {"token": "anon"})
        yield server


@pytest.fixture
def hub(node, tmp_path, monkeypatch):
    with closing(HubMock()) as server:
        monkeypatch.setenv("HF_ENDPOINT", server.endpoint)
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))
        monkeypatch.setenv("HF_TOKEN", "hf_test")
        monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
        # huggingface_hub has already read the environment in this process.
        url_template = server.endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", server.endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url_template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", constants.DEFAULT_ETAG_TIMEOUT)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr("cpg3d.runtime.remote.clients.hub.RESOLVED_COMMITS", {})
        yield server


@pytest.fixture(params=["s3", "gs"])
def scheme(request):
    return request.param


@pytest.fixture
def server(scheme, request):
    """The server of `scheme`."""
    return request.getfixturevalue("s3" if scheme == "http" else scheme)
