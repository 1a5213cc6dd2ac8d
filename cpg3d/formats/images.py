"""Decoding image files and arrays to 8-bit Pillow images."""

import io
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pillow_heif
from PIL import ExifTags, Image, ImageFile, ImageOps, UnidentifiedImageError

from cpg3d.errors import wrap_errors
from cpg3d.formats.colour_profiles import apply_icc_profile, apply_nclx_profile, read_nclx_profile
from cpg3d.formats.jpeg import restore_end_marker
from cpg3d.runtime.logging import emit_warning

MAX_PIXELS = 80_000_000
"""The largest image that is converted at its full size."""
MAX_FILE_PIXELS = 250_000_000
"""The largest image that is opened. It must not exceed 4 * MAX_PIXELS, since `decode_image` halves its sides."""
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".webp", ".tif", ".tiff", ".heic", ".heif", ".hif"),
    *(".avif", ".bmp", ".gif", ".jp2", ".j2k", ".pbm", ".pgm", ".ppm", ".pnm", ".tga", ".psd", ".qoi"),
)
UNSUPPORTED_IMAGE_SUFFIXES = (
    *(".arw", ".cr2", ".cr3", ".dng", ".nef", ".nrw", ".orf", ".pef", ".raf", ".rw2", ".srw"),
    *(".eps", ".exr", ".hdr", ".jxl", ".svg"),
)
"""Camera RAW files, of which Pillow decodes at most a thumbnail, and other formats without a decoder."""
ALLOWED_FORMATS = (
    *("JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF", "BMP", "GIF", "PPM", "TGA", "JPEG2000", "PSD", "QOI", "DDS"),
    *("ICO", "ICNS", "CUR", "DIB", "PCX", "DCX", "SGI", "SUN", "XBM", "XPM", "BLP", "MSP", "FITS"),
)
"""Pillow's decoders for raster images. Its EPS decoder, for example, would run Ghostscript on the file."""
DECODING_ERRORS = (SyntaxError, ValueError, EOFError, RuntimeError)

_pixel_limit_lock = threading.RLock()

pillow_heif.register_heif_opener()


@contextmanager
def open_image(source: Path | BinaryIO, subject: str = "") -> Iterator[Image.Image]:
    """Open an image lazily. Decoding errors in the block raise a `UserError` that names `subject`, or else `source`."""
    with wrap_errors(subject or source, *DECODING_ERRORS), _override_pixel_limit():
        try:
            with _open_header(source) as image:
                _check_pixel_count(image, MAX_FILE_PIXELS)
                yield _repair_jpeg(image) if image.format in ("JPEG", "MPO") else image
        except UnidentifiedImageError:
            raise ValueError("not an image in a supported format") from None
        except Image.DecompressionBombError:
            raise ValueError(f"the image is over the limit of {MAX_FILE_PIXELS:,} pixels") from None


def is_image_file(path: Path) -> bool:
    """Return whether `path` has the suffix of a supported image, or else the header of one."""
    if path.suffix.lower() in IMAGE_SUFFIXES:
        return True
    if path.suffix.lower() in UNSUPPORTED_IMAGE_SUFFIXES or not path.is_file():
        return False
    try:
        with _open_header(path) as image:
            # TGA has no signature, so other binary files can pass for it.
            return image.format != "TGA"
    except Image.DecompressionBombError:
        return True
    except (OSError, *DECODING_ERRORS):
        return False


@contextmanager
def _override_pixel_limit() -> Iterator[None]:
    """Set Pillow's process-wide size limit to MAX_FILE_PIXELS in the block, and then restore the application's."""
    with _pixel_limit_lock:
        previous_limit = Image.MAX_IMAGE_PIXELS
        Image.MAX_IMAGE_PIXELS = MAX_FILE_PIXELS
        try:
            yield
        finally:
            Image.MAX_IMAGE_PIXELS = previous_limit


def _open_header(source: Path | BinaryIO) -> ImageFile.ImageFile:
    # Pillow only warns about an image of up to twice its limit.
    with _pixel_limit_lock, warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
        return Image.open(source, formats=ALLOWED_FORMATS)


def _repair_jpeg(image: ImageFile.ImageFile) -> Image.Image:
    """Return `image`, reopened with an end-of-image marker if only that is missing."""
    assert image.fp
    image.fp.seek(0)
    content = restore_end_marker(image.fp.read(), len(image.getbands()), is_progressive="progressive" in image.info)
    return _open_header(io.BytesIO(content)) if content else image


def _check_pixel_count(image: Image.Image, limit: int) -> None:
    if image.width * image.height > limit:
        raise ValueError(f"the image is {image.width} x {image.height}, over the limit of {limit:,} pixels")


def convert_mode(image: Image.Image, mode: str) -> Image.Image:
    """Convert `image` to the Pillow `mode`, rescaling 16-bit and float pixels. The EXIF orientation is not applied."""
    _check_pixel_count(image, MAX_PIXELS)
    if image.mode.startswith("I") and mode != "I":
        # Pillow would clip 16-bit values to 255 instead of rescaling them.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    elif image.mode == "F":
        image = convert_array_to_image(np.asarray(image))
    return image.convert(mode)


def convert_array_to_image(array: np.ndarray) -> Image.Image:
    """Convert an array of shape (H, W), (H, W, 3) or (H, W, 4): uint8, uint16, booleans, or floats in [0, 1]."""
    has_valid_shape = array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (3, 4))
    if not array.size or not has_valid_shape:
        raise ValueError(f"its shape is {array.shape}; expected (H, W), (H, W, 3) or (H, W, 4)")
    if array.dtype == bool:
        array = array * np.uint8(255)
    elif array.dtype == np.uint16:
        # Pillow has a 16-bit mode only for a single channel.
        if array.ndim == 3:
            array = (array >> 8).astype(np.uint8)
    elif array.dtype != np.uint8:
        if not 0 <= array.min() <= array.max() <= 1:
            raise ValueError(f"{array.dtype} values must be from 0 to 1, but range from {array.min()} to {array.max()}")
        array = np.round(array * 255.0).astype(np.uint8)
    return Image.fromarray(array)


def apply_exif(image: Image.Image, mode: str) -> Image.Image:
    """Convert `image` to the Pillow `mode`, and apply its EXIF orientation."""
    return _apply_orientation(convert_mode(image, mode), image)


def decode_image(file: Image.Image, mode: str) -> Image.Image:
    """Like `apply_exif`, but halve the sides of an image of over MAX_PIXELS."""
    return _apply_orientation(convert_mode(_limit_size(file), mode), file)


def decode_photo(file: Image.Image, subject: str) -> Image.Image:
    """Like `decode_image` for RGBA, and convert the colours to sRGB. `subject` names the image in a warning."""
    nclx_profile = read_nclx_profile(file)
    image = _limit_size(file)
    rgba = convert_mode(image, "RGBA")
    if icc_profile := file.info.get("icc_profile"):
        is_grey = Image.getmodebase(image.mode) == "L"
        colours = image if image.mode == "CMYK" else rgba.convert("L" if is_grey else "RGB")
        try:
            srgb = apply_icc_profile(colours, icc_profile)
        except ValueError as error:
            emit_warning(f"{subject}: {error}; its colours are read as sRGB")
        else:
            srgb.putalpha(rgba.getchannel("A"))
            rgba = srgb
    elif nclx_profile:
        rgba = apply_nclx_profile(rgba, nclx_profile)
    return _apply_orientation(rgba, file)


def _limit_size(image: Image.Image) -> Image.Image:
    _check_pixel_count(image, MAX_FILE_PIXELS)
    if image.width * image.height <= MAX_PIXELS:
        return image
    return image.resize((max(1, image.width // 2), max(1, image.height // 2)), Image.Resampling.BOX)


def _apply_orientation(converted: Image.Image, file: Image.Image) -> Image.Image:
    """Transpose `converted` in place by the EXIF orientation of `file`, from which it was converted."""
    # Drop the other tags first, since `exif_transpose` fails when it serializes malformed ones.
    converted.info = {}
    converted.getexif()[ExifTags.Base.Orientation] = file.getexif().get(ExifTags.Base.Orientation, 1)
    ImageOps.exif_transpose(converted, in_place=True)
    return converted
