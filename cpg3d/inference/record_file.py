"""The file of `reconstruct --json`: a JSON list that grows by one record at a time."""

import json
import os
import shutil
import tempfile
import textwrap
from pathlib import Path
from typing import Any, BinaryIO

from cpg3d.errors import wrap_errors
from cpg3d.runtime.files import is_stream, write_atomic

LIST_END = b"\n]\n"
EMPTY_LIST = b"[" + LIST_END


class RecordFile:
    """The file is valid JSON after each record. An existing one is replaced only by the first record, or by `open`.

    A pipe or a device, such as /dev/stdout, cannot seek. It gets the whole list from `close`.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.is_stream = is_stream(path)
        self.file: BinaryIO | None = None
        self.record_count = 0

    def open(self) -> BinaryIO:
        """Start the list, unless it has been started."""
        if self.file is None:
            with wrap_errors(f"cannot write {self.path}"):
                if self.is_stream:
                    self.file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 - `close` closes it
                    self.file.write(EMPTY_LIST)
                else:
                    write_atomic(self.path, EMPTY_LIST)
                    self.file = self.path.open("r+b", buffering=0)
        return self.file

    def append_record(self, record: dict[str, Any]) -> None:
        separator = ",\n" if self.record_count else "\n"
        content = separator + textwrap.indent(json.dumps(record, indent=1), " ")
        with wrap_errors(f"cannot write {self.path}"):
            insert_before_list_end(self.open(), content.encode())
        self.record_count += 1

    def close(self) -> None:
        if self.file is None:
            return
        with wrap_errors(f"cannot write {self.path}"), self.file:
            if self.is_stream:
                self.file.seek(0)
                with self.path.open("wb") as stream:
                    shutil.copyfileobj(self.file, stream)
            else:
                os.fsync(self.file.fileno())


def insert_before_list_end(file: BinaryIO, content: bytes) -> None:
    """Insert `content` in the unbuffered `file`. If the disk is full, restore the previous list and raise OSError."""
    offset = file.seek(-len(LIST_END), os.SEEK_END)
    remaining = content + LIST_END
    try:
        while remaining:
            remaining = remaining[file.write(remaining) :]
    except OSError:
        file.seek(offset)
        file.write(LIST_END)
        file.truncate()
        raise
