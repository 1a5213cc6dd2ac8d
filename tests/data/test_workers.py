"""The worker processes that read ahead."""

import multiprocessing
import os
import signal
import sys
from contextlib import closing
from itertools import count

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import load_toy_config, start_process, wait_for_process, wait_until

from cpg3d.data import workers
from cpg3d.data.loader import BatchLoader
from cpg3d.data.sampler import SamplerState
from cpg3d.data.workers import WorkerPool
from cpg3d.errors import UserError
from cpg3d.runtime.processes import STOP_SIGNALS
from cpg3d.storage.reader import DatasetReader

CPU = torch.device("cpu")


def test_workers_do_not_change_the_batches(data):
    keys = [SamplerState(0, 0), SamplerState(0, 29), np.arange(5), SamplerState(1, 0)]
    results = []
    for worker_count in (0, 2):
        with closing(
            BatchLoader(DatasetReader(data), load_toy_config(data, f"data.workers={worker_count}"), CPU)
        ) as loader:
            results.append([batch for batch, _ in loader.load(keys, None, CPU)])
    torch.testing.assert_close(*results, rtol=0, atol=0)


@settings(max_examples=10)
@given(run_lengths=st.lists(st.integers(0, 40), max_size=6), worker_count=st.integers(1, 3))
def test_interleaved_iterators_keep_their_order_and_their_results(run_lengths, worker_count):
    with closing(WorkerPool(lambda key: np.full(100, key), worker_count, iterator_count=2)) as pool:
        outer_iterator = pool.load_results(count(), CPU)
        outer_results = []
        for length in run_lengths:
            outer_results += [next(outer_iterator) for _ in range(length)]
            assert [result.unique().item() for result in pool.load_results(range(0, -length, -1), CPU)] == [
                *range(0, -length, -1)
            ]
    assert [result.unique().item() for result in outer_results] == [*range(sum(run_lengths))]


def test_a_result_larger_than_its_slot_is_received_intact(monkeypatch):
    monkeypatch.setattr(workers, "SLOT_BYTES", 4096)
    sizes = [10, 300_000, 500]
    with closing(WorkerPool(lambda key: [np.arange(size) + key for size in sizes], 2)) as pool:
        for key, result in enumerate(pool.load_results(range(20), CPU)):
            torch.testing.assert_close(result, [torch.arange(size) + key for size in sizes])


def test_workers_are_forked_whatever_the_default_and_ignore_stop_signals():
    default_method = multiprocessing.get_start_method()
    multiprocessing.set_start_method("forkserver", force=True)
    try:
        pool = WorkerPool(lambda _: os.getpid(), 1)
    finally:
        multiprocessing.set_start_method(default_method, force=True)
    with closing(pool):
        results = pool.load_results(count(), CPU)
        worker_pid = next(results)
        for signal_number in STOP_SIGNALS:
            os.kill(worker_pid, signal_number)
        assert [next(results) for _ in range(40)] == [worker_pid] * 40
    assert not psutil.pid_exists(worker_pid)


def test_a_dead_worker_and_a_failed_read_are_errors():
    with closing(WorkerPool(lambda key: 1 / key if key < 2 else os._exit(1), 1, iterator_count=2)) as pool:
        with pytest.raises(RuntimeError, match="ZeroDivisionError"):
            list(pool.load_results([0], CPU))
        with pytest.raises(UserError, match="a loader worker died"):
            list(pool.load_results([1, 2], CPU))


def test_workers_end_when_their_parent_is_killed():
    script = (
        "import time; from cpg3d.data.workers import WorkerPool; WorkerPool(abs, 2); print(flush=True); time.sleep(60)"
    )
    parent = start_process([sys.executable, "-c", script])
    parent.stdout.readline()
    children = psutil.Process(parent.pid).children()
    assert len(children) == 2
    parent.send_signal(signal.SIGKILL)
    wait_for_process(parent, expect_success=False, timeout=20)
    wait_until(lambda: all(not child.is_running() or child.status() == psutil.STATUS_ZOMBIE for child in children))
