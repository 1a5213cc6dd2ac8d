"""`shard info`: a dataset's shape counts, and a contact sheet of random shapes."""

from pathlib import Path

import numpy as np
from PIL import Image

from cpg3d.config.schema import PRIOR_RESOLUTION
from cpg3d.geometry.grids import unpack_grids
from cpg3d.rendering.previews import render_grid, tile_images
from cpg3d.runtime.console import Table
from cpg3d.runtime.files import atomic_path
from cpg3d.runtime.logging import get_logger
from cpg3d.storage.manifest import SPLITS
from cpg3d.storage.reader import DatasetReader

logger = get_logger(__name__)

SHEET_ROW_COUNT = 12
SHEET_VIEW_COUNT = 3
SHEET_PRIOR_COUNT = 3


def show_dataset_info(root: Path, sheet_path: Path) -> None:
    """Print the counts and settings of the dataset at `root`, and write its contact sheet to `sheet_path` as a PNG."""
    dataset = DatasetReader(root)
    manifest = dataset.manifest
    _build_count_table(dataset).print_rows()
    with atomic_path(sheet_path) as scratch_path:
        _render_contact_sheet(dataset).save(scratch_path, "PNG")
    logger.info(f"source {manifest.source}; split: {manifest.split}; {sum(manifest.rejected.values())} rejected")
    for source_index, source in enumerate(manifest.sources):
        shape_count = np.count_nonzero(dataset.shape_sources == source_index)
        description = f"  {source.name} ({source.kind}): {shape_count} shapes, weight {source.weight:g}"
        logger.info(f"{description}. {source.licence}" if source.licence else description)
    logger.info(
        f"{len(dataset.view_index)} views of {manifest.image_size} pixels; grids of {manifest.resolutions}; "
        f"priors: {', '.join(manifest.priors) or 'none'}"
    )
    logger.info(
        f"{sheet_path}: each row shows views, the grid at each resolution from the front, and the first view's priors"
    )


def _build_count_table(dataset: DatasetReader) -> Table:
    """Return the number of shapes of each class in each split."""
    classes = dataset.manifest.classes
    split_labels = [dataset.labels[dataset.get_split_shapes(split)] for split in SPLITS]
    counts = np.stack([np.bincount(labels, minlength=len(classes)) for labels in split_labels], axis=1)
    rows = [[name, *map(str, class_counts)] for name, class_counts in zip(classes, counts, strict=True)]
    rows.append(["all", *map(str, counts.sum(axis=0))])
    return Table(["class", *SPLITS], rows)


def _render_contact_sheet(dataset: DatasetReader) -> Image.Image:
    manifest = dataset.manifest
    grid_readers = {resolution: dataset.get_grid_reader(resolution) for resolution in manifest.resolutions}
    prior_indices = None
    if manifest.priors:
        newest_prior_set = list(manifest.priors)[-1]
        # (views, 2, priors). Index 0 of the second axis is the view without mirroring.
        prior_indices = dataset.read_prior_indices(newest_prior_set)
    rows = []
    for shape_index in np.random.default_rng(0).permutation(len(dataset.ids))[:SHEET_ROW_COUNT]:
        first_view = dataset.first_views[shape_index]
        images = dataset.read_images(first_view + np.arange(SHEET_VIEW_COUNT) % dataset.view_counts[shape_index])
        packed_grids = [reader.read(np.array(shape_index)) for reader in grid_readers.values()]
        if prior_indices is not None:
            packed_grids.extend(grid_readers[PRIOR_RESOLUTION].read(prior_indices[first_view, 0, :SHEET_PRIOR_COUNT]))
        view_tiles = [Image.fromarray(image) for image in images]
        grid_tiles = [render_grid(unpack_grids(grid)) for grid in packed_grids]
        rows.append(view_tiles + grid_tiles)
    return tile_images(rows)
