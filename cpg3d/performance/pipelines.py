"""Timing the loader, training, evaluation and reconstruction on a small synthetic dataset."""

from collections.abc import Iterator
from contextlib import closing
from itertools import count
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn

import cpg3d
from cpg3d.bundle.format import RETRIEVER_FILE, BundleRecord, save_weights
from cpg3d.config.convert import PIXEL_BACKBONE, ConvertConfig, RetrieverConfig
from cpg3d.config.loading import load_config
from cpg3d.config.schema import Config, EvalConfig
from cpg3d.convert.build import build_dataset
from cpg3d.data.dataset import TrainBatches
from cpg3d.data.loader import BatchLoader
from cpg3d.data.sampler import SamplerState
from cpg3d.evaluation.evaluator import Evaluator
from cpg3d.models.cpg3d import CPG3D
from cpg3d.performance.timer import Timer
from cpg3d.preparation.matcher_training import load_templates
from cpg3d.preparation.priors import add_priors
from cpg3d.retrieval.bank import Bank
from cpg3d.retrieval.embedding import FeatureExtractor, RetrievalHead
from cpg3d.retrieval.matching import Matcher
from cpg3d.retrieval.retriever import Retriever
from cpg3d.retrieval.whitening import WhitenedEmbedding
from cpg3d.runtime.console import console
from cpg3d.runtime.distributed import DistributedContext, select_device
from cpg3d.runtime.processes import tune_allocator
from cpg3d.segmentation.segmenter import Segmenter
from cpg3d.storage.reader import DatasetReader
from cpg3d.training.engine import Engine
from cpg3d.training.resume import build_provenance

SHAPE_COUNT = 128
VIEWS_PER_SHAPE = 4
INFERENCE_BATCH_SIZE = 16
PHOTO_SIZE = (4000, 3000)
"""The width and height of a 12-megapixel photo."""


def create_dataset(output_directory: Path, shape_count: int = SHAPE_COUNT, style: str = "r2n2") -> None:
    """Write a synthetic dataset, with priors from a minimally trained retriever."""
    console.quiet = True
    config = ConvertConfig.model_validate(
        {
            "source": "synthetic",
            "out": output_directory,
            "shapes": shape_count,
            "views": VIEWS_PER_SHAPE,
            "style": style,
        }
    )
    retriever_config = RetrieverConfig(backbone=PIXEL_BACKBONE, match=False, steps=5)
    build_dataset(config, lambda root: add_priors(root, retriever_config), attach_photos=lambda source: source)


def iter_epoch_starts() -> Iterator[SamplerState]:
    return (SamplerState(epoch) for epoch in count())


def measure_loader_throughput(dataset_path: Path, config: Config, timer: Timer) -> float:
    """Return the samples per second that one process reads, with images, targets and priors."""
    batches = TrainBatches(DatasetReader(dataset_path), config)
    starts = iter_epoch_starts()
    return config.train.batch_size / timer.measure_median(lambda: batches[next(starts)])


def measure_training_throughput(dataset_path: Path, config: Config, precision: str, timer: Timer) -> dict[str, float]:
    """Return the samples per second of the loader with the step, and the fraction of time spent waiting for data."""
    tune_allocator()
    torch.backends.cudnn.benchmark = True
    device = select_device()
    with closing(BatchLoader(DatasetReader(dataset_path), config, device)) as loader:
        model = CPG3D(config.model, len(loader.reader.manifest.classes), pretrained=False)
        engine = Engine(model, config, DistributedContext(), precision)
        batches = loader.load(iter_epoch_starts(), config.data.priors, device)
        cumulative_waits = []

        def run_step() -> None:
            batch, _ = next(batches)
            engine.step([batch], config.optim.lr)
            cumulative_waits.append(loader.pool.wait_seconds)

        seconds = timer.measure_median(run_step)
    mean_wait = (cumulative_waits[-1] - cumulative_waits[0]) / (len(cumulative_waits) - 1)
    return {"samples_per_s": config.train.batch_size / seconds, "data_wait": mean_wait / seconds}


def write_untrained_bundle(dataset_path: Path, output_directory: Path) -> None:
    """Write `fast` and its retriever with random weights. A high `prior_vote` makes the outputs realistic shapes."""
    config = load_config("fast", ["model.prior_vote=0.7"])
    reader = DatasetReader(dataset_path)
    model = CPG3D(config.model, len(reader.manifest.classes), pretrained=False)
    assert model.image_encoder
    build_untrained_retriever(reader, model.image_encoder.backbone).save(output_directory / RETRIEVER_FILE)
    provenance = build_provenance(TrainBatches(reader, config))
    record = BundleRecord.from_manifest(provenance, reader.manifest, step=0, val_iou=None)
    save_weights(output_directory, record, model.state_dict())


def build_untrained_retriever(reader: DatasetReader, backbone: nn.Module) -> Retriever:
    """Return a retriever with every optional stage, the weights of `backbone`, and the shapes of the dataset's bank."""
    dataset_retriever = Retriever.load(reader.fetch_retriever("v1"))
    config = RetrieverConfig(pose=True)
    extractor = FeatureExtractor(config, pretrained=False)
    assert extractor.backbone
    extractor.backbone.load_state_dict(backbone.state_dict())
    head = RetrievalHead(extractor.regions_width, True)
    retriever = Retriever(
        config, extractor, head, WhitenedEmbedding(extractor), Segmenter(extractor.channels), Matcher(extractor)
    )
    # The timing does not depend on the values, so every shape gets the rows of the first.
    first_rows = retriever.compute_bank_rows([load_templates(reader, 0)])
    rows = {name: row.repeat_interleave(len(dataset_retriever.grids), 0) for name, row in first_rows.items()}
    retriever.set_bank(Bank.from_rows(dataset_retriever.bank.items, rows | dataset_retriever.bank.rows))
    return retriever


def write_large_photo(view: np.ndarray, path: Path) -> None:
    """Save an enlarged (H, W, 4) `view` on a white background of PHOTO_SIZE."""
    size = min(PHOTO_SIZE)
    foreground = Image.fromarray(view).resize((size, size))
    photo = Image.new("RGB", PHOTO_SIZE, "white")
    photo.paste(foreground, mask=foreground)
    photo.save(path)


def measure_inference_seconds(dataset_path: Path, run: Path, timer: Timer) -> dict[str, float]:
    """Return the seconds per image of each job. All include retrieval, and reconstruction includes the mesh."""
    model = cpg3d.load(run)
    reader = DatasetReader(dataset_path)
    views = list(reader.read_images(reader.get_split_views("test")[:INFERENCE_BATCH_SIZE]))
    photo_path = dataset_path.with_name("photo.jpg")
    write_large_photo(views[0], photo_path)
    evaluator = Evaluator(run, dataset_path, EvalConfig(views=1), DistributedContext())
    console.quiet = True
    view_seconds = timer.measure_median(lambda: model.reconstruct(views[0]).mesh())
    batch_seconds = timer.measure_median(lambda: [result.mesh() for result in model.reconstruct(views)])
    photo_seconds = timer.measure_median(lambda: model.reconstruct(photo_path).mesh())
    evaluation_seconds = timer.measure_median(evaluator.run)
    return {
        "one view": view_seconds,
        f"{INFERENCE_BATCH_SIZE} views together": batch_seconds / INFERENCE_BATCH_SIZE,
        "a 12-megapixel JPEG": photo_seconds,
        "evaluation, with baselines": evaluation_seconds / len(evaluator.view_indices),
    }
