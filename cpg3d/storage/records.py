"""Versioned records: JSON files, and safetensors files that carry a record and a checksum.

torch is imported inside functions, since reading a dataset's manifest does not need it.
"""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from pydantic import BaseModel
from safetensors import SafetensorError, safe_open

from cpg3d.errors import UserError, wrap_errors
from cpg3d.migrations import FileFormat
from cpg3d.runtime.files import atomic_path

if TYPE_CHECKING:
    from torch import Tensor

METADATA_KEY = "cpg3d"
"""The only metadata key of a safetensors file. Several keys would be written in a nondeterministic order."""
FINITE_CHECK_CHUNK_SIZE = 2**22
"""Elements that are checked at a time, since a bank's tensors can be gigabytes."""


class FormatVersionError(UserError):
    """The file is intact, but this version of cpg3d cannot read its format version."""


class RecordHeader(BaseModel):
    """The field that every version of every record has."""

    format_version: int


class Record(BaseModel):
    """The JSON content of a file. A subclass sets `FILE_FORMAT`."""

    FILE_FORMAT: ClassVar[FileFormat]
    format_version: int = 0
    """Defaults to `FILE_FORMAT.version`."""

    def model_post_init(self, context: Any) -> None:
        if not self.format_version:
            self.format_version = self.FILE_FORMAT.version


def check_format_version(file_format: FileFormat, text: str | bytes, path: Path) -> int:
    """Return the version of the record `text`. Raise FormatVersionError if it cannot be read."""
    version = RecordHeader.model_validate_json(text).format_version
    if version > file_format.version:
        raise FormatVersionError(f"{path}: format version {version} needs a newer cpg3d")
    if version != file_format.version and version not in file_format.older_versions:
        raise FormatVersionError(f"{path}: format version {version} is not supported")
    return version


def parse_record[R: Record](record_type: type[R], text: str | bytes, path: Path) -> R:
    """Return the record of a JSON file, with the `format_version` that it is stored in."""
    with wrap_errors(f"{path} is damaged", ValueError):
        check_format_version(record_type.FILE_FORMAT, text, path)
        return record_type.model_validate_json(text)


def compute_checksum(record_text: str, tensors: Mapping[str, "Tensor"]) -> str:
    """Return the SHA-256 of `record_text`, and of each tensor's name, dtype, shape and bytes."""
    import torch

    digest = hashlib.sha256(record_text.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.cpu().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def filter_by_prefix(prefix: str, tensors: Mapping[str, "Tensor"]) -> dict[str, "Tensor"]:
    """Return the tensors whose names start with `prefix`, with the prefix removed."""
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def is_same_state(first: Mapping[str, "Tensor"], second: Mapping[str, "Tensor"]) -> bool:
    """Return whether two state dicts have the same keys and exactly equal tensors."""
    return first.keys() == second.keys() and all(tensor.equal(second[name]) for name, tensor in first.items())


def is_finite(tensor: "Tensor") -> bool:
    if not tensor.is_floating_point():
        return True
    return all(chunk.isfinite().all() for chunk in tensor.reshape(-1).split(FINITE_CHECK_CHUNK_SIZE))


def save_tensors(path: Path, record: Record, tensors: Mapping[str, "Tensor"]) -> None:
    """Write a safetensors file atomically. Raise UserError, and write nothing, if a tensor is not finite."""
    from safetensors.torch import save_file

    cpu_tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    for name, tensor in cpu_tensors.items():
        if not is_finite(tensor):
            raise UserError(f"{path} was not written: {name} is not finite")
    record_text = record.model_dump_json()
    metadata = {"record": record_text, "sha256": compute_checksum(record_text, cpu_tensors)}
    with atomic_path(path) as scratch_path, wrap_errors(f"cannot write {path}", SafetensorError):
        # safetensors ignores the umask, so restore the mode that a new file gets.
        scratch_path.touch()
        default_mode = scratch_path.stat().st_mode
        save_file(cpu_tensors, scratch_path, {METADATA_KEY: json.dumps(metadata)})
        scratch_path.chmod(default_mode)


def read_stored_checksum(path: Path) -> str:
    """Return the checksum in a safetensors file's header. `load_tensors` verifies it."""
    with (
        wrap_errors(f"{path} is damaged", SafetensorError, ValueError, KeyError, TypeError),
        safe_open(path, "np") as file,
    ):
        return json.loads(file.metadata()[METADATA_KEY])["sha256"]


def load_tensors[R: Record](path: Path, record_type: type[R]) -> tuple[R, dict[str, "Tensor"]]:
    """Return the verified record and tensors of a safetensors file, migrated to the current format version."""
    if not path.is_file():
        raise UserError(f"{path}: no such file")
    with wrap_errors(f"{path} is damaged", SafetensorError, ValueError, KeyError, TypeError):
        with safe_open(path, "pt") as file:
            metadata = json.loads(file.metadata()[METADATA_KEY])
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 - not a dict
        record_text = metadata["record"]
        if compute_checksum(record_text, tensors) != metadata["sha256"]:
            raise ValueError("its checksum does not match")

        file_format = record_type.FILE_FORMAT
        version = check_format_version(file_format, record_text, path)
        values = json.loads(record_text)
        if version < file_format.version and file_format.migrate:
            values, tensors = file_format.migrate(values, tensors)
        return record_type.model_validate(values | {"format_version": file_format.version}), tensors
