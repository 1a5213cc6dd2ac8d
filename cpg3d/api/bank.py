"""Editing and listing a bundle's bank: `cpg3d bank`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from cpg3d.config.commands import BankAddOptions, BankRemoveOptions
from cpg3d.config.loading import validate_config
from cpg3d.config.paths import parse_model_path
from cpg3d.errors import UserError
from cpg3d.runtime.logging import emit_warning


class BankEdit(NamedTuple):
    """The number of shapes with each outcome."""

    bank_size: int
    """After the edit."""
    added: int = 0
    replaced: int = 0
    unchanged: int = 0
    removed: int = 0


def add_to_bank(run: str | Path, meshes: str | Path | Sequence[str | Path], **options: Any) -> BankEdit:
    """Add mesh files or directories to a run's bank. `options` are those of `cpg3d bank add`, such as `front="-z"`."""
    from cpg3d.convert.mesh_listing import list_meshes
    from cpg3d.formats.meshes import check_face_limit

    mesh_paths = [meshes] if isinstance(meshes, str | Path) else meshes
    config = validate_config(BankAddOptions, options | {"run": run, "meshes": mesh_paths}, "options")
    entries = list_meshes(config.meshes)
    if not entries:
        raise UserError("meshes is empty")
    # This precedes the import of torch, which takes longer and more memory than the check.
    for entry in entries:
        check_face_limit(entry.path)
    from cpg3d.bundle.catalogue import add_meshes, open_bank, resolve_rotations
    from cpg3d.bundle.format import find_local_bundle

    with open_bank(config.run) as (bundle, retriever):
        directory = find_local_bundle(config.run).absolute()
        sheet_path = directory.with_name(f"{directory.name}-axes.png")
        rotations = resolve_rotations(entries, bundle, retriever.bank, config, sheet_path)
        changes = add_meshes(retriever, bundle, entries, rotations, config.replace)
    if not retriever.matcher:
        emit_warning("this model has no matcher, so it uses these shapes as priors but never reports a match")
    return BankEdit(len(retriever.bank.items), changes.added, changes.replaced, changes.unchanged)


def remove_from_bank(run: str | Path, names: str | Sequence[str]) -> BankEdit:
    """Remove shapes from a run's bank. A name is CLASS/ID, an id, or CLASS/ for a whole class."""
    from cpg3d.bundle.catalogue import open_bank, remove_shapes

    values = {"run": run, "names": [names] if isinstance(names, str) else names}
    config = validate_config(BankRemoveOptions, values, "options")
    with open_bank(config.run) as (bundle, retriever):
        removed_count = remove_shapes(retriever, bundle, config.names)
    return BankEdit(len(retriever.bank.items), removed=removed_count)


def list_bank(run: str | Path) -> list[dict[str, Any]]:
    """Return the records of `cpg3d bank list --json`."""
    from cpg3d.bundle.format import RETRIEVER_FILE, find_bundle
    from cpg3d.retrieval.retriever import read_retriever

    _, _, bank = read_retriever(find_bundle(parse_model_path(run)) / RETRIEVER_FILE)
    return [
        {"id": item.id, "class": item.category} | item.model_dump(mode="json", exclude={"category"})
        for item in bank.items
    ]
