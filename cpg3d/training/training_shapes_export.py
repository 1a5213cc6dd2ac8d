"""Recording in a run's bundle which shapes it is trained on, and under which terms."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from cpg3d.bundle.data_terms import get_data_terms
from cpg3d.bundle.format import TRAINING_SHAPES_FILE, find_bundle, load_record
from cpg3d.bundle.training_shapes import TrainingShapes, load_training_shapes
from cpg3d.errors import UserError
from cpg3d.runtime.files import rename_with_suffix
from cpg3d.runtime.logging import emit_warning
from cpg3d.storage.reader import DatasetReader
from cpg3d.storage.records import FormatVersionError


def export_training_shapes(
    bundle_directory: Path,
    reader: DatasetReader,
    excluded_classes: Sequence[str],
    init_from: Path | None,
    has_trained_model: bool,
) -> list[str]:
    """Write the shapes of this start, of the run's earlier starts and of `init_from`. Return their terms of use.

    The run's retriever was fitted on the same train split, so its shapes are included.
    """
    path = bundle_directory / TRAINING_SHAPES_FILE
    stored_shapes = load_stored_shapes(path) if has_trained_model else None
    if stored_shapes:
        shapes = stored_shapes.include_dataset(reader, excluded_classes)
    elif init_from:
        shapes = load_initial_shapes(init_from, reader, has_trained_model).include_dataset(reader, excluded_classes)
    else:
        shapes = TrainingShapes.from_dataset(reader, excluded_classes)
    if shapes is not stored_shapes:
        shapes = replace(shapes, data_terms=tuple(sorted({*shapes.data_terms, *get_data_terms(reader)})))
        shapes.save(path)
    return list(shapes.data_terms)


def load_stored_shapes(path: Path) -> TrainingShapes | None:
    """Return None if `path` is missing, or if it is damaged, in which case it is renamed."""
    if not path.exists():
        return None
    try:
        return TrainingShapes.load(path)
    except FormatVersionError:
        raise
    except UserError as error:
        emit_warning(f"{error}; it was renamed to {rename_with_suffix(path, '.damaged').name}")
        return None


def load_initial_shapes(init_from: Path, reader: DatasetReader, has_trained_model: bool) -> TrainingShapes:
    """Return the training shapes of `init_from`, which a run that has trained weights does not require."""
    try:
        directory = find_bundle(init_from)
        return load_training_shapes(directory, load_record(directory), reader)
    except UserError as error:
        if not has_trained_model:
            raise
        emit_warning(f"{error}; the leak check will lack the training shapes of train.init_from")
        return TrainingShapes.from_unknown()
