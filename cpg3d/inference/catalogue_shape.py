"""A bank shape as the geometry of a result: unchanged for a match, and stretched for a fit."""

from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from cpg3d.config.mesh_size import MILLIMETRES_PER_METRE, MIN_GLB_SIZE
from cpg3d.config.schema import OCCUPANCY_THRESHOLD
from cpg3d.geometry.grids import compute_box_bounds, pack_grids, stretch_grid, upsample_nearest
from cpg3d.geometry.mesh import Mesh
from cpg3d.geometry.surface import extract_surface
from cpg3d.inference.meshing import smooth_grid
from cpg3d.inference.source_meshes import SourceFile, SourceMesh, load_source_mesh
from cpg3d.retrieval.bank import BankItem
from cpg3d.runtime.logging import emit_warning

GLTF_SUFFIXES = (".glb", ".gltf")
"""The source formats whose unit is known to be the metre."""


@dataclass(frozen=True)
class CatalogueShape:
    item: BankItem
    grid: np.ndarray
    """Its finest grid in the bank."""
    extents: np.ndarray | None
    """(3,): the edges, in world space, of the centred box that the grid is stretched to. None for a match."""
    source_files: list[SourceFile]
    """The files that may be its source mesh."""
    fit_score: float = 1
    """`ShapeFit.score`, for a fitted shape."""

    @property
    def is_match(self) -> bool:
        return self.extents is None

    @property
    def real_size(self) -> tuple[float, float, float] | None:
        return self.item.size if self.is_match else None

    def get_default_size(self, file_format: str) -> float | None:
        """Return the `size` that gives a file in `file_format` the real size, or None if that is unknown."""
        if not self.real_size:
            return None
        size = max(self.real_size)
        if PurePosixPath(self.item.source or "").suffix.lower() in GLTF_SUFFIXES:
            return size * MILLIMETRES_PER_METRE
        if file_format != "glb":
            return size
        is_in_metres = size < MIN_GLB_SIZE
        emit_warning(
            f"{self.item.source} has no known unit, so its longest side of {size:g} was taken as "
            f"{'metres' if is_in_metres else 'millimetres'} for glb; if that is wrong, give a size or a height"
        )
        return size * MILLIMETRES_PER_METRE if is_in_metres else size

    def compute_grid(self, resolution: int) -> np.ndarray:
        """Return the shape as (resolution, resolution, resolution) booleans."""
        if self.extents is None:
            return upsample_nearest(self.grid, resolution)
        return stretch_grid(self.grid, self.extents, resolution)

    def extract_surface(self) -> Mesh:
        """Return the closed surface of the grid, in world space."""
        surface = extract_surface(smooth_grid(self.grid), OCCUPANCY_THRESHOLD)
        return surface.create_instances(self._build_box_transform(surface)[None])

    def load_source(self) -> SourceMesh | None:
        """Return the verified source mesh, in the box of `extract_surface`, or None without `source_files`."""
        if not self.source_files:
            return None
        source = load_source_mesh(self.item, self.source_files)
        return source.apply_transform(self._build_box_transform(source.mesh))

    def to_record(self) -> dict[str, Any]:
        """Describe a fitted shape. `stretch` is the factor on its width, height and depth, relative to the height's."""
        assert self.extents is not None
        low, high = compute_box_bounds(pack_grids(self.grid[None]))
        factors = self.extents / (high - low)[0]
        return {
            "id": self.item.id,
            "class": self.item.category,
            "score": round(self.fit_score, 4),
            "source": self.item.source,
            "stretch": (factors[::-1] / factors[1]).round(3).tolist(),
        }

    def _build_box_transform(self, mesh: Mesh) -> np.ndarray:
        """Return the (4, 4) transform that maps the bounding box of `mesh` to this shape's box in world space."""
        extents = self.extents
        if self.real_size:
            extents = np.array(self.real_size[::-1]) / max(self.real_size)
        transform = np.eye(4)
        if extents is None:
            return transform
        low, high = mesh.compute_bounds()
        # A planar mesh has no extent to scale along its normal.
        is_scalable = (high > low) & (extents > 0)
        scales = np.divide(extents, high - low, out=np.full(3, 1 / (high - low).max()), where=is_scalable)
        transform[:3] = np.column_stack([np.diag(scales), -scales * (low + high) / 2])
        return transform
