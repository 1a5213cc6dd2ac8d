"""Fitting the matcher on a dataset's training views, and calibrating its scores on held-out shapes."""

from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from cpg3d.config.schema import PRIOR_RESOLUTION
from cpg3d.geometry.cropping import crop_square, find_object_box
from cpg3d.geometry.duplicates import DuplicateFinder
from cpg3d.preparation.bank_building import build_bank_item
from cpg3d.preparation.matcher_calibration import calibrate_matcher
from cpg3d.preparation.optimization import run_optimizer
from cpg3d.preparation.whitening_training import fit_whitening
from cpg3d.rendering.templates import TEMPLATE_COUNT
from cpg3d.retrieval.bank import Bank
from cpg3d.retrieval.embedding import FeatureExtractor
from cpg3d.retrieval.matching import (
    PATCH_DIM,
    SIMILARITY_SCALE,
    Matcher,
    Patches,
    compute_patch_mask,
    compute_patch_similarity,
    flatten_patches,
    select_templates,
    to_patches,
)
from cpg3d.retrieval.retriever import Retriever
from cpg3d.runtime.progress import track_progress
from cpg3d.storage.manifest import SPLITS
from cpg3d.storage.reader import HASH_SPLIT_PREFIX, DatasetReader

MAX_TRAINING_SHAPES = 400
MAX_QUERY_VIEWS = 16
"""The number of a shape's views that are matched against templates, in training and calibration."""
MAX_CALIBRATION_SHAPES = 100
MIN_CALIBRATION_SHAPES = 10
"""With fewer val shapes, a fold of the train split is held out as well."""
PCA_SHAPE_COUNT = 48
PCA_TEMPLATE_STRIDE = 5
PCA_DIM = 256
"""The projection is trained on this many principal components of the patches."""
WHITENING_SHRINKAGE = 0.5

DEFAULT_STEP_COUNT = 400
BATCH_SIZE = 24
LEARNING_RATE = 5e-3
HARD_NEGATIVE_POOL_SIZE = 12
"""A view's negatives are drawn from this many of the most similar other shapes."""
NEGATIVES_PER_VIEW = 4
TEMPLATES_PER_SHAPE = 2
"""The number of a shape's templates that a step compares with a view."""
TEMPLATE_REFRESH_STEPS = 100
"""The flattened templates, which select those to compare, are recomputed at this interval."""
BATCH_NEGATIVES_WEIGHT = 0.5


class MatcherData(NamedTuple):
    """The patches of N training shapes and V query views, as principal components."""

    template_patches: Tensor
    """(N, TEMPLATE_COUNT, patches, PCA_DIM)."""
    template_masks: Tensor
    """(N, TEMPLATE_COUNT, patches) foreground mask."""
    view_patches: Tensor
    """(V, patches, PCA_DIM)."""
    view_shapes: Tensor
    """(V,) shape indices below N."""
    hard_negatives: Tensor
    """(V, HARD_NEGATIVE_POOL_SIZE) indices of other shapes, the most similar first."""


def add_matcher(retriever: Retriever, dataset: DatasetReader, fold_shapes: np.ndarray) -> None:
    """Fit and calibrate a matcher for `retriever`, whose bank is the train split, and add its rows to the bank.

    If the dataset is a catalogue, a user's meshes that cpg3d split, the bank also gains its val and test shapes.
    `fold_shapes` are training shapes to hold out for calibration if the val split is too small.
    """
    config = retriever.settings
    extractor = retriever.extractor
    train_shapes, val_shapes, test_shapes = (
        dataset.get_split_shapes(split, config.without_classes) for split in SPLITS
    )
    held_out_shapes = val_shapes
    if len(val_shapes) < MIN_CALIBRATION_SHAPES:
        held_out_shapes = np.union1d(val_shapes, fold_shapes)
    held_out_shapes = sample_shapes(dataset, held_out_shapes, MAX_CALIBRATION_SHAPES, config.seed)
    fitted_shapes = np.setdiff1d(train_shapes, held_out_shapes)
    matcher = fit_matcher(dataset, extractor, fitted_shapes, config.steps or DEFAULT_STEP_COUNT, config.seed)
    retriever.matcher = matcher

    has_own_split = any(source.split.startswith(HASH_SPLIT_PREFIX) for source in dataset.sources)
    is_catalogue = dataset.has_templates and has_own_split
    if is_catalogue:
        bank_shapes = np.concatenate([train_shapes, val_shapes, test_shapes])
    else:
        bank_shapes = np.concatenate([train_shapes, np.intersect1d(val_shapes, held_out_shapes)])
    bank = _build_matcher_bank(retriever, dataset, bank_shapes)

    held_out_views = (load_query_views(dataset, shape) for shape in held_out_shapes)
    duplicate_mask = _find_duplicates(dataset, held_out_shapes, bank_shapes)
    calibrate_matcher(matcher, extractor, bank.rows, held_out_views, duplicate_mask)
    retriever.set_bank(bank if is_catalogue else bank.select_items(range(len(train_shapes))))


def sample_shapes(dataset: DatasetReader, shapes: np.ndarray, max_count: int, seed: int) -> np.ndarray:
    """Return a random sample of `shapes`. Those with stored templates come first, since added meshes have them too."""
    shapes = np.random.default_rng(seed).permutation(shapes)
    order = np.argsort(~dataset.template_mask[shapes], kind="stable")
    return shapes[order[:max_count]]


def _build_matcher_bank(retriever: Retriever, dataset: DatasetReader, shapes: np.ndarray) -> Bank:
    """Return a bank of `shapes` with the matcher's rows. `shapes` starts with those of the retriever's bank."""
    tracked_shapes = track_progress(shapes, len(shapes), "encoding the bank's templates")
    rows = retriever.compute_bank_rows(load_templates(dataset, shape) for shape in tracked_shapes)
    # Training shapes keep the rows by which the dataset's priors were ranked.
    for key in rows.keys() & retriever.bank.rows.keys():
        rows[key][: len(retriever.bank.items)] = retriever.bank.rows[key]
    rows["grids"] = torch.from_numpy(dataset.get_grid_reader(PRIOR_RESOLUTION).read(shapes)).to(retriever.grids.device)
    return Bank.from_rows([build_bank_item(dataset, shape) for shape in shapes], rows)


def load_templates(dataset: DatasetReader, shape: int) -> np.ndarray:
    """Return a shape's (TEMPLATE_COUNT, S, S, 4) templates. Without stored templates, its first views are cycled."""
    if dataset.template_mask[shape]:
        return _crop_to_objects(dataset, dataset.read_templates(shape))
    view_offsets = np.arange(_count_template_views(dataset, shape))[:TEMPLATE_COUNT]
    views = _crop_to_objects(dataset, dataset.read_images(dataset.first_views[shape] + view_offsets))
    return views[np.resize(view_offsets, TEMPLATE_COUNT)]


def load_query_views(dataset: DatasetReader, shape: int) -> np.ndarray:
    """Return (V, S, S, 4) views of a shape that are not among its templates."""
    view_offsets = np.arange(_count_template_views(dataset, shape), dataset.view_counts[shape])[-MAX_QUERY_VIEWS:]
    return _crop_to_objects(dataset, dataset.read_images(dataset.first_views[shape] + view_offsets))


def _count_template_views(dataset: DatasetReader, shape: int) -> int:
    """Return how many of a shape's first views serve as its templates."""
    return 0 if dataset.template_mask[shape] else dataset.view_counts[shape] * 3 // 4


def _crop_to_objects(dataset: DatasetReader, images: np.ndarray) -> np.ndarray:
    """Crop (B, H, W, 4) images as `reconstruct` would. A dataset of scenes is already cropped that way."""
    manifest = dataset.manifest
    if manifest.scenes:
        return images
    crops = []
    for image in map(Image.fromarray, images):
        alpha = image.getchannel("A")
        box = find_object_box(alpha) or (0, 0, *image.size)
        is_cut_out = alpha.getextrema()[0] == 0
        object_fill = manifest.object_fill if is_cut_out else 1
        crops.append(crop_square(image, box, object_fill, manifest.image_size))
    return np.array(crops)


def _find_duplicates(dataset: DatasetReader, shapes: np.ndarray, candidates: np.ndarray) -> Tensor:
    """Return a (len(shapes), len(candidates)) mask of the pairs that are the same shape or near-duplicates."""
    grid_reader = dataset.get_grid_reader(PRIOR_RESOLUTION)
    duplicate_finder = DuplicateFinder([dataset.ids[shape] for shape in candidates], grid_reader.read(candidates))
    mask = duplicate_finder.find_duplicates_batch(dataset.get_global_ids(shapes), grid_reader.read(shapes))
    return torch.from_numpy(mask)


def fit_matcher(
    dataset: DatasetReader, extractor: FeatureExtractor, shapes: np.ndarray, step_count: int, seed: int
) -> Matcher:
    """Return an uncalibrated matcher, trained on a sample of `shapes`."""
    device = extractor.device
    shapes = sample_shapes(dataset, shapes, MAX_TRAINING_SHAPES, seed)
    torch.manual_seed(seed)
    matcher = Matcher(extractor).to(device).requires_grad_(False)
    patch_mean, pca_basis = _compute_patch_pca(dataset, extractor, shapes[:PCA_SHAPE_COUNT])

    # For each shape: its templates, then its query views.
    shape_features = []
    shape_patches = []
    template_masks = []
    for shape in track_progress(shapes, len(shapes), "encoding shapes for the matcher"):
        images = np.concatenate([load_templates(dataset, shape), load_query_views(dataset, shape)])
        rgba = torch.from_numpy(images).to(device)
        encoded = extractor.encode_cached(rgba)
        shape_features.append(encoded.features)
        shape_patches.append(((encoded.extract_patches() - patch_mean) @ pca_basis).half())
        template_masks.append(compute_patch_mask(rgba[:TEMPLATE_COUNT]))

    embedding = matcher.whitened_embedding
    fit_whitening(embedding, shape_features, WHITENING_SHRINKAGE)
    view_counts = torch.tensor([len(features) - TEMPLATE_COUNT for features in shape_features], device=device)
    view_shapes = torch.arange(len(shapes), device=device).repeat_interleave(view_counts)
    keys = torch.stack([embedding.compute_prototype(features[:TEMPLATE_COUNT]) for features in shape_features]).float()
    key_similarity = embedding(torch.cat([features[TEMPLATE_COUNT:] for features in shape_features])) @ keys.T
    duplicate_mask = _find_duplicates(dataset, shapes, shapes).to(device)
    key_similarity = key_similarity.masked_fill(duplicate_mask[view_shapes], -1)

    data = MatcherData(
        template_patches=torch.stack([patches[:TEMPLATE_COUNT] for patches in shape_patches]),
        template_masks=torch.stack(template_masks),
        view_patches=torch.cat([patches[TEMPLATE_COUNT:] for patches in shape_patches]),
        view_shapes=view_shapes,
        hard_negatives=key_similarity.topk(min(HARD_NEGATIVE_POOL_SIZE, len(shapes) - 1)).indices,
    )
    projection = _fit_projection(data, step_count)
    # Fold the PCA into the projection, so that it applies to raw patches.
    matcher.project.weight.copy_(projection.weight @ pca_basis.T)
    matcher.project.bias.copy_(projection.bias - matcher.project.weight @ patch_mean)
    return matcher


def _compute_patch_pca(
    dataset: DatasetReader, extractor: FeatureExtractor, shapes: np.ndarray
) -> tuple[Tensor, Tensor]:
    """Return the (C,) mean of the templates' foreground patches, and a (C, PCA_DIM) basis that half whitens them."""
    foreground_patches = []
    for shape in shapes:
        rgba = torch.from_numpy(load_templates(dataset, shape)[::PCA_TEMPLATE_STRIDE]).to(extractor.device)
        foreground_patches.append(extractor.encode_cached(rgba).extract_patches()[compute_patch_mask(rgba)])
    patches = torch.cat(foreground_patches).double()
    eigenvalues, eigenvectors = torch.linalg.eigh(patches.T.cov())
    basis = eigenvectors / eigenvalues.clamp(min=1e-3) ** 0.25
    return patches.mean(dim=0).float(), basis.flip(1)[:, :PCA_DIM].float()


def _fit_projection(data: MatcherData, step_count: int) -> nn.Linear:
    """Train the patch projection with two contrastive losses.

    A view's own shape must outscore that view's negatives, and also the negatives of every view in the batch.
    The second loss makes scores comparable between views.
    """
    device = data.view_patches.device
    projection = nn.Linear(data.view_patches.shape[-1], PATCH_DIM + 1).to(device)
    nn.init.zeros_(projection.bias)
    nn.init.eye_(projection.weight)
    negative_ranks = torch.arange(1.0, data.hard_negatives.shape[1] + 1, device=device)
    negative_weights = 1 / negative_ranks.expand(BATCH_SIZE, -1)
    flat_templates = torch.empty(0)

    def project_templates(*index: Tensor) -> Patches:
        vectors, weights = to_patches(projection(data.template_patches[index].float()))
        return Patches(vectors, weights * data.template_masks[index])

    def compute_step_loss(step: int) -> Tensor:
        nonlocal flat_templates
        if step % TEMPLATE_REFRESH_STEPS == 0:
            with torch.no_grad():
                shape_batches = torch.arange(len(data.template_patches), device=device).split(16)
                flat_templates = torch.cat([flatten_patches(project_templates(shapes)) for shapes in shape_batches])

        batch = torch.randint(len(data.view_patches), (BATCH_SIZE,), device=device)
        negatives = data.hard_negatives[batch].gather(1, negative_weights.multinomial(NEGATIVES_PER_VIEW))
        # Column 0 is the view's own shape.
        candidates = torch.cat([data.view_shapes[batch, None], negatives], dim=1)
        views = to_patches(projection(data.view_patches[batch].float()))
        selected = select_templates(views, flat_templates[candidates], TEMPLATES_PER_SHAPE)
        similarity = compute_patch_similarity(views, project_templates(candidates[..., None], selected))

        logits = (SIMILARITY_SCALE * similarity).logsumexp(dim=-1)
        batch_logits = torch.cat([logits[:, :1], logits[:, 1:].flatten().expand(BATCH_SIZE, -1)], dim=1)
        view_loss = -logits.log_softmax(dim=1)[:, 0]
        batch_loss = -batch_logits.log_softmax(dim=1)[:, 0]
        return (view_loss + BATCH_NEGATIVES_WEIGHT * batch_loss).mean()

    optimizer = torch.optim.Adam(projection.parameters(), LEARNING_RATE)
    run_optimizer(optimizer, compute_step_loss, step_count, progress_label="fitting the matcher")
    return projection.requires_grad_(False)
