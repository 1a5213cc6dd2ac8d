"""The CPG3D network: image encoder, prior encoder, fusion, decoder, refiner and gate.

Tensor shapes use B for the batch, P for the priors of one image, S for the image size, and N for `config.resolution`.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from cpg3d.config.schema import ModelConfig
from cpg3d.errors import UserError
from cpg3d.geometry.camera import to_camera_matrices
from cpg3d.models.backbone import Backbone
from cpg3d.models.decoder import Decoder
from cpg3d.models.fusion import create_fusion
from cpg3d.models.gate import Gate
from cpg3d.models.image_encoder import ImageEncoder, ImageEncoding
from cpg3d.models.pose import HYPOTHESIS_COUNT, PoseEstimate
from cpg3d.models.prior_encoder import PriorEncoder
from cpg3d.models.refiner import Refiner

Parts = Mapping[str, Callable[[ModelConfig], nn.Module]]
"""User-defined module classes, keyed by the name of the part that each replaces."""
CPU_VOXELS_PER_PASS = 2**19
"""Output voxels of one inference pass on a CPU. Smaller passes are mostly overhead; larger ones exceed the cache."""
GPU_VOXELS_PER_PASS = 2**25
"""Output voxels of one inference pass on a GPU."""


class Prediction(NamedTuple):
    """The output of a training pass. A field is None if the model lacks the part that computes it."""

    coarse: Tensor
    """(B, N, N, N) logits of the decoder."""
    refined: Tensor | None
    """(B, N, N, N) logits of the refiner."""
    image_features: Tensor | None
    """(B, features)."""
    image_classes: Tensor | None
    """(B, classes) logits."""
    pose: PoseEstimate | None
    prior_features: Tensor | None
    """(B, P, features)."""
    prior_classes: Tensor | None
    """(B, P, classes) logits."""

    def get_final_logits(self) -> Tensor:
        return self.coarse if self.refined is None else self.refined


class InputEncoding(NamedTuple):
    """The pose-independent part of inference. It is computed once, and can be decoded at any number of poses."""

    fused: Tensor
    """(B, features)."""
    image: ImageEncoding | None
    prior_features: Tensor | None
    """(B, P, features)."""

    @property
    def pose(self) -> PoseEstimate | None:
        return self.image.pose if self.image else None


class InferenceOutput(NamedTuple):
    occupancy: Tensor
    """(B, N, N, N) probabilities."""
    image_features: Tensor | None
    """(B, features)."""
    prior_features: Tensor | None
    """(B, P, features)."""
    poses: Tensor | None
    """(B, 7): the poses that the caller passed, or else the mode of each estimate."""


class CPG3D(nn.Module):
    def __init__(
        self, config: ModelConfig, num_classes: int, pretrained: bool = True, parts: Parts | None = None
    ) -> None:
        super().__init__()
        self.config = config
        self.parts = dict(parts or {})
        is_enabled = {
            "backbone": config.image_encoder,
            "prior_encoder": config.priors > 0,
            "fusion": True,
            "decoder": True,
            "refiner": config.refiner,
        }
        enabled_names = [name for name, enabled in is_enabled.items() if enabled]
        for name in self.parts:
            if name not in enabled_names:
                raise UserError(f"parts: this model has no {name}, only {', '.join(enabled_names)}")

        def build_part(name: str, default: Callable[[ModelConfig], nn.Module]) -> Any:
            if name not in enabled_names:
                return None
            return self.parts.get(name, default)(config)

        backbone = build_part("backbone", lambda config: Backbone(config.backbone, pretrained))
        self.image_encoder = ImageEncoder(config, backbone) if config.image_encoder else None
        self.prior_encoder = build_part("prior_encoder", PriorEncoder)
        self.fusion = build_part("fusion", create_fusion)
        self.decoder = build_part("decoder", Decoder)
        self.refiner = build_part("refiner", Refiner)
        self.prior_classifier = nn.Linear(config.features, num_classes) if config.priors else None
        has_image_classifier = config.image_encoder and config.image_classes
        self.image_classifier = nn.Linear(config.features, num_classes) if has_image_classifier else None
        self.gate = Gate(config.prior_vote) if config.has_gate else None

    def forward(
        self,
        images: Tensor,
        priors: Tensor,
        cameras: Tensor | None = None,
        fusion_indices: Tensor | None = None,
        maps: list[Tensor] | None = None,
    ) -> Prediction:
        """Run the training pass.

        Args:
            images: (B, 3, S, S) in [0, 1].
            priors: (B, P, 32, 32, 32) zeros and ones. With `fusion_indices`, the priors of those samples only.
            cameras: (B, 3, 4) matrices, required if the model has projected skips.
            fusion_indices: The samples that get a fused feature. The others get zeros. Default: all.
            maps: The backbone's feature maps of `images`, if they are already computed.
        """
        image = self.image_encoder(images, maps) if self.image_encoder else None
        prior_features = self.encode_priors(priors)
        if fusion_indices is None or not image:
            fused = self.fuse_features(image, prior_features)
        else:
            fused = self.fuse_features(image._replace(features=image.features[fusion_indices]), prior_features)
            fused = fused.new_zeros(len(images), fused.shape[1]).index_copy(0, fusion_indices, fused)
        coarse = self.decode_logits(fused, image, cameras)
        return Prediction(
            coarse=coarse,
            refined=self.refiner(coarse) if self.config.refiner else None,
            image_features=image.features if image else None,
            image_classes=self.image_classifier(image.features) if image and self.image_classifier else None,
            pose=image.pose if image else None,
            prior_features=prior_features,
            prior_classes=self.prior_classifier(prior_features) if self.prior_classifier else None,
        )

    def predict(self, images: Tensor, priors: Tensor, maps: list[Tensor] | None = None) -> InferenceOutput:
        """Run both inference stages, `encode_inputs` and `decode_outputs`, with their defaults."""
        encoding = self.encode_inputs(images, self.encode_priors(priors), maps)
        return self.decode_outputs(encoding, priors)

    def encode_inputs(
        self, images: Tensor, prior_features: Tensor | None, maps: list[Tensor] | None = None
    ) -> InputEncoding:
        """Encode (B, 3, S, S) `images`, and fuse them with the result of `encode_priors`."""
        image = self.image_encoder(images, maps) if self.image_encoder else None
        return InputEncoding(self.fuse_features(image, prior_features), image, prior_features)

    def decode_outputs(
        self,
        encoding: InputEncoding,
        priors: Tensor,
        poses: Tensor | None = None,
        hypothesis_count: int = HYPOTHESIS_COUNT,
    ) -> InferenceOutput:
        """Decode `encoding` to occupancy, and mix the priors into it with the gate.

        Args:
            encoding: The result of `encode_inputs`.
            priors: (B, P, 32, 32, 32) zeros and ones.
            poses: (B, 7) poses to decode at. Default: average over the hypotheses of the model's own estimate.
            hypothesis_count: The number of those hypotheses.
        """
        if poses is not None:
            hypotheses = poses[None]
        elif encoding.pose:
            hypotheses = encoding.pose.get_hypotheses(hypothesis_count)
            poses = encoding.pose.get_mode()
        else:
            hypotheses = None
        occupancy = self.average_over_poses(encoding.fused, encoding.image, hypotheses)
        if self.gate:
            for rows in self._split_into_passes(len(occupancy), occupancy.device):
                occupancy[rows] = self.gate(occupancy[rows], priors[rows])
        image_features = encoding.image.features if encoding.image else None
        return InferenceOutput(occupancy, image_features, encoding.prior_features, poses)

    def encode_priors(self, priors: Tensor) -> Tensor | None:
        """Map (B, P, 32, 32, 32) zeros and ones to (B, P, features). Return None if `config.priors` is 0."""
        if not self.config.priors:
            return None
        grids = priors.flatten(0, 1)
        # The built-in encoder accepts uint8, which is a quarter of the memory traffic of float32.
        if "prior_encoder" in self.parts:
            grids = grids.float()
        return self.prior_encoder(grids).unflatten(0, priors.shape[:2])

    def fuse_features(self, image: ImageEncoding | None, prior_features: Tensor | None) -> Tensor:
        """Fuse the (B, P, features) prior features, followed by the image's feature, into (B, features)."""
        inputs = []
        if prior_features is not None:
            inputs.append(prior_features)
        if image:
            inputs.append(image.features[:, None])
        return self.fusion(torch.cat(inputs, dim=1))

    def decode_logits(self, fused: Tensor, image: ImageEncoding | None, cameras: Tensor | None) -> Tensor:
        """Return the decoder's (B, N, N, N) logits."""
        skips = self.image_encoder.compute_skips(image, cameras) if image and self.image_encoder else {}
        return self.decoder(fused, skips)

    def average_over_poses(self, fused: Tensor, image: ImageEncoding | None, poses: Tensor | None) -> Tensor:
        """Return the (B, N, N, N) mean occupancy over (hypotheses, B, 7) `poses`, without synchronizing a GPU."""
        if poses is not None and fused.is_cpu:
            return self._average_over_distinct_poses(fused, image, poses)
        hypothesis_count = 1 if poses is None else len(poses)
        sample_indices = torch.arange(len(fused), device=fused.device)
        mean = fused.new_empty(len(fused), *[self.config.resolution] * 3, dtype=torch.float32)
        for rows in self._split_into_passes(len(fused), fused.device, grids_per_row=hypothesis_count):
            pass_poses = None if poses is None else poses[:, rows].flatten(0, 1)
            grids = self._decode_occupancy(fused, image, sample_indices[rows].repeat(hypothesis_count), pass_poses)
            torch.mean(grids.unflatten(0, (hypothesis_count, -1)), dim=0, out=mean[rows])
        return mean

    def to_channels_last(self) -> Self:
        """Convert the 2D and 3D convolution weights to the channels-last memory format, in place."""
        memory_formats = {4: torch.channels_last, 5: torch.channels_last_3d}
        for parameter in self.parameters():
            if parameter.ndim in memory_formats:
                parameter.data = parameter.data.to(memory_format=memory_formats[parameter.ndim])
        return self

    def _average_over_distinct_poses(self, fused: Tensor, image: ImageEncoding | None, poses: Tensor) -> Tensor:
        """Decode each distinct pose once, weighted by its multiplicity. A confident estimate repeats its hypotheses."""
        is_equal = (poses[:, None] == poses).all(dim=-1).float()  # (hypotheses, hypotheses, B)
        is_first_occurrence = is_equal.argmax(dim=1) == torch.arange(len(is_equal))[:, None]
        hypothesis_indices, sample_indices = is_first_occurrence.nonzero(as_tuple=True)
        weights = is_equal.mean(dim=1)[hypothesis_indices, sample_indices]
        mean = fused.new_zeros(len(fused), *[self.config.resolution] * 3, dtype=torch.float32)
        for rows in self._split_into_passes(len(sample_indices), fused.device):
            pass_indices = sample_indices[rows]
            grids = self._decode_occupancy(fused, image, pass_indices, poses[hypothesis_indices[rows], pass_indices])
            for sample_index, grid, weight in zip(pass_indices.tolist(), grids, weights[rows].tolist(), strict=True):
                mean[sample_index].add_(grid, alpha=weight)
        return mean

    def _decode_occupancy(
        self, fused: Tensor, image: ImageEncoding | None, sample_indices: Tensor, poses: Tensor | None
    ) -> Tensor:
        """Return (n, N, N, N) probabilities for the n `sample_indices`, each at its row of the (n, 7) `poses`."""
        cameras = None if poses is None else to_camera_matrices(poses, torch)
        selected_image = image.select_samples(sample_indices) if image else None
        logits = self.decode_logits(fused[sample_indices], selected_image, cameras)
        if self.config.refiner:
            logits = self.refiner(logits)
        return logits.float().sigmoid()

    def _split_into_passes(self, row_count: int, device: torch.device, grids_per_row: int = 1) -> list[slice]:
        max_voxels = CPU_VOXELS_PER_PASS if device.type == "cpu" else GPU_VOXELS_PER_PASS
        rows_per_pass = max(1, max_voxels // (grids_per_row * self.config.resolution**3))
        return [slice(start, start + rows_per_pass) for start in range(0, row_count, rows_per_pass)]


def get_part_names(parts: Parts | None) -> dict[str, str]:
    """Return each part's class name, as a bundle stores it. The module name is omitted, since it may be `__main__`."""
    return {
        name: getattr(factory, "__name__", type(factory).__name__) for name, factory in sorted((parts or {}).items())
    }


def find_mismatched_key(model: CPG3D, weights: Mapping[str, Tensor]) -> str | None:
    """Return the first key that is in only one of `model` and `weights`, or whose shapes differ; otherwise None."""
    expected = {(key, tensor.shape) for key, tensor in model.state_dict().items()}
    actual = {(key, tensor.shape) for key, tensor in weights.items()}
    return min((key for key, _ in expected ^ actual), default=None)
