"""Reading all formats except glTF with Assimp.

Assimp reads a sanitized copy in a temporary directory, so that relative references reach no other file. It runs in a
child process, since a corrupt file can crash it.
"""

import io
import multiprocessing
import os
import re
import resource
import signal
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import assimp_py
import numpy as np

from cpg3d.formats.input_errors import InvalidFileError, wrap_parser_errors
from cpg3d.formats.meshes.files import DEFAULT_COLOUR, MeshFiles, Part, check_vertex_indices, read_limited_bytes
from cpg3d.formats.meshes.sanitizing import (
    MATERIAL_LIBRARY_NAME,
    check_3mf,
    convert_off_to_obj,
    decode_text,
    sanitize_obj,
    sanitize_ply,
    sanitize_stl,
)
from cpg3d.geometry.mesh import Mesh
from cpg3d.runtime.lifetime import exit_with_parent

MAX_CPU_SECONDS = 600
"""The CPU time limit for importing one file."""
MAX_ORIGIN_DISTANCE = 2e4
"""In multiples of the mesh's extent. Beyond it, Assimp's float32 rounding is a significant fraction of a voxel."""
POSTPROCESSING_STEPS = (
    assimp_py.Process_Triangulate | assimp_py.Process_SortByPType | assimp_py.Process_ValidateDataStructure
)


class ImportedMesh(NamedTuple):
    """One of Assimp's meshes, in a form that the child process can pickle."""

    vertices: np.ndarray
    """(V, 3)."""
    faces: np.ndarray
    """(F, 3)."""
    vertex_colours: np.ndarray | None
    """(V, 4) RGBA."""
    uv: np.ndarray | None
    """(V, 2) or (V, 3)."""
    material: dict[str, Any]
    transforms: np.ndarray
    """(n, 4, 4), one for each instance."""


def read_parts(files: MeshFiles) -> list[Part]:
    """Return the visible parts of the file at `files.path`."""
    suffix = files.path.suffix.lower()
    content = read_limited_bytes(files.path)
    if not content:
        raise InvalidFileError("the file is empty")
    with TemporaryDirectory() as directory:
        copy_path, content = _write_sanitized_copy(content, files, Path(directory))
        meshes = _import_in_subprocess(copy_path, files.path)
    if suffix in (".ply", ".stl"):
        _check_origin_distance(meshes)
    meshes = _drop_transparent_meshes(meshes)
    if suffix == ".ply" and (mesh := _apply_ply_face_attributes(content, meshes, files)):
        return [Part(mesh, np.eye(4)[None])]
    return [Part(_apply_material(imported, files), imported.transforms) for imported in meshes]


def _write_sanitized_copy(content: bytes, files: MeshFiles, directory: Path) -> tuple[Path, bytes]:
    """Write the file that Assimp will read to `directory`. Return its path and its content."""
    suffix = files.path.suffix.lower()
    if suffix in (".obj", ".off"):
        text = convert_off_to_obj(content) if suffix == ".off" else decode_text(content)
        text, materials = sanitize_obj(text, files)
        (directory / MATERIAL_LIBRARY_NAME).write_text(materials, "utf-8")
        content = text.encode()
        suffix = ".obj"
    elif suffix == ".stl":
        content = sanitize_stl(content)
    elif suffix == ".ply":
        content = sanitize_ply(content)
    elif suffix == ".3mf":
        check_3mf(content)
    copy_path = directory / f"mesh{suffix}"
    copy_path.write_bytes(content)
    return copy_path, content


def _import_in_subprocess(copy_path: Path, original_path: Path) -> list[ImportedMesh]:
    """Import `copy_path` in a forked process. Error messages name `original_path`."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork"), initializer=exit_with_parent) as pool:
        # The pool does not expose its process, whose exit code distinguishes a crash from the OOM killer.
        worker_pid = pool.submit(os.getpid).result()
        (worker,) = (child for child in multiprocessing.active_children() if child.pid == worker_pid)
        with suppress(BrokenProcessPool):
            return pool.submit(_import_file, str(copy_path), original_path).result()
    if worker.exitcode == -signal.SIGKILL:
        raise MemoryError("Assimp's process was killed, probably for lack of memory")
    raise InvalidFileError("Assimp crashed, so the file is probably corrupt; export it again")


def _load_scene(path: str, original_path: Path) -> Any:
    """Return Assimp's scene of `path`. Error messages name `original_path`."""
    try:
        return assimp_py.import_file(path, POSTPROCESSING_STEPS)
    except (RuntimeError, ValueError) as error:
        cause = str(error).removeprefix(f"Assimp error loading '{path}': ")
        if cause.endswith("std::bad_alloc"):
            raise MemoryError("Assimp could not allocate memory") from None
        format_name = original_path.suffix.removeprefix(".").upper()
        message = f"it is not a valid {format_name} file, or has no faces"
        if cause:
            message += f" ({cause.replace(path, original_path.name)})"
        raise InvalidFileError(message) from None


def _import_file(path: str, original_path: Path) -> list[ImportedMesh]:
    """Return the triangle meshes of the scene at `path`. This runs in the child process, and limits its CPU time."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_CPU)
    soft_limit = MAX_CPU_SECONDS if hard_limit < 0 else min(MAX_CPU_SECONDS, hard_limit)
    resource.setrlimit(resource.RLIMIT_CPU, (soft_limit, hard_limit))

    scene = _load_scene(path, original_path)
    meshes = []
    for mesh_index, transforms in _collect_transforms(scene.root_node).items():
        mesh = scene.meshes[mesh_index]
        # SortByPType puts points and lines in meshes of their own.
        if not mesh.num_faces or mesh.num_indices != 3 * mesh.num_faces:
            continue
        vertices = np.array(mesh.vertices, float).reshape(mesh.num_vertices, -1)
        faces = np.array(mesh.indices, np.int64).reshape(-1, 3)
        check_vertex_indices(faces, len(vertices))
        if path.endswith((".dae", ".fbx")):
            _check_triangulation(vertices, faces)
        imported = ImportedMesh(
            vertices=vertices,
            faces=faces,
            vertex_colours=_read_first_channel(mesh.colors, mesh.num_vertices),
            uv=_read_first_channel(mesh.texcoords, mesh.num_vertices),
            material=scene.materials[mesh.material_index],
            transforms=np.stack(transforms),
        )
        meshes.append(imported)
    return meshes


def _collect_transforms(root_node: Any) -> dict[int, list[np.ndarray]]:
    """Return the global transform, (4, 4), of each instance, by mesh index."""
    transforms = defaultdict(list)
    stack = [(root_node, np.eye(4))]
    while stack:
        node, parent_transform = stack.pop()
        transform = parent_transform @ np.array(node.transformation)
        stack.extend((child, transform) for child in node.children)
        for mesh_index in node.mesh_indices:
            transforms[mesh_index].append(transform)
    return transforms


def _read_first_channel(channels: Any, vertex_count: int) -> np.ndarray | None:
    """Return the first channel of a vertex attribute, (V, components), or None if there is none."""
    if not channels or not channels[0]:
        return None
    return np.array(channels[0], float).reshape(vertex_count, -1)


def _check_triangulation(vertices: np.ndarray, faces: np.ndarray) -> None:
    """Reject a mesh with a polygon that Assimp failed to triangulate.

    Such a polygon leaves three consecutive unreferenced vertices that span a non-negligible area.
    """
    is_unreferenced = np.bincount(faces.ravel(), minlength=len(vertices)) == 0
    starts = np.flatnonzero(is_unreferenced[:-2] & is_unreferenced[1:-1] & is_unreferenced[2:])
    cross_products = np.cross(vertices[starts + 1] - vertices[starts], vertices[starts + 2] - vertices[starts])
    extent = np.ptp(vertices, axis=0).max()
    if (np.linalg.norm(cross_products, axis=1) > 1e-4 * extent**2).any():
        raise InvalidFileError("Assimp cannot triangulate one of its polygons; export it with triangles")


def _check_origin_distance(meshes: list[ImportedMesh]) -> None:
    if not any(len(mesh.faces) for mesh in meshes):
        return
    vertices = np.concatenate([mesh.vertices for mesh in meshes])
    extent = np.ptp(vertices, axis=0).max()
    distance = np.abs(vertices).max()
    if 0 < MAX_ORIGIN_DISTANCE * extent < distance:
        raise InvalidFileError(
            f"it is too far from the origin for float32 (distance {distance:.3g}, extent {extent:.3g}); "
            "translate it to the origin"
        )


def _drop_transparent_meshes(meshes: list[ImportedMesh]) -> list[ImportedMesh]:
    """Drop meshes with zero opacity. If no mesh is opaque, assume that the exporter inverted opacity, and keep all."""
    opacities = [mesh.material.get("OPACITY", 1) for mesh in meshes]
    if max(opacities, default=1) < 1:
        return meshes
    return [mesh for mesh, opacity in zip(meshes, opacities, strict=True) if opacity > 0]


def _apply_material(imported: ImportedMesh, files: MeshFiles) -> Mesh:
    """Colour a mesh by its diffuse texture, else its vertex colours, else its diffuse colour.

    They are not multiplied, since exporters write a black or grey diffuse colour along with either of the others.
    """
    suffix = files.path.suffix.lower()
    material = imported.material
    texture_names = material["TEXTURES"].get(assimp_py.TextureType_DIFFUSE)
    if texture_names and imported.uv is not None and (texture := files.load_texture(texture_names[0])):
        uv = np.nan_to_num(imported.uv[:, :2], posinf=0, neginf=0)
        return Mesh.from_arrays(imported.vertices, imported.faces, (1, 1, 1), texture.image, uv)

    colours = material.get("COLOR_DIFFUSE", DEFAULT_COLOUR)[:3]
    if imported.vertex_colours is not None and suffix != ".stl":
        has_colour = imported.vertex_colours.any(axis=1, keepdims=True)
        vertex_colours = np.where(has_colour, imported.vertex_colours[:, :3], DEFAULT_COLOUR)
        colours = vertex_colours[imported.faces].mean(axis=1)
    elif suffix in (".stl", ".ply") or material.get("NAME") == "DefaultMaterial":
        colours = DEFAULT_COLOUR
    elif texture_names and np.ptp(colours) == 0:
        # A grey diffuse colour is a placeholder for the texture that could not be used.
        colours = DEFAULT_COLOUR
    return Mesh.from_arrays(imported.vertices, imported.faces, np.nan_to_num(colours).clip(0, 1))


def _apply_ply_face_attributes(content: bytes, meshes: list[ImportedMesh], files: MeshFiles) -> Mesh | None:
    """Return the mesh of a PLY file with its per-face texture coordinates or colours, or None if it has neither.

    Assimp drops these attributes. trimesh reads them, but its faces match Assimp's only if all are triangles.
    """
    header = content.partition(b"end_header")[0].decode(errors="replace")
    face_element = re.search(r"(?s)element face +(?P<count>\d+)(?P<properties>(?:(?!element).)*)", header)
    if not face_element or not re.search(r" (red|texcoord)\b", face_element["properties"]):
        return None
    if len(meshes) != 1 or len(meshes[0].faces) != int(face_element["count"]):
        return None
    from trimesh.exchange.ply import load_ply

    imported = meshes[0]
    with wrap_parser_errors("its face attributes cannot be read"):
        ply = load_ply(io.BytesIO(content), skip_materials=True, fix_texture=False)
    texture_comment = re.search(r"(?i)TextureFile +(?P<name>.*\S)", header)
    has_uv = re.search(r" texcoord\b", face_element["properties"])
    if texture_comment and has_uv and (texture := files.load_texture(texture_comment["name"])):
        with wrap_parser_errors("its faces do not each have six texture coordinates"):
            uv = ply["metadata"]["_ply_raw"]["face"]["data"]["texcoord"]
            if uv.dtype.names:
                # A list property of a binary file is a record of the length and the values.
                uv = uv["f1"]
            uv = uv.reshape(imported.faces.size, 2)
        # Each face has its own texture coordinates, so faces cannot share vertices.
        vertices = imported.vertices[imported.faces].reshape(-1, 3)
        faces = np.arange(len(vertices)).reshape(-1, 3)
        return Mesh.from_arrays(vertices, faces, (1, 1, 1), texture.image, uv)

    face_colours = ply.get("face_colors")
    if face_colours is None:
        return None
    if face_colours.ndim != 2 or face_colours[:, :3].shape != imported.faces.shape:
        raise InvalidFileError("its faces do not each have a red, a green and a blue value")
    full_scale = 255 if face_colours.max() > 1 else 1
    return Mesh.from_arrays(imported.vertices, imported.faces, face_colours[:, :3] / full_scale)
