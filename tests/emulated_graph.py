"""CUDA graphs emulated on the CPU: a capture records operators and their tensors, and a replay runs no other Python."""

from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from cpg3d.training import engine


class EmulatedGraph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("operation not permitted when stream is capturing")
        result = operator(*args, **kwargs or {})
        if operator.namespace == "aten" and not operator.is_view:
            self.calls.append((operator, args, kwargs or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        for operator, args, kwargs, result in self.calls:
            for static, value in zip(tree_leaves(result), tree_leaves(operator(*args, **kwargs)), strict=True):
                if isinstance(static, torch.Tensor) and static is not value:
                    static.data.copy_(value)


@contextmanager
def record_operators(graph, pool=None, stream=None, capture_error_mode="global"):
    with graph:
        yield


def emulate_cuda_graphs(monkeypatch):
    stream = SimpleNamespace(wait_stream=lambda other: None, device=torch.device("cpu"))
    replacements = {
        "CUDAGraph": EmulatedGraph,
        "graph": record_operators,
        "graph_pool_handle": lambda: (0, 1),
        "Stream": lambda: stream,
        "current_stream": lambda: stream,
        "stream": nullcontext,
        "get_sync_debug_mode": lambda: 0,
        "set_sync_debug_mode": lambda mode: None,
    }
    for name, replacement in replacements.items():
        monkeypatch.setattr(torch.cuda, name, replacement)
    monkeypatch.setattr(torch._C, "_cuda_endAllocateToPool", lambda device_index, pool: None, raising=False)
    should_capture = engine.should_capture
    monkeypatch.setattr(
        engine,
        "should_capture",
        lambda config, device, has_caller_code: should_capture(config, torch.device("cuda"), has_caller_code),
    )
