from collections.abc import Callable
from functools import partial

from torch import Tensor
from torch.nn import functional

from outrider_shard.layers.context import Loader
from outrider_shard.layers.linear import Split, load_contracting, load_expanding
from outrider_shard.models.spec import Activation


class MLP:
    def __init__(self, loader: Loader) -> None:
        spec = loader.spec
        activations: dict[Activation, tuple[Callable[[Tensor], Tensor], int]] = {
            "swiglu": (loader.ops.silu_and_mul, 2),
            "gelu": (functional.gelu, 1),
            "gelu_tanh": (partial(functional.gelu, approximate="tanh"), 1),
        }
        self._activation, operands = activations[spec.activation]
        width = Split(spec.intermediate_size, loader.ranks.share(spec.intermediate_size))
        self._up = load_expanding(
            loader, spec.names.mlp_input, [width] * operands, bias=spec.mlp_bias
        )
        self._down = load_contracting(loader, spec.names.mlp_output, width, bias=spec.mlp_bias)

    def __call__(self, x: Tensor) -> Tensor:
        return self._down(self._activation(self._up(x)))
