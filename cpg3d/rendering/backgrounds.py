"""Synthetic photos: a view composited over an environment, with distractor objects and camera noise.

A cut-out is a square RGBA view with a transparent background. Compositing needs only a cut-out, its camera and its
grid, so it works for any dataset, and can run after the splits are assigned. A box is (left, top, right, bottom), in
pixels.
"""

from collections.abc import Callable

import numpy as np
from numpy.random import Generator
from PIL import Image

from cpg3d.geometry.camera import crop_cameras, project_points
from cpg3d.geometry.cropping import BACKGROUND_GREY, crop_square
from cpg3d.geometry.grids import compute_voxel_centres, find_support_voxels
from cpg3d.rendering.camera_noise import apply_camera_noise
from cpg3d.rendering.environments import render_environment

DistractorSampler = Callable[[Generator], Image.Image]
"""Returns the cut-out of a random other object."""

ROOM_PROBABILITY = 0.62
"""The other photos have a studio backdrop, and no distractors."""
MAX_BACKGROUND_DISTRACTORS = 6
SUPPORTED_DISTRACTORS_PROBABILITY = 0.35
"""The probability that a room has small distractors on the object's horizontal surfaces."""
OCCLUDER_PROBABILITY = 0.35
"""The probability that a room has a distractor on the floor in front of the object."""
MAX_OCCLUDED_FRACTION = 0.35
"""A distractor that would hide at least this fraction of the object is omitted."""
TRUNCATION_PROBABILITY = 0.6
"""The probability that the edges of a tight frame may cut into the object."""
EDGE_TRUNCATION_PROBABILITIES = (0.35, 0.25, 0.35, 0.6)
"""For the left, top, right and bottom edge. Photos most often cut off an object's legs."""
MAX_TRUNCATED_FRACTIONS = (0.3, 0.25, 0.3, 0.5)
"""For the same edges, as fractions of the object's width or height."""


def compose_photo(
    cut_out: Image.Image,
    camera: np.ndarray,
    grid: np.ndarray,
    sample_distractor: DistractorSampler,
    frame: np.ndarray,
    rng: Generator,
) -> tuple[Image.Image, np.ndarray]:
    """Return an RGB photo of the size of `cut_out`, and the object's mask, (S, S) uint8, including occluded pixels.

    `grid` is the object's unpacked grid. Outside the box `frame`, the photo is `BACKGROUND_GREY` and the mask is 0.
    """
    # An empty cut-out gets a backdrop, since a real room nearly always contains an object to segment.
    is_room = rng.random() < ROOM_PROBABILITY and cut_out.getbbox() is not None
    object_points = compute_voxel_centres(grid)
    floor_height = object_points[:, 1].min()
    object_mask = np.asarray(cut_out.getchannel("A"))
    image = render_environment(camera, object_points, cut_out.width, is_room, rng)

    def sample_layer(position: np.ndarray, min_extent: float, max_extent: float) -> Image.Image:
        extent = rng.uniform(min_extent, max_extent)
        return _render_distractor(sample_distractor(rng), camera, position, extent, cut_out.width)

    background_count = rng.integers(MAX_BACKGROUND_DISTRACTORS + 1)
    if is_room:
        for _ in range(background_count):
            position = _sample_floor_position(camera, floor_height, rng.triangular(0.1, 0.5, 2), rng)
            image.alpha_composite(sample_layer(position, min_extent=0.3, max_extent=1.1))
    image.alpha_composite(cut_out)

    foreground_layers = []
    if is_room and rng.random() < SUPPORTED_DISTRACTORS_PROBABILITY:
        support_points = compute_voxel_centres(find_support_voxels(grid))
        supported_count = min(len(support_points) // 20, int(rng.integers(1, 8)))
        for index in rng.choice(len(support_points), supported_count):
            foreground_layers.append(sample_layer(support_points[index], min_extent=0.06, max_extent=0.22))
    if is_room and rng.random() < OCCLUDER_PROBABILITY:
        position = _sample_floor_position(camera, floor_height, -rng.uniform(0.3, 0.6), rng)
        foreground_layers.append(sample_layer(position, min_extent=0.3, max_extent=1))
    for layer in foreground_layers:
        occluded_area = np.minimum(object_mask, np.asarray(layer.getchannel("A"))).sum()
        if occluded_area < MAX_OCCLUDED_FRACTION * object_mask.sum():
            image.alpha_composite(layer)

    frame_mask = Image.new("L", image.size)
    frame_mask.paste(255, tuple(frame.round().astype(int)))
    photo = Image.new("RGB", image.size, (BACKGROUND_GREY,) * 3)
    photo.paste(apply_camera_noise(image.convert("RGB"), is_room, rng), mask=frame_mask)
    return photo, object_mask & np.asarray(frame_mask)


def sample_tight_frame(object_box: np.ndarray, rng: Generator) -> np.ndarray:
    """Return the box, (4,), of a photo that is cropped closely around `object_box`, and may truncate the object."""
    margins = rng.uniform(-0.05, 0.1, 4)
    if rng.random() < TRUNCATION_PROBABILITY:
        truncated_fractions = rng.uniform(0, MAX_TRUNCATED_FRACTIONS)
        is_truncated = rng.random(4) < EDGE_TRUNCATION_PROBABILITIES
        margins[is_truncated] -= truncated_fractions[is_truncated]
    object_size = object_box[2:] - object_box[:2]
    outward_signs = [-1, -1, 1, 1]
    return object_box + np.tile(object_size, 2) * margins * outward_signs


def crop_view(
    cut_out: Image.Image, camera: np.ndarray, frame: np.ndarray, square_box: np.ndarray, size: int
) -> tuple[Image.Image, np.ndarray, np.ndarray]:
    """Crop `cut_out` to `square_box` at `size` x `size` pixels. Return it with its updated `camera` and `frame`."""
    top_left = square_box[:2]
    box_size = square_box[2] - square_box[0]
    centre = (2 * top_left + box_size) / cut_out.width - 1
    half_size = np.array([box_size / cut_out.width])
    cropped_frame = (frame - np.tile(top_left, 2)) * size / box_size
    return crop_square(cut_out, square_box, fill=1, size=size), crop_cameras(camera, centre, half_size), cropped_frame


def _sample_floor_position(camera: np.ndarray, floor_height: float, depth_offset: float, rng: Generator) -> np.ndarray:
    """Return a point, (3,), on the floor to the left or right of the object, `depth_offset` behind its centre."""
    forward = camera[2, :3] * [1, 0, 1] / np.linalg.norm(camera[2, ::2])
    right = np.cross(forward, [0, 1, 0])
    min_distance = 0.25 if depth_offset < 0 else 0.4
    max_distance = 0.9 + depth_offset / 2
    lateral_offset = rng.choice([-1, 1]) * rng.uniform(min_distance, max_distance)
    return depth_offset * forward + lateral_offset * right + [0, floor_height, 0]


def _render_distractor(
    cut_out: Image.Image, camera: np.ndarray, position: np.ndarray, extent: float, size: int
) -> Image.Image:
    """Return an RGBA layer of `size` x `size` pixels, with `cut_out` as a sprite whose base is at `position`, (3,).

    `extent` is the length of the sprite's longer edge, in world units.
    """
    (image_point,), (depth,) = project_points(camera, position[None])
    focal_length = np.linalg.norm(np.cross(camera[0, :3], camera[2, :3]))
    pixel_extent = extent * focal_length / max(depth, 0.3) * size / 2
    sprite = cut_out.crop(cut_out.getbbox())
    scale = min(pixel_extent, size) / max(sprite.size)
    width, height = np.ceil(np.multiply(sprite.size, scale)).astype(int).tolist()
    sprite = sprite.resize((width, height), Image.Resampling.BILINEAR)

    x, y = ((image_point + 1) * size / 2).clip(-2 * size, 3 * size)
    layer = Image.new("RGBA", (size, size))
    layer.paste(sprite, (int(x - width / 2), int(y - 0.9 * height)))
    return layer
