"""Reads how many packets an MP4 file claims to have.

FFmpeg builds an index of about 40 bytes for each as it opens the file, and has no option to limit
that. So a few wrong bytes in a header would cost gigabytes.
"""

import math
import struct
from collections.abc import Iterator

_CONTAINERS = frozenset(
    b"moov hoov trak mdia minf stbl edts dinf tref udta ilst mvex moof traf wave sinf".split()
)
_COUNT_OFFSETS = {b"stsz": 8, b"stz2": 8, b"trun": 4}
_COMPRESSED_HEADER = b"cmov"
_MAX_DEPTH = 12  # FFmpeg stops before
_MAX_BOXES = 1 << 20


def claimed_packets(content: bytes) -> float:
    """Over all tracks. Infinite if it cannot be told, and 0 for a file of another kind."""
    total = 0
    for number, (kind, body) in enumerate(_boxes(memoryview(content), _MAX_DEPTH)):
        if kind == _COMPRESSED_HEADER or number > _MAX_BOXES:
            return math.inf
        if offset := _COUNT_OFFSETS.get(kind):
            total += int.from_bytes(body[offset : offset + 4])
    return total


def _boxes(content: memoryview, depth: int) -> Iterator[tuple[bytes, memoryview]]:
    """Each box's type, and the bytes from its body's start on."""
    while len(content) >= 8 and depth:
        (size, kind), start = struct.unpack_from(">I4s", content), 8
        if size == 1:
            size, start = int.from_bytes(content[8:16]), 16
        if (size := size or len(content)) < start:
            return
        yield kind, content[start:]
        if kind in _CONTAINERS:
            yield from _boxes(content[start:size], depth - 1)
        content = content[size:]
