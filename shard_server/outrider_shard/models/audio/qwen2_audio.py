"""The audio tower of Qwen2-Audio: Whisper's encoder, average pooling, and one linear layer."""

from typing import Any

from torch import Tensor

from outrider_shard.layers.module import BuildContext
from outrider_shard.models.audio.whisper import PROJECTOR, WhisperTower
from outrider_shard.models.vision.base import Layerwise
from outrider_shard.models.vision.layers import ReplicatedLinear

_POOLED = 2


class Qwen2AudioTower(WhisperTower):
    """A token is the mean of two states. The silence that fills the window is not attended to."""

    def __init__(self, config: Any, build: BuildContext) -> None:
        super().__init__(config, build, _POOLED)
        sizes = config.audio_config.d_model, config.text_config.hidden_size
        self.projector = ReplicatedLinear(build.at(PROJECTOR), ["linear"], *sizes)

    def encode_window(self, frames: Tensor, state_count: int, *, is_first: bool) -> Layerwise:
        hidden = yield from self.run_layers(frames, state_count)
        pooled = hidden[: state_count - state_count % _POOLED].unflatten(0, (-1, _POOLED)).mean(1)
        return self.projector(self.encoder.norm(pooled).x)
