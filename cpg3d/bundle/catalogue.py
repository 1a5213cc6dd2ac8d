"""Adding meshes to a bundle's bank, and removing shapes. Nothing is trained: the retriever only embeds them."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from cpg3d.bundle.format import RETRIEVER_FILE, BundleRecord, find_local_bundle, load_record
from cpg3d.bundle.model_card import write_card
from cpg3d.config.convert import AxisOptions
from cpg3d.config.loading import validate_config
from cpg3d.config.schema import PRIOR_RESOLUTION
from cpg3d.convert.axes import DEFAULT_AXES, FORMAT_AXES, Axes, AxisResolver, get_format_axes
from cpg3d.convert.axis_check import OrientedMesh, check_mesh_axes
from cpg3d.convert.build import report_missing_textures
from cpg3d.convert.mesh_listing import DEFAULT_CATEGORY, MeshEntry
from cpg3d.convert.orientation import References
from cpg3d.convert.sources.mesh_layout import normalize_name
from cpg3d.convert.sources.meshes import check_visibility, describe_mesh_origin
from cpg3d.errors import UserError
from cpg3d.formats.meshes import MeshFiles, read_mesh
from cpg3d.geometry.grids import pack_grids, unpack_grids
from cpg3d.geometry.mesh import Mesh
from cpg3d.geometry.voxelize import voxelize_mesh
from cpg3d.rendering.templates import render_templates
from cpg3d.retrieval.bank import Bank, BankItem
from cpg3d.retrieval.retriever import TEMPLATE_BATCH_SHAPES, Retriever
from cpg3d.runtime.devices import get_default_device
from cpg3d.runtime.files import lock_directory
from cpg3d.runtime.progress import track_progress
from cpg3d.runtime.threads import map_inference_batches

MIN_BANK_SHAPES = 5
MAX_REFERENCE_COUNT = 128
"""The axis check compares a class with this many of its shapes in the bank, and this many of the others."""


class BankChanges(NamedTuple):
    """The number of meshes with each outcome."""

    added: int
    replaced: int
    unchanged: int
    indices: list[int]
    """For each mesh, its index in the new bank."""


def get_mesh_rotation(bundle: BundleRecord, up: str | None, front: str | None) -> np.ndarray:
    """Return the (3, 3) rotation from a mesh's axes to the dataset's. `up` and `front` default to the bundle's."""
    options = validate_config(AxisOptions, {"up": up, "front": front}, "options")
    return AxisResolver(options, set()).resolve_axes("", Axes(bundle.up, bundle.front)).rotation


def resolve_rotations(
    entries: Sequence[MeshEntry], bundle: BundleRecord, bank: Bank, options: AxisOptions, sheet_path: Path | None = None
) -> np.ndarray:
    """Check the axes of `entries` against `bank`, and return each mesh's rotation to world space, (n, 3, 3).

    An axis that `options` omit is that of the dataset's meshes. A format that defines its axes is read by them,
    unless the dataset has files of that format and was converted with other axes.
    The check's contact sheet is written to `sheet_path`.
    """
    dataset_axes = Axes(bundle.up, bundle.front)
    dataset_suffixes = {
        Path(item.source).suffix.lower() for item in bank.items if item.source and item.split != "added"
    }
    resolver = AxisResolver(options, {entry.category for entry in entries})
    meshes = []
    for entry in entries:
        suffix = entry.path.suffix.lower()
        has_format_axes = suffix in FORMAT_AXES and suffix not in dataset_suffixes
        default_axes = get_format_axes(entry.path) if has_format_axes or dataset_axes == DEFAULT_AXES else dataset_axes
        axes = resolver.resolve_axes(entry.category, default_axes)
        meshes.append(OrientedMesh(entry.category, entry.path, entry.root, axes))
    check_mesh_axes(
        meshes, should_stop=options.check_axes, get_references=partial(sample_references, bank), sheet_path=sheet_path
    )
    return np.stack([mesh.axes.rotation for mesh in meshes])


def sample_references(bank: Bank, category: str) -> References:
    """Return the references for the axis check of new meshes of `category`."""
    same_class_grids: list[np.ndarray] = []
    other_grids: list[np.ndarray] = []
    for index in np.random.default_rng(0).permutation(len(bank.items)):
        # The shapes of DEFAULT_CATEGORY need not resemble each other.
        is_same_class = bank.items[index].category == category != DEFAULT_CATEGORY
        grids = same_class_grids if is_same_class else other_grids
        if len(grids) < MAX_REFERENCE_COUNT:
            grids.append(unpack_grids(bank.rows["grids"][index].cpu().numpy()))
    return References.from_grids(same_class_grids, other_grids)


@contextmanager
def open_bank(run: Path) -> Iterator[tuple[BundleRecord, Retriever]]:
    """Lock a bundle for editing. Its retriever is saved if the block sets a new bank and does not raise."""
    directory = find_local_bundle(run)
    with lock_directory(directory):
        bundle = load_record(directory)
        if not bundle.provenance.prior_set:
            raise UserError(f"{run} has no bank, since its dataset had no priors")
        retriever = Retriever.load(directory / RETRIEVER_FILE, get_default_device())
        original_bank = retriever.bank
        yield bundle, retriever
        if retriever.bank is not original_bank:
            retriever.save(directory / RETRIEVER_FILE)
            write_card(directory, bundle)


class BankUpdate:
    """The meshes that one `add_meshes` call puts in a bank, and the index that each of them gets."""

    def __init__(self, bank: Bank, bundle: BundleRecord, replace: bool) -> None:
        self.bank = bank
        self.bundle = bundle
        self.resolution = bundle.provenance.model.resolution
        self.replace = replace
        self.unmatched_indices: dict[str, list[int]] = defaultdict(list)
        """By id, the shapes of `bank` that no mesh has been matched to yet."""
        for index, item in enumerate(bank.items):
            self.unmatched_indices[item.id].append(index)
        self.new_shapes: list[Bank] = []
        """A bank of one shape for each added or replaced mesh, with its grids only."""
        self.source_indices = list(range(len(bank.items)))
        """For each shape of the new bank, its index in `bank` followed by `new_shapes`."""
        self.mesh_indices: list[int] = []
        self.missing_textures: list[str] = []

    def iter_templates(self, entries: Sequence[MeshEntry], rotations: np.ndarray) -> Iterator[np.ndarray]:
        """Add each mesh, and yield its (templates, S, S, 4) images unless the bank has it already."""
        for entry, rotation in track_progress(zip(entries, rotations, strict=True), len(entries), "adding meshes"):
            files = MeshFiles(entry.path, entry.root)
            mesh = read_mesh(files, rotation)
            origin = describe_mesh_origin(mesh, entry.path, entry.root)
            item = BankItem(id=entry.id, category=entry.category, split="added", **origin)
            if self.assign_index(item, entry.path):
                self.missing_textures += [f"{entry.path}: {name}" for name in files.missing_names]
                yield self.convert_mesh(mesh.fit_to_unit_cube(), item, entry.path)

    def assign_index(self, item: BankItem, path: Path) -> bool:
        """Give `item` the index of the shape that it replaces, or a new one. Return False if it is unchanged."""
        source_index = len(self.bank.items) + len(self.new_shapes)
        candidates = self.unmatched_indices[item.id]
        index = next((index for index in candidates if is_same_shape(item, self.bank.items[index])), None)
        if index is None:
            self.mesh_indices.append(len(self.source_indices))
            self.source_indices.append(source_index)
            return True

        candidates.remove(index)
        self.mesh_indices.append(index)
        existing_item = self.bank.items[index]
        item.category = existing_item.category
        is_same_content = existing_item.digest == item.digest
        if is_same_content and existing_item.resolution == self.resolution:
            return False
        if not is_same_content and not self.replace:
            raise UserError(f"{path}: the bank has another {item.name}; pass --replace, or rename it")
        self.source_indices[index] = source_index
        return True

    def convert_mesh(self, mesh: Mesh, item: BankItem, path: Path) -> np.ndarray:
        """Append the grids of a mesh in the unit cube to `new_shapes`, and return its templates."""
        grids = voxelize_mesh(mesh, sorted({PRIOR_RESOLUTION, self.resolution}))
        templates = render_templates(mesh, self.bundle.object_fill, self.bundle.view_size)
        check_visibility(path, grids[PRIOR_RESOLUTION], templates)
        packed_grids = torch.from_numpy(pack_grids(grids[PRIOR_RESOLUTION][None]))
        shape = Bank.from_rows([item], {"grids": packed_grids})
        shape.set_grid(0, grids[self.resolution])
        self.new_shapes.append(shape)
        return templates


def add_meshes(
    retriever: Retriever, bundle: BundleRecord, entries: Sequence[MeshEntry], rotations: np.ndarray, replace: bool
) -> BankChanges:
    """Add meshes to the retriever's bank, skipping those that it has unchanged.

    `rotations` lead to world space: (n, 3, 3), or (3, 3) for all meshes.
    A changed mesh keeps its index if `replace` is set, and raises UserError otherwise.
    """
    old_bank = retriever.bank
    update = BankUpdate(old_bank, bundle, replace)
    rotations = np.broadcast_to(rotations, (len(entries), 3, 3))
    map_batches = partial(map_inference_batches, batch_count=math.ceil(len(entries) / TEMPLATE_BATCH_SHAPES))
    rows = retriever.compute_bank_rows(update.iter_templates(entries, rotations), map_batches)
    report_missing_textures(update.missing_textures)
    if update.new_shapes:
        new_bank = Bank.from_banks(update.new_shapes)
        new_bank.rows.update(retriever.add_index_rows(new_bank.rows | rows))
        retriever.set_bank(Bank.from_banks([old_bank, new_bank]).select_items(update.source_indices))
    added_count = len(update.source_indices) - len(old_bank.items)
    return BankChanges(
        added=added_count,
        replaced=len(update.new_shapes) - added_count,
        unchanged=len(entries) - len(update.new_shapes),
        indices=update.mesh_indices,
    )


def is_same_shape(new_item: BankItem, old_item: BankItem) -> bool:
    """Return whether two items with equal ids are one shape. Without a class, a mesh's path or digest decides."""
    if new_item.category == old_item.category:
        return True
    is_same_file = new_item.source == old_item.source or new_item.digest == old_item.digest
    return new_item.category == DEFAULT_CATEGORY and is_same_file


def remove_shapes(retriever: Retriever, bundle: BundleRecord, names: Sequence[str]) -> int:
    """Remove the shapes that `find_shapes` finds for `names` from the retriever's bank, and return their count."""
    items = retriever.bank.items
    removed_indices: set[int] = set()
    for name in names:
        removed_indices.update(find_shapes(retriever.bank, normalize_name(name)))
    kept_indices = [index for index in range(len(items)) if index not in removed_indices]
    min_count = max(MIN_BANK_SHAPES, bundle.provenance.model.priors)
    if len(kept_indices) < min_count:
        raise UserError(f"that would leave {len(kept_indices)} shapes, and the model needs {min_count}")
    retriever.set_bank(retriever.bank.select_items(kept_indices))
    return len(removed_indices)


def find_shapes(bank: Bank, name: str) -> list[int]:
    """Return the indices for `name`: `CLASS/ID`, `CLASS/` for a whole class, or an id that only one shape has."""
    if name.endswith("/") and name[:-1] in bank.names.classes:
        return [index for index, item in enumerate(bank.items) if item.category == name[:-1]]
    return [bank.names.find_index(name)]
