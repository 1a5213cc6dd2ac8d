"""Instance matching: shortlist the bank by embedding, then compare each candidate's templates patch by patch."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cpg3d.config.schema import MAX_NEAREST_COUNT
from cpg3d.data.transforms import unpack_bits
from cpg3d.retrieval.embedding import CROP_FRACTION, PATCH_GRID_SIZE, EncodedImages, FeatureExtractor
from cpg3d.retrieval.whitening import WhitenedEmbedding

MATCH_THRESHOLD = 0.5
"""The minimum score at which a shape is reported as the photographed object."""
PATCH_DIM = 64
QUANTIZATION_SCALE = 20
"""A stored patch vector has four bits for each component, in steps of 1 / QUANTIZATION_SCALE."""
MIN_PATCH_COVERAGE = 0.06
"""A template's patch is foreground if its mean alpha exceeds this."""
COMPARED_TEMPLATE_COUNT = 3
"""The number of a candidate's templates that are compared with an image patch by patch."""
DISTANCE_PENALTY = 2.5
"""The weight of the squared distance between two patches, in image coordinates from -1 to 1."""
SIMILARITY_SCALE = 25
"""The inverse temperature of the soft maximum over templates."""
KEY_SIMILARITY_WEIGHT = 0.12
VIEW_SIMILARITY_PENALTY = 0.3
RUNNER_UP_COUNT = 4
"""The number of competitors whose mean evidence raises the no-match logit."""
DUPLICATE_KEY_SIMILARITY = 0.995
"""Shapes whose keys have at least this cosine are duplicates, and do not compete."""
MIN_SYMMETRIC_FRACTION = 0.9
"""A shape is symmetric if its mirror image covers this fraction of its voxels."""


class Patches(NamedTuple):
    vectors: Tensor
    """(..., patches, PATCH_DIM) unit vectors."""
    weights: Tensor
    """(..., patches) in [0, 1]: each patch's weight in the similarity."""


class Shortlist(NamedTuple):
    """K candidates in descending order of evidence."""

    indices: Tensor
    """(..., K) indices in the bank."""
    evidence: Tensor
    """(..., K) uncalibrated similarities, from which the match probabilities are computed."""
    patch_similarity: Tensor
    """(..., K), the largest term of `evidence`."""
    key_similarity: Tensor
    """(..., K) cosines of the whitened embeddings."""
    competitor_mask: Tensor
    """(..., K, K): true where two candidates compete, false where they are duplicates."""


class Matcher(nn.Module):
    calibration: Tensor
    """(3,): the scale from evidence to logits, the no-match logit's bias, and its weight of the runners-up."""

    def __init__(self, extractor: FeatureExtractor) -> None:
        super().__init__()
        self.whitened_embedding = WhitenedEmbedding(extractor)
        self.project = nn.Linear(extractor.patch_channels, PATCH_DIM + 1)
        self.register_buffer("calibration", torch.tensor([30.0, 8, 20]))

    def compute_bank_rows(self, templates: EncodedImages, rgba: Tensor) -> dict[str, Tensor]:
        """Return the matcher's bank rows for (shapes, templates, S, S, 4) `rgba`, encoded as one flat batch."""
        batch_shape = rgba.shape[:2]
        vectors, weights = to_patches(self.project(templates.extract_patches()).unflatten(0, batch_shape))
        foreground_mask = compute_patch_mask(rgba.flatten(0, 1)).view(weights.shape)
        packed_vectors = _quantize_vectors(vectors)
        byte_weights = (255 * weights * foreground_mask).round().byte()
        return {
            "keys": self.whitened_embedding.compute_prototype(templates.features.unflatten(0, batch_shape)),
            "patches": packed_vectors,
            "patch_weights": byte_weights,
            "view_similarity": _compute_view_similarity(_unpack_patches(packed_vectors, byte_weights)),
        }

    def build_shortlist(
        self, features: Tensor, patches: Tensor, rows: dict[str, Tensor], excluded: Tensor
    ) -> Shortlist:
        """Rank the bank's best candidates for photos of one object.

        Args:
            features: (photos, views, F). There are one or two views; the second is the mirrored photo.
            patches: (photos, views, patches, patch_channels).
            rows: The bank's rows.
            excluded: (bank size,) mask of the shapes to skip.
        """
        query = self.whitened_embedding(features).mean(dim=(0, 1))
        key_similarity, indices = _search_keys(rows["keys"], query, excluded)

        templates = _unpack_patches(rows["patches"][indices], rows["patch_weights"][indices])
        # A mirrored view counts only for symmetric shapes; otherwise a left-handed sofa would match a right-handed one.
        view_mask = torch.stack([torch.ones_like(key_similarity), _is_symmetric(rows["grids"][indices])])
        patch_similarity = _score_candidates(self.project(patches), templates, view_mask[: patches.shape[1]])

        evidence = patch_similarity + KEY_SIMILARITY_WEIGHT * key_similarity
        evidence = evidence - VIEW_SIMILARITY_PENALTY * rows["view_similarity"][indices]
        evidence, order = evidence.sort(descending=True, stable=True)
        indices = indices[order]
        keys = rows["keys"][indices].float()
        return Shortlist(
            indices=indices,
            evidence=evidence,
            patch_similarity=patch_similarity[order],
            key_similarity=key_similarity[order],
            competitor_mask=keys @ keys.T < DUPLICATE_KEY_SIMILARITY,
        )

    def compute_logits(self, shortlist: Shortlist) -> tuple[Tensor, Tensor]:
        """Return the candidates' (..., K) logits and the (..., 1) no-match logit.

        The no-match logit rises with the runners-up's evidence, so the false-match rate does not grow with the bank.
        """
        scale, bias, runner_up_weight = self.calibration
        competitor_mask = shortlist.competitor_mask[..., 0, :]
        runner_up_mask = competitor_mask & (competitor_mask.cumsum(dim=-1) <= RUNNER_UP_COUNT)
        runner_up_count = runner_up_mask.sum(dim=-1, keepdim=True).clamp(min=1)
        runner_up_mean = (shortlist.evidence * runner_up_mask).sum(dim=-1, keepdim=True) / runner_up_count
        return scale * shortlist.evidence, bias + runner_up_weight * runner_up_mean

    def compute_scores(self, shortlist: Shortlist) -> Tensor:
        """Return the (..., K) non-increasing probabilities that a candidate, or a duplicate of it, is the object."""
        logits, no_match_logit = self.compute_logits(shortlist)
        competitor_logits = logits[..., None, :].masked_fill(~shortlist.competitor_mask, -torch.inf).logsumexp(dim=-1)
        probabilities = (logits - competitor_logits.logaddexp(no_match_logit)).sigmoid()
        return probabilities.cummin(dim=-1).values


def to_patches(projected: Tensor) -> Patches:
    """Split (..., patches, PATCH_DIM + 1) outputs of `Matcher.project` into unit vectors and weights."""
    return Patches(
        vectors=F.normalize(projected[..., :-1].float(), dim=-1),
        weights=projected[..., -1].float().sigmoid(),
    )


def compute_patch_mask(rgba: Tensor) -> Tensor:
    """Map (B, S, S, 4) uint8 cut-outs to a (B, patches) mask of the foreground patches of their centre crop."""
    image_size = rgba.shape[1]
    margin = round(image_size * (1 - CROP_FRACTION) / 2)
    crop = slice(margin, image_size - margin)
    alpha = rgba[:, crop, crop, 3] / 255
    return F.adaptive_avg_pool2d(alpha, PATCH_GRID_SIZE).flatten(1) > MIN_PATCH_COVERAGE


def flatten_patches(patches: Patches) -> Tensor:
    """Return (..., patches * PATCH_DIM) vectors, whose inner product compares patches at equal positions."""
    weights = patches.weights / patches.weights.sum(dim=-1, keepdim=True).clamp(min=1e-3).sqrt()
    return (patches.vectors * weights[..., None]).flatten(-2)


def select_templates(views: Patches, flat_templates: Tensor, count: int) -> Tensor:
    """Return the (B, shapes, count) indices of each shape's templates that are most similar to each of B `views`.

    `flat_templates` is (B or 1, shapes, templates, patches * PATCH_DIM), from `flatten_patches`.
    """
    flat_views = flatten_patches(views).detach().to(flat_templates.dtype)
    similarity = flat_templates.flatten(1, 2) @ flat_views[..., None]
    return similarity.view(len(similarity), *flat_templates.shape[1:3]).topk(count).indices


def compute_patch_similarity(views: Patches, templates: Patches) -> Tensor:
    """Return the (B, shapes, templates) similarity of (B, ...) `views` to (B, shapes, templates, ...) `templates`.

    Each patch is paired with the other image's patch of the highest cosine, less a penalty for their distance.
    The result is the weighted mean of those values, averaged over both directions.
    """
    coordinates = torch.linspace(-1, 1, PATCH_GRID_SIZE, device=views.vectors.device)
    positions = torch.cartesian_prod(coordinates, coordinates)
    squared_distances = (positions[:, None] - positions).square().sum(dim=-1)
    # (B, shapes, templates, template patches, view patches)
    pair_scores = (templates.vectors.flatten(1, 3) @ views.vectors.mT).view(*templates.weights.shape, -1)
    pair_scores = pair_scores.sub_(DISTANCE_PENALTY * squared_distances)
    template_scores = _compute_maximum(pair_scores, dim=-1)
    view_scores = _compute_maximum(pair_scores, dim=-2)
    view_weights = views.weights[:, None, None]
    return (_average_patches(template_scores, templates.weights) + _average_patches(view_scores, view_weights)) / 2


def _compute_maximum(scores: Tensor, dim: int) -> Tensor:
    """`amax` is several times faster than `max`, which also finds indices, but its backward pass is slower."""
    return scores.max(dim).values if scores.requires_grad else scores.amax(dim)


def _search_keys(keys: Tensor, query: Tensor, excluded: Tensor) -> tuple[Tensor, Tensor]:
    """Return the fp32 cosines and the indices of the best MAX_NEAREST_COUNT of the (bank size, D) fp16 `keys`.

    Converting a large bank's keys would take longer than the search, so they are preselected in fp16.
    """
    allowed_count = int((~excluded).sum())
    approximate_similarity = (keys @ query.to(keys.dtype)).masked_fill(excluded, -torch.inf)
    preselected = approximate_similarity.topk(min(2 * MAX_NEAREST_COUNT, allowed_count)).indices
    similarity, order = (keys[preselected].float() @ query).topk(min(MAX_NEAREST_COUNT, allowed_count))
    return similarity, preselected[order]


def _average_patches(scores: Tensor, weights: Tensor) -> Tensor:
    return (scores * weights).sum(dim=-1) / weights.sum(dim=-1).clamp(min=1e-3)


def _score_candidates(projected_patches: Tensor, templates: Patches, view_mask: Tensor) -> Tensor:
    """Return K candidates' patch similarity: a soft maximum over templates and views, averaged over the photos.

    Args:
        projected_patches: (photos, views, patches, PATCH_DIM + 1).
        templates: (K, templates, patches, ...).
        view_mask: (views, K), 1 where a view counts for a candidate and 0 elsewhere.
    """
    flat_templates = flatten_patches(templates)[None]
    candidates = torch.arange(len(templates.vectors))[:, None]
    view_log_weights = (view_mask / view_mask.sum(dim=0)).log()
    photo_scores = []
    for photo_patches in projected_patches:
        views = to_patches(photo_patches)
        selected = select_templates(views, flat_templates, COMPARED_TEMPLATE_COUNT)
        selected_templates = Patches(templates.vectors[candidates, selected], templates.weights[candidates, selected])
        logits = SIMILARITY_SCALE * compute_patch_similarity(views, selected_templates)
        photo_scores.append((logits.logsumexp(dim=2) + view_log_weights).logsumexp(dim=0) / SIMILARITY_SCALE)
    return torch.stack(photo_scores).mean(dim=0)


def _quantize_vectors(vectors: Tensor) -> Tensor:
    """Map (..., PATCH_DIM) unit vectors to (..., PATCH_DIM / 2) bytes, with two components in each."""
    levels = (vectors * QUANTIZATION_SCALE + 8).clamp(0, 15).byte()
    return levels[..., ::2] << 4 | levels[..., 1::2]


def _unpack_patches(packed_vectors: Tensor, byte_weights: Tensor) -> Patches:
    levels = torch.stack([packed_vectors >> 4, packed_vectors & 15], dim=-1).flatten(-2)
    return Patches(vectors=F.normalize(levels - 7.5, dim=-1), weights=byte_weights / 255)


def _compute_view_similarity(templates: Patches) -> Tensor:
    """Return the (shapes,) mean similarity of each of (shapes, templates, ...) `templates` to the next one.

    It is high for a shape such as a bowl, whose templates also resemble those of other shapes of its kind.
    """
    current = Patches(*(tensor.flatten(0, 1) for tensor in templates))
    following = Patches(*(tensor.roll(1, dims=1).flatten(0, 1)[:, None, None] for tensor in templates))
    similarity = compute_patch_similarity(current, following)
    return similarity.view(len(templates.weights), -1).mean(dim=1)


def _is_symmetric(packed_grids: Tensor) -> Tensor:
    """Return an (N,) mask of the (N, 32, 32, 4) bit-packed grids that have left-right symmetry."""
    grids = unpack_bits(packed_grids)
    symmetric_counts = (grids & grids.flip(-1)).sum(dim=(1, 2, 3))
    return symmetric_counts >= MIN_SYMMETRIC_FRACTION * grids.sum(dim=(1, 2, 3))
