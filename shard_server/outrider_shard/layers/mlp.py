from functools import partial

from torch import Tensor

from outrider_shard.layers.context import Loader
from outrider_shard.layers.linear import Split, load_contracting, load_expanding
from outrider_shard.layers.norm import Normed


class MLP:
    def __init__(self, loader: Loader) -> None:
        spec = loader.spec
        self._gated = spec.activation == "swiglu"
        self._gelu = partial(loader.ops.gelu, by_tanh=spec.activation == "gelu_tanh")
        width = Split(spec.intermediate_size, loader.ranks.share(spec.intermediate_size))
        operands = [width, width] if self._gated else [width]
        self._up = load_expanding(
            loader, spec.names.mlp_input, operands, bias=spec.mlp_bias, gated=self._gated
        )
        self._down = load_contracting(loader, spec.names.mlp_output, width, bias=spec.mlp_bias)

    def __call__(self, x: Normed, residual: Tensor) -> Tensor:
        wide = self._up(x)
        if not self._gated:
            wide = self._gelu(wide)
        return self._down(wide, residual)
