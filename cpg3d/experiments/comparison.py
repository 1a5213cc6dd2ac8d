"""Comparing runs and other methods' predictions: their scores, and the settings in which the runs differ."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cpg3d.bundle.format import BUNDLE_DIRECTORY, WEIGHTS_FILE, BundleRecord, load_record
from cpg3d.config.loading import flatten_config
from cpg3d.config.paths import Url
from cpg3d.config.schema import Config, EvalConfig, affects_model
from cpg3d.errors import UserError
from cpg3d.evaluation.baselines import MODEL_METHOD
from cpg3d.evaluation.evaluator import Evaluator
from cpg3d.evaluation.prediction_evaluator import PredictionEvaluator
from cpg3d.evaluation.prediction_files import PREDICTION_SUFFIXES
from cpg3d.evaluation.reporting.tables import (
    METRIC_LABELS,
    build_leak_notes,
    build_split_notes,
    format_interval,
    format_paired_difference,
)
from cpg3d.evaluation.summary import summarize_samples
from cpg3d.formats.discovery import find_files
from cpg3d.runtime.console import Table
from cpg3d.runtime.distributed import DistributedContext
from cpg3d.training.checkpoints import list_checkpoints, load_checkpoint
from cpg3d.training.resume import load_previous_config

UNKNOWN_VALUE = "?"
"""Shown for the training settings of predictions, of a bundle without a run directory, and of one at a URL."""


class Evaluation(NamedTuple):
    result: dict[str, Any]
    scores: np.ndarray
    """(samples, metrics)."""
    shape_indices: np.ndarray
    """(samples,)."""


def compare_runs(runs: Sequence[Path], data: Path | None, eval_config: EvalConfig) -> tuple[list[Table], list[str]]:
    """Return tables with one row for each run or directory of predictions, and notes on them.

    With `data`, each is evaluated, and further tables have the paired differences and the scores by source.
    """
    records = [None if is_prediction_directory(run) else load_record(run) for run in runs]
    if not data and None in records:
        raise UserError(f"{runs[records.index(None)]} holds predictions, which are compared only with --data")
    run_settings = [_load_settings(run, record) if record else {} for run, record in zip(runs, records, strict=True)]
    differing_keys = _find_differing_keys(run_settings)
    evaluations = _evaluate_runs(runs, records, data, eval_config) if data else []

    header = ["run", "val IoU"]
    if evaluations:
        header += ["IoU", "95%", "F@1%", "Chamfer"]
    header += ["step", *differing_keys]
    rows = []
    for index, (run, record, settings) in enumerate(zip(runs, records, run_settings, strict=True)):
        cells = [str(run), f"{record.val_iou:.3f}" if record and record.val_iou is not None else "none"]
        if evaluations:
            result = evaluations[index].result
            cells += [f"{result['iou']:.3f}", format_interval(result, "iou")]
            cells += [f"{result['fscore']:.3f}", f"{result['chamfer']:.3f}"]
        cells.append(str(record.step) if record else UNKNOWN_VALUE)
        cells += [settings.get(key, UNKNOWN_VALUE) for key in differing_keys]
        rows.append(cells)

    tables = [Table(header, rows)]
    if len(evaluations) > 1:
        tables.append(_build_difference_table(runs, evaluations))
    if evaluations and len(evaluations[0].result["sources"]) > 1:
        tables.append(_build_source_table(runs, evaluations))
    return tables, _build_notes(runs, evaluations)


def is_prediction_directory(path: Path) -> bool:
    if isinstance(path, Url) or not path.is_dir():
        return False
    is_bundle = any((directory / WEIGHTS_FILE).is_file() for directory in (path / BUNDLE_DIRECTORY, path))
    return not is_bundle and bool(find_files(path, PREDICTION_SUFFIXES))


def _evaluate_runs(
    runs: Sequence[Path], records: Sequence[BundleRecord | None], data: Path, eval_config: EvalConfig
) -> list[Evaluation]:
    context = DistributedContext()
    # Predictions are opened first, so that an invalid directory is reported before any model runs.
    prediction_evaluators = {
        run: PredictionEvaluator(run, data, eval_config, context)
        for run, record in zip(runs, records, strict=True)
        if not record
    }
    evaluations = []
    for run in runs:
        evaluator = prediction_evaluators.get(run) or Evaluator(run, data, eval_config, context)
        samples = evaluator.run()
        evaluation = Evaluation(
            result=summarize_samples(evaluator, samples),
            scores=np.array([sample.scores[MODEL_METHOD] for sample in samples]),
            shape_indices=evaluator.dataset.view_shapes[evaluator.view_indices],
        )
        evaluations.append(evaluation)
    context.close()
    return evaluations


def _build_difference_table(runs: Sequence[Path], evaluations: Sequence[Evaluation]) -> Table:
    """Tabulate each run's differences from the first, paired by sample. Only scores at one resolution are paired."""
    reference = evaluations[0]
    rows = []
    for run, evaluation in zip(runs[1:], evaluations[1:], strict=True):
        resolution = evaluation.result["protocol"]["resolution"]
        if resolution == reference.result["protocol"]["resolution"]:
            differences = (evaluation.scores - reference.scores).T
            cells = [format_paired_difference(values[None], reference.shape_indices) for values in differences]
        else:
            cells = [f"scored at {resolution}^3"] * len(METRIC_LABELS)
        rows.append([str(run), *cells])
    return Table([f"minus {runs[0]}", *(f"{label} (95%)" for label in METRIC_LABELS.values())], rows)


def _build_source_table(runs: Sequence[Path], evaluations: Sequence[Evaluation]) -> Table:
    rows = [
        [str(run), *(f"{scores['iou']:.3f}" for scores in evaluation.result["sources"].values())]
        for run, evaluation in zip(runs, evaluations, strict=True)
    ]
    return Table(["IoU by source", *evaluations[0].result["sources"]], rows)


def _build_notes(runs: Sequence[Path], evaluations: Sequence[Evaluation]) -> list[str]:
    if not evaluations:
        return []
    # These notes are common to all runs, so they omit the first one's overlap with its bank.
    notes = build_split_notes(evaluations[0].result | {"in_bank": {}})
    for run, evaluation in zip(runs, evaluations, strict=True):
        if leak_notes := build_leak_notes(evaluation.result):
            notes.append(f"{run}: {' '.join(leak_notes)}")
    return notes


def _find_differing_keys(run_settings: Sequence[dict[str, str]]) -> list[str]:
    """Return the keys that have more than one value, in order of first appearance."""
    values_by_key: dict[str, set[str]] = {}
    for settings in run_settings:
        for key, value in settings.items():
            values_by_key.setdefault(key, set()).add(value)
    return [key for key, values in values_by_key.items() if len(values) > 1]


def _load_settings(run: Path, record: BundleRecord) -> dict[str, str]:
    """Return the known settings that affect the run's model, as text by dotted key."""
    provenance = record.provenance
    config = _load_run_config(run)
    nested_values = config.model_dump(mode="json") if config else provenance.model_dump(mode="json", include={"model"})
    settings = {key: value for key, value in flatten_config(nested_values).items() if affects_model(key)}
    settings |= {
        "train.seed": provenance.seed,
        "dataset": provenance.dataset[:8],
        "data.priors": provenance.prior_set,
        "parts": " ".join(provenance.parts.values()),
        "losses": " ".join(provenance.losses),
    }
    return {key: "null" if value in (None, "") else str(value) for key, value in settings.items()}


def _load_run_config(run: Path) -> Config | None:
    """Return the run's stored config, migrated to the current schema, or None if `run` has none."""
    if isinstance(run, Url):
        return None
    checkpoints = list_checkpoints(run)
    checkpoint_record = load_checkpoint(checkpoints[-1]).record if checkpoints else None
    return load_previous_config(run, checkpoint_record)
