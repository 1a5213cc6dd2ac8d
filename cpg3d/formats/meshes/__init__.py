"""Reading a mesh file as one coloured mesh. An invalid file raises a `UserError` with the cause."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from cpg3d.errors import UserError, wrap_errors
from cpg3d.formats.input_errors import InvalidFileError, raise_if_resource_error
from cpg3d.formats.meshes.face_count import check_stored_face_count
from cpg3d.formats.meshes.files import MeshFiles, Part, check_face_count
from cpg3d.formats.meshes.ground_plane import check_ground_plane
from cpg3d.geometry.mesh import Mesh

MESH_SUFFIXES = (".obj", ".glb", ".gltf", ".stl", ".ply", ".off", ".fbx", ".dae", ".3mf")
UNSUPPORTED_SUFFIXES = (
    ".3dm", ".3ds", ".abc", ".amf", ".blend", ".c4d", ".drc", ".dxf", ".ifc", ".iges", ".igs", ".lwo", ".lws", ".ma",
    ".max", ".mb", ".msh", ".skp", ".sldasm", ".sldprt", ".step", ".stp", ".usd", ".usda", ".usdc", ".usdz", ".vrm",
    ".vrml", ".vtk", ".vtp", ".vtu", ".wrl", ".x", ".x3d",
)  # fmt: skip
"""3D formats that are reported as skipped."""
OUTLIER_AREA_FRACTION = 0.001
"""The fraction of the surface area, at each end of an axis, that the trimmed extent excludes."""
MIN_TRIMMED_EXTENT_FRACTION = 0.25
"""A mesh is rejected if its trimmed extent is a smaller fraction of its full extent."""


def read_mesh(files: MeshFiles, rotation: np.ndarray, allow_ground_plane: bool = False) -> Mesh:
    """Read the mesh at `files.path`, in the file's units, and apply `rotation`, (3, 3), from its axes to world space.

    `files` records the paths that were probed, and the referenced files that are missing. A mesh that includes a
    ground plane is rejected unless `allow_ground_plane` is set.
    """
    check_face_limit(files.path)
    with _wrap_file_errors(files.path), np.errstate(all="ignore"):
        parts = [part for part in _read_parts(files) if len(part.mesh.faces)]
        face_count = sum(len(part.mesh.faces) * len(part.transforms) for part in parts)
        check_face_count(face_count)
        if not face_count:
            raise InvalidFileError(
                "it has no faces that are visible; points, lines and fully transparent parts are ignored"
            )

        root_transform = np.eye(4)
        root_transform[:3, :3] = rotation
        mesh = Mesh.from_parts([part.mesh.create_instances(root_transform @ part.transforms) for part in parts])
        if not np.isfinite(mesh.vertices).all():
            raise InvalidFileError("some vertex coordinates are not finite")
        if np.abs(mesh.vertices).max() > np.finfo(np.float32).max:
            raise InvalidFileError("some vertex coordinates exceed the range of float32")
        mesh = mesh.remove_degenerate_faces()
        if not len(mesh.faces):
            raise InvalidFileError("all faces have zero area")
        if not allow_ground_plane:
            check_ground_plane(mesh)
        _check_outlier_faces(mesh)
    return mesh


def check_face_limit(path: Path) -> None:
    """Raise `UserError` if a scan of the mesh file at `path` finds too many faces. It is far faster than reading."""
    with _wrap_file_errors(path):
        check_stored_face_count(path)


@contextmanager
def _wrap_file_errors(path: Path) -> Iterator[None]:
    """Convert the errors that mean an invalid file to `UserError`. A bug or resource exhaustion propagates."""
    try:
        with wrap_errors(path, InvalidFileError):
            yield
    except UserError as error:
        raise_if_resource_error(error)
        raise
    except Exception as error:
        error.add_note(f"while reading {path}")
        raise


def _read_parts(files: MeshFiles) -> list[Part]:
    """Dispatch by suffix. Each reader imports its libraries only when a file needs it."""
    if files.path.suffix.lower() in (".glb", ".gltf"):
        from cpg3d.formats.meshes.gltf import read_parts
    else:
        from cpg3d.formats.meshes.assimp import read_parts
    return read_parts(files)


def _check_outlier_faces(mesh: Mesh) -> None:
    """Reject a mesh in which small, distant faces would shrink the object to a few voxels.

    They are not removed, since only the user knows whether they belong to the object.
    """
    corners = mesh.vertices.take(mesh.faces.T, axis=0)
    face_minima = corners.min(axis=0)
    face_maxima = corners.max(axis=0)
    trimmed_extent = 0.0
    for axis in range(3):
        low = np.quantile(face_minima[:, axis], OUTLIER_AREA_FRACTION, weights=mesh.areas, method="inverted_cdf")
        high = np.quantile(face_maxima[:, axis], 1 - OUTLIER_AREA_FRACTION, weights=mesh.areas, method="inverted_cdf")
        trimmed_extent = max(trimmed_extent, high - low)
    fraction = trimmed_extent / np.ptp(mesh.vertices, axis=0).max()
    if fraction < MIN_TRIMMED_EXTENT_FRACTION:
        raise InvalidFileError(
            f"outlier faces lie far from the rest of the mesh, which would span only {fraction:.1%} of the grid; "
            "delete them"
        )
