"""The segmenter network, which predicts the mask of an image's main object."""

import torch
from timm.models.vision_transformer import Block
from torch import Tensor, nn
from torch.nn import functional as F

MASK_SIZE = 88
"""The height and width of the predicted mask."""
TOKEN_GRID_SIZE = 11
"""The height and width of the bottleneck, in tokens."""
EMBED_DIM = 96


def build_conv_block(in_channels: int, out_channels: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(in_channels, out_channels, kernel_size=2 + stride, stride=stride, padding=1, bias=False),
        nn.BatchNorm2d(out_channels),
        nn.ReLU(inplace=True),
    )


class Segmenter(nn.Module):
    """A U-Net with a transformer bottleneck.

    The convolutions recover edges from the pixels. The bottleneck, which also gets a backbone's feature map, selects
    the object. `backbone_channels` is the channel count of that map, or 0 without a backbone.
    """

    def __init__(self, backbone_channels: int) -> None:
        super().__init__()
        self.stem = build_conv_block(3, 8)
        self.downsample = build_conv_block(8, 16, stride=2)
        self.patch_embed = nn.Sequential(build_conv_block(16, 32, stride=2), build_conv_block(32, EMBED_DIM, stride=2))
        self.backbone_proj: nn.Sequential | None = None
        if backbone_channels:
            self.backbone_proj = nn.Sequential(nn.LayerNorm(backbone_channels), nn.Linear(backbone_channels, EMBED_DIM))
        self.pos_embed = nn.Parameter(0.2 * torch.randn(TOKEN_GRID_SIZE**2, EMBED_DIM))
        self.blocks = nn.Sequential(
            Block(EMBED_DIM, num_heads=4, mlp_ratio=2),
            Block(EMBED_DIM, num_heads=4, mlp_ratio=2),
            nn.LayerNorm(EMBED_DIM),
        )
        self.upsample = nn.Sequential(nn.Conv2d(EMBED_DIM, 16 * 4**2, 1), nn.PixelShuffle(4))
        self.decoder = nn.Sequential(build_conv_block(32, 32), nn.Conv2d(32, 8, 1))
        self.head = nn.Sequential(build_conv_block(16, 8), nn.Conv2d(8, 1, 1))

    def forward(self, images: Tensor, last_map: Tensor | None) -> Tensor:
        """Map (B, 3, S, S) `images` in [0, 1] and the backbone's (B, C, H, W) `last_map` to (B, 88, 88) logits."""
        full_skip = self.stem(F.interpolate(images, MASK_SIZE, mode="bilinear") - 0.5)  # (B, 8, 88, 88)
        half_skip = self.downsample(full_skip)  # (B, 16, 44, 44)

        tokens = self.patch_embed(half_skip).flatten(2).mT + self.pos_embed  # (B, 121, EMBED_DIM)
        if self.backbone_proj and last_map is not None:
            backbone_tokens = F.interpolate(last_map, TOKEN_GRID_SIZE, mode="bilinear").flatten(2).mT
            tokens = tokens + self.backbone_proj(backbone_tokens)
        tokens = self.blocks(tokens)

        x = self.upsample(tokens.mT.unflatten(2, (TOKEN_GRID_SIZE, TOKEN_GRID_SIZE)))  # (B, 16, 44, 44)
        x = self.decoder(torch.cat([x, half_skip], dim=1))
        x = F.interpolate(x, MASK_SIZE, mode="bilinear")  # (B, 8, 88, 88)
        logits = self.head(torch.cat([x, full_skip], dim=1)) + x[:, :1]
        return logits[:, 0]
