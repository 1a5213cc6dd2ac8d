"""Build a dataset from its sources: list, stage, assign, merge, write and publish."""

import importlib
import json
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cpg3d.config.convert import (
    AXIS_KEYS,
    DEFAULT_FRONT,
    DEFAULT_UP,
    ConvertConfig,
    DatasetConfig,
    MultiSourceConfig,
    parse_task,
)
from cpg3d.convert.assignment import assign_splits, compute_block_size, has_explicit_splits, needs_val_split
from cpg3d.convert.corruptions import add_corruptions, list_background_files
from cpg3d.convert.merging import AssignedSource, MergedShapes, merge_sources
from cpg3d.convert.output_directory import REJECTS_FILE, OutputDirectory
from cpg3d.convert.records import ShapeEntry
from cpg3d.convert.selection import resolve_class_renames, select_entries
from cpg3d.convert.staging import StagedShape, compute_fingerprint, stage_entry
from cpg3d.convert.writer import DataLayout, write_data_files
from cpg3d.errors import UserError
from cpg3d.migrations import DATASET_FORMAT
from cpg3d.runtime.files import atomic_path
from cpg3d.runtime.logging import emit_warning, get_logger
from cpg3d.runtime.processes import map_in_processes
from cpg3d.storage.manifest import (
    SINGLE_SOURCE_FORMAT_VERSION,
    SPLITS,
    Manifest,
    SourceRecord,
    combine_source_kinds,
    read_manifest,
    write_manifest,
)
from cpg3d.storage.reader import HASH_SPLIT_PREFIX

logger = get_logger(__name__)

EXPLICIT_SPLIT_NAMES = {
    "pix3d": "all test",
    "ogn": "OGN's lists",
    "meshes": "the folders train, val and test",
    "voxels": "the folders train, val and test",
}
"""The value of `Manifest.split` for each source whose input can specify the splits."""
STAGING_INDEPENDENT_KEYS = {
    *("out", "workers", "task", "overwrite", "priors", "retriever"),
    *("split", "classes", "rename_classes", "exclude", "exclude_ids", "licence", "weight"),
    *("max_shapes_per_class", "class_max_shapes", "held_out"),
}
"""Settings that do not affect a staged file, and may therefore change when a conversion is resumed."""
EMPTY_SPLIT_CONSEQUENCES = {
    "val": "training will keep its latest model, not its best",
    "test": "there is nothing to evaluate on",
}


class ListedSource(NamedTuple):
    name: str
    config: ConvertConfig
    entries: list[ShapeEntry]
    """The selected entries."""
    class_renames: dict[str, str]


type AttachPhotos = Callable[[ListedSource], ListedSource]
"""Returns a source whose entries also load the photos of `config.photos`, if it has any."""


class ImageProperties(NamedTuple):
    """The fields of the manifest that describe the views and the axes of the input."""

    image_size: int
    object_fill: float
    scenes: bool
    has_class_local_props: bool
    up: str
    front: str


def build_dataset(config: DatasetConfig, add_priors: Callable[[Path], object], attach_photos: AttachPhotos) -> None:
    """Convert the sources of `config` to a dataset at `config.out`, and call `add_priors` with the dataset's root.

    Staged files are kept until `add_priors` returns, so that the same command resumes after an interruption. With
    `config.task`, only that partition of the shapes is staged, and no dataset is written.
    """
    output = OutputDirectory(config.out, config.overwrite)
    output.check_writable()
    sources = []
    for name, source_config in config.get_source_configs().items():
        try:
            sources.append(attach_photos(list_source(name, source_config)))
        except UserError as error:
            if isinstance(config, MultiSourceConfig):
                raise UserError(f"sources.{name}: {error}") from error
            raise
    if config.task:
        output.create_work_directory()
        task_index, task_count = parse_task(config.task)
        for source in sources:
            for _ in _stage_entries(source.entries[task_index::task_count], output, source.config):
                pass
        return
    with output.acquire_locks():
        merged = merge_sources([convert_source(source, output) for source in sources], config.seed)
        properties = _describe_images(merged, sources[0].config)
        write_pending_dataset(output, merged, properties, sources[0].config)

        if not output.has_dataset:
            output.publish_dataset()
            add_priors(config.out)
        elif config.overwrite:
            # The existing dataset is replaced only once the new one is complete, including its priors.
            add_priors(output.pending_directory)
            output.publish_dataset()
        else:
            # An interrupted run has published this dataset already, unless the settings or inputs have changed since.
            published = read_manifest(output.path)
            pending = read_manifest(output.pending_directory)
            if published.files != pending.files or published.sources != pending.sources:
                output.raise_dataset_exists()
            add_priors(config.out)
        output.remove_work_directory()


def report_missing_textures(names: list[str]) -> None:
    if names:
        emit_warning(
            f"{len(names)} textures or material files are missing; plain colours replace them. First file: {names[0]}"
        )


def list_source(name: str, config: ConvertConfig) -> ListedSource:
    """List and check the input of `config`, without converting it."""
    for directory in (config.root, config.finer, config.renderings, config.backgrounds, config.photos):
        if directory and not directory.is_dir():
            raise UserError(f"{directory}: no such directory")
    # A conversion imports only the libraries of its own source.
    source_module = importlib.import_module(f"cpg3d.convert.sources.{config.source}")
    entries = source_module.list_entries(config)
    if not entries:
        raise UserError(f"{config.split or config.root}: no shapes found")
    class_renames = resolve_class_renames(entries, config)
    entries = select_entries(entries, config)
    if config.source == "voxels" and not config.resolutions:
        config = config.model_copy(update={"resolutions": source_module.detect_resolutions(entries)})
    if config.backgrounds or config.occlusion:
        entries = add_corruptions(entries, config)
    if config.source in ("meshes", "voxels"):
        _check_axes(name, entries, config)
    return ListedSource(name, config, entries, class_renames)


def convert_source(source: ListedSource, output: OutputDirectory) -> AssignedSource:
    """Stage the entries of `source`, and assign their splits as in a dataset of that source alone."""
    config = source.config
    results = list(_stage_entries(source.entries, output, config))
    shapes, rejections = assign_splits(source.entries, results, config)
    if not shapes:
        output.remove_unused_work_directory()
        raise UserError(f"none of the {len(results)} shapes could be converted. First error: {rejections[0].cause}")
    record = SourceRecord(
        name=source.name,
        kind=config.source,
        split=_describe_split(source.entries, config),
        weight=config.weight,
        licence=config.licence.strip(),
    )
    scene_seed = config.seed if config.generates_scenes else None
    return AssignedSource(record, shapes, rejections, source.class_renames, scene_seed)


def _check_axes(source_name: str, entries: list[ShapeEntry], config: ConvertConfig) -> None:
    # The other sources do not need the mesh readers that this module imports.
    from cpg3d.convert.axis_check import OrientedMesh, check_mesh_axes

    root = config.input_directory
    meshes = [OrientedMesh(entry.category, entry.inputs[0], root, entry.axes) for entry in entries if entry.axes]
    sheet_path = None if config.task else Path(f"{config.out.resolve()}-{source_name}-axes.png")
    check_mesh_axes(meshes, should_stop=config.check_axes, workers=config.workers, sheet_path=sheet_path)


def _stage_entries(
    entries: list[ShapeEntry], output: OutputDirectory, config: ConvertConfig
) -> Iterator[StagedShape | str]:
    # Each entry's own axes are in its cache key, so correcting one class does not convert the others again.
    settings_key = config.model_dump_json(exclude={*STAGING_INDEPENDENT_KEYS, *AXIS_KEYS})
    if config.backgrounds:
        settings_key += compute_fingerprint(list_background_files(config.backgrounds))
    stage = partial(stage_entry, staging_directory=output.staging_directory, settings_key=settings_key)
    return map_in_processes(stage, entries, config.workers, "converting shapes")


def _describe_split(entries: list[ShapeEntry], config: ConvertConfig) -> str:
    """Return the origin of the splits, for `Manifest.split`."""
    if config.split:
        return config.split.name
    if needs_val_split(entries, config):
        return f"the train and test directories, with val held out from train, seed {config.seed}"
    if has_explicit_splits(entries):
        return EXPLICIT_SPLIT_NAMES[config.source]
    return f"{HASH_SPLIT_PREFIX}, seed {config.seed}"


def _describe_source_splits(sources: list[SourceRecord]) -> str:
    """Return the value of `Manifest.split`. It starts with HASH_SPLIT_PREFIX only if every source's split does."""
    descriptions = list(dict.fromkeys(source.split for source in sources))
    if len(descriptions) == 1 or all(description.startswith(HASH_SPLIT_PREFIX) for description in descriptions):
        return "; ".join(descriptions)
    return "; ".join(f"{source.name}: {source.split}" for source in sources)


def _describe_images(merged: MergedShapes, first_config: ConvertConfig) -> ImageProperties:
    staged_shapes = [shape.staged for shape in merged.shapes]
    view_counts = np.array([staged.view_count for staged in staged_shapes])
    has_scenes = np.array([scene_input is not None for scene_input in merged.scene_inputs])
    return ImageProperties(
        image_size=max(staged.image_size for staged in staged_shapes),
        object_fill=float(np.median([staged.object_fill for staged in staged_shapes])),
        scenes=bool(2 * view_counts[has_scenes].sum() >= view_counts.sum()),
        has_class_local_props=bool(has_scenes.any()),
        up=first_config.up or DEFAULT_UP,
        front=first_config.front or DEFAULT_FRONT,
    )


def write_pending_dataset(
    output: OutputDirectory, merged: MergedShapes, properties: ImageProperties, config: ConvertConfig
) -> None:
    """Write the complete dataset, without priors, to `output.pending_directory`, and log its summary."""
    layout = DataLayout(
        classes=sorted({shape.category for shape in merged.shapes}),
        resolutions=config.stored_resolutions,
        image_size=properties.image_size,
        has_scenes=properties.scenes,
    )
    with atomic_path(output.pending_directory) as root:
        tar_names, files = write_data_files(root, merged, layout, config.workers)
        (root / REJECTS_FILE).write_text(json.dumps([item._asdict() for item in merged.rejections], indent=1))
        manifest = Manifest(
            format_version=SINGLE_SOURCE_FORMAT_VERSION if len(merged.sources) == 1 else DATASET_FORMAT.version,
            source=combine_source_kinds(source.kind for source in merged.sources),
            split=_describe_source_splits(merged.sources),
            classes=layout.classes,
            resolutions=layout.resolutions,
            tars=tar_names,
            block_shapes=compute_block_size(merged.shapes),
            rejected=Counter(rejection.split for rejection in merged.rejections),
            files=files,
            **properties._asdict(),
        )
        if manifest.get_sources() != merged.sources:
            manifest.sources = merged.sources
        write_manifest(root, manifest)
    output.link_feature_cache()
    _log_summary(merged, config.out, manifest.split)


def _format_split_counts(shape_counts: Counter[str]) -> str:
    return ", ".join(f"{shape_counts[split]} {split}" for split in SPLITS)


def _log_summary(merged: MergedShapes, root: Path, split_description: str) -> None:
    shapes = merged.shapes
    rejections = merged.rejections
    shape_counts = Counter(shape.split for shape in shapes)
    counts_by_class: dict[str, Counter[str]] = defaultdict(Counter)
    for shape in shapes:
        counts_by_class[shape.category][shape.split] += 1
    logger.info(f"{root}: {_format_split_counts(shape_counts)} shapes; split: {split_description}")
    if len(merged.sources) > 1:
        for source_index, source in enumerate(merged.sources):
            source_counts = Counter(shape.split for shape in shapes if shape.source_index == source_index)
            logger.info(f"  source {source.name}: {_format_split_counts(source_counts)}; weight {source.weight:g}")
    for category, class_counts in sorted(counts_by_class.items()):
        logger.info(f"  class {category}: {_format_split_counts(class_counts)}")
    for split, consequence in EMPTY_SPLIT_CONSEQUENCES.items():
        if shape_counts["train"] and not shape_counts[split]:
            emit_warning(f"the {split} split is empty, so {consequence}. Use --split to assign shapes to it")
    report_missing_textures([name for shape in shapes for name in shape.staged.missing_textures])
    if rejections:
        emit_warning(f"{len(rejections)} rejected, listed in {root / REJECTS_FILE}. First error: {rejections[0].cause}")
