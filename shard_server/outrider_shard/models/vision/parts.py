"""A tower's products and norms. Every rank has all of them, and none is quantized in memory."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import functional

from outrider_kernels.ops import Ops, RMSNormWeights
from outrider_shard.models.vision.spec import Activation, TowerSpec
from outrider_shard.quantization.methods import QuantMethod
from outrider_shard.quantization.unpacked import alone
from outrider_shard.weights.readers import Weights
from outrider_shard.weights.splits import MatrixSlice, Split


class Linear(NamedTuple):
    weight: Any
    bias: Tensor | None
    ops: Ops
    gated: bool


@dataclass(frozen=True)
class TowerLoader:
    spec: TowerSpec
    weights: Weights
    quant_method: QuantMethod
    ops: Ops
    prefix: str = ""

    def within(self, name: str) -> "TowerLoader":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def read(self, name: str, *shape: int) -> Tensor:
        return self.weights.read(self.prefix + name, shape)

    def read_matrix(self, name: str, outputs: int, inputs: int) -> Tensor:
        whole = MatrixSlice(self.prefix + name, Split.whole(outputs), Split.whole(inputs))
        stored = alone(self.quant_method.read_slice(self.weights, whole))
        plain = stored if isinstance(stored, Tensor) else stored.dequantized()
        return plain.to(self.weights.dtype)

    def product(self, weight: Tensor, bias: Tensor | None, *, gated: bool = False) -> Linear:
        return Linear(self.ops.pack(weight.contiguous(), gated=gated), bias, self.ops, gated)

    def load_product(self, name: str, outputs: int, inputs: int, *, bias: bool = True) -> Linear:
        weight = self.read_matrix(name, outputs, inputs)
        return self.product(weight, self.read(f"{name}.bias", outputs) if bias else None)

    def load_norm(self, name: str) -> Callable[[Tensor], Tensor]:
        width, eps, ops = self.spec.width, self.spec.norm_eps, self.ops
        gains = self.read(f"{name}.weight", width)
        if self.spec.norm == "rms":
            return lambda x: ops.rms_norm(x, RMSNormWeights(gains, eps))
        bias = self.read(f"{name}.bias", width)
        return lambda x: functional.layer_norm(x, (width,), gains, bias, eps)


def multiply(product: Linear, x: Tensor) -> Tensor:
    return product.ops.linear(x, None, product.weight, product.bias, gated=product.gated)


def activate(x: Tensor, activation: Activation, ops: Ops) -> Tensor:
    if activation == "swiglu":
        return x  # a gated product has applied it
    if activation == "quick_gelu":
        return ops.act_and_mul(x * 1.702, x, "sigmoid")
    return ops.gelu(x, tanh_approx=activation == "gelu_tanh")
