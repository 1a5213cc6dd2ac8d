"""The training runs that `make gpu-report` times: cpg3d's and the baselines', each in a separate process."""

import multiprocessing
import statistics
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing
from itertools import islice
from multiprocessing.connection import Connection, wait
from multiprocessing.synchronize import Event
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
from torch import profiler

from cpg3d.config.schema import Config
from cpg3d.performance.steps import Baseline, BaselineTrainer
from cpg3d.performance.timer import Timer
from cpg3d.runtime.console import console
from cpg3d.runtime.devices import measure_seconds
from cpg3d.runtime.processes import tune_allocator
from cpg3d.training.metric_logger import get_peak_memory_bytes, read_metrics
from cpg3d.training.run_directory import RunDirectory
from cpg3d.training.trainer import Trainer, start_job

TIMER = Timer(seconds=1, repeats=3)
WARMUP_STEPS = 3
PROFILED_STEPS = 3
LOADER_BACKLOG_STEPS = 2
"""The batches that each worker of a baseline's loader has prefetched. They are consumed before the timing starts."""


class Synchronization(NamedTuple):
    """Processes compile concurrently, and hold `lock` for everything that is timed, including cuDNN's autotuning."""

    lock: AbstractContextManager
    wait_for_all: Callable[[], object]
    """Returns when every process has compiled."""


Workload = Callable[[Synchronization], dict[str, Any]]


def measure_trainer(config: Config, output_stem: Path, synchronization: Synchronization) -> dict[str, Any]:
    """Run the real trainer, with its loader and its logging, and take the speed from its `metrics.jsonl`."""
    tune_allocator()
    with start_job(config) as (loader, context), RunDirectory.open(config.run.dir, context) as run:
        console.quiet = True
        trainer = Trainer(config, loader, run, parts=None, losses={})
        trainer.export_retriever()
        engine = trainer.engine
        first_keys = list(islice(trainer.sampler, config.train.accumulation))
        batches = [batch for batch, _ in loader.load(first_keys, config.data.priors, context.device)]
        with synchronization.lock, torch.compiler.set_stance("force_eager"):
            engine.objective(batches[0])[0].backward()

        def run_step() -> None:
            engine.step(batches, config.optim.lr)

        start = time.perf_counter()
        measure_seconds(run_step, WARMUP_STEPS, context.device)
        warmup_seconds = time.perf_counter() - start
        synchronization.wait_for_all()
        with synchronization.lock:
            step_seconds = TIMER.measure_median(run_step)
            trainer.train()
            validation_seconds = measure_seconds(trainer.validator.score_batch_buffers, 5, context.device)
            kernel_count = profile_kernels(run_step, output_stem, context.device)
    lines = [line for line in read_metrics(config.run.dir) if "samples_per_s" in line]
    # The first lines cover batches that were prefetched.
    lines = lines[len(lines) // 5 :]
    return {
        "samples_per_s": statistics.harmonic_mean(line["samples_per_s"] for line in lines),
        "data_wait": statistics.mean(line["data_wait"] for line in lines),
        "samples_per_s_without_loader": config.train.batch_size / step_seconds,
        "validation_samples_per_s": config.train.batch_size / validation_seconds,
        "kernel_count": kernel_count,
        "peak_memory_gb": get_peak_memory_bytes(context.device) / 1e9,
        "warmup_seconds": warmup_seconds,
        "cuda_graphs": sorted(engine.replays),
    }


def measure_baseline(
    config: Config, baseline: Baseline, output_stem: Path, synchronization: Synchronization
) -> dict[str, Any]:
    trainer = BaselineTrainer(config, baseline)
    inputs = trainer.load_inputs()
    with synchronization.lock, torch.compiler.set_stance("force_eager"):
        trainer.step(inputs)
    if baseline.is_compiled:
        measure_seconds(lambda: trainer.step(inputs), WARMUP_STEPS, trainer.device)
    synchronization.wait_for_all()
    with synchronization.lock:
        step_seconds = TIMER.measure_median(lambda: trainer.step(inputs))
        for _ in range(LOADER_BACKLOG_STEPS * trainer.loader.num_workers):
            trainer.step(trainer.load_inputs())
        loaded_step_seconds = TIMER.measure_median(lambda: trainer.step(trainer.load_inputs()))
        kernel_count = profile_kernels(lambda: trainer.step(inputs), output_stem, trainer.device)
    return {
        "samples_per_s": config.train.batch_size / loaded_step_seconds,
        "samples_per_s_without_loader": config.train.batch_size / step_seconds,
        "kernel_count": kernel_count,
        "peak_memory_gb": get_peak_memory_bytes(trainer.device) / 1e9,
    }


def profile_kernels(run_step: Callable[[], object], output_stem: Path, device: torch.device) -> int:
    """Write a trace and a table of kernels, and return their number in a step. On a CPU, these are the operators."""
    with profiler.profile(acc_events=True) as session:
        measure_seconds(run_step, PROFILED_STEPS, device)
    session.export_chrome_trace(f"{output_stem}.trace.json.gz")
    counts: Counter[str] = Counter()
    microseconds: Counter[str] = Counter()
    for event in session.events():
        if event.device_type.name.lower() == device.type and not event.is_user_annotation:
            counts[event.name] += 1
            microseconds[event.name] += event.self_device_time_total + event.self_cpu_time_total
    lines = [f"{'us/step':>10} {'calls':>6}  kernel"]
    for name, total in microseconds.most_common():
        lines.append(f"{total / PROFILED_STEPS:10.1f} {counts[name] / PROFILED_STEPS:6.0f}  {name[:200]}")
    Path(f"{output_stem}.kernels.txt").write_text("\n".join(lines) + "\n")
    return round(counts.total() / PROFILED_STEPS)


def run_concurrently(workloads: dict[Any, Workload]) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Yield each key with its result as it ends. The result of a failure has only `error`."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "torch._dynamo"])
    lock = context.Lock()
    all_compiled = context.Event()
    keys: dict[Connection, Any] = {}
    processes = []
    for key, workload in workloads.items():
        receiver, sender = context.Pipe(duplex=False)
        processes.append(context.Process(target=run_workload, args=(workload, sender, lock, all_compiled)))
        processes[-1].start()
        sender.close()
        keys[receiver] = key
    compiling = set(keys)
    try:
        while keys:
            for receiver in cast(list[Connection], wait(keys)):
                compiling.discard(receiver)
                try:
                    result = receiver.recv()
                except EOFError:
                    # The process may have died while holding the lock, which would block the others.
                    yield from ((key, {"error": f"the process of {keys[receiver]} died"}) for key in keys.values())
                    return
                if result:
                    yield keys.pop(receiver), result
            if not compiling:
                all_compiled.set()
    finally:
        for process in processes:
            process.join(timeout=0 if keys else 10)
            process.kill()


def run_workload(workload: Workload, sender: Connection, lock: AbstractContextManager, all_compiled: Event) -> None:
    """Send None when the workload has compiled, and then its result."""

    def wait_for_all() -> None:
        sender.send(None)
        all_compiled.wait()

    with closing(sender):
        try:
            sender.send(workload(Synchronization(lock, wait_for_all)))
        except Exception:
            sender.send({"error": traceback.format_exc()})
