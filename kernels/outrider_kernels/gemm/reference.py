"""Linear layers in plain PyTorch: the reference, and the fallback."""

from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional

from outrider_kernels.gemm.fp4_layout import PackedFp4
from outrider_kernels.norm_rope.reference import (
    PlainActivation,
    RMSNormWeights,
    act_and_mul,
    activate,
    rms_norm,
    silu_and_mul,
)
from outrider_kernels.quantized import Fp4Weight, QuantizedWeight

Weight = Tensor | QuantizedWeight | Fp4Weight | PackedFp4


@dataclass(frozen=True)
class SoftCap:
    """cap * tanh(scale * logits / cap). Triton kernels take it as a constexpr."""

    cap: float
    scale: float = 1.0

    def apply(self, logits: Tensor) -> Tensor:
        """In place."""
        return logits.mul_(self.scale / self.cap).tanh_().mul_(self.cap)


def pack(weight: Weight, *, gated: bool = False) -> Weight:
    """Convert [outputs, inputs] to the layout that the ops take. `gated` must match `linear`'s."""
    return weight


def embed(ids: Tensor, weight: Tensor) -> Tensor:
    return functional.embedding(ids, weight)


def linear(
    x: Tensor, norm: RMSNormWeights | None, weight: Weight, bias: Tensor | None, *, gated: bool
) -> Tensor:
    """rms_norm(x) @ weight.T + bias, followed by `silu_and_mul` if `gated`."""
    y = matmul(x if norm is None else rms_norm(x, norm), weight, bias)
    return silu_and_mul(y) if gated else y


def linear_activated(
    x: Tensor,
    norm: RMSNormWeights | None,
    weight: Weight,
    bias: Tensor | None,
    activation: PlainActivation,
) -> Tensor:
    """activation(rms_norm(x) @ weight.T + bias). The weight is not packed as `gated`."""
    return activate(linear(x, norm, weight, bias, gated=False), activation)


def linear_geglu(
    x: Tensor, norm: RMSNormWeights | None, weight: Weight, bias: Tensor | None
) -> Tensor:
    """As a gated `linear`, with GELU's tanh form for SiLU. The weight is not packed as `gated`."""
    gates, values = linear(x, norm, weight, bias, gated=False).chunk(2, 1)
    return act_and_mul(gates, values, "gelu_tanh")


def linear_add(
    residual: Tensor, x: Tensor, weight: Weight, bias: Tensor | None, scale: float
) -> Tensor:
    """residual += scale * (x @ weight.T + bias), in place."""
    return residual.add_(matmul(x, weight, bias), alpha=scale)


def logits(
    x: Tensor, norm: RMSNormWeights | None, weight: Weight, bias: Tensor | None = None
) -> Tensor:
    """An LM head's or a router's GEMM. The result may be float32, whatever the inputs' dtype."""
    return linear(x, norm, weight, bias, gated=False)


def capped_logits(
    x: Tensor, norm: RMSNormWeights | None, weight: Weight, softcap: SoftCap
) -> Tensor:
    return softcap.apply(logits(x, norm, weight))


def matmul(x: Tensor, weight: Weight, bias: Tensor | None = None) -> Tensor:
    plain = weight if isinstance(weight, Tensor) else weight.dequantized().to(x.dtype)
    return functional.linear(x, plain, bias)
