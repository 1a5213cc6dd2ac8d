"""Copy the presets, launchers, dataset recipes and Slurm scripts into a directory. Existing files are kept."""

from collections.abc import Sequence

from cpg3d.cli.parsing import parse_options
from cpg3d.config.commands import InitOptions
from cpg3d.config.loading import TEMPLATE_DIRECTORY
from cpg3d.runtime.console import console
from cpg3d.runtime.files import write_atomic


def parse_arguments(argv: Sequence[str]) -> InitOptions:
    return parse_options(InitOptions, argv, "cpg3d init", __doc__)


def main(argv: Sequence[str]) -> None:
    options = parse_arguments(argv)
    for template in sorted(TEMPLATE_DIRECTORY.glob("*/*")):
        target = options.directory / template.relative_to(TEMPLATE_DIRECTORY)
        if target.exists():
            console.print(f"kept {target}")
        else:
            write_atomic(target, template.read_bytes())
            console.print(f"wrote {target}")
