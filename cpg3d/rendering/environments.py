"""A random room or studio backdrop around an object, with the object's shadow, rendered by ray casting."""

import numpy as np
from numpy.random import Generator
from PIL import Image
from scipy import ndimage

from cpg3d.rendering.textures import sample_colour, sample_texture

VERTICAL_AXIS = 1
CEILING_HEIGHT = 20
"""In world units."""
MAX_RAY_DEPTH = 100
"""In world units."""
ROOM_ROTATION_PROBABILITY = 0.4
"""Otherwise the walls are parallel to the object's axes, as they usually are for furniture."""
SOLID_COLOUR_PROBABILITIES = (0.5, 0.12, 0.5)
"""The probability that a room's surfaces normal to x, y and z have a solid colour instead of a texture."""
COLOURED_BACKDROP_PROBABILITY = 0.25
"""The other studio backdrops are nearly white."""
BACKDROP_GRADIENT_PROBABILITY = 0.6
STUDIO_SHADOW_PROBABILITY = 0.8
"""A room always has a shadow."""
LIGHT_MAP_SIZE = 64
"""Width and height of the floor's light map, in texels."""
LIGHT_MAP_EXTENT = 3.2
"""Width and height of the floor's light map, in world units."""


def render_environment(
    camera: np.ndarray, object_points: np.ndarray, size: int, is_room: bool, rng: Generator
) -> Image.Image:
    """Return an opaque RGBA image of `size` x `size` pixels, of a box around the object.

    `object_points`, (n, 3), are the centres of the object's voxels. They determine the box and the shadow.
    """
    # One ray for each of the P pixels, scaled to unit depth. Pixels are the last axis, which NumPy loops over fastest.
    pixel_centres = (2 * np.arange(size, dtype=np.float32) + 1) / size - 1
    pixel_grid = np.ones((3, size, size), np.float32)
    pixel_grid[0] = pixel_centres
    pixel_grid[1] = pixel_centres[:, None]
    homogeneous_pixels = pixel_grid.reshape(3, -1)
    unprojection = np.linalg.inv(camera[:, :3])
    origin = (-unprojection @ camera[:, 3:]).astype(np.float32)
    directions = unprojection.astype(np.float32) @ homogeneous_pixels

    floor_height = object_points[:, VERTICAL_AXIS].min() - 0.01
    rotation = _sample_room_rotation(rng)
    low, high = _sample_room_bounds(object_points, floor_height, is_room, rng)
    room_origin = rotation @ origin
    # The offset prevents a division by zero for rays that are parallel to a wall.
    room_directions = rotation @ directions + np.float32(1e-9)
    hit_axes, depths = _find_exit_planes(room_origin, room_directions, low, high)
    is_floor = hit_axes == VERTICAL_AXIS

    if is_room:
        colours = _sample_room_colours(room_origin + depths * room_directions, hit_axes, rng)
    else:
        colours = _sample_backdrop_colours(homogeneous_pixels[:2], is_floor, rng)
    if is_room or rng.random() < STUDIO_SHADOW_PROBABILITY:
        floor_indices = np.flatnonzero(is_floor)
        floor_points = (origin + depths * directions).take(floor_indices, axis=1).T
        light = np.ones(size * size, np.float32)
        light[floor_indices] = _sample_shadow(object_points, floor_height, floor_points, rng)
        colours *= light
    channels = (255 * colours.clip(0, 1)).astype(np.uint8).reshape(3, size, size)
    return Image.merge("RGB", [Image.fromarray(channel) for channel in channels]).convert("RGBA")


def _sample_room_rotation(rng: Generator) -> np.ndarray:
    """Return a rotation about the y axis, (3, 3), from world space to the room's axes."""
    angle = rng.uniform(0, 2 * np.pi)
    if rng.random() >= ROOM_ROTATION_PROBABILITY:
        angle = 0.0
    cos = np.cos(angle)
    sin = np.sin(angle)
    return np.array([[cos, 0, sin], [0, 1, 0], [-sin, 0, cos]], np.float32)


def _sample_room_bounds(
    object_points: np.ndarray, floor_height: float, is_room: bool, rng: Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return the minimum and the maximum corner, each (3,). Margins are exponential, so a wall is often adjacent."""
    min_half_extents = np.abs(object_points).max(axis=0) + 0.02
    mean_margin = 1 if is_room else 4
    low = -(min_half_extents + rng.exponential(mean_margin, 3))
    high = min_half_extents + rng.exponential(mean_margin, 3)
    low[VERTICAL_AXIS] = floor_height
    high[VERTICAL_AXIS] = CEILING_HEIGHT
    return low, high


def _find_exit_planes(
    origin: np.ndarray, directions: np.ndarray, low: np.ndarray, high: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Intersect rays with the far planes of the box from `low` to `high`. `directions` is (3, P).

    Return the axis normal to the first plane that each ray hits, (P,), and the ray parameter there, (P,).
    """
    far_planes = np.where(directions > 0, high[:, None].astype(np.float32), low[:, None].astype(np.float32))
    depths = (far_planes - origin) / directions
    depths[depths < 0] = np.inf
    min_depths = depths.min(axis=0)
    hit_axes = np.where(depths[0] == min_depths, 0, np.where(depths[1] == min_depths, 1, 2))
    return hit_axes, min_depths.clip(max=MAX_RAY_DEPTH)


def _sample_room_colours(hit_points: np.ndarray, hit_axes: np.ndarray, rng: Generator) -> np.ndarray:
    """Return the colours, (3, P), of the walls and the floor at `hit_points`, (3, P) in the room's axes."""
    colours = np.empty_like(hit_points)
    solid_colour = sample_colour(rng) ** 0.6
    for axis, solid_colour_probability in enumerate(SOLID_COLOUR_PROBABILITIES):
        hit_indices = np.flatnonzero(hit_axes == axis)
        if rng.random() < solid_colour_probability:
            surface_colours = solid_colour
        else:
            surface_colours = sample_texture(rng, np.delete(hit_points.take(hit_indices, axis=1), axis, axis=0).T).T
        for channel, values in zip(colours, surface_colours * rng.uniform(0.75, 1.1), strict=True):
            channel[hit_indices] = values
    return colours


def _sample_backdrop_colours(image_points: np.ndarray, is_floor: np.ndarray, rng: Generator) -> np.ndarray:
    """Return the colours, (3, P), of a studio backdrop at `image_points`, (2, P)."""
    if rng.random() < COLOURED_BACKDROP_PROBABILITY:
        colour = sample_colour(rng)
    else:
        colour = rng.uniform(0.88, 1.04) + rng.normal(0, 0.012, 3)
    brightness_offsets = rng.normal(0, 0.05, 2).astype(np.float32) @ image_points
    brightness_offsets[~is_floor] += rng.normal(0, 0.03)
    if rng.random() >= BACKDROP_GRADIENT_PROBABILITY:
        brightness_offsets[:] = 0
    return colour.astype(np.float32)[:, None] * (1 + brightness_offsets)


def _sample_shadow(
    object_points: np.ndarray, floor_height: float, floor_points: np.ndarray, rng: Generator
) -> np.ndarray:
    """Return the fraction of light, (m,), that reaches `floor_points`, (m, 3).

    The object casts one shadow from an oblique light, and a softer one straight down.
    """
    heights = object_points[:, VERTICAL_AXIS, None] - floor_height
    oblique_points = object_points + heights * rng.normal(0, 0.7, 3)
    oblique_sigma = rng.uniform(0.3, 1.5) ** 2
    vertical_sigma = rng.uniform(1.5, 4)
    light_map = np.ones((LIGHT_MAP_SIZE, LIGHT_MAP_SIZE))
    for shadow_points, sigma in ((oblique_points, oblique_sigma), (object_points, vertical_sigma)):
        rows, columns = _to_light_map_coordinates(shadow_points).round().astype(int).clip(0, LIGHT_MAP_SIZE - 1)
        shadow_mask = np.zeros_like(light_map)
        shadow_mask[rows, columns] = 1
        opacity = rng.uniform(0, 0.45)
        light_map *= 1 - opacity * ndimage.gaussian_filter(shadow_mask, sigma)
    return ndimage.map_coordinates(light_map, _to_light_map_coordinates(floor_points), order=1, cval=1)


def _to_light_map_coordinates(points: np.ndarray) -> np.ndarray:
    """Convert the x and z of `points`, (n, 3), to rows and columns, (2, n)."""
    return (points[:, ::2].T / LIGHT_MAP_EXTENT + 0.5) * LIGHT_MAP_SIZE
