"""Axis conventions, camera matrices and pose vectors.

World space
    Right-handed: +x is the object's front, +y is up, and +z is the object's right. Mirroring an object negates z.
    The grid spans the cube [-0.5, 0.5]^3, so the unit of length is the grid's edge. Grids are indexed [x, y, z], and
    the centre of voxel `i` at resolution N is at `(i + 0.5) / N - 0.5`.

Mesh files
    Input meshes are rotated to world space by `build_axis_rotation(up, front)`. Exported GLB and OBJ use glTF's axes:
    +y is up and +z is the front. `GLTF_ROTATION` maps these to world space. Exported STL and PLY have +z up and
    the front at -y.

Image space
    Normalized coordinates (u, v) run from -1 to 1: u from the left edge to the right, v from the top edge to the
    bottom. Depth increases along the viewing direction, so the axes are those of OpenCV. In an image of S pixels,
    (u, v) is at the pixel coordinates `(u + 1) * S / 2` and `(v + 1) * S / 2`, with pixel centres at half-integers.

Camera matrices, (..., 3, 4)
    A matrix maps the world point (x, y, z, 1) to (u * depth, v * depth, depth). The first three entries of its last
    row are the unit viewing direction. Cropping or mirroring the image multiplies it from the left, and scaling the
    object multiplies it from the right.

Pose vectors, (..., 7)
    The same camera as seven parameters that a network can regress, in the order of `Pose`. The camera is at
    `distance * (cos(azimuth) * cos(elevation), sin(elevation), sin(azimuth) * cos(elevation))`. At azimuth 0 it
    faces the object's front, and +z points left in the image. Poses are in radians; `look_at` and 3D-R2N2's
    parameters are in degrees.

Functions with an `xp` parameter accept NumPy arrays or tensors; pass the matching module, `numpy` or `torch`.
"""

from collections.abc import Sequence
from itertools import permutations, product
from typing import Any, NamedTuple

import numpy as np

VIEW_SIZE = 137
"""Width and height of 3D-R2N2's views, in pixels."""
FIELD_OF_VIEW = 49.13
"""Field of view of 3D-R2N2's cameras, in degrees."""
R2N2_MAX_DISTANCE = 1.75
"""Maximum distance of 3D-R2N2's cameras, in diagonals of the object's bounding box."""
R2N2_ELEVATION_RANGE = (25, 30)
"""Minimum and maximum elevation of 3D-R2N2's cameras, in degrees."""


class Pose(NamedTuple):
    """The components of a pose vector, in order. Angles are in radians."""

    azimuth: Any
    """Angle about the y axis, from +x towards +z."""
    elevation: Any
    """Angle above the xz plane."""
    roll: Any
    """Clockwise rotation of the image content."""
    log_distance: Any
    """Logarithm of the distance from the camera to the origin."""
    log_scale: Any
    """Logarithm of the length, in normalized image coordinates, of one world unit at that distance."""
    x: Any
    """The u coordinate of the projected origin."""
    y: Any
    """The v coordinate of the projected origin."""


def to_camera_matrices(poses: Any, xp: Any = np) -> Any:
    """Convert pose vectors, (..., 7), to camera matrices, (..., 3, 4)."""
    pose = Pose(*xp.moveaxis(poses[..., None], -2, 0))
    sin_azimuth = xp.sin(pose.azimuth)
    cos_azimuth = xp.cos(pose.azimuth)
    sin_elevation = xp.sin(pose.elevation)
    cos_elevation = xp.cos(pose.elevation)
    sin_roll = xp.sin(pose.roll)
    cos_roll = xp.cos(pose.roll)
    zero = xp.zeros_like(sin_azimuth)
    focal_length = xp.exp(pose.log_distance + pose.log_scale)

    right = xp.concatenate([sin_azimuth, zero, -cos_azimuth, zero], -1) * focal_length
    down = xp.concatenate([cos_azimuth * sin_elevation, -cos_elevation, sin_azimuth * sin_elevation, zero], -1)
    down = down * focal_length
    depth = xp.concatenate(
        [-cos_azimuth * cos_elevation, -sin_elevation, -sin_azimuth * cos_elevation, xp.exp(pose.log_distance)], -1
    )
    rolled_right = cos_roll * right - sin_roll * down
    rolled_down = sin_roll * right + cos_roll * down
    return xp.stack([rolled_right + pose.x * depth, rolled_down + pose.y * depth, depth], -2)


def to_pose_vectors(cameras: Any, xp: Any = np) -> Any:
    """Convert camera matrices, (..., 3, 4), to pose vectors, (..., 7). The inverse of `to_camera_matrices`."""
    backward = -cameras[..., 2, :3]
    distance = cameras[..., 2, 3]
    projected_origin = cameras[..., :2, 3] / distance[..., None]
    image_axes = cameras[..., :2, :3] + projected_origin[..., None] * backward[..., None, :]
    pose = Pose(
        azimuth=xp.arctan2(backward[..., 2], backward[..., 0]),
        elevation=xp.arcsin(backward[..., 1]),
        roll=xp.arctan2(image_axes[..., 0, 1], -image_axes[..., 1, 1]),
        log_distance=xp.log(distance),
        log_scale=xp.log((image_axes[..., 0, :] ** 2).sum(-1) ** 0.5 / distance),
        x=projected_origin[..., 0],
        y=projected_origin[..., 1],
    )
    return xp.stack(list(pose), -1)


def project_points(cameras: Any, points: Any) -> tuple[Any, Any]:
    """Project `points`, (..., n, 3), with `cameras`, (..., 3, 4).

    Return the normalized image coordinates, (..., n, 2), and the depths, (..., n).
    """
    homogeneous = cameras[..., :3] @ points.mT + cameras[..., 3:]
    image_points = (homogeneous[..., :2, :] / homogeneous[..., 2:, :]).mT
    return image_points, homogeneous[..., 2, :]


def compute_camera_position(camera: np.ndarray) -> np.ndarray:
    """Return the centre of projection of one camera, (3,), in world space."""
    return np.linalg.solve(camera[:, :3], -camera[:, 3])


def crop_cameras(cameras: Any, centre: Any, half_size: Any, xp: Any = np) -> Any:
    """Return the cameras of square crops. `centre`, (..., 2), and `half_size`, (..., 1), are in image space."""
    depth_row = cameras[..., 2:, :]
    image_rows = (cameras[..., :2, :] - centre[..., None] * depth_row) / half_size[..., None]
    return xp.concatenate([image_rows, depth_row], -2)


def fit_camera_to_points(camera: np.ndarray, points: np.ndarray, fill: float) -> np.ndarray:
    """Crop `camera` so that the projected `points`, (n, 3), are centred and span the fraction `fill` of the image."""
    image_points, _ = project_points(camera, points)
    low = image_points.min(axis=0)
    high = image_points.max(axis=0)
    half_size = (high - low).max(keepdims=True) / 2 / fill
    return crop_cameras(camera, (low + high) / 2, half_size)


def mirror_cameras(cameras: Any, xp: Any = np) -> Any:
    """Return the cameras that project the mirrored objects (z negated) to the mirrored images (u negated)."""
    flipped = xp.concatenate([-cameras[..., :1, :], cameras[..., 1:, :]], -2)
    return xp.concatenate([flipped[..., :2], -flipped[..., 2:3], flipped[..., 3:]], -1)


def look_at(
    azimuth: Any, elevation: Any, distance: Any, field_of_view: float = FIELD_OF_VIEW, roll: float = 0
) -> np.ndarray:
    """Return cameras, (..., 3, 4), that point at the origin. Angles are in degrees, and the arguments broadcast."""
    scale = 1 / (distance * np.tan(np.radians(field_of_view / 2)))
    pose = Pose(
        azimuth=np.radians(azimuth),
        elevation=np.radians(elevation),
        roll=np.radians(roll),
        log_distance=np.log(distance),
        log_scale=np.log(scale),
        x=0,
        y=0,
    )
    return to_camera_matrices(np.stack(np.broadcast_arrays(*pose), -1))


def from_r2n2(parameters: Sequence[float] | np.ndarray, diagonal: float | np.ndarray) -> np.ndarray:
    """Convert 3D-R2N2's (azimuth, elevation, distance), (..., 3), to camera matrices, (..., 3, 4).

    Its distance is a multiple of `diagonal`, the diagonal of the object's bounding box in world units.
    """
    azimuth, elevation, distance = np.moveaxis(np.asarray(parameters, float), -1, 0)
    return look_at(azimuth, elevation, distance * diagonal)


def to_r2n2(camera: np.ndarray, diagonal: float) -> list[float]:
    """Invert `from_r2n2` for one camera. The field of view, the roll and the image offset are discarded."""
    pose = Pose(*to_pose_vectors(camera))
    azimuth = np.degrees(pose.azimuth) % 360
    elevation = np.degrees(pose.elevation)
    distance = np.exp(pose.log_distance) / diagonal
    return np.round([azimuth, elevation, distance], 9).tolist()


def _parse_axis(name: str) -> np.ndarray:
    """Return the unit vector, (3,), of an axis name such as "z", "+y" or "-x"."""
    sign = -1 if name[0] == "-" else 1
    return np.eye(3)["xyz".index(name[-1])] * sign


def build_axis_rotation(up: str, front: str) -> np.ndarray:
    """Return the rotation, (3, 3), to world space from a frame with the axes `up` and `front`, such as "+y", "+z"."""
    front_vector = _parse_axis(front)
    up_vector = _parse_axis(up)
    return np.stack([front_vector, up_vector, np.cross(front_vector, up_vector)])


def rotate_grid(grid: np.ndarray, rotation: np.ndarray) -> np.ndarray:
    """Apply a `rotation` from `build_axis_rotation` to `grid`, (N, N, N)."""
    source_axes = np.abs(rotation).argmax(axis=1)
    negated_axes = np.flatnonzero(rotation.sum(axis=1) < 0)
    return np.flip(grid.transpose(source_axes), tuple(negated_axes))


GLTF_ROTATION = build_axis_rotation(up="+y", front="+z")
"""The rotation from glTF's axes to world space."""
ALL_ROTATIONS = [
    build_axis_rotation(up_sign + up_axis, front_sign + front_axis)
    for up_axis, front_axis in permutations("xyz", 2)
    for up_sign, front_sign in product("+-", repeat=2)
]
"""The 24 axis-aligned rotations."""
