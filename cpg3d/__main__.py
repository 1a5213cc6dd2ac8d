"""CPG3D: single-image voxel reconstruction guided by retrieved 3D shapes."""

import argparse
import importlib
import sys
from collections.abc import Sequence

from cpg3d import __version__
from cpg3d.errors import exit_on_error
from cpg3d.runtime.logging import print_warnings

COMMANDS = {
    "shard": "convert data to a dataset, add priors, or inspect one",
    "train": "train a model, or resume a run",
    "evaluate": "score a model on a dataset",
    "study": "run one of the paper's studies, or a sweep, over several seeds",
    "compare": "print several runs' scores and the settings that differ",
    "reconstruct": "reconstruct 3D shapes from images",
    "serve": "reconstruct in a web page, or over HTTP",
    "bank": "add meshes to a model's catalogue, remove or list them",
    "bench": "time training, loading and inference on this machine",
    "init": "copy the presets, launchers and Slurm scripts into a directory",
}


def main(argv: Sequence[str] | None = None) -> None:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(prog="cpg3d", description=__doc__)
    parser.add_argument("--version", action="version", version=f"cpg3d {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    # Only the chosen command's module is imported, and it parses its own options, so that `--help` is fast.
    command = parser.parse_args(argv[:1]).command
    with exit_on_error(), print_warnings():
        importlib.import_module(f"cpg3d.cli.{command}").main(argv[1:])


if __name__ == "__main__":
    main()
