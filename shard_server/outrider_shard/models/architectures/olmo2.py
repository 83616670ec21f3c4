"""OLMo 2: norms after attention and the MLP instead of before, and a norm of queries and keys."""

from typing import Any

from torch import Tensor

from outrider_shard.layers.attention import SelfAttention
from outrider_shard.layers.forward_context import ForwardContext
from outrider_shard.layers.module import BuildContext
from outrider_shard.layers.norm import Normed, RMSNorm
from outrider_shard.models.architectures import llama
from outrider_shard.models.causal_lm import DecoderLayer
from outrider_shard.models.config_checks import head_dim_of


class Olmo2DecoderLayer(DecoderLayer):
    """h = x + norm(attention(x)), and then h + norm(mlp(h))."""

    self_attn: SelfAttention

    def __init__(self, config: Any, build: BuildContext) -> None:
        size, head_dim, eps = config.hidden_size, head_dim_of(config), config.rms_norm_eps
        # The norms of queries and keys span the whole projections, not each head.
        heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
        self.self_attn = llama.make_attention(
            config,
            build,
            bias=config.attention_bias,
            q_norm=RMSNorm(build.at("self_attn.q_norm"), heads * head_dim, eps),
            k_norm=RMSNorm(build.at("self_attn.k_norm"), kv_heads * head_dim, eps),
        )
        self.post_attention_norm = RMSNorm(build.at("post_attention_layernorm"), size, eps)
        self.mlp = llama.make_mlp(config, build)
        self.post_mlp_norm = RMSNorm(build.at("post_feedforward_layernorm"), size, eps)

    def __call__(self, hidden: Tensor, ctx: ForwardContext) -> Tensor:  # [tokens, hidden_size]
        attended = self.self_attn(Normed(hidden), ctx, residual=None)
        hidden = ctx.prune(hidden)
        self.post_attention_norm.add_to(hidden, Normed(attended))
        self.post_mlp_norm.add_to(hidden, Normed(self.mlp(Normed(hidden), ctx, residual=None)))
        return hidden


class Olmo2ForCausalLM(llama.LlamaForCausalLM):
    """Outside its layers it is Llama."""

    def make_layer(self, config: Any, index: int, build: BuildContext) -> DecoderLayer:
        return Olmo2DecoderLayer(config, build)
