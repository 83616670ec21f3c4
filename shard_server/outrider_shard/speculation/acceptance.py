"""Accepts the drafts that are right, and advances their rows.

Sampling noise depends only on the seed, the position and the token. So the token that plain
decoding would give is known at every draft, and a draft is accepted exactly if it is that token.
"""

from collections import deque
from functools import partial
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from outrider_kernels.fast_paths import FastPath
from outrider_kernels.transfer import DeviceEvent, download
from outrider_proto import generate_pb2 as pb
from outrider_shard.batch.input_batch import InputBatch, Ints
from outrider_shard.batch.output import NO_TOKEN, ModelRunnerOutput
from outrider_shard.forward.graph_capture import Graph, GraphRecorder
from outrider_shard.models.model import LoadedModel
from outrider_shard.sampling.host_tokens import TokensInFlight
from outrider_shard.sampling.sampler import Sampler
from outrider_shard.sampling.token_sampler import TokenSampler
from outrider_shard.speculation.fixed_acceptance import FixedAcceptance
from outrider_shard.speculation.verifier import VerifiedDrafts


class _PendingPass(NamedTuple):
    rows: Ints
    is_current: npt.NDArray[np.bool_]  # or else the row has a new owner
    sampled: Tensor
    event: DeviceEvent


class Acceptance:
    """Samples after every verified token, and keeps the tokens up to the first wrong draft."""

    def __init__(self, model: LoadedModel, input_batch: InputBatch, sampler: Sampler) -> None:
        self._model = model
        self._input_batch = input_batch
        self._sampler = sampler
        self._offsets = torch.arange(1, 2 + model.draft_tokens, device=model.device)
        self._graphs: dict[tuple[TokenSampler, torch.Size], Graph] = {}  # by the drafts' shape
        self._drafts: TokensInFlight | None = None
        self._fixed = None
        if length := model.fixed_acceptance_length:
            self._fixed = FixedAcceptance(length, len(input_batch.last_tokens), model.device)
        self._pending: deque[_PendingPass] = deque()
        # Only this attention does without exact lengths on the host.
        backends = [one.backend for one in (model, model.draft, model.draft_head) if one]
        self._lag = int(all(FastPath.TRITON_DECODE in one.fast_paths for one in backends))

    def capture(self, verified: VerifiedDrafts, recorder: GraphRecorder) -> None:
        """For the output of a `VerifyGraph`."""
        for sampler in self._sampler.capturable:
            graph = recorder.capture(partial(self._accept, verified, sampler))
            self._graphs[sampler, verified.drafts.shape] = graph

    def clear(self) -> None:
        self._pending.clear()

    def apply(self, step: pb.Step) -> None:
        for pending in self._pending if step.new_rows else ():
            pending.is_current[np.isin(pending.rows, [new.row for new in step.new_rows])] = False

    def before_forward(self, rows: Ints, drafts: Tensor) -> None:
        """Sends the drafts to the host, if a processor will follow them while the model runs."""
        on_host = self._sampler.reads_host_tokens(rows)
        self._drafts = TokensInFlight(download(drafts), drafts.device) if on_host.any() else None
        if self._fixed:
            self._fixed.exempt(on_host)  # a grammar could not go on after a wrong draft

    def __call__(
        self, verified: VerifiedDrafts, rows: Ints, first_index: int, output: ModelRunnerOutput
    ) -> None:
        """Gives each row from 1 to count + 1 tokens. In the result they start at `first_index`."""
        shape = verified.drafts.shape
        if verified.is_static and (in_graph := self._sampler.for_graph(rows, 1 + shape[1])):
            graph = self._graphs[in_graph.sampler, shape]
            sampled = in_graph.run(partial(graph.run, len(rows)), output, self._drafts)
        else:
            indices = first_index + np.arange(len(rows))
            sampler = self._sampler.for_pass(rows, indices, output, self._drafts)
            on_device = self._accept(verified, sampler)[: len(rows)]
            sampler.keep(on_device[..., 0])
            sampled = output.add_tokens(on_device)
        self._input_batch.computed_tokens_host[rows] += 1
        event = DeviceEvent(self._model.device)
        self._pending.append(_PendingPass(rows, np.ones(len(rows), bool), sampled, event))

    def sync_lengths(self) -> None:
        """Adds accepted drafts to the host's lengths. It waits for the last pass if it must."""
        while len(self._pending) > self._lag:
            rows, is_current, sampled, event = self._pending.popleft()
            event.wait()
            accepted = (sampled.numpy()[:, 1:, 0] != NO_TOKEN).sum(1)
            self._input_batch.computed_tokens_host[rows] += accepted * is_current

    def _accept(self, verified: VerifiedDrafts, sampler: TokenSampler) -> Tensor:
        """[rows, 1 + count, 2], as `ModelRunnerOutput.add_tokens` takes it. It can be captured."""
        input_batch, rows, drafts = self._input_batch, verified.rows, verified.drafts
        offsets = self._offsets[: 1 + drafts.shape[1]]
        positions = input_batch.computed_tokens[rows][:, None] + offsets
        logits = self._model.decoder.head(verified.hidden)
        sampled = sampler.after_drafts(logits, rows, positions, drafts)
        fixed = self._fixed.state if self._fixed else None
        counts, kept = input_batch.ops.accept(
            input_batch.state, rows, verified.advances, drafts, sampled, fixed
        )
        verified.attention.commit(counts)
        input_batch.computed_tokens.index_add_(0, rows, counts)
        return kept
