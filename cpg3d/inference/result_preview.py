"""The preview image of a reconstruction."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import batched
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageChops, ImageFilter

from cpg3d.config.schema import PRIOR_RESOLUTION
from cpg3d.geometry.grids import unpack_grids
from cpg3d.geometry.mesh import Mesh
from cpg3d.inference.colouring import CameraView
from cpg3d.rendering.previews import BACK_CAMERA, FRONT_CAMERA, TILE_SIZE, render_grid, tile_images
from cpg3d.rendering.rasterizer import render_mesh

OUTLINE_COLOUR = (255, 60, 0)
COLUMN_COUNT = 3


class Tile(NamedTuple):
    image: Image.Image
    caption: str


def draw_outline(camera_view: CameraView) -> Image.Image:
    """Return a copy of the view with a one-pixel outline around the object's mask."""
    mask = camera_view.mask.point(lambda value: 255 if value > 127 else 0)
    dilated_mask = mask.filter(ImageFilter.MaxFilter(3))
    image = camera_view.view.copy()
    image.paste(OUTLINE_COLOUR, mask=ImageChops.difference(dilated_mask, mask))
    return image


@lru_cache(maxsize=256)
def render_bank_grid(packed_bytes: bytes) -> Image.Image:
    """Render the bytes of a bit-packed 32^3 grid. The image is cached, so callers must not modify it."""
    packed = np.frombuffer(packed_bytes, np.uint8).reshape(PRIOR_RESOLUTION, PRIOR_RESOLUTION, -1)
    return render_grid(unpack_grids(packed))


def compose_preview(
    mesh: Mesh, label: str, camera_views: Sequence[CameraView], nearest: Sequence[tuple[np.ndarray, str]]
) -> Image.Image:
    """Tile the first view and `mesh` from two cameras, then the nearest shapes, then the remaining views.

    `label` captions the mesh, and `nearest` has the bit-packed grid and the caption of each bank shape.
    """
    first_view, *other_views = camera_views
    rows: list[Sequence[Tile]] = [
        [
            Tile(draw_outline(first_view), "the object found"),
            Tile(render_mesh(mesh, FRONT_CAMERA, TILE_SIZE), f"{label}: front"),
            Tile(render_mesh(mesh, BACK_CAMERA, TILE_SIZE), f"{label}: back"),
        ]
    ]
    if nearest:
        rows.append([Tile(render_bank_grid(packed.tobytes()), caption) for packed, caption in nearest[:COLUMN_COUNT]])
    view_tiles = [Tile(draw_outline(view), f"photo {number}") for number, view in enumerate(other_views, start=2)]
    rows.extend(batched(view_tiles, COLUMN_COUNT))
    images = [[tile.image for tile in row] for row in rows]
    captions = [[tile.caption for tile in row] for row in rows]
    return tile_images(images, captions)
