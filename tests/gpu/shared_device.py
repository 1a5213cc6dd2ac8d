"""Two DDP ranks on one device, over gloo, against one process: shared_device.py DATA PORT."""

import sys
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist
from support import build_engine

from cpg3d.runtime.devices import get_default_device

RANK_COUNT = 2
STEP_COUNT = 5


def run_rank(rank, data, port):
    device = get_default_device()
    reference_context = SimpleNamespace(device=device, rank=0, world_size=1)
    reference, batches = build_engine(
        data, "fp32", RANK_COUNT * STEP_COUNT, "train.cuda_graphs=false", context=reference_context
    )
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=RANK_COUNT)
    engine, _ = build_engine(data, "fp32", 0, context=SimpleNamespace(device=device, rank=rank, world_size=RANK_COUNT))
    for start in range(0, len(batches), RANK_COUNT):
        reference.step(batches[start : start + RANK_COUNT], 1e-5)
        engine.step([batches[start + rank]], 1e-5)
        expected = reference.gradient_pass.flat_gradient
        assert (engine.gradient_pass.flat_gradient - expected).norm() < 0.05 * expected.norm()
    assert len(engine.replays) == (2 if device.type == "cuda" else 0)
    print(f"rank {rank} agrees")
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.spawn(run_rank, (Path(sys.argv[1]), sys.argv[2]), RANK_COUNT)
