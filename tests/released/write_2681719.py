"""Writes `2681719.tar.xz`. Run it with that commit as the installed cpg3d: `python write_2681719.py ARCHIVE`.

Weights are quantized before they are saved, so that the archive is small. The expected results come from the saved
files. The imports are those of that commit.
"""

import json
import os
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import timm
import torch
import trimesh
from safetensors.torch import save_file

import cpg3d
from cpg3d.__main__ import main
from cpg3d.storage import records
from cpg3d.storage.reader import DatasetReader

CONFIG = """data: {path: data}
model:
  backbone: {name: test_resnet, weights: backbone, image_size: 32, frozen: true}
  features: 32
  prior_widths: [4, 4, 8, 8, 16]
  fusion: {units: 1, head_width: 4}
  decoder_widths: [8, 8, 8, 8]
  refiner_width: 4
optim: {lr: 1.0e-2}
train: {precision: fp32, max_steps: 6, batch_size: 8, log_every_steps: 1, validate_every_epochs: 100}
"""
PAPER_OVERRIDES = "model.image_classes=true loss.lo=0.75 loss.lr=0.25"
FAST_OVERRIDES = "model.projection=true model.prior_vote=0.3 augment.stretch=0.25 augment.drop_fused=0.7"
RETRIEVER_OPTIONS = "--retriever test_resnet --retriever-weights backbone --retriever-size 32 --retriever-steps 20"
BANK_ROWS = ("views", "prototypes", "keys")

save_original_tensors = records.save_tensors


def quantize_tensor(name, tensor):
    if not tensor.is_floating_point() or tensor.numel() < 4096 or name in BANK_ROWS:
        return tensor
    step = 2 ** (2.5 * tensor.square().mean().sqrt() + 1e-30).log2().round()
    # A second moment must not become zero.
    levels = (tensor / step).ceil() if "exp_avg_sq" in name else (tensor / step).round()
    return levels * step + 0.0


def save_quantized_tensors(path, record, tensors):
    """The backbone is quantized once, in its own file, so that the bundle and the retriever still share it."""
    quantized = {
        name: tensor if ".backbone." in name else quantize_tensor(name, tensor) for name, tensor in tensors.items()
    }
    save_original_tensors(path, record, quantized)


def run_command(line):
    main(line.split())


archive_path = Path(sys.argv[1]).resolve()
records.save_tensors = save_quantized_tensors
os.chdir(tempfile.mkdtemp())
torch.manual_seed(0)
Path("backbone").mkdir()
weights = timm.create_model("test_resnet").state_dict()
save_file({name: quantize_tensor(name, tensor) for name, tensor in weights.items()}, "backbone/model.safetensors")
Path("config.yaml").write_text(CONFIG)
trimesh.creation.cone(1, 2).export("cone.stl")

run_command(f"shard synthetic --out data --shapes 24 --views 2 --resolutions 32 --workers 1 {RETRIEVER_OPTIONS}")
run_command(f"train --config config.yaml run.dir=paper {PAPER_OVERRIDES}")
run_command(f"train --config config.yaml run.dir=projected {FAST_OVERRIDES}")
run_command("bank add projected cone.stl")
shutil.move("projected/model", "bundle")

image = DatasetReader(Path("data")).image(0)
expected = {}
for name in ("paper", "bundle"):
    result = cpg3d.load(name).reconstruct(image)
    expected[name] = result.occupancy[::4, ::4, ::4]
    expected[f"{name} priors"] = [prior.id for prior in result.priors]
    expected[f"{name} nearest"] = [shape.id for shape in result.nearest]
    expected[f"{name} nearest scores"] = [shape.score for shape in result.nearest]
    Path(f"{name}.json").write_text(json.dumps(cpg3d.evaluate(name, "data")))
# Without an alpha channel, the segmenter runs.
expected["mask"] = cpg3d.load("bundle").reconstruct(image[..., :3]).mask
np.savez("expected.npz", **expected)

shutil.copytree("paper", "continued")
run_command(f"train --config config.yaml run.dir=continued {PAPER_OVERRIDES} train.max_steps=8")
shutil.copy("continued/metrics.jsonl", "continued.jsonl")
shutil.rmtree("paper/tensorboard")
with tarfile.open(archive_path, "w:xz", preset=9) as archive:
    for name in ("data", "paper", "bundle", "paper.json", "bundle.json", "expected.npz", "continued.jsonl"):
        archive.add(name)
