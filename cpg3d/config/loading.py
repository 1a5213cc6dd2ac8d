"""Loading and validation of configs. Dotted overrides take precedence over the YAML file, and that over defaults."""

import difflib
import reprlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails

from cpg3d.config.convert import ConvertConfig, DatasetConfig, MultiSourceConfig, SourceConfig
from cpg3d.config.paths import parse_local_path
from cpg3d.config.schema import Config
from cpg3d.errors import UserError, wrap_errors
from cpg3d.migrations import migrate_config

TEMPLATE_DIRECTORY = Path(__file__).parents[1] / "templates"
"""In a checkout it has a symlink for each file, because a source distribution omits a symlinked directory."""

RENAMED_KEY_MESSAGES = {
    "loss.lo": "loss.lo was renamed to loss.decoder",
    "loss.lr": "loss.lr was renamed to loss.refiner; the learning rate is optim.lr",
}
"""The errors for keys that earlier releases accepted."""


class StringScalarLoader(yaml.SafeLoader):
    """Leaves scalars as strings for the schema to convert. YAML would parse `03001627` as an octal number."""

    yaml_implicit_resolvers = {  # noqa: RUF012 - PyYAML defines this class attribute
        first_character: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first_character, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict:
        """Reject duplicate keys. PyYAML keeps only the last value, which would silently drop a whole section."""
        key_counts = Counter(key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode))
        for key, count in key_counts.items():
            if count > 1:
                raise yaml.YAMLError(f"duplicate key {key}")
        return super().construct_mapping(node, deep)

    def construct_document(self, node: yaml.Node) -> Any:
        """Construct depth first, so that a recursive anchor is an error."""
        return self.construct_object(node, deep=True)


def load_config(name: str, overrides: Sequence[str] | Mapping[str, Any] = ()) -> Config:
    """Load the preset or YAML file `name`. `overrides` are `key=value` strings, or a mapping with dotted keys."""
    values = read_yaml(find_config_file(name))
    if values.keys() == Config.model_fields.keys():
        # A file with every section may be a run's `config.yaml`, written by an earlier release.
        values = migrate_config(values)
    return validate_config(Config, apply_overrides(values, overrides), name)


def load_recipe(path: Path, overrides: Sequence[str] | Mapping[str, Any] = ()) -> DatasetConfig:
    """Load a dataset's recipe file. `overrides` are as in `load_config`."""
    values = apply_overrides(read_yaml(path), overrides)
    if "sources" not in values:
        return validate_config(ConvertConfig, values, str(path))
    if isinstance(values["sources"], dict):
        # Each source is validated separately, so that an error suggests the nearest key of a source.
        for name, source in values["sources"].items():
            if isinstance(source, dict):
                validate_config(SourceConfig, source, f"{path}: sources.{name}")
    return validate_config(MultiSourceConfig, values, str(path))


def find_config_file(name: str) -> Path:
    """Return the file of the preset `name`, or else `name` as a path."""
    presets = {path.stem: path for path in sorted(TEMPLATE_DIRECTORY.glob("configs/*.yaml"))}
    path = presets.get(name) or parse_local_path(name)
    if not path.is_file():
        raise UserError(f"{name}: no such file or preset; the presets are {', '.join(presets)}")
    return path


def read_yaml(path: Path) -> dict[str, Any]:
    with wrap_errors(path):
        values = parse_yaml(path.read_bytes(), path)
    if not isinstance(values, dict):
        raise UserError(f"{path}: expected a mapping of `key: value` lines")
    return values


def parse_yaml(text: str | bytes, origin: object) -> Any:
    """Parse `text` with scalars as strings. `origin` names it in an error."""
    try:
        return yaml.load(text, StringScalarLoader)
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        cause = " ".join(str(error).split())
        raise UserError(f"{origin}: not valid YAML: {cause}") from error


def parse_overrides(overrides: Sequence[str]) -> dict[str, Any]:
    """Parse `key=value` strings. A value stays a string unless it is `null` or a list."""
    values = {}
    for override in overrides:
        key, separator, text = override.partition("=")
        if not separator or not text:
            raise UserError(f"{override}: expected an override of the form key=value")
        is_yaml = text == "null" or text.startswith("[")
        values[key] = parse_yaml(text, override) if is_yaml else text
    return values


def apply_overrides(values: dict[str, Any], overrides: Sequence[str] | Mapping[str, Any]) -> dict[str, Any]:
    """Update the nested mapping `values` in place, and return it."""
    dotted_values = flatten_config(dict(overrides)) if isinstance(overrides, Mapping) else parse_overrides(overrides)
    for key, value in dotted_values.items():
        set_dotted_key(values, key, value)
    return values


def set_dotted_key(values: dict[str, Any], key: str, value: object) -> None:
    """Set `key` in the nested mapping `values`, creating the sections that are missing."""
    *sections, name = key.split(".")
    for section in sections:
        if not isinstance(values.get(section), dict):
            values[section] = {}
        values = values[section]
    values[name] = value


def flatten_config(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return the nested mapping `values` as one mapping with dotted keys."""
    flattened: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, dict):
            flattened |= flatten_config(value, f"{prefix}{key}.")
        else:
            flattened[f"{prefix}{key}"] = value
    return flattened


def iter_config_fields(schema: type[BaseModel], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Yield the dotted key and the field of each setting of `schema`, in order of declaration."""
    for name, field in schema.model_fields.items():
        if isinstance(field.default, BaseModel):
            yield from iter_config_fields(type(field.default), f"{prefix}{name}.")
        else:
            yield prefix + name, field


def iter_config_keys(schema: type[BaseModel]) -> Iterator[str]:
    return (key for key, _ in iter_config_fields(schema))


def validate_config[S: BaseModel](
    schema: type[S], values: dict[str, Any], origin: str, labels: Mapping[str, str] | None = None
) -> S:
    """Return `values` as a `schema`, or raise a UserError that names `origin` and each invalid key.

    `labels` maps dotted keys to the names that the error uses for them, such as command-line flags.
    """
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        messages = [format_validation_error(schema, details, labels or {}) for details in error.errors()]
        raise UserError(f"{origin}: " + "\n  ".join(messages)) from error


def format_validation_error(schema: type[BaseModel], details: ErrorDetails, labels: Mapping[str, str]) -> str:
    key = ".".join(map(str, details["loc"]))
    value = details["input"]
    if details["type"] == "extra_forbidden":
        return format_unknown_key(schema, key, value)

    message = details["msg"].removeprefix("Value error, ")
    # A UserError includes the value itself, or omits it because it may hold credentials.
    is_user_error = isinstance(details.get("ctx", {}).get("error"), UserError)
    if not is_user_error and not isinstance(value, dict):
        message += f", not {reprlib.repr(value)}"
    # The key of a tuple's item ends with the item's index.
    label = labels.get(key) or labels.get(key.rpartition(".")[0]) or key
    return f"{label}: {message}" if label else message


def format_unknown_key(schema: type[BaseModel], key: str, value: object) -> str:
    # For an unknown section, report the first setting in it.
    while isinstance(value, dict) and value:
        name, value = next(iter(value.items()))
        key += f".{name}"
    if key in RENAMED_KEY_MESSAGES:
        return RENAMED_KEY_MESSAGES[key]
    return f"unknown key {key}; the nearest is {find_nearest_key(schema, key)}"


def find_nearest_key(schema: type[BaseModel], unknown_key: str) -> str:
    """Compare the last components as well as the whole keys, since a valid name is often in the wrong section."""

    def compute_similarity(key: str) -> float:
        key_matcher = difflib.SequenceMatcher(None, key, unknown_key)
        name_matcher = difflib.SequenceMatcher(None, key.split(".")[-1], unknown_key.split(".")[-1])
        return key_matcher.ratio() + name_matcher.ratio()

    return max(iter_config_keys(schema), key=compute_similarity)
