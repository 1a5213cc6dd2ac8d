"""Median timings after a warm-up, and a way to run each measurement in a new process."""

import multiprocessing
import statistics
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, NamedTuple

import torch

from cpg3d.errors import UserError
from cpg3d.runtime.devices import DTYPES, get_default_device, measure_seconds

CALLS_PER_REPEAT = {"cpu": 1, "cuda": 10}
"""A GPU is timed over several calls, so that the host queues work ahead of it, as in training."""
MATMUL_SIZES = {"cpu": 2048, "cuda": 8192}


class Timer(NamedTuple):
    seconds: float
    """The minimum total duration of a measurement."""
    repeats: int
    """The minimum number of timings."""

    def measure_median(self, function: Callable[[], object]) -> float:
        """Return the median seconds per call of `function`, after one warm-up repeat."""
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        call_count = CALLS_PER_REPEAT[device.type]
        measure_seconds(function, call_count, device)
        durations: list[float] = []
        while len(durations) < self.repeats or sum(durations) * call_count < self.seconds:
            durations.append(measure_seconds(function, call_count, device))
        return statistics.median(durations)


def measure_matmul_flops(precision: str, timer: Timer) -> float:
    """Return the FLOP/s of a large square matrix product."""
    device = get_default_device()
    size = MATMUL_SIZES[device.type]
    left, right = torch.randn(2, size, size, device=device).to(DTYPES[precision])
    return 2 * size**3 / timer.measure_median(lambda: left @ right)


def run_isolated[T](function: Callable[..., T], *arguments: Any) -> T:
    """Call `function` in a new process, which has its own peak memory, allocator settings and caches."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["timm", "torch._dynamo"])
    try:
        with ProcessPoolExecutor(1, context) as pool:
            return pool.submit(function, *arguments).result()
    except (BrokenProcessPool, torch.OutOfMemoryError):
        raise UserError("a measurement ran out of memory, or was killed; choose smaller --presets") from None
