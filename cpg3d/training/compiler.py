"""Compiling the objective with `torch.compile`."""

import os
import shutil
import sysconfig
from pathlib import Path

import torch
from torch import nn

from cpg3d.config.schema import Config
from cpg3d.errors import UserError
from cpg3d.runtime.distributed import DistributedContext

MAX_COMPILE_THREADS = 8
INDUCTOR_OPTIONS = {
    # The fusion units' stacked weights then take one kernel, instead of one copy for each unit.
    "max_pointwise_cat_inputs": 32,
}


def should_compile(config: Config, device: torch.device) -> bool:
    """Return `train.compile`, which defaults to True on CUDA only."""
    if config.train.compile is None:
        return device.type == "cuda"
    return config.train.compile


def compile_module(module: nn.Module, context: DistributedContext) -> None:
    prepare_compiler(context)
    module.compile(dynamic=False, options=INDUCTOR_OPTIONS)


def prepare_compiler(context: DistributedContext) -> None:
    """Check the build tools, and limit Inductor's compile workers to this rank's CPUs."""
    from torch._inductor import config as inductor_config

    check_build_tools(context.device)
    if "TORCHINDUCTOR_COMPILE_THREADS" not in os.environ:
        # Each rank would otherwise start a process for every core of the node, up to 32.
        inductor_config.compile_threads = min(context.cpus_per_rank, MAX_COMPILE_THREADS)


def check_build_tools(device: torch.device) -> None:
    """Raise UserError if the compiler or Python's headers are missing, since torch would fail late and obscurely.

    Triton compiles C for a GPU, and Inductor compiles C++ for a CPU.
    """
    if device.type == "cuda":
        variable = "CC"
        compilers = ["gcc", "clang"]
    else:
        variable = "CXX"
        compilers = ["g++"]
    if variable in os.environ:
        compilers = [os.environ[variable]]
    missing = []
    if not any(map(shutil.which, compilers)):
        missing.append(" or ".join(compilers))
    if not Path(sysconfig.get_path("include", "posix_prefix"), "Python.h").exists():
        missing.append("Python.h (python3-dev)")
    if missing:
        raise UserError(
            f"torch.compile needs {' and '.join(missing)} on this node; install that, or set train.compile=false"
        )
