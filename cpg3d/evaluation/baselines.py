"""Baseline predictions that use only a bank's 32^3 grids, and no network."""

from collections.abc import Sequence
from typing import Self

import numpy as np

from cpg3d.config.schema import PRIOR_RESOLUTION
from cpg3d.geometry.duplicates import DuplicateFinder
from cpg3d.geometry.grids import compute_iou, pack_grids, unpack_grids
from cpg3d.storage.reader import DatasetReader
from cpg3d.storage.shapenet import resolve_class_name

# The methods' names in tables and in the JSON result.
MODEL_METHOD = "CPG3D"
MEAN_SHAPE_METHOD = "mean shape"
CLASS_MEAN_METHOD = "class mean"
TOP_PRIOR_METHOD = "top-1 retrieval"
BLEND_METHOD = "blend of 5 priors"
ORACLE_METHOD = "Oracle NN"

MEAN_SHAPE_THRESHOLD = 0.2
"""The mean shape has the voxels that more than this fraction of the bank's shapes occupy."""
CLASS_MEAN_THRESHOLDS = np.arange(1, 20) / 20
"""The candidates for each class mean's threshold."""
MAX_TUNING_SHAPES = 1000
"""A class mean's threshold is chosen on at most this many shapes."""
BLEND_THRESHOLD = 0.3
"""The blend has the voxels that more than this fraction of the best `BLEND_PRIOR_COUNT` priors occupy."""
BLEND_PRIOR_COUNT = 5
UNPACK_BATCH_SIZE = 255
"""A batch's occupancy counts fit in uint8."""


class Baselines:
    """Predicts for the shapes of `dataset`, from a bank of N shapes. All grids are bit-packed, (32, 32, 4) uint8."""

    def __init__(
        self, dataset: DatasetReader, bank_ids: Sequence[str], bank_categories: Sequence[str], bank_grids: np.ndarray
    ) -> None:
        self.dataset = dataset
        self.grid_reader = dataset.get_grid_reader(PRIOR_RESOLUTION)
        self.bank_grids = bank_grids
        self.duplicates = DuplicateFinder(bank_ids, bank_grids)
        classes = set(dataset.manifest.classes)
        self.bank_categories = np.array([resolve_class_name(name, classes) for name in bank_categories])
        self.mean_shape = pack_grids(compute_mean_occupancy(bank_grids) > MEAN_SHAPE_THRESHOLD)
        self._class_means: dict[int, np.ndarray] = {}
        self._oracle_indices: dict[int, int] = {}

    @classmethod
    def from_train_split(cls, dataset: DatasetReader) -> Self:
        shapes = dataset.get_split_shapes("train")
        return cls(
            dataset,
            bank_ids=[dataset.ids[shape] for shape in shapes],
            bank_categories=[dataset.get_category(shape) for shape in shapes],
            bank_grids=dataset.get_grid_reader(PRIOR_RESOLUTION).read(shapes),
        )

    def predict(self, shape: int, prior_indices: np.ndarray | None = None) -> dict[str, np.ndarray]:
        """Return each baseline's grid for a view of `shape`, whose retrieved `prior_indices` are sorted best first."""
        predictions = {MEAN_SHAPE_METHOD: self.mean_shape, CLASS_MEAN_METHOD: self._get_class_mean(shape)}
        if prior_indices is not None:
            prior_grids = self.bank_grids[prior_indices[:BLEND_PRIOR_COUNT]]
            predictions[TOP_PRIOR_METHOD] = prior_grids[0]
            predictions[BLEND_METHOD] = pack_grids(compute_mean_occupancy(prior_grids) > BLEND_THRESHOLD)
        predictions[ORACLE_METHOD] = self.bank_grids[self._get_oracle_index(shape)]
        return predictions

    def _get_class_mean(self, shape: int) -> np.ndarray:
        label = int(self.dataset.labels[shape])
        if label not in self._class_means:
            self._class_means[label] = self._compute_class_mean(label)
        return self._class_means[label]

    def _compute_class_mean(self, label: int) -> np.ndarray:
        """Threshold the mean of the bank's shapes of a class, for the highest IoU on the class's val shapes.

        Without val shapes, the bank's are used. A class that is not in the bank gets the mean shape.
        """
        class_grids = self.bank_grids[self.bank_categories == self.dataset.manifest.classes[label]]
        if not len(class_grids):
            return self.mean_shape
        val_shapes = np.flatnonzero((self.dataset.splits == "val") & (self.dataset.labels == label))
        if len(val_shapes):
            tuning_grids = self.grid_reader.read(val_shapes[:: 1 + len(val_shapes) // MAX_TUNING_SHAPES])
        else:
            tuning_grids = class_grids[:: 1 + len(class_grids) // MAX_TUNING_SHAPES]
        candidates = pack_grids(compute_mean_occupancy(class_grids) > CLASS_MEAN_THRESHOLDS[:, None, None, None])
        return max(candidates, key=lambda candidate: compute_iou(candidate, tuning_grids).mean())

    def _get_oracle_index(self, shape: int) -> int:
        """Return the bank's shape with the highest IoU with `shape`, other than itself: retrieval's upper bound."""
        if shape not in self._oracle_indices:
            (target,) = self.grid_reader.read(np.array([shape]))
            (global_id,) = self.dataset.get_global_ids([shape])
            is_target = self.duplicates.ids == self.dataset.ids[shape]
            if is_target.any():
                is_target &= self.duplicates.find_duplicates(global_id, target)
            self._oracle_indices[shape] = self.duplicates.find_nearest(target, is_target)
        return self._oracle_indices[shape]


def compute_mean_occupancy(packed_grids: np.ndarray) -> np.ndarray:
    """Return the fraction of `packed_grids` that occupy each voxel, (32, 32, 32)."""
    counts = np.zeros((PRIOR_RESOLUTION,) * 3, np.int32)
    for start in range(0, len(packed_grids), UNPACK_BATCH_SIZE):
        counts += unpack_grids(packed_grids[start : start + UNPACK_BATCH_SIZE]).view(np.uint8).sum(0, dtype=np.uint8)
    return counts / len(packed_grids)
