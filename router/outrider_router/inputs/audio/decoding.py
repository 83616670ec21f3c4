"""Decodes an audio file from memory, a little at a time, to mono samples at the model's rate."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from outrider_router.errors import AudioError
from outrider_router.inputs import ffmpeg
from outrider_router.inputs.audio.containers import checked_content

if TYPE_CHECKING:
    import av

Samples = NDArray[np.float32]  # mono, from -1 to 1
SAMPLE_RATE = 16_000

_CODECS = (
    *("mp3float", "mp2", "flac", "vorbis", "opus", "speex", "aac", "alac", "ac3", "eac3"),
    *(
        f"pcm_{kind}{order}"
        for kind in ("s16", "s24", "s32", "f32", "f64")
        for order in ("le", "be")
    ),
    *("pcm_u8", "pcm_alaw", "pcm_mulaw", "adpcm_ms", "adpcm_ima_wav", "gsm_ms", "amrnb", "amrwb"),
)
_FORMATS = ffmpeg.Formats(
    "audio",
    "WAV, MP3, FLAC, Ogg, M4A or WebM",
    AudioError,
    demuxers="wav,mp3,flac,ogg,mov,matroska",
    probed_codecs=",".join(_CODECS),  # not those of video and covers
    # Together these decode a WAV four times as fast: larger packets, not searched for other codecs.
    options={"max_size": "16384", "max_probe_packets": "0"},
)
_MAX_AMPLITUDE = 2**32  # some programs write integers' values as floats
_RATES = range(1000, 768_001)
_PACKETS_PER_STEP = 2000
_PACKETS_PER_PROBE = 61  # a prime, so that it falls in with no pattern of packet sizes
_MAX_ESTIMATE_ERROR = 0.1
_MAX_BAD_PACKETS = 8
_MIN_HOLE_PACKETS = 4  # in bytes, of the mean packet
_MIN_HOLE_SECONDS = 0.25


class AudioFile:
    """Its methods are generators whose steps are short, so that a caller can stop between them.

    They raise `AudioError`. Times are counted in samples: a header's may be absent or wrong.
    """

    def __init__(
        self, content: bytes, max_seconds: int, limit_name: str = "--max-audio-seconds"
    ) -> None:
        self._content, self._max_seconds, self._limit_name = content, max_seconds, limit_name
        self.damaged_at: set[float] = set()  # the times at which `samples` has skipped a hole

    def samples(self) -> Iterator[Samples]:
        """The whole recording in pieces of about a second, with its channels mixed."""
        count = 0
        for frame in _resampled(self._frames()):
            count += frame.samples
            self._check_seconds(count / SAMPLE_RATE)
            channels = frame.to_ndarray().reshape(frame.samples, -1).astype(np.float32, copy=False)
            yield _mono(np.where(np.abs(channels) < _MAX_AMPLITUDE, channels, 0))  # NaN is not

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
                f"the recording is longer than {self._max_seconds} s ({self._limit_name})"
            )

    @contextmanager
    def _open(self) -> Iterator[Iterator["av.Packet[av.AudioStream]"]]:
        with ffmpeg.opened(checked_content(self._content), _FORMATS) as container:
            if not container.streams.audio:
                raise AudioError("the file has no audio track")
            stream = container.streams.audio[0]
            if stream.codec_context is None or stream.codec_context.name not in _CODECS:
                raise AudioError(f"the audio's codec is not supported; send {_FORMATS.names}")
            stream.codec_context.thread_count = 1
            yield container.demux(stream)

    def _frames(self) -> Iterator["av.AudioFrame"]:
        """A few bad packets are skipped: files that were cut or joined have them."""
        import av

        bad = good = 0
        holes = _HoleFinder(self.damaged_at)
        with self._open() as packets:
            for packet in packets:
                try:
                    frames = packet.decode()
                except av.FFmpegError:
                    if (bad := bad + 1) > _MAX_BAD_PACKETS + good // 1000:
                        raise
                    holes.skip(packet)
                    continue
                good += len(frames)
                holes.advance(packet, sum(f.samples / f.sample_rate for f in frames))
                yield from frames
        if bad >= good:
            raise AudioError("the file's audio is damaged" if bad else "the file has no samples")


class _HoleFinder:
    """Finds where FFmpeg has passed over damaged bytes and gone on, which it does not report.

    In MP3 they come as large packets that cannot be decoded. In FLAC and WebM they are left out,
    so both the time and the place in the file jump; a recorder's pause moves only the time.
    """

    def __init__(self, found: set[float]) -> None:
        self._found = found
        self._seconds = 0.0
        self._packet_count = self._read_bytes = self._skipped_bytes = 0
        self._last_found = -math.inf
        self._expected: tuple[float, int] | None = None  # the next packet's time and place

    def skip(self, packet: "av.Packet[av.AudioStream]") -> None:
        self._skipped_bytes += packet.size

    def advance(self, packet: "av.Packet[av.AudioStream]", seconds: float) -> None:
        if not seconds or packet.pts is None or packet.pos is None:
            return
        time, lost_bytes = float(packet.pts * packet.time_base), self._skipped_bytes
        if self._expected is not None and time - self._expected[0] > _MIN_HOLE_SECONDS:
            lost_bytes = max(lost_bytes, packet.pos - self._expected[1])
        is_hole = lost_bytes * self._packet_count > _MIN_HOLE_PACKETS * self._read_bytes
        if is_hole and self._seconds > self._last_found + 1:
            self._last_found = self._seconds
            self._found.add(round(self._seconds, 2))
        self._seconds += seconds
        self._packet_count += 1
        self._read_bytes += packet.size
        self._skipped_bytes = 0
        self._expected = time + seconds, packet.pos + packet.size


def _mono(channels: Samples) -> Samples:
    """Their mean. If they cancel, as when a cable is miswired, they are first put in phase."""
    total: Samples = reduce(np.add, channels.T)
    if np.square(total).sum() < np.square(channels).sum() / 2:
        loudest = channels[:, np.square(channels).sum(axis=0).argmax()]
        is_inverted = (channels * loudest[:, None]).sum(axis=0) < 0
        # The first channel keeps its sign, so that pieces join without a click.
        total = np.where(is_inverted == is_inverted[0], channels, -channels).sum(axis=1)
    mean: Samples = total / channels.shape[1]
    return mean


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
