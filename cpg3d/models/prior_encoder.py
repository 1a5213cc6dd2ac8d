"""The prior encoder: five convolutions and a linear layer."""

from torch import Tensor, nn

from cpg3d.config.schema import ModelConfig
from cpg3d.models.layers import GridStem, build_down_block


class PriorEncoder(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        width16, width8, width4, width2, width1 = config.prior_widths
        self.layers = nn.Sequential(
            GridStem(width16),
            nn.ReLU(inplace=True),
            build_down_block(width16, width8),
            build_down_block(width8, width4),
            build_down_block(width4, width2),
            # The fifth convolution has a 2^3 input and a 1^3 output, so it is a linear layer.
            nn.Flatten(),
            nn.Linear(2**3 * width2, width1, bias=False),
            nn.BatchNorm1d(width1),
            nn.ReLU(inplace=True),
            nn.Linear(width1, config.features),
        )

    def forward(self, priors: Tensor) -> Tensor:
        """Map (n, 32, 32, 32) binary grids to (n, F)."""
        return self.layers(priors)
