"""The base colour and the transparency of glTF materials."""

from functools import partial
from typing import Any

import numpy as np
import pygltflib

from cpg3d.formats.colour_profiles import encode_srgb
from cpg3d.formats.input_errors import InvalidFileError
from cpg3d.formats.meshes.files import DEFAULT_COLOUR, MeshFiles, Texture
from cpg3d.formats.meshes.gltf_buffers import BufferReader, get_extension
from cpg3d.geometry.mesh import WHITE_TEXTURE, Mesh

DEFAULT_ALPHA_CUTOFF = 0.5


class MaterialReader:
    """Applies the materials of `document` to primitives."""

    def __init__(self, document: Any, files: MeshFiles, buffers: BufferReader) -> None:
        self.document = document
        self.files = files
        self.buffers = buffers

    def apply_material(
        self, vertices: np.ndarray, faces: np.ndarray, attributes: dict[str, np.ndarray], material_index: int | None
    ) -> Mesh:
        """Return a coloured mesh without its invisible faces. `attributes` holds the vertex attributes by name.

        The base colour is the product of the material's factor, the vertex colour and the texture. The first two are
        multiplied in linear RGB.
        """
        material = pygltflib.Material() if material_index is None else self.document.materials[material_index]
        factor, texture_info = _get_base_colour(material)
        texture, uv = self._load_texture(texture_info, attributes)
        rgba = np.ones((len(faces), 4)) * factor
        vertex_colours = attributes.get("COLOR_0")
        if vertex_colours is not None:
            full_scale = 1 if vertex_colours.dtype.kind == "f" else np.iinfo(vertex_colours.dtype).max
            corner_colours = vertex_colours[faces] / full_scale
            rgba[:, :3] *= corner_colours[..., :3].mean(axis=1)
            if corner_colours.shape[-1] == 4:
                rgba[:, 3] *= corner_colours[..., 3].max(axis=1)

        # A white factor is a placeholder if the material's texture could not be used.
        has_colour_factor = material_index is not None and not (texture_info and min(factor[:3]) == 1)
        has_colour = texture is not None or vertex_colours is not None or has_colour_factor
        colours = encode_srgb(rgba[:, :3]) if has_colour else DEFAULT_COLOUR
        mesh = Mesh.from_arrays(vertices, faces, colours, texture.image if texture else WHITE_TEXTURE, uv)

        max_alpha = rgba[:, 3] * (texture.max_alpha if texture else 1)
        if material.alphaMode == "MASK":
            cutoff = DEFAULT_ALPHA_CUTOFF if material.alphaCutoff is None else material.alphaCutoff
            return mesh.select_faces(max_alpha >= cutoff)
        if material.alphaMode == "BLEND":
            return mesh.select_faces(max_alpha > 0)
        return mesh

    def _load_texture(
        self, texture_info: dict[str, Any] | None, attributes: dict[str, np.ndarray]
    ) -> tuple[Texture | None, np.ndarray | None]:
        """Return the texture of `texture_info` and its coordinates, (V, 2). Either is None if it is unavailable."""
        if not texture_info:
            return None, None
        texture = self.document.textures[texture_info["index"]]
        transform = (texture_info.get("extensions") or {}).get("KHR_texture_transform", {})
        # Extensions such as EXT_texture_webp provide alternative sources.
        sources = [texture.source, *(extension.get("source") for extension in (texture.extensions or {}).values())]
        image_index = next((source for source in sources if source is not None), None)
        uv_set = transform.get("texCoord", texture_info.get("texCoord") or 0)
        uv = attributes.get(f"TEXCOORD_{uv_set}")
        if image_index is None or uv is None:
            return None, None
        sampler = None if texture.sampler is None else self.document.samplers[texture.sampler]
        return self._load_image(image_index), _transform_uv(uv, transform, sampler)

    def _load_image(self, index: int) -> Texture | None:
        image = self.document.images[index]
        if not image.uri and image.bufferView is None:
            raise InvalidFileError(f"image {index} has neither a uri nor a bufferView")
        if not image.uri:
            return self.files.load_texture(f"image {index}", partial(self.buffers.get_buffer_view, image.bufferView))
        if image.uri.startswith("data:"):
            return self.files.load_texture(f"image {index}", partial(self.files.read_reference, image.uri))
        return self.files.load_texture(image.uri)


def _get_base_colour(material: Any) -> tuple[list[float], dict[str, Any] | None]:
    """Return the material's linear RGBA factor, and the properties of its `textureInfo` if it has one."""
    if specular_glossiness := get_extension(material, "KHR_materials_pbrSpecularGlossiness"):
        return specular_glossiness.get("diffuseFactor", [1, 1, 1, 1]), specular_glossiness.get("diffuseTexture")
    pbr = material.pbrMetallicRoughness or pygltflib.PbrMetallicRoughness()
    texture_info = vars(pbr.baseColorTexture) if pbr.baseColorTexture else None
    return pbr.baseColorFactor, texture_info


def _transform_uv(uv: np.ndarray, transform: dict[str, Any], sampler: Any) -> np.ndarray:
    """Apply a `KHR_texture_transform` and the sampler's clamping to `uv`, (V, 2), and flip v to point upwards."""
    angle = transform.get("rotation", 0)
    rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    uv = (uv * transform.get("scale", 1)) @ rotation + transform.get("offset", 0)
    if sampler is not None:
        is_clamped = np.array([sampler.wrapS, sampler.wrapT]) == pygltflib.CLAMP_TO_EDGE
        # The rasterizer always repeats textures, so a coordinate of exactly 1 would wrap to 0.
        uv = np.where(is_clamped, uv.clip(1e-6, 1 - 1e-6), uv)
    return np.nan_to_num(uv * [1, -1] + [0, 1], posinf=0, neginf=0)
