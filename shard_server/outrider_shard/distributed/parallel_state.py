"""The tensor parallel and pipeline parallel groups of a replica, and their collectives."""

from dataclasses import dataclass
from functools import reduce

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional


@dataclass(frozen=True)
class ParallelState:
    """One rank's place in its groups. With a single rank, no method communicates.

    Each of the `pp_size` pipeline stages has some of the layers, and each of its `tp_size` tensor
    parallel ranks has a part of those.
    """

    tp_rank: int = 0
    tp_size: int = 1
    pp_rank: int = 0
    pp_size: int = 1
    local_world_size: int = 1  # as in `RankInfo`
    tp_group: dist.ProcessGroup | None = None
    # These two use gloo, so they never wait for the device.
    cpu_tp_group: dist.ProcessGroup | None = None
    cpu_world_group: dist.ProcessGroup | None = None
    pp_group: dist.ProcessGroup | None = None  # all ranks, for a pipeline's tensors
    # For determinism: a ring adds in an order that depends on a value's place in the tensor.
    all_reduce_in_rank_order: bool = False
    expert_parallel: bool = False  # a rank holds whole experts, and not a slice of each

    @property
    def world_rank(self) -> int:
        return self.pp_rank * self.tp_size + self.tp_rank

    @property
    def world_size(self) -> int:
        return self.pp_size * self.tp_size

    @property
    def is_last_pp_rank(self) -> bool:
        return self.pp_rank == self.pp_size - 1

    @property
    def is_output_rank(self) -> bool:
        """Whether this is the rank that returns each step's results to the router."""
        return self.is_last_pp_rank and self.tp_rank == 0

    def pp_layers(self, count: int) -> range:
        """This stage's layers. Earlier stages get the remainder, since the last has the head."""
        from_the_end = split_range(count, self.pp_size - 1 - self.pp_rank, self.pp_size)
        return range(count - from_the_end.stop, count - from_the_end.start)

    @property
    def supports_graphs(self) -> bool:
        """gloo passes through the host, which a CUDA graph cannot."""
        return self.tp_size == 1 or dist.get_backend() == "nccl"

    def tp_range(self, count: int) -> range:
        """This rank's part of `count` items. Parts differ in size by at most one."""
        return split_range(count, self.tp_rank, self.tp_size)

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """The sum over the tensor parallel group, in place."""
        if self.all_reduce_in_rank_order and self.tp_size > 2:
            parts = [torch.empty_like(tensor) for _ in range(self.tp_size)]
            dist.all_gather(parts, tensor, self.tp_group)
            tensor.copy_(reduce(torch.add, parts[1:], parts[0].float()))
        elif self.tp_size > 1:
            dist.all_reduce(tensor, group=self.tp_group)
        return tensor

    def broadcast(self, tensor: Tensor) -> Tensor:
        """Tensor parallel rank 0's value, in place."""
        if self.tp_size > 1:
            dist.broadcast(tensor, self.pp_rank * self.tp_size, self.tp_group)
        return tensor

    def all_gather_columns(self, tensor: Tensor, count: int) -> Tensor:
        """[rows, count], from each rank's `tp_range` of the columns."""
        if self.tp_size == 1:
            return tensor
        widths = [len(split_range(count, rank, self.tp_size)) for rank in range(self.tp_size)]
        padded = functional.pad(tensor, (0, max(widths) - tensor.shape[1]))
        parts = [torch.empty_like(padded) for _ in widths]
        dist.all_gather(parts, padded, self.tp_group)
        return torch.cat([part[:, :width] for part, width in zip(parts, widths, strict=True)], 1)

    def all_reduce_min(self, value: int) -> int:
        """The minimum over the ranks of all stages."""
        return min(_all_gather_ints((value,), self.cpu_world_group))[0]

    def agree_on_step(self, epoch: int, step_id: int) -> bool:
        """Whether every rank of the stage has this step. If not, no rank may run it.

        A stream can break after a step has reached only some ranks. They learn of it here, when
        the others come with a later step, and not inside a collective of the forward pass.
        """
        local = (epoch, step_id)
        while len(set(steps := _all_gather_ints(local, self.cpu_tp_group))) > 1:
            if local < max(steps):
                return False
        return True


def _all_gather_ints(
    values: tuple[int, ...], group: dist.ProcessGroup | None
) -> list[tuple[int, ...]]:
    if group is None:
        return [values]
    local = torch.tensor(values)
    gathered = [torch.empty_like(local) for _ in range(group.size())]
    dist.all_gather(gathered, local, group)
    return [tuple(other.tolist()) for other in gathered]


def split_range(count: int, index: int, parts: int) -> range:
    """Part `index` of `count` items that are split into `parts` nearly equal parts."""
    return range(count * index // parts, count * (index + 1) // parts)
