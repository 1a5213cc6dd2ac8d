"""The settings that replace the paper's on a small dataset, where the paper's underfit."""

from typing import Any

from cpg3d.config.loading import apply_overrides, flatten_config
from cpg3d.config.schema import Config

MIN_SHAPES_FOR_PAPER_RECIPE = 4000
"""The paper's smallest training set, ShapeNet's chairs, has 4,746."""
SMALL_DATASET_RECIPE: dict[str, Any] = {
    "optim.lr": 2e-3,
    "optim.backbone_lr_scale": 0.03,
    "optim.schedule": "cosine",
    "optim.warmup_epochs": 2.0,
    "loss.dice": 1.0,
    "loss.l2d": 0.1,
    "loss.l3d": 0.1,
}


def choose_recipe_overrides(
    config: Config, train_shape_count: int, previous_config: Config | None = None
) -> dict[str, Any]:
    """Return values for the recipe's keys that the user left unset. Setting `optim.lr` keeps the paper's defaults.

    A resumed run keeps the values of its `previous_config`.
    """
    explicit_keys = flatten_config(config.model_dump(exclude_unset=True))
    if "optim.lr" in explicit_keys:
        return {}
    if previous_config:
        values = flatten_config(previous_config.model_dump())
    elif train_shape_count < MIN_SHAPES_FOR_PAPER_RECIPE and not config.train.init_from:
        values = SMALL_DATASET_RECIPE
    else:
        return {}
    defaults = flatten_config(config.model_dump())
    return {
        key: values[key] for key in SMALL_DATASET_RECIPE if key not in explicit_keys and values[key] != defaults[key]
    }


def apply_recipe_overrides(config: Config, overrides: dict[str, Any]) -> Config:
    """Return a copy of `config` with `overrides`, whose keys have the form `section.field`."""
    values_by_section = apply_overrides({}, overrides)
    sections = {name: getattr(config, name).model_copy(update=values) for name, values in values_by_section.items()}
    return config.model_copy(update=sections)
