"""The binary data of a glTF document: buffers, buffer views and accessors, with meshopt and Draco decompression."""

from functools import cache
from typing import Any

import DracoPy
import meshopt
import numpy as np

from cpg3d.formats.input_errors import InvalidFileError, wrap_parser_errors
from cpg3d.formats.meshes.files import MAX_BYTES, MAX_FACES, MeshFiles

DRACO_EXTENSION = "KHR_draco_mesh_compression"
EXT_MESHOPT_EXTENSION = "EXT_meshopt_compression"
KHR_MESHOPT_EXTENSION = "KHR_meshopt_compression"
COMPONENT_DTYPES = {5120: "i1", 5121: "u1", 5122: "<i2", 5123: "<u2", 5125: "<u4", 5126: "<f4"}
"""NumPy's dtype for each `componentType`."""
COMPONENT_COUNTS = {"SCALAR": 1, "VEC2": 2, "VEC3": 3, "VEC4": 4, "MAT4": 16}
"""The components of one element, for each accessor `type`."""
MAX_ACCESSOR_ELEMENTS = 3 * MAX_FACES


def get_extension(gltf_object: Any, name: str) -> dict[str, Any]:
    """Return the properties of the extension `name` on `gltf_object`, or an empty dict."""
    return (gltf_object.extensions or {}).get(name) or {}


class BufferReader:
    """Reads the binary data of `document` by index. Results are cached, so callers must not modify them."""

    def __init__(self, document: Any, files: MeshFiles) -> None:
        self.document = document
        self.files = files
        self.get_buffer = cache(self._read_buffer)
        self.get_buffer_view = cache(self._read_buffer_view)
        self.get_accessor = cache(self._read_accessor)

    def decode_draco(
        self, extension: dict[str, Any], accessor_indices: dict[str, int]
    ) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Return the faces, (F, 3), and the vertex attributes by name, of a primitive's Draco `extension`."""
        data = bytes(self.get_buffer_view(extension["bufferView"]))
        with wrap_parser_errors(f"its Draco data ({DRACO_EXTENSION}) cannot be decoded"):
            decoded = DracoPy.decode(data)
            faces = decoded.faces
        values_by_id = {attribute["unique_id"]: attribute["data"] for attribute in decoded.attributes}
        attributes = {}
        for name, unique_id in extension["attributes"].items():
            if name not in accessor_indices or unique_id not in values_by_id:
                raise InvalidFileError(f"the attribute {name} is missing from its primitive or from its Draco data")
            accessor = self.document.accessors[accessor_indices[name]]
            attributes[name] = _decode_normalized(values_by_id[unique_id], accessor.normalized)
        return faces, attributes

    def _read_buffer(self, index: int) -> memoryview:
        uri = self.document.buffers[index].uri
        if uri:
            return memoryview(self.files.read_reference(uri))
        return memoryview(self.document.binary_blob() or b"")

    def _read_buffer_view(self, index: int) -> memoryview:
        view = self.document.bufferViews[index]
        compression = get_extension(view, EXT_MESHOPT_EXTENSION) or get_extension(view, KHR_MESHOPT_EXTENSION)
        byte_range = compression or vars(view)
        start = byte_range.get("byteOffset") or 0
        length = byte_range["byteLength"]
        data = self.get_buffer(byte_range["buffer"])[start:][:length]
        if len(data) < length:
            raise InvalidFileError(f"buffer {byte_range['buffer']} is truncated")
        return _decode_meshopt(data, compression) if compression else data

    def _read_accessor(self, index: int) -> np.ndarray:
        """Return an accessor's values, (count, components), with its sparse substitutions applied."""
        accessor = self.document.accessors[index]
        component_count = COMPONENT_COUNTS[accessor.type]
        dtype = COMPONENT_DTYPES[accessor.componentType]
        if accessor.count > MAX_ACCESSOR_ELEMENTS:
            raise InvalidFileError(
                f"accessor {index} has {accessor.count:,} elements; the limit is {MAX_ACCESSOR_ELEMENTS:,}"
            )
        shape = (accessor.count, component_count)
        values = np.zeros(shape, dtype) if accessor.bufferView is None else self._read_array(accessor, shape, dtype)
        if sparse := accessor.sparse:
            index_dtype = COMPONENT_DTYPES[sparse.indices.componentType]
            rows = self._read_array(sparse.indices, (sparse.count, 1), index_dtype)[:, 0]
            if (rows >= accessor.count).any():
                raise InvalidFileError(f"a sparse index of accessor {index} is out of range")
            values = values.copy()
            values[rows] = self._read_array(sparse.values, (sparse.count, component_count), dtype)
        return _decode_normalized(values, accessor.normalized)

    def _read_array(self, source: Any, shape: tuple[int, int], dtype: str) -> np.ndarray:
        """Return a strided array, without a copy, at the `bufferView` and the `byteOffset` of `source`."""
        element_count, component_count = shape
        component_size = np.dtype(dtype).itemsize
        element_size = component_size * component_count
        stride = self.document.bufferViews[source.bufferView].byteStride or element_size
        data = self.get_buffer_view(source.bufferView)
        offset = source.byteOffset or 0
        if offset + stride * (element_count - 1) + element_size > len(data):
            raise InvalidFileError(f"an accessor exceeds the bounds of buffer view {source.bufferView}")
        return np.ndarray(shape, dtype, buffer=data, offset=offset, strides=(stride, component_size))


def _decode_meshopt(data: memoryview, extension: dict[str, Any]) -> memoryview:
    count = extension["count"]
    stride = extension["byteStride"]
    if count * stride > MAX_BYTES:
        raise InvalidFileError(f"its decompressed meshopt data is larger than the limit of {MAX_BYTES // 2**20} MiB")
    filter_name = extension.get("filter", "NONE")
    with wrap_parser_errors(f"its meshopt data ({EXT_MESHOPT_EXTENSION}) cannot be decoded"):
        decoded = meshopt.decode_gltf_buffer(bytes(data), count, stride, extension["mode"], filter_name)
    return memoryview(decoded.tobytes())


def _decode_normalized(values: np.ndarray, is_normalized: bool) -> np.ndarray:
    """Map normalized integers to floats in [0, 1], or in [-1, 1] if they are signed. Other values are unchanged."""
    if is_normalized and values.dtype.kind in "iu":
        return np.maximum(values / np.iinfo(values.dtype).max, -1)
    return values
