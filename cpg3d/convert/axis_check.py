"""Check the axes of mesh or grid files on a sample of each class, before they are converted or added to a bank."""

import io
import shlex
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from cpg3d.config.schema import PRIOR_RESOLUTION
from cpg3d.convert.axes import ALL_AXES, Axes
from cpg3d.convert.orientation import ClassEvidence, References, choose_axes, collect_evidence, find_rejected_axes
from cpg3d.errors import UserError
from cpg3d.formats.input_errors import raise_if_resource_error
from cpg3d.formats.meshes import MeshFiles, read_mesh
from cpg3d.formats.voxels import GRID_SUFFIXES, read_grid_file
from cpg3d.geometry.camera import rotate_grid
from cpg3d.geometry.grids import max_pool_grid
from cpg3d.geometry.voxelize import voxelize_mesh
from cpg3d.rendering.previews import render_grid, tile_images
from cpg3d.runtime.files import iter_numbered_paths, write_atomic
from cpg3d.runtime.logging import emit_warning, get_logger
from cpg3d.runtime.processes import map_in_processes

logger = get_logger(__name__)

MAX_CLASS_SAMPLE_SIZE = 32
MIN_CLASS_SAMPLE_SIZE = 8
TOTAL_SAMPLE_SIZE = 2048
"""With many classes, each class's sample shrinks towards `MIN_CLASS_SAMPLE_SIZE` to stay near this total."""
MIN_WARNING_VOTE_FRACTION = 0.2
"""The fraction of a class's sample that must appear rotated for a warning."""
SHEET_COLUMN_COUNT = 5
SHEET_TITLE = "cpg3d axis check"
"""The PNG metadata that identifies a sheet, which the next check may replace."""
MAX_LISTED_CLASSES = 40
"""The limit on the sheet's rows, and on the class names in one log message."""


class OrientedMesh(NamedTuple):
    class_name: str
    """Empty for a mesh outside any class directory."""
    path: Path
    root: Path
    axes: Axes


class SampledMesh(NamedTuple):
    path: Path
    grid: np.ndarray
    """(32, 32, 32) booleans, in the file's coordinates."""


def check_mesh_axes(
    meshes: Sequence[OrientedMesh],
    should_stop: bool,
    workers: int | None = 1,
    get_references: Callable[[str], References] | None = None,
    sheet_path: Path | None = None,
) -> None:
    """Report each class that clearly has other axes, judged by a sample of `meshes`, which may be grid files.

    The report is a `UserError` if `should_stop` is set, and a warning otherwise. `get_references` takes a class name;
    the default returns procedural furniture. Invalid files are skipped, since the caller reports them.
    The sample's contact sheet is written to `sheet_path`. A report without it, or a stop, which must leave no output,
    uses a temporary file.
    """
    meshes_by_class = defaultdict(list)
    for mesh in meshes:
        meshes_by_class[mesh.class_name].append(mesh)
    given_axes = {name: _find_modal_axes([mesh.axes for mesh in group]) for name, group in meshes_by_class.items()}
    samples = _load_samples(meshes_by_class, given_axes, workers)
    if not samples:
        return
    evidence_by_class = {}
    for name, sample in samples.items():
        references = get_references(name) if get_references else References.from_grids()
        evidence_by_class[name] = collect_evidence([mesh.grid for mesh in sample], references)
    rejected_by_class = find_rejected_axes(evidence_by_class)
    wrong_classes = [name for name in samples if rejected_by_class[name][ALL_AXES.index(given_axes[name])]]
    other_classes = [name for name in samples if name not in wrong_classes]

    logger.info(f"checked the axes of {sum(map(len, samples.values()))} meshes; classes: {_format_classes(samples)}")
    if sheet_path or wrong_classes:
        sheet = _encode_sheet({name: samples[name] for name in wrong_classes + other_classes}, given_axes)
        sheet_path = _write_sheet(sheet, None if wrong_classes and should_stop else sheet_path)
        logger.info(f"contact sheet: {sheet_path}. Each shape should be upright, and seen from its front")
    for name in other_classes:
        _warn_about_rotated_meshes(samples[name], evidence_by_class[name], given_axes[name])
    if not wrong_classes:
        return

    chosen_axes = choose_axes({name: given_axes[name] for name in samples}, evidence_by_class, rejected_by_class)
    lines = [f"the meshes of {len(wrong_classes)} of {len(samples)} classes do not have the assumed axes:"]
    for name in wrong_classes[:MAX_LISTED_CLASSES]:
        lines.append(_describe_wrong_axes(name, given_axes[name], chosen_axes[name], rejected_by_class[name]))
    if len(set(chosen_axes.values())) > 1:
        lines.append("The classes differ, so check each one's front in the next contact sheet")
    lines.append(f"Use these axis options: {format_axis_options(given_axes | chosen_axes)}")
    if not should_stop:
        emit_warning("\n".join(lines))
        return
    lines.append(f"If the shapes in {sheet_path} are oriented correctly, pass --no-check-axes (check_axes=false)")
    raise UserError("\n".join(lines))


def format_axis_options(axes_by_class: Mapping[str, Axes]) -> str:
    """Return the command-line options that give each class its axes."""
    # Meshes without a class can only have the common axes.
    common_axes = axes_by_class.get("") or _find_modal_axes(list(axes_by_class.values()))
    arguments: list[str] = []
    for key, axis in common_axes._asdict().items():
        # argparse would take a separate `-y` for an option.
        arguments += [f"--{key}={axis}"] if axis.startswith("-") else [f"--{key}", axis.removeprefix("+")]
    for key, common_axis in common_axes._asdict().items():
        class_axes = {name: getattr(axes, key) for name, axes in sorted(axes_by_class.items())}
        assignments = [f"{name}={axis}" for name, axis in class_axes.items() if axis != common_axis]
        if assignments:
            arguments += [f"--class-{key}", *assignments]
    return shlex.join(arguments)


def _find_modal_axes(axes: Sequence[Axes]) -> Axes:
    return Counter(axes).most_common(1)[0][0]


def _load_samples(
    meshes_by_class: Mapping[str, list[OrientedMesh]], given_axes: Mapping[str, Axes], workers: int | None
) -> dict[str, list[SampledMesh]]:
    """Return a deterministic sample of each class's meshes that have its `given_axes`, without equal grids."""
    sample_size = TOTAL_SAMPLE_SIZE // max(len(meshes_by_class), 1)
    sample_size = min(max(sample_size, MIN_CLASS_SAMPLE_SIZE), MAX_CLASS_SAMPLE_SIZE)
    selected_meshes = []
    for name, meshes in sorted(meshes_by_class.items()):
        candidates = [mesh for mesh in meshes if mesh.axes == given_axes[name]]
        indices = np.random.default_rng(0).permutation(len(candidates))[:sample_size]
        selected_meshes += [candidates[index] for index in indices]

    samples: dict[str, list[SampledMesh]] = defaultdict(list)
    grids = list(map_in_processes(_load_grid, selected_meshes, workers, "checking axes"))
    for mesh, grid in zip(selected_meshes, grids, strict=True):
        if grid is not None and not any(np.array_equal(grid, other.grid) for other in samples[mesh.class_name]):
            samples[mesh.class_name].append(SampledMesh(mesh.path, grid))
    return dict(samples)


def _load_grid(oriented_mesh: OrientedMesh) -> np.ndarray | None:
    """Return the mesh's grid in the file's coordinates, or None if the file is invalid."""
    rotation = oriented_mesh.axes.rotation
    try:
        if oriented_mesh.path.suffix.lower() in GRID_SUFFIXES:
            return max_pool_grid(read_grid_file(oriented_mesh.path), PRIOR_RESOLUTION)
        mesh = read_mesh(MeshFiles(oriented_mesh.path, oriented_mesh.root), rotation)
    except UserError as error:
        raise_if_resource_error(error)
        return None
    return rotate_grid(voxelize_mesh(mesh, [PRIOR_RESOLUTION])[PRIOR_RESOLUTION], rotation.T)


def _encode_sheet(samples: Mapping[str, list[SampledMesh]], given_axes: Mapping[str, Axes]) -> bytes:
    """Return a PNG with a row for each class."""
    rows = []
    captions = []
    for name in list(samples)[:MAX_LISTED_CLASSES]:
        meshes = samples[name][:SHEET_COLUMN_COUNT]
        rows.append([render_grid(rotate_grid(mesh.grid, given_axes[name].rotation)) for mesh in meshes])
        captions.append([name] * len(meshes))
    metadata = PngInfo()
    metadata.add_text("Title", SHEET_TITLE)
    buffer = io.BytesIO()
    tile_images(rows, captions).save(buffer, "PNG", pnginfo=metadata)
    return buffer.getvalue()


def _write_sheet(png: bytes, preferred_path: Path | None) -> Path:
    """Write `png` to `preferred_path`, numbered if another file has that name, or else to a new temporary file."""
    if preferred_path:
        # The output directory may be writable although its parent is not.
        with suppress(UserError, OSError):
            path = next(path for path in iter_numbered_paths(preferred_path) if _is_replaceable(path))
            write_atomic(path, png)
            return path
    with tempfile.NamedTemporaryFile(prefix="cpg3d-axes-", suffix=".png", delete=False) as file:
        file.write(png)
    return Path(file.name)


def _is_replaceable(path: Path) -> bool:
    """Return whether `path` is unused, or is the sheet of an earlier check."""
    if not path.exists(follow_symlinks=False):
        return True
    with suppress(OSError), Image.open(path, formats=["PNG"]) as image:
        return image.info.get("Title") == SHEET_TITLE
    return False


def _format_class(class_name: str) -> str:
    return class_name or "(no class)"


def _format_classes(samples: Mapping[str, list[SampledMesh]]) -> str:
    names = [_format_class(name) for name in samples]
    if len(names) > MAX_LISTED_CLASSES:
        names[MAX_LISTED_CLASSES:] = [f"and {len(names) - MAX_LISTED_CLASSES} more"]
    return ", ".join(names)


def _describe_wrong_axes(class_name: str, given: Axes, chosen: Axes, rejected: np.ndarray) -> str:
    line = (
        f"  {_format_class(class_name)}: read as up {given.up}, front {given.front}; "
        f"the shapes fit up {chosen.up}, front {chosen.front}"
    )
    accepted = [axes for axes, is_rejected in zip(ALL_AXES, rejected, strict=True) if not is_rejected]
    if other_fronts := [axes.front for axes in accepted if axes.up == chosen.up and axes != chosen]:
        line += f" (or {', '.join(other_fronts)})"
    return line


def _warn_about_rotated_meshes(sample: list[SampledMesh], evidence: ClassEvidence, given: Axes) -> None:
    """Warn if part of a class appears rotated, which no option corrects, or if the class is too small for a stop."""
    is_rotated = evidence.reference_votes[:, ALL_AXES.index(given)].any(axis=1)
    if is_rotated.mean() >= MIN_WARNING_VOTE_FRACTION:
        emit_warning(
            f"{is_rotated.sum()} of {len(sample)} sampled meshes of a class may not have up {given.up} and front "
            f"{given.front}, such as {sample[is_rotated.argmax()].path}"
        )
