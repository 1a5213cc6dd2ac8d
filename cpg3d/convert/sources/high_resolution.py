"""64^3 and 128^3 targets for 3D-R2N2's shapes, from ShapeNetCore's meshes or binvox files (`--finer`)."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from cpg3d.errors import UserError
from cpg3d.formats.meshes import MeshFiles, read_mesh
from cpg3d.formats.voxels import read_binvox
from cpg3d.geometry.camera import ALL_ROTATIONS, build_axis_rotation, rotate_grid
from cpg3d.geometry.grids import compute_iou, find_bounding_box, max_pool_grid, pack_grids
from cpg3d.geometry.voxelize import voxelize_mesh

R2N2_RESOLUTION = 32
"""The resolution of 3D-R2N2's own grids."""
FRONT_AXES = {
    "model.obj": "+x",
    "models/model_normalized.obj": "-z",
    "model.binvox": "+x",
    "models/model_normalized.solid.binvox": "-z",
}
"""The file names of a shape in ShapeNetCore v1 and v2, in order of preference, and the axis that it faces in each."""
MIN_REFERENCE_IOU = 0.25
"""The minimum IoU with 3D-R2N2's grid of the same shape."""
MAX_ROTATION_IOU_GAIN = 0.15
"""A shape is misaligned if a rotation raises that IoU by more than this."""
MAX_AXIS_CHECK_SHAPES = 16


class AxesError(UserError):
    """A high-resolution file is not aligned with 3D-R2N2's grid of the same shape."""


class HighResolutionFile(NamedTuple):
    path: Path
    root: Path
    """The directory outside which a mesh may not reference files."""
    front_axis: str

    def load_grids(self, resolutions: list[int], reference_grid: np.ndarray) -> dict[int, np.ndarray]:
        """Return a boolean grid for each of `resolutions`, which must include 32.

        Raise `AxesError` if the result does not match `reference_grid`, 3D-R2N2's 32^3 grid.
        """
        rotation = build_axis_rotation("+y", self.front_axis)
        if self.path.suffix == ".obj":
            # 3D-R2N2's grid and views include any ground plane of the mesh.
            mesh = read_mesh(MeshFiles(self.path, self.root), rotation, allow_ground_plane=True)
            grids = voxelize_mesh(mesh, resolutions)
        else:
            grids = self._read_binvox_grids(resolutions, rotation)
        self._check_alignment(grids[R2N2_RESOLUTION], reference_grid)
        return grids

    def _read_binvox_grids(self, resolutions: list[int], rotation: np.ndarray) -> dict[int, np.ndarray]:
        grid = rotate_grid(read_binvox(self.path), rotation)
        is_power_of_two = len(grid).bit_count() == 1
        if len(grid) < max(resolutions) or not is_power_of_two or not grid.any():
            raise UserError(
                f"{self.path}: expected a non-empty grid whose resolution is a power of two and at least "
                f"{max(resolutions)}; found {len(grid)}^3 with {np.count_nonzero(grid)} occupied voxels"
            )
        grid = _shift_to_centre(grid)
        return {resolution: max_pool_grid(grid, resolution) for resolution in resolutions}

    def _check_alignment(self, grid: np.ndarray, reference_grid: np.ndarray) -> None:
        packed_reference = pack_grids(reference_grid)
        iou = compute_iou(pack_grids(grid), packed_reference)
        rotated_grids = np.stack([rotate_grid(grid, rotation) for rotation in ALL_ROTATIONS])
        best_iou = compute_iou(pack_grids(rotated_grids), packed_reference).max()
        if best_iou > iou + MAX_ROTATION_IOU_GAIN or iou < MIN_REFERENCE_IOU:
            raise AxesError(
                f"{self.path}: its IoU with the 32^3 grid is {iou:.2f}, and {best_iou:.2f} with the best rotation"
            )


def find_high_resolution_file(root: Path, synset: str, shape_id: str) -> HighResolutionFile:
    """Return the first file of `FRONT_AXES` that exists. If none does, return the first, which fails to load."""
    candidates = [HighResolutionFile(root / synset / shape_id / name, root, axis) for name, axis in FRONT_AXES.items()]
    return next((candidate for candidate in candidates if candidate.path.exists()), candidates[0])


def check_axes(file_pairs: list[tuple[HighResolutionFile, Path]]) -> None:
    """Raise `UserError` before the conversion if a sample of the files suggests that all use different axes.

    Each pair is a high-resolution file and the path of 3D-R2N2's binvox file for the same shape.
    """
    sampled_pairs = file_pairs[:: 1 + len(file_pairs) // MAX_AXIS_CHECK_SHAPES]
    errors = []
    for high_resolution_file, binvox_path in sampled_pairs:
        try:
            reference_grid = read_binvox(binvox_path)
            if len(reference_grid) == R2N2_RESOLUTION:
                high_resolution_file.load_grids([R2N2_RESOLUTION], reference_grid)
        except AxesError as error:
            errors.append(error)
        except UserError:
            # The conversion reports this shape as rejected.
            continue
    # The threshold is low because symmetric shapes also match in the wrong orientation.
    if len(errors) > len(sampled_pairs) / 3:
        raise UserError(
            f"--finer: {len(errors)} of {len(sampled_pairs)} sampled shapes use other axes than their 32^3 grids. "
            f"First error: {errors[0]}"
        )


def _shift_to_centre(grid: np.ndarray) -> np.ndarray:
    """Centre the shape's bounding box. By default, the binvox program aligns it with a corner of the grid."""
    shifts = [(len(grid) - extent.start - extent.stop) // 2 for extent in find_bounding_box(grid)]
    return np.roll(grid, shifts, axis=(0, 1, 2))
