"""The optimization loop of the retrieval head, the matcher and the segmenter."""

import math
from collections.abc import Callable, Iterable

import torch
from torch import Tensor
from torch.optim.lr_scheduler import LambdaLR

from cpg3d.runtime.devices import get_native_precision
from cpg3d.runtime.progress import track_progress


def run_optimizer(
    optimizer: torch.optim.Optimizer,
    compute_loss: Callable[[int], Tensor],
    step_count: int,
    warmup_slope: float = math.inf,
    progress_label: str | None = None,
) -> None:
    """Minimize `compute_loss(step)` with a linear warm-up and a linear decay of the learning rate to zero.

    Args:
        optimizer: Its learning rate is the one at which the decay starts.
        compute_loss: Samples a batch and returns its scalar loss.
        step_count: The number of updates.
        warmup_slope: How many times steeper the warm-up is than the decay. It ends where the two lines meet, after
            about `step_count / (warmup_slope + 1)` steps. The default is no warm-up.
        progress_label: If given, progress is reported under it.
    """

    def compute_rate_factor(step: int) -> float:
        return min(warmup_slope * (step + 1) / step_count, 1 - step / step_count)

    scheduler = LambdaLR(optimizer, compute_rate_factor)
    steps: Iterable[int] = range(step_count)
    if progress_label:
        steps = track_progress(steps, step_count, progress_label)
    for step in steps:
        optimizer.zero_grad()
        compute_loss(step).backward()
        optimizer.step()
        scheduler.step()


def get_training_precision(device: torch.device) -> str:
    """Return the device's native precision, or fp32 in place of fp16, since `run_optimizer` scales no gradients."""
    precision = get_native_precision(device)
    return "fp32" if precision == "fp16" else precision
