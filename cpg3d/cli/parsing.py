"""Command-line parsers that are built from config classes."""

import argparse
from collections.abc import Collection, Sequence
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from cpg3d.config.loading import apply_overrides, iter_config_fields, validate_config
from cpg3d.config.options import get_option


class StoreOnceAction(argparse.Action):
    """Store an option's value, and reject a second occurrence, which argparse would let replace the first."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: Any,
        option_string: str | None = None,
    ) -> None:
        if getattr(namespace, self.dest, None) is not None:
            raise argparse.ArgumentError(self, "may be given only once")
        setattr(namespace, self.dest, values)


def parse_options[S: BaseModel](schema: type[S], argv: Sequence[str], prog: str, description: str | None) -> S:
    """Parse `argv` into a `schema`. Options and positional arguments may be in any order."""
    parser = build_parser(schema, prog, description)
    return validate_options(schema, vars(parser.parse_intermixed_args(argv)))


def build_parser(schema: type[BaseModel], prog: str, description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=prog, description=description)
    add_options(parser, schema)
    return parser


def validate_options[S: BaseModel](schema: type[S], values: dict[str, Any]) -> S:
    """Convert a parser's `values`, which are strings under dotted keys, into a `schema`."""
    labels = {key: get_option_label(key, field) for key, field in iter_config_fields(schema)}
    return validate_config(schema, apply_overrides({}, values), "options", labels)


def add_options(parser: argparse.ArgumentParser, schema: type[BaseModel], excluded_keys: Collection[str] = ()) -> None:
    """Add an argument for each field of `schema` and of its nested configs, with the dotted key as its `dest`.

    Arguments that are not given are absent from the namespace. The schema applies defaults and converts values.
    """
    for key, field in iter_config_fields(schema):
        if key in excluded_keys:
            continue
        option = get_option(field)
        arguments: dict[str, Any] = {"default": argparse.SUPPRESS, "help": format_help(field)}
        arguments |= derive_value_arguments(field)
        arguments |= option.argparse_overrides or {}
        if option.is_positional:
            parser.add_argument(key, **arguments)
        else:
            parser.add_argument(get_option_label(key, field), dest=key, required=field.is_required(), **arguments)


def get_option_label(key: str, field: FieldInfo) -> str:
    """Return the flag of an option, or the metavar of a positional argument."""
    option = get_option(field)
    if option.is_positional:
        return str(option.metavar)
    name = key.split(".")[-1]
    return option.flag or "--" + name.replace("_", "-")


def derive_value_arguments(field: FieldInfo) -> dict[str, Any]:
    """Return the `action`, `nargs`, `choices` and `metavar` that follow from the field's type."""
    option = get_option(field)
    value_type = strip_annotation(field.annotation)
    if value_type is bool:
        return {"action": "store_true" if field.default is False else argparse.BooleanOptionalAction}

    may_be_omitted = option.is_positional and not field.is_required()
    arguments: dict[str, Any] = {"metavar": option.metavar}
    if get_origin(value_type) is tuple:
        item_types = get_args(value_type)
        value_type = strip_annotation(item_types[0])
        if Ellipsis in item_types:
            arguments["nargs"] = "*" if may_be_omitted else "+"
        else:
            arguments["nargs"] = len(item_types)
    elif may_be_omitted:
        arguments["nargs"] = "?"
    if not option.is_positional:
        arguments["action"] = "extend" if arguments.get("nargs") == "+" else StoreOnceAction
    if get_origin(value_type) is Literal:
        arguments["choices"] = get_args(value_type)
    return arguments


def strip_annotation(annotation: Any) -> Any:
    """Return `annotation` without `Annotated` metadata and `| None`. Of a union, return the first member."""
    if get_origin(annotation) in (Annotated, Union, UnionType):
        members = [member for member in get_args(annotation) if member is not NoneType]
        return strip_annotation(members[0])
    return annotation


def format_help(field: FieldInfo) -> str:
    """Return the field's docstring, followed by its default unless the docstring describes that."""
    text = field.description or ""
    default = None if field.is_required() else field.default
    if default and "Default:" not in text:
        values = default if isinstance(default, tuple) else (default,)
        text += f" Default: {' '.join(map(str, values))}."
    # argparse applies %-formatting to help.
    return text.replace("%", "%%")


def add_subcommand(
    subparsers: Any, name: str, summary: str, schema: type[BaseModel], excluded_keys: Collection[str] = ()
) -> None:
    """Add the subcommand `name`, with the options of `schema`, to the result of `add_subparsers`."""
    add_options(subparsers.add_parser(name, help=summary, description=summary), schema, excluded_keys)
