"""Writes `6244641.tar.xz`. Run it with that commit as the installed cpg3d: `python write_6244641.py ARCHIVE`.

Weights are quantized before they are saved, so that the archive is small. The expected results come from the saved
files. The imports are those of that commit.
"""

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
from cpg3d.storage.dataset import Dataset
from safetensors.torch import save_file

import cpg3d
from cpg3d.__main__ import main
from cpg3d.storage import records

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


def quantize_tensor(name, tensor):
    if not tensor.is_floating_point() or tensor.numel() < 4096 or name == "views":
        return tensor
    step = 2 ** (2.5 * tensor.square().mean().sqrt() + 1e-30).log2().round()
    # A second moment must not become zero.
    levels = (tensor / step).ceil() if "exp_avg_sq" in name else (tensor / step).round()
    return levels * step + 0.0


def save_quantized_tensors(path, record, tensors, save=records.save_tensors):
    save(path, record, {name: quantize_tensor(name, tensor) for name, tensor in tensors.items()})


archive = Path(sys.argv[1]).resolve()
records.save_tensors = save_quantized_tensors
os.chdir(tempfile.mkdtemp())
torch.manual_seed(0)
Path("backbone").mkdir()
weights = timm.create_model("test_resnet").state_dict()
save_file({name: quantize_tensor(name, tensor) for name, tensor in weights.items()}, "backbone/model.safetensors")
Path("config.yaml").write_text(CONFIG)
trimesh.creation.cone(1, 2).export("cone.stl")
retriever = "--retriever test_resnet --retriever-weights backbone --retriever-size 32 --retriever-steps 20"
main(f"shard synthetic --out data --shapes 24 --views 1 --resolutions 32 64 {retriever}".split())
main(["train", "--config", "config.yaml", "run.dir=paper", "model.resolution=64"])
main(["train", "--config", "config.yaml", "run.dir=projected", "model.projection=true", "model.prior_vote=0.3"])
main(["bank", "add", "projected", "cone.stl"])
shutil.move("projected/model", "bundle")
expected = {}
for name in ("paper", "bundle"):
    result = cpg3d.load(name).reconstruct(Dataset(Path("data")).image(0))
    expected |= {name: result.occupancy[::4, ::4, ::4], f"{name} priors": [prior.id for prior in result.priors]}
main(["evaluate", "bundle", "--data", "data", "--json", "scores.json"])
shutil.copytree("paper", "continued")
main(["train", "--config", "config.yaml", "run.dir=continued", "model.resolution=64", "train.max_steps=8"])
shutil.copy("continued/metrics.jsonl", "continued.jsonl")
np.savez("expected.npz", **expected)
for name in ("paper", "projected"):
    shutil.rmtree(f"{name}/tensorboard")
with tarfile.open(archive, "w:xz", preset=9) as tar:
    for name in ("data", "paper", "projected", "bundle", "scores.json", "expected.npz", "continued.jsonl"):
        tar.add(name)
