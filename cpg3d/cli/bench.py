"""Time training, loading and inference on this machine, against plain PyTorch. It needs no data and no download."""

import json
from collections.abc import Sequence

from cpg3d.cli.parsing import parse_options
from cpg3d.config.commands import BenchOptions
from cpg3d.config.loading import load_config
from cpg3d.runtime.files import write_atomic


def parse_arguments(argv: Sequence[str]) -> BenchOptions:
    return parse_options(BenchOptions, argv, "cpg3d bench", __doc__)


def main(argv: Sequence[str]) -> None:
    options = parse_arguments(argv)
    configs = {name: load_config(name) for name in options.presets}
    from cpg3d.bundle.format import find_bundle
    from cpg3d.performance.suite import run_suite
    from cpg3d.performance.timer import Timer

    bundle_directory = find_bundle(options.run) if options.run else None
    timer = Timer(options.seconds, max(1, options.repeats))
    result = run_suite(configs, list(options.only), bundle_directory, timer)
    if options.json_file:
        write_atomic(options.json_file, json.dumps(result, indent=1))
