"""Trackers during an outage, on resume, and at the end of a run. Every server is a mock on loopback."""

import json
import os
import socket
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from PIL import Image
from support import (
    TOY_CONFIG,
    load_toy_config,
    read_losses,
    start_process,
    train_in_process,
    wait_for_process,
    wait_until,
)

from cpg3d.errors import UserError
from cpg3d.runtime.logging import print_warnings
from cpg3d.runtime.remote import operations as remote
from cpg3d.training import trackers
from cpg3d.training.stopping import STOP_FILE_VARIABLE
from cpg3d.training.trackers import Trackers


@pytest.fixture(autouse=True)
def isolate_trackers(tmp_path, monkeypatch):
    for name in list(os.environ):
        if name.startswith(("MLFLOW_", "WANDB_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("WANDB_MODE", "offline")
    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / name))
    monkeypatch.chdir(tmp_path)


class MlflowHandler(BaseHTTPRequestHandler):
    """The part of MLflow's REST API that a run uses."""

    def handle_request(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        server.is_responsive.wait()
        if self.path.endswith("runs/update"):
            time.sleep(server.update_delay)
        if server.error_status:
            self.send_error(server.error_status)
            return
        server.created_run_count += self.path.endswith("runs/create")
        server.steps += [int(metric["step"]) for metric in body.get("metrics", []) if metric["key"] == "loss"]
        server.statuses += [body["status"]] if "status" in body else []
        info = {"run_id": "a" * 32, "experiment_id": "1", "lifecycle_stage": "active", "status": "RUNNING"}
        experiment = {"experiment_id": "1", "name": "cpg3d"}
        reply = {"run": {"info": info}, "run_info": info, "experiment": experiment, "experiments": [experiment]}
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    do_GET = handle_request
    do_POST = handle_request

    def log_message(self, *arguments):
        """Requests are not printed."""


@pytest.fixture
def mlflow_server(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), MlflowHandler) as server:
        server.is_responsive = threading.Event()
        server.is_responsive.set()
        server.update_delay = 0
        server.error_status = None
        server.created_run_count = 0
        server.steps = []
        server.statuses = []
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
        monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "20")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.is_responsive.set()
        server.shutdown()


@pytest.fixture
def short_timeouts(monkeypatch):
    monkeypatch.setattr(trackers, "FLUSH_INTERVAL_SECONDS", 0.01)
    monkeypatch.setattr(trackers, "REMOTE_CLOSE_TIMEOUT_SECONDS", 0.5)


def create_trackers(name, run_directory, step=0, run_url=None):
    run_directory.mkdir(exist_ok=True)
    config = load_toy_config(run_directory, f"train.trackers=[{name}]", f"run.dir={run_url or run_directory}")
    return Trackers(config, run_directory, step)


@print_warnings()
def test_an_unresponsive_server_blocks_neither_log_nor_close(
    mlflow_server, short_timeouts, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(trackers, "MAX_QUEUED_RECORDS", 100)
    tracker = create_trackers("mlflow", tmp_path / "run")
    mlflow_server.is_responsive.clear()
    preview = Image.new("RGB", (4, 4))
    durations = []
    for step in range(1000):
        started_at = time.perf_counter()
        tracker.log_metrics({"loss": 1.0}, step, preview)
        durations.append(time.perf_counter() - started_at)
        assert durations[-1] < 2
    assert sorted(durations)[500] < 100e-6
    (worker,) = tracker.workers
    assert len(worker.queue) <= 100
    assert sum(record.preview is not None for record in worker.queue) <= trackers.MAX_QUEUED_PREVIEWS
    started_at = time.monotonic()
    tracker.close("finished")
    assert time.monotonic() - started_at < 3
    assert capsys.readouterr().out.count("warning: mlflow failed") == 1


def test_a_run_resumes_during_an_outage_and_sends_its_metrics_afterwards(mlflow_server, tmp_path, monkeypatch):
    tracker = create_trackers("mlflow", tmp_path / "run")
    tracker.log_metrics({"loss": 1.0}, 1)
    tracker.close("stopped")
    mlflow_server.error_status = 503
    monkeypatch.setattr(trackers, "REMOTE_START_TIMEOUT_SECONDS", 0.2)
    tracker = create_trackers("mlflow", tmp_path / "run", step=1)
    tracker.log_metrics({"loss": 1.0}, 2)
    mlflow_server.error_status = None
    tracker.close("finished")
    assert mlflow_server.steps == [1, 2]
    assert mlflow_server.statuses == ["KILLED", "RUNNING", "FINISHED"]
    assert mlflow_server.created_run_count == 1


def test_close_waits_longer_for_a_server_that_responds(mlflow_server, tmp_path, monkeypatch):
    monkeypatch.setattr(trackers, "REMOTE_CLOSE_TIMEOUT_SECONDS", 0.5)
    mlflow_server.update_delay = 1
    create_trackers("mlflow", tmp_path / "run").close("finished")
    assert mlflow_server.statuses == ["FINISHED"]


@print_warnings()
def test_rejected_credentials_end_a_new_run_but_not_a_resumed_one(mlflow_server, tmp_path, capsys):
    mlflow_server.error_status = 401
    with pytest.raises(UserError, match=r"cannot start mlflow.*401"):
        create_trackers("mlflow", tmp_path / "run")
    tracker = create_trackers("mlflow", tmp_path / "run", step=1)
    tracker.log_metrics({"loss": 1.0}, 2)
    tracker.close("finished")
    assert "warning: mlflow failed" in capsys.readouterr().out


def test_the_trainer_reports_whether_it_stopped_failed_or_finished(mlflow_server, data, tmp_path, monkeypatch):
    overrides = "train.trackers=[mlflow]", "train.max_steps=3"
    (tmp_path / "stop").touch()
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="0"):
        patch.setenv(STOP_FILE_VARIABLE, str(tmp_path / "stop"))
        train_in_process(data, tmp_path / "stopped", *overrides)
    with pytest.raises(SystemExit, match="not finite"):
        train_in_process(data, tmp_path / "failed", *overrides, "loss.l3d=1e39", "train.max_skipped=1")
    train_in_process(data, tmp_path / "finished", "train.trackers=[mlflow]", "train.max_steps=1")
    assert mlflow_server.statuses == ["KILLED", "FAILED", "FINISHED"]


@pytest.mark.slow
@pytest.mark.parametrize("tracking_uri", [None, "sqlite:///relative.db"])
def test_a_resume_from_another_working_directory_uses_the_same_local_store(tracking_uri, tmp_path, monkeypatch):
    import mlflow

    if tracking_uri:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", tracking_uri)
    for step, name in enumerate(["first", "second"]):
        (tmp_path / name).mkdir()
        monkeypatch.chdir(tmp_path / name)
        tracker = create_trackers("mlflow", tmp_path / "run", step)
        tracker.log_metrics({"loss": 1.0}, step + 1)
        tracker.close("finished")
    (database,) = tmp_path.glob("*/*.db")
    client = mlflow.MlflowClient(f"sqlite:///{database}")
    (run,) = client.search_runs([client.get_experiment_by_name("cpg3d").experiment_id])
    assert [metric.step for metric in client.get_metric_history(run.info.run_id, "loss")] == [1, 2]
    assert run.data.params["train.trackers"] == "['mlflow']"

    client.delete_run(run.info.run_id)
    create_trackers("mlflow", tmp_path / "run", step=2).close("finished")
    (replacement,) = client.search_runs([run.info.experiment_id])
    assert replacement.data.params == run.data.params


def test_offline_wandb_data_is_uploaded_to_a_run_in_a_store(tmp_path, monkeypatch):
    import wandb

    objects = {}
    monkeypatch.setattr(remote, "upload_file", lambda path, url: objects.update({str(url): path.read_bytes()}))
    run_url = f"s3://bucket/{tmp_path.name}"
    try:
        tracker = create_trackers("wandb", tmp_path / "run", run_url=run_url)
        tracker.log_metrics({"refiner": 1.0}, 1, Image.new("RGB", (4, 4)))
        tracker.close("stopped")
    finally:
        wandb.teardown()
    assert all(name.startswith(f"{run_url}/wandb/") for name in objects)
    (log,) = (content for name, content in objects.items() if name.endswith(".wandb"))
    assert b"refiner_loss" in log
    assert log == next(tmp_path.glob("run/wandb/offline-run-*/*.wandb")).read_bytes()
    assert any(name.endswith(".png") for name in objects)


OUTAGE_SCRIPT = """import sys, cpg3d
overrides = {"data.path": sys.argv[2], "run.dir": "run", "train.trackers": ["mlflow", "wandb"]}
cpg3d.fit(sys.argv[1], overrides | {"train.epochs": 100000, "train.validate_every_epochs": 100000})
"""


@pytest.mark.slow
def test_unresponsive_servers_delay_the_exit_by_seconds(data, tmp_path):
    """The run lasts until `wandb.init` is pending in W&B's service process, which the interpreter joins at exit."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}"
        variables = {"MLFLOW_TRACKING_URI": url, "WANDB_BASE_URL": url, "WANDB_MODE": "online"}
        process = start_process(
            [sys.executable, "-c", OUTAGE_SCRIPT, TOY_CONFIG, data], WANDB_API_KEY="a" * 40, **variables
        )
        try:
            wait_until(lambda: read_losses(tmp_path / "run") and list(tmp_path.glob("run/wandb/run-*")), timeout=90)
            time.sleep(3)
            process.terminate()
            output = wait_for_process(process, timeout=25)
        finally:
            process.kill()
    assert "stopped and saved" in output
    assert "Traceback" not in output
