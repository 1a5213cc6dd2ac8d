"""Conversion of occupancy to a closed, coloured mesh, and decimation."""

from dataclasses import replace
from itertools import product
from typing import NamedTuple, Self

import numpy as np
import trimesh
from scipy import ndimage

from cpg3d.config.schema import OCCUPANCY_THRESHOLD
from cpg3d.geometry.grids import find_bounding_box
from cpg3d.geometry.mesh import Mesh
from cpg3d.geometry.surface import SURFACE_COLOUR

THRESHOLD_MARGIN = 0.002
"""The minimum distance of a value from the threshold. One on it would give coincident vertices, which STL merges."""

CONFIDENT_THRESHOLD = 0.5
"""The level at which shapes are compared with an occupancy. At OCCUPANCY_THRESHOLD, uncertain parts are too thick."""

MIN_COMPONENT_FRACTION = 0.02
"""A connected component with less than this fraction of the largest one's volume is removed."""
MIN_FOOTPRINT_FRACTION = 0.5
"""A component is kept if this fraction of its volume is within the largest one's extent along x and z."""

SMOOTHING_SIGMA = 0.7
"""The standard deviation, in voxels, of the blur that removes the steps of a boolean grid."""
SMOOTHING_MARGIN = 0.12
"""The minimum distance of a smoothed value from the threshold, which keeps one-voxel parts and gaps."""

MIN_SMOOTH_COSINE = 0.85
"""A face whose normal has a lower cosine with the normal of one of its vertices meets that vertex at a crease."""
CREASE_NORMAL_STEPS = 3
"""Faces at a crease share a vertex if their normals are equal when rounded to 1 / CREASE_NORMAL_STEPS."""

DECIMATION_AGGRESSIVENESS = (5, 8)
"""fast-simplification's `agg`, in the order tried. A lower value preserves more, but may stop above the target."""


class ColouredSurface(NamedTuple):
    mesh: Mesh
    """In the grid's frame, with a colour for each face."""
    vertex_normals: np.ndarray
    """(V, 3) unit vectors."""
    vertex_colours: np.ndarray
    """(V, 3) sRGB, from 0 to 1."""

    @classmethod
    def from_vertex_colours(cls, mesh: Mesh, normals: np.ndarray, colours: np.ndarray) -> Self:
        """Replace the colours and textures of `mesh` by the (V, 3) `colours`."""
        return cls(Mesh.from_arrays(mesh.vertices, mesh.faces, colours[mesh.faces].mean(axis=1)), normals, colours)

    def to_trimesh(self, transform: np.ndarray) -> trimesh.Trimesh:
        """Return the mesh after the (4, 4) `transform`, which consists of a rotation, a scale and a translation."""
        linear = transform[:3, :3]
        return trimesh.Trimesh(
            self.mesh.vertices @ linear.T + transform[:3, 3],
            self.mesh.faces.copy(),
            vertex_normals=self.vertex_normals @ linear.T / np.linalg.norm(linear[0]),
            vertex_colors=(255 * self.vertex_colours).round().astype(np.uint8),
            process=False,
        )


def select_confident_voxels(occupancy: np.ndarray, threshold: float = CONFIDENT_THRESHOLD) -> np.ndarray:
    """Return the mask of the voxels that reach `threshold` or, if none does, of those with the highest value."""
    return occupancy >= min(threshold, occupancy.max())


def remove_small_components(grid: np.ndarray) -> np.ndarray:
    """Return the boolean `grid` without the components that are below MIN_COMPONENT_FRACTION."""
    labels, _ = ndimage.label(grid)
    volumes = np.bincount(labels[grid], minlength=1)
    is_large = volumes >= MIN_COMPONENT_FRACTION * volumes.max()
    return grid & is_large[labels]


def select_main_object(grid: np.ndarray) -> np.ndarray:
    """Return the largest component of the boolean `grid`, and the components above, below or inside it.

    Those are its detached legs or shelves. A component beside it belongs to a neighbouring object, whatever its size.
    """
    if not grid.any():
        return grid
    labels, _ = ndimage.label(grid)
    volumes = np.bincount(labels[grid])
    x_range, _, z_range = find_bounding_box(labels == volumes.argmax())
    volumes_in_footprint = np.bincount(labels[x_range, :, z_range].ravel(), minlength=len(volumes))
    is_part = volumes_in_footprint >= MIN_FOOTPRINT_FRACTION * volumes
    return grid & is_part[labels]


def clean_occupancy(occupancy: np.ndarray) -> np.ndarray:
    """Return the main object of (N, N, N) `occupancy`, without small components, cavities or near-threshold values."""
    occupied = remove_small_components(select_main_object(occupancy > OCCUPANCY_THRESHOLD))
    # The padding joins all empty space that touches the grid's border into one component.
    empty = remove_small_components(~np.pad(occupied, 1))[1:-1, 1:-1, 1:-1]
    return clamp_occupancy(occupancy, ~empty)


def clamp_occupancy(occupancy: np.ndarray, grid: np.ndarray, margin: float = THRESHOLD_MARGIN) -> np.ndarray:
    """Return the values nearest to `occupancy` that are `margin` above the threshold in `grid`, and below elsewhere."""
    return np.where(
        grid,
        np.maximum(occupancy, OCCUPANCY_THRESHOLD + margin),
        np.minimum(occupancy, OCCUPANCY_THRESHOLD - margin),
    )


def smooth_grid(grid: np.ndarray) -> np.ndarray:
    """Return occupancy whose isosurface has the topology of the boolean `grid`, with smaller steps."""
    blurred = ndimage.gaussian_filter(grid.astype(np.float32), SMOOTHING_SIGMA, mode="constant")
    # The offset moves the isosurface of a flat region to the boundary of its voxels.
    return clamp_occupancy(blurred + (OCCUPANCY_THRESHOLD - 0.5), grid, SMOOTHING_MARGIN)


def compute_vertex_normals(mesh: Mesh) -> np.ndarray:
    """Return (V, 3) unit normals: the area-weighted means of the adjacent faces' normals."""
    normals = np.zeros_like(mesh.vertices)
    np.add.at(normals, mesh.faces, mesh.cross_products[:, None])
    normals /= np.maximum(np.linalg.norm(normals, axis=1, keepdims=True), 1e-30)
    return normals


def split_vertices(mesh: Mesh, corner_labels: np.ndarray) -> tuple[Mesh, np.ndarray]:
    """Give each vertex one copy for each of the non-negative (F, 3) `corner_labels` that its faces have.

    Return the mesh, and the index in `mesh` of each of its vertices.
    """
    keys, faces = np.unique(corner_labels * len(mesh.vertices) + mesh.faces, return_inverse=True)
    indices = keys % len(mesh.vertices)
    textures = mesh.textures._replace(uv=mesh.textures.uv[indices])
    return replace(mesh, vertices=mesh.vertices[indices], faces=faces.reshape(-1, 3), textures=textures), indices


def split_creases(mesh: Mesh) -> Mesh:
    """Duplicate the vertices on sharp edges, so that `compute_vertex_normals` does not round those edges."""
    cosines = (compute_vertex_normals(mesh)[mesh.faces] * mesh.normals[:, None]).sum(axis=2)
    is_crease_vertex = np.zeros(len(mesh.vertices), bool)
    is_crease_vertex[mesh.faces[cosines < MIN_SMOOTH_COSINE]] = True
    rounded_normals = (CREASE_NORMAL_STEPS * (mesh.normals + 1)).round().astype(np.int64)
    directions = np.ravel_multi_index(tuple(rounded_normals.T), (2 * CREASE_NORMAL_STEPS + 1,) * 3)
    split_mesh, _ = split_vertices(mesh, directions[:, None] * is_crease_vertex[mesh.faces])
    return split_mesh


def decimate_mesh(mesh: Mesh, max_faces: int, min_area_fraction: float = 0) -> Mesh | None:
    """Return an uncoloured mesh of at most `max_faces` faces, by quadric edge collapse.

    Return None if that count cannot be reached with at least `min_area_fraction` of the area.
    """
    import fast_simplification

    # Vertices that were split for textures or normals would otherwise open into cracks.
    welded_vertices, vertex_indices = np.unique(mesh.vertices, axis=0, return_inverse=True)
    welded_faces = vertex_indices.ravel()[mesh.faces]
    # An open, flat panel collapses at no cost unless its border is preserved.
    for preserve_border, aggressiveness in product((True, False), DECIMATION_AGGRESSIVENESS):
        vertices, faces = fast_simplification.simplify(
            welded_vertices, welded_faces, target_count=max_faces, agg=aggressiveness, preserve_border=preserve_border
        )
        decimated = Mesh.from_arrays(vertices, faces.astype(np.int64), SURFACE_COLOUR).remove_degenerate_faces()
        if 0 < len(decimated.faces) <= max_faces and decimated.areas.sum() >= min_area_fraction * mesh.areas.sum():
            return decimated
    return None
