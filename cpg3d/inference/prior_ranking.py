"""Priors that a user's own retriever ranks, in place of the bundle's."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from cpg3d.errors import UserError
from cpg3d.inference.predictor import Predictor, Ranking
from cpg3d.retrieval.shape_names import RankShapes
from cpg3d.runtime.logging import emit_warning

type PriorRanker = Callable[[np.ndarray], Sequence[np.ndarray]]
"""Maps (B, S, S, 4) uint8 views to each view's bank indices, best first."""


def build_prior_ranker(predictor: Predictor, rank_shapes: RankShapes | None) -> PriorRanker | None:
    """Return None without `rank_shapes`, and then warn if the model was trained on imported priors."""
    if rank_shapes is None:
        origin = predictor.record.provenance.prior_origin
        if origin and predictor.config.priors:
            emit_warning(
                f"this model was trained on priors from {origin}, and gets the built-in retriever's here; "
                "in Python, `retriever=` supplies your own"
            )
        return None
    if not predictor.retriever:
        raise UserError("retriever is given, but the model has no bank, since its dataset had no priors")
    return lambda views: predictor.bank_names.rank_views(rank_shapes, views)


def stack_rankings(
    rankings: Sequence[np.ndarray], excluded: Tensor | None, min_count: int, device: torch.device
) -> Ranking:
    """Return B `rankings` without the (B or 1, bank) mask `excluded`, cut to the shortest. A score is 1 / rank."""
    if excluded is not None:
        masks = excluded.expand(len(rankings), -1).cpu().numpy()
        rankings = [indices[~mask[indices]] for indices, mask in zip(rankings, masks, strict=True)]
    count = min(map(len, rankings))
    if count < min_count:
        raise UserError(f"the retriever ranked {count} usable shapes for an image, and the model needs {min_count}")
    indices = torch.from_numpy(np.stack([ranking[:count] for ranking in rankings])).to(device)
    scores = 1 / torch.arange(1, count + 1, device=device)
    return Ranking(scores.expand(len(rankings), -1), indices)
