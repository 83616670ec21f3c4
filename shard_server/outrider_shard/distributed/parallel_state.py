"""The ranks that split one model, and what passes among those of one stage."""

from dataclasses import dataclass
from functools import reduce

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional


@dataclass(frozen=True)
class ParallelState:
    """One rank's view. With a single rank, no method communicates.

    Each stage has some of the layers, and each of its `size` ranks a part of those.
    """

    rank: int = 0
    size: int = 1
    stage: int = 0
    stage_count: int = 1
    local_size: int = 1  # as in `RankInfo`
    group: dist.ProcessGroup | None = None
    # These are on the host, so they never wait for the device: the stage's, and all ranks'.
    control: dist.ProcessGroup | None = None
    world: dist.ProcessGroup | None = None
    between_stages: dist.ProcessGroup | None = None  # all ranks, for a pipeline's tensors
    sums_in_order: bool = False  # a ring's order for a value depends on its place in the tensor

    @property
    def world_rank(self) -> int:
        return self.stage * self.size + self.rank

    @property
    def world_size(self) -> int:
        return self.stage_count * self.size

    @property
    def samples(self) -> bool:
        return self.stage == self.stage_count - 1

    @property
    def answers(self) -> bool:
        """Whether its results stand for all."""
        return self.samples and self.rank == 0

    def layers(self, count: int) -> range:
        """This stage's. The earlier ones get what does not divide, since the last has the head."""
        from_the_end = part_of(count, self.stage_count - 1 - self.stage, self.stage_count)
        return range(count - from_the_end.stop, count - from_the_end.start)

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
            dist.all_gather(parts, tensor, self.group)
            tensor.copy_(reduce(torch.add, parts[1:], parts[0].float()))
        elif self.size > 1:
            dist.all_reduce(tensor, group=self.group)
        return tensor

    def broadcast(self, tensor: Tensor) -> Tensor:
        """Rank 0's value, in place."""
        if self.size > 1:
            dist.broadcast(tensor, self.stage * self.size, self.group)
        return tensor

    def gather_columns(self, tensor: Tensor, count: int) -> Tensor:
        """[rows, count], from each rank's `share` of the columns."""
        if self.size == 1:
            return tensor
        widths = [len(part_of(count, rank, self.size)) for rank in range(self.size)]
        padded = functional.pad(tensor, (0, max(widths) - tensor.shape[1]))
        parts = [torch.empty_like(padded) for _ in widths]
        dist.all_gather(parts, padded, self.group)
        return torch.cat([part[:, :width] for part, width in zip(parts, widths, strict=True)], 1)

    def smallest(self, value: int) -> int:
        """Of all the stages' ranks."""
        return min(_exchange((value,), self.world))[0]

    def agree(self, epoch: int, step_id: int) -> bool:
        """Whether every rank of the stage has this step. If not, no rank may run it.

        A stream can break after a step has reached only some ranks. They learn of it here, when
        the others come with a later step, and not inside a collective of the forward pass.
        """
        mine = (epoch, step_id)
        while len(set(stamps := _exchange(mine, self.control))) > 1:
            if mine < max(stamps):
                return False
        return True


def _exchange(values: tuple[int, ...], group: dist.ProcessGroup | None) -> list[tuple[int, ...]]:
    if group is None:
        return [values]
    mine = torch.tensor(values)
    everyone = [torch.empty_like(mine) for _ in range(group.size())]
    dist.all_gather(everyone, mine, group)
    return [tuple(theirs.tolist()) for theirs in everyone]


def part_of(count: int, index: int, parts: int) -> range:
    return range(count * index // parts, count * (index + 1) // parts)
