"""The ops on an x86 CPU: one compiled kernel each, on weights that are packed for them."""

from collections.abc import Iterable
from enum import IntEnum
from typing import NamedTuple, get_args

import torch
from torch import Tensor
from torch.nn import functional

from outrider_kernels.cpu import Library, type_code
from outrider_kernels.cpu.memory import HugePages
from outrider_kernels.ops import reference
from outrider_kernels.ops.reference import GateActivation, HeadNorm, RmsNorm, Routing

# As in kernels/cpu/tiles.h.
_PANEL = 16
_BLOCK = 2 * _PANEL


class Packed(NamedTuple):
    """Blocks of 32 outputs, padded with zeros. If gated, a block has 16 gates and their 16 ups."""

    blocks: Tensor  # [blocks, steps, 32, the inputs of a step]
    outputs: int  # after gating
    inputs: int
    gated: bool


class PackedExperts(NamedTuple):
    each: list[Packed]
    addresses: Tensor


class _Ending(IntEnum):
    PLAIN, GATED, ONTO, FLOAT32 = range(4)


def describe_cache(cache: Tensor, head_dim: int) -> tuple[Tensor | int, ...]:
    """The fields of the kernels' `Cache`."""
    _, pages, kv_heads, width, page_tokens = cache.shape
    if (width, page_tokens) != (_padded(head_dim, _PANEL), _PANEL):
        raise ValueError(f"the CPU kernels cannot use a cache of shape {list(cache.shape)}")
    return type_code(cache), cache, pages, kv_heads, head_dim


class CpuOps:
    def __init__(self, library: Library) -> None:
        self._call = library.call
        self._memory = HugePages()

    def pack(self, weight: Tensor, *, gated: bool = False) -> Packed:
        halves = weight.chunk(2) if gated else [weight]
        outputs, inputs = halves[0].shape
        depth = 2 if weight.dtype == torch.bfloat16 else 1
        width, columns = _padded(inputs, _BLOCK), _BLOCK // len(halves)
        shape = (-(-outputs // columns), width // depth, _BLOCK, depth)
        blocks = self._memory.zeros(shape, weight.dtype)
        word = torch.int32 if depth == 2 else weight.dtype  # whole steps are quicker to move
        for half, target in zip(halves, blocks.chunk(len(halves), dim=2), strict=True):
            if half.shape != (len(blocks) * columns, width):
                half = functional.pad(half, (0, width - inputs, 0, -outputs % columns))
            steps = half.contiguous().view(word).view(len(blocks), columns, -1, 1)
            target.view(word).copy_(steps.transpose(1, 2))
        return Packed(blocks, outputs, inputs, gated)

    def embed(self, ids: Tensor, weight: Packed) -> Tensor:
        blocks, ids = weight.blocks, ids.long().contiguous()
        out = blocks.new_empty(len(ids), weight.inputs)
        self._call(
            "embed", type_code(blocks), ids, len(ids), blocks, weight.outputs, weight.inputs, out
        )
        return out

    def project(
        self, x: Tensor, norm: RmsNorm | None, weight: Packed, bias: Tensor | None, *, gated: bool
    ) -> Tensor:
        out = x.new_empty(x.shape[0], weight.outputs)
        return self._multiply(x, norm, weight, bias, out, _Ending.GATED if gated else _Ending.PLAIN)

    def project_onto(
        self, residual: Tensor, x: Tensor, weight: Packed, bias: Tensor | None, scale: float
    ) -> Tensor:
        type_code(residual, x)
        return self._multiply(x, None, weight, bias, residual, _Ending.ONTO, scale)

    def logits(self, x: Tensor, norm: RmsNorm | None, weight: Packed) -> Tensor:
        out = x.new_empty(x.shape[0], weight.outputs, dtype=torch.float32)
        return self._multiply(x, norm, weight, None, out, _Ending.FLOAT32)

    def gelu(self, x: Tensor, *, by_tanh: bool) -> Tensor:
        """torch's rounds a value by its place in the tensor, but for the exact one in float32."""
        if not by_tanh:
            return reference.gelu(x.float(), by_tanh=False).to(x.dtype)
        return self.gate(x, None, "gelu_tanh")

    def rms_norm(self, x: Tensor, norm: RmsNorm) -> Tensor:
        return self._norm(x, norm, torch.empty_like(x), adds=False)

    def add_normed(self, residual: Tensor, x: Tensor, norm: RmsNorm) -> Tensor:
        return self._norm(x, norm, residual, adds=True)

    def gate(self, gates: Tensor, values: Tensor | None, activation: GateActivation) -> Tensor:
        out = gates.new_empty(gates.shape)
        self._call(
            "gate",
            type_code(gates[:1], None if values is None else values[:1]),
            *(gates, gates.stride(0), values, 0 if values is None else values.stride(0)),
            *(*gates.shape, get_args(GateActivation).index(activation), out),
        )
        return out

    def pack_experts(
        self, weights: Iterable[Tensor], count: int, *, gated: bool = False
    ) -> PackedExperts:
        each = [self.pack(weight, gated=gated) for weight in weights]
        return PackedExperts(each, torch.tensor([packed.blocks.data_ptr() for packed in each]))

    def add_experts(
        self,
        onto: Tensor,
        x: Tensor,
        norm: RmsNorm,
        scores: Tensor,
        routing: Routing,
        up: PackedExperts,
        down: PackedExperts,
    ) -> Tensor:
        (tokens, width), experts = x.shape, len(up.each)
        code, pairs = type_code(x, onto, norm.weight, up.each[0].blocks), tokens * routing.chosen
        shares, places = scores.new_empty(pairs), x.new_empty(pairs, dtype=torch.int64)
        runs, y = places.new_empty(min(pairs, experts), 3), x.new_empty(pairs, width)
        self._call(
            "route",
            *(scores, tokens, experts, *routing, x, width * x.itemsize, shares, places, runs, y),
        )
        for stack, (gains, eps) in ((up, norm), (down, (None, 0))):
            _, outputs, inputs, gated = stack.each[0]
            rows, y = y, y.new_empty(pairs, outputs)
            self._call(
                "expert_product",
                *(code, rows, pairs, inputs, gains, float(eps), stack.addresses, None, y, outputs),
                *(_Ending.GATED if gated else _Ending.PLAIN, 1.0, runs, len(runs)),
            )
        self._call("combine", code, y, shares, places, tokens, routing.chosen, width, onto)
        return onto

    def cache_shape(
        self, pages: int, page_tokens: int, kv_heads: int, head_dim: int
    ) -> tuple[int, ...]:
        """kernels/cpu/cache.h has the order within the last two dimensions."""
        return (2, pages, kv_heads, _padded(head_dim, _PANEL), page_tokens)

    def rotate_and_cache(
        self,
        qkv: Tensor,
        cache: Tensor,
        slots: Tensor,
        cos_sin: Tensor | None,
        norm: HeadNorm | None,
    ) -> Tensor:
        tokens, heads, head_dim = qkv.shape
        query_heads = heads - 2 * cache.shape[2]
        of_query, of_key, eps = norm or (None, None, 0)
        type_code(qkv, cache, of_query, of_key)
        self._call(
            "rotate_and_cache",
            *describe_cache(cache, head_dim),
            *(qkv, tokens, query_heads, slots.long().contiguous()),
            None if cos_sin is None else cos_sin.float().contiguous(),
            *(of_query, of_key, float(eps)),
        )
        return qkv[:, :query_heads]

    def _norm(self, x: Tensor, norm: RmsNorm, out: Tensor, *, adds: bool) -> Tensor:
        gains, eps = norm
        self._call("norm", type_code(x, gains, out), x, *x.shape, gains, float(eps), out, adds)
        return out

    def _multiply(
        self,
        x: Tensor,
        norm: RmsNorm | None,
        weight: Packed,
        bias: Tensor | None,
        out: Tensor,
        ending: _Ending,
        scale: float = 1,
    ) -> Tensor:
        rows, inputs = x.shape
        fits = (inputs, *out.shape) == (weight.inputs, rows, weight.outputs)
        if not fits or weight.gated != (ending is _Ending.GATED):
            raise ValueError("the weight was packed for another product")
        gains, eps = norm or (None, 0)
        self._call(
            "product",
            *(type_code(x, gains, weight.blocks, bias), x, rows, inputs, gains, float(eps)),
            *(weight.blocks, bias, out, weight.outputs, ending, float(scale)),
        )
        return out


def _padded(count: int, size: int) -> int:
    return count + -count % size
