"""Tells a JPEG that lacks only its end marker, as some cameras write, from one that is cut short.

Given a marker, libjpeg fills whatever is missing with grey, and Pillow does not report that.
"""

import random
import re
from io import BytesIO

from PIL import Image

_END = b"\xff\xd9"
_MARKER = re.compile(rb"\xff([^\x00\xd0-\xd8\xff])")  # of those that have a length, or the end
_START_OF_SCAN = b"\xda"
_COEFFICIENTS = 64
# Bytes that decode to something, also after whichever restart marker is due.
_NOISE = b"".join(
    bytes(random.Random(number).choices(range(255), k=256)) + bytes([0xFF, 0xD0 + number % 8])
    for number in range(9)
)


def decode_unterminated(file: bytes) -> Image.Image | None:
    """None unless it is whole: it has every scan, and no pixel depends on what follows it."""
    file = file.removesuffix(b"\xff")
    try:
        image, other = (
            Image.open(BytesIO(file + ending), formats=["JPEG"]) for ending in (_END, _NOISE + _END)
        )
        if _finished_coefficients(file) < _COEFFICIENTS * len(image.getbands()):
            return None
        return image if image.tobytes() == other.tobytes() else None
    except (OSError, ValueError):
        return None


def _finished_coefficients(file: bytes) -> int:
    """Of a block of each component: how many have a scan that gives their last bit."""
    count = position = 0
    while marker := _MARKER.search(file, position):
        start = marker.end()
        position = start + int.from_bytes(file[start : start + 2])
        if marker[1] == _START_OF_SCAN and start + 2 < position <= len(file):
            first, last, bits = file[position - 3 : position]
            if not bits & 0xF:
                count += file[start + 2] * (last - first + 1)
    return count
