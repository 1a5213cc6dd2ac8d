"""A joint embedding of images and shapes: a frozen feature extractor and a small learned head.

An image is compared with each shape's grid. With pose, as in CLN, it is also compared with each shape's view from the
image's estimated azimuth.
"""

from typing import NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cpg3d.config.convert import DEFAULT_RETRIEVER_BACKBONE, PIXEL_BACKBONE, RetrieverConfig
from cpg3d.config.schema import BackboneConfig, ModelConfig
from cpg3d.data.transforms import preprocess_images, unpack_bits
from cpg3d.geometry.cropping import BACKGROUND_GREY
from cpg3d.models.backbone import Backbone
from cpg3d.models.layers import pool_feature_map
from cpg3d.models.pose import HARMONICS, build_fourier_basis, compute_azimuth_logits
from cpg3d.retrieval.feature_cache import FeatureCache
from cpg3d.runtime.devices import autocast, get_native_precision

CROP_FRACTION = ModelConfig().crop
"""The fraction of a view's width that the centre crop keeps."""
BACKBONE_STAGES = {DEFAULT_RETRIEVER_BACKBONE: (2, 5, 8, 11)}
"""The stages that are computed. They are those of `fast`, which shares their cache. Other backbones use their last."""
PATCH_STAGE_COUNT = 3
"""The patches are formed from this many of the last stages. The earlier ones separate similar objects."""
REGION_GRID_SIZE = 2
"""The backbone's last map is pooled to this many regions along each axis."""
PATCH_GRID_SIZE = 11
"""The number of patches along each image axis."""
PIXEL_PATCH_SIZE = 6
"""Without a backbone: the width of a patch, in pixels."""
SILHOUETTE_SIZE = 20
"""Without a backbone: the width of the silhouette and shading images that form the features."""
CELL_RESOLUTION = 16
"""The head embeds a 32^3 grid at this resolution."""
VOXELS_PER_CELL = 8
SHAPE_EMBEDDING_DIM = 128
VIEW_EMBEDDING_DIM = 64
AZIMUTH_BINS = 24
DROPOUT = 0.3


class EncodedImages(NamedTuple):
    images: Tensor
    """(B, 3, S, S) cropped and resized images in [0, 1]."""
    maps: list[Tensor]
    """The backbone's (B, C, H, W) feature maps; empty without a backbone."""
    features: Tensor
    """(B, FeatureExtractor.width)."""

    @classmethod
    def from_backbone_output(cls, images: Tensor, maps: list[Tensor], class_token: Tensor) -> Self:
        return cls(images, maps[-PATCH_STAGE_COUNT:], pool_features(maps[-1], class_token))

    @property
    def last_map(self) -> Tensor | None:
        return self.maps[-1] if self.maps else None

    def extract_patches(self) -> Tensor:
        """Return (B, PATCH_GRID_SIZE^2, patch_channels): the concatenated maps, or pixels without a backbone."""
        if not self.maps:
            resized = F.interpolate(self.images, PATCH_GRID_SIZE * PIXEL_PATCH_SIZE, mode="bilinear", antialias=True)
            return F.pixel_unshuffle(resized - BACKGROUND_GREY / 255, PIXEL_PATCH_SIZE).flatten(2).mT
        stage_patches = []
        for feature_map in self.maps:
            patches = pool_feature_map(feature_map.float(), PATCH_GRID_SIZE).flatten(2).mT
            stage_patches.append(F.layer_norm(patches, patches.shape[-1:]))
        return torch.cat(stage_patches, dim=-1)


class FeatureExtractor(nn.Module):
    """Maps (B, H, W, 4) uint8 images to (B, width) features.

    With a backbone, the features are `regions_width` values pooled from its last map, then its class token of
    `channels` values. Without one, `channels` is 0 and the features are a silhouette and its shading.
    """

    device_anchor: Tensor
    """An empty buffer that records the device, since the module has no other tensor without a backbone."""

    def __init__(self, config: RetrieverConfig, pretrained: bool, device: torch.device | str = "cpu") -> None:
        super().__init__()
        self.image_size = config.image_size
        self.backbone: Backbone | None = None
        self.cache: FeatureCache | None = None
        """The cache that `encode_cached` reads and fills."""
        if config.backbone == PIXEL_BACKBONE:
            self.channels = 0
            self.regions_width = 2 * SILHOUETTE_SIZE**2
            self.patch_channels = 3 * PIXEL_PATCH_SIZE**2
        else:
            self.backbone = _build_backbone(config, pretrained, device)
            self.channels = self.backbone.channels[-1]
            self.regions_width = self.channels * REGION_GRID_SIZE**2
            self.patch_channels = sum(self.backbone.channels[-PATCH_STAGE_COUNT:])
        self.width = self.regions_width + self.channels
        self.register_buffer("device_anchor", torch.empty(0, device=device), persistent=False)

    @property
    def device(self) -> torch.device:
        return self.device_anchor.device

    def forward(self, rgba: Tensor, mirrored: Tensor | None = None) -> Tensor:
        return self.encode_images(rgba, mirrored).features

    def encode_images(self, rgba: Tensor, mirrored: Tensor | None = None) -> EncodedImages:
        """Encode (B, H, W, 4) uint8 images. The (B,) mask `mirrored` selects images to flip horizontally."""
        images = preprocess_images(rgba, CROP_FRACTION, self.image_size, mirrored)
        if self.backbone is None:
            return EncodedImages(images, [], _compute_silhouette_features(images))
        return EncodedImages.from_backbone_output(images, *self.backbone.forward_with_token(images))

    @torch.no_grad()
    def encode_mixed_precision(self, rgba: Tensor, mirrored: Tensor | None = None) -> EncodedImages:
        """Run `encode_images` in the device's native precision, for features that are stored or trained on."""
        with autocast(self.device, get_native_precision(self.device)):
            return self.encode_images(rgba, mirrored)

    def encode_cached(self, rgba: Tensor, mirrored: Tensor | None = None) -> EncodedImages:
        """Run `encode_mixed_precision` through `cache`, for a dataset's views and templates."""
        if not self.cache:
            return self.encode_mixed_precision(rgba, mirrored)
        if mirrored is None:
            mirrored = rgba.new_zeros(len(rgba), dtype=torch.bool)
        images = preprocess_images(rgba, CROP_FRACTION, self.image_size, mirrored)
        return EncodedImages.from_backbone_output(images, *self.cache.get_features(rgba, mirrored))


def _build_backbone(config: RetrieverConfig, pretrained: bool, device: torch.device | str) -> Backbone:
    backbone_config = BackboneConfig(
        name=config.backbone,
        weights=config.weights,
        image_size=config.image_size,
        stages=BACKBONE_STAGES.get(config.backbone, (-1,)),
        frozen=True,
    )
    return Backbone(backbone_config, pretrained).to(device)


def _compute_silhouette_features(images: Tensor) -> Tensor:
    """Map (B, 3, S, S) images to (B, 2 * SILHOUETTE_SIZE^2): the foreground mask, then the normalized contrast."""
    contrast = (images - BACKGROUND_GREY / 255).abs().amax(dim=1, keepdim=True)
    silhouette = (contrast * 20).clamp(max=1)
    shading = contrast / contrast.amax(dim=(2, 3), keepdim=True).clamp(min=0.1)
    return F.adaptive_avg_pool2d(torch.cat([silhouette, shading], dim=1), SILHOUETTE_SIZE).flatten(1)


def pool_features(last_map: Tensor, class_token: Tensor) -> Tensor:
    """Map a (B, C, H, W) map and a (B, C) token to (B, C * REGION_GRID_SIZE^2 + C) normalized features."""
    channel_shape = class_token.shape[-1:]
    normalized_map = F.layer_norm(last_map.permute(0, 2, 3, 1).float(), channel_shape).permute(0, 3, 1, 2)
    regions = F.adaptive_avg_pool2d(normalized_map, REGION_GRID_SIZE).flatten(1)
    return torch.cat([regions, F.layer_norm(class_token.float(), channel_shape)], dim=1)


def count_cell_voxels(packed_grids: Tensor) -> Tensor:
    """Map (N, 32, 32, 4) bit-packed grids to (N, 16, 16, 16) uint8 counts of occupied voxels in each 2^3 cell."""
    counts = []
    for batch in packed_grids.split(256):
        cells = unpack_bits(batch).view(-1, CELL_RESOLUTION, 2, CELL_RESOLUTION, 2, CELL_RESOLUTION, 2)
        counts.append(cells.sum((2, 4, 6), dtype=torch.uint8))
    return torch.cat(counts)


class ImageEmbedding(NamedTuple):
    """The head's output for B images. Without pose, the last two fields have shape (B, 0)."""

    shape_embedding: Tensor
    """(B, SHAPE_EMBEDDING_DIM) unit vectors, compared with the embeddings of grids."""
    view_embedding: Tensor
    """(B, VIEW_EMBEDDING_DIM) unit vectors, compared with those of other images."""
    azimuth_logits: Tensor
    """(B, AZIMUTH_BINS)."""


class RetrievalHead(nn.Module):
    """Embeds images and grids. It reads an image's first `width` features, which leaves out the class token."""

    def __init__(self, width: int, pose: bool) -> None:
        super().__init__()
        self.width = width
        self.pose = pose
        output_dim = SHAPE_EMBEDDING_DIM
        if pose:
            output_dim += VIEW_EMBEDDING_DIM + 2 * len(HARMONICS)
        self.image_mlp = nn.Sequential(
            nn.BatchNorm1d(width, affine=False, eps=1e-2),
            nn.Dropout(DROPOUT),
            nn.Linear(width, 512),
            nn.GELU(),
            nn.Linear(512, output_dim),
        )
        self.shape_mlp = nn.Sequential(
            nn.Linear(CELL_RESOLUTION**3, 128),
            nn.GELU(),
            nn.Linear(128, SHAPE_EMBEDDING_DIM),
        )

    def embed_images(self, features: Tensor) -> ImageEmbedding:
        """Embed the extractor's (B, F) features."""
        outputs = self.image_mlp(features[:, : self.width].float()).float()
        boundaries = [SHAPE_EMBEDDING_DIM, SHAPE_EMBEDDING_DIM + VIEW_EMBEDDING_DIM]
        shape_embedding, view_embedding, coefficients = outputs.tensor_split(boundaries, dim=1)
        azimuth_logits = coefficients
        if self.pose:
            azimuth_logits = compute_azimuth_logits(coefficients, build_fourier_basis(AZIMUTH_BINS, outputs.device))
        return ImageEmbedding(F.normalize(shape_embedding), F.normalize(view_embedding), azimuth_logits)

    def embed_shapes(self, cell_counts: Tensor) -> Tensor:
        """Map the (N, 16, 16, 16) output of `count_cell_voxels` to (N, SHAPE_EMBEDDING_DIM) unit vectors."""
        return F.normalize(self.shape_mlp(cell_counts.flatten(1) / VOXELS_PER_CELL).float())

    def embed_views(self, features: Tensor) -> Tensor:
        """Map the (N, V, F) features of V views of each shape to (N, V * VIEW_EMBEDDING_DIM) in fp16."""
        view_embeddings = self.embed_images(features.flatten(0, 1)).view_embedding
        return view_embeddings.reshape(len(features), -1).half()

    def compute_queries(self, features: Tensor) -> Tensor:
        """Map (B, F) features to query vectors for a search by inner product.

        With pose, a query's product with a shape's concatenated grid and view embeddings is the mean of two cosines:
        with the grid, and with the views, weighted by the probability of their azimuths.
        """
        embedding = self.embed_images(features)
        if not self.pose:
            return embedding.shape_embedding
        azimuth_probabilities = embedding.azimuth_logits.softmax(dim=1)
        view_queries = azimuth_probabilities[:, :, None] * embedding.view_embedding[:, None]
        return torch.cat([embedding.shape_embedding, view_queries.flatten(1)], dim=1) / 2
