"""Lets a run finish its last checkpoint under the single-process launcher of `accelerate launch`.

On SIGINT or SIGTERM that launcher sends SIGKILL to all its descendants after 5 s, and has no setting for that
timeout. So the trainer runs outside the launcher's process tree:

    launcher -> proxy  <-socket->  supervisor -> trainer

The proxy is the process that the launcher started. It exits with the trainer's exit status, which the supervisor
sends. When the proxy shuts down its end of the socket, or dies, the supervisor sends SIGTERM to the trainer. All four
share a process group and standard streams, so job control and signals to the group reach the trainer directly.
"""

import json
import os
import select
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from types import FrameType

import psutil

from cpg3d.runtime.logging import get_logger
from cpg3d.runtime.processes import get_stop_signals

logger = get_logger(__name__)

LAUNCHER_VARIABLE = "ACCELERATE_MIXED_PRECISION"
"""Every launcher of accelerate sets it for its child."""
SUPERVISED_VARIABLE = "CPG3D_SUPERVISED"
"""Set for the trainer, which runs the same command as the proxy."""
POLL_SECONDS = 0.1
NOTICE_SECONDS = 4
"""If the trainer takes longer to stop, the launcher may exit first, so the supervisor logs a notice."""
SHUTDOWN_TIMEOUT_SECONDS = 600
"""A trainer that has not exited this long after SIGTERM is killed."""

SUPERVISOR_SCRIPT = """import sys
sys.path.insert(0, sys.argv[1])
from cpg3d.training.supervisor import run_supervisor
run_supervisor(int(sys.argv[2]))
"""


def detach_from_launcher() -> None:
    """Under the single-process launcher, run this command again under a supervisor and exit with its status.

    Otherwise return. The multi-process launchers have a shutdown timeout, TORCH_ELASTIC_SHUTDOWN_TIMEOUT.
    """
    if os.environ.pop(SUPERVISED_VARIABLE, None) or LAUNCHER_VARIABLE not in os.environ or "LOCAL_RANK" in os.environ:
        return
    launcher_pid = os.getppid()
    try:
        launcher_environment = psutil.Process(launcher_pid).environ()
    except psutil.Error:
        return
    if LAUNCHER_VARIABLE in launcher_environment:
        # The variable is inherited, so the parent is not a launcher.
        return
    connection = start_supervisor(launcher_environment)
    sys.exit(wait_for_exit_status(connection, launcher_pid))


def start_supervisor(launcher_environment: dict[str, str]) -> socket.socket:
    """Start the supervisor, send it this process's command and environment, and return the connection to it.

    It gets `launcher_environment`, because `DistributedContext` finds what the launcher has set by comparing the
    trainer's environment with its parent's.
    """
    connection, supervisor_connection = socket.socketpair()
    package_parent = Path(__file__).resolve().parents[2]
    with supervisor_connection:
        descriptor = supervisor_connection.fileno()
        command = [sys.executable, "-P", "-c", SUPERVISOR_SCRIPT, str(package_parent), str(descriptor)]
        subprocess.run(command, env=launcher_environment, pass_fds=[descriptor], check=True)
    request = {
        "command": [sys.executable, *sys.orig_argv[1:]],
        "environment": os.environ | {SUPERVISED_VARIABLE: "1"},
    }
    connection.sendall(json.dumps(request).encode() + b"\n")
    return connection


def wait_for_exit_status(connection: socket.socket, launcher_pid: int) -> int | str:
    """Return the argument for `sys.exit`. A stop signal, or the launcher's exit, makes the trainer stop."""

    def request_stop(number: int = 0, frame: FrameType | None = None) -> None:
        with suppress(OSError):
            connection.shutdown(socket.SHUT_WR)

    for number in get_stop_signals():
        signal.signal(number, request_stop)
    while not is_readable(connection):
        if os.getppid() != launcher_pid:
            request_stop()
    reply = connection.recv(16)
    if not reply:
        return "error: the supervisor of the training process was killed"
    return_code = int(reply)
    if return_code < 0:
        return f"error: the training process was killed by signal {-return_code} ({signal.strsignal(-return_code)})"
    return return_code


def run_supervisor(descriptor: int) -> None:
    """Leave the launcher's process tree, run the command that arrives on socket `descriptor`, and send its status."""
    for number in get_stop_signals():
        # Not SIG_IGN, which the trainer would inherit.
        signal.signal(number, lambda *_: None)
    if os.fork():
        os._exit(0)
    with socket.socket(fileno=descriptor) as connection, connection.makefile("rb") as reader:
        line = reader.readline()
        if not line.endswith(b"\n"):
            return
        request = json.loads(line)
        trainer = subprocess.Popen(request["command"], env=request["environment"])
        while trainer.poll() is None:
            if is_readable(connection):
                stop_trainer(trainer)
        with suppress(OSError):
            connection.sendall(str(trainer.returncode).encode())


def is_readable(connection: socket.socket) -> bool:
    """Wait up to POLL_SECONDS for data or end of file."""
    readable, _, _ = select.select([connection], [], [], POLL_SECONDS)
    return bool(readable)


def stop_trainer(trainer: subprocess.Popen[bytes]) -> None:
    """Send SIGTERM and wait for the exit, up to SHUTDOWN_TIMEOUT_SECONDS."""
    trainer.terminate()
    with suppress(subprocess.TimeoutExpired):
        trainer.wait(NOTICE_SECONDS)
        return
    logger.info("process %d has not exited yet; it finishes its checkpoint even if accelerate exits", trainer.pid)
    with suppress(subprocess.TimeoutExpired):
        trainer.wait(SHUTDOWN_TIMEOUT_SECONDS - NOTICE_SECONDS)
    trainer.kill()
    trainer.wait()
