"""Time voxelization and the F-score against their reference implementations. Run it with OMP_NUM_THREADS=1."""

import argparse
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from benchmarks.baselines import compute_reference_fscore, voxelize_with_trimesh
from cpg3d.evaluation.metrics import compute_fscore, extract_surface
from cpg3d.formats.discovery import find_files
from cpg3d.formats.meshes import MESH_SUFFIXES, MeshFiles, read_mesh
from cpg3d.formats.voxels import read_binvox
from cpg3d.geometry.camera import GLTF_ROTATION
from cpg3d.geometry.voxelize import voxelize_mesh

MESH_COUNT = 12
GRID_COUNT = 60


def select_evenly(paths: list[Path], count: int) -> list[Path]:
    stride = max(1, len(paths) // count)
    return paths[::stride][:count]


def time_call[T](function: Callable[[T], object], argument: T) -> float:
    start = time.perf_counter()
    function(argument)
    return time.perf_counter() - start


def compare_speed[T](
    label: str, implementation: Callable[[T], object], baseline: Callable[[T], object], inputs: Sequence[T]
) -> None:
    """Time both functions on each of `inputs`, and print the median times and the speedups."""
    # Exclude Numba's compilation.
    implementation(inputs[0])
    seconds = []
    baseline_seconds = []
    for argument in inputs:
        seconds.append(time_call(implementation, argument))
        baseline_seconds.append(time_call(baseline, argument))
    speedups = np.divide(baseline_seconds, seconds)
    print(
        f"{label}, {len(inputs)} inputs: median {1e3 * np.median(seconds):.1f} ms, "
        f"baseline {1e3 * np.median(baseline_seconds):.1f} ms; "
        f"median speedup {np.median(speedups):.1f}, minimum {speedups.min():.1f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.kernels", description=__doc__)
    parser.add_argument("meshes", type=Path, help="a directory of mesh files, searched recursively")
    parser.add_argument("binvox", type=Path, help="a directory of 32^3 binvox files, searched recursively")
    arguments = parser.parse_args()

    mesh_paths = select_evenly(find_files(arguments.meshes, MESH_SUFFIXES), MESH_COUNT)
    meshes = [read_mesh(MeshFiles(path, arguments.meshes), GLTF_ROTATION) for path in mesh_paths]
    binvox_paths = select_evenly(find_files(arguments.binvox, [".binvox"]), GRID_COUNT)
    grids_by_resolution = {
        32: [read_binvox(path) for path in binvox_paths],
        128: [voxelize_mesh(mesh, [128])[128] for mesh in meshes],
    }
    rng = np.random.default_rng(0)
    for resolution, grids in grids_by_resolution.items():
        # The prediction is the target, shifted by one voxel.
        compare_speed(
            f"F-score at {resolution}^3",
            implementation=lambda pair: compute_fscore(extract_surface(pair[0]), extract_surface(pair[1]), rng),
            baseline=lambda pair: compute_reference_fscore(*pair),
            inputs=[(np.roll(grid, 1, axis=1), grid) for grid in grids],
        )
    compare_speed(
        "solid voxelization at 128^3",
        implementation=lambda mesh: voxelize_mesh(mesh, [128]),
        baseline=lambda mesh: voxelize_with_trimesh(mesh.vertices, mesh.faces, 128),
        inputs=meshes,
    )


if __name__ == "__main__":
    main()
