"""The training objective: from a batch of uint8 images and packed grids to its losses."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from cpg3d.config.schema import Config
from cpg3d.data.dataset import Batch
from cpg3d.data.transforms import Augmentation, preprocess_images, unpack_bits
from cpg3d.geometry.camera import to_camera_matrices, to_pose_vectors
from cpg3d.models.cpg3d import CPG3D, Prediction
from cpg3d.models.losses import LossTerm, compute_losses
from cpg3d.models.pose import add_pose_noise
from cpg3d.retrieval.feature_cache import FeatureCache
from cpg3d.runtime.devices import autocast


class ModelWithLoss(nn.Module):
    """Augmentation, model and losses: the part of a step that is compiled as one graph."""

    def __init__(self, model: CPG3D, config: Config, precision: str, terms: Sequence[LossTerm] = ()) -> None:
        super().__init__()
        self.model = model
        self.config = config
        self.precision = precision
        self.terms = terms
        self.augment = config.effective_augment
        self.feature_cache: FeatureCache | None = None

    def forward(self, batch: Batch) -> Tensor:
        """Return a vector of the losses in the order of LOSS_NAMES, followed by the caller's `terms`."""
        config = self.config.model
        augmentation = Augmentation(self.augment, batch.random_values)
        images = preprocess_images(batch.images, config.crop, config.backbone.image_size, batch.mirrored, augmentation)
        poses = None
        cameras = None
        if config.has_projected_skips:
            poses, cameras = self.compute_poses_and_cameras(batch, augmentation)
        feature_maps = self.get_cached_maps(batch)
        priors = unpack_bits(batch.priors)
        fusion_indices = augmentation.sample_fusion_indices()
        fused_rows = slice(None) if fusion_indices is None else fusion_indices
        with autocast(images.device, self.precision):
            prediction = self.model(images, priors[fused_rows], cameras, fusion_indices, feature_maps)

        targets = unpack_bits(batch.targets, batch.mirrored)
        gate_loss = None
        if self.model.gate:
            shapes = unpack_bits(batch.shapes, batch.mirrored)
            logits = prediction.get_final_logits()
            gate_loss = self.model.gate.compute_loss(logits, priors, shapes, batch.gate_random_values)
        losses = compute_losses(
            prediction, targets, batch.labels, batch.prior_labels[fused_rows], poses, self.config.loss, gate=gate_loss
        )
        if not self.terms:
            return losses

        if fusion_indices is not None:
            prediction = self.encode_all_priors(prediction, priors)
        term_inputs = {"image": images, "voxels": targets.float(), "priors": priors.float(), "label": batch.labels}
        extra_losses = torch.stack([term(prediction, term_inputs).float().reshape(()) for term in self.terms])
        total_loss = losses[:1] + extra_losses.sum()
        return torch.cat([total_loss, losses[1:], extra_losses])

    def get_cached_maps(self, batch: Batch) -> list[Tensor] | None:
        """Return the backbone's feature maps of the batch's images, or None if the run has no cache."""
        if not self.feature_cache:
            return None
        feature_maps, _ = self.feature_cache.get_features(batch.images, batch.mirrored)
        return feature_maps

    def compute_poses_and_cameras(self, batch: Batch, augmentation: Augmentation) -> tuple[Tensor, Tensor]:
        """Return the pose head's (B, 7) targets, and noisy (B, 3, 4) cameras for the projected skips."""
        true_cameras = augmentation.transform_cameras(batch.cameras, self.config.model.crop, batch.mirrored)
        poses = to_pose_vectors(true_cameras, torch)
        homogeneous_scales = nn.functional.pad(batch.axis_scales, (0, 1), value=1)[:, None]
        noisy_poses = add_pose_noise(poses, augmentation.get_pose_random_values())
        return poses, to_camera_matrices(noisy_poses, torch) * homogeneous_scales

    def encode_all_priors(self, prediction: Prediction, priors: Tensor) -> Prediction:
        """Return `prediction` with the prior outputs of every sample. The model encoded only the fused samples'."""
        if not self.model.prior_classifier:
            return prediction
        with autocast(priors.device, self.precision):
            features = self.model.encode_priors(priors)
            class_logits = self.model.prior_classifier(features)
        return prediction._replace(prior_features=features, prior_classes=class_logits)
