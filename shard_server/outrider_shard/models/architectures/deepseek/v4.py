"""DeepSeek V4: compressed attention, constrained hyper-connections, and experts chosen by hash."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from outrider_kernels.hyper_connections.constrained import StreamShares
from outrider_kernels.sparse_attention import IndexerSpec
from outrider_shard.errors import UnsupportedError
from outrider_shard.layers.cache_spec import PAGE_TOKENS
from outrider_shard.layers.forward_context import ForwardContext
from outrider_shard.layers.hyper_connections import ConstrainedHyperConnection
from outrider_shard.layers.module import BuildContext, check_positive
from outrider_shard.layers.moe import Activation, FusedMoE, TopKRouting
from outrider_shard.layers.moe.deepseek import DEEPSEEK_LAYOUT
from outrider_shard.layers.norm import RMSNorm
from outrider_shard.layers.rope_settings import rope_switches
from outrider_shard.layers.rotary import get_rope
from outrider_shard.layers.sparse_attention import CompressedAttention
from outrider_shard.models.causal_lm import CachingLayer, CausalLM, DecoderLayer
from outrider_shard.models.config_checks import require

_HASH_LAYOUT = DEEPSEEK_LAYOUT._replace(correction_bias=None, token_table="gate.tid2eid")


class DeepseekV4DecoderLayer(DecoderLayer):
    """It takes and gives all the residual streams, as [tokens, hc_mult * hidden_size]."""

    input_layernorm: RMSNorm

    def __init__(self, config: Any, index: int, build: BuildContext) -> None:
        size, eps = config.hidden_size, config.rms_norm_eps
        self.attn_hc = _connection(config, build.at("attn_hc"))
        self.input_layernorm = RMSNorm(build.at("input_layernorm"), size, eps)
        self.attention = _attention(config, config.layer_types[index], build.at("self_attn"))
        self.ffn_hc = _connection(config, build.at("ffn_hc"))
        self.post_attention_layernorm = RMSNorm(build.at("post_attention_layernorm"), size, eps)
        self.mlp = _experts(config, config.mlp_layer_types[index], build.at("mlp"))
        self._shape = config.hc_mult, size

    @property
    def caching_layers(self) -> Sequence[CachingLayer]:
        return self.attention.caches

    def __call__(self, hidden: Tensor, ctx: ForwardContext) -> Tensor:
        streams = hidden.unflatten(1, self._shape)
        x, shares = self.attn_hc.collapse(streams)
        output = self.attention(self.input_layernorm(x), ctx)
        shares = StreamShares(*map(ctx.prune, shares))
        streams = self.attn_hc.expand(ctx.prune(streams), output, shares)

        x, shares = self.ffn_hc.collapse(streams)
        ids = ctx.prune(ctx.batch.tokens.ids)
        output = self.mlp(self.post_attention_layernorm(x), ctx, residual=None, token_ids=ids)
        return self.ffn_hc.expand(streams, output, shares).flatten(1)


class DeepseekV4ForCausalLM(CausalLM):
    """The embedding starts every stream, and `hc_head` collapses them for the final norm."""

    has_several_streams = True

    def __init__(self, config: Any, build: BuildContext) -> None:
        require(config, "hidden_act", "silu", "swish")
        require(config, "scoring_func", "sqrtsoftplus", "sigmoid")
        require(config, "mlp_bias", False)
        if rope_switches(config):
            raise UnsupportedError("config.json has a RoPE scaling that follows the length")
        norm = RMSNorm(build.at("model.norm"), config.hidden_size, config.rms_norm_eps)
        super().__init__(config, build, norm=norm, stage_width=config.hc_mult * config.hidden_size)
        hc_head = _connection(config, build.at("model.hc_head"), is_head=True)
        self.hc_head = hc_head if build.ranks.is_last_pp_rank else None
        self._shape = config.hc_mult, config.hidden_size
        # PyTorch's compressed attention reads the rows' lengths on the host.
        self.traits = self.traits._replace(can_be_captured=build.device.type == "cuda")

    def make_layer(self, config: Any, index: int, build: BuildContext) -> DecoderLayer:
        return DeepseekV4DecoderLayer(config, index, build)

    def run_layers(self, hidden: Tensor, ctx: ForwardContext, caches: Sequence[Tensor]) -> Tensor:
        if self.embed_tokens:
            hidden = hidden.repeat(1, self._shape[0])
        hidden = super().run_layers(hidden, ctx, caches)
        if self.hc_head is None:
            return hidden
        return self.hc_head.collapse(hidden.unflatten(1, self._shape))[0]


def _connection(
    config: Any, build: BuildContext, *, is_head: bool = False
) -> ConstrainedHyperConnection:
    return ConstrainedHyperConnection(
        build,
        config.hidden_size,
        streams=config.hc_mult,
        norm_eps=config.rms_norm_eps,
        eps=config.hc_eps,
        sinkhorn_iterations=config.hc_sinkhorn_iters,
        is_head=is_head,
    )


def _attention(config: Any, kind: str, build: BuildContext) -> CompressedAttention:
    check_positive(o_groups=config.o_groups)
    if config.num_attention_heads % config.o_groups:
        raise UnsupportedError("config.json sets o_groups so that a head lies in two groups")
    rope_name = "main" if kind == "sliding_attention" else "compress"
    factor = config.rope_parameters[rope_name].get("partial_rotary_factor", 1.0)
    rotary_dim, group_tokens, indexer = int(config.head_dim * factor), 0, None
    if kind != "sliding_attention":
        check_positive(compress_rates=(group_tokens := config.compress_rates[kind]))
        is_whole_pages = kind == "heavily_compressed_attention" and group_tokens % PAGE_TOKENS == 0
        if PAGE_TOKENS % group_tokens and not is_whole_pages:
            raise UnsupportedError(
                f"config.json sets compress_rates to {group_tokens} for {kind}, "
                f"which does not fit pages of {PAGE_TOKENS} tokens"
            )
    if kind == "compressed_sparse_attention":
        check_positive(index_n_heads=config.index_n_heads, index_topk=config.index_topk)
        if config.index_head_dim < rotary_dim or config.index_head_dim % 2:
            raise ValueError(f"its index_head_dim is odd, or less than {rotary_dim} for RoPE")
        sizes = config.index_n_heads, config.index_head_dim, rotary_dim
        indexer = IndexerSpec(*sizes, block_tokens=group_tokens, top_blocks=config.index_topk)
    return CompressedAttention(
        build,
        config.hidden_size,
        num_heads=config.num_attention_heads,
        head_dim=config.head_dim,
        rotary_dim=rotary_dim,
        rope=get_rope(
            build, config, config.head_dim, layer_type=rope_name, partial_rotary_factor=factor
        ),
        q_lora_rank=config.q_lora_rank,
        output_groups=config.o_groups,
        output_rank=config.o_lora_rank,
        window=config.sliding_window,
        group_tokens=group_tokens,
        indexer=indexer,
        eps=config.rms_norm_eps,
    )


def _experts(config: Any, kind: str, build: BuildContext) -> FusedMoE:
    """As in transformers, the weights always sum to the scale, and there is one shared expert."""
    check_positive(swiglu_limit=config.swiglu_limit)
    routing = TopKRouting(
        config.num_experts_per_tok,
        renormalize=True,
        scoring="sigmoid" if config.scoring_func == "sigmoid" else "sqrt_softplus",
        gates_shared=False,
        scale=float(config.routed_scaling_factor),
    )
    return FusedMoE(
        build,
        config.hidden_size,
        config.moe_intermediate_size,
        num_experts=config.n_routed_experts,
        routing=routing,
        activation=Activation(limit=float(config.swiglu_limit)),
        shared_intermediate_size=config.moe_intermediate_size,
        layout=_HASH_LAYOUT if kind == "hash_moe" else DEEPSEEK_LAYOUT,
        vocab_size=config.vocab_size,
    )
