"""Reading a converted dataset, directly or through a node's cache."""

import json
import shlex
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cpg3d.config.paths import Url
from cpg3d.config.schema import PRIOR_RESOLUTION
from cpg3d.errors import UserError
from cpg3d.geometry.grids import compute_box_diagonals
from cpg3d.migrations import migrate_cameras
from cpg3d.runtime.files import lock_dataset_file
from cpg3d.runtime.logging import emit_warning
from cpg3d.storage.cache import DatasetFiles, FileCache
from cpg3d.storage.manifest import find_damaged_files, read_manifest
from cpg3d.storage.shapenet import get_global_id, resolve_class_name
from cpg3d.storage.tars import decode_png, read_png
from cpg3d.storage.volumes import ZARR_STORE, GridReader, read_prior_indices

SHAPES_FILE = "shapes.json"
VIEW_INDEX_FILE = "views.npy"
TEMPLATE_INDEX_FILE = "templates/index.npy"
PRIOR_WORK_DIRECTORY = ".features.tmp"
"""The intermediate files of a `shard priors` that has not finished."""
HASH_SPLIT_PREFIX = "hash of the id"
"""The start of `Manifest.split` if the conversion made the split itself."""
CLEAR_CHAIRS_TAG = "clear chairs"
"""The tag of the views in the Pix3D benchmark."""
MESH_ORIGIN_KEYS = ("source", "size", "digest")
SOURCE_INDEX_KEY = "source_index"
"""The key of a shape's record with its index in `Manifest.sources`. It is omitted for index 0."""
FEATURE_CACHE_DIRECTORY = "features"
"""Backbone features by image content. They are not in the manifest, and outlive the replacement of a dataset."""


class _ShapeRow(NamedTuple):
    id: str
    label: int
    split: str
    view_count: int
    source_index: int


def _to_shape_row(record: dict[str, Any]) -> _ShapeRow:
    return _ShapeRow(record["id"], record["label"], record["split"], record["views"], record.get(SOURCE_INDEX_KEY, 0))


class DatasetReader:
    """Shape indices run through train, val and test in that order. View indices run through each shape in turn."""

    def __init__(self, root: Path, cache: FileCache | None = None) -> None:
        self.root = root
        self.manifest = read_manifest(root)
        manifest_files = self.manifest.get_all_files()
        self.files = DatasetFiles(root, manifest_files, cache)
        index_files = [name for name in (SHAPES_FILE, VIEW_INDEX_FILE, TEMPLATE_INDEX_FILE) if name in manifest_files]
        self.verify_files(manifest_files, checksums=False)
        self.verify_files(index_files)

        # Each record is parsed to a tuple, since a million dicts would take several times the memory.
        rows = json.loads(self.files.fetch_file(SHAPES_FILE).read_bytes(), object_hook=_to_shape_row)
        self.ids: list[str] = [row.id for row in rows]
        """Two sources never share an id: the later source's shape is stored as `SOURCE/ID`."""
        self.labels = np.array([row.label for row in rows])
        self.splits = np.array([row.split for row in rows])
        self.shape_sources = np.array([row.source_index for row in rows])
        """For each shape, its index in `sources`."""
        self.sources = self.manifest.get_sources()
        self.view_counts = np.array([row.view_count for row in rows])
        self.first_views = np.cumsum(self.view_counts) - self.view_counts
        """For each shape, the index of its first view."""
        self.view_shapes = np.repeat(np.arange(len(rows)), self.view_counts)
        """For each view, the index of its shape."""
        self.view_index = np.asarray(np.load(self.files.fetch_file(VIEW_INDEX_FILE), mmap_mode="r"))
        """For each view, a row of `tars.VIEW_INDEX_DTYPE`."""
        self.grid_readers: dict[int, GridReader] = {}

    def verify_files(self, names: Iterable[str], checksums: bool = True) -> None:
        """Raise UserError at the first damaged file. A cache verifies each file as it fetches it instead."""
        if self.files.cache:
            return
        files = [(name, self.files.manifest_files[name]) for name in names]
        if problem := next(find_damaged_files(self.root, files, checksums), None):
            raise UserError(f"{problem}. `{self.format_command('verify')}` lists all damage")

    def acquire_shared_lock(self) -> AbstractContextManager[None]:
        """Return a context in which no conversion can replace a local dataset."""
        if isinstance(self.root, Url):
            return nullcontext()
        return lock_dataset_file(self.root / SHAPES_FILE)

    def format_command(self, subcommand: str) -> str:
        """Return the `shard` command line for this dataset, for use in messages."""
        return f"python -m cpg3d.shard {subcommand} {shlex.quote(str(self.root))}"

    # Sources

    @property
    def source_names(self) -> list[str]:
        return [source.name for source in self.sources]

    @property
    def source_weights(self) -> list[float]:
        return [source.weight for source in self.sources]

    @property
    def licences(self) -> list[str]:
        """The distinct terms of use that the sources state."""
        return list(dict.fromkeys(source.licence for source in self.sources if source.licence))

    def get_source_kind(self, shape: int) -> str:
        """Return the kind of input that the shape was converted from, such as "meshes" or "voxels"."""
        return self.sources[self.shape_sources[shape]].kind

    # Shapes and classes

    @cached_property
    def shape_records(self) -> list[dict[str, Any]]:
        """Every stored field of each shape. Training does not load these."""
        return json.loads(self.files.fetch_file(SHAPES_FILE).read_bytes())

    def get_mesh_origin(self, shape: int) -> dict[str, Any]:
        """Return the path, size and digest of the shape's mesh file. Empty if it was not converted from one."""
        return {key: value for key, value in self.shape_records[shape].items() if key in MESH_ORIGIN_KEYS}

    def get_category(self, shape: int) -> str:
        return self.manifest.classes[self.labels[shape]]

    def get_global_ids(self, shapes: Iterable[int]) -> list[str | None]:
        global_ids = []
        for shape in shapes:
            source = self.sources[self.shape_sources[shape]]
            global_ids.append(get_global_id(source.kind, self.ids[shape], source.name))
        return global_ids

    def get_split_shapes(self, split: str, excluded_classes: Sequence[str] = ()) -> np.ndarray:
        """Return the shape indices of a split, without those of `excluded_classes`."""
        return np.flatnonzero((self.splits == split) & ~self.get_class_mask(excluded_classes))

    def resolve_class_names(self, names: Sequence[str]) -> list[str]:
        """Return `names` as the manifest spells them, sorted and without duplicates."""
        classes = self.manifest.classes
        resolved_names = {resolve_class_name(name, classes) for name in names}
        if unknown_names := sorted(resolved_names - set(classes)):
            raise UserError(f"{self.root} has no class {unknown_names[0]}, only {', '.join(classes)}")
        return sorted(resolved_names)

    def get_class_mask(self, names: Sequence[str]) -> np.ndarray:
        """Return (shapes,) booleans: whether each shape is in one of the classes `names`."""
        labels = [self.manifest.classes.index(name) for name in self.resolve_class_names(names)]
        return np.isin(self.labels, labels)

    def get_grid_reader(self, resolution: int) -> GridReader:
        if resolution not in self.manifest.resolutions:
            raise UserError(
                f"{self.root} has no {resolution}^3 grids, only {self.manifest.resolutions}, and targets are never "
                f"upsampled. Convert a source that has them, such as `python -m cpg3d.shard synthetic --out DATA "
                f"--resolutions {resolution}`"
            )
        if resolution not in self.grid_readers:
            self.grid_readers[resolution] = GridReader(self.files, resolution, len(self.ids))
        return self.grid_readers[resolution]

    # Views

    @cached_property
    def tags(self) -> list[list[str]]:
        """For each view, the subsets that it is reported in."""
        view_tags: list[list[str]] = []
        for record in self.shape_records:
            view_tags += record["tags"] or [[] for _ in range(record["views"])]
        return view_tags

    @cached_property
    def cameras(self) -> np.ndarray:
        """(views, 3, 4) matrices, which are NaN for a view without a camera."""
        return migrate_cameras(self.manifest.format_version, self.view_index["camera"], self.compute_view_diagonals)

    def compute_view_diagonals(self) -> np.ndarray:
        """Return, for each view, the diagonal of its shape's bounding box."""
        grids = self.get_grid_reader(PRIOR_RESOLUTION).read(np.arange(len(self.ids)))
        return compute_box_diagonals(grids)[self.view_shapes]

    @property
    def has_cameras(self) -> bool:
        """Whether every training view has a camera."""
        train_view_count = self.view_counts[self.splits == "train"].sum()
        return not np.isnan(self.cameras[:train_view_count, 0, 0]).any()

    def get_split_views(self, split: str, max_views: int | None = None) -> np.ndarray:
        """Return the view indices of a split: all of them, or the first `max_views` of each shape."""
        return self.get_shape_views(self.get_split_shapes(split), max_views)

    def get_shape_views(self, shapes: np.ndarray, max_views: int | None = None) -> np.ndarray:
        """Return the view indices of `shapes`: all of them, or the first `max_views` of each shape."""
        counts = self.view_counts[shapes]
        if max_views:
            counts = counts.clip(max=max_views)
        output_starts = np.cumsum(counts) - counts
        return np.repeat(self.first_views[shapes] - output_starts, counts) + np.arange(counts.sum())

    def get_view_slice(self, shape: int) -> slice:
        return slice(self.first_views[shape], self.first_views[shape] + self.view_counts[shape])

    def iter_tar_names(self, views: np.ndarray) -> Iterator[str]:
        return (self.manifest.tars[tar_index] for tar_index in self.view_index["tar"][views].tolist())

    def read_view_png(self, view: int) -> bytes:
        tar_index, offset, size, crc32, _ = self.view_index[view].item()
        return read_png(self.files, self.manifest.tars[tar_index], offset, size, crc32)

    def read_image(self, view: int) -> np.ndarray:
        """Return (S, S, 4) uint8 RGBA."""
        return decode_png(self.read_view_png(view))

    def read_images(self, views: np.ndarray) -> np.ndarray:
        """Return (views, S, S, 4) uint8 RGBA."""
        return np.stack([self.read_image(view) for view in views])

    @property
    def has_templates(self) -> bool:
        """Whether every shape has templates."""
        return bool(self.template_mask.all())

    @cached_property
    def template_mask(self) -> np.ndarray:
        """(shapes,) booleans: whether each shape has templates."""
        if TEMPLATE_INDEX_FILE not in self.manifest.files:
            return np.zeros(len(self.ids), bool)
        return np.load(self.files.fetch_file(TEMPLATE_INDEX_FILE), mmap_mode="r")["size"] > 0

    def read_templates_png(self, shape: int) -> bytes:
        """Return one image with the templates of a shape in `template_mask`, stacked vertically."""
        template_index = np.load(self.files.fetch_file(TEMPLATE_INDEX_FILE), mmap_mode="r")
        tar_index, offset, size, crc32, _ = template_index[shape].item()
        return read_png(self.files, get_template_tar_name(self.manifest.tars[tar_index]), offset, size, crc32)

    def read_templates(self, shape: int) -> np.ndarray:
        """Return (templates, S, S, 4) uint8 RGBA."""
        image = decode_png(self.read_templates_png(shape))
        _, image_size, channels = image.shape
        return image.reshape(-1, image_size, image_size, channels).copy()

    # Prior sets

    def get_excluded_classes(self, prior_set: str) -> list[str]:
        """Return the classes that are in neither the training data nor the bank of this set's retriever."""
        return self.resolve_class_names(self.manifest.priors[prior_set].settings["without_classes"])

    def find_prior_sets(self, excluded_classes: Sequence[str]) -> list[str]:
        """Return the sets that exclude exactly `excluded_classes`, oldest first."""
        return [
            name
            for name in self.manifest.priors
            if self.get_excluded_classes(name) == self.resolve_class_names(excluded_classes)
        ]

    def select_prior_set(self, name: str | None, excluded_classes: Sequence[str] = (), required: bool = True) -> str:
        """Return the set `name`, or the newest that excludes `excluded_classes` if `name` is None.

        Unless a set is `required`, return "" if there is none, or if `name` is "".
        """
        if excluded_classes and self.manifest.scenes and not self.manifest.has_class_local_props:
            emit_warning(
                f"{self.root} was converted by an earlier version, whose scenes have shapes of every class in their "
                "backgrounds, so the excluded classes are not unseen. Convert it again"
            )
        candidates = self.find_prior_sets(excluded_classes)
        if name and self.check_prior_set(name) not in candidates:
            raise UserError(
                f"priors {name} leave out the classes {self.get_excluded_classes(name)}; data.without_classes must too"
            )
        if name is None:
            name = candidates[-1] if candidates else ""
        if name or not required:
            return name
        command = self.format_command("priors")
        if excluded_classes:
            command += f" --without-classes {shlex.join(excluded_classes)}"
        raise UserError(f"{self.root} has no priors for this run. Add them with `{command}`")

    def check_prior_set(self, name: str) -> str:
        """Return `name`, or raise UserError if the dataset has no such set."""
        if name not in self.manifest.priors:
            raise UserError(f"{self.root} has no priors named {name}; it has: {', '.join(self.manifest.priors)}")
        return name

    def get_prior_indices_path(self, prior_set: str) -> Path:
        return self.root / ZARR_STORE / "priors" / prior_set

    def read_prior_indices(self, prior_set: str) -> np.ndarray:
        """Return (views, 2, top_k) shape indices, best first. Axis 1 is the original view and the mirrored one."""
        return read_prior_indices(self.files, f"{ZARR_STORE}/priors/{prior_set}")

    def fetch_retriever(self, prior_set: str) -> Path:
        """Return the local path of the set's retriever file."""
        return self.files.fetch_file(f"retrievers/{prior_set}.safetensors")


def get_template_tar_name(tar_name: str) -> str:
    """Return the name of the tar with the templates of a block of shapes, given the block's first tar of views."""
    return str(Path(TEMPLATE_INDEX_FILE).with_name(Path(tar_name).name))
