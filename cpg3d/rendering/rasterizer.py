"""A z-buffer rasterizer that needs no display and no GPU.

It does not clip against a near plane, so the whole mesh must be in front of the camera.
"""

from typing import NamedTuple, Self

import numba
import numpy as np
from PIL import Image

from cpg3d.geometry.camera import VIEW_SIZE, project_points
from cpg3d.geometry.mesh import Mesh

SUPERSAMPLING = 2
"""Samples per pixel along each axis."""
LIGHT_DIRECTION = np.array([-0.3, -0.6, -0.74])
"""The direction towards the light in camera space (right, down, forward): left of, above and behind the camera."""
AMBIENT_INTENSITY = 0.35
DEPTH_TOLERANCE = 1e-6
"""Faces whose relative depth difference is smaller are coincident, and the first one is visible."""
FRONT_FACE_BIAS = 1 + 10 * DEPTH_TOLERANCE
"""Multiplies a front face's inverse depth, so that it hides a coincident back face. ShapeNet has many such pairs."""
EDGE_TOLERANCE = 1e-9
"""A sample whose barycentric weights are at least the negative of this is inside a face, so edges leave no gap."""
MIN_CLIPPED_SPAN = 8
"""In samples. In a narrower bounding box, testing every sample is faster than intersecting each row with the edges."""


class RasterBuffers(NamedTuple):
    """The rasterizer's output for an image of S x S samples."""

    face_indices: np.ndarray
    """(S, S): the nearest face, or -1 for the background."""
    barycentric_weights: np.ndarray
    """(S, S, 3): the perspective-correct weights of that face's vertices. Undefined for the background."""
    inverse_depth: np.ndarray
    """(S, S): 1 / depth, or 0 for the background."""


class Fragments(NamedTuple):
    """The surface attributes at the n samples that a mesh covers, in row-major order."""

    coverage: np.ndarray
    """(S, S) booleans, of which n are true. S is the image size times `SUPERSAMPLING`."""
    faces: np.ndarray
    """(n,) face indices."""
    points: np.ndarray
    """(n, 3) positions in world space."""
    colours: np.ndarray
    """(n, 3) unlit sRGB in [0, 1]."""

    @classmethod
    def from_mesh(cls, mesh: Mesh, camera: np.ndarray, size: int) -> Self:
        """Rasterize `mesh` for an image of `size` x `size` pixels."""
        buffers = rasterize_mesh(mesh, camera, size * SUPERSAMPLING)
        coverage = buffers.face_indices >= 0
        sample_indices = np.flatnonzero(coverage)
        face_indices = buffers.face_indices.take(sample_indices)
        points, colours = interpolate_attributes(
            face_indices=face_indices,
            barycentric_weights=buffers.barycentric_weights.reshape(-1, 3).take(sample_indices, axis=0),
            vertices=mesh.vertices,
            faces=mesh.faces,
            face_colours=mesh.colours,
            texels=mesh.textures.texels,
            layouts=mesh.textures.layouts,
            uv=mesh.textures.uv,
        )
        return cls(coverage, face_indices, points, colours)

    def to_image(self, colours: np.ndarray) -> Image.Image:
        """Resolve the samples' shaded `colours`, (n, 3) in [0, 1], to an antialiased RGBA image."""
        # The offset keeps a value that was divided by 255 from being truncated to the next lower integer.
        samples = (255 * colours + 1e-3).clip(0, 255).astype(np.uint8, order="C")
        return Image.fromarray(_resolve_samples(self.coverage, samples))


def compute_light_direction(camera: np.ndarray) -> np.ndarray:
    """Return `LIGHT_DIRECTION` in world space, (3,)."""
    camera_axes = camera[:, :3] / np.linalg.norm(camera[:, :3], axis=1)[:, None]
    return LIGHT_DIRECTION @ camera_axes


def apply_fixed_lighting(colours: np.ndarray, normals: np.ndarray, camera: np.ndarray) -> np.ndarray:
    """Return the shaded `colours` of n samples with `normals`. All three arrays are (n, 3).

    The diffuse lighting is two-sided, since the winding of input meshes is often inconsistent.
    """
    diffuse = np.abs(normals @ compute_light_direction(camera))
    intensity = AMBIENT_INTENSITY + (1 - AMBIENT_INTENSITY) * diffuse
    return colours * intensity[:, None]


def render_mesh(mesh: Mesh, camera: np.ndarray, size: int = VIEW_SIZE) -> Image.Image:
    """Render `mesh`, in world space, as an RGBA image of `size` x `size` pixels."""
    fragments = Fragments.from_mesh(mesh, camera, size)
    return fragments.to_image(apply_fixed_lighting(fragments.colours, mesh.normals[fragments.faces], camera))


def rasterize_mesh(mesh: Mesh, camera: np.ndarray, size: int) -> RasterBuffers:
    """Rasterize `mesh` at `size` x `size` samples."""
    image_points, depths = project_points(camera, mesh.vertices)
    screen_vertices = np.column_stack([(image_points + 1) * (size / 2), 1 / depths])
    return RasterBuffers(*_rasterize_triangles(screen_vertices, mesh.faces, size))


@numba.njit(cache=True, nogil=True, error_model="numpy")
def _rasterize_triangles(
    screen_vertices: np.ndarray, faces: np.ndarray, size: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the fields of `RasterBuffers`.

    `screen_vertices` is (V, 3): column, row and inverse depth, with sample centres at half-integers.
    """
    face_indices = np.full((size, size), -1, np.int32)
    barycentric_weights = np.empty((size, size, 3), np.float32)
    depth_buffer = np.zeros((size, size))
    for face in range(len(faces)):
        x0, y0, z0 = _get_corner(screen_vertices, faces, face, 0)
        x1, y1, z1 = _get_corner(screen_vertices, faces, face, 1)
        x2, y2, z2 = _get_corner(screen_vertices, faces, face, 2)
        top = max(0, int(min(y0, y1, y2) + 0.5))
        bottom = min(size, int(max(y0, y1, y2) + 0.5))
        left = max(0, int(min(x0, x1, x2) + 0.5))
        right = min(size, int(max(x0, x1, x2) + 0.5))
        # Twice the signed area. Rows increase downwards, so it is negative for a front face.
        area = (x1 - x0) * (y2 - y0) - (y1 - y0) * (x2 - x0)
        if area == 0 or top >= bottom or left >= right:
            continue
        bias = FRONT_FACE_BIAS if area < 0 else 1.0
        inverse_area = 1 / area
        # The change of each weight from one column to the next.
        step0 = (y1 - y2) * inverse_area
        step1 = (y2 - y0) * inverse_area
        for row in range(top, bottom):
            y = row + 0.5
            offset0 = ((x1 - 0.5) * (y2 - y) - (y1 - y) * (x2 - 0.5)) * inverse_area
            offset1 = ((x2 - 0.5) * (y0 - y) - (y2 - y) * (x0 - 0.5)) * inverse_area
            start, stop = left, right
            if right - left >= MIN_CLIPPED_SPAN:
                start, stop = _clip_span(start, stop, offset0, step0)
                start, stop = _clip_span(start, stop, offset1, step1)
                start, stop = _clip_span(start, stop, 1 - offset0 - offset1, -step0 - step1)
            for column in range(start, stop):
                weight0 = offset0 + step0 * column
                weight1 = offset1 + step1 * column
                weight2 = 1 - weight0 - weight1
                if min(weight0, weight1, weight2) < -EDGE_TOLERANCE:
                    continue
                inverse_depth = weight0 * z0 + weight1 * z1 + weight2 * z2
                if inverse_depth * bias > depth_buffer[row, column] * (1 + DEPTH_TOLERANCE):
                    depth_buffer[row, column] = inverse_depth * bias
                    face_indices[row, column] = face
                    depth = 1 / inverse_depth
                    barycentric_weights[row, column, 0] = weight0 * z0 * depth
                    barycentric_weights[row, column, 1] = weight1 * z1 * depth
                    barycentric_weights[row, column, 2] = weight2 * z2 * depth
    return face_indices, barycentric_weights, depth_buffer


@numba.njit(cache=True, inline="always")
def _get_corner(vertices: np.ndarray, faces: np.ndarray, face: int, corner: int) -> tuple[float, float, float]:
    """Return the coordinates of a vertex of `face`. Unpacking an array view instead is several times slower."""
    vertex = faces[face, corner]
    return vertices[vertex, 0], vertices[vertex, 1], vertices[vertex, 2]


@numba.njit(cache=True, inline="always")
def _clip_span(start: int, stop: int, offset: float, step: float) -> tuple[int, int]:
    """Narrow the columns from `start` to `stop`, conservatively, to those where `offset + step * column >= 0`."""
    if step == 0:
        return start, stop
    crossing = int(min(max((-EDGE_TOLERANCE - offset) / step, start - 1.0), stop + 1.0))
    if step > 0:
        return max(start, crossing), stop
    return start, min(stop, crossing + 2)


@numba.njit(cache=True, nogil=True)
def interpolate_attributes(
    face_indices: np.ndarray,
    barycentric_weights: np.ndarray,
    vertices: np.ndarray,
    faces: np.ndarray,
    face_colours: np.ndarray,
    texels: np.ndarray,
    layouts: np.ndarray,
    uv: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the positions, (n, 3), and the colours, (n, 3), of n samples.

    Textures repeat, and are sampled at the nearest texel.
    """
    points = np.zeros((len(face_indices), 3), np.float32)
    colours = np.empty((len(face_indices), 3), np.float32)
    for sample, face in enumerate(face_indices):
        u = 0.0
        v = 0.0
        for corner in range(3):
            vertex = faces[face, corner]
            weight = barycentric_weights[sample, corner]
            u += weight * uv[vertex, 0]
            v += weight * uv[vertex, 1]
            for axis in range(3):
                points[sample, axis] += weight * vertices[vertex, axis]
        texel = layouts[face, 0]
        width = layouts[face, 1]
        height = layouts[face, 2]
        if width * height > 1:
            row = min(max(int(height * (1 - v % 1)), 0), height - 1)
            column = min(max(int(width * (u % 1)), 0), width - 1)
            texel += row * width + column
        for channel in range(3):
            colours[sample, channel] = texels[texel, channel] * face_colours[face, channel] / 255
    return points, colours


@numba.njit(cache=True, nogil=True, error_model="numpy")
def _resolve_samples(coverage: np.ndarray, samples: np.ndarray) -> np.ndarray:
    """Average `samples`, (n, 3) uint8, at the true entries of `coverage`, to RGBA pixels with straight alpha."""
    size = len(coverage) // SUPERSAMPLING
    sample_count = SUPERSAMPLING**2
    pixels = np.zeros((size, size, 4), np.uint8)
    sums = np.empty((size, 4), np.int64)
    sample = 0
    for row in range(size):
        # Starting at half the divisor rounds to the nearest integer.
        sums[:] = sample_count // 2
        for sample_row in range(row * SUPERSAMPLING, (row + 1) * SUPERSAMPLING):
            for sample_column in range(len(coverage)):
                if coverage[sample_row, sample_column]:
                    column = sample_column // SUPERSAMPLING
                    for channel in range(3):
                        sums[column, channel] += samples[sample, channel]
                    sums[column, 3] += 255
                    sample += 1
        for column in range(size):
            alpha = sums[column, 3] // sample_count
            if alpha:
                pixels[row, column, 3] = alpha
                for channel in range(3):
                    mean = sums[column, channel] // sample_count
                    pixels[row, column, channel] = mean if alpha == 255 else min(255, 255 * mean // alpha)
    return pixels
