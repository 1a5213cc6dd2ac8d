"""The listening socket and the server process."""

import socket

import uvicorn
from fastapi import FastAPI

from cpg3d.errors import wrap_errors

SHUTDOWN_TIMEOUT_SECONDS = 30


def open_listener(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with wrap_errors(f"cannot listen on {host}:{port}", OverflowError):
        return socket.create_server((host, port), family=family)


def format_server_url(host: str, listener: socket.socket) -> str:
    """Return the page's URL, with the port that `listener` is bound to."""
    port = listener.getsockname()[1]
    if listener.family == socket.AF_INET6:
        host = f"[{host}]"
    return f"http://{host}:{port}/"


def run_server(app: FastAPI, listener: socket.socket) -> None:
    """Serve until SIGTERM or SIGINT, then complete the requests that are in progress."""
    config = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=SHUTDOWN_TIMEOUT_SECONDS)
    uvicorn.Server(config).run([listener])
