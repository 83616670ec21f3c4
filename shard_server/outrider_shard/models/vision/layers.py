"""The layers of vision towers. Every rank has all their weights, and holds them unquantized."""

from collections.abc import Sequence
from math import prod
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from outrider_kernels.ops import Ops, PlainActivation
from outrider_shard.layers.module import BuildContext, Module, Parameter, check_positive
from outrider_shard.layers.norm import Norm
from outrider_shard.models.config_checks import require
from outrider_shard.quantization.unpacked import to_kernel_layout
from outrider_shard.weights.readers import Weights
from outrider_shard.weights.splits import MatrixSlice, Split

Activation = Literal["gelu", "gelu_tanh", "quick_gelu", "swiglu", "geglu"]

_ACTIVATIONS: dict[str, Activation] = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "quick_gelu": "quick_gelu",
}
ALIGNMENT = 64  # cuBLAS has far slower kernels for a width such as Qwen2.5-VL's 3,420
# Not cuDNN's, which makes a new plan for every size of image.
_ATTENTION_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Segments(NamedTuple):
    """Consecutive tiles or windows of one length in patches. Attention stays within each."""

    number: int
    length: int


class ReplicatedLinear(Module):
    """A linear layer that is not split among ranks."""

    def __init__(
        self,
        build: BuildContext,
        names: Sequence[str],
        input_size: int,
        output_size: int,
        *,
        bias: bool = True,
        swiglu: bool = False,
        padding: tuple[int, int] = (0, 0),
        row_order: Tensor | None = None,
    ) -> None:
        """Fuses the stored layers with these `names`, each of which has these sizes.

        `padding` adds zeros to each one's inputs and outputs. `row_order` permutes all outputs.
        """
        self._names, self._shape = [build.name(name) for name in names], (output_size, input_size)
        name, rows = build.name("+".join(names)), len(names) * output_size
        self.weight = Parameter(f"{name}.weight", rows, input_size)
        self.bias = Parameter(f"{name}.bias", rows) if bias else None
        self._build, self._swiglu, self._padding = build, swiglu, padding
        self._rows = slice(None) if row_order is None else row_order

    def read_matrix(self, weights: Weights, name: str) -> Tensor:
        """One stored layer's, as [outputs, inputs]."""
        whole = MatrixSlice(name, Split.whole(self._shape[0]), Split.whole(self._shape[1]))
        stored = to_kernel_layout(self._build.quant_method.read_slice(weights, whole))
        return (stored if isinstance(stored, Tensor) else stored.dequantized()).to(weights.dtype)

    def load_weights(self, weights: Weights) -> None:
        inputs, outputs = self._padding
        matrices = (self.read_matrix(weights, name) for name in self._names)
        weight = torch.cat([functional.pad(one, (0, inputs, 0, outputs)) for one in matrices])
        self.weight.fill(self._build.ops.pack(weight[self._rows].contiguous(), gated=self._swiglu))
        if self.bias:
            biases = (weights.read(f"{name}.bias", self._shape[:1]) for name in self._names)
            bias = torch.cat([functional.pad(one, (0, outputs)) for one in biases])
            self.bias.fill(bias[self._rows])

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """With a `residual`, adds its result to that in place."""
        ops, weight, bias = self._build.ops, self.weight.data, self.bias.data if self.bias else None
        if residual is None:
            return ops.linear(x, None, weight, bias, gated=self._swiglu)
        return ops.linear_add(residual, x, weight, bias, 1.0)

    def activated(self, x: Tensor, activation: PlainActivation) -> Tensor:
        """A CPU applies the activation within the GEMM."""
        bias = self.bias.data if self.bias else None
        return self._build.ops.linear_activated(x, None, self.weight.data, bias, activation)


class PatchEmbedding(ReplicatedLinear):
    """A convolution whose stride is its kernel, as a GEMM over the output of `to_patches`."""

    def __init__(
        self, build: BuildContext, name: str, kernel: Sequence[int], size: int, *, bias: bool
    ) -> None:
        """`kernel` is a patch's height and width, after its frames in a model for videos too."""
        super().__init__(build, [name], 3 * prod(kernel), size, bias=bias)
        self._stored_shape = (size, 3, *kernel)

    def read_matrix(self, weights: Weights, name: str) -> Tensor:
        return weights.read(f"{name}.weight", self._stored_shape).flatten(1)

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if (frames := self._shape[1] // x.shape[1]) > 1:  # an image is each of a patch's frames
            x = x.unflatten(1, (3, 1, -1)).expand(-1, -1, frames, -1).flatten(1)
        return super().__call__(x, residual)


class VisionMLP(Module):
    """down(act(up(x))). SwiGLU and GeGLU have two `up_names`, the gate's first."""

    def __init__(
        self,
        build: BuildContext,
        sizes: tuple[int, int, int],
        activation: Activation,
        up_names: Sequence[str] = ("fc1",),
        down_name: str = "fc2",
        *,
        bias: bool = True,
    ) -> None:
        """`sizes` are those of the input, the intermediate and the output."""
        check_positive(intermediate_size=sizes[1])
        extra, swiglu = -sizes[1] % ALIGNMENT, activation == "swiglu"
        self.up = ReplicatedLinear(
            build, up_names, *sizes[:2], bias=bias, swiglu=swiglu, padding=(0, extra)
        )
        self.down = ReplicatedLinear(build, [down_name], *sizes[1:], bias=bias, padding=(extra, 0))
        self._activation, self._ops = activation, build.ops

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if self._activation == "swiglu":
            x = self.up(x)
        elif self._activation == "geglu":
            gates, values = self.up(x).chunk(2, 1)
            x = self._ops.act_and_mul(gates, values, "gelu")
        elif self._activation == "quick_gelu":
            x = self.up(x)
            x = self._ops.act_and_mul(x * 1.702, x, "sigmoid")
        else:
            x = self.up.activated(x, self._activation)
        return self.down(x, residual)


class VisionAttention(Module):
    """Bidirectional multi-head attention. One name in `qkv_names` means that they are fused."""

    def __init__(
        self,
        build: BuildContext,
        size: int,
        heads: int,
        qkv_names: Sequence[str],
        output_name: str,
        *,
        rope: bool = False,
        bias: bool = True,
    ) -> None:
        check_positive(hidden_size=size, heads=heads)
        if size % (heads * (4 if rope else 1)):
            raise ValueError(f"its vision tower cannot have {heads} heads")
        order = None
        if rope:  # RoPE pairs a head's halves, and a complex number its neighbours
            order = torch.arange(3 * size).view(3, heads, -1)
            order[:2] = order[:2].unflatten(2, (2, -1)).mT.flatten(2)
            order = order.flatten()
        outputs = 3 * size // len(qkv_names)
        self.qkv = ReplicatedLinear(build, qkv_names, size, outputs, bias=bias, row_order=order)
        self.output = ReplicatedLinear(build, [output_name], size, size, bias=bias)
        self.size, self._heads, self._ops = size, heads, build.ops

    def __call__(
        self, x: Tensor, segments: Sequence[Segments], rotations: Tensor | None, residual: Tensor
    ) -> Tensor:
        """`rotations` are RoPE's, as complex numbers: [patches, 1, head_dim / 2]."""
        qkv = self.qkv(x).view(len(x), 3 * self._heads, -1)
        if rotations is not None:
            rotate(qkv[:, : 2 * self._heads], rotations)
        queries, keys, values = qkv.chunk(3, 1)
        return self.output(attend(queries, keys, values, segments, self._ops), residual)


class TowerLayer(Module):
    """A tower yields after each of these. Their sizes tell the scheduler what each will cost."""

    attention_size: int  # of all heads together
    window_patches: int | None = None  # the size of its attention's windows


class VisionBlock(TowerLayer):
    """One pre-norm transformer layer."""

    def __init__(
        self,
        build: BuildContext,
        norms: Sequence[Norm],
        attention: VisionAttention,
        mlp: VisionMLP,
        window_patches: int | None = None,
    ) -> None:
        self.norms, self.attention, self.mlp = list(norms), attention, mlp
        self.attention_size, self.window_patches = attention.size, window_patches
        self._ops = build.ops

    def __call__(
        self, x: Tensor, segments: Sequence[Segments], rotations: Tensor | None = None
    ) -> None:
        """Changes `x`, [patches, hidden_size], in place."""
        self.attention(apply_norm(self.norms[0], x, self._ops), segments, rotations, residual=x)
        self.mlp(apply_norm(self.norms[1], x, self._ops), residual=x)


def rotate(heads: Tensor, rotations: Tensor) -> None:
    """RoPE in place, on [patches, heads, head_dim] whose neighbouring channels are pairs."""
    pairs = torch.view_as_complex(heads.float().unflatten(2, (-1, 2)))
    heads.copy_(torch.view_as_real(pairs.mul_(rotations)).flatten(2))


def attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    segments: Sequence[Segments],
    ops: Ops,
    scale: float | None = None,
) -> Tensor:
    """From [patches, heads, head_dim] each, to [patches, heads * head_dim]."""
    scale = scale or queries.shape[2] ** -0.5
    if queries.is_cpu:
        lengths = [length for number, length in segments for _ in range(number)]
        starts = torch.tensor([0, *lengths]).cumsum(0)
        return ops.encoder_attention(queries, keys, values, starts, scale)
    # Our Triton kernel would pad heads of 72 and 80 to 128, which FlashAttention does not.
    parts, lengths = [], [number * length for number, length in segments]
    each = zip(segments, *(x.split(lengths) for x in (queries, keys, values)), strict=True)
    with sdpa_kernel(_ATTENTION_KERNELS):
        for shape, *qkv in each:
            q, k, v = (x.unflatten(0, shape).transpose(1, 2) for x in qkv)
            attended = functional.scaled_dot_product_attention(q, k, v, scale=scale)
            parts.append(attended.transpose(1, 2).reshape(prod(shape), -1))
    return torch.cat(parts) if len(parts) > 1 else parts[0].contiguous()


def apply_norm(norm: Norm, x: Tensor, ops: Ops) -> Tensor:
    """At once, and not fused into the next GEMM."""
    x, pending = norm(x)
    return x if pending is None else ops.rms_norm(x, pending)


def activation_of(config: Any, setting: str = "hidden_act") -> Activation:
    require(config, setting, *_ACTIVATIONS)
    return _ACTIVATIONS[getattr(config, setting)]


def to_patches(pixels: Tensor, patch_size: int, merge_size: int) -> Tensor:
    """[tiles, 3, height, width] to [tiles, tokens, a token's patches, a patch's values]."""
    grid = pixels.unfold(2, patch_size, patch_size).unfold(3, patch_size, patch_size)
    return group_by_token(grid.permute(0, 2, 3, 1, 4, 5), merge_size)


def patch_coordinates(pixels: Tensor, patch_size: int, merge_size: int) -> Tensor:
    """[a tile's patches, 2]: the row and the column of each, in the order of `to_patches`."""
    axes = [torch.arange(side // patch_size, device=pixels.device) for side in pixels.shape[2:]]
    grid = torch.stack(torch.meshgrid(axes, indexing="ij"), 2)
    return group_by_token(grid[None], merge_size).view(-1, 2)


def group_by_token(grid: Tensor, merge_size: int) -> Tensor:
    """[tiles, rows, columns, ...] to [tiles, tokens, a token's patches, all the rest].

    A token is a square of patches. With these adjacent from the start, merging them is a view.
    """
    tiles, rows, columns, *_ = grid.shape
    squares: Tensor = grid.unflatten(2, (-1, merge_size)).unflatten(1, (-1, merge_size))
    return squares.transpose(2, 3).reshape(
        tiles, rows * columns // merge_size**2, merge_size**2, -1
    )
