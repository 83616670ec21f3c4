"""DeepSeek V3.2 and GLM-5: V3 with an indexer that selects the tokens to attend to."""

from collections.abc import Sequence
from typing import Any

from outrider_kernels.sparse_attention import IndexerSpec
from outrider_runtime.errors import StartupError
from outrider_shard.distributed.parallel_state import ParallelState
from outrider_shard.errors import UnsupportedError
from outrider_shard.layers.latent_attention import LatentAttention
from outrider_shard.layers.module import BuildContext
from outrider_shard.layers.sparse_attention import SparseLatentAttention
from outrider_shard.models.architectures import llama
from outrider_shard.models.architectures.deepseek import v3
from outrider_shard.models.causal_lm import CachingLayer, DecoderLayer
from outrider_shard.models.config_checks import require


class IndexedDecoderLayer(llama.LlamaDecoderLayer):
    """Its indexer, if it has one, keeps a second cache."""

    self_attn: SparseLatentAttention

    @property
    def caching_layers(self) -> Sequence[CachingLayer]:
        indexer = self.self_attn.indexer
        return [self.self_attn, indexer] if indexer else [self.self_attn]


class DeepseekV32ForCausalLM(v3.Glm4MoeLiteForCausalLM):
    """Every layer has an indexer. As in GLM-4.7-Flash, the config lists the dense layers."""

    index_interleaved = False  # the indexer's RoPE; that of attention always is

    def __init__(self, config: Any, build: BuildContext) -> None:
        if not config.q_lora_rank:
            raise UnsupportedError("config.json has an indexer and no q_lora_rank")
        self._indexed_layers = self.indexed_layers(config)
        super().__init__(config, build)
        # PyTorch's sparse attention reads the rows' lengths on the host.
        self.traits = self.traits._replace(can_be_captured=build.device.type == "cuda")

    def indexed_layers(self, config: Any) -> Sequence[int]:
        return range(config.num_hidden_layers)

    def make_layer(self, config: Any, index: int, build: BuildContext) -> DecoderLayer:
        require(config, "hidden_act", "silu", "swish")
        attention = self.make_attention(config, index, build)
        return IndexedDecoderLayer(config, build, attention, self.make_mlp(config, index, build))

    def make_attention(self, config: Any, index: int, build: BuildContext) -> LatentAttention:
        require(config, "head_dim", config.qk_rope_head_dim)
        sizes = config.index_n_heads, config.index_head_dim, config.qk_rope_head_dim
        return v3.make_attention(
            config,
            build,
            SparseLatentAttention,
            indexer=IndexerSpec(*sizes, block_tokens=1, top_blocks=config.index_topk),
            has_indexer=index in self._indexed_layers,
            index_interleaved=self.index_interleaved,
        )

    def stage_layers(self, ranks: ParallelState, count: int) -> range:
        """Each stage starts with an indexer, so no selection passes between stages."""
        starts = [*self._indexed_layers, count]
        if ranks.pp_size > (most := len(self._indexed_layers)):
            raise StartupError(
                f"a stage must start with a layer that has an indexer, and only {most} do; "
                f"lower --pipeline-parallel-size to {most}"
            )
        own = ranks.pp_layers(most)
        return range(starts[own.start], starts[own.stop])


class GlmMoeDsaForCausalLM(DeepseekV32ForCausalLM):
    """GLM-5. A "shared" layer has no indexer, and reuses the selection of the last "full" one."""

    index_interleaved = True

    def indexed_layers(self, config: Any) -> Sequence[int]:
        kinds = config.indexer_types[: config.num_hidden_layers]
        if len(kinds) < config.num_hidden_layers or kinds[0] == "shared":
            raise ValueError("its indexer_types leave a layer without an indexer to go by")
        return [index for index, kind in enumerate(kinds) if kind != "shared"]
