"""The example photo, and the mesh and images that the page displays."""

import base64
import io
from typing import Any, BinaryIO

import numpy as np
from PIL import Image

from cpg3d.convert.sources.synthetic import FURNITURE_GENERATORS
from cpg3d.geometry.camera import look_at
from cpg3d.geometry.mesh import Mesh
from cpg3d.inference.colouring import CameraView
from cpg3d.inference.export import encode_png
from cpg3d.inference.image_loading import decode_source
from cpg3d.inference.result import Reconstruction
from cpg3d.inference.result_preview import draw_outline, render_bank_grid
from cpg3d.rendering.rasterizer import render_mesh

PNG_COMPRESS_LEVEL = 1
"""The fastest level that compresses."""

PREVIEW_SIZE = 800
"""The maximum width and height of an uploaded photo's preview."""
PREVIEW_JPEG_QUALITY = 85
OUTLINED_VIEW_SIZE = 320

EXAMPLE_IMAGE_SIZE = 480
EXAMPLE_BODY_COLOUR = (0.75, 0.3, 0.2)
EXAMPLE_TRIM_COLOUR = (0.4, 0.28, 0.18)


def render_example_photo() -> Image.Image:
    parts = FURNITURE_GENERATORS["sofa"](np.random.default_rng(1), EXAMPLE_BODY_COLOUR, EXAMPLE_TRIM_COLOUR)
    sofa = Mesh.from_parts(list(parts)).fit_to_unit_cube()
    camera = look_at(azimuth=35, elevation=22, distance=1.8, field_of_view=40)
    return render_mesh(sofa, camera, EXAMPLE_IMAGE_SIZE)


def build_photo_preview(file: BinaryIO) -> dict[str, Any]:
    """Return the photo in `file` as a base64 `jpeg`, with its full upright `size` in pixels.

    Browsers cannot decode HEIC or TIFF, and ignore the EXIF orientation of WebP, so they do not show `file` itself.
    """
    image, full_size = decode_source(file, allow_draft=True)
    image.thumbnail((PREVIEW_SIZE, PREVIEW_SIZE))
    preview = Image.new("RGB", image.size, "white")
    preview.paste(image, mask=image)
    buffer = io.BytesIO()
    preview.save(buffer, "JPEG", quality=PREVIEW_JPEG_QUALITY)
    return {"jpeg": encode_base64(buffer.getvalue()), "size": full_size}


def render_outlined_view(camera_view: CameraView) -> Image.Image:
    size = (OUTLINED_VIEW_SIZE, OUTLINED_VIEW_SIZE)
    return draw_outline(camera_view._replace(view=camera_view.view.resize(size), mask=camera_view.mask.resize(size)))


def build_page_data(result: Reconstruction) -> dict[str, Any]:
    """Return the `pictures` field of a response. Every value is base64.

    `vertices` is (V, 9) little-endian float32: position, normal and colour. `faces` is (F, 3) little-endian uint32.
    `views` and `nearest` are lists of PNG files.
    """
    result.require_nonempty()
    mesh = result.mesh(size=1)
    centred_positions = mesh.vertices - mesh.bounds.mean(axis=0)
    vertices = np.hstack([centred_positions, mesh.vertex_normals, result.coloured_surface.vertex_colours])
    return {
        "vertices": encode_base64(vertices.astype("<f4").tobytes()),
        "faces": encode_base64(mesh.faces.astype("<u4").tobytes()),
        "views": [encode_base64_png(render_outlined_view(view)) for view in result.camera_views],
        "nearest": [encode_base64_png(render_bank_grid(shape.packed.tobytes())) for shape in result.nearest],
    }


def encode_base64(content: bytes) -> str:
    return base64.b64encode(content).decode()


def encode_base64_png(image: Image.Image) -> str:
    return encode_base64(encode_png(image, compress_level=PNG_COMPRESS_LEVEL))
