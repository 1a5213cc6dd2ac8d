"""Replacing a dataset and resuming a conversion, without modifying the user's files."""

import errno
import sys
from pathlib import Path

import numpy as np
import pytest
import trimesh
from PIL import Image
from support import (
    BIN_DIRECTORY,
    build_asymmetric_mesh,
    build_toy_arguments,
    read_directory,
    read_losses,
    run_shard,
    start_process,
    wait_for_process,
    wait_until,
    write_r2n2,
)

from cpg3d.preparation import priors
from cpg3d.storage.reader import DatasetReader

WITHOUT_PRIORS = ("synthetic", "--shapes", 3, "--views", 1, "--resolutions", 32, "--no-priors", "--workers", 1)
WITH_PRIORS = ("synthetic", "--shapes", 30, "--views", 1, "--resolutions", 32, "--retriever-steps", 2, "--workers", 1)


def read_without_locks(directory):
    return {path: content for path, content in read_directory(directory).items() if path.name != ".lock"}


@pytest.mark.parametrize("file_name", ["notes.txt", "shards/meshes/a.obj", "retrievers/best.pt", "volumes.zarr/more/0"])
def test_replacing_needs_overwrite_and_never_deletes_a_user_file(file_name, own_data, tmp_path):
    with pytest.raises(SystemExit, match="--overwrite"):
        run_shard(*WITHOUT_PRIORS, "--out", own_data)
    with pytest.raises(SystemExit, match="is not a dataset"):
        run_shard(*WITHOUT_PRIORS, "--out", tmp_path, "--overwrite")

    user_path = own_data / file_name
    user_path.parent.mkdir(exist_ok=True)
    user_path.write_text("user data")
    original_files = read_directory(own_data)
    with pytest.raises(SystemExit, match=f"{file_name}: not part of the dataset"):
        run_shard(*WITHOUT_PRIORS, "--out", own_data, "--overwrite")
    assert read_directory(own_data) == original_files

    user_path.unlink()
    run_shard(*WITHOUT_PRIORS, "--out", own_data, "--overwrite")
    run_shard(*WITHOUT_PRIORS, "--out", tmp_path / "reference")
    assert read_without_locks(own_data) == read_without_locks(tmp_path / "reference")


@pytest.mark.parametrize("task_options", [(), ("--task", "0/2")])
def test_a_user_directory_named_like_the_work_directory_is_preserved(task_options, tmp_path):
    user_path = Path("out.partial/dataset/notes")
    (tmp_path / user_path).parent.mkdir(parents=True)
    (tmp_path / user_path).write_text("user data")
    with pytest.raises(SystemExit, match=r"out\.partial exists and was not created by cpg3d"):
        run_shard(*WITHOUT_PRIORS, "--out", tmp_path / "out", *task_options)
    assert read_directory(tmp_path) == {user_path: b"user data"}


@pytest.mark.parametrize("retriever_options", [("no_such_model",), ("test_resnet", "--retriever-weights", "missing")])
def test_the_old_dataset_is_kept_until_the_new_one_has_priors(retriever_options, own_data):
    original_files = read_without_locks(own_data)
    with pytest.raises(SystemExit, match="no such"):
        run_shard(*WITH_PRIORS, "--out", own_data, "--overwrite", "--retriever", *retriever_options)
    assert original_files.items() <= read_without_locks(own_data).items()

    run_shard(*WITH_PRIORS, "--out", own_data, "--overwrite")
    run_shard("verify", own_data)
    dataset = DatasetReader(own_data)
    assert len(dataset.ids) == 30
    assert list(dataset.manifest.priors) == ["v1"]
    assert not (own_data / ".partial").exists()


@pytest.mark.slow
@pytest.mark.parametrize("job", ["priors", "train"])
def test_a_dataset_in_use_is_not_replaced(job, own_data, tmp_path):
    if job == "train":
        process = start_process([BIN_DIRECTORY / "cpg3d", "train", *build_toy_arguments(own_data, tmp_path / "run")])
        wait_until(lambda: read_losses(tmp_path / "run"))
    else:
        command = [sys.executable, "-u", "-m", "cpg3d.shard", "priors", own_data, "--retriever-steps", 10**6]
        process = start_process(command)
        assert "extracting features" in process.stdout.readline()
    try:
        with pytest.raises(SystemExit, match="another job is"):
            run_shard(*WITHOUT_PRIORS, "--out", own_data, "--overwrite")
    finally:
        process.kill()
        wait_for_process(process, expect_success=False)
    assert len(DatasetReader(own_data).ids) == 320


def test_a_conversion_resumes_after_an_interruption_while_ranking_priors(tmp_path, monkeypatch):
    def raise_interrupt(*_arguments, **_keywords):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
        patch.setattr(priors, "fit_head", raise_interrupt)
        run_shard(*WITH_PRIORS, "--out", tmp_path / "resumed")
    with pytest.raises(SystemExit, match="holds a dataset already"):
        run_shard(*WITH_PRIORS, "--out", tmp_path / "resumed", "--seed", 1)
    for name in ("resumed", "reference"):
        run_shard(*WITH_PRIORS, "--out", tmp_path / name)
    assert read_directory(tmp_path / "resumed") == read_directory(tmp_path / "reference")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["reference", "resumed"]


@pytest.mark.parametrize("max_renames", [1, 4, 9, 12])
def test_a_conversion_resumes_after_an_interruption_while_publishing(max_renames, own_data, tmp_path, monkeypatch):
    rename = Path.rename
    renamed_paths = []

    def rename_or_interrupt(path, target):
        if len(renamed_paths) == max_renames:
            raise KeyboardInterrupt
        renamed_paths.append(path)
        return rename(path, target)

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
        patch.setattr(Path, "rename", rename_or_interrupt)
        run_shard(*WITHOUT_PRIORS, "--out", own_data, "--overwrite")
    assert not (own_data / "manifest.json").exists()
    for output_directory in (own_data, tmp_path / "reference"):
        run_shard(*WITHOUT_PRIORS, "--out", output_directory, "--overwrite")
    assert read_without_locks(own_data) == read_without_locks(tmp_path / "reference")


def test_the_output_directory_can_be_a_mount_point(tmp_path, monkeypatch):
    mount_point = tmp_path / "mount"
    (mount_point / "lost+found").mkdir(parents=True)
    rename = Path.rename

    def rename_within_mount(path, target):
        """Fail as the kernel does for a rename onto a mount point, or between file systems."""
        if mount_point not in path.parents or mount_point not in target.parents:
            raise OSError(errno.EXDEV, "Invalid cross-device link")
        return rename(path, target)

    monkeypatch.setattr(Path, "rename", rename_within_mount)
    for options in ((), ("--overwrite",)):
        run_shard(*WITHOUT_PRIORS, "--out", mount_point, *options)
        assert len(DatasetReader(mount_point).ids) == 3
        assert list(tmp_path.iterdir()) == [mount_point]


def write_inputs(root, dependency):
    """Write one shape whose conversion depends on a file of the type `dependency`."""
    if dependency == "view":
        write_r2n2(root, "x", "a", np.ones((32, 32, 32), bool), views=1)
    elif dependency == "buffer":
        root.mkdir()
        for name, content in trimesh.exchange.gltf.export_gltf(build_asymmetric_mesh().scene()).items():
            (root / name).write_bytes(content)
    else:
        root.mkdir()
        (root / "m.obj").write_text("mtllib m.mtl\nusemtl a\nv 0 0 0\nv 1 0 1\nv 0 1 0\nvt 0 0\nf 1/1 2/1 3/1\n")
        (root / "m.mtl").write_text("newmtl a\nKd 0 0.5 0\nmap_Kd t.png\n")
    if dependency != "missing texture":
        write_dependency(root, dependency, version=0)


def write_dependency(root, dependency, version):
    """Write only the file of the type `dependency`, with content that differs between versions 0 and 1."""
    colour = (255 * version, 90, 0)
    if dependency == "view":
        Image.new("RGBA", (137, 137), colour).save(root / "ShapeNetRendering/x/a/rendering/00.png")
    elif dependency == "buffer":
        mesh = build_asymmetric_mesh().apply_scale([1, 1 - version / 2, 1])
        for name, content in trimesh.exchange.gltf.export_gltf(mesh.scene()).items():
            if name.endswith(".bin"):
                (root / name).write_bytes(content)
    elif dependency == "material":
        (root / "m.mtl").write_text(f"newmtl a\nKd {version} 0.5 0\n")
    else:
        Image.new("RGB", (2, 2), colour).save(root / "t.png")


@pytest.mark.parametrize("dependency", ["buffer", "material", "texture", "missing texture", "view"])
def test_a_staged_shape_is_converted_again_if_a_dependency_changes(dependency, tmp_path):
    source = "r2n2" if dependency == "view" else "meshes"
    arguments = (source, tmp_path / "in", "--views", 1, "--resolutions", 32, "--no-priors")
    write_inputs(tmp_path / "in", dependency)
    run_shard(*arguments, "--out", tmp_path / "old")
    run_shard(*arguments, "--out", tmp_path / "resumed", "--task", "0/1")

    write_dependency(tmp_path / "in", dependency, version=1)
    for name in ("resumed", "new"):
        run_shard(*arguments, "--out", tmp_path / name)
    assert read_directory(tmp_path / "resumed") == read_directory(tmp_path / "new")
    assert read_directory(tmp_path / "new") != read_directory(tmp_path / "old")
