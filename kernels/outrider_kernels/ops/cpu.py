"""`Ops` on an x86 CPU: calls into the C++ kernels, on prepacked weights."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, get_args

import torch
from torch import Tensor

from outrider_kernels.cpu import Library, type_code
from outrider_kernels.cpu.memory import HugePages
from outrider_kernels.cpu.packing import (
    PANEL,
    Epilogue,
    Packed,
    describe_cache,
    pack_plain,
    pack_quantized,
    padded,
)
from outrider_kernels.gemm.reference import SoftCap, Weight
from outrider_kernels.moe.reference import SWIGLU, Experts, Router, TopKRouting, activate, route
from outrider_kernels.norm_rope.reference import Branch, GateActivation, QKNorm, RMSNormWeights
from outrider_kernels.ops import reference
from outrider_kernels.quantized import Fp4Weight, QuantizedWeight


class PackedExperts(NamedTuple):
    """Each expert's packed weight, and a table of their addresses for the grouped GEMM."""

    each: list[Packed]
    addresses: Tensor


class CpuOps:
    """Runs each op as one C++ kernel, or for MoE a few."""

    sigmoid_gate = staticmethod(reference.sigmoid_gate)

    def __init__(self, library: Library) -> None:
        self._call = library.call
        self._memory = HugePages()

    def pack(self, weight: Weight, *, gated: bool = False) -> Packed:
        if isinstance(weight, Fp4Weight):
            weight = weight.with_lookup_table()
        if isinstance(weight, QuantizedWeight):
            return pack_quantized(weight, self._memory.zeros, gated=gated)
        return pack_plain(weight, self._memory.zeros, gated=gated)

    def embed(self, ids: Tensor, weight: Packed) -> Tensor:
        blocks, ids = weight.blocks, ids.long().contiguous()
        out = blocks.new_empty(len(ids), weight.inputs)
        self._call(
            "embed", type_code(blocks), ids, len(ids), blocks, weight.outputs, weight.inputs, out
        )
        return out

    def linear(
        self,
        x: Tensor,
        norm: RMSNormWeights | None,
        weight: Packed,
        bias: Tensor | None,
        *,
        gated: bool,
    ) -> Tensor:
        out = x.new_empty(x.shape[0], weight.outputs)
        return self._gemm(x, norm, weight, bias, out, Epilogue.GATED if gated else Epilogue.PLAIN)

    def linear_geglu(
        self, x: Tensor, norm: RMSNormWeights | None, weight: Packed, bias: Tensor | None
    ) -> Tensor:
        gates, values = self.linear(x, norm, weight, bias, gated=False).chunk(2, 1)
        return self.act_and_mul(gates, values, "gelu_tanh")

    def linear_add(
        self, residual: Tensor, x: Tensor, weight: Packed, bias: Tensor | None, scale: float
    ) -> Tensor:
        type_code(residual, x)
        return self._gemm(x, None, weight, bias, residual, Epilogue.ADD, scale)

    def logits(
        self, x: Tensor, norm: RMSNormWeights | None, weight: Packed, bias: Tensor | None = None
    ) -> Tensor:
        out = x.new_empty(x.shape[0], weight.outputs, dtype=torch.float32)
        return self._gemm(x, norm, weight, bias, out, Epilogue.FLOAT32)

    def gelu(self, x: Tensor, *, tanh_approx: bool) -> Tensor:
        """PyTorch's GELU is batch-invariant only in its exact float32 form."""
        if not tanh_approx:
            return reference.gelu(x.float(), tanh_approx=False).to(x.dtype)
        return self.act_and_mul(x, None, "gelu_tanh")

    def capped_logits(
        self, x: Tensor, norm: RMSNormWeights | None, weight: Packed, softcap: SoftCap
    ) -> Tensor:
        return softcap.apply(self.logits(x, norm, weight))

    def rms_norm(self, x: Tensor, norm: RMSNormWeights) -> Tensor:
        return self._norm(x, norm, torch.empty_like(x), adds=False)

    def rms_norm_add(
        self,
        residual: Tensor,
        branches: Sequence[Branch],
        norm: RMSNormWeights,
        scale: Tensor | None = None,
        next_norms: Sequence[RMSNormWeights] = (),
    ) -> list[Tensor]:
        first, *rest = (x if own is None else self.rms_norm(x, own) for x, own in branches)
        self._norm(sum(rest, first), norm, residual, adds=True)
        if scale is not None:
            residual.mul_(scale)
        return [self.rms_norm(residual, one) for one in next_norms]

    def act_and_mul(
        self, gates: Tensor, values: Tensor | None, activation: GateActivation
    ) -> Tensor:
        out = gates.new_empty(gates.shape)
        self._call(
            "act_and_mul",
            type_code(gates[:1], None if values is None else values[:1]),
            *(gates, gates.stride(0), values, 0 if values is None else values.stride(0)),
            *(*gates.shape, get_args(GateActivation).index(activation), out),
        )
        return out

    def pack_experts(
        self, weights: Iterable[Weight], count: int, *, gated: bool = False
    ) -> PackedExperts:
        each = [self.pack(weight, gated=gated) for weight in weights]
        return PackedExperts(each, torch.tensor([packed.blocks.data_ptr() for packed in each]))

    def fused_moe(
        self,
        residual: Tensor | None,
        x: Tensor,
        norm: RMSNormWeights | None,
        router: Router,
        routing: TopKRouting,
        experts: Experts[PackedExperts],
    ) -> Tensor:
        scores, up, down = router(x, norm), experts.up, experts.down
        residual = torch.zeros_like(x) if residual is None else residual
        code = type_code(
            x, residual, norm and norm.weight, up.each[0].plain_blocks, down.each[0].plain_blocks
        )
        extras = (experts.up_bias, experts.down_bias, experts.scales)
        is_plain = experts.activation == SWIGLU and all(extra is None for extra in extras)
        softmax = TopKRouting(routing.top_k, routing.renormalize, routing.has_shared)
        if is_plain and routing == softmax:
            weights, dest, runs, y = self._dispatch(x, scores, routing, len(up.each))
            y = self._grouped(y, norm, up, runs, up.each[0].outputs, Epilogue.GATED)
            y = self._grouped(y, None, down, runs, x.shape[1], Epilogue.PLAIN)
        else:
            y, weights, dest = self._unfused_experts(x, norm, scores, routing, experts)
        self._call(
            "moe_combine", code, y, weights, dest, len(x), routing.slots, x.shape[1], residual
        )
        return residual

    def _unfused_experts(
        self,
        x: Tensor,
        norm: RMSNormWeights | None,
        scores: Tensor,
        routing: TopKRouting,
        experts: Experts[PackedExperts],
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The GEMMs in C++; the routing, biases and activations that it lacks, in PyTorch."""
        count, width = len(experts.up.each), experts.up.each[0].outputs
        ids, weights = route(scores, routing, count)
        places = torch.arange(routing.slots, 0, -1.0).expand(ids.shape)
        in_order = torch.zeros(len(x), count).scatter(1, ids, places)  # scores that pick `ids`
        _, dest, runs, y = self._dispatch(x, in_order, TopKRouting(routing.slots, True), count)
        ids, weights = ids.flatten(), weights.flatten()
        y = self._grouped(y, norm, experts.up, runs, 2 * padded(width, PANEL), Epilogue.PLAIN)
        # In float64, the activation rounds alike in any batch.
        y = y[dest].double().unflatten(1, (-1, 2, PANEL)).transpose(1, 2).flatten(2)[..., :width]
        if routing.weighs_inputs:
            y, weights = y * weights[:, None, None], torch.ones_like(weights)
        if experts.up_bias is not None:
            y = y + experts.up_bias[ids].unflatten(1, (2, width))
        y = activate(y[:, 0], y[:, 1], experts.activation).to(x.dtype)
        y = torch.empty_like(y).index_copy_(0, dest, y)
        y = self._grouped(y, None, experts.down, runs, x.shape[1], Epilogue.PLAIN)
        if experts.down_bias is not None:
            y.index_add_(0, dest, experts.down_bias[ids])
        return y, weights if experts.scales is None else weights * experts.scales[ids], dest

    def _dispatch(
        self, x: Tensor, scores: Tensor, routing: TopKRouting, count: int
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The pairs' weights and sorted places, each expert's run of them, and the sorted rows."""
        (tokens, width), pairs = x.shape, len(x) * routing.slots
        weights, dest = scores.new_empty(pairs), x.new_empty(pairs, dtype=torch.int64)
        runs, rows = dest.new_empty(min(pairs, count), 3), x.new_empty(pairs, width)
        self._call(
            "moe_route",
            *(scores, scores.stride(0), tokens, count),
            *(routing.top_k, routing.renormalize, routing.has_shared),
            *(x, width * x.itemsize, weights, dest, runs, rows),
        )
        return weights, dest, runs, rows

    def _grouped(
        self,
        rows: Tensor,
        norm: RMSNormWeights | None,
        stack: PackedExperts,
        runs: Tensor,
        outputs: int,
        epilogue: Epilogue,
    ) -> Tensor:
        (norm_weight, eps), out = norm or (None, 0), rows.new_empty(len(rows), outputs)
        self._call(
            f"grouped_{stack.each[0].kernel}",
            *(type_code(rows), rows, *rows.shape, norm_weight, float(eps), stack.addresses, None),
            *(out, outputs, epilogue, 1.0, runs, len(runs)),
        )
        return out

    def cache_shape(
        self, pages: int, page_tokens: int, kv_heads: int, head_dim: int
    ) -> tuple[int, ...]:
        """kernels/csrc/kv_cache.h has the order within the last two dimensions."""
        return (2, pages, kv_heads, padded(head_dim, PANEL), page_tokens)

    def rope_and_cache(
        self,
        qkv: Tensor,
        cache: Tensor,
        slots: Tensor,
        cos_sin: Tensor | None,
        norm: QKNorm | None,
        query_heads: int | None = None,
    ) -> Tensor:
        qkv = qkv.contiguous()
        (tokens, heads, dim), kv_heads = qkv.shape, cache.shape[2]
        query_heads = query_heads or heads - 2 * kv_heads
        q_norm, k_norm, eps, norms_values = norm or (None, None, 0, False)
        if heads == query_heads:
            if q_norm is not None:
                qkv = self.rms_norm(qkv.view(-1, dim), RMSNormWeights(q_norm, eps)).view_as(qkv)
            return reference.rope_and_cache(qkv, cache, slots, cos_sin, None, query_heads)
        if norms_values or heads == query_heads + kv_heads:
            values = qkv[:, -kv_heads:].contiguous()
            if norms_values:
                unit = RMSNormWeights(qkv.new_ones(dim), eps)
                values = self.rms_norm(values.view(-1, dim), unit).view_as(values)
            qkv = torch.cat([qkv[:, : query_heads + kv_heads], values], 1)
        type_code(qkv, q_norm, k_norm)
        self._call(
            "rope_and_cache",
            *describe_cache(cache, qkv),
            *(qkv, tokens, query_heads, slots.long().contiguous()),
            None if cos_sin is None else cos_sin.float().contiguous(),
            *(q_norm, k_norm, float(eps)),
        )
        return qkv[:, :query_heads]

    def _norm(self, x: Tensor, norm: RMSNormWeights, out: Tensor, *, adds: bool) -> Tensor:
        norm_weight, eps = norm
        code = type_code(x, norm_weight, out)
        self._call("rms_norm", code, x, *x.shape, norm_weight, float(eps), out, adds)
        return out

    def _gemm(
        self,
        x: Tensor,
        norm: RMSNormWeights | None,
        weight: Packed,
        bias: Tensor | None,
        out: Tensor,
        epilogue: Epilogue,
        scale: float = 1,
    ) -> Tensor:
        rows, inputs = x.shape
        fits = (inputs, *out.shape) == (weight.inputs, rows, weight.outputs)
        if not fits or weight.gated != (epilogue is Epilogue.GATED):
            raise ValueError("the weight was packed for another GEMM")
        norm_weight, eps = norm or (None, 0)
        code = type_code(x, norm_weight, weight.plain_blocks, bias)
        self._call(
            weight.kernel,
            *(code, x, rows, inputs, norm_weight, float(eps)),
            *(weight.blocks, bias, out, weight.outputs, epilogue, float(scale)),
        )
        return out
