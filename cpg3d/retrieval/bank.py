"""The bank: the retrievable shapes, with their metadata, grids and embeddings."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, Self

import numpy as np
import torch
from numcodecs import zstd
from pydantic import BaseModel, TypeAdapter
from torch import Tensor

from cpg3d.config.schema import PRIOR_RESOLUTION, Resolution
from cpg3d.errors import wrap_errors
from cpg3d.geometry.grids import pack_grids, unpack_grids
from cpg3d.retrieval.shape_names import ShapeNames

ROW_KEYS = (
    "grids",  # (N, 32, 32, 4) bit-packed occupancy; the only key that every bank has
    "views",  # (N, AZIMUTH_BINS * VIEW_EMBEDDING_DIM), if the head estimates pose
    "prototypes",  # (N, D) whitened embeddings, if the retriever has a backbone
    "keys",  # (N, D) whitened embeddings by which the matcher builds its shortlist
    "patches",  # (N, templates, patches, PATCH_DIM / 2) patch vectors of 4 bits a component, for the matcher
    "patch_weights",  # (N, templates, patches) uint8, for the matcher
    "view_similarity",  # (N,) mean similarity of consecutive templates, for the matcher
    "shapes",  # (N, SHAPE_EMBEDDING_DIM) embeddings of the grids, stored only with an index
    "cells",  # (N,) each shape's cell in the index
)
"""The keys of `Bank.rows`, for a bank of N shapes. They are also tensor keys of a retriever file."""
ITEMS_KEY = "items"
FINE_GRIDS_KEY = "fine"
FINE_GRID_ENDS_KEY = "fine_ends"
BANK_TENSOR_KEYS = (*ROW_KEYS, ITEMS_KEY, FINE_GRIDS_KEY, FINE_GRID_ENDS_KEY)
"""The tensors of a retriever file that are not module weights."""
ZSTD_LEVEL = 3


class BankItem(BaseModel):
    """The metadata of one shape. `source`, `size` and `digest` are set only for a shape read from a mesh file."""

    id: str
    category: str
    split: Literal["train", "val", "test", "added"] = "train"
    """The shape's dataset split. Evaluation excludes val and test shapes from retrieval."""
    source: str | None = None
    size: tuple[float, float, float] | None = None
    digest: str | None = None
    resolution: Resolution = PRIOR_RESOLUTION
    """The resolution of the shape's finest grid in the bank."""

    @property
    def name(self) -> str:
        return f"{self.category}/{self.id}"


ITEM_LIST_ADAPTER = TypeAdapter(list[BankItem])


@dataclass(frozen=True)
class Bank:
    items: list[BankItem]
    rows: dict[str, Tensor]
    """Tensors with one row for each shape; see `ROW_KEYS`."""
    fine_grids: list[bytes]
    """Each shape's bit-packed, compressed grid above 32^3, or empty bytes if it has none."""

    @cached_property
    def added_mask(self) -> np.ndarray:
        """(N,): the shapes that `bank add` has added."""
        return np.array([item.split == "added" for item in self.items], bool)

    @cached_property
    def names(self) -> ShapeNames:
        return ShapeNames([item.id for item in self.items], [item.category for item in self.items], "the bank")

    @classmethod
    def from_rows(cls, items: list[BankItem], rows: dict[str, Tensor]) -> Self:
        """Return a bank without fine grids."""
        return cls(items, rows, [b""] * len(items))

    @classmethod
    def from_tensors(cls, tensors: dict[str, Tensor]) -> Self:
        """Invert `to_tensors`, and remove the bank's keys from `tensors`."""
        items = ITEM_LIST_ADAPTER.validate_json(tensors.pop(ITEMS_KEY).numpy().tobytes())
        rows = {key: tensors.pop(key) for key in ROW_KEYS if key in tensors}
        if FINE_GRIDS_KEY not in tensors:
            return cls.from_rows(items, rows)
        end_offsets = tensors.pop(FINE_GRID_ENDS_KEY).numpy()
        fine_grids = np.split(tensors.pop(FINE_GRIDS_KEY).numpy(), end_offsets[:-1])
        return cls(items, rows, [grid.tobytes() for grid in fine_grids])

    @classmethod
    def from_banks(cls, banks: Sequence["Bank"]) -> Self:
        """Concatenate `banks`, which must all have the first one's row keys."""
        return cls(
            items=[item for bank in banks for item in bank.items],
            rows={key: torch.cat([bank.rows[key] for bank in banks]) for key in banks[0].rows},
            fine_grids=[grid for bank in banks for grid in bank.fine_grids],
        )

    def to_tensors(self) -> dict[str, Tensor]:
        """Serialize the bank. The items are JSON in a tensor, because a safetensors header is limited to 100 MB."""
        items_json = ITEM_LIST_ADAPTER.dump_json(self.items, exclude_none=True)
        tensors = self.rows | {ITEMS_KEY: _to_byte_tensor(items_json)}
        if any(self.fine_grids):
            tensors[FINE_GRIDS_KEY] = _to_byte_tensor(b"".join(self.fine_grids))
            tensors[FINE_GRID_ENDS_KEY] = torch.tensor([len(grid) for grid in self.fine_grids]).cumsum(0)
        return tensors

    def select_items(self, indices: Sequence[int]) -> "Bank":
        """Return a copy with the shapes at `indices`, in that order."""
        return Bank(
            items=[self.items[index] for index in indices],
            rows={key: tensor[list(indices)] for key, tensor in self.rows.items()},
            fine_grids=[self.fine_grids[index] for index in indices],
        )

    def get_grid(self, index: int) -> np.ndarray:
        """Return the finest grid of the shape at `index`, as (R, R, R) booleans."""
        item = self.items[index]
        resolution = item.resolution
        if resolution == PRIOR_RESOLUTION:
            return unpack_grids(self.rows["grids"][index].cpu().numpy())
        packed_grid = np.empty((resolution, resolution, resolution // 8), np.uint8)
        with wrap_errors(f"the bank's grid of {item.name} is damaged", RuntimeError, ValueError):
            zstd.decompress(self.fine_grids[index], packed_grid)
        return unpack_grids(packed_grid)

    def set_grid(self, index: int, grid: np.ndarray) -> None:
        """Replace the finest grid of the shape at `index`. Its 32^3 grid in `rows` is unchanged."""
        resolution = len(grid)
        self.items[index] = self.items[index].model_copy(update={"resolution": resolution})
        self.fine_grids[index] = zstd.compress(pack_grids(grid), ZSTD_LEVEL) if resolution > PRIOR_RESOLUTION else b""


def _to_byte_tensor(content: bytes) -> Tensor:
    return torch.frombuffer(bytearray(content), dtype=torch.uint8)
