"""The shapes that a bundle's networks were trained on, for evaluation's leak check. They are stored without grids."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import torch
from numcodecs import zstd
from pydantic import TypeAdapter

from cpg3d.bundle.format import RETRIEVER_FILE, TRAINING_SHAPES_FILE, BundleRecord
from cpg3d.config.schema import PRIOR_RESOLUTION
from cpg3d.errors import wrap_errors
from cpg3d.geometry.sketches import compute_sketches, find_sketch_duplicates
from cpg3d.migrations import TRAINING_SHAPES_FORMAT
from cpg3d.retrieval.retriever import read_retriever
from cpg3d.storage.manifest import compute_fingerprint
from cpg3d.storage.reader import DatasetReader
from cpg3d.storage.records import Record, load_tensors, save_tensors

READ_BATCH_SIZE = 8192
"""The number of a dataset's grids that are in memory at a time."""


class ShapeIdentity(NamedTuple):
    id: str
    global_id: str | None


IDENTITY_LIST_ADAPTER = TypeAdapter(list[ShapeIdentity])


class TrainingShapesRecord(Record):
    FILE_FORMAT = TRAINING_SHAPES_FORMAT

    origins: list[str]
    is_complete: bool
    data_terms: list[str]


@dataclass(frozen=True)
class TrainingShapes:
    identities: list[ShapeIdentity]
    sketches: np.ndarray
    volumes: np.ndarray
    """`sketches` and `volumes` are those of `compute_sketches`."""
    origins: tuple[str, ...] = ()
    """The `format_origin` of each train split that is included."""
    is_complete: bool = True
    """False if the networks may have been trained on further shapes."""
    data_terms: tuple[str, ...] = ()
    """The terms of use of the shapes' datasets."""

    @classmethod
    def from_grids(cls, identities: list[ShapeIdentity], packed: np.ndarray) -> Self:
        return cls(identities, *compute_sketches(packed))

    @classmethod
    def from_unknown(cls) -> Self:
        """Return an empty set that is marked as incomplete."""
        return replace(cls.from_grids([], np.empty(0, np.uint8)), is_complete=False)

    @classmethod
    def from_dataset(cls, dataset: DatasetReader, excluded_classes: Sequence[str]) -> Self:
        """Return the train split without `excluded_classes`."""
        shapes = dataset.get_split_shapes("train", excluded_classes)
        grid_reader = dataset.get_grid_reader(PRIOR_RESOLUTION)
        parts = []
        for batch in np.array_split(shapes, 1 + len(shapes) // READ_BATCH_SIZE):
            identities = map(ShapeIdentity, (dataset.ids[shape] for shape in batch), dataset.get_global_ids(batch))
            parts.append(cls.from_grids(list(identities), grid_reader.read(batch)))
        return replace(cls.from_union(parts), origins=(format_origin(dataset, excluded_classes),))

    @classmethod
    def from_union(cls, parts: Sequence[Self]) -> Self:
        """Concatenate `parts`. A shape that several have with the same id and sketch is kept once."""
        identities = [identity for part in parts for identity in part.identities]
        sketches = np.concatenate([part.sketches for part in parts])
        first_indices: dict[tuple[str, bytes], int] = {}
        for index, (identity, sketch) in enumerate(zip(identities, sketches, strict=True)):
            first_indices.setdefault((identity.id, sketch.tobytes()), index)
        indices = list(first_indices.values())
        return cls(
            identities=[identities[index] for index in indices],
            sketches=sketches[indices],
            volumes=np.concatenate([part.volumes for part in parts])[indices],
            origins=tuple(sorted({origin for part in parts for origin in part.origins})),
            is_complete=all(part.is_complete for part in parts),
            data_terms=tuple(sorted({terms for part in parts for terms in part.data_terms})),
        )

    @classmethod
    def load(cls, path: Path) -> Self:
        record, tensors = load_tensors(path, TrainingShapesRecord)
        with wrap_errors(f"{path} is damaged", ValueError, KeyError, RuntimeError):
            return cls(
                identities=IDENTITY_LIST_ADAPTER.validate_json(zstd.decompress(tensors["identities"].numpy())),
                sketches=tensors["sketches"].numpy(),
                volumes=tensors["volumes"].numpy(),
                origins=tuple(record.origins),
                is_complete=record.is_complete,
                data_terms=tuple(record.data_terms),
            )

    def save(self, path: Path) -> None:
        record = TrainingShapesRecord(
            origins=list(self.origins), is_complete=self.is_complete, data_terms=list(self.data_terms)
        )
        identities = zstd.compress(IDENTITY_LIST_ADAPTER.dump_json(self.identities))
        tensors = {
            "identities": torch.frombuffer(bytearray(identities), dtype=torch.uint8),
            "sketches": torch.from_numpy(self.sketches),
            "volumes": torch.from_numpy(self.volumes),
        }
        save_tensors(path, record, tensors)

    @cached_property
    def indices_by_global_id(self) -> dict[str, int]:
        return {identity.global_id: index for index, identity in enumerate(self.identities) if identity.global_id}

    def include_dataset(self, dataset: DatasetReader, excluded_classes: Sequence[str]) -> Self:
        """Return the union with `from_dataset`, or this object if it has that origin already."""
        if format_origin(dataset, excluded_classes) in self.origins:
            return self
        return self.from_union([self, self.from_dataset(dataset, excluded_classes)])

    def find_duplicate_ids(self, global_id: str | None, packed: np.ndarray) -> list[str]:
        """Return the ids of the shapes that have `global_id`, or that nearly duplicate one packed 32^3 grid."""
        mask = find_sketch_duplicates(packed, self.sketches, self.volumes)
        if global_id and global_id in self.indices_by_global_id:
            mask[self.indices_by_global_id[global_id]] = True
        return [self.identities[index].id for index in np.flatnonzero(mask)]


def format_origin(dataset: DatasetReader, excluded_classes: Sequence[str]) -> str:
    """Return a key that identifies the dataset's train split without `excluded_classes`."""
    return " ".join([compute_fingerprint(dataset.manifest.files), *dataset.resolve_class_names(excluded_classes)])


def load_training_shapes(directory: Path, record: BundleRecord, dataset: DatasetReader | None = None) -> TrainingShapes:
    """Return the training shapes of the bundle in `directory`.

    Without TRAINING_SHAPES_FILE the result is incomplete. It has the bank's train shapes, and the train split of
    `dataset` if that is the bundle's training dataset.
    """
    path = directory / TRAINING_SHAPES_FILE
    if record.has_training_shapes and path.exists():
        return TrainingShapes.load(path)

    provenance = record.provenance
    parts = [replace(TrainingShapes.from_unknown(), data_terms=tuple(record.data_terms))]
    if dataset and compute_fingerprint(dataset.manifest.files) == provenance.dataset:
        has_prior_set = provenance.prior_set in dataset.manifest.priors
        excluded_classes = dataset.get_excluded_classes(provenance.prior_set) if has_prior_set else []
        parts.append(TrainingShapes.from_dataset(dataset, excluded_classes))
    elif provenance.prior_set and (directory / RETRIEVER_FILE).exists():
        _, _, bank = read_retriever(directory / RETRIEVER_FILE)
        indices = [index for index, item in enumerate(bank.items) if item.split == "train"]
        identities = [ShapeIdentity(bank.items[index].id, bank.items[index].id) for index in indices]
        parts.append(TrainingShapes.from_grids(identities, bank.rows["grids"].numpy()[indices]))
    return TrainingShapes.from_union(parts)
