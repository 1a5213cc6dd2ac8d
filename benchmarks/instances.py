"""Measure the time and the memory of converting a GLB with many instances of one textured box."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import trimesh
from PIL import Image

VIEW_COUNT = 24
"""The converter's default number of views for a mesh."""


def write_instanced_boxes(path: Path, instance_count: int) -> None:
    rng = np.random.default_rng(0)
    texture = Image.fromarray(rng.integers(256, size=(16, 16, 3), dtype=np.uint8)).resize((256, 256))
    box = trimesh.creation.box()
    box.visual = trimesh.visual.TextureVisuals(uv=box.vertices[:, :2] + 0.5, image=texture)
    scene = trimesh.Scene()
    scene.geometry["box"] = box
    for index, position in enumerate(rng.integers(40, size=(instance_count, 3))):
        scene.graph.update(str(index), matrix=trimesh.transformations.translation_matrix(position), geometry="box")
    scene.export(path)


def measure_conversion(label: str, directory: Path) -> None:
    """Convert the one mesh in `directory` in a child process, and print its time and its peak memory."""
    options = ["--out", str(directory / "out"), "--no-priors"]
    command = [sys.executable, "-m", "cpg3d.shard", "meshes", str(directory), *options]
    start = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - start
    if status:
        sys.exit(f"{label}: the conversion failed")
    peak_gigabytes = usage.ru_maxrss / 1e6
    print(f"{label}: {seconds:.1f} s, {VIEW_COUNT / seconds:.0f} images/s, largest process {peak_gigabytes:.2f} GB")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.instances", description=__doc__)
    parser.add_argument("instance_counts", type=int, nargs="+", metavar="COUNT")
    for instance_count in parser.parse_args().instance_counts:
        with tempfile.TemporaryDirectory() as directory:
            write_instanced_boxes(Path(directory, "boxes.glb"), instance_count)
            measure_conversion(f"{instance_count} instances", Path(directory))


if __name__ == "__main__":
    main()
