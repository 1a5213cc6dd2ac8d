"""Standard output, and tables printed to it."""

import errno
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any, NamedTuple, cast

import rich.box
import rich.table
from rich.console import Console
from rich.text import Text

from cpg3d.escaping import escape_lines


def get_stdout() -> IO[str]:
    """Return `sys.stdout`, without the proxy that rich installs while a progress bar is shown."""
    return getattr(sys.stdout, "rich_proxied_file", sys.stdout)


@contextmanager
def suppress_closed_stdout() -> Iterator[None]:
    """If a write fails because the terminal (EIO) or the pipe's reader (EPIPE) is gone, discard all further output."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.EIO, errno.EPIPE):
            raise
        # Replacing the descriptor also lets the flush at interpreter exit succeed.
        null_descriptor = os.open(os.devnull, os.O_WRONLY)
        os.dup2(null_descriptor, get_stdout().fileno())
        os.close(null_descriptor)


class ConsoleStream:
    """The current standard output. A job that loses it continues, so that it can still write its files."""

    def write(self, text: str) -> int:
        with suppress_closed_stdout():
            get_stdout().write(text)
        return len(text)

    def flush(self) -> None:
        with suppress_closed_stdout():
            get_stdout().flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(get_stdout(), name)


class EscapingConsole(Console):
    """Escapes the control characters of every printed string and table cell, which a terminal would execute."""

    def render_str(self, text: str, **options: Any) -> Text:
        return super().render_str(escape_lines(text), **options)


# Markup is disabled, so that paths and class names are printed verbatim.
console = EscapingConsole(
    file=cast(IO[str], ConsoleStream()),
    markup=False,
    emoji=False,
    highlight=False,
    soft_wrap=True,
    width=None if sys.stdout.isatty() else 200,
)


class Table(NamedTuple):
    header: list[str]
    rows: list[list[str]]

    def print_rows(self) -> None:
        table = rich.table.Table(box=rich.box.SIMPLE_HEAD, show_edge=False)
        for column, title in enumerate(self.header):
            table.add_column(title, justify="right" if column else "left", overflow="fold")
        for row in self.rows:
            table.add_row(*row)
        console.print(table, "")
