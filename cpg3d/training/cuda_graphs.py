"""Capturing a function as a CUDA graph, and verifying the graph against the function."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

import torch
from torch import Tensor

type TensorGroups = Mapping[str, Sequence[Tensor]]

MAX_RELATIVE_ERROR = 0.05
"""Of the change to a group of tensors. Atomic additions in bf16 make two uncaptured runs differ too."""
MAX_COMPARED_VALUES = 2**16
"""For each tensor. Comparing all of them would take more memory than training does."""


class CaptureError(Exception):
    """The function cannot be captured, or its graph computes something else."""


def capture_graph(
    function: Callable[[], None], outputs: TensorGroups, inputs: Sequence[Tensor], perturb_inputs: Callable[[], None]
) -> Callable[[], None]:
    """Return a function that replays `function`, which writes only to `outputs`.

    The graph is verified after `perturb_inputs` has changed the values of `inputs`, so that a value that the capture
    turned into a constant is detected. `inputs`, `outputs` and the random state are restored, also after an error.
    """
    tensors = [*inputs, *(tensor for group in outputs.values() for tensor in group)]
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    try:
        with torch.cuda.stream(stream), preserve_state(tensors) as restore_state:
            # The first call compiles and autotunes, which synchronizes.
            function()
            graph = record_graph(function, stream)

            def reset_state() -> None:
                restore_state()
                perturb_inputs()

            verify_replay(function, graph.replay, outputs, reset_state)
    except torch.OutOfMemoryError as error:
        raise CaptureError("the GPU has too little memory to verify the graph") from error
    finally:
        torch.cuda.current_stream().wait_stream(stream)
        # No other stream can reuse the blocks of the uncaptured calls.
        torch.cuda.empty_cache()
    return graph.replay


def record_graph(function: Callable[[], None], stream: torch.cuda.Stream) -> torch.cuda.CUDAGraph:
    """Run `function` once with synchronization forbidden, which gives a precise error, and then capture it."""
    graph = torch.cuda.CUDAGraph()
    pool = torch.cuda.graph_pool_handle()
    try:
        with raise_on_synchronization():
            function()
        # NCCL's watchdog thread makes CUDA calls during the capture.
        with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
            function()
    except RuntimeError as error:
        clean_up_failed_capture(pool, stream)
        cause = error.__context__ or error
        raise CaptureError(str(cause).strip().partition("\n")[0]) from error
    return graph


def clean_up_failed_capture(pool: tuple[int, int], stream: torch.cuda.Stream) -> None:
    """An invalidated capture leaves the allocator and the random generator in capture mode."""
    with suppress(RuntimeError):
        torch._C._cuda_endAllocateToPool(stream.device.index, pool)
    # The generator leaves that mode only when a capture succeeds.
    with torch.cuda.graph(torch.cuda.CUDAGraph(), stream=stream, capture_error_mode="thread_local"):
        torch.zeros(1, device=stream.device)


@contextmanager
def raise_on_synchronization() -> Iterator[None]:
    previous_mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(previous_mode)


@contextmanager
def preserve_state(tensors: Sequence[Tensor]) -> Iterator[Callable[[], None]]:
    """Yield a function that restores the values of `tensors` and the random state, and call it at exit."""
    device = tensors[0].device
    generators = [torch.default_generator]
    if device.type == "cuda":
        generators.append(torch.cuda.default_generators[device.index])
    random_states = [generator.get_state() for generator in generators]
    values = [tensor.detach().clone() for tensor in tensors]

    def restore_state() -> None:
        for generator, random_state in zip(generators, random_states, strict=True):
            generator.set_state(random_state)
        for tensor, value in zip(tensors, values, strict=True):
            tensor.detach().copy_(value)

    try:
        yield restore_state
    finally:
        restore_state()


def verify_replay(
    function: Callable[[], None], replay: Callable[[], None], outputs: TensorGroups, reset_state: Callable[[], None]
) -> None:
    """Raise CaptureError unless, after `reset_state`, `replay` changes each group of `outputs` as `function` does."""
    reset_state()
    expected_changes = measure_changes(function, outputs)
    reset_state()
    actual_changes = measure_changes(replay, outputs)
    for name, expected in expected_changes.items():
        error = float((actual_changes[name] - expected).norm())
        magnitude = float(expected.norm())
        if not error <= MAX_RELATIVE_ERROR * magnitude:
            raise CaptureError(f"the replayed {name} have an error of {error:.3g}, against a norm of {magnitude:.3g}")


def measure_changes(function: Callable[[], None], outputs: TensorGroups) -> dict[str, Tensor]:
    """Return what `function` adds to a sample of each group of `outputs`, with 0 for a non-finite value."""
    before = sample_values(outputs)
    function()
    return {name: (after - before[name]).nan_to_num_(0, 0, 0) for name, after in sample_values(outputs).items()}


def sample_values(outputs: TensorGroups) -> dict[str, Tensor]:
    """Return evenly spaced values of each group's tensors, as one vector."""
    samples = {}
    for name, group in outputs.items():
        parts = [tensor.detach().flatten()[:: 1 + tensor.numel() // MAX_COMPARED_VALUES].float() for tensor in group]
        if parts:
            samples[name] = torch.cat(parts)
    return samples
