"""Speech from espeak-ng, and audio files in each format."""

import io
import random
import re
import subprocess
from functools import cache
from typing import NamedTuple

import av
import numpy as np

RATE = 16_000
# By name: the muxer, the codec, and the muxer's options.
FORMATS = {
    "wav": ("wav", "pcm_s16le", {}),
    "float wav": ("wav", "pcm_f32le", {}),
    "mp3": ("mp3", "libmp3lame", {}),
    "flac": ("flac", "flac", {}),
    "ogg opus": ("ogg", "libopus", {}),
    "ogg vorbis": ("ogg", "vorbis", {}),
    "m4a": ("ipod", "aac", {}),  # its index is at the end
    "fragmented m4a": ("mp4", "aac", {"movflags": "empty_moov", "frag_duration": "1000000"}),
    "webm": ("webm", "libopus", {}),
    "live webm": ("webm", "libopus", {"live": "1"}),  # no duration, sizes or index
}


def encode(samples, name="wav", rate=RATE, layout="mono"):
    """`samples` are mono at 16 kHz, and go to every channel."""
    muxer, codec, options = FORMATS[name]
    with av.open(file := io.BytesIO(), "w", muxer, container_options=options) as container:
        stream = container.add_stream(codec, rate, {"strict": "experimental"}, layout=layout)
        channels = av.AudioLayout(layout).nb_channels
        for start in range(0, len(samples), RATE):
            piece = np.repeat(samples[start : start + RATE].astype(np.float32), channels)
            frame = av.AudioFrame.from_ndarray(piece[None], "flt", layout)
            frame.sample_rate, frame.pts = RATE, start
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return file.getvalue()


def silence(seconds):
    return np.zeros(round(seconds * RATE), np.float32)


def noise(seconds, level_db, slope=0.0, seed=0):
    """White, or with `slope` 1 pink and with 2 brown."""
    shaped = np.random.default_rng(seed).normal(size=round(seconds * RATE))
    if slope:
        spectrum = np.fft.rfft(shaped)
        shaped = np.fft.irfft(spectrum / np.arange(1, len(spectrum) + 1) ** (slope / 2))
    return (shaped / shaped.std() * 10 ** (level_db / 20)).astype(np.float32)


@cache
def speak(text, voice="en-us"):
    """Without silence at its ends."""
    command = ["espeak-ng", "-v", voice, "-s", "150", "--stdout"]
    wav = subprocess.run(command, input=text.encode(), capture_output=True, check=True).stdout
    resampler = av.AudioResampler("flt", "mono", RATE)
    with av.open(io.BytesIO(wav)) as container:
        frames = [out for one in container.decode(audio=0) for out in resampler.resample(one)]
    samples = np.concatenate([frame.to_ndarray()[0] for frame in frames])
    loud = np.flatnonzero(np.abs(samples) > 1e-3)
    return samples[loud[0] : loud[-1] + 1]


def words(text):
    return re.findall(r"[\w']+", text.lower())


class Sentence(NamedTuple):
    text: str
    start: float
    end: float


_SLOTS = (
    ("My mother", "The doctor", "Our teacher", "His brother", "The children", "Your sister"),
    ("visited", "remembered", "described", "discovered", "painted"),
    ("the beautiful", "the famous", "the expensive", "the wonderful", "the dangerous"),
    ("mountain", "hospital", "restaurant", "university", "island", "library", "building"),
    ("yesterday", "this morning", "last summer", "on Saturday", "in September", "after dinner"),
)


def story(seconds, seed=0, pauses=(0.25, 0.7)):
    """Samples, and their sentences. No word is in two sentences in a row, but for "the"."""
    rng, pieces, sentences, time, chosen = random.Random(seed), [], [], 0.0, ()
    while time < seconds:
        chosen = [rng.choice([one for one in slot if one not in chosen]) for slot in _SLOTS]
        samples = speak(text := " ".join(chosen) + ".")
        sentences.append(Sentence(text, time, time + len(samples) / RATE))
        pieces += [samples, pause := silence(rng.uniform(*pauses))]
        time += (len(samples) + len(pause)) / RATE
    return np.concatenate(pieces), sentences
