"""Blending the retrieved shapes into the network's occupancy."""

import numpy as np
import pytest
import torch

from cpg3d.config.schema import OCCUPANCY_THRESHOLD
from cpg3d.geometry.grids import pack_grids
from cpg3d.inference.predictor import Ranking
from cpg3d.inference.reconstructor import MIN_CONFIDENT_IOU, MIN_RETRIEVAL_AGREEMENT
from cpg3d.inference.retrieval_blend import (
    blend_mean_shape,
    compute_mean_shape,
    compute_retrieval_agreement,
    estimate_iou,
)

LEG = np.s_[4:7, :24, 4:7]
TOP = np.s_[4:28, 24:27, 4:28]


def build_table(top_value, leg_value):
    occupancy = np.zeros((32, 32, 32), np.float32)
    occupancy[TOP] = top_value
    occupancy[LEG] = leg_value
    return occupancy


def test_retrieved_shapes_restore_an_uncertain_part_and_add_none_that_the_network_excludes():
    mean_shape = build_table(1, 1)
    assert (blend_mean_shape(build_table(0.6, 0.2), mean_shape)[LEG] > OCCUPANCY_THRESHOLD).all()
    assert not (blend_mean_shape(build_table(0.6, 0), mean_shape)[LEG] > OCCUPANCY_THRESHOLD).any()


def test_a_confident_occupancy_is_unchanged():
    occupancy = build_table(0.99, 0.01)
    assert estimate_iou(build_table(0.41, 0.3)) < MIN_CONFIDENT_IOU < estimate_iou(occupancy)
    assert np.array_equal(blend_mean_shape(occupancy, build_table(1, 1)), occupancy)


def test_disjoint_retrieved_shapes_do_not_erase_the_result_and_lower_the_agreement():
    occupancy = build_table(0.5, 0)
    mean_shape = build_table(0, 0.9)
    assert np.array_equal(blend_mean_shape(occupancy, mean_shape), occupancy)
    assert compute_retrieval_agreement(occupancy, mean_shape) < MIN_RETRIEVAL_AGREEMENT
    assert compute_retrieval_agreement(occupancy, build_table(1, 0)) == 1


def test_the_mirrored_view_contributes_reflected_shapes_by_score():
    table = build_table(1, 1) > 0
    bank_grids = torch.from_numpy(pack_grids(np.stack([table, table[..., ::-1]])))
    retrieved = Ranking(scores=torch.tensor([[0.9, 0.1], [0.9, 0.1]]), indices=torch.tensor([[0, 1], [1, 0]]))
    assert compute_mean_shape(retrieved, bank_grids) == pytest.approx(table.astype(float), abs=1e-4)
