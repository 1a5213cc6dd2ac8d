"""A fitted retriever with its bank, and its file. It segments a photo's object, and finds its priors and its match."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from itertools import batched
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from cpg3d.config.convert import RetrieverConfig
from cpg3d.errors import UserError, wrap_errors
from cpg3d.geometry.duplicates import DuplicateFinder
from cpg3d.migrations import RETRIEVER_FORMAT
from cpg3d.models.backbone import SkipInitialization
from cpg3d.rendering.templates import TEMPLATE_AZIMUTHS
from cpg3d.retrieval.bank import BANK_TENSOR_KEYS, Bank
from cpg3d.retrieval.embedding import AZIMUTH_BINS, FeatureExtractor, RetrievalHead, count_cell_voxels
from cpg3d.retrieval.matching import Matcher
from cpg3d.retrieval.search import InvertedFileIndex, search_exact
from cpg3d.retrieval.whitening import WhitenedEmbedding
from cpg3d.segmentation.segmenter import Segmenter
from cpg3d.storage.records import Record, load_tensors, save_tensors

WHITENED_SCORE_WEIGHT = 0.5
"""The whitened embedding's weight in a shape's score. The learned head has the remainder."""
TEMPLATE_BATCH_SHAPES = 2
"""The number of shapes whose templates are encoded in one batch."""
GRID_BATCH_SIZE = 1024


class RetrieverRecord(Record):
    FILE_FORMAT = RETRIEVER_FORMAT
    settings: RetrieverConfig


class TooFewShapesError(UserError):
    @classmethod
    def from_top_k(cls, top_k: int) -> Self:
        return cls(f"the bank has fewer than {top_k} shapes besides a query's near-duplicates")


class Retriever(nn.Module):
    """The frozen retrieval modules. Move it to its device first, then call `set_bank`; `load` does both."""

    def __init__(
        self,
        settings: RetrieverConfig,
        extractor: FeatureExtractor,
        head: RetrievalHead,
        whitened_embedding: WhitenedEmbedding | None = None,
        segmenter: Segmenter | None = None,
        matcher: Matcher | None = None,
        index: InvertedFileIndex | None = None,
    ) -> None:
        super().__init__()
        self.settings = settings
        self.extractor = extractor
        self.head = head
        self.whitened_embedding = whitened_embedding
        self.segmenter = segmenter
        self.matcher = matcher
        self.index = index
        self.eval().requires_grad_(False)

    @classmethod
    def load(cls, path: Path, device: torch.device | str = "cpu") -> Self:
        """Load a retriever file. Its tensor keys determine which optional modules are built."""
        settings, weights, bank = read_retriever(path)
        with SkipInitialization():
            extractor = FeatureExtractor(settings, pretrained=False, device=device)
        has_segmenter = any(key.startswith("segmenter.") for key in weights)
        retriever = cls(
            settings,
            extractor,
            head=RetrievalHead(extractor.regions_width, bool(settings.pose)),
            whitened_embedding=WhitenedEmbedding(extractor) if "prototypes" in bank.rows else None,
            segmenter=Segmenter(extractor.channels) if has_segmenter else None,
            matcher=Matcher(extractor) if "keys" in bank.rows else None,
            index=InvertedFileIndex(*weights["index.centroids"].shape) if "cells" in bank.rows else None,
        )
        retriever.load_state_dict(weights)
        if _count_bytes(bank.rows) < _count_bytes(weights):
            # Copy a small bank: its rows would keep the whole file mapped, including a second copy of the weights.
            bank = bank.select_items(range(len(bank.items)))
        retriever.to(device).set_bank(bank)
        return retriever

    def save(self, path: Path) -> None:
        save_retriever(path, self.settings, self.state_dict(), self.bank)

    def set_bank(self, bank: Bank) -> None:
        """Move `bank` to the retriever's device, and search it from now on."""
        rows = self.add_index_rows(bank.rows)
        self.bank = Bank(bank.items, rows, bank.fine_grids)
        self.grids = rows["grids"]
        # Invalidate the cached property.
        vars(self).pop("duplicate_finder", None)
        if self.index:
            self.index.set_shapes(self.get_embedding_parts(rows), rows["cells"])
        else:
            self.embeddings = torch.cat(self.get_embedding_parts(rows), dim=1)

    def add_index_rows(self, rows: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return `rows` on the retriever's device, with `shapes` and `cells` if the retriever has an index."""
        if not self.index or "cells" in rows:
            return self._move_rows(rows)
        rows = self.add_shape_embeddings(rows)
        return rows | {"cells": self.index.assign_cells(self.get_embedding_parts(rows))}

    def add_shape_embeddings(self, rows: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return `rows` on the retriever's device, with the grids' fp16 embeddings under `shapes`."""
        rows = self._move_rows(rows)
        return rows | {"shapes": self._get_shape_embeddings(rows).half()}

    def get_embedding_parts(self, rows: dict[str, Tensor]) -> list[Tensor]:
        """Return the (N, D_i) tensors whose concatenation is compared with the output of `compute_queries`."""
        return [self._get_shape_embeddings(rows), *(rows[key] for key in ("views", "prototypes") if key in rows)]

    def _get_shape_embeddings(self, rows: dict[str, Tensor]) -> Tensor:
        """A bank with an index stores its grids' embeddings. A smaller one computes them at load."""
        if "shapes" in rows:
            return rows["shapes"]
        batches = rows["grids"].split(GRID_BATCH_SIZE)
        return torch.cat([self.head.embed_shapes(count_cell_voxels(grids)) for grids in batches])

    def _move_rows(self, rows: dict[str, Tensor]) -> dict[str, Tensor]:
        return {key: tensor.to(self.extractor.device) for key, tensor in rows.items()}

    def compute_bank_rows(
        self, templates: Iterable[np.ndarray], map_batches: Callable[..., Iterable[dict[str, Tensor]]] = map
    ) -> dict[str, Tensor]:
        """Return the bank rows that depend on images, from each shape's (TEMPLATE_COUNT, S, S, 4) uint8 templates.

        `map_batches` may be a concurrent `map` if the extractor has no cache.
        """
        batch_rows = list(map_batches(self._encode_templates, batched(templates, TEMPLATE_BATCH_SHAPES)))
        if not batch_rows:
            return {}
        return {key: torch.cat([rows[key] for rows in batch_rows]) for key in batch_rows[0]}

    @torch.no_grad()
    def _encode_templates(self, templates: Sequence[np.ndarray]) -> dict[str, Tensor]:
        rgba = torch.from_numpy(np.stack(templates)).to(self.extractor.device)
        encoded = self.extractor.encode_cached(rgba.flatten(0, 1))
        features = encoded.features.unflatten(0, rgba.shape[:2])
        rows = self.matcher.compute_bank_rows(encoded, rgba) if self.matcher else {}
        if self.head.pose:
            bin_azimuths = np.arange(AZIMUTH_BINS) * 360 / AZIMUTH_BINS
            nearest_templates = np.cos(np.radians(TEMPLATE_AZIMUTHS[:, None] - bin_azimuths)).argmax(axis=0)
            rows["views"] = self.head.embed_views(features[:, nearest_templates])
        if self.whitened_embedding:
            rows["prototypes"] = self.whitened_embedding.compute_prototype(features)
        return rows

    @cached_property
    def duplicate_finder(self) -> DuplicateFinder:
        return DuplicateFinder([item.id for item in self.bank.items], self.grids.cpu().numpy())

    def find_duplicates(self, global_ids: Sequence[str | None], grids: np.ndarray) -> Tensor:
        """Return a (B, bank size) mask of the shapes that share an id with, or nearly duplicate, B packed `grids`."""
        return torch.from_numpy(self.duplicate_finder.find_duplicates_batch(global_ids, grids))

    def rank_bank(self, features: Tensor, top_k: int, excluded: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the (B, top_k) scores and bank indices for (B, F) image `features`, best first.

        `excluded` is a (B or 1, bank size) mask of the shapes to skip.
        """
        if excluded is not None:
            if (~excluded).sum(dim=1).min() < top_k:
                raise TooFewShapesError.from_top_k(top_k)
            excluded = excluded.to(features.device).expand(len(features), -1)
        return self.search_bank(self.compute_queries(features), top_k, excluded)

    def compute_queries(self, features: Tensor) -> Tensor:
        """Map (B, F) image features to (B, D) queries, whose inner product with an embedding is its shape's score."""
        head_queries = self.head.compute_queries(features)
        if not self.whitened_embedding:
            return head_queries
        whitened_queries = self.whitened_embedding(features)
        return torch.cat([(1 - WHITENED_SCORE_WEIGHT) * head_queries, WHITENED_SCORE_WEIGHT * whitened_queries], dim=1)

    def search_bank(self, queries: Tensor, top_k: int, excluded: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the (B, top_k) scores and bank indices for (B, D) `queries`, through the index if there is one."""
        if self.index:
            return self.index.search_cells(queries, top_k, excluded)
        return search_exact(queries, self.embeddings, top_k, excluded)


def read_retriever(path: Path) -> tuple[RetrieverConfig, dict[str, Tensor], Bank]:
    """Return a retriever file's settings, weights and bank, without building its modules."""
    record, tensors = load_tensors(path, RetrieverRecord)
    with wrap_errors(f"{path} is damaged", ValueError, KeyError):
        bank = Bank.from_tensors(tensors)
    return record.settings, tensors, bank


def read_retriever_weights(path: Path) -> dict[str, Tensor]:
    """Return a retriever file's weights, without parsing its bank."""
    _, tensors = load_tensors(path, RetrieverRecord)
    return {key: tensor for key, tensor in tensors.items() if key not in BANK_TENSOR_KEYS}


def save_retriever(path: Path, settings: RetrieverConfig, weights: dict[str, Tensor], bank: Bank) -> None:
    save_tensors(path, RetrieverRecord(settings=settings), weights | bank.to_tensors())


def _count_bytes(tensors: dict[str, Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors.values())
