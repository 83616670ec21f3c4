"""Cuts a recording at its pauses into parts that fit a model's window, and leaves out silence."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from outrider_router.inputs.audio.activity import FRAME_SAMPLES, FRAMES_PER_SECOND, VoiceActivity
from outrider_router.inputs.audio.decoding import SAMPLE_RATE, Samples

_MIN_ACTIVE_FRAMES = 9  # a click has fewer, and the shortest word more
_MARGIN_FRAMES = FRAMES_PER_SECOND // 2  # of silence, kept before and after the sound
_MAX_SILENCE_FRAMES = FRAMES_PER_SECOND  # at either end; Whisper's text must begin within that
# Of the window: Whisper tends to leave out words at its very end, and errs on very short parts.
_LONGEST_PART = 29 / 30
_SHORTEST_REST = 4 / 30
_NEAR_FRAMES = 15
_QUIET_PEAK = 0.1


@dataclass(frozen=True)
class AudioPart:
    """A stretch of a recording. Parts never overlap, so no word can be heard twice."""

    first_frame: int  # in the recording
    samples: Samples
    activity: VoiceActivity

    @property
    def start(self) -> float:
        return self.first_frame / FRAMES_PER_SECOND

    @property
    def end(self) -> float:
        return round(self.start + self.seconds, 3)

    @property
    def seconds(self) -> float:
        return len(self.samples) / SAMPLE_RATE

    @property
    def frame_count(self) -> int:
        return len(self.activity.is_active)

    def active_seconds(self, start: float, end: float) -> float:
        """Between these times from the part's start."""
        first, last = (max(round(time * FRAMES_PER_SECOND), 0) for time in (start, end))
        return int(self.activity.is_active[first:last].sum()) / FRAMES_PER_SECOND

    def cut_near(self, time: float) -> tuple[int, bool]:
        """The best frame to cut at near this time from its start, and whether it is a pause."""
        frame = min(round(time * FRAMES_PER_SECOND), self.frame_count - 1)
        cut = self.activity.best_pause(max(frame - _NEAR_FRAMES, 0), frame + _NEAR_FRAMES)
        return cut, self.activity.is_pause(cut)

    def pcm(self) -> bytes:
        """In 16 bits. Quiet audio is amplified, since Whisper's features depend on the level."""
        samples = self.samples
        if abs(offset := samples.mean()) > samples.std():  # a DC offset would pass for loudness
            samples = samples - offset
        peak = max(float(np.abs(samples).max()), 1e-9)
        gain = float(np.clip(peak, _QUIET_PEAK, 1)) / peak
        scaled: Samples = np.rint(samples * (gain * 2**15)).clip(max=2**15 - 1)
        return scaled.astype("<i2").tobytes()

    def halves(self) -> list["AudioPart"]:
        """Cut at the best pause near its middle. A half that is silent is left out."""
        count = self.frame_count
        cut = self.activity.best_pause(count // 4, count - count // 4)
        halves = (self.between(0, cut).trimmed(), self.between(cut, count).trimmed())
        return [half for half in halves if half is not None]

    def between(self, start: int, end: int) -> "AudioPart":
        """These frames of it. The last frame comes with the samples that fill no other."""
        last = None if end >= self.frame_count else end * FRAME_SAMPLES
        samples = self.samples[start * FRAME_SAMPLES : last]
        return AudioPart(self.first_frame + start, samples, self.activity.between(start, end))

    def trimmed(self) -> "AudioPart | None":
        """Without long silence at its ends, in which Whisper invents text. None if it is silent."""
        active, count = np.flatnonzero(self.activity.is_active), self.frame_count
        if len(active) < _MIN_ACTIVE_FRAMES:
            return None
        first, last = int(active[0]), int(active[-1])
        start = first - _MARGIN_FRAMES if first > _MAX_SILENCE_FRAMES else 0
        end = last + _MARGIN_FRAMES if count - last > _MAX_SILENCE_FRAMES else count
        return self.between(start, end)


class AudioCutter:
    """Holds little more than one window of the recording at a time."""

    def __init__(self, pieces: Iterator[Samples], window_samples: int) -> None:
        self.sample_count = 0  # read so far
        self.is_finished = False
        self._pieces = pieces
        self._window_samples = window_samples
        self._buffer: Samples = np.zeros(0, np.float32)
        self._first_frame = 0

    def step(self) -> AudioPart | None:
        """The next part. None if this step passed only silence, or it `is_finished`."""
        window = self._window_samples // FRAME_SAMPLES
        rest = round(window * _SHORTEST_REST)
        self._fill((window + rest) * FRAME_SAMPLES)
        ahead = AudioPart(self._first_frame, self._buffer, VoiceActivity.of(self._buffer))
        if len(self._buffer) <= self._window_samples:
            self.is_finished = True
            return ahead.trimmed()
        latest = min(round(window * _LONGEST_PART), ahead.frame_count - rest)
        active = np.flatnonzero(ahead.activity.is_active[:latest])
        if (silent := int(active[0]) if len(active) else latest) > _MAX_SILENCE_FRAMES:
            self._drop(silent - _MARGIN_FRAMES)
            return None
        cut = ahead.activity.best_pause(latest // 2, latest, prefers_late=True)
        self._drop(cut)
        return ahead.between(0, cut).trimmed()

    def _fill(self, sample_count: int) -> None:
        pieces, count = [self._buffer], len(self._buffer)
        while count < sample_count and (piece := next(self._pieces, None)) is not None:
            pieces.append(piece)
            count += len(piece)
            self.sample_count += len(piece)
        self._buffer = np.concatenate(pieces)

    def _drop(self, frame_count: int) -> None:
        self._first_frame += frame_count
        self._buffer = self._buffer[frame_count * FRAME_SAMPLES :]
