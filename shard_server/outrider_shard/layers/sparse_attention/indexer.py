"""The indexer of sparse attention: a few small query heads, and one key for each block."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from outrider_kernels.sparse_attention import IndexerSpec, IndexerWeights
from outrider_shard.errors import UnsupportedError
from outrider_shard.layers.cache_spec import PAGE_TOKENS
from outrider_shard.layers.forward_context import PositionFunction
from outrider_shard.layers.linear import ColumnParallelLinear
from outrider_shard.layers.model_input import InputTokens
from outrider_shard.layers.module import BuildContext, Module, check_positive
from outrider_shard.layers.mrope import MultimodalAngles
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
        at_starts = replace(tokens, positions=starts)
        if isinstance(self.function, MultimodalAngles) and tokens.row_rope is not None:
            offsets = _rope_offsets_at(starts, tokens, tokens.row_rope.block_offsets)
            return self.function.at(at_starts, offsets)
        return self.function(at_starts)


def _rope_offsets_at(starts: Tensor, tokens: InputTokens, by_row: Tensor) -> Tensor:
    """A block may have begun in an earlier pass, so `by_row` keeps each row's last prefilled one's.

    It is never stale, since a row with recurrent states starts at a page's end.
    """
    rows, positions, sent_lengths = tokens.rows, tokens.positions, tokens.sent_lengths
    offsets = by_row[:, rows] * (starts < sent_lengths)
    if tokens.images is None:
        return offsets
    first = (torch.arange(len(rows), device=rows.device) + starts - positions).clamp_(min=0)
    is_in_pass = (rows[first] == rows) & (positions[first] == starts)
    offsets = torch.where(is_in_pass, tokens.images.rope_offsets[:, first], offsets)
    ends_chunk = (rows != functional.pad(rows[1:], (0, 1), value=-1)) & (positions < sent_lengths)
    by_row[:, rows.where(ends_chunk, -1)] = offsets  # the last row is padding
    return offsets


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
