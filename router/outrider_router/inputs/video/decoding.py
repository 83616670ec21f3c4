"""Decodes chosen frames of a video file from memory, upright and in RGB."""

from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from fractions import Fraction
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from outrider_router.errors import VideoError
from outrider_router.inputs import ffmpeg

if TYPE_CHECKING:
    import av

MAX_FRAMES = 1 << 18  # an hour at 60 a second
MAX_FRAME_PIXELS = 8192 * 4352  # 8K, and the most that H.264's and HEVC's levels allow
MAX_DECODED_PIXELS = 1 << 36  # 18 minutes of 1080p at 30 frames a second, if none can be skipped

_FORMATS = ffmpeg.Formats(
    "video",
    "MP4, MOV, WebM or MKV",
    VideoError,
    demuxers="mov,matroska",
    probed_codecs="none",  # nothing is decoded before the limits are checked
    options={"max_probe_packets": "0"},
)
_CODECS = ("h264", "hevc", "vp8", "vp9", "libdav1d", "mpeg4", "mjpeg", "prores")
_MAX_ASPECT_RATIO = 200
_MAX_LEADING_PACKETS = 600  # before the first picture, in a file that was cut between key frames
_CLOCK_ERROR_SECONDS = 0.002  # WebM counts in milliseconds
_USUAL_RATE = 24  # for a single frame without a duration
# By the signs of the display matrix's upper left corner.
_UPRIGHTING = {
    (-1, 0, 0, 1): Image.Transpose.FLIP_LEFT_RIGHT,
    (-1, 0, 0, -1): Image.Transpose.ROTATE_180,
    (1, 0, 0, -1): Image.Transpose.FLIP_TOP_BOTTOM,
    (0, 1, 1, 0): Image.Transpose.TRANSPOSE,
    (0, 1, -1, 0): Image.Transpose.ROTATE_270,
    (0, -1, -1, 0): Image.Transpose.TRANSVERSE,
    (0, -1, 1, 0): Image.Transpose.ROTATE_90,
}

_Ints = NDArray[np.int64]
_Frames = list["av.VideoFrame"]
_Packets = Iterator["av.Packet[av.VideoStream]"]


class VideoFile:
    """A video as `frame_count` frames at a constant rate. Its methods raise `VideoError`.

    If the file's rate varies, frame `i` is the one that a player shows at `i / fps` seconds.
    Counts and times are the packets' and the size is the first picture's, since a header's may
    be absent or wrong.
    """

    def __init__(self, content: bytes, max_seconds: int) -> None:
        """Checks the limits, and then decodes one frame."""
        self._content = content
        self._decoded_pixels = 0
        with self._open() as (stream, packets):
            _check_size(stream.codec_context.width, stream.codec_context.height)
            self._index(stream, packets, max_seconds)
        first = next(self._decoded(np.arange(len(self._times)) < self._lead), None)
        if first is None:
            raise VideoError("the file's video is damaged")
        _check_size(first.width, first.height)
        self._uprighting = _uprighting(first)
        self.width, self.height = self._upright(first).size

    def check_cost(self, indices: Sequence[int]) -> None:
        """Refuses frames that would take too long to reach."""
        _check_decoded(int(self._needed(self._shown_at(indices)).sum()) * self.width * self.height)

    def frames(
        self, indices: Sequence[int], reduce: Callable[[Image.Image], Image.Image]
    ) -> list[Image.Image]:
        """Each frame is reduced as soon as it is decoded, and no other is kept."""
        times, self._decoded_pixels = self._shown_at(indices), 0
        missing, found = set(times.tolist()), {}
        for frame in self._decoded(self._needed(times)):
            if frame.pts in missing:
                missing.remove(frame.pts)
                found[frame.pts] = reduce(self._upright(frame))
        if missing:  # not every key frame is a place to start, nor every packet a picture
            for time, frame in self._nearest(sorted(missing)):
                found[time] = reduce(self._upright(frame))
        return [found[time] for time in times.tolist()]

    @contextmanager
    def _open(self) -> Iterator[tuple["av.VideoStream", _Packets]]:
        from av.stream import Disposition

        with ffmpeg.opened(self._content, _FORMATS) as container:
            tracks = container.streams.video
            stream = next((s for s in tracks if not s.disposition & Disposition.attached_pic), None)
            if stream is None:
                raise VideoError("the file has no video track, or is cut short")
            if stream.codec_context is None or stream.codec_context.name not in _CODECS:
                raise VideoError("its codec is not supported; send H.264, HEVC, VP8, VP9 or AV1")
            stream.codec_context.thread_count = 1
            stream.codec_context.options = {"max_pixels": str(MAX_FRAME_PIXELS)}
            yield stream, (packet for packet in container.demux(stream) if packet.size)

    def _index(self, stream: "av.VideoStream", packets: _Packets, max_seconds: int) -> None:
        """Reads each packet's time, without decoding it."""
        entries, unit = stream.index_entries, stream.time_base or Fraction(1)
        if len(entries) and entries[-1].pos + entries[-1].size > len(self._content):
            raise VideoError("the file is cut short")
        rows = array("q")
        for count, packet in enumerate(packets, 1):
            if count > MAX_FRAMES:
                raise VideoError(f"it has over {MAX_FRAMES} frames")
            if packet.pts is None:
                raise VideoError("its frames have no times")
            rows.extend((packet.pts, packet.duration or 0, packet.is_keyframe, packet.is_discard))
        self._times, durations, is_key, is_hidden = np.array(rows, np.int64).reshape(-1, 4).T
        self._keys = np.flatnonzero(is_key)
        self._lead = int(is_hidden.argmin()) + _MAX_LEADING_PACKETS if rows else 0
        self._shown = np.unique(self._times[is_hidden == 0])  # an edit list trims the others
        if not len(self._shown):
            raise VideoError("it has no frames")
        self.frame_count, first, last = len(self._shown), int(self._shown[0]), int(self._shown[-1])
        self._usual_gap = int(np.median(np.diff(self._shown))) if self.frame_count > 1 else 0
        last_gap = max(int(durations[self._times == last][0]), 0) or self._usual_gap
        seconds = (last - first + last_gap) * unit or Fraction(1, _USUAL_RATE)
        rate = stream.average_rate
        if rate and abs(self.frame_count / rate - seconds) < _CLOCK_ERROR_SECONDS:
            seconds = self.frame_count / rate
        if seconds > max_seconds:
            raise VideoError(f"it is longer than {max_seconds} s (--max-video-seconds)")
        self.seconds, self.fps = float(seconds), float(self.frame_count / seconds)
        self._mean_gap = float(seconds / unit / self.frame_count)

    def _shown_at(self, indices: Sequence[int]) -> _Ints:
        """Those frames' times in the file."""
        wanted = np.array(indices) * self._mean_gap + min(self._usual_gap, self._mean_gap) / 2
        places = np.searchsorted(self._shown - self._shown[0], wanted, "right") - 1
        return np.asarray(self._shown[places])

    def _needed(self, times: _Ints) -> NDArray[np.bool_]:
        """The packets from each frame's key frame to its own."""
        needed, keys = np.zeros(len(self._times), np.bool_), self._keys
        by_time = self._times.argsort(kind="stable")
        places = by_time[np.searchsorted(self._times[by_time], times, "right") - 1]
        key_times = self._times[keys]
        for time, place in zip(times, places, strict=True):
            # A frame that is shown before the last key frame depends on the one before that.
            needed[keys[(keys <= place) & (key_times <= time)].max(initial=0) : place + 1] = True
        return needed

    def _decoded(self, needed: NDArray[np.bool_]) -> Iterator["av.VideoFrame"]:
        run_ends = needed & ~np.append(needed[1:], False)
        with self._open() as (stream, packets):
            codec = stream.codec_context
            for place, packet in zip(range(needed.nonzero()[0][-1] + 1), packets, strict=False):
                if not needed[place]:
                    continue
                yield from _decode(codec, packet)
                self._decoded_pixels += codec.width * codec.height  # which may change on the way
                _check_decoded(self._decoded_pixels)
                if run_ends[place]:
                    yield from codec.decode(None)
                    codec.flush_buffers()

    def _nearest(self, times: list[int]) -> Iterator[tuple[int, "av.VideoFrame"]]:
        """Decodes from the start, and takes the first picture at or after each time."""
        frame = None
        for frame in self._decoded(np.ones(len(self._times), np.bool_)):
            while times and frame.pts is not None and frame.pts >= times[0]:
                yield times.pop(0), frame
            if not times:
                return
        if frame is None or times != [self._shown[-1]]:
            raise VideoError("the file's video is damaged")
        yield times[0], frame

    def _upright(self, frame: "av.VideoFrame") -> Image.Image:
        import av

        try:
            image = Image.fromarray(frame.to_ndarray(format="rgb24", threads=1))
        except av.FFmpegError:
            raise VideoError("its colour space is not supported") from None
        return image if self._uprighting is None else image.transpose(self._uprighting)


def _decode(codec: "av.VideoCodecContext", packet: "av.Packet[av.VideoStream]") -> _Frames:
    import av

    try:
        return codec.decode(packet)
    except av.FFmpegError:  # it does not say which
        raise VideoError(
            f"the file's video is damaged, or a frame has over {MAX_FRAME_PIXELS} pixels"
        ) from None


def _uprighting(frame: "av.VideoFrame") -> Image.Transpose | None:
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return None
    a, b, c, d = np.sign(np.frombuffer(bytes(matrix), np.int32)[[0, 1, 3, 4]]).tolist()
    return _UPRIGHTING.get((a, b, c, d))


def _check_size(width: int, height: int) -> None:
    size = f"its frames are {width} by {height} pixels"
    if width * height > MAX_FRAME_PIXELS:
        raise VideoError(f"{size}, and may have at most {MAX_FRAME_PIXELS}")
    if max(width, height) > _MAX_ASPECT_RATIO * min(width, height):
        raise VideoError(f"{size}, and one side may be at most {_MAX_ASPECT_RATIO} times the other")


def _check_decoded(pixels: int) -> None:
    if pixels > MAX_DECODED_PIXELS:
        raise VideoError(
            f"over {MAX_DECODED_PIXELS} pixels would have to be decoded; send a shorter or "
            "smaller video"
        )
