"""Templates: deterministic views of a mesh from fixed cameras, against which photos are matched."""

import numba
import numpy as np

from cpg3d.geometry.camera import compute_camera_position, fit_camera_to_points, look_at
from cpg3d.geometry.mesh import Mesh
from cpg3d.rendering.rasterizer import Fragments, compute_light_direction
from cpg3d.rendering.views import OBJECT_FILL, PHOTO_SIZE

TEMPLATE_COUNT = 12
TEMPLATE_AZIMUTHS = (np.arange(TEMPLATE_COUNT) + 0.25) * 360 / TEMPLATE_COUNT
"""In degrees. With the offset of a quarter step, the mirrored templates lie halfway between these."""
TEMPLATE_ELEVATIONS = np.resize((12, 36, 24), TEMPLATE_COUNT)
"""In degrees."""
CAMERA_DISTANCE = 1.7
"""In diagonals of the mesh's bounding box."""

# Screen-space ambient occlusion has two scales: the first for seams, the second for recesses.
OCCLUSION_RADII = np.array([3, 20])
"""Radius of the window over which depth is averaged, in samples."""
OCCLUSION_HALF_DEPTHS = np.array([0.006, 0.06])
"""The depth behind that average at which the darkening reaches half of its maximum."""
OCCLUSION_STRENGTHS = np.array([0.33, 0.45])
"""The maximum darkening, as a fraction of the intensity."""


def render_templates(mesh: Mesh, fill: float = OBJECT_FILL, size: int = PHOTO_SIZE) -> np.ndarray:
    """Render `mesh`, in world space, as RGBA templates: (TEMPLATE_COUNT, size, size, 4) uint8.

    The object spans the fraction `fill` of each.
    """
    distance = CAMERA_DISTANCE * mesh.compute_diagonal()
    images = []
    for uncropped_camera in look_at(TEMPLATE_AZIMUTHS, TEMPLATE_ELEVATIONS, distance):
        camera = fit_camera_to_points(uncropped_camera, mesh.vertices, fill)
        fragments = Fragments.from_mesh(mesh, camera, size)
        _apply_studio_lighting(
            colours=fragments.colours,
            coverage=fragments.coverage,
            faces=fragments.faces,
            points=fragments.points,
            normals=mesh.normals,
            camera=camera,
            camera_position=compute_camera_position(camera),
            light_direction=compute_light_direction(camera),
        )
        images.append(np.asarray(fragments.to_image(fragments.colours)))
    return np.stack(images)


@numba.njit(cache=True, nogil=True, fastmath=True)
def _apply_studio_lighting(
    colours: np.ndarray,
    coverage: np.ndarray,
    faces: np.ndarray,
    points: np.ndarray,
    normals: np.ndarray,
    camera: np.ndarray,
    camera_position: np.ndarray,
    light_direction: np.ndarray,
) -> None:
    """Shade `colours` in place. The first four arguments are the fields of `Fragments`; `normals` is (F, 3).

    Ambient occlusion makes the geometry of a uniformly coloured mesh visible.
    """
    size = len(coverage)
    rows, columns = np.nonzero(coverage)
    depths = camera[2, 0] * points[:, 0] + camera[2, 1] * points[:, 1] + camera[2, 2] * points[:, 2] + camera[2, 3]
    counts, sums = _build_summed_area_tables(coverage, depths)
    for sample, face in enumerate(faces):
        view_dot = 0.0
        light_dot = 0.0
        for axis in range(3):
            view_dot += normals[face, axis] * (camera_position[axis] - points[sample, axis])
            light_dot += normals[face, axis] * light_direction[axis]
        # The sum of ambient, overhead and directional light. The sign turns the normal towards the camera.
        normal_sign = np.sign(view_dot)
        intensity = 0.72 + 0.12 * normal_sign * normals[face, 1] + 0.3 * max(0, normal_sign * light_dot)

        for scale in range(len(OCCLUSION_RADII)):
            radius = OCCLUSION_RADII[scale]
            top = max(0, rows[sample] - radius)
            bottom = min(size, rows[sample] + radius + 1)
            left = max(0, columns[sample] - radius)
            right = min(size, columns[sample] + radius + 1)
            sample_count = counts[bottom, right] - counts[top, right] - counts[bottom, left] + counts[top, left]
            depth_sum = sums[bottom, right] - sums[top, right] - sums[bottom, left] + sums[top, left]
            excess_depth = max(0, depths[sample] - depth_sum / sample_count)
            intensity *= 1 - OCCLUSION_STRENGTHS[scale] * excess_depth / (excess_depth + OCCLUSION_HALF_DEPTHS[scale])

        for channel in range(3):
            # Raise the black level, since a black surface would show no shading.
            colours[sample, channel] = (0.08 + 0.9 * colours[sample, channel]) * intensity


@numba.njit(cache=True, nogil=True, fastmath=True)
def _build_summed_area_tables(coverage: np.ndarray, depths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the tables, each (S + 1, S + 1), of `coverage`, (S, S), and of its samples' `depths`, (n,)."""
    size = len(coverage)
    counts = np.zeros((size + 1, size + 1))
    sums = np.zeros((size + 1, size + 1))
    sample = 0
    for row in range(size):
        row_count = 0.0
        row_sum = 0.0
        for column in range(size):
            if coverage[row, column]:
                row_count += 1
                row_sum += depths[sample]
                sample += 1
            counts[row + 1, column + 1] = counts[row, column + 1] + row_count
            sums[row + 1, column + 1] = sums[row, column + 1] + row_sum
    return counts, sums
