"""Long `reconstruct` jobs: records as they finish, skipping what is up to date, and bounded memory."""

import json
import os
import re
import resource
import shutil
import threading
import weakref

import pytest
import trimesh
from PIL import Image
from support import ROOT, build_asymmetric_mesh, run_command

from cpg3d.cli.reconstruct import parse_arguments
from cpg3d.errors import UserError
from cpg3d.inference import file_job
from cpg3d.inference.file_job import ImageFailure, reconstruct_files
from cpg3d.inference.record_file import RecordFile
from cpg3d.runtime import progress

CHAIR_PATH = ROOT / "docs/chair.png"


@pytest.fixture
def photos(tmp_path):
    directory = tmp_path / "photos"
    directory.mkdir()
    for name in "ab":
        shutil.copy(CHAIR_PATH, directory / f"{name}.png")
    return directory


def start_job(run, photos, *options):
    """Return the outcomes of a job that writes grids and `records.json` beside `photos`."""
    outputs = ["--out", photos.parent / "out", "--json", photos.parent / "records.json", "--format", "npy"]
    return reconstruct_files(parse_arguments(list(map(str, [run, photos, *outputs, *options]))))


def list_reconstructed_names(run, photos, *options):
    return [outcome.files[0].stem for outcome in start_job(run, photos, *options) if not outcome.is_skipped]


def read_records(photos):
    return json.loads((photos.parent / "records.json").read_text())


def test_a_rerun_completes_an_interrupted_job_and_its_records(trained, photos):
    outcomes = start_job(trained, photos)
    next(outcomes)
    (first_record,) = read_records(photos)
    outcomes.close()
    preview_inode = (photos.parent / "out/a.preview.png").stat().st_ino

    assert list_reconstructed_names(trained, photos) == ["b"]
    assert (photos.parent / "out/a.preview.png").stat().st_ino == preview_inode
    records = read_records(photos)
    assert records[0] == first_record
    assert [record["photos"] for record in records] == [[str(photos / "a.png")], [str(photos / "b.png")]]


def test_a_changed_photo_mask_option_or_output_is_reconstructed_again(trained, photos, tmp_path):
    masks = shutil.copytree(photos, tmp_path / "masks")
    options = ["--mask", masks]
    assert list_reconstructed_names(trained, photos, *options) == ["a", "b"]

    status = (photos / "a.png").stat()
    Image.open(CHAIR_PATH).rotate(20).save(photos / "a.png")
    os.utime(photos / "a.png", ns=(status.st_atime_ns, status.st_mtime_ns))
    assert list_reconstructed_names(trained, photos, *options) == ["a"]
    Image.open(CHAIR_PATH).rotate(20).save(masks / "b.png")
    assert list_reconstructed_names(trained, photos, *options) == ["b"]
    (tmp_path / "out/a.npy").unlink()
    assert list_reconstructed_names(trained, photos, *options) == ["a"]
    (tmp_path / "out/b.npy").write_text("edited")
    assert list_reconstructed_names(trained, photos, *options, "--overwrite") == ["b"]
    assert list_reconstructed_names(trained, photos, *options, "--candidate", 2) == ["a", "b"]


def test_a_changed_bank_or_mesh_directory_is_reconstructed_again(trained, photos, tmp_path):
    (photos / "b.png").unlink()
    assert list_reconstructed_names(trained, photos) == ["a"]
    bundle = shutil.copytree(trained / "model", tmp_path / "bundle")
    assert list_reconstructed_names(bundle, photos) == []

    mesh_path = tmp_path / "meshes/product.glb"
    mesh_path.parent.mkdir()
    build_asymmetric_mesh().export(mesh_path)
    run_command("bank", "add", bundle, mesh_path)
    assert list_reconstructed_names(bundle, photos) == ["a"]
    assert [shape["id"] for shape in read_records(photos)[0]["nearest"]] == ["product"]

    options = ["--meshes", mesh_path.parent, "--candidate", 1, "--format", "stl", "--height", 700]
    assert list_reconstructed_names(bundle, photos, *options) == ["a"]
    mesh = trimesh.load_mesh(tmp_path / "out/a.stl")
    assert len(mesh.faces) == len(build_asymmetric_mesh().faces)
    assert mesh.extents[2] == pytest.approx(700)
    assert list_reconstructed_names(bundle, photos, *options) == []
    trimesh.creation.box().export(mesh_path)
    with pytest.raises(UserError, match="1 of 1 images failed"):
        list(start_job(bundle, photos, *options))


def test_a_failed_photo_of_an_object_fails_again_in_a_rerun(trained, photos):
    (photos / "b.png").write_text("invalid")
    for _ in range(2):
        with pytest.raises(UserError, match="1 of 2 images failed"):
            list(start_job(trained, photos, "--together"))
        assert read_records(photos)[0]["photos"] == [str(photos / "a.png")]


def test_a_file_that_appears_during_a_job_is_not_replaced(trained, photos):
    outcomes = start_job(trained, photos)
    next(outcomes)
    user_file = photos.parent / "out/b.npy"
    user_file.write_text("user content")
    failure = next(outcomes)
    outcomes.close()
    assert isinstance(failure, ImageFailure)
    assert "b.npy exists" in failure.cause
    assert user_file.read_text() == "user content"


def test_a_job_holds_a_bounded_number_of_objects_and_reports_the_time_left(trained, photos, monkeypatch, capsys):
    task_references = []
    live_counts = []

    class TrackedTask(file_job.ObjectTask):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            task_references.append(weakref.ref(self))
            live_counts.append(sum(reference() is not None for reference in task_references))

    monkeypatch.setattr(file_job, "ObjectTask", TrackedTask)
    monkeypatch.setattr(file_job, "PHOTOS_PER_BATCH", 1)
    monkeypatch.setattr(progress, "LOG_INTERVAL_SECONDS", 0)
    for name in "cdefghij":
        shutil.copy(CHAIR_PATH, photos / f"{name}.png")
    assert len(list_reconstructed_names(trained, photos)) == 10
    assert max(live_counts) <= 5
    assert re.search(r"reconstructing: 5/10, 0:\d\d:\d\d left", capsys.readouterr().out)


def test_the_records_stay_valid_when_a_write_fails(tmp_path):
    record_file = RecordFile(tmp_path / "records.json")
    record_file.append_record({"id": 1})
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        with pytest.raises(UserError, match="cannot write"):
            record_file.append_record({"id": "x" * 200})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    record_file.close()
    assert json.loads(record_file.path.read_text()) == [{"id": 1}]


def test_a_pipe_gets_the_whole_list_of_records(tmp_path):
    pipe_path = tmp_path / "pipe"
    os.mkfifo(pipe_path)
    record_file = RecordFile(pipe_path)
    records = [{"id": 1}, {"id": 2}]
    for record in records:
        record_file.append_record(record)
    writer = threading.Thread(target=record_file.close)
    writer.start()
    assert json.loads(pipe_path.read_text()) == records
    writer.join()
