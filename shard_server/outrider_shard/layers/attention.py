"""Self-attention: its projections, and each rank's heads."""

import logging
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from torch import Tensor

from outrider_kernels.attention import AttentionSpec
from outrider_kernels.ops import QKNorm
from outrider_kernels.ops.in_place import copy_into
from outrider_shard.distributed.parallel_state import ParallelState, split_range
from outrider_shard.errors import TooManyShardsError
from outrider_shard.layers.cache_spec import PAGE_TOKENS, AttentionCacheSpec, pages_for
from outrider_shard.layers.forward_context import ForwardContext, PositionFunction
from outrider_shard.layers.linear import ColumnParallelLinear, RowParallelLinear
from outrider_shard.layers.module import (
    BuildContext,
    Module,
    Parameter,
    check_positive,
    needs_restart,
)
from outrider_shard.layers.norm import Norm, Normed, RMSNorm
from outrider_shard.layers.paged_attention import PagedAttention
from outrider_shard.layers.rotary import RotaryEmbedding
from outrider_shard.quantization.kv_cache_ranges import measure_ranges
from outrider_shard.quantization.kv_cache_scales import (
    KVCacheScales,
    fp8_cache_obstacle,
    load_kv_cache_scales,
)
from outrider_shard.weights.readers import Weights
from outrider_shard.weights.splits import Split

log = logging.getLogger(__name__)


class RankHeads(NamedTuple):
    """The heads that one rank has under tensor parallelism."""

    query: range
    kv: range


def share_heads(query_heads: int, kv_heads: int, ranks: ParallelState) -> RankHeads:
    """A rank's heads. Query heads stay with their KV head, so the shares may be uneven."""
    group = query_heads // kv_heads
    if ranks.tp_size > query_heads:
        reason = f"{query_heads} attention heads cannot be split {ranks.tp_size} ways"
        raise TooManyShardsError(reason, query_heads)
    if ranks.tp_size <= kv_heads:
        kv = ranks.tp_range(kv_heads)
        return RankHeads(range(kv.start * group, kv.stop * group), kv)
    # Several ranks each keep a copy of one KV head, and split its query heads.
    holders = [split_range(ranks.tp_size, head, kv_heads) for head in range(kv_heads)]
    head = next(head for head in range(kv_heads) if ranks.tp_rank in holders[head])
    query = split_range(group, holders[head].index(ranks.tp_rank), len(holders[head]))
    first = head * group
    return RankHeads(range(first + query.start, first + query.stop), range(head, head + 1))


class SelfAttention(PagedAttention, Module):
    """Grouped-query attention over the paged KV cache, from its input norm to the residual add."""

    def __init__(
        self,
        build: BuildContext,
        hidden_size: int,
        *,
        num_heads: int,
        num_kv_heads: int,
        head_dim: int,
        rope: RotaryEmbedding | None,
        input_size: int | None = None,
        scale: float | None = None,
        sliding_window: int | None = None,
        chunked: bool = False,
        softcap: float | None = None,
        sinks: bool = False,
        always_causal: bool = False,
        qkv_bias: bool = False,
        unbiased: Sequence[str] = (),
        output_bias: bool = False,
        q_norm: RMSNorm | None = None,
        k_norm: RMSNorm | None = None,
        norms_values: bool = False,
        query_scale: PositionFunction | None = None,
        output_gate: str | None = None,
        output_scale: float = 1.0,
        qkv_names: Sequence[str] = ("q_proj", "k_proj", "v_proj"),
        output_name: str = "o_proj",
        transposed: bool = False,
    ) -> None:
        """`scale` is that of the scores, by default head_dim ** -0.5.

        `input_size` is that of what the projections read, if it is not `hidden_size`.

        With `chunked`, the window starts anew at each multiple of its size. With `sinks`, each head
        has a learned logit that takes part in its softmax, and has no value. With `always_causal`,
        not even an image's tokens see later ones.

        `q_norm` and `k_norm` come before RoPE. They norm each head if their size is `head_dim`, and
        otherwise the whole projection. `norms_values` also norms each value head, without a weight.
        `query_scale` gives a factor for each token's queries, as [tokens, 1, 1].

        `output_gate` names the matrix of a sigmoid gate for each head's output. If that is the
        queries', each head's gate is stored after its query. The same name thrice in `qkv_names`
        is a fused matrix. With only two names, the keys' projection gives the values too.
        """
        check_positive(query_heads=num_heads, kv_heads=num_kv_heads, head_dim=head_dim)
        check_positive(window=sliding_window, attention_softcap=softcap)
        if num_heads % num_kv_heads:
            raise ValueError("its attention heads are no multiple of its key-value heads")
        heads = share_heads(num_heads, num_kv_heads, build.ranks)
        window = sliding_window if (sliding_window or 0) < build.max_positions else None
        chunked = chunked and window is not None
        scale = scale or head_dim**-0.5
        kernel_spec = AttentionSpec(
            query_heads=len(heads.query),
            kv_heads=len(heads.kv),
            head_dim=head_dim,
            page_tokens=PAGE_TOKENS,
            max_row_pages=pages_for(build.max_positions),
            scale=scale,
            dtype=build.dtype,
            device=build.device,
            window=window,
            softcap=softcap,
            chunked=chunked,
            has_sinks=sinks,
            fp8_cache=build.fp8_cache,
        )
        cache_spec = AttentionCacheSpec(
            num_heads, num_kv_heads, head_dim, scale, window, softcap, chunked, sinks, always_causal
        )
        super().__init__(kernel_spec, build.ops, cache_spec)

        order = rope.head_order if rope else range(head_dim)
        queries = Split.of_heads(num_heads, heads.query, head_dim, order)
        self._gate_size = queries.taken if output_gate else 0
        if output_gate == qkv_names[0]:  # the projection gives all the gates, and then the queries
            stored = Split.of_heads(num_heads, heads.query, 2 * head_dim)
            starts, gate = range(0, stored.taken, 2 * head_dim), range(head_dim, 2 * head_dim)
            rows = [start + at for channels in (gate, order) for start in starts for at in channels]
            queries = stored._replace(order=rows)
        keys = Split.of_heads(num_kv_heads, heads.kv, head_dim, order)
        values = Split.of_heads(num_kv_heads, heads.kv, head_dim)
        outputs = list(zip(qkv_names, (queries, keys, values), strict=False))
        assert len(outputs) != 2 or list(order) == sorted(order), "RoPE would reorder the values"
        if output_gate and output_gate != qkv_names[0]:
            outputs.insert(0, (output_gate, Split.of_heads(num_heads, heads.query, head_dim)))
        project = partial(
            ColumnParallelLinear, build, bias=qkv_bias, unbiased=unbiased, transposed=transposed
        )
        input_size = input_size or hidden_size
        self.qkv_proj = project("qkv_proj", input_size, outputs)
        self.kv_proj: ColumnParallelLinear | None = None
        self._new_kv_proj = None
        if len(set(qkv_names)) == 3:
            self._new_kv_proj = partial(project, "kv_proj", input_size, outputs[-2:])
        self.o_proj = RowParallelLinear(
            build,
            output_name,
            Split.of_heads(num_heads, heads.query, head_dim),
            hidden_size,
            bias=output_bias,
            scale=output_scale,
            transposed=transposed,
        )
        self.sinks = Parameter(build.name("sinks"), num_heads) if sinks else None
        self.qk_norms = [norm for norm in (q_norm, k_norm) if norm]
        for norm in self.qk_norms:
            norm.reorder(order)
        self._norms_projections = any(norm.size != head_dim for norm in self.qk_norms)
        self._norms_values = norms_values
        assert self._norms_projections or not (q_norm and query_scale), "a head norm would undo it"
        self._cos_sin, self._query_scale = rope.cos_sin if rope else None, query_scale
        self.position_functions = [one for one in (self._cos_sin, query_scale) if one]
        self._build, self._heads = build, heads
        self._head_norm: QKNorm | None = None
        self.kv_scales: KVCacheScales | None = None
        self._is_calibrated = False

    def add_kv_projection(self) -> None:
        """Before loading: a copy of the K and V matrices, so that `write_kv` skips the queries."""
        can_skip = not (self._norms_projections or self.attention_spec.fp8_cache)
        if self._new_kv_proj and can_skip and not self.kv_proj:
            self.kv_proj = self._new_kv_proj()

    def load_weights(self, weights: Weights) -> None:
        super().load_weights(weights)
        if self.sinks:
            self.sinks.fill(self.sinks.read(weights, self._heads.query).float())
            self.sink_logits = self.sinks.data
        if self.qk_norms and not self._norms_projections:
            of_keys, eps = self.qk_norms[-1].kernel_args
            of_queries = self.qk_norms[0].kernel_args.weight
            self._head_norm = QKNorm(of_queries, of_keys, eps, self._norms_values)

    def calibrate_fp8_cache(self, weights: Weights, input_norm: Norm | None) -> None:
        """Once loaded: scales keys and values for FP8, or keeps the model's type if it must."""
        spec, name = self.attention_spec, self._build.prefix
        if (fp8 := spec.fp8_cache) is None or self.cache.dtype != fp8:
            return
        scales, obstacle = None, None
        if input_norm is None or self._norms_projections:
            obstacle = "the range of its keys and values cannot be measured"
        else:
            size, norm = self.o_proj.weight.shape[0], self._head_norm
            ranges = measure_ranges(lambda x: self._project(input_norm(x))[1], size, spec, norm)
            kv_heads = Split(self.cache_spec.kv_heads, self._heads.kv)
            scales = load_kv_cache_scales(
                weights, name, kv_heads, ranges, norm, fp8, self.kv_scales, has_sinks=spec.has_sinks
            )
            obstacle = fp8_cache_obstacle(ranges, spec)
        if self._is_calibrated:
            if obstacle or not copy_into(self.kv_scales, scales):
                raise needs_restart(f"the FP8 KV cache of {name} needs other scaling")
        elif obstacle:
            layer = name.rpartition(".")[0]
            log.info("%s keeps its KV cache in %s: %s", layer, spec.dtype, obstacle)
            self.cache = self.cache._replace(dtype=spec.dtype)
        else:
            self.kv_scales, self._is_calibrated = scales, True

    def __call__(self, x: Normed, ctx: ForwardContext, *, residual: Tensor | None) -> Tensor:
        """residual + attention(x), in place; or without a residual, attention(x) as a new tensor.

        The last layer gives only the wanted rows.
        """
        spec = self.attention_spec
        gates, qkv = self._project(x, ctx.lora_slots)
        if self._norms_projections:
            self._norm_projections(qkv)
        if self._query_scale is not None:
            qkv[:, : spec.query_heads].mul_(ctx.by_position[self._query_scale])
        cos_sin = ctx.by_position.get(self._cos_sin)
        if (scales := self.kv_scales) is None:
            attended = self.attend(qkv, cos_sin, self._head_norm, ctx.batch, ctx.cache, gates)
        elif self._norms_values:  # they fit FP8 as they are, and the norms scale the rest
            attended = self.attend(qkv, cos_sin, scales.head_norm, ctx.batch, ctx.cache, gates)
        else:
            scaled = self.attend(scales.apply(qkv), cos_sin, scales.head_norm, ctx.batch, ctx.cache)
            attended = self._gated(scales.undo(scaled), gates)
        attended = attended.flatten(1)
        if ctx.output_indices is not None:
            attended = ctx.prune(attended)
            residual = None if residual is None else ctx.prune(residual)
        return self.o_proj(attended, residual, ctx.lora_slots)

    def write_kv(self, x: Normed, ctx: ForwardContext) -> None:
        """Caches the tokens' keys and values as a call would, and does not attend."""
        spec, norm = self.attention_spec, self._head_norm
        if self.kv_proj:
            qkv = self.kv_proj(x).unflatten(1, (-1, spec.head_dim))
        else:
            _, qkv = self._project(x, ctx.lora_slots)
        if self._norms_projections:
            self._norm_projections(qkv)
        if scales := self.kv_scales:
            qkv, norm = qkv if self._norms_values else scales.apply(qkv), scales.head_norm
        slots, cos_sin = ctx.batch.slot_mapping(self.cache_spec), ctx.by_position.get(self._cos_sin)
        query_heads = 0 if self.kv_proj else spec.query_heads
        self._rope_and_cache(qkv, ctx.cache, slots, cos_sin, norm, query_heads)

    def _project(self, x: Normed, lora_slots: Tensor | None = None) -> tuple[Tensor | None, Tensor]:
        """The output gates if there are any, and the heads as [tokens, heads, head_dim]."""
        gates, qkv = None, self.qkv_proj(x, lora_slots)
        if self._gate_size:
            gates, qkv = qkv[:, : self._gate_size], qkv[:, self._gate_size :]
        return gates, qkv.unflatten(1, (-1, self.attention_spec.head_dim))

    def _norm_projections(self, qkv: Tensor) -> None:
        """In place. Such a norm spans the heads of all ranks, so they are gathered for it."""
        ranks, heads, (tokens, _, dim) = self._build.ranks, self._heads, qkv.shape
        queries, keys, _ = qkv.split([len(heads.query), len(heads.kv), len(heads.kv)], 1)
        # Of the ranks that have a copy of one KV head, only the first contributes it.
        group = self.cache_spec.query_heads // self.cache_spec.kv_heads
        is_first = heads.query.start % group == 0
        parts = zip((queries, keys), heads, self.qk_norms, (True, is_first), strict=True)
        for local, ids, norm, contributes in parts:
            columns = slice(ids.start * dim, ids.stop * dim)
            whole = local.flatten(1)
            if ranks.tp_size > 1:
                whole = qkv.new_zeros(tokens, norm.size)
                if contributes:
                    whole[:, columns] = local.flatten(1)
            normed = self._ops.rms_norm(ranks.all_reduce(whole.contiguous()), norm.kernel_args)
            local.copy_(normed[:, columns].view_as(local))
