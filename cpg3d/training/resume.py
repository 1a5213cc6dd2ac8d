"""A run's settings across its starts: which are kept, which may change, and which changes are rejected."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import yaml

from cpg3d.bundle.format import BundleRecord, Provenance
from cpg3d.config.loading import flatten_config, read_yaml, set_dotted_key, validate_config
from cpg3d.config.schema import Config, affects_model
from cpg3d.data.dataset import TrainBatches
from cpg3d.data.loader import BatchLoader
from cpg3d.errors import UserError
from cpg3d.migrations import migrate_config
from cpg3d.models.cpg3d import Parts, get_part_names
from cpg3d.runtime.logging import get_logger
from cpg3d.runtime.ownership import write_with_checksum
from cpg3d.storage.manifest import compute_fingerprint
from cpg3d.storage.reader import DatasetReader
from cpg3d.training.checkpoints import CheckpointRecord
from cpg3d.training.progress import TrainingProgress
from cpg3d.training.recipe import apply_recipe_overrides, choose_recipe_overrides
from cpg3d.training.run_directory import RunDirectory
from cpg3d.training.schedule import compute_learning_rate

logger = get_logger(__name__)

CONFIG_FILE = "config.yaml"
NEW_RUN_ADVICE = "Choose another run.dir; train.init_from starts it from these weights"
EPOCH_THRESHOLD_KEYS = ("optim.warmup_epochs", "optim.halve_after")
"""A change to one of these takes effect only if it changes the learning rate of a remaining epoch."""
SCHEDULE_SAMPLE_COUNT = 1000
SCHEDULE_SAMPLE_EPOCHS = 1e-3
"""Two schedules are compared at SCHEDULE_SAMPLE_COUNT steps of this length."""


class RunSettings(NamedTuple):
    config: Config
    """The user's config, with the run's prior set and `recipe_overrides` applied."""
    provenance: Provenance
    recipe_overrides: dict[str, Any]
    previous_config: Config | None
    """The config of the start that wrote the latest checkpoint."""


def resolve_run_settings(
    config: Config,
    loader: BatchLoader,
    run: RunDirectory,
    previous_record: CheckpointRecord | BundleRecord | None,
    parts: Parts | None,
    loss_names: Iterable[str],
) -> RunSettings:
    """Return the effective settings of this start. Every rank must call this.

    `previous_record` is that of the run's latest checkpoint or, without one, of its bundle. Raise UserError if its
    provenance differs from this start's.
    """
    context = run.context
    if previous_record:
        config = restore_prior_set(config, previous_record.provenance, loader.reader)
    batches = loader.get_batches(config.data.priors)
    provenance = build_provenance(batches, parts, loss_names)
    if any(rank_provenance != provenance for rank_provenance in context.gather_objects(provenance)):
        raise UserError(f"{config.data.path}: the ranks see different versions of the dataset or its priors")
    if previous_record:
        check_same_run(config.run.dir, previous_record.provenance, provenance)

    previous_config = None
    if isinstance(previous_record, CheckpointRecord):
        previous_config = context.run_on_main(lambda: load_previous_config(run.path, previous_record))
    if previous_config:
        check_same_optimizer(config, previous_config)
    recipe_overrides = choose_recipe_overrides(config, len(batches.shapes), previous_config)
    return RunSettings(
        config=apply_recipe_overrides(config, recipe_overrides),
        provenance=provenance,
        recipe_overrides=recipe_overrides,
        previous_config=previous_config,
    )


def restore_prior_set(config: Config, previous: Provenance, reader: DatasetReader) -> Config:
    """Default `data.priors` to the set that the run started with, even if the dataset now has a newer one."""
    is_available = not previous.prior_set or previous.prior_set in reader.manifest.priors
    if config.data.priors or not is_available:
        return config
    data_config = config.data.model_copy(update={"priors": previous.prior_set})
    return config.model_copy(update={"data": data_config})


def check_same_optimizer(config: Config, previous_config: Config) -> None:
    """Raise UserError if `optim.name` has changed, since a checkpoint has the previous optimizer's state."""
    previous_name = previous_config.optim.name
    if config.optim.name != previous_name:
        raise UserError(f"{config.run.dir}: optim.name was {previous_name}, now {config.optim.name}. {NEW_RUN_ADVICE}")


def build_provenance(batches: TrainBatches, parts: Parts | None = None, losses: Iterable[str] = ()) -> Provenance:
    """Return what identifies a run: its model, data, priors and seed, and the names of the caller's own code."""
    config = batches.config
    manifest = batches.reader.manifest
    prior_set = batches.dataset.prior_set
    # The path of the pretrained weights may differ between nodes and starts.
    backbone_config = config.model.backbone.model_copy(update={"weights": None})
    return Provenance(
        model=config.model.model_copy(update={"backbone": backbone_config}),
        dataset=compute_fingerprint(manifest.files),
        prior_set=prior_set,
        priors=compute_fingerprint(manifest.priors[prior_set].files) if prior_set else "",
        prior_origin=manifest.priors[prior_set].origin if prior_set else None,
        seed=config.train.seed,
        parts=get_part_names(parts),
        losses=sorted(losses),
    )


def check_same_run(run_directory: Path, previous: Provenance, current: Provenance) -> None:
    """Raise UserError with each field in which `previous` and `current` differ."""

    def flatten_provenance(provenance: Provenance) -> dict[str, Any]:
        # `parts` is compared as one value, since its keys vary.
        return flatten_config(provenance.model_dump() | {"parts": str(provenance.parts)})

    changes = describe_changes(flatten_provenance(previous), flatten_provenance(current))
    if changes:
        raise UserError(f"{run_directory} holds a different run: {'; '.join(changes.values())}. {NEW_RUN_ADVICE}")


def describe_changes(previous_values: dict[str, Any], values: dict[str, Any]) -> dict[str, str]:
    """Return a description for each dotted key whose value has changed."""
    return {
        key: f"{key} was {previous_values[key]}, now {value}"
        for key, value in values.items()
        if value != previous_values[key]
    }


def write_config(run_directory: Path, config: Config, protected_path: Path | None) -> None:
    """Write CONFIG_FILE, or a numbered file if that name belongs to `protected_path` or another file of the user."""
    path = run_directory / CONFIG_FILE
    written_path = write_with_checksum(path, yaml.safe_dump(config.model_dump(mode="json")), "#", protected_path)
    if written_path != path:
        logger.info("%s is not overwritten; the settings of this start are in %s", path, written_path)


def load_previous_config(run_directory: Path, record: CheckpointRecord | None) -> Config | None:
    """Return the config in `record`, or else that in the run's CONFIG_FILE, or else None."""
    if record and record.config:
        return validate_config(Config, record.config, str(run_directory))
    path = run_directory / CONFIG_FILE
    if not path.exists():
        return None
    return validate_config(Config, migrate_config(read_yaml(path)), str(path))


def check_config_changes(previous_config: Config, config: Config, progress: TrainingProgress) -> None:
    """Log the changed settings that affect the model. Raise UserError for those that would not take effect."""
    previous_values = flatten_config(previous_config.model_dump(mode="json"))
    values = flatten_config(config.model_dump(mode="json"))
    changes = {key: text for key, text in describe_changes(previous_values, values).items() if affects_model(key)}
    if not config.train.init_from:
        # A resumed run does not need to repeat it.
        changes.pop("train.init_from", None)
    if not changes:
        return

    ineffective_changes = [
        text for key, text in changes.items() if not is_effective_change(key, previous_values[key], config, progress)
    ]
    if ineffective_changes:
        position = "has ended" if progress.is_complete else f"is at epoch {progress.epoch:.1f}"
        raise UserError(
            f"{config.run.dir} {position}, so this would not take effect: {'; '.join(ineffective_changes)}. "
            f"{NEW_RUN_ADVICE}"
        )

    message = f"changed from here on: {'; '.join(changes.values())}"
    previous_rate = sample_remaining_rates(previous_config, progress)[0]
    rate = sample_remaining_rates(config, progress)[0]
    if rate != previous_rate:
        message += f"; the learning rate moves from {previous_rate:.3g} to {rate:.3g}"
    logger.info(message)


def is_effective_change(key: str, previous_value: Any, config: Config, progress: TrainingProgress) -> bool:
    """Return whether the remaining steps depend on `key` having its value in `config` instead of `previous_value`."""
    if progress.is_complete:
        return False
    if key in EPOCH_THRESHOLD_KEYS:
        reverted_values = config.model_dump()
        set_dotted_key(reverted_values, key, previous_value)
        reverted_config = Config.model_validate(reverted_values)
        return sample_remaining_rates(reverted_config, progress) != sample_remaining_rates(config, progress)
    return key not in get_unused_keys(config)


def sample_remaining_rates(config: Config, progress: TrainingProgress) -> list[float]:
    """Return the learning rates of `config` at evenly spaced epochs, from the current one to the run's last."""
    epochs = np.linspace(progress.epoch, progress.config.epochs, SCHEDULE_SAMPLE_COUNT).tolist()
    batches_per_step = progress.sampler.batches_per_step
    return [compute_learning_rate(config, batches_per_step, epoch, epoch + SCHEDULE_SAMPLE_EPOCHS) for epoch in epochs]


def get_unused_keys(config: Config) -> set[str]:
    """Return the dotted keys that a resumed run of this model does not read."""
    model = config.model
    is_used_by_key = {
        "train.init_from": False,
        "train.validate_every_epochs": not config.train.validate_every_steps,
        "loss.l2d": model.image_encoder,
        "loss.temperature": model.image_encoder and not model.image_classes,
        "loss.l3d": model.priors > 0,
        "loss.refiner": model.refiner,
        "loss.pose": model.has_projected_skips,
        "augment.stretch": model.has_projected_skips,
        "augment.drop_fused": model.has_skips,
        "optim.backbone_lr_scale": model.image_encoder and not model.backbone.frozen,
    }
    return {key for key, is_used in is_used_by_key.items() if not is_used}
