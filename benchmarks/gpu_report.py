"""Check and time this machine's GPUs. It needs no data and no download; each section writes its result when it ends.

make gpu-report [REPORT_OPTIONS="--only speed --presets res32"]
"""

import argparse
import json
import os
import subprocess
import sys
import time
from functools import partial
from itertools import batched
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from benchmarks.gpu_workloads import measure_baseline, measure_trainer, run_concurrently
from cpg3d.config.loading import load_config
from cpg3d.errors import exit_on_error
from cpg3d.performance.pipelines import create_dataset
from cpg3d.performance.steps import list_baselines
from cpg3d.performance.timer import run_isolated
from cpg3d.runtime.console import Table, console
from cpg3d.runtime.devices import get_default_device, get_native_precision
from cpg3d.runtime.files import write_atomic
from cpg3d.runtime.logging import emit_warning, print_warnings
from cpg3d.runtime.processes import get_cpu_count

ROOT = Path(__file__).parents[1]
SECTIONS = ["speed", "tests", "scaling"]
PRESETS = ["res32", "res128", "fast"]
TESTS = ["tests/gpu", "tests/training/test_step.py::test_bf16_and_fp16_track_fp32_with_losses_in_fp32"]
CPG3D_LABEL = "cpg3d"
BASELINES = ["tuned eager", "tuned compiled"]
SHAPE_COUNT = 256
TIMED_STEPS = {"cpu": 3, "cuda": 300}
GPU_BYTES_PER_PROCESS = 8e9
CORES_PER_PROCESS = 1.5
MAX_TEST_PROCESSES = 6


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="make gpu-report", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("out/gpu-report"), metavar="DIR")
    parser.add_argument("--only", nargs="+", default=SECTIONS, choices=SECTIONS)
    parser.add_argument("--presets", nargs="+", metavar="NAME", help="or YAML files; default without a GPU: demo")
    return parser.parse_args()


def get_process_limit(device: torch.device) -> int:
    """Return how many processes can compile at once."""
    if device.type != "cuda":
        return 1
    memory_limit = torch.cuda.get_device_properties(device).total_memory / GPU_BYTES_PER_PROCESS
    return max(1, int(min(memory_limit, get_cpu_count() / CORES_PER_PROCESS)))


def report_speed(presets: list[str], device: torch.device, output_directory: Path) -> bool:
    """Write `speed.json`, and a trace and a table of kernels for each run. Return whether all runs succeeded."""
    precision = get_native_precision(device)
    results: dict[str, dict[str, dict]] = {preset: {} for preset in presets}
    report = {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        "cores": get_cpu_count(),
        "torch": torch.__version__,
        "precision": precision,
        "presets": results,
    }
    console.print(", ".join(f"{key} {value}" for key, value in report.items() if key != "presets"))
    with TemporaryDirectory() as scratch_directory:
        dataset = Path(scratch_directory, "data")
        run_isolated(create_dataset, dataset, SHAPE_COUNT, "photo")
        workloads = {}
        for index, preset in enumerate(presets):
            overrides = {
                "data.path": dataset,
                "run.dir": Path(scratch_directory, f"run{index}"),
                "model.backbone.pretrained": False,
                "train.max_steps": TIMED_STEPS[device.type],
                "train.validate_every_epochs": 1000,
            }
            config = load_config(preset, overrides)
            name = Path(preset).stem
            workloads[preset, CPG3D_LABEL] = partial(measure_trainer, config, output_directory / name)
            for label, baseline in list_baselines(config, precision).items():
                if label in BASELINES:
                    output_stem = output_directory / f"{name}-{label.replace(' ', '-')}"
                    workloads[preset, label] = partial(measure_baseline, config, baseline, output_stem)
        for group in batched(workloads.items(), get_process_limit(device)):
            for (preset, label), result in run_concurrently(dict(group)):
                results[preset][label] = result
                write_atomic(output_directory / "speed.json", json.dumps(report, indent=1))
                console.print(f"{preset}, {label}: {result.get('error', 'done')}")
    build_speed_table(results).print_rows()
    return not any("error" in result for runs in results.values() for result in runs.values())


def build_speed_table(results: dict[str, dict[str, dict]]) -> Table:
    header = ["", "samples/s", "cpg3d / this", "without loader", "cpg3d / this", "data wait", "kernels", "peak GB"]
    rows = []
    for preset, runs in results.items():
        for label, result in sorted(runs.items()):
            if "error" in result:
                continue
            row = [f"{preset}, {label}"]
            for key in ("samples_per_s", "samples_per_s_without_loader"):
                ratio = f"{runs[CPG3D_LABEL][key] / result[key]:.2f}" if key in runs[CPG3D_LABEL] else ""
                row += [f"{result[key]:,.0f}", ratio]
            data_wait = f"{result['data_wait']:.1%}" if "data_wait" in result else ""
            rows.append([*row, data_wait, f"{result['kernel_count']:,}", f"{result['peak_memory_gb']:.2f}"])
    return Table(header, rows)


def run_logged(arguments: list[str], log_path: Path) -> bool:
    """Run Python with its output in `log_path`, and print the last lines. Return whether it succeeded."""
    python_path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": python_path, "PYTHONUNBUFFERED": "1"}
    with log_path.open("w") as log:
        process = subprocess.run([sys.executable, *arguments], cwd=ROOT, env=environment, stdout=log, stderr=log)
    console.print("\n".join(log_path.read_text().splitlines()[-8:]))
    return process.returncode == 0


def report_tests(output_directory: Path) -> bool:
    process_count = max(1, min(get_cpu_count() // 2, MAX_TEST_PROCESSES))
    options = ["--verbose", "-rfEs", "--numprocesses", str(process_count), "-m", "slow or not slow"]
    return run_logged(["-m", "pytest", *options, *TESTS], output_directory / "tests.log")


def report_scaling(preset: str, output_directory: Path) -> bool:
    gpu_count = torch.cuda.device_count()
    if gpu_count < 2:
        console.print("scaling was skipped: it requires at least 2 GPUs")
        return True
    launcher = ["-m", "accelerate.commands.launch", "--config_file", "launchers/ddp.yaml"]
    arguments = [*launcher, "--num_processes", str(gpu_count), "--module", "benchmarks.scaling", preset]
    return run_logged(arguments, output_directory / "scaling.log")


def main() -> None:
    arguments = parse_arguments()
    device = get_default_device()
    if device.type != "cuda":
        emit_warning("no GPU was found, so the report runs on the CPU")
    presets = arguments.presets or (PRESETS if device.type == "cuda" else ["demo"])
    output_directory = arguments.out.resolve()
    output_directory.mkdir(parents=True, exist_ok=True)
    sections = {
        "speed": partial(report_speed, presets, device, output_directory),
        "tests": partial(report_tests, output_directory),
        "scaling": partial(report_scaling, presets[0], output_directory),
    }
    failed_sections = []
    for name in arguments.only:
        start = time.monotonic()
        if not sections[name]():
            failed_sections.append(name)
        console.print(f"{name}: {time.monotonic() - start:.0f} s\n")
    if failed_sections:
        sys.exit(f"error: {' and '.join(failed_sections)} failed; see {output_directory}")
    console.print(f"the report is in {output_directory}")


if __name__ == "__main__":
    with exit_on_error(), print_warnings():
        main()
