"""Datasets and runs in an object store."""

import shutil
import sys
import threading

import numpy as np
import pytest
import s3fs
import torch
from forked_process import fork_process
from stores import SECRET_KEY, is_tar_download
from support import (
    ROOT,
    assert_same_state,
    build_launch_command,
    build_toy_arguments,
    flip_byte,
    load_last_checkpoint,
    load_toy_config,
    read_directory,
    read_losses,
    run_shard,
    start_process,
    train_in_process,
    wait_for_process,
)

from cpg3d import ShapeDataset, evaluate, load
from cpg3d.config.paths import parse_readable_path
from cpg3d.data.dataset import TrainBatches
from cpg3d.data.sampler import SamplerState
from cpg3d.errors import UserError
from cpg3d.storage.cache import FileCache
from cpg3d.storage.reader import DatasetReader

pytest_plugins = ["store_fixtures"]
pytestmark = pytest.mark.skipif(not shutil.which("minio"), reason="needs minio, such as conda-forge's minio-server")

SMALL_CONVERSION = "synthetic", "--resolutions", 32, "--no-priors", "--workers", 1

READ_SCRIPT = """
import numpy
from cpg3d.config.paths import Url
from cpg3d.storage.reader import DatasetReader

DatasetReader(Url("s3://box/data")).read_images(numpy.arange(200))
"""


@pytest.fixture(scope="module")
def uploaded_dataset(minio, data):
    minio.file_system.put(str(data), "box/data", recursive=True)


@pytest.fixture
def store(s3, uploaded_dataset):
    return s3


def open_dataset(url="s3://box/data", cache=None):
    return DatasetReader(parse_readable_path(url), cache)


def train_on_two_ranks(data, run, *overrides, start=fork_process, **variables):
    """Return the job's output."""
    common_overrides = "checkpoint.every_steps=1", "checkpoint.keep=2", "train.batch_size=8"
    arguments = build_toy_arguments(data, run, *overrides, *common_overrides)
    command = [*build_launch_command("cpu"), ROOT / "cpg3d/train.py", *arguments]
    return wait_for_process(start(command, **variables))


@pytest.mark.slow
def test_a_remote_run_resumes_on_new_nodes_and_equals_a_local_run(store, data, tmp_path):
    local_run = tmp_path / "local"
    train_on_two_ranks(data, local_run, "train.max_steps=5")
    # A forked process inherits multiprocessing's temporary directory, so it would not test the long TMPDIR.
    for max_steps, start in ((3, fork_process), (5, start_process)):
        node_directory = tmp_path / f"node{max_steps}-with-a-path-too-long-for-a-unix-socket"
        node_directory.mkdir()
        overrides = f"train.max_steps={max_steps}", "data.workers=1"
        output = train_on_two_ranks("s3://box/data", "s3://box/run", *overrides, start=start, TMPDIR=node_directory)
    assert "resumed at step 3" in output
    assert "the model is in s3://box/run/model" in output

    downloaded_run = tmp_path / "downloaded"
    store.file_system.get("box/run", str(downloaded_run), recursive=True)
    assert_same_state(load_last_checkpoint(downloaded_run), load_last_checkpoint(local_run))
    assert read_losses(downloaded_run) == read_losses(local_run)
    assert len(list(downloaded_run.glob("checkpoints/*"))) == 2
    assert SECRET_KEY not in output
    assert not any(SECRET_KEY.encode() in content for content in read_directory(downloaded_run).values())
    image = ROOT / "docs/chair.png"
    expected_occupancy = load(downloaded_run).reconstruct(image).occupancy
    assert np.array_equal(load("s3://box/run").reconstruct(image).occupancy, expected_occupancy)


def test_every_reader_of_a_dataset_accepts_a_url(store, data, trained):
    url = f"{store.public_url}/data"
    options = {"views": 1, "baselines": False, "classes": ["table"]}
    assert evaluate(trained, url, **options) == evaluate(trained, data, **options)
    remote_sample = ShapeDataset(url, "val", 128)[7]
    local_sample = ShapeDataset(data, "val", 128)[7]
    for key in ("image", "voxels", "priors"):
        assert torch.equal(remote_sample[key], local_sample[key])
    run_shard("verify", url)
    with pytest.raises(SystemExit, match=r"http://\S+/box/none/manifest.json: missing"):
        run_shard("info", f"{store.public_url}/none")


def test_a_conversion_needs_an_empty_prefix_and_each_of_two_nodes_downloads_only_its_partition(store, tmp_path):
    file_system = store.file_system
    file_system.pipe("box/taken/notes.txt", b"user's notes")
    with pytest.raises(SystemExit, match="s3://box/taken: exists and is not a dataset"):
        run_shard(*SMALL_CONVERSION, "--out", "s3://box/taken")
    run_shard(*SMALL_CONVERSION, "--shapes", 360, "--views", 2, "--out", "s3://box/made")
    run_shard("verify", "s3://box/made")
    with pytest.raises(SystemExit, match="holds a dataset already"):
        run_shard(*SMALL_CONVERSION, "--out", "s3://box/made", "--overwrite")

    store.reset_requests()
    config = load_toy_config("unused", "model.priors=0", "train.epochs=1")
    batch_size = 29
    cache_gb = file_system.du("box/made/shards") / 4 / 1e9
    used_view_count = 0
    for node_index in range(2):
        cache = FileCache.from_settings(tmp_path / f"node{node_index}", cache_gb)
        reader = open_dataset("s3://box/made", cache)
        batches = TrainBatches(reader, config)
        for step in range(len(batches.shapes) // (2 * batch_size)):
            position = (2 * step + node_index) * batch_size
            batch = batches[SamplerState(0, position, partition_count=2)][0]
            used_view_count += len(batch.views)
            entries = [path for path in cache.directory.glob("*-*") if path.name not in reader.files.pinned_entries]
            assert sum(int(path.stem.rpartition("-")[2]) for path in entries) <= cache.max_bytes
    train_size = sum(file_system.sizes(file_system.glob("box/made/shards/train-*")))
    bytes_per_view = train_size / len(reader.get_split_views("train"))
    assert sum(size for _, size in store.tar_downloads) < 1.5 * bytes_per_view * used_view_count


def test_the_processes_of_a_node_download_each_tar_once(store):
    processes = [start_process([sys.executable, "-c", READ_SCRIPT]) for _ in range(2)]
    for process in processes:
        wait_for_process(process)
    assert len(store.tar_downloads) == len(set(store.tar_downloads)) > 10


def test_a_cache_smaller_than_one_tar_gives_the_same_images_and_evicts_only_its_own_files(store, data, tmp_path):
    cache = FileCache.from_settings(tmp_path / "small", 1e-9)
    (cache.directory / "notes.txt").write_text("user's notes")
    dataset = open_dataset(cache=cache)
    views = np.arange(0, 100, 9)
    assert np.array_equal(dataset.read_images(views), DatasetReader(data).read_images(views))
    names = {path.name for path in cache.directory.iterdir()}
    assert len(names - dataset.files.pinned_entries - {"locks", "notes.txt"}) == 1
    assert "notes.txt" in names


@pytest.mark.parametrize("fault", ["failed", pytest.param("silent", marks=pytest.mark.slow), "cut", "wrong"])
@pytest.mark.parametrize("scheme", ["s3", "http"])
def test_a_faulty_response_is_retried_until_the_timeout(scheme, fault, store, data, monkeypatch):
    dataset = open_dataset("s3://box/data" if scheme == "s3" else f"{store.public_url}/data")
    store.set_faults([fault] * 2, is_tar_download)
    assert np.array_equal(dataset.read_image(0), DatasetReader(data).read_image(0))
    assert not store.faults

    monkeypatch.setenv("CPG3D_STORE_SECONDS", "0.5")
    store.set_faults([fault] * 1000, is_tar_download)
    with pytest.raises(UserError, match=rf"^{scheme}://\S+/train-00001.tar: .*(gave up|does not match|in place of)"):
        dataset.read_image(1)
    assert not list(dataset.files.cache.directory.glob("*.part"))


def test_a_read_survives_a_restart_of_the_server(store, data):
    dataset = open_dataset()
    store.stop_minio()
    restart_timer = threading.Timer(0.5, store.start_minio)
    restart_timer.start()
    try:
        assert np.array_equal(dataset.read_image(0), DatasetReader(data).read_image(0))
    finally:
        restart_timer.join()


def test_a_corrupt_cached_tar_is_downloaded_again(store, data):
    dataset = open_dataset()
    cached_tar = dataset.files.fetch_file(dataset.manifest.tars[0])
    flip_byte(cached_tar, int(dataset.view_index["offset"][0]) + 60)
    assert np.array_equal(dataset.read_image(0), DatasetReader(data).read_image(0))


def test_a_missing_tar_stops_training_with_its_name(store, tmp_path):
    store.file_system.copy("box/data", "box/incomplete", recursive=True)
    store.file_system.rm(store.file_system.glob("box/incomplete/shards/train-0000[01].tar"))
    with pytest.raises(SystemExit, match=r"s3://box/incomplete/shards/train-0000\d.tar: missing"):
        train_in_process("s3://box/incomplete", tmp_path / "run", "train.epochs=1")
    with pytest.raises(SystemExit, match=r"2 of \d+ files are damaged"):
        run_shard("verify", "s3://box/incomplete")


def test_wrong_credentials_are_reported_without_the_secret(store, data, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET_KEY + "x")
    monkeypatch.setenv("CPG3D_STORE_SECONDS", "1000")
    s3fs.S3FileSystem.clear_instance_cache()
    for data_path, run, message in (
        ("s3://box/data", tmp_path, "s3://box/data/manifest.json: access is refused"),
        (data, "s3://box/other", "s3://box/other: access is refused"),
        (f"{store.endpoint}/closed/data", tmp_path, "access is refused"),
        (store.public_url.replace("//", f"//me:{SECRET_KEY}@"), tmp_path, "without a password"),
        (f"{store.public_url}/data?signature={SECRET_KEY}", tmp_path, "without a password or a query"),
    ):
        with pytest.raises(SystemExit, match=message) as error:
            train_in_process(data_path, run)
        assert SECRET_KEY not in str(error.value)
