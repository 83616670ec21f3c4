from torch import Tensor

from outrider_shard.layers.linear import load_column_parallel, load_row_parallel
from outrider_shard.layers.loading import Loader
from outrider_shard.layers.norm import Normed
from outrider_shard.layers.splits import Split


class MLP:
    def __init__(self, loader: Loader) -> None:
        spec, names = loader.spec, loader.spec.names
        self._activation = spec.activation
        self._ops = loader.ops
        width = Split(spec.intermediate_size, loader.ranks.tp_range(spec.intermediate_size))
        operands = [width, width] if spec.activation.endswith("glu") else [width]
        self._up = load_column_parallel(
            loader, names.mlp_input, operands, bias=spec.mlp_bias, gated=spec.activation == "swiglu"
        )
        self._down = load_row_parallel(
            loader, names.mlp_output, width, bias=spec.mlp_bias, norm=names.mlp_output_norm
        )

    def __call__(self, x: Normed, residual: Tensor, slots: Tensor | None) -> Tensor:
        wide = self._up(x, slots)  # which applies SwiGLU itself
        if self._activation == "geglu":
            gates, values = wide.chunk(2, 1)
            wide = self._ops.act_and_mul(gates, values, "gelu_tanh")
        elif self._activation != "swiglu":
            wide = self._ops.gelu(wide, tanh_approx=self._activation == "gelu_tanh")
        return self._down(wide, residual, slots)
