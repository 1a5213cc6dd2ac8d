"""The `cpg3d` logger and warnings. Callers filter them with the standard `logging` and `warnings` modules."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from cpg3d.errors import CPG3DWarning
from cpg3d.runtime.console import console


class ConsoleHandler(logging.Handler):
    """Writes records to standard output, above any progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        console.print(self.format(record))


def configure_package_logger() -> None:
    """Print progress by default. A level that the caller set before this module's import is kept."""
    package_logger = logging.getLogger("cpg3d")
    if package_logger.level == logging.NOTSET:
        package_logger.setLevel(logging.INFO)
    if not package_logger.handlers:
        package_logger.addHandler(ConsoleHandler())
        package_logger.propagate = False


def get_logger(name: str) -> logging.Logger:
    """Return the logger of the module `name`, a child of the configured `cpg3d` logger."""
    return logging.getLogger(name)


def emit_warning(message: str) -> None:
    """Issue a `CPG3DWarning`, attributed to the caller's line."""
    warnings.warn(message, CPG3DWarning, stacklevel=2)


@contextmanager
def print_warnings() -> Iterator[None]:
    """Print each `CPG3DWarning` as one line on standard output, as a command does. Other warnings are unchanged."""
    show_other_warning = warnings.showwarning

    def show_warning(message: Warning | str, category: type[Warning], *args: Any, **kwargs: Any) -> None:
        if issubclass(category, CPG3DWarning):
            console.print(f"warning: {message}")
        else:
            show_other_warning(message, category, *args, **kwargs)

    with warnings.catch_warnings(action="always", category=CPG3DWarning):
        warnings.showwarning = show_warning
        yield


configure_package_logger()
