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

ELSEWHERE = -1  # in place of an expert that another rank holds

Stack = TypeVar("Stack")  # from `Ops.pack_experts`

# From the tokens, and any norm still to apply, to their scores: [tokens, at least experts].
# It adds any bias itself. One with a norm of its own may ignore these and read the raw tokens.
Router = Callable[[Tensor, RMSNormWeights | None], Tensor]


@dataclass(frozen=True)
class TopKRouting:
    """Routing to the `top_k` best-scored experts. Triton kernels take it as a constexpr.

    `scoring` turns scores into weights. With "given", they are the weights of `Experts.fixed_ids`.
    """

    top_k: int
    renormalize: bool  # makes the weights of a token's routed experts sum to 1
    shared_experts: int = 0  # every token also takes so many experts, the last of the stacks
    scoring: Literal["softmax", "sigmoid", "sqrt_softplus", "given"] = "softmax"
    gates_shared: bool = True  # a shared expert's weight is the last score's sigmoid, and not 1
    weighs_inputs: bool = False  # a weight multiplies the expert's input, and not its output
    # A token's experts come from its `top_groups` best groups. A group counts as its best expert
    # under softmax (DeepSeek V2), and otherwise as the sum of its best two (DeepSeek V3).
    groups: int = 1
    top_groups: int = 1
    scale: float = 1.0  # multiplies the routed experts' weights
    epsilon: float = 1e-20  # added to the sum that `renormalize` divides by
    # Under expert parallelism, the routed experts that other ranks hold. They add nothing here.
    experts_before: int = 0
    experts_after: int = 0

    def __post_init__(self) -> None:
        if self.weighs_inputs and self.shared_experts and self.gates_shared:
            raise ValueError("the gate of a shared expert cannot multiply its input")

    @property
    def slots(self) -> int:
        """The experts that a token takes."""
        return self.top_k + self.shared_experts

    @property
    def experts_elsewhere(self) -> int:
        return self.experts_before + self.experts_after


@dataclass(frozen=True)
class Activation:
    """An expert's activation. Triton kernels take it as a constexpr.

    `clamped_swiglu` is g * sigmoid(alpha * g) * (v + 1). `relu2` is relu(v) ** 2, with no gate.
    """

    kind: Literal["silu", "gelu_tanh", "clamped_swiglu", "relu2"] = "silu"
    alpha: float = 1.0
    limit: float = 0.0  # unless it is 0, g <= limit and |v| <= limit

    @property
    def is_gated(self) -> bool:
        return self.kind != "relu2"


SWIGLU = Activation()


@dataclass(frozen=True)
class Experts(Generic[Stack]):
    """A layer's experts, each of which gives scale * (down(activation(up(x))) + down_bias)."""

    up: Stack  # [experts, 2 * width, hidden]: the gates' rows, if any, then the values'
    down: Stack  # [experts, hidden, width]
    activation: Activation = SWIGLU
    up_bias: Tensor | None = None  # [experts, 2 * width], in the tokens' dtype and the rows' order
    down_bias: Tensor | None = None  # [experts, hidden], in the tokens' dtype
    scales: Tensor | None = None  # [experts], float32
    # These two number the routed experts of all ranks, and do not go with softmax.
    correction_bias: Tensor | None = None  # float32: added to the weights, only to choose by them
    fixed_ids: Tensor | None = None  # [tokens, top_k], int32: chosen already, as by a hash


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


def route(scores: Tensor, routing: TopKRouting, experts: Experts[Weight]) -> tuple[Tensor, Tensor]:
    """Each token's places in the stacks and their weights, both [tokens, routing.slots]."""
    held, scores = len(experts.up) - routing.shared_experts, scores.float()
    routed = held + routing.experts_elsewhere
    weights = _weights_of(scores[:, :routed], routing)
    if experts.fixed_ids is not None:
        ids = experts.fixed_ids.long()
    elif experts.correction_bias is not None:
        ids = _best_experts(weights + experts.correction_bias, routing)
    else:
        ids = _best_experts(weights if routing.groups > 1 else scores[:, :routed], routing)
    if routing.scoring != "given":
        weights = weights.gather(1, ids)
    if routing.renormalize:
        weights = weights / (weights.sum(-1, keepdim=True) + routing.epsilon)
    ids, weights = ids - routing.experts_before, weights * routing.scale
    ids = ids.where((ids >= 0) & (ids < held), ELSEWHERE)
    for shared in range(held, len(experts.up)):
        ids = functional.pad(ids, (0, 1), value=shared)
        weights = functional.pad(weights, (0, 1), value=1.0)
        if routing.gates_shared:
            weights[:, -1] = scores[:, routed].sigmoid()
    return ids, weights


def _weights_of(scores: Tensor, routing: TopKRouting) -> Tensor:
    if routing.scoring == "given":
        return scores
    if routing.scoring == "softmax":
        return scores.softmax(-1)
    wide = scores.double()  # in float64 it rounds alike in any batch
    is_sigmoid = routing.scoring == "sigmoid"
    return (wide.sigmoid() if is_sigmoid else functional.softplus(wide).sqrt()).float()


def _best_experts(choices: Tensor, routing: TopKRouting) -> Tensor:
    if routing.groups > 1:
        grouped = choices.unflatten(1, (routing.groups, -1))
        totals = grouped.topk(1 if routing.scoring == "softmax" else 2).values.sum(-1)
        is_dropped = torch.ones_like(totals, dtype=torch.bool)
        is_dropped.scatter_(1, totals.topk(routing.top_groups).indices, value=False)
        choices = grouped.masked_fill(is_dropped[..., None], -torch.inf).flatten(1)
    return choices.topk(routing.top_k).indices


def activate(wide: Tensor, activation: Activation) -> Tensor:
    """From an expert's first GEMM to the input of its second."""
    if activation.kind == "relu2":
        return wide.relu().square()
    gates, values = wide.chunk(2, -1)
    if limit := activation.limit:
        gates, values = gates.clamp(max=limit), values.clamp(-limit, limit)
    if activation.kind != "clamped_swiglu":
        return act_and_mul(gates, values, activation.kind)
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
    ids, weights = route(router(x, norm), routing, experts)
    out = torch.zeros_like(x) if residual is None else residual
    x, mixed = x if norm is None else rms_norm(x, norm), out.float()
    for expert in ids[ids != ELSEWHERE].unique().tolist():
        tokens, slots = torch.where(ids == expert)
        rows, shares = x[tokens], weights[tokens, slots, None]
        if routing.weighs_inputs:
            rows, shares = (rows * shares).to(x.dtype), torch.ones_like(shares)
        if experts.scales is not None:
            shares = shares * experts.scales[expert]
        up_bias, down_bias = (
            None if bias is None else bias[expert] for bias in (experts.up_bias, experts.down_bias)
        )
        wide = activate(matmul(rows, experts.up[expert], up_bias), experts.activation)
        y = matmul(wide, experts.down[expert], down_bias)
        mixed.index_add_(0, tokens, y * shares)
    return out.copy_(mixed)


def sigmoid_gate(x: Tensor, gates: Tensor) -> Tensor:
    """x *= sigmoid(gates), in place, with a gate for each row: [rows, 1]."""
    return x.mul_(gates.double().sigmoid().float())  # in float64 it rounds alike in any batch
