"""Worker processes, CPU counts, and process-wide settings of the garbage collector and the allocator."""

import atexit
import ctypes
import gc
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from importlib import import_module

from cpg3d.errors import UserError
from cpg3d.runtime.lifetime import exit_with_parent
from cpg3d.runtime.progress import track_progress

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
"""Signals on which a training run saves a checkpoint and exits."""

STDERR_DESCRIPTOR = 2

MAX_CHUNK_COUNT = 4096
"""Bounds the number of futures that `map_in_processes` creates."""

# Parameter numbers of glibc's mallopt.
M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3
MAX_HEAP_ALLOCATION_BYTES = 2**25
"""The largest mmap threshold that glibc accepts."""
MAX_RETAINED_HEAP_BYTES = 2**30


def get_stop_signals() -> list[signal.Signals]:
    """Return the STOP_SIGNALS to install handlers for: all but SIGHUP if it is ignored, as it is under `nohup`."""
    is_hangup_ignored = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [number for number in STOP_SIGNALS if not (number == signal.SIGHUP and is_hangup_ignored)]


def get_cpu_count() -> int:
    """Return the number of CPUs in this process's affinity mask, which a scheduler may restrict."""
    return len(os.sched_getaffinity(0))


def get_local_world_size(default: int = 1) -> int:
    """Return the number of ranks on this node, or `default` if no launcher set it. It needs no process group."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", default))


def get_rank_cpu_count() -> int:
    """Return the number of CPUs for each rank on this node. It needs no process group."""
    return max(1, get_cpu_count() // get_local_world_size())


def map_in_processes[T, R](
    function: Callable[[T], R], items: Sequence[T], workers: int | None, label: str, min_chunk_size: int = 1
) -> Iterator[R]:
    """Yield `function(item)` for each of `items` in order, with a progress bar titled `label`.

    `workers` defaults to the number of CPUs. Each task holds at least `min_chunk_size` consecutive items.
    """
    worker_count = min(workers or get_cpu_count(), len(items))
    if worker_count <= 1:
        yield from track_progress(map(function, items), len(items), label)
        return
    chunk_size = min_chunk_size + len(items) // MAX_CHUNK_COUNT
    pool = ProcessPoolExecutor(worker_count, multiprocessing.get_context("fork"), initializer=_initialize_worker)
    try:
        yield from track_progress(pool.map(function, items, chunksize=chunk_size), len(items), label)
    except BrokenProcessPool:
        raise UserError("a worker was killed, perhaps for lack of memory; run again with fewer --workers") from None
    finally:
        pool.shutdown(cancel_futures=True)


def _initialize_worker() -> None:
    # A garbage collection writes to every object that the worker has inherited, which would copy the parent's heap.
    gc.freeze()
    exit_with_parent()


def import_and_freeze(module: str) -> None:
    """Import `module` and exempt all current objects from garbage collection, which dominates a short command."""
    # Registered before the import, so that it runs after the exit hooks of the imported libraries.
    atexit.unregister(discard_native_stderr)
    atexit.register(discard_native_stderr)
    gc.disable()
    try:
        import_module(module)
    finally:
        gc.freeze()
        gc.enable()


def discard_native_stderr() -> None:
    """Exit hook: discard what native code writes to descriptor 2 from now on. `sys.stderr` keeps working.

    Frozen objects are never finalized, which nanobind extensions such as triton report as leaks. `gc.unfreeze` also
    prevents that, but the final collection then delays the exit.
    """
    if sys.stderr is None:
        return
    sys.stderr = os.fdopen(os.dup(STDERR_DESCRIPTOR), "w", buffering=1, errors="backslashreplace", closefd=False)
    os.dup2(os.open(os.devnull, os.O_WRONLY), STDERR_DESCRIPTOR)


def tune_allocator() -> None:
    """Make torch use transparent huge pages for large tensors, which saves page faults. Call it before it allocates."""
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def enable_heap_retention() -> None:
    """Make glibc keep freed blocks in the heap for the rest of the process, so that reuse causes no page faults."""
    libc = ctypes.CDLL(None)
    libc.mallopt(M_MMAP_THRESHOLD, MAX_HEAP_ALLOCATION_BYTES)
    libc.mallopt(M_TRIM_THRESHOLD, MAX_RETAINED_HEAP_BYTES)
