"""The audio tower of Gemma 4's small models: a Conformer, on transformers' code."""

from math import ceil
from typing import Any

import torch
from torch import Tensor, nn

from outrider_kernels.transfer import upload
from outrider_proto import generate_pb2 as pb
from outrider_shard.errors import UnsupportedError
from outrider_shard.layers.module import BuildContext
from outrider_shard.layers.norm import RMSNorm
from outrider_shard.models.audio.base import AudioTower, Clip
from outrider_shard.models.vision.base import Layerwise
from outrider_shard.models.vision.layers import ReplicatedLinear
from outrider_shard.weights.readers import Checkpoint, Weights

_PREFIX = "model.audio_tower"
_MAX_FRAMES, _FRAME_SAMPLES, _TOKEN_FRAMES = 3000, 160, 4
_UNQUANTIZED = (torch.float32, torch.bfloat16, torch.float16)


class Gemma4AudioTower(AudioTower):
    """Takes a spectrogram without padding, [frames, mel bins]."""

    first_weight = "model.embed_audio.embedding_projection.weight"

    def __init__(self, config: Any, build: BuildContext) -> None:
        from transformers import Gemma4AudioConfig, Gemma4AudioModel  # they take seconds
        from transformers.initialization import no_init_weights

        audio, self._build = config.audio_config, build
        settings = {name: getattr(audio, name) for name in Gemma4AudioConfig.__annotations__}
        with no_init_weights():
            self._model = Gemma4AudioModel(Gemma4AudioConfig(**settings)).eval()
        self._model.requires_grad_(False)
        self._shapes = {name: tuple(one.shape) for name, one in self._model.state_dict().items()}
        self._layers = self._model.layers
        self._layer_weights = sum(one.numel() for one in self._layers[0].parameters())
        self.info = pb.AudioInfo(
            window_samples=_MAX_FRAMES * _FRAME_SAMPLES,
            token_samples=_TOKEN_FRAMES * _FRAME_SAMPLES,
            frame_token_ids=[config.boa_token_id, config.eoa_token_index],
        )
        self._mel_bins = audio.subsampling_conv_channels[0]  # as transformers takes it
        sizes = audio.output_proj_dims, config.text_config.hidden_size
        build = build.at("model.embed_audio")
        self.norm = RMSNorm(build, sizes[0], audio.rms_norm_eps, weight_name=None)
        self.projector = ReplicatedLinear(build, ["embedding_projection"], *sizes, bias=False)

    def check(self, checkpoint: Checkpoint) -> None:
        for name in self._shapes:
            if checkpoint.dtype_of(f"{_PREFIX}.{name}") not in _UNQUANTIZED:
                raise UnsupportedError(f"its audio tower's {name} is quantized or missing")

    def largest_shape(self, tokens: int) -> tuple[int, ...]:
        return _MAX_FRAMES, self._mel_bins

    def load_weights(self, weights: Weights) -> None:
        super().load_weights(weights)
        self._model.layers = self._layers
        read = self._model.state_dict()
        for name, shape in self._shapes.items():
            if shape:
                read[name] = weights.read(f"{_PREFIX}.{name}", shape)
            elif isinstance(weights, Checkpoint):  # a clipping limit; random weights have none
                read[name] = weights.read_as_stored(f"{_PREFIX}.{name}").to(
                    weights.dtype, copy=True
                )
        self._model.load_state_dict(read, assign=True)
        self._model.to(weights.device)
        self._model.layers = nn.ModuleList([_LayerInputs()])

    def layer_macs(self, length: int) -> list[int]:
        return [ceil(length / _TOKEN_FRAMES) * self._layer_weights] * len(self._layers)

    def __call__(self, clip: Clip) -> Layerwise:
        frames = upload(clip, self._build.device).to(self._build.dtype)[None]
        self._model(frames, frames.new_ones(frames.shape[:2], dtype=torch.bool))
        hidden, arguments = self._model.layers[0].taken.pop()
        for layer in self._layers:
            hidden = layer(hidden, **arguments)
            yield
        return self.projector(self.norm.apply(self._model.output_proj(hidden)[0]))


class _LayerInputs(nn.Module):
    """Stands in for the layers and keeps their inputs, so that they can run one at a time."""

    def __init__(self) -> None:
        super().__init__()
        self.taken: list[tuple[Tensor, dict[str, Any]]] = []

    def forward(self, hidden: Tensor, **arguments: Any) -> Tensor:
        self.taken.append((hidden, arguments))
        return hidden
