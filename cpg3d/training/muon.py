"""Muon (Jordan et al., 2024): momentum whose update of each weight matrix is orthogonalized.

`torch.optim.Muon` takes no convolution kernels, computes in bf16, which is slow on many CPUs, and cannot skip a step by
a flag on the device, as a CUDA graph requires.
"""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from cpg3d.models.cpg3d import CPG3D
from cpg3d.training.gradients import allocate_flat_buffer, copy_tensors

MOMENTUM = 0.95
MOMENTUM_PREFIX = "momentum."
LEARNING_RATE_SCALE = 3
"""The multiple of the run's learning rate that Muon uses, also for the weight decay."""
UPDATE_RMS = 0.2
"""The root mean square of an update at a learning rate of 1. It is about that of Adam's updates."""
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)
NEWTON_SCHULZ_STEP_COUNT = 5
NORM_EPSILON = 1e-12
MATRIX_MODULES = ("image_encoder.projection.", "decoder.blocks.", "refiner.")
"""The modules that Muon trains. The others are pretrained, or are so wide that orthogonalizing would slow the step."""


def select_muon_parameters(model: CPG3D) -> dict[str, nn.Parameter]:
    """Return the trained matrices and kernels of MATRIX_MODULES by name, except output layers and a caller's parts."""
    return {
        name: parameter
        for name, parameter in model.named_parameters()
        if name.startswith(MATRIX_MODULES)
        and name.partition(".")[0] not in model.parts
        and ".head." not in name
        and parameter.requires_grad
        and parameter.ndim > 1
    }


def orthogonalize_matrix(matrix: Tensor) -> Tensor:
    """Return `matrix` with the same singular vectors, and singular values near 1. A zero matrix stays zero."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalize_matrix(matrix.T).T
    linear, cubic, quintic = NEWTON_SCHULZ_COEFFICIENTS
    matrix = matrix / matrix.norm().clamp(min=NORM_EPSILON)
    for _ in range(NEWTON_SCHULZ_STEP_COUNT):
        gram = matrix @ matrix.T
        polynomial = torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic)
        matrix = torch.addmm(matrix, polynomial, matrix, beta=linear)
    return matrix


class Muon:
    """Updates `parameters` from their `.grad`, in place and without reading a value on the host."""

    def __init__(self, parameters: Mapping[str, nn.Parameter], weight_decay: float) -> None:
        self.names = list(parameters)
        self.parameters: list[Tensor] = list(parameters.values())
        self.weight_decay = weight_decay
        self.flat_momentum, self.momentums = allocate_flat_buffer(self.parameters)
        self.flat_direction, self.directions = allocate_flat_buffer(self.parameters)
        self.learning_rate = self.flat_momentum.new_zeros(())
        """The run's, before LEARNING_RATE_SCALE."""

    @torch.no_grad()
    def step(self, loss_scale: Tensor, is_skipped: Tensor) -> None:
        """Take a step, unless the boolean scalar `is_skipped` is true. The gradients are multiplied by `loss_scale`."""
        gradients = [parameter.grad for parameter in self.parameters if parameter.grad is not None]
        copy_tensors(self.directions, gradients)
        gradient = self.flat_direction.masked_fill_(is_skipped, 0).div_(loss_scale)
        self.flat_momentum.lerp_(gradient, (1 - MOMENTUM) * ~is_skipped)
        # This is Nesterov's momentum. It overwrites `directions`.
        gradient.lerp_(self.flat_momentum, MOMENTUM)

        learning_rate = LEARNING_RATE_SCALE * self.learning_rate * ~is_skipped
        torch._foreach_mul_(self.parameters, 1 - self.weight_decay * learning_rate)
        for parameter, direction in zip(self.parameters, self.directions, strict=True):
            update = orthogonalize_matrix(direction.flatten(1))
            # An orthogonal matrix has a root mean square of 1 / sqrt(its longer side).
            update_scale = UPDATE_RMS * max(update.shape) ** 0.5
            parameter.addcmul_(update.reshape(parameter.shape), learning_rate, value=-update_scale)

    def state_dict(self) -> dict[str, Tensor]:
        # The momentums are cloned, because safetensors rejects tensors that share a buffer.
        pairs = zip(self.names, self.momentums, strict=True)
        return {MOMENTUM_PREFIX + name: momentum.clone() for name, momentum in pairs}

    def load_state_dict(self, state_dict: Mapping[str, Tensor]) -> None:
        for name, momentum in zip(self.names, self.momentums, strict=True):
            momentum.copy_(state_dict[MOMENTUM_PREFIX + name])
