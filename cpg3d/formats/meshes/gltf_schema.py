"""The types and ranges of the glTF 2.0 properties that the reader uses, and which of them are required.

Exporters deviate from the specification in harmless ways, so a document is validated only after reading it has failed.
The validation context is the parsed JSON, against whose lists the indices are checked.
"""

from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationInfo
from pydantic.alias_generators import to_camel


def build_index_validator(list_name: str) -> AfterValidator:
    """Return a validator of an index into the document's list `list_name`."""

    def check_index(index: int, info: ValidationInfo) -> int:
        entries = (info.context or {}).get(list_name)
        count = len(entries) if isinstance(entries, list) else 0
        if not 0 <= index < count:
            raise ValueError(f"index {index} is out of range; there are {count} {list_name}")
        return index

    return AfterValidator(check_index)


type AccessorIndex = Annotated[int, build_index_validator("accessors")]
type BufferIndex = Annotated[int, build_index_validator("buffers")]
type BufferViewIndex = Annotated[int, build_index_validator("bufferViews")]
type ImageIndex = Annotated[int, build_index_validator("images")]
type MaterialIndex = Annotated[int, build_index_validator("materials")]
type MeshIndex = Annotated[int, build_index_validator("meshes")]
type NodeIndex = Annotated[int, build_index_validator("nodes")]
type SamplerIndex = Annotated[int, build_index_validator("samplers")]
type SceneIndex = Annotated[int, build_index_validator("scenes")]
type SkinIndex = Annotated[int, build_index_validator("skins")]
type TextureIndex = Annotated[int, build_index_validator("textures")]
type Size = Annotated[int, Field(ge=0, lt=2**53)]
type Count = Annotated[int, Field(ge=1, lt=2**53)]
type Number = Annotated[float, Field(allow_inf_nan=False)]
type Vector2 = Annotated[list[Number], Field(min_length=2, max_length=2)]
type Vector3 = Annotated[list[Number], Field(min_length=3, max_length=3)]
type Vector4 = Annotated[list[Number], Field(min_length=4, max_length=4)]
type Matrix4 = Annotated[list[Number], Field(min_length=16, max_length=16)]


class Schema(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, strict=True)


class Property(Schema):
    extensions: "Extensions | None" = None


class TextureInfo(Property):
    index: TextureIndex
    tex_coord: int = 0


class DracoCompression(Schema):
    buffer_view: BufferViewIndex
    attributes: dict[str, int]


class MeshoptCompression(Schema):
    buffer: BufferIndex
    byte_length: Size
    byte_offset: Size = 0
    byte_stride: Count
    count: Count
    mode: str


class Instancing(Schema):
    attributes: dict[str, AccessorIndex] = {}


class TextureTransform(Schema):
    offset: Vector2 = [0, 0]
    scale: Vector2 = [1, 1]
    rotation: Number = 0


class SpecularGlossiness(Schema):
    diffuse_factor: Vector4 = [1, 1, 1, 1]
    diffuse_texture: TextureInfo | None = None


class OtherExtension(Schema):
    source: ImageIndex | None = None


class Extensions(Schema):
    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, OtherExtension] = Field(init=False)
    draco: DracoCompression | None = Field(None, alias="KHR_draco_mesh_compression")
    ext_meshopt: MeshoptCompression | None = Field(None, alias="EXT_meshopt_compression")
    khr_meshopt: MeshoptCompression | None = Field(None, alias="KHR_meshopt_compression")
    instancing: Instancing | None = Field(None, alias="EXT_mesh_gpu_instancing")
    texture_transform: TextureTransform = Field(TextureTransform(), alias="KHR_texture_transform")
    specular_glossiness: SpecularGlossiness | None = Field(None, alias="KHR_materials_pbrSpecularGlossiness")


class SparseValues(Property):
    buffer_view: BufferViewIndex
    byte_offset: Size = 0


class SparseIndices(SparseValues):
    component_type: Literal[5121, 5123, 5125]


class Sparse(Property):
    count: Count
    indices: SparseIndices
    values: SparseValues


class Accessor(Property):
    component_type: Literal[5120, 5121, 5122, 5123, 5125, 5126]
    count: Count
    type: Literal["SCALAR", "VEC2", "VEC3", "VEC4", "MAT2", "MAT3", "MAT4"]
    buffer_view: BufferViewIndex = 0
    byte_offset: Size = 0
    sparse: Sparse | None = None


class BufferView(Property):
    buffer: BufferIndex
    byte_length: Size
    byte_offset: Size = 0
    byte_stride: Size = 0


class Resource(Property):
    """A buffer or an image."""

    uri: str = ""
    buffer_view: BufferViewIndex = 0


class Sampler(Property):
    wrap_s: int = 0
    wrap_t: int = 0


class Texture(Property):
    source: ImageIndex = 0
    sampler: SamplerIndex = 0


class MetallicRoughness(Property):
    base_color_factor: Vector4 = [1, 1, 1, 1]
    base_color_texture: TextureInfo | None = None


class Material(Property):
    pbr_metallic_roughness: MetallicRoughness | None = None
    alpha_cutoff: Number = 0


class Primitive(Property):
    attributes: dict[str, AccessorIndex]
    indices: AccessorIndex | None = None
    material: MaterialIndex = 0
    mode: int = 0
    targets: list[dict[str, AccessorIndex]] = []


class Mesh(Property):
    primitives: list[Primitive]
    weights: list[Number] = []


class Node(Property):
    children: list[NodeIndex] = []
    mesh: MeshIndex | None = None
    skin: SkinIndex = 0
    matrix: Matrix4 = []
    translation: Vector3 = []
    rotation: Vector4 = []
    scale: Vector3 = []
    weights: list[Number] = []


class Skin(Property):
    joints: Annotated[list[NodeIndex], Field(min_length=1)]
    inverse_bind_matrices: AccessorIndex | None = None


class Scene(Property):
    nodes: list[NodeIndex] = []


class Asset(Property):
    version: str


class Document(Property):
    asset: Asset
    extensions_required: list[str] = []
    accessors: list[Accessor] = []
    buffers: list[Resource] = []
    buffer_views: list[BufferView] = []
    images: list[Resource] = []
    materials: list[Material] = []
    meshes: list[Mesh] = []
    nodes: list[Node] = []
    samplers: list[Sampler] = []
    scene: SceneIndex = 0
    scenes: list[Scene] = []
    skins: list[Skin] = []
    textures: list[Texture] = []
