"""The warning for photos of different objects that are given as one."""

import pytest
import torch

from cpg3d import load
from cpg3d.inference import photo_consistency
from cpg3d.inference.photo_consistency import DIFFERENT_OBJECTS_WARNING, has_different_objects
from cpg3d.storage.reader import DatasetReader


def build_slabs(*starts):
    """Return one grid for each start index, with a slab of 8 of its 32 layers."""
    grids = torch.zeros(len(starts), 32, 32, 32)
    for grid, start in zip(grids, starts, strict=True):
        grid[start : start + 8] = 1
    return grids


@pytest.mark.parametrize(
    ("starts", "expected"),
    [((0,), False), ((0, 1), False), ((0, 16), True), ((0, 1, 16), True), ((0, 16, 1, 17), True), ((0, 4, 8), False)],
)
def test_shapes_differ_unless_a_chain_of_similar_shapes_connects_them(starts, expected):
    assert has_different_objects(build_slabs(*starts), embeddings=None) is expected


def test_embeddings_outweigh_shapes():
    assert not has_different_objects(build_slabs(0, 16), torch.ones(2, 4))
    assert has_different_objects(build_slabs(0, 1), torch.eye(2))


def test_only_a_result_of_several_dissimilar_photos_has_the_warning(trained, data, monkeypatch):
    dataset = DatasetReader(data)
    first_view, _, other_view = dataset.read_images(dataset.get_split_views("test")[:3])
    # The briefly trained network decodes similar shapes from all photos.
    monkeypatch.setattr(photo_consistency, "MIN_SHAPE_SIMILARITY", 0.9999)
    model = load(trained)
    assert DIFFERENT_OBJECTS_WARNING in model.reconstruct([first_view, other_view], together=True).doubts
    assert DIFFERENT_OBJECTS_WARNING not in model.reconstruct([first_view, first_view], together=True).doubts
    for result in model.reconstruct([first_view, other_view]):
        assert DIFFERENT_OBJECTS_WARNING not in result.doubts
