"""Measure the colour error of reconstructions, on the side that the photo shows and on the opposite side.

Each mesh's first photo is reconstructed without matching. The unlit colour of each visible point of the ground-truth
mesh is compared with the colour of the reconstruction's nearest vertex. The baseline is the object's mean colour.
"""

import argparse
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

import cpg3d
from cpg3d.errors import UserError
from cpg3d.formats.meshes import MeshFiles, read_mesh
from cpg3d.geometry.camera import GLTF_ROTATION, look_at
from cpg3d.geometry.mesh import Mesh
from cpg3d.inference.photo_pairing import pair_photos
from cpg3d.inference.result import Reconstruction
from cpg3d.rendering.rasterizer import Fragments

AZIMUTH_OFFSETS = {"opposite side": 180, "photo's side": 0}
"""In degrees, relative to the photo's estimated camera."""
ELEVATION = 25
DISTANCE = 2.2
IMAGE_SIZE = 64


class ColourErrors(NamedTuple):
    """Mean absolute errors, on a scale of 255. The `rescaled` ones are measured at the target's mean brightness."""

    projected: float
    baseline: float
    rescaled_projected: float
    rescaled_baseline: float


def measure_errors(result: Reconstruction, target_mesh: Mesh, azimuth_offset: float) -> ColourErrors:
    assert result.camera is not None, "the model must estimate cameras"
    camera = look_at(result.camera.azimuth + azimuth_offset, ELEVATION, DISTANCE)
    target = Fragments.from_mesh(target_mesh, camera, IMAGE_SIZE)
    surface, _, vertex_colours = result.coloured_surface
    _, nearest_vertices = KDTree(surface.vertices).query(target.points)
    projected_colours = vertex_colours[nearest_vertices]
    mean_colour = np.asarray(result.view)[np.asarray(result.mask) > 127, :3].mean(axis=0) / 255

    def compute_error(colours: np.ndarray) -> float:
        return 255 * np.abs(colours - target.colours).mean()

    def rescale_brightness(colours: np.ndarray) -> np.ndarray:
        return colours * target.colours.mean() / colours.mean()

    return ColourErrors(
        projected=compute_error(projected_colours),
        baseline=compute_error(mean_colour),
        rescaled_projected=compute_error(rescale_brightness(projected_colours)),
        rescaled_baseline=compute_error(rescale_brightness(mean_colour)),
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.colour", description=__doc__)
    parser.add_argument("run", help="a run directory or a bundle")
    parser.add_argument("photos", type=Path, help="a directory of photos, as for `cpg3d evaluate --photos`")
    parser.add_argument("meshes", type=Path, help="a directory of their ground-truth meshes")
    arguments = parser.parse_args()

    model = cpg3d.load(arguments.run)
    errors: dict[str, list[ColourErrors]] = {label: [] for label in AZIMUTH_OFFSETS}
    for entry, [[photo]] in pair_photos(arguments.photos, arguments.meshes, together=1).items():
        try:
            result = model.reconstruct(photo, match=False)
            result.require_nonempty()
        except UserError as error:
            print(f"{photo}: {error}")
            continue
        target_mesh = read_mesh(MeshFiles(entry.path, entry.root), GLTF_ROTATION).fit_to_unit_cube()
        for label, azimuth_offset in AZIMUTH_OFFSETS.items():
            errors[label].append(measure_errors(result, target_mesh, azimuth_offset))

    print("mean absolute error, on a scale of 255")
    for label, shape_errors in errors.items():
        mean = ColourErrors(*np.mean(shape_errors, axis=0))
        print(
            f"{label}, {len(shape_errors)} shapes: {mean.projected:.1f}, baseline {mean.baseline:.1f}; "
            f"at the target's brightness {mean.rescaled_projected:.1f}, baseline {mean.rescaled_baseline:.1f}"
        )


if __name__ == "__main__":
    main()
