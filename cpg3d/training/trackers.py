"""Sends metrics to the trackers from background threads, so that an outage never blocks training. Rank 0 only."""

import json
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from PIL import Image

from cpg3d.config.loading import flatten_config
from cpg3d.config.paths import Url
from cpg3d.config.schema import Config
from cpg3d.errors import UserError, require_extra, wrap_errors
from cpg3d.models.losses import LOSS_LABELS
from cpg3d.runtime.files import write_atomic
from cpg3d.runtime.logging import emit_warning
from cpg3d.runtime.remote import operations as remote
from cpg3d.training.tracker_clients import (
    MetricRecord,
    MlflowRunClient,
    RunStatus,
    TensorBoardClient,
    TrackerClient,
    WandbClient,
)

STATE_FILE = ".trackers.json"

MAX_QUEUED_RECORDS = 50_000
"""For each tracker; the oldest are dropped first."""
MAX_QUEUED_PREVIEWS = 32
MAX_BATCH_RECORDS = 500
FLUSH_INTERVAL_SECONDS = 1
MAX_RETRY_DELAY_SECONDS = 30

REMOTE_START_TIMEOUT_SECONDS = 3
"""How long the start waits for a server to accept or reject the run. The worker keeps trying afterwards."""
REMOTE_CLOSE_TIMEOUT_SECONDS = 5
AVAILABLE_CLOSE_TIMEOUT_SECONDS = 20
"""For a server that has responded since the close. W&B uploads files then, and marks an unfinished run as crashed."""
LOCAL_TIMEOUT_SECONDS = 120
"""For a tracker that writes local files. Creating MLflow's SQLite database takes several seconds."""


class Trackers:
    def __init__(self, config: Config, run_directory: Path, step: int) -> None:
        """A run that resumes at `step` > 0 continues the tracked runs that its STATE_FILE names."""
        self.run_directory = run_directory
        self.run_url = config.run.dir if isinstance(config.run.dir, Url) else None
        self.state_path = run_directory / STATE_FILE
        self.saved_state: dict[str, str] = {}
        """The contents of STATE_FILE."""
        if step and self.state_path.exists():
            with wrap_errors(self.state_path, ValueError):
                self.saved_state = json.loads(self.state_path.read_bytes())
        self.records_with_previews: deque[MetricRecord] = deque()

        clients = {name: self.create_client(name, config, step) for name in dict.fromkeys(config.train.trackers)}
        self.workers = [TrackerWorker(name, client) for name, client in clients.items()]
        try:
            self.wait_for_start(is_resumed=step > 0)
            self.save_state()
        except BaseException:
            self.close("failed")
            raise

    def create_client(self, name: str, config: Config, step: int) -> TrackerClient:
        run_name = self.run_directory.resolve().name
        settings = flatten_config(config.model_dump(mode="json"))
        with wrap_errors(f"train.trackers: cannot start {name}", Exception), require_extra(name):
            if name == "tensorboard":
                return TensorBoardClient(self.run_directory, step)
            if name == "mlflow":
                return MlflowRunClient(run_name, settings, self.saved_state)
            return WandbClient(self.run_directory, run_name, settings, self.saved_state)

    def wait_for_start(self, is_resumed: bool) -> None:
        """An error that a retry cannot fix ends a new run. A resumed run continues without that tracker."""
        started_at = time.monotonic()
        for worker in self.workers:
            timeout = REMOTE_START_TIMEOUT_SECONDS if worker.client.is_remote else LOCAL_TIMEOUT_SECONDS
            if not worker.start_completed.wait(started_at + timeout - time.monotonic()):
                emit_warning(f"{worker.name} has not started in {timeout} s; its metrics are queued until it does")
            elif worker.start_error and not is_resumed:
                with wrap_errors(f"train.trackers: cannot start {worker.name}", Exception), require_extra(worker.name):
                    raise worker.start_error

    def log_metrics(self, values: dict[str, Any], step: int, preview: Image.Image | None = None) -> None:
        """Queue `values`, except those that are None, and return."""
        scalars = {LOSS_LABELS.get(name, name): value for name, value in values.items() if value is not None}
        record = MetricRecord(scalars, step, time.time(), preview)
        if preview:
            self.records_with_previews.append(record)
            if len(self.records_with_previews) > MAX_QUEUED_PREVIEWS:
                self.records_with_previews.popleft().preview = None
        for worker in self.workers:
            worker.add_record(record)
        self.save_state()

    def state_dict(self) -> dict[str, str]:
        """Return the IDs of the tracked runs, including those of trackers that only an earlier start used."""
        state = dict(self.saved_state)
        for worker in self.workers:
            state |= worker.client.state_dict()
        return state

    def save_state(self) -> None:
        """Write STATE_FILE if a tracker has a new run ID. Not in a worker: it would race with the run's upload."""
        state = self.state_dict()
        if state != self.saved_state:
            write_atomic(self.state_path, json.dumps(state))
            self.saved_state = state

    def close(self, status: RunStatus) -> None:
        """Send the queued records and mark the tracked runs with `status`. A server gets a few seconds for that."""
        closed_at = time.monotonic()
        for worker in self.workers:
            worker.request_close(status)
        for worker in self.workers:
            timeout = REMOTE_CLOSE_TIMEOUT_SECONDS if worker.client.is_remote else LOCAL_TIMEOUT_SECONDS
            worker.thread.join(closed_at + timeout - time.monotonic())
            if worker.is_available_at_close:
                timeout = AVAILABLE_CLOSE_TIMEOUT_SECONDS
                worker.thread.join(closed_at + timeout - time.monotonic())
            if worker.thread.is_alive():
                worker.stop_retrying(f"it did not finish in {timeout} s")
        # On a full disk, the error to show is the one that ended the run.
        with suppress(UserError):
            self.save_state()
        if self.run_url:
            self.upload_offline_runs(self.run_url)

    def upload_offline_runs(self, run_url: Url) -> None:
        """For a run in an object store, `run_directory` is temporary, and holds the only copy of offline W&B data."""
        try:
            for path in sorted(self.run_directory.glob("wandb/offline-run-*/**/*")):
                if path.is_file() and not path.is_symlink():
                    remote.upload_file(path, run_url / path.relative_to(self.run_directory))
        except UserError as error:
            emit_warning(f"the offline wandb data was not uploaded: {error}")


class TrackerWorker:
    """A bounded queue, and a daemon thread that makes every call to one tracker."""

    def __init__(self, name: str, client: TrackerClient) -> None:
        self.name = name
        self.client = client
        self.queue: deque[MetricRecord] = deque(maxlen=MAX_QUEUED_RECORDS)
        self.start_completed = threading.Event()
        self.start_error: Exception | None = None
        self.close_requested = threading.Event()
        self.status: RunStatus = "failed"
        self.is_available_at_close = False
        self.is_abandoned = False
        self.has_reported_outage = False
        self.has_warned = False
        self.thread = threading.Thread(target=self.run, name=f"tracker-{name}", daemon=True)
        self.thread.start()

    def add_record(self, record: MetricRecord) -> None:
        if self.start_error:
            self.warn_once(self.start_error)
            return
        if len(self.queue) == MAX_QUEUED_RECORDS:
            self.warn_once("its queue is full")
        self.queue.append(record)

    def request_close(self, status: RunStatus) -> None:
        self.status = status
        self.close_requested.set()

    def stop_retrying(self, cause: str) -> None:
        """Make no further call. A later start in this process may have reopened the tracked run by then."""
        self.is_abandoned = True
        self.warn_once(cause)
        self.client.cancel_requests()

    def run(self) -> None:
        try:
            self.call_with_retries(self.client.start_run)
        except Exception as error:
            self.start_error = error
            return
        finally:
            self.start_completed.set()
        while not self.close_requested.wait(FLUSH_INTERVAL_SECONDS):
            self.flush()
        self.is_available_at_close = self.client.is_remote and self.client.is_server_available()
        self.flush()
        try:
            self.call_with_retries(partial(self.client.finish_run, self.status))
        except Exception as error:
            self.warn_once(error)

    def flush(self) -> None:
        """Write the queued records. A batch that the tracker rejects is dropped."""
        while self.queue:
            batch_size = min(len(self.queue), MAX_BATCH_RECORDS)
            records = [self.queue.popleft() for _ in range(batch_size)]
            try:
                self.call_with_retries(partial(self.client.write, records))
            except Exception as error:
                self.warn_once(error)

    def call_with_retries(self, request: Callable[[], None]) -> None:
        """Retry `request` with exponential backoff while its error is retryable, until the worker is abandoned."""
        delay = FLUSH_INTERVAL_SECONDS
        while not self.is_abandoned:
            try:
                request()
                return
            except Exception as error:
                if not self.client.is_retryable(error):
                    raise
                self.report_outage(error)
            # A close request ends the backoff early, since the server may be available again.
            if self.close_requested.wait(delay):
                time.sleep(FLUSH_INTERVAL_SECONDS)
            delay = min(2 * delay, MAX_RETRY_DELAY_SECONDS)

    def report_outage(self, error: Exception) -> None:
        if not (self.has_reported_outage or self.is_abandoned):
            self.has_reported_outage = True
            emit_warning(f"{self.name} is unavailable, and its metrics are queued: {error}")

    def warn_once(self, cause: Exception | str) -> None:
        if not self.has_warned:
            self.has_warned = True
            emit_warning(f"{self.name} failed, and metrics.jsonl has the metrics that it lacks: {cause}")
