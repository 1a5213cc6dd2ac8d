"""Errors that a user can correct, the package's warning category, and how commands report errors."""

import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from cpg3d.escaping import escape_lines

INTERRUPTED_EXIT_STATUS = 130


class UserError(Exception):
    """Invalid input or settings. The message names the file or key, and the cause."""


class CPG3DWarning(UserWarning):
    """The job continues, but its input, settings or result need attention."""


@contextmanager
def wrap_errors(subject: object, *exception_types: type[Exception]) -> Iterator[None]:
    """Convert `OSError` and `exception_types` to a `UserError` whose message starts with `subject`."""
    caught_types: tuple[type[Exception], ...] = (OSError, *exception_types)
    try:
        yield
    except UserError:
        raise
    except caught_types as error:
        cause = getattr(error, "strerror", None) or str(error).strip().split("\n")[0] or type(error).__name__
        raise UserError(f"{subject}: {cause}") from error


@contextmanager
def require_extra(extra: str) -> Iterator[None]:
    """Convert a failed import to a `UserError` with the command that installs the optional dependency `extra`."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise UserError(
            f"{error.name} is not installed; install cpg3d with its extra: pip install '.[{extra}]'"
        ) from error


@contextmanager
def exit_on_error() -> Iterator[None]:
    """Exit with one message and a non-zero status, without a traceback, on a user error or an interrupt."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A file name may be invalid in the terminal's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        yield
    except (UserError, OSError) as error:
        sys.exit(escape_lines(f"error: {error}"))
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED_EXIT_STATUS)
