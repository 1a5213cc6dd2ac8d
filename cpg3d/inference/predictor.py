"""A bundle's networks on one device, with one method for each stage that runs a network."""

from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cpg3d.bundle.format import RETRIEVER_FILE, WEIGHTS_FILE, BundleRecord, find_bundle, restore_shared_backbone
from cpg3d.data.transforms import preprocess_images, unpack_bits
from cpg3d.errors import UserError
from cpg3d.geometry.camera import crop_cameras, to_camera_matrices
from cpg3d.inference.bundle_adjustment import refine_poses
from cpg3d.inference.preprocessing import Preprocessor
from cpg3d.inference.silhouettes import Silhouettes
from cpg3d.inference.view_features import FeaturesByView, ViewFeatures
from cpg3d.models.backbone import SkipInitialization
from cpg3d.models.cpg3d import CPG3D, InferenceOutput, Parts, find_mismatched_key, get_part_names
from cpg3d.models.pose import HYPOTHESIS_COUNT, PoseEstimate
from cpg3d.retrieval.bank import BankItem
from cpg3d.retrieval.embedding import CROP_FRACTION, EncodedImages, FeatureExtractor
from cpg3d.retrieval.retriever import Retriever, TooFewShapesError
from cpg3d.retrieval.shape_names import ShapeNames
from cpg3d.runtime.devices import disable_tf32
from cpg3d.storage.records import is_same_state, load_tensors


class Ranking(NamedTuple):
    """Shapes of the bank, sorted by descending score along the last axis."""

    scores: Tensor
    indices: Tensor


class Predictor:
    """Runs in fp32, so that the priors and occupancy of a view do not depend on the rest of its batch.

    `retriever_path` names a retriever, with its bank, to use in place of the bundle's.
    """

    def __init__(
        self, run: Path, device: torch.device, retriever_path: Path | None = None, parts: Parts | None = None
    ) -> None:
        self.bundle_directory = find_bundle(run)
        self.device = device
        self.record, stored_weights = load_tensors(self.bundle_directory / WEIGHTS_FILE, BundleRecord)
        self.config = self.record.provenance.model

        self.retriever: Retriever | None = None
        retriever_state = None
        if retriever_path:
            self.retriever = Retriever.load(retriever_path, device)
        elif self.record.provenance.prior_set:
            self.retriever = Retriever.load(self.bundle_directory / RETRIEVER_FILE, device)
            retriever_state = self.retriever.state_dict()

        weights = {key: tensor.clone() for key, tensor in stored_weights.items()}
        weights = restore_shared_backbone(self.bundle_directory, self.record, weights, retriever_state)
        self.model = build_model(run, self.record, weights, parts).to(device).to_channels_last().eval()
        self.shares_backbone = self.retriever is not None and can_share_backbone(self.model, self.retriever.extractor)
        self._prior_feature_cache: dict[bytes, Tensor] = {}

    @property
    def bank_items(self) -> list[BankItem]:
        return self.retriever.bank.items if self.retriever else []

    @property
    def bank_ids(self) -> list[str]:
        return [item.id for item in self.bank_items]

    @property
    def bank_names(self) -> ShapeNames:
        assert self.retriever
        return self.retriever.bank.names

    @property
    def bank_grids(self) -> Tensor:
        """(bank, 32, 32, 4) bit-packed grids."""
        if self.retriever:
            return self.retriever.grids
        return torch.empty(0, 32, 32, 4, dtype=torch.uint8, device=self.device)

    @property
    def can_match(self) -> bool:
        return bool(self.retriever and self.retriever.matcher)

    @property
    def preprocessor(self) -> Preprocessor:
        return Preprocessor(
            view_size=self.record.view_size,
            object_fill=self.record.object_fill,
            keeps_background=self.record.scenes,
            segment_views=self.segment_views if self.retriever and self.retriever.segmenter else None,
        )

    def drop_held_out_shapes(self) -> None:
        """Remove the shapes of the val and test splits from the bank, so that they cannot leak into a score."""
        kept_indices = [index for index, item in enumerate(self.bank_items) if item.split not in ("val", "test")]
        if not self.retriever or len(kept_indices) == len(self.bank_items):
            return
        if not kept_indices:
            raise TooFewShapesError("the bank has only val and test shapes, which a score may not use")
        self.retriever.set_bank(self.retriever.bank.select_items(kept_indices))

    @torch.inference_mode()
    @disable_tf32()
    def segment_views(self, views: np.ndarray) -> tuple[np.ndarray, list[FeaturesByView]]:
        """Return the segmenter's (B, h, w) mask logits for (B, H, W, 4) uint8 `views`, and each view's features."""
        features = self.encode_views(torch.tensor(views))
        encoded = features.retrieval_features
        assert self.retriever and self.retriever.segmenter and encoded
        logits = self.retriever.segmenter(encoded.images, encoded.last_map)
        view_features = [{view.tobytes(): single} for view, single in zip(views, features.split_views(), strict=True)]
        return logits.cpu().numpy(), view_features

    def encode_missing_views(self, views: Tensor, known_features: FeaturesByView) -> ViewFeatures:
        """Return the result of `encode_views`, which runs only on the `views` that are not in `known_features`."""
        if not known_features:
            return self.encode_views(views)
        keys = [view.tobytes() for view in views.numpy()]
        missing_rows = {key: row for row, key in enumerate(keys) if key not in known_features}
        if missing_rows:
            features = self.encode_views(views[list(missing_rows.values())])
            known_features = known_features | dict(zip(missing_rows, features.split_views(), strict=True))
        return ViewFeatures.from_batches([known_features[key] for key in keys])

    @torch.inference_mode()
    @disable_tf32()
    def encode_views(self, views: Tensor) -> ViewFeatures:
        """Run the retriever's feature extractor on (B, H, W, 4) uint8 `views`. A shared backbone runs once."""
        views = views.to(self.device)
        images = preprocess_images(views, self.config.crop, self.config.backbone.image_size)
        if not self.retriever:
            return ViewFeatures(images, maps=[], retrieval_features=None)
        extractor = self.retriever.extractor
        if not self.shares_backbone:
            return ViewFeatures(images, maps=[], retrieval_features=extractor.encode_images(views))
        assert self.model.image_encoder and extractor.backbone
        maps, class_token = self.model.image_encoder.backbone.forward_with_token(images)
        retrieval_maps = maps[-len(extractor.backbone.stages) :]
        return ViewFeatures(images, maps, EncodedImages.from_backbone_output(images, retrieval_maps, class_token))

    @torch.inference_mode()
    @disable_tf32()
    def retrieve_shapes(self, features: ViewFeatures, top_k: int, excluded: Tensor | None = None) -> Ranking:
        """Return each view's (B, top_k) most similar shapes, without those in the (B or 1, bank) mask `excluded`.

        Without a bank, the result is (B, 0).
        """
        if self.retriever and features.retrieval_features:
            return Ranking(*self.retriever.rank_bank(features.retrieval_features.features, top_k, excluded))
        empty = features.images.new_empty(len(features.images), 0)
        return Ranking(scores=empty, indices=empty.long())

    @torch.inference_mode()
    @disable_tf32()
    def embed_views(self, features: ViewFeatures) -> Tensor | None:
        """Return the (B, D) whitened embeddings of the views, or None if the model has no such embedding."""
        if not (self.retriever and self.retriever.whitened_embedding and features.retrieval_features):
            return None
        return self.retriever.whitened_embedding(features.retrieval_features.features)

    @torch.inference_mode()
    @disable_tf32()
    def predict(
        self,
        features: ViewFeatures,
        prior_indices: Tensor,
        silhouettes: Silhouettes | None = None,
        hypothesis_count: int = HYPOTHESIS_COUNT,
    ) -> InferenceOutput:
        """Decode the occupancy of each view.

        Args:
            features: The result of `encode_views`.
            prior_indices: (B, P) indices in the bank.
            silhouettes: If given, all views show one object, and their poses are refined jointly.
            hypothesis_count: Without `silhouettes`, the number of poses that each view is averaged over.
        """
        packed_priors = self.bank_grids[prior_indices]
        prior_features = self._encode_priors(packed_priors)
        encoding = self.model.encode_inputs(features.images, prior_features, features.maps or None)

        poses = None
        if silhouettes and encoding.pose:
            poses = refine_poses(self.model, encoding, silhouettes)

        return self.model.decode_outputs(encoding, unpack_bits(packed_priors), poses, hypothesis_count)

    @torch.inference_mode()
    @disable_tf32()
    def estimate_poses(self, views: Tensor) -> PoseEstimate:
        """Run only the pose head, on (B, H, W, 4) uint8 `views`. The model must have projected skips."""
        assert self.model.image_encoder
        images = preprocess_images(views.to(self.device), self.config.crop, self.config.backbone.image_size)
        return self.model.image_encoder(images).pose

    def compute_view_cameras(self, poses: np.ndarray) -> np.ndarray:
        """Map (..., 7) `poses` of the central crop that the network sees to (..., 3, 4) cameras of the whole view."""
        return crop_cameras(to_camera_matrices(poses), np.zeros(2), np.array([1 / self.config.crop]))

    def _encode_priors(self, packed_priors: Tensor) -> Tensor | None:
        """Map bit-packed (B, P, 32, 32, 4) priors to (B, P, features), with a cache that is keyed by their content."""
        if not self.config.priors:
            return None
        grids = packed_priors.flatten(0, 1)
        keys = [grid.tobytes() for grid in grids.cpu().numpy()]
        missing_rows = {key: row for row, key in enumerate(keys) if key not in self._prior_feature_cache}
        if missing_rows:
            features = self.model.encode_priors(unpack_bits(grids[list(missing_rows.values())])[None])
            assert features is not None
            self._prior_feature_cache.update(zip(missing_rows, features[0], strict=True))
        return torch.stack([self._prior_feature_cache[key] for key in keys]).unflatten(0, packed_priors.shape[:2])


def build_model(run: Path, record: BundleRecord, weights: dict[str, Tensor], parts: Parts | None) -> CPG3D:
    """Build the model that `record` describes, and load `weights`. `run` names the bundle in error messages."""
    expected_parts = record.provenance.parts
    if expected_parts != get_part_names(parts):
        trained_with = "classes of its own" if expected_parts else "the stock parts"
        argument = ", ".join(f'"{part}": {class_name}' for part, class_name in expected_parts.items())
        raise UserError(
            f"{run} was trained with {trained_with}, and bundles hold no code. "
            f"Open it in Python, with cpg3d.load or cpg3d.evaluate and parts={{{argument}}}"
        )
    with nullcontext() if parts else SkipInitialization():
        model = CPG3D(record.provenance.model, len(record.classes), pretrained=False, parts=parts)
    if mismatched_key := find_mismatched_key(model, weights):
        raise UserError(f"{run}: its weights do not fit these parts, at {mismatched_key}")
    # `assign` keeps one copy of a backbone that the retriever shares, but would untie a user-defined part's weights.
    model.load_state_dict(weights, assign=not parts)
    return model


def can_share_backbone(model: CPG3D, extractor: FeatureExtractor) -> bool:
    """Return whether the feature maps of `model`'s backbone include those that `extractor` would compute."""
    if not model.image_encoder or not extractor.backbone or "backbone" in model.parts:
        return False
    if extractor.image_size != model.config.backbone.image_size or model.config.crop != CROP_FRACTION:
        return False
    backbone = model.image_encoder.backbone
    required_stages = extractor.backbone.stages
    if backbone.stages[-len(required_stages) :] != required_stages:
        return False
    return is_same_state(backbone.state_dict(), extractor.backbone.state_dict())
