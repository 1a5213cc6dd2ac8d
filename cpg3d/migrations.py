"""The version of each file format, and the migrations from the older released versions.

Files are migrated in memory when they are loaded, and stay unchanged on disk. A migration describes formats that no
longer change, so it keeps its own copy of every constant and imports nothing from cpg3d. NumPy and torch are imported
inside functions: loading a config needs neither, and reading a dataset does not need torch.
"""

import json
import math
import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    import numpy as np
    from torch import Tensor

type Tensors = dict[str, "Tensor"]
type RecordValues = dict[str, Any]
"""A record's JSON object, before validation."""


class Rename(NamedTuple):
    """New names for the attributes of one module."""

    module: str
    """The module's prefix in a state dict, with N in place of an index."""
    attributes: dict[str, str]


MODEL_RENAMES = (
    Rename("", {"classify_priors": "prior_classifier", "classify_images": "image_classifier"}),
    Rename("image_encoder.skips.N.", {"project": "proj"}),
    Rename("image_encoder.projection.", {"shared": "shared_proj", "detail": "pixel_stem"}),
    Rename("image_encoder.projection.pose.", {"project": "proj", "out": "head"}),
    Rename(
        "image_encoder.projection.levels.N.",
        {"project": "proj", "depth": "depth_embed", "mirror": "mirror_proj", "from_finer": "downsample", "mix": "conv"},
    ),
    Rename("fusion.units.N.", {"query": "q", "key_value": "kv", "out": "proj", "feed": "mlp"}),
    Rename("decoder.", {"first": "stem", "first_norm": "stem_norm", "ups": "blocks", "last": "head"}),
    Rename("refiner.", {"enter": "stem", "leave": "head"}),
    Rename("gate.", {"local": "stem", "overall": "mlp", "out": "head"}),
)
"""From bundle version 4 and checkpoint version 5."""

RETRIEVER_RENAMES = (
    Rename("", {"describer": "extractor", "metric": "head", "lookup": "whitened_embedding", "finder": "segmenter"}),
    Rename("", {"plainness": "view_similarity"}),
    Rename("head.", {"image": "image_mlp", "shape": "shape_mlp"}),
    Rename("matcher.", {"lookup": "whitened_embedding"}),
    Rename(
        "segmenter.",
        {
            "down88": "stem",
            "down44": "downsample",
            "down11": "patch_embed",
            "project": "backbone_proj",
            "position": "pos_embed",
            "up44": "upsample",
            "mix44": "decoder",
            "mix88": "head",
        },
    ),
)
"""From retriever version 5, applied in order. No key inside a backbone changes, so a shared backbone keeps its hash."""

LOSS_RENAMES = {"lo": "decoder", "lr": "refiner"}

MODEL_PREFIX = "model."
MOMENT_PREFIXES = ("engine.exp_avg.", "engine.exp_avg_sq.")
"""A checkpoint stores each parameter under MODEL_PREFIX, and Adam's moments for it under these."""

R2N2_FIELD_OF_VIEW = 49.13
"""In degrees."""

POSE_OUTPUT_LAYER = "image_encoder.projection.pose.out."
POSE_MEAN = (0.48, 0, 0.9, 0.2, 0, 0)
POSE_STD = (0.15, 0.08, 0.5, 0.1, 0.08, 0.08)
"""The normalization of the pose head's elevation, roll, log distance, log scale, x and y, after version 2."""
V2_ELEVATION = math.radians(27.5)
V2_LOG_DISTANCE_MEAN = 0.65
V2_LOG_DISTANCE_STD = 0.1
GATE_WIDTH = 16

CARD_SCORES_BLOCK = re.compile(r"^    step: \d+\r?\n    val: .*\n(    evaluation:\r?\n(      .*\n)*)?", re.MULTILINE)
"""The scores in the text of a model card from bundle version 4."""
CARD_GEOMETRY_PARAGRAPH = re.compile(
    r"\*\*The bank holds the training geometry\.\*\*.{0,300}?of their data\.", re.DOTALL
)
"""The fixed description of the bank in a model card without a generated block."""


def migrate_config(values: RecordValues) -> RecordValues:
    """Return the nested `values` of a stored config, with the current names of `loss.lo` and `loss.lr`.

    A config that a run stored has both keys. One of them alone is left for the schema to reject, since a hand-written
    `loss.lr` may have been meant as a learning rate.
    """
    loss = values.get("loss")
    if not isinstance(loss, dict) or not LOSS_RENAMES.keys() <= loss.keys():
        return values
    # An explicit new key takes precedence over the old one.
    renamed = {new_name: loss[old_name] for old_name, new_name in LOSS_RENAMES.items()}
    others = {name: value for name, value in loss.items() if name not in LOSS_RENAMES}
    return values | {"loss": renamed | others}


def migrate_card_text(text: str, contents_block: str) -> str:
    """Return the text of a model card without the scores block of older versions, which would become stale.

    Their description of the bank is replaced by `contents_block`.
    """
    text = CARD_GEOMETRY_PARAGRAPH.sub(lambda _: contents_block, text, count=1)
    return CARD_SCORES_BLOCK.sub("The scores are in this card's metadata, under `model-index`.\n", text, count=1)


def migrate_cameras(version: int, cameras: "np.ndarray", get_diagonals: Callable[[], "np.ndarray"]) -> "np.ndarray":
    """Return the (views, 3, 4) camera matrices of a dataset, from the `cameras` column of its view index.

    Version 1 stores (views, 3): 3D-R2N2's azimuth and elevation in degrees, and its distance in diagonals of the
    shape's bounding box. `get_diagonals` returns that diagonal for each view, as a fraction of the grid's edge.
    """
    import numpy as np

    if version > 1:
        return cameras
    azimuth, elevation, relative_distance = cameras.astype(float).T
    distance = relative_distance * get_diagonals()
    sin_azimuth = np.sin(np.radians(azimuth))
    cos_azimuth = np.cos(np.radians(azimuth))
    sin_elevation = np.sin(np.radians(elevation))
    cos_elevation = np.cos(np.radians(elevation))
    zero = np.zeros_like(distance)
    focal_length = 1 / math.tan(math.radians(R2N2_FIELD_OF_VIEW / 2))
    right = np.stack([sin_azimuth, zero, -cos_azimuth, zero], axis=-1)
    down = np.stack([cos_azimuth * sin_elevation, -cos_elevation, sin_azimuth * sin_elevation, zero], axis=-1)
    depth = np.stack([-cos_azimuth * cos_elevation, -sin_elevation, -sin_azimuth * cos_elevation, distance], axis=-1)
    return np.stack([focal_length * right, focal_length * down, depth], axis=-2).astype(np.float32)


def migrate_bundle(values: RecordValues, tensors: Tensors) -> tuple[RecordValues, Tensors]:
    provenance = values["provenance"]
    if values["format_version"] == 2:
        # These are buffers that the model no longer has.
        tensors = {key: tensor for key, tensor in tensors.items() if not key.startswith("framing.")}
        tensors = expand_pose_head(tensors, provenance["model"]["crop"])
        tensors |= build_gate_weights(provenance["model"])
    return values, rename_keys(tensors, select_model_renames(provenance))


def migrate_checkpoint(values: RecordValues, tensors: Tensors) -> tuple[RecordValues, Tensors]:
    provenance = values["provenance"]
    if values["format_version"] == 2:
        tensors = expand_pose_head(tensors, provenance["model"]["crop"])
        for key, weight in build_gate_weights(provenance["model"]).items():
            tensors[MODEL_PREFIX + key] = weight
            for prefix in MOMENT_PREFIXES:
                tensors[prefix + key] = weight.new_zeros(weight.shape)
    if values.get("config"):
        values = values | {"config": migrate_config(values["config"])}
    for prefix in (MODEL_PREFIX, *MOMENT_PREFIXES):
        tensors = rename_keys(tensors, select_model_renames(provenance), prefix)
    return values, tensors


def migrate_retriever(values: RecordValues, tensors: Tensors) -> tuple[RecordValues, Tensors]:
    import torch

    if values["format_version"] == 2:
        # The bank's items move from the record to a tensor of JSON bytes.
        pairs = zip(values["ids"], values["categories"], strict=True)
        items = [{"id": shape_id, "category": category} for shape_id, category in pairs]
        tensors = tensors | {"items": torch.frombuffer(bytearray(json.dumps(items).encode()), dtype=torch.uint8)}
    return {"settings": values["settings"]}, rename_keys(tensors, RETRIEVER_RENAMES)


def select_model_renames(provenance: RecordValues) -> list[Rename]:
    """Omit the parts that are the caller's own classes, whose attributes keep their names."""
    custom_prefixes = tuple(f"{part}." for part in provenance.get("parts", {}))
    return [rename for rename in MODEL_RENAMES if not rename.module.startswith(custom_prefixes)]


def rename_keys(tensors: Tensors, renames: Sequence[Rename], prefix: str = "") -> Tensors:
    """Return `tensors` with `renames` applied to the state dict that is stored under `prefix`."""
    for rename in renames:
        module_pattern = re.escape(prefix + rename.module).replace("N", r"\d+")
        key_pattern = re.compile(rf"(?P<module>{module_pattern})(?P<attribute>\w+)(?P<suffix>.*)")
        renamed = {}
        for key, tensor in tensors.items():
            match = key_pattern.fullmatch(key)
            if match and match["attribute"] in rename.attributes:
                key = match["module"] + rename.attributes[match["attribute"]] + match["suffix"]
            renamed[key] = tensor
        tensors = renamed
    return tensors


def expand_pose_head(tensors: Tensors, crop: float) -> Tensors:
    """Return `tensors` with a pose head that predicts the full pose, and gives the same cameras as version 2's.

    Version 2's output rows are the log distance, then the azimuth's Fourier terms; the rest of its camera is fixed.
    The new rows are the Fourier terms, then the six parameters of POSE_MEAN.
    """
    import torch

    log_focal_length = -math.log(math.tan(math.radians(R2N2_FIELD_OF_VIEW / 2)) * crop)
    # Each new parameter is offset + slope * (the old distance output).
    offsets = torch.tensor([V2_ELEVATION, 0, V2_LOG_DISTANCE_MEAN, log_focal_length - V2_LOG_DISTANCE_MEAN, 0, 0])
    slopes = torch.tensor([0, 0, V2_LOG_DISTANCE_STD, -V2_LOG_DISTANCE_STD, 0, 0])
    mean = torch.tensor(POSE_MEAN)
    std = torch.tensor(POSE_STD)
    first_moment_prefix, second_moment_prefix = MOMENT_PREFIXES

    migrated = dict(tensors)
    for key, tensor in tensors.items():
        if POSE_OUTPUT_LAYER not in key:
            continue
        distance_row = tensor[0]
        fourier_rows = tensor[1:]
        if key.startswith(first_moment_prefix):
            pose_rows = distance_row.new_zeros(len(POSE_MEAN), *distance_row.shape)
        elif key.startswith(second_moment_prefix):
            # The second moment of the old distance has the right magnitude for every new row.
            pose_rows = distance_row.expand(len(POSE_MEAN), *distance_row.shape)
        else:
            pose_rows = torch.tensordot(slopes / std, distance_row, dims=0)
            if key.endswith("bias"):
                pose_rows += (offsets - mean) / std
        migrated[key] = torch.cat([fourier_rows, pose_rows])
    return migrated


def build_gate_weights(model_config: RecordValues) -> Tensors:
    """Return the weights of an untrained gate, which equals version 2's fixed vote. Empty if the priors had no vote."""
    import torch
    from torch import nn

    if not (model_config["priors"] and model_config["prior_vote"]):
        return {}
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        layers = {
            "local.0": nn.Conv3d(4, GATE_WIDTH, 3),
            "overall.0": nn.Linear(GATE_WIDTH + 3, GATE_WIDTH),
            "overall.2": nn.Linear(GATE_WIDTH, GATE_WIDTH),
            "out": nn.Conv3d(GATE_WIDTH, 1, 1),
        }
    for parameter in layers["out"].parameters():
        nn.init.zeros_(parameter)
    weights: Tensors = {}
    for name, layer in layers.items():
        weights |= layer.state_dict(prefix=f"gate.{name}.")
    return weights


class FileFormat(NamedTuple):
    version: int
    """The version that is written."""
    older_versions: tuple[int, ...]
    """The released versions that can also be read. Any other version is rejected."""
    migrate: Callable[[RecordValues, Tensors], tuple[RecordValues, Tensors]] | None = None
    """Converts the record and the tensors of a safetensors file from an older version to `version`."""


DATASET_FORMAT = FileFormat(version=4, older_versions=(1, 3))
BUNDLE_FORMAT = FileFormat(version=5, older_versions=(2, 4), migrate=migrate_bundle)
CHECKPOINT_FORMAT = FileFormat(version=6, older_versions=(2, 5), migrate=migrate_checkpoint)
RETRIEVER_FORMAT = FileFormat(version=6, older_versions=(2, 5), migrate=migrate_retriever)
TRAINING_SHAPES_FORMAT = FileFormat(version=1, older_versions=())
