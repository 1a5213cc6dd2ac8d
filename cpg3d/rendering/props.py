"""Abstract objects, assembled from boards, bars and blocks, which fill scenes without showing any class."""

from dataclasses import replace
from functools import cache

import numpy as np
from numpy.random import Generator
from PIL import Image

from cpg3d.geometry.camera import fit_camera_to_points, look_at
from cpg3d.rendering.rasterizer import render_mesh
from cpg3d.rendering.textures import sample_palette
from cpg3d.rendering.views import build_unit_box

PROP_COUNT = 500
"""The number of distinct props."""
PROP_SIZE = 112
"""Width and height of a prop's image, in pixels."""
MAX_BOX_COUNT = 10
THIN_AXIS_PROBABILITY = 0.4
"""A box with one thin axis is a board, and one with two is a bar."""


def sample_abstract_prop(rng: Generator) -> Image.Image:
    """Return the RGBA cut-out of a random prop. It is cached, and must not be modified."""
    return _render_prop(int(rng.integers(PROP_COUNT)))


@cache
def _render_prop(index: int) -> Image.Image:
    rng = np.random.default_rng(index)
    box_count = int(rng.integers(1, MAX_BOX_COUNT + 1))
    bounds = rng.uniform(0.3, 1, 3)
    is_thin = rng.random((box_count, 3)) < THIN_AXIS_PROBABILITY
    is_thin[np.arange(box_count), rng.integers(3, size=box_count)] = False
    sizes = np.where(is_thin, rng.uniform(0.02, 0.07, is_thin.shape), bounds * rng.uniform(0.4, 1, is_thin.shape))
    # Each box touches an end of the bounds along each axis, or lies in the middle.
    corners = (bounds - sizes) * rng.choice([0, 0.5, 1], is_thin.shape) - bounds / 2
    transforms = np.tile(np.eye(4), (box_count, 1, 1))
    transforms[:, range(3), range(3)] = sizes
    transforms[:, :3, 3] = corners + sizes * [0.5, 0, 0.5]

    box = build_unit_box()
    colours = rng.choice(sample_palette(rng, int(rng.integers(1, 4))), box_count)
    mesh = replace(box.create_instances(transforms), colours=colours.repeat(len(box.faces), axis=0))
    camera = look_at(azimuth=rng.uniform(0, 360), elevation=rng.uniform(5, 40), distance=3)
    return render_mesh(mesh, fit_camera_to_points(camera, mesh.vertices, fill=1), PROP_SIZE)
