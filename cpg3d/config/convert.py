"""The settings of a dataset conversion and of a prior set. Their docstrings are the help of `cpg3d shard`."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, PositiveFloat, PositiveInt, model_validator

from cpg3d.config.options import Option
from cpg3d.config.schema import (
    PRIOR_RESOLUTION,
    RESOLUTIONS,
    BaseConfig,
    Fraction,
    LocalPath,
    ModelPath,
    Resolution,
    Seed,
    WritablePath,
)

PIXEL_BACKBONE = "pixels"
"""The retriever backbone whose features are the pixels themselves. It downloads nothing."""

DEFAULT_RETRIEVER_BACKBONE = "vit_small_patch14_dinov2.lvd142m"

DEFAULT_UP = "+y"
DEFAULT_FRONT = "+z"
"""`DEFAULT_UP` and `DEFAULT_FRONT` are glTF's axes. They apply to every format that does not define its own."""
AXIS_PATTERN = "[+-]?[xyz]"

AXIS_KEYS = ("up", "front", "class_up", "class_front", "check_axes")
SPLIT_KEYS = ("split", "held_out")
PHOTO_KEYS = ("photos", "photo_model")
VIEW_AUGMENTATION_KEYS = ("backgrounds", "occlusion", "altered")

SOURCE_SPECIFIC_KEYS = {
    "r2n2": {"root", *SPLIT_KEYS, "views", "finer", *VIEW_AUGMENTATION_KEYS},
    "meshes": {"root", *SPLIT_KEYS, "views", "style", "templates", *PHOTO_KEYS, *AXIS_KEYS, *VIEW_AUGMENTATION_KEYS},
    "voxels": {"root", *SPLIT_KEYS, "views", "style", *AXIS_KEYS, *VIEW_AUGMENTATION_KEYS},
    "pix3d": {"root"},
    "ogn": {"root", "renderings"},
    "synthetic": {"held_out", "views", "style", "shapes", *VIEW_AUGMENTATION_KEYS},
}
"""The SourceConfig keys that only some sources accept, by source."""


def parse_task(task: str) -> tuple[int, int]:
    """Parse `I/N` into the task index I and the task count N."""
    match = re.fullmatch(r"(\d+)/(\d+)", task)
    if not match or int(match[1]) >= int(match[2]):
        raise ValueError("task has the form I/N with a zero-based index I, so I must be less than N")
    return int(match[1]), int(match[2])


def _parse_class_assignments(assignments: tuple[str, ...], value_pattern: str, usage: str) -> dict[str, str]:
    """Parse `CLASS=VALUE` strings into each class's value. `usage` describes their form in the error message."""
    values: dict[str, str] = {}
    for assignment in assignments:
        class_name, _, value = (part.strip() for part in assignment.rpartition("="))
        if not class_name or not re.fullmatch(value_pattern, value):
            raise ValueError(f"each value has the form {usage}")
        if class_name in values:
            raise ValueError(f"class {class_name} may be given only once")
        values[class_name] = value
    return values


def parse_class_axes(assignments: tuple[str, ...]) -> dict[str, str]:
    """Parse `CLASS=AXIS` strings into each class's axis."""
    return _parse_class_assignments(assignments, AXIS_PATTERN, "CLASS=AXIS, such as sofa=-x")


def parse_class_renames(assignments: tuple[str, ...]) -> dict[str, str]:
    """Parse `OLD=NEW` strings into each class's new name."""
    return _parse_class_assignments(assignments, "[^/.][^/]*", "OLD=NEW, such as desk=table")


def parse_class_limits(assignments: tuple[str, ...]) -> dict[str, int]:
    """Parse `CLASS=N` strings into each class's maximum shape count."""
    limits = _parse_class_assignments(assignments, "[1-9][0-9]*", "CLASS=N, such as lamp=200")
    return {class_name: int(limit) for class_name, limit in limits.items()}


def create_validator[T](parse: Callable[[T], object]) -> AfterValidator:
    """Return a validator that accepts a value, unchanged, if `parse` raises no error for it."""

    def validate_value(value: T) -> T:
        parse(value)
        return value

    return AfterValidator(validate_value)


Axis = Annotated[str, Field(pattern=f"^{AXIS_PATTERN}$")]
ClassAxes = Annotated[tuple[str, ...], create_validator(parse_class_axes), Option("CLASS=AXIS")]
ClassRenames = Annotated[tuple[str, ...], create_validator(parse_class_renames), Option("OLD=NEW")]
ClassLimits = Annotated[tuple[str, ...], create_validator(parse_class_limits), Option("CLASS=N")]
SourceName = Annotated[str, Field(pattern=r"^\w[\w-]*$")]
Task = Annotated[str, create_validator(parse_task)]


class AxisOptions(BaseConfig):
    """The options that orient mesh files, which `shard meshes` and `bank add` share."""

    up: Annotated[Axis | None, Option("AXIS")] = None
    """The meshes' up axis. Default: that of the file's format, or else +y."""
    front: Annotated[Axis | None, Option("AXIS")] = None
    """The axis that the meshes face, as in `--front=-y`. Default: that of the file's format, or else +z."""
    class_up: ClassAxes = ()
    """The up axis of individual classes."""
    class_front: ClassAxes = ()
    """The front of individual classes, as in `--class-front sofa=-x desk=-x`."""
    check_axes: bool = True
    """Stop if a sample of the meshes clearly has other axes. Default: enabled."""

    @model_validator(mode="after")
    def check_distinct_axes(self) -> Self:
        if self.up and self.front and self.up[-1] == self.front[-1]:
            raise ValueError(f"up ({self.up}) and front ({self.front}) must be different axes")
        return self


class RetrieverConfig(BaseConfig):
    backbone: Annotated[str, Option("NAME", flag="--retriever")] = DEFAULT_RETRIEVER_BACKBONE
    """A pretrained timm model, which stays frozen, or `pixels`, which downloads nothing.
    Default: `pixels` for synthetic data, otherwise `vit_small_patch14_dinov2.lvd142m`."""
    weights: Annotated[LocalPath | None, Option("DIR", flag="--retriever-weights")] = None
    """A directory with the backbone's `model.safetensors`, used instead of the Hub."""
    image_size: Annotated[int, Field(ge=32), Option("N", flag="--retriever-size")] = 154
    """Size of the backbone's square input, in pixels."""
    pose: Annotated[bool | None, Option(flag="--retriever-pose")] = None
    """Also compare an image with the bank's views at its estimated pose. Default: if the views have cameras."""
    match: Annotated[bool | None, Option(flag="--retriever-match")] = None
    """Also train the matcher, which recognises the bank's shapes. Default: up to 50,000 meshes or 5,000 other
    shapes."""
    without_classes: Annotated[tuple[str, ...], Option("NAME")] = ()
    """Classes to exclude from the retriever's training and from the bank."""
    folds: Annotated[int, Field(ge=2)] = 5
    """Number of folds of the train split. Each is ranked by a retriever that was trained on the others."""
    steps: Annotated[PositiveInt | None, Option("N", flag="--retriever-steps")] = None
    """Training steps of each retriever. Default: derived from the size of the train split."""
    seed: Seed = 0
    """Seed of the retrievers' training."""
    segmenter: Annotated[LocalPath | None, Field(exclude=True), Option("FILE")] = None
    """Reuse the segmenter of this retriever file, such as `RUN/model/retriever.safetensors`. Default: train one."""
    cache_gb: Annotated[float, Field(ge=0, exclude=True), Option("GB", flag="--feature-cache-gb")] = 16
    """Size limit of `DATA/features`, the backbone's feature maps that the retriever, matcher and training share."""

    def resolve_backbone(self, source: str) -> Self:
        """Return this config with the default backbone for a dataset of `source`, unless `backbone` was set."""
        if source == "synthetic" and "backbone" not in self.model_fields_set:
            return self.model_copy(update={"backbone": PIXEL_BACKBONE})
        return self


class DatasetOptions(BaseConfig):
    """The settings that all sources of a dataset share."""

    out: Annotated[WritablePath, Option("DATA")]
    """The dataset to write: a directory, or an `s3://` or `gs://` URL."""
    resolutions: Annotated[Annotated[tuple[Resolution, ...], Field(min_length=1)] | None, Option("N")] = None
    """Any of 32, 64 and 128. Default: all that the source has."""
    seed: Annotated[Seed, Option("N")] = 0
    """Seed of the split, the cameras and all generated content."""
    workers: Annotated[PositiveInt | None, Option("N")] = None
    """Number of worker processes. Default: one for each core."""
    task: Annotated[Task | None, Option("I/N")] = None
    """Convert only partition I of N, counted from 0. A final run without this option completes the dataset."""
    overwrite: bool = False
    """Replace an existing dataset."""
    priors: bool = True
    """After the conversion, train the retriever and rank the priors. Default: enabled."""
    retriever: RetrieverConfig = RetrieverConfig()


class SourceConfig(AxisOptions):
    """The settings of one input."""

    source: Literal["r2n2", "meshes", "voxels", "pix3d", "ogn", "synthetic"]
    """The kind of input."""
    root: Annotated[LocalPath | None, Option("ROOT", is_positional=True, argparse_overrides={"nargs": None})] = None
    """The input directory."""
    split: Annotated[LocalPath | None, Option("FILE")] = None
    """Pix2Vox's ShapeNet.json, ShapeNet's all.csv, or a file in either format."""
    held_out: Annotated[float, Field(ge=0, le=1), Option("FRACTION")] = 0.3
    """Fraction of the shapes without a given split that a hash puts in val and test, as 1 to 2."""
    views: Annotated[Annotated[int, Field(ge=1, le=1000)] | None, Option("N")] = None
    """Number of views of each shape."""
    style: Literal["photo", "r2n2"] | None = None
    """`photo` has random cameras, lighting and scenes; `r2n2` has 3D-R2N2's views. Default: `photo` for meshes
    and voxels."""
    templates: bool = True
    """Render 12 plain views of each mesh, by which a photo of it is recognised. Default: enabled."""
    photos: Annotated[LocalPath | None, Option("DIR")] = None
    """Photos of the meshes, as ID.jpg or ID/ANY.jpg. A mesh that has some gets them as half of its views."""
    photo_model: Annotated[ModelPath | None, Option("RUN")] = None
    """The model that finds the object in each of those photos, and estimates its camera."""
    classes: Annotated[tuple[str, ...] | None, Option("NAME")] = None
    """Convert only these classes, given by name or synset id."""
    rename_classes: ClassRenames = ()
    """New names for classes, as in `desk=table`. Other options use the old names."""
    exclude: Annotated[LocalPath | None, Option("FILE")] = None
    """A text file of shapes to omit, with an ID or a CLASS/ID on each line."""
    exclude_ids: Annotated[tuple[str, ...], Option("ID")] = ()
    """Shapes to omit, each as ID or CLASS/ID."""
    max_shapes_per_class: Annotated[PositiveInt | None, Option("N")] = None
    """Convert a random sample of at most this many shapes of each class, over all splits."""
    class_max_shapes: ClassLimits = ()
    """That limit for individual classes."""
    licence: Annotated[str, Option("TEXT")] = ""
    """The input's terms of use, for the card of each model that is trained on it."""
    weight: Annotated[PositiveFloat, Option("X")] = 1
    """How often training samples each shape, relative to the shapes of the dataset's other sources."""
    backgrounds: Annotated[LocalPath | None, Option("DIR")] = None
    """Composite each view over an image from this directory."""
    occlusion: Annotated[float, Field(ge=0, lt=1), Option("FRACTION")] = 0
    """Fraction of the object to occlude in each view."""
    altered: Annotated[Fraction, Option("PROBABILITY")] = 1
    """Probability that a view gets a background, and the probability that it is occluded."""
    finer: Annotated[LocalPath | None, Option("DIR")] = None
    """ShapeNetCore v1 or v2, or high-resolution binvox files, for resolutions 64 and 128."""
    renderings: Annotated[LocalPath | None, Option("DIR")] = None
    """3D-R2N2's views. Default: ROOT/ShapeNetRendering."""
    shapes: Annotated[PositiveInt, Option("N")] = 640
    """Number of shapes to generate."""

    @classmethod
    def get_source_keys(cls, source: str) -> list[str]:
        """Return the keys that `source` accepts."""
        unsupported_keys = set().union(*SOURCE_SPECIFIC_KEYS.values()) - SOURCE_SPECIFIC_KEYS[source]
        return [key for key in cls.model_fields if key not in unsupported_keys]

    @model_validator(mode="after")
    def check_source_settings(self) -> Self:
        if self.source != "synthetic" and self.root is None:
            raise ValueError(f"source {self.source} requires root")
        if unsupported_keys := self.model_fields_set - set(self.get_source_keys(self.source)):
            raise ValueError(f"source {self.source} does not accept {min(unsupported_keys)}")
        if bool(self.photos) != bool(self.photo_model):
            raise ValueError("photos and photo_model require each other")
        return self

    @property
    def input_directory(self) -> Path:
        """`root`, which every source but `synthetic` has."""
        assert self.root
        return self.root

    @property
    def has_photo_style(self) -> bool:
        if self.style:
            return self.style == "photo"
        return self.source in ("meshes", "voxels")

    @property
    def generates_scenes(self) -> bool:
        """Whether views get generated scenes. The images in `backgrounds` replace them."""
        return self.has_photo_style and not self.backgrounds

    @property
    def available_resolutions(self) -> list[int]:
        """The grid resolutions that are written unless `resolutions` is set."""
        if self.source in ("r2n2", "voxels") and not self.finer:
            return [PRIOR_RESOLUTION]
        return list(RESOLUTIONS)


class ConvertConfig(DatasetOptions, SourceConfig):
    """A dataset of one source. A recipe of several is converted as one ConvertConfig for each."""

    @property
    def stored_resolutions(self) -> list[int]:
        """The grid resolutions to write, ascending. They always include PRIOR_RESOLUTION."""
        if self.resolutions:
            return sorted({PRIOR_RESOLUTION, *self.resolutions})
        return self.available_resolutions

    def get_source_configs(self) -> dict[str, "ConvertConfig"]:
        return {self.source: self}


class MultiSourceConfig(DatasetOptions):
    """A recipe with the key `sources`."""

    sources: dict[SourceName, SourceConfig | None]
    """By name. A source that is None is omitted, so that an override can disable it."""

    @model_validator(mode="after")
    def check_source_count(self) -> Self:
        if not any(self.sources.values()):
            raise ValueError("sources must name at least one source")
        return self

    def get_source_configs(self) -> dict[str, ConvertConfig]:
        """Return the config that converts each source alone, at the resolutions of this dataset."""
        sources = {name: source for name, source in self.sources.items() if source}
        shared_values = {key: getattr(self, key) for key in DatasetOptions.model_fields}
        if not self.resolutions:
            shared_values["resolutions"] = min((source.available_resolutions for source in sources.values()), key=len)
        return {
            name: ConvertConfig.model_validate(shared_values | source.model_dump(exclude_unset=True))
            for name, source in sources.items()
        }


class AddConfig(SourceConfig, DatasetOptions):
    """The settings of `shard add`. The order of the base classes makes DATA the first positional argument."""

    source: Literal["meshes"] = "meshes"
    out: Annotated[LocalPath, Option("DATA", is_positional=True)]
    """The dataset directory."""
    name: Annotated[SourceName, Option("NAME")] = "added"
    """The source that the meshes become, or join if the dataset has it."""
    style: Literal["photo", "r2n2"] | None = None
    """`photo` has random cameras, lighting and scenes; `r2n2` has 3D-R2N2's views. Default: `photo` if the dataset
    has scenes."""


type DatasetConfig = ConvertConfig | MultiSourceConfig
