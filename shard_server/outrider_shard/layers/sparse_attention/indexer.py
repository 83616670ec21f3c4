"""The indexer of sparse attention: a few small query heads, and one key for each block."""

from dataclasses import dataclass, replace

from torch import Tensor

from outrider_kernels.sparse_attention import IndexerSpec, IndexerWeights
from outrider_shard.errors import UnsupportedError
from outrider_shard.layers.cache_spec import PAGE_TOKENS
from outrider_shard.layers.forward_context import PositionFunction
from outrider_shard.layers.linear import ColumnParallelLinear
from outrider_shard.layers.model_input import InputTokens
from outrider_shard.layers.module import BuildContext, Module, check_positive
from outrider_shard.layers.norm import RMSNorm
from outrider_shard.weights.readers import Weights
from outrider_shard.weights.splits import Split


@dataclass(frozen=True)
class AtBlockStart:
    """A position function, taken at the first token of each token's block."""

    function: PositionFunction
    block_tokens: int

    def __call__(self, tokens: InputTokens) -> Tensor:
        starts = tokens.positions - tokens.positions % self.block_tokens
        return self.function(replace(tokens, positions=starts))


class Indexer(Module):
    """Its projection and norms. Every rank has all of it, so that all choose the same blocks."""

    kernel_args: IndexerWeights  # once loaded

    def __init__(
        self, build: BuildContext, hidden_size: int, spec: IndexerSpec, eps: float
    ) -> None:
        check_positive(**{f"indexer_{name}": size for name, size in spec._asdict().items()})
        if PAGE_TOKENS % spec.block_tokens:
            raise UnsupportedError(
                f"config.json sets indexer_compress_ratio to {spec.block_tokens}, "
                f"which does not divide a page of {PAGE_TOKENS} tokens"
            )
        outputs = [("index_qk_proj", Split.whole((spec.heads + 1) * spec.head_dim))]
        self.qk_proj = ColumnParallelLinear(build, "index_qk_proj", hidden_size, outputs)
        self.q_norm = RMSNorm(build.at("q_layernorm"), spec.head_dim, eps, offset=1.0)
        self.k_norm = RMSNorm(build.at("k_layernorm"), spec.head_dim, eps, offset=1.0)
        self.spec = spec

    def load_weights(self, weights: Weights) -> None:
        super().load_weights(weights)
        self.kernel_args = IndexerWeights(self.q_norm.kernel_args.weight, *self.k_norm.kernel_args)
