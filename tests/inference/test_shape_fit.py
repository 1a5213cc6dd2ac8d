"""Fitting a bank shape to a blurred occupancy and a mask of a known object."""

import numpy as np
import pytest
import torch
from scipy import ndimage

from cpg3d.geometry.camera import look_at
from cpg3d.geometry.grids import compute_iou, find_bounding_box, pack_grids, stretch_grid
from cpg3d.geometry.surface import extract_surface
from cpg3d.inference.shape_fit import OWN_PROPORTION_WEIGHT, fit_bank_shape
from cpg3d.inference.shape_index import ShapeIndex
from cpg3d.inference.silhouettes import SILHOUETTE_SIZE, Silhouettes
from cpg3d.rendering.rasterizer import rasterize_mesh
from cpg3d.retrieval.bank import Bank, BankItem

EXTENTS = np.array([0.625, 0.75, 1])
FITTED_EXTENTS = EXTENTS ** (1 - OWN_PROPORTION_WEIGHT)
"""The bank's shapes are cubic, and keep part of those proportions."""
CAMERA = look_at(35, 20, 2.2)


def build_table(has_legs=False, has_pedestal=False):
    grid = np.zeros((32, 32, 32), bool)
    grid[:, 28:] = True
    for x in (0, 28):
        for z in (0, 28):
            grid[x : x + 4, :28, z : z + 4] = has_legs
    grid[12:20, :28, 12:20] = has_pedestal
    return grid


GRIDS = {
    "block": np.ones((32, 32, 32), bool),
    "pedestal": build_table(has_pedestal=True),
    "legs": build_table(has_legs=True),
}


def fit_object(occupancy, name, cameras=CAMERA[None], excluded=(), validity=1.0):
    """Fit to `occupancy` and to the mask of the shape `name` at EXTENTS. Return the fitted name and the fit."""
    items = [BankItem(id=name, category="table") for name in GRIDS]
    index = ShapeIndex(Bank.from_rows(items, {"grids": torch.from_numpy(pack_grids(np.stack(list(GRIDS.values()))))}))
    mesh = extract_surface(stretch_grid(GRIDS[name], EXTENTS, 32), 0.5)
    mask = torch.from_numpy(rasterize_mesh(mesh, CAMERA, SILHOUETTE_SIZE).face_indices >= 0).float()[None, None]
    is_allowed = np.array([name not in excluded for name in GRIDS])
    fit = fit_bank_shape(index, is_allowed, occupancy, cameras, Silhouettes(mask, torch.full_like(mask, validity)))
    return items[fit.bank_index].id, fit


def build_occupancy(name, extents=EXTENTS):
    return ndimage.gaussian_filter(stretch_grid(GRIDS[name], extents, 32).astype(np.float32), 0.8)


@pytest.mark.parametrize("cameras", [CAMERA[None], None])
@pytest.mark.parametrize("name", GRIDS)
def test_a_stretched_bank_shape_is_recovered(name, cameras):
    fitted_name, fit = fit_object(build_occupancy(name), name, cameras)
    assert fitted_name == name
    assert fit.extents == pytest.approx(FITTED_EXTENTS, abs=0.06)


def test_the_mask_selects_between_shapes_that_overlap_the_occupancy_equally():
    occupancy = (build_occupancy("legs") + build_occupancy("pedestal")) / 2
    assert [fit_object(occupancy, name)[0] for name in ("legs", "pedestal")] == ["legs", "pedestal"]


def test_only_a_valid_mask_corrects_the_proportions():
    occupancy = build_occupancy("legs", EXTENTS * [1, 0.83, 1])
    _, fit = fit_object(occupancy, "legs")
    _, unaligned_fit = fit_object(occupancy, "legs", validity=0)
    assert unaligned_fit.extents[1] == pytest.approx(0.625 ** (1 - OWN_PROPORTION_WEIGHT))
    assert fit.extents[1] == pytest.approx(FITTED_EXTENTS[1], abs=0.06)


def test_an_excluded_shape_is_not_fitted_and_its_substitute_scores_lower():
    _, fit = fit_object(build_occupancy("legs"), "legs")
    substitute_name, substitute_fit = fit_object(build_occupancy("legs"), "legs", excluded=["legs"])
    assert substitute_name != "legs"
    assert substitute_fit.score < fit.score - 0.15


@pytest.mark.parametrize(
    ("allowed_classes", "expected_classes"),
    [
        ({"cabinet", "shelf", "bed"}, {"shelf"}),
        ({"cabinet", "bed"}, {"cabinet"}),
        ({"bed", "lamp"}, {"bed", "lamp"}),
    ],
    ids=["a small class wins with fewer votes", "only allowed shapes vote", "no allowed shape is retrieved"],
)
def test_the_retrieved_shapes_vote_for_the_class(allowed_classes, expected_classes):
    categories = np.array(["shelf", "bed", "lamp", *["cabinet"] * 9])
    items = [BankItem(id=str(number), category=category) for number, category in enumerate(categories)]
    index = ShapeIndex(Bank.from_rows(items, {"grids": torch.from_numpy(pack_grids(np.ones((12, 32, 32, 32), bool)))}))
    is_allowed = np.isin(categories, list(allowed_classes))
    mask = index.filter_by_best_class(is_allowed, indices=np.array([[3, 4, 0]]), scores=np.full((1, 3), 0.5))
    assert np.array_equal(mask, np.isin(categories, list(expected_classes)))


def test_stretching_keeps_one_voxel_parts_connected():
    grid = np.zeros((32, 32, 32), bool)
    grid[:, 31] = True
    grid[::31, :, ::31] = True
    grid[13, :, 13] = True
    assert compute_iou(pack_grids(stretch_grid(grid, np.ones(3), 32)), pack_grids(grid)) == 1
    stretched = stretch_grid(grid, np.array([0.7, 1, 0.8]), 32)
    assert ndimage.label(stretched[:, 5])[1] == 5
    assert ndimage.label(stretched)[1] == 1
    assert find_bounding_box(stretched)[1] == slice(0, 32)
