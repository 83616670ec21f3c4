"""OLMo 2: norms after attention and the MLP instead of before, and a norm of queries and keys."""

from typing import Any

from torch import Tensor

from outrider_shard.layers.attention import SelfAttention
from outrider_shard.layers.forward_context import ForwardContext
from outrider_shard.layers.module import BuildContext
from outrider_shard.layers.norm import Normed, RMSNorm
from outrider_shard.models.architectures.llama import (
    LlamaForCausalLM,
    llama_attention,
    llama_mlp,
)
from outrider_shard.models.causal_lm import DecoderLayer
from outrider_shard.models.config_checks import (
    head_dim_of,
)


class Olmo2DecoderLayer(DecoderLayer):
    """h = x + norm(attention(x)), and then h + norm(mlp(h))."""

    self_attn: SelfAttention

    def __init__(self, config: Any, build: BuildContext) -> None:
        size, head_dim, eps = config.hidden_size, head_dim_of(config), config.rms_norm_eps
        self.self_attn = llama_attention(
            config,
            build,
            qkv_bias=config.attention_bias,
            output_bias=config.attention_bias,
            # Over the whole projections, not over each head.
            q_norm=RMSNorm(
                build.at("self_attn.q_norm"), config.num_attention_heads * head_dim, eps
            ),
            k_norm=RMSNorm(
                build.at("self_attn.k_norm"), config.num_key_value_heads * head_dim, eps
            ),
        )
        self.post_attention_norm = RMSNorm(build.at("post_attention_layernorm"), size, eps)
        self.mlp = llama_mlp(config, build)
        self.post_mlp_norm = RMSNorm(build.at("post_feedforward_layernorm"), size, eps)

    def __call__(self, hidden: Tensor, ctx: ForwardContext) -> Tensor:  # [tokens, hidden_size]
        hidden = self.self_attn(
            Normed(hidden), ctx, residual=hidden, post_norm=self.post_attention_norm
        )
        return self.mlp(Normed(hidden), ctx, residual=hidden, post_norm=self.post_mlp_norm)


class Olmo2ForCausalLM(LlamaForCausalLM):
    """Outside its layers it is Llama."""

    def make_layer(self, config: Any, index: int, build: BuildContext) -> DecoderLayer:
        return Olmo2DecoderLayer(config, build)
