"""Downloading a bundle from a store that hides missing keys, and from the Hub."""

import pytest
import torch
from huggingface_hub import constants
from stores import build_s3_error
from support import read_directory

from cpg3d.bundle.format import RETRIEVER_FILE, WEIGHTS_FILE, BundleRecord, Provenance, find_bundle
from cpg3d.config.paths import parse_model_path
from cpg3d.config.schema import ModelConfig
from cpg3d.errors import UserError
from cpg3d.storage.records import save_tensors

pytest_plugins = ["store_fixtures"]


def build_bundle_files(directory, prior_set):
    """Return the content of each file of a minimal bundle, by name."""
    provenance = Provenance(model=ModelConfig(), dataset="", prior_set=prior_set, priors="", seed=0)
    record = BundleRecord(provenance=provenance, classes=["chair"], view_size=32, object_fill=1, step=1, val_iou=None)
    save_tensors(directory / WEIGHTS_FILE, record, {"weight": torch.ones(1)})
    files = {WEIGHTS_FILE: (directory / WEIGHTS_FILE).read_bytes()}
    if prior_set:
        files[RETRIEVER_FILE] = b"retriever"
    return files


def read_bundle_files(url):
    return {str(path): content for path, content in read_directory(find_bundle(parse_model_path(url))).items()}


def upload_without_list_permission(s3, prefix, files):
    """Upload `files`, and answer 403 for any other key, as S3 does without s3:ListBucket. MinIO would answer 404."""
    for name, content in files.items():
        s3.write_object(f"{prefix}/{name}", content)
    paths = {f"/box/{prefix}/{name}" for name in files}
    s3.set_faults([build_s3_error(403, "AccessDenied")] * 100, lambda request: request.path not in paths)


@pytest.mark.parametrize("prior_set", ["", "v1"])
@pytest.mark.parametrize("scheme", ["s3", "http"])
def test_a_bundle_is_downloaded_without_list_permission(s3, tmp_path, scheme, prior_set):
    files = build_bundle_files(tmp_path, prior_set)
    upload_without_list_permission(s3, tmp_path.name, files)
    bucket = s3.public_url if scheme == "http" else "s3://box"
    assert read_bundle_files(f"{bucket}/{tmp_path.name}") == files


@pytest.mark.parametrize("refused_name", [WEIGHTS_FILE, RETRIEVER_FILE])
def test_a_required_file_that_is_refused_is_reported(s3, tmp_path, refused_name):
    files = build_bundle_files(tmp_path, "v1")
    del files[refused_name]
    upload_without_list_permission(s3, tmp_path.name, files)
    with pytest.raises(UserError, match=rf"{refused_name}: access is refused: .*without s3:ListBucket"):
        read_bundle_files(f"s3://box/{tmp_path.name}")


@pytest.mark.parametrize("prior_set", ["", "v1"])
def test_a_hub_bundle_is_downloaded_without_a_listing_and_then_loads_offline(hub, tmp_path, monkeypatch, prior_set):
    files = build_bundle_files(tmp_path, prior_set)
    hub.add_commit(files)
    assert read_bundle_files("hf://team/shapes") == files
    assert not any(request.path.startswith("/api/") for request in hub.requests)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert read_bundle_files("hf://team/shapes") == files
