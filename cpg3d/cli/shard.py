"""Convert data to a cpg3d dataset, add meshes or priors to one, or inspect one."""

import argparse
from collections.abc import Sequence

from cpg3d.api.datasets import run_conversion, run_prior_job
from cpg3d.cli.parsing import StoreOnceAction, add_subcommand, validate_options
from cpg3d.config.commands import CommandOptions, InfoOptions, PriorsOptions, VerifyOptions
from cpg3d.config.convert import (
    AddConfig,
    ConvertConfig,
    DatasetConfig,
    MultiSourceConfig,
)
from cpg3d.config.loading import load_recipe
from cpg3d.config.paths import parse_local_path
from cpg3d.config.schema import BaseConfig
from cpg3d.errors import UserError
from cpg3d.runtime.console import console
from cpg3d.runtime.progress import track_progress
from cpg3d.storage.manifest import find_damaged_files, read_manifest

PROGRAM_NAME = "python -m cpg3d.shard"

SOURCES = {
    "r2n2": "convert 3D-R2N2's ShapeNetRendering and ShapeNetVox32",
    "meshes": "convert a directory of mesh files, optionally with a subdirectory for each class",
    "voxels": "convert voxel grids that have no images, and render their views",
    "pix3d": "convert Pix3D, for evaluation",
    "ogn": "convert OGN's ShapeNet cars",
    "synthetic": "generate procedural furniture",
}

ADD_SUMMARY = "add a directory of mesh files to a dataset, without converting its other shapes again"

DATASET_SUBCOMMANDS: dict[str, tuple[type[CommandOptions], str]] = {
    "priors": (PriorsOptions, "add a prior set: train a retriever, or import your own rankings"),
    "info": (InfoOptions, "print a dataset's counts, and render some of its views, grids and priors"),
    "verify": (VerifyOptions, "check every file of a dataset against its checksum"),
}

RECIPE_ONLY_KEYS = {"retriever.folds", "retriever.seed"}
"""Settings without a command-line option."""


def build_shard_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=PROGRAM_NAME,
        description=__doc__,
        epilog=f"or, from a recipe: {PROGRAM_NAME} --config FILE [key=value ...]",
    )
    subparsers = parser.add_subparsers(dest="subcommand", required=True, metavar="COMMAND")
    for source, summary in SOURCES.items():
        unsupported_keys = ConvertConfig.model_fields.keys() - ConvertConfig.get_source_keys(source)
        excluded_keys = {"source", "weight", "retriever.without_classes", *RECIPE_ONLY_KEYS, *unsupported_keys}
        add_subcommand(subparsers, source, summary, ConvertConfig, excluded_keys)
    unsupported_keys = AddConfig.model_fields.keys() - AddConfig.get_source_keys("meshes")
    excluded_keys = {"source", "resolutions", "task", "overwrite", "retriever.without_classes", *unsupported_keys}
    add_subcommand(subparsers, "add", ADD_SUMMARY, AddConfig, excluded_keys | RECIPE_ONLY_KEYS)
    for name, (schema, summary) in DATASET_SUBCOMMANDS.items():
        add_subcommand(subparsers, name, summary, schema, RECIPE_ONLY_KEYS)
    return parser


def parse_recipe_arguments(argv: Sequence[str]) -> DatasetConfig | None:
    """Parse `--config FILE [--task I/N] [key=value ...]`. Return None if there is no `--config`."""
    parser = argparse.ArgumentParser(prog=PROGRAM_NAME, add_help=False, allow_abbrev=False)
    parser.add_argument("--config", action=StoreOnceAction)
    parser.add_argument("--task", action=StoreOnceAction)
    arguments, overrides = parser.parse_known_args(argv)
    if not arguments.config:
        return None
    if arguments.task:
        overrides.append(f"task={arguments.task}")
    return load_recipe(parse_local_path(arguments.config), overrides)


def parse_arguments(argv: Sequence[str]) -> BaseConfig:
    if recipe := parse_recipe_arguments(argv):
        return recipe
    values = vars(build_shard_parser().parse_args(argv))
    subcommand = values.pop("subcommand")
    if subcommand in SOURCES:
        return validate_options(ConvertConfig, values | {"source": subcommand})
    if subcommand == "add":
        return validate_options(AddConfig, values)
    schema, _ = DATASET_SUBCOMMANDS[subcommand]
    return validate_options(schema, values)


def main(argv: Sequence[str]) -> None:
    match options := parse_arguments(argv):
        case ConvertConfig() | MultiSourceConfig() | AddConfig():
            run_conversion(options)
        case PriorsOptions():
            run_prior_job(options)
        case InfoOptions():
            from cpg3d.convert.inspection import show_dataset_info

            show_dataset_info(options.data, options.sheet_path)
        case VerifyOptions():
            verify_dataset(options)


def verify_dataset(options: VerifyOptions) -> None:
    files = read_manifest(options.data).get_all_files()
    entries = track_progress(files.items(), len(files), "checking files")
    problems = list(find_damaged_files(options.data, entries, checksums=True))
    if problems:
        raise UserError("\n".join([f"{len(problems)} of {len(files)} files are damaged", *problems]))
    console.print(f"{options.data}: all {len(files)} files match their checksums")
