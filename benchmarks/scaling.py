"""Measure the cost of gradient synchronization in a training step.

OMP_NUM_THREADS=1 accelerate launch --config_file launchers/cpu.yaml --module benchmarks.scaling PRESET...
"""

import argparse
from collections.abc import Callable
from types import SimpleNamespace
from typing import cast

import numpy as np
import torch.distributed as dist

from cpg3d.config.loading import load_config
from cpg3d.config.schema import Config
from cpg3d.models.cpg3d import CPG3D
from cpg3d.performance.steps import CLASS_COUNT, generate_random_batch
from cpg3d.performance.timer import Timer
from cpg3d.runtime.console import console
from cpg3d.runtime.devices import get_native_precision
from cpg3d.runtime.distributed import DistributedContext
from cpg3d.runtime.processes import tune_allocator
from cpg3d.training.engine import Engine

ROUND_COUNT = 7


def count_gradient_bytes(config: Config) -> int:
    model = CPG3D(config.model, CLASS_COUNT, pretrained=False)
    return sum(parameter.nbytes for parameter in model.parameters() if parameter.requires_grad)


def build_step(config: Config, context: DistributedContext) -> Callable[[], None]:
    """Return a function that runs one training step on a random batch, and then waits for all ranks."""
    batch = generate_random_batch(config).to(context.device)
    model = CPG3D(config.model, CLASS_COUNT, pretrained=False)
    engine = Engine(model, config, context, get_native_precision(context.device))

    def run_step() -> None:
        engine.step([batch], config.optim.lr)
        dist.barrier()

    return run_step


def measure_efficiency(preset: str, context: DistributedContext) -> None:
    """Print the step time without and with gradient synchronization.

    All ranks run both variants, so memory bandwidth contention and waiting for the slowest rank affect both equally.
    """
    config = load_config(preset)
    single_rank_context = SimpleNamespace(
        device=context.device, rank=context.rank, world_size=1, cpus_per_rank=context.cpus_per_rank
    )
    run_local_step = build_step(config, cast(DistributedContext, single_rank_context))
    run_synchronized_step = build_step(config, context)
    timer = Timer(seconds=0, repeats=3)
    # Alternating between the variants cancels drift in the machine's speed.
    rounds = [
        (timer.measure_median(run_local_step), timer.measure_median(run_synchronized_step)) for _ in range(ROUND_COUNT)
    ]
    local_seconds, synchronized_seconds = np.median(rounds, axis=0)
    console.print(
        f"{preset}: {count_gradient_bytes(config) / 1e6:.0f} MB of gradients; local {1e3 * local_seconds:.0f} ms; "
        f"synchronized {1e3 * synchronized_seconds:.0f} ms; efficiency {local_seconds / synchronized_seconds:.1%}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="benchmarks.scaling", description=__doc__)
    parser.add_argument("presets", nargs="+", metavar="PRESET")
    arguments = parser.parse_args()
    tune_allocator()
    context = DistributedContext()
    for preset in arguments.presets:
        measure_efficiency(preset, context)
    context.close()


if __name__ == "__main__":
    main()
