"""Print the scores of several runs or directories of predictions, their paired differences, and differing settings."""

from collections.abc import Sequence

from cpg3d.cli.parsing import parse_options
from cpg3d.config.commands import CompareOptions
from cpg3d.config.schema import EvalConfig
from cpg3d.runtime.logging import get_logger

logger = get_logger(__name__)


def parse_arguments(argv: Sequence[str]) -> CompareOptions:
    return parse_options(CompareOptions, argv, "cpg3d compare", __doc__)


def main(argv: Sequence[str]) -> None:
    options = parse_arguments(argv)
    from cpg3d.experiments.comparison import compare_runs

    eval_config = EvalConfig(split=options.split, views=options.views, baselines=False)
    tables, notes = compare_runs(options.runs, options.data, eval_config)
    for table in tables:
        table.print_rows()
    for note in notes:
        logger.info("%s", note)
