"""Decodes an audio file from memory, a little at a time, to mono samples at the model's rate."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from outrider_router.errors import AudioError
from outrider_router.inputs.audio.mp4_index import claimed_packets

if TYPE_CHECKING:
    import av

Samples = NDArray[np.float32]  # mono, from -1 to 1
SAMPLE_RATE = 16_000

_FORMATS = "WAV, MP3, FLAC, Ogg, M4A or WebM"
_CODECS = (
    *("mp3float", "mp2", "flac", "vorbis", "opus", "speex", "aac", "alac", "ac3", "eac3"),
    *(
        f"pcm_{kind}{order}"
        for kind in ("s16", "s24", "s32", "f32", "f64")
        for order in ("le", "be")
    ),
    *("pcm_u8", "pcm_alaw", "pcm_mulaw", "adpcm_ms", "adpcm_ima_wav", "gsm_ms", "amrnb", "amrwb"),
)
# FFmpeg picks a demuxer by the content, and those of playlists open what the content names.
# It also decodes a little of each stream as it opens a file, so video and covers are left out.
_OPTIONS = {
    "format_whitelist": "wav,mp3,flac,ogg,mov,matroska",
    "protocol_whitelist": "none",
    "codec_whitelist": ",".join(_CODECS),
    # Together these decode a WAV four times as fast: larger packets, not searched for other codecs.
    "max_size": "16384",
    "max_probe_packets": "0",
}
_MAX_AMPLITUDE = 2**32  # some programs write integers' values as floats
_RATES = range(1000, 768_001)
_PACKETS_PER_STEP = 2000
_PACKETS_PER_PROBE = 61  # a prime, so that it falls in with no pattern of packet sizes
_MAX_ESTIMATE_ERROR = 0.1
_MAX_BAD_PACKETS = 8
_MAX_INDEXED_PACKETS = 1 << 22  # a day of AAC, or ten hours with video


class AudioFile:
    """Its methods are generators whose steps are short, so that a caller can stop between them.

    They raise `AudioError`. The times in its headers are never read: they may be absent or wrong.
    """

    def __init__(self, content: bytes, max_seconds: int) -> None:
        self._content, self._max_seconds = content, max_seconds

    def samples(self) -> Iterator[Samples]:
        """The whole recording in pieces of about a second, with its channels averaged."""
        count = 0
        for frame in _resampled(self._frames()):
            count += frame.samples
            self._check_seconds(count / SAMPLE_RATE)
            channels = frame.to_ndarray().reshape(frame.samples, -1).astype(np.float32, copy=False)
            sane = np.where(np.abs(channels) < _MAX_AMPLITUDE, channels, 0)  # NaN is not
            yield reduce(np.add, sane.T) / channels.shape[1]

    def check_length(self) -> Iterator[None]:
        """Refuses a recording that is too long, mostly without decoding more than a few packets."""
        import av

        limit, seconds = self._max_seconds, 0.0
        with self._open() as packets:
            for count, packet in enumerate(packets, 1):
                if count % _PACKETS_PER_STEP == 0:
                    yield
                if count % _PACKETS_PER_PROBE == 2:  # the first packet may be a short one
                    self._check_seconds(seconds / (1 + _MAX_ESTIMATE_ERROR))
                    try:
                        frames = packet.decode()
                    except av.FFmpegError:
                        continue
                    seconds += _PACKETS_PER_PROBE * sum(f.samples / f.sample_rate for f in frames)
        if seconds > limit * (1 - _MAX_ESTIMATE_ERROR):
            yield from (None for _ in self.samples())

    def _check_seconds(self, seconds: float) -> None:
        if seconds > self._max_seconds:
            raise AudioError(
                f"the recording is longer than {self._max_seconds} s (--max-audio-seconds)"
            )

    @contextmanager
    def _open(self) -> Iterator[Iterator["av.Packet[av.AudioStream]"]]:
        import av  # here, so that other models do not load FFmpeg

        if not self._content:
            raise AudioError("the file is empty")
        if claimed_packets(self._content) > min(len(self._content), _MAX_INDEXED_PACKETS):
            raise AudioError("the file's MP4 index is damaged or too large")
        file = io.BytesIO(self._content)
        try:
            container = av.open(file, "r", container_options=_OPTIONS, metadata_errors="ignore")
        except (av.FFmpegError, ValueError, OSError):
            raise AudioError(f"the file cannot be read as audio; send {_FORMATS}") from None
        with file, container:
            if not container.streams.audio:
                raise AudioError("the file has no audio track")
            stream = container.streams.audio[0]
            if stream.codec_context is None or stream.codec_context.name not in _CODECS:
                raise AudioError(f"the audio's codec is not supported; send {_FORMATS}")
            stream.codec_context.thread_count = 1
            try:
                yield container.demux(stream)
            except (av.FFmpegError, ValueError, OSError):
                raise AudioError("the file's audio is damaged") from None

    def _frames(self) -> Iterator["av.AudioFrame"]:
        """A few bad packets are skipped: files that were cut or joined have them."""
        import av

        bad = good = 0
        with self._open() as packets:
            for packet in packets:
                try:
                    frames = packet.decode()
                except av.FFmpegError:
                    if (bad := bad + 1) > _MAX_BAD_PACKETS + good // 1000:
                        raise
                    continue
                good += len(frames)
                yield from frames
        if bad >= good:
            raise AudioError("the file's audio is damaged" if bad else "the file has no samples")


def _resampled(frames: Iterator["av.AudioFrame"]) -> Iterator["av.AudioFrame"]:
    """A stream may change its rate or its channels on the way, as joined MP3 files do."""
    import av

    resampler, source = av.AudioResampler(), None
    try:
        for frame in frames:
            if (form := (frame.sample_rate, frame.format.name, frame.layout.name)) != source:
                if frame.sample_rate not in _RATES:
                    raise AudioError(
                        f"the sample rate is {frame.sample_rate} Hz; "
                        f"it must be from {_RATES[0]} to {_RATES[-1]}"
                    )
                yield from resampler.resample(None)
                source = form
                resampler = av.AudioResampler("flt", rate=SAMPLE_RATE, frame_size=SAMPLE_RATE)
            frame.pts = None
            yield from resampler.resample(frame)
        yield from resampler.resample(None)
    except av.FFmpegError:
        raise AudioError("the audio cannot be resampled; it may have too many channels") from None
