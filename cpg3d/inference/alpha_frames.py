"""Detect an alpha channel that outlines the picture and not its object: a window's shadow, padding or round corners."""

import numpy as np
from PIL import Image

ANALYSIS_SIZE = 256
"""The alpha channel is analysed at this width and height."""
MIN_OPAQUE_ALPHA = 0.9
"""A pixel is opaque if it has at least this fraction of the image's highest alpha."""
MAX_CORNER_RADIUS = 0.2
"""The largest corner radius of a rectangular frame, as a fraction of each side."""
MIN_SHAPE_AGREEMENT = 0.98
"""The fraction of the pixels that must agree with a rectangle or an ellipse."""
MIN_SHADOW_FRACTION = 0.08
"""A frame has a shadow if the translucent area is at least this fraction of the opaque area."""
COLOUR_TOLERANCE = 16
"""The largest difference in any 8-bit channel between a pixel of a plain background and its median."""
MIN_PLAIN_FRACTION = 0.6
"""The fraction of the frame's periphery that a plain background covers. A title bar or a toolbar covers the rest."""
MIN_OBJECT_FRACTION = 0.08
"""The fraction of the frame's centre that an object covers. A cabinet's handles cover less."""
CENTRE_RADIUS = 0.6
"""The radius of the frame's centre, as a fraction of its half-size."""
PERIPHERY_RADIUS = 0.85
"""The inner radius of the frame's periphery, as a fraction of its half-size."""


def is_alpha_frame(image: Image.Image) -> bool:
    """Return whether the opaque region of the RGBA `image` is a picture that contains the object.

    The cut-out of a cabinet or a ball is a rectangle or an ellipse too, so the outline alone is not sufficient.
    """
    pixels = np.asarray(image.resize((ANALYSIS_SIZE, ANALYSIS_SIZE), Image.Resampling.NEAREST))
    alpha = pixels[..., 3]
    if not alpha.any():
        return False
    is_opaque = alpha >= MIN_OPAQUE_ALPHA * alpha.max()
    has_shadow = ((alpha > 0) & ~is_opaque).sum() >= MIN_SHADOW_FRACTION * is_opaque.sum()

    rows, columns = np.nonzero(is_opaque)
    region = np.s_[rows.min() : rows.max() + 1, columns.min() : columns.max() + 1]
    is_opaque = is_opaque[region]
    colours = pixels[region][..., :3]
    if not np.ptp(colours[is_opaque], axis=0).any():
        return False
    height, width = is_opaque.shape
    spans_image = ANALYSIS_SIZE in (height, width)

    y, x = np.abs(np.meshgrid(np.linspace(-1, 1, height), np.linspace(-1, 1, width), indexing="ij"))
    if _is_rectangle(is_opaque, x, y):
        return has_shadow or spans_image or _has_object_on_plain_background(colours, is_opaque, np.maximum(x, y))
    radii = np.hypot(x, y)
    is_ellipse = (is_opaque == (radii <= 1)).mean() >= MIN_SHAPE_AGREEMENT
    return is_ellipse and spans_image and _has_object_on_plain_background(colours, is_opaque, radii)


def flatten_alpha(image: Image.Image) -> Image.Image:
    """Composite the RGBA `image` over white, with its highest alpha scaled to opaque."""
    alpha = image.getchannel("A")
    max_alpha = int(np.asarray(alpha).max())
    flattened = Image.new("RGB", image.size, "white")
    flattened.paste(image, mask=alpha.point(lambda value: min(255, value * 255 // max_alpha)))
    return flattened.convert("RGBA")


def _is_rectangle(is_opaque: np.ndarray, x: np.ndarray, y: np.ndarray) -> bool:
    """`x` and `y` are each pixel's distances from the centre, which are 1 at the edges."""
    is_corner = np.minimum(x, y) > 1 - 2 * MAX_CORNER_RADIUS
    is_near_edge = np.maximum(x, y) > 0.95
    regions = (~is_corner, ~is_corner & is_near_edge)
    return all(region.any() and is_opaque[region].mean() >= MIN_SHAPE_AGREEMENT for region in regions)


def _has_object_on_plain_background(colours: np.ndarray, is_opaque: np.ndarray, radii: np.ndarray) -> bool:
    is_periphery = is_opaque & (radii > PERIPHERY_RADIUS)
    background = np.median(colours[is_periphery], axis=0)
    is_background = np.abs(colours - background).max(axis=-1) <= COLOUR_TOLERANCE
    if is_background[is_periphery].mean() < MIN_PLAIN_FRACTION:
        return False
    return bool(1 - is_background[radii < CENTRE_RADIUS].mean() >= MIN_OBJECT_FRACTION)
