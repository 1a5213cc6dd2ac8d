"""Each glTF feature, written by hand from the specification, must give the reference shape or colour."""

import base64
import io
import json
import tracemalloc
from functools import partial
from unittest.mock import Mock

import DracoPy
import meshopt
import numpy as np
import pygltflib
import pytest
import trimesh
from PIL import Image
from support import build_asymmetric_mesh

from cpg3d.errors import UserError
from cpg3d.formats.meshes import MeshFiles, gltf, read_mesh
from cpg3d.geometry.camera import look_at
from cpg3d.rendering.rasterizer import render_mesh

REFERENCE_MESH = build_asymmetric_mesh()
"""Four boxes, each with 8 vertices and 12 faces."""
VERTICES = np.float32(REFERENCE_MESH.vertices)
FACES = np.uint32(REFERENCE_MESH.faces)
SQUARE_VERTICES = np.float32([[0, -1, 1], [0, -1, -1], [0, 1, 1], [0, 1, -1]])
SQUARE_FACES = [[0, 1, 3], [0, 3, 2]]
DEFAULT_GREY = 0.7
COMPONENT_TYPES = {"int8": 5120, "uint8": 5121, "int16": 5122, "uint16": 5123, "uint32": 5125, "float32": 5126}
ACCESSOR_TYPES = {1: "SCALAR", 2: "VEC2", 3: "VEC3", 4: "VEC4", 16: "MAT4"}


class GltfDocument(dict):
    """The JSON of a glTF file with one node, mesh and primitive. Each `add_` method returns the new index."""

    def __init__(self, vertices=VERTICES, faces=FACES):
        self.node = {"mesh": 0}
        super().__init__(asset={"version": "2.0"}, scenes=[{"nodes": [0]}], nodes=[self.node])
        self.attributes = {"POSITION": self.add_accessor(vertices)}
        self.position_accessor = self["accessors"][0]
        self.primitive = {"attributes": self.attributes}
        if faces is not None:
            self.primitive["indices"] = self.add_accessor(np.uint32(faces).reshape(-1, 1))
        self.add_entry("meshes", {"primitives": [self.primitive]})

    def add_entry(self, key, entry):
        self.setdefault(key, []).append(entry)
        return len(self[key]) - 1

    def add_buffer_view(self, content):
        uri = "data:application/octet-stream;base64," + base64.b64encode(content).decode()
        buffer_index = self.add_entry("buffers", {"uri": uri, "byteLength": len(content)})
        return self.add_entry("bufferViews", {"buffer": buffer_index, "byteLength": len(content)})

    def add_accessor(self, array, **properties):
        accessor = {
            "componentType": COMPONENT_TYPES[array.dtype.name],
            "count": len(array),
            "type": ACCESSOR_TYPES[array.shape[1]],
            "bufferView": self.add_buffer_view(array.tobytes()),
        }
        return self.add_entry("accessors", accessor | properties)

    def add_material(self, factor=(1, 1, 1, 1), pixels=None, texture_info=None, **properties):
        pbr = {"baseColorFactor": factor}
        if pixels is not None:
            png = io.BytesIO()
            Image.fromarray(np.uint8(pixels)).save(png, "PNG")
            image = {"bufferView": self.add_buffer_view(png.getvalue()), "mimeType": "image/png"}
            texture_index = self.add_entry("textures", {"source": self.add_entry("images", image)})
            pbr["baseColorTexture"] = {"index": texture_index} | (texture_info or {})
        return self.add_entry("materials", {"pbrMetallicRoughness": pbr} | properties)


def write_and_read_mesh(document, directory):
    path = directory / "mesh.gltf"
    path.write_text(json.dumps(document))
    return read_mesh(MeshFiles(path, directory), np.eye(3))


def build_sparse_document():
    sparse_count = 10
    dense_vertices = VERTICES.copy()
    dense_vertices[:sparse_count] = 0
    document = GltfDocument(dense_vertices)
    indices = np.arange(sparse_count, dtype=np.uint8)
    document.position_accessor["sparse"] = {
        "count": sparse_count,
        "indices": {
            "bufferView": document.add_buffer_view(indices.tobytes()),
            "componentType": COMPONENT_TYPES["uint8"],
        },
        "values": {"bufferView": document.add_buffer_view(VERTICES[:sparse_count].tobytes())},
    }
    return document


def build_quantized_document():
    """Store the positions as normalized int16, padded to a stride of 8 bytes."""
    quantized_vertices = np.int16((VERTICES - 5) / 8 * 32767)
    document = GltfDocument(np.pad(quantized_vertices, [(0, 0), (0, 1)]))
    document.position_accessor |= {"type": "VEC3", "normalized": True}
    document["bufferViews"][0]["byteStride"] = 8
    document.node |= {"scale": [8] * 3, "translation": [5] * 3}
    return document


def build_morphed_document(has_node_weights):
    document = GltfDocument(VERTICES / 2)
    document.primitive["targets"] = [{"POSITION": document.add_accessor(VERTICES)}]
    if has_node_weights:
        # The node's weights override the mesh's.
        document["meshes"][0]["weights"] = [3]
        document.node["weights"] = [0.5]
    else:
        document["meshes"][0]["weights"] = [0.5]
    return document


def build_skinned_document():
    """Blend a joint that scales by 3 with its child, whose inverse bind matrix cancels its translation."""
    document = GltfDocument(VERTICES / 3)
    document["nodes"] += [{"scale": [3] * 3, "children": [2]}, {"translation": [7, 0, 0]}]
    # The transform of a skinned node must be ignored.
    document.node |= {"skin": 0, "scale": [9, 1, 1]}
    inverse_bind_matrices = np.tile(np.eye(4, dtype=np.float32), (2, 1, 1))
    inverse_bind_matrices[1, 3, 0] = -7
    accessor_index = document.add_accessor(inverse_bind_matrices.reshape(2, 16))
    document["skins"] = [{"joints": [1, 2], "inverseBindMatrices": accessor_index}]
    joints = np.tile(np.uint8([0, 1, 0, 0]), (len(VERTICES), 1))
    weights = np.tile(np.uint8([128, 127, 0, 0]), (len(VERTICES), 1))
    document.attributes["JOINTS_0"] = document.add_accessor(joints)
    document.attributes["WEIGHTS_0"] = document.add_accessor(weights, normalized=True)
    return document


def build_instanced_document():
    unit_box = trimesh.creation.box(bounds=[[0, 0, 0], [1, 1, 1]])
    document = GltfDocument(np.float32(unit_box.vertices), FACES[:12])
    boxes = VERTICES.reshape(4, 8, 3)
    attributes = {
        "TRANSLATION": document.add_accessor(boxes.min(axis=1)),
        "SCALE": document.add_accessor(np.ptp(boxes, axis=1)),
    }
    document.node["extensions"] = {"EXT_mesh_gpu_instancing": {"attributes": attributes}}
    return document


def build_transformed_document():
    """Swap x and z in the data, and swap them back with a reflection and a parent's rotation."""
    document = GltfDocument(VERTICES[:, [2, 1, 0]], FACES[:, ::-1])
    document["nodes"] = [
        {"rotation": [0, 0.5**0.5, 0, 0.5**0.5], "children": [1]},
        {"mesh": 0, "matrix": np.diag([-1, 1, 1, 1]).ravel().tolist()},
    ]
    return document


def build_draco_document():
    document = GltfDocument()
    for accessor in document["accessors"]:
        del accessor["bufferView"]
    encoded = DracoPy.encode(VERTICES, FACES, quantization_bits=20)
    extension = {
        "bufferView": document.add_buffer_view(encoded),
        "attributes": {"POSITION": DracoPy.decode(encoded).attributes[0]["unique_id"]},
    }
    document.primitive["extensions"] = {"KHR_draco_mesh_compression": extension}
    document["extensionsRequired"] = ["KHR_draco_mesh_compression"]
    return document


def build_meshopt_document():
    document = GltfDocument()
    for index, (values, mode, stride) in enumerate([(VERTICES, "ATTRIBUTES", 12), (FACES.ravel(), "TRIANGLES", 4)]):
        view_index = document.add_buffer_view(meshopt.encode_gltf_buffer(values, mode))
        extension = document["bufferViews"][view_index] | {"count": len(values), "byteStride": stride, "mode": mode}
        document["bufferViews"][index]["extensions"] = {"EXT_meshopt_compression": extension}
        del document["buffers"][index]["uri"]
    document["extensionsRequired"] = ["EXT_meshopt_compression"]
    return document


def build_document_with_extra_face(material=None, mode=pygltflib.TRIANGLES, node_properties=None):
    """Add a second node with one large triangle, which changes the shape unless the reader drops it."""
    document = GltfDocument()
    attributes = {
        "POSITION": document.add_accessor(SQUARE_VERTICES[:3] * 12),
        "TEXCOORD_0": document.add_accessor(SQUARE_VERTICES[:3, 1:]),
    }
    primitive = {"attributes": attributes, "mode": mode}
    if material:
        primitive["material"] = document.add_material(**material)
    node = {"mesh": document.add_entry("meshes", {"primitives": [primitive]})} | (node_properties or {})
    document["scenes"][0]["nodes"].append(document.add_entry("nodes", node))
    return document


def render_square(document, directory):
    """Return the RGB values at one pixel of a frontal view."""
    mesh = write_and_read_mesh(document, directory).fit_to_unit_cube()
    return np.asarray(render_mesh(mesh, look_at(azimuth=0, elevation=0, distance=2.1)), float)[60, 60, :3]


def measure_unlit_colour(document, directory):
    """Return a square's sRGB colour in [0, 255]. The lighting is divided out with a square of the default colour."""
    shaded_colour = render_square(document, directory)
    shaded_white = render_square(GltfDocument(SQUARE_VERTICES, SQUARE_FACES), directory) / DEFAULT_GREY
    return 255 * shaded_colour / shaded_white


DOCUMENT_BUILDERS = {
    "sparse accessor": build_sparse_document,
    "quantization": build_quantized_document,
    "mesh weights": partial(build_morphed_document, has_node_weights=False),
    "node weights": partial(build_morphed_document, has_node_weights=True),
    "skin": build_skinned_document,
    "instancing": build_instanced_document,
    "transforms": build_transformed_document,
    "draco": build_draco_document,
    "meshopt": build_meshopt_document,
    "transparent factor": partial(build_document_with_extra_face, {"factor": [1, 1, 1, 0], "alphaMode": "BLEND"}),
    "alpha mask": partial(build_document_with_extra_face, {"factor": [1, 1, 1, 0.4], "alphaMode": "MASK"}),
    "transparent texture": partial(
        build_document_with_extra_face, {"pixels": np.zeros((2, 2, 4)), "alphaMode": "BLEND"}
    ),
    "hidden node": partial(
        build_document_with_extra_face, node_properties={"extensions": {"KHR_node_visibility": {"visible": False}}}
    ),
    "points": partial(build_document_with_extra_face, mode=pygltflib.POINTS),
    "lines": partial(build_document_with_extra_face, mode=pygltflib.LINES),
    "line loop": partial(build_document_with_extra_face, mode=pygltflib.LINE_LOOP),
    "line strip": partial(build_document_with_extra_face, mode=pygltflib.LINE_STRIP),
}


@pytest.mark.parametrize("feature", DOCUMENT_BUILDERS)
def test_feature_gives_the_reference_shape(feature, tmp_path):
    mesh = write_and_read_mesh(DOCUMENT_BUILDERS[feature](), tmp_path)
    actual = trimesh.Trimesh(mesh.vertices, mesh.faces, process=False)
    for name in ("bounds", "area", "volume", "center_mass"):
        expected = getattr(REFERENCE_MESH, name)
        np.testing.assert_allclose(getattr(actual, name), expected, rtol=1e-3, atol=1e-3, err_msg=name)


def test_opaque_material_ignores_alpha(tmp_path):
    document = build_document_with_extra_face({"factor": [1, 1, 1, 0]})
    assert len(write_and_read_mesh(document, tmp_path).faces) == len(FACES) + 1


@pytest.mark.parametrize(
    ("mode", "indices"), [(pygltflib.TRIANGLE_STRIP, None), (pygltflib.TRIANGLE_FAN, [0, 1, 3, 2])]
)
def test_strips_and_fans_keep_their_winding(mode, indices, tmp_path):
    document = GltfDocument(SQUARE_VERTICES, indices)
    document.primitive["mode"] = mode
    assert write_and_read_mesh(document, tmp_path).cross_products.tolist() == [[4, 0, 0]] * 2


def test_colours_are_multiplied_in_linear_rgb(tmp_path):
    document = GltfDocument(SQUARE_VERTICES, SQUARE_FACES)
    document.primitive["material"] = document.add_material(factor=[0.2158, 1, 1, 1])
    vertex_colours = np.tile(np.uint16([65535, 3360, 65535]), (4, 1))
    document.attributes["COLOR_0"] = document.add_accessor(vertex_colours, normalized=True)
    assert measure_unlit_colour(document, tmp_path) == pytest.approx([128, 64, 255], abs=3)


@pytest.mark.parametrize(
    "texture_info",
    [
        {"texCoord": 1},
        {"extensions": {"KHR_texture_transform": {"offset": [0.5, 0]}}},
        {"extensions": {"KHR_texture_transform": {"scale": [3, 1]}}},
        {"extensions": {"KHR_texture_transform": {"rotation": np.pi / 2, "offset": [0.5, 0.5]}}},
    ],
)
def test_texture_uses_its_transform_and_uv_set(texture_info, tmp_path):
    # Only the top right texel is red. Untransformed, UV set 0 samples the top left one.
    pixels = np.zeros((2, 2, 3))
    pixels[0, 1] = [255, 0, 0]
    document = GltfDocument(SQUARE_VERTICES, SQUARE_FACES)
    document.attributes["TEXCOORD_0"] = document.add_accessor(np.tile(np.float32([0.25, 0.25]), (4, 1)))
    document.attributes["TEXCOORD_1"] = document.add_accessor(np.tile(np.float32([0.75, 0.25]), (4, 1)))
    document.primitive["material"] = document.add_material(pixels=pixels, texture_info=texture_info)
    assert measure_unlit_colour(document, tmp_path) == pytest.approx([255, 0, 0], abs=3)


@pytest.mark.parametrize(
    ("corrupt_document", "expected_cause"),
    [
        (lambda document: document.update(extensionsRequired=["EXT_new_geometry"]), "extension EXT_new_geometry"),
        (lambda document: document.position_accessor.update(count=999), "exceeds the bounds"),
        (lambda document: document.position_accessor.update(count=10**9), "the limit is"),
        (lambda document: document["bufferViews"][0].update(byteLength=9999), "truncated"),
        (lambda document: document.node.update(children=[0]), "cycle"),
        (lambda document: document.node.update(mesh=5), "corrupt"),
        (lambda document: document.position_accessor.pop("count"), "corrupt at accessors.0.count"),
        (lambda document: document.primitive.update(material=0), "index 0 is out of range; there are 0 materials"),
        (lambda document: document.node.update(matrix=[1, 0, 0]), "corrupt at nodes.0.matrix"),
        (lambda document: document.node.update(rotation=[0, 0, 0, 0]), "quaternion"),
        (lambda document: document.position_accessor.update(componentType=7), "corrupt at accessors.0.componentType"),
        (lambda document: document.position_accessor.update(type="VEC2"), "three components"),
        (lambda document: document.attributes.update(COLOR_0=document.add_accessor(VERTICES[:2])), "different counts"),
        (lambda document: document["buffers"][0].update(uri="data:,A"), "Base64"),
        (lambda document: document.attributes.clear(), "no faces"),
        (lambda document: document["buffers"][0].update(uri="../outside.bin"), "not in the input directory"),
    ],
)
def test_invalid_document_is_rejected_with_its_cause(corrupt_document, expected_cause, tmp_path):
    document = GltfDocument()
    corrupt_document(document)
    with pytest.raises(UserError, match=rf"mesh\.gltf: .*{expected_cause}"):
        write_and_read_mesh(document, tmp_path)


@pytest.mark.parametrize("error_type", [TypeError, AttributeError, ValueError, OverflowError, KeyError, MemoryError])
def test_reader_failure_on_a_valid_document_is_not_a_rejection(error_type, tmp_path, monkeypatch):
    monkeypatch.setattr(gltf, "_build_triangles", Mock(side_effect=error_type))
    with pytest.raises(error_type):
        write_and_read_mesh(GltfDocument(), tmp_path)


@pytest.mark.parametrize("feature", DOCUMENT_BUILDERS)
def test_valid_document_passes_validation(feature):
    gltf.validate_document(json.dumps(DOCUMENT_BUILDERS[feature]()))


def test_shared_texture_is_stored_once(tmp_path):
    mesh_count = 300
    document = GltfDocument(VERTICES[:8], FACES[:12])
    document.attributes["TEXCOORD_0"] = document.add_accessor(VERTICES[:8, :2])
    document.primitive["material"] = document.add_material(pixels=np.full((256, 256, 3), 99))
    document["meshes"] *= mesh_count
    document["nodes"] = [{"mesh": index, "translation": [index, 0, 0]} for index in range(mesh_count)]
    document["scenes"][0]["nodes"] = list(range(mesh_count))
    # Read it once before tracing, to exclude the allocations of lazy imports.
    write_and_read_mesh(document, tmp_path)

    tracemalloc.start()
    mesh = write_and_read_mesh(document, tmp_path)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()

    assert len(mesh.faces) == 12 * mesh_count
    assert len(mesh.textures.texels) == 256**2
    assert peak_bytes < mesh_count * mesh.textures.texels.nbytes / 10
