"""Mixture of experts in plain PyTorch: the reference, and the fallback."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from outrider_kernels.gemm.reference import Weight, matmul
from outrider_kernels.norm_rope.reference import RMSNormWeights, rms_norm, silu_and_mul
from outrider_kernels.quantized import QuantizedWeight


class TopKRouting(NamedTuple):
    """Softmax routing to the `top_k` best experts; `renormalize` makes their weights sum to 1."""

    top_k: int
    renormalize: bool


def pack_experts(weights: Iterable[Weight], count: int, *, gated: bool = False) -> Weight:
    """As `pack`, for `count` matrices of one layout. Consumes them one at a time."""
    for index, weight in enumerate(weights):
        tensors = weight.tensors if isinstance(weight, QuantizedWeight) else {"": weight}
        if index == 0:
            stacks = {
                name: tensor.new_empty(count, *tensor.shape) for name, tensor in tensors.items()
            }
        for name, tensor in tensors.items():
            stacks[name][index] = tensor
    return weight.with_tensors(stacks) if isinstance(weight, QuantizedWeight) else stacks[""]


def fused_moe(
    residual: Tensor,
    x: Tensor,
    norm: RMSNormWeights,
    scores: Tensor,
    routing: TopKRouting,
    up: Weight,
    down: Weight,
) -> Tensor:
    """Norm `x`, run each token's SwiGLU experts, and add the result to `residual` in place.

    `residual` may be `x`. scores: [tokens, experts], from `logits`; NaN is allowed for padding.
    """
    topk_weights, experts = scores.float().softmax(-1).topk(routing.top_k)
    if routing.renormalize:
        topk_weights /= topk_weights.sum(-1, keepdim=True)
    x, mixed = rms_norm(x, norm), residual.float()
    for expert in experts.unique().tolist():
        tokens, ranks = torch.where(experts == expert)
        y = matmul(silu_and_mul(matmul(x[tokens], up[expert])), down[expert])
        mixed.index_add_(0, tokens, y * topk_weights[tokens, ranks, None])
    return residual.copy_(mixed)
