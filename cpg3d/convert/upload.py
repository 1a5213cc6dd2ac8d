"""Convert to an object store: build the dataset in the local cache, then upload it."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.pool import ThreadPool
from pathlib import Path

from cpg3d.config.convert import DatasetConfig
from cpg3d.config.paths import Url
from cpg3d.convert.output_directory import REJECTS_FILE
from cpg3d.errors import UserError
from cpg3d.runtime.files import lock_directory, remove_path
from cpg3d.runtime.logging import get_logger
from cpg3d.runtime.ownership import MARKER_FILE, is_work_directory
from cpg3d.runtime.progress import track_progress
from cpg3d.runtime.remote import operations as remote
from cpg3d.storage.cache import DOWNLOAD_THREAD_COUNT, FileCache
from cpg3d.storage.manifest import MANIFEST_FILE, read_manifest

logger = get_logger(__name__)


@contextmanager
def upload_on_exit(config: DatasetConfig, url: Url) -> Iterator[DatasetConfig]:
    """Yield a copy of `config` with a local `out`, and upload that dataset to `url` if the block succeeds.

    After a failure the local files are kept for the next attempt, and a marker object identifies the partial upload.
    """
    if config.task:
        raise UserError(f"{url}: --task needs a shared directory as --out. Convert into one, and copy it to the store")
    _check_destination(url)
    url_hash = hashlib.sha256(str(url).encode()).hexdigest()[:16]
    work_directory = FileCache.from_settings(None).directory / f"upload-{url_hash}"
    local_root = work_directory / "dataset"
    with lock_directory(work_directory):
        remote.write_object(url / MARKER_FILE, b"")
        yield config.model_copy(update={"out": local_root, "overwrite": True})
        # Another job may have written to `url` during the conversion.
        _check_destination(url)
        _upload_dataset(local_root, url)
        remote.delete_object(url / MARKER_FILE)
        remove_path(work_directory)
    logger.info(f"the dataset is in {url}")


def _check_destination(url: Url) -> None:
    """Raise `UserError` unless `url` is empty or holds a partial upload."""
    names = remote.list_objects(url)
    if MANIFEST_FILE in names:
        raise UserError(
            f"{url}: holds a dataset already, which an object store cannot replace atomically; choose another --out"
        )
    if not is_work_directory(names):
        raise UserError(f"{url}: exists and is not a dataset; choose another --out")


def _upload_dataset(root: Path, url: Url) -> None:
    """Upload the manifest last, so that no reader opens an incomplete dataset."""
    names = [*read_manifest(root).get_all_files(), REJECTS_FILE]
    with ThreadPool(DOWNLOAD_THREAD_COUNT) as pool:
        uploads = pool.imap_unordered(lambda name: remote.upload_file(root / name, url / name), names)
        list(track_progress(uploads, len(names), "uploading"))
    remote.upload_file(root / MANIFEST_FILE, url / MANIFEST_FILE)
