"""Detecting the floor that a mesh was exported with."""

import numpy as np

from cpg3d.formats.input_errors import InvalidFileError
from cpg3d.geometry.mesh import Mesh

HEIGHT_TOLERANCE = 1e-4
"""Heights that differ by less than this fraction of the mesh's extent are one level."""
MIN_COVERAGE = 0.5
"""The minimum area of a ground plane, as a fraction of the mesh's horizontal bounding rectangle."""
MAX_RELATIVE_EXTENT = 0.6
"""The object's longest extent is at most this fraction of the mesh's. Its width and depth are limited likewise."""
MAX_RELATIVE_THICKNESS = 0.25
"""The maximum thickness of a ground plane, as a fraction of the object's height."""
MAX_THICKNESS = 0.02
"""The same, as a fraction of the mesh's extent."""
MIN_OBJECT_ASPECT_RATIO = 0.1
"""A component with a lower ratio of height to extent is a label or a relief of a flat object."""


def check_ground_plane(mesh: Mesh) -> None:
    """Raise `InvalidFileError` if `mesh`, with +y up, is a thin horizontal surface under a much smaller object.

    The surface is not removed, since it may belong to the object, as a tray does.
    """
    vertices = mesh.fit_to_unit_cube().vertices
    extents = np.ptp(vertices, axis=0)
    file_extent = np.ptp(mesh.vertices, axis=0).max()
    face_heights = (vertices[:, 1] - vertices[:, 1].min())[mesh.faces]
    face_levels = np.round(face_heights.max(axis=1) / HEIGHT_TOLERANCE).astype(int)
    is_horizontal = np.ptp(face_heights, axis=1) < HEIGHT_TOLERANCE
    level_areas = np.bincount(face_levels, weights=is_horizontal * mesh.areas / file_extent**2)
    plane_levels = np.flatnonzero(level_areas > MIN_COVERAGE * extents[0] * extents[2])
    if not len(plane_levels) or plane_levels[-1] == face_levels.max():
        return

    thickness = plane_levels[-1] * HEIGHT_TOLERANCE
    object_extents = np.ptp(vertices[mesh.faces[face_levels > plane_levels[-1]]], axis=(0, 1))
    object_height = extents[1] - thickness
    object_extent = max(object_extents.max(), object_height)
    is_plane_thin = thickness <= min(MAX_THICKNESS, MAX_RELATIVE_THICKNESS * object_height)
    is_object_narrow = (object_extents <= MAX_RELATIVE_EXTENT * extents)[[0, 2]].all()
    is_object_small = is_object_narrow and object_extent <= MAX_RELATIVE_EXTENT
    if is_plane_thin and is_object_small and object_height >= MIN_OBJECT_ASPECT_RATIO * object_extent:
        raise InvalidFileError(
            f"it includes a ground plane, so the object would span only {object_extent:.0%} of the grid; "
            "delete the plane"
        )
