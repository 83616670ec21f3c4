"""The first Gemma, as the text model of PaliGemma."""

from typing import Any

from outrider_shard.layers.module import BuildContext
from outrider_shard.layers.norm import RMSNorm
from outrider_shard.models.architectures import llama
from outrider_shard.models.causal_lm import CausalLM, DecoderLayer


class GemmaForCausalLM(CausalLM):
    """Llama's block, with scaled embeddings and with norms whose weights are stored less one."""

    def __init__(self, config: Any, build: BuildContext) -> None:
        norm = RMSNorm(build.at("model.norm"), config.hidden_size, config.rms_norm_eps, offset=1.0)
        super().__init__(config, build, norm=norm, embedding_scale=config.hidden_size**0.5)

    def make_layer(self, config: Any, index: int, build: BuildContext) -> DecoderLayer:
        attention = llama.make_attention(config, build, bias=config.attention_bias)
        mlp = llama.make_mlp(config, build)
        return llama.LlamaDecoderLayer(config, build, attention, mlp, norm_offset=1.0)
