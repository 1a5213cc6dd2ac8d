"""Determine the train, val and test splits, from a split file or from a hash."""

import csv
import difflib
import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import (
    AfterValidator,
    AliasChoices,
    BaseModel,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationError,
    model_validator,
)

from cpg3d.errors import UserError, wrap_errors
from cpg3d.storage.manifest import SPLITS
from cpg3d.storage.shapenet import SYNSETS

SPLIT_ALIASES = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}
CSV_COLUMNS = ("synsetId", "modelId", "split")
CSV_DELIMITERS = ",;\t"
SYNSET_ID_LENGTH = 8


def check_relative_name(name: str) -> str:
    """Return `name`, or raise `ValueError` if it is absolute or has an empty or `..` component."""
    if any(component in ("", "..") for component in name.split("/")):
        raise ValueError(f"{name!r} is not a relative path inside the input directory")
    return name


RelativeName = Annotated[str, AfterValidator(check_relative_name)]


class Taxonomy(BaseModel):
    """One class in a split file like Pix2Vox's `ShapeNet.json`, with the shape ids of each split."""

    model_config = ConfigDict(str_strip_whitespace=True, coerce_numbers_to_str=True)
    taxonomy_id: RelativeName
    taxonomy_name: str = ""
    train: list[RelativeName] = []
    val: list[RelativeName] = Field([], validation_alias=AliasChoices("val", "validation"))
    test: list[RelativeName] = []

    @model_validator(mode="before")
    @classmethod
    def reject_misspelled_splits(cls, values: Any) -> Any:
        """Reject a list whose key resembles an absent split. Ignoring it like other unknown keys would drop shapes."""
        if not isinstance(values, dict):
            return values
        present_splits = {SPLIT_ALIASES[key] for key in values.keys() & {*SPLITS, "validation"}}
        absent_aliases = [alias for alias, split in SPLIT_ALIASES.items() if split not in present_splits]
        for key, value in values.items():
            if not isinstance(value, list):
                continue
            if matches := difflib.get_close_matches(key.lower(), absent_aliases, n=1, cutoff=0.75):
                raise ValueError(f"unknown key {key}; expected {SPLIT_ALIASES[matches[0]]}")
        return values


class SplitEntry(NamedTuple):
    class_directory: str
    category: str
    id: str
    split: str | None


def compute_seeded_hash(seed: int, text: str) -> int:
    """Return an unsigned 64-bit hash that is the same in every process and on every platform."""
    digest = hashlib.sha256(f"{seed}/{text}".encode(errors="surrogateescape")).digest()
    return int.from_bytes(digest[:8])


def get_split_for_hash(hash_value: int, held_out: float) -> str:
    """Map a result of `compute_seeded_hash` to a split. Val and test divide the fraction `held_out` as 1 to 2.

    A shape's split then does not change when other shapes are added.
    """
    quantile = hash_value / 2**64
    if quantile < 1 - held_out:
        return "train"
    if quantile < 1 - held_out * 2 / 3:
        return "val"
    return "test"


def read_json_list[M: BaseModel](path: Path, model: type[M]) -> list[M]:
    """Read a JSON list of `model` records. Raise `UserError` with the location of the first invalid value."""
    with wrap_errors(path, ValueError):
        try:
            return TypeAdapter(list[model]).validate_python(json.loads(path.read_bytes()))  # type: ignore[valid-type]
        except ValidationError as error:
            first_error = error.errors()[0]
            location = ".".join(map(str, first_error["loc"])) or "the top level"
            message = first_error["msg"].removeprefix("Value error, ")
            raise ValueError(f"at {location}: {message}") from error


def read_split_file(path: Path) -> list[SplitEntry]:
    """Read a CSV or JSON split file. A repeated shape is returned once, and must have the same split each time."""
    entries = _iter_csv_entries(path) if path.suffix.lower() == ".csv" else _iter_json_entries(path)
    unique_entries: dict[tuple[str, str], SplitEntry] = {}
    for entry in entries:
        first_entry = unique_entries.setdefault((entry.class_directory, entry.id), entry)
        if first_entry.split != entry.split:
            raise UserError(
                f"{path}: {entry.class_directory}/{entry.id} is in both {first_entry.split} and {entry.split}"
            )
    return list(unique_entries.values())


def _iter_json_entries(path: Path) -> Iterator[SplitEntry]:
    for taxonomy in read_json_list(path, Taxonomy):
        category = taxonomy.taxonomy_name or taxonomy.taxonomy_id
        for split in SPLITS:
            for shape_id in getattr(taxonomy, split):
                yield SplitEntry(class_directory=taxonomy.taxonomy_id, category=category, id=shape_id, split=split)


def _iter_csv_entries(path: Path) -> Iterator[SplitEntry]:
    """Parse ShapeNet's `all.csv`. A spreadsheet may have changed its delimiter and added a byte order mark."""
    with wrap_errors(path, ValueError, csv.Error):
        lines = path.read_text("utf-8-sig").splitlines() or [""]
        delimiter = max(CSV_DELIMITERS, key=lines[0].count)
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        header = [column.strip().lower() for column in next(reader)]
        if any(header.count(column.lower()) != 1 for column in CSV_COLUMNS):
            raise ValueError(f"the first line must name each of the columns {', '.join(CSV_COLUMNS)} once")
        for row in reader:
            cells = [cell.strip() for cell in row]
            if not any(cells):
                continue
            cells_by_column = dict(zip(header, cells, strict=False))
            synset, shape_id, split = (cells_by_column.get(column.lower(), "") for column in CSV_COLUMNS)
            with wrap_errors(f"{path}: line {reader.line_num}", ValueError):
                entry = _parse_csv_row(synset, shape_id, split)
            yield entry


def _parse_csv_row(synset: str, shape_id: str, split: str) -> SplitEntry:
    if split.lower() not in SPLIT_ALIASES:
        raise ValueError(f"the split is {split!r}; expected train, val or test")
    # A spreadsheet drops the leading zero of a synset id.
    if len(synset) == SYNSET_ID_LENGTH - 1 and synset.isdecimal():
        synset = synset.zfill(SYNSET_ID_LENGTH)
    return SplitEntry(
        class_directory=check_relative_name(synset),
        category=SYNSETS.get(synset, synset),
        id=check_relative_name(shape_id),
        split=SPLIT_ALIASES[split.lower()],
    )
