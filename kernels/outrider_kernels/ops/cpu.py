"""`Ops` on an x86 CPU: calls into the C++ kernels, on prepacked weights."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from outrider_kernels.cpu import Library, type_code
from outrider_kernels.cpu.library import Argument
from outrider_kernels.cpu.memory import HugePages
from outrider_kernels.cpu.packing import (
    PANEL,
    Epilogue,
    Packed,
    describe_cache,
    pack_fp4,
    pack_plain,
    pack_quantized,
    padded,
)
from outrider_kernels.encoder_attention.cpu import encoder_attention
from outrider_kernels.gemm.reference import SoftCap, Weight
from outrider_kernels.moe.reference import SWIGLU, Activation, Experts, Router, TopKRouting
from outrider_kernels.norm_rope.reference import (
    Branch,
    GateActivation,
    LayerNormWeights,
    PlainActivation,
    QKNorm,
    RMSNormWeights,
)
from outrider_kernels.ops import reference
from outrider_kernels.quantized import Fp4Weight, QuantizedWeight

# As in kernels/csrc.
_ACTIVATIONS = ("silu", "gelu_tanh", "sigmoid", "clamped_swiglu", "relu2", "gelu", "relu")
_SCORINGS = ("softmax", "sigmoid", "sqrt_softplus", "given")
_MAX_BRANCHES, _MAX_NEXT_NORMS = 2, 3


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
        self.encoder_attention = partial(encoder_attention, library)

    def pack(self, weight: Weight, *, gated: bool = False) -> Packed:
        if isinstance(weight, Fp4Weight):
            return pack_fp4(weight, self._memory.zeros, gated=gated)
        if isinstance(weight, QuantizedWeight):
            return pack_quantized(weight, self._memory.zeros, gated=gated)
        assert isinstance(weight, Tensor), "it is already packed for a GPU"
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

    def linear_activated(
        self,
        x: Tensor,
        norm: RMSNormWeights | None,
        weight: Packed,
        bias: Tensor | None,
        activation: PlainActivation,
    ) -> Tensor:
        out = x.new_empty(x.shape[0], weight.outputs)
        return self._gemm(x, norm, weight, bias, out, Epilogue.ACTIVATED, activation=activation)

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
        return self.act_and_mul(x, None, "gelu_tanh" if tanh_approx else "gelu")

    def capped_logits(
        self, x: Tensor, norm: RMSNormWeights | None, weight: Packed, softcap: SoftCap
    ) -> Tensor:
        logits = self.logits(x, norm, weight)
        self._call("soft_cap", logits, *logits.shape, float(softcap.cap), float(softcap.scale))
        return logits

    def rms_norm(self, x: Tensor, norm: RMSNormWeights) -> Tensor:
        out = torch.empty_like(x)
        self._call("rms_norm", type_code(x, norm.weight), x, *x.shape, *_norm_fields(norm), out)
        return out

    def layer_norm(
        self, x: Tensor, norm: LayerNormWeights, residual: Tensor | None = None
    ) -> Tensor:
        x, (weight, bias, eps) = x.contiguous(), norm
        if x.shape[1:] != weight.shape or (residual is not None and residual.shape != x.shape):
            raise ValueError("the norm or the residual does not fit the input")
        out, code = torch.empty_like(x), type_code(x, residual, weight, bias)
        self._call("layer_norm", code, x, residual, *x.shape, weight, bias, float(eps), out)
        return out

    def rms_norm_add(
        self,
        residual: Tensor,
        branches: Sequence[Branch],
        norm: RMSNormWeights,
        scale: Tensor | None = None,
        next_norms: Sequence[RMSNormWeights] = (),
    ) -> list[Tensor]:
        outputs = [(torch.empty_like(residual), one) for one in next_norms]
        for x, own in (*branches, *outputs):
            type_code(residual, x, own and own.weight)
        self._call(
            "rms_norm_add",
            type_code(residual, norm.weight),
            residual,
            *residual.shape,
            *_normed_fields(branches, _MAX_BRANCHES),
            *_norm_fields(norm),
            0 if scale is None else type_code(scale),
            scale,
            *_normed_fields(outputs, _MAX_NEXT_NORMS),
        )
        return [out for out, _ in outputs]

    def act_and_mul(
        self, gates: Tensor, values: Tensor | None, activation: GateActivation
    ) -> Tensor:
        out = gates.new_empty(gates.shape)
        self._call(
            "act_and_mul",
            type_code(gates[:1], None if values is None else values[:1]),
            *(gates, gates.stride(0), values, 0 if values is None else values.stride(0)),
            *(*gates.shape, _ACTIVATIONS.index(activation), out),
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
        out = torch.empty_like(x) if residual is None else residual
        code = type_code(
            *(x, out, norm and norm.weight, experts.up_bias, experts.down_bias),
            *(up.each[0].plain_blocks, down.each[0].plain_blocks),
        )
        type_code(scores[:1], experts.scales, experts.correction_bias)
        ids = None if experts.fixed_ids is None else experts.fixed_ids.int().contiguous()
        (tokens, width), pairs, count = x.shape, len(x) * routing.slots, len(up.each)
        weights, dest = scores.new_empty(pairs), x.new_empty(pairs, dtype=torch.int64)
        input_scales = scores.new_empty(pairs) if routing.weighs_inputs else None
        runs, y = dest.new_empty(min(pairs, count), 3), x.new_empty(pairs, width)
        self._call(
            "moe_route",
            *(scores, scores.stride(0), tokens, count, routing.top_k, routing.renormalize),
            *(routing.shared_experts, routing.gates_shared, _SCORINGS.index(routing.scoring)),
            *(routing.groups, routing.top_groups, float(routing.scale), float(routing.epsilon)),
            *(routing.experts_before, routing.experts_after, experts.correction_bias, ids),
            *(experts.scales, x, width * x.itemsize, weights, input_scales, dest, runs, y),
        )
        y = self._grouped(y, norm, up, experts.up_bias, runs, experts.activation, input_scales)
        y = self._grouped(y, None, down, experts.down_bias, runs)
        adds = residual is not None
        self._call("moe_combine", code, y, weights, dest, tokens, routing.slots, width, out, adds)
        return out

    def _grouped(
        self,
        rows: Tensor,
        norm: RMSNormWeights | None,
        stack: PackedExperts,
        biases: Tensor | None,
        runs: Tensor,
        activation: Activation = SWIGLU,
        input_scales: Tensor | None = None,
    ) -> Tensor:
        """Each run of `rows` times its expert. The last two arguments are for the first GEMM."""
        first = stack.each[0]
        out = rows.new_empty(len(rows), first.outputs)
        self._call(
            f"grouped_{first.kernel}",
            *(type_code(rows), rows, *rows.shape, *_norm_fields(norm), stack.addresses, biases),
            *(out, first.outputs, Epilogue.GATED if first.gated else Epilogue.PLAIN, 1.0),
            *(*_activation_fields(activation), input_scales, runs, len(runs)),
        )
        return out

    def rope(
        self, heads: Tensor, cos_sin: Tensor | None, norm: RMSNormWeights | None = None
    ) -> Tensor:
        (tokens, count, dim), (weight, eps) = heads.shape, _norm_fields(norm)
        self._call(
            "rope_and_cache",
            *(type_code(heads[:1], norm and norm.weight), 0, None, 0, 1, dim),  # an empty cache
            *(heads, tokens, count, heads.stride(0), count, None),
            None if cos_sin is None else cos_sin.float().contiguous(),
            *(weight, None, eps, False),
        )
        return heads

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
        (tokens, heads, dim), kv_heads = qkv.shape, cache.shape[2]
        query_heads = query_heads or heads - 2 * kv_heads
        q_norm, k_norm, eps, norms_values = norm or (None, None, 0, False)
        if qkv.stride()[1:] != (dim, 1):
            qkv = qkv.contiguous()
        type_code(qkv[:1], q_norm, k_norm)
        self._call(
            "rope_and_cache",
            *describe_cache(cache, qkv[:1]),
            *(qkv, tokens, heads, qkv.stride(0), query_heads, slots.long().contiguous()),
            None if cos_sin is None else cos_sin.float().contiguous(),
            *(q_norm, k_norm, float(eps), norms_values),
        )
        return qkv[:, :query_heads]

    def _gemm(
        self,
        x: Tensor,
        norm: RMSNormWeights | None,
        weight: Packed,
        bias: Tensor | None,
        out: Tensor,
        epilogue: Epilogue,
        scale: float = 1,
        activation: PlainActivation = "silu",
    ) -> Tensor:
        rows, inputs = x.shape
        fits = (inputs, *out.shape) == (weight.inputs, rows, weight.outputs)
        if not fits or weight.gated != (epilogue is Epilogue.GATED):
            raise ValueError("the weight was packed for another GEMM")
        code = type_code(x, norm and norm.weight, weight.plain_blocks, bias)
        self._call(
            weight.kernel,
            *(code, x, rows, inputs, *_norm_fields(norm)),
            *(weight.blocks, bias, out, weight.outputs, epilogue, float(scale)),
            *(_ACTIVATIONS.index(activation), 0.0, 0.0, None),
        )
        return out


def _norm_fields(norm: RMSNormWeights | None) -> tuple[Argument, ...]:
    return (None, 0.0) if norm is None else (norm.weight, float(norm.eps))


def _normed_fields(pairs: Sequence[Branch], count: int) -> list[Argument]:
    """An array of `count` tensors with their norms, of which the last may be null."""
    unused = [(None, None)] * (count - len(pairs))
    return [field for x, norm in [*pairs, *unused] for field in (x, *_norm_fields(norm))]


def _activation_fields(activation: Activation) -> tuple[Argument, ...]:
    return _ACTIVATIONS.index(activation.kind), float(activation.alpha), float(activation.limit)
