"""Bounding the fraction of a run's time that optional work takes."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

MAX_TIME_FRACTION = 0.02


class RateLimiter:
    """Limits repeated work to MAX_TIME_FRACTION of the elapsed time.

    On a GPU, an epoch of a small dataset is shorter than writing the weights or rendering a preview.
    """

    def __init__(self) -> None:
        self.next_allowed_at = 0.0

    @property
    def is_allowed(self) -> bool:
        return time.monotonic() >= self.next_allowed_at

    @contextmanager
    def measure_work(self) -> Iterator[None]:
        """Time the work in the block, and delay the next in proportion."""
        start = time.monotonic()
        yield
        self.next_allowed_at = start + (time.monotonic() - start) / MAX_TIME_FRACTION
