"""The audio tower of Voxtral: Whisper's encoder, and an MLP over neighbouring states."""

from typing import Any

from torch import Tensor

from outrider_shard.layers.module import BuildContext
from outrider_shard.models.audio.whisper import PROJECTOR, STATE_SAMPLES, WhisperTower
from outrider_shard.models.vision.base import Layerwise
from outrider_shard.models.vision.layers import VisionMLP, activation_of


class VoxtralTower(WhisperTower):
    """It hears whole windows, with the silence that fills the last."""

    def __init__(self, config: Any, build: BuildContext) -> None:
        audio, output_size = config.audio_config, config.text_config.hidden_size
        stacked, rest = divmod(audio.intermediate_size, audio.d_model)
        super().__init__(config, build, stacked)
        if rest or audio.max_source_positions % stacked:
            raise ValueError("its audio tower's states do not divide into tokens")
        self._stacked_size = audio.intermediate_size
        self.projector = VisionMLP(
            build.at(PROJECTOR),
            (self._stacked_size, output_size, output_size),
            activation_of(config, "projector_hidden_act"),
            ["linear_1"],
            "linear_2",
            bias=False,
        )

    def state_count(self, samples: int) -> int:
        return int(self.window_samples // STATE_SAMPLES)

    def encode_window(self, frames: Tensor, state_count: int, *, is_first: bool) -> Layerwise:
        hidden = yield from self.run_layers(frames, state_count)
        return self.projector(self.encoder.norm(hidden).x.view(-1, self._stacked_size))
