"""The ranks that split one model, and what passes between them."""

from dataclasses import dataclass
from datetime import timedelta
from functools import reduce

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional


@dataclass(frozen=True)
class Ranks:
    """One rank's view of its group. With a single rank, no method communicates."""

    rank: int = 0
    size: int = 1
    control: dist.ProcessGroup | None = None  # on the host, so it never waits for the device
    sums_in_order: bool = False  # a ring's order for a value depends on its place in the tensor

    @classmethod
    def join(
        cls, rank: int, size: int, rendezvous: str, device: torch.device, backend: str | None = None
    ) -> "Ranks":
        if size == 1:
            return cls()
        backend = backend or ("nccl" if device.type == "cuda" else "gloo")
        dist.init_process_group(backend, rendezvous, rank=rank, world_size=size)
        # `agree` may have to wait until the next router's first request.
        return cls(rank, size, dist.new_group(backend="gloo", timeout=timedelta(days=365)))

    @property
    def supports_graphs(self) -> bool:
        """gloo passes through the host, which a CUDA graph cannot."""
        return self.size == 1 or dist.get_backend() == "nccl"

    def share(self, count: int) -> range:
        """This rank's part of `count` items. Parts differ in size by at most one."""
        return part_of(count, self.rank, self.size)

    def sum(self, tensor: Tensor) -> Tensor:
        """In place."""
        if self.sums_in_order and self.size > 2:
            parts = [torch.empty_like(tensor) for _ in range(self.size)]
            dist.all_gather(parts, tensor)
            tensor.copy_(reduce(torch.add, parts[1:], parts[0].float()))
        elif self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def broadcast(self, tensor: Tensor) -> Tensor:
        """Rank 0's value, in place."""
        if self.size > 1:
            dist.broadcast(tensor, 0)
        return tensor

    def gather_columns(self, tensor: Tensor, count: int) -> Tensor:
        """[rows, count], from each rank's `share` of the columns."""
        if self.size == 1:
            return tensor
        widths = [len(part_of(count, rank, self.size)) for rank in range(self.size)]
        padded = functional.pad(tensor, (0, max(widths) - tensor.shape[1]))
        parts = [torch.empty_like(padded) for _ in widths]
        dist.all_gather(parts, padded)
        return torch.cat([part[:, :width] for part, width in zip(parts, widths, strict=True)], 1)

    def smallest(self, value: int) -> int:
        return min(self._exchange((value,)))[0]

    def agree(self, epoch: int, step_id: int) -> bool:
        """Whether every rank has this step. If not, no rank may run it.

        A stream can break after a step has reached only some ranks. They learn of it here, when
        the others come with a later step, and not inside a collective of the forward pass.
        """
        mine = (epoch, step_id)
        while len(set(stamps := self._exchange(mine))) > 1:
            if mine < max(stamps):
                return False
        return True

    def _exchange(self, values: tuple[int, ...]) -> list[tuple[int, ...]]:
        if self.size == 1:
            return [values]
        mine = torch.tensor(values)
        everyone = [torch.empty_like(mine) for _ in range(self.size)]
        dist.all_gather(everyone, mine, group=self.control)
        return [tuple(theirs.tolist()) for theirs in everyone]


def part_of(count: int, index: int, parts: int) -> range:
    return range(count * index // parts, count * (index + 1) // parts)
