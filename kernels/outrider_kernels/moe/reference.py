"""Mixture of experts in plain PyTorch: the reference, and the fallback."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Generic, Literal, TypeVar

import torch
from torch import Tensor
from torch.nn import functional

from outrider_kernels.gemm.reference import Weight, matmul
from outrider_kernels.norm_rope.reference import RMSNormWeights, act_and_mul, rms_norm
from outrider_kernels.quantized import EncodedWeight

Stack = TypeVar("Stack")  # from `Ops.pack_experts`

# From the tokens, and any norm still to apply, to their scores: [tokens, at least experts].
# It adds any bias itself. One with a norm of its own may ignore these and read the raw tokens.
Router = Callable[[Tensor, RMSNormWeights | None], Tensor]


@dataclass(frozen=True)
class TopKRouting:
    """Routing to the `top_k` best-scored experts. Triton kernels take it as a constexpr."""

    top_k: int
    renormalize: bool  # makes the weights of a token's routed experts sum to 1
    has_shared: bool = False  # every token also takes the last expert
    scoring: Literal["softmax", "sigmoid"] = "softmax"  # from the scores to the weights
    gates_shared: bool = True  # the shared expert's weight is its score's sigmoid, and not 1
    weighs_inputs: bool = False  # a weight multiplies the expert's input, and not its output

    def __post_init__(self) -> None:
        if self.weighs_inputs and self.has_shared and self.gates_shared:
            raise ValueError("the gate of a shared expert cannot multiply its input")

    @property
    def slots(self) -> int:
        """The experts that a token takes."""
        return self.top_k + self.has_shared


@dataclass(frozen=True)
class Activation:
    """An expert's gated activation. Triton kernels take it as a constexpr.

    `clamped_swiglu` is g * sigmoid(alpha * g) * (v + 1), with g <= limit and |v| <= limit.
    """

    kind: Literal["silu", "gelu_tanh", "clamped_swiglu"] = "silu"
    alpha: float = 1.0
    limit: float = 0.0


SWIGLU = Activation()


@dataclass(frozen=True)
class Experts(Generic[Stack]):
    """A layer's experts, each of which gives scale * (down(activation(up(x))) + down_bias)."""

    up: Stack  # [experts, 2 * width, hidden]: all the gates' rows, then all the values'
    down: Stack  # [experts, hidden, width]
    activation: Activation = SWIGLU
    up_bias: Tensor | None = None  # [experts, 2 * width], in the tokens' dtype and the rows' order
    down_bias: Tensor | None = None  # [experts, hidden], in the tokens' dtype
    scales: Tensor | None = None  # [experts], float32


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
    best, ids = scores[:, :routed].topk(routing.top_k)
    if routing.scoring == "softmax":
        weights = scores[:, :routed].softmax(-1).gather(1, ids)
    else:
        weights = best.double().sigmoid().float()  # in float64 it rounds alike in any batch
    if routing.renormalize:
        weights /= weights.sum(-1, keepdim=True)
    if routing.has_shared:
        ids = functional.pad(ids, (0, 1), value=routed)
        weights = functional.pad(weights, (0, 1), value=1.0)
        if routing.gates_shared:
            weights[:, -1] = scores[:, routed].sigmoid()
    return ids, weights


def activate(gates: Tensor, values: Tensor, activation: Activation) -> Tensor:
    if activation.kind != "clamped_swiglu":
        return act_and_mul(gates, values, activation.kind)
    gates = gates.clamp(max=activation.limit)
    values = values.clamp(-activation.limit, activation.limit)
    return gates * (activation.alpha * gates).sigmoid() * (values + 1)


def fused_moe(
    residual: Tensor | None,
    x: Tensor,
    norm: RMSNormWeights | None,
    router: Router,
    routing: TopKRouting,
    experts: Experts[Weight],
) -> Tensor:
    """Norm `x`, run each token's experts, and add the result to `residual` in place.

    `residual` may be `x`. Without one, the result is a new tensor. Padding rows may be NaN.
    """
    ids, weights = route(router(x, norm), routing, len(experts.up))
    out = torch.zeros_like(x) if residual is None else residual
    x, mixed = x if norm is None else rms_norm(x, norm), out.float()
    for expert in ids.unique().tolist():
        tokens, slots = torch.where(ids == expert)
        rows, shares = x[tokens], weights[tokens, slots, None]
        if routing.weighs_inputs:
            rows, shares = (rows * shares).to(x.dtype), torch.ones_like(shares)
        if experts.scales is not None:
            shares = shares * experts.scales[expert]
        up_bias, down_bias = (
            None if bias is None else bias[expert] for bias in (experts.up_bias, experts.down_bias)
        )
        gates, values = matmul(rows, experts.up[expert], up_bias).chunk(2, -1)
        y = matmul(activate(gates, values, experts.activation), experts.down[expert], down_bias)
        mixed.index_add_(0, tokens, y * shares)
    return out.copy_(mixed)


def sigmoid_gate(x: Tensor, gates: Tensor) -> Tensor:
    """x *= sigmoid(gates), in place, with a gate for each row: [rows, 1]."""
    return x.mul_(gates.double().sigmoid().float())  # in float64 it rounds alike in any batch
