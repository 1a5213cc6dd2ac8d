"""Score each object's candidates.

The matcher's probability alone decides a match at the default threshold. It is near 0 for every candidate of a real
photo whose colours differ from the mesh's, so the candidates below the threshold are also scored by their resemblance.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from cpg3d.data.transforms import unpack_bits
from cpg3d.inference.predictor import Ranking
from cpg3d.inference.preprocessing import PreprocessedImage
from cpg3d.inference.view_batch import ViewLayout
from cpg3d.inference.view_features import ViewFeatures
from cpg3d.models.gate import max_pool_grid
from cpg3d.retrieval.matching import MATCH_THRESHOLD, Shortlist
from cpg3d.retrieval.retriever import Retriever
from cpg3d.runtime.devices import disable_tf32

MAX_UNMATCHED_SCORE = MATCH_THRESHOLD - 0.01
"""The highest score that resemblance can give. It prints below MATCH_THRESHOLD with two decimals."""
RESEMBLANCE_SCALE = 33
"""The factor from the weighted sum of a candidate's similarities to its logit. The patch similarity has weight 1."""
KEY_SIMILARITY_WEIGHT = 0.6
SHAPE_SIMILARITY_WEIGHT = 0.1
NO_RESEMBLANCE_LOGIT = 21.5
"""The logit of the outcome that no candidate resembles the object."""
MIN_CONFIDENT_MATCH_SCORE = 0.65
"""A match with a lower score gets UNCERTAIN_MATCH_WARNING."""
UNCERTAIN_MATCH_WARNING = "the match is uncertain; the object may only resemble this shape"


@torch.inference_mode()
@disable_tf32()
def rank_candidates(
    retriever: Retriever,
    features: ViewFeatures,
    layout: ViewLayout,
    occupancy: Tensor,
    excluded: Tensor,
    cut_out_features: Tensor | None = None,
) -> list[Ranking]:
    """Return each object's shortlist, in descending order of score.

    `occupancy` is the network's (objects, N, N, N) prediction. `excluded` is an (objects or 1, bank) mask.
    `cut_out_features` are the (objects, photos, F) features of `build_grey_cut_out`, which improve the resemblance.
    """
    matcher = retriever.matcher
    encoded = features.retrieval_features
    assert matcher and encoded
    excluded = excluded.to(retriever.extractor.device).expand(layout.object_count, -1)
    pooled_features = encoded.features.unflatten(0, layout)
    patch_features = encoded.extract_patches().unflatten(0, layout)

    rankings = []
    for index in range(layout.object_count):
        shortlist = matcher.build_shortlist(
            pooled_features[index], patch_features[index], retriever.bank.rows, excluded[index]
        )
        probabilities = matcher.compute_scores(shortlist)
        if cut_out_features is not None:
            query = matcher.whitened_embedding(cut_out_features[index]).mean(dim=0)
            cut_out_similarity = retriever.bank.rows["keys"][shortlist.indices].float() @ query
            shortlist = shortlist._replace(key_similarity=(shortlist.key_similarity + cut_out_similarity) / 2)
        resemblance = compute_resemblance(shortlist, retriever.grids[shortlist.indices], occupancy[index])
        scores = probabilities + (MAX_UNMATCHED_SCORE - probabilities).clamp(min=0) * resemblance
        scores, order = scores.sort(descending=True, stable=True)
        rankings.append(Ranking(scores, shortlist.indices[order]))
    return rankings


def build_grey_cut_out(photo: PreprocessedImage) -> np.ndarray:
    """Return the (S, S, 4) view without its colours and its background, neither of which a mesh's templates share."""
    grey = photo.view[..., :3].mean(axis=2).astype(np.uint8)
    return np.dstack([grey, grey, grey, photo.mask])


def compute_resemblance(shortlist: Shortlist, packed_grids: Tensor, occupancy: Tensor) -> Tensor:
    """Return the (K,) probabilities that each candidate is the object in any colour. Their sum is below 1.

    `packed_grids` are the candidates' (K, 32, 32, 4) grids, and `occupancy` is the network's (N, N, N) prediction.
    """
    grids = unpack_bits(packed_grids).flatten(1).float()
    shape_similarity = F.cosine_similarity(grids, max_pool_grid(occupancy[None]).flatten(1))
    similarity = shortlist.patch_similarity + KEY_SIMILARITY_WEIGHT * shortlist.key_similarity
    logits = RESEMBLANCE_SCALE * (similarity + SHAPE_SIMILARITY_WEIGHT * shape_similarity)
    return F.pad(logits, (0, 1), value=NO_RESEMBLANCE_LOGIT).softmax(dim=0)[:-1]
