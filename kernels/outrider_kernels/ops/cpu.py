"""`Ops` on an x86 CPU: calls into the C++ kernels, on prepacked weights."""

from collections.abc import Iterable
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
from outrider_kernels.gemm.reference import Weight
from outrider_kernels.moe.reference import Router, TopKRouting
from outrider_kernels.norm_rope.reference import GateActivation, QKNorm, RMSNormWeights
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

    def linear_add(
        self, residual: Tensor, x: Tensor, weight: Packed, bias: Tensor | None, scale: float
    ) -> Tensor:
        type_code(residual, x)
        return self._gemm(x, None, weight, bias, residual, Epilogue.ADD, scale)

    def logits(self, x: Tensor, norm: RMSNormWeights | None, weight: Packed) -> Tensor:
        out = x.new_empty(x.shape[0], weight.outputs, dtype=torch.float32)
        return self._gemm(x, norm, weight, None, out, Epilogue.FLOAT32)

    def gelu(self, x: Tensor, *, tanh_approx: bool) -> Tensor:
        """PyTorch's GELU is batch-invariant only in its exact float32 form."""
        if not tanh_approx:
            return reference.gelu(x.float(), tanh_approx=False).to(x.dtype)
        return self.act_and_mul(x, None, "gelu_tanh")

    def rms_norm(self, x: Tensor, norm: RMSNormWeights) -> Tensor:
        return self._norm(x, norm, torch.empty_like(x), adds=False)

    def rms_norm_add(self, residual: Tensor, x: Tensor, norm: RMSNormWeights) -> Tensor:
        return self._norm(x, norm, residual, adds=True)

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
        up: PackedExperts,
        down: PackedExperts,
    ) -> Tensor:
        (tokens, width), experts = x.shape, len(up.each)
        scores, norms = router(x, norm), (norm or (None, 0), (None, 0))
        residual = torch.zeros_like(x) if residual is None else residual
        code = type_code(
            x, residual, norms[0][0], up.each[0].plain_blocks, down.each[0].plain_blocks
        )
        pairs = tokens * routing.slots
        weights, dest = scores.new_empty(pairs), x.new_empty(pairs, dtype=torch.int64)
        runs, y = dest.new_empty(min(pairs, experts), 3), x.new_empty(pairs, width)
        self._call(
            "moe_route",
            *(scores, scores.stride(0), tokens, experts, *routing),
            *(x, width * x.itemsize, weights, dest, runs, y),
        )
        for stack, (norm_weight, eps) in zip((up, down), norms, strict=True):
            _, outputs, inputs, gated, _ = stack.each[0]
            rows, y = y, y.new_empty(pairs, outputs)
            self._call(
                f"grouped_{stack.each[0].kernel}",
                *(code, rows, pairs, inputs, norm_weight, float(eps), stack.addresses, None),
                *(y, outputs, Epilogue.GATED if gated else Epilogue.PLAIN, 1.0, runs, len(runs)),
            )
        self._call("moe_combine", code, y, weights, dest, tokens, routing.slots, width, residual)
        return residual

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
