"""`shard add`: add meshes to a dataset.

Shape indices run through the splits, so every file is written again. The existing shapes' images and grids are copied
byte for byte, and need none of their input files.
"""

import json
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import numpy as np

from cpg3d.config.convert import DEFAULT_FRONT, DEFAULT_UP, AddConfig, ConvertConfig
from cpg3d.convert.assignment import AssignedShape, Rejection
from cpg3d.convert.build import AttachPhotos, ImageProperties, convert_source, list_source, write_pending_dataset
from cpg3d.convert.merging import AssignedSource, merge_sources
from cpg3d.convert.output_directory import REJECTS_FILE, OutputDirectory
from cpg3d.convert.records import EncodedView, LoadedShape, ShapeEntry
from cpg3d.convert.sources.mesh_layout import normalize_name
from cpg3d.convert.sources.meshes import describe_mesh_origin
from cpg3d.convert.staging import stage_entry
from cpg3d.errors import UserError, wrap_errors
from cpg3d.formats.meshes import MeshFiles, read_mesh
from cpg3d.geometry.grids import unpack_grids
from cpg3d.runtime.files import remove_path
from cpg3d.runtime.logging import emit_warning, get_logger
from cpg3d.runtime.processes import map_in_processes
from cpg3d.storage.manifest import SourceRecord, compute_fingerprint
from cpg3d.storage.reader import DatasetReader

logger = get_logger(__name__)


def extend_dataset(config: AddConfig, add_priors: Callable[[Path], object], attach_photos: AttachPhotos) -> None:
    """Replace the dataset `config.out` with one that also has the meshes of `config.root`.

    `add_priors` is called with the root of the new dataset, while the existing one is still unchanged.
    """
    output = OutputDirectory(config.out, overwrite=True, operation="`shard add`")
    # The manifest is absent if an interrupted run was publishing. `acquire_locks` completes that.
    if not output.is_resuming:
        DatasetReader(config.out)
    output.check_writable()
    with output.acquire_locks():
        try:
            has_new_shapes = _write_extended_dataset(config, output, attach_photos)
        except UserError:
            output.remove_unused_work_directory()
            raise
        finally:
            _open_dataset.cache_clear()
        if has_new_shapes:
            add_priors(output.pending_directory)
            output.publish_dataset()
        else:
            logger.info(f"{config.out} is unchanged")
        output.remove_work_directory()


@cache
def _open_dataset(root: Path) -> DatasetReader:
    """Forked workers inherit the reader through this cache, so that it is not pickled with each task."""
    return DatasetReader(root)


def _write_extended_dataset(config: AddConfig, output: OutputDirectory, attach_photos: AttachPhotos) -> bool:
    """Write the pending dataset and return True, or return False if it would have no new shape."""
    dataset = _open_dataset(config.out)
    previous_record = next((source for source in dataset.sources if source.name == config.name), None)
    if previous_record and previous_record.kind != config.source:
        raise UserError(f"{config.out}: its source {config.name} is {previous_record.kind}, not meshes; change --name")
    source = list_source(config.name, _build_source_config(config, dataset))
    new_entries = _remove_stored_meshes(source.entries, dataset, source.config)
    if config.photos and len(new_entries) < len(source.entries):
        emit_warning("a mesh that is in the dataset already gets no photos; `shard meshes --photos` converts it again")
    if not new_entries:
        return False
    added = convert_source(attach_photos(source._replace(entries=new_entries)), output)
    if previous_record:
        added = replace(added, record=_merge_records(previous_record, added.record, config))

    merged = merge_sources([*_stage_stored_sources(dataset, output, config.workers), added], config.seed)
    if len(merged.shapes) == len(dataset.ids):
        remove_path(output.staging_directory)
        raise UserError(f"{config.root}: no mesh can be added. Last error: {merged.rejections[-1].cause}")
    properties = ImageProperties._make(getattr(dataset.manifest, name) for name in ImageProperties._fields)
    write_pending_dataset(output, merged, properties, source.config)
    logger.info(f"added {len(merged.shapes) - len(dataset.ids)} shapes to source {config.name}")
    return True


def _build_source_config(config: AddConfig, dataset: DatasetReader) -> ConvertConfig:
    """Return the settings that convert the new meshes like the shapes of `dataset`."""
    manifest = dataset.manifest
    values = {key: getattr(config, key) for key in config.model_fields_set - {"name"}}
    values["source"] = config.source
    values["resolutions"] = manifest.resolutions
    values["style"] = config.style or ("photo" if manifest.scenes else "r2n2")
    if not config.up and not config.front and (manifest.up, manifest.front) != (DEFAULT_UP, DEFAULT_FRONT):
        # The manifest's axes are those of the first source, and say nothing about files of other formats.
        origins = map(dataset.get_mesh_origin, np.flatnonzero(dataset.shape_sources == 0).tolist())
        suffixes = {Path(origin["source"]).suffix.lower() for origin in origins if origin}
        if any(path.suffix.lower() in suffixes for path in config.input_directory.rglob("*")):
            logger.info(f"reading the meshes with the dataset's axes: up {manifest.up}, front {manifest.front}")
            values |= {"up": manifest.up, "front": manifest.front}
    return ConvertConfig.model_validate(values)


def _merge_records(previous: SourceRecord, added: SourceRecord, config: AddConfig) -> SourceRecord:
    """Return the record of a source that `added` extends. Its terms of use accumulate."""
    record = previous.model_copy()
    if "weight" in config.model_fields_set:
        record.weight = added.weight
    if added.licence not in previous.licence:
        record.licence = f"{previous.licence} {added.licence}".strip()
    if added.split not in previous.split:
        record.split = f"{previous.split}; {added.split}"
    return record


def _remove_stored_meshes(entries: list[ShapeEntry], dataset: DatasetReader, config: ConvertConfig) -> list[ShapeEntry]:
    """Return the entries except those whose file name and digest are those of a stored shape."""
    digests_by_name = defaultdict(set)
    for origin in filter(None, map(dataset.get_mesh_origin, range(len(dataset.ids)))):
        digests_by_name[Path(origin["source"]).name].add(origin["digest"])
    file_names = [normalize_name(entry.inputs[0].name) for entry in entries]
    indices = [index for index, name in enumerate(file_names) if name in digests_by_name]
    if not indices:
        return entries
    compute_digest = partial(_compute_mesh_digest, config.input_directory)
    digests = map_in_processes(
        compute_digest, [entries[index] for index in indices], config.workers, "comparing meshes"
    )
    stored_indices = {
        index for index, digest in zip(indices, digests, strict=True) if digest in digests_by_name[file_names[index]]
    }
    logger.info(f"{len(stored_indices)} of the {len(entries)} meshes are in the dataset already")
    return [entry for index, entry in enumerate(entries) if index not in stored_indices]


def _compute_mesh_digest(root: Path, entry: ShapeEntry) -> str | None:
    """Return None if the mesh cannot be read. Staging then reports the cause."""
    if not entry.axes:
        return None
    path = entry.inputs[0]
    try:
        mesh = read_mesh(MeshFiles(path, root), entry.axes.rotation)
    except UserError:
        return None
    return describe_mesh_origin(mesh, path, root)["digest"]


def _stage_stored_sources(dataset: DatasetReader, output: OutputDirectory, workers: int | None) -> list[AssignedSource]:
    """Copy the shapes of `dataset` to staged files, and return its sources. The first has all its rejections."""
    entries = [
        ShapeEntry(
            category=dataset.get_category(shape),
            id=shape_id,
            split=str(dataset.splits[shape]),
            load=partial(_load_stored_shape, dataset.root, shape),
            seed=shape,
        )
        for shape, shape_id in enumerate(dataset.ids)
    ]
    fingerprint = compute_fingerprint(dataset.manifest.files)
    stage = partial(stage_entry, staging_directory=output.staging_directory, settings_key=fingerprint)
    results = list(map_in_processes(stage, entries, workers, "copying the existing shapes"))
    sources = [AssignedSource(record, shapes=[], rejections=[], is_stored=True) for record in dataset.sources]
    for shape, (entry, staged) in enumerate(zip(entries, results, strict=True)):
        if isinstance(staged, str):
            raise UserError(f"{staged}. `{dataset.format_command('verify')}` lists all damage")
        split = str(dataset.splits[shape])
        assigned_shape = AssignedShape(split, entry.category, entry.id, staged, is_split_explicit=True)
        sources[dataset.shape_sources[shape]].shapes.append(assigned_shape)
    rejects_path = dataset.root / REJECTS_FILE
    if rejects_path.exists():
        with wrap_errors(f"{rejects_path} is damaged", ValueError, TypeError):
            sources[0].rejections.extend(Rejection(**item) for item in json.loads(rejects_path.read_bytes()))
    return sources


def _load_stored_shape(root: Path, shape: int) -> LoadedShape:
    dataset = _open_dataset(root)
    manifest = dataset.manifest
    grids = {
        resolution: unpack_grids(dataset.get_grid_reader(resolution).read(np.array(shape)))
        for resolution in manifest.resolutions
    }
    views = [
        EncodedView(
            png=dataset.read_view_png(view),
            image_size=manifest.image_size,
            object_fill=manifest.object_fill,
            camera=dataset.cameras[view].astype(float),
            tags=tuple(dataset.tags[view]),
        )
        for view in dataset.get_shape_views(np.array([shape]))
    ]
    templates = dataset.read_templates_png(shape) if dataset.template_mask[shape] else None
    return LoadedShape(grids, views, origin=dataset.get_mesh_origin(shape), templates=templates)
