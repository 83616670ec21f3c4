"""Reads several experts of a layer at once, whether they are stored separate or stacked."""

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

    def read_as_stored(self, name: str) -> Tensor:
        return self._checkpoint.read_stack_as_stored(self._names(name))

    def is_in_bytes(self, name: str) -> bool:
        return self._checkpoint.is_in_bytes(self._names(name)[0])

    def _names(self, name: str) -> list[str]:
        return [name.replace("*", str(expert)) for expert in self.experts]


class StackedExperts(ExpertBatch):
    """All `count` are in one tensor: `down_proj`, and beside it `down_proj_scale_inv`."""

    def __init__(self, weights: Weights, experts: range, count: int) -> None:
        super().__init__(weights, experts)
        self._count = count

    def __contains__(self, name: str) -> bool:
        return _stacked_name(name) in self._weights

    def read(self, name: str, shape: tuple[int, ...], *part: range) -> Tensor:
        return self._weights.read(_stacked_name(name), (self._count, *shape), self.experts, *part)

    def read_as_stored(self, name: str) -> Tensor:
        return self._checkpoint.read_rows_as_stored(_stacked_name(name), self._count, self.experts)

    def is_in_bytes(self, name: str) -> bool:
        return self._checkpoint.is_in_bytes(_stacked_name(name))


def _stacked_name(name: str) -> str:
    module, _, tensor = name.rpartition(".")
    return module + tensor.removeprefix("weight") if tensor.startswith("weight") else name
