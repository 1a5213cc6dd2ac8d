"""Reading ahead in forked worker processes.

torch's DataLoader passes tensors through /dev/shm, and hangs when that is small, as it is in a container by default.
These workers write to anonymous shared memory, which no mount limits.
"""

import atexit
import mmap
import multiprocessing
import pickle
import signal
import time
import traceback
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing, suppress
from itertools import cycle, islice
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from torch.utils.data import default_convert

from cpg3d.errors import UserError
from cpg3d.runtime.processes import STOP_SIGNALS, get_rank_cpu_count

READ_AHEAD = 16
"""Results in flight for each iterator. It exceeds the steps between two logs, which the host enqueues in one burst."""
SLOT_BYTES = 2**25
"""Address space for one result; only the pages that are written take memory. A larger result uses the pipe."""
ARRAY_ALIGNMENT = 64
MAX_DEFAULT_WORKERS = 8


class Reply(NamedTuple):
    slot_index: int
    pickled_result: bytes
    array_ranges: list[slice]
    """Where the result's arrays are in the slot."""


class WorkerPool[K]:
    """Workers that are forked once, here, and share the parent's memory. With no workers, the caller reads."""

    def __init__(self, read: Callable[[K], Any], worker_count: int, iterator_count: int = 1) -> None:
        """`iterator_count` is the number of `load_results` iterators that can be unfinished at once."""
        self.read = read
        self.wait_seconds = 0.0
        """The total time for which the iterators have waited for a result."""
        self.read_ahead = max(READ_AHEAD, 2 * worker_count) if worker_count else 0
        self.slots = [memoryview(mmap.mmap(-1, SLOT_BYTES)) for _ in range(iterator_count * self.read_ahead)]
        self.free_slot_indices = list(range(len(self.slots)))
        self.replies: dict[int, Reply] = {}
        self.connections: list[Connection] = []
        self.processes = []
        # Another start method would pickle `read`, copy the dataset for each worker, and import the user's script.
        context = multiprocessing.get_context("fork")
        for _ in range(worker_count):
            parent_end, worker_end = context.Pipe()
            self.connections.append(parent_end)
            process = context.Process(target=self.serve_requests, args=(worker_end,), daemon=True)
            process.start()
            worker_end.close()
            self.processes.append(process)
        atexit.register(self.close)

    def load_results(self, keys: Iterable[K], device: torch.device) -> Generator[Any]:
        """Yield `read(key)` for each key in order, with its arrays as tensors on `device`."""
        copy_stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        with closing(self.read_results(keys)) as results:
            start = time.perf_counter()
            for result in results:
                self.wait_seconds += time.perf_counter() - start
                yield tree_map_only(
                    Tensor, lambda tensor: copy_to_device(tensor, device, copy_stream), default_convert(result)
                )
                start = time.perf_counter()

    def read_results(self, keys: Iterable[K]) -> Generator[Any]:
        """A result's arrays are views of a slot, and are valid until the next result is requested."""
        if not self.connections:
            yield from map(self.read, keys)
            return
        requests = zip(keys, cycle(self.connections))
        pending: deque[tuple[int, Connection]] = deque()
        try:
            while True:
                for key, connection in islice(requests, self.read_ahead - len(pending)):
                    slot_index = self.free_slot_indices.pop()
                    pending.append((slot_index, connection))
                    connection.send((slot_index, key))
                if not pending:
                    return
                slot_index, connection = pending.popleft()
                result = self.receive_result(slot_index, connection)
                if isinstance(result, Exception):
                    raise result
                yield result
                self.free_slot_indices.append(slot_index)
        except (EOFError, ConnectionError):
            raise UserError("a loader worker died, perhaps for lack of memory; lower data.workers") from None

    def receive_result(self, slot_index: int, connection: Connection) -> Any:
        """Replies for another iterator may come first, and are kept for it."""
        while slot_index not in self.replies:
            reply = connection.recv()
            self.replies[reply.slot_index] = reply
        reply = self.replies.pop(slot_index)
        buffers = [self.slots[slot_index][array_range] for array_range in reply.array_ranges]
        return pickle.loads(reply.pickled_result, buffers=buffers)

    def serve_requests(self, connection: Connection) -> None:
        """The worker's loop. It ends when the parent does."""
        # Ctrl-C and schedulers signal every process of a job, and a worker's death would break the last save.
        for signal_number in STOP_SIGNALS:
            signal.signal(signal_number, signal.SIG_IGN)
        for parent_end in self.connections:
            parent_end.close()
        torch.set_num_threads(1)
        with suppress(EOFError, ConnectionError):
            while True:
                slot_index, key = connection.recv()
                connection.send(write_result(self.read_or_catch(key), self.slots[slot_index], slot_index))

    def read_or_catch(self, key: K) -> Any:
        """Return the result with arrays in place of tensors, or the exception for the parent to raise."""
        try:
            return tree_map_only(Tensor, Tensor.numpy, self.read(key))
        except UserError as error:
            return error
        except OSError as error:
            return UserError(str(error))
        except Exception:
            return RuntimeError(f"a loader worker failed:\n{traceback.format_exc()}")

    def close(self) -> None:
        atexit.unregister(self.close)
        for process, connection in zip(self.processes, self.connections, strict=True):
            process.kill()
            process.join()
            connection.close()


def write_result(result: Any, slot: memoryview, slot_index: int) -> Reply:
    """Pickle `result`, with the arrays that fit written to `slot` as out-of-band buffers."""
    array_ranges: list[slice] = []

    def write_buffer(buffer: pickle.PickleBuffer) -> bool:
        """Return True for a buffer that stays in the pickle."""
        content = buffer.raw()
        start = array_ranges[-1].stop if array_ranges else 0
        start += -start % ARRAY_ALIGNMENT
        if start + len(content) > len(slot):
            return True
        array_ranges.append(slice(start, start + len(content)))
        slot[array_ranges[-1]] = content
        return False

    return Reply(slot_index, pickle.dumps(result, protocol=5, buffer_callback=write_buffer), array_ranges)


def copy_to_device(tensor: Tensor, device: torch.device, copy_stream: torch.cuda.Stream | None) -> Tensor:
    """Return a complete copy on `device`. On `copy_stream`, it does not wait for the steps that are queued."""
    if copy_stream is None:
        return tensor.to(device, copy=True)
    with torch.cuda.stream(copy_stream):
        copy = tensor.to(device)
    copy.record_stream(torch.cuda.current_stream(device))
    return copy


def load_batches[K](read: Callable[[K], Any], keys: Sequence[K], device: torch.device) -> Generator[Any]:
    """Yield `read(key)` for each key, with its arrays as CPU tensors. Workers read ahead if `device` is a GPU."""
    with closing(WorkerPool(read, min(len(keys), get_default_worker_count(device)))) as pool:
        yield from pool.load_results(keys, torch.device("cpu"))


def get_default_worker_count(device: torch.device) -> int:
    """On a CPU, workers would only take cores from the model."""
    if device.type != "cuda":
        return 0
    return min(max(get_rank_cpu_count() - 1, 1), MAX_DEFAULT_WORKERS)
