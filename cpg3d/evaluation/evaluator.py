"""Predict and score every sample of a dataset split, distributed over the ranks."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, partial
from pathlib import Path

import numpy as np
import torch
from numcodecs import zstd
from PIL import Image
from torch import Tensor

from cpg3d.bundle.format import BUNDLE_DIRECTORY
from cpg3d.bundle.training_shapes import TrainingShapes, load_training_shapes
from cpg3d.config.schema import OCCUPANCY_THRESHOLD, PRIOR_RESOLUTION, EvalConfig
from cpg3d.data.dataset import sample_random_priors
from cpg3d.data.workers import load_batches
from cpg3d.errors import UserError
from cpg3d.evaluation.baselines import BLEND_PRIOR_COUNT, MODEL_METHOD, Baselines
from cpg3d.evaluation.metrics import PreparedGrid, Score, compute_score
from cpg3d.geometry.cropping import crop_square, find_object_box
from cpg3d.geometry.grids import pack_grids, unpack_grids, upsample_nearest
from cpg3d.inference.pipeline import PipelineOptions, PipelineOutput, run_pipeline
from cpg3d.inference.predictor import Predictor
from cpg3d.inference.prior_ranking import build_prior_ranker
from cpg3d.inference.view_batch import ORIGINAL
from cpg3d.models.cpg3d import Parts
from cpg3d.models.layers import upsample_grid
from cpg3d.retrieval.bank import BankItem
from cpg3d.retrieval.shape_names import RankShapes, get_retriever_name
from cpg3d.runtime.distributed import DistributedContext
from cpg3d.runtime.processes import map_in_processes
from cpg3d.runtime.progress import track_progress
from cpg3d.storage.manifest import compute_fingerprint
from cpg3d.storage.reader import DatasetReader
from cpg3d.storage.volumes import GridReader

VIEWS_PER_BATCH = 16
SAMPLES_PER_TASK = 24
"""The minimum number of consecutive samples in one task of a scoring worker."""
SAMPLES_PER_WORKER = 64
"""One scoring worker is started for each this many samples, up to the rank's CPU count."""
MAX_FEATURE_SAMPLES = 2000
"""At most this many samples keep their features, for the report's t-SNE plot."""


@dataclass
class Sample:
    view_index: int
    """The dataset index of the sample's first view."""
    predictions: dict[str, bytes]
    """Each method's grid, as `compress_grid` returns it. After scoring, only that of MODEL_METHOD is kept."""
    target: bytes
    """The ground-truth grid, in the same encoding."""
    prior_indices: list[int] = field(default_factory=list)
    """Indices in the bank."""
    duplicate_indices: list[int] = field(default_factory=list)
    """The bank shapes that were excluded from retrieval: the target itself and its near-duplicates."""
    features: dict[str, np.ndarray] = field(default_factory=dict)
    """The feature vectors of the "image" and of the first "prior", for a subset of the samples."""
    scores: dict[str, Score] = field(default_factory=dict)


def compress_grid(packed: np.ndarray) -> bytes:
    """Compress a bit-packed (N, N, N / 8) grid."""
    return zstd.compress(packed, 1)


def decompress_grid(compressed: bytes) -> np.ndarray:
    """Return the (N, N, N) boolean grid."""
    packed = np.frombuffer(zstd.decompress(compressed), np.uint8)
    resolution = round((8 * len(packed)) ** (1 / 3))
    return unpack_grids(packed.reshape(resolution, resolution, -1))


@lru_cache(maxsize=32)
def prepare_grid(compressed: bytes, resolution: int) -> PreparedGrid:
    """Upsample a grid to `resolution`, and mesh it. Consecutive samples of a shape share most grids."""
    return PreparedGrid.from_grid(upsample_nearest(decompress_grid(compressed), resolution))


def score_sample(sample: Sample, resolution: int) -> dict[str, Score]:
    target = prepare_grid(sample.target, resolution)
    return {
        method: compute_score(prepare_grid(prediction, resolution), target, seed=sample.view_index)
        for method, prediction in sample.predictions.items()
    }


def threshold_occupancy(occupancy: Tensor, resolution: int) -> np.ndarray:
    """Return the packed grids of (B, N, N, N) probabilities, after upsampling them to `resolution`."""
    return pack_grids((upsample_grid(occupancy, resolution) > OCCUPANCY_THRESHOLD).cpu().numpy())


def select_views(dataset: DatasetReader, eval_config: EvalConfig) -> np.ndarray:
    """Return the dataset index of each sample's first view."""
    view_indices = dataset.get_split_views(eval_config.split, 1 if eval_config.together else eval_config.views)
    if eval_config.classes:
        is_shape_selected = dataset.get_class_mask(eval_config.classes)
        view_indices = view_indices[is_shape_selected[dataset.view_shapes[view_indices]]]
    if not len(view_indices):
        qualifier = " of these classes" if eval_config.classes else ""
        raise UserError(f"{dataset.root} has no {eval_config.split} shapes{qualifier}")
    min_view_count = dataset.view_counts[dataset.view_shapes[view_indices]].min()
    if min_view_count < (eval_config.together or 1):
        raise UserError(
            f"{dataset.root}: some shapes have {min_view_count} views, too few for together={eval_config.together}"
        )
    return view_indices


class SplitEvaluator(ABC):
    """Scores one method on the samples of `eval_config`. A subclass supplies the predictions."""

    resolution: int
    target_reader: GridReader
    training_shapes: TrainingShapes
    """The shapes that the leak check compares the targets with."""

    def __init__(self, data: Path, eval_config: EvalConfig, context: DistributedContext) -> None:
        self.eval_config = eval_config
        self.context = context
        self.dataset = DatasetReader(data)
        self.view_indices = select_views(self.dataset, eval_config)
        self.views_per_sample = eval_config.together or 1
        self.bank_items: list[BankItem] = []
        self.bank_grids = np.empty(0, np.uint8)
        """(bank, 32, 32, 4) packed grids of `bank_items`, which a sample's `prior_indices` refer to."""
        self.run_directory: Path | None = None
        """The directory with the method's training metrics, if it has one."""
        self.name = ""
        """The name of the evaluated directory."""

    @abstractmethod
    def _predict_samples(self) -> list[Sample]:
        """Return this rank's samples, not yet scored."""

    @cached_property
    def bank_ids(self) -> list[str]:
        return [item.id for item in self.bank_items]

    @cached_property
    def baselines(self) -> Baselines | None:
        """The baselines of the bank or, without one, of the dataset's train split."""
        if not self.eval_config.baselines:
            return None
        if self.bank_items:
            return Baselines(self.dataset, self.bank_ids, [item.category for item in self.bank_items], self.bank_grids)
        return Baselines.from_train_split(self.dataset) if "train" in self.dataset.splits else None

    def load_views(self, view_indices: np.ndarray) -> np.ndarray:
        """Return (n, S, S, 4) uint8 views."""
        return self.dataset.read_images(view_indices)

    def build_sample(self, view_index: int, grid: np.ndarray, nearest_indices: np.ndarray | None = None) -> Sample:
        """Return the sample of a packed predicted `grid`. `nearest_indices` are the retrieved shapes, best first."""
        shape_index = int(self.dataset.view_shapes[view_index])
        predictions = {MODEL_METHOD: grid}
        if self.baselines:
            predictions |= self.baselines.predict(shape_index, nearest_indices)
        (target,) = self.target_reader.read(np.array([shape_index]))
        return Sample(
            view_index=view_index,
            predictions={method: compress_grid(prediction) for method, prediction in predictions.items()},
            target=compress_grid(target),
        )

    def run(self) -> list[Sample]:
        """Return the scored samples of all ranks, sorted by view index.

        Batches and random seeds depend only on the view indices, so the result is independent of the world size.
        """
        samples = self._predict_samples()
        worker_count = max(1, min(self.context.cpus_per_rank, len(samples) // SAMPLES_PER_WORKER))
        score = partial(score_sample, resolution=self.resolution)
        all_scores = list(map_in_processes(score, samples, worker_count, "scoring", SAMPLES_PER_TASK))
        for sample, scores in zip(samples, all_scores, strict=True):
            sample.scores = scores
            sample.predictions = {MODEL_METHOD: sample.predictions[MODEL_METHOD]}
        gathered = [sample for rank_samples in self.context.gather_objects(samples) for sample in rank_samples]
        return sorted(gathered, key=lambda sample: sample.view_index)


class Evaluator(SplitEvaluator):
    """Scores the network of a bundle."""

    def __init__(
        self,
        run: Path,
        data: Path,
        eval_config: EvalConfig,
        context: DistributedContext,
        parts: Parts | None = None,
        retriever: RankShapes | None = None,
    ) -> None:
        super().__init__(data, eval_config, context)
        retriever_path = None
        if eval_config.priors:
            retriever_path = self.dataset.fetch_retriever(self.dataset.check_prior_set(eval_config.priors))
        self.predictor = Predictor(run, context.device, retriever_path, parts)
        self.predictor.drop_held_out_shapes()
        self.imported_set = None if retriever else self._find_imported_set()
        self.prior_ranker = None if self.imported_set else build_prior_ranker(self.predictor, retriever)
        self.prior_origin = get_retriever_name(retriever) if retriever else None
        """The user's retriever that ranks the priors, or None for the built-in one."""
        if self.imported_set:
            self.prior_origin = self.dataset.manifest.priors[self.imported_set].origin
            self.imported_priors = self.dataset.read_prior_indices(self.imported_set)[:, ORIGINAL]
        self.bank_items = self.predictor.bank_items
        self.bank_grids = self.predictor.bank_grids.cpu().numpy()
        bundle_directory = self.predictor.bundle_directory.resolve()
        self.run_directory = bundle_directory.parent
        self.name = self.run_directory.name if bundle_directory.name == BUNDLE_DIRECTORY else bundle_directory.name

        feature_stride = 1 + len(self.view_indices) // MAX_FEATURE_SAMPLES
        self.feature_view_indices = set(self.view_indices[::feature_stride].tolist())

        model_config = self.predictor.config
        if eval_config.mismatched_priors > model_config.priors:
            raise UserError(
                f"--mismatched-priors is {eval_config.mismatched_priors}, "
                f"but the model takes only {model_config.priors} priors"
            )
        self.resolution = eval_config.resolution or model_config.resolution
        if self.resolution < model_config.resolution:
            raise UserError(f"the model's grid is {model_config.resolution}^3; --resolution cannot be coarser")
        self.target_reader = self.dataset.get_grid_reader(self.resolution)
        self.training_shapes = load_training_shapes(bundle_directory, self.predictor.record, self.dataset)
        if eval_config.priors:
            # That prior set's retriever was fitted on this dataset.
            excluded_classes = self.dataset.get_excluded_classes(eval_config.priors)
            self.training_shapes = self.training_shapes.include_dataset(self.dataset, excluded_classes)

    def _find_imported_set(self) -> str | None:
        """Return the prior set that was asked for, or else trained on, if the dataset has it and it was imported."""
        provenance = self.predictor.record.provenance
        name = self.eval_config.priors or provenance.prior_set
        prior_set = self.dataset.manifest.priors.get(name)
        if not (prior_set and prior_set.origin):
            return None
        is_training_set = compute_fingerprint(prior_set.files) == provenance.priors
        return name if self.eval_config.priors or is_training_set else None

    def _get_imported_rankings(self, view_indices: np.ndarray) -> list[np.ndarray]:
        """Return the bank indices of each view's imported priors."""
        dataset = self.dataset
        rankings = []
        for shapes in self.imported_priors[view_indices]:
            names = [f"{dataset.get_category(shape)}/{dataset.ids[shape]}" for shape in shapes]
            rankings.append(self.predictor.bank_names.find_indices(names))
        return rankings

    def load_views(self, view_indices: np.ndarray) -> np.ndarray:
        """Return (n, S, S, 4) uint8 views. Pix3D's images are stored cropped to the object, and are reframed here."""
        images = self.dataset.read_images(view_indices)
        if self.dataset.manifest.source != "pix3d":
            return images
        keeps_background = not self.eval_config.masked
        if keeps_background:
            images[..., 3] = 255
        record = self.predictor.record
        views = []
        for image in map(Image.fromarray, images):
            box = find_object_box(image.getchannel("A")) or (0, 0, *image.size)
            views.append(crop_square(image, box, record.object_fill, record.view_size, keeps_background))
        return np.array(views)

    def _predict_samples(self) -> list[Sample]:
        view_indices = (self.view_indices[:, None] + np.arange(self.views_per_sample)).ravel()
        batch_size = self.views_per_sample if self.views_per_sample > 1 else VIEWS_PER_BATCH
        batches = [view_indices[start : start + batch_size] for start in range(0, len(view_indices), batch_size)]
        batches = self.context.get_rank_slice(batches)
        loaded = zip(batches, load_batches(self.load_views, batches, self.context.device), strict=True)
        samples = []
        with self.dataset.acquire_shared_lock():
            for batch_indices, views in track_progress(loaded, len(batches), "predicting"):
                samples += self._predict_batch(
                    batch_indices.reshape(-1, self.views_per_sample),
                    views.unflatten(0, (-1, self.views_per_sample)).numpy(),
                )
        return samples

    def _predict_batch(self, view_indices: np.ndarray, views: np.ndarray) -> list[Sample]:
        """Predict from (samples, views_per_sample, S, S, 4) `views`, whose dataset indices are `view_indices`."""
        shape_indices = self.dataset.view_shapes[view_indices[:, 0]]
        if retriever := self.predictor.retriever:
            coarse_targets = self.dataset.get_grid_reader(PRIOR_RESOLUTION).read(shape_indices)
            duplicate_masks = retriever.find_duplicates(self.dataset.get_global_ids(shape_indices), coarse_targets)
        else:
            duplicate_masks = torch.zeros(len(shape_indices), 0, dtype=torch.bool)

        # The protocol shows the model each view once, as it is stored. Only multi-view fusion needs masks.
        preprocess = partial(self.predictor.preprocessor.preprocess_dataset_view, segment=self.views_per_sample > 1)
        objects = [[preprocess(view) for view in sample_views] for sample_views in views]
        options = PipelineOptions(
            mirror=False,
            run_matcher=False,
            use_matches=False,
            top_k=BLEND_PRIOR_COUNT,
            excluded=duplicate_masks,
            replacement_priors=self._sample_mismatched_priors(view_indices, duplicate_masks.numpy()),
            rank_priors=self.prior_ranker,
        )
        if self.imported_set:
            options = replace(options, rank_priors=lambda _views: self._get_imported_rankings(view_indices.ravel()))
        output = run_pipeline(self.predictor, objects, options)

        grids = threshold_occupancy(output.occupancy, self.resolution)
        prior_indices = output.priors.indices.tolist()
        nearest_indices = output.retrieved.cpu().numpy()
        samples = []
        for row, view_index in enumerate(view_indices[:, 0].tolist()):
            sample = self.build_sample(view_index, grids[row], nearest_indices[row] if self.bank_items else None)
            sample.prior_indices = prior_indices[row]
            sample.duplicate_indices = np.flatnonzero(duplicate_masks[row].numpy()).tolist()
            if view_index in self.feature_view_indices:
                sample.features = extract_features(output, row)
            samples.append(sample)
        return samples

    def _sample_mismatched_priors(self, view_indices: np.ndarray, duplicate_masks: np.ndarray) -> Tensor | None:
        """Return (views, mismatched_priors) random bank indices from classes other than each sample's, if any."""
        count = self.eval_config.mismatched_priors
        if not count:
            return None
        bank_categories = np.array([item.category for item in self.predictor.bank_items])
        rows = []
        for sample_view_indices, is_duplicate in zip(view_indices, duplicate_masks, strict=True):
            category = self.dataset.get_category(self.dataset.view_shapes[sample_view_indices[0]])
            is_same_class = bank_categories == category
            rows += [sample_random_priors(is_duplicate, is_same_class, count, view) for view in sample_view_indices]
        return torch.from_numpy(np.stack(rows))


def extract_features(output: PipelineOutput, row: int) -> dict[str, np.ndarray]:
    """Copy the image feature and the first prior's feature of the object at `row`, so that the batch can be freed."""
    features = {}
    if output.image_features is not None:
        features["image"] = output.image_features[row].cpu().numpy().copy()
    if output.prior_features is not None:
        features["prior"] = output.prior_features[row, 0].cpu().numpy().copy()
    return features
