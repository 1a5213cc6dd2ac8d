"""Preview images of occupancy grids, and contact sheets of images."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw

from cpg3d.geometry.camera import look_at
from cpg3d.geometry.surface import extract_surface
from cpg3d.rendering.rasterizer import render_mesh

TILE_SIZE = 192
"""Width and height of a preview, in pixels."""
CAPTION_HEIGHT = 20
"""In pixels."""
MAX_CAPTION_LENGTH = 60
FRONT_CAMERA = look_at(azimuth=-35, elevation=25, distance=2.1)
BACK_CAMERA = look_at(azimuth=145, elevation=25, distance=2.1)


def render_grid(occupancy: np.ndarray, level: float = 0.5, camera: np.ndarray = FRONT_CAMERA) -> Image.Image:
    """Render the surface of `occupancy > level`, (N, N, N), as an RGBA image of `TILE_SIZE` pixels."""
    return render_mesh(extract_surface(occupancy, level), camera, TILE_SIZE)


def tile_images(rows: Sequence[Sequence[Image.Image]], captions: Sequence[Sequence[str]] = ()) -> Image.Image:
    """Arrange `rows` of square RGBA images on a white RGB sheet. `captions`, if given, has one for each image."""
    row_height = TILE_SIZE + CAPTION_HEIGHT if captions else TILE_SIZE
    column_count = max(len(row) for row in rows)
    sheet = Image.new("RGBA", (TILE_SIZE * column_count, row_height * len(rows)), "white")
    for row_index, row in enumerate(rows):
        for column_index, image in enumerate(row):
            left = column_index * TILE_SIZE
            top = row_index * row_height
            sheet.alpha_composite(image.resize((TILE_SIZE, TILE_SIZE)), (left, top))
            if captions:
                sheet.paste(_render_caption(captions[row_index][column_index]), (left, top + TILE_SIZE))
    return sheet.convert("RGB")


def _render_caption(text: str) -> Image.Image:
    caption = Image.new("RGBA", (TILE_SIZE, CAPTION_HEIGHT), "white")
    ImageDraw.Draw(caption).text((4, 2), text[:MAX_CAPTION_LENGTH], "black", font_size=13)
    return caption
