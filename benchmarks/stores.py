"""Measure the bytes that two nodes download in one epoch, and the loader's throughput on one core.

Each node's cache starts empty, and its capacity is a quarter of the tars. With ROOT, the dataset is first written to
URL: SHAPES shapes with four views each, made by repeating ROOT's shapes with randomly shifted grids.
"""

import argparse
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path
from unittest.mock import patch

import numpy as np

from cpg3d.cli.shard import main as run_shard
from cpg3d.config.loading import load_config
from cpg3d.config.schema import Config
from cpg3d.data.dataset import TrainBatches
from cpg3d.data.sampler import StepSampler
from cpg3d.formats.voxels import encode_binvox, read_binvox
from cpg3d.storage import cache
from cpg3d.storage.reader import DatasetReader

NODE_COUNT = 2
BATCH_SIZE = 29
"""For each node."""
CACHE_FRACTION = 0.25


def write_repeated_shapes(source_root: Path, output_root: Path, shape_count: int) -> None:
    """Write `shape_count` shapes in 3D-R2N2's layout. Their views are symbolic links into `source_root`."""
    source_root = source_root.resolve()
    source_paths = sorted(source_root.glob("ShapeNetVox32/*/*/model.binvox"))
    rng = np.random.default_rng(0)
    for index, source_path in enumerate(islice(cycle(source_paths), shape_count)):
        synset, source_id = source_path.parts[-3:-1]
        grid = np.roll(read_binvox(source_path), rng.integers(-4, 5, 3), axis=(0, 1, 2))
        grid_directory = output_root / "ShapeNetVox32" / synset / str(index)
        grid_directory.mkdir(parents=True)
        (grid_directory / source_path.name).write_bytes(encode_binvox(grid))
        view_directory = output_root / "ShapeNetRendering" / synset / str(index)
        view_directory.parent.mkdir(parents=True, exist_ok=True)
        view_directory.symlink_to(source_root / "ShapeNetRendering" / synset / source_id)


def load_epoch(config: Config, node: int, cache_gigabytes: float) -> np.ndarray:
    """Load one node's batches with a cold and then a warm cache, and print the throughputs. Return the view indices."""
    with tempfile.TemporaryDirectory() as cache_directory:
        file_cache = cache.FileCache.from_settings(Path(cache_directory), cache_gigabytes)
        batches = TrainBatches(DatasetReader(config.data.path, file_cache), config)
        shape_count = len(batches.shapes)
        sampler = StepSampler(shape_count, BATCH_SIZE, NODE_COUNT, rank=node, world_size=NODE_COUNT)
        states = list(islice(sampler, shape_count // (NODE_COUNT * BATCH_SIZE)))
        for cache_state in ("cold", "warm"):
            start = time.perf_counter()
            view_indices = [batches[state][0].views.numpy() for state in states]
            samples_per_second = BATCH_SIZE * len(states) / (time.perf_counter() - start)
            print(f"node {node}, {cache_state}: {samples_per_second:.0f} samples/s")
    return np.concatenate(view_indices)


def measure_downloads(url: str) -> None:
    config = load_config("res32", {"data.path": url, "model.priors": 0, "train.epochs": 1})
    dataset = DatasetReader(config.data.path)
    view_index = dataset.view_index
    tar_sizes = np.array([dataset.manifest.files[name].size for name in dataset.manifest.tars])
    cache_gigabytes = CACHE_FRACTION * float(tar_sizes.sum()) / 1e9
    download_file = cache.download_file
    downloaded_sizes = []

    def download_and_record(source: Path, target: Path) -> None:
        download_file(source, target)
        if source.suffix == ".tar":
            downloaded_sizes.append(target.stat().st_size)

    with patch.object(cache, "download_file", download_and_record):
        view_indices = [load_epoch(config, node, cache_gigabytes) for node in range(NODE_COUNT)]

    loaded_views = view_index[np.concatenate(view_indices)]
    tar_bytes_per_view = tar_sizes / np.bincount(view_index["tar"])
    required_sizes = {
        "the size of their images": loaded_views["size"].sum(),
        "their fraction of the tars": tar_bytes_per_view[loaded_views["tar"]].sum(),
    }
    downloaded_bytes = sum(downloaded_sizes)
    for label, required_bytes in required_sizes.items():
        print(
            f"{len(loaded_views)} samples downloaded {downloaded_bytes / 1e6:.1f} MB: "
            f"{downloaded_bytes / required_bytes:.2f} times {label}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.stores", description=__doc__)
    parser.add_argument("url", metavar="URL", help="a dataset in an object store")
    parser.add_argument("source_root", type=Path, nargs="?", metavar="ROOT", help="a directory in 3D-R2N2's layout")
    parser.add_argument("shape_count", type=int, nargs="?", metavar="SHAPES")
    arguments = parser.parse_args()
    if arguments.source_root:
        if arguments.shape_count is None:
            parser.error("ROOT requires SHAPES")
        with tempfile.TemporaryDirectory() as directory:
            write_repeated_shapes(arguments.source_root, Path(directory), arguments.shape_count)
            run_shard(["r2n2", directory, "--out", arguments.url, "--views", "4", "--no-priors"])
    measure_downloads(arguments.url)


if __name__ == "__main__":
    main()
