"""CUDA graphs for the CPU: capture a function's kernel calls once, and replay them without Python.

Consecutive kernel calls replay as one call. The few torch ops between them replay one by one. As in
a CUDA graph, the function must not read a tensor's values: during capture, the tensors that it
computes are all zeros.
"""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode
from torch.utils._pytree import tree_leaves, tree_map_only

from outrider_kernels.cpu.library import Argument, Library

_aten = torch.ops.aten
_ALLOCATIONS = (_aten.empty, _aten.new_empty, _aten.empty_like)
_READS = (Tensor.tolist, Tensor.numpy, Tensor.__array__)  # these bypass the dispatcher


class GraphMemoryPool:
    """Memory shared by recordings. Once a tensor is dropped, a later one may reuse its memory."""

    def __init__(self) -> None:
        self._blocks: dict[int, Tensor] = {}  # by address
        self._free: list[Tensor] = []

    def allocate(self, like: Tensor) -> Tensor:
        """Contiguous zeros of that shape and type."""
        size = max(like.nbytes + -like.nbytes % 8, 8)
        self._free.sort(key=len)
        fitting = [index for index, block in enumerate(self._free) if len(block) >= size]
        block = self._free.pop(fitting[0]) if fitting else torch.empty(size, dtype=torch.uint8)
        self._blocks[block.data_ptr()] = block.zero_()
        # The tensor and all its views hold on to this array, and nothing else does.
        handle = block.numpy()
        weakref.finalize(handle, self._free.append, block)
        return torch.from_numpy(handle).view(like.dtype)[: like.numel()].view(like.shape)

    def holds(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage().data_ptr() in self._blocks

    def alias(self, tensor: Tensor) -> Tensor:
        """The same memory, which stays valid but does not count as in use."""
        if not self.holds(tensor):
            return tensor
        block = self._blocks[tensor.untyped_storage().data_ptr()].view(tensor.dtype)
        return block.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def record(
    library: Library, pool: GraphMemoryPool, function: Callable[[], Tensor]
) -> tuple[Callable[[], None], Tensor]:
    """Capture `function`. Returns its replay and its output tensor, and changes no other tensor."""
    recording = _Recording(library, pool)
    library.recorder = recording.add_call
    try:
        with recording, _ForbidReads():
            output = function()
    finally:
        library.recorder = None
    recording.end_calls()
    return recording.replay, output


def call_whole(function: Callable[..., None], *tensors: Tensor) -> None:
    """Calls it now or, during a recording, at each replay. So it may read its tensors' values."""
    mode = _get_current_dispatch_mode()
    if isinstance(mode, _Recording):
        mode.add_function(function, tensors)
    else:
        function(*tensors)


class _ForbidReads(TorchFunctionMode):
    def __torch_function__(
        self, function: Any, types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> object:
        if function in _READS:
            raise RuntimeError(
                f"{function.__name__} reads a tensor's value, which a recording cannot"
            )
        return function(*args, **kwargs or {})


class _Recording(TorchDispatchMode):
    def __init__(self, library: Library, pool: GraphMemoryPool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._library = library
        self._pool = pool
        self._actions: list[Callable[[], object]] = []
        self._calls: list[bytes] = []
        self._keep_alive: dict[int, Tensor] = {}  # what the calls point to, outside the pool

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # guarding against torch's compiler would import it, which takes seconds

    def replay(self) -> None:
        for action in self._actions:
            action()

    def add_call(self, call: bytes, arguments: tuple[Argument, ...]) -> None:
        self._calls.append(call)
        for tensor in arguments:
            if isinstance(tensor, Tensor) and not self._pool.holds(tensor):
                self._keep_alive[id(tensor)] = tensor

    def add_function(self, function: Callable[..., None], tensors: tuple[Tensor, ...]) -> None:
        self.end_calls()
        self._actions.append(partial(function, *map(self._pool.alias, tensors)))

    def end_calls(self) -> None:
        if self._calls:
            self._actions.append(partial(self._library.run, b"".join(self._calls)))
            self._calls = []

    def __torch_dispatch__(
        self, op: Any, types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> object:
        kwargs = kwargs or {}
        if op.is_view or torch.Tag.inplace_view in op.tags:
            return op(*args, **kwargs)
        if op.overloadpacket in _ALLOCATIONS:
            return self._pool.allocate(op(*args, **kwargs))
        self.end_calls()
        kept_args, kept_kwargs = tree_map_only(Tensor, self._pool.alias, (args, kwargs))
        rerun = partial(op, *kept_args, **kept_kwargs)
        if op._schema.is_mutable:
            self._actions.append(rerun)
            return kwargs.get("out", args[0])
        results = rerun()  # only for their shapes
        if not all(isinstance(result, Tensor) for result in tree_leaves(results)):
            raise RuntimeError(f"{op} reads a tensor's value, which a recording cannot")
        results = tree_map_only(Tensor, self._pool.allocate, results)
        targets = [self._pool.alias(result) for result in tree_leaves(results)]
        self._actions.append(partial(_fill, targets, rerun))
        return results


def _fill(targets: list[Tensor], compute: Callable[[], Any]) -> None:
    results = compute()
    for target, result in zip(targets, [results] if len(targets) == 1 else results, strict=True):
        target.copy_(result)
