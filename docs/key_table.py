"""Generate the table of keys in configuration.md from the schema: `make docs`."""

from pathlib import Path

import yaml
from pydantic_core import to_jsonable_python

from cpg3d.config.loading import iter_config_fields
from cpg3d.config.schema import Config

PAGE_PATH = Path(__file__).with_name("configuration.md")
TABLE_HEADER = "| key | default | meaning |\n|---|---|---|\n"
"""The table is the end of the page."""


def format_default(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.4g}"
    return yaml.safe_dump(to_jsonable_python(value), default_flow_style=True).splitlines()[0]


def render_page() -> str:
    introduction, _, _ = PAGE_PATH.read_text().partition(TABLE_HEADER)
    rows = [
        f"| `{key}` | {format_default(field.default)} | {field.description} |\n"
        for key, field in iter_config_fields(Config)
    ]
    return introduction + TABLE_HEADER + "".join(rows)


if __name__ == "__main__":
    PAGE_PATH.write_text(render_page())
