"""Random colours, and procedural textures for floors, walls and upholstery.

Each pattern generator takes a `palette`, (PALETTE_SIZE, 3), and returns a tile, (TEXTURE_SIZE, TEXTURE_SIZE, 3) sRGB.
"""

import colorsys
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageDraw
from scipy import ndimage

TEXTURE_SIZE = 128
"""Width and height of a tile, in texels."""
TEXTURE_COUNT = 600
"""The number of distinct tiles."""
PALETTE_SIZE = 5


class HsvRanges(NamedTuple):
    """The minimum and maximum of each HSV component."""

    hue: tuple[float, float]
    saturation: tuple[float, float]
    value: tuple[float, float]


COLOUR_FAMILIES = (
    HsvRanges(hue=(0, 1), saturation=(0, 0.07), value=(0.8, 1)),  # white
    HsvRanges(hue=(0, 1), saturation=(0, 0.25), value=(0.04, 0.25)),  # black
    HsvRanges(hue=(0, 1), saturation=(0, 0.2), value=(0.25, 0.8)),  # grey
    HsvRanges(hue=(0.04, 0.13), saturation=(0.2, 0.75), value=(0.25, 0.9)),  # wood
    HsvRanges(hue=(0, 1), saturation=(0.2, 0.95), value=(0.25, 0.95)),  # any saturated colour
)
"""Sampled uniformly, so that neutral and wood colours dominate, as they do in interiors."""
NEUTRAL_FAMILY_COUNT = 4
"""The first families are the colours of metal, wood and paint, of which frames are made."""


def sample_colour(rng: Generator, families: Sequence[HsvRanges] = COLOUR_FAMILIES) -> np.ndarray:
    """Return a random colour, (3,) sRGB in [0, 1]."""
    family = families[int(rng.integers(len(families)))]
    hue = rng.uniform(*family.hue)
    saturation = rng.uniform(*family.saturation)
    value = rng.uniform(*family.value)
    return np.array(colorsys.hsv_to_rgb(hue, saturation, value), np.float32)


def sample_palette(rng: Generator, colour_count: int) -> np.ndarray:
    """Return random colours, (colour_count, 3) sRGB in [0, 1]."""
    return np.stack([sample_colour(rng) for _ in range(colour_count)])


def sample_texture(rng: Generator, coordinates: np.ndarray) -> np.ndarray:
    """Return the colours, (n, 3), of a random texture at `coordinates`, (n, 2) in world units.

    The tile's scale, offset and orientation are random. It repeats about every two units.
    """
    tile = _generate_tile(int(rng.integers(TEXTURE_COUNT)))
    texels_per_unit = TEXTURE_SIZE * np.exp(rng.uniform(-1.5, 0.3))
    offset = rng.uniform(0, TEXTURE_SIZE)
    rows, columns = (np.floor(coordinates * texels_per_unit + offset).astype(int) % TEXTURE_SIZE).T
    if rng.choice([False, True]):
        rows, columns = columns, rows
    return tile.reshape(-1, 3).take(rows * TEXTURE_SIZE + columns, axis=0) / np.float32(255)


def sample_surface_texture(rng: Generator, points: np.ndarray, normals: np.ndarray) -> np.ndarray:
    """Return the colours, (n, 3), of a random texture on a surface at `points` with `normals`, both (n, 3)."""
    # Box mapping: drop the coordinate along the normal's dominant axis.
    x, y, z = points.T
    dominant_axes = np.abs(normals).argmax(axis=1)
    coordinates = np.stack([np.where(dominant_axes == 0, z, x), np.where(dominant_axes == 1, z, y)], axis=1)
    return sample_texture(rng, coordinates)


@cache
def _generate_tile(index: int) -> np.ndarray:
    """Return tile `index`, (TEXTURE_SIZE, TEXTURE_SIZE, 3) uint8. It is cached, since it costs more than a view."""
    rng = np.random.default_rng(index)
    palette = sample_palette(rng, PALETTE_SIZE)
    generate_pattern = PATTERN_GENERATORS[index % len(PATTERN_GENERATORS)]
    return (255 * generate_pattern(rng, palette).clip(0, 1)).astype(np.uint8)


def _generate_noise(rng: Generator, row_sigma: float, column_sigma: float) -> np.ndarray:
    """Return tileable Gaussian-filtered noise with zero mean and unit variance. The sigmas are in texels."""
    spectrum = np.fft.fft2(rng.normal(size=(TEXTURE_SIZE, TEXTURE_SIZE)))
    noise = np.fft.ifft2(ndimage.fourier_gaussian(spectrum, (row_sigma, column_sigma))).real
    return (noise - noise.mean()) / noise.std()


def _generate_bricks(rng: Generator, palette: np.ndarray) -> np.ndarray:
    """Generate rectangles with joints: bricks, planks or tiles."""
    height = 2 ** int(rng.integers(3, 6))
    width = 2 ** int(rng.integers(4, 8))
    rows, columns = np.indices((TEXTURE_SIZE, TEXTURE_SIZE))
    is_staggered = rng.integers(2)
    if is_staggered:
        columns = (columns + rows // height * (width // 2)) % TEXTURE_SIZE
    brick_weights = rng.random((TEXTURE_SIZE, TEXTURE_SIZE))[rows // height, columns // width]
    contrast = rng.random() ** 2
    colours = palette[0] + (brick_weights * contrast)[..., None] * (palette[1] - palette[0])
    is_joint = (rows % height == 0) | (columns % width == 0)
    colours[is_joint] *= rng.uniform(0.3, 1.3)
    grain = _generate_noise(rng, row_sigma=0.5, column_sigma=rng.uniform(1, 10))
    return colours * (1 + 0.06 * grain)[..., None]


def _generate_blobs(rng: Generator, palette: np.ndarray) -> np.ndarray:
    """Generate quantized noise: stone or foliage, or, if it is made symmetric, carpet or wallpaper."""
    sigma = rng.uniform(1, 6)
    noise = _generate_noise(rng, sigma, sigma)
    detail_weight = rng.uniform(0, 0.6)
    noise = noise + detail_weight * _generate_noise(rng, 0.7, 0.7)
    if rng.random() < 0.6:
        noise = noise + noise[::-1] + noise[:, ::-1] + noise[::-1, ::-1]
    # The offset makes the values positive, so that truncation gives levels of equal width.
    levels = (noise / noise.std() * rng.uniform(0.4, 1.5) + 10).astype(int)
    colour_count = rng.integers(2, len(palette))
    return palette[levels % colour_count]


def _generate_stripes(rng: Generator, palette: np.ndarray) -> np.ndarray:
    """Generate eight stripes, or a plaid of them."""
    stripes = palette[rng.integers(3, size=8)].repeat(TEXTURE_SIZE // 8, axis=0)
    cross_stripe_weight = rng.choice([0, 0.5])
    return stripes[:, None] + cross_stripe_weight * (stripes - stripes[:, None])


def _generate_grain(rng: Generator, palette: np.ndarray) -> np.ndarray:
    """Generate one colour with fine noise: wood, plaster or cloth."""
    row_sigma = rng.uniform(0.4, 2)
    column_sigma = int(rng.choice([1, 12]))
    noise = _generate_noise(rng, row_sigma, column_sigma) + _generate_noise(rng, 8, 8)
    return palette[0] * (1 + rng.uniform(0.01, 0.12) * noise[..., None])


def _generate_overlapping_shapes(rng: Generator, palette: np.ndarray) -> np.ndarray:
    """Generate rectangles and ellipses of decreasing size, which resemble distant clutter."""
    image = Image.new("RGB", (TEXTURE_SIZE, TEXTURE_SIZE), tuple((255 * palette[0]).astype(int)))
    draw = ImageDraw.Draw(image)
    shape_count = rng.integers(10, 150)
    sizes = TEXTURE_SIZE / 2 * rng.random(shape_count) ** 3
    for size in np.sort(sizes)[::-1]:
        top_left = rng.uniform(-10, TEXTURE_SIZE, 2)
        colour = tuple((255 * sample_colour(rng)).astype(int))
        bottom_right = top_left + 2 + size * rng.uniform(0.2, 1.5, 2)
        if rng.random() < 0.7:
            draw.rectangle([*top_left, *bottom_right], colour)
        else:
            draw.ellipse([*top_left, *bottom_right], colour)
    return np.asarray(image) / 255


PATTERN_GENERATORS = (
    _generate_bricks,
    _generate_bricks,
    _generate_blobs,
    _generate_blobs,
    _generate_stripes,
    _generate_grain,
    _generate_grain,
    _generate_overlapping_shapes,
)
"""Tiles cycle through these, so a repeated entry is twice as frequent."""
