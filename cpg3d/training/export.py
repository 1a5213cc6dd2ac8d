"""A run's bundle: its retriever is written at the start, and its weights whenever the val IoU improves."""

from collections.abc import Sequence
from pathlib import Path

from torch import Tensor

from cpg3d.bundle.format import BUNDLE_DIRECTORY, RETRIEVER_FILE, WEIGHTS_FILE, BundleRecord, save_weights
from cpg3d.bundle.model_card import write_card
from cpg3d.errors import UserError
from cpg3d.models.cpg3d import CPG3D
from cpg3d.runtime.distributed import DistributedContext
from cpg3d.runtime.files import get_scratch_directory, remove_path, rename_with_suffix
from cpg3d.runtime.logging import emit_warning
from cpg3d.storage.reader import DatasetReader
from cpg3d.storage.records import FormatVersionError, load_tensors
from cpg3d.training.bank_changes import check_bank_is_restorable
from cpg3d.training.rate_limit import RateLimiter
from cpg3d.training.retriever_export import export_retriever
from cpg3d.training.training_shapes_export import export_training_shapes


class BundleExporter:
    """Keeps the best weights in the run's bundle. Every rank calls each method; rank 0 writes."""

    def __init__(self, run_directory: Path, context: DistributedContext, has_checkpoint: bool) -> None:
        self.bundle_directory = run_directory / BUNDLE_DIRECTORY
        self.context = context
        self.initial_record = context.run_on_main(lambda: load_exported_record(self.bundle_directory, has_checkpoint))
        """The record that an earlier start exported."""
        self.has_trained_model = has_checkpoint or self.initial_record is not None
        self.best_record = self.initial_record
        self.unwritten_weights: dict[str, Tensor] | None = None
        """On rank 0, the weights of `best_record` until they are written."""
        self.rate_limiter = RateLimiter()
        self.data_terms: list[str] | None = None
        """Set when the training shapes have been exported."""

    def describe_bundle(self, run_location: Path) -> str:
        """Return the bundle's location and step. For a remote run, `run_location` is its URL."""
        step = self.best_record.step if self.best_record else None
        description = f"the model is in {run_location / BUNDLE_DIRECTORY}, from step {step}"
        if self.best_record is self.initial_record:
            description += " of an earlier start"
        return description

    def export_retriever(self, reader: DatasetReader, prior_set: str, resolution: int, init_from: Path | None) -> None:
        def write_retriever() -> None:
            path = self.bundle_directory / RETRIEVER_FILE
            is_missing = not path.exists()
            # `cpg3d bank` cannot have edited a bundle that never had weights.
            if self.has_trained_model and not is_missing:
                check_bank_is_restorable(path, reader, prior_set)
            export_retriever(self.bundle_directory, reader, prior_set, resolution, init_from)
            if is_missing and self.initial_record:
                write_card(self.bundle_directory, self.initial_record)

        self.context.run_on_main(write_retriever)

    def export_training_shapes(
        self, reader: DatasetReader, excluded_classes: Sequence[str], init_from: Path | None
    ) -> None:
        """Record what the run trains on, unless an earlier start exported weights without doing so."""
        if self.initial_record and not self.initial_record.has_training_shapes:
            return
        self.data_terms = self.context.run_on_main(
            lambda: export_training_shapes(
                self.bundle_directory, reader, excluded_classes, init_from, self.has_trained_model
            )
        )

    def is_best(self, iou: float | None) -> bool:
        """Return whether `iou` exceeds the best so far. Without a val split it is None, and the latest is the best."""
        if iou is None or not self.best_record or not self.best_record.val_iou:
            return True
        return iou > self.best_record.val_iou

    def set_best_weights(self, model: CPG3D, record: BundleRecord) -> None:
        """Keep a copy of the weights on their device, for `write_best_weights`."""
        if self.data_terms is not None:
            record = record.model_copy(update={"has_training_shapes": True, "data_terms": self.data_terms})
        self.best_record = record
        if self.context.is_main_process:
            self.unwritten_weights = {name: tensor.clone() for name, tensor in model.state_dict().items()}

    def write_best_weights(self, force: bool) -> None:
        """Write the best weights if they are new. Without `force`, the rate limiter may defer that to a later call."""

        def write_bundle() -> None:
            if not self.best_record or not self.unwritten_weights:
                return
            if force or self.rate_limiter.is_allowed:
                with self.rate_limiter.measure_work():
                    save_weights(self.bundle_directory, self.best_record, self.unwritten_weights)
                    write_card(self.bundle_directory, self.best_record)
                self.unwritten_weights = None

        self.context.run_on_main(write_bundle)


def load_exported_record(bundle_directory: Path, has_checkpoint: bool) -> BundleRecord | None:
    """Return the record of the bundle's weights, or None if there are none.

    Damaged weights are renamed to `.damaged` if a checkpoint can replace them, and are an error otherwise.
    """
    path = bundle_directory / WEIGHTS_FILE
    remove_path(get_scratch_directory(path))
    if not path.exists():
        return None
    try:
        record, _ = load_tensors(path, BundleRecord)
    except UserError as error:
        if isinstance(error, FormatVersionError) or not has_checkpoint:
            raise
        damaged_path = rename_with_suffix(path, ".damaged")
        emit_warning(f"{error}; it was renamed to {damaged_path.name}, and new weights will be exported")
        return None
    return record
