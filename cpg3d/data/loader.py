"""A run's training and validation batches, from one set of workers."""

from collections.abc import Generator, Iterable

import numpy as np
import torch

from cpg3d.config.schema import PRIOR_RESOLUTION, Config
from cpg3d.data.dataset import Batch, TrainBatches
from cpg3d.data.sampler import SamplerState
from cpg3d.data.workers import WorkerPool, get_default_worker_count
from cpg3d.storage.reader import DatasetReader

type BatchKey = SamplerState | np.ndarray
"""The start of a training batch, or the view indices of a validation batch."""


class BatchLoader:
    """Create it before the process group: forking after NCCL has started can deadlock.

    The set of priors comes from the run's checkpoint, which needs that group, so each request names the set.
    """

    def __init__(self, reader: DatasetReader, config: Config, device: torch.device) -> None:
        self.reader = reader
        self.config = config
        self.batches_by_prior_set: dict[str | None, TrainBatches] = {}
        # The workers share what is loaded before the fork.
        reader.get_grid_reader(PRIOR_RESOLUTION).prepare_random_access()
        worker_count = get_default_worker_count(device) if config.data.workers is None else config.data.workers
        self.pool = WorkerPool(self.read_batch, worker_count, iterator_count=2)

    def get_batches(self, prior_set: str | None) -> TrainBatches:
        """`prior_set` is a value of `data.priors`."""
        if prior_set not in self.batches_by_prior_set:
            data = self.config.data.model_copy(update={"priors": prior_set})
            config = self.config.model_copy(update={"data": data})
            self.batches_by_prior_set[prior_set] = TrainBatches(self.reader, config)
        return self.batches_by_prior_set[prior_set]

    def read_batch(self, request: tuple[str | None, BatchKey]) -> tuple[Batch, list[str]]:
        prior_set, key = request
        batches = self.get_batches(prior_set)
        if isinstance(key, SamplerState):
            return batches[key]
        return batches.dataset.read(key), []

    def load(
        self, keys: Iterable[BatchKey], prior_set: str | None, device: torch.device
    ) -> Generator[tuple[Batch, list[str]]]:
        """Yield each batch on `device`, with a message for each corrupt image that it replaced."""
        return self.pool.load_results(((prior_set, key) for key in keys), device)

    def close(self) -> None:
        self.pool.close()
