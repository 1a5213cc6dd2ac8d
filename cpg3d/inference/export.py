"""The axes and units of exported meshes, and the encoding of grids and images."""

import io
from typing import Any

import numpy as np
from PIL import Image

from cpg3d.config.mesh_size import MILLIMETRES_PER_METRE
from cpg3d.formats.voxels import encode_binvox
from cpg3d.geometry.camera import GLTF_ROTATION, build_axis_rotation
from cpg3d.geometry.mesh import Mesh

GRID_FORMATS = ("binvox", "npy")

Z_UP_ROTATION = build_axis_rotation(up="+z", front="-y")
"""The axes of slicers and of Blender, which import STL and PLY without rotating them."""

MESH_FORMAT_AXES = {"glb": GLTF_ROTATION, "obj": GLTF_ROTATION, "stl": Z_UP_ROTATION, "ply": Z_UP_ROTATION}


def encode_grid(grid: np.ndarray, file_format: str) -> bytes:
    """Encode a boolean (N, N, N) `grid` in one of GRID_FORMATS."""
    if file_format == "binvox":
        return encode_binvox(grid)
    buffer = io.BytesIO()
    np.save(buffer, grid)
    return buffer.getvalue()


def build_export_transform(mesh: Mesh, axes: np.ndarray, size: float | None, height: float | None) -> np.ndarray:
    """Return the (4, 4) transform that puts the lowest point of `mesh` at height 0, and scales and rotates it.

    Its longest extent becomes `size`, or its vertical extent `height`. Without either, the scale is 1.
    `axes` is the (3, 3) rotation from the result's axes to world space.
    """
    transform = np.eye(4)
    if not len(mesh.faces):
        return transform
    low, high = mesh.compute_bounds()
    scale = 1.0
    if size:
        scale = size / (high - low).max()
    elif height:
        scale = height / (high - low)[1]
    transform[:3, :3] = scale * axes.T
    transform[:3, 3] = -scale * low[1] * axes[1]
    return transform


def convert_length(length: float | None, file_format: str) -> float | None:
    """Convert millimetres to the unit of `file_format`. glTF's is the metre; the other formats have none."""
    return length / MILLIMETRES_PER_METRE if length and file_format == "glb" else length


def encode_png(image: Image.Image, **save_options: Any) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "PNG", **save_options)
    return buffer.getvalue()
