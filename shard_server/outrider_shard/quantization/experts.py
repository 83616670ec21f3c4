"""Reads one matrix of every expert into a stack, with few device operations."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import chain

from torch import Tensor

from outrider_kernels.gemm.reference import Weight
from outrider_runtime.errors import StartupError
from outrider_shard.quantization.methods import QuantMethod
from outrider_shard.quantization.unpacked import fuse_matrices
from outrider_shard.weights.expert_batches import SeparateExperts, StackedExperts
from outrider_shard.weights.readers import Weights
from outrider_shard.weights.splits import MatrixSlice

Stack = Weight  # [experts, outputs, inputs]

# Unpacking and rounding take several times a batch's size in temporary memory.
_GPU_BATCH_WEIGHTS = 1 << 27
_CPU_BATCH_WEIGHTS = 1 << 22


def read_experts(
    weights: Weights,
    method: QuantMethod,
    parts: Sequence[MatrixSlice],
    count: int,
    *,
    wanted: range | None = None,
    last: Sequence[Stack] = (),
) -> Stack | None:
    """Each expert's `parts`, one on top of the other. None if they are not all quantized alike.

    A `*` in a name stands for the expert's number. Without one, the experts are stored stacked.
    It reads all `count`, or only the `wanted` ones. `last` are more matrices to put after them.
    """

    def read(source: Weights, parts: Sequence[MatrixSlice]) -> Stack | None:
        return fuse_matrices([method.read_slice(source, part) for part in parts])

    def read_batch(experts: range) -> Iterator[Stack | None]:
        if "*" not in parts[0].name:
            yield read(StackedExperts(weights, experts, count), parts)
            return
        try:
            yield read(SeparateExperts(weights, experts), parts)
        except StartupError:
            # Act-order and bitsandbytes give each expert a layout of its own. For a real fault,
            # this names the expert.
            for expert in experts:
                own = [part._replace(name=part.name.replace("*", str(expert))) for part in parts]
                matrix = read(weights, own)
                yield None if matrix is None else _stack_of_one(matrix)

    most = _GPU_BATCH_WEIGHTS if weights.device.type == "cuda" else _CPU_BATCH_WEIGHTS
    step = max(most // sum(math.prod(part.shape) for part in parts), 1)
    wanted = range(count) if wanted is None else wanted
    batches = (read_batch(wanted[start : start + step]) for start in range(0, len(wanted), step))
    stacks = chain(*batches, map(_stack_of_one, last))
    return _joined(stacks, len(wanted) + len(last))


def is_stacked(weights: Weights, name: str) -> bool:
    """Whether all the experts' matrices of this name are in one tensor, in any format."""
    return any(name + suffix in weights for suffix in ("", "_blocks", "_scales"))


def can_append(stack: Stack, matrix: Stack) -> bool:
    """Whether the matrix has the shape and layout of the stack's."""
    return _layout(stack) == _layout(_stack_of_one(matrix))


def _stack_of_one(matrix: Stack) -> Stack:
    return _mapped(matrix, lambda tensor: tensor[None])


def _joined(stacks: Iterator[Stack | None], count: int) -> Stack | None:
    whole, start = None, 0
    for stack in stacks:
        if stack is None or len(stack) == count:
            return stack
        if whole is None:
            whole = _mapped(stack, lambda tensor: tensor.new_empty(count, *tensor.shape[1:]))
        if _layout(stack) != _layout(whole):
            return None
        for target, source in zip(_tensors(whole).values(), _tensors(stack).values(), strict=True):
            target[start : start + len(stack)] = source
        start += len(stack)
    return whole


def _tensors(stack: Stack) -> dict[str, Tensor]:
    return {"": stack} if isinstance(stack, Tensor) else stack.tensors


def _layout(stack: Stack) -> list[object]:
    return [(name, one.dtype, one.shape[1:]) for name, one in _tensors(stack).items()]


def _mapped(stack: Stack, change: Callable[[Tensor], Tensor]) -> Stack:
    if isinstance(stack, Tensor):
        return change(stack)
    return stack.with_tensors({name: change(one) for name, one in stack.tensors.items()})
