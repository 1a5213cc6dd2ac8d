"""3D layers that halve or double the resolution, with a kernel size of 4, a stride of 2 and a padding of 1.

torch's convolution kernels are slow with one channel, so those layers use an equivalent space-to-depth form.
"""

from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cpg3d.runtime.devices import get_compute_dtype

DTYPES_BY_ITEM_SIZE = {2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}
"""A dtype for each size in bytes, to copy several adjacent elements as one."""


def pool_feature_map(feature_map: Tensor, size: int) -> Tensor:
    """Average (B, C, H, H) to (B, C, size, size)."""
    if feature_map.shape[-1] == size:
        return feature_map
    return F.adaptive_avg_pool2d(feature_map, size)


def upsample_grid(grid: Tensor, resolution: int) -> Tensor:
    """Interpolate (B, n, n, n) trilinearly to `resolution`."""
    if grid.shape[-1] == resolution:
        return grid
    return F.interpolate(grid[:, None], resolution, mode="trilinear")[:, 0]


class GridStem(nn.Module):
    """Conv3d(1, out_channels, 4, 2, 1) on a (B, N, N, N) grid, as a kernel of size 2 over blocks of 2^3 voxels."""

    def __init__(self, out_channels: int) -> None:
        super().__init__()
        self.conv = nn.Conv3d(2**3, out_channels, 2)

    def forward(self, grid: Tensor) -> Tensor:
        grid = F.pad(grid, (1,) * 6)
        blocks = space_to_depth(grid, 2)
        return self.conv(blocks.to(get_compute_dtype(self.conv.weight)))


class GridHead(nn.Module):
    """ConvTranspose3d(in_channels, 1, 4, 2, 1) to (B, 2N, 2N, 2N), as a kernel of size 2 that outputs 2^3 blocks."""

    def __init__(self, in_channels: int, initial_bias: float) -> None:
        super().__init__()
        self.conv = nn.Conv3d(in_channels, 2**3, 2, padding=1, bias=False)
        self.bias = nn.Parameter(self.conv.weight.new_full((1,), initial_bias))

    def forward(self, volume: Tensor) -> Tensor:
        blocks = F.conv3d(volume, self.conv.weight, self.bias.expand(2**3), padding=1)
        grid = depth_to_space(blocks, 2)
        return grid[:, 1:-1, 1:-1, 1:-1]


def add_norm_act(layer: nn.Module, channels: int) -> nn.Sequential:
    """Return `layer`, followed by BatchNorm and ReLU."""
    return nn.Sequential(layer, nn.BatchNorm3d(channels), nn.ReLU(inplace=True))


def build_down_block(in_channels: int, out_channels: int) -> nn.Sequential:
    conv = nn.Conv3d(in_channels, out_channels, kernel_size=4, stride=2, padding=1, bias=False)
    return add_norm_act(conv, out_channels)


def build_up_block(in_channels: int, out_channels: int) -> nn.Sequential:
    conv = nn.ConvTranspose3d(in_channels, out_channels, kernel_size=4, stride=2, padding=1, bias=False)
    return add_norm_act(conv, out_channels)


def space_to_depth(grid: Tensor, factor: int) -> Tensor:
    """Rearrange (B, N, N, N) to channels-last (B, factor^3, n, n, n), where n is N / factor."""
    return BlockPermutation.apply(grid, factor).permute(0, 4, 1, 2, 3)


def depth_to_space(blocks: Tensor, factor: int) -> Tensor:
    """The inverse of `space_to_depth`."""
    return BlockPermutation.apply(blocks.permute(0, 2, 3, 4, 1), factor)


class BlockPermutation(torch.autograd.Function):
    """`permute_blocks` with its inverse as the gradient, so that the backward pass also uses the fast CPU copy."""

    @staticmethod
    def forward(context: Any, tensor: Tensor, factor: int) -> Tensor:
        context.factor = factor
        return permute_blocks(tensor, factor)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return permute_blocks(gradient, context.factor), None


def permute_blocks(tensor: Tensor, factor: int) -> Tensor:
    """Rearrange a (B, N, N, N) grid to (B, n, n, n, factor^3) blocks, or such blocks to a grid. N is n * factor."""
    batch_size = len(tensor)
    is_grid = tensor.ndim == 4
    output_shape: tuple[int, ...]
    if is_grid:
        n = tensor.shape[1] // factor
        split_shape = (batch_size, n, factor, n, factor, n, -1)
        axis_order = (0, 1, 3, 5, 2, 4, 6)
        output_shape = (batch_size, n, n, n, factor**3)
    else:
        n = tensor.shape[1]
        split_shape = (batch_size, n, n, n, factor, factor, -1)
        axis_order = (0, 1, 4, 2, 5, 3, 6)
        output_shape = (batch_size, n * factor, n * factor, n * factor)

    wide_dtype = DTYPES_BY_ITEM_SIZE.get(factor * tensor.element_size())
    if not tensor.is_cpu or not wide_dtype or torch.compiler.is_compiling():
        return tensor.reshape(split_shape).permute(axis_order).reshape(output_shape)

    # A CPU copy is slow when its innermost loop is short. So a block's voxels along z are viewed as one wide element,
    # and for the smallest blocks the loops over x and y are moved outside the copy.
    source = tensor.contiguous().view(wide_dtype).reshape(split_shape).permute(axis_order)
    output = tensor.new_empty(output_shape)
    target = output.view(wide_dtype).view(source.shape)
    if is_grid and factor == 2:
        for x, y in product(range(2), repeat=2):
            target[..., x, y, :] = source[..., x, y, :]
    else:
        target.copy_(source)
    return output
