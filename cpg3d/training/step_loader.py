"""Loading one rank's batches for each training step."""

from collections.abc import Generator
from contextlib import closing
from itertools import islice

import torch

from cpg3d.config.schema import Config
from cpg3d.data.dataset import Batch
from cpg3d.data.loader import BatchLoader
from cpg3d.data.sampler import StepSampler
from cpg3d.errors import UserError
from cpg3d.runtime.distributed import emit_rank_warning


class StepLoader:
    """Groups batches into steps, and limits the corrupt images that the loader replaces to `data.max_corrupt`."""

    def __init__(self, loader: BatchLoader, sampler: StepSampler, config: Config, device: torch.device) -> None:
        self.loader = loader
        self.sampler = sampler
        self.config = config
        self.device = device
        self.corrupt_image_messages: set[str] = set()
        self.last_wait_seconds = 0.0
        """The time spent waiting for the latest step's batches."""

    def iter_steps(self) -> Generator[list[Batch]]:
        """Yield `train.accumulation` batches on the device for each step, without end."""
        with closing(self.loader.load(self.sampler, self.config.data.priors, self.device)) as loaded_batches:
            while True:
                previous_wait_seconds = self.loader.pool.wait_seconds
                batches = []
                for batch, messages in islice(loaded_batches, self.config.train.accumulation):
                    self.report_corrupt_images(messages)
                    batches.append(batch)
                self.last_wait_seconds = self.loader.pool.wait_seconds - previous_wait_seconds
                yield batches

    def report_corrupt_images(self, messages: list[str]) -> None:
        """Warn once about each corrupt image. Raise UserError when their number exceeds `data.max_corrupt`."""
        max_corrupt = self.config.data.max_corrupt
        for message in sorted(set(messages) - self.corrupt_image_messages):
            self.corrupt_image_messages.add(message)
            if len(self.corrupt_image_messages) > max_corrupt:
                verify_command = self.loader.reader.format_command("verify")
                raise UserError(
                    f"{message}, which exceeds data.max_corrupt={max_corrupt}. `{verify_command}` lists all damage"
                )
            emit_rank_warning(f"{message}; the shape's next view replaces it")
