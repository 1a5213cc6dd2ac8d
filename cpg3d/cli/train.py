"""Train CPG3D. Running the same command again resumes the run."""

from collections.abc import Sequence

import cpg3d
from cpg3d.cli.parsing import parse_options
from cpg3d.config.commands import TrainOptions
from cpg3d.config.loading import load_config, parse_overrides
from cpg3d.runtime.processes import import_and_freeze, tune_allocator


def parse_arguments(argv: Sequence[str]) -> TrainOptions:
    return parse_options(TrainOptions, argv, "cpg3d train", __doc__)


def main(argv: Sequence[str]) -> None:
    options = parse_arguments(argv)
    # An invalid config is reported before the slow imports.
    config = load_config(options.config, options.overrides)
    tune_allocator()
    import_and_freeze("cpg3d.training.trainer")
    if not options.dry_run:
        cpg3d.fit(options.config, parse_overrides(options.overrides))
        return
    from cpg3d.training.dry_run import print_run_estimate

    print_run_estimate(config)
