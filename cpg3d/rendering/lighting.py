"""Randomized lighting with shadow maps, for training views."""

import numba
import numpy as np
from numpy.random import Generator

from cpg3d.geometry.camera import compute_camera_position, look_at
from cpg3d.geometry.mesh import Mesh
from cpg3d.rendering.rasterizer import rasterize_mesh

LIGHT_COUNT = 10
LIGHT_DISTANCE = 20
"""In world units. At this distance the lights are nearly directional."""
LIGHT_FIELD_OF_VIEW = 5.2
"""In degrees. It covers the unit cube from any direction at `LIGHT_DISTANCE`."""
SHADOW_MAP_SIZE = 128
SHADOW_NORMAL_OFFSET = 0.02
"""In world units. With `SHADOW_DEPTH_BIAS`, it prevents a surface from shadowing itself."""
SHADOW_DEPTH_BIAS = 0.01
"""In world units."""
PERCENTILE_STRIDE = 16
"""Exposure percentiles are estimated from every n-th sample."""
GAMMA = 2.2
MIN_SPECULAR_COSINE = 0.15
"""The powers of smaller cosines are invisible, and are slow to compute because they underflow."""


class LightRig:
    """Lights at random positions above a mesh, and their shadow maps.

    The shadow maps cost as much as a view, so all views of the mesh share one rig.
    """

    def __init__(self, mesh: Mesh, rng: Generator) -> None:
        azimuths = (np.arange(LIGHT_COUNT) + rng.random(LIGHT_COUNT)) * 360 / LIGHT_COUNT
        elevations = np.degrees(np.arcsin(rng.uniform(0.15, 0.97, LIGHT_COUNT)))
        self.cameras = look_at(azimuths, elevations, LIGHT_DISTANCE, LIGHT_FIELD_OF_VIEW).astype(np.float32)
        self.shadow_maps = np.stack(
            [rasterize_mesh(mesh, camera, SHADOW_MAP_SIZE).inverse_depth for camera in self.cameras]
        )

    def apply_lighting(
        self, colours: np.ndarray, points: np.ndarray, normals: np.ndarray, camera: np.ndarray, rng: Generator
    ) -> np.ndarray:
        """Return the shaded `colours` of n samples at `points` with `normals`. All four arrays are (n, 3).

        One random light is the key light, and adds a specular highlight. The others are weak, and approximate
        ambient occlusion. An unshadowed term approximates indirect light.
        """
        light_directions = -self.cameras[:, 2, :3]
        camera_position = compute_camera_position(camera).astype(np.float32)
        key_index = int(rng.integers(LIGHT_COUNT))
        intensities = np.full(LIGHT_COUNT, rng.uniform(1, 3) / LIGHT_COUNT, np.float32)
        intensities[key_index] += rng.uniform(0, 1.2)
        ambient = rng.uniform(0.05, 0.3)
        irradiance, facing_normals, is_key_visible = _compute_irradiance(
            points=points,
            normals=normals,
            camera_position=camera_position,
            light_cameras=self.cameras,
            shadow_maps=self.shadow_maps,
            intensities=intensities,
            key_index=key_index,
            headlight_intensity=rng.uniform(0, 0.3) / camera[2, 3],
        )
        irradiance += ambient
        exposure = rng.uniform(0.6, 1.35)
        irradiance *= exposure / np.percentile(irradiance[::PERCENTILE_STRIDE], 85)

        # The Blinn-Phong specular term.
        half_vector = light_directions[key_index] - camera[2, :3]
        half_vector = (half_vector / np.linalg.norm(half_vector)).astype(np.float32)
        specular_intensity = rng.uniform(0, 0.5) ** 2
        shininess = rng.uniform(4, 40)
        cosines = (facing_normals @ half_vector).clip(MIN_SPECULAR_COSINE)
        specular = specular_intensity * is_key_visible * cosines**shininess

        colours = colours * irradiance[:, None] ** (1 / GAMMA) + specular[:, None]
        return colours / max(1, np.percentile(colours[::PERCENTILE_STRIDE], 90))


@numba.njit(cache=True, fastmath=True)
def _compute_irradiance(
    points: np.ndarray,
    normals: np.ndarray,
    camera_position: np.ndarray,
    light_cameras: np.ndarray,
    shadow_maps: np.ndarray,
    intensities: np.ndarray,
    key_index: int,
    headlight_intensity: float,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the irradiance, (n,), the camera-facing normals, (n, 3), and the key light's visibility, (n,), 0 or 1."""
    irradiance = np.empty(len(points), np.float32)
    facing_normals = np.empty((len(points), 3), np.float32)
    is_key_visible = np.zeros(len(points), np.float32)
    for sample in range(len(points)):
        view_dot = 0.0
        for axis in range(3):
            view_dot += normals[sample, axis] * (camera_position[axis] - points[sample, axis])
        # Turn the normal towards the camera, since the winding of input meshes is often inconsistent.
        for axis in range(3):
            facing_normals[sample, axis] = normals[sample, axis] * np.sign(view_dot)
        total = headlight_intensity * abs(view_dot)
        x = points[sample, 0] + SHADOW_NORMAL_OFFSET * facing_normals[sample, 0]
        y = points[sample, 1] + SHADOW_NORMAL_OFFSET * facing_normals[sample, 1]
        z = points[sample, 2] + SHADOW_NORMAL_OFFSET * facing_normals[sample, 2]
        for light in range(LIGHT_COUNT):
            light_dot = 0.0
            for axis in range(3):
                light_dot -= light_cameras[light, 2, axis] * facing_normals[sample, axis]
            if light_dot <= 0:
                continue
            depth = _project_coordinate(light_cameras, light, 2, x, y, z)
            scale = SHADOW_MAP_SIZE / 2 / depth
            column = int((_project_coordinate(light_cameras, light, 0, x, y, z) + depth) * scale)
            row = int((_project_coordinate(light_cameras, light, 1, x, y, z) + depth) * scale)
            column = min(max(column, 0), SHADOW_MAP_SIZE - 1)
            row = min(max(row, 0), SHADOW_MAP_SIZE - 1)
            if shadow_maps[light, row, column] * (depth - SHADOW_DEPTH_BIAS) < 1:
                total += intensities[light] * light_dot
                if light == key_index:
                    is_key_visible[sample] = 1
        irradiance[sample] = total
    return irradiance, facing_normals, is_key_visible


@numba.njit(cache=True, fastmath=True, inline="always")
def _project_coordinate(cameras: np.ndarray, index: int, row: int, x: float, y: float, z: float) -> float:
    """Return the homogeneous coordinate `row` of the point (x, y, z) under camera `index`."""
    return cameras[index, row, 0] * x + cameras[index, row, 1] * y + cameras[index, row, 2] * z + cameras[index, row, 3]
