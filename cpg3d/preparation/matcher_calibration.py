"""Calibrating the matcher's scores as probabilities, on the views of held-out shapes."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from cpg3d.retrieval.embedding import FeatureExtractor
from cpg3d.retrieval.matching import Matcher, Shortlist
from cpg3d.runtime.progress import track_progress

MAX_FALSE_MATCH_RATE = 0.015
"""The fraction of held-out views that may be reported as a match when their shape is not in the bank."""
REGULARIZATION_WEIGHT = 0.01
"""The L2 penalty towards the initial calibration, which keeps it finite if the views are few or all separable."""


def calibrate_matcher(
    matcher: Matcher,
    extractor: FeatureExtractor,
    rows: dict[str, Tensor],
    shape_views: Iterable[np.ndarray],
    duplicate_mask: Tensor,
) -> None:
    """Set `matcher.calibration` by maximum likelihood, then raise its bias to meet MAX_FALSE_MATCH_RATE.

    Args:
        matcher: The fitted matcher.
        extractor: The matcher's feature extractor.
        rows: The rows of a bank that includes the held-out shapes.
        shape_views: The (V, S, S, 4) uint8 views of each held-out shape.
        duplicate_mask: (held-out shapes, bank size), true for the shape itself and its near-duplicates.
    """
    shortlists, is_correct = _collect_shortlists(matcher, extractor, rows, shape_views, duplicate_mask)
    scale, bias, runner_up_weight = _fit_calibration(matcher, shortlists, is_correct)
    scale = scale.clamp(min=1)
    matcher.calibration = torch.stack([scale, bias, runner_up_weight])

    negative_shortlists = Shortlist(*(tensor[1::2] for tensor in shortlists))
    bias = bias + _compute_bias_increase(matcher, negative_shortlists)
    matcher.calibration = torch.stack([scale, bias, runner_up_weight])


def _collect_shortlists(
    matcher: Matcher,
    extractor: FeatureExtractor,
    rows: dict[str, Tensor],
    shape_views: Iterable[np.ndarray],
    duplicate_mask: Tensor,
) -> tuple[Shortlist, Tensor]:
    """Return the stacked shortlists of V views, and a (2V, K) mask of their correct candidates.

    Row 2v searches the whole bank for view v. Row 2v + 1 excludes the view's shape and its near-duplicates.
    """
    shortlists = []
    correct_masks = []
    shapes = zip(shape_views, duplicate_mask.to(extractor.device), strict=True)
    for views, is_duplicate in track_progress(shapes, len(duplicate_mask), "calibrating the matcher"):
        encoded = extractor.encode_cached(torch.from_numpy(views).to(extractor.device))
        for features, patches in zip(encoded.features.split(1), encoded.extract_patches().split(1), strict=True):
            for excluded in (torch.zeros_like(is_duplicate), is_duplicate):
                shortlist = matcher.build_shortlist(features[None], patches[None], rows, excluded)
                shortlists.append(shortlist)
                correct_masks.append(is_duplicate[shortlist.indices])

    top_k = min(len(mask) for mask in correct_masks)
    stacked = Shortlist(
        indices=torch.stack([shortlist.indices[:top_k] for shortlist in shortlists]),
        evidence=torch.stack([shortlist.evidence[:top_k] for shortlist in shortlists]),
        patch_similarity=torch.stack([shortlist.patch_similarity[:top_k] for shortlist in shortlists]),
        key_similarity=torch.stack([shortlist.key_similarity[:top_k] for shortlist in shortlists]),
        competitor_mask=torch.stack([shortlist.competitor_mask[:top_k, :top_k] for shortlist in shortlists]),
    )
    return stacked, torch.stack([mask[:top_k] for mask in correct_masks])


def _fit_calibration(matcher: Matcher, shortlists: Shortlist, is_correct: Tensor) -> Tensor:
    """Return the calibration under which the correct candidates, or "no match" if there is none, are most probable."""
    target_mask = torch.cat([is_correct, ~is_correct.any(dim=1, keepdim=True)], dim=1)
    initial_calibration = matcher.calibration
    matcher.calibration = initial_calibration.clone().requires_grad_()
    optimizer = torch.optim.LBFGS([matcher.calibration], max_iter=100, line_search_fn="strong_wolfe")

    def compute_loss() -> Tensor:
        optimizer.zero_grad()
        log_probabilities = torch.cat(matcher.compute_logits(shortlists), dim=1).log_softmax(dim=1)
        log_likelihood = log_probabilities.masked_fill(~target_mask, -1e4).logsumexp(dim=1).sum()
        loss = -log_likelihood + REGULARIZATION_WEIGHT * (matcher.calibration - initial_calibration).square().sum()
        loss.backward()
        return loss

    optimizer.step(compute_loss)
    return matcher.calibration.detach()


def _compute_bias_increase(matcher: Matcher, negative_shortlists: Shortlist) -> Tensor:
    """Return the rise of the no-match logit that limits matches among shortlists without a correct candidate."""
    logits, no_match_logits = matcher.compute_logits(negative_shortlists)
    best_logits = logits[:, 0]
    competitor_mask = negative_shortlists.competitor_mask[:, 0]
    competitor_odds = (logits - best_logits[:, None]).masked_fill(~competitor_mask, -torch.inf).exp().sum(dim=1)
    # The rise at which each shortlist's best score is exactly 0.5.
    increases = best_logits + (1 - competitor_odds).clamp(min=1e-9).log() - no_match_logits[:, 0]
    return increases.quantile(1 - MAX_FALSE_MATCH_RATE, interpolation="higher").clamp(min=0)
