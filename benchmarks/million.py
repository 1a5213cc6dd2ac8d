"""Time each stage from conversion to the first training step, for a large number of shapes.

Each shape is one of DATA's 32^3 grids, scaled along two axes and with a box added; one in fifty is a near-duplicate of
its predecessor. It has one view, a 24-pixel depth image. Otherwise, conversion and priors are those of
`python -m cpg3d.shard`. Before training, the view index and the prior indices are repeated to 24 views for each shape.
"""

import argparse
import json
import multiprocessing
import os
import resource
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import psutil
from PIL import Image

import cpg3d
from cpg3d.cli.shard import main as run_shard
from cpg3d.convert import assignment, build
from cpg3d.convert.records import EncodedView, LoadedShape, ShapeEntry
from cpg3d.convert.sources import synthetic
from cpg3d.geometry.camera import look_at, project_points
from cpg3d.geometry.grids import compute_voxel_centres, unpack_grids
from cpg3d.storage.manifest import describe_files, write_manifest
from cpg3d.storage.reader import SHAPES_FILE, VIEW_INDEX_FILE, DatasetReader
from cpg3d.storage.volumes import write_prior_indices

IMAGE_SIZE = 24
HELD_OUT_COUNT = 300
"""The number of shapes in each of the val and test splits."""
REPEATED_VIEW_COUNT = 24
DUPLICATE_INTERVAL = 50
PRIOR_SET = "v1"
TOP_K = 5
VOXEL_CENTRES = compute_voxel_centres(np.ones((32, 32, 32), bool)).astype(np.float32)


@dataclass(frozen=True)
class Settings:
    source_directory: Path
    output_directory: Path
    shape_count: int

    @property
    def dataset_directory(self) -> Path:
        return self.output_directory / "data"


@contextmanager
def print_duration(label: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    print(f"{label}: done in {time.perf_counter() - start:.1f} s", flush=True)


@cache
def load_source_grids(directory: Path) -> np.ndarray:
    """Return the grids of the dataset in `directory`, (n, 32, 32, 32)."""
    dataset = DatasetReader(directory)
    return unpack_grids(dataset.get_grid_reader(32).read(np.arange(len(dataset.ids))))


def generate_shape(source_directory: Path, index: int) -> LoadedShape:
    is_duplicate = index % DUPLICATE_INTERVAL == 1
    rng = np.random.default_rng(index - 1 if is_duplicate else index)
    source_grids = load_source_grids(source_directory)
    grid = source_grids[rng.integers(len(source_grids))]
    for axis, shrink_factor in enumerate(rng.permutation([1, *rng.uniform(1, 1.8, 2)])):
        # Resample by nearest neighbour, from the grid padded with one empty voxel at each end.
        source_indices = np.floor(np.arange(-15.5, 16) * shrink_factor + 17).astype(int).clip(0, 33)
        grid = np.insert(grid, [0, 32], False, axis).take(source_indices, axis)
    x, y, z = rng.integers(4, 20, 3)
    size_x, size_y, size_z = rng.integers(3, 10, 3)
    grid[x : x + size_x, y : y + size_y, z : z + size_z] = True
    if is_duplicate:
        grid[16, 16, 16] ^= True
    camera = look_at(azimuth=rng.uniform(0, 360), elevation=rng.uniform(10, 35), distance=2.8)
    return LoadedShape({32: grid}, [EncodedView.from_image(render_depth_image(grid, camera), camera)])


def render_depth_image(grid: np.ndarray, camera: np.ndarray) -> Image.Image:
    """Project every third occupied voxel to one pixel of an RGBA image. Nearer voxels are brighter."""
    image_points, depths = project_points(camera.astype(np.float32), VOXEL_CENTRES[np.flatnonzero(grid)[::3]])
    columns, rows = ((image_points + 1) * IMAGE_SIZE / 2).astype(int).clip(0, IMAGE_SIZE - 1).T
    brightness = np.zeros(IMAGE_SIZE**2, np.float32)
    np.maximum.at(brightness, rows * IMAGE_SIZE + columns, 120 * (3.8 - depths))
    rgba = np.stack([brightness, brightness, brightness, 255 * (brightness > 0)], axis=1)
    return Image.fromarray(rgba.astype(np.uint8).reshape(IMAGE_SIZE, IMAGE_SIZE, 4))


def convert_shapes(settings: Settings) -> None:
    """Run the `synthetic` conversion with the shapes of `generate_shape`."""
    # Fill the cache before the workers fork.
    load_source_grids(settings.source_directory)
    splits = ["train"] * settings.shape_count + ["val", "test"] * HELD_OUT_COUNT
    entries = [
        ShapeEntry("shape", f"{index:032x}", split, partial(generate_shape, settings.source_directory, index))
        for index, split in enumerate(splits)
    ]
    timed_group_duplicates = print_duration("near-duplicates")(assignment.group_duplicates)
    with (
        patch.object(synthetic, "list_entries", return_value=entries),
        patch.dict(build.EXPLICIT_SPLIT_NAMES, synthetic="by index"),
        patch.object(assignment, "group_duplicates", timed_group_duplicates),
    ):
        run_shard(["synthetic", "--out", str(settings.dataset_directory), "--resolutions", "32", "--no-priors"])


def compute_priors(settings: Settings) -> None:
    run_shard(["priors", str(settings.dataset_directory), "--retriever-size", "32"])


def measure_search(settings: Settings) -> None:
    """Print the latency and the recall of searching for an image and its mirror image, as `reconstruct` does."""
    # Importing torch here keeps it out of the memory that the conversion stage reports.
    import torch

    from cpg3d.retrieval.retriever import Retriever
    from cpg3d.retrieval.search import gather_embeddings

    dataset = DatasetReader(settings.dataset_directory)
    retriever_path = dataset.fetch_retriever(PRIOR_SET)
    with print_duration("loading the retriever"):
        retriever = Retriever.load(retriever_path)
    images = torch.from_numpy(dataset.read_images(dataset.get_split_views("test")))
    feature_pairs = torch.stack([retriever.extractor(images), retriever.extractor(images.flip(2))], dim=1)
    latencies = []
    retrieved_indices = []
    for features in feature_pairs:
        start = time.perf_counter()
        _, indices = retriever.rank_bank(features, TOP_K)
        latencies.append(time.perf_counter() - start)
        retrieved_indices.append(indices)

    embedding_parts = retriever.get_embedding_parts(retriever.bank.rows)
    queries = retriever.compute_queries(feature_pairs.flatten(0, 1))
    scores = torch.empty(len(queries), settings.shape_count)
    for shapes in torch.arange(settings.shape_count).split(4096):
        scores[:, shapes] = queries @ gather_embeddings(embedding_parts, shapes).T
    exact_indices = scores.topk(TOP_K).indices
    is_retrieved = (torch.cat(retrieved_indices)[:, None] == exact_indices[..., None]).any(dim=2)

    index = retriever.index
    search_method = f"{index.probes} of {len(index.centroids)} cells" if index else "exact"
    median_ms, p95_ms = 1000 * np.quantile(latencies, [0.5, 0.95])
    print(
        f"search for one photo: median {median_ms:.0f} ms, 95th percentile {p95_ms:.0f} ms, "
        f"recall at {TOP_K} {is_retrieved.float().mean():.3f}, {search_method}"
    )


def repeat_views(settings: Settings) -> None:
    """Rewrite the dataset's indices so that each shape's view occurs `REPEATED_VIEW_COUNT` times."""
    root = settings.dataset_directory
    dataset = DatasetReader(root)
    view_index = dataset.view_index.repeat(REPEATED_VIEW_COUNT)
    prior_indices = dataset.read_prior_indices(PRIOR_SET).repeat(REPEATED_VIEW_COUNT, axis=0)
    shape_records = [record | {"views": REPEATED_VIEW_COUNT} for record in dataset.shape_records]
    (root / SHAPES_FILE).write_text(json.dumps(shape_records))
    np.save(root / VIEW_INDEX_FILE, view_index)
    prior_indices_path = dataset.get_prior_indices_path(PRIOR_SET)
    prior_indices_path.rename(settings.output_directory / "single-view-priors")
    write_prior_indices(prior_indices_path, prior_indices)
    dataset.manifest.files |= describe_files(root, [root / SHAPES_FILE, root / VIEW_INDEX_FILE])
    dataset.manifest.priors[PRIOR_SET].files |= describe_files(root, [prior_indices_path])
    write_manifest(root, dataset.manifest)


def measure_first_step(settings: Settings) -> None:
    """Print the time and memory after one step of `fast` on rank 0, which also verifies and copies the retriever."""
    from cpg3d.training.trainer import Trainer

    train_step = Trainer.train_step

    def step_and_exit(*args: Any) -> None:
        train_step(*args)
        process = psutil.Process()
        seconds = time.time() - process.create_time()
        memory = process.memory_info()
        print(f"first step after {seconds:.1f} s, with {(memory.rss - memory.shared) / 1e9:.2f} GB", flush=True)
        os._exit(0)

    run_directory = settings.output_directory / "run"
    overrides = {"data.path": settings.dataset_directory, "run.dir": run_directory, "train.max_steps": 1}
    with patch.object(Trainer, "train_step", step_and_exit):
        cpg3d.fit("fast", overrides=overrides)


STAGES: dict[str, Callable[[Settings], None]] = {
    "convert": convert_shapes,
    "priors": compute_priors,
    "search": measure_search,
    "repeat_views": repeat_views,
    "first_step": measure_first_step,
}


def run_stage(name: str, settings: Settings) -> None:
    with print_duration(f"== {name}"):
        STAGES[name](settings)
    peak_gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(f"== peak memory {peak_gigabytes:.1f} GB, including mapped files")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.million", description=__doc__)
    parser.add_argument("source_directory", type=Path, metavar="DATA", help="a dataset with 32^3 grids")
    parser.add_argument("output_directory", type=Path, metavar="OUT")
    parser.add_argument("shape_count", type=int, metavar="SHAPES", help="the number of training shapes")
    parser.add_argument("stages", nargs="*", choices=list(STAGES), help="default: all")
    arguments = parser.parse_args()
    settings = Settings(arguments.source_directory, arguments.output_directory, arguments.shape_count)
    for name in STAGES:
        if arguments.stages and name not in arguments.stages:
            continue
        # A process for each stage gives each its own peak memory.
        process = multiprocessing.get_context("fork").Process(target=run_stage, args=(name, settings))
        process.start()
        process.join()
        if process.exitcode:
            sys.exit(f"stage {name} failed with exit code {process.exitcode}")


if __name__ == "__main__":
    main()
