"""The axes of a batch of views: (objects, photos, orientations).

The network treats every view as an independent row. The orientation axis has size 1, or size 2 with mirror
augmentation. A mirrored view shows the object reflected along the last axis of its grid.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cpg3d.inference.preprocessing import PreprocessedImage

ORIGINAL = 0
"""The index of the unmirrored view on the orientation axis."""
MIRRORED = 1
"""The index of the horizontally flipped view on the orientation axis."""


class ViewLayout(NamedTuple):
    """The axis sizes, for `Tensor.unflatten` of the network's rows."""

    object_count: int
    photo_count: int
    """Photos of each object."""
    orientation_count: int

    @property
    def views_per_object(self) -> int:
        return self.photo_count * self.orientation_count

    def select_first_views(self, rows: Tensor) -> Tensor:
        """Map (views, ...) to (objects, ...): the unmirrored view of each object's first photo."""
        return rows.unflatten(0, self)[:, 0, ORIGINAL]

    def expand_to_views(self, rows: Tensor) -> Tensor:
        """Map (objects, ...) to (views, ...). A single row is returned unchanged, since it broadcasts."""
        return rows if len(rows) == 1 else rows.repeat_interleave(self.views_per_object, dim=0)

    def build_mirror_mask(self, device: torch.device) -> Tensor:
        """Return (views,) booleans that mark the mirrored views."""
        is_mirrored = torch.arange(self.orientation_count, device=device) == MIRRORED
        return is_mirrored.expand(self).flatten()


def stack_views(objects: Sequence[Sequence[PreprocessedImage]], mirror: bool) -> Tensor:
    """Return (objects, photos, orientations, S, S, 4) uint8 views. All `objects` have the same number of photos."""

    def build_orientations(photo: PreprocessedImage, is_only_photo: bool) -> list[np.ndarray]:
        if not mirror:
            return [photo.view]
        # A single photo gains from a different view. Pose refinement needs both orientations to share one camera.
        source = photo.alternate_view if is_only_photo else photo.view
        return [photo.view, source[:, ::-1]]

    views = [[build_orientations(photo, len(photos) == 1) for photo in photos] for photos in objects]
    return torch.from_numpy(np.array(views))


def invert_mirroring(grids: Tensor) -> Tensor:
    """Reflect the mirrored entries of (..., orientations, N, N, N) `grids` back into the object's frame."""
    orientations = list(grids.unbind(dim=-4))
    if len(orientations) == 1:
        return grids
    return torch.stack([orientations[ORIGINAL], orientations[MIRRORED].flip(-1)], dim=-4)
