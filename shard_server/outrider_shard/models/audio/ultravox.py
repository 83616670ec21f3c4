"""The audio tower of Ultravox: Whisper's encoder, and SwiGLU over neighbouring states."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from outrider_shard.layers.audio import HOP_SAMPLES
from outrider_shard.layers.encoder.context import EncoderContext
from outrider_shard.layers.module import BuildContext
from outrider_shard.layers.norm import RMSNorm
from outrider_shard.models.audio.whisper import PROJECTOR, WhisperTower
from outrider_shard.models.config_checks import require
from outrider_shard.models.vision.base import Layerwise
from outrider_shard.models.vision.layers import ReplicatedLinear

_EPS = 1e-6


class UltravoxTower(WhisperTower):
    """A window is only as long as its samples. Its last token is filled up with zeros."""

    def __init__(self, config: Any, build: BuildContext) -> None:
        require(config.audio_config, "model_type", "whisper")
        require(config, "projector_act", "swiglu")
        require(config, "audio_latency_block_size", None)
        require(config, "num_projector_layers", 0)
        super().__init__(config, build, config.stack_factor)
        self.padding_samples = HOP_SAMPLES
        self._stacked, self._heads = (
            config.stack_factor,
            config.audio_config.encoder_attention_heads,
        )
        size, width = config.audio_config.d_model * self._stacked, config.hidden_size // 2
        output_size, build = config.text_config.hidden_size, build.at(PROJECTOR)
        self.pre_norm = RMSNorm(build.at("ln_pre"), size, _EPS)
        self.up = ReplicatedLinear(build, ["linear_1"], size, 2 * width, bias=False)
        self.down = ReplicatedLinear(build, ["linear_2"], width, output_size, bias=False)
        self._norms_between = config.projector_ln_mid  # from version 0.5 on
        name, normed = ("ln_mid", width) if self._norms_between else ("ln_post", output_size)
        self.norm = RMSNorm(build.at(name), normed, _EPS)

    def encode_window(self, frames: Tensor, state_count: int, *, is_first: bool) -> Layerwise:
        if is_first:
            hidden = yield from self.run_layers(frames, state_count)
        else:
            hidden = yield from self._run_padded(frames, state_count)
        hidden = functional.pad(
            self.encoder.norm(hidden).x, (0, 0, 0, -len(hidden) % self._stacked)
        )
        x = self.pre_norm.apply(hidden.view(-1, self.pre_norm.size))
        values, gates = self.up(x).chunk(2, 1)
        x = values * functional.silu(gates)
        if self._norms_between:
            return self.down(self.norm.apply(x))
        return self.norm.apply(self.down(x))

    def _run_padded(self, frames: Tensor, state_count: int) -> Layerwise:
        """Ultravox fills a later window with zeros, whose states then fill its last token.

        Those states attend to the others, and none attends to them.
        """
        frames = functional.pad(frames, (0, 0, 0, self.window_samples // HOP_SAMPLES - len(frames)))
        hidden = self.encoder.embed(frames[None])[: state_count + -state_count % self._stacked]
        ctx = EncoderContext(torch.empty(0))  # an MLP reads no `starts`
        for layer in self.encoder.layers:
            qkv = layer.attention.qkv_proj(layer.attention_norm(hidden), None)
            qkv = qkv.float() if qkv.is_cpu else qkv  # 16 bits are slow on most CPUs
            heads = qkv.view(1, len(hidden), 3 * self._heads, -1).transpose(1, 2)
            queries, keys, values = heads.chunk(3, 1)
            attended = functional.scaled_dot_product_attention(
                queries, keys[:, :, :state_count], values[:, :, :state_count]
            )
            attended = attended.transpose(1, 2).reshape(hidden.shape).to(hidden.dtype)
            hidden = layer.attention.o_proj(attended.contiguous(), hidden, None)
            hidden = layer.mlp(layer.mlp_norm(hidden), ctx, residual=hidden)
            yield
        return hidden
