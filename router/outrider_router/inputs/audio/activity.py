"""Where in some audio there may be speech, and where its pauses are, from energy alone."""

from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from outrider_router.inputs.audio.decoding import SAMPLE_RATE, Samples

FRAMES_PER_SECOND = 50
FRAME_SAMPLES = SAMPLE_RATE // FRAMES_PER_SECOND

_Floats = NDArray[np.floating]

_BAND_EDGES_HZ = np.array([150, 600, 1200, 2400, 4000])
_BAND_EDGES = _BAND_EDGES_HZ // FRAMES_PER_SECOND
_WINDOW = np.hanning(FRAME_SAMPLES).astype(np.float32)
# What noise of one step of 16 bits has in each band.
_LEAST_POWER = np.diff(_BAND_EDGES) * float(np.mean(_WINDOW**2)) / FRAME_SAMPLES * 2.0**-30
_SMOOTHING_FRAMES = 5
_BACKGROUND_FRAMES = 101  # a level that lasts so long is the background's
# Steady noise, smoothed as above, stays within about 7 dB of its own lowest level.
_ACTIVE_DB = 8.0
# A recording this short may be one word with no background around it, so its loudness decides.
_ONE_WORD_FRAMES = 35
_MIN_WORD_LEVEL = 0.01  # -40 dB
_PAUSE_FRAMES = 25
_MIN_PAUSE_FRAMES = 6  # smoothing has taken four more
_QUIET_DB = 35.0  # below the loudest frames; whatever is quieter is no better a pause
_LATENESS_DB_PER_SECOND = 0.2  # of equal pauses the later is taken, for fewer parts


class VoiceActivity(NamedTuple):
    """A value for each frame of 20 ms.

    A frame is active if it stands out from the background in some band, so loudness does not
    matter: whispering is active, and hiss or hum is not. Music and other sounds are active too.
    """

    level_db: _Floats
    is_active: NDArray[np.bool_]

    @classmethod
    def of(cls, samples: Samples) -> Self:
        count = len(samples) // FRAME_SAMPLES
        if not count:
            return cls(np.zeros(0), np.zeros(0, np.bool_))
        frames = samples[: count * FRAME_SAMPLES].reshape(count, FRAME_SAMPLES)
        # With the default `norm`, NumPy takes eight times as long on float32.
        spectrum = np.fft.rfft(frames * _WINDOW, norm="forward")[:, : _BAND_EDGES[-1]]
        power = np.add.reduceat(np.abs(spectrum).astype(float) ** 2, _BAND_EDGES[:-1], axis=1)
        power += _LEAST_POWER
        bands = _decibels(_sliding(np.mean, power.T, _SMOOTHING_FRAMES))
        # The lowest level nearby, and then the highest of those: this follows a step in the noise.
        background = _sliding(
            np.max, _sliding(np.min, bands, _BACKGROUND_FRAMES), _BACKGROUND_FRAMES
        )
        is_active = (bands - background).max(axis=0) > _ACTIVE_DB
        if count <= _ONE_WORD_FRAMES:
            is_active |= frames.std(axis=1) > _MIN_WORD_LEVEL
        return cls(_decibels(power.sum(axis=1)), is_active)

    def between(self, start: int, end: int) -> Self:
        return type(self)(self.level_db[start:end], self.is_active[start:end])

    def is_pause(self, frame: int) -> bool:
        """Whether it is in a silence too long to be within a word."""
        nearby = self.is_active[max(frame - _MIN_PAUSE_FRAMES + 1, 0) : frame + _MIN_PAUSE_FRAMES]
        return bytes(_MIN_PAUSE_FRAMES) in nearby.tobytes()

    def best_pause(self, start: int, end: int, *, prefers_late: bool = False) -> int:
        """The frame in this range to cut at: the quietest of the quietest half second."""
        level = np.maximum(self.level_db, np.percentile(self.level_db, 95) - _QUIET_DB)
        cost = _sliding(np.mean, level, _PAUSE_FRAMES) + _sliding(np.mean, level, _SMOOTHING_FRAMES)
        if prefers_late:
            cost -= np.arange(len(cost)) * (_LATENESS_DB_PER_SECOND / FRAMES_PER_SECOND)
        return start + int(cost[start:end].argmin())


def _decibels(power: _Floats) -> _Floats:
    return 10 * np.log10(power)


def _sliding(reduce: Callable[..., _Floats], values: _Floats, width: int) -> _Floats:
    """Over a centred window of an odd width, along the last axis."""
    padding = [(0, 0)] * (values.ndim - 1) + [(width // 2, width // 2)]
    padded = np.pad(values, padding, mode="reflect")
    return reduce(np.lib.stride_tricks.sliding_window_view(padded, values.shape[-1], -1), axis=-2)
