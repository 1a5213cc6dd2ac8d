"""The bundle: a self-contained directory with a model's weights and settings, its retriever and its bank."""

import atexit
import json
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Self

from pydantic import BaseModel, Field
from safetensors import SafetensorError, safe_open
from torch import Tensor

from cpg3d.config.hub import clamp_hub_timeouts
from cpg3d.config.paths import HUB_URL_PATTERN, Url
from cpg3d.config.schema import ModelConfig
from cpg3d.errors import UserError, wrap_errors
from cpg3d.migrations import BUNDLE_FORMAT
from cpg3d.retrieval.bank import ITEM_LIST_ADAPTER, ITEMS_KEY, BankItem
from cpg3d.retrieval.retriever import read_retriever, read_retriever_weights
from cpg3d.runtime.files import remove_path
from cpg3d.runtime.remote.operations import download_file
from cpg3d.runtime.remote.retry import AccessDeniedError, MissingError
from cpg3d.storage.manifest import Manifest
from cpg3d.storage.records import METADATA_KEY, Record, compute_checksum, filter_by_prefix, load_tensors, save_tensors

BUNDLE_DIRECTORY = "model"
"""The name of the bundle in a run's directory."""
WEIGHTS_FILE = "model.safetensors"
RETRIEVER_FILE = "retriever.safetensors"
TRAINING_SHAPES_FILE = "training_shapes.safetensors"
"""Optional: only evaluation's leak check and `train.init_from` read it."""
MODEL_BACKBONE_PREFIX = "image_encoder.backbone."
RETRIEVER_BACKBONE_PREFIX = "extractor.backbone."


class Provenance(BaseModel):
    """The settings and inputs that cannot change once a run has started."""

    model: ModelConfig
    dataset: str
    """The fingerprint of the dataset's files."""
    prior_set: str
    """Empty if the model takes no priors and the dataset had none. Such a bundle has no retriever."""
    priors: str
    """The fingerprint of the prior set's files."""
    prior_origin: str | None = None
    """`PriorSet.origin`."""
    seed: int
    parts: dict[str, str] = Field(default_factory=dict)
    """The names of the caller's classes, by part."""
    losses: list[str] = Field(default_factory=list)
    """The names of the caller's loss terms."""


class BundleRecord(Record):
    """The record in WEIGHTS_FILE."""

    FILE_FORMAT = BUNDLE_FORMAT

    provenance: Provenance
    classes: list[str]
    view_size: int = Field(gt=0, le=1024)
    object_fill: float
    scenes: bool = False
    """`view_size`, `object_fill` and `scenes` come from the dataset's manifest, and define how a photo is cropped."""
    step: int
    val_iou: float | None
    up: str = "+y"
    front: str = "+z"
    """`up` and `front` are the axes of the dataset's meshes, and the default for `bank add`."""
    shared_backbone: str | None = None
    """The checksum of the model's backbone, if WEIGHTS_FILE omits it because RETRIEVER_FILE has the same one."""
    has_training_shapes: bool = False
    """Whether the run wrote TRAINING_SHAPES_FILE."""
    data_terms: list[str] = Field(default_factory=list)
    """The terms of use of the training data, including that of `train.init_from`."""

    @classmethod
    def from_manifest(cls, provenance: Provenance, manifest: Manifest, step: int, val_iou: float | None) -> Self:
        return cls(
            provenance=provenance,
            classes=manifest.classes,
            view_size=manifest.image_size,
            object_fill=manifest.object_fill,
            scenes=manifest.scenes,
            step=step,
            val_iou=val_iou,
            up=manifest.up,
            front=manifest.front,
        )


def find_bundle(run: Path) -> Path:
    """Return the local directory of a run's bundle. A store's URL or `hf://OWNER/NAME[@REVISION]` is downloaded."""
    if isinstance(run, Url):
        return download_store_bundle(run)
    if match := HUB_URL_PATTERN.fullmatch(str(run)):
        repository, revision = match.group(1, 2)
        with wrap_errors(f"cannot get hf://{repository}", Exception):
            return download_hub_bundle(repository, revision)
    return find_local_bundle(run)


def download_hub_bundle(repository: str, revision: str | None) -> Path:
    """Return a directory in the Hub's cache. `snapshot_download` is not used, since its listing has no timeout."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import LocalEntryNotFoundError, RemoteEntryNotFoundError

    clamp_hub_timeouts()
    directory = Path(hf_hub_download(repository, WEIGHTS_FILE, revision=revision)).parent
    try:
        with suppress(RemoteEntryNotFoundError):
            # The directory is named after the commit, so both files come from the same one.
            hf_hub_download(repository, RETRIEVER_FILE, revision=directory.name)
    except LocalEntryNotFoundError:
        if needs_retriever(directory):
            raise
    with suppress(RemoteEntryNotFoundError, LocalEntryNotFoundError):
        hf_hub_download(repository, TRAINING_SHAPES_FILE, revision=directory.name)
    return directory


def download_store_bundle(url: Url) -> Path:
    """Return a temporary directory that lasts until the process exits.

    A reader that may not list the bucket gets 403 for a missing key, so 403 is an error only for a required file.
    """
    directory = Path(tempfile.mkdtemp())
    atexit.register(remove_path, directory)
    source = download_weights(url, directory)
    try:
        with suppress(MissingError):
            download_file(source / RETRIEVER_FILE, directory / RETRIEVER_FILE)
    except AccessDeniedError:
        if needs_retriever(directory):
            raise
    with suppress(MissingError, AccessDeniedError):
        download_file(source / TRAINING_SHAPES_FILE, directory / TRAINING_SHAPES_FILE)
    return directory


def download_weights(url: Url, directory: Path) -> Url:
    """Download the weights of the run or bundle at `url` to `directory`, and return the bundle's URL."""
    access_errors = []
    for source in (url / BUNDLE_DIRECTORY, url):
        try:
            with suppress(MissingError):
                download_file(source / WEIGHTS_FILE, directory / WEIGHTS_FILE)
                return source
        except AccessDeniedError as error:
            access_errors.append(error)
    if access_errors:
        raise access_errors[0]
    raise UserError(f"{url}: no model here")


def needs_retriever(directory: Path) -> bool:
    return bool(load_record(directory).provenance.prior_set)


def find_local_bundle(run: Path) -> Path:
    """Return the bundle's directory, given that directory or its run's."""
    if match := HUB_URL_PATTERN.fullmatch(str(run)):
        repository = match.group(1)
        raise UserError(
            f"hf://{repository} cannot be changed here; `hf download {repository} --local-dir DIR` copies it"
        )
    for directory in (run / BUNDLE_DIRECTORY, run):
        if (directory / WEIGHTS_FILE).is_file():
            return directory
    # A Path collapses the two slashes of a scheme, so the pattern has one.
    if HUB_URL_PATTERN.fullmatch(f"hf:/{run}") and not run.parent.exists():
        raise UserError(f"{run}: no such directory. A model on the Hub is written hf://{run}")
    raise UserError(f"{run}: no model here. A run writes {BUNDLE_DIRECTORY}/{WEIGHTS_FILE} at its first validation")


def save_weights(directory: Path, record: BundleRecord, weights: dict[str, Tensor]) -> None:
    """Write WEIGHTS_FILE, without a frozen backbone that equals the retriever's.

    RETRIEVER_FILE must exist already. The record is in the same file as the weights, so the bundle is always complete.
    """
    backbone = filter_by_prefix(MODEL_BACKBONE_PREFIX, weights)
    if backbone and record.provenance.prior_set and record.provenance.model.backbone.frozen:
        backbone_checksum = compute_checksum("", backbone)
        retriever_state = read_retriever_weights(directory / RETRIEVER_FILE)
        if backbone_checksum == compute_checksum("", get_retriever_backbone(retriever_state)):
            record = record.model_copy(update={"shared_backbone": backbone_checksum})
            weights = {name: tensor for name, tensor in weights.items() if not name.startswith(MODEL_BACKBONE_PREFIX)}
    save_tensors(directory / WEIGHTS_FILE, record, weights)


def get_retriever_backbone(retriever_state: dict[str, Tensor]) -> dict[str, Tensor]:
    return filter_by_prefix(RETRIEVER_BACKBONE_PREFIX, retriever_state)


def read_retriever_summary(path: Path) -> tuple[str, list[BankItem]]:
    """Return a retriever file's backbone name and bank items, without reading its other tensors for the checksum."""
    with wrap_errors(f"{path} is damaged", SafetensorError, ValueError, KeyError, TypeError):
        with safe_open(path, "np") as file:
            values = json.loads(json.loads(file.metadata()[METADATA_KEY])["record"])
            items_json = file.get_tensor(ITEMS_KEY).tobytes() if ITEMS_KEY in file.keys() else None  # noqa: SIM118
        # Version 2 has its items in the record, and needs its migration.
        items = ITEM_LIST_ADAPTER.validate_json(items_json) if items_json else read_retriever(path)[2].items
        return values["settings"]["backbone"], items


def load_record(run: Path) -> BundleRecord:
    record, _ = load_tensors(find_bundle(run) / WEIGHTS_FILE, BundleRecord)
    return record


def load_weights(run: Path) -> tuple[BundleRecord, dict[str, Tensor]]:
    """Return the bundle's record and the model's complete state dict."""
    directory = find_bundle(run)
    record, tensors = load_tensors(directory / WEIGHTS_FILE, BundleRecord)
    return record, restore_shared_backbone(directory, record, tensors)


def restore_shared_backbone(
    directory: Path, record: BundleRecord, tensors: dict[str, Tensor], retriever_state: dict[str, Tensor] | None = None
) -> dict[str, Tensor]:
    """Return the `tensors` of WEIGHTS_FILE, with the retriever's backbone if the model shares it.

    `retriever_state` is the state dict of the bundle's retriever, if the caller has loaded it already.
    """
    if not record.shared_backbone:
        return tensors
    retriever_path = directory / RETRIEVER_FILE
    backbone = get_retriever_backbone(retriever_state or read_retriever_weights(retriever_path))
    if compute_checksum("", backbone) != record.shared_backbone:
        raise UserError(f"{retriever_path} is not this model's: it holds another backbone")
    return tensors | {MODEL_BACKBONE_PREFIX + name: tensor for name, tensor in backbone.items()}
