"""Clients of TensorBoard, MLflow and Weights & Biases.

A constructor makes no network request. The other methods may block for minutes, so `Trackers` calls them in a thread.
"""

import json
import os
import secrets
import sys
import urllib.error
import urllib.request
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from typing import Any, Literal, Protocol

import numpy as np
import psutil
from PIL import Image

from cpg3d.errors import UserError
from cpg3d.runtime.logging import emit_warning

PROJECT = "cpg3d"
PREVIEW_TITLE = "image, first prior, prediction, truth"

SQLITE_PREFIX = "sqlite:///"
MLFLOW_STATUSES = {"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}
MLFLOW_MAX_METRICS_PER_REQUEST = 1000
MLFLOW_MAX_PARAMETERS_PER_REQUEST = 100

WANDB_EXIT_CODES = {"finished": 0, "stopped": 255, "failed": 1}
WANDB_PROBE_TIMEOUT_SECONDS = 3
WANDB_SERVICE_NAME = "wandb-core"

type RunStatus = Literal["finished", "stopped", "failed"]


@dataclass
class MetricRecord:
    scalars: dict[str, float]
    step: int
    timestamp: float
    preview: Image.Image | None


class TrackerClient(Protocol):
    is_remote: bool
    """Whether it depends on a server, which can be unavailable."""

    def start_run(self) -> None:
        """Create or reopen the tracked run. It is called again if it raises."""

    def write(self, records: Sequence[MetricRecord]) -> None: ...

    def finish_run(self, status: RunStatus) -> None: ...

    def is_server_available(self) -> bool:
        """Send one request. This is called only if `is_remote`, and after `start_run`."""

    def cancel_requests(self) -> None:
        """Ensure that a blocked call does not delay the interpreter's exit. The main thread calls this."""

    def is_retryable(self, error: Exception) -> bool: ...

    def state_dict(self) -> dict[str, str]:
        """Return what a resumed run needs to continue the same tracked run."""


class TensorBoardClient:
    is_remote = False

    def __init__(self, run_directory: Path, step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self.create_writer = lambda: SummaryWriter(run_directory / "tensorboard", purge_step=step + 1)

    def start_run(self) -> None:
        self.writer = self.create_writer()

    def write(self, records: Sequence[MetricRecord]) -> None:
        for record in records:
            for name, value in record.scalars.items():
                self.writer.add_scalar(name, value, record.step, record.timestamp)
            if preview := record.preview:
                pixels = np.array(preview)
                self.writer.add_image(PREVIEW_TITLE, pixels, record.step, record.timestamp, dataformats="HWC")
        self.writer.flush()

    def finish_run(self, status: RunStatus) -> None:
        self.writer.close()

    def is_server_available(self) -> bool:
        return False

    def cancel_requests(self) -> None:
        """The writer has daemon threads only."""

    def is_retryable(self, error: Exception) -> bool:
        return False

    def state_dict(self) -> dict[str, str]:
        return {}


class MlflowRunClient:
    """Uses `MlflowClient`. The fluent API keeps global state, and marks an open run FINISHED at interpreter exit."""

    def __init__(self, run_name: str, settings: dict[str, Any], state: dict[str, str]) -> None:
        import mlflow
        from mlflow import environment_variables

        self.run_name = run_name
        self.settings = settings
        self.run_id = os.environ.get("MLFLOW_RUN_ID") or state.get("mlflow")
        self.has_parameters = self.run_id is not None and self.run_id == state.get("mlflow")
        self.tracking_uri = resolve_tracking_uri(mlflow.get_tracking_uri(), state.get("mlflow_store"))
        self.is_remote = get_store_path(self.tracking_uri) is None
        self.tags = json.loads(os.environ.get("MLFLOW_TAGS", "{}"))
        parent_run = mlflow.active_run()
        if parent_run and os.environ.get("MLFLOW_NESTED_RUN", "").lower() in ("1", "true"):
            self.tags["mlflow.parentRunId"] = parent_run.info.run_id
        self.logs_system_metrics = environment_variables.MLFLOW_ENABLE_SYSTEM_METRICS_LOGGING.get()
        self.client: Any = None
        self.system_monitor: Any = None

    def start_run(self) -> None:
        from mlflow import MlflowClient
        from mlflow.entities import Param
        from mlflow.system_metrics.system_metrics_monitor import SystemMetricsMonitor
        from mlflow.utils.validation import MAX_PARAM_VAL_LENGTH

        self.client = MlflowClient(self.tracking_uri)
        if not self.resume_run():
            self.create_run()
        # MLflow refuses to change a parameter, so it keeps those of the first start.
        if not self.has_parameters:
            parameters = [Param(name, str(value)[:MAX_PARAM_VAL_LENGTH]) for name, value in self.settings.items()]
            for batch in batched(parameters, MLFLOW_MAX_PARAMETERS_PER_REQUEST):
                self.client.log_batch(self.run_id, params=list(batch), synchronous=True)
            self.has_parameters = True
        if self.logs_system_metrics:
            self.system_monitor = SystemMetricsMonitor(self.run_id, resume_logging=True, tracking_uri=self.tracking_uri)
            self.system_monitor.start()

    def resume_run(self) -> bool:
        """Mark run `run_id` RUNNING. Return False if there is no such run."""
        from mlflow.exceptions import MlflowException

        if self.run_id is None:
            return False
        try:
            if self.client.get_run(self.run_id).info.lifecycle_stage == "active":
                self.client.update_run(self.run_id, status="RUNNING")
                return True
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
        emit_warning(f"mlflow has no run {self.run_id}, so a new one is created")
        return False

    def create_run(self) -> None:
        from mlflow.tracking.context.registry import resolve_tags

        experiment_name = os.environ.get("MLFLOW_EXPERIMENT_NAME", PROJECT)
        if experiment := self.client.get_experiment_by_name(experiment_name):
            experiment_id = experiment.experiment_id
        else:
            experiment_id = self.client.create_experiment(experiment_name)
        run = self.client.create_run(experiment_id, tags=resolve_tags(self.tags), run_name=self.run_name)
        self.run_id = run.info.run_id
        self.has_parameters = False

    def write(self, records: Sequence[MetricRecord]) -> None:
        from mlflow.entities import Metric

        metrics = [
            Metric(name, value, int(record.timestamp * 1000), record.step)
            for record in records
            for name, value in record.scalars.items()
        ]
        for batch in batched(metrics, MLFLOW_MAX_METRICS_PER_REQUEST):
            self.client.log_batch(self.run_id, metrics=list(batch), synchronous=True)

    def finish_run(self, status: RunStatus) -> None:
        self.client.set_terminated(self.run_id, MLFLOW_STATUSES[status])
        if self.system_monitor:
            self.system_monitor.finish()

    def is_server_available(self) -> bool:
        try:
            self.client.get_run(self.run_id)
        except Exception:
            return False
        return True

    def cancel_requests(self) -> None:
        """A synchronous request blocks only the calling thread."""

    def is_retryable(self, error: Exception) -> bool:
        """A connection error has status 500. Jobs that start together can race to create the experiment."""
        from mlflow.exceptions import MlflowException

        if not isinstance(error, MlflowException):
            return False
        status = error.get_http_status_code()
        is_unavailable = self.is_remote and (status >= 500 or status == 429)
        return is_unavailable or error.error_code == "RESOURCE_ALREADY_EXISTS"

    def state_dict(self) -> dict[str, str]:
        """A server's URI is left out, since it can contain a password."""
        if self.run_id is None:
            return {}
        if self.is_remote:
            return {"mlflow": self.run_id}
        return {"mlflow": self.run_id, "mlflow_store": self.tracking_uri}


def get_store_path(tracking_uri: str) -> Path | None:
    """Return the SQLite file or the directory that an MLflow tracking URI names, or None for a server."""
    for prefix in (SQLITE_PREFIX, "file://", "file:"):
        if tracking_uri.startswith(prefix):
            return Path(tracking_uri.removeprefix(prefix))
    if "://" in tracking_uri or tracking_uri.startswith("databricks"):
        return None
    return Path(tracking_uri)


def resolve_tracking_uri(tracking_uri: str, previous_uri: str | None) -> str:
    """Return an absolute URI. A local store that depends on the working directory yields to `previous_uri`."""
    import mlflow

    path = get_store_path(tracking_uri)
    if path is None or (path.is_absolute() and mlflow.is_tracking_uri_set()):
        return tracking_uri
    previous_path = get_store_path(previous_uri) if previous_uri else None
    if previous_uri and previous_path and previous_path.exists():
        return previous_uri
    prefix = SQLITE_PREFIX if tracking_uri.startswith(SQLITE_PREFIX) else "file://"
    return f"{prefix}{path.absolute()}"


class WandbClient:
    def __init__(self, run_directory: Path, run_name: str, settings: dict[str, Any], state: dict[str, str]) -> None:
        import wandb

        self.run_directory = run_directory
        self.run_name = os.environ.get("WANDB_NAME", run_name)
        self.settings = settings
        self.run_id = state.get("wandb") or os.environ.get("WANDB_RUN_ID") or secrets.token_hex(8)
        self.is_remote = wandb.setup().settings.mode not in ("offline", "dryrun", "disabled")

    def start_run(self) -> None:
        import wandb

        # On a terminal, `wandb.init` would prompt for a key from this background thread.
        is_interactive = sys.stdin is not None and sys.stdin.isatty()
        if self.is_remote and is_interactive and not wandb.run and not wandb.login(verify=False, prompt=False):
            raise UserError("no API key is configured; run `wandb login`, or set WANDB_MODE=offline")
        self.run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", PROJECT),
            id=self.run_id,
            name=self.run_name,
            dir=self.run_directory,
            resume="allow",
        )
        self.run.config.update(self.settings, allow_val_change=True)

    def write(self, records: Sequence[MetricRecord]) -> None:
        import wandb

        for record in records:
            values: dict[str, Any] = dict(record.scalars)
            if preview := record.preview:
                values[PREVIEW_TITLE] = [wandb.Image(preview)]
            self.run.log(values, step=record.step)

    def finish_run(self, status: RunStatus) -> None:
        if status == "stopped":
            self.run.mark_preempting()
        self.run.finish(WANDB_EXIT_CODES[status])

    def is_server_available(self) -> bool:
        """The request has no credentials and no query, so a client error also counts as a response."""
        try:
            urllib.request.urlopen(f"{self.run.settings.base_url}/graphql", timeout=WANDB_PROBE_TIMEOUT_SECONDS).close()
        except urllib.error.HTTPError as error:
            error.close()
            return error.code < 500 and error.code != 429
        except Exception:
            return False
        return True

    def cancel_requests(self) -> None:
        """Kill this process's W&B service. At exit W&B would wait for it, and it waits 90 s for a pending `init`."""
        import wandb

        for child in psutil.Process().children():
            with suppress(psutil.NoSuchProcess):
                if child.name() == WANDB_SERVICE_NAME:
                    child.kill()
        # This removes the exit hook, and lets a later run start a new service. It raises since the service was killed.
        with suppress(Exception, SystemExit):
            wandb.teardown()

    def is_retryable(self, error: Exception) -> bool:
        from wandb.errors import AuthenticationError, CommError

        return isinstance(error, CommError | TimeoutError) and not isinstance(error, AuthenticationError)

    def state_dict(self) -> dict[str, str]:
        return {"wandb": self.run_id}
