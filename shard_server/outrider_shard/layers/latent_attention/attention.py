"""The latent attention layer: its projections, and each rank's heads."""

from typing import NamedTuple

from torch import Tensor

from outrider_kernels.latent_attention import (
    FusedLatentAttention,
    LatentAttentionSpec,
    LatentInputs,
    LatentWeights,
)
from outrider_shard.layers.attention import share_heads
from outrider_shard.layers.cache_spec import PAGE_TOKENS, LatentCacheSpec, LayerCache, pages_for
from outrider_shard.layers.forward_context import ForwardContext
from outrider_shard.layers.linear import ColumnParallelLinear, RowParallelLinear
from outrider_shard.layers.module import BuildContext, Module, Parameter, check_positive
from outrider_shard.layers.norm import Normed, RMSNorm
from outrider_shard.layers.rotary import RotaryEmbedding
from outrider_shard.quantization.unpacked import to_kernel_layout
from outrider_shard.weights.readers import Weights
from outrider_shard.weights.splits import MatrixSlice, Split


class LatentProjections(NamedTuple):
    """What the layer has computed when it comes to attend."""

    hidden: Normed  # its input
    query_latents: Normed | None  # the input of `q_b_proj`, if the queries have a low rank
    inputs: LatentInputs


class LatentAttention(Module):
    """Attention that caches one latent and one RoPE key a token, for all heads.

    Tensor parallelism splits the heads, and every rank keeps the whole cache.
    """

    kernel_args: LatentWeights  # once loaded

    def __init__(
        self,
        build: BuildContext,
        hidden_size: int,
        *,
        num_heads: int,
        q_lora_rank: int | None,
        kv_lora_rank: int,
        nope_dim: int,
        rope_dim: int,
        value_dim: int,
        rope: RotaryEmbedding | None,
        scale: float | None = None,
        eps: float = 1e-6,
        bias: bool = False,
        sparse: bool = False,
    ) -> None:
        """`rope` is for `rope_dim` channels. `eps` is that of the latents' norms."""
        check_positive(query_heads=num_heads, q_lora_rank=q_lora_rank, kv_lora_rank=kv_lora_rank)
        check_positive(qk_nope_head_dim=nope_dim, qk_rope_head_dim=rope_dim, v_head_dim=value_dim)
        heads = share_heads(num_heads, num_heads, build.ranks).query
        sizes = kv_lora_rank, nope_dim, rope_dim, value_dim
        scale = scale or (nope_dim + rope_dim) ** -0.5
        pages = PAGE_TOKENS, pages_for(build.max_positions)
        self.attention_spec = spec = LatentAttentionSpec(
            len(heads), *sizes, *pages, scale, build.dtype, build.device, build.invariant, sparse
        )
        self.cache_spec = LatentCacheSpec(num_heads, *sizes, scale)
        self.cache = LayerCache(self.cache_spec, spec, spec.cache_shape, build.dtype, build.device)

        def ending_in_rope(count: int, part: range, unrotated: int) -> Split:
            rotated = (unrotated + at for at in (rope.head_order if rope else range(rope_dim)))
            return Split.of_heads(count, part, unrotated + rope_dim, [*range(unrotated), *rotated])

        queries = ending_in_rope(num_heads, heads, nope_dim)
        first = ("q_a_proj", Split.whole(q_lora_rank)) if q_lora_rank else ("q_proj", queries)
        outputs = [first, ("kv_a_proj_with_mqa", ending_in_rope(1, range(1), kv_lora_rank))]
        self.qkv_a_proj = ColumnParallelLinear(build, "qkv_a_proj", hidden_size, outputs, bias=bias)
        self._widths = [split.taken for _, split in outputs]
        self.q_a_layernorm = self.q_b_proj = None
        if q_lora_rank:
            self.q_a_layernorm = RMSNorm(build.at("q_a_layernorm"), q_lora_rank, eps)
            outputs = [("q_b_proj", queries)]
            self.q_b_proj = ColumnParallelLinear(build, "q_b_proj", q_lora_rank, outputs)
        self.kv_a_layernorm = RMSNorm(build.at("kv_a_layernorm"), kv_lora_rank, eps)
        expanded = Split.of_heads(num_heads, heads, nope_dim + value_dim)
        self._kv_b = MatrixSlice(build.name("kv_b_proj"), expanded, Split.whole(kv_lora_rank))
        self.kv_b_proj = Parameter(build.name("kv_b_proj.weight"), *self._kv_b.shape)
        values = Split.of_heads(num_heads, heads, value_dim)
        self.o_proj = RowParallelLinear(build, "o_proj", values, hidden_size, bias=bias)
        self._cos_sin = rope.cos_sin if rope else None
        self.position_functions = [rope.cos_sin] if rope else []
        self._build = build

    def load_weights(self, weights: Weights) -> None:
        super().load_weights(weights)
        # The kernels apply it to queries and results, head by head, so it is kept unquantized.
        stored = self._build.quant_method.read_slice(weights, self._kv_b, exact=True)
        matrix = to_kernel_layout(stored)
        plain = matrix if isinstance(matrix, Tensor) else matrix.dequantized()
        by_head = plain.unflatten(0, (self.attention_spec.heads, -1))
        self.kv_b_proj.fill(by_head.to(self._build.dtype, copy=True).contiguous())
        self.kernel_args = LatentWeights(self.kv_a_layernorm.kernel_args, self.kv_b_proj.data)

    def __call__(self, x: Normed, ctx: ForwardContext, *, residual: Tensor | None) -> Tensor:
        """residual + attention(x), in place; or without a residual, attention(x) as a new tensor.

        The last layer gives only the wanted rows.
        """
        queries, latents = self.qkv_a_proj.split(x, ctx.lora_slots, self._widths)
        query_latents = None
        if self.q_a_layernorm and self.q_b_proj:
            query_latents = self._normed_columns(self.q_a_layernorm, queries)
            queries = self.q_b_proj(query_latents, ctx.lora_slots)
        inputs = LatentInputs(
            queries.unflatten(1, (self.attention_spec.heads, -1)),
            latents,
            ctx.by_position.get(self._cos_sin),
            ctx.batch.slot_mapping(self.cache_spec),
        )
        attended = self.attend(LatentProjections(x, query_latents, inputs), ctx).flatten(1)
        if ctx.output_indices is not None:
            attended = ctx.prune(attended)
            residual = None if residual is None else ctx.prune(residual)
        return self.o_proj(attended, residual, ctx.lora_slots)

    def write_kv(self, x: Normed, ctx: ForwardContext) -> None:
        """Caches the tokens' latents as a call would, and does not attend."""
        spec, (_, latents) = self.attention_spec, self.qkv_a_proj.split(x, None, self._widths)
        unused_queries = latents.new_empty(len(latents), spec.heads, spec.nope_dim + spec.rope_dim)
        slots, cos_sin = ctx.batch.slot_mapping(self.cache_spec), ctx.by_position.get(self._cos_sin)
        self.cache_tokens(
            LatentProjections(x, None, LatentInputs(unused_queries, latents, cos_sin, slots)), ctx
        )

    def cache_tokens(self, projections: LatentProjections, ctx: ForwardContext) -> None:
        _, kernel = ctx.batch.kernels(self.cache_spec)[0]
        kernel.rope_and_cache(projections.inputs, self.kernel_args, ctx.cache)

    def _normed_columns(self, norm: RMSNorm, x: Tensor) -> Normed:
        """A GEMM needs contiguous rows. On a GPU the norm's own kernel can make that copy."""
        if x.is_cuda and (self._build.invariant or not x.is_contiguous()):
            return Normed(self._build.ops.rms_norm(x, norm.kernel_args))
        return norm(x.contiguous())

    def attend(self, projections: LatentProjections, ctx: ForwardContext) -> Tensor:
        """Caches the tokens, and attends to every key: [tokens, heads, value_dim]."""
        spec, inputs = self.attention_spec, projections.inputs
        out = inputs.queries.new_empty(len(inputs.queries), spec.heads, spec.value_dim)
        match ctx.batch.kernels(self.cache_spec):
            case [(_, FusedLatentAttention() as only)]:
                only.rope_and_run(inputs, self.kernel_args, ctx.cache, out)
            case segments:
                segments[0][1].rope_and_cache(inputs, self.kernel_args, ctx.cache)
                for span, planned in segments:
                    planned.run(inputs.queries[span], self.kernel_args, ctx.cache, out[span])
        return out
