"""DeepSeek V4's attention: to a sliding window, and to compressed entries of the whole context."""

import torch
from torch import Tensor

from outrider_kernels.sparse_attention import IndexerSpec
from outrider_kernels.sparse_attention.compressed import (
    CompressedAttentionSpec,
    compressed_attention_for,
)
from outrider_shard.layers.attention import share_heads
from outrider_shard.layers.cache_spec import PAGE_TOKENS, CompressedCacheSpec
from outrider_shard.layers.forward_context import ForwardContext, PositionFunction
from outrider_shard.layers.linear import ColumnParallelLinear, RowParallelLinear
from outrider_shard.layers.module import BuildContext, Module, Parameter, check_positive
from outrider_shard.layers.norm import Normed, RMSNorm
from outrider_shard.layers.rotary import RotaryEmbedding
from outrider_shard.layers.sparse_attention.compressor import Compressor, EntryIndexer, VectorCache
from outrider_shard.layers.sparse_attention.indexer import AtBlockStart
from outrider_shard.quantization.unpacked import to_kernel_layout
from outrider_shard.weights.readers import Weights
from outrider_shard.weights.splits import MatrixSlice, Split


class CompressedAttention(Module):
    """Its one KV head is both key and value. Every rank keeps all the caches, and splits the heads.

    With `group_tokens` it is heavily compressed attention (HCA), which sees every entry. With an
    `indexer` too it is compressed sparse attention (CSA), which sees the best ones.
    """

    def __init__(
        self,
        build: BuildContext,
        hidden_size: int,
        *,
        num_heads: int,
        head_dim: int,
        rotary_dim: int,
        rope: RotaryEmbedding,
        q_lora_rank: int,
        output_groups: int,
        output_rank: int,
        window: int,
        group_tokens: int,
        indexer: IndexerSpec | None,
        eps: float,
    ) -> None:
        """`output_groups` of the heads each have a projection to `output_rank` channels."""
        check_positive(query_heads=num_heads, q_lora_rank=q_lora_rank, sliding_window=window)
        check_positive(o_lora_rank=output_rank)
        self._heads, groups = share_heads(num_heads, output_groups, build.ranks)
        sizes = len(self._heads), head_dim, rotary_dim, window, group_tokens, indexer, eps
        spec = CompressedAttentionSpec(
            *sizes, PAGE_TOKENS, build.dtype, build.device, build.invariant
        )
        self._ops = ops = compressed_attention_for(spec, build.fast_paths)

        outputs = [("q_a_proj", Split.whole(q_lora_rank)), ("kv_proj", Split.whole(head_dim))]
        self.qkv_a_proj = ColumnParallelLinear(build, "qkv_a_proj", hidden_size, outputs)
        self._widths = [q_lora_rank, head_dim]
        self.q_a_norm = RMSNorm(build.at("q_a_norm"), q_lora_rank, eps)
        outputs = [("q_b_proj", Split.of_heads(num_heads, self._heads, head_dim))]
        self.q_b_proj = ColumnParallelLinear(build, "q_b_proj", q_lora_rank, outputs)
        self.q_b_norm = RMSNorm(build.at("q_b_norm"), head_dim, eps, weight_name=None)
        self.kv_norm = RMSNorm(build.at("kv_norm"), head_dim, eps)
        self.sinks = Parameter(build.name("sinks"), num_heads)
        size = num_heads // output_groups
        first = self._heads.start % size  # 0, unless ranks share a group
        inputs = Split.of_heads(size, range(first, first + min(len(self._heads), size)), head_dim)
        self.o_a_proj = GroupedLinear(
            build.at("o_a_proj"), output_groups, groups, inputs, output_rank
        )
        inputs = Split.of_heads(output_groups, groups, output_rank)
        self.o_b_proj = RowParallelLinear(build, "o_b_proj", inputs, hidden_size)

        full = CompressedCacheSpec(num_heads)
        self._window = VectorCache(build, full._replace(window=window), PAGE_TOKENS, head_dim)
        self.caches = [self._window]  # in the order of `ctx.caches`
        self.compressor = self.indexer = None
        if group_tokens:
            own = build.at("compressor")
            self.compressor = Compressor(own, hidden_size, head_dim, spec, full, ops)
            self.caches += self.compressor.caches
        if indexer:
            own = build.at("compressor.indexer")
            self.indexer = EntryIndexer(own, hidden_size, q_lora_rank, spec, full, ops)
            self.caches += self.indexer.compressor.caches
        self._cos_sin, self._group_cos_sin = rope.cos_sin, AtBlockStart(rope.cos_sin, group_tokens)

    def load_weights(self, weights: Weights) -> None:
        super().load_weights(weights)
        self.sinks.fill(self.sinks.read_exact(weights)[list(self._heads)])

    def __call__(self, x: Normed, ctx: ForwardContext) -> Tensor:
        """A new tensor. The last layer gives only the wanted rows."""
        ops, cos_sin = self._ops, _angles(self._cos_sin, ctx)
        latents, keys = self.qkv_a_proj.split(x, ctx.lora_slots, self._widths)
        ops.rotate(keys[:, None], cos_sin, self.kv_norm.kernel_args.weight)
        window = self._window.write(keys, ctx.caches[0], ctx)
        query_latents = self.q_a_norm(latents.contiguous())
        queries = self.q_b_proj(query_latents, ctx.lora_slots).unflatten(1, (len(self._heads), -1))
        ops.rotate(queries, cos_sin, self.q_b_norm.kernel_args.weight)

        entries = selected = None
        if self.compressor:
            group_cos_sin = _angles(self._group_cos_sin, ctx)
            entries = self.compressor(x, group_cos_sin, ctx.caches[1:3], ctx)
            if self.indexer:
                index_keys = self.indexer.compressor(x, group_cos_sin, ctx.caches[3:], ctx)
                selected = self.indexer.select(x, query_latents, cos_sin, index_keys, ctx)
        attended = ops.attend(queries, self.sinks.data, window, entries, selected)
        ops.rotate(attended, cos_sin, inverse=True)  # the values were rotated too
        return self.o_b_proj(self.o_a_proj(ctx.prune(attended).flatten(1)), None, ctx.lora_slots)


class GroupedLinear(Module):
    """A matrix for each group of inputs. They are stored one on top of the other.

    With only a part of a group's `inputs`, a rank's result is a term of the whole one.
    """

    def __init__(
        self, build: BuildContext, count: int, groups: range, inputs: Split, outputs: int
    ) -> None:
        self.weight = Parameter(build.name("weight"), count * outputs, inputs.size)
        rows = (Split.of_heads(count, range(group, group + 1), outputs) for group in groups)
        self._slices = [MatrixSlice(build.prefix, own, inputs) for own in rows]
        self._ops, self._quant_method = build.ops, build.quant_method

    def load_weights(self, weights: Weights) -> None:
        matrices = (self._quant_method.read_slice(weights, part) for part in self._slices)
        self.weight.fill([self._ops.pack(to_kernel_layout(one)) for one in matrices])

    def __call__(self, x: Tensor) -> Tensor:
        pairs = zip(x.chunk(len(self._slices), 1), self.weight.data, strict=True)
        parts = [self._ops.linear(a.contiguous(), None, b, None, gated=False) for a, b in pairs]
        return torch.cat(parts, 1) if len(parts) > 1 else parts[0]


def _angles(function: PositionFunction, ctx: ForwardContext) -> Tensor:
    """The first layer that needs them in a pass computes them."""
    if function not in ctx.by_position:
        ctx.by_position[function] = function(ctx.batch.tokens)
    return ctx.by_position[function]
