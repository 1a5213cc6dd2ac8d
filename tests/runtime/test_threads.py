"""Concurrent inference batches."""

import threading
from contextlib import closing
from itertools import count

import pytest
import torch

from cpg3d.runtime.threads import map_inference_batches


@pytest.fixture
def four_threads():
    thread_count = torch.get_num_threads()
    torch.set_num_threads(4)
    yield
    torch.set_num_threads(thread_count)


def test_batches_run_concurrently_in_order_with_a_share_of_the_threads(four_threads):
    barrier = threading.Barrier(2, timeout=30)

    def process_batch(batch):
        barrier.wait()
        return batch, torch.get_num_threads()

    assert list(map_inference_batches(process_batch, "ab", batch_count=2)) == [("a", 2), ("b", 2)]
    assert torch.get_num_threads() == 4


def test_few_batches_are_read_ahead_and_closing_restores_the_threads(four_threads):
    batches = count()
    with closing(map_inference_batches(str, batches, batch_count=1000)) as results:
        assert next(results) == "0"
    assert next(batches) <= 5
    assert torch.get_num_threads() == 4
