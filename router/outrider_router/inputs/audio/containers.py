"""Checks an audio file's container for what FFmpeg would misread."""

import re
import struct

from outrider_router.errors import AudioError

_MAX_WAV_CHUNKS = 1000
_MAX_STRAY_BYTES = 1024  # after a WAV's chunks: padding, or an ID3v1 tag


def checked_content(content: bytes) -> bytes:
    """What to give to FFmpeg. Raises `AudioError`."""
    content = _without_foreign_tag(content)
    _check_wav(content)
    return content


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
