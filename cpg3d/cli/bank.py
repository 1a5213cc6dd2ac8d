"""Edit or list the bank: the catalogue of shapes that a model recognises and retrieves its priors from."""

import argparse
import json
from collections.abc import Sequence

from cpg3d.api.bank import add_to_bank, list_bank, remove_from_bank
from cpg3d.cli.parsing import add_subcommand, validate_options
from cpg3d.config.commands import STDOUT_PATH, BankAddOptions, BankListOptions, BankRemoveOptions, CommandOptions
from cpg3d.escaping import escape_line
from cpg3d.runtime.console import console
from cpg3d.runtime.files import write_atomic
from cpg3d.runtime.processes import tune_allocator

SUBCOMMANDS: dict[str, tuple[type[CommandOptions], str]] = {
    "add": (BankAddOptions, "add meshes to the bank, without training"),
    "remove": (BankRemoveOptions, "remove shapes from the bank"),
    "list": (BankListOptions, "print each shape's class and id"),
}


def parse_arguments(argv: Sequence[str]) -> CommandOptions:
    parser = argparse.ArgumentParser(prog="cpg3d bank", description=__doc__)
    subparsers = parser.add_subparsers(dest="subcommand", required=True, metavar="COMMAND")
    for name, (schema, summary) in SUBCOMMANDS.items():
        add_subcommand(subparsers, name, summary, schema)
    values = vars(parser.parse_args(argv))
    schema, _ = SUBCOMMANDS[values.pop("subcommand")]
    return validate_options(schema, values)


def main(argv: Sequence[str]) -> None:
    options = parse_arguments(argv)
    tune_allocator()
    match options:
        case BankAddOptions():
            edit = add_to_bank(**options.model_dump(exclude_unset=True))
            console.print(
                f"{options.run}: added {edit.added}, replaced {edit.replaced}, {edit.unchanged} unchanged; "
                f"the bank has {edit.bank_size} shapes"
            )
        case BankRemoveOptions():
            edit = remove_from_bank(options.run, options.names)
            console.print(f"{options.run}: removed {edit.removed}; the bank has {edit.bank_size} shapes")
        case BankListOptions():
            print_bank(options)


def print_bank(options: BankListOptions) -> None:
    records = list_bank(options.run)
    if not options.json_file:
        console.print("\n".join(escape_line(f"{record['class']}/{record['id']}") for record in records))
    elif options.json_file == STDOUT_PATH:
        print(json.dumps(records, indent=1))
    else:
        write_atomic(options.json_file, json.dumps(records, indent=1))
