"""Triangle meshes with face colours and textures. V is the vertex count, and F is the face count."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

WHITE_TEXTURE = np.full((1, 1, 3), 255, np.uint8)
"""The texture of untextured faces."""
MIN_ASPECT_RATIO = 1e-7
"""A triangle with a lower ratio of height to length is degenerate in float32, the precision of most files."""


class Textures(NamedTuple):
    """All textures of a mesh, in flat arrays that compiled kernels can index."""

    texels: np.ndarray
    """(T, 3) uint8: the distinct textures, each flattened in row-major order, concatenated."""
    layouts: np.ndarray
    """(F, 3): the offset in `texels`, the width and the height of each face's texture."""
    uv: np.ndarray
    """(V, 2) texture coordinates. v increases upwards."""


@dataclass(frozen=True)
class Mesh:
    """An immutable triangle mesh."""

    vertices: np.ndarray
    """(V, 3) floats."""
    faces: np.ndarray
    """(F, 3) vertex indices. Front faces wind counter-clockwise."""
    colours: np.ndarray
    """(F, 3) sRGB in [0, 1], which multiplies each face's texture."""
    textures: Textures

    @classmethod
    def from_arrays(
        cls,
        vertices: np.ndarray,
        faces: np.ndarray,
        colours: Sequence[float] | np.ndarray,
        image: np.ndarray = WHITE_TEXTURE,
        uv: np.ndarray | None = None,
    ) -> Self:
        """Build a mesh with one texture. `colours` is (3,) or (F, 3). `image` is (H, W, 3) uint8, and is not copied."""
        height, width = image.shape[:2]
        textures = Textures(
            texels=image.reshape(-1, 3),
            layouts=np.tile([0, width, height], (len(faces), 1)),
            uv=np.zeros((len(vertices), 2)) if uv is None else uv,
        )
        return cls(vertices, faces, np.ones((len(faces), 3)) * colours, textures)

    @classmethod
    def from_parts(cls, parts: Sequence["Mesh"]) -> Self:
        """Concatenate `parts`. Texel arrays with the same memory address are stored once."""
        faces = []
        layouts = []
        texels = []
        offsets_by_address: dict[int, int] = {}
        vertex_count = 0
        texel_count = 0
        for part in parts:
            address = part.textures.texels.ctypes.data
            if address not in offsets_by_address:
                offsets_by_address[address] = texel_count
                texel_count += len(part.textures.texels)
                texels.append(part.textures.texels)
            faces.append(part.faces + vertex_count)
            layouts.append(part.textures.layouts + np.array([offsets_by_address[address], 0, 0]))
            vertex_count += len(part.vertices)
        return cls(
            vertices=np.concatenate([part.vertices for part in parts]),
            faces=np.concatenate(faces),
            colours=np.concatenate([part.colours for part in parts]),
            textures=Textures(
                texels=np.concatenate(texels),
                layouts=np.concatenate(layouts),
                uv=np.concatenate([part.textures.uv for part in parts]),
            ),
        )

    def create_instances(self, transforms: np.ndarray) -> "Mesh":
        """Return one mesh with a copy for each of `transforms`, (n, 4, 4).

        A reflection reverses the winding of its copy, so that front faces still point outwards.
        """
        count = len(transforms)
        linear = transforms[:, :3, :3]
        translations = transforms[:, None, :3, 3]
        vertices = self.vertices @ linear.transpose(0, 2, 1) + translations
        is_reflection = np.linalg.det(linear) < 0
        faces = np.where(is_reflection[:, None, None], self.faces[:, ::-1], self.faces)
        faces = faces + len(self.vertices) * np.arange(count)[:, None, None]
        return Mesh(
            vertices=vertices.reshape(-1, 3),
            faces=faces.reshape(-1, 3),
            colours=np.tile(self.colours, (count, 1)),
            textures=Textures(
                texels=self.textures.texels,
                layouts=np.tile(self.textures.layouts, (count, 1)),
                uv=np.tile(self.textures.uv, (count, 1)),
            ),
        )

    def select_faces(self, face_mask: np.ndarray) -> "Mesh":
        """Return a mesh of the faces in `face_mask`, (F,) booleans, without unreferenced vertices."""
        faces = self.faces[face_mask]
        vertex_mask = self._mask_referenced_vertices(faces)
        new_vertex_indices = vertex_mask.cumsum() - 1
        return Mesh(
            vertices=self.vertices[vertex_mask],
            faces=new_vertex_indices[faces],
            colours=self.colours[face_mask],
            textures=Textures(
                texels=self.textures.texels,
                layouts=self.textures.layouts[face_mask],
                uv=self.textures.uv[vertex_mask],
            ),
        )

    def remove_degenerate_faces(self) -> "Mesh":
        """Return a mesh without the faces whose aspect ratio is at most `MIN_ASPECT_RATIO`."""
        first_edges, second_edges = self._compute_edge_vectors()
        squared_lengths = np.maximum(np.square(first_edges).sum(1), np.square(second_edges).sum(1))
        return self.select_faces(2 * self.areas > MIN_ASPECT_RATIO * squared_lengths)

    def compute_bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the minimum and the maximum corner, each (3,). Unreferenced vertices are ignored."""
        # NumPy reduces long rows much faster than long columns.
        coordinates = self.vertices.T.compress(self._mask_referenced_vertices(self.faces), axis=1)
        return coordinates.min(axis=1), coordinates.max(axis=1)

    def compute_diagonal(self) -> float:
        """Return the length of the bounding box's diagonal."""
        low, high = self.compute_bounds()
        return float(np.linalg.norm(high - low))

    def fit_to_unit_cube(self) -> Self:
        """Return the mesh aligned with its grid: centred on the origin, and scaled to a longest extent of 1."""
        low, high = self.compute_bounds()
        return replace(self, vertices=(self.vertices - (low + high) / 2) / (high - low).max())

    @cached_property
    def cross_products(self) -> np.ndarray:
        """(F, 3) face normals, whose lengths are twice the faces' areas."""
        return np.cross(*self._compute_edge_vectors())

    @cached_property
    def areas(self) -> np.ndarray:
        """(F,) face areas."""
        return np.sqrt(np.einsum("fk,fk->f", self.cross_products, self.cross_products)) / 2

    @cached_property
    def normals(self) -> np.ndarray:
        """(F, 3) unit face normals, or zero for faces without area."""
        return self.cross_products / np.maximum(2 * self.areas[:, None], 1e-30)

    def _compute_edge_vectors(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the vectors, each (F, 3), from each face's first vertex to its second and to its third."""
        first, second, third = self.vertices.take(self.faces.T, axis=0)
        return second - first, third - first

    def _mask_referenced_vertices(self, faces: np.ndarray) -> np.ndarray:
        vertex_mask = np.zeros(len(self.vertices), bool)
        vertex_mask[faces] = True
        return vertex_mask
