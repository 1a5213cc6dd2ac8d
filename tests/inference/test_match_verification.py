"""Ranking candidates, and declaring a match."""

import numpy as np
import pytest
import torch

from cpg3d import load
from cpg3d.geometry.grids import pack_grids
from cpg3d.inference import match_verification
from cpg3d.inference.match_verification import MIN_CONFIDENT_MATCH_SCORE, UNCERTAIN_MATCH_WARNING, compute_resemblance
from cpg3d.inference.pipeline import PipelineOptions, run_pipeline
from cpg3d.retrieval.matching import MATCH_THRESHOLD, Matcher, Shortlist
from cpg3d.storage.reader import DatasetReader


@pytest.fixture
def predictor(trained):
    return load(trained).predictor


@pytest.fixture
def photo(predictor, data):
    dataset = DatasetReader(data)
    return predictor.preprocessor.preprocess_image(dataset.read_image(dataset.get_split_views("train")[0]))


def run_photo(predictor, photo, run_matcher=True, **options):
    options = PipelineOptions(mirror=True, run_matcher=run_matcher, use_matches=True, top_k=8, **options)
    return run_pipeline(predictor, [[photo]], options)


def set_first_probability(monkeypatch, probability):
    def compute_scores(_matcher, shortlist):
        scores = torch.zeros_like(shortlist.evidence)
        scores[0] = probability
        return scores

    monkeypatch.setattr(Matcher, "compute_scores", compute_scores)


def test_a_rejected_candidate_does_not_change_the_shape(predictor, photo, monkeypatch):
    set_first_probability(monkeypatch, MATCH_THRESHOLD - 0.01)
    output = run_photo(predictor, photo)
    assert output.is_matched == [False]
    assert output.nearest[0].scores.max() < MATCH_THRESHOLD
    assert torch.equal(output.occupancy, run_photo(predictor, photo, run_matcher=False).occupancy)


@pytest.mark.parametrize(
    ("probability", "threshold", "is_matched", "has_warning"),
    [
        (0.9, MATCH_THRESHOLD, True, False),
        (MIN_CONFIDENT_MATCH_SCORE - 0.01, MATCH_THRESHOLD, True, True),
        (0.9, 0.95, False, False),
        (0.3, 0.25, True, True),
    ],
)
def test_the_threshold_decides_the_match_and_a_low_score_has_a_warning(
    predictor, photo, monkeypatch, probability, threshold, is_matched, has_warning
):
    set_first_probability(monkeypatch, probability)
    output = run_photo(predictor, photo, match_threshold=threshold)
    assert output.is_matched == [is_matched]
    assert bool(output.nearest[0].scores[0] >= threshold) == is_matched
    assert output.warnings == [[UNCERTAIN_MATCH_WARNING] if has_warning else []]


@pytest.mark.parametrize("run_matcher", [True, False])
@pytest.mark.parametrize("candidate_indices", [[7], [3, 7, 20]])
def test_the_candidate_mask_restricts_the_nearest_shapes_and_not_the_priors(
    predictor, photo, run_matcher, candidate_indices
):
    candidate_mask = torch.zeros(len(predictor.bank_items), dtype=torch.bool)
    candidate_mask[candidate_indices] = True
    output = run_photo(predictor, photo, run_matcher, candidate_mask=candidate_mask)
    assert sorted(output.nearest[0].indices.tolist()) == candidate_indices
    assert output.nearest[0].scores.isfinite().all()
    assert torch.equal(output.priors.indices, run_photo(predictor, photo, run_matcher).priors.indices)


def test_resemblance_scores_candidates_without_a_match_probability_and_declares_no_match(predictor, photo, monkeypatch):
    set_first_probability(monkeypatch, 0)
    monkeypatch.setattr(match_verification, "NO_RESEMBLANCE_LOGIT", -100)
    output = run_photo(predictor, photo)
    scores = output.nearest[0].scores.tolist()
    assert output.is_matched == [False]
    assert scores == sorted(scores, reverse=True)
    assert sum(scores) == pytest.approx(match_verification.MAX_UNMATCHED_SCORE, abs=1e-4)


def test_resemblance_prefers_the_networks_shape_and_is_low_if_no_candidate_is_similar():
    grids = np.zeros((2, 32, 32, 32), bool)
    grids[0, :8] = True
    grids[1, 8:] = True

    def compute_with_similarity(value):
        similarity = torch.full((2,), value)
        shortlist = Shortlist(torch.arange(2), similarity, similarity, similarity, torch.eye(2) == 0)
        return compute_resemblance(shortlist, torch.from_numpy(pack_grids(grids)), torch.from_numpy(grids[1]).float())

    assert compute_with_similarity(0.6)[1] > 0.9
    assert compute_with_similarity(0.2).sum() < 0.01
