"""The mesh of a result: the choice of its geometry and of its colours, at full detail or decimated."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from cpg3d.errors import UserError
from cpg3d.geometry.mesh import Mesh
from cpg3d.inference.colouring import CameraView, compute_vertex_colours
from cpg3d.inference.glb_export import can_encode_materials, encode_glb, transform_glb
from cpg3d.inference.meshing import ColouredSurface, compute_vertex_normals, decimate_mesh, split_creases
from cpg3d.inference.source_meshes import SourceMesh
from cpg3d.inference.texture_baking import ColourSamples, bake_texture

MIN_DECIMATED_AREA_FRACTION = 0.85
"""A decimated source mesh with less of its area has lost parts."""


@dataclass(frozen=True)
class ResultMesh:
    grid_surface: Mesh
    """The closed isosurface of the result's grid. The photos are projected onto it."""
    camera_views: list[CameraView]
    source: SourceMesh | None = None
    """A mesh in the same box, whose geometry replaces that of `grid_surface`."""
    is_match: bool = False
    """Whether `source` keeps its own colours."""

    @cached_property
    def colour_samples(self) -> ColourSamples:
        if self.source and self.is_match:
            return ColourSamples.from_mesh(self.source.mesh)
        normals = compute_vertex_normals(self.grid_surface)
        colours = compute_vertex_colours(self.grid_surface, normals, self.camera_views)
        return ColourSamples(self.grid_surface.vertices, normals, colours, float(self.grid_surface.areas.sum()))

    @cached_property
    def full_surface(self) -> ColouredSurface:
        if self.source is None:
            samples = self.colour_samples
            return ColouredSurface.from_vertex_colours(self.grid_surface, samples.normals, samples.colours)
        mesh = split_creases(self.source.mesh)
        surface = self._colour_vertices(mesh)
        return surface._replace(mesh=mesh) if self.is_match else surface

    def build_surface(self, max_faces: int | None) -> ColouredSurface:
        """Return `full_surface`, decimated if it has more than `max_faces` faces."""
        if max_faces is None or len(self.full_surface.mesh.faces) <= max_faces:
            return self.full_surface
        if self.source and (mesh := decimate_mesh(self.source.mesh, max_faces, MIN_DECIMATED_AREA_FRACTION)):
            return self._colour_vertices(split_creases(mesh))
        # A source mesh of many separate parts may not decimate. The surface of its grid unites them.
        if len(self.grid_surface.faces) <= max_faces:
            return self._colour_vertices(self.grid_surface)
        if mesh := decimate_mesh(self.grid_surface, max_faces):
            return self._colour_vertices(mesh)
        raise UserError(f"max_faces is {max_faces}, but this mesh cannot be decimated that far; raise it")

    def encode_glb(self, surface: ColouredSurface, transform: np.ndarray) -> bytes:
        """Encode a result of `build_surface` after the (4, 4) `transform`, with its own textures or a baked one."""
        if self.source and self.is_match and surface is self.full_surface:
            if content := transform_glb(self.source.path, transform @ self.source.transform):
                return content
            if can_encode_materials(surface.mesh):
                return encode_glb(surface.mesh, surface.vertex_normals, transform, is_double_sided=True)
        mesh, normals = bake_texture(surface.mesh, surface.vertex_normals, self.colour_samples)
        # The winding of source meshes is often inconsistent.
        return encode_glb(mesh, normals, transform, is_double_sided=self.source is not None)

    def _colour_vertices(self, mesh: Mesh) -> ColouredSurface:
        normals = compute_vertex_normals(mesh)
        colours = self.colour_samples.interpolate_colours(mesh.vertices, normals)
        return ColouredSurface.from_vertex_colours(mesh, normals, colours)
