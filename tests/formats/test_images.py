"""Decoding image files: colour profiles, JPEG end markers and size limits."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from cpg3d.errors import CPG3DWarning, UserError
from cpg3d.formats.images import convert_mode, decode_photo, open_image

SRGB_RED = (200, 40, 40)
DISPLAY_P3_RED = (184, 56, 49)
VENDOR_TRAILER = b"\x00\x00\x01\nVendorData\xff\x3f\xff\xda\x00\x02\xff\xd9"
D50_WHITE = (0.9642, 1.0, 0.8249)
DISPLAY_P3_COLORANTS = ((0.5151, 0.2412, -0.0011), (0.2920, 0.6922, 0.0419), (0.1571, 0.0666, 0.7841))
ADOBE_RGB_COLORANTS = ((0.6097, 0.3111, 0.0195), (0.2053, 0.6257, 0.0609), (0.1492, 0.0632, 0.7446))


def encode_fixed_point(*values):
    return b"".join(struct.pack(">i", round(value * 65536)) for value in values)


def encode_xyz(values):
    return b"XYZ " + bytes(4) + encode_fixed_point(*values)


def encode_curve(function_type, *parameters):
    return b"para" + struct.pack(">4xH2x", function_type) + encode_fixed_point(*parameters)


def build_icc_profile(device_class, colour_space, connection_space, tags):
    tags = {b"wtpt": encode_xyz(D50_WHITE), **tags}
    data_offset = 132 + 12 * len(tags)
    table = struct.pack(">I", len(tags))
    data = b""
    for signature, content in tags.items():
        table += struct.pack(">4sII", signature, data_offset + len(data), len(content))
        data += content
    header = struct.pack(">I4xI", data_offset + len(data), 0x04300000) + device_class + colour_space + connection_space
    header += bytes(12) + b"acsp" + bytes(28) + encode_fixed_point(*D50_WHITE)
    return header.ljust(128, b"\0") + table + data


def build_rgb_profile(colorants, curve):
    tags = {}
    for channel, colorant in zip((b"r", b"g", b"b"), colorants, strict=True):
        tags[channel + b"XYZ"] = encode_xyz(colorant)
        tags[channel + b"TRC"] = curve
    return build_icc_profile(b"mntr", b"RGB ", b"XYZ ", tags)


def build_cmyk_profile():
    """Return a profile in which full magenta and yellow give SRGB_RED, no ink gives white, and the rest is black."""
    lab_table = np.full((2, 2, 2, 2, 3), (0, 128, 128), np.uint8)
    lab_table[0, 0, 0, 0] = (255, 128, 128)
    lab_table[0, 1, 1, 0] = (115, 128 + 62, 128 + 42)
    identity = bytes(range(256))
    lookup = b"mft1" + bytes([0, 0, 0, 0, 4, 3, 2, 0]) + encode_fixed_point(*np.eye(3).flat)
    lookup += 4 * identity + lab_table.tobytes() + 3 * identity
    return build_icc_profile(b"prtr", b"CMYK", b"Lab ", {b"A2B0": lookup})


DISPLAY_P3 = build_rgb_profile(DISPLAY_P3_COLORANTS, encode_curve(3, 2.4, 1 / 1.055, 0.055 / 1.055, 1 / 12.92, 0.04045))
ADOBE_RGB = build_rgb_profile(ADOBE_RGB_COLORANTS, encode_curve(0, 2.2))
LINEAR_GREY = build_icc_profile(b"mntr", b"GRAY", b"XYZ ", {b"kTRC": encode_curve(0, 1.0)})


def encode_image(image, file_format, **options):
    buffer = io.BytesIO()
    image.save(buffer, file_format, **options)
    return buffer.getvalue()


def decode_pixels(content):
    with open_image(io.BytesIO(content), "photo") as file:
        return np.asarray(decode_photo(file, "photo")).astype(int)


@pytest.mark.parametrize(
    ("file_format", "mode", "stored", "profile", "expected"),
    [
        *[(name, "RGB", DISPLAY_P3_RED, DISPLAY_P3, (*SRGB_RED, 255)) for name in ("JPEG", "TIFF", "WEBP", "HEIF")],
        ("PNG", "RGBA", (*DISPLAY_P3_RED, 90), DISPLAY_P3, (*SRGB_RED, 90)),
        ("PNG", "P", DISPLAY_P3_RED, DISPLAY_P3, (*SRGB_RED, 255)),
        ("JPEG", "RGB", (172, 44, 44), ADOBE_RGB, (*SRGB_RED, 255)),
        ("JPEG", "CMYK", (0, 255, 255, 0), build_cmyk_profile(), (*SRGB_RED, 255)),
        ("PNG", "LA", (55, 90), LINEAR_GREY, (128, 128, 128, 90)),
        ("PNG", "I;16", 55 * 257, LINEAR_GREY, (128, 128, 128, 255)),
        ("PNG", "L", 128, DISPLAY_P3, (128, 128, 128, 255)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_icc_profile_is_converted_to_srgb(file_format, mode, stored, profile, expected):
    content = encode_image(Image.new(mode, (16, 16), stored), file_format, icc_profile=profile, quality=100)
    assert decode_pixels(content)[8, 8] == pytest.approx(expected, abs=4)


@pytest.mark.parametrize(
    ("primaries", "transfer", "stored", "expected"),
    [
        (1, 13, SRGB_RED, SRGB_RED),
        (12, 13, DISPLAY_P3_RED, SRGB_RED),
        (9, 13, (165, 69, 49), SRGB_RED),
        (1, 8, (55, 55, 55), (128, 128, 128)),
        # ITU-R BT.2408: a 38% signal is 26 of 203 nits in PQ, and 18% of the scene's white in HLG.
        (9, 16, (97, 97, 97), (101, 101, 101)),
        (9, 18, (97, 97, 97), (118, 118, 118)),
    ],
)
def test_heic_nclx_profile_is_converted_to_srgb(primaries, transfer, stored, expected):
    options = {"color_primaries": primaries, "transfer_characteristics": transfer, "matrix_coefficients": 6}
    content = encode_image(Image.new("RGB", (16, 80), stored), "HEIF", quality=100, **options)
    assert decode_pixels(content)[-1, 8, :3] == pytest.approx(expected, abs=3)


def test_avif_nclx_profile_is_converted_to_srgb():
    content = encode_image(Image.new("RGB", (16, 16), DISPLAY_P3_RED), "AVIF", quality=100)
    content = content.replace(b"colrnclx\x00\x01", b"colrnclx\x00\x0c")
    assert decode_pixels(content)[8, 8, :3] == pytest.approx(SRGB_RED, abs=3)


@pytest.mark.parametrize("profile", [b"invalid", LINEAR_GREY], ids=["invalid", "grey"])
def test_inapplicable_icc_profile_is_ignored_with_a_warning(profile):
    content = encode_image(Image.new("RGB", (4, 4), SRGB_RED), "PNG", icc_profile=profile)
    with pytest.warns(CPG3DWarning, match="photo: its ICC profile"):
        assert tuple(decode_pixels(content)[0, 0, :3]) == SRGB_RED


def test_convert_mode_keeps_the_stored_values_of_textures_and_dataset_views():
    content = encode_image(Image.new("RGB", (4, 4), DISPLAY_P3_RED), "PNG", icc_profile=DISPLAY_P3)
    with open_image(io.BytesIO(content)) as file:
        assert convert_mode(file, "RGB").getpixel((0, 0)) == DISPLAY_P3_RED


@pytest.fixture(params=[{}, {"progressive": True}, {"restart_marker_rows": 1}], ids=str)
def jpeg(request):
    pixels = np.random.default_rng(0).integers(256, size=(12, 16, 3), dtype=np.uint8)
    return encode_image(Image.fromarray(pixels).resize((128, 96)), "JPEG", quality=90, **request.param)


@pytest.mark.parametrize("trailer", [b"", b"\xff", VENDOR_TRAILER], ids=["none", "half a marker", "vendor data"])
def test_jpeg_without_end_marker_has_the_same_pixels(jpeg, trailer):
    assert np.array_equal(decode_pixels(jpeg[:-2] + trailer), decode_pixels(jpeg))


def test_truncated_jpeg_is_rejected(jpeg):
    last_scan_offset = jpeg.rindex(b"\xff\xda")
    last_table_offset = jpeg.rindex(b"\xff\xc4")
    restart_offset = jpeg.find(b"\xff\xd2")
    for length in {len(jpeg) // 2, len(jpeg) - 12, last_scan_offset, last_table_offset, restart_offset} - {-1}:
        with pytest.raises(UserError, match="photo: "):
            decode_pixels(jpeg[:length])
    with pytest.raises(UserError, match="photo: "):
        decode_pixels(jpeg[: len(jpeg) // 2] + VENDOR_TRAILER)


@pytest.mark.parametrize("file_format", ["QOI", "PCX", "SGI", "DDS", "ICO", "TGA", "JPEG2000"])
def test_less_common_format_is_read_and_rejected_if_truncated(file_format):
    pixels = np.random.default_rng(0).integers(256, size=(32, 32, 3), dtype=np.uint8)
    content = encode_image(Image.fromarray(pixels), file_format)
    assert np.array_equal(decode_pixels(content)[..., :3], pixels)
    with pytest.raises(UserError, match="photo: "):
        decode_pixels(content[: len(content) // 2])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("side", [17_000, 60_000])
def test_image_over_the_limit_is_rejected_from_its_header(side):
    content = bytearray(encode_image(Image.new("1", (1, 1)), "PNG"))
    content[16:24] = struct.pack(">II", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    application_limit = Image.MAX_IMAGE_PIXELS
    with pytest.raises(UserError, match="over the limit of 250,000,000 pixels"):
        decode_pixels(content)
    assert application_limit == Image.MAX_IMAGE_PIXELS
