"""Baking the colours of a surface into one texture atlas.

A chart is a connected set of faces whose normals are closest to the same one of the six axis directions. It is
projected along that direction.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy import ndimage, sparse, spatial

from cpg3d.geometry.mesh import Mesh
from cpg3d.inference.meshing import split_vertices
from cpg3d.rendering.rasterizer import interpolate_attributes, rasterize_mesh

SAMPLE_COUNT = 100_000
"""The number of points at which a mesh's own colours are sampled."""
NEIGHBOUR_COUNT = 3
NORMAL_SCALE = 0.02
"""The scale of the normal, relative to the position, in the neighbour search. It separates the sides of a panel."""
TEXELS_PER_SAMPLE = 2
CHART_PADDING = 2
"""In texels, on each side of a chart."""
PROJECTED_AXES = np.array([[2, 1], [0, 2], [0, 1]])
"""The two axes that remain after a projection along x, y or z."""
PLANE_CAMERA = np.array([[1.0, 0, 0, 0], [0, 1, 0, 0], [0, 0, 0, 1]])
"""Projects (x, y, z) to the image coordinates (x, y)."""


@dataclass(frozen=True)
class ColourSamples:
    """The colours of n points that are spread evenly over a surface."""

    points: np.ndarray
    """(n, 3)."""
    normals: np.ndarray
    """(n, 3) unit vectors."""
    colours: np.ndarray
    """(n, 3) sRGB in [0, 1]."""
    area: float
    """The surface's area."""

    @classmethod
    def from_mesh(cls, mesh: Mesh) -> Self:
        """Sample the face colours and the textures of `mesh`."""
        rng = np.random.default_rng(0)
        face_indices = rng.choice(len(mesh.faces), SAMPLE_COUNT, p=mesh.areas / mesh.areas.sum())
        weights = rng.dirichlet(np.ones(3), SAMPLE_COUNT)
        points, colours = interpolate_attributes(
            face_indices, weights, mesh.vertices, mesh.faces, mesh.colours, *mesh.textures
        )
        return cls(points, mesh.normals[face_indices], colours, float(mesh.areas.sum()))

    @cached_property
    def tree(self) -> spatial.KDTree:
        return spatial.KDTree(np.hstack([self.points, NORMAL_SCALE * self.normals]))

    def interpolate_colours(self, points: np.ndarray, normals: np.ndarray) -> np.ndarray:
        """Return the (m, 3) colours at m `points`, by inverse distance weighting of the nearest samples."""
        distances, indices = self.tree.query(np.hstack([points, NORMAL_SCALE * normals]), NEIGHBOUR_COUNT, eps=1)
        weights = 1 / (distances + 1e-9)
        return np.einsum("mk,mkc->mc", weights / weights.sum(axis=1, keepdims=True), self.colours[indices])


def bake_texture(mesh: Mesh, normals: np.ndarray, samples: ColourSamples) -> tuple[Mesh, np.ndarray]:
    """Return `mesh` with the colours of `samples` as its only texture, and its (V, 3) `normals`, split at seams."""
    texels_per_unit = np.sqrt(TEXELS_PER_SAMPLE * len(samples.points) / samples.area)
    dominant_axes = np.abs(mesh.normals).argmax(axis=1)
    is_negative = np.take_along_axis(mesh.normals, dominant_axes[:, None], axis=1) < 0
    mesh, vertex_indices = split_vertices(mesh, 2 * dominant_axes[:, None] + is_negative)
    normals = normals[vertex_indices]
    vertex_axes = np.empty(len(mesh.vertices), int)
    vertex_axes[mesh.faces] = dominant_axes[:, None]
    projected = texels_per_unit * np.take_along_axis(mesh.vertices, PROJECTED_AXES[vertex_axes], axis=1)
    texel_positions, atlas_size = pack_charts(projected, label_charts(mesh))

    flat_vertices = np.pad(2 * texel_positions / atlas_size - 1, ((0, 0), (0, 1)))
    buffers = rasterize_mesh(replace(mesh, vertices=flat_vertices), PLANE_CAMERA, atlas_size)
    is_covered = buffers.face_indices >= 0
    # Position and normal. A chart may cover no texel centre, so the texels under the vertices are set first.
    vertex_attributes = np.hstack([mesh.vertices, normals])
    attributes = np.zeros((atlas_size, atlas_size, 6))
    columns, rows = texel_positions.astype(int).T
    attributes[rows, columns] = vertex_attributes
    corner_attributes = vertex_attributes[mesh.faces[buffers.face_indices[is_covered]]]
    attributes[is_covered] = np.einsum("nk,nkc->nc", buffers.barycentric_weights[is_covered], corner_attributes)
    is_covered[rows, columns] = True

    image = np.zeros((atlas_size, atlas_size, 3), np.uint8)
    image[is_covered] = (255 * samples.interpolate_colours(*np.hsplit(attributes[is_covered], 2))).round()
    nearest_texels = ndimage.distance_transform_edt(~is_covered, return_distances=False, return_indices=True)
    uv = np.column_stack([texel_positions[:, 0], atlas_size - texel_positions[:, 1]]) / atlas_size
    return Mesh.from_arrays(mesh.vertices, mesh.faces, (1, 1, 1), image[tuple(nearest_texels)], uv), normals


def label_charts(mesh: Mesh) -> np.ndarray:
    """Return the (V,) index of each vertex's connected component."""
    edges = (mesh.faces[:, :2].ravel(), mesh.faces[:, 1:].ravel())
    graph = sparse.coo_array((np.ones(len(edges[0]), bool), edges), shape=(len(mesh.vertices),) * 2)
    _, labels = sparse.csgraph.connected_components(graph, directed=False)
    return labels


def pack_charts(positions: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, int]:
    """Translate each chart of the (V, 2) `positions` into a square atlas, by shelf packing.

    `labels` are the vertices' (V,) chart indices. Return the new positions and the atlas's size, in texels.
    """
    minima = np.full((labels.max() + 1, 2), np.inf)
    maxima = -minima
    np.minimum.at(minima, labels, positions)
    np.maximum.at(maxima, labels, positions)
    sizes = np.ceil(maxima - minima).astype(int) + 2 * CHART_PADDING
    shelf_width = max(int(np.sqrt(sizes.prod(axis=1).sum())), int(sizes[:, 0].max()))

    origins = np.empty_like(sizes)
    left = 0
    top = 0
    bottom = 0
    for chart in np.argsort(-sizes[:, 1], kind="stable"):
        width, height = sizes[chart].tolist()
        if left + width > shelf_width:
            left = 0
            top = bottom
        origins[chart] = left, top
        left += width
        bottom = max(bottom, top + height)
    return positions + (origins + CHART_PADDING - minima)[labels], max(shelf_width, bottom)
