"""Requests to save a checkpoint and exit before the run's last step."""

import os
import time
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple

from cpg3d.runtime.distributed import DistributedContext
from cpg3d.runtime.signals import handle_stop_signals

STOP_FILE_VARIABLE = "CPG3D_STOP_FILE"
"""Names a file whose existence requests a stop. Unlike a signal, it can be created before Python has started."""
POLL_INTERVAL_SECONDS = 1
MAX_POLL_INTERVAL_STEPS = 100


class RankVotes(NamedTuple):
    """Each field is True if it is True on any rank."""

    should_stop: bool
    is_save_overdue: bool


class StopRequest:
    """Detects a stop signal, the stop file or the launcher's exit, and makes all ranks stop at the same step."""

    def __init__(self, context: DistributedContext) -> None:
        self.context = context
        self.signal_number = 0
        """The latest stop signal that this rank received, or 0."""
        self.is_confirmed = False
        """Whether a poll has told all ranks to stop."""
        self.stop_file: Path | None = None
        if context.is_main_process and STOP_FILE_VARIABLE in os.environ:
            self.stop_file = Path(os.environ[STOP_FILE_VARIABLE])
        self.polled_at = time.monotonic()
        self.poll_interval_steps = 1
        self.steps_since_poll = 0

    def handle_signals(self) -> AbstractContextManager[None]:
        """Record a stop signal in `signal_number`, instead of running its default action."""

        def record_signal(number: int) -> None:
            self.signal_number = number

        return handle_stop_signals(record_signal)

    def poll_ranks(self, is_save_overdue: bool) -> RankVotes:
        """Combine the ranks' stop requests and `is_save_overdue`. Every rank must call this once after each step.

        The all-reduce synchronizes the host with its GPU, so several ranks run it only about once per
        POLL_INTERVAL_SECONDS. Each all-reduce determines the step of the next, so that all ranks enter it together.
        """
        world_size = self.context.world_size
        self.steps_since_poll += 1
        if world_size > 1 and self.steps_since_poll < self.poll_interval_steps:
            return RankVotes(should_stop=False, is_save_overdue=False)
        now = time.monotonic()
        stop_count, overdue_count, mean_elapsed_seconds = self.context.reduce_sum(
            [self.is_stop_requested(), is_save_overdue, (now - self.polled_at) / world_size]
        )
        target_steps = int(self.poll_interval_steps * POLL_INTERVAL_SECONDS / max(mean_elapsed_seconds, 1e-6))
        self.poll_interval_steps = max(1, min(target_steps, 2 * self.poll_interval_steps, MAX_POLL_INTERVAL_STEPS))
        self.polled_at = now
        self.steps_since_poll = 0
        self.is_confirmed = stop_count > 0
        return RankVotes(should_stop=self.is_confirmed, is_save_overdue=overdue_count > 0)

    def is_stop_requested(self) -> bool:
        """Return whether this rank requests a stop. An orphan does, since it would train on and hold the run's lock."""
        is_orphaned = self.context.launcher_pid not in (None, os.getppid())
        has_stop_file = self.stop_file is not None and self.stop_file.exists()
        return self.signal_number != 0 or is_orphaned or has_stop_file

    def remove_stop_file(self) -> None:
        """Tell the script that created the stop file that the run is complete and needs no requeue."""
        if self.stop_file:
            self.stop_file.unlink(missing_ok=True)
