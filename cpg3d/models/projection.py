"""Pixel-aligned skip connections: each voxel samples the image features at its projection through a camera."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cpg3d.geometry.camera import project_points
from cpg3d.models.layers import add_norm_act, build_down_block, pool_feature_map
from cpg3d.models.pose import PoseEstimate, PoseHead

PROJECTED_RESOLUTIONS = (16, 8, 4)
CONV_RESOLUTION = 8
"""The resolution of the only skip that ends with a 3^3 convolution."""
SHARED_WIDTH = 64
"""The channels of the feature map that all levels read."""
PIXEL_STEM_IMAGE_SIZE = 64
PIXEL_STEM_WIDTH = 16


def build_voxel_centres(resolution: int) -> Tensor:
    """Return (resolution^3, 3) points in the unit cube centred at the origin."""
    coordinates = (torch.arange(resolution) + 0.5) / resolution - 0.5
    return torch.cartesian_prod(coordinates, coordinates, coordinates)


def project_voxel_centres(cameras: Tensor, centres: Tensor) -> tuple[Tensor, Tensor]:
    """Project (n, 3) `centres` through (B, 3, 4) `cameras`.

    Return their (B, n, 2) image coordinates, and (B, n) depth offsets: the origin's depth minus each centre's.
    """
    with torch.autocast(cameras.device.type, enabled=False):
        coordinates, depths = project_points(cameras, centres)
    origin_depths = cameras[:, 2, 3:]
    # A NaN coordinate crashes the backward pass of `grid_sample` on a CPU. A NaN depth still skips the step.
    return coordinates.nan_to_num(), origin_depths - depths


class ProjectedSkip(nn.Module):
    """The skip of one resolution. Each voxel also gets the features of its reflection in z, the usual symmetry axis."""

    centres: Tensor
    identity: Tensor

    def __init__(self, resolution: int, width: int, finer_width: int | None) -> None:
        """`finer_width` is the width of the skip at twice the resolution, if there is one."""
        super().__init__()
        self.resolution = resolution
        self.register_buffer("centres", build_voxel_centres(resolution), persistent=False)
        self.register_buffer("identity", torch.eye(width), persistent=False)
        self.proj = nn.Linear(SHARED_WIDTH, width)
        self.depth_embed = nn.Parameter(torch.empty(width).uniform_(-1, 1))
        self.mirror_proj = nn.Linear(2 * width, width)
        self.downsample = build_down_block(finer_width, width) if finer_width else None
        self.conv: nn.Module = nn.Identity()
        if resolution == CONV_RESOLUTION:
            self.conv = add_norm_act(nn.Conv3d(width, width, 3, padding=1, bias=False), width)

    def forward(self, feature_map: Tensor, cameras: Tensor, finer_skip: Tensor | None) -> Tensor:
        """Map a (B, width, H, W) `feature_map`, to which `proj` is already applied, to (B, width, n, n, n)."""
        coordinates, depth_offsets = project_voxel_centres(cameras, self.centres)
        sampled = F.grid_sample(feature_map.float(), coordinates[:, None], padding_mode="border", align_corners=False)

        # One product adds the depth embedding and moves the channels last. On a CPU, it is faster than a copy.
        sampled = torch.cat([sampled.flatten(2), depth_offsets[:, None]], dim=1)
        weight = torch.cat([self.identity, self.depth_embed[None]])
        volume = sampled.mT @ weight.expand(len(sampled), -1, -1)
        volume = volume.unflatten(1, (self.resolution,) * 3)  # (B, x, y, z, width)

        activated = F.gelu(volume)
        mirrored = activated.flip(3)
        # This equals torch.minimum(activated, mirrored), and has a cheaper backward pass.
        minimum = activated - F.relu(activated - mirrored)
        volume = volume + self.mirror_proj(torch.cat([mirrored, minimum], dim=-1))

        volume = volume.permute(0, 4, 1, 2, 3)
        if self.downsample:
            volume = volume + self.downsample(finer_skip)
        return self.conv(volume)


class Projection(nn.Module):
    def __init__(self, in_channels: int, widths: dict[int, int]) -> None:
        """`in_channels` is the sum over the backbone's maps. `widths` is by skip resolution, finest first."""
        super().__init__()
        self.pose = PoseHead(in_channels)
        self.shared_proj = nn.Sequential(nn.Linear(in_channels, SHARED_WIDTH), nn.GELU())
        self.levels: Any = nn.ModuleList(
            ProjectedSkip(resolution, width, widths.get(2 * resolution)) for resolution, width in widths.items()
        )
        # The backbone's maps are too coarse for silhouettes, so the finest skip also gets features of the pixels.
        self.pixel_stem = nn.Sequential(
            nn.Conv2d(3, PIXEL_STEM_WIDTH, kernel_size=4, stride=2, padding=1, bias=False),
            nn.BatchNorm2d(PIXEL_STEM_WIDTH),
            nn.ReLU(inplace=True),
            nn.Conv2d(PIXEL_STEM_WIDTH, widths[max(widths)], kernel_size=3, padding=1),
        )

    def encode_images(self, images: Tensor, feature_maps: list[Tensor]) -> tuple[PoseEstimate, list[Tensor]]:
        """Return the pose estimate, and a (B, width, H, W) feature map for each level. Neither needs a camera."""
        size = feature_maps[-2].shape[-1]
        pooled_maps = [pool_feature_map(feature_map, size) for feature_map in feature_maps]
        normalized_maps = [F.layer_norm(pooled.permute(0, 2, 3, 1), [pooled.shape[1]]) for pooled in pooled_maps]
        pixels = torch.cat(normalized_maps, dim=-1)
        shared = self.shared_proj(pixels)
        level_maps = [level.proj(shared).permute(0, 3, 1, 2) for level in self.levels]
        resized_images = F.interpolate(images, PIXEL_STEM_IMAGE_SIZE, mode="bilinear")
        pixel_features = self.pixel_stem(resized_images - 0.5)
        pose = self.pose(pixels)
        level_maps[0] = pixel_features + F.interpolate(level_maps[0], pixel_features.shape[-1], mode="bilinear")
        return pose, level_maps

    def forward(self, level_maps: list[Tensor], cameras: Tensor) -> dict[int, Tensor]:
        """Project the maps from `encode_images` through (B, 3, 4) `cameras`. Return the skips by resolution."""
        skips: dict[int, Tensor] = {}
        for level, feature_map in zip(self.levels, level_maps, strict=True):
            skips[level.resolution] = level(feature_map, cameras, skips.get(2 * level.resolution))
        return skips
