"""The result of reconstructing one object."""

import io
import math
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import trimesh
from PIL import Image

from cpg3d.config.mesh_size import check_mesh_size
from cpg3d.config.paths import parse_local_path
from cpg3d.config.schema import EXPORT_FORMATS, OCCUPANCY_THRESHOLD
from cpg3d.errors import UserError
from cpg3d.geometry.camera import GLTF_ROTATION, Pose, to_pose_vectors
from cpg3d.geometry.surface import extract_surface
from cpg3d.inference.catalogue_shape import CatalogueShape
from cpg3d.inference.colouring import CameraView
from cpg3d.inference.export import (
    GRID_FORMATS,
    MESH_FORMAT_AXES,
    build_export_transform,
    convert_length,
    encode_grid,
    encode_png,
)
from cpg3d.inference.meshing import ColouredSurface, clean_occupancy
from cpg3d.inference.result_mesh import ResultMesh
from cpg3d.inference.result_preview import compose_preview
from cpg3d.runtime.files import write_atomic


class RetrievedShape(NamedTuple):
    """A shape of the bank."""

    id: str
    category: str
    score: float
    """From 0.5, the probability that it is the object; below, its resemblance. Without a matcher, a cosine."""
    source: str | None
    """The mesh file that it was converted from."""
    size: tuple[float, float, float] | None
    """Its width, height and depth in that file."""
    packed: np.ndarray
    """Its bit-packed grid."""

    def to_record(self) -> dict[str, Any]:
        return {
            "id": self.id,
            "class": self.category,
            "score": round(self.score, 4),
            "source": self.source,
            "size": list(self.size) if self.size else None,
        }


class Camera(NamedTuple):
    """An estimated viewpoint. Angles are in degrees, and `distance` is in units of the shape's longest extent."""

    azimuth: float
    elevation: float
    roll: float
    distance: float

    @classmethod
    def from_matrix(cls, matrix: np.ndarray) -> Self:
        """Convert a (3, 4) camera matrix, and round the values."""
        pose = Pose(*to_pose_vectors(matrix))
        azimuth = round(math.degrees(pose.azimuth), 1)
        return cls(
            azimuth=round(azimuth % 360, 1),
            elevation=round(math.degrees(pose.elevation), 1),
            roll=round(math.degrees(pose.roll), 1),
            distance=round(math.exp(pose.log_distance), 2),
        )


@dataclass(frozen=True)
class Reconstruction:
    occupancy: np.ndarray
    """(N, N, N) probabilities, indexed [x, y, z], with y up and the front at +x.

    For a fitted shape, the network's probabilities are clamped to the side of the threshold that the shape gives.
    """
    camera_views: list[CameraView]
    """One for each photo. `view`, `mask` and `camera` refer to the first."""
    priors: list[RetrievedShape]
    """The shapes that were input to the network."""
    doubts: list[str]
    """Warnings that this result may be unreliable."""
    match: str | None
    """The id of the bank shape that the object was recognised as. `occupancy` is then that shape's grid."""
    nearest: list[RetrievedShape]
    """The bank shapes that are most likely to be the object, in descending order of score."""
    catalogue_shape: CatalogueShape | None = None
    """The matched or fitted bank shape that `grid` holds, or None if it holds the network's output."""

    @property
    def shape(self) -> Literal["network", "fitted", "match"]:
        """The origin of the geometry."""
        if self.match:
            return "match"
        return "fitted" if self.catalogue_shape else "network"

    @property
    def real_size(self) -> tuple[float, float, float] | None:
        """A match's width, height and depth, in the unit of its source file."""
        return self.catalogue_shape.real_size if self.catalogue_shape else None

    @property
    def view(self) -> Image.Image:
        """The preprocessed image that was input to the model."""
        return self.camera_views[0].view

    @property
    def mask(self) -> Image.Image:
        """The object's mask in `view`."""
        return self.camera_views[0].mask

    @property
    def cameras(self) -> list[Camera | None]:
        """The viewpoint of each photo, or None for a model that does not estimate it."""
        return [None if view.camera is None else Camera.from_matrix(view.camera) for view in self.camera_views]

    @property
    def camera(self) -> Camera | None:
        return self.cameras[0]

    @property
    def grid(self) -> np.ndarray:
        """(N, N, N) booleans: the thresholded `occupancy`."""
        return self.occupancy > OCCUPANCY_THRESHOLD

    @cached_property
    def _result_mesh(self) -> ResultMesh:
        shape = self.catalogue_shape
        if shape is None:
            surface = extract_surface(clean_occupancy(self.occupancy), OCCUPANCY_THRESHOLD)
            return ResultMesh(surface, self.camera_views)
        return ResultMesh(shape.extract_surface(), self.camera_views, shape.load_source(), shape.is_match)

    @property
    def coloured_surface(self) -> ColouredSurface:
        """The geometry of `mesh()`, in the grid's frame."""
        return self._result_mesh.full_surface

    def mesh(
        self, size: float | None = None, *, height: float | None = None, max_faces: int | None = None
    ) -> trimesh.Trimesh:
        """Return a mesh with vertex colours that stands on y = 0, with its front at +z.

        Its longest extent is `size`, or its vertical extent is `height`. By default, a match has its `real_size`,
        and otherwise the grid is a unit cube. A mesh with more than `max_faces` faces is decimated.
        """
        check_mesh_size(size, height=height, max_faces=max_faces)
        if size is None and height is None and self.real_size:
            size = max(self.real_size)
        surface = self._result_mesh.build_surface(max_faces)
        return surface.to_trimesh(build_export_transform(surface.mesh, GLTF_ROTATION, size, height))

    def record(self) -> dict[str, Any]:
        """Return the fields of a `reconstruct --json` record, except `photos` and `files`."""
        cameras = [camera._asdict() if camera else None for camera in self.cameras]
        return {
            "camera": cameras[0],
            "cameras": cameras,
            "shape": self.shape,
            "fitted": self.catalogue_shape.to_record() if self.catalogue_shape and not self.match else None,
            "match": self.match,
            "nearest": [shape.to_record() for shape in self.nearest],
            "doubts": self.doubts,
        }

    def format_summary(self) -> str:
        """Return one line that describes the match, or else the nearest shapes and the fitted shape."""
        if self.match:
            return self._format_match()
        parts = []
        if self.nearest:
            parts.append("nearest: " + ", ".join(f"{shape.id} {shape.score:.2f}" for shape in self.nearest))
        if self.catalogue_shape:
            parts.append(f"fitted: {self.catalogue_shape.item.id}")
        return "; ".join(parts)

    def _format_match(self) -> str:
        summary = f"match: {self.match}"
        shape = next((shape for shape in self.nearest if shape.id == self.match), None)
        if shape:
            summary += f" {shape.score:.2f}"
        if shape and shape.size:
            width, height, depth = shape.size
            summary += f" from {shape.source}, {width:g} x {height:g} x {depth:g}"
        return summary

    def render_preview(self) -> Image.Image:
        """Return an image of the outlined views, the shape and the nearest bank shapes."""
        if self.match:
            label = "match"
        elif self.doubts:
            label = "doubtful"
        else:
            label = "fitted" if self.catalogue_shape else "result"
        nearest = [(shape.packed, f"{shape.score:.2f} {shape.id}") for shape in self.nearest]
        return compose_preview(self.coloured_surface.mesh, label, self.camera_views, nearest)

    def require_nonempty(self) -> None:
        if not self.grid.any():
            raise UserError("the predicted shape is empty")

    def encode_file(
        self, file_format: str, size: float | None = None, *, height: float | None = None, max_faces: int | None = None
    ) -> bytes:
        """Return the contents of a file in one of EXPORT_FORMATS, or of the preview for `png`. See `save`."""
        self.require_nonempty()
        if file_format == "png":
            return encode_png(self.render_preview())
        if file_format in GRID_FORMATS:
            return encode_grid(self.grid, file_format)

        check_mesh_size(size, [file_format], height=height, max_faces=max_faces)
        if size is None and height is None and self.catalogue_shape:
            size = self.catalogue_shape.get_default_size(file_format)
        surface = self._result_mesh.build_surface(max_faces)
        transform = build_export_transform(
            surface.mesh,
            MESH_FORMAT_AXES[file_format],
            size=convert_length(size, file_format),
            height=convert_length(height, file_format),
        )
        if file_format == "glb":
            return self._result_mesh.encode_glb(surface, transform)
        buffer = io.BytesIO()
        surface.to_trimesh(transform).export(buffer, file_type=file_format)
        return buffer.getvalue()

    def save(
        self, path: str | Path, size: float | None = None, *, height: float | None = None, max_faces: int | None = None
    ) -> None:
        """Write a file in the format that the suffix of `path` names.

        `size` is a mesh's longest extent, and `height` its vertical one. For glb they are in millimetres; the other
        formats have no unit. By default, a match has its real size. A mesh with over `max_faces` faces is decimated.
        """
        path = parse_local_path(path)
        file_format = path.suffix.removeprefix(".").lower()
        if file_format not in (*EXPORT_FORMATS, "png"):
            raise UserError(f"{path}: the suffix must be png or one of {', '.join(EXPORT_FORMATS)}")
        write_atomic(path, self.encode_file(file_format, size, height=height, max_faces=max_faces))
