"""Exclusive ownership of a prefix in an object store, which has no locks.

The owner renews a lease object from a heartbeat thread, and marks it released at exit. Every write is conditional on
the version that was last read. Expiry uses the store's clock and the waiting job's monotonic clock, never the wall
clocks of two nodes.
"""

import os
import re
import secrets
import socket
import threading
import time
from pathlib import Path
from typing import NamedTuple, Self

import psutil
from pydantic import BaseModel, Field, ValidationError

from cpg3d.config.paths import Url
from cpg3d.errors import UserError
from cpg3d.runtime.logging import get_logger
from cpg3d.runtime.remote import operations as remote
from cpg3d.runtime.remote.clients.base import ABSENT
from cpg3d.runtime.remote.retry import (
    AccessDeniedError,
    MissingError,
    PreconditionError,
    UnsupportedRequestError,
    get_stall_timeout,
)

logger = get_logger(__name__)

MAX_DURATION = 60
"""The maximum number of seconds that a lease outlasts its last renewal."""
RENEWALS_PER_DURATION = 6
POLLS_PER_DURATION = 60
RELEASE_TIMEOUT = 10
"""Seconds that an exiting job waits for the release. If the store is unreachable, the lease expires instead."""
LEGACY_TOKEN = re.compile(rb"[0-9a-f]{32}")
"""The whole object, as cpg3d 0.7 writes it. It does not show whether that job is still running."""


class LeaseLostError(UserError):
    """The lease object is no longer this job's."""


class Owner(BaseModel):
    """The process that holds a lease."""

    token: str
    host: str
    pid: int
    pid_namespace: str
    """Equal for two processes only if a pid means the same to both. Empty if unknown."""
    slurm_job: str
    """CLUSTER/ID, or empty outside Slurm."""
    slurm_restart_count: int

    @classmethod
    def from_environment(cls) -> Self:
        slurm_job = ""
        if job_id := os.environ.get("SLURM_JOB_ID"):
            slurm_job = f"{os.environ.get('SLURM_CLUSTER_NAME', '')}/{job_id}"
        return cls(
            token=secrets.token_hex(16),
            host=socket.gethostname(),
            pid=os.getpid(),
            pid_namespace=get_pid_namespace(),
            slurm_job=slurm_job,
            slurm_restart_count=int(os.environ.get("SLURM_RESTART_COUNT") or 0),
        )

    def is_successor_of(self, previous: "Owner") -> bool:
        """Return whether Slurm requeued `previous` as this job, or `previous` has exited on this machine."""
        is_same_job = bool(self.slurm_job) and self.slurm_job == previous.slurm_job
        if is_same_job and self.slurm_restart_count > previous.slurm_restart_count:
            return True
        is_same_machine = (self.host, self.pid_namespace) == (previous.host, previous.pid_namespace)
        return is_same_machine and bool(self.pid_namespace) and not is_process_running(previous.pid)

    def __str__(self) -> str:
        job = f", Slurm job {self.slurm_job.rpartition('/')[2]}" if self.slurm_job else ""
        return f"process {self.pid} on {self.host}{job}"


class LeaseRecord(BaseModel):
    owner: Owner
    duration: float = Field(gt=0, le=MAX_DURATION)
    """Seconds after its last renewal at which the lease expires."""
    renewal_count: int = 0
    """Makes each renewal a new version on S3, where the version is a hash of the content."""
    is_released: bool = False


class LeaseState(NamedTuple):
    record: LeaseRecord | None
    """None if the object is absent, or holds a legacy token."""
    version: str
    age: float


def get_pid_namespace() -> str:
    try:
        boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot_id}/{Path('/proc/self/ns/pid').readlink()}"
    except OSError:
        return ""


def is_process_running(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        # This also finds another user's process, which /proc may hide.
        return psutil.pid_exists(pid)


class Lease:
    """Call `wait_until_available`, read the prefix, then call `acquire_ownership`.

    That fails if another job has written the lease in between, so the owner never works from a stale read.
    """

    def __init__(self, url: Url) -> None:
        self.url = url
        duration = min(2 * get_stall_timeout(), MAX_DURATION)
        self.record = LeaseRecord(owner=Owner.from_environment(), duration=duration)
        self.available_state = LeaseState(None, ABSENT, 0)
        self.heartbeat: threading.Thread | None = None
        self.release_requested = threading.Event()

    def wait_until_available(self) -> None:
        """Return once the lease is absent, released or expired. Raise UserError as soon as its owner renews it."""
        first_state = self.read_state()
        state = first_state
        start_time = time.monotonic() - state.age
        is_waiting = False
        while (record := state.record) and not record.is_released:
            if self.record.owner.is_successor_of(record.owner):
                # Acquire it at once: a process that Slurm could not kill may still be renewing it.
                if self.try_acquire(state):
                    return
            elif state.version != first_state.version:
                raise self.build_busy_error(record)
            else:
                remaining_seconds = start_time + record.duration - time.monotonic()
                if remaining_seconds <= 0:
                    logger.info(f"{self.url.parent}: the lease of {record.owner} has expired")
                    break
                if not is_waiting:
                    logger.info(f"{self.url.parent}: waiting up to {remaining_seconds:.0f} s for {record.owner}")
                    is_waiting = True
                time.sleep(record.duration / POLLS_PER_DURATION)
            state = self.read_state()
        self.available_state = state

    def acquire_ownership(self) -> None:
        if self.heartbeat:
            return
        state = self.read_state()
        if state.version != self.available_state.version or not self.try_acquire(state):
            raise self.build_busy_error(self.read_state().record)
        if not state.record and state.version != ABSENT:
            logger.info(f"{self.url.parent}: last written by cpg3d 0.7 or older; that job stops if it still runs")

    def try_acquire(self, state: LeaseState) -> bool:
        """Replace the lease if it is still in `state`, and start the heartbeat."""
        self.write_record(state.version)
        if not self.is_owner(self.read_state()):
            return False
        self.heartbeat = threading.Thread(target=self.run_heartbeat, name="lease-heartbeat", daemon=True)
        self.heartbeat.start()
        return True

    def verify_ownership(self) -> LeaseState:
        state = self.read_state()
        if state.version == ABSENT:
            raise LeaseLostError(f"{self.url}: deleted while this job was running")
        if not self.is_owner(state):
            owner = f" ({state.record.owner})" if state.record else ""
            raise LeaseLostError(f"{self.url.parent}: another job has taken over this run{owner}")
        return state

    def release_ownership(self) -> None:
        if self.heartbeat:
            self.release_requested.set()
            self.heartbeat.join(RELEASE_TIMEOUT)

    def run_heartbeat(self) -> None:
        """Renew the lease until it is released or lost. The job learns of a failure from `verify_ownership`."""
        while not self.record.is_released:
            self.record.is_released = self.release_requested.wait(self.record.duration / RENEWALS_PER_DURATION)
            self.record.renewal_count += 1
            try:
                self.write_record(self.verify_ownership().version)
            except LeaseLostError:
                return
            except UserError:
                continue

    def write_record(self, expected_version: str) -> None:
        """Write the record unless the version has changed.

        Only a read shows the outcome: a retry fails its precondition if an earlier attempt lost its response.
        """
        content = self.record.model_dump_json().encode()
        try:
            remote.write_object(self.url, content, expected_version)
        except (PreconditionError, MissingError, UnsupportedRequestError):
            if self.read_state().version == expected_version:
                # The store rejected a condition that holds, so it does not support conditional writes.
                remote.write_object(self.url, content)

    def is_owner(self, state: LeaseState) -> bool:
        return state.record is not None and state.record.owner.token == self.record.owner.token

    def read_state(self) -> LeaseState:
        try:
            content, version, age = remote.read_object(self.url)
        except MissingError:
            return LeaseState(None, ABSENT, 0)
        except AccessDeniedError:
            # If s3:ListBucket is limited to a prefix, a GET of an absent key is refused.
            if self.url.name in remote.list_objects(self.url.parent):
                raise
            return LeaseState(None, ABSENT, 0)
        if LEGACY_TOKEN.fullmatch(content):
            return LeaseState(None, version, age)
        try:
            return LeaseState(LeaseRecord.model_validate_json(content), version, age)
        except ValidationError:
            raise UserError(f"{self.url}: not a lease that cpg3d wrote; move it, or change run.dir") from None

    def build_busy_error(self, record: LeaseRecord | None) -> UserError:
        owner = f" ({record.owner})" if record else ""
        return UserError(f"{self.url.parent}: another job is writing to this run{owner}")
