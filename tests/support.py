"""Functions that run the product, and build small inputs for it."""

import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import torch
import trimesh
from PIL import ExifTags, Image

from cpg3d import __main__ as commands
from cpg3d.config.loading import load_config
from cpg3d.data.dataset import TrainBatches
from cpg3d.data.sampler import SamplerState
from cpg3d.formats.voxels import encode_binvox
from cpg3d.models.cpg3d import CPG3D
from cpg3d.runtime.distributed import DistributedContext
from cpg3d.storage.reader import DatasetReader
from cpg3d.training.checkpoints import list_checkpoints, load_checkpoint
from cpg3d.training.engine import Engine
from cpg3d.training.metric_logger import read_metrics

ROOT = Path(__file__).parents[1]
TOY_CONFIG = ROOT / "tests/toy.yaml"
DRIVER = ROOT / "tests/training/driver.py"
BIN_DIRECTORY = Path(sys.executable).parent
FAST_OVERRIDES = "model.projection=true", "model.prior_vote=0.3", "augment.stretch=0.25", "augment.drop_fused=0.7"
"""The overrides that give the toy model the `fast` preset's components."""


def run_command(*arguments):
    """Run a command in this process. A user error raises SystemExit with the message."""
    commands.main([str(argument) for argument in arguments])


def run_shard(*arguments):
    run_command("shard", *arguments)


def build_toy_arguments(data, run, *overrides):
    return ["--config", str(TOY_CONFIG), f"data.path={data}", f"run.dir={run}", *overrides]


def load_toy_config(data, *overrides):
    return load_config(str(TOY_CONFIG), [f"data.path={data}", *overrides])


def train_in_process(data, run, *overrides):
    run_command("train", *build_toy_arguments(data, run, *overrides))


def build_engine(data, precision, batch_count, *overrides, terms=(), context=None):
    """Return an uncompiled toy engine with seeded weights, and some batches on its device."""
    config = load_toy_config(data, "train.compile=false", *overrides)
    context = context or DistributedContext()
    dataset = TrainBatches(DatasetReader(data), config)
    batches = [dataset[SamplerState(epoch, 0)][0].to(context.device) for epoch in range(batch_count)]
    torch.manual_seed(0)
    return Engine(CPG3D(config.model, 8), config, context, precision, terms), batches


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def build_launch_command(name, ranks=2):
    """Return the command prefix that runs a script under launchers/NAME.yaml, or in one process if `name` is None."""
    if name is None:
        return [sys.executable]
    options = f"--num_processes {ranks} --main_process_port {find_free_port()}".split()
    return [
        str(BIN_DIRECTORY / "accelerate"),
        "launch",
        "--config_file",
        str(ROOT / f"launchers/{name}.yaml"),
        *options,
    ]


def start_process(command, **variables):
    return subprocess.Popen(
        [str(argument) for argument in command],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": "", **{name: str(value) for name, value in variables.items()}},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )


def wait_for_process(process, expect_success=True, timeout=300):
    try:
        output = process.communicate(timeout=timeout)[0]
    finally:
        process.terminate()
    assert expect_success is None or (process.returncode == 0) == expect_success, output
    return output


def wait_until(condition, timeout=120, interval=0.01):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(interval)


def read_losses(run):
    return [line["loss"] for line in read_metrics(run) if "loss" in line]


def load_last_checkpoint(run):
    return load_checkpoint(list_checkpoints(run)[-1])


def assert_same_state(first, second):
    assert (first.record.step, first.record.cursor) == (second.record.step, second.record.cursor)
    torch.testing.assert_close(first.model, second.model, rtol=0, atol=0)
    torch.testing.assert_close(first.engine, second.engine, rtol=0, atol=0)


def flip_byte(path, offset):
    with path.open("r+b") as file:
        file.seek(offset)
        byte = file.read(1)
        file.seek(offset)
        file.write(bytes([byte[0] ^ 0xFF]))


def read_directory(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def build_asymmetric_mesh():
    """Return a box with different protrusions at +x, +y and +z, in the dataset's frame."""
    parts = [([0, 0, 0], [6, 2, 3]), ([6, 0, 0], [10, 1, 1]), ([0, 2, 0], [1.5, 7, 1.5]), ([2, 0, 3], [4, 1, 5])]
    return trimesh.util.concatenate([trimesh.creation.box(bounds=bounds) for bounds in parts]).apply_scale(
        [1, 1.013, 1.021]
    )


def write_photo_variants(photo, directory):
    """Save the RGB `photo` in many formats, modes and orientations, and return the paths."""
    rotated = photo.transpose(Image.Transpose.ROTATE_90)
    grey = photo.convert("L")
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    variants = {
        **{f"plain.{kind}": (photo, {}) for kind in ("jpg", "png", "webp", "tiff", "heic")},
        **{f"turned.{kind}": (rotated, {"exif": exif.tobytes()}) for kind in ("jpg", "tiff", "heic")},
        "broken-exif.jpg": (photo, {"exif": b"Exif\0\0II*\0\xff\xff"}),
        "cmyk.jpg": (photo.convert("CMYK"), {}),
        "grey.png": (grey, {}),
        "palette.png": (photo.quantize(), {}),
        "16-bit.png": (Image.fromarray(np.asarray(grey).astype(np.uint16) * 257), {}),
        "large.png": (photo.resize((2 * photo.width, 2 * photo.height)), {"compress_level": 1}),
    }
    for name, (image, options) in variants.items():
        image.save(directory / name, **options, **({} if name.endswith(("png", "tiff")) else {"quality": 90}))
    return [directory / name for name in variants]


def write_r2n2(root, synset, shape_id, grid, views=2, size=137):
    rendering = root / "ShapeNetRendering" / synset / shape_id / "rendering"
    voxels = root / "ShapeNetVox32" / synset / shape_id
    rendering.mkdir(parents=True)
    voxels.mkdir(parents=True)
    (voxels / "model.binvox").write_bytes(encode_binvox(grid))
    for view in range(views):
        pixels = np.zeros((size, size, 4), np.uint8)
        pixels[20:100, 30 : 60 + view] = (200, 10 * view, 50, 255)
        Image.fromarray(pixels).save(rendering / f"{view:02d}.png")
    return rendering, voxels / "model.binvox"


def encode_octree(grid):
    """Return `grid` in OGN's octree text format."""

    def iter_leaves(cube, key):
        if cube.all() or not cube.any():
            yield f"{key} {int(cube.any())}"
            return
        halves = slice(len(cube) // 2), slice(len(cube) // 2, None)
        for child in range(8):
            yield from iter_leaves(
                cube[halves[child & 1], halves[child >> 1 & 1], halves[child >> 2]], key << 3 | child
            )

    pairs = list(iter_leaves(grid.transpose(0, 2, 1), 1))
    return f"22 serialization::archive 12 0 0 {len(pairs)} 0 0 0 " + " ".join(pairs)


def project_silhouette(grid, camera, size):
    """Return the (size, size) mask of `grid`, from the definition of the `camera` matrix, without the renderer."""
    inner = np.stack(np.meshgrid(*[np.linspace(0.1, 0.9, 2 + 96 // len(grid))] * 3), -1).reshape(-1, 3)
    points = (np.argwhere(grid)[:, None] + inner).reshape(-1, 3) / len(grid) - 0.5
    x, y, depth = camera @ np.column_stack([points, np.ones(len(points))]).T
    return np.histogram2d(y / depth, x / depth, size, [[-1, 1]] * 2)[0] > 0


def compute_mask_iou(dataset, resolution, transform=lambda grid: grid):
    """Return the mean IoU of each cut-out's alpha with its projected grid."""
    scores = []
    for view, shape in enumerate(dataset.view_shapes):
        grid = transform(np.unpackbits(dataset.get_grid_reader(resolution).read(np.array(shape)), axis=-1))
        mask = dataset.read_image(view)[..., 3] > 127
        silhouette = project_silhouette(grid, dataset.cameras[view], len(mask))
        scores += [] if mask.all() else [(mask & silhouette).sum() / (mask | silhouette).sum()]
    return np.mean(scores)
