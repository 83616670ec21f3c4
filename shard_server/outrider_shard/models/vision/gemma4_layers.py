"""The transformer layers of Gemma 4's vision tower."""

from collections.abc import Sequence
from math import inf
from typing import Any

import torch
from torch import Tensor

from outrider_shard.layers.module import BuildContext, Module, check_positive
from outrider_shard.layers.norm import Normed, RMSNorm
from outrider_shard.models.config_checks import require
from outrider_shard.models.vision import layers
from outrider_shard.weights.readers import Weights

_UNBOUNDED = {"input_min": -inf, "input_max": inf, "output_min": -inf, "output_max": inf}


class ClippedLinear(Module):
    """Clamps its input and its output to stored bounds, as the small sizes were trained."""

    def __init__(self, build: BuildContext, inputs: int, outputs: int, **options: Any) -> None:
        """`options` are those of `ReplicatedLinear`."""
        self.linear = layers.ReplicatedLinear(
            build, ["linear"], inputs, outputs, bias=False, **options
        )
        self._defaults = {build.name(name): bound for name, bound in _UNBOUNDED.items()}

    def load_weights(self, weights: Weights) -> None:
        super().load_weights(weights)
        self._bounds = [
            float(weights.read_as_stored(name)) if name in weights else default
            for name, default in self._defaults.items()
        ]

    def __call__(self, x: Tensor) -> Tensor:
        return self.linear(x.clamp(*self._bounds[:2])).clamp_(*self._bounds[2:])


class _Projections(Module):
    """Linear layers of one input and one size. They are one GEMM, unless they are clipped."""

    def __init__(
        self,
        config: Any,
        build: BuildContext,
        names: Sequence[str],
        sizes: tuple[int, int],
        padding: tuple[int, int] = (0, 0),
        row_orders: Tensor | None = None,
    ) -> None:
        """`row_orders` is [names, outputs], and permutes each one's own outputs."""
        self.linears: Sequence[ClippedLinear | layers.ReplicatedLinear]
        if config.use_clipped_linears:
            orders = [None] * len(names) if row_orders is None else row_orders
            self.linears = [
                ClippedLinear(build.at(name), *sizes, padding=padding, row_order=order)
                for name, order in zip(names, orders, strict=True)
            ]
        else:
            if row_orders is not None:
                row_orders = (row_orders + sizes[1] * torch.arange(len(names))[:, None]).flatten()
            stored = [f"{name}.linear" for name in names]
            self.linears = [
                layers.ReplicatedLinear(
                    build, stored, *sizes, bias=False, padding=padding, row_order=row_orders
                )
            ]
        self._parts = len(names) // len(self.linears)

    def __call__(self, x: Tensor) -> list[Tensor]:
        return [part for linear in self.linears for part in linear(x).chunk(self._parts, 1)]


class Gemma4VisionLayer(layers.TowerLayer):
    """Attention and a GeGLU, each between two norms. Queries, keys and values are normed too."""

    def __init__(self, config: Any, build: BuildContext) -> None:
        size, width, eps = config.hidden_size, config.intermediate_size, config.rms_norm_eps
        heads, dim = config.num_attention_heads, config.head_dim
        require(config, "num_key_value_heads", heads)
        require(config, "hidden_activation", "gelu_pytorch_tanh", "gelu_new")
        check_positive(hidden_size=size, intermediate_size=width, heads=heads, head_dim=dim)
        if dim % 4:
            raise ValueError(f"its vision tower cannot have heads of size {dim}")
        self.attention_size, self._head_dim, self._ops = heads * dim, dim, build.ops
        attention, mlp, extra = build.at("self_attn"), build.at("mlp"), -width % layers.ALIGNMENT

        # Each axis rotates a half of a head by itself. Our RoPE pairs the halves of the whole.
        order = torch.arange(dim).view(2, 2, -1).transpose(0, 1).flatten()
        rows = torch.arange(heads * dim).view(heads, dim)
        row_orders = torch.stack([rows[:, order], rows[:, order], rows]).flatten(1)
        names = ("q_proj", "k_proj", "v_proj")
        self.qkv = _Projections(config, attention, names, (size, heads * dim), (0, 0), row_orders)
        self.head_norms = [RMSNorm(attention.at(name), dim, eps) for name in ("q_norm", "k_norm")]
        for norm in self.head_norms:
            norm.reorder(order.tolist())
        self.head_norms.append(RMSNorm(attention.at("v_norm"), dim, eps, weight_name=None))
        self.output = _Projections(config, attention, ["o_proj"], (heads * dim, size))
        self.up = _Projections(config, mlp, ["gate_proj", "up_proj"], (size, width), (0, extra))
        self.down = _Projections(config, mlp, ["down_proj"], (width, size), (extra, 0))
        self.input_norm, self.post_attention_norm, self.pre_mlp_norm, self.post_mlp_norm = (
            RMSNorm(build.at(f"{name}_layernorm"), size, eps)
            for name in ("input", "post_attention", "pre_feedforward", "post_feedforward")
        )

    def __call__(self, x: Tensor, cos_sin: Tensor) -> None:
        """Changes `x`, [one image's patches, hidden_size], in place."""
        ops, projected = self._ops, self.qkv(self.input_norm.apply(x))
        queries, keys, values = (
            ops.rope(heads.unflatten(1, (-1, self._head_dim)), angles, norm.kernel_args)
            for heads, angles, norm in zip(
                projected, (cos_sin, cos_sin, None), self.head_norms, strict=True
            )
        )
        attended = layers.attend(queries, keys, values, [layers.Segments(1, len(x))], ops, 1.0)
        (normed,) = self.post_attention_norm.add_to(
            x, Normed(self.output(attended)[0]), then=[self.pre_mlp_norm]
        )
        gates, ups = self.up(normed.x)
        self.post_mlp_norm.add_to(x, Normed(self.down(ops.act_and_mul(gates, ups, "gelu_tanh"))[0]))
