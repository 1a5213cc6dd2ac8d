"""Profiler traces of training steps."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from torch import profiler

from cpg3d.runtime.logging import get_logger

logger = get_logger(__name__)

PROFILE_DIRECTORY = "profile"
SKIPPED_STEPS = 10
"""The first steps of a start compile, autotune and fill the loader's queue."""


@contextmanager
def profile_steps(run_directory: Path, step_count: int, remaining_steps: int) -> Iterator[Callable[[], None]]:
    """Yield the function to call after each step. The trace has `step_count` steps, or all of a shorter run."""
    if not step_count:
        yield lambda: None
        return

    def write_trace(session: profiler.profile) -> None:
        output_directory = run_directory / PROFILE_DIRECTORY
        profiler.tensorboard_trace_handler(str(output_directory), "rank0", use_gzip=True)(session)
        logger.info("the profiler trace is in %s/ of the run; ui.perfetto.dev opens it", PROFILE_DIRECTORY)

    skipped_steps = min(SKIPPED_STEPS, max(0, remaining_steps - step_count))
    warmup_steps = min(1, skipped_steps)
    schedule = profiler.schedule(wait=skipped_steps - warmup_steps, warmup=warmup_steps, active=step_count, repeat=1)
    with profiler.profile(schedule=schedule, on_trace_ready=write_trace) as session:
        yield session.step
