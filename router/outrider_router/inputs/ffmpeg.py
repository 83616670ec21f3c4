"""Opens a client's audio or video with FFmpeg: from memory, and with no way to anything else."""

import io
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

from outrider_router.errors import MediaError

if TYPE_CHECKING:
    from av.container import InputContainer

_CONTAINERS = frozenset(
    b"moov hoov trak mdia minf stbl edts dinf tref udta ilst mvex moof traf wave sinf".split()
)
_COUNT_OFFSETS = {b"stsz": 8, b"stz2": 8, b"trun": 4}
_COMPRESSED_HEADER = b"cmov"
_MAX_DEPTH = 12  # FFmpeg stops before
_MAX_BOXES = 1 << 20
_MAX_INDEXED_PACKETS = 1 << 22  # a day of AAC, or ten hours with video


class Formats(NamedTuple):
    """The files that are accepted as one kind of media."""

    kind: str  # for messages, as is `names`
    names: str
    error: type[MediaError]
    # FFmpeg picks a demuxer by the content, and those of playlists open what the content names.
    demuxers: str
    probed_codecs: str  # it decodes a little of each such stream as it opens a file
    options: dict[str, str]


@contextmanager
def opened(content: bytes, formats: Formats) -> Iterator["InputContainer"]:
    """Raises `formats.error`, also for what FFmpeg raises within the block."""
    import av  # here, so that other models do not load FFmpeg

    if not content:
        raise formats.error("the file is empty")
    _check_mp4(content, formats.error)
    options = formats.options | {
        "format_whitelist": formats.demuxers,
        "protocol_whitelist": "none",
        "codec_whitelist": formats.probed_codecs,
    }
    file = io.BytesIO(content)
    try:
        container = av.open(file, "r", container_options=options, metadata_errors="ignore")
    except (av.FFmpegError, ValueError, OSError):
        raise formats.error(
            "the file's MP4 index is missing or damaged; it may be cut short"
            if content[4:8] == b"ftyp"
            else f"the file cannot be read as {formats.kind}; send {formats.names}"
        ) from None
    with file, container:
        try:
            yield container
        except (av.FFmpegError, ValueError, OSError):
            raise formats.error(f"the file's {formats.kind} is damaged") from None


def _check_mp4(content: bytes, error: type[MediaError]) -> None:
    """FFmpeg indexes each packet that the file claims, in about 40 bytes and without a limit.

    So a few wrong bytes in a header would cost gigabytes.
    """
    packets, max_packets = 0, min(len(content), _MAX_INDEXED_PACKETS)
    headers, is_fragmented = 0, False
    for number, (kind, body) in enumerate(_boxes(memoryview(content), _MAX_DEPTH)):
        if offset := _COUNT_OFFSETS.get(kind):
            packets += int.from_bytes(body[offset : offset + 4])
        if kind == _COMPRESSED_HEADER or number > _MAX_BOXES or packets > max_packets:
            raise error("the file's MP4 index is damaged or too large")
        headers += kind == b"ftyp"
        is_fragmented |= kind == b"moof"
    if headers > 1 and not is_fragmented:  # FFmpeg would read only the first
        raise error("the file is several MP4 files joined; send them one by one")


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
