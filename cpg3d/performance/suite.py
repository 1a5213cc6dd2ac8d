"""Running the measurements in sequence, and printing each table when it is complete."""

from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from cpg3d.config.schema import Config
from cpg3d.performance.steps import count_step_flops, list_baselines, measure_baseline_step, measure_engine_step
from cpg3d.performance.timer import Timer, measure_matmul_flops, run_isolated
from cpg3d.runtime.console import Table
from cpg3d.runtime.devices import get_default_device, get_native_precision
from cpg3d.runtime.logging import get_logger

logger = get_logger(__name__)


def run_suite(configs: dict[str, Config], parts: Sequence[str], run: Path | None, timer: Timer) -> dict[str, Any]:
    """Run the benchmarks named in `parts` for each preset in `configs`, and return the JSON result.

    Inference uses the model in `run`, or an untrained `fast` model if that is None.
    """
    device = get_default_device()
    precision = get_native_precision(device)
    device_name = f"cpu, {torch.get_num_threads()} threads"
    if device.type == "cuda":
        device_name = torch.cuda.get_device_name(device)
    matmul_flops = run_isolated(measure_matmul_flops, precision, timer)
    logger.info(
        f"{device_name}, torch {torch.__version__}, {precision}; "
        f"a matrix product reaches {matmul_flops / 1e9:,.0f} GFLOP/s\n"
    )
    result: dict[str, Any] = {
        "device": device_name,
        "torch": torch.__version__,
        "precision": precision,
        "product_flops": matmul_flops,
    }
    if "steps" in parts:
        result["steps"] = {
            preset: benchmark_steps(preset, config, precision, matmul_flops, timer)
            for preset, config in configs.items()
        }
    if "loader" in parts or "inference" in parts:
        from cpg3d.performance.pipelines import create_dataset

        with TemporaryDirectory() as temporary_directory:
            dataset_path = Path(temporary_directory, "data")
            run_isolated(create_dataset, dataset_path)
            if "loader" in parts:
                result["loader"] = benchmark_loader(dataset_path, configs, precision, timer)
            if "inference" in parts:
                result["inference"] = benchmark_inference(dataset_path, run, timer)
    return result


def benchmark_steps(preset: str, config: Config, precision: str, matmul_flops: float, timer: Timer) -> dict[str, Any]:
    """Time the training step of the engine and of each baseline."""
    engine_step = run_isolated(measure_engine_step, config, precision, timer)
    step_flops = run_isolated(count_step_flops, config)
    steps = {"cpg3d": engine_step}
    for label, baseline in list_baselines(config, precision).items():
        steps[label] = run_isolated(measure_baseline_step, config, baseline, timer)

    header = [preset, "samples/s", "time / cpg3d", "of product", "peak GB"]
    if engine_step.seconds_without_backbone:
        header += ["ms without backbone", "/ cpg3d"]
    rows = []
    result = {}
    for label, step in steps.items():
        samples_per_second = config.train.batch_size / step.seconds
        utilization = step_flops / step.seconds / matmul_flops
        result[label] = step._asdict() | {"samples_per_s": samples_per_second, "share_of_product": utilization}
        row = [
            label,
            f"{samples_per_second:,.1f}",
            f"{step.seconds / engine_step.seconds:.2f}",
            f"{utilization:.0%}",
            f"{step.peak_memory_gb:.2f}",
        ]
        if step.seconds_without_backbone and engine_step.seconds_without_backbone:
            row.append(f"{1e3 * step.seconds_without_backbone:,.0f}")
            row.append(f"{step.seconds_without_backbone / engine_step.seconds_without_backbone:.2f}")
        rows.append(row)
    Table(header, rows).print_rows()
    return result


def benchmark_loader(dataset_path: Path, configs: dict[str, Config], precision: str, timer: Timer) -> dict[str, Any]:
    """Time the loader alone for each preset, and with the step for the first only, since each step is compiled."""
    from cpg3d.performance.pipelines import measure_loader_throughput, measure_training_throughput

    loader_rates = {
        preset: run_isolated(measure_loader_throughput, dataset_path, config, timer)
        for preset, config in configs.items()
    }
    first_preset = next(iter(configs))
    training = run_isolated(measure_training_throughput, dataset_path, configs[first_preset], precision, timer)
    rows = [[f"{preset}, alone on one core", f"{rate:,.0f}", ""] for preset, rate in loader_rates.items()]
    rows.append([f"{first_preset}, with its step", f"{training['samples_per_s']:,.1f}", f"{training['data_wait']:.1%}"])
    Table(["loader", "samples/s", "data wait"], rows).print_rows()
    return {"alone": loader_rates, "together": {first_preset: training}}


def benchmark_inference(dataset_path: Path, run: Path | None, timer: Timer) -> dict[str, float]:
    """Time reconstruction and evaluation. Without `run`, an untrained bundle is written next to the dataset."""
    from cpg3d.performance.pipelines import measure_inference_seconds, write_untrained_bundle

    if not run:
        run = dataset_path.with_name("model")
        run_isolated(write_untrained_bundle, dataset_path, run)
    seconds_by_job = run_isolated(measure_inference_seconds, dataset_path, run, timer)
    rows = [[job, f"{1e3 * seconds:.1f}"] for job, seconds in seconds_by_job.items()]
    Table(["inference", "ms an image"], rows).print_rows()
    return seconds_by_job
