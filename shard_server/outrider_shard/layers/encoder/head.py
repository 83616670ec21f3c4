"""The head of a sequence classifier."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from outrider_shard.layers.module import BuildContext, Module, Parameter, check_positive
from outrider_shard.layers.norm import LayerNorm
from outrider_shard.quantization.unpacked import to_kernel_layout
from outrider_shard.weights.readers import Weights
from outrider_shard.weights.splits import MatrixSlice, Split


class HeadLinear(Module):
    """Whole on every rank, and in float32: in 16 bits, close scores of a reranker would tie."""

    def __init__(
        self, build: BuildContext, inputs: int, outputs: int, *, bias: bool = True
    ) -> None:
        check_positive(labels=outputs)
        self.weight = Parameter(build.name("weight"), outputs, inputs)
        self.bias = Parameter(build.name("bias"), outputs) if bias else None
        self._build = build

    def load_weights(self, weights: Weights) -> None:
        outputs, inputs = map(Split.whole, self.weight.shape)
        whole = MatrixSlice(self._build.prefix, outputs, inputs)
        matrix = to_kernel_layout(self._build.quant_method.read_slice(weights, whole, exact=True))
        self.weight.fill((matrix if isinstance(matrix, Tensor) else matrix.dequantized()).float())
        if self.bias:
            self.bias.fill(self.bias.read_exact(weights))

    def __call__(self, x: Tensor) -> Tensor:
        weight, bias = self.weight.data, self.bias.data if self.bias else None
        if self._build.invariant:  # PyTorch chooses its GEMM by the number of rows
            return torch.cat([functional.linear(row.float(), weight, bias) for row in x.split(1)])
        return functional.linear(x.float(), weight, bias)


class ClassificationHead(Module):
    """classifier(norm(activation(dense(x)))), with or without the norm."""

    def __init__(
        self,
        dense: HeadLinear,
        activation: Callable[[Tensor], Tensor],
        classifier: HeadLinear,
        norm: LayerNorm | None = None,
    ) -> None:
        self.dense, self.norm, self.classifier = dense, norm, classifier
        self._activation = activation

    def __call__(self, pooled: Tensor) -> Tensor:
        x = self._activation(self.dense(pooled))
        return self.classifier(self.norm(x.to(self.norm.weight.data.dtype)).x if self.norm else x)
