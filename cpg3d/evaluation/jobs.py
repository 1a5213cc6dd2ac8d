"""The jobs of `cpg3d evaluate`, on a dataset and on photos, with the files that they write."""

import json
from pathlib import Path
from typing import Any

from cpg3d.bundle.catalogue import get_mesh_rotation
from cpg3d.bundle.format import find_local_bundle
from cpg3d.bundle.model_card import write_card
from cpg3d.bundle.training_shapes import load_training_shapes
from cpg3d.config.commands import EvaluateOptions
from cpg3d.config.convert import AxisOptions
from cpg3d.config.loading import validate_config
from cpg3d.convert.mesh_listing import list_meshes
from cpg3d.evaluation.evaluator import Evaluator, SplitEvaluator
from cpg3d.evaluation.matching import build_matching_tables, score_matching
from cpg3d.evaluation.photos import format_photo_notes, score_photos, summarize_photos
from cpg3d.evaluation.prediction_evaluator import PredictionEvaluator
from cpg3d.evaluation.predictions import PredictionWriter
from cpg3d.evaluation.reporting.tables import build_notes, build_tables, format_latex, format_samples_csv
from cpg3d.evaluation.summary import summarize_samples
from cpg3d.inference.photo_pairing import pair_photos
from cpg3d.inference.reconstructor import Reconstructor
from cpg3d.runtime.console import Table
from cpg3d.runtime.distributed import DistributedContext
from cpg3d.runtime.files import write_atomic
from cpg3d.runtime.logging import get_logger

logger = get_logger(__name__)


def run_dataset_evaluation(options: EvaluateOptions) -> None:
    """Score the run or the predictions on `options.data`. Every rank must call it; rank 0 writes the results."""
    assert options.data
    context = DistributedContext()
    # The output locations are checked before the evaluation, which can be long.
    card_directory = find_local_bundle(options.run) if options.run and options.card else None
    evaluator: SplitEvaluator
    if options.run:
        evaluator = Evaluator(options.run, options.data, options.eval_config, context)
    else:
        assert options.predictions
        axis_options = validate_config(AxisOptions, {"up": options.up, "front": options.front}, "options")
        evaluator = PredictionEvaluator(options.predictions, options.data, options.eval_config, context, axis_options)
    prediction_writer = None
    if prediction_directory := options.save_predictions:
        prediction_writer = context.run_on_main(lambda: PredictionWriter(prediction_directory, evaluator))

    samples = evaluator.run()
    context.close()
    if not context.is_main_process:
        return

    result = summarize_samples(evaluator, samples)
    tables = build_tables(result)
    notes = build_notes(result)
    report_result(result, tables, notes, options.json_file)
    if options.csv:
        write_atomic(options.csv, format_samples_csv(evaluator, samples))
    if options.latex:
        write_atomic(options.latex, format_latex(tables, notes))
    if prediction_writer:
        prediction_writer.write(samples)
    if card_directory and isinstance(evaluator, Evaluator):
        write_card(card_directory, evaluator.predictor.record, result)
    if options.report:
        # This module imports matplotlib, which is slow to import.
        from cpg3d.evaluation.reporting.html import render_report

        write_atomic(options.report, render_report(evaluator, samples, result))
        logger.info("report: %s", options.report)


def run_photo_evaluation(options: EvaluateOptions) -> None:
    """Score `options.run` on `options.photos` against `options.meshes`, and print and write the results."""
    assert options.run and options.photos and options.meshes
    pairs = pair_photos(options.photos, options.meshes, options.together)
    model = Reconstructor(options.run)
    rotation = get_mesh_rotation(model.predictor.record, options.up, options.front)
    if options.matching:
        result = score_matching(model, pairs, list_meshes([options.meshes]), rotation)
    else:
        training_shapes = load_training_shapes(model.predictor.bundle_directory, model.predictor.record)
        rows = list(score_photos(model, pairs, rotation, training_shapes, options.shape))
        result = summarize_photos(model, rows, training_shapes)
        result["protocol"]["shape"] = options.shape
    result["protocol"]["together"] = options.together
    tables = build_matching_tables(result) if options.matching else build_tables(result)
    report_result(result, tables, format_photo_notes(result), options.json_file)


def report_result(result: dict[str, Any], tables: list[Table], notes: list[str], json_file: Path | None) -> None:
    """Print the scores first, so that they are not lost if a file cannot be written."""
    for table in tables:
        table.print_rows()
    logger.info("\n".join(notes))
    if json_file:
        write_atomic(json_file, json.dumps(result, indent=1))
