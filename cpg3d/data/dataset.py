"""Reading samples. In a batch, images stay uint8 and grids stay bit-packed until they are on the device."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from cpg3d.config.paths import parse_readable_path
from cpg3d.config.schema import MAX_PRIORS, PRIOR_RESOLUTION, BackboneConfig, Config, ModelConfig
from cpg3d.data.sampler import (
    SHUFFLE_WINDOW_BLOCKS,
    SamplerState,
    compute_inclusion_probabilities,
    generate_block_order,
    generate_block_random_values,
    generate_permutation,
    generate_uniform,
    locate_in_pass,
    select_pass_shapes,
)
from cpg3d.data.scaling import STRETCH_RANDOM_COUNT, sample_axis_scales, stretch_grid
from cpg3d.data.transforms import AUGMENTATION_RANDOM_COUNT, GATE_RANDOM_COUNT, preprocess_images, unpack_bits
from cpg3d.errors import UserError
from cpg3d.geometry.camera import crop_cameras
from cpg3d.geometry.duplicates import DuplicateFinder
from cpg3d.geometry.grids import compute_box_extents
from cpg3d.storage.manifest import SPLITS
from cpg3d.storage.reader import DatasetReader
from cpg3d.storage.tars import CorruptImageError, get_slot_view

# The columns of a training sample's random values. `generate_permutation` uses column 0.
VIEW_COLUMN = 1
MIRROR_COLUMN = 2
AUGMENTATION_COLUMNS = slice(3, 3 + AUGMENTATION_RANDOM_COUNT)
STRETCH_COLUMNS = slice(AUGMENTATION_COLUMNS.stop, AUGMENTATION_COLUMNS.stop + STRETCH_RANDOM_COUNT)
GATE_COLUMNS = slice(STRETCH_COLUMNS.stop, STRETCH_COLUMNS.stop + GATE_RANDOM_COUNT)

MAX_CACHED_ORDERS = 2
"""The order of the current epoch, and that of the next for prefetching."""


class Batch(NamedTuple):
    views: Tensor
    """(B,) view indices in the dataset."""
    images: Tensor
    """(B, H, W, 4) uint8."""
    targets: Tensor
    """(B, N, N, N / 8) packed grids."""
    shapes: Tensor
    """(B, 32, 32, 4) packed grids of the same shapes at the priors' resolution, never stretched."""
    labels: Tensor
    """(B,) class indices."""
    priors: Tensor
    """(B, P, 32, 32, 4) packed grids."""
    prior_labels: Tensor
    """(B, P) class indices."""
    mirrored: Tensor
    """(B,) mask of the samples to mirror on the device. Their priors are already those of the mirrored image."""
    cameras: Tensor
    """(B, 3, 4) matrices of the stored views, or NaN for a view without a camera."""
    axis_scales: Tensor
    """(B, 3) ratios of a length in the stored shape to that in the target. They are 1 unless it is stretched."""
    random_values: Tensor
    """(B, AUGMENTATION_RANDOM_COUNT) uniform values for `Augmentation`."""
    gate_random_values: Tensor
    """(B, GATE_RANDOM_COUNT) uniform values for `Gate.compute_loss`."""

    def to(self, device: torch.device) -> "Batch":
        return Batch._make(field.to(device, non_blocking=True) for field in self)


class ShapeDataset(Dataset):
    """The views of a split, as dicts of tensors. docs/python.md lists the keys and the arguments."""

    def __init__(
        self,
        data: str | Path | DatasetReader,
        split: str = "train",
        resolution: int = 32,
        *,
        views: int | None = None,
        image_size: int = BackboneConfig().image_size,
        crop: float = ModelConfig().crop,
        priors: int | None = None,
        prior_set: str | None = None,
        without_classes: Sequence[str] = (),
        mismatched_priors: int = 0,
    ) -> None:
        reader = data if isinstance(data, DatasetReader) else DatasetReader(parse_readable_path(data))
        if priors is None:
            priors = ModelConfig().priors if reader.manifest.priors else 0
        if split not in SPLITS:
            raise UserError(f"the split must be one of {', '.join(SPLITS)}, not {split!r}")
        if not 0 <= mismatched_priors <= priors <= MAX_PRIORS:
            raise UserError(
                f"priors must be from mismatched_priors ({mismatched_priors}) to {MAX_PRIORS}, not {priors}"
            )
        self.reader = reader
        self.split = split
        self.resolution = resolution
        self.max_views = views
        self.image_size = image_size
        self.crop = crop
        self.mismatched_priors = mismatched_priors
        self.classes = reader.manifest.classes
        self.targets = reader.get_grid_reader(resolution)
        self.grids = reader.get_grid_reader(PRIOR_RESOLUTION)
        self.grids.prepare_random_access()
        self.cameras = reader.cameras
        self.included = ~reader.get_class_mask(without_classes)
        """A mask of the shapes whose class is not in `without_classes`."""
        self.train_shapes = reader.get_split_shapes("train", without_classes)
        self.prior_set = reader.select_prior_set(prior_set, without_classes, required=priors > 0)
        self.prior_indices = np.zeros((len(reader.view_index), 2, 0), int)
        """(views, 2, P) shape indices: the priors of each view, unmirrored and mirrored."""
        if self.prior_set:
            self.prior_indices = reader.read_prior_indices(self.prior_set)[..., :priors]

    @cached_property
    def views(self) -> np.ndarray:
        """The view index of each item."""
        return self.get_split_views(self.split, self.max_views)

    @cached_property
    def duplicates(self) -> DuplicateFinder:
        """Finds near-duplicates among `train_shapes`."""
        ids = [self.reader.ids[shape] for shape in self.train_shapes]
        return DuplicateFinder(ids, self.grids.read(self.train_shapes))

    def __len__(self) -> int:
        return len(self.views)

    def __getitem__(self, index: int) -> dict[str, Any]:
        view = self.views[index]
        shape = self.reader.view_shapes[view]
        batch = self.read(np.array([view]))
        return {
            "image": preprocess_images(batch.images, self.crop, self.image_size)[0].contiguous(),
            "voxels": unpack_bits(batch.targets[0]).float(),
            "priors": unpack_bits(batch.priors[0]).float(),
            "label": batch.labels[0],
            "class": self.reader.get_category(shape),
            "camera": crop_cameras(batch.cameras[0], torch.zeros(2), torch.tensor([self.crop]), torch),
            "id": self.reader.ids[shape],
            "view": int(view - self.reader.first_views[shape]),
        }

    def get_split_views(self, split: str, max_views: int | None) -> np.ndarray:
        """Return the indices of the first `max_views` views of each included shape of `split`."""
        views = self.reader.get_split_views(split, max_views)
        return views[self.included[self.reader.view_shapes[views]]]

    def read(self, views: np.ndarray, images: np.ndarray | None = None, mirrored: np.ndarray | None = None) -> Batch:
        """Return a batch of `views` without augmentation. Unless `images` is given, a corrupt image raises an error."""
        if images is None:
            images = self.reader.read_images(views)
        if mirrored is None:
            mirrored = np.zeros(len(views), bool)
        shapes = self.reader.view_shapes[views]
        grids = self.grids.read(shapes)
        targets = self.targets.read(shapes) if self.resolution > PRIOR_RESOLUTION else grids
        prior_indices = self.prior_indices[views, mirrored.astype(int)]
        if self.mismatched_priors:
            prior_indices[:, -self.mismatched_priors :] = self.sample_mismatched_priors(views, grids)
        return Batch(
            views=torch.from_numpy(views),
            images=torch.from_numpy(images),
            targets=torch.from_numpy(targets),
            shapes=torch.from_numpy(grids),
            labels=torch.from_numpy(self.reader.labels[shapes]),
            priors=torch.from_numpy(self.grids.read(prior_indices)),
            prior_labels=torch.from_numpy(self.reader.labels[prior_indices]),
            mirrored=torch.from_numpy(mirrored),
            cameras=torch.from_numpy(self.cameras[views]),
            axis_scales=torch.ones(len(views), 3),
            random_values=torch.ones(len(views), AUGMENTATION_RANDOM_COUNT),
            gate_random_values=torch.ones(len(views), GATE_RANDOM_COUNT),
        )

    def sample_mismatched_priors(self, views: np.ndarray, grids: np.ndarray) -> np.ndarray:
        """Return (B, mismatched_priors) training shapes of other classes that are not duplicates of `grids`."""
        shapes = self.reader.view_shapes[views]
        global_ids = self.reader.get_global_ids(shapes)
        train_labels = self.reader.labels[self.train_shapes]
        prior_indices = np.empty((len(views), self.mismatched_priors), int)
        for row, (view, shape, global_id, grid) in enumerate(zip(views, shapes, global_ids, grids, strict=True)):
            is_duplicate = self.duplicates.find_duplicates(global_id, grid)
            is_same_class = train_labels == self.reader.labels[shape]
            bank_indices = sample_random_priors(is_duplicate, is_same_class, self.mismatched_priors, view)
            prior_indices[row] = self.train_shapes[bank_indices]
        return prior_indices


class TrainBatches(Dataset):
    """Training batches, indexed by the sampler's state at their first sample."""

    def __init__(self, reader: DatasetReader, config: Config) -> None:
        if config.model.has_projected_skips and not reader.has_cameras:
            raise UserError(f"{reader.root}: some training views have no camera; set model.projection=false")
        self.reader = reader
        self.config = config
        self.dataset = ShapeDataset(
            reader,
            resolution=config.model.resolution,
            priors=config.model.priors,
            prior_set=config.data.priors,
            without_classes=config.data.without_classes,
            mismatched_priors=config.data.mismatched_priors,
        )
        self.shapes = self.dataset.train_shapes
        batch_size = config.train.batch_size
        if len(self.shapes) < batch_size:
            raise UserError(f"{reader.root} has {len(self.shapes)} training shapes, and a batch needs {batch_size}")
        weights = np.array(reader.source_weights, float)[reader.shape_sources[self.shapes]]
        self.inclusion_probabilities = compute_inclusion_probabilities(weights, batch_size)
        """For each of `shapes`, the probability that a pass includes it. With equal weights, a pass is an epoch."""
        self.pass_shape_count = max(batch_size, int(self.inclusion_probabilities.sum()))
        self.block_orders: dict[tuple[int, int], np.ndarray] = {}
        """The most recent results of `generate_block_order`, by pass and partition count."""

    def __getitem__(self, start: SamplerState) -> tuple[Batch, list[str]]:
        """Return the batch, and a message for each corrupt image that was replaced."""
        augment = self.config.effective_augment
        shapes, view_numbers = self.select_samples(start)
        if self.reader.files.cache:
            self.prefetch_files(start)
        positions = start.position + np.arange(self.config.train.batch_size)
        random_values = generate_uniform(self.config.train.seed, start.epoch, positions, GATE_COLUMNS.stop)

        corruption_messages: list[str] = []
        views = []
        images = []
        for shape, view_number in zip(shapes, view_numbers, strict=True):
            view, image = self.read_valid_view(shape, view_number, corruption_messages)
            views.append(view)
            images.append(image)
        mirrored = random_values[:, MIRROR_COLUMN] < augment.mirror
        batch = self.dataset.read(np.stack(views), np.stack(images), mirrored)
        if augment.stretch:
            batch = stretch_targets(batch, augment.stretch, random_values[:, STRETCH_COLUMNS])
        batch = batch._replace(
            random_values=torch.from_numpy(random_values[:, AUGMENTATION_COLUMNS]).float(),
            gate_random_values=torch.from_numpy(random_values[:, GATE_COLUMNS]).float(),
        )
        return batch, corruption_messages

    def select_samples(self, start: SamplerState) -> tuple[np.ndarray, np.ndarray]:
        """Return the (B,) shape indices of a batch, and the number of the selected view within each shape."""
        seed = self.config.train.seed
        batch_size = self.config.train.batch_size
        start = locate_in_pass(start, len(self.shapes), self.pass_shape_count, batch_size)
        positions = start.position + np.arange(batch_size)
        block_size = self.reader.manifest.block_shapes
        if not block_size:
            # A dataset that is not stored in blocks is shuffled globally.
            shapes = self.shapes[generate_permutation(seed, start.epoch, len(self.shapes))[positions]]
            view_values = generate_uniform(seed, start.epoch, positions, VIEW_COLUMN + 1)[:, VIEW_COLUMN]
            return shapes, (view_values * self.reader.view_counts[shapes]).astype(int)
        shapes = self.shapes[self.get_block_order(start)[positions]]
        view_counts = self.reader.view_counts[shapes]
        _, slot_values = generate_block_random_values(seed, start.epoch, shapes // block_size).T
        slots = (slot_values * view_counts).astype(int)
        return shapes, get_slot_view(slots, shapes, view_counts)

    def get_block_order(self, state: SamplerState) -> np.ndarray:
        """Return the order of the pass `state.epoch`, as indices in `shapes`."""
        key = (state.epoch, state.partition_count)
        if key not in self.block_orders:
            if len(self.block_orders) == MAX_CACHED_ORDERS:
                oldest_key = next(iter(self.block_orders))
                del self.block_orders[oldest_key]
            batch_size = self.config.train.batch_size
            block_size = self.reader.manifest.block_shapes
            seed = self.config.train.seed
            selected = select_pass_shapes(seed, state.epoch, self.inclusion_probabilities, self.pass_shape_count)
            order = generate_block_order(
                seed=seed,
                epoch=state.epoch,
                partition_count=state.partition_count,
                batch_size=batch_size,
                blocks=self.shapes[selected] // block_size,
                window_size=max(batch_size, SHUFFLE_WINDOW_BLOCKS * block_size),
            )
            self.block_orders[key] = selected[order]
        return self.block_orders[key]

    def prefetch_files(self, start: SamplerState) -> None:
        """Start the downloads for this batch, and for its partition's batch half a shuffle window later."""
        batch_size = self.config.train.batch_size
        samples_per_step = start.partition_count * batch_size
        samples_per_epoch = len(self.shapes) // samples_per_step * samples_per_step
        half_window_size = SHUFFLE_WINDOW_BLOCKS // 2 * self.reader.manifest.block_shapes
        lookahead_steps = 1 + half_window_size // batch_size
        lookahead_samples = min(samples_per_epoch, samples_per_step * lookahead_steps)
        epoch_offset, position = divmod(start.position + lookahead_samples, samples_per_epoch)
        later_start = SamplerState(start.epoch + epoch_offset, position, start.partition_count)
        for state in (start, later_start):
            if state.epoch < self.config.train.epochs:
                shapes, view_numbers = self.select_samples(state)
                views = self.reader.first_views[shapes] + view_numbers
                self.reader.files.prefetch_files(self.reader.iter_tar_names(views))
                self.dataset.targets.prefetch_shards(shapes.tolist())

    def read_valid_view(self, shape: int, view_number: int, corruption_messages: list[str]) -> tuple[int, np.ndarray]:
        """Return the index and image of the first valid view of `shape`, starting from `view_number`.

        A replacement is from the same shape, which keeps the shapes of a batch distinct.
        """
        first_view = self.reader.first_views[shape]
        view_count = self.reader.view_counts[shape]
        for attempt in range(view_count):
            view = first_view + (view_number + attempt) % view_count
            try:
                return view, self.reader.read_image(view)
            except CorruptImageError as error:
                corruption_messages.append(f"{error} (view {view - first_view} of {self.reader.ids[shape]})")
        raise UserError(f"{corruption_messages[-1]}, and so is every other view of that shape")


def stretch_targets(batch: Batch, stretch: float, random_values: np.ndarray) -> Batch:
    """Stretch `batch.targets` in place, and return the batch with the corresponding `axis_scales`."""
    axis_scales = sample_axis_scales(compute_box_extents(batch.shapes.numpy()), stretch, random_values)
    # At 32^3, `shapes` and `targets` share their memory.
    unstretched_shapes = batch.shapes.clone()
    for target, target_scales in zip(batch.targets.numpy(), axis_scales, strict=True):
        target[:] = stretch_grid(target, target_scales)
    return batch._replace(shapes=unstretched_shapes, axis_scales=torch.from_numpy(axis_scales).float())


def sample_random_priors(is_duplicate: np.ndarray, is_same_class: np.ndarray, count: int, view: int) -> np.ndarray:
    """Return `count` random bank indices of other classes, or of other shapes if the bank has one class.

    The masks compare each shape of the bank with the sample's. `view` is the seed.
    """
    excluded = is_duplicate if is_same_class.all() else is_duplicate | is_same_class
    candidates = np.flatnonzero(~excluded)
    if not len(candidates):
        raise UserError("mismatched priors need a bank with a shape that is not a near-duplicate of the sample's")
    (random_values,) = generate_uniform(seed=0, epoch=0, positions=np.array([view]), count=count)
    return candidates[(random_values * len(candidates)).astype(int)]
