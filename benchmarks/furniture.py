"""Build the Furniture benchmark's meshes, split and credits from Sweet Home 3D's libraries.

furniture.csv lists each model's path in its library, its rotation, size, author and licence. Its classes are
model-labelled, from the models' names.
"""

import argparse
import csv
import json
import shutil
import subprocess
import tempfile
import zipfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import trimesh

from cpg3d.errors import UserError, exit_on_error, wrap_errors
from cpg3d.runtime.console import console
from cpg3d.runtime.files import atomic_path
from cpg3d.runtime.logging import emit_warning, print_warnings
from cpg3d.runtime.processes import map_in_processes
from cpg3d.storage.manifest import SPLITS

CATALOGUE_PATH = Path(__file__).with_suffix(".csv")
DEBIAN_PACKAGES = ("sweethome3d", "sweethome3d-furniture")

Row = dict[str, str]
"""A row of the catalogue. Its `path` is the library's name, a slash, and the model's path in that archive."""


class ExportTask(NamedTuple):
    row: Row
    source_path: Path
    output_path: Path


def download_libraries(directory: Path) -> Path:
    """Extract Debian's packages into `directory`, and return the subdirectory that contains the libraries."""
    subject = "cannot download Debian's packages (run `apt-get update`, or pass LIBRARIES)"
    with wrap_errors(subject, subprocess.SubprocessError):
        subprocess.run(["apt-get", "download", "--quiet", *DEBIAN_PACKAGES], cwd=directory, check=True)
        for package in directory.glob("*.deb"):
            subprocess.run(["dpkg-deb", "--extract", package, directory], check=True)
    return directory / "usr/share/sweethome3d"


def extract_libraries(library_directory: Path, rows: list[Row], output_directory: Path) -> None:
    """Extract each library to a subdirectory. An archive is identified by its members, not by its file name."""
    libraries_by_member = {}
    for row in rows:
        library, member = row["path"].split("/", 1)
        libraries_by_member[member] = library
    for path in sorted([*library_directory.rglob("*.sh3f"), *library_directory.rglob("*.jar")]):
        if not path.is_file():
            continue
        with wrap_errors(path, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
            libraries = {libraries_by_member[name] for name in archive.namelist() if name in libraries_by_member}
            for library in libraries:
                archive.extractall(output_directory / library)


def export_mesh(task: ExportTask) -> None:
    """Write one model as a GLB in metres, with +y up and its front at +z."""
    scene = trimesh.load_scene(task.source_path, process=False)
    for name, geometry in list(scene.geometry.items()):
        if not isinstance(geometry, trimesh.Trimesh):
            scene.delete_geometry(name)
    rotation = np.eye(4)
    if rotation_entries := task.row["rotation"].split():
        rotation[:3, :3] = np.array(rotation_entries, float).reshape(3, 3)
    scene.apply_transform(rotation)
    size_metres = np.array(task.row["size"].split(), float) / 100
    axis_scales = size_metres / scene.extents.clip(min=1e-9)
    scene.apply_transform(np.diag([*axis_scales, 1]))
    task.output_path.parent.mkdir(parents=True, exist_ok=True)
    scene.export(task.output_path)


def build_split(rows: list[Row]) -> list[dict[str, object]]:
    """Return the content of a split file in Pix2Vox's format."""
    ids_by_class: dict[str, dict[str, list[str]]] = {row["class"]: {split: [] for split in SPLITS} for row in rows}
    for row in rows:
        ids_by_class[row["class"]][row["split"]].append(row["id"])
    return [{"taxonomy_id": name, **ids_by_split} for name, ids_by_split in ids_by_class.items()]


def build_benchmark(output_directory: Path, library_directory: Path | None) -> None:
    if output_directory.exists():
        raise UserError(f"{output_directory}: the output directory already exists")
    rows = list(csv.DictReader(CATALOGUE_PATH.read_text("utf-8").splitlines()))
    with tempfile.TemporaryDirectory() as scratch_directory, atomic_path(output_directory) as staging_directory:
        library_directory = library_directory or download_libraries(Path(scratch_directory))
        model_directory = Path(scratch_directory, "models")
        extract_libraries(library_directory, rows, model_directory)
        available_rows = [row for row in rows if (model_directory / row["path"]).is_file()]
        if not available_rows:
            raise UserError(f"{library_directory}: contains none of Sweet Home 3D's libraries")
        tasks = []
        for row in available_rows:
            output_path = staging_directory / "meshes" / row["class"] / f"{row['id']}.glb"
            tasks.append(ExportTask(row, model_directory / row["path"], output_path))
        list(map_in_processes(export_mesh, tasks, None, "writing meshes"))
        (staging_directory / "split.json").write_text(json.dumps(build_split(available_rows), indent=1))
        shutil.copyfile(CATALOGUE_PATH, staging_directory / "credits.csv")

    incomplete_libraries = sorted({row["path"].split("/")[0] for row in rows if row not in available_rows})
    if incomplete_libraries:
        emit_warning(f"models of {', '.join(incomplete_libraries)} are missing, so scores will differ from Furniture's")
    console.print(
        f"{output_directory}: {len(available_rows)} of {len(rows)} meshes. credits.csv lists their authors and licences"
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.furniture", description=__doc__)
    parser.add_argument("output_directory", type=Path, metavar="OUT")
    parser.add_argument(
        "library_directory",
        type=Path,
        nargs="?",
        metavar="LIBRARIES",
        help="a directory with the .sh3f files and the program's jar; default: download Debian's packages",
    )
    arguments = parser.parse_args()
    build_benchmark(arguments.output_directory, arguments.library_directory)


if __name__ == "__main__":
    with exit_on_error(), print_warnings():
        main()
