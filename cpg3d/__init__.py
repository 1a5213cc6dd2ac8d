"""CPG3D: single-image voxel reconstruction guided by retrieved 3D shapes. docs/python.md describes this API.

Modules that import torch or pydantic are imported on first use, so that the command line starts quickly.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from cpg3d import errors
from cpg3d.version import __version__

if TYPE_CHECKING:
    from cpg3d.api.bank import BankEdit, add_to_bank, list_bank, remove_from_bank
    from cpg3d.api.datasets import add_priors, add_to_dataset, convert_dataset
    from cpg3d.api.models import evaluate, evaluate_predictions, fit, load
    from cpg3d.config.schema import ModelConfig
    from cpg3d.data.dataset import ShapeDataset
    from cpg3d.evaluation.grid_metrics import compute_chamfer_distance, compute_fscore, compute_iou
    from cpg3d.inference.reconstructor import Reconstructor
    from cpg3d.inference.result import Reconstruction
    from cpg3d.models.cpg3d import Parts, Prediction
    from cpg3d.models.losses import LossTerm
    from cpg3d.retrieval.shape_names import RankShapes


__all__ = [
    "BankEdit",
    "LossTerm",
    "ModelConfig",
    "Parts",
    "Prediction",
    "RankShapes",
    "Reconstruction",
    "Reconstructor",
    "ShapeDataset",
    "__version__",
    "add_priors",
    "add_to_bank",
    "add_to_dataset",
    "compute_chamfer_distance",
    "compute_fscore",
    "compute_iou",
    "convert_dataset",
    "errors",
    "evaluate",
    "evaluate_predictions",
    "fit",
    "list_bank",
    "load",
    "remove_from_bank",
]

_LAZY_EXPORT_MODULES = {
    "BankEdit": "cpg3d.api.bank",
    "LossTerm": "cpg3d.models.losses",
    "ModelConfig": "cpg3d.config.schema",
    "Parts": "cpg3d.models.cpg3d",
    "Prediction": "cpg3d.models.cpg3d",
    "RankShapes": "cpg3d.retrieval.shape_names",
    "Reconstruction": "cpg3d.inference.result",
    "Reconstructor": "cpg3d.inference.reconstructor",
    "ShapeDataset": "cpg3d.data.dataset",
    "add_priors": "cpg3d.api.datasets",
    "add_to_bank": "cpg3d.api.bank",
    "add_to_dataset": "cpg3d.api.datasets",
    "compute_chamfer_distance": "cpg3d.evaluation.grid_metrics",
    "compute_fscore": "cpg3d.evaluation.grid_metrics",
    "compute_iou": "cpg3d.evaluation.grid_metrics",
    "convert_dataset": "cpg3d.api.datasets",
    "evaluate": "cpg3d.api.models",
    "evaluate_predictions": "cpg3d.api.models",
    "fit": "cpg3d.api.models",
    "list_bank": "cpg3d.api.bank",
    "load": "cpg3d.api.models",
    "remove_from_bank": "cpg3d.api.bank",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_EXPORT_MODULES:
        raise AttributeError(f"module 'cpg3d' has no attribute {name!r}")
    return getattr(import_module(_LAZY_EXPORT_MODULES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
