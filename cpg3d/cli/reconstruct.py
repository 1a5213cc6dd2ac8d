"""Reconstruct 3D shapes from images."""

import sys
from collections.abc import Sequence
from contextlib import closing

from cpg3d.cli.parsing import parse_options
from cpg3d.config.commands import ReconstructOptions
from cpg3d.escaping import escape_line
from cpg3d.runtime.console import console
from cpg3d.runtime.logging import emit_warning
from cpg3d.runtime.processes import import_and_freeze
from cpg3d.runtime.signals import exit_on_stop_signals


def parse_arguments(argv: Sequence[str]) -> ReconstructOptions:
    return parse_options(ReconstructOptions, argv, "cpg3d reconstruct", __doc__)


def main(argv: Sequence[str]) -> None:
    options = parse_arguments(argv)
    import_and_freeze("cpg3d.inference.file_job")
    from cpg3d.inference.file_job import ImageFailure, reconstruct_files

    with exit_on_stop_signals(), closing(reconstruct_files(options)) as outcomes:
        for outcome in outcomes:
            if isinstance(outcome, ImageFailure):
                print(escape_line(f"error: {outcome.image}: {outcome.cause}"), file=sys.stderr)
                continue
            file_names = " ".join(map(str, outcome.files))
            line = f"{outcome.label} -> {file_names}  {outcome.description.summary}".rstrip()
            console.print(escape_line(f"{line}  (up to date)" if outcome.is_skipped else line))
            for message in outcome.description.record["doubts"]:
                emit_warning(f"{outcome.label}: {message}")
