"""The learning rate, as a function of the fractional epoch.

It has no state, so it is the same at any number of ranks and after a resume. The engine copies each value into the
optimizer's `lr` tensors, which a CUDA graph reads at replay.
"""

from functools import cache

import torch
from torch.optim.lr_scheduler import CosineAnnealingWarmRestarts

from cpg3d.config.schema import Config
from cpg3d.data.sampler import StepSampler
from cpg3d.runtime.logging import emit_warning

SCALING_EXPONENTS = {"none": 0, "sqrt": 0.5, "linear": 1}
"""The exponent of the batches per step, for each value of `optim.lr_scaling`."""
MIN_LEARNING_RATE_SUM = 0.1
"""Adam changes a weight by at most about the learning rate per step, so a run with a smaller sum learns little."""
MEAN_RATE_SAMPLE_COUNT = 100


def compute_peak_learning_rate(config: Config, batches_per_step: int) -> float:
    """Return `optim.lr`, scaled for `batches_per_step`, which is ranks x accumulation."""
    return config.optim.lr * batches_per_step ** SCALING_EXPONENTS[config.optim.lr_scaling]


def compute_learning_rate(config: Config, batches_per_step: int, start_epoch: float, end_epoch: float) -> float:
    """Return the rate of the step that advances the run from `start_epoch` to `end_epoch`."""
    peak_learning_rate = compute_peak_learning_rate(config, batches_per_step)
    return peak_learning_rate * compute_warmup_factor(config, end_epoch) * compute_decay_factor(config, start_epoch)


def compute_warmup_factor(config: Config, epoch: float) -> float:
    """Return the linear warm-up's factor. `LinearLR` counts integer steps, and cannot start from 0."""
    if not config.optim.warmup_epochs:
        return 1
    return min(1, epoch / config.optim.warmup_epochs)


def compute_decay_factor(config: Config, epoch: float) -> float:
    """Return the factor of `optim.schedule`. `MultiStepLR` cannot be set to an epoch, so halving does not use it."""
    if config.optim.schedule == "halve":
        return 0.5 if epoch >= config.optim.halve_after else 1
    if epoch >= config.train.epochs:
        # The scheduler would restart at 1.
        return 0
    scheduler = build_cosine_scheduler(config.train.epochs)
    scheduler.step(epoch)
    return float(scheduler.get_last_lr()[0])


@cache
def build_cosine_scheduler(epoch_count: int) -> CosineAnnealingWarmRestarts:
    """Return a schedule from 1 to 0. Unlike `CosineAnnealingLR`, this class can be set to any fractional epoch."""
    placeholder_optimizer = torch.optim.SGD([torch.zeros(())], lr=1.0)
    return CosineAnnealingWarmRestarts(placeholder_optimizer, T_0=epoch_count)


def warn_if_run_is_short(config: Config, sampler: StepSampler, step_count: int) -> None:
    """Warn if a run without `train.init_from` has learning rates that sum to less than MIN_LEARNING_RATE_SUM."""
    if config.train.init_from:
        return
    epoch_count = min(config.train.epochs, step_count * sampler.global_batch_size / sampler.shape_count)
    interval = epoch_count / MEAN_RATE_SAMPLE_COUNT
    rates = [
        compute_learning_rate(config, sampler.batches_per_step, index * interval, (index + 1) * interval)
        for index in range(MEAN_RATE_SAMPLE_COUNT)
    ]
    mean_rate = sum(rates) / len(rates)
    if step_count * mean_rate >= MIN_LEARNING_RATE_SUM:
        return
    peak_learning_rate = compute_peak_learning_rate(config, sampler.batches_per_step)
    emit_warning(
        f"{step_count} steps are far too short for a learning rate of {peak_learning_rate:.3g}, which needs "
        f"{MIN_LEARNING_RATE_SUM / mean_rate:,.0f} or more. Raise optim.lr or train.epochs; docs/paper.md has "
        "settings for small datasets"
    )
