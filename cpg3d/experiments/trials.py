"""Training and scoring a study. A trial is one row with one seed."""

import hashlib
import json
import multiprocessing
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from cpg3d.config.convert import RetrieverConfig
from cpg3d.config.loading import flatten_config
from cpg3d.config.schema import Config, DataConfig, EvalConfig, RunConfig, affects_model
from cpg3d.errors import UserError, exit_on_error
from cpg3d.evaluation.baselines import MODEL_METHOD
from cpg3d.evaluation.evaluator import Evaluator, select_views
from cpg3d.evaluation.reporting.tables import format_paired_difference
from cpg3d.evaluation.summary import summarize_samples
from cpg3d.experiments.studies import StudyRow
from cpg3d.preparation.priors import add_priors
from cpg3d.runtime.console import Table
from cpg3d.runtime.distributed import DistributedContext
from cpg3d.runtime.files import write_atomic
from cpg3d.runtime.logging import get_logger, print_warnings
from cpg3d.runtime.processes import tune_allocator
from cpg3d.storage.manifest import compute_fingerprint
from cpg3d.storage.reader import DatasetReader
from cpg3d.training.metric_logger import read_metrics
from cpg3d.training.recipe import apply_recipe_overrides, choose_recipe_overrides
from cpg3d.training.trainer import train

type TrialResult = dict[str, Any]
"""The JSON result of `evaluate`, with the keys `peak_memory_gb`, `sample_shapes` and `sample_scores` added."""

logger = get_logger(__name__)


def run_study(
    rows: dict[StudyRow, list[Config]], eval_config: EvalConfig, output_directory: Path
) -> dict[str, list[TrialResult]]:
    """Run the trials that `output_directory` lacks, and return each row's results by its label.

    `rows` has one config for each seed. If the configs exclude classes from training, only those are evaluated.
    """
    data_config = next(iter(rows.values()))[0].data
    dataset = DatasetReader(data_config.path)
    full_prior_set = dataset.select_prior_set(None)
    excluded_classes = data_config.without_classes
    if excluded_classes and not dataset.find_prior_sets(excluded_classes):
        settings = dataset.manifest.priors[full_prior_set].settings | {"without_classes": excluded_classes}
        add_priors(data_config.path, RetrieverConfig.model_validate(settings))
        dataset = DatasetReader(data_config.path)
    eval_config = eval_config.model_copy(update={"classes": excluded_classes or None})
    # Refuse an empty split before any training.
    select_views(dataset, eval_config)
    train_shape_count = len(dataset.get_split_shapes("train", excluded_classes))

    results: dict[str, list[TrialResult]] = {}
    for row, requested_configs in rows.items():
        for requested_config in requested_configs:
            recipe_overrides = choose_recipe_overrides(requested_config, train_shape_count)
            config = apply_recipe_overrides(requested_config, recipe_overrides)
            run_directory = output_directory / hash_trial(config, dataset)
            eval_overrides = {
                "priors": full_prior_set if row.refitted else None,
                "mismatched_priors": config.data.mismatched_priors,
            }
            logger.info("\n%s, seed %d", row.label, config.train.seed)
            result = _run_trial(config, eval_config.model_copy(update=eval_overrides), run_directory)
            results.setdefault(row.label, []).append(result)
    return results


def hash_trial(config: Config, dataset: DatasetReader) -> str:
    """Return the name of a trial's run directory: a hash of the data and of the settings that affect the model.

    Trials with equal hashes share one run, also across studies.
    """
    effective_config = config.model_copy(update={"augment": config.effective_augment})
    values = flatten_config(effective_config.model_dump(mode="json"))
    # A resumed run ignores `model.backbone.weights`, but a new run is initialized from them.
    settings = {key: value for key, value in values.items() if affects_model(key) or key == "model.backbone.weights"}
    return _hash_text(_hash_data(dataset, config.data) + json.dumps(settings, sort_keys=True))


def _hash_data(dataset: DatasetReader, data_config: DataConfig) -> str:
    """Return a fingerprint of the dataset's files and of the prior set that `data_config` selects."""
    prior_set = dataset.select_prior_set(data_config.priors, data_config.without_classes)
    return compute_fingerprint(dataset.manifest.files | dataset.manifest.priors[prior_set].files)


def _hash_text(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def _run_trial(config: Config, eval_config: EvalConfig, run_directory: Path) -> TrialResult:
    """Return the trial's stored result. If there is none, train and evaluate it first."""
    result_path = run_directory / f"scores-{_hash_text(eval_config.model_dump_json())}.json"
    if not result_path.exists():
        # A separate process has its own peak memory. Forking it from a server avoids importing torch each time.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([__name__, "torch._dynamo", "torch.utils.tensorboard"])
        config = config.model_copy(update={"run": RunConfig(dir=run_directory)})
        process = context.Process(target=_train_and_evaluate, args=(config, eval_config, result_path))
        process.start()
        process.join()
        if not result_path.exists():
            raise UserError(f"{run_directory}: the run did not finish; the same command continues the study")
    logger.info("scores: %s", result_path)
    return json.loads(result_path.read_bytes())


def _train_and_evaluate(config: Config, eval_config: EvalConfig, result_path: Path) -> None:
    """The entry point of a trial's process. It writes `result_path` only if training finishes."""
    with exit_on_error(), print_warnings():
        tune_allocator()
        if not train(config):
            return
        evaluator = Evaluator(config.run.dir, config.data.path, eval_config, DistributedContext())
        samples = evaluator.run()
        trial_fields = {
            "peak_memory_gb": max(metrics.get("peak_memory_gb", 0) for metrics in read_metrics(config.run.dir)),
            "sample_shapes": evaluator.dataset.view_shapes[evaluator.view_indices].tolist(),
            "sample_scores": [sample.scores[MODEL_METHOD] for sample in samples],
        }
        write_atomic(result_path, json.dumps(summarize_samples(evaluator, samples) | trial_fields))


def build_comparison_table(results: dict[str, list[TrialResult]]) -> Table:
    """Tabulate each row's mean scores, and its differences from the first row, paired by seed and by sample."""
    reference_results = next(iter(results.values()))
    reference_scores = _stack_scores(reference_results)
    sample_shapes = np.array(reference_results[0]["sample_shapes"])
    rows = []
    for label, row_results in results.items():
        cells = [label]
        for scores, reference in zip(_stack_scores(row_results), reference_scores, strict=True):
            cells.append(f"{scores.mean():.3f}")
            if row_results is reference_results:
                cells.append("")
            else:
                cells.append(format_paired_difference(scores - reference, sample_shapes))
        peak_memory_gb = max(result["peak_memory_gb"] for result in row_results)
        rows.append([*cells, f"{peak_memory_gb:.2f}"])
    return Table(["", "IoU", "difference (95%)", "F@1%", "difference (95%)", "peak GB"], rows)


def _stack_scores(seed_results: Sequence[TrialResult]) -> np.ndarray:
    """Return (metrics, seeds, samples) scores. The metrics are IoU and F-score."""
    # A result has the Chamfer distance as a third metric, unless it is from an older version.
    return np.array([np.array(result["sample_scores"])[:, :2] for result in seed_results]).transpose(2, 0, 1)
