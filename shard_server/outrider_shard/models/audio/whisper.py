"""The base of the towers that have Whisper's encoder, which hears one window at a time."""

from abc import abstractmethod
from math import ceil
from typing import Any

import numpy as np
import torch
from torch import Tensor

from outrider_kernels.transfer import upload
from outrider_proto import generate_pb2 as pb
from outrider_shard.layers.audio import HOP_SAMPLES, MARGIN_SAMPLES
from outrider_shard.layers.encoder.context import EncoderContext
from outrider_shard.layers.module import BuildContext, check_positive
from outrider_shard.models.architectures.encoder_decoder.whisper import (
    FRAMES_PER_TOKEN,
    WhisperEncoder,
)
from outrider_shard.models.audio.base import AudioTower, Clip
from outrider_shard.models.vision.base import Layerwise

STATE_SAMPLES = FRAMES_PER_TOKEN * HOP_SAMPLES  # that one of the encoder's states stands for
PROJECTOR = "model.multi_modal_projector"


class WhisperTower(AudioTower):
    """Takes samples at 16 kHz. Only one window of them is on the device at a time."""

    first_weight = "model.audio_tower.conv1.weight"
    padding_samples: int  # silence fills a clip up to a multiple of this, before its spectrogram

    def __init__(self, config: Any, build: BuildContext, states_per_token: int) -> None:
        audio = config.audio_config
        check_positive(max_source_positions=audio.max_source_positions, stack=states_per_token)
        self.encoder = WhisperEncoder(audio, build.at("model.audio_tower"))
        self.window_samples = self.padding_samples = audio.max_source_positions * STATE_SAMPLES
        self.info = pb.AudioInfo(
            window_samples=self.window_samples, token_samples=states_per_token * STATE_SAMPLES
        )
        self._size, self._device = audio.d_model, build.device
        self._layer_weights = audio.d_model * (4 * audio.d_model + 2 * audio.encoder_ffn_dim)

    @abstractmethod
    def encode_window(self, frames: Tensor, state_count: int, *, is_first: bool) -> Layerwise:
        """From a spectrogram, [frames, mel bins], of which `state_count` states are heard."""

    def state_count(self, samples: int) -> int:
        """How many states of a window with so many samples are attended to."""
        return ceil(samples / STATE_SAMPLES)

    def largest_shape(self, tokens: int) -> tuple[int, ...]:
        windows = ceil(tokens / ceil(self.window_samples / self.info.token_samples))
        return (windows * self.window_samples,)

    def layer_macs(self, length: int) -> list[int]:
        return [
            count * (self._layer_weights + 2 * self._size * count)
            for count in self._state_counts(length)
            for _ in self.encoder.layers
        ]

    def __call__(self, clip: Clip) -> Layerwise:
        spectrogram, counts = self.encoder.spectrogram, self._state_counts(len(clip))
        padded = np.pad(clip, (0, -len(clip) % self.padding_samples))
        padded = np.pad(padded, MARGIN_SAMPLES, "reflect")

        def decades(index: int) -> Tensor:
            part = padded[index * self.window_samples :][: self.window_samples + 2 * MARGIN_SAMPLES]
            return spectrogram.decades(upload(part, self._device)[None])[0]

        loudest = torch.stack([decades(index).amax() for index in range(len(counts))]).amax()
        features = []
        for index, count in enumerate(counts):
            frames = spectrogram.normalized(decades(index), loudest)
            features.append((yield from self.encode_window(frames, count, is_first=not index)))
        return torch.cat(features)

    def run_layers(self, frames: Tensor, state_count: int) -> Layerwise:
        """The first `state_count` states, which attend to no others, before the final norm."""
        hidden = self.encoder.embed(frames[None])[:state_count]
        ctx = EncoderContext(upload(np.array([0, state_count], np.int64), self._device))
        for layer in self.encoder.layers:
            hidden = layer(hidden, ctx)
            yield
        return hidden

    def _state_counts(self, length: int) -> list[int]:
        window = self.window_samples
        return [self.state_count(min(length - at, window)) for at in range(0, length, window)]
