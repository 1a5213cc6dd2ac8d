"""Restore the end-of-image (EOI) marker of a JPEG file, which some cameras omit. The syntax is in ITU-T T.81, B.2."""

import io
import re

from PIL import Image

END_OF_IMAGE = b"\xff\xd9"
START_OF_SCAN = b"\xff\xda"
DEFINE_RESTART_INTERVAL = b"\xff\xdd"
MARKER = re.compile(rb"\xff[^\x00\xff]")
NON_RESTART_MARKER = re.compile(rb"\xff[^\x00\xff\xd0-\xd7]")
COEFFICIENTS_PER_BLOCK = 64
PADDINGS = (b"\x00" * 32, b"\xb6" * 32)
"""Two different continuations of a scan, without markers. Each is longer than the decoder's lookahead."""
COMPARISON_SIZE = 2048
"""Larger images may be decoded at a reduced size for the comparison of `PADDINGS`."""


def restore_end_marker(content: bytes, component_count: int, is_progressive: bool) -> bytes | None:
    """Return `content` with an EOI marker after its last scan, or None if it has one, or if image data is missing.

    libjpeg fills in whatever is missing before an EOI marker, so adding one to every file would hide truncation.
    The image data is complete if the decoded pixels do not depend on the bytes that follow it.
    """
    try:
        end_offset = _find_last_scan_end(content, component_count)
        if end_offset is None or content.startswith(END_OF_IMAGE, end_offset):
            return None
        # Drop any vendor data after the image, and the first byte of an incomplete marker.
        content = content[:end_offset].rstrip(b"\xff")
        # The decoder returns a progressive image only after the marker.
        terminator = END_OF_IMAGE if is_progressive else b""
        first_pixels, second_pixels = (_decode_pixels(content + padding + terminator) for padding in PADDINGS)
    except (OSError, ValueError):
        return None
    return content + END_OF_IMAGE if first_pixels == second_pixels else None


def _find_last_scan_end(content: bytes, component_count: int) -> int | None:
    """Return the offset of the first marker after the last scan, or else the file's size. None if a scan is missing."""
    remaining_coefficient_count = component_count * COEFFICIENTS_PER_BLOCK
    marker_pattern = MARKER
    offset = 2
    while marker := marker_pattern.search(content, offset):
        if remaining_coefficient_count <= 0:
            return marker.start()
        if marker[0] == END_OF_IMAGE:
            return None
        offset = marker.end() + int.from_bytes(content[marker.end() : marker.end() + 2])
        if marker[0] == DEFINE_RESTART_INTERVAL:
            marker_pattern = NON_RESTART_MARKER
        elif marker[0] == START_OF_SCAN:
            remaining_coefficient_count -= _count_completed_coefficients(content[marker.end() + 2 : offset])
    return len(content) if remaining_coefficient_count <= 0 else None


def _count_completed_coefficients(scan_header: bytes) -> int:
    """Return the number of coefficients, over all components, whose last bit is in this scan."""
    component_count, *_, first_coefficient, last_coefficient, bit_positions = scan_header
    lowest_bit = bit_positions & 0x0F
    return component_count * (last_coefficient - first_coefficient + 1) if lowest_bit == 0 else 0


def _decode_pixels(content: bytes) -> bytes:
    with Image.open(io.BytesIO(content), formats=["JPEG"]) as image:
        image.draft(None, (COMPARISON_SIZE, COMPARISON_SIZE))
        return image.tobytes()
