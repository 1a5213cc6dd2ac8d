"""Training views of a mesh on a transparent background, with random cameras, lighting, colours and clutter."""

from dataclasses import replace
from functools import cached_property
from itertools import product

import numpy as np
from numpy.random import Generator
from PIL import Image

from cpg3d.formats.meshes.files import DEFAULT_COLOUR
from cpg3d.geometry.camera import crop_cameras, fit_camera_to_points, look_at
from cpg3d.geometry.grids import find_support_voxels
from cpg3d.geometry.mesh import Mesh
from cpg3d.rendering.lighting import LightRig
from cpg3d.rendering.materials import PartMaterials
from cpg3d.rendering.rasterizer import Fragments, apply_fixed_lighting
from cpg3d.rendering.textures import sample_palette, sample_surface_texture

PHOTO_SIZE = 165
"""Width and height of a view, in pixels."""
OBJECT_FILL = 0.84
"""The fraction of a view's width or height that the object spans."""
WIDE_POSE_RANGE_PROBABILITY = 0.14
"""The probability of sampling the elevation and the roll from wider ranges."""
UNIFORM_AZIMUTH_PROBABILITY = 0.6
"""The other azimuths are concentrated around the object's front."""
CLUTTER_PROBABILITY = 0.3
RECOLOUR_PROBABILITY = 0.55
TEXTURE_PROBABILITY = 0.2
"""The probability that a recoloured view also gets a procedural texture."""
MAX_RELATIVE_RADIUS = 0.7
"""In diagonals. It is less than the minimum camera distance."""
MAX_BOOK_COUNT = 300
CLUTTER_PALETTE_SIZE = 12


class ViewRenderer:
    """Renders random views of one `mesh` in world space, whose unpacked occupancy grid is `grid`."""

    def __init__(self, mesh: Mesh, grid: np.ndarray, rng: Generator) -> None:
        self.mesh = mesh
        self.grid = grid
        self.rng = rng
        # Cameras orbit the origin, and must stay outside a shape that is not centred there.
        radius = np.sqrt(np.einsum("vk,vk->v", mesh.vertices, mesh.vertices).max())
        self.diagonal = max(mesh.compute_diagonal(), radius / MAX_RELATIVE_RADIUS)
        is_uncoloured = (mesh.textures.texels == 255).all() and np.allclose(mesh.colours, DEFAULT_COLOUR)
        self.materials = PartMaterials(mesh, grid) if is_uncoloured else None

    @cached_property
    def light_rig(self) -> LightRig:
        return LightRig(self.mesh, self.rng)

    def render_plain_view(self) -> tuple[Image.Image, np.ndarray]:
        """Return the result of `render_with_fixed_lighting` for a random camera, and that camera, (3, 4)."""
        camera = self._sample_camera(self.mesh)
        return self.render_with_fixed_lighting(camera, PHOTO_SIZE), camera

    def render_with_fixed_lighting(self, camera: np.ndarray, size: int) -> Image.Image:
        """Return an RGBA image with the mesh's own colours, or with random materials if it has none."""
        fragments = Fragments.from_mesh(self.mesh, camera, size)
        normals = self.mesh.normals[fragments.faces]
        colours = self.materials.sample_colours(fragments, normals, self.rng) if self.materials else fragments.colours
        return fragments.to_image(apply_fixed_lighting(colours, normals, camera))

    def render_augmented_view(self) -> tuple[Image.Image, np.ndarray]:
        """Return an RGBA image with random lighting, colours and clutter, and its camera, (3, 4)."""
        rng = self.rng
        mesh = self.mesh
        if rng.random() < CLUTTER_PROBABILITY:
            mesh = Mesh.from_parts([mesh, _generate_clutter(self.grid, rng)])
        camera = self._sample_camera(mesh)
        fragments = Fragments.from_mesh(mesh, camera, PHOTO_SIZE)
        colours = fragments.colours
        if not len(fragments.faces):
            return fragments.to_image(colours), camera

        normals = mesh.normals.astype(np.float32).take(fragments.faces, axis=0)
        is_clutter = fragments.faces[:, None] >= len(self.mesh.faces)
        if self.materials:
            colours = np.where(is_clutter, colours, self.materials.sample_colours(fragments, normals, rng))
        elif rng.random() < RECOLOUR_PROBABILITY:
            colours = np.where(is_clutter, colours, _replace_colours(mesh, fragments, normals, rng))
        colours = self.light_rig.apply_lighting(colours, fragments.points, normals, camera, rng)
        return fragments.to_image(colours), camera

    def _sample_camera(self, mesh: Mesh) -> np.ndarray:
        """Return a camera that frames `mesh`. As in photos, frontal and nearly level poses are the most frequent."""
        rng = self.rng
        uses_wide_range = rng.random() < WIDE_POSE_RANGE_PROBABILITY
        azimuth = rng.uniform(0, 360) if rng.random() < UNIFORM_AZIMUTH_PROBABILITY else rng.normal(0, 45)
        elevation = rng.uniform(-10, 75) if uses_wide_range else rng.uniform(0, 50)
        distance = self.diagonal * np.exp(rng.triangular(np.log(0.75), np.log(1.7), np.log(6)))
        roll = rng.normal(0, 8 if uses_wide_range else 2.5)
        camera = fit_camera_to_points(look_at(azimuth, elevation, distance, roll=roll), mesh.vertices, OBJECT_FILL)
        # Jitter the crop by about the error of the segmenter's bounding boxes.
        centre = rng.normal(0, 0.02, 2)
        half_size = np.exp(rng.normal(0, 0.03, 1))
        return crop_cameras(camera, centre, half_size)


def _replace_colours(mesh: Mesh, fragments: Fragments, normals: np.ndarray, rng: Generator) -> np.ndarray:
    """Return new colours, (n, 3), for `fragments`: one to three random colours, assigned by material."""
    palette = sample_palette(rng, int(rng.integers(1, 4)))
    # Faces with the same colour and texture have the same hash.
    texture_offsets = mesh.textures.layouts[:, 0]
    material_hashes = (mesh.colours @ rng.uniform(0, 3, 3) + texture_offsets * rng.random()).astype(int)
    palette_indices = material_hashes[fragments.faces] % len(palette)
    colours = palette[palette_indices]

    if rng.random() < TEXTURE_PROBABILITY:
        is_textured = palette_indices == palette_indices[len(palette_indices) // 2]
        colours = np.where(is_textured[:, None], sample_surface_texture(rng, fragments.points, normals), colours)

    # Keep part of the original brightness variation, which shows details such as doors and seams.
    brightness = fragments.colours.sum(axis=1, keepdims=True) + 0.3
    return colours * (brightness / brightness.mean()) ** rng.uniform(0, 0.7)


def _generate_clutter(grid: np.ndarray, rng: Generator) -> Mesh:
    """Return random boxes on the horizontal surfaces of `grid`: books on shelves, and small items on top."""
    resolution = len(grid)
    x, y, z = np.nonzero(find_support_voxels(grid))
    # The count of empty voxels up to the next occupied one. It is negative if there is none.
    occupied_above = grid[x, :, z] & (np.arange(resolution) > y[:, None])
    clearances = occupied_above.argmax(axis=1) - y - 1
    shelf_indices = np.flatnonzero((clearances > 1) & (clearances < resolution / 3))
    top_indices = np.flatnonzero(clearances < 0)

    book_count = int(min(len(shelf_indices) * rng.uniform(0, 0.6), MAX_BOOK_COUNT))
    book_indices = rng.choice(shelf_indices, book_count)
    item_count = min(len(top_indices) // 30, int(rng.integers(1, 6)))
    item_indices = rng.choice(top_indices, item_count)
    # A book's height is sampled as a fraction of its clearance.
    book_sizes = rng.uniform([0.03, 0.5, 0.01], [0.1, 1, 0.05], (book_count, 3))
    book_sizes[:, 1] *= clearances[book_indices] / resolution
    item_sizes = rng.uniform(0.02, 0.16, (item_count, 3))

    box_count = book_count + item_count
    voxels = np.stack([x, y, z], axis=1)[np.concatenate([book_indices, item_indices])]
    transforms = np.tile(np.eye(4), (box_count, 1, 1))
    transforms[:, range(3), range(3)] = np.concatenate([book_sizes, item_sizes])
    transforms[:, :3, 3] = (voxels + 0.5) / resolution - 0.5
    palette = sample_palette(rng, CLUTTER_PALETTE_SIZE)
    colours = palette[rng.integers(CLUTTER_PALETTE_SIZE, size=box_count)]
    box = build_unit_box()
    return replace(box.create_instances(transforms), colours=colours.repeat(len(box.faces), axis=0))


def build_unit_box() -> Mesh:
    """Return a white cube with edges of length 1, whose bottom face is centred on the origin."""
    vertices = np.array(list(product((-0.5, 0.5), (0, 1), (-0.5, 0.5))))
    quads = np.array([[0, 1, 3, 2], [4, 6, 7, 5], [0, 4, 5, 1], [2, 3, 7, 6], [0, 2, 6, 4], [1, 5, 7, 3]])
    triangles = quads[:, [0, 1, 2, 0, 2, 3]].reshape(-1, 3)
    return Mesh.from_arrays(vertices, triangles, colours=(1, 1, 1))
