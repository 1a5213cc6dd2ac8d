"""Copying the dataset's retriever and bank into a run's bundle."""

import shutil
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from torch import Tensor

from cpg3d.bundle.data_terms import is_shapenet_shape
from cpg3d.bundle.format import RETRIEVER_FILE, WEIGHTS_FILE, find_bundle, read_retriever_summary
from cpg3d.config.schema import PRIOR_RESOLUTION
from cpg3d.errors import UserError
from cpg3d.geometry.grids import max_pool_grid, unpack_grids
from cpg3d.retrieval.bank import Bank, BankItem
from cpg3d.retrieval.retriever import read_retriever, read_retriever_weights, save_retriever
from cpg3d.runtime.files import atomic_path, rename_with_suffix, sync_to_disk
from cpg3d.runtime.logging import emit_warning
from cpg3d.storage.reader import HASH_SPLIT_PREFIX, DatasetReader
from cpg3d.storage.records import FormatVersionError, is_same_state


def export_retriever(
    bundle_directory: Path, reader: DatasetReader, prior_set: str, resolution: int, init_from: Path | None
) -> None:
    """Write the retriever of `prior_set` to the bundle, with its bank's grids at the model's `resolution`.

    A valid retriever in the bundle is kept, with any edits to its bank. A new run inherits the bank of `init_from`.
    A benchmark's val and test shapes are omitted.
    """
    source_path = reader.fetch_retriever(prior_set)
    target_path = bundle_directory / RETRIEVER_FILE
    priors = reader.manifest.priors[prior_set]
    has_weights = (bundle_directory / WEIGHTS_FILE).exists()

    # Only a bank that supports matching has finer grids, or val and test shapes.
    needs_editing = priors.settings.get("match") and (
        resolution != PRIOR_RESOLUTION or find_benchmark_items(read_retriever_summary(source_path)[1], reader)
    )
    if not (init_from or needs_editing or has_weights or target_path.exists()):
        # A large bank has gigabytes, so its checksum is verified concurrently with the copy.
        with atomic_path(target_path) as scratch_path, ThreadPoolExecutor(1) as executor:
            verification = executor.submit(reader.verify_files, priors.files)
            shutil.copyfile(source_path, scratch_path)
            sync_to_disk(scratch_path)
            verification.result()
        return

    reader.verify_files(priors.files)
    if target_path.exists():
        problem = verify_exported_retriever(target_path, source_path)
        if problem is None:
            return
        damaged_path = rename_with_suffix(target_path, ".damaged")
        emit_warning(f"{problem}; it was renamed to {damaged_path.name}")

    settings, weights, bank = read_retriever(source_path)
    if has_weights:
        emit_warning(f"{target_path} is restored from the dataset; changes by `cpg3d bank` must be made again")
    elif init_from:
        bank = choose_initial_bank(bank, weights, init_from)
    if benchmark_indices := find_benchmark_items(bank.items, reader):
        bank = bank.select_items([index for index in range(len(bank.items)) if index not in benchmark_indices])
    resize_bank_grids(bank, reader, resolution)
    save_retriever(target_path, settings, weights, bank)


def find_benchmark_items(items: Sequence[BankItem], reader: DatasetReader) -> set[int]:
    """Return the indices of the `items` that are a benchmark's val or test shapes, which a bundle never includes.

    A source is a benchmark if it has a split of its own or is ShapeNet. Any other is the user's catalogue, all of
    whose shapes must be matchable.
    """
    benchmark_shapes = set()
    for shape in np.flatnonzero(reader.splits != "train").tolist():
        source = reader.sources[reader.shape_sources[shape]]
        if not source.split.startswith(HASH_SPLIT_PREFIX) or is_shapenet_shape(reader, shape):
            benchmark_shapes.add((reader.get_category(shape), reader.ids[shape]))
    return {
        index
        for index, item in enumerate(items)
        if item.split in ("val", "test") and (item.category, item.id) in benchmark_shapes
    }


def verify_exported_retriever(path: Path, source_path: Path) -> str | None:
    """Return None if `path` loads and has the weights of `source_path`, or else a description of the problem."""
    try:
        if is_same_state(read_retriever_weights(path), read_retriever_weights(source_path)):
            return None
    except FormatVersionError:
        raise
    except UserError as error:
        return str(error)
    return f"{path} is not the retriever of this run's priors"


def choose_initial_bank(dataset_bank: Bank, weights: dict[str, Tensor], init_from: Path) -> Bank:
    """Return the bank of `init_from` if its retriever has `weights`, or else `dataset_bank`.

    A bank's embeddings are valid only for the retriever weights that computed them.
    """
    path = find_bundle(init_from) / RETRIEVER_FILE
    if not path.exists():
        return dataset_bank
    _, initial_weights, initial_bank = read_retriever(path)
    if is_same_state(initial_weights, weights):
        return initial_bank
    dataset_ids = {item.id for item in dataset_bank.items}
    missing_ids = [item.id for item in initial_bank.items if item.id not in dataset_ids]
    if missing_ids:
        emit_warning(
            f"this run has its dataset's bank, which lacks {len(missing_ids)} shapes of the bank of {init_from}, "
            f"such as {missing_ids[-1]}. `cpg3d bank add` adds meshes to it"
        )
    return dataset_bank


def resize_bank_grids(bank: Bank, reader: DatasetReader, resolution: int) -> None:
    """Max-pool grids above `resolution`. If the bank supports matching, reload coarser ones from the dataset.

    A matched shape is returned at the model's resolution, so the bundle needs that resolution and no higher one.
    """
    shape_indices = {(reader.get_category(index), shape_id): index for index, shape_id in enumerate(reader.ids)}
    grid_reader = reader.get_grid_reader(resolution)
    supports_matching = "keys" in bank.rows
    for item_index, item in enumerate(bank.items):
        if item.resolution > resolution:
            bank.set_grid(item_index, max_pool_grid(bank.get_grid(item_index), resolution))
        elif item.resolution < resolution and supports_matching and item.split != "added":
            packed_grid = grid_reader.read(np.array(shape_indices[item.category, item.id]))
            bank.set_grid(item_index, unpack_grids(packed_grid))
