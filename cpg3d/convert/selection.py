"""Select the entries of a source to convert: by class, by excluded id, and by a limit for each class."""

from collections import defaultdict
from pathlib import Path

from cpg3d.config.convert import ConvertConfig, parse_class_limits, parse_class_renames
from cpg3d.convert.records import ShapeEntry
from cpg3d.convert.sources.mesh_layout import normalize_name
from cpg3d.convert.splits import compute_seeded_hash
from cpg3d.errors import UserError, wrap_errors
from cpg3d.runtime.logging import emit_warning, get_logger
from cpg3d.storage.shapenet import resolve_class_name

logger = get_logger(__name__)


def select_entries(entries: list[ShapeEntry], config: ConvertConfig) -> list[ShapeEntry]:
    """Return the selected `entries`, in their order. Raise `UserError` if there are none."""
    class_names = set(_resolve_class_names("--classes", config.classes or (), entries).values())
    class_limits = _resolve_class_values("--class-max-shapes", parse_class_limits(config.class_max_shapes), entries)
    # Excluded ids are looked up in all classes, so that a list may cover more than `classes`.
    if config.exclude or config.exclude_ids:
        entries = _remove_excluded_entries(entries, config)
    if class_names:
        entries = [entry for entry in entries if entry.category in class_names or entry.class_directory in class_names]
    if not entries:
        raise UserError(f"{config.root or config.source}: every shape is excluded")
    if config.max_shapes_per_class or class_limits:
        entries = _sample_each_class(entries, class_limits, config.max_shapes_per_class, config.seed)
    return entries


def resolve_class_renames(entries: list[ShapeEntry], config: ConvertConfig) -> dict[str, str]:
    """Return `config.rename_classes`, keyed by the categories of `entries`."""
    return _resolve_class_values("--rename-classes", parse_class_renames(config.rename_classes), entries)


def _resolve_class_values[T](flag: str, values: dict[str, T], entries: list[ShapeEntry]) -> dict[str, T]:
    """Return `values`, which are keyed by the class names of the option `flag`, by the categories of `entries`."""
    resolved_names = _resolve_class_names(flag, tuple(values), entries)
    return {
        entry.category: values[name]
        for name, resolved_name in resolved_names.items()
        for entry in entries
        if resolved_name in (entry.category, entry.class_directory)
    }


def _resolve_class_names(flag: str, names: tuple[str, ...], entries: list[ShapeEntry]) -> dict[str, str]:
    """Return the category or class directory that each of `names` denotes, directly or as a synset id."""
    categories = {entry.category for entry in entries}
    known_names = categories | {entry.class_directory for entry in entries}
    resolved_names = {name: resolve_class_name(name, known_names) for name in names}
    if unknown_names := set(resolved_names.values()) - known_names:
        raise UserError(f"{flag}: unknown class {min(unknown_names)}; the input has {', '.join(sorted(categories))}")
    return resolved_names


def _read_id_file(path: Path) -> list[str]:
    """Return the lines of `path`, except blank ones and those that start with `#`."""
    with wrap_errors(path, ValueError):
        lines = [line.strip() for line in path.read_text("utf-8-sig").splitlines()]
    return [line for line in lines if line and not line.startswith("#")]


def _remove_excluded_entries(entries: list[ShapeEntry], config: ConvertConfig) -> list[ShapeEntry]:
    listed_ids = [*config.exclude_ids, *(_read_id_file(config.exclude) if config.exclude else ())]
    excluded_names = set(map(normalize_name, listed_ids))
    matched_names = set()
    remaining_entries = []
    for entry in entries:
        # An id can include directories, as ModelNet's `train/bed_0001` does.
        ids = (entry.id, entry.id.rpartition("/")[2])
        prefixes = ("", f"{entry.category}/", f"{entry.class_directory}/")
        names = [prefix + shape_id for prefix in prefixes for shape_id in ids]
        if matches := excluded_names.intersection(map(normalize_name, names)):
            matched_names |= matches
        else:
            remaining_entries.append(entry)
    input_name = config.root or config.source
    logger.info(f"{input_name}: excluded {len(entries) - len(remaining_entries)} shapes")
    if unmatched_names := excluded_names - matched_names:
        emit_warning(
            f"{input_name}: {len(unmatched_names)} of the {len(excluded_names)} excluded ids name no shape, such as "
            f"{min(unmatched_names)}. An id here has the form {entries[0].id}"
        )
    return remaining_entries


def _sample_each_class(
    entries: list[ShapeEntry], class_limits: dict[str, int], default_limit: int | None, seed: int
) -> list[ShapeEntry]:
    """Keep the entries of each class with the lowest hashes, so that a higher limit selects a superset."""
    indices_by_class = defaultdict(list)
    for index, entry in enumerate(entries):
        indices_by_class[entry.category].append(index)
    selected_indices = []
    for category, indices in indices_by_class.items():
        indices.sort(key=lambda index: compute_seeded_hash(seed, f"sample/{entries[index].id}"))
        selected_indices += indices[: class_limits.get(category, default_limit)]
    return [entries[index] for index in sorted(selected_indices)]
