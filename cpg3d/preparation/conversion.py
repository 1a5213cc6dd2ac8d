"""The whole conversion job: build a dataset, add its first prior set, and upload it.

Modules that import torch are imported where they are needed: a conversion forks its workers without torch, and the
allocator must be configured before torch is imported.
"""

from functools import partial
from pathlib import Path

from safetensors import SafetensorError, safe_open

from cpg3d.config.convert import (
    DEFAULT_RETRIEVER_BACKBONE,
    PIXEL_BACKBONE,
    AddConfig,
    DatasetConfig,
    DatasetOptions,
    RetrieverConfig,
    parse_task,
)
from cpg3d.config.paths import Url
from cpg3d.convert.build import AttachPhotos, build_dataset
from cpg3d.convert.upload import upload_on_exit
from cpg3d.errors import UserError, wrap_errors
from cpg3d.runtime.logging import get_logger
from cpg3d.runtime.processes import tune_allocator
from cpg3d.storage.manifest import combine_source_kinds, read_manifest
from cpg3d.storage.reader import DatasetReader

logger = get_logger(__name__)


def write_dataset(config: DatasetConfig, attach_photos: AttachPhotos) -> None:
    """Write the dataset `config.out`. For a URL, it is built in a local directory and then uploaded."""
    if isinstance(config.out, Url):
        with upload_on_exit(config, config.out) as local_config:
            build_local_dataset(local_config, attach_photos)
    else:
        build_local_dataset(config, attach_photos)


def build_local_dataset(config: DatasetConfig, attach_photos: AttachPhotos) -> None:
    source_kind = combine_source_kinds(source.source for source in config.get_source_configs().values())
    if config.priors and not config.task:
        _check_backbone(config.retriever.resolve_backbone(source_kind))
    build_dataset(config, partial(add_first_prior_set, config), attach_photos)


def add_meshes_to_dataset(config: AddConfig, attach_photos: AttachPhotos) -> None:
    """Add the meshes of `config.root` to the dataset `config.out`, and replace its priors with one new set."""
    # The other conversions may not need the mesh readers that this module imports.
    from cpg3d.convert.extension import extend_dataset

    if config.priors and "backbone" in config.retriever.model_fields_set:
        _check_backbone(config.retriever)

    def add_priors(root: Path) -> None:
        retriever = _inherit_retriever_settings(config.retriever, DatasetReader(config.out))
        add_first_prior_set(config.model_copy(update={"retriever": retriever}), root)

    extend_dataset(config, add_priors, attach_photos)


def _check_backbone(config: RetrieverConfig) -> None:
    """An unknown name must fail now, not after the conversion. The check imports torch, so known names skip it."""
    if config.backbone not in (PIXEL_BACKBONE, DEFAULT_RETRIEVER_BACKBONE):
        from cpg3d.models.backbone import check_backbone_name

        check_backbone_name(config.backbone)


def _inherit_retriever_settings(config: RetrieverConfig, dataset: DatasetReader) -> RetrieverConfig:
    """Fill the unset keys of `config` from the dataset's newest prior set, and reuse that set's segmenter."""
    prior_sets = dataset.find_prior_sets(excluded_classes=())
    if not prior_sets:
        return config
    stored_settings = dataset.manifest.priors[prior_sets[-1]].settings
    stored_config = RetrieverConfig.model_validate(
        {key: value for key, value in stored_settings.items() if key in RetrieverConfig.model_fields}
    )
    config = stored_config.model_copy(update={key: getattr(config, key) for key in config.model_fields_set})
    if config.segmenter or (config.backbone, config.image_size) != (stored_config.backbone, stored_config.image_size):
        return config
    retriever_path = dataset.fetch_retriever(prior_sets[-1])
    with wrap_errors(f"{retriever_path} is damaged", SafetensorError), safe_open(retriever_path, "np") as file:
        has_segmenter = any(name.startswith("segmenter.") for name in file.keys())  # noqa: SIM118 - not a dict
    return config.model_copy(update={"segmenter": retriever_path}) if has_segmenter else config


def add_first_prior_set(config: DatasetOptions, root: Path) -> None:
    """Add priors to the complete dataset at `root`, which is a staging directory if it replaces another dataset."""
    if not config.priors or read_manifest(root).priors:
        return
    from cpg3d.retrieval.retriever import TooFewShapesError

    try:
        prepare_priors(root, config.retriever)
    except TooFewShapesError as error:
        logger.info("%s. The dataset has no priors, so it supports only evaluation and model.priors=0", error)
    except UserError as error:
        if root == config.out:
            state = "The dataset is complete, and `python -m cpg3d.shard priors DATA` adds priors to it"
        else:
            state = "The existing dataset is unchanged"
        raise UserError(f"{error}\n{state}. The same command resumes, also with another retriever") from error


def prepare_priors(root: Path, config: RetrieverConfig, task: str | None = None) -> str:
    """Add a prior set to the dataset at `root`, and return its name.

    With `task`, `I/N`, only extract that partition of the features, and return "".
    """
    tune_allocator()
    from cpg3d.preparation.priors import add_priors, extract_features

    config = config.resolve_backbone(read_manifest(root).source)
    if not task:
        return add_priors(root, config)
    task_index, task_count = parse_task(task)
    extract_features(DatasetReader(root), config, task_index, task_count)
    return ""
