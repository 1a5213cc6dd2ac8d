"""Runs `cpg3d train` with tracing or injected faults, as set by these environment variables.

TRACE       A directory in which each rank appends the view indices of each step to RANK.jsonl.
FAULT       "KIND STEP RANK", where STEP counts from this start. KIND is `nan`, `die` or `hang` for the rank, and
            `kill-worker` or `read-error` for one of its loader workers.
SAVE_PAUSE  The seconds to wait while a safetensors file is half written.
"""

import itertools
import json
import multiprocessing
import os
import signal
import sys
import time
from pathlib import Path

import safetensors.torch

from cpg3d.__main__ import main
from cpg3d.training.engine import Engine

HANG_SECONDS = 600

original_step = Engine.step
original_save_file = safetensors.torch.save_file
step_counter = itertools.count(1)


def simulate_fault(kind, engine, batches):
    match kind:
        case "nan":
            batches[0].random_values[0] = float("nan")
        case "kill-worker":
            multiprocessing.active_children()[0].kill()
        case "read-error":
            Path(engine.config.data.path, "shards/train-00000.tar").unlink()
        case "die":
            os.kill(os.getpid(), signal.SIGKILL)
        case "hang":
            time.sleep(HANG_SECONDS)
        case _:
            raise ValueError(f"unknown FAULT kind {kind!r}")


def run_instrumented_step(engine, batches, learning_rate):
    step = next(step_counter)
    rank = engine.context.rank
    if "TRACE" in os.environ:
        with Path(os.environ["TRACE"], f"{rank}.jsonl").open("a") as file:
            print(json.dumps([batch.views.tolist() for batch in batches]), file=file)
    if "FAULT" in os.environ:
        kind, fault_step, fault_rank = os.environ["FAULT"].split()
        if step == int(fault_step) and rank == int(fault_rank):
            simulate_fault(kind, engine, batches)
    return original_step(engine, batches, learning_rate)


def save_file_slowly(tensors, path, metadata):
    """Leave half of the content in a temporary file, named as safetensors names its own, for SAVE_PAUSE seconds."""
    content = safetensors.torch.save(tensors, metadata)
    partial_path = path.with_name(".tmpAb12Cd")
    partial_path.write_bytes(content[: len(content) // 2])
    time.sleep(float(os.environ["SAVE_PAUSE"]))
    partial_path.unlink()
    original_save_file(tensors, path, metadata)


Engine.step = run_instrumented_step
if "SAVE_PAUSE" in os.environ:
    safetensors.torch.save_file = save_file_slowly
main(["train", *sys.argv[1:]])
