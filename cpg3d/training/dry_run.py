"""`cpg3d train --dry-run`: estimates a run's time, memory and disk usage from a few real steps."""

import math
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from cpg3d.bundle.format import BUNDLE_DIRECTORY, WEIGHTS_FILE
from cpg3d.config.paths import Url
from cpg3d.config.schema import Config
from cpg3d.data.dataset import Batch
from cpg3d.retrieval.feature_cache import compute_image_keys
from cpg3d.runtime.devices import measure_seconds
from cpg3d.runtime.logging import get_logger
from cpg3d.training.checkpoints import list_checkpoints
from cpg3d.training.engine import MOMENTS
from cpg3d.training.metric_logger import METRICS_FILE, get_peak_memory_bytes
from cpg3d.training.resume import CONFIG_FILE
from cpg3d.training.run_directory import RunDirectory
from cpg3d.training.trainer import Trainer, start_job

logger = get_logger(__name__)

IMAGES_PER_VIEW = 2
"""A view and its mirror image."""
TIMED_STEPS = {"cpu": 3, "cuda": 100}
"""On a GPU they outnumber the batches that the loader has prefetched, so that its throughput is included."""


@dataclass
class RunEstimate:
    startup_seconds: float
    step_count: int
    step_seconds: float
    validation_count: int
    validation_seconds: float
    memory_bytes: int
    disk_bytes: int

    @property
    def total_seconds(self) -> float:
        training_seconds = self.step_count * self.step_seconds
        return self.startup_seconds + training_seconds + self.validation_count * self.validation_seconds


def print_run_estimate(config: Config) -> None:
    """Log the estimate for the run's remaining steps, without writing to `run.dir`. Every rank must call this."""
    started_at = time.perf_counter()
    with (
        start_job(config) as (loader, context),
        link_run_directory(config.run.dir) as run_directory,
        RunDirectory.open(run_directory, context) as run,
    ):
        trainer = Trainer(config, loader, run, parts=None, losses={})
        trainer.log_summary()
        if trainer.progress.is_complete:
            logger.info("dry run: the run is complete")
            return
        estimate = estimate_run(trainer, started_at)
        samples_per_second = trainer.sampler.global_batch_size / estimate.step_seconds
        logger.info(
            f"dry run: nothing was written to {config.run.dir}\n"
            f"expected time {timedelta(seconds=round(estimate.total_seconds))}: "
            f"{estimate.startup_seconds:.0f} s to start, "
            f"{estimate.step_count} steps at {samples_per_second:,.1f} samples/s, "
            f"and {estimate.validation_count} validations of {estimate.validation_seconds:.2f} s\n"
            f"peak memory {estimate.memory_bytes / 1e9:.2f} GB for each rank, on the {context.device.type} device\n"
            f"disk {estimate.disk_bytes / 1e6:,.1f} MB for the checkpoints and the bundle"
        )


@contextmanager
def link_run_directory(run_directory: Path) -> Iterator[Path]:
    """Yield a temporary directory of links to the run's files, so that no lock or rename affects the run.

    A run in an object store is downloaded to a temporary directory anyway.
    """
    if isinstance(run_directory, Url):
        yield run_directory
        return
    paths = [
        run_directory / CONFIG_FILE,
        run_directory / METRICS_FILE,
        run_directory / BUNDLE_DIRECTORY / WEIGHTS_FILE,
        *list_checkpoints(run_directory),
    ]
    with TemporaryDirectory() as temporary_directory:
        for path in filter(Path.exists, paths):
            link = Path(temporary_directory, path.relative_to(run_directory))
            link.parent.mkdir(exist_ok=True)
            link.symlink_to(path.resolve())
        yield Path(temporary_directory)


class CacheEstimate(NamedTuple):
    """The effect of the part of the feature cache that is in memory, which is empty during the timed steps."""

    fill_seconds: float = 0
    saved_step_seconds: float = 0
    memory_bytes: int = 0


def estimate_run(trainer: Trainer, started_at: float) -> RunEstimate:
    """Time a few steps and one validation batch. `started_at` is the job's start, from `time.perf_counter`."""
    device = trainer.context.device
    # These depend on the trainer's position, which the timed steps advance.
    step_count = trainer.progress.remaining_steps
    validation_count = trainer.validator.estimate_validation_count(trainer.progress)

    with closing(trainer.step_loader.iter_steps()) as steps:
        first_batches = next(steps)
        cache_estimate = estimate_feature_cache(trainer, first_batches[0])
        trainer.train_step(first_batches)
        startup_seconds = time.perf_counter() - started_at
        step_seconds = measure_seconds(lambda: trainer.train_step(next(steps)), TIMED_STEPS[device.type], device)
    validation_seconds = estimate_validation_seconds(trainer)
    memory_bytes = get_peak_memory_bytes(device)

    return RunEstimate(
        startup_seconds=startup_seconds + cache_estimate.fill_seconds,
        step_count=step_count,
        step_seconds=step_seconds - cache_estimate.saved_step_seconds,
        validation_count=validation_count,
        validation_seconds=validation_seconds,
        memory_bytes=memory_bytes + cache_estimate.memory_bytes,
        disk_bytes=estimate_disk_bytes(trainer),
    )


def estimate_validation_seconds(trainer: Trainer) -> float:
    """Return the time of one validation, extrapolated from one batch after a warm-up."""
    validator = trainer.validator
    batch_size = trainer.config.train.batch_size
    views = validator.rank_views[:batch_size]
    validator.compute_ious(views)
    batch_seconds = measure_seconds(lambda: validator.compute_ious(views), 1, trainer.context.device)
    return batch_seconds * math.ceil(len(validator.rank_views) / batch_size)


def estimate_feature_cache(trainer: Trainer, batch: Batch) -> CacheEstimate:
    """Extrapolate from the fraction of `batch` whose features the dataset does not store."""
    cache = trainer.engine.objective.feature_cache
    if not cache:
        return CacheEstimate()
    keys = compute_image_keys(batch.images, batch.mirrored)
    missing_fraction = sum(key not in cache.store for key in keys) / len(keys)
    samples_per_step = trainer.config.train.batch_size * trainer.config.train.accumulation
    image_count = IMAGES_PER_VIEW * len(trainer.reader.get_split_views("train"))
    is_reused = trainer.progress.remaining_steps * samples_per_step > image_count
    kept_count = int(min(missing_fraction * image_count, cache.store.free_bytes / cache.row_bytes))
    if not (kept_count and is_reused):
        return CacheEstimate()
    batch_seconds = measure_seconds(lambda: cache.compute_rows(batch.images, batch.mirrored), 1, cache.device)
    image_seconds = batch_seconds / len(keys)
    return CacheEstimate(
        fill_seconds=kept_count * image_seconds,
        saved_step_seconds=kept_count / image_count * samples_per_step * image_seconds,
        memory_bytes=kept_count * cache.row_bytes,
    )


def estimate_disk_bytes(trainer: Trainer) -> int:
    """Return the peak disk usage, when a new checkpoint is complete and the oldest is not yet deleted."""
    engine = trainer.engine
    weight_bytes = sum(tensor.nbytes for tensor in engine.model.state_dict().values())
    # Each of Adam's moments, Muon's momentum and the EMA has the size of its parameters.
    engine_bytes = len(MOMENTS) * sum(parameter.nbytes for parameter in engine.adam_parameters.values())
    if engine.muon:
        engine_bytes += engine.muon.flat_momentum.nbytes
    if engine.weight_average:
        engine_bytes += sum(parameter.nbytes for parameter in engine.trainable_parameters.values())
    checkpoint_bytes = (trainer.config.checkpoint.keep + 1) * (weight_bytes + engine_bytes)
    prior_set = trainer.provenance.prior_set
    retriever_bytes = trainer.reader.fetch_retriever(prior_set).stat().st_size if prior_set else 0
    return checkpoint_bytes + weight_bytes + retriever_bytes
