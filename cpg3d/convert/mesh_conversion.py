"""Voxelize a mesh and render its views."""

from collections.abc import Sequence

import numpy as np
from numpy.random import Generator

from cpg3d.config.schema import PRIOR_RESOLUTION
from cpg3d.convert.records import EncodedView, LoadedShape
from cpg3d.geometry.camera import R2N2_ELEVATION_RANGE, R2N2_MAX_DISTANCE, VIEW_SIZE, from_r2n2
from cpg3d.geometry.grids import compute_box_bounds, compute_box_diagonals, pack_grids
from cpg3d.geometry.mesh import Mesh
from cpg3d.geometry.voxelize import voxelize_mesh
from cpg3d.rendering.views import ViewRenderer

DEFAULT_VIEW_COUNT = 24
"""For meshes and voxel grids."""
R2N2_DISTANCE_RATIO_RANGE = (0.65, 0.95)
"""3D-R2N2's camera distances, as fractions of `R2N2_MAX_DISTANCE`."""
MAX_ENCLOSING_RATIO = 1.2
"""Up to this ratio of the origin-centred box's diagonal to the shape's own, the shape counts as centred."""
CUT_OUT_INTERVAL = 6
"""Every sixth view keeps its transparent background, to train the model on masked photos and to train the segmenter.

A shape with at least this many views starts with a plain cut-out. With fewer, all views are augmented, and the
cut-outs are spread over the shapes.
"""


def convert_mesh(
    mesh: Mesh, resolutions: list[int], view_count: int, has_photo_style: bool, rng: Generator
) -> LoadedShape:
    """Return the grids of `mesh`, and the result of `render_views`."""
    mesh = mesh.fit_to_unit_cube()
    grids = voxelize_mesh(mesh, resolutions)
    return LoadedShape(grids, render_views(mesh, grids[PRIOR_RESOLUTION], view_count, has_photo_style, rng))


def render_views(
    mesh: Mesh, grid: np.ndarray, view_count: int, has_photo_style: bool, rng: Generator
) -> list[EncodedView]:
    """Return `view_count` views, with a transparent background, of `mesh` in world space. `grid` is its 32^3 grid.

    With `has_photo_style`, cameras, lighting and colours vary. Otherwise the views follow 3D-R2N2's renderings.
    """
    renderer = ViewRenderer(mesh, grid, rng)
    return _render_photo_views(renderer, view_count) if has_photo_style else _render_r2n2_views(renderer, view_count)


def build_r2n2_cameras(viewpoints: Sequence[Sequence[float]], grid: np.ndarray) -> list[np.ndarray]:
    """Return a (3, 4) camera matrix for each of 3D-R2N2's (azimuth, elevation, distance ratio) `viewpoints`.

    Angles are in degrees. `grid` is the shape's boolean 32^3 grid, whose bounding box sets the scale.
    """
    parameters = np.reshape(viewpoints, (-1, 3)) * [1, 1, R2N2_MAX_DISTANCE]
    diagonals = compute_box_diagonals(pack_grids(grid[None]))
    return list(from_r2n2(parameters, diagonals))


def _render_photo_views(renderer: ViewRenderer, view_count: int) -> list[EncodedView]:
    views = []
    for view_number in range(view_count):
        is_plain = view_number == 0 and view_count >= CUT_OUT_INTERVAL
        image, camera = renderer.render_plain_view() if is_plain else renderer.render_augmented_view()
        views.append(EncodedView.from_image(image, camera))
    return views


def _render_r2n2_views(renderer: ViewRenderer, view_count: int) -> list[EncodedView]:
    rng = renderer.rng
    # The cameras look at the origin, so they move back from a grid whose shape is far from its centre.
    (low,), (high,) = compute_box_bounds(pack_grids(renderer.grid[None]))
    enclosing_diagonal = 2 * np.linalg.norm(np.maximum(-low, high))
    distance_scale = max(1, float(enclosing_diagonal / np.linalg.norm(high - low)) / MAX_ENCLOSING_RATIO)
    viewpoints = []
    for _ in range(view_count):
        azimuth = rng.uniform(0, 360)
        elevation = rng.uniform(*R2N2_ELEVATION_RANGE)
        distance_ratio = distance_scale * rng.uniform(*R2N2_DISTANCE_RATIO_RANGE)
        viewpoints.append((azimuth, elevation, distance_ratio))
    cameras = build_r2n2_cameras(viewpoints, renderer.grid)
    return [
        EncodedView.from_image(renderer.render_with_fixed_lighting(camera, VIEW_SIZE), camera) for camera in cameras
    ]
