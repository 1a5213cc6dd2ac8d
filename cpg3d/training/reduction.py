"""Passing gradients that are already computed to DDP or DeepSpeed, which own the collectives."""

import inspect
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from cpg3d.training.gradients import copy_tensors


class GradientSource(nn.Module):
    """A module whose backward pass yields given gradients. DDP or DeepSpeed wraps it in place of the model.

    Its parameters share the model's storage but not its autograd nodes. The wrapper's hooks, which are bound to the
    default stream, therefore never run inside a capture, and Dynamo does not split the model's graph at DDP's buckets.
    """

    def __init__(self, parameters: Iterable[nn.Parameter]) -> None:
        super().__init__()
        self.aliases = nn.ParameterList(
            nn.Parameter(parameter.data, parameter.requires_grad) for parameter in parameters
        )
        self.trained = [alias for alias in self.aliases if alias.requires_grad]
        self.gradients: Sequence[Tensor] = ()
        """One for each of `trained`."""

    def forward(self) -> Tensor:
        """Return a scalar to call `backward` on."""
        return YieldGradients.apply(self.gradients, *self.trained)


class YieldGradients(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, gradients: Sequence[Tensor], *parameters: Tensor) -> Tensor:
        context.gradients = gradients
        return gradients[0].new_zeros(())

    @staticmethod
    def backward(context: Any, output_gradient: Tensor) -> tuple[Tensor | None, ...]:
        # Autograd adopts a tensor that has no other reference as `.grad`, and would clone the original.
        return None, *(gradient.detach() for gradient in context.gradients)


class DdpReducer:
    """Averages `gradients` over the ranks, in place."""

    def __init__(self, parameters: Iterable[nn.Parameter], gradients: Sequence[Tensor]) -> None:
        self.source = GradientSource(parameters)
        self.source.gradients = gradients
        # torch 2.11, which GPU images ship, lacks this option.
        has_batched_copy = "batched_grad_copy" in inspect.signature(DistributedDataParallel).parameters
        options: dict[str, Any] = {"batched_grad_copy": True} if has_batched_copy else {}
        self.ddp = DistributedDataParallel(self.source, gradient_as_bucket_view=True, **options)

    def average_gradients(self) -> None:
        self.ddp().backward()
        averages: list[Any] = [alias.grad for alias in self.source.trained]
        copy_tensors(self.source.gradients, averages)
        for alias in self.source.trained:
            alias.grad = None
