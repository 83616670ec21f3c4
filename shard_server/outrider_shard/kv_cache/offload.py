"""KV cache offload: pages in host memory, and their copies to and from the device."""

import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from outrider_kernels.transfer import upload
from outrider_proto import generate_pb2 as pb
from outrider_runtime.errors import StartupError
from outrider_shard.batch.input_batch import Ints
from outrider_shard.batch.output import ModelRunnerOutput

# A copy goes through a buffer on the device, in which its pages lie as they do on the host.
STAGING_BYTES = 64 << 20


class _Copier:
    """The copies in one direction. They are numbered from 1, and end in that order."""

    def __init__(self, device: torch.device, staging_bytes: int) -> None:
        self.buffer = torch.empty(staging_bytes, dtype=torch.uint8, device=device)
        self.stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self.count = 0
        self._running: deque[torch.cuda.Event] = deque()

    @contextmanager
    def copy(self) -> Iterator[None]:
        with torch.cuda.stream(self.stream):
            yield
        self.count += 1
        if self.stream is not None:
            self._running.append(self.stream.record_event())

    def end_of(self, number: int) -> torch.cuda.Event | None:
        """The event that ends a copy. None if it is known to be over."""
        while self._running and self._running[0].query():
            self._running.popleft()
        from_last = self.count - number
        return self._running[-1 - from_last] if from_last < len(self._running) else None

    def wait_for(self, number: int) -> None:
        """Makes the current stream wait for a copy."""
        if end := self.end_of(number):
            end.wait()


class _Group:
    """One cache group's pages, on the device and on the host."""

    def __init__(self, blocks: Sequence[Tensor], host_pages: int, device: torch.device) -> None:
        # Wide elements make torch's indexing several times faster.
        wide = torch.int64 if all(block.shape[2] % 8 == 0 for block in blocks) else torch.uint8
        self.blocks = [block.view(wide).transpose(0, 1) for block in blocks]
        self.page_bytes = sum(block[0].nbytes for block in self.blocks)
        self.host = _pinned(host_pages, self.page_bytes, device)
        # For each direction, the last copy that has each page.
        self.last_on_device = np.zeros((2, blocks[0].shape[1] if blocks else 0), np.int64)
        self.last_on_host = np.zeros((2, host_pages), np.int64)

    def parts(self, buffer: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Each block, with its place in these [pages, bytes]."""
        parts = buffer.split([block[0].nbytes for block in self.blocks], 1)
        for block, part in zip(self.blocks, parts, strict=True):
            yield block, part.view(block.dtype).unflatten(1, block.shape[1:])


class HostKVCache:
    """Runs the transfers that the router orders, for every cache group.

    On a GPU each direction has its own stream, so both overlap the forward passes.
    """

    def __init__(
        self, blocks: Sequence[Sequence[Tensor]], page_counts: Sequence[int], device: torch.device
    ) -> None:
        self._device = device
        self._groups = [_Group(*pair, device) for pair in zip(blocks, page_counts, strict=True)]
        staging_bytes = max(STAGING_BYTES, *(group.page_bytes for group in self._groups))
        self._loads = _Copier(device, staging_bytes)
        self._copiers = [self._loads, _Copier(device, staging_bytes)]  # by `Transfer.to_host`
        # Each load's last copy, and its number of pages.
        self._pending_loads: deque[tuple[int, int]] = deque()
        self._loaded_pages = 0

    def clear(self) -> None:
        for copier in self._copiers:
            copier.wait_for(copier.count)
        self._pending_loads.clear()
        self._loaded_pages = 0

    def apply(self, step: pb.Step) -> None:
        for transfer in step.transfers:
            if self._groups[transfer.group].blocks:
                self._start(transfer)
            if not transfer.to_host:
                self._pending_loads.append((self._loads.count, len(transfer.pages)))
        for index, (group, added) in enumerate(zip(self._groups, step.new_pages, strict=False)):
            copies = (copy for copy in step.page_copies if copy.group == index)
            used = [*added.pages, *(page for copy in copies for page in (copy.source, copy.target))]
            if used and group.blocks:
                lasts = group.last_on_device[:, used].max(1).tolist()
                for copier, last in zip(self._copiers, lasts, strict=True):
                    copier.wait_for(last)

    def finish(self, transfers: Sequence[pb.Transfer]) -> None:
        """Starts these, and makes the device wait for them and all earlier ones."""
        self.apply(pb.Step(transfers=transfers))
        for copier in self._copiers:
            copier.wait_for(copier.count)

    def report(self, output: ModelRunnerOutput) -> None:
        """Reports how many pages will have been loaded when the output's step ends."""
        while self._pending_loads and self._loads.end_of(self._pending_loads[0][0]) is None:
            self._loaded_pages += self._pending_loads.popleft()[1]
        output.result.loaded_pages = self._loaded_pages
        ends = [(self._loads.end_of(number), pages) for number, pages in self._pending_loads]

        def add_the_latest() -> None:
            output.result.loaded_pages += sum(n for end, n in ends if end is None or end.query())

        if ends:
            output.when_done(add_the_latest)

    def _start(self, transfer: pb.Transfer) -> None:
        group, direction = self._groups[transfer.group], int(transfer.to_host)
        copier, other = self._copiers[direction], self._copiers[1 - direction]
        order = np.argsort(host_pages := np.array(transfer.host_pages, np.int64))
        all_pages = np.stack([np.array(transfer.pages, np.int64), host_pages])[:, order]
        if copier.stream is not None:
            copier.stream.wait_stream(torch.cuda.current_stream())
        size = len(copier.buffer) // group.page_bytes
        for first in range(0, len(order), size):
            pages, host_pages = all_pages[:, first : first + size]
            touched = (
                group.last_on_device[1 - direction, pages],
                group.last_on_host[1 - direction, host_pages],
            )
            buffer = copier.buffer[: len(pages) * group.page_bytes].view(len(pages), -1)
            runs = _contiguous_runs(host_pages)
            with copier.copy():
                other.wait_for(int(np.max(touched)))
                copy = _save if transfer.to_host else _load
                copy(group, buffer, upload(pages.copy(), self._device), runs)
            group.last_on_device[direction, pages] = copier.count
            group.last_on_host[direction, host_pages] = copier.count


def _save(group: _Group, buffer: Tensor, pages: Tensor, runs: list[tuple[slice, slice]]) -> None:
    for block, part in group.parts(buffer):
        torch.ops.aten.index.Tensor_out(block, [pages], out=part)
    for in_buffer, on_host in runs:
        group.host[on_host].copy_(buffer[in_buffer], non_blocking=True)


def _load(group: _Group, buffer: Tensor, pages: Tensor, runs: list[tuple[slice, slice]]) -> None:
    for in_buffer, on_host in runs:
        buffer[in_buffer].copy_(group.host[on_host], non_blocking=True)
    for block, part in group.parts(buffer):
        block.index_copy_(0, pages, part)


def _contiguous_runs(host_pages: Ints) -> list[tuple[slice, slice]]:
    """Adjacent host pages go in one copy. Gives each run's slice of the list, and of the host."""
    edges = [0, *(np.flatnonzero(np.diff(host_pages) != 1) + 1).tolist(), len(host_pages)]
    pages = host_pages.tolist()
    return [(slice(a, b), slice(pages[a], pages[b - 1] + 1)) for a, b in pairwise(edges)]


def _pinned(rows: int, row_bytes: int, device: torch.device) -> Tensor:
    """torch's own pinned memory would be rounded up to a power of two."""
    memory = torch.empty(rows, row_bytes, dtype=torch.uint8)
    if device.type == "cuda" and memory.nbytes:
        runtime = torch.cuda.cudart()
        if int(runtime.cudaHostRegister(memory.data_ptr(), memory.nbytes, 0)):
            raise StartupError("--host-cache-gib: this much host memory cannot be pinned")
        # The storage is held until then.
        weakref.finalize(memory, _unpin, memory.untyped_storage(), device).atexit = False
    return memory


def _unpin(storage: torch.UntypedStorage, device: torch.device) -> None:
    with torch.cuda.device(device):  # the garbage collector may run in any thread
        torch.cuda.synchronize()
        torch.cuda.cudart().cudaHostUnregister(storage.data_ptr())
