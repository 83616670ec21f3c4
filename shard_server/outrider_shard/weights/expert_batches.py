"""Reads several experts of a layer at once, whether they are stored separate or stacked."""

import torch
from torch import Tensor

from outrider_shard.weights.readers import Checkpoint, RandomWeights, Weights


class ExpertBatch:
    """`Weights` whose tensors have a leading dimension for the `experts`. Shapes leave it out."""

    def __init__(self, weights: Weights, experts: range) -> None:
        self.device, self.dtype = weights.device, weights.dtype
        self.experts = experts
        self._weights = weights

    @property
    def _checkpoint(self) -> Checkpoint:
        assert isinstance(self._weights, Checkpoint)
        return self._weights


class SeparateExperts(ExpertBatch):
    """Each has tensors of its own. A `*` in a name stands for its number."""

    def __contains__(self, name: str) -> bool:
        return any(one in self._weights for one in self._names(name))

    def read(self, name: str, shape: tuple[int, ...], *part: range) -> Tensor:
        assert isinstance(self._weights, Checkpoint | RandomWeights)
        return self._weights.read_stack(self._names(name), shape, *part)

    def read_as_stored(self, name: str, *part: range) -> Tensor:
        return self._checkpoint.read_stack_as_stored(self._names(name), *part)

    def shape_of(self, name: str) -> tuple[int, ...]:
        return self._checkpoint.shape_of(self._names(name)[0])

    def dtype_of(self, name: str) -> torch.dtype | None:
        return self._checkpoint.dtype_of(self._names(name)[0])

    def key(self, name: str) -> str:
        return name

    def _names(self, name: str) -> list[str]:
        return [name.replace("*", str(expert)) for expert in self.experts]


class StackedExperts(ExpertBatch):
    """All `count` are in one tensor: `down_proj`.

    Beside it are such as `down_proj_scale_inv` (transformers) or `down_proj_weight_scale`
    (ModelOpt). OpenAI has `down_proj_blocks` and `down_proj_scales` in its place.
    """

    def __init__(self, weights: Weights, experts: range, count: int) -> None:
        super().__init__(weights, experts)
        self._count = count

    def __contains__(self, name: str) -> bool:
        return self.key(name) in self._weights

    def read(self, name: str, shape: tuple[int, ...], *part: range) -> Tensor:
        return self._weights.read(self.key(name), (self._count, *shape), self.experts, *part)

    def read_as_stored(self, name: str, *part: range) -> Tensor:
        key = self.key(name)
        return self._checkpoint.read_rows_as_stored(key, self._count, self.experts, *part)

    def shape_of(self, name: str) -> tuple[int, ...]:
        return self._checkpoint.shape_of(self.key(name))[1:]

    def dtype_of(self, name: str) -> torch.dtype | None:
        return self._checkpoint.dtype_of(self.key(name))

    def key(self, name: str) -> str:
        """From the name that the tensor would have in a linear layer."""
        module, _, tensor = name.rpartition(".")
        if tensor == "weight":
            return module
        short = module + tensor.removeprefix("weight")
        return short if short in self._weights else f"{module}_{tensor}"
