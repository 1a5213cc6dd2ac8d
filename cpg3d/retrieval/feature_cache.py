"""A frozen backbone whose outputs are cached by image content, for the retriever, the matcher and training.

Each channel of a feature map is quantized to 8 bits between its extremes. Computed maps are quantized too, so a result
does not depend on what is cached.
"""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from cpg3d.config.paths import Url
from cpg3d.data.transforms import preprocess_images
from cpg3d.models.backbone import Backbone
from cpg3d.runtime.devices import DTYPES, autocast
from cpg3d.storage.feature_store import FeatureStore, compute_key
from cpg3d.storage.reader import FEATURE_CACHE_DIRECTORY
from cpg3d.storage.records import compute_checksum

CPU_BATCH_SIZE = 6
"""On a CPU, every backbone call has this batch size, so that an image's rounding errors are always the same."""
MAX_LEVEL = 255


class FeatureCache:
    """Uses the dataset's store for this backbone and its settings. For a remote dataset, rows stay in memory.

    `max_bytes` and `is_writable` are those of `FeatureStore`.
    """

    def __init__(
        self,
        backbone: Backbone,
        crop: float,
        image_size: int,
        precision: str,
        *,
        dataset_root: Path,
        max_bytes: float,
        is_writable: bool,
    ) -> None:
        self.backbone = backbone
        self.crop = crop
        self.image_size = image_size
        self.precision = precision
        name = compute_checksum(f"{backbone.stages} {crop} {image_size} {precision}", backbone.state_dict())[:16]
        directory = None if isinstance(dataset_root, Url) else dataset_root / FEATURE_CACHE_DIRECTORY / name
        self.store = FeatureStore(directory, max_bytes, is_writable)
        maps, class_token = self._run_backbone(torch.zeros(1, 1, 1, 4, dtype=torch.uint8), torch.tensor([False]))
        self.map_shapes = [feature_map.shape[1:] for feature_map in maps]
        """(C, H, W) for each stage."""
        self.token_width = class_token.shape[1]
        self.row_bytes = _pack_rows(maps, class_token).shape[1]

    @property
    def device(self) -> torch.device:
        return self.backbone.mean.device

    @torch.compiler.disable
    @torch.no_grad()
    def get_features(self, rgba: Tensor, mirrored: Tensor) -> tuple[list[Tensor], Tensor]:
        """Return `Backbone.forward_with_token` of (B, S, S, 4) uint8 `rgba`, flipped where the mask `mirrored` is."""
        keys = compute_image_keys(rgba, mirrored)
        rows = np.empty((len(keys), self.row_bytes), np.uint8)
        missing_indices = []
        for index, key in enumerate(keys):
            row = self.store.read_row(key)
            if row is None:
                missing_indices.append(index)
            else:
                rows[index] = row
        if missing_indices:
            rows[missing_indices] = self.compute_rows(rgba[missing_indices], mirrored[missing_indices]).cpu().numpy()
            for index in missing_indices:
                self.store.add_row(keys[index], rows[index])
        return self._unpack_rows(torch.from_numpy(rows).to(self.device))

    def compute_rows(self, rgba: Tensor, mirrored: Tensor) -> Tensor:
        """Return the (B, row_bytes) packed features, without reading the store."""
        image_count = len(rgba)
        batch_size = CPU_BATCH_SIZE if self.device.type == "cpu" else image_count
        padded_indices = torch.arange(image_count + -image_count % batch_size) % image_count
        rows = [
            _pack_rows(*self._run_backbone(rgba[indices], mirrored[indices]))
            for indices in padded_indices.split(batch_size)
        ]
        return torch.cat(rows)[:image_count]

    @torch.no_grad()
    def _run_backbone(self, rgba: Tensor, mirrored: Tensor) -> tuple[list[Tensor], Tensor]:
        images = preprocess_images(rgba.to(self.device), self.crop, self.image_size, mirrored.to(self.device))
        with autocast(self.device, self.precision):
            return self.backbone.forward_with_token(images)

    def _unpack_rows(self, rows: Tensor) -> tuple[list[Tensor], Tensor]:
        """Invert `_pack_rows`. The maps are channels-last, in the dtype of `precision`."""
        channel_counts = [channel_count for channel_count, _, _ in self.map_shapes]
        float_widths = [self.token_width, *channel_counts, *channel_counts]
        float_bytes, *stage_levels = rows.split([4 * sum(float_widths), *map(torch.Size.numel, self.map_shapes)], dim=1)
        floats = float_bytes.clone(memory_format=torch.contiguous_format).view(torch.float32)
        class_token, *ranges = floats.split(float_widths, dim=1)
        minimums = ranges[: len(stage_levels)]
        steps = ranges[len(stage_levels) :]
        maps = []
        for levels, minimum, step, (channel_count, height, width) in zip(
            stage_levels, minimums, steps, self.map_shapes, strict=True
        ):
            values = levels.unflatten(1, (-1, channel_count)).float().mul_(step[:, None]).add_(minimum[:, None])
            maps.append(values.unflatten(1, (height, width)).permute(0, 3, 1, 2).to(DTYPES[self.precision]))
        return maps, class_token


def compute_image_keys(rgba: Tensor, mirrored: Tensor) -> list[bytes]:
    """Return the store's key for each of the (B, S, S, 4) uint8 images."""
    images = rgba.cpu().numpy()
    return [compute_key(image.tobytes() + bytes([flag])) for image, flag in zip(images, mirrored.tolist(), strict=True)]


def _pack_rows(maps: list[Tensor], class_token: Tensor) -> Tensor:
    """Return (B, bytes): in fp32 the token, each channel's minimum and its step; then each map's (H, W, C) levels."""
    minimums = []
    steps = []
    stage_levels = []
    for feature_map in maps:
        pixels = feature_map.permute(0, 2, 3, 1).flatten(1, 2).float()
        minimum = pixels.amin(dim=1)
        step = ((pixels.amax(dim=1) - minimum) / MAX_LEVEL).clamp(min=torch.finfo().tiny)
        levels = ((pixels - minimum[:, None]) / step[:, None]).round().byte()
        minimums.append(minimum)
        steps.append(step)
        stage_levels.append(levels.flatten(1))
    floats = torch.cat([class_token.float(), *minimums, *steps], dim=1)
    return torch.cat([floats.view(torch.uint8), *stage_levels], dim=1)
