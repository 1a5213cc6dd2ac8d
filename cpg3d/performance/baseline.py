"""The baseline: the same model, losses and augmentation, written with standard PyTorch layers.

It shares no arithmetic with the optimized forms that it replaces, so the tests use it as their reference.
"""

from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.transforms.v2 import ColorJitter
from torchvision.transforms.v2 import functional as transforms

from cpg3d.config.schema import Config
from cpg3d.data.dataset import Batch
from cpg3d.data.transforms import unpack_bits
from cpg3d.models.cpg3d import CPG3D
from cpg3d.models.fusion import MMFusion
from cpg3d.models.layers import GridHead, GridStem

DATASET_LENGTH = 10**9
"""More samples than any measurement reads."""


def build_conv(conv_class: Any, weight: Tensor, bias: Tensor | None, stride: int = 2, padding: int = 1) -> nn.Module:
    """Return a Conv3d or ConvTranspose3d with the given parameters."""
    if conv_class is nn.ConvTranspose3d:
        in_channels, out_channels = weight.shape[:2]
    else:
        out_channels, in_channels = weight.shape[:2]
    conv = conv_class(in_channels, out_channels, weight.shape[-1], stride, padding, bias=False)
    conv.weight = nn.Parameter(weight.detach().contiguous())
    conv.bias = None if bias is None else nn.Parameter(bias.detach())
    return conv


def convert_grid_stem(stem: GridStem) -> nn.Module:
    """Along each axis, an index in the kernel of size 4 is `2 * kernel_index + index_in_block`."""
    weight = stem.conv.weight.reshape(-1, 2, 2, 2, 2, 2, 2)
    weight = weight.permute(0, 4, 1, 5, 2, 6, 3).reshape(-1, 1, 4, 4, 4)
    return nn.Sequential(nn.Unflatten(0, (-1, 1)), build_conv(nn.Conv3d, weight, stem.conv.bias))


def convert_grid_head(head: GridHead) -> nn.Module:
    """The kernel is interleaved as in `convert_grid_stem`, and flipped because the convolution is transposed."""
    weight = head.conv.weight.flip(2, 3, 4).reshape(2, 2, 2, -1, 2, 2, 2)
    weight = weight.permute(3, 4, 0, 5, 1, 6, 2).reshape(-1, 1, 4, 4, 4)
    return nn.Sequential(build_conv(nn.ConvTranspose3d, weight, head.bias), nn.Flatten(0, 1))


def convert_prior_encoder(layers: nn.Sequential) -> nn.Sequential:
    """Return the prior encoder's `layers` with convolutions in place of the GridStem and the first linear layer."""
    stem: Any
    linear: Any
    stem, *blocks, flatten, linear, norm, activation, head = layers
    weight = F.pad(linear.weight.unflatten(1, (-1, 2, 2, 2)), (1,) * 6)
    last_conv = build_conv(nn.Conv3d, weight, None)
    return nn.Sequential(convert_grid_stem(stem), *blocks, last_conv, flatten, norm, activation, head)


class BaselineDecoder(nn.Module):
    def __init__(self, decoder: Any) -> None:
        super().__init__()
        weight = decoder.stem.weight.unflatten(0, (2, 2, 2, -1)).permute(4, 3, 0, 1, 2)
        weight = F.pad(weight, (1,) * 6)
        self.stem = nn.Sequential(build_conv(nn.ConvTranspose3d, weight, None), decoder.stem_norm)
        self.layers = nn.ModuleList([*decoder.blocks, convert_grid_head(decoder.head)])

    def forward(self, feature: Tensor, skips: dict[int, Tensor]) -> Tensor:
        volume = self.stem(feature[..., None, None, None])
        for layer in self.layers:
            resolution = volume.shape[-1]
            if resolution in skips:
                volume = volume + skips[resolution]
            volume = layer(volume)
        return volume


class BaselineRefiner(nn.Module):
    """Strided convolutions replace space-to-depth and its inverse. The constructor modifies `refiner`."""

    def __init__(self, refiner: Any) -> None:
        super().__init__()
        self.refiner = refiner
        block_shape = (refiner.factor,) * 3
        stem_weight = refiner.stem[0].weight.reshape(-1, 1, *block_shape)
        refiner.stem[0] = build_conv(nn.Conv3d, stem_weight, None, stride=refiner.factor, padding=0)
        head_weight = refiner.head.weight.flatten(1).T.reshape(-1, 1, *block_shape)
        self.head = build_conv(nn.ConvTranspose3d, head_weight, None, stride=refiner.factor, padding=0)
        self.block_bias = nn.Parameter(refiner.head.bias.detach().view(block_shape))
        del refiner.head

    def forward(self, logits: Tensor) -> Tensor:
        volume = self.refiner.stem(logits[:, None].sigmoid())
        volume = self.refiner.forward_features(volume)
        residual = self.head(volume)[:, 0]
        block_count = logits.shape[-1] // self.refiner.factor
        return logits + residual + self.block_bias.to(logits.dtype).tile([block_count] * 3)


class BaselineFusion(nn.Module):
    """MM-Fusion as in the paper: each unit projects its own keys and values."""

    def __init__(self, fusion: MMFusion) -> None:
        super().__init__()
        self.fusion = fusion

    def forward(self, features: Tensor) -> Tensor:
        contexts = features.unflatten(-1, (self.fusion.num_tokens, -1)).unbind(1)
        tokens = contexts[-1].float()
        for index, unit in enumerate(self.fusion.units):
            context = contexts[index // self.fusion.units_per_block]
            key, value = unit.kv(context).unflatten(-1, (2, unit.num_heads, -1)).permute(2, 0, 3, 1, 4)
            tokens = unit(tokens, context, key, value)
        return tokens.flatten(1)


def build_baseline_model(model: CPG3D, is_channels_last: bool = False) -> CPG3D:
    """Return a copy of `model` that computes the same function with standard layers."""
    baseline: Any = deepcopy(model)
    if isinstance(baseline.fusion, MMFusion):
        baseline.fusion = BaselineFusion(baseline.fusion)
    baseline.decoder = BaselineDecoder(baseline.decoder)
    if baseline.refiner:
        baseline.refiner = BaselineRefiner(baseline.refiner)
    if baseline.prior_encoder:
        baseline.prior_encoder.layers = convert_prior_encoder(baseline.prior_encoder.layers)
    if is_channels_last:
        return baseline.to_channels_last()
    # The shared layers produce channels-last activations, which would otherwise select the channels-last kernels.
    for layer in baseline.modules():
        if isinstance(layer, nn.Conv2d | nn.Conv3d | nn.ConvTranspose3d):
            layer.register_forward_pre_hook(lambda _, inputs: inputs[0].contiguous())
    return baseline


def compute_baseline_voxel_loss(logits: Tensor, targets: Tensor, dice_weight: float) -> Tensor:
    """Compute VoxelLoss with autograd."""
    logits = logits.to(targets.dtype)
    bce = F.binary_cross_entropy_with_logits(logits, targets)
    if not dice_weight:
        return bce
    probabilities = logits.sigmoid().flatten(1)
    targets = targets.flatten(1)
    dice_scores = 2 * (probabilities * targets).sum(1) / (probabilities.sum(1) + targets.sum(1))
    return bce + dice_weight * (1 - dice_scores.mean())


class BaselineDataset(torch.utils.data.Dataset):
    """Repeats the decoded samples of one batch, and augments each separately on the CPU. Grids stay uint8."""

    def __init__(self, batch: Batch, config: Config) -> None:
        self.images = batch.images
        self.config = config
        self.targets = unpack_bits(batch.targets)
        self.priors = unpack_bits(batch.priors)
        strength = config.augment.colour
        self.jitter = ColorJitter(brightness=strength, contrast=strength, saturation=strength)

    def __len__(self) -> int:
        return DATASET_LENGTH

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return a (3, S, S) image, its (P, 32, 32, 32) priors and its (N, N, N) target."""
        index %= len(self.targets)
        target = self.targets[index]
        colour, alpha = (self.images[index].permute(2, 0, 1) / 255).split([3, 1])
        background = torch.randint(225, 256, (3, 1, 1)) / 255
        image = torch.lerp(background, self.jitter(colour), alpha)
        image = transforms.center_crop(image, round(self.config.model.crop * image.shape[-1]))
        image = transforms.resize(image, [self.config.model.backbone.image_size], antialias=False)
        if torch.rand(()) < self.config.augment.mirror:
            image = image.flip(-1)
            target = target.flip(-1)
        return image, self.priors[index], target
