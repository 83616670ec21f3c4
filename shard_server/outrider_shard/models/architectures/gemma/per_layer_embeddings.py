"""Per-layer embeddings (PLE): a small input of its own for each layer, looked up by token."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from outrider_shard.errors import UnsupportedError
from outrider_shard.layers.embedding import VocabParallelEmbedding
from outrider_shard.layers.forward_context import ForwardContext
from outrider_shard.layers.linear import replicated_linear
from outrider_shard.layers.model_input import NO_FEATURE
from outrider_shard.layers.module import BuildContext, Module
from outrider_shard.layers.norm import Normed, RMSNorm
from outrider_shard.quantization.methods import OnlineQuantMethod, QuantMethod


class PerLayerEmbedding(Module):
    """(embedding(token) + norm(projection(hidden))) / sqrt(2), as [tokens, layers * width]."""

    def __init__(self, config: Any, build: BuildContext) -> None:
        if config.vocab_size_per_layer_input < config.vocab_size:
            raise UnsupportedError("config.json has per-layer embeddings for only some tokens")
        size, self._width = config.hidden_size, config.hidden_size_per_layer_input
        total = config.num_hidden_layers * self._width
        self.embedding = VocabParallelEmbedding(
            build.at("embed_tokens_per_layer"),
            config.vocab_size_per_layer_input,
            total,
            scale=self._width**0.5,
        )
        if isinstance(build.quant_method, OnlineQuantMethod):  # as an embedding, it stays exact
            build = replace(build, quant_method=QuantMethod())
        self.projection = replicated_linear(build, "per_layer_model_projection", size, total)
        # The projection is scaled by size ** -0.5, which the norm undoes but for its epsilon.
        eps = config.rms_norm_eps * size
        self.norm = RMSNorm(build.at("per_layer_projection_norm"), self._width, eps)
        self._scale = torch.tensor([0.5**0.5], dtype=torch.float32, device=build.device)
        self._pad_id = config.pad_token_id or 0

    def __call__(self, hidden: Tensor, ctx: ForwardContext) -> Tensor:
        ids, media = ctx.batch.tokens.ids, ctx.batch.tokens.images
        if media is not None:  # where features take a token's place, it counts as padding
            ids = ids.where(media.slots == NO_FEATURE, self._pad_id)
        inputs = self.embedding.lookup(ids)
        projected = self.projection(Normed(hidden), ctx.lora_slots).view(-1, self._width)
        self.norm.add_to(inputs.view(-1, self._width), Normed(projected), scale=self._scale)
        return inputs


class PerLayerInput(Module):
    """A layer's third block: up(gelu(gate(hidden)) * its input), with the norm that follows."""

    def __init__(self, config: Any, index: int, build: BuildContext) -> None:
        size, width = config.hidden_size, config.hidden_size_per_layer_input
        self.gate = replicated_linear(build, "per_layer_input_gate", size, width)
        self.projection = replicated_linear(build, "per_layer_projection", width, size)
        self.post_norm = RMSNorm(build.at("post_per_layer_input_norm"), size, config.rms_norm_eps)
        self._columns, self._ops = slice(index * width, (index + 1) * width), build.ops

    def __call__(self, hidden: Tensor, ctx: ForwardContext) -> Tensor:
        ctx.per_layer_inputs = inputs = ctx.prune(ctx.per_layer_inputs)
        gates = self.gate(Normed(hidden), ctx.lora_slots)
        gated = self._ops.act_and_mul(gates, inputs[:, self._columns], "gelu_tanh")
        return self.projection(Normed(gated), ctx.lora_slots)
