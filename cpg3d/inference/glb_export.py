"""Writing GLB files whose colours are textures and material factors, since AR viewers ignore vertex colours."""

import json
import struct
from pathlib import Path
from typing import Any

import numpy as np
import trimesh
from PIL import Image
from trimesh.visual.color import srgb_to_linear
from trimesh.visual.material import PBRMaterial

from cpg3d.geometry.mesh import Mesh

MAX_MATERIAL_COUNT = 256
ROUGHNESS = 0.8
GLB_HEADER = struct.Struct("<4sIII4s")
"""The magic, version and length of the file, then the length and type of its first chunk, which is the JSON."""


def find_materials(mesh: Mesh) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct (materials, 6) rows of texture layout and colour, and each face's (F,) row index."""
    rows = np.hstack([mesh.textures.layouts, mesh.colours])
    if (rows == rows[0]).all():
        return rows[:1], np.zeros(len(rows), int)
    materials, indices = np.unique(rows, axis=0, return_inverse=True)
    return materials, indices.ravel()


def can_encode_materials(mesh: Mesh) -> bool:
    """Return False for a mesh with too many face colours, as one that was read from vertex colours has."""
    materials, _ = find_materials(mesh)
    return len(materials) <= MAX_MATERIAL_COUNT


def encode_glb(mesh: Mesh, normals: np.ndarray, transform: np.ndarray, is_double_sided: bool) -> bytes:
    """Encode `mesh` and its (V, 3) `normals` after the (4, 4) `transform`, with one primitive for each material."""
    scene = trimesh.Scene()
    materials, material_indices = find_materials(mesh)
    linear = transform[:3, :3]
    colour_factors = []
    for material_index, row in enumerate(materials):
        offset, width, height = row[:3].astype(int)
        texels = mesh.textures.texels[offset : offset + width * height]
        material = PBRMaterial(
            name=str(material_index),
            baseColorTexture=Image.fromarray(texels.reshape(height, width, 3)),
            metallicFactor=0.0,
            roughnessFactor=ROUGHNESS,
            doubleSided=is_double_sided,
        )
        colour_factors.append([*srgb_to_linear(row[3:]).tolist(), 1])
        vertex_indices, faces = np.unique(mesh.faces[material_indices == material_index], return_inverse=True)
        part = trimesh.Trimesh(
            mesh.vertices[vertex_indices] @ linear.T + transform[:3, 3],
            faces.reshape(-1, 3),
            vertex_normals=normals[vertex_indices] @ linear.T / np.linalg.norm(linear[0]),
            visual=trimesh.visual.TextureVisuals(uv=mesh.textures.uv[vertex_indices], material=material),
            process=False,
        )
        scene.add_geometry(part)

    def set_colour_factors(document: dict[str, Any]) -> None:
        # trimesh would round a factor to 8 bits, too few for dark linear colours.
        for entry in document["materials"]:
            entry["pbrMetallicRoughness"]["baseColorFactor"] = colour_factors[int(entry["name"])]

    return trimesh.exchange.gltf.export_glb(scene, include_normals=True, tree_postprocessor=set_colour_factors)


def transform_glb(path: Path, transform: np.ndarray) -> bytes | None:
    """Return the GLB file at `path` under a new root node with the (4, 4) `transform`. All else is unchanged.

    Return None for another format, and for a file that has no scene or refers to other files.
    """
    content = path.read_bytes() if path.suffix.lower() == ".glb" else b""
    if not content.startswith(b"glTF"):
        return None
    magic, version, _, json_length, json_type = GLB_HEADER.unpack_from(content)
    json_end = GLB_HEADER.size + json_length
    document = json.loads(content[GLB_HEADER.size : json_end].rstrip(b"\0"))
    resources = document.get("buffers", []) + document.get("images", [])
    if not document.get("scenes") or not all(entry.get("uri", "data:").startswith("data:") for entry in resources):
        return None

    scene = document["scenes"][document.get("scene") or 0]
    document["nodes"].append({"matrix": transform.T.ravel().tolist(), "children": scene["nodes"]})
    document["scenes"] = [scene | {"nodes": [len(document["nodes"]) - 1]}]
    document["scene"] = 0
    json_chunk = json.dumps(document).encode()
    json_chunk += b" " * (-len(json_chunk) % 4)
    body = json_chunk + content[json_end:]
    return GLB_HEADER.pack(magic, version, GLB_HEADER.size + len(body), len(json_chunk), json_type) + body
