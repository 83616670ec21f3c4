"""Ministral 3: Mistral whose queries grow with their position, as in Llama 4."""

from typing import Any

import torch

from outrider_shard.layers.forward_context import PositionFunction
from outrider_shard.layers.module import BuildContext
from outrider_shard.models.architectures import llama
from outrider_shard.models.causal_lm import DecoderLayer


class Ministral3ForCausalLM(llama.LlamaForCausalLM):
    """Every layer has the sliding window, if there is one."""

    def __init__(self, config: Any, build: BuildContext) -> None:
        self._query_scale = _query_scale(config, build)
        super().__init__(config, build)

    def make_layer(self, config: Any, index: int, build: BuildContext) -> DecoderLayer:
        attention = llama.make_attention(
            config, build, sliding_window=config.sliding_window, query_scale=self._query_scale
        )
        return llama.LlamaDecoderLayer(config, build, attention, llama.make_mlp(config, build))


def _query_scale(config: Any, build: BuildContext) -> PositionFunction | None:
    """1 + beta * log(1 + floor(position / the original context's length))."""
    beta = config.rope_parameters["llama_4_scaling_beta"]
    length = config.rope_parameters["original_max_position_embeddings"]
    if not beta or build.max_positions <= length:
        return None
    floors = torch.arange(build.max_positions // length + 1, device=build.device)
    scales = (1 + beta * floors.float().log1p())[:, None, None]
    return lambda tokens: scales[tokens.positions // length]
