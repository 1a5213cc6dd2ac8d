import numpy as np

from cpg3d.geometry.grids import compute_iou, pack_grids


def test_iou_matches_hand_computed_values():
    reference, overlapping, empty = np.zeros((3, 8, 8, 8), bool)
    reference[:4] = True
    overlapping[2:5] = True
    candidates = np.stack([reference, overlapping, empty, ~reference])
    assert compute_iou(pack_grids(candidates), pack_grids(reference)).tolist() == [1, 2 / 5, 0, 0]


def test_iou_of_two_empty_grids_is_zero():
    empty = pack_grids(np.zeros((8, 8, 8), bool))
    assert compute_iou(empty, empty) == 0
