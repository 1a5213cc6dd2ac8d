"""`evaluate --save-predictions`: write each sample's predicted grid to its own `.npy` file."""

import io
from pathlib import Path

import numpy as np

from cpg3d.evaluation.baselines import MODEL_METHOD
from cpg3d.evaluation.evaluator import Sample, SplitEvaluator, decompress_grid
from cpg3d.evaluation.prediction_files import build_prediction_stems
from cpg3d.runtime.files import write_atomic
from cpg3d.runtime.ownership import check_replaceable, compute_checksum
from cpg3d.runtime.progress import track_progress

CHECKSUMS_FILE = ".cpg3d-predictions"
"""The SHA-256 of each prediction written to the directory, one a line. Only files listed there are replaced."""


class PredictionWriter:
    """Create it before the evaluation runs: it raises `UserError` if a prediction would overwrite a user's file."""

    def __init__(self, output_directory: Path, evaluator: SplitEvaluator) -> None:
        self.output_directory = output_directory
        self.checksums_path = output_directory / CHECKSUMS_FILE
        stems = build_prediction_stems(evaluator.dataset, evaluator.view_indices)
        self.paths = {view_index: output_directory / f"{view_stems[0]}.npy" for view_index, view_stems in stems.items()}
        self._check_existing_files()

    def write(self, samples: list[Sample]) -> None:
        self.output_directory.mkdir(parents=True, exist_ok=True)
        # Line buffering records each checksum before its file exists, so an interruption leaves no unlisted file.
        with self.checksums_path.open("a", buffering=1) as checksums_file:
            for sample in track_progress(samples, len(samples), "saving predictions"):
                buffer = io.BytesIO()
                np.save(buffer, decompress_grid(sample.predictions[MODEL_METHOD]))
                content = buffer.getvalue()
                checksums_file.write(f"{compute_checksum(content)}\n")
                write_atomic(self.paths[sample.view_index], content, durable=False)

    def _check_existing_files(self) -> None:
        checksums = set(self.checksums_path.read_text().split()) if self.checksums_path.exists() else set()
        check_replaceable(self.paths.values(), checksums, "choose another directory for --save-predictions")
