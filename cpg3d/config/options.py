"""Field metadata for the config classes from which `cpg3d.cli.parsing` builds command-line options."""

from dataclasses import dataclass
from typing import Any

from pydantic.fields import FieldInfo


@dataclass(frozen=True)
class Option:
    """`Annotated` metadata for whatever cannot be derived from a field's name, type, default and docstring."""

    metavar: str | tuple[str, ...] | None = None
    flag: str | None = None
    """The option's spelling. Default: `--` and the field's name with hyphens."""
    is_positional: bool = False
    argparse_overrides: dict[str, Any] | None = None
    """Keyword arguments of `add_argument` that replace the derived ones."""


def get_option(field: FieldInfo) -> Option:
    """Return the field's Option, or the default one."""
    return next((item for item in field.metadata if isinstance(item, Option)), Option())
