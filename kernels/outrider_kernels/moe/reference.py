"""Mixture of experts in plain PyTorch: the reference, and the fallback."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from outrider_kernels.gemm.reference import Weight, matmul
from outrider_kernels.norm_rope.reference import RMSNormWeights, rms_norm, silu_and_mul
from outrider_kernels.quantized import EncodedWeight

# From the tokens, and any norm still to apply, to their scores: [tokens, at least experts].
Router = Callable[[Tensor, RMSNormWeights | None], Tensor]


class TopKRouting(NamedTuple):
    """Softmax routing to the `top_k` best experts; `renormalize` makes their weights sum to 1."""

    top_k: int
    renormalize: bool
    has_shared: bool = False  # every token also takes the last expert, times its score's sigmoid

    @property
    def slots(self) -> int:
        """The experts that a token takes."""
        return self.top_k + self.has_shared


def pack_experts(weights: Iterable[Weight], count: int, *, gated: bool = False) -> Weight:
    """As `pack`, for `count` matrices of one layout. Consumes them one at a time."""
    if isinstance(weights, Tensor | EncodedWeight):  # they are stacked already
        return weights
    for index, weight in enumerate(weights):
        tensors = weight.tensors if isinstance(weight, EncodedWeight) else {"": weight}
        if index == 0:
            stacks = {
                name: tensor.new_empty(count, *tensor.shape) for name, tensor in tensors.items()
            }
        for name, tensor in tensors.items():
            stacks[name][index] = tensor
    return weight.with_tensors(stacks) if isinstance(weight, EncodedWeight) else stacks[""]


def route(scores: Tensor, routing: TopKRouting, experts: int) -> tuple[Tensor, Tensor]:
    """Each token's experts and their weights, both [tokens, routing.slots]."""
    routed, scores = experts - routing.has_shared, scores.float()
    weights, ids = scores[:, :routed].softmax(-1).topk(routing.top_k)
    if routing.renormalize:
        weights /= weights.sum(-1, keepdim=True)
    if routing.has_shared:
        ids = functional.pad(ids, (0, 1), value=routed)
        weights = torch.cat([weights, scores[:, routed:experts].sigmoid()], 1)
    return ids, weights


def fused_moe(
    residual: Tensor | None,
    x: Tensor,
    norm: RMSNormWeights | None,
    router: Router,
    routing: TopKRouting,
    up: Weight,
    down: Weight,
) -> Tensor:
    """Norm `x`, run each token's SwiGLU experts, and add the result to `residual` in place.

    `residual` may be `x`. Without one, the result is a new tensor. Padding rows may be NaN.
    """
    ids, weights = route(router(x, norm), routing, len(up))
    out = torch.zeros_like(x) if residual is None else residual
    x, mixed = x if norm is None else rms_norm(x, norm), out.float()
    for expert in ids.unique().tolist():
        tokens, slots = torch.where(ids == expert)
        y = matmul(silu_and_mul(matmul(x[tokens], up[expert])), down[expert])
        mixed.index_add_(0, tokens, y * weights[tokens, slots, None])
    return out.copy_(mixed)


def sigmoid_gate(x: Tensor, gates: Tensor) -> Tensor:
    """x *= sigmoid(gates), in place, with a gate for each row: [rows, 1]."""
    return x.mul_(gates.double().sigmoid().float())  # in float64 it rounds alike in any batch
