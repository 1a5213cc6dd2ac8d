"""The ranks of one job and their collectives. The launcher sets the topology; all other settings are in the config."""

import atexit
import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import psutil
import torch
import torch.distributed as dist
from accelerate import PartialState
from accelerate.utils import gather_object, parse_flag_from_env

from cpg3d.config.schema import Config
from cpg3d.errors import UserError
from cpg3d.runtime.console import console
from cpg3d.runtime.devices import get_default_device, get_native_precision
from cpg3d.runtime.logging import emit_warning
from cpg3d.runtime.processes import get_cpu_count, get_local_world_size, get_rank_cpu_count

PRECISION_VARIABLE = "ACCELERATE_MIXED_PRECISION"
"""`accelerate launch` always sets it, so it also identifies that launcher."""
UNSUPPORTED_VARIABLES = {
    "ACCELERATE_USE_FSDP": "use a file from launchers/",
    "ACCELERATE_USE_MEGATRON_LM": "use a file from launchers/",
    "ACCELERATE_DEEPSPEED_CONFIG_FILE": "use a file from launchers/",
    "ACCELERATE_DEEPSPEED_OFFLOAD_OPTIMIZER_DEVICE": "offloading is not supported",
    "ACCELERATE_DEEPSPEED_OFFLOAD_PARAM_DEVICE": "offloading is not supported",
    "ACCELERATE_GRADIENT_CLIPPING": "gradients are not clipped",
}
"""The launcher settings that are rejected, with a hint for each error message."""


class DistributedContext:
    """This rank and its device. The collectives use the default group and synchronize with a GPU, so use few."""

    def __init__(self, timeout_seconds: float = 1800) -> None:
        self.timeout = timedelta(seconds=timeout_seconds)
        is_cpu = select_device().type == "cpu"
        if not is_cpu:
            check_gpu_count()
        # Not Accelerator, whose DeepSpeed plugin needs transformers, and on CPUs silently gives DDP in place of ZeRO.
        state = PartialState(cpu=is_cpu, timeout=self.timeout)
        self.device: torch.device = state.device
        self.rank: int = state.process_index
        self.world_size: int = state.num_processes
        self.is_main_process: bool = state.is_main_process
        self.local_world_size = get_local_world_size(default=self.world_size)
        self.cpus_per_rank = get_rank_cpu_count()
        launcher_variables = get_launcher_variables()
        self.launcher_pid = os.getppid() if PRECISION_VARIABLE in launcher_variables else None
        if self.launcher_pid and "MASTER_PORT" in launcher_variables and "LOCAL_RANK" not in launcher_variables:
            raise UserError(
                "several processes were asked for, but accelerate started one. For ranks on CPUs, use "
                "`accelerate launch --config_file launchers/cpu.yaml --num_processes N`"
            )
        if self.launcher_pid and is_cpu and self.world_size == 1 and "OMP_NUM_THREADS" in launcher_variables:
            # The launcher's default of one thread is meant for GPU ranks.
            torch.set_num_threads(min(psutil.cpu_count(logical=False) or 1, get_cpu_count()))
        console.quiet = not self.is_main_process

    def get_rank_slice(self, items: Any) -> Any:
        """Return this rank's slice of `items`. It is contiguous, so that the rank reads few shards."""
        start = len(items) * self.rank // self.world_size
        stop = len(items) * (self.rank + 1) // self.world_size
        return items[start:stop]

    def reduce_sum(self, values: list[float]) -> list[float]:
        """Return the elementwise sum of `values` over all ranks, in float64."""
        if self.world_size == 1:
            return [float(value) for value in values]
        totals = torch.tensor(values, dtype=torch.float64, device=self.device)
        dist.all_reduce(totals)
        return totals.tolist()

    def gather_objects[T](self, value: T) -> list[T]:
        """Return the `value` of each rank, on every rank."""
        return gather_object([value])

    def run_on_main[T](self, function: Callable[[], T]) -> T:
        """Call `function` on rank 0. Every rank returns its result, or raises its UserError."""
        outcome: Any = None
        if self.is_main_process:
            try:
                outcome = function()
            except UserError as error:
                outcome = error
        outcome = self.gather_objects(outcome)[0]
        if isinstance(outcome, UserError):
            raise outcome
        return outcome

    def close(self) -> None:
        """Wait for all ranks after a successful job. The group is destroyed at exit, so a script can run more jobs."""
        if self.world_size > 1:
            self.reduce_sum([0])
            atexit.unregister(dist.destroy_process_group)
            atexit.register(dist.destroy_process_group)


def emit_rank_warning(message: str) -> None:
    """Issue a warning that concerns only this rank. Unlike other output, commands print it on ranks above 0 too."""
    was_quiet = console.quiet
    console.quiet = False
    try:
        emit_warning(message)
    finally:
        console.quiet = was_quiet


def select_device() -> torch.device:
    """Return the type of device that the job's ranks use. It needs no process group."""
    return torch.device("cpu") if parse_flag_from_env("ACCELERATE_USE_CPU") else get_default_device()


def check_gpu_count() -> None:
    """Raise UserError if this node has more ranks than GPUs. Accelerate would silently assign several to one GPU."""
    rank_count = get_local_world_size()
    gpu_count = torch.cuda.device_count()
    if rank_count > gpu_count:
        raise UserError(
            f"this node has {rank_count} ranks, and they see {gpu_count} GPU(s). Lower --num_processes, or give the "
            f"job step more GPUs (CUDA_VISIBLE_DEVICES is {os.environ.get('CUDA_VISIBLE_DEVICES', 'not set')})"
        )


def get_launcher_variables() -> set[str]:
    """Return the environment variables that this process has and its parent lacks, if a launcher started it."""
    if PRECISION_VARIABLE not in os.environ:
        return set()
    parent = psutil.Process().parent()
    if not parent:
        return set()
    try:
        return psutil.Process().environ().keys() - parent.environ().keys()
    except psutil.AccessDenied:
        return set()


def check_launcher(config: Config, device: torch.device) -> str:
    """Raise UserError for launcher settings that are unsupported or conflict with `config`. Return the precision."""
    for name, hint in UNSUPPORTED_VARIABLES.items():
        if os.environ.get(name, "none").lower() not in ("none", "false", "auto"):
            raise UserError(f"the launcher sets {name}={os.environ[name]}; {hint}")
    accumulation = os.environ.get("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "1")
    if accumulation not in ("1", "auto", str(config.train.accumulation)):
        raise UserError(f"the launcher asks for accumulation; set train.accumulation={accumulation}")
    launcher_precision = os.environ.get(PRECISION_VARIABLE, "no")
    config_precision = config.train.precision
    if launcher_precision == "no":
        return get_native_precision(device) if config_precision == "auto" else config_precision
    if launcher_precision not in ("bf16", "fp16") or config_precision not in ("auto", launcher_precision):
        raise UserError(f"the launcher asks for {launcher_precision}, and train.precision is {config_precision}")
    return launcher_precision
