"""The training losses, computed in fp32 whatever the precision of the network.

The terms `l2d`, `l3d`, `decoder` and `refiner` are the paper's L2D, L3D, Lo and Lr.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import functional as F

from cpg3d.config.schema import LossConfig

if TYPE_CHECKING:
    from cpg3d.models.cpg3d import Prediction

LossTerm = Callable[["Prediction", dict[str, Tensor]], Tensor]
"""A user-defined loss term. It maps the prediction and the batch to a scalar."""
LOSS_NAMES = ("loss", "l2d", "l3d", "decoder", "refiner", "pose", "gate")
"""The total, followed by its terms."""
LOSS_LABELS = {"decoder": "decoder_loss", "refiner": "refiner_loss"}
"""The display names that differ from LOSS_NAMES, for the console, trackers and reports."""
GRID_DIMS = (1, 2, 3)
"""The spatial axes of (B, N, N, N) grids."""
CPU_CHUNK_VOXELS = 2**18
"""The voxels that VoxelLoss processes at a time on a CPU, so that its intermediate tensors stay in the cache."""
PROBABILITY_EPSILON = 1e-4
"""Bounds the BCE of a probability that is exactly 0 or 1."""
MASK_BCE_WEIGHT = 2
MASK_DICE_SMOOTHING = 20
"""In pixels. It keeps the Dice score of an empty mask defined."""


def compute_losses(
    prediction: "Prediction",
    targets: Tensor,
    labels: Tensor,
    prior_labels: Tensor,
    poses: Tensor | None,
    config: LossConfig,
    voxel_loss: Callable[[Tensor, Tensor, float], Tensor] | None = None,
    gate: Tensor | None = None,
) -> Tensor:
    """Return the weighted total and the unweighted terms, in the order of LOSS_NAMES. A missing part's term is 0.

    `targets` is (B, N, N, N), `labels` (B,), `prior_labels` (B, P) and `poses` (B, 7). `voxel_loss` replaces
    VoxelLoss, and `gate` is the result of `Gate.compute_loss`.
    """
    voxel_loss = voxel_loss or VoxelLoss.apply
    with torch.autocast(targets.device.type, enabled=False):
        zero = targets.new_zeros((), dtype=torch.float32)
        l2d = zero
        if prediction.image_classes is not None:
            l2d = F.cross_entropy(prediction.image_classes.float(), labels)
        elif prediction.image_features is not None:
            l2d = compute_image_loss(prediction.image_features.float(), config.temperature)
        l3d = zero
        if prediction.prior_classes is not None:
            l3d = F.cross_entropy(prediction.prior_classes.float().flatten(0, 1), prior_labels.flatten())
        decoder = voxel_loss(prediction.coarse, targets, config.dice)
        refiner = zero
        if prediction.refined is not None:
            refiner = voxel_loss(prediction.refined, targets, config.dice)
        pose = zero
        if prediction.pose and poses is not None:
            pose = prediction.pose.compute_loss(poses)
        if gate is None:
            gate = zero
        total = (
            config.l2d * l2d
            + config.l3d * l3d
            + config.decoder * decoder
            + config.refiner * refiner
            + config.pose * pose
            + gate  # It has no weight, since its gradient reaches only the gate's parameters.
        )
        return torch.stack([total, l2d, l3d, decoder, refiner, pose, gate])


def compute_image_loss(features: Tensor, temperature: float | None) -> Tensor:
    """Equation 1 of the paper: instance discrimination between the (B, F) `features` of a batch."""
    if temperature is not None:
        features = F.normalize(features, dim=1) / temperature**0.5
    similarities = features @ features.T
    return -similarities.log_softmax(dim=1).diagonal().mean()


def compute_dice_score(
    probabilities: Tensor, targets: Tensor, smoothing: float = 0.0, is_squared: bool = False
) -> Tensor:
    """Return the soft Dice coefficient of each sample, (B,). With `is_squared`, the denominator sums squares."""
    dims = tuple(range(1, probabilities.ndim))
    numerator = 2 * (probabilities * targets).sum(dims)
    if is_squared:
        probabilities = probabilities.square()
        targets = targets.square()
    denominator = (probabilities + targets).sum(dims)
    if smoothing:
        numerator = numerator + smoothing
        denominator = denominator + smoothing
    return numerator / denominator


def compute_probability_loss(probabilities: Tensor, targets: Tensor) -> Tensor:
    """Return the mean Dice loss plus the mean BCE, for (B, ...) `probabilities` that have no logits."""
    dice_losses = 1 - compute_dice_score(probabilities, targets)
    likelihoods = torch.lerp(1 - probabilities, probabilities, targets)
    bce = -(likelihoods + PROBABILITY_EPSILON).log().mean()
    return dice_losses.mean() + bce


def compute_mask_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """Return weighted BCE plus the Dice loss of (B, H, W) masks. Dice gives small and thin objects equal weight."""
    dice_scores = compute_dice_score(logits.sigmoid(), targets, MASK_DICE_SMOOTHING, is_squared=True)
    bce = F.binary_cross_entropy_with_logits(logits, targets)
    return MASK_BCE_WEIGHT * bce + 1 - dice_scores.mean()


class VoxelLoss(torch.autograd.Function):
    """The mean BCE of (B, N, N, N) logits, plus `dice_weight` times the mean Dice loss.

    The forward pass computes the gradient analytically. It saves one grid in the dtype of the logits, where autograd
    would save several in fp32.
    """

    @staticmethod
    def forward(context: Any, logits: Tensor, targets: Tensor, dice_weight: float) -> Tensor:
        batch_size = len(logits)
        chunk_size = batch_size
        if logits.is_cpu and not torch.compiler.is_compiling():
            chunk_size = max(1, CPU_CHUNK_VOXELS // logits[0].numel())
        grad_logits = logits.new_empty(logits.shape)
        chunk_losses = []
        for start in range(0, batch_size, chunk_size):
            chunk = slice(start, start + chunk_size)
            loss, gradient = compute_loss_and_gradient(logits[chunk], targets[chunk], dice_weight)
            grad_logits[chunk] = gradient
            chunk_losses.append(loss)
        context.save_for_backward(grad_logits)
        return torch.stack(chunk_losses).sum() / logits.numel()

    @staticmethod
    def backward(context: Any, grad_output: Tensor) -> tuple[Tensor, None, None]:
        (grad_logits,) = context.saved_tensors
        return grad_logits * (grad_output / grad_logits.numel()), None, None


def compute_loss_and_gradient(logits: Tensor, targets: Tensor, dice_weight: float) -> tuple[Tensor, Tensor]:
    """Return VoxelLoss of a chunk and its gradient, both multiplied by `logits.numel()`. Buffers are reused."""
    dtype = torch.promote_types(logits.dtype, torch.float32)
    logits = logits.to(dtype, copy=True)
    targets = targets.to(dtype)
    probabilities = logits.sigmoid()

    # BCE is -x * t + log(1 + e^x), and log(1 + e^x) is max(x, 0) - log(max(p, 1 - p)).
    buffer = logits * targets
    loss = -buffer.sum() + logits.relu_().sum()
    max_probabilities = torch.sub(probabilities, 0.5, out=buffer).abs_().add_(0.5)
    loss = loss - max_probabilities.log_().sum()
    gradient = torch.sub(probabilities, targets, out=logits)

    if dice_weight:
        weight = dice_weight * logits[0].numel()
        volumes = probabilities.sum(GRID_DIMS, keepdim=True) + targets.sum(GRID_DIMS, keepdim=True)
        intersections = torch.mul(probabilities, targets, out=buffer).sum(GRID_DIMS, keepdim=True)
        half_scores = intersections / volumes
        loss = loss + weight * (1 - 2 * half_scores).sum()
        grad_probabilities = torch.sub(half_scores, targets, out=buffer).mul_(2 * weight / volumes)
        sigmoid_derivative = probabilities.addcmul_(probabilities, probabilities, value=-1)
        gradient.addcmul_(grad_probabilities, sigmoid_derivative)
    return loss, gradient
