"""Writing a result's files without replacing a user's files.

Outputs are named after the images, so they can collide with other files. Each preview therefore lists the checksums
of the files that were written with it, and only a file with a listed checksum is replaced. The preview also describes
its result, so that a later job can skip the object and still report it.
"""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image
from PIL.PngImagePlugin import PngInfo

from cpg3d.config.commands import ReconstructOptions
from cpg3d.config.schema import EXPORT_FORMATS
from cpg3d.errors import wrap_errors
from cpg3d.inference.export import encode_png
from cpg3d.inference.file_names import get_preview_path
from cpg3d.inference.result import Reconstruction
from cpg3d.runtime.files import hash_file, write_atomic
from cpg3d.runtime.ownership import check_replaceable, compute_checksum

CHECKSUMS_KEY = "cpg3d"
"""The key of the preview's PNG text chunk that holds the checksums, as a JSON list."""
DESCRIPTION_KEY = "cpg3d result"
"""The key of the text chunk that holds the ResultDescription, as a JSON object."""


class ResultDescription(NamedTuple):
    fingerprint: str | None
    """The fingerprint of the result's inputs, or None if the result must not be reused."""
    checksums: dict[str, str]
    """The checksum of each file that was made from those inputs, by format."""
    record: dict[str, Any]
    summary: str


class EncodedResult(NamedTuple):
    description: ResultDescription
    contents: dict[str, bytes]
    """By format."""
    preview: bytes


def get_output_path(stem: Path, file_format: str) -> Path:
    # `with_suffix` would replace the part of the name after its last dot.
    return Path(f"{stem}.{file_format}")


def read_preview_chunk(preview_path: Path, key: str) -> Any:
    with Image.open(preview_path, formats=["PNG"]) as image:
        return json.loads(image.info[key])


def read_checksums(preview_path: Path) -> list[str] | None:
    """Return None if `preview_path` is missing, or is not a preview that cpg3d wrote."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        return list(read_preview_chunk(preview_path, CHECKSUMS_KEY))
    return None


def check_result_paths(stem: Path, formats: Sequence[str]) -> None:
    """Raise a UserError if `save_result` would replace anything but an unmodified result."""
    preview_path = get_preview_path(stem)
    checksums = read_checksums(preview_path)
    paths = [get_output_path(stem, file_format) for file_format in formats]
    if checksums is None:
        paths.append(preview_path)
    check_replaceable(paths, checksums or [], "choose another --out, or pass --overwrite")


def find_current_checksums(stem: Path) -> set[str]:
    """Return the checksums in the existing preview that still match a file with this stem."""
    checksums = read_checksums(get_preview_path(stem))
    if not checksums:
        return set()
    paths = [get_output_path(stem, file_format) for file_format in EXPORT_FORMATS]
    return {hash_file(path) for path in paths if path.is_file()}.intersection(checksums)


def find_current_result(stem: Path, formats: Sequence[str], fingerprint: str) -> ResultDescription | None:
    """Return the existing result at `stem`, if it has `fingerprint` and an unmodified file in each of `formats`."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        description = ResultDescription(**read_preview_chunk(get_preview_path(stem), DESCRIPTION_KEY))
        if description.fingerprint == fingerprint and all(
            description.checksums[file_format] == hash_file(get_output_path(stem, file_format))
            for file_format in formats
        ):
            return description
    return None


def encode_result(
    result: Reconstruction, stem: Path, options: ReconstructOptions, fingerprint: str | None
) -> EncodedResult:
    """Return the contents of the preview and of a file in each format of `options`."""
    contents: dict[str, bytes] = {
        file_format: result.encode_file(file_format, options.size, height=options.height, max_faces=options.max_faces)
        for file_format in options.format
    }
    checksums = {file_format: compute_checksum(content) for file_format, content in contents.items()}
    description = ResultDescription(fingerprint, checksums, result.record(), result.format_summary())
    metadata = PngInfo()
    with wrap_errors(f"cannot read the earlier result {stem}"):
        metadata.add_text(CHECKSUMS_KEY, json.dumps(sorted(find_current_checksums(stem).union(checksums.values()))))
    metadata.add_text(DESCRIPTION_KEY, json.dumps(description._asdict()))
    return EncodedResult(description, contents, encode_png(result.render_preview(), pnginfo=metadata))


def save_result(result: EncodedResult, stem: Path, overwrite: bool) -> None:
    # In a long job, a user's file may have appeared since the paths were first checked.
    if not overwrite:
        check_result_paths(stem, list(result.contents))
    # The preview is written first and lists both old and new files, so that an interruption leaves none unlisted.
    write_atomic(get_preview_path(stem), result.preview)
    for file_format, content in result.contents.items():
        write_atomic(get_output_path(stem, file_format), content)
