"""The dense feed-forward block."""

from collections.abc import Sequence
from typing import Literal

from torch import Tensor

from outrider_shard.layers.encoder.context import EncoderContext
from outrider_shard.layers.forward_context import ForwardContext
from outrider_shard.layers.linear import ColumnParallelLinear, RowParallelLinear
from outrider_shard.layers.module import BuildContext, Module, check_positive
from outrider_shard.layers.norm import Normed

Activation = Literal["swiglu", "geglu", "geglu_exact", "gelu", "gelu_tanh", "relu", "silu", "relu2"]


class MLP(Module):
    """down(act(gate(x)) * up(x)), or down(act(up(x))) if the activation has no gate."""

    def __init__(
        self,
        build: BuildContext,
        hidden_size: int,
        intermediate_size: int,
        activation: Activation,
        *,
        bias: bool = False,
        output_scale: float = 1.0,
        up_names: Sequence[str] = ("gate_proj", "up_proj"),
        down_name: str = "down_proj",
        transposed: bool = False,
    ) -> None:
        """`up_names` has one name without a gate. The same name twice is a fused matrix."""
        check_positive(intermediate_size=intermediate_size)
        width = build.tp_split(intermediate_size)
        self.gate_up_proj = ColumnParallelLinear(
            build,
            "gate_up_proj" if len(set(up_names)) > 1 else up_names[0],
            hidden_size,
            [(name, width) for name in up_names],
            bias=bias,
            swiglu=activation == "swiglu",
            geglu=activation == "geglu",
            transposed=transposed,
        )
        self.down_proj = RowParallelLinear(
            build,
            down_name,
            width,
            hidden_size,
            bias=bias,
            scale=output_scale,
            transposed=transposed,
        )
        self._activation = activation
        self._ops = build.ops

    def __call__(
        self, x: Normed, ctx: ForwardContext | EncoderContext, *, residual: Tensor | None
    ) -> Tensor:
        """residual + mlp(x), in place; or without a residual, mlp(x) as a new tensor."""
        match self._activation:
            case "swiglu" | "geglu":
                wide = self.gate_up_proj(x, ctx.lora_slots)  # which applies these itself
            case "geglu_exact":
                gates, values = self.gate_up_proj(x, ctx.lora_slots).chunk(2, 1)
                wide = self._ops.act_and_mul(gates, values, "gelu")
            case "relu2":
                wide = self.gate_up_proj(x, ctx.lora_slots).relu_().square_()
            case plain:
                wide = self.gate_up_proj.activated(x, plain, ctx.lora_slots)
        return self.down_proj(wide, residual, ctx.lora_slots)
