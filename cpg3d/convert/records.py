"""The records that a source passes to the build: an entry for each shape, and the shape's loaded grids and views."""

import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
from PIL import Image

from cpg3d.convert.axes import Axes
from cpg3d.formats.discovery import raise_unreadable_directory

PHOTO_TAG = "photo"
"""The tag of a view that is a user's photo of a mesh. Such views are a shape's first."""


def encode_png(image: Image.Image) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "PNG", compress_level=2)
    return buffer.getvalue()


def resize_png(png: bytes, width: int | None) -> bytes:
    """Scale an image to `width`, unless that is None. Cameras are normalized, so they stay valid."""
    image = Image.open(io.BytesIO(png))
    if width is None or image.width == width:
        return png
    # The squares of stacked templates are resized separately, so that none bleeds into the next.
    squares = [image.crop((0, top, image.width, top + image.width)) for top in range(0, image.height, image.width)]
    return encode_png(Image.fromarray(np.concatenate([square.resize((width, width)) for square in squares])))


@dataclass(frozen=True)
class EncodedView:
    """One square RGBA image of a shape."""

    png: bytes
    image_size: int
    object_fill: float
    """The longer edge of the object's bounding box, as a fraction of `image_size`."""
    camera: np.ndarray | None = None
    """The (3, 4) projection matrix from the grid to the image, if it is known."""
    tags: tuple[str, ...] = ()
    """The evaluation subsets that contain this view."""

    @classmethod
    def from_image(cls, image: Image.Image, camera: np.ndarray | None = None, png: bytes | None = None) -> Self:
        """Measure and encode `image`. If `png` holds the image's original file, it is stored unchanged."""
        if png is None:
            png = encode_png(image)
        left, top, right, bottom = image.getbbox() or (0, 0, 0, 0)
        object_fill = max(right - left, bottom - top) / image.width
        return cls(png=png, image_size=image.width, object_fill=object_fill, camera=camera)

    def resize(self, image_size: int) -> Self:
        return replace(self, png=resize_png(self.png, image_size), image_size=image_size)


@dataclass(frozen=True)
class LoadedShape:
    """The grids and views of one shape, in memory."""

    grids: dict[int, np.ndarray]
    """A boolean (N, N, N) grid for each resolution N."""
    views: list[EncodedView]
    view_errors: Sequence[str] = ()
    """An error message for each view that could not be read."""
    dependencies: Sequence[Path] = ()
    """Paths that were read or probed while loading, in addition to `ShapeEntry.inputs`."""
    missing_textures: Sequence[str] = ()
    origin: dict[str, Any] = field(default_factory=dict)
    """For a mesh file, the result of `describe_mesh_origin`."""
    templates: bytes | None = None
    """For a mesh file, one PNG with its template views stacked vertically."""


@dataclass(frozen=True)
class ShapeEntry:
    """A shape that has not been loaded yet. Entries are pickled and sent to worker processes."""

    category: str
    """If empty, the class is assigned by clustering the grids."""
    id: str
    split: str | None
    """If None, the split is derived from `seed`."""
    load: Callable[[], LoadedShape]
    """Raises `UserError` on invalid input."""
    inputs: list[Path] = field(default_factory=list)
    """Files and directories whose modification invalidates the shape's staged file."""
    class_directory: str = ""
    """The class's name in the input, such as a synset id."""
    seed: int | None = None
    """The hash that determines the shape's split and cameras. If None, the hash of `id` is used."""
    axes: Axes | None = None
    """The axes of the mesh file `inputs[0]`. None for other sources, and if the id names no single file."""

    @classmethod
    def from_unreadable_directory(cls, category: str, directory: Path, cause: str) -> Self:
        """Return an entry that fails to load, so that a `directory` that cannot be listed is reported as rejected."""
        return cls(
            category=category,
            id=directory.name,
            split="unknown",
            load=partial(raise_unreadable_directory, directory, cause),
            inputs=[directory],
        )
