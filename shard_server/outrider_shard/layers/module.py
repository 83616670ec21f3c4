"""Layers with named parameters: how they are constructed, and how their weights are loaded."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from outrider_kernels.fast_paths import FastPaths
from outrider_kernels.ops import Ops
from outrider_kernels.ops.in_place import copy_into
from outrider_runtime.errors import StartupError
from outrider_shard.distributed.parallel_state import ParallelState
from outrider_shard.quantization.methods import QuantMethod
from outrider_shard.weights.readers import Weights
from outrider_shard.weights.splits import Split


@dataclass(frozen=True)
class BuildContext:
    """What a layer is constructed for, and its name. It has no weights and no model settings."""

    ops: Ops
    dtype: torch.dtype
    device: torch.device
    ranks: ParallelState = field(default_factory=ParallelState)
    quant_method: QuantMethod = field(default_factory=QuantMethod)
    max_positions: int = 0  # the context's length, after any RoPE scaling
    fp8_cache: torch.dtype | None = None
    fast_paths: FastPaths = frozenset()  # for kernels that are not among the `ops`, as is the next
    invariant: bool = False
    prefix: str = ""  # the layer's name in a checkpoint
    ropes: dict[object, Any] = field(default_factory=dict)  # `get_rope` shares them among layers

    def name(self, child: str) -> str:
        return f"{self.prefix}.{child}" if self.prefix else child

    def at(self, child: str) -> "BuildContext":
        return replace(self, prefix=self.name(child))

    def tp_split(self, width: int) -> Split:
        """This rank's part of an MLP's width, in whole blocks if its format needs them."""
        block = self.quant_method.input_block
        if width % block or width < block * self.ranks.tp_size:
            block = 1
        blocks = self.ranks.tp_range(width // block)
        return Split(width, range(blocks.start * block, blocks.stop * block))


class Parameter:
    """A named weight. `shape` is that of the whole, before it is split among ranks and packed.

    The first `fill` allocates `data`, since only a checkpoint's tensors say how a matrix is
    quantized. Later ones overwrite it in place, so captured graphs stay valid.
    """

    def __init__(self, name: str, *shape: int) -> None:
        self.name = name
        self.shape = shape
        self.tied_name: str | None = None  # a checkpoint may have it under this name instead
        self.data: Any = None  # this rank's part: a tensor, or what the ops have packed

    def read(self, weights: Weights, *part: range) -> torch.Tensor:
        """The stored tensor of the same name, cut to `part` along its leading dimensions."""
        if self.tied_name and self.name not in weights and self.tied_name in weights:
            return weights.read(self.tied_name, self.shape, *part)
        return weights.read(self.name, self.shape, *part)

    def read_exact(self, weights: Weights) -> torch.Tensor:
        """The whole tensor in float32, without rounding it to the model's type."""
        tensor = self.read(weights)  # which checks its shape
        if self.name in weights:
            tensor = weights.read_as_stored(self.name)
        return tensor.to(torch.float32, copy=True)

    def fill(self, data: object) -> None:
        if self.data is None:
            self.data = data
        elif not copy_into(self.data, data):
            raise needs_restart(f"{self.name} is quantized in another layout")


class Module:
    """A layer. It owns its public attributes that are modules, parameters or lists of them.

    It is no `torch.nn.Module`: packed matrices are not tensors, and that class makes every call and
    attribute look-up slower.
    """

    def load_weights(self, weights: Weights) -> None:
        """Fills every parameter. If it raises, some may have their new values already."""
        for child in self._members():
            if isinstance(child, Module):
                child.load_weights(weights)

    def modules(self) -> Iterator["Module"]:
        """Itself and all below it."""
        yield self
        for child in self._members():
            if isinstance(child, Module):
                yield from child.modules()

    def named_parameters(self) -> Iterator[tuple[str, Parameter]]:
        """A tied parameter comes once."""
        members = (member for module in self.modules() for member in module._members())
        yield from {one.name: one for one in members if isinstance(one, Parameter)}.items()

    def _members(self) -> list[object]:
        public = (value for name, value in vars(self).items() if not name.startswith("_"))
        return [one for value in public for one in (value if isinstance(value, list) else [value])]


def needs_restart(difference: str) -> StartupError:
    """For new weights that would need other kernels or buffers than the graphs have captured."""
    return StartupError(f"these weights cannot replace the loaded ones in place: {difference}")


def check_positive(**sizes: float | None) -> None:
    """The loader reports a `ValueError` from a constructor as a fault of config.json."""
    for name, size in sizes.items():
        if size is not None and size <= 0:
            raise ValueError(f"it gives {size} for {name}")
