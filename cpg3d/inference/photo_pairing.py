"""Pairing photos with the meshes that they show, by file name."""

from collections import defaultdict
from pathlib import Path

from cpg3d.convert.mesh_listing import MeshEntry, list_meshes
from cpg3d.convert.sources.mesh_layout import normalize_name
from cpg3d.errors import UserError
from cpg3d.inference.file_names import list_images

SamplesByMesh = dict[MeshEntry, list[list[Path]]]
"""The samples of each mesh. A sample is the list of photos that give one reconstruction."""


def pair_photos(photo_directory: Path, mesh_directory: Path, together: int | None) -> SamplesByMesh:
    """Assign each photo to the mesh whose ID or CLASS/ID equals the photo's relative stem or its directory.

    Each photo is one sample. With `together`, each mesh has one sample, of its first `together` photos.
    """
    for directory in (photo_directory, mesh_directory):
        if not directory.is_dir():
            raise UserError(f"{directory}: no such directory")
    meshes_by_name = defaultdict(list)
    for mesh in list_meshes([mesh_directory]):
        meshes_by_name[mesh.id].append(mesh)
        meshes_by_name[f"{mesh.category}/{mesh.id}"].append(mesh)

    photos_by_mesh = defaultdict(list)
    for photo, stem in list_images(photo_directory).items():
        photo_name = normalize_name(stem.as_posix())
        directory_name = normalize_name(stem.parent.as_posix())
        candidates = meshes_by_name[photo_name] or meshes_by_name[directory_name]
        if not candidates:
            raise UserError(f"{photo}: {mesh_directory} has no mesh with the name of this photo or of its directory")
        if len(candidates) > 1:
            raise UserError(
                f"{photo}: its name matches both {candidates[0].path} and {candidates[1].path}; "
                "move it into a directory named after its class"
            )
        photos_by_mesh[candidates[0]].append(photo)

    if not together:
        return {mesh: [[photo] for photo in photos] for mesh, photos in photos_by_mesh.items()}
    for mesh, photos in photos_by_mesh.items():
        if len(photos) < together:
            raise UserError(f"{mesh.path} has {len(photos)} photos, too few for --together {together}")
    return {mesh: [photos[:together]] for mesh, photos in photos_by_mesh.items()}
