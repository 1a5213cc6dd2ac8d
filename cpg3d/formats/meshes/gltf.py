"""Reading the default scene of a glTF 2.0 file, without animation.

pygltflib parses the document. This module evaluates its nodes, instances, morph targets and skins.
"""

import codecs
import warnings
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pygltflib
from scipy.spatial.transform import Rotation

from cpg3d.formats.input_errors import InvalidFileError, wrap_parser_errors
from cpg3d.formats.meshes.files import (
    GLB_JSON_LENGTH_FIELD,
    GLB_JSON_OFFSET,
    GLB_LENGTH_FIELD,
    GLB_MAGIC,
    MeshFiles,
    Part,
    check_face_count,
    check_vertex_indices,
    read_limited_bytes,
)
from cpg3d.formats.meshes.gltf_buffers import (
    DRACO_EXTENSION,
    EXT_MESHOPT_EXTENSION,
    KHR_MESHOPT_EXTENSION,
    BufferReader,
    get_extension,
)
from cpg3d.formats.meshes.gltf_materials import MaterialReader
from cpg3d.formats.meshes.gltf_validation import validate_document
from cpg3d.geometry.mesh import Mesh

CORRUPT_FILE_MESSAGE = "the file is corrupt, or is not glTF 2.0"
INSTANCING_EXTENSION = "EXT_mesh_gpu_instancing"
VISIBILITY_EXTENSION = "KHR_node_visibility"
SUPPORTED_EXTENSIONS = (
    DRACO_EXTENSION,
    EXT_MESHOPT_EXTENSION,
    KHR_MESHOPT_EXTENSION,
    INSTANCING_EXTENSION,
    VISIBILITY_EXTENSION,
    "KHR_mesh_quantization",
)
IGNORED_EXTENSION_PREFIXES = (
    "KHR_materials_",
    "KHR_texture_",
    "EXT_texture_",
    "MSFT_texture_",
    "KHR_lights_",
    "EXT_lights_",
    "KHR_animation_",
    "KHR_technique",
    "KHR_xmp",
)
"""A file may require these extensions, since they do not affect its geometry."""


@dataclass
class Node(pygltflib.Node):
    """Adds the morph target weights, which pygltflib's node omits."""

    weights: list[float] | None = None


@dataclass
class Document(pygltflib.GLTF2):
    nodes: list[Node] = field(default_factory=list)


class DeformedMesh(NamedTuple):
    """A mesh and its deformation. Nodes for which these are equal are instances of the same vertex arrays."""

    mesh_index: int
    morph_weights: tuple[float, ...]
    skin_index: int | None


def read_parts(files: MeshFiles) -> list[Part]:
    """Return the visible parts of the `.gltf` or `.glb` file at `files.path`."""
    content = read_limited_bytes(files.path).removeprefix(codecs.BOM_UTF8)
    try:
        return list(SceneReader(_parse_document(content), files).iter_parts())
    except (LookupError, ValueError, ArithmeticError, TypeError, AttributeError):
        # If the document is valid, the error is a bug in the reader.
        validate_document(_extract_json(content))
        raise


def _extract_json(content: bytes) -> str:
    if content.startswith(GLB_MAGIC):
        json_length = int.from_bytes(content[GLB_JSON_LENGTH_FIELD], "little")
        content = content[GLB_JSON_OFFSET : GLB_JSON_OFFSET + json_length].rstrip(b"\0")
    return content.decode(errors="replace")


def _parse_document(content: bytes) -> Any:
    is_binary = content.startswith(GLB_MAGIC)
    if content.startswith(GLB_MAGIC + b"\1"):
        raise InvalidFileError("glTF 1.0 is not supported; export it as glTF 2.0")
    if is_binary and len(content) < int.from_bytes(content[GLB_LENGTH_FIELD], "little"):
        raise InvalidFileError("the file is truncated")
    with wrap_parser_errors(CORRUPT_FILE_MESSAGE), warnings.catch_warnings(action="ignore"):
        if is_binary:
            document = Document.load_from_bytes(content)
        else:
            document = Document.gltf_from_json(content.decode(errors="replace"))
    if document is None:
        raise InvalidFileError(CORRUPT_FILE_MESSAGE)
    if not str(document.asset.version).startswith("2"):
        raise InvalidFileError(f"glTF {document.asset.version} is not supported; export it as glTF 2.0")
    for name in document.extensionsRequired:
        if name not in SUPPORTED_EXTENSIONS and not name.startswith(IGNORED_EXTENSION_PREFIXES):
            raise InvalidFileError(f"it requires the glTF extension {name}, which is not supported")
    return document


class SceneReader:
    """Converts the default scene of `document` to parts. Without a scene, all root nodes are used."""

    def __init__(self, document: Any, files: MeshFiles) -> None:
        self.document = document
        self.buffers = BufferReader(document, files)
        self.materials = MaterialReader(document, files, self.buffers)
        child_indices = {child for node in document.nodes for child in node.children}
        all_roots = [index for index in range(len(document.nodes)) if index not in child_indices]
        # A skin's joints may be hidden or outside the scene, so every node needs a transform.
        self.global_transforms = self._compute_global_transforms(all_roots)
        self.scene_roots = document.scenes[document.scene or 0].nodes if document.scenes else all_roots

    def iter_parts(self) -> Iterator[Part]:
        """Yield a part for each triangle primitive of each distinct `DeformedMesh`."""
        face_count = 0
        for deformed_mesh, transforms in self._collect_instances().items():
            instance_count = sum(len(node_transforms) for node_transforms in transforms)
            for primitive in self.document.meshes[deformed_mesh.mesh_index].primitives:
                # The lower modes are points and lines. pygltflib leaves empty attributes as a dict.
                if primitive.mode < pygltflib.TRIANGLES or getattr(primitive.attributes, "POSITION", None) is None:
                    continue
                mesh = self._read_primitive(primitive, deformed_mesh)
                face_count += len(mesh.faces) * instance_count
                check_face_count(face_count)
                yield Part(mesh, np.concatenate(transforms))

    def _traverse_nodes(self, roots: list[int], include_hidden: bool) -> Iterator[tuple[int, int | None]]:
        """Yield the index of each node and of its parent, in pre-order."""
        stack: list[tuple[int, int | None]] = [(root, None) for root in dict.fromkeys(roots)]
        visited = set()
        while stack:
            index, parent_index = stack.pop()
            if index in visited:
                raise InvalidFileError(f"node {index} has several parents")
            visited.add(index)
            node = self.document.nodes[index]
            if include_hidden or get_extension(node, VISIBILITY_EXTENSION).get("visible", True):
                yield index, parent_index
                stack.extend((child, index) for child in node.children)

    def _compute_global_transforms(self, roots: list[int]) -> dict[int, np.ndarray]:
        """Return each node's transform to the scene's coordinates, (4, 4), by node index."""
        transforms: dict[int, np.ndarray] = {}
        for index, parent_index in self._traverse_nodes(roots, include_hidden=True):
            node = self.document.nodes[index]
            if node.matrix:
                # glTF's matrices are column-major.
                local_transform = np.reshape(node.matrix, (4, 4)).T
            else:
                local_transform = _compose_transforms(node.translation, node.rotation, node.scale)[0]
            transforms[index] = local_transform if parent_index is None else transforms[parent_index] @ local_transform
        if len(transforms) < len(self.document.nodes):
            raise InvalidFileError("its node hierarchy contains a cycle")
        return transforms

    def _collect_instances(self) -> dict[DeformedMesh, list[np.ndarray]]:
        """Return the instance transforms, (n, 4, 4), of each visible node, grouped by its mesh and deformation."""
        instances = defaultdict(list)
        for index, _ in self._traverse_nodes(self.scene_roots, include_hidden=False):
            node = self.document.nodes[index]
            if node.mesh is None:
                continue
            # glTF ignores the node transform of a skinned mesh: only the joints position it.
            node_transform = self.global_transforms[index] if node.skin is None else np.eye(4)
            transforms = node_transform[None]
            if accessor_indices := get_extension(node, INSTANCING_EXTENSION).get("attributes"):
                translation, rotation, scale = (
                    self.buffers.get_accessor(accessor_indices[name]) if name in accessor_indices else None
                    for name in ("TRANSLATION", "ROTATION", "SCALE")
                )
                transforms = transforms @ _compose_transforms(translation, rotation, scale)
            morph_weights = tuple(node.weights or self.document.meshes[node.mesh].weights or ())
            instances[DeformedMesh(node.mesh, morph_weights, node.skin)].append(transforms)
        return instances

    def _read_primitive(self, primitive: Any, deformed_mesh: DeformedMesh) -> Mesh:
        faces, attributes = self._read_geometry(primitive)
        # Keep only the referenced vertices, since many small primitives can share one large accessor.
        vertex_indices, faces = np.unique(faces, return_inverse=True)
        faces = faces.reshape(-1, 3)
        attributes = {name: values[vertex_indices] for name, values in attributes.items()}

        vertices = attributes["POSITION"].astype(float)
        for weight, target in zip(deformed_mesh.morph_weights, primitive.targets, strict=False):
            if not weight:
                continue
            target_accessors = target if isinstance(target, dict) else vars(target)
            if target_accessors.get("POSITION") is not None:
                vertices += weight * self.buffers.get_accessor(target_accessors["POSITION"])[vertex_indices]
        if deformed_mesh.skin_index is not None and "JOINTS_0" in attributes:
            vertices = self._apply_skin(vertices, attributes, self.document.skins[deformed_mesh.skin_index])
        return self.materials.apply_material(vertices, faces, attributes, primitive.material)

    def _read_geometry(self, primitive: Any) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Return the faces, (F, 3), and the vertex attributes by name, except normals, tangents and custom ones."""
        accessor_indices = {name: index for name, index in vars(primitive.attributes).items() if index is not None}
        draco_attributes: dict[str, np.ndarray] = {}
        if draco_extension := get_extension(primitive, DRACO_EXTENSION):
            faces, draco_attributes = self.buffers.decode_draco(draco_extension, accessor_indices)
        elif primitive.indices is None:
            vertex_count = len(self.buffers.get_accessor(accessor_indices["POSITION"]))
            faces = _build_triangles(np.arange(vertex_count), primitive.mode)
        else:
            faces = _build_triangles(self.buffers.get_accessor(primitive.indices)[:, 0], primitive.mode)

        attributes = {}
        for name, index in accessor_indices.items():
            if name in ("NORMAL", "TANGENT") or name.startswith("_"):
                continue
            attributes[name] = draco_attributes[name] if name in draco_attributes else self.buffers.get_accessor(index)
        if attributes["POSITION"].shape[1:] != (3,):
            raise InvalidFileError("a POSITION attribute does not have three components")
        check_vertex_indices(faces, min(map(len, [attributes["POSITION"], *draco_attributes.values()])))
        return faces.astype(np.int64), attributes

    def _apply_skin(self, vertices: np.ndarray, attributes: dict[str, np.ndarray], skin: Any) -> np.ndarray:
        """Return `vertices`, (V, 3), after linear blend skinning."""
        joint_transforms = np.stack([self.global_transforms[joint] for joint in skin.joints])
        if skin.inverseBindMatrices is not None:
            inverse_bind_matrices = self.buffers.get_accessor(skin.inverseBindMatrices)[: len(joint_transforms)]
            joint_transforms = joint_transforms @ inverse_bind_matrices.reshape(-1, 4, 4).transpose(0, 2, 1)
        # Each set, JOINTS_n and WEIGHTS_n, has four influences for each vertex.
        set_numbers = [name.removeprefix("JOINTS_") for name in attributes if name.startswith("JOINTS_")]
        joint_indices = np.hstack([attributes[f"JOINTS_{number}"] for number in set_numbers]).astype(int)
        weights = np.hstack([attributes[f"WEIGHTS_{number}"] for number in set_numbers])
        if not np.isin(joint_indices, np.arange(len(joint_transforms))).all():
            raise InvalidFileError(f"a joint index is out of range; the skin has {len(joint_transforms)} joints")

        blended = np.zeros((len(vertices), 3, 4))
        for influence_joints, influence_weights in zip(joint_indices.T, weights.T, strict=True):
            blended += influence_weights[:, None, None] * joint_transforms[influence_joints, :3]
        blended /= weights.sum(axis=1)[:, None, None]
        return np.einsum("vij,vj->vi", blended[..., :3], vertices) + blended[..., 3]


def _compose_transforms(translation: Any, rotation: Any, scale: Any) -> np.ndarray:
    """Return the matrices T * R * S, (n, 4, 4). Each argument is one vector or quaternion, n of them, or None."""
    with wrap_parser_errors("a rotation is not a valid quaternion"):
        rotations = np.eye(3) if rotation is None else Rotation.from_quat(np.array(rotation, float)).as_matrix()
    scales = np.reshape([1, 1, 1] if scale is None else scale, (-1, 1, 3))
    translations = np.reshape([0, 0, 0] if translation is None else translation, (-1, 3))
    linear = rotations * scales
    transforms = np.tile(np.eye(4), (max(len(linear), len(translations)), 1, 1))
    transforms[:, :3, :3] = linear
    transforms[:, :3, 3] = translations
    return transforms


def _build_triangles(indices: np.ndarray, mode: int) -> np.ndarray:
    """Convert the vertex `indices`, (n,), of a triangle list, fan or strip to faces, (F, 3)."""
    if mode == pygltflib.TRIANGLES:
        return indices[: len(indices) // 3 * 3].reshape(-1, 3)
    starts = np.arange(max(0, len(indices) - 2))
    if mode == pygltflib.TRIANGLE_FAN:
        return indices[np.stack([starts + 1, starts + 2, np.zeros_like(starts)], axis=1)]
    # Every second triangle of a strip swaps two vertices, so that all have the same winding.
    parity = starts % 2
    return indices[np.stack([starts, starts + 1 + parity, starts + 2 - parity], axis=1)]
