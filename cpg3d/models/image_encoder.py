"""The image encoder: a feature vector, and up to four skip connections to the decoder."""

from typing import NamedTuple

from torch import Tensor, nn

from cpg3d.config.schema import ModelConfig
from cpg3d.models.backbone import Backbone
from cpg3d.models.layers import pool_feature_map
from cpg3d.models.pose import PoseEstimate
from cpg3d.models.projection import PROJECTED_RESOLUTIONS, Projection

POOLED_SIZE = 4
"""The height and width to which the head pools the last feature map."""
POOLED_WIDTH = 128
"""The head's channels at each pooled pixel."""
SKIP_RESOLUTIONS = (16, 8, 4, 2)
"""The resolution of the decoder's volume that each backbone stage connects to, shallow to deep."""


class ImageEncoding(NamedTuple):
    features: Tensor
    """(B, F)."""
    skips: dict[int, Tensor]
    """The (B, C, n, n, n) skips that need no camera, by their resolution n."""
    pose: PoseEstimate | None
    unprojected: list[Tensor]
    """The (B, C, H, W) feature maps that are projected to the other skips, given a camera."""

    def select_samples(self, indices: Tensor) -> "ImageEncoding":
        """Return a copy whose `skips` and `unprojected` hold the samples at `indices`. Other fields are unchanged."""
        skips = {resolution: skip[indices] for resolution, skip in self.skips.items()}
        unprojected = [feature_map[indices] for feature_map in self.unprojected]
        return self._replace(skips=skips, unprojected=unprojected)


class ReshapedSkip(nn.Module):
    """Reshapes a feature map to a (B, width, n, n, n) volume: channels to x, rows to y, and columns to z."""

    def __init__(self, in_channels: int, width: int, resolution: int) -> None:
        super().__init__()
        self.resolution = resolution
        self.width = width
        self.norm = nn.LayerNorm(in_channels)
        self.proj = nn.Linear(in_channels, resolution * width)

    def forward(self, feature_map: Tensor) -> Tensor:
        pixels = pool_feature_map(feature_map, self.resolution)
        # Image rows increase downwards, and y increases upwards.
        pixels = pixels.flip(2).permute(0, 2, 3, 1)
        pixels = self.norm(pixels)
        pixels = self.proj(pixels)
        volume = pixels.unflatten(-1, (self.resolution, self.width))  # (B, y, z, x, width)
        volume = volume.permute(0, 3, 1, 2, 4).contiguous()
        return volume.permute(0, 4, 1, 2, 3)


class ImageEncoder(nn.Module):
    def __init__(self, config: ModelConfig, backbone: Backbone) -> None:
        super().__init__()
        self.backbone = backbone
        channels = backbone.channels
        projected_widths = {}
        reshaped_widths = {}
        for skip_number in sorted(config.skips):
            stage = skip_number - 1
            resolution = SKIP_RESOLUTIONS[stage]
            width = config.decoder_widths[-skip_number]
            if config.projection and resolution in PROJECTED_RESOLUTIONS:
                projected_widths[resolution] = width
            else:
                reshaped_widths[stage] = width
        self.projection = Projection(sum(channels), projected_widths) if projected_widths else None
        self.skips = nn.ModuleDict()
        for stage, width in reshaped_widths.items():
            self.skips[str(stage)] = ReshapedSkip(channels[stage], width, SKIP_RESOLUTIONS[stage])
        self.head = nn.Sequential(
            nn.LayerNorm(channels[-1]),
            nn.Linear(channels[-1], POOLED_WIDTH),
            nn.GELU(),
            nn.Flatten(),
            nn.Linear(POOLED_WIDTH * POOLED_SIZE**2, config.features),
        )

    def forward(self, images: Tensor, feature_maps: list[Tensor] | None = None) -> ImageEncoding:
        """Encode (B, 3, S, S) `images`. Pass the backbone's `feature_maps` if they are already computed."""
        feature_maps = feature_maps or self.backbone(images)
        skips = {SKIP_RESOLUTIONS[int(stage)]: skip(feature_maps[int(stage)]) for stage, skip in self.skips.items()}
        pose = None
        unprojected: list[Tensor] = []
        if self.projection:
            pose, unprojected = self.projection.encode_images(images, feature_maps)
        pooled = pool_feature_map(feature_maps[-1], POOLED_SIZE)
        features = self.head(pooled.permute(0, 2, 3, 1))
        return ImageEncoding(features, skips, pose, unprojected)

    def compute_skips(self, encoding: ImageEncoding, cameras: Tensor | None) -> dict[int, Tensor]:
        """Return all skips by resolution. A model with projected skips needs (B, 3, 4) `cameras`."""
        projected_skips = self.projection(encoding.unprojected, cameras) if self.projection else {}
        return encoding.skips | projected_skips
