"""A self-contained HTML report: tables, training curves, t-SNE plots, and interactive views of the grids."""

import base64
import io
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from cpg3d.evaluation.baselines import MODEL_METHOD
from cpg3d.evaluation.evaluator import Sample, SplitEvaluator, decompress_grid
from cpg3d.evaluation.reporting.plots import (
    LabelledFeatures,
    get_metric_label,
    plot_feature_embeddings,
    plot_training_curves,
)
from cpg3d.evaluation.reporting.tables import build_notes, build_tables
from cpg3d.geometry.grids import pack_grids
from cpg3d.models.losses import LOSS_NAMES
from cpg3d.training.metric_logger import read_metrics

TEMPLATE_PATH = Path(__file__).with_name("report.html")
GALLERY_ROW_COUNT = 4
GALLERY_PRIOR_COUNT = 3
MIN_TSNE_SAMPLES = 4
LOSS_DESCRIPTIONS = {
    "loss": "the weighted sum of the other terms, which training minimizes",
    "l2d": "the contrastive loss on the image features of a batch",
    "l3d": "the classification loss on the priors' features",
    "decoder": "the voxel loss of the decoder's output",
    "refiner": "the voxel loss of the refiner's output",
    "pose": "the error of the estimated camera",
    "gate": "the voxel loss after the gate blends in the priors",
}


class GalleryGrid(NamedTuple):
    role: str
    """`prior`, `prediction` or `truth`. The template colours the grid by it."""
    caption: str
    encoded_grid: str
    """Bit-packed, compressed with zlib, and encoded as base64."""


class GalleryRow(NamedTuple):
    category: str
    encoded_image: str
    """The input view, as a base64 PNG."""
    grids: list[GalleryGrid]


def render_report(evaluator: SplitEvaluator, samples: list[Sample], result: dict[str, Any]) -> str:
    """Return the HTML report of the scored `samples`, whose summary is the JSON `result`."""
    metrics = read_metrics(evaluator.run_directory) if evaluator.run_directory else []
    logged_losses = [name for name in LOSS_NAMES if any(record.get(name) for record in metrics)]

    figures = {}
    if metrics:
        figures["Training"] = plot_training_curves(metrics)
    if feature_sets := _collect_feature_sets(evaluator, samples):
        figures["Features (t-SNE)"] = plot_feature_embeddings(feature_sets)
    galleries = {
        title: [_build_gallery_row(evaluator, sample) for sample in gallery_samples]
        for title, gallery_samples in _select_gallery_samples(evaluator, samples).items()
    }

    template = jinja2.Template(TEMPLATE_PATH.read_text("utf-8"), autoescape=True)
    return template.render(
        run_name=evaluator.name,
        dataset_name=evaluator.dataset.root.resolve().name,
        result=result,
        notes=build_notes(result),
        tables={table.header[0]: table for table in reversed(build_tables(result))},
        loss_descriptions={get_metric_label(name): LOSS_DESCRIPTIONS[name] for name in logged_losses},
        figures={title: _encode_png_base64(figure) for title, figure in figures.items()},
        galleries=galleries,
    )


def _collect_feature_sets(evaluator: SplitEvaluator, samples: list[Sample]) -> dict[str, LabelledFeatures]:
    """Return the features that `samples` kept: those of the images, and those of the distinct top-1 priors."""
    dataset = evaluator.dataset
    bank_items = evaluator.bank_items
    image_pairs = []
    prior_pairs = {}
    for sample in samples:
        if "image" in sample.features:
            category = dataset.get_category(dataset.view_shapes[sample.view_index])
            image_pairs.append((sample.features["image"], category))
        if "prior" in sample.features:
            bank_index = sample.prior_indices[0]
            prior_pairs[bank_index] = (sample.features["prior"], bank_items[bank_index].category)

    feature_sets = {}
    for name, pairs in (("image", image_pairs), ("prior", list(prior_pairs.values()))):
        if len(pairs) >= MIN_TSNE_SAMPLES:
            features, categories = zip(*pairs, strict=True)
            feature_sets[name] = LabelledFeatures(np.stack(features), list(categories))
    return feature_sets


def _select_gallery_samples(evaluator: SplitEvaluator, samples: list[Sample]) -> dict[str, list[Sample]]:
    """Return the best, median and worst samples by IoU."""
    # Only each shape's first view is ranked. Otherwise a gallery would show one shape several times.
    _, first_indices = np.unique(evaluator.dataset.view_shapes[evaluator.view_indices], return_index=True)
    ranked_samples = [samples[index] for index in first_indices]
    ranked_samples.sort(key=lambda sample: sample.scores[MODEL_METHOD].iou, reverse=True)
    median_start = max(0, (len(ranked_samples) - GALLERY_ROW_COUNT) // 2)
    return {
        "Best": ranked_samples[:GALLERY_ROW_COUNT],
        "Median": ranked_samples[median_start : median_start + GALLERY_ROW_COUNT],
        "Worst": ranked_samples[-GALLERY_ROW_COUNT:],
    }


def _build_gallery_row(evaluator: SplitEvaluator, sample: Sample) -> GalleryRow:
    dataset = evaluator.dataset
    bank_ids = evaluator.bank_ids
    shape_index = dataset.view_shapes[sample.view_index]
    score = sample.scores[MODEL_METHOD]
    prediction = pack_grids(decompress_grid(sample.predictions[MODEL_METHOD]))
    target = pack_grids(decompress_grid(sample.target))
    grids = [
        GalleryGrid("prior", bank_ids[index], _encode_grid(evaluator.bank_grids[index]))
        for index in sample.prior_indices[:GALLERY_PRIOR_COUNT]
    ]
    grids.append(GalleryGrid("prediction", f"IoU {score.iou:.3f}, F {score.fscore:.3f}", _encode_grid(prediction)))
    grids.append(GalleryGrid("truth", dataset.ids[shape_index], _encode_grid(target)))
    image = Image.fromarray(evaluator.load_views(np.array([sample.view_index]))[0])
    return GalleryRow(dataset.get_category(shape_index), _encode_png_base64(image), grids)


def _encode_grid(packed_grid: np.ndarray) -> str:
    return base64.b64encode(zlib.compress(packed_grid.tobytes())).decode()


def _encode_png_base64(image: Figure | Image.Image) -> str:
    buffer = io.BytesIO()
    if isinstance(image, Figure):
        image.savefig(buffer, format="png")
    else:
        image.save(buffer, format="png")
    return base64.b64encode(buffer.getvalue()).decode()
