"""The forward and backward passes of one step, from static input buffers to static gradient buffers."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.func import functional_call

from cpg3d.data.dataset import Batch
from cpg3d.models.losses import LOSS_NAMES
from cpg3d.runtime.devices import DTYPES
from cpg3d.training.objective import ModelWithLoss

AUTOCAST_LAYERS = (nn.Linear, nn.Conv2d, nn.Conv3d, nn.ConvTranspose3d)
"""Exact types, since a subclass may compute with its weight in fp32."""
BUFFER_ALIGNMENT = 4
"""In elements. Multi-tensor kernels use vector loads only at 16-byte boundaries."""


class GradientPass:
    """Computes this rank's mean losses and gradients. `run` rebinds no tensor, so that it can be captured."""

    def __init__(self, objective: ModelWithLoss, loss_scale: Tensor) -> None:
        self.objective = objective
        self.loss_scale = loss_scale
        self.batches: list[Batch] = []
        self.losses = loss_scale.new_zeros(len(LOSS_NAMES) + len(objective.terms))
        trained = {name: parameter for name, parameter in objective.named_parameters() if parameter.requires_grad}
        self.flat_gradient, self.gradients = allocate_flat_buffer(list(trained.values()))
        self.cast_weights = create_cast_weights(objective)
        self.leaves = [self.cast_weights.get(name, parameter) for name, parameter in trained.items()]
        self.master_weights = [parameter for name, parameter in trained.items() if name in self.cast_weights]
        self.trained_cast_weights = [self.cast_weights[name] for name in trained if name in self.cast_weights]

    def set_batches(self, batches: Sequence[Batch]) -> None:
        """Copy a step's batches into the static input buffers, which the first call allocates."""
        if not self.batches:
            device = self.losses.device
            self.batches = [Batch._make(torch.empty_like(field, device=device) for field in batch) for batch in batches]
        for static_batch, batch in zip(self.batches, batches, strict=True):
            copy_tensors(static_batch, batch)

    def run(self) -> None:
        """Overwrite `losses` and `gradients`. The gradients are multiplied by `loss_scale`."""
        copy_tensors(self.trained_cast_weights, self.master_weights)
        batch_losses = [self.compute_batch_gradients(self.batches[0])]
        for batch in self.batches[1:]:
            accumulated = self.flat_gradient.clone()
            batch_losses.append(self.compute_batch_gradients(batch))
            self.flat_gradient.add_(accumulated)
        torch.mean(torch.stack(batch_losses), dim=0, out=self.losses)

    def compute_batch_gradients(self, batch: Batch) -> Tensor:
        """Write one batch's gradients, and return its losses. An unused parameter gets a zero gradient."""
        losses = functional_call(self.objective, self.cast_weights, (batch,), tie_weights=False)
        # A non-finite loss makes the gradients NaN, so averaging them informs every rank.
        scale = self.loss_scale / len(self.batches) + 0 * losses[0].detach()
        gradients = torch.autograd.grad(losses[0], self.leaves, scale, materialize_grads=True)
        copy_tensors(self.gradients, gradients)
        return losses.detach()


def allocate_flat_buffer(tensors: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
    """Return one flat buffer of zeros, and a view of it with the shape and strides of each of `tensors`."""
    sizes = [tensor.numel() + -tensor.numel() % BUFFER_ALIGNMENT for tensor in tensors]
    flat = tensors[0].new_zeros(sum(sizes))
    chunks = zip(flat.split(sizes), tensors, strict=True)
    return flat, [chunk.as_strided(tensor.shape, tensor.stride()) for chunk, tensor in chunks]


def create_cast_weights(objective: ModelWithLoss) -> dict[str, Tensor]:
    """Return low-precision copies of the weights that autocast would cast one kernel at a time, by name.

    The gate computes in fp32 and a caller's part may do so, so both keep their fp32 weights. So does a frozen backbone
    on a CPU, where the feature cache usually replaces it.
    """
    if objective.precision == "fp32":
        return {}
    model = objective.model
    part_names = ["image_encoder.backbone" if name == "backbone" else name for name in model.parts]
    excluded_prefixes = tuple(f"model.{name}." for name in ("gate", *part_names))
    weights: dict[str, Tensor] = {}
    for layer_name, layer in objective.named_modules():
        if type(layer) not in AUTOCAST_LAYERS:
            continue
        for name, parameter in layer.named_parameters(layer_name):
            if not name.startswith(excluded_prefixes) and (parameter.requires_grad or not parameter.is_cpu):
                weights[name] = nn.Parameter(parameter.to(DTYPES[objective.precision]), parameter.requires_grad)
    return weights


@torch.no_grad()
def copy_tensors(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copy and cast with multi-tensor kernels, each of which needs uniform dtypes and pairwise equal strides."""
    groups: dict[object, list[tuple[Tensor, Tensor]]] = defaultdict(list)
    for target, source in zip(targets, sources, strict=True):
        dimensions = zip(target.shape, target.stride(), source.stride(), strict=True)
        has_equal_strides = all(size == 1 or first == second for size, first, second in dimensions)
        groups[target.dtype, source.dtype, has_equal_strides].append((target, source))
    for pairs in groups.values():
        torch._foreach_copy_([target for target, _ in pairs], [source for _, source in pairs])
