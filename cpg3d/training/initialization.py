"""The model at the beginning of a start: seeded, from a checkpoint, or from `train.init_from`."""

from pathlib import Path

import torch

from cpg3d.bundle.format import load_weights
from cpg3d.config.schema import Config
from cpg3d.errors import UserError
from cpg3d.models.cpg3d import CPG3D, Parts, find_mismatched_key
from cpg3d.runtime.logging import get_logger
from cpg3d.training.checkpoints import Checkpoint
from cpg3d.training.resume import NEW_RUN_ADVICE

logger = get_logger(__name__)

CLASSIFIER_PREFIXES = ("prior_classifier.", "image_classifier.")
"""The layers whose weights are valid only for the classes that they were trained on."""


def build_model(config: Config, classes: list[str], checkpoint: Checkpoint | None, parts: Parts | None = None) -> CPG3D:
    """Return the model with the weights of `checkpoint`, or else of `train.init_from`, or else of `train.seed`."""
    torch.manual_seed(config.train.seed)
    has_saved_weights = bool(checkpoint or config.train.init_from)
    model = CPG3D(config.model, len(classes), pretrained=not has_saved_weights, parts=parts)
    if checkpoint:
        if mismatched_key := find_mismatched_key(model, checkpoint.model):
            raise UserError(
                f"{config.run.dir}: its weights do not fit these parts, at {mismatched_key}. {NEW_RUN_ADVICE}"
            )
        model.load_state_dict(checkpoint.model)
    elif config.train.init_from:
        load_matching_weights(model, classes, config.train.init_from)
    return model


def load_matching_weights(model: CPG3D, classes: list[str], source: Path) -> None:
    """Load each layer of the bundle `source` whose tensors have the model's shapes, and log the other layers."""
    record, source_state = load_weights(source)
    source_backbone = record.provenance.model.backbone.name
    backbone = model.config.backbone.name
    if source_backbone != backbone:
        raise UserError(f"{source}: its backbone is {source_backbone}, and this run's is {backbone}")

    state = model.state_dict()
    new_layers = set()
    for key, tensor in state.items():
        has_same_shape = key in source_state and source_state[key].shape == tensor.shape
        has_other_classes = key.startswith(CLASSIFIER_PREFIXES) and record.classes != classes
        if not has_same_shape or has_other_classes:
            new_layers.add(get_layer_name(key))
    if new_backbone_layers := [layer for layer in new_layers if ".backbone." in layer]:
        raise UserError(f"{source}: {min(new_backbone_layers)} does not fit this run's model.backbone")

    matching_state = {key: source_state[key] for key in state if get_layer_name(key) not in new_layers}
    model.load_state_dict(state | matching_state)
    logger.info("weights from %s; new layers: %s", source, ", ".join(sorted(new_layers)) or "none")


def get_layer_name(state_key: str) -> str:
    return state_key.rpartition(".")[0]
