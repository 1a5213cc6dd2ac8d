"""Progress of long loops: a live bar on a terminal, and periodic lines in a log."""

import sys
import time
from collections.abc import Generator, Iterable
from datetime import timedelta

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from cpg3d.runtime.console import console
from cpg3d.runtime.logging import get_logger

LOG_INTERVAL_SECONDS = 30
RATE_WINDOW_SECONDS = 120
"""The time left follows from the rate in this window. There is no estimate if one item takes longer."""

logger = get_logger(__name__)


def create_progress_bar() -> Progress:
    """Return a progress bar that is disabled unless standard output is a terminal."""
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        console=console,
        disable=not console.is_interactive,
        transient=True,
        speed_estimate_period=RATE_WINDOW_SECONDS,
        # Errors that the user redirects to a file must not be printed above the bar instead.
        redirect_stderr=sys.stderr.isatty(),
    )


def track_progress[T](items: Iterable[T], total: int, label: str) -> Generator[T]:
    """Yield `items`, and report how many of `total` are complete, and the time left at the recent rate."""
    start_time = time.monotonic()
    last_log_time = start_time
    with create_progress_bar() as bar:
        task = bar.add_task(label, total=total)
        for completed_count, item in enumerate(items, 1):
            yield item
            bar.advance(task)
            if bar.disable and time.monotonic() - last_log_time > LOG_INTERVAL_SECONDS:
                last_log_time = time.monotonic()
                remaining_seconds = bar.tasks[0].time_remaining
                estimate = f", {timedelta(seconds=remaining_seconds)} left" if remaining_seconds else ""
                logger.info("%s: %d/%d%s", label, completed_count, total, estimate)
    logger.info("%s: done in %.1f s", label, time.monotonic() - start_time)
