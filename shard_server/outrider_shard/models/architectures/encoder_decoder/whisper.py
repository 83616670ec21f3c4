"""Whisper: BART's layers with their norms first, and an encoder that reads a spectrogram."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from outrider_shard.layers.audio import HOP_SAMPLES, GeluConv1d, LogMelSpectrogram
from outrider_shard.layers.encoder.context import EncoderContext
from outrider_shard.layers.forward_context import ForwardContext
from outrider_shard.layers.module import BuildContext, Module, Parameter
from outrider_shard.models.architectures.encoder_decoder.bart import (
    BartDecoderLayer,
    BartEncoderLayer,
    layer_norm,
)
from outrider_shard.models.causal_lm import DecoderLayer
from outrider_shard.models.encoder_decoder import EncoderBatch, EncoderDecoderLM
from outrider_shard.weights.readers import Weights

_UNBIASED = ("k_proj",)
FRAMES_PER_TOKEN = 2


class WhisperEncoderLayer(BartEncoderLayer):
    """Attention and the MLP, each after a LayerNorm."""

    def __call__(self, hidden: Tensor, ctx: EncoderContext) -> Tensor:  # [tokens, d_model]
        hidden = self.attention(self.attention_norm(hidden), ctx, residual=hidden)
        return self.mlp(self.mlp_norm(hidden), ctx, residual=hidden)


class WhisperDecoderLayer(BartDecoderLayer):
    """Self-attention, cross-attention and the MLP, each after a LayerNorm."""

    def __call__(self, hidden: Tensor, ctx: ForwardContext) -> Tensor:  # [tokens, d_model]
        hidden = self.self_attn(self.self_attn_norm(hidden), ctx, residual=hidden)
        hidden = self.cross_attn(self.cross_attn_norm(hidden), ctx, residual=hidden)
        return self.mlp(self.mlp_norm(hidden), ctx, residual=hidden)


class WhisperEncoder(Module):
    """From clips of one length to the states that the decoder attends to."""

    def __init__(self, config: Any, build: BuildContext) -> None:
        size, tokens = config.d_model, config.max_source_positions
        self.spectrogram = LogMelSpectrogram(config.num_mel_bins, build.device)
        self._dtype = build.dtype
        self.conv1 = GeluConv1d(build.at("conv1"), config.num_mel_bins, size)
        self.conv2 = GeluConv1d(build.at("conv2"), size, size, stride=FRAMES_PER_TOKEN)
        self.positions = Parameter(build.name("embed_positions.weight"), tokens, size)
        self.layers = [
            WhisperEncoderLayer(config, build.at(f"layers.{index}"), _UNBIASED)
            for index in range(config.encoder_layers)
        ]
        self.norm = layer_norm(config, build.at("layer_norm"))

    def load_weights(self, weights: Weights) -> None:
        self.positions.fill(self.positions.read(weights))
        super().load_weights(weights)

    def embed(self, frames: Tensor) -> Tensor:
        """From [clips, frames, mel bins] to the first layer's input, [tokens, d_model]."""
        hidden = self.conv2(self.conv1(frames.to(self._dtype)))
        return hidden.add_(self.positions.data[: hidden.shape[1]]).flatten(0, 1)

    def __call__(self, samples: Tensor, ctx: EncoderContext) -> Tensor:
        hidden = self.embed(self.spectrogram(samples))
        for layer in self.layers:
            hidden = layer(hidden, ctx)
        return self.norm(hidden).x


class WhisperForConditionalGeneration(EncoderDecoderLM):
    """transformers ignores its `scale_embedding`, and so do we."""

    def __init__(self, config: Any, build: BuildContext) -> None:
        positions, tokens = config.max_target_positions, config.max_source_positions
        config.num_hidden_layers = config.decoder_layers
        super().__init__(
            config,
            replace(build, max_positions=positions),
            norm=layer_norm(config, build.at("model.decoder.layer_norm")),
            positions=Parameter("model.decoder.embed_positions.weight", positions, config.d_model),
            embedding_name="model.decoder.embed_tokens",
            layers_name="model.decoder.layers",
            audio_samples=tokens * FRAMES_PER_TOKEN * HOP_SAMPLES,
            audio_tokens=tokens,
        )
        self.encoder = WhisperEncoder(config, build.at("model.encoder"))

    def make_layer(self, config: Any, index: int, build: BuildContext) -> DecoderLayer:
        return WhisperDecoderLayer(config, build, config.max_source_positions, _UNBIASED)

    def encode(self, inputs: EncoderBatch) -> Tensor:
        assert inputs.samples is not None
        return self.encoder(inputs.samples, EncoderContext(inputs.starts))
