import os

# Two pytest workers share two cores, and results must not depend on the number of threads that a test inherits.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")

import shutil
import signal
import tarfile
from pathlib import Path

import pytest
from filelock import FileLock
from hypothesis import settings
from support import run_shard, train_in_process

from cpg3d.runtime.processes import MAX_HEAP_ALLOCATION_BYTES, MAX_RETAINED_HEAP_BYTES, enable_heap_retention

# Reusing freed memory saves page faults. The variables do the same for child processes.
enable_heap_retention()
os.environ.setdefault("MALLOC_MMAP_THRESHOLD_", str(MAX_HEAP_ALLOCATION_BYTES))
os.environ.setdefault("MALLOC_TRIM_THRESHOLD_", str(MAX_RETAINED_HEAP_BYTES))

# Under nohup, child processes would inherit an ignored SIGHUP, which some tests send them.
signal.signal(signal.SIGHUP, signal.SIG_DFL)

settings.register_profile("quick", max_examples=60, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def build_once(tmp_path_factory, worker_id):
    """Return a function that builds a named directory once for all pytest workers.

    Set CPG3D_TEST_FIXTURES to a directory to reuse the results in later pytest runs.
    """
    temporary_root = tmp_path_factory.getbasetemp()
    if worker_id != "master":
        temporary_root = temporary_root.parent
    root = Path(os.environ.get("CPG3D_TEST_FIXTURES", temporary_root))
    root.mkdir(parents=True, exist_ok=True)

    def build_directory(name, build):
        directory = root / f"fixture-{name}"
        completion_marker = root / f"{name}.complete"
        with FileLock(root / f"{name}.lock"):
            if not completion_marker.exists():
                shutil.rmtree(directory, ignore_errors=True)
                directory.mkdir()
                build(directory / name)
                completion_marker.touch()
        return directory / name

    return build_directory


@pytest.fixture(scope="session")
def data(build_once):
    """A synthetic dataset with priors, large enough for an epoch of several steps on three ranks. Read only."""
    options = ["--shapes", 320, "--views", 2, "--retriever-steps", 30, "--workers", 1]
    return build_once("synthetic", lambda path: run_shard("synthetic", "--out", path, *options))


@pytest.fixture
def own_data(data, tmp_path):
    """A copy that a test may change."""
    return Path(shutil.copytree(data, tmp_path / "data"))


@pytest.fixture(scope="session")
def data_with_two_prior_sets(data, build_once):
    """A copy of `data` with the additional prior set v2, which has no matcher. Read only."""

    def build_dataset(path):
        shutil.copytree(data, path)
        run_shard("priors", path, "--retriever-steps", 2, "--no-retriever-match")

    return build_once("two-prior-sets", build_dataset)


@pytest.fixture(scope="session")
def three_class_data(build_once):
    """A small dataset with priors and one view of each shape, whose classes differ from those of `data`. Read only."""
    options = ["--shapes", 80, "--views", 1, "--classes", "chair", "table", "vase", "--retriever-steps", 2]
    return build_once("three-classes", lambda path: run_shard("synthetic", "--out", path, *options))


@pytest.fixture(scope="session")
def trained(data, build_once):
    """A finished toy run. Read only."""
    return build_once(
        "run", lambda path: train_in_process(data, path, "train.epochs=12", "train.validate_every_epochs=4")
    )


@pytest.fixture(scope="session")
def real():
    """The directory of real data, which cannot be part of the project."""
    directory = Path(os.environ.get("CPG3D_TEST_DATA", "/nonexistent"))
    if not (directory / "samples").is_dir():
        pytest.skip("CPG3D_TEST_DATA does not name a directory of real data")
    return directory


@pytest.fixture(scope="session")
def furniture(real, tmp_path_factory):
    directory = tmp_path_factory.mktemp("furniture")
    with tarfile.open(real / "furniture/furniture32.tar.gz") as archive:
        archive.extractall(directory, filter="data")
    root = directory / "furniture32"
    run_shard("r2n2", root, "--split", root / "split.json", "--out", directory / "data", "--no-priors", "--views", 4)
    return directory / "data"
