"""One layer of a vision tower."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from outrider_shard.models.vision.parts import Linear, TowerLoader, activate, multiply
from outrider_shard.models.vision.patches import Arrangement, Run

_ALIGNMENT = 64  # cuBLAS has far slower kernels for a width such as Qwen2.5-VL's 3,420
# Not cuDNN's, which makes a new plan for every size of image.
_ATTENTION_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class TowerLayer:
    def __init__(self, loader: TowerLoader, *, has_window: bool) -> None:
        spec, names = loader.spec, loader.spec.names
        self._spec = spec
        self._ops = loader.ops
        self._has_window = has_window
        self._attention_norm = loader.load_norm(names.attention_norm)
        self._qkv = _load_qkv(loader)
        self._output = loader.load_product(names.attention_output, spec.width, spec.width)
        self._mlp_norm = loader.load_norm(names.mlp_norm)
        self._up, self._down = _load_mlp(loader)

    def __call__(self, x: Tensor, arrangement: Arrangement) -> None:
        """Changes `x` in place."""
        qkv = multiply(self._qkv, self._attention_norm(x)).view(len(x), 3 * self._spec.heads, -1)
        if x.is_cpu:
            qkv = qkv.float()  # torch's attention is slow in 16 bits on most CPUs
        if arrangement.turns is not None:
            rotated = qkv[:, : 2 * self._spec.heads]
            pairs = torch.view_as_complex(rotated.float().unflatten(2, (-1, 2)))
            rotated.copy_(torch.view_as_real(pairs.mul_(arrangement.turns)).flatten(2))
        runs = arrangement.windows if self._has_window else arrangement.tiles
        self._add(x, self._output, _attend(qkv, runs).to(x.dtype))
        wide = multiply(self._up, self._mlp_norm(x))
        self._add(x, self._down, activate(wide, self._spec.activation, self._ops))

    def _add(self, x: Tensor, product: Linear, inputs: Tensor) -> None:
        self._ops.linear_add(x, inputs, product.weight, product.bias, 1.0)


def _attend(qkv: Tensor, runs: Sequence[Run]) -> Tensor:
    """[patches, 3 * heads, head_dim] to [patches, heads * head_dim]."""
    parts = []
    with sdpa_kernel(_ATTENTION_KERNELS):
        for run, own in zip(runs, qkv.split([n * length for n, length in runs]), strict=True):
            queries, keys, values = own.unflatten(0, run).transpose(1, 2).chunk(3, 1)
            attended = functional.scaled_dot_product_attention(queries, keys, values)
            parts.append(attended.transpose(1, 2).reshape(len(own), -1))
    return torch.cat(parts) if len(parts) > 1 else parts[0].contiguous()


def _load_qkv(loader: TowerLoader) -> Linear:
    spec, names = loader.spec, loader.spec.names.qkv
    outputs = 3 * spec.width // len(names)
    weight = torch.cat([loader.read_matrix(name, outputs, spec.width) for name in names])
    bias = torch.cat([loader.read(f"{name}.bias", outputs) for name in names])
    if spec.tile_pixels is None:  # RoPE pairs a head's halves, and a complex number its neighbours
        order = torch.arange(3 * spec.width, device=bias.device).view(3, spec.heads, -1)
        order[:2] = order[:2].unflatten(2, (2, -1)).mT.flatten(2)
        weight, bias = weight[order.flatten()], bias[order.flatten()]
    return loader.product(weight, bias)


def _load_mlp(loader: TowerLoader) -> tuple[Linear, Linear]:
    spec, names = loader.spec, loader.spec.names
    padding = (0, -spec.mlp_width % _ALIGNMENT)
    ups = [loader.read_matrix(name, spec.mlp_width, spec.width) for name in names.mlp_input]
    biases = [loader.read(f"{name}.bias", spec.mlp_width) for name in names.mlp_input]
    down = loader.read_matrix(names.mlp_output, spec.width, spec.mlp_width)
    return (
        loader.product(
            torch.cat([functional.pad(up, (0, 0, *padding)) for up in ups]),
            torch.cat([functional.pad(bias, padding) for bias in biases]),
            gated=spec.activation == "swiglu",
        ),
        loader.product(
            functional.pad(down, padding), loader.read(f"{names.mlp_output}.bias", spec.width)
        ),
    )
