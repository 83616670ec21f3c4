"""Checks a file's container for what FFmpeg would misread, or read at great cost."""

import re
import struct
from collections.abc import Iterator

from outrider_router.errors import AudioError

_CONTAINERS = frozenset(
    b"moov hoov trak mdia minf stbl edts dinf tref udta ilst mvex moof traf wave sinf".split()
)
_COUNT_OFFSETS = {b"stsz": 8, b"stz2": 8, b"trun": 4}
_COMPRESSED_HEADER = b"cmov"
_MAX_DEPTH = 12  # FFmpeg stops before
_MAX_BOXES = 1 << 20
_MAX_INDEXED_PACKETS = 1 << 22  # a day of AAC, or ten hours with video
_MAX_WAV_CHUNKS = 1000
_MAX_STRAY_BYTES = 1024  # after a WAV's chunks: padding, or an ID3v1 tag


def checked_content(content: bytes) -> bytes:
    """What to give to FFmpeg. Raises `AudioError`."""
    if not content:
        raise AudioError("the file is empty")
    content = _without_foreign_tag(content)
    _check_wav(content)
    _check_mp4(content)
    return content


def is_mp4(content: bytes) -> bool:
    return content[4:8] == b"ftyp"


def _without_foreign_tag(content: bytes) -> bytes:
    """Some taggers put an ID3 tag before any file, and FFmpeg may then take it for an MP3."""
    if content.startswith(b"ID3"):
        end = 10 + sum(byte << 7 * place for place, byte in enumerate(content[9:5:-1]))
        if content[end : end + 4] in (b"fLaC", b"RIFF"):
            return content[end:]
    return content


def _check_wav(content: bytes) -> None:
    """FFmpeg stops at the length in the header, so audio after that would be lost in silence."""
    if content[:4] != b"RIFF" or content[8:12] != b"WAVE":
        return
    start, has_data = 12, False
    for _ in range(_MAX_WAV_CHUNKS):
        if len(content) - start <= _MAX_STRAY_BYTES:
            return
        kind, size = struct.unpack_from("<4sI", content, start)
        if has_data and kind.startswith(b"ID3"):
            return
        if has_data and (kind == b"RIFF" or not re.fullmatch(rb"[\w ]{4}", kind)):
            raise AudioError(
                f"the WAV has {len(content) - start} bytes beyond the length in its header; "
                "it may be several files joined, or a recording that was not closed"
            )
        if kind == b"data" and not size:  # a stream's length is not known, and all is read
            return
        has_data |= kind == b"data"
        start += 8 + size
        start += size % 2 and content[start : start + 1] == b"\0"  # not all writers pad


def _check_mp4(content: bytes) -> None:
    """FFmpeg indexes each packet that the file claims, in about 40 bytes and without a limit.

    So a few wrong bytes in a header would cost gigabytes.
    """
    packets, max_packets = 0, min(len(content), _MAX_INDEXED_PACKETS)
    headers, is_fragmented = 0, False
    for number, (kind, body) in enumerate(_boxes(memoryview(content), _MAX_DEPTH)):
        if offset := _COUNT_OFFSETS.get(kind):
            packets += int.from_bytes(body[offset : offset + 4])
        if kind == _COMPRESSED_HEADER or number > _MAX_BOXES or packets > max_packets:
            raise AudioError("the file's MP4 index is damaged or too large")
        headers += kind == b"ftyp"
        is_fragmented |= kind == b"moof"
    if headers > 1 and not is_fragmented:  # FFmpeg would read only the first
        raise AudioError("the file is several MP4 files joined; send them one by one")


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
