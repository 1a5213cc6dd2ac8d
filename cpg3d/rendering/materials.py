"""Random materials, assigned by part, for shapes that have no colours of their own."""

from enum import IntEnum

import numpy as np
from numpy.random import Generator
from scipy import ndimage, sparse

from cpg3d.geometry.mesh import Mesh
from cpg3d.rendering.rasterizer import Fragments
from cpg3d.rendering.textures import COLOUR_FAMILIES, NEUTRAL_FAMILY_COUNT, sample_colour, sample_surface_texture

MAX_ROD_AREA = 20
"""The maximum area of a rod's horizontal cross-section, in voxels at 32^3."""
MIN_ROD_LENGTH = 3
MIN_SLAB_WIDTH = 7
"""A slab's horizontal cross-section contains a square of this many voxels."""
MAX_COMPONENT_AREA_FRACTION = 0.3
"""A connected component with at most this fraction of the mesh's area has a single material."""
SEPARATE_FRAME_PROBABILITY = 0.6
SEPARATE_PANEL_PROBABILITY = 0.15
ACCENT_PROBABILITY = 0.4
"""The probability that some connected components, such as drawers or cushions, get another colour."""
ACCENT_COMPONENT_FRACTION = 0.3
TEXTURE_PROBABILITY = 0.3
COMPONENT_BRIGHTNESS_STD = 0.05
"""Adjacent components of one material differ slightly in brightness, which shows their seams."""
WELD_DIRECTION = np.array([1, np.e, np.pi])
"""Vertices with equal projections on this vector are treated as one."""


class PartKind(IntEnum):
    FRAME = 1
    """Legs, posts, and the base that they stand on."""
    PANEL = 2
    """Backs, sides and doors."""
    SLAB = 3
    """Tops, seats, shelves and solid bodies."""


class PartMaterials:
    """Colours the fragments of one `mesh` in world space, whose unpacked 32^3 grid is `grid`."""

    def __init__(self, mesh: Mesh, grid: np.ndarray) -> None:
        self.voxel_kinds = classify_voxels(grid)
        self.face_components = _label_components(mesh)
        component_areas = np.bincount(self.face_components, mesh.areas)
        area_fractions = component_areas / component_areas.sum()
        # Congruent components have equal areas, and so get equal materials.
        _, self.component_groups = np.unique(area_fractions.round(4), return_inverse=True)

        votes = np.zeros((len(component_areas), max(PartKind) + 1))
        centroid_kinds = self._get_voxel_kinds(mesh.vertices.take(mesh.faces.T, axis=0).mean(axis=0))
        np.add.at(votes, (self.face_components, centroid_kinds), mesh.areas)
        self.component_kinds = np.where(area_fractions <= MAX_COMPONENT_AREA_FRACTION, votes.argmax(axis=1), 0)
        """A `PartKind` for each component, or 0 if its kind varies by voxel."""

    def sample_colours(self, fragments: Fragments, normals: np.ndarray, rng: Generator) -> np.ndarray:
        """Return unlit colours, (n, 3), for `fragments` with `normals`. Face indices beyond the mesh's are clipped."""
        components = self.face_components.take(fragments.faces, mode="clip")
        component_kinds = self.component_kinds[components]
        kinds = np.where(component_kinds > 0, component_kinds, self._get_voxel_kinds(fragments.points))

        # Material 0 is the main one, and the last is the accent.
        frame_colour = sample_colour(rng, COLOUR_FAMILIES[:NEUTRAL_FAMILY_COUNT])
        palette = np.stack([sample_colour(rng), frame_colour, sample_colour(rng), sample_colour(rng)])
        kind_materials = np.zeros(max(PartKind) + 1, int)
        if rng.random() < SEPARATE_FRAME_PROBABILITY:
            kind_materials[PartKind.FRAME] = 1
        if rng.random() < SEPARATE_PANEL_PROBABILITY:
            kind_materials[PartKind.PANEL] = rng.integers(1, 3)
        materials = kind_materials[kinds]

        group_count = self.component_groups.max() + 1
        if rng.random() < ACCENT_PROBABILITY:
            is_accent = (rng.random(group_count) < ACCENT_COMPONENT_FRACTION)[self.component_groups]
            materials[(is_accent & (self.component_kinds > 0))[components]] = len(palette) - 1
        colours = palette.take(materials, axis=0)
        if rng.random() < TEXTURE_PROBABILITY:
            texture = sample_surface_texture(rng, fragments.points, normals)
            texture_weight = np.float32(rng.uniform(0.15, 1))
            colours += (texture - colours) * (texture_weight * (materials == 0))[:, None]
        brightness = rng.normal(1, COMPONENT_BRIGHTNESS_STD, len(self.component_kinds)).astype(np.float32)
        return colours * brightness[components][:, None]

    def _get_voxel_kinds(self, points: np.ndarray) -> np.ndarray:
        resolution = len(self.voxel_kinds)
        x, y, z = ((points + 0.5) * resolution).astype(np.int32).clip(0, resolution - 1).T
        return self.voxel_kinds.take((x * resolution + y) * resolution + z)


def classify_voxels(grid: np.ndarray) -> np.ndarray:
    """Return the `PartKind`, (N, N, N) uint8, of each occupied voxel of `grid`, and of its empty neighbours.

    Each connected region of a horizontal layer has one kind, so that the boundaries between parts are level.
    """
    in_layer_structure = np.zeros((3, 3, 3), bool)
    in_layer_structure[:, 1] = True
    regions, region_count = ndimage.label(grid, in_layer_structure)
    region_kinds = np.full(region_count + 1, PartKind.PANEL, np.uint8)
    slab_centres = ndimage.minimum_filter(grid, (MIN_SLAB_WIDTH, 1, MIN_SLAB_WIDTH), mode="constant")
    region_kinds[regions[slab_centres]] = PartKind.SLAB

    is_thin = (np.bincount(regions.ravel()) <= MAX_ROD_AREA)[regions] & grid
    rod_centres = ndimage.minimum_filter1d(is_thin, MIN_ROD_LENGTH, axis=1, mode="constant")
    region_kinds[regions[ndimage.maximum_filter1d(rod_centres, MIN_ROD_LENGTH, axis=1)]] = PartKind.FRAME
    region_kinds[0] = 0
    kinds = region_kinds[regions]

    # Stretchers and feet below the highest leg belong to the frame.
    layer_kinds = kinds.max(axis=(0, 2))
    main_layer = int(grid.sum(axis=(0, 2)).argmax())
    leg_layers = np.flatnonzero((layer_kinds[:main_layer] < PartKind.SLAB) & is_thin.any(axis=(0, 2))[:main_layer])
    if len(leg_layers):
        base = kinds[:, : leg_layers[-1] + 1]
        base[base == PartKind.PANEL] = PartKind.FRAME
    # Points of the surface lie on the boundary of the occupied voxels, or slightly outside it.
    kinds = np.where(grid, kinds, ndimage.maximum_filter(kinds, (3, 1, 3)))
    return np.where(kinds > 0, kinds, ndimage.maximum_filter1d(kinds, 3, axis=1))


def _label_components(mesh: Mesh) -> np.ndarray:
    """Return the index, (F,), of each face's connected component. Coincident vertices connect faces."""
    positions, vertex_indices = np.unique(mesh.vertices @ WELD_DIRECTION, return_inverse=True)
    faces = vertex_indices[mesh.faces]
    edges = (faces[:, :2].ravel(), faces[:, 1:].ravel())
    graph = sparse.coo_array((np.ones(2 * len(faces), bool), edges), shape=(len(positions), len(positions)))
    _, vertex_components = sparse.csgraph.connected_components(graph, directed=False)
    return vertex_components[faces[:, 0]]
