"""Qwen4: Qwen3.5's hybrid with hyper-connections, sparse attention and n-gram embeddings."""

from typing import Any

from outrider_kernels.ngram_embedding import NGramSpec
from outrider_kernels.sparse_attention import IndexerSpec
from outrider_shard.errors import UnsupportedError
from outrider_shard.layers import mrope
from outrider_shard.layers.hyper_connections import (
    HashedNGramTable,
    HyperConnection,
    NGramEmbedding,
)
from outrider_shard.layers.linear_attention import GatedDeltaNet
from outrider_shard.layers.mlp import MLP
from outrider_shard.layers.module import BuildContext, check_positive
from outrider_shard.layers.moe import FusedMoE
from outrider_shard.layers.norm import RMSNorm
from outrider_shard.layers.sparse_attention import SparseAttention
from outrider_shard.models.architectures import llama
from outrider_shard.models.architectures.qwen import qwen2, qwen3_5
from outrider_shard.models.causal_lm import DecoderLayer
from outrider_shard.models.config_checks import require
from outrider_shard.models.hyper_connected_lm import HyperConnectedLayer, HyperConnectedLM


class Qwen4ForCausalLM(HyperConnectedLM):
    """Dense Qwen4, which has no n-gram embedding."""

    def __init__(self, config: Any, build: BuildContext) -> None:
        require(config, "hidden_act", "silu", "swish")
        require(config, "linear_conv_kernel_dim", 4)
        require(config, "indexer_kv_heads", 1)
        # transformers allows one other type, whose name depends on its version.
        if len(set(config.layer_types)) < 2:
            raise UnsupportedError("config.json does not have both linear and sparse attention")
        mixer = _connection(config, build.at("model.hyper_connection_mixer"), has_output=False)
        super().__init__(config, build, streams=config.hc_count, mixer=mixer)
        self._config = config

    def check_vision(self, raw_vision_config: dict[str, Any]) -> None:
        mrope.check_scaling(self._config)

    def make_layer(self, config: Any, index: int, build: BuildContext) -> DecoderLayer:
        attention: GatedDeltaNet | SparseAttention
        if config.layer_types[index] == "linear_attention":
            gate = config.output_gate_type or "silu"
            attention = qwen3_5.gated_delta_net(config, build, gate_activation=gate)
            ple = _ngram_embedding(config, index, build.at("ple"), attention)
        else:
            attention, ple = _sparse_attention(config, build.at("self_attn")), None
        return HyperConnectedLayer(
            ple,
            _connection(config, build.at("attn_hyper_connection")),
            attention,
            _connection(config, build.at("mlp_hyper_connection")),
            self.make_mlp(config, build),
        )

    def make_mlp(self, config: Any, build: BuildContext) -> MLP | FusedMoE:
        return llama.make_mlp(config, build)


class Qwen4MoeForCausalLM(Qwen4ForCausalLM):
    """Every layer has routed experts and a shared one."""

    def make_mlp(self, config: Any, build: BuildContext) -> MLP | FusedMoE:
        return qwen2.make_experts(config, build, renormalize=config.norm_topk_prob)


class Qwen4ExpForCausalLM(Qwen4MoeForCausalLM):
    """The same model under the name of its preview."""


def _connection(config: Any, build: BuildContext, *, has_output: bool = True) -> HyperConnection:
    sizes = {"streams": config.hc_count, "rank": config.hc_lowrank}
    return HyperConnection(
        build, config.hidden_size, **sizes, eps=config.rms_norm_eps, has_output=has_output
    )


def _sparse_attention(config: Any, build: BuildContext) -> SparseAttention:
    head_dim, factor = config.head_dim, config.rope_parameters.get("partial_rotary_factor", 1.0)
    indexer = IndexerSpec(
        heads=config.indexer_n_heads,
        head_dim=config.indexer_head_dim,
        rotary_dim=int(head_dim * factor),
        block_tokens=config.indexer_compress_ratio,
        top_blocks=config.indexer_budget // config.indexer_compress_ratio,
    )
    return SparseAttention(
        build,
        config.hidden_size,
        indexer,
        eps=config.rms_norm_eps,
        num_heads=config.num_attention_heads,
        num_kv_heads=config.num_key_value_heads,
        head_dim=head_dim,
        rope=qwen3_5.make_rope(config, build),
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
        q_norm=RMSNorm(build.at("q_norm"), head_dim, config.rms_norm_eps, offset=1.0),
        k_norm=RMSNorm(build.at("k_norm"), head_dim, config.rms_norm_eps, offset=1.0),
        output_gate="q_proj",
    )


def _ngram_embedding(
    config: Any, index: int, build: BuildContext, attention: GatedDeltaNet
) -> NGramEmbedding | None:
    if index + 1 not in (layer_numbers := getattr(config, "ple_layer_ids", ())):
        return None
    check_positive(ple_conv_kernel_size=config.ple_conv_kernel_size)
    eos = config.eos_token_id
    spec = NGramSpec(
        max_order=config.ngram_size,
        heads_per_order=config.heads_per_ngram,
        eos_id=eos[0] if isinstance(eos, list) else eos,
        channels=config.hc_count * config.hidden_size,
        conv_taps=config.ple_conv_kernel_size,
    )
    table = HashedNGramTable(
        build.at("ple_embedding"),
        spec,
        config.ple_embed_dim // spec.heads,
        index=layer_numbers.index(index + 1),
        vocab_size=config.vocab_size,
        min_head_rows=config.ngram_vocab_size_base,
        row_multiple=config.make_ngram_vocab_size_divisible_by,
        seed=config.seed,
    )
    return NGramEmbedding(
        build,
        config.hidden_size,
        spec,
        table,
        embedding_size=config.ple_embed_dim,
        eps=config.rms_norm_eps,
        beside=attention.cache,
    )
