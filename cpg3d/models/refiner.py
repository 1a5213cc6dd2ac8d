"""The refiner: a U-Net that adds a residual to the decoder's logits."""

from torch import Tensor, nn

from cpg3d.config.schema import ModelConfig
from cpg3d.models.layers import add_norm_act, build_down_block, build_up_block, depth_to_space, space_to_depth

UNET_RESOLUTION = 16


class Refiner(nn.Module):
    """The U-Net runs at 16^3 for every output resolution, with blocks of voxels as channels, which bounds memory."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.factor = config.resolution // UNET_RESOLUTION
        width = config.refiner_width
        self.stem = add_norm_act(nn.Conv3d(self.factor**3, width, 1, bias=False), width)
        self.down8 = build_down_block(width, 2 * width)
        self.down4 = build_down_block(2 * width, 4 * width)
        self.up8 = build_up_block(4 * width, 2 * width)
        self.up16 = build_up_block(2 * width, width)
        self.head = nn.Conv3d(width, self.factor**3, 1)

    def forward(self, logits: Tensor) -> Tensor:
        """Map (B, N, N, N) logits to refined logits of the same shape."""
        volume = space_to_depth(logits, self.factor).sigmoid()
        volume = self.stem(volume)
        volume = self.forward_features(volume)
        volume = self.head(volume)
        return logits + depth_to_space(volume, self.factor)

    def forward_features(self, volume16: Tensor) -> Tensor:
        """Apply the U-Net to (B, width, 16, 16, 16)."""
        volume8 = self.down8(volume16)
        volume4 = self.down4(volume8)
        volume8 = volume8 + self.up8(volume4)
        return volume16 + self.up16(volume8)
