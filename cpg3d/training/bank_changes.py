"""Protects the changes by `cpg3d bank`, which exist only in a bundle's retriever, when that file is damaged."""

from pathlib import Path

from cpg3d.bundle.format import read_retriever_summary
from cpg3d.errors import UserError
from cpg3d.storage.reader import DatasetReader
from cpg3d.training.retriever_export import find_benchmark_items, verify_exported_retriever

MAX_LISTED_NAMES = 10


def check_bank_is_restorable(path: Path, reader: DatasetReader, prior_set: str) -> None:
    """Raise a UserError if the retriever at `path` must be rebuilt from the dataset, and that may lose changes."""
    source_path = reader.fetch_retriever(prior_set)
    changes = describe_bank_changes(path, source_path, reader)
    if changes is None:
        return
    problem = verify_exported_retriever(path, source_path)
    if problem is None:
        return
    # The damaged file may be the dataset's.
    reader.verify_files(reader.manifest.priors[prior_set].files)
    raise UserError(
        f"{problem}. Rebuilding it from the dataset would lose {changes}. Restore it from a backup; "
        "or move it out of the run, train again, and repeat your `cpg3d bank` commands"
    )


def describe_bank_changes(path: Path, source_path: Path, reader: DatasetReader) -> str | None:
    """Describe how the bank at `path` differs from an export of `source_path`. Return None if it does not."""
    try:
        _, items = read_retriever_summary(path)
        _, source_items = read_retriever_summary(source_path)
    except UserError:
        return "any changes by `cpg3d bank`"
    omitted_indices = find_benchmark_items(source_items, reader)
    digests = {item.name: item.digest for item in items}
    source_digests = {item.name: item.digest for index, item in enumerate(source_items) if index not in omitted_indices}
    names_by_change = {
        "added": sorted({name for name, _ in digests.items() - source_digests.items()}),
        "removed": sorted(source_digests.keys() - digests.keys()),
    }
    changes = [f"{change} {format_names(names)}" for change, names in names_by_change.items() if names]
    return f"the changes by `cpg3d bank` ({'; '.join(changes)})" if changes else None


def format_names(names: list[str]) -> str:
    text = ", ".join(names[:MAX_LISTED_NAMES])
    if len(names) > MAX_LISTED_NAMES:
        text += f" and {len(names) - MAX_LISTED_NAMES} more"
    return text
