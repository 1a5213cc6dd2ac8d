"""The decoder: five transposed convolutions to 32^3, and one more for each doubling of the resolution."""

from itertools import pairwise

from torch import Tensor, nn

from cpg3d.config.schema import ModelConfig
from cpg3d.models.layers import GridHead, build_up_block

EXTRA_WIDTHS = {32: (), 64: (16,), 128: (16, 8)}
"""The channels at 32^3 and 64^3, by output resolution. They are narrow, since these activations dominate memory."""
INITIAL_LOGIT = -2.0
"""The initial output bias. It is negative because most voxels are empty."""


class Decoder(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        widths = (*config.decoder_widths, *EXTRA_WIDTHS[config.resolution])
        # The first transposed convolution has a 1^3 input, so it is a linear layer with a 2^3 output.
        self.stem = nn.Linear(config.features, 2**3 * widths[0], bias=False)
        self.stem_norm = nn.Sequential(nn.BatchNorm3d(widths[0]), nn.ReLU(inplace=True))
        self.blocks = nn.ModuleList(build_up_block(in_width, out_width) for in_width, out_width in pairwise(widths))
        self.head = GridHead(widths[-1], INITIAL_LOGIT)

    def forward(self, feature: Tensor, skips: dict[int, Tensor]) -> Tensor:
        """Map (B, F) to (B, N, N, N) logits. `skips[n]`, (B, C, n, n, n), is added to the volume of resolution n."""
        volume = self.stem(feature)
        volume = volume.unflatten(1, (2, 2, 2, -1)).permute(0, 4, 1, 2, 3)
        volume = self.stem_norm(volume)
        for layer in (*self.blocks, self.head):
            resolution = volume.shape[-1]
            if resolution in skips:
                volume = volume + skips[resolution]
            volume = layer(volume)
        return volume
