"""Selecting the device and the precision, and timing work on a device."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from cpg3d.errors import UserError

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
ALTERNATIVE_BUILD_HINT = (
    "another build of torch and torchvision from pytorch.org: the one for CUDA 12.6 suits older drivers and GPUs. "
    "CUDA_VISIBLE_DEVICES chooses other GPUs, or with -1 the CPU"
)


def get_default_device() -> torch.device:
    """Return the CUDA device if there is a GPU, and otherwise the CPU.

    A GPU that this build of torch cannot use raises UserError. The job would otherwise fall back to the CPU silently,
    or fail at its first kernel.
    """
    if torch.version.cuda and torch.cuda.device_count():
        if not torch.cuda.is_available():
            raise UserError(
                f"there is a GPU, but torch {torch.__version__} cannot start CUDA {torch.version.cuda} on it; most "
                f"likely the driver is too old. Install a newer driver, or {ALTERNATIVE_BUILD_HINT}"
            )
        for index in range(torch.cuda.device_count()):
            if not has_kernels(torch.cuda.get_device_capability(index)):
                raise UserError(
                    f"torch {torch.__version__} has no kernels for the {torch.cuda.get_device_name(index)}. "
                    f"Install {ALTERNATIVE_BUILD_HINT}"
                )
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def has_kernels(capability: tuple[int, int]) -> bool:
    """Return whether torch has kernels for the compute `capability`.

    A cubin ("sm_80") runs on later GPUs of the same major version, and PTX ("compute_80") on any later GPU.
    """
    for architecture in torch.cuda.get_arch_list():
        kind, _, version = architecture.partition("_")
        major, minor = divmod(int(version.rstrip("af")), 10)
        if (major, minor) <= capability and (kind == "compute" or major == capability[0]):
            return True
    return False


@contextmanager
def disable_tf32() -> Iterator[None]:
    """Use IEEE fp32 in convolutions and matrix products. With TF32, results depend on the kernel that cuDNN picks."""
    backends = torch.backends.cudnn.conv, torch.backends.cuda.matmul  # type: ignore[attr-defined]
    previous_precisions = [backend.fp32_precision for backend in backends]
    for backend in backends:
        backend.fp32_precision = "ieee"
    try:
        yield
    finally:
        for backend, precision in zip(backends, previous_precisions, strict=True):
            backend.fp32_precision = precision


def get_native_precision(device: torch.device) -> str:
    """Return the fastest precision that `device` supports in hardware. Emulated bf16 is slower than fp32."""
    if device.type == "cuda":
        return "bf16" if torch.cuda.get_device_capability(device) >= (8, 0) else "fp16"
    has_bf16 = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return "bf16" if has_bf16 else "fp32"


def autocast(device: torch.device, precision: str) -> torch.autocast:
    """Return `torch.autocast` for a key of DTYPES. It is disabled for "fp32"."""
    is_mixed = precision != "fp32"
    return torch.autocast(device.type, DTYPES[precision] if is_mixed else None, enabled=is_mixed)


def get_compute_dtype(tensor: torch.Tensor) -> torch.dtype:
    """Return the dtype that `tensor` has in a matrix product: that of autocast if it is enabled, or else its own."""
    device_type = tensor.device.type
    return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else tensor.dtype


def measure_seconds(function: Callable[[], object], call_count: int, device: torch.device) -> float:
    """Return the mean duration of `call_count` calls of `function`, including the work that they queue on `device`."""
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    for _ in range(call_count):
        function()
    synchronize()
    return (time.perf_counter() - start) / call_count
