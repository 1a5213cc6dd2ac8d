"""The inference pipeline for preprocessed photos: encode, retrieve, decode, match.

`Reconstructor` calls `run_pipeline` for a user's photos. Dataset evaluation calls it with its own views and options.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cpg3d.geometry.grids import upsample_nearest
from cpg3d.inference.match_verification import (
    MIN_CONFIDENT_MATCH_SCORE,
    UNCERTAIN_MATCH_WARNING,
    build_grey_cut_out,
    rank_candidates,
)
from cpg3d.inference.photo_consistency import DIFFERENT_OBJECTS_WARNING, has_different_objects
from cpg3d.inference.predictor import Predictor, Ranking
from cpg3d.inference.preprocessing import PreprocessedImage
from cpg3d.inference.prior_ranking import PriorRanker, stack_rankings
from cpg3d.inference.silhouette_fit import fit_to_silhouettes
from cpg3d.inference.silhouettes import Silhouettes
from cpg3d.inference.view_batch import ORIGINAL, ViewLayout, invert_mirroring, stack_views
from cpg3d.inference.view_features import FeaturesByView, ViewFeatures
from cpg3d.models.pose import HYPOTHESIS_COUNT
from cpg3d.retrieval.matching import MATCH_THRESHOLD
from cpg3d.retrieval.retriever import TooFewShapesError


@dataclass(frozen=True, kw_only=True)
class PipelineOptions:
    mirror: bool
    """Whether each photo is also decoded as its mirror image, and the two are averaged."""
    run_matcher: bool
    """Whether the nearest shapes are ranked by the matcher, if the model has one, or by embedding similarity."""
    use_matches: bool
    """Whether a match is declared, and replaces the occupancy."""
    top_k: int
    """The number of shapes to retrieve for each view. It is raised to the model's prior count."""
    excluded: Tensor | None = None
    """(objects or 1, bank) mask of the shapes that may be neither priors nor matches."""
    candidate_mask: Tensor | None = None
    """(bank,) mask of the shapes that may be ranked in `nearest` or matched. It does not restrict the priors."""
    match_threshold: float = MATCH_THRESHOLD
    """The minimum score at which the nearest shape is declared a match."""
    replacement_priors: Tensor | None = None
    """(views, K) indices in the bank, which replace the last K priors of each view."""
    rank_priors: PriorRanker | None = None
    """Ranks the priors in place of the bundle's retriever."""


class PipelineOutput(NamedTuple):
    """The first axis of each field is the object. Priors and features are those of the object's first view."""

    occupancy: Tensor
    """(objects, N, N, N) probabilities."""
    poses: Tensor | None
    """(objects, photos, 7), in the network's image frame."""
    priors: Ranking
    """(objects, P)."""
    retrieved: Tensor
    """(objects, K) indices: the ranking that the priors were taken from."""
    view_rankings: Ranking
    """(objects, views, K): the bundle's retriever's ranking for each view."""
    nearest: list[Ranking]
    is_matched: list[bool]
    """For each object, whether its nearest shape is declared to be the object itself."""
    warnings: list[list[str]]
    """For each object, the reasons to distrust its result."""
    image_features: Tensor | None
    """(objects, features)."""
    prior_features: Tensor | None
    """(objects, P, features)."""


def run_pipeline(
    predictor: Predictor, objects: Sequence[Sequence[PreprocessedImage]], options: PipelineOptions
) -> PipelineOutput:
    """Process one batch: several `objects` with one photo each, or one with several photos."""
    # Encode.
    views = stack_views(objects, options.mirror)
    layout = ViewLayout(*views.shape[:3])
    assert layout.object_count == 1 or layout.photo_count == 1
    known_features: FeaturesByView = {}
    for photo in chain.from_iterable(objects):
        known_features |= photo.known_features or {}
    features = predictor.encode_missing_views(views.flatten(0, 2), known_features)

    # Retrieve.
    excluded_by_view = None if options.excluded is None else layout.expand_to_views(options.excluded)
    retrieved = predictor.retrieve_shapes(features, max(predictor.config.priors, options.top_k), excluded_by_view)
    prior_ranking = retrieved
    if options.rank_priors:
        rankings = options.rank_priors(views.flatten(0, 2).numpy())
        prior_ranking = stack_rankings(rankings, excluded_by_view, max(1, predictor.config.priors), predictor.device)
    priors = select_priors(prior_ranking, predictor.config.priors, options.replacement_priors)

    # Decode each view. The matcher has no influence on this shape.
    silhouettes = Silhouettes.from_photos(objects[0], predictor.config.crop) if layout.photo_count > 1 else None
    decoded = predictor.predict(features, priors.indices, silhouettes, HYPOTHESIS_COUNT // layout.orientation_count)
    poses = None if decoded.poses is None else decoded.poses.unflatten(0, layout)[:, :, ORIGINAL]

    # Fuse the views of each object.
    view_occupancy = invert_mirroring(decoded.occupancy.unflatten(0, layout))
    occupancy = view_occupancy.mean(dim=(1, 2))
    warnings: list[list[str]] = [[] for _ in objects]
    if layout.photo_count > 1:
        embeddings = predictor.embed_views(features)
        photo_embeddings = None if embeddings is None else embeddings.unflatten(0, layout)[0].mean(dim=1)
        if has_different_objects(view_occupancy[0].mean(dim=1), photo_embeddings):
            warnings[0].append(DIFFERENT_OBJECTS_WARNING)

    # Rank the nearest shapes of each object.
    is_matched = [False] * layout.object_count
    if options.run_matcher and predictor.retriever and predictor.can_match:
        non_candidates = build_non_candidate_mask(options, len(predictor.bank_grids))
        # The extra backbone pass is spent only on a search among a user's own products.
        cut_out_features = None if options.candidate_mask is None else encode_cut_outs(predictor, objects)
        nearest = rank_candidates(predictor.retriever, features, layout, occupancy, non_candidates, cut_out_features)
        if options.use_matches:
            is_matched = [float(ranking.scores[0]) >= options.match_threshold for ranking in nearest]
    else:
        nearest = rank_by_embedding(predictor, features, layout, retrieved, options)

    for index, ranking in enumerate(nearest):
        if is_matched[index]:
            occupancy[index] = load_bank_occupancy(predictor, int(ranking.indices[0]))
            if ranking.scores[0] < MIN_CONFIDENT_MATCH_SCORE:
                warnings[index].append(UNCERTAIN_MATCH_WARNING)
        elif silhouettes and poses is not None:
            occupancy[index] = fit_to_silhouettes(occupancy[index], poses[index], silhouettes)

    return PipelineOutput(
        occupancy=occupancy,
        poses=poses,
        priors=Ranking(*map(layout.select_first_views, priors)),
        retrieved=layout.select_first_views(prior_ranking.indices),
        view_rankings=Ranking(
            *(rows.unflatten(0, (layout.object_count, layout.views_per_object)) for rows in retrieved)
        ),
        nearest=nearest,
        is_matched=is_matched,
        warnings=warnings,
        image_features=None if decoded.image_features is None else layout.select_first_views(decoded.image_features),
        prior_features=None if decoded.prior_features is None else layout.select_first_views(decoded.prior_features),
    )


def encode_cut_outs(predictor: Predictor, objects: Sequence[Sequence[PreprocessedImage]]) -> Tensor:
    """Return the retriever's (objects, photos, F) features of each photo's grey cut-out."""
    cut_outs = np.array([build_grey_cut_out(photo) for photo in chain.from_iterable(objects)])
    encoded = predictor.encode_views(torch.from_numpy(cut_outs)).retrieval_features
    assert encoded
    return encoded.features.unflatten(0, (len(objects), -1))


def select_priors(retrieved: Ranking, prior_count: int, replacements: Tensor | None) -> Ranking:
    """Return the first `prior_count` shapes of each view. The (views, K) `replacements` replace the last K."""
    indices = retrieved.indices[:, :prior_count]
    if replacements is not None:
        indices = torch.cat([indices[:, : prior_count - replacements.shape[1]], replacements.to(indices)], dim=1)
    return Ranking(retrieved.scores[:, :prior_count], indices)


def rank_by_embedding(
    predictor: Predictor, features: ViewFeatures, layout: ViewLayout, retrieved: Ranking, options: PipelineOptions
) -> list[Ranking]:
    """Return the candidates that are most similar to each object's first view. `retrieved` ranks the whole bank."""
    if options.candidate_mask is not None:
        non_candidates = build_non_candidate_mask(options, len(predictor.bank_grids))
        top_k = min(options.top_k, int((~non_candidates).sum(dim=1).min()))
        retrieved = predictor.retrieve_shapes(features, top_k, layout.expand_to_views(non_candidates))
    scores, indices = map(layout.select_first_views, retrieved)
    return [Ranking(*row) for row in zip(scores, indices, strict=True)]


def build_non_candidate_mask(options: PipelineOptions, bank_size: int) -> Tensor:
    """Return the (objects or 1, bank) mask of the shapes that may be neither ranked in `nearest` nor matched."""
    mask = torch.zeros(1, bank_size, dtype=torch.bool) if options.excluded is None else options.excluded.cpu()
    if options.candidate_mask is None:
        return mask
    mask = mask | ~options.candidate_mask.cpu()
    if mask.all(dim=1).any():
        raise TooFewShapesError("the bank has no candidate shape")
    return mask


def load_bank_occupancy(predictor: Predictor, bank_index: int) -> Tensor:
    """Return a bank shape's finest grid as (N, N, N) zeros and ones, at the model's resolution."""
    assert predictor.retriever
    grid = upsample_nearest(predictor.retriever.bank.get_grid(bank_index), predictor.config.resolution)
    return torch.from_numpy(grid.astype(np.float32))
