"""The Python interface to a trained model: it loads and segments photos, runs the pipeline, and wraps the output."""

import threading
from collections.abc import Sequence
from dataclasses import replace
from itertools import batched, chain
from numbers import Integral
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypedDict, Unpack, get_args, overload

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from cpg3d.config.paths import parse_local_path
from cpg3d.config.schema import DEFAULT_NEAREST_COUNT, MAX_NEAREST_COUNT, MAX_PHOTOS_PER_OBJECT, PRIOR_RESOLUTION
from cpg3d.errors import UserError
from cpg3d.inference.catalogue_shape import CatalogueShape
from cpg3d.inference.colouring import CameraView
from cpg3d.inference.image_loading import Box, ImageLike, load_image
from cpg3d.inference.meshing import clamp_occupancy
from cpg3d.inference.pipeline import PipelineOptions, PipelineOutput, run_pipeline
from cpg3d.inference.predictor import Predictor, Ranking
from cpg3d.inference.preprocessing import PreprocessedImage
from cpg3d.inference.prior_ranking import build_prior_ranker
from cpg3d.inference.result import Reconstruction, RetrievedShape
from cpg3d.inference.retrieval_blend import (
    blend_mean_shape,
    compute_mean_shape,
    compute_retrieval_agreement,
    estimate_iou,
)
from cpg3d.inference.shape_fit import fit_bank_shape
from cpg3d.inference.shape_index import ShapeIndex
from cpg3d.inference.silhouettes import Silhouettes
from cpg3d.inference.source_meshes import MeshDirectory
from cpg3d.models.cpg3d import Parts
from cpg3d.retrieval.matching import MATCH_THRESHOLD
from cpg3d.retrieval.shape_names import RankShapes
from cpg3d.runtime.devices import get_default_device

PHOTOS_PER_BATCH = 8
MIN_CONFIDENT_IOU = 0.4
"""A result with a lower `estimate_iou` gets a warning."""
MIN_RETRIEVAL_AGREEMENT = 0.8
"""A fitted shape with a lower `compute_retrieval_agreement` gets the same warning."""
MIN_BLENDED_BANK_SIZE = 1000
"""The retrieved shapes of a smaller bank are too dissimilar, and blending them in lowers the IoU."""
MIN_FITTED_BANK_SIZE = 1000
"""With a smaller bank, the default shape is the network's."""
MIN_CONFIDENT_FIT_SCORE = 0.7
"""A fitted shape with a lower score gets POOR_FIT_WARNING."""
POOR_FIT_WARNING = "no shape of the bank fits the object well"
UNCERTAIN_SHAPE_WARNING = "the model is unsure of this shape"

_shape_index_lock = threading.Lock()
"""Prevents concurrent batches from each building a copy of the index."""

ShapeKind = Literal["network", "fitted"]
CandidateSet = Literal["all", "added"]
ImageList = list[Any] | tuple[Any, ...]
MaskList = Sequence[ImageLike | None] | None
BoxList = Sequence[Box | None] | None


class ReconstructOptions(TypedDict, total=False):
    match: bool
    """If False, no bank shape is declared to be the object."""
    nearest: int
    """The number of bank shapes in `Reconstruction.nearest`."""
    shape: ShapeKind | None
    """The result for an object without a match. The default is "fitted" with `meshes` or a large bank."""
    candidates: CandidateSet | None
    """The shapes that may be ranked in `nearest` or matched. The default is "added" if the bank has any such."""
    candidate: int | None
    """The rank in `nearest`, from 1, of the shape to return as the match, whatever its score."""
    match_threshold: float
    """The minimum score of a match."""
    meshes: str | Path | None
    """The directory of the bank's source meshes, which then replace its grids in matched and fitted meshes."""


class ShapeSelection(NamedTuple):
    """The validated options that select the geometry of a result."""

    shape: ShapeKind
    candidate: int | None
    mesh_directory: MeshDirectory | None
    is_fittable: np.ndarray
    """(bank,) mask of the shapes that may be fitted."""


class Reconstructor:
    """A trained model that reconstructs shapes from photos. `cpg3d.load` returns one."""

    def __init__(
        self, run: Path, device: str | None = None, parts: Parts | None = None, retriever: RankShapes | None = None
    ) -> None:
        self.predictor = Predictor(run, torch.device(device) if device else get_default_device(), parts=parts)
        self.prior_ranker = build_prior_ranker(self.predictor, retriever)
        self.preprocessor = self.predictor.preprocessor
        self._shape_index: ShapeIndex | None = None
        self._mesh_directories: dict[Path, MeshDirectory] = {}

    @overload
    def reconstruct(
        self,
        image: ImageLike,
        mask: ImageLike | None = None,
        box: Box | None = None,
        remove_background: bool = False,
        **options: Unpack[ReconstructOptions],
    ) -> Reconstruction: ...

    @overload
    def reconstruct(
        self,
        image: ImageList,
        mask: MaskList = None,
        box: BoxList = None,
        remove_background: bool = False,
        *,
        together: Literal[True],
        **options: Unpack[ReconstructOptions],
    ) -> Reconstruction: ...

    @overload
    def reconstruct(
        self,
        image: ImageList,
        mask: MaskList = None,
        box: BoxList = None,
        remove_background: bool = False,
        *,
        together: Literal[False] = False,
        **options: Unpack[ReconstructOptions],
    ) -> list[Reconstruction]: ...

    def reconstruct(
        self,
        image: Any,
        mask: Any = None,
        box: Any = None,
        remove_background: bool = False,
        *,
        together: bool = False,
        **options: Any,
    ) -> Any:
        """Reconstruct the object in `image`: a path, bytes, an open file, a Pillow image or an array.

        `box` is (left, top, right, bottom). For a list of images or a (B, H, W, C) array, `mask` and `box` are lists
        too, and the result is a list. With `together`, the images show one object, and there is one result.
        """
        is_batch = isinstance(image, list | tuple) or getattr(image, "ndim", 0) == 4
        if not is_batch:
            photo = self.preprocessor.preprocess_image(image, mask, box, remove_background)
            return self.reconstruct_objects([[photo]], **options)[0]

        masks = [None] * len(image) if mask is None else mask
        boxes = [None] * len(image) if box is None else box
        if not len(image) == len(masks) == len(boxes):
            raise UserError(f"{len(image)} images need as many masks and boxes")
        if together and not 0 < len(image) <= MAX_PHOTOS_PER_OBJECT:
            raise UserError(f"an object takes from 1 to {MAX_PHOTOS_PER_OBJECT} photos, not {len(image)}")
        photos = chain.from_iterable(
            self.preprocessor.preprocess_images([load_image(*inputs) for inputs in batch], remove_background)
            for batch in batched(zip(image, masks, boxes, strict=True), PHOTOS_PER_BATCH)
        )
        if together:
            return self.reconstruct_objects([list(photos)], **options)[0]
        # This call validates `options` before any photo is loaded, and also for an empty list.
        results = self.reconstruct_objects([], **options)
        # A preprocessed photo holds its features, so only one batch is kept in memory.
        for batch in batched(photos, PHOTOS_PER_BATCH):
            results += self.reconstruct_objects([[photo] for photo in batch], **options)
        return results

    def reconstruct_objects(
        self,
        objects: Sequence[Sequence[PreprocessedImage]],
        match: bool = True,
        nearest: int = DEFAULT_NEAREST_COUNT,
        excluded: Tensor | None = None,
        *,
        shape: ShapeKind | None = None,
        candidates: CandidateSet | None = None,
        candidate: int | None = None,
        match_threshold: float = MATCH_THRESHOLD,
        meshes: str | Path | None = None,
    ) -> list[Reconstruction]:
        """Reconstruct each of `objects` from its preprocessed photos. `ReconstructOptions` describes the options.

        `excluded` is a (1, bank) mask of the shapes that may be neither priors, matches nor fitted shapes.
        Without `objects`, the call only validates the options.
        """
        bank_size = len(self.predictor.bank_grids)
        is_allowed = np.ones(bank_size, bool) if excluded is None else ~excluded[0].cpu().numpy()
        candidate_mask = self._build_candidate_mask(candidates)
        check_options(nearest, shape, match_threshold, bank_size)
        check_candidate(candidate, int((is_allowed if candidate_mask is None else is_allowed & candidate_mask).sum()))
        mesh_directory = None if meshes is None else self._open_mesh_directory(meshes)
        selection = ShapeSelection(
            shape=shape or ("fitted" if mesh_directory or bank_size >= MIN_FITTED_BANK_SIZE else "network"),
            candidate=candidate,
            mesh_directory=mesh_directory,
            is_fittable=mesh_directory.filter_shapes(is_allowed) if mesh_directory else is_allowed,
        )
        options = PipelineOptions(
            mirror=True,
            run_matcher=True,
            use_matches=match,
            top_k=min(MAX_NEAREST_COUNT, int(is_allowed.sum())),
            excluded=excluded,
            candidate_mask=None if candidate_mask is None else torch.from_numpy(candidate_mask),
            match_threshold=match_threshold,
            rank_priors=self.prior_ranker,
        )
        batch_size = PHOTOS_PER_BATCH if all(len(photos) == 1 for photos in objects) else 1
        results = []
        for start in range(0, len(objects), batch_size):
            batch = objects[start : start + batch_size]
            output = run_pipeline(self.predictor, [sort_photos(photos) for photos in batch], options)
            for index, photos in enumerate(batch):
                results.append(self._build_reconstruction(output, index, photos, nearest, selection))
        return results

    @property
    def _blends_retrieved_shapes(self) -> bool:
        """The paper's model has no vote of the priors, and the retrieved 32^3 grids would thicken a finer shape."""
        config = self.predictor.config
        has_large_bank = len(self.predictor.bank_grids) >= MIN_BLENDED_BANK_SIZE
        return has_large_bank and config.has_gate and config.resolution == PRIOR_RESOLUTION and not self.prior_ranker

    def _build_candidate_mask(self, candidates: CandidateSet | None) -> np.ndarray | None:
        """Return the (bank,) mask of `candidates`, or None for the whole bank."""
        if candidates not in (None, *get_args(CandidateSet)):
            raise UserError(f"candidates must be all or added, not {candidates!r}")
        is_added = self.predictor.retriever.bank.added_mask if self.predictor.retriever else np.zeros(0, bool)
        if candidates == "added" and not is_added.any():
            raise UserError("candidates is added, but the bank has no added shape; add meshes with `cpg3d bank add`")
        return is_added if candidates != "all" and is_added.any() else None

    def _open_mesh_directory(self, meshes: str | Path) -> MeshDirectory:
        root = parse_local_path(meshes).absolute()
        if root not in self._mesh_directories or self._mesh_directories[root].items is not self.predictor.bank_items:
            self._mesh_directories[root] = MeshDirectory(root, self.predictor.bank_items)
        return self._mesh_directories[root]

    def _get_shape_index(self) -> ShapeIndex:
        """Return the index of the current bank. It is built on first use."""
        assert self.predictor.retriever
        bank = self.predictor.retriever.bank
        with _shape_index_lock:
            if self._shape_index is None or self._shape_index.bank is not bank:
                self._shape_index = ShapeIndex(bank)
            return self._shape_index

    def _build_reconstruction(
        self,
        output: PipelineOutput,
        index: int,
        photos: Sequence[PreprocessedImage],
        nearest_count: int,
        selection: ShapeSelection,
    ) -> Reconstruction:
        """Wrap the object at `index` in `output`. `photos` are its photos, in the caller's order."""
        occupancy = output.occupancy[index].cpu().numpy()
        is_uncertain = estimate_iou(occupancy) < MIN_CONFIDENT_IOU
        retrieved = Ranking(*(values[index] for values in output.view_rankings))
        if len(photos) == 1 and self._blends_retrieved_shapes:
            mean_shape = compute_mean_shape(retrieved, self.predictor.bank_grids)
            if selection.shape == "fitted":
                is_uncertain |= compute_retrieval_agreement(occupancy, mean_shape) < MIN_RETRIEVAL_AGREEMENT
            occupancy = blend_mean_shape(occupancy, mean_shape)
        photo_warnings = sorted({warning for photo in photos for warning in photo.warnings})
        result = Reconstruction(
            occupancy=occupancy,
            camera_views=self._build_camera_views(photos, None if output.poses is None else output.poses[index]),
            priors=self._describe_shapes(Ranking(output.priors.scores[index], output.priors.indices[index])),
            doubts=photo_warnings + output.warnings[index],
            match=None,
            nearest=self._describe_shapes(Ranking(*(values[:nearest_count] for values in output.nearest[index]))),
        )
        if selection.candidate or output.is_matched[index]:
            bank_index = int(output.nearest[index].indices[(selection.candidate or 1) - 1])
            return self._replace_with_match(result, bank_index, selection.mesh_directory)
        if selection.shape == "fitted" and result.grid.any():
            result = self._replace_with_fitted_shape(result, retrieved, photos, selection)
            assert result.catalogue_shape
            if result.catalogue_shape.fit_score < MIN_CONFIDENT_FIT_SCORE:
                result.doubts.append(POOR_FIT_WARNING)
        if is_uncertain:
            result.doubts.append(UNCERTAIN_SHAPE_WARNING)
        return result

    def _replace_with_fitted_shape(
        self,
        result: Reconstruction,
        retrieved: Ranking,
        photos: Sequence[PreprocessedImage],
        selection: ShapeSelection,
    ) -> Reconstruction:
        """Fit a bank shape of the class that the (views, K) `retrieved` indicates to `photos` and to `result`."""
        views = result.camera_views
        cameras = [view.camera for view in views if view.camera is not None]
        index = self._get_shape_index()
        scores, indices = (values.cpu().numpy() for values in retrieved)
        fit = fit_bank_shape(
            index,
            index.filter_by_best_class(selection.is_fittable, indices, scores),
            result.occupancy,
            cameras=np.stack(cameras) if cameras else None,
            silhouettes=Silhouettes.from_photos(photos, crop_fraction=1),
        )
        if fit.cameras is not None:
            views = [view._replace(camera=camera) for view, camera in zip(views, fit.cameras, strict=True)]
        shape = self._load_catalogue_shape(fit.bank_index, selection.mesh_directory)
        shape = replace(shape, extents=fit.extents, fit_score=fit.score)
        occupancy = clamp_occupancy(result.occupancy, shape.compute_grid(len(result.occupancy)))
        return replace(result, occupancy=occupancy, camera_views=views, catalogue_shape=shape)

    def _replace_with_match(
        self, result: Reconstruction, bank_index: int, mesh_directory: MeshDirectory | None
    ) -> Reconstruction:
        shape = self._load_catalogue_shape(bank_index, mesh_directory)
        if mesh_directory and not shape.source_files:
            result.doubts.append(f"{mesh_directory.root} has no mesh file of {shape.item.name}, so its grid is used")
        occupancy = shape.compute_grid(len(result.occupancy)).astype(np.float32)
        return replace(result, occupancy=occupancy, match=shape.item.id, catalogue_shape=shape)

    def _load_catalogue_shape(self, bank_index: int, mesh_directory: MeshDirectory | None) -> CatalogueShape:
        assert self.predictor.retriever
        bank = self.predictor.retriever.bank
        source_files = mesh_directory.get_files(bank_index) if mesh_directory else []
        return CatalogueShape(
            bank.items[bank_index], bank.get_grid(bank_index), extents=None, source_files=source_files
        )

    def _build_camera_views(self, photos: Sequence[PreprocessedImage], poses: Tensor | None) -> list[CameraView]:
        """Pair `photos` with their cameras. The (photos, 7) `poses` are in the order of `sort_photos`."""
        cameras_by_photo_id = {}
        if poses is not None:
            cameras = self.predictor.compute_view_cameras(poses.cpu().numpy())
            cameras_by_photo_id = dict(zip(map(id, sort_photos(photos)), cameras, strict=True))
        return [
            CameraView(Image.fromarray(photo.view), Image.fromarray(photo.mask), cameras_by_photo_id.get(id(photo)))
            for photo in photos
        ]

    def _describe_shapes(self, ranking: Ranking) -> list[RetrievedShape]:
        packed_grids = self.predictor.bank_grids[ranking.indices].cpu().numpy()
        shapes = []
        for index, score, grid in zip(ranking.indices.tolist(), ranking.scores.tolist(), packed_grids, strict=True):
            item = self.predictor.bank_items[index]
            shapes.append(RetrievedShape(item.id, item.category, score, item.source, item.size, grid))
        return shapes


def check_options(nearest: int, shape: str | None, match_threshold: float, bank_size: int) -> None:
    if not 0 <= nearest <= MAX_NEAREST_COUNT:
        raise UserError(f"nearest must be from 0 to {MAX_NEAREST_COUNT}, not {nearest}")
    if shape not in (None, *get_args(ShapeKind)):
        raise UserError(f"shape must be network or fitted, not {shape!r}")
    if shape == "fitted" and not bank_size:
        raise UserError("shape is fitted, but the model has no bank, since its dataset had no priors")
    if not 0 <= match_threshold <= 1:
        raise UserError(f"match_threshold must be from 0 to 1, not {match_threshold}")


def check_candidate(candidate: int | None, candidate_count: int) -> None:
    if candidate is None:
        return
    if not candidate_count:
        raise UserError(f"candidate is {candidate}, but the model has no bank shape to rank")
    max_rank = min(candidate_count, MAX_NEAREST_COUNT)
    if not (isinstance(candidate, Integral) and 1 <= candidate <= max_rank):
        raise UserError(f"candidate must be an integer from 1 to {max_rank}, not {candidate}")


def sort_photos(photos: Sequence[PreprocessedImage]) -> list[PreprocessedImage]:
    """Sort by content. Multi-view fitting amplifies rounding errors, which would otherwise depend on the order."""
    return sorted(photos, key=lambda photo: photo.view.tobytes())
