"""How each family writes a recording as tokens, and what its tower takes."""

import hashlib
from abc import abstractmethod
from math import ceil
from pathlib import Path
from typing import Any, cast

import numpy as np

from outrider_proto import generate_pb2 as pb
from outrider_proto.arrays import to_array
from outrider_router.errors import AudioError
from outrider_router.inputs.audio.decoding import SAMPLE_RATE, AudioFile, Samples
from outrider_router.inputs.media.base import MediaLayout, MediaTokens
from outrider_router.inputs.tokenizer import ModelTokenizer
from outrider_router.inputs.tokenizer_files import read_config
from outrider_router.scheduler.request import MediaItem
from outrider_runtime.config import OutriderConfig
from outrider_runtime.errors import StartupError

_MAX_SECONDS = 2400  # the longest that Voxtral is meant for; the samples are 150 MB
_MEASURED_SECONDS = 300  # a clip that is too long is decoded so far, to tell its length
_KNOWN_LENGTHS = 4096


class AudioLayout(MediaLayout):
    """A clip is decoded once for its length, since a header's may be absent or wrong."""

    splits = False  # a clip longer than the tower's window; or else it is refused

    def __init__(
        self, info: pb.VisionInfo, folder: Path, tokenizer: ModelTokenizer, config: OutriderConfig
    ) -> None:
        self.token_id, self.token = info.audio_token_id, tokenizer.whole_token(info.audio_token_id)
        self._info, self._limits = info.audio, config.multimodal
        self._frame = list(map(tokenizer.whole_token, info.audio.frame_token_ids))
        self._max_samples = _MAX_SECONDS * SAMPLE_RATE if self.splits else info.audio.window_samples
        self._lengths: dict[bytes, int] = {}  # by digest: a conversation sends its clips again

    @abstractmethod
    def token_count(self, samples: int) -> int: ...

    def to_text(self, token_count: int) -> str:
        return self.token * token_count

    def to_input(self, samples: Samples) -> Samples:
        """What the shard's tower takes."""
        return samples

    @property
    def max_tokens(self) -> int:
        return self.token_count(self._max_samples)

    def read(self, file: bytes, low_detail: bool) -> MediaTokens:
        if len(file) > (limit := self._limits.max_audio_bytes):
            raise AudioError(f"it has {len(file)} bytes, over {limit} (--max-audio-bytes)")
        digest = hashlib.sha256(file).digest()
        if (length := self._lengths.get(digest)) is None:
            if len(self._lengths) >= _KNOWN_LENGTHS:
                self._lengths.clear()
            self._lengths[digest] = length = self._measure(file)
        count = self.token_count(length)
        return MediaTokens(self.to_text(count), count)

    def prepare(self, item: MediaItem) -> pb.Media:
        samples = np.concatenate(list(self._open(item.file).samples()))
        return pb.Media(tensors={"clip": to_array(self.to_input(samples))})

    def _measure(self, file: bytes) -> int:
        audio = self._open(file)
        for _ in audio.check_length():
            pass
        length = sum(map(len, audio.samples()))
        if length > self._max_samples:
            seconds = ceil(100 * length / SAMPLE_RATE) / 100
            raise AudioError(f"it is {seconds:g} s long, and {self._limit_text}")
        if audio.damaged_at:
            raise AudioError(f"it is damaged at {min(audio.damaged_at):g} s")
        return length

    def _open(self, file: bytes) -> AudioFile:
        seconds = max(ceil(self._max_samples / SAMPLE_RATE), _MEASURED_SECONDS)
        if self._limits.max_audio_seconds <= seconds:
            return AudioFile(file, self._limits.max_audio_seconds)
        return AudioFile(file, seconds, self._limit_text)

    @property
    def _limit_text(self) -> str:
        return f"this model hears at most {self._max_samples / SAMPLE_RATE:g} s at once"


class _Qwen2Audio(AudioLayout):
    @property
    def framed(self) -> str:
        return f"<|audio_bos|>{self.placeholder}<|audio_eos|>"

    def token_count(self, samples: int) -> int:
        return ceil(2 * samples / self._info.token_samples) // 2  # an odd last state is dropped


class _Voxtral(AudioLayout):
    """Silence fills the last window, and takes tokens."""

    splits = True

    @property
    def framed(self) -> str:
        return f"[BEGIN_AUDIO]{self.placeholder}"

    def token_count(self, samples: int) -> int:
        window = self._info.window_samples
        return ceil(samples / window) * window // self._info.token_samples


class _Ultravox(AudioLayout):
    splits = True
    _MIN_SAMPLES = 320

    @property
    def placeholder(self) -> str:
        return "<|audio|>"

    def token_count(self, samples: int) -> int:
        window, token = self._info.window_samples, self._info.token_samples
        return samples // window * ceil(window / token) + ceil(samples % window / token)

    def to_input(self, samples: Samples) -> Samples:
        return np.pad(samples, (0, max(self._MIN_SAMPLES - len(samples), 0)))


class _Gemma4(AudioLayout):
    """Its spectrogram has many settings, so transformers computes it."""

    def __init__(
        self, info: pb.VisionInfo, folder: Path, tokenizer: ModelTokenizer, config: OutriderConfig
    ) -> None:
        from transformers.models.gemma4.feature_extraction_gemma4 import Gemma4AudioFeatureExtractor

        super().__init__(info, folder, tokenizer, config)
        settings = read_config(folder / "processor_config.json").get("feature_extractor")
        if settings is None:
            settings = read_config(folder / "preprocessor_config.json")
            settings = settings if "feature_size" in settings else {}
        self._extractor = cast(Any, Gemma4AudioFeatureExtractor.from_dict(settings))
        if (rate := self._extractor.sampling_rate) != SAMPLE_RATE:
            raise ValueError(f"sampling_rate is {rate}, and must be {SAMPLE_RATE}")

    def token_count(self, samples: int) -> int:
        frame, hop = self._extractor.frame_length, self._extractor.hop_length
        frames: int = max((samples + frame // 2 - frame - 1) // hop + 1, 0)
        return ceil(frames / 4)  # two convolutions halve them

    def to_text(self, token_count: int) -> str:
        return super().to_text(token_count).join(self._frame)

    def to_input(self, samples: Samples) -> Samples:
        found = self._extractor([samples], truncation=False, pad_to_multiple_of=None)
        return np.asarray(found["input_features"][0], np.float32)


# By model_type.
AUDIO_LAYOUTS: dict[str, type[AudioLayout]] = {
    "gemma4": _Gemma4,
    "qwen2_audio": _Qwen2Audio,
    "ultravox": _Ultravox,
    "voxtral": _Voxtral,
}


def load_audio_layout(
    info: pb.VisionInfo, folder: Path, tokenizer: ModelTokenizer, config: OutriderConfig
) -> AudioLayout:
    try:
        layout = AUDIO_LAYOUTS[info.family](info, folder, tokenizer, config)
        layout.to_input(np.zeros(SAMPLE_RATE, np.float32))
    except Exception as error:  # transformers raises many types
        raise StartupError(f"cannot prepare audio as the files in {folder} say: {error}") from error
    return layout
