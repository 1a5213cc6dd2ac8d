"""`evaluate --predictions`: score another method's grids or meshes on a dataset split."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from cpg3d.bundle.training_shapes import TrainingShapes
from cpg3d.config.convert import AxisOptions
from cpg3d.config.schema import PRIOR_RESOLUTION, EvalConfig
from cpg3d.convert.axes import ALL_AXES, FORMAT_AXES, Axes, AxisResolver
from cpg3d.errors import UserError
from cpg3d.evaluation.evaluator import (
    SAMPLES_PER_TASK,
    SAMPLES_PER_WORKER,
    Sample,
    SplitEvaluator,
    threshold_occupancy,
)
from cpg3d.evaluation.prediction_files import find_prediction_files, is_grid_file, read_occupancy
from cpg3d.formats.meshes import MeshFiles, read_mesh
from cpg3d.geometry.camera import rotate_grid
from cpg3d.geometry.grids import compute_iou, max_pool_grid, pack_grids, unpack_grids, upsample_nearest
from cpg3d.geometry.voxelize import voxelize_mesh
from cpg3d.runtime.distributed import DistributedContext
from cpg3d.runtime.processes import map_in_processes

GRID_AXES = Axes(up="+y", front="+x")
"""The axes of a dataset's grids. Their rotation is the identity."""
AXIS_CHECK_SAMPLE_COUNT = 32
MIN_AXIS_CHECK_SAMPLES = 4
MIN_ROTATED_IOU_GAIN = 0.05
MIN_ROTATED_IOU_RATIO = 1.25
"""The axes are rejected if a rotation raises the sample's mean IoU by both this factor and MIN_ROTATED_IOU_GAIN."""


class PredictionEvaluator(SplitEvaluator):
    """`axis_options` override the files' default axes. Without `up` and `front`, the axes are checked."""

    def __init__(
        self,
        directory: Path,
        data: Path,
        eval_config: EvalConfig,
        context: DistributedContext,
        axis_options: AxisOptions | None = None,
    ) -> None:
        super().__init__(data, eval_config, context)
        self.directory = directory
        self.name = directory.resolve().name
        self.paths, self.ignored_file_count = find_prediction_files(directory, self.dataset, self.view_indices)
        axis_options = axis_options or AxisOptions()
        self.axis_resolver = AxisResolver(axis_options, set())

        self.first_grid_path = next(filter(is_grid_file, self.paths.values()), None)
        self.grid_resolution = len(read_occupancy(self.first_grid_path)) if self.first_grid_path else None
        self.resolution = self._choose_resolution()
        self.target_reader = self.dataset.get_grid_reader(self.resolution)
        if not (axis_options.up or axis_options.front):
            self._check_axes()
        # What the method was trained on is unknown, so the check assumes the dataset's train split.
        self.training_shapes = replace(TrainingShapes.from_dataset(self.dataset, ()), is_complete=False)

    def _choose_resolution(self) -> int:
        """Return `eval_config.resolution`, or else the grids', or else PRIOR_RESOLUTION for meshes."""
        requested = self.eval_config.resolution
        if not self.grid_resolution:
            return requested or PRIOR_RESOLUTION
        prefix = f"{self.first_grid_path}: the grid is {self.grid_resolution}^3"
        if requested and requested % self.grid_resolution:
            raise UserError(f"{prefix}; --resolution must be a multiple of that")
        resolutions = self.dataset.manifest.resolutions
        if not requested and self.grid_resolution not in resolutions:
            raise UserError(f"{prefix}, but {self.dataset.root} has only the resolutions {resolutions}")
        return requested or self.grid_resolution

    def _resolve_axes(self, path: Path) -> Axes:
        """By default, a mesh has its format's axes, or else those of the dataset's meshes."""
        manifest = self.dataset.manifest
        mesh_axes = FORMAT_AXES.get(path.suffix.lower(), Axes(manifest.up, manifest.front))
        return self.axis_resolver.resolve_axes("", GRID_AXES if is_grid_file(path) else mesh_axes)

    def _build_loader(self) -> Callable[[tuple[Path, Axes]], np.ndarray]:
        return partial(load_prediction, resolution=self.resolution, grid_resolution=self.grid_resolution)

    def _check_axes(self) -> None:
        """Raise UserError if a sample of the predictions fits its targets clearly better after a rotation."""
        _, first_indices = np.unique(self.dataset.view_shapes[self.view_indices], return_index=True)
        view_indices = self.view_indices[first_indices[:: 1 + (len(first_indices) - 1) // AXIS_CHECK_SAMPLE_COUNT]]
        if len(view_indices) < MIN_AXIS_CHECK_SAMPLES:
            return
        targets = self.dataset.get_grid_reader(PRIOR_RESOLUTION).read(self.dataset.view_shapes[view_indices])
        load = self._build_loader()
        default_iou = 0.0
        rotated_ious = np.zeros(len(ALL_AXES))
        for view_index, target in zip(view_indices.tolist(), targets, strict=True):
            path = self.paths[view_index]
            axes = self._resolve_axes(path)
            grid = max_pool_grid(unpack_grids(load((path, axes))), PRIOR_RESOLUTION)
            file_grid = rotate_grid(grid, axes.rotation.T)
            rotated_grids = np.stack([rotate_grid(file_grid, candidate.rotation) for candidate in ALL_AXES])
            default_iou += float(compute_iou(pack_grids(grid), target)) / len(targets)
            rotated_ious += compute_iou(pack_grids(rotated_grids), target) / len(targets)
        best_iou = rotated_ious.max()
        if best_iou > max(default_iou + MIN_ROTATED_IOU_GAIN, default_iou * MIN_ROTATED_IOU_RATIO):
            best_axes = ALL_AXES[rotated_ious.argmax()]
            raise UserError(
                f"{self.directory}: the predictions are rotated against the targets. A sample's IoU is "
                f"{default_iou:.2f}, and {best_iou:.2f} with `cpg3d evaluate --up={best_axes.up} "
                f"--front={best_axes.front}`; give the files' axes"
            )

    def _predict_samples(self) -> list[Sample]:
        view_indices = self.context.get_rank_slice(self.view_indices).tolist()
        files = [(self.paths[index], self._resolve_axes(self.paths[index])) for index in view_indices]
        worker_count = max(1, min(self.context.cpus_per_rank, len(files) // SAMPLES_PER_WORKER))
        if self.first_grid_path:
            # Grids are read quickly, and torch, which upsamples them, is not safe to use in a forked process.
            worker_count = 1
        grids = map_in_processes(self._build_loader(), files, worker_count, "reading predictions", SAMPLES_PER_TASK)
        with self.dataset.acquire_shared_lock():
            return [self.build_sample(view_index, grid) for view_index, grid in zip(view_indices, grids, strict=True)]


def load_prediction(file: tuple[Path, Axes], resolution: int, grid_resolution: int | None) -> np.ndarray:
    """Return a file's packed grid at `resolution`, in the dataset's axes. A grid file must have `grid_resolution`."""
    path, axes = file
    if not is_grid_file(path):
        mesh = read_mesh(MeshFiles(path, path.parent), axes.rotation, allow_ground_plane=True)
        return pack_grids(voxelize_mesh(mesh, [resolution])[resolution])
    occupancy = rotate_grid(read_occupancy(path), axes.rotation)
    if len(occupancy) != grid_resolution:
        raise UserError(f"{path}: the grid is {len(occupancy)}^3, but the first prediction is {grid_resolution}^3")
    if occupancy.dtype == bool:
        return pack_grids(upsample_nearest(occupancy, resolution))
    return threshold_occupancy(torch.from_numpy(occupancy.copy())[None], resolution)[0]
