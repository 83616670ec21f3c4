"""What the experts' Triton kernels apply to their float32 sums."""

import math

import triton
import triton.language as tl

from outrider_kernels.gemm.skinny import fast_sigmoid

_GELU_SCALE = tl.constexpr(math.sqrt(8 / math.pi))  # (1 + tanh(u)) / 2 is the sigmoid of 2u


@triton.jit
def activate(gates: tl.tensor, values: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """As `reference.activate`, with a gate. The clamps keep a NaN."""
    KIND: tl.constexpr = ACTIVATION.kind
    if ACTIVATION.limit != 0:
        gates = tl.minimum(gates, ACTIVATION.limit, tl.PropagateNan.ALL)
        values = tl.minimum(values, ACTIVATION.limit, tl.PropagateNan.ALL)
        values = tl.maximum(values, -ACTIVATION.limit, tl.PropagateNan.ALL)
    if KIND == "clamped_swiglu":
        values += 1
        logits = ACTIVATION.alpha * gates
    elif KIND == "gelu_tanh":
        logits = (gates + 0.044715 * gates * gates * gates) * _GELU_SCALE
    else:
        logits = gates
    return gates * fast_sigmoid(logits) * values


@triton.jit
def relu2(values: tl.tensor) -> tl.tensor:
    values = tl.maximum(values, 0.0, tl.PropagateNan.ALL)
    return values * values


@triton.jit
def output_weight(
    weight: tl.tensor, expert: tl.tensor, scales_ptr: tl.tensor, ROUTING: tl.constexpr
) -> tl.tensor:
    """What multiplies the output of a pair with that routing weight, given `Experts.scales`."""
    if ROUTING.weighs_inputs:
        weight = tl.full(weight.shape, 1.0, tl.float32)
    if scales_ptr is not None:
        weight *= tl.load(scales_ptr + expert)
    return weight
