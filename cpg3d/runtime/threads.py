"""Overlapping one stage of a loop with the others, in bounded memory."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from threadpoolctl import threadpool_limits

from cpg3d.runtime.devices import disable_tf32

MAX_INFERENCE_WORKERS = 4
"""More threads would mostly wait for the interpreter lock."""


def map_in_threads[T, R](
    function: Callable[[T], R], items: Iterable[T], buffer_size: int, worker_count: int = 1
) -> Generator[R]:
    """Yield `function(item)` for each of `items` in order. The worker threads run up to `buffer_size` items ahead.

    `items` is iterated in the caller's thread. `Executor.map` would consume it all first, before Python 3.14.
    """
    executor = ThreadPoolExecutor(worker_count)
    futures: deque[Future[R]] = deque()
    try:
        for item in items:
            futures.append(executor.submit(function, item))
            if len(futures) > buffer_size or futures[0].done():
                yield futures.popleft().result()
        while futures:
            yield futures.popleft().result()
    finally:
        executor.shutdown(cancel_futures=True)


def map_inference_batches[T, R](function: Callable[[T], R], batches: Iterable[T], batch_count: int) -> Generator[R]:
    """Run `map_in_threads` with torch's threads divided among several workers, until the generator is closed.

    Concurrent batches keep all cores busy, which the small operators of one batch do not.
    """
    thread_count = torch.get_num_threads()
    worker_count = max(1, min(MAX_INFERENCE_WORKERS, thread_count, batch_count))
    torch.set_num_threads(thread_count // worker_count)
    try:
        # NumPy's idle threads would compete with torch's. The TF32 flags are global, so no worker may restore them.
        with threadpool_limits(1, "blas"), disable_tf32():
            yield from map_in_threads(function, batches, worker_count, worker_count)
    finally:
        torch.set_num_threads(thread_count)
