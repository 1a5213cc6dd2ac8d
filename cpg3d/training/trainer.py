"""The training loop, and the setup of a job around it."""

import signal
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path

import torch
from accelerate.utils import parse_flag_from_env

from cpg3d.bundle.format import BundleRecord
from cpg3d.config.paths import Url
from cpg3d.config.schema import Config
from cpg3d.data.dataset import Batch
from cpg3d.data.loader import BatchLoader
from cpg3d.data.sampler import StepSampler
from cpg3d.errors import UserError
from cpg3d.models.cpg3d import Parts
from cpg3d.models.losses import LossTerm
from cpg3d.runtime.distributed import DistributedContext, check_launcher, select_device
from cpg3d.runtime.logging import emit_warning, get_logger
from cpg3d.storage.cache import FileCache
from cpg3d.storage.reader import DatasetReader
from cpg3d.training.checkpoints import Checkpoint, Checkpointer, CheckpointRecord
from cpg3d.training.engine import Engine
from cpg3d.training.export import BundleExporter
from cpg3d.training.feature_cache import build_feature_cache
from cpg3d.training.initialization import build_model
from cpg3d.training.metric_logger import MetricLogger, StepResult, check_loss_names, check_metrics_file
from cpg3d.training.profiling import profile_steps
from cpg3d.training.progress import TrainingProgress
from cpg3d.training.resume import check_config_changes, resolve_run_settings, write_config
from cpg3d.training.run_directory import RunDirectory
from cpg3d.training.schedule import compute_learning_rate, compute_peak_learning_rate, warn_if_run_is_short
from cpg3d.training.step_loader import StepLoader
from cpg3d.training.stopping import StopRequest
from cpg3d.training.validation import Validator

logger = get_logger(__name__)


def train(
    config: Config,
    config_file: Path | None = None,
    parts: Parts | None = None,
    losses: Mapping[str, LossTerm] | None = None,
) -> bool:
    """Start or resume the run in `config.run.dir`. Return False if it was stopped before its last step.

    `config_file` is the file that `config` was loaded from, which is never overwritten. Every rank must call this.
    """
    with start_job(config) as (loader, context), RunDirectory.open(config.run.dir, context) as run:
        trainer = Trainer(config, loader, run, parts, losses or {})
        trainer.export_retriever()
        trainer.log_summary()
        run.acquire_lease()
        if trainer.progress.is_complete:
            trainer.restore_bundle_weights()
            logger.info("the run is complete; %s", trainer.exporter.describe_bundle(config.run.dir))
        else:
            context.run_on_main(lambda: write_config(run.path, trainer.config, protected_path=config_file))
            if not trainer.train():
                return False
            bundle_description = trainer.exporter.describe_bundle(config.run.dir)
            logger.info("finished at step %d; %s", trainer.progress.step, bundle_description)
        trainer.stop_request.remove_stop_file()
        return True


@contextmanager
def start_job(config: Config) -> Iterator[tuple[BatchLoader, DistributedContext]]:
    """Open the dataset and fork the loader's workers, and only then join the process group."""
    device = select_device()
    cache = None
    if config.data.stage_to or isinstance(config.data.path, Url):
        cache = FileCache.from_settings(config.data.stage_to, config.data.cache_gb)
    reader = DatasetReader(config.data.path, cache)
    with reader.acquire_shared_lock(), closing(BatchLoader(reader, config, device)) as loader:
        context = DistributedContext(config.train.timeout_seconds)
        torch.backends.cudnn.benchmark = True
        yield loader, context
    context.close()


def select_engine_class(config: Config) -> type[Engine]:
    """Return the engine that the launcher asks for. DeepSpeed is optional, so it is imported only on demand."""
    if not parse_flag_from_env("ACCELERATE_USE_DEEPSPEED"):
        return Engine
    if config.optim.name == "muon":
        raise UserError("optim.name=muon needs whole weight matrices, which ZeRO shards; use launchers/ddp.yaml")
    from cpg3d.training.zero import ZeroEngine

    return ZeroEngine


class Trainer:
    """One start of a run, from its latest checkpoint if it has one. Every rank builds it and calls each method."""

    def __init__(
        self,
        config: Config,
        loader: BatchLoader,
        run: RunDirectory,
        parts: Parts | None,
        losses: Mapping[str, LossTerm],
    ) -> None:
        context = run.context
        check_loss_names(losses.keys())
        precision = check_launcher(config, context.device)
        self.run = run
        self.context = context
        self.reader = loader.reader

        self.stop_request = StopRequest(context)
        self.checkpointer = Checkpointer(config.checkpoint, run, self.stop_request)
        checkpoint = self.checkpointer.load_latest()
        self.exporter = BundleExporter(run.path, context, has_checkpoint=checkpoint is not None)

        previous_record = checkpoint.record if checkpoint else self.exporter.best_record
        settings = resolve_run_settings(config, loader, run, previous_record, parts, losses.keys())
        config = settings.config
        self.config = config
        self.provenance = settings.provenance
        self.recipe_overrides = settings.recipe_overrides

        batches = loader.get_batches(config.data.priors)
        self.progress = TrainingProgress(config.train, len(batches.shapes), context.rank, context.world_size)
        if checkpoint:
            self.progress.load_state_dict(dict(checkpoint.record))
        else:
            context.run_on_main(lambda: check_metrics_file(run.path))
        if settings.previous_config:
            check_config_changes(settings.previous_config, config, self.progress)

        model = build_model(config, self.reader.manifest.classes, checkpoint, parts)
        loss_terms = [losses[name] for name in self.provenance.losses]
        self.engine = select_engine_class(config)(model, config, context, precision, loss_terms)
        if checkpoint:
            self.engine.load_state_dict(checkpoint.engine)
        self.engine.objective.feature_cache = build_feature_cache(
            self.engine.model, self.reader, config, precision, context.local_world_size
        )

        self.step_loader = StepLoader(loader, self.sampler, config, context.device)
        self.validator = Validator(self.engine, loader)
        self.metric_logger = MetricLogger(config, context, run.path, self.progress, self.provenance.losses)

    @property
    def sampler(self) -> StepSampler:
        return self.progress.sampler

    def train(self) -> bool:
        """Train until the last step or a stop request. Return whether the last step was reached."""
        progress = self.progress
        profiled_step_count = self.config.train.profile_steps if self.context.is_main_process else 0
        self.metric_logger.start_logging()
        self.checkpointer.reset_timer()
        with (
            self.stop_request.handle_signals(),
            self.close_metric_logger_on_exit(),
            closing(self.step_loader.iter_steps()) as steps,
            profile_steps(self.run.path, profiled_step_count, progress.remaining_steps) as advance_profiler,
        ):
            while not (progress.is_complete or self.stop_request.is_confirmed):
                result = self.train_step(next(steps))
                self.metric_logger.record_step(result, self.step_loader.last_wait_seconds)
                advance_profiler()
                if self.metric_logger.should_log():
                    self.log_training()
                if self.validator.should_validate(progress):
                    self.run_validation()
                if self.checkpointer.should_save(progress):
                    self.save_checkpoint()

        if progress.is_stopped_early:
            logger.info("early stop: no higher val IoU in %d validations", self.config.train.early_stop_validations)
        if not progress.is_complete:
            logger.info("stopped and saved at step %d; the same command continues the run", progress.step)
            if self.stop_request.signal_number == signal.SIGINT and not self.context.launcher_pid:
                raise KeyboardInterrupt
        return progress.is_complete

    def train_step(self, batches: list[Batch]) -> StepResult:
        """Update the weights with this rank's `train.accumulation` batches."""
        progress = self.progress
        progress.step_forward()
        learning_rate = compute_learning_rate(
            self.config, self.sampler.batches_per_step, progress.previous_epoch, progress.epoch
        )
        if self.provenance.parts or self.provenance.losses:
            # The caller's code may use the global generator, as dropout does. A resume must reproduce its values.
            torch.manual_seed(hash((self.config.train.seed, progress.step, self.context.rank)))
        losses, is_skipped = self.engine.step(batches, learning_rate)
        return StepResult(learning_rate, losses, is_skipped)

    def log_training(self) -> None:
        """Log the pending steps. Raise UserError after `train.max_skipped` consecutive non-finite steps."""
        self.metric_logger.log_training()
        skipped_count = -int(self.engine.growth_tracker)
        if skipped_count >= self.config.train.max_skipped:
            raise UserError(
                f"the last {skipped_count} steps were not finite; lower optim.lr, or set train.precision=fp32"
            )

    def run_validation(self) -> None:
        """Score the val split, and export the weights if they are the best so far."""
        with self.split_log_interval(), self.engine.use_averaged_weights():
            iou = self.validator.compute_mean_iou()
            is_best = self.exporter.is_best(iou)
            if iou is not None:
                # The validation at `train.max_steps` does not count, since a longer run would not have it.
                if self.validator.is_scheduled(self.progress):
                    self.progress.record_validation(iou)
                preview = self.validator.render_preview_if_due(self.progress)
                self.metric_logger.log_validation(iou, len(self.validator.views), preview, is_best)
            if is_best:
                self.set_best_weights(iou)
            self.exporter.write_best_weights(force=False)

    def save_checkpoint(self) -> None:
        """Write the best weights first, since a run that resumes from this checkpoint cannot recompute them."""
        with self.split_log_interval():
            self.exporter.write_best_weights(force=True)
            record = CheckpointRecord(
                **self.progress.state_dict(), provenance=self.provenance, config=self.config.model_dump(mode="json")
            )
            self.checkpointer.save(Checkpoint(record, self.engine.model.state_dict(), self.engine.state_dict()))

    @contextmanager
    def split_log_interval(self) -> Iterator[None]:
        """Log the pending steps before the block, and exclude the block's duration from the next throughput."""
        if self.metric_logger.has_pending_steps:
            self.log_training()
        yield
        self.metric_logger.reset_interval()

    @contextmanager
    def close_metric_logger_on_exit(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.metric_logger.close("failed")
            raise
        self.metric_logger.close("finished" if self.progress.is_complete else "stopped")
        # Closing flushes TensorBoard's last records, and may record an MLflow run ID.
        self.run.upload_changes()

    def export_retriever(self) -> None:
        """Put the retriever and the training shapes into the bundle. Only a new run inherits `init_from`'s bank."""
        config = self.config
        if self.provenance.prior_set:
            init_from = None if self.progress.step else config.train.init_from
            self.exporter.export_retriever(self.reader, self.provenance.prior_set, config.model.resolution, init_from)
        self.exporter.export_training_shapes(self.reader, config.data.without_classes, config.train.init_from)

    def set_best_weights(self, iou: float | None) -> None:
        record = BundleRecord.from_manifest(self.provenance, self.reader.manifest, self.progress.step, iou)
        self.exporter.set_best_weights(self.engine.model, record)

    def restore_bundle_weights(self) -> None:
        """For a complete run, export the checkpoint's weights if the bundle's are missing or damaged."""
        if not self.exporter.best_record:
            with self.engine.use_averaged_weights():
                self.set_best_weights(self.validator.compute_mean_iou())
            self.exporter.write_best_weights(force=True)
        self.run.upload_changes()

    def log_summary(self) -> None:
        """Log the effective settings of this start, and warn about those that need attention."""
        if not self.context.is_main_process:
            return
        config = self.config
        progress = self.progress
        sampler = self.sampler
        device = self.context.device
        device_name = torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"
        peak_learning_rate = compute_peak_learning_rate(config, sampler.batches_per_step)
        logger.info(
            f"engine {self.engine.name}, ranks {self.context.world_size} ({device_name}), "
            f"precision {self.engine.precision}, global batch {sampler.global_batch_size} "
            f"({sampler.batch_size} a rank, accumulation {config.train.accumulation}), "
            f"learning rate {peak_learning_rate:.3g} ({config.optim.lr:g}, scaling {config.optim.lr_scaling})"
        )
        logger.info(
            f"{sampler.shape_count} training shapes, priors {self.provenance.prior_set or 'none'}, "
            f"{config.model.resolution}^3, {progress.last_step} steps, writing to {config.run.dir}"
        )
        if progress.step:
            logger.info("resumed at step %d", progress.step)
        else:
            if self.recipe_overrides:
                overrides = " ".join(f"{key}={value}" for key, value in self.recipe_overrides.items())
                logger.info("small dataset, so %s; optim.lr=1e-5 gives the paper's recipe", overrides)
            warn_if_run_is_short(config, sampler, progress.last_step)
        best_record = self.exporter.best_record
        if best_record and best_record.step > progress.step:
            logger.info("the model from step %d of an earlier start is kept until a higher val IoU", best_record.step)
        if not len(self.validator.views):
            emit_warning("there are no val shapes, so the run keeps its latest model, not its best")
