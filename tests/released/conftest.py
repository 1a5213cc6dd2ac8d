import tarfile
from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def released_files(request, tmp_path, monkeypatch):
    """Extract the archive of the test module's COMMIT into the working directory."""
    with tarfile.open(Path(__file__).with_name(f"{request.module.COMMIT}.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
