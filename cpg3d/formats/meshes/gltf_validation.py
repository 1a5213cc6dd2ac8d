"""Deciding whether a glTF document that could not be read is invalid, or has exposed a bug in the reader."""

import json
from collections.abc import Iterable

from pydantic import ValidationError

from cpg3d.formats.input_errors import InvalidFileError, wrap_parser_errors
from cpg3d.formats.meshes.gltf_schema import Document, Primitive

ACCESSOR_TYPES = {
    "POSITION": ("VEC3",),
    "TEXCOORD": ("VEC2",),
    "COLOR": ("VEC3", "VEC4"),
    "JOINTS": ("VEC4",),
    "WEIGHTS": ("VEC4",),
    "TRANSLATION": ("VEC3",),
    "ROTATION": ("VEC4",),
    "SCALE": ("VEC3",),
    "indices": ("SCALAR",),
    "inverseBindMatrices": ("MAT4",),
}
"""The valid accessor types of each property that the reader uses. An attribute's name omits its set number."""
FLOAT_COMPONENT_TYPE = 5126


def validate_document(json_text: str) -> None:
    """Raise `InvalidFileError` with the location of the first property that violates the specification."""
    with wrap_parser_errors("the file is corrupt"):
        context = dict(json.loads(json_text))
    try:
        document = Document.model_validate_json(json_text, context=context)
    except ValidationError as error:
        first_error = error.errors()[0]
        location = ".".join(map(str, first_error["loc"])) or "the top level"
        raise _build_error(location, first_error["msg"].removeprefix("Value error, ")) from None

    for mesh_index, mesh in enumerate(document.meshes):
        for primitive_index, primitive in enumerate(mesh.primitives):
            _check_primitive(document, primitive, f"meshes.{mesh_index}.primitives.{primitive_index}")
    for index, node in enumerate(document.nodes):
        if node.extensions and node.extensions.instancing:
            _check_accessors(document, node.extensions.instancing.attributes.items(), f"nodes.{index}")
    for index, skin in enumerate(document.skins):
        if skin.inverse_bind_matrices is not None:
            _check_accessors(document, [("inverseBindMatrices", skin.inverse_bind_matrices)], f"skins.{index}")
            if document.accessors[skin.inverse_bind_matrices].count < len(skin.joints):
                raise _build_error(f"skins.{index}", "it has fewer inverse bind matrices than joints")


def _check_primitive(document: Document, primitive: Primitive, location: str) -> None:
    target_attributes = [item for target in primitive.targets for item in target.items()]
    _check_accessors(document, [*primitive.attributes.items(), *target_attributes], location)
    for name in primitive.attributes:
        if name.startswith("JOINTS_") and name.replace("JOINTS", "WEIGHTS") not in primitive.attributes:
            raise _build_error(location, f"{name} has no weights")
    if primitive.indices is not None:
        _check_accessors(document, [("indices", primitive.indices)], location)
        if document.accessors[primitive.indices].component_type == FLOAT_COMPONENT_TYPE:
            raise _build_error(location, "its indices are not integers")


def _check_accessors(document: Document, named_indices: Iterable[tuple[str, int]], location: str) -> None:
    """Check that the accessors have the types that their names require, and equal counts."""
    counts = set()
    for name, index in named_indices:
        accessor = document.accessors[index]
        counts.add(accessor.count)
        expected_types = ACCESSOR_TYPES.get(name.partition("_")[0], ("SCALAR", "VEC2", "VEC3", "VEC4"))
        if accessor.type not in expected_types:
            raise _build_error(location, f"{name} has type {accessor.type}; expected {' or '.join(expected_types)}")
    if len(counts) > 1:
        raise _build_error(location, f"its attributes have different counts: {sorted(counts)}")


def _build_error(location: str, cause: str) -> InvalidFileError:
    return InvalidFileError(f"the file is corrupt at {location}: {cause}")
