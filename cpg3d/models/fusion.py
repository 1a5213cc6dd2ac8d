"""MM-Fusion: a sequence of cross-attention blocks, one for each prior and a last one for the image.

Each input feature is split into T tokens of width `dim`.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cpg3d.config.schema import FusionConfig, ModelConfig

MLP_RATIO = 4


class AttentionUnit(nn.Module):
    """Equations 3 to 11 of the paper. MMFusion applies the `kv` layers of all units in one batched product."""

    def __init__(self, dim: int, config: FusionConfig) -> None:
        super().__init__()
        self.num_heads = config.heads
        self.has_context_residual = config.residual == "side"
        attention_dim = config.heads * config.head_width
        self.q = nn.Sequential(nn.LayerNorm(dim), nn.Linear(dim, attention_dim, bias=False))
        self.kv = nn.Sequential(nn.LayerNorm(dim), nn.Linear(dim, 2 * attention_dim, bias=False))
        self.proj = nn.Linear(attention_dim, dim)
        self.mlp = nn.Sequential(
            nn.LayerNorm(dim),
            nn.Linear(dim, MLP_RATIO * dim),
            nn.GELU(),
            nn.Linear(MLP_RATIO * dim, dim),
        )

    def forward(self, tokens: Tensor, context: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """`tokens` (f_b) and `context` (f_s) are (B, T, dim); `key` and `value` are (B, num_heads, T, head_width)."""
        query = self.q(tokens)
        query = query.unflatten(-1, (self.num_heads, -1)).transpose(1, 2)
        hidden = F.scaled_dot_product_attention(query, key, value)
        hidden = hidden.transpose(1, 2).flatten(2)
        residual = context if self.has_context_residual else tokens
        hidden = self.proj(hidden) + residual
        return hidden + self.mlp(hidden)


class MMFusion(nn.Module):
    """The last input, which is the image's feature, attends to each input in turn."""

    def __init__(self, config: ModelConfig, input_count: int) -> None:
        super().__init__()
        self.num_tokens = config.fusion.tokens
        self.num_heads = config.fusion.heads
        self.units_per_block = config.fusion.units
        dim = config.features // self.num_tokens
        unit_count = input_count * self.units_per_block
        self.units: Any = nn.ModuleList(AttentionUnit(dim, config.fusion) for _ in range(unit_count))

    def forward(self, features: Tensor) -> Tensor:
        """Map (B, inputs, F) to (B, F)."""
        contexts = features.unflatten(-1, (self.num_tokens, -1)).transpose(0, 1)
        keys, values = self.project_keys_and_values(contexts)
        # The residual stream stays in fp32 under mixed precision.
        tokens = contexts[-1].float()
        for index, (unit, key, value) in enumerate(zip(self.units, keys.unbind(), values.unbind(), strict=True)):
            tokens = unit(tokens, contexts[index // self.units_per_block], key, value)
        return tokens.flatten(1)

    def project_keys_and_values(self, contexts: Tensor) -> tuple[Tensor, ...]:
        """Map (inputs, B, T, dim) to keys and values, each (units, B, num_heads, T, head_width)."""
        input_count, batch_size, token_count, dim = contexts.shape
        norms, projections = zip(*(unit.kv for unit in self.units), strict=True)
        gains = torch.stack([norm.weight for norm in norms]).view(input_count, -1, 1, dim)
        biases = torch.stack([norm.bias for norm in norms]).view(input_count, -1, 1, dim)
        weights = torch.stack([projection.weight for projection in projections])
        # The units of a block share their context, and so its normalization up to the affine transform.
        normalized = F.layer_norm(contexts.float(), (dim,)).reshape(input_count, 1, -1, dim)
        normalized = torch.addcmul(biases, normalized, gains).flatten(0, 1)
        projected = normalized @ weights.mT
        projected = projected.view(len(self.units), batch_size, token_count, 2, self.num_heads, -1)
        return projected.permute(3, 0, 1, 4, 2, 5).unbind()


class PoolingFusion(nn.Module):
    """The ablations without parameters. It maps (B, inputs, F) to (B, F)."""

    def __init__(self, kind: str) -> None:
        super().__init__()
        self.kind = kind

    def forward(self, features: Tensor) -> Tensor:
        if self.kind == "max":
            return features.amax(dim=1)
        if self.kind == "mean":
            return features.mean(dim=1)
        # After the decoder's BatchNorm, a sum of all inputs equals their mean. So "add" is image + mean of the priors.
        prior_count = max(1, features.shape[1] - 1)
        return features[:, -1] + features[:, :-1].sum(dim=1) / prior_count


def create_fusion(config: ModelConfig) -> nn.Module:
    """Return a module that maps (B, inputs, F) to (B, F). The inputs are the priors' features, then the image's."""
    input_count = config.priors + int(config.image_encoder)
    kind = config.fusion.kind
    if kind == "attention":
        return MMFusion(config, input_count)
    if kind == "concat":
        return nn.Sequential(nn.Flatten(), nn.Linear(input_count * config.features, config.features))
    return PoolingFusion(kind)
