"""Pipeline parallelism: sends intermediate tensors to the same rank of the next stage."""

from collections import deque
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from outrider_shard.batch.output import IntermediateTensors
from outrider_shard.distributed.parallel_state import ParallelState
from outrider_shard.models.causal_lm import CausalLM
from outrider_shard.models.model import LoadedModel

StepKey = tuple[int, int]  # a step's epoch and id

_SENDS_PER_STEP = 3


class _Header(NamedTuple):
    epoch: int
    step_id: int
    tokens: int
    draft_rows: int
    draft_tokens: int


def intermediate_bytes(model: LoadedModel, tokens: int) -> int:
    """The most device memory that pending sends hold, if each step has so many tokens."""
    if not isinstance(model.decoder, CausalLM) or model.ranks.pp_size == 1:
        return 0
    token_bytes = model.decoder.stage_width * model.dtype.itemsize
    return _max_steps_in_flight(model.ranks) * tokens * token_bytes


def _max_steps_in_flight(ranks: ParallelState) -> int:
    return ranks.pp_size + 1


class Pipeline:
    """A rank's links to its neighbouring stages.

    Nothing flows back: the router tells the earlier stages what the last has sampled.

    Each step's tensors follow a header that is sent on the host. So if a stream breaks after a step
    has reached only some stages, a later stage sees that in the header, and does not block its
    device. Tensors of a step that it never ran are received and dropped with the next step.
    """

    def __init__(self, model: LoadedModel) -> None:
        self._model = model
        self._ranks = ranks = model.ranks
        self._previous_rank = ranks.world_rank - ranks.tp_size
        self._next_rank = ranks.world_rank + ranks.tp_size
        on_host = ranks.pp_size == 1 or dist.get_backend() == "gloo"
        self._transfer_device = torch.device("cpu") if on_host else model.device
        self._received_ahead: tuple[StepKey, IntermediateTensors] | None = None
        self._sends: deque[dist.Work] = deque()

    def receive(self, step_key: StepKey) -> IntermediateTensors | None:
        """The step's tensors. None if the previous stage skipped it, so that it must not run."""
        if self._ranks.pp_rank == 0:
            return IntermediateTensors()
        while self._received_ahead is None or self._received_ahead[0] < step_key:
            self._received_ahead = self._receive_next()
        if self._received_ahead[0] > step_key:
            return None
        (_, intermediate), self._received_ahead = self._received_ahead, None
        return intermediate

    def send(self, step_key: StepKey, intermediate: IntermediateTensors) -> None:
        """Call it for every step that has run, even one with no tokens."""
        if self._ranks.is_last_pp_rank:
            return
        hidden, drafts = intermediate
        drafts_shape = (0, 0) if drafts is None else drafts.shape
        header = _Header(*step_key, 0 if hidden is None else len(hidden), *drafts_shape)
        self._start(torch.tensor(header), self._ranks.cpu_world_group)
        group = self._ranks.pp_group
        for tensor in intermediate:
            if tensor is not None:  # a graph's output is overwritten by the next pass
                self._start(tensor.to(self._transfer_device, copy=True).contiguous(), group)

    def flush(self, step_key: StepKey) -> None:
        """Drains the links, and has NCCL connect. Every rank calls it, with the highest key."""
        self.receive(step_key)
        self.send(step_key, IntermediateTensors(drafts=torch.zeros(1, 1, dtype=torch.int64)))

    def _start(self, tensor: Tensor, group: dist.ProcessGroup | None) -> None:
        work = dist.isend(tensor, self._next_rank, group)
        assert work is not None
        self._sends.append(work)
        # A send holds its tensor. gloo reports no completion, but sends older than the steps in
        # flight are over, so waiting for those does not block.
        self._sends = deque(send for send in self._sends if not send.is_completed())
        if len(self._sends) > _SENDS_PER_STEP * _max_steps_in_flight(self._ranks):
            self._sends.popleft().wait()

    def _receive_next(self) -> tuple[StepKey, IntermediateTensors]:
        numbers = torch.empty(len(_Header._fields), dtype=torch.int64)
        dist.recv(numbers, self._previous_rank, self._ranks.cpu_world_group)
        header, stage_input = _Header(*numbers.tolist()), self._model.decoder.stage_input
        assert stage_input is not None
        hidden = self._receive((header.tokens, stage_input.width), self._model.dtype)
        drafts = self._receive((header.draft_rows, header.draft_tokens), torch.int64)
        return (header.epoch, header.step_id), IntermediateTensors(hidden, drafts)

    def _receive(self, shape: tuple[int, int], dtype: torch.dtype) -> Tensor | None:
        if not all(shape):
            return None
        tensor = torch.empty(shape, dtype=dtype, device=self._transfer_device)
        dist.recv(tensor, self._previous_rank, self._ranks.pp_group)
        return tensor.to(self._model.device)
