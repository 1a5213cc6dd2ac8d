"""A cache of the features of a dataset's views. Its shards survive a job, and several jobs can write them."""

from collections import deque
from collections.abc import Iterator
from copy import deepcopy
from itertools import cycle

import numpy as np
import torch
from torch import Tensor

from cpg3d.data.workers import load_batches
from cpg3d.retrieval.embedding import FeatureExtractor
from cpg3d.runtime.files import atomic_path
from cpg3d.runtime.progress import track_progress
from cpg3d.storage.manifest import compute_fingerprint
from cpg3d.storage.reader import PRIOR_WORK_DIRECTORY, DatasetReader
from cpg3d.storage.records import compute_checksum

VIEWS_PER_BATCH = 60
"""A multiple of the feature cache's CPU_BATCH_SIZE, so that no batch is padded."""
VIEWS_PER_SHARD = 16_384
"""Approximate, because a shape's views are never divided between shards."""


class ViewFeatures:
    """Each shard is a (views, 2, F) fp16 array for consecutive shapes: every view, unmirrored and mirrored.

    A shard's file name holds a checksum of the dataset and the extractor, so a stale shard is never read.
    """

    def __init__(self, dataset: DatasetReader, extractor: FeatureExtractor) -> None:
        self.dataset = dataset
        self.extractor = extractor
        _, first_shapes, self.shape_shards = np.unique(
            dataset.first_views // VIEWS_PER_SHARD, return_index=True, return_inverse=True
        )
        self.shard_offsets = np.append(dataset.first_views[first_shapes], len(dataset.view_index))
        """Shard i holds the views from `shard_offsets[i]` up to `shard_offsets[i + 1]`."""

        description = f"{compute_fingerprint(dataset.manifest.files)} {extractor.image_size}"
        cache_key = compute_checksum(description, extractor.state_dict())[:16]
        directory = dataset.root / PRIOR_WORK_DIRECTORY
        self.shard_paths = [directory / f"{cache_key}-{shard:05d}.npy" for shard in range(len(first_shapes))]

    @torch.no_grad()
    def write_shards(self, devices: list[torch.device], task_index: int = 0, task_count: int = 1) -> None:
        """Write every `task_count`-th shard from `task_index`, unless it exists. Batches rotate over `devices`."""
        view_batches = self._list_missing_batches(task_index, task_count)
        extractors = [self.extractor, *(_copy_to_device(self.extractor, device) for device in devices[1:])]
        image_batches = load_batches(self.dataset.read_images, view_batches, devices[0])
        jobs = zip(view_batches, image_batches, cycle(extractors))

        pending_features: deque[Tensor] = deque()
        shard_features = []
        for views, images, extractor in track_progress(jobs, len(view_batches), "extracting features"):
            pending_features.append(_encode_with_mirrors(extractor, images))
            shard = self.shape_shards[self.dataset.view_shapes[views[0]]]
            is_shard_complete = views[-1] + 1 == self.shard_offsets[shard + 1]
            # Copying a result blocks, so it waits until every device has a batch queued.
            max_pending = 0 if is_shard_complete else len(devices)
            while len(pending_features) > max_pending:
                shard_features.append(pending_features.popleft().cpu().numpy())
            if is_shard_complete:
                with atomic_path(self.shard_paths[shard]) as temporary_path:
                    np.save(temporary_path, np.concatenate(shard_features))
                shard_features.clear()

    def iter_features(self, shapes: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """For each shard, yield those of the sorted `shapes` that it holds, and their (2 * views, F) features.

        Row 2v is view v, and row 2v + 1 is its mirror image.
        """
        shards, first_indices = np.unique(self.shape_shards[shapes], return_index=True)
        for shard, shard_shapes in zip(shards, np.split(shapes, first_indices[1:]), strict=False):
            row_indices = self.dataset.get_shape_views(shard_shapes) - self.shard_offsets[shard]
            features = np.load(self.shard_paths[shard], mmap_mode="r")[row_indices]
            yield shard_shapes, np.asarray(features).reshape(-1, self.extractor.width)

    def _list_missing_batches(self, task_index: int, task_count: int) -> list[np.ndarray]:
        """Return the view indices of this task's unwritten shards, in batches that stay within one shard."""
        batches = []
        for shard in range(task_index, len(self.shard_paths), task_count):
            if self.shard_paths[shard].exists():
                continue
            shard_start, shard_end = self.shard_offsets[shard : shard + 2]
            for start in range(shard_start, shard_end, VIEWS_PER_BATCH):
                batches.append(np.arange(start, min(start + VIEWS_PER_BATCH, shard_end)))
        return batches


def _copy_to_device(extractor: FeatureExtractor, device: torch.device) -> FeatureExtractor:
    """Return a copy without the cache, whose synchronous reads would keep the devices from working in parallel."""
    return deepcopy(extractor, {id(extractor.cache): None}).to(device)


def _encode_with_mirrors(extractor: FeatureExtractor, images: Tensor) -> Tensor:
    """Map (B, H, W, 4) uint8 images to (B, 2, F) fp16 features on the extractor's device."""
    images = images.to(extractor.device, non_blocking=True)
    features = []
    for is_mirrored in (False, True):
        mirrored = torch.full((len(images),), is_mirrored, device=extractor.device)
        features.append(extractor.encode_cached(images, mirrored).features)
    return torch.stack(features, dim=1).half()
