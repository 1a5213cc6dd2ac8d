"""Convert images to sRGB from an ICC profile, or from the `nclx` code points (ITU-T H.273) of HEIC and AVIF files."""

import io
import re
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageCms

ICC_MODES = {"RGB": "RGB", "GRAY": "L", "CMYK": "CMYK"}
"""The Pillow mode for each ICC colour space."""
D65_WHITE = (0.3127, 0.3290)
SRGB_PRIMARIES = 1
CHROMATICITIES = {
    SRGB_PRIMARIES: ((0.640, 0.330), (0.300, 0.600), (0.150, 0.060), D65_WHITE),
    5: ((0.640, 0.330), (0.290, 0.600), (0.150, 0.060), D65_WHITE),  # BT.601, 625 lines
    6: ((0.630, 0.340), (0.310, 0.595), (0.155, 0.070), D65_WHITE),  # BT.601, 525 lines
    9: ((0.708, 0.292), (0.170, 0.797), (0.131, 0.046), D65_WHITE),  # BT.2020
    12: ((0.680, 0.320), (0.265, 0.690), (0.150, 0.060), D65_WHITE),  # Display P3
}
"""The CIE (x, y) of red, green, blue and white, by H.273 `ColourPrimaries`. Other values are read as sRGB."""
TRANSFER_GAMMAS = {4: 2.2, 5: 2.8, 8: 1.0}
"""The exponent of each H.273 `TransferCharacteristics` that is a power function."""
PQ_TRANSFER = 16
HLG_TRANSFER = 18
PQ_WHITE = 0.58
"""The PQ signal of diffuse white (ITU-R BT.2408). Brighter values are clipped."""
HLG_WHITE = 0.75
"""The HLG signal of diffuse white."""
AVIF_HEADER_SIZE = 4096
"""The number of leading bytes that are searched for an AVIF file's `colr` box."""
ROWS_PER_CHUNK = 64
"""The number of rows that are converted to floats at a time."""


class NclxProfile(NamedTuple):
    primaries: int
    transfer: int


def apply_icc_profile(image: Image.Image, icc_profile: bytes) -> Image.Image:
    """Convert an L, RGB or CMYK `image` to sRGB. Raise ValueError if `icc_profile` cannot be applied to it."""
    try:
        profile = ImageCms.ImageCmsProfile(io.BytesIO(icc_profile))
        colour_space = profile.profile.xcolor_space.strip()
        # Editors often keep the RGB profile of an image that they convert to greyscale.
        if image.mode == "L" and colour_space == "RGB":
            image = image.convert("RGB")
        if ICC_MODES.get(colour_space) != image.mode:
            raise ValueError(f"its ICC profile is for {colour_space}, but its pixels are {image.mode}")
        return ImageCms.buildTransform(profile, ImageCms.createProfile("sRGB"), image.mode, "RGB").apply(image)
    except (OSError, ImageCms.PyCMSError) as error:
        raise ValueError("its ICC profile is invalid") from error


def read_nclx_profile(file: Image.Image) -> NclxProfile | None:
    """Return the code points of a HEIC image, or of an AVIF image that has not been loaded yet."""
    if values := file.info.get("nclx_profile"):
        return NclxProfile(values["color_primaries"], values["transfer_characteristics"])
    stream = getattr(file, "fp", None)
    if file.format == "AVIF" and stream and not stream.closed:
        # Pillow does not expose this box.
        stream.seek(0)
        if box := re.search(rb"colrnclx(..)(..)", stream.read(AVIF_HEADER_SIZE), re.DOTALL):
            return NclxProfile(int.from_bytes(box[1]), int.from_bytes(box[2]))
    return None


def apply_nclx_profile(image: Image.Image, profile: NclxProfile) -> Image.Image:
    """Convert the RGB channels of an RGB or RGBA `image` to sRGB. Colours outside its gamut are clipped."""
    primaries = profile.primaries if profile.primaries in CHROMATICITIES else SRGB_PRIMARIES
    if primaries == SRGB_PRIMARIES and profile.transfer not in (*TRANSFER_GAMMAS, PQ_TRANSFER, HLG_TRANSFER):
        return image
    linear_values = _decode_transfer(np.linspace(0, 1, 256), profile.transfer).astype(np.float32)
    matrix = np.linalg.solve(_compute_xyz_matrix(SRGB_PRIMARIES), _compute_xyz_matrix(primaries)).astype(np.float32)
    pixels = np.array(image)
    for top in range(0, image.height, ROWS_PER_CHUNK):
        chunk = pixels[top : top + ROWS_PER_CHUNK, :, :3]
        chunk[...] = np.round(255 * encode_srgb(linear_values[chunk] @ matrix.T))
    return Image.fromarray(pixels)


def _compute_xyz_matrix(primaries: int) -> np.ndarray:
    """Return the (3, 3) matrix from linear RGB to CIE XYZ."""
    x, y = np.transpose(CHROMATICITIES[primaries])
    xyz = np.stack([x, y, 1 - x - y]) / y
    return xyz[:, :3] * np.linalg.solve(xyz[:, :3], xyz[:, 3])


def _decode_transfer(signal: np.ndarray, transfer: int) -> np.ndarray:
    """Return the linear light, 1 for diffuse white, of `signal` in [0, 1]. Other SDR transfers are read as sRGB."""
    if transfer in TRANSFER_GAMMAS:
        return signal ** TRANSFER_GAMMAS[transfer]
    if transfer == PQ_TRANSFER:
        return _decode_pq(signal) / _decode_pq(np.array(PQ_WHITE))
    if transfer == HLG_TRANSFER:
        return _decode_hlg(signal) / _decode_hlg(np.array(HLG_WHITE))
    return np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)


def encode_srgb(linear: np.ndarray) -> np.ndarray:
    """Apply the sRGB transfer function to `linear`, which is clipped to [0, 1]."""
    linear = np.nan_to_num(linear).clip(0, 1)
    return np.where(linear <= 0.0031308, 12.92 * linear, 1.055 * linear ** (1 / 2.4) - 0.055)


def _decode_pq(signal: np.ndarray) -> np.ndarray:
    """Apply the PQ EOTF of ITU-R BT.2100."""
    power = signal ** (1 / 78.84375)
    return (np.maximum(power - 0.8359375, 0) / (18.8515625 - 18.6875 * power)) ** (1 / 0.1593017578125)


def _decode_hlg(signal: np.ndarray) -> np.ndarray:
    """Apply the inverse HLG OETF of ITU-R BT.2100."""
    return np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)
