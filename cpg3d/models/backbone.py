"""A timm model as a feature extractor."""

from typing import Any, Self

import timm
import torch
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from cpg3d.config.hub import clamp_hub_timeouts
from cpg3d.config.schema import BackboneConfig
from cpg3d.errors import UserError, wrap_errors
from cpg3d.runtime.devices import get_compute_dtype


class Backbone(nn.Module):
    """Maps (B, 3, S, S) images in [0, 1] to a (B, C, H, W) feature map for each of `config.stages`."""

    mean: Tensor
    std: Tensor

    def __init__(self, config: BackboneConfig, pretrained: bool) -> None:
        """Pass `pretrained=False` when the weights will be loaded from a checkpoint or a bundle."""
        super().__init__()
        self.frozen = config.frozen
        self.trunk = create_trunk(config, pretrained and config.pretrained)
        self.channels: list[int] = self.trunk.feature_info.channels()
        self.stages: list[str] = self.trunk.feature_info.module_name()
        for name in ("mean", "std"):
            self.register_buffer(name, torch.tensor(self.trunk.pretrained_cfg[name]).view(3, 1, 1))
        if config.frozen:
            self.requires_grad_(False)
        else:
            self.freeze_unused_parameters(config)
        self.train()

    def freeze_unused_parameters(self, config: BackboneConfig) -> None:
        """Freeze the layers that timm keeps after the last feature map. DDP would wait for their gradients."""
        self.eval()
        parameters = list(self.parameters())
        with torch.enable_grad(), wrap_errors(f"backbone {config.name}", RuntimeError, AssertionError):
            feature_maps = self(torch.zeros(1, 3, config.image_size, config.image_size))
            sums = [feature_map.sum() for feature_map in feature_maps]
            gradients = torch.autograd.grad(sums, parameters, allow_unused=True)
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.requires_grad_(gradient is not None)

    def train(self, mode: bool = True) -> Self:
        """A frozen backbone stays in evaluation mode."""
        return super().train(mode and not self.frozen)

    def forward(self, images: Tensor) -> list[Tensor]:
        feature_maps = self.trunk(self.normalize_images(images))
        return self.convert_layout(feature_maps)

    def forward_with_token(self, images: Tensor) -> tuple[list[Tensor], Tensor]:
        """Return the feature maps and the last stage's (B, C) class token, or its spatial maximum if it has none."""
        model = getattr(self.trunk, "model", None)
        if not (isinstance(model, VisionTransformer) and model.has_class_token):
            feature_maps = self(images)
            return feature_maps, feature_maps[-1].amax(dim=(2, 3))
        stages: Any = model.forward_intermediates(
            self.normalize_images(images), self.trunk.out_indices, return_prefix_tokens=True, intermediates_only=True
        )
        feature_maps = [feature_map for feature_map, _ in stages]
        _, prefix_tokens = stages[-1]
        return self.convert_layout(feature_maps), prefix_tokens[:, 0]

    def normalize_images(self, images: Tensor) -> Tensor:
        return (images - self.mean) / self.std

    def convert_layout(self, feature_maps: list[Tensor]) -> list[Tensor]:
        """Return the trunk's outputs with the axes (B, C, H, W)."""
        if getattr(self.trunk, "output_fmt", None) == "NHWC":
            feature_maps = [feature_map.permute(0, 3, 1, 2) for feature_map in feature_maps]
        if not self.frozen:
            return feature_maps
        # With a fixed dtype and memory format, cached and recomputed maps give bitwise equal results downstream.
        return [
            feature_map.to(get_compute_dtype(feature_map), copy=True, memory_format=torch.channels_last)
            for feature_map in feature_maps
        ]


class SkipInitialization(TorchFunctionMode):
    """Skips in-place operations on parameters, to construct a module whose weights will be loaded."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = function.__name__
        target = args[0] if args else kwargs.get("tensor")
        writes_values = name.endswith("_") and not name.endswith(("__", "requires_grad_"))
        if isinstance(target, nn.Parameter) and writes_values:
            return target
        return function(*args, **kwargs)


def check_backbone_name(name: str) -> Any:
    """Return timm's pretrained config for `name`, or None without pretrained weights. It needs no network access."""
    # With a prefix such as "hf-hub:", timm would load the architecture from a source that an untrusted bundle names.
    if ":" in name or not timm.is_model(name):
        raise UserError(f"backbone {name}: timm has no such model")
    with wrap_errors(f"backbone {name}", RuntimeError):
        return timm.get_pretrained_cfg(name)


def create_trunk(config: BackboneConfig, pretrained: bool) -> Any:
    """Return timm's feature extractor for `config.name`."""
    pretrained_config = check_backbone_name(config.name)
    options: dict[str, Any] = {"features_only": True, "out_indices": config.stages, "pretrained": pretrained}
    if pretrained_config and pretrained_config.fixed_input_size:
        options["img_size"] = config.image_size
    overlay = None
    if pretrained and config.weights:
        weights_path = config.weights / "model.safetensors"
        if not weights_path.is_file():
            raise UserError(f"{weights_path}: no such file")
        overlay = {"file": str(weights_path), "custom_load": False}
        options["pretrained_cfg_overlay"] = overlay

    clamp_hub_timeouts()
    error_prefix = f"backbone {config.name}"
    if pretrained:
        error_prefix = f"cannot get the weights of {config.name} from {config.weights or 'the Hub'}"
    with wrap_errors(error_prefix, Exception):
        if overlay:
            # With `features_only`, timm ignores missing keys. Loading the full model checks the file strictly.
            timm.create_model(config.name, pretrained=True, pretrained_cfg_overlay=overlay)
        try:
            trunk: Any = timm.create_model(config.name, **options)
            trunk.feature_info.channels()
        except IndexError:
            raise UserError(
                f"backbone {config.name} has no feature maps {list(config.stages)}; "
                "'model.backbone.stages=[-4, -3, -2, -1]' selects its last four"
            ) from None
    return trunk
