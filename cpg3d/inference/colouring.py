"""Compute vertex colours by projecting the input photos onto the reconstructed mesh."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image
from scipy import ndimage, spatial

from cpg3d.geometry.camera import project_points
from cpg3d.geometry.mesh import Mesh
from cpg3d.rendering.rasterizer import rasterize_mesh

DEPTH_MAP_SIZE = 128
DEPTH_TOLERANCE = 0.07
"""A point is visible if it is less than this distance behind the depth map."""
MASK_DISTANCE_SCALE = 3
"""The weight of a point that projects outside the mask falls by a factor of e over this many pixels."""
REFLECTION = np.array([1, 1, -1])
"""Reflects a point in the object's plane of symmetry."""
REFLECTED_WEIGHT = 0.1
"""The weight of the colour at a vertex's reflection, relative to that at the vertex."""
FILL_WEIGHT = 0.02
"""The weight of the fill colour. A vertex whose projected colours have a larger total weight counts as observed."""
MAX_WEIGHT_FOR_NEIGHBOUR_FILL = 20 * FILL_WEIGHT
"""Below this weight, a vertex's fill colour is that of its observed neighbours. Above it, the mean colour suffices."""
FILL_NEIGHBOUR_COUNT = 24
MAX_FILL_SOURCES = 1000
"""The observed vertices are subsampled to about this many for the neighbour search."""
NORMAL_SCALE = 0.1
"""The scale of the normal, relative to the position, in the neighbour search."""
HUE_BANDWIDTH = 0.2
MAX_HUE_SAMPLES = 128
BRIGHTNESS_OFFSET = 0.02
"""Keeps the hue of a near-black colour well defined."""
MAX_SHADING_RATIO = 2
"""A larger brightness ratio within one hue is attributed to another material, such as black beside white."""
SHADING_REMOVAL_EXPONENT = 0.75


class CameraView(NamedTuple):
    """One photo of an object, with its estimated camera."""

    view: Image.Image
    """The model's input."""
    mask: Image.Image
    """The object's mask in `view`."""
    camera: np.ndarray | None
    """The (3, 4) projection matrix from the grid to `view`."""


def compute_vertex_colours(mesh: Mesh, normals: np.ndarray, camera_views: Sequence[CameraView]) -> np.ndarray:
    """Return (V, 3) sRGB colours in [0, 1]. Without cameras, every vertex gets the object's mean colour."""
    colour_sums = np.zeros((len(normals), 3))
    weight_sums = np.zeros(len(normals))
    view_means = []
    for view, mask, camera in camera_views:
        is_interior = erode_mask(np.asarray(mask))
        # The shape and the camera are inexact, so each pixel outside the mask takes the nearest interior colour.
        mask_distances, (rows, columns) = ndimage.distance_transform_edt(~is_interior, return_indices=True)
        pixels = np.asarray(view)[rows, columns, :3] / 255
        view_means.append(pixels[is_interior].mean(axis=0))
        if camera is None:
            continue

        _, _, inverse_depths = rasterize_mesh(mesh, camera, DEPTH_MAP_SIZE)
        camera_position = np.linalg.solve(camera[:, :3], -camera[:, 3])
        pixels = ndimage.uniform_filter(pixels, (3, 3, 1))
        for axis_signs, base_weight in ((1, 1), (REFLECTION, REFLECTED_WEIGHT)):
            points = mesh.vertices * axis_signs
            coordinates, depths = project_points(camera, points)
            is_visible = sample_nearest(inverse_depths, coordinates) * (depths - DEPTH_TOLERANCE) < 1
            to_camera = camera_position - points
            cosines = (to_camera * normals * axis_signs).sum(axis=1) / np.linalg.norm(to_camera, axis=1)
            mask_weights = np.exp(-sample_nearest(mask_distances, coordinates) / MASK_DISTANCE_SCALE)
            weights = base_weight * is_visible * cosines.clip(0) ** 2 * mask_weights
            colour_sums += weights[:, None] * sample_nearest(pixels, coordinates)
            weight_sums += weights

    fill_colours = np.tile(np.mean(view_means, axis=0), (len(normals), 1))
    if not (weight_sums > FILL_WEIGHT).any():
        return fill_colours
    needs_neighbours = weight_sums < MAX_WEIGHT_FOR_NEIGHBOUR_FILL
    neighbours = find_observed_neighbours(mesh.vertices, normals, weight_sums > FILL_WEIGHT, needs_neighbours)
    neighbour_weights = weight_sums[neighbours].sum(axis=1, keepdims=True)
    fill_colours[needs_neighbours] = colour_sums[neighbours].sum(axis=1) / neighbour_weights
    return remove_shading((colour_sums + FILL_WEIGHT * fill_colours) / (weight_sums + FILL_WEIGHT)[:, None])


def find_observed_neighbours(
    vertices: np.ndarray, normals: np.ndarray, is_observed: np.ndarray, is_query: np.ndarray
) -> np.ndarray:
    """Return the (queries, k) indices of the observed vertices that are nearest to each query vertex.

    The distance includes the normal, so that the back of a seat does not take the colour of its legs.
    """
    features = np.hstack([vertices, NORMAL_SCALE * normals])
    source_indices = np.flatnonzero(is_observed)
    source_indices = source_indices[:: 1 + len(source_indices) // MAX_FILL_SOURCES]
    # A sequence of ranks keeps the neighbour axis even if there is one neighbour.
    ranks = range(1, 1 + min(FILL_NEIGHBOUR_COUNT, len(source_indices)))
    _, neighbours = spatial.KDTree(features[source_indices]).query(features[is_query], ranks, eps=0.5)
    return source_indices[neighbours]


def remove_shading(colours: np.ndarray) -> np.ndarray:
    """Brighten each of the (V, 3) `colours` towards the brightest of similar hue. Viewers add their own shading."""
    brightness = colours.mean(axis=1) + BRIGHTNESS_OFFSET
    hues = (colours + BRIGHTNESS_OFFSET) / brightness[:, None]
    stride = 1 + len(colours) // MAX_HUE_SAMPLES
    squared_distances = spatial.distance.cdist(hues, hues[::stride], "sqeuclidean")
    similarities = 1 / (1 + (squared_distances / HUE_BANDWIDTH**2) ** 3)
    # A Lehmer mean of high order is a soft maximum.
    lit_brightness = (similarities @ brightness[::stride] ** 9) / (similarities @ brightness[::stride] ** 8)
    gains = (lit_brightness / brightness).clip(1, MAX_SHADING_RATIO) ** SHADING_REMOVAL_EXPONENT
    max_gains = 1 / colours.max(axis=1).clip(min=1e-3)
    return colours * np.minimum(gains, max_gains)[:, None]


def erode_mask(mask: np.ndarray) -> np.ndarray:
    """Remove the two-pixel border of `mask`, where the background bleeds in. A thin part keeps its medial axis."""
    distances = ndimage.distance_transform_edt(mask >= 0.9 * mask.max())
    is_medial = (distances > 0) & (distances >= ndimage.maximum_filter(distances, 7))
    return (distances > 2) | is_medial


def sample_nearest(image: np.ndarray, coordinates: np.ndarray) -> np.ndarray:
    """Sample the square `image` at (n, 2) normalized (x, y) `coordinates` in [-1, 1], clamping at its border."""
    columns, rows = ((coordinates + 1) * len(image) / 2).astype(int).clip(0, len(image) - 1).T
    return image[rows, columns]
