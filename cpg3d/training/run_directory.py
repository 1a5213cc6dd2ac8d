"""A run's output directory. For a run in an object store, that is a temporary directory, which each save uploads."""

import re
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from cpg3d.config.paths import Url
from cpg3d.runtime.distributed import DistributedContext
from cpg3d.runtime.files import lock_directory
from cpg3d.runtime.remote import operations as remote
from cpg3d.runtime.remote.lease import Lease

LEASE_FILE = ".cpg3d-job"
DOWNLOAD_PATTERN = re.compile(r"(checkpoints|model)/\w[\w.-]*|config[\w-]*\.yaml|metrics\.jsonl|\.trackers\.json")
"""The files that a resume needs."""
UPLOAD_PATTERN = re.compile(rf"{DOWNLOAD_PATTERN.pattern}|(tensorboard|profile)/.*")


class RemoteRun:
    """A run in an object store, and its copy in `directory`. Only rank 0 calls these methods."""

    def __init__(self, url: Url, directory: Path) -> None:
        self.url = url
        self.directory = directory
        self.lease = Lease(url / LEASE_FILE)
        self.uploaded_stats: dict[str, tuple[int, int]] = {}

    def download_files(self) -> None:
        """Wait for the previous job's lease, and download the files that a resume needs."""
        self.lease.wait_until_available()
        self.directory.mkdir()
        for name in filter(DOWNLOAD_PATTERN.fullmatch, remote.list_objects(self.url)):
            remote.download_file(self.url / name, self.directory / name)
        self.uploaded_stats = self.get_file_stats()

    def upload_changes(self) -> None:
        """Upload a checkpoint after its model and metrics, and before deleting an older checkpoint."""
        stats = self.get_file_stats()
        for name in sorted(stats, key=lambda name: name.startswith("checkpoints/")):
            if stats[name] != self.uploaded_stats.get(name):
                self.lease.verify_ownership()
                remote.upload_file(self.directory / name, self.url / name)
        for name in self.uploaded_stats.keys() - stats.keys():
            self.lease.verify_ownership()
            remote.delete_object(self.url / name)
        self.uploaded_stats = stats

    def get_file_stats(self) -> dict[str, tuple[int, int]]:
        """Return the size and modification time of each file that belongs in the store, by name."""
        stats = {}
        for path in self.directory.rglob("*"):
            name = path.relative_to(self.directory).as_posix()
            if UPLOAD_PATTERN.fullmatch(name) and path.is_file():
                stat = path.stat()
                stats[name] = (stat.st_size, stat.st_mtime_ns)
        return stats


class RunDirectory:
    """A run's directory, with one writer at a time: by a file lock, or in an object store by a lease."""

    def __init__(self, path: Path, context: DistributedContext, remote_run: RemoteRun | None = None) -> None:
        self.path = path
        self.context = context
        self.remote_run = remote_run

    @classmethod
    @contextmanager
    def open(cls, location: Path, context: DistributedContext) -> Iterator["RunDirectory"]:
        """Raise UserError if another job is writing to `location`. Every rank must call this and the other methods."""
        with ExitStack() as stack:
            if isinstance(location, Url):
                directory = Path(stack.enter_context(tempfile.TemporaryDirectory()), location.name)
                remote_run = RemoteRun(location, directory)
                stack.callback(remote_run.lease.release_ownership)
                context.run_on_main(remote_run.download_files)
                yield cls(directory, context, remote_run)
            else:
                context.run_on_main(lambda: stack.enter_context(lock_directory(location)))
                yield cls(location, context)

    def get_local_path(self, main_path: Path) -> Path:
        """Return this rank's local path for `main_path`. In a remote run, ranks above 0 download it first."""
        name = Path(*main_path.parts[-2:])
        if self.remote_run and not self.context.is_main_process:
            remote.download_file(self.remote_run.url / name, self.path / name)
        return self.path / name

    def acquire_lease(self) -> None:
        """Acquire a remote run's lease. Raise UserError if another job has acquired it since `open`."""
        if self.remote_run:
            self.context.run_on_main(self.remote_run.lease.acquire_ownership)

    def upload_changes(self) -> None:
        """Upload a remote run's changes. Raise UserError if this job has lost the lease."""
        if self.remote_run:
            self.context.run_on_main(self.remote_run.upload_changes)
