"""Format an evaluation result as tables and notes, for the terminal, LaTeX, HTML and CSV.

`result` is always the JSON result that docs/evaluation.md describes.
"""

import csv
import io
from typing import Any

import numpy as np

from cpg3d.config.schema import PRIOR_RESOLUTION
from cpg3d.evaluation.baselines import MODEL_METHOD
from cpg3d.evaluation.evaluator import Sample, SplitEvaluator
from cpg3d.evaluation.metrics import Score, compute_bootstrap_interval
from cpg3d.evaluation.published import ORACLE_NOTE
from cpg3d.runtime.console import Table

METRIC_LABELS = {"iou": "IoU", "fscore": "F@1%", "chamfer": "Chamfer"}
"""In the order of the fields of `Score`."""
LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "[": "{[}",
        "]": "{]}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
    }
)
FORMULA_PREFIXES = ("=", "+", "-", "@")
"""A spreadsheet evaluates a cell that starts with one of these."""


def build_tables(result: dict[str, Any]) -> list[Table]:
    """Return the scores by class, by subset and by source, if `result` has any, followed by the scores by method."""
    tables = []
    if result["classes"]:
        tables.append(_build_group_table("class", result["classes"]))
    if result["subsets"]:
        tables.append(_build_group_table("subset", result["subsets"]))
    if len(result.get("sources", {})) > 1:
        tables.append(_build_group_table("source", result["sources"]))
    tables.append(_build_method_table(result))
    return tables


def _build_group_table(title: str, scores_by_group: dict[str, dict[str, Any]]) -> Table:
    rows = [
        [name, str(scores["samples"]), *(f"{scores[metric]:.3f}" for metric in Score._fields)]
        for name, scores in scores_by_group.items()
    ]
    return Table([title, "samples", *METRIC_LABELS.values()], rows)


def _build_method_table(result: dict[str, Any]) -> Table:
    method = result["predictions"]["name"] if "predictions" in result else MODEL_METHOD
    rows = []
    for name, scores in [(method, result), *result.get("baselines", {}).items()]:
        row = [name]
        for metric in ("iou", "fscore"):
            row += [
                f"{scores[metric]:.3f}",
                format_interval(scores, metric),
                f"{scores[f'{metric}_by_class_mean']:.3f}",
            ]
        rows.append([*row, f"{scores['chamfer']:.3f}", format_interval(scores, "chamfer")])
    if result.get("published"):
        for name, (iou, fscore) in result["published"]["figures"].items():
            rows.append([f"{name} (published)", f"{iou:.3f}", "", "", f"{fscore:.3f}", "", "", "", ""])
    return Table(["method", "IoU", "95%", "by class", "F@1%", "95%", "by class", "Chamfer", "95%"], rows)


def format_interval(scores: dict[str, Any], metric: str) -> str:
    low, high = scores[f"{metric}_interval"]
    return f"{low:.3f}-{high:.3f}"


def format_paired_difference(differences: np.ndarray, shape_ids: np.ndarray) -> str:
    """Return the mean of (runs, samples) `differences`, with its 95% interval."""
    low, high = compute_bootstrap_interval(differences, shape_ids)
    return f"{differences.mean():+.3f} ({low:+.3f} to {high:+.3f})"


def describe_samples(result: dict[str, Any], unit: str) -> str:
    """Return the sample count with its `unit`, such as "40 views" or "10 sets of 4 views"."""
    views_per_sample = result["protocol"].get("together")
    if views_per_sample:
        return f"{result['samples']} sets of {views_per_sample} {unit}"
    return f"{result['samples']} {unit}"


def build_split_notes(result: dict[str, Any]) -> list[str]:
    """Return sentences that identify the evaluated split, and report its rejected shapes and overlap with the bank."""
    protocol = result["protocol"]
    dataset = result["dataset"]
    notes = [
        f"{describe_samples(result, 'views')} of {result['shapes']} {protocol['split']} shapes "
        f"at {protocol['resolution']}^3, threshold {protocol['threshold']}. "
        f"Split: {dataset['split']} ({dataset['split_hash']})."
    ]
    if result["rejected_shapes"]:
        notes.append(f"This split is incomplete: {result['rejected_shapes']} of its entries could not be converted.")
    if voxel_sources := result.get("rendered_from_voxels"):
        qualifier = f" of {', '.join(voxel_sources)}" if len(result["sources"]) > 1 else ""
        notes.append(
            f"The views{qualifier} were rendered from voxel grids, "
            "so these scores are not comparable with published ones."
        )
    if result["in_bank"]:
        notes.append(
            f"{len(result['in_bank'])} of the shapes are in the bank, by id or as near-duplicates; "
            "those bank shapes were excluded from their priors."
        )
    return notes


def build_leak_notes(result: dict[str, Any]) -> list[str]:
    """Return sentences on the evaluated shapes that were trained on, and on the limits of that check."""
    leak_check = result["leak_check"]
    is_other_method = "predictions" in result
    notes = []
    if result["trained_on"]:
        location = "in the dataset's train split" if is_other_method else "among the model's training shapes"
        notes.append(f"{len(result['trained_on'])} of the shapes are {location}, by id or as near-duplicates.")
        if scores := result["not_trained_on"]:
            notes.append(
                f"Without them: IoU {scores['iou']:.3f} and F@1% {scores['fscore']:.3f}, "
                f"on {scores['samples']} samples."
            )
    if is_other_method:
        notes.append("What this method was trained on is unknown, so leaks are checked only against the train split.")
    elif not leak_check["is_complete"]:
        notes.append(
            "This bundle does not record every shape that it was trained on, so the leak check may miss some. "
            f"It covers {leak_check['shapes']} shapes."
        )
    return notes


def format_model_note(result: dict[str, Any]) -> str:
    """Return the sentences that identify the model and its bank, or another method's predictions."""
    if predictions := result.get("predictions"):
        note = f"Predictions: {predictions['name']}."
        if predictions["ignored_files"]:
            note += f" {predictions['ignored_files']} files belong to none of these samples, and were ignored."
        return note
    model = result["model"]
    note = f"Model: step {model['step']} ({model['sha256'][:16]})."
    if bank := result["bank"]:
        note += f" Bank: {bank['shapes']} shapes, {bank['added']} of them added ({bank['fingerprint']})."
    return note


def build_notes(result: dict[str, Any]) -> list[str]:
    """Return all notes that accompany the tables: the model, the split, and caveats for the scores."""
    notes = [format_model_note(result), *build_split_notes(result), *build_leak_notes(result)]
    if retriever := result.get("retriever"):
        notes.append(f"The priors were ranked by {retriever}, not by the built-in retriever.")
    if result["baselines"] and not result["bank"]:
        subject = "This model has no bank, so the" if result["model"] else "The"
        notes.append(f"{subject} baselines use the dataset's train split.")
    if result["baselines"] and result["protocol"]["resolution"] > PRIOR_RESOLUTION:
        notes.append(f"The baselines are {PRIOR_RESOLUTION}^3 grids, upsampled.")
    if published := result["published"]:
        notes.append(f"Published on {published['benchmark']}: {published['note']}")
        if result["baselines"]:
            notes.append(ORACLE_NOTE)
    return notes


def format_latex(tables: list[Table], notes: list[str]) -> str:
    """Return a `tabular` environment for each of `tables`, followed by `notes`."""
    lines = []
    for table in tables:
        column_alignments = "l" + "r" * (len(table.header) - 1)
        lines.append(rf"\begin{{tabular}}{{{column_alignments}}}")
        lines.append(_format_latex_row(table.header))
        lines.append(r"\hline")
        lines.extend(_format_latex_row(row) for row in table.rows)
        lines.append(r"\end{tabular}")
        lines.append("")
    lines.extend(note.translate(LATEX_ESCAPES) for note in notes)
    return "".join(f"{line}\n" for line in lines)


def _format_latex_row(cells: list[str]) -> str:
    return " & ".join(cell.translate(LATEX_ESCAPES) for cell in cells) + r" \\"


def format_samples_csv(evaluator: SplitEvaluator, samples: list[Sample]) -> str:
    """Return a CSV file with one row for each sample, and a column for each method and metric."""
    dataset = evaluator.dataset
    bank_ids = evaluator.bank_ids
    rejected_count = dataset.manifest.rejected.get(evaluator.eval_config.split, 0)
    score_columns = [
        metric if method == MODEL_METHOD else f"{method} {metric}"
        for method in samples[0].scores
        for metric in Score._fields
    ]
    buffer = io.StringIO()
    writer = csv.writer(buffer)
    writer.writerow(["class", "id", "view", *score_columns, "subsets", "priors", "split_rejects", "source"])
    for sample in samples:
        shape_index = dataset.view_shapes[sample.view_index]
        row = [
            _escape_formula(dataset.get_category(shape_index)),
            _escape_formula(dataset.ids[shape_index]),
            sample.view_index - dataset.first_views[shape_index],
            *(f"{value:.6f}" for score in sample.scores.values() for value in score),
            _escape_formula("; ".join(dataset.tags[sample.view_index])),
            _escape_formula("; ".join(bank_ids[index] for index in sample.prior_indices)),
            rejected_count,
            _escape_formula(dataset.sources[dataset.shape_sources[shape_index]].name),
        ]
        writer.writerow(row)
    return buffer.getvalue()


def _escape_formula(cell: str) -> str:
    return f"'{cell}" if cell.lstrip().startswith(FORMULA_PREFIXES) else cell
