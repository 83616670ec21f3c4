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
from outrider_kernels.transfer import DeviceEvent, upload
from outrider_proto import generate_pb2 as pb
from outrider_shard.batch.input_batch import InputBatch, Ints
from outrider_shard.batch.output import NO_TOKEN, ModelRunnerOutput
from outrider_shard.forward.graph_capture import Graph, GraphRecorder
from outrider_shard.models.model import LoadedModel
from outrider_shard.sampling.sampler import Sampler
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
        self._offsets = torch.arange(1 + model.draft_tokens, device=model.device)
        self._graphs: dict[tuple[int, ...], Graph] = {}  # by the shape of the drafts
        self._pending: deque[_PendingPass] = deque()
        # Only this attention does without exact lengths on the host.
        backends = [one.backend for one in (model, model.draft, model.draft_head) if one]
        self._lag = int(all(FastPath.TRITON_DECODE in one.fast_paths for one in backends))

    def capture(self, verified: VerifiedDrafts, recorder: GraphRecorder) -> None:
        """For the output of a `VerifyGraph`."""
        self._graphs[verified.drafts.shape] = recorder.capture(partial(self._accept, verified))

    def clear(self) -> None:
        self._pending.clear()

    def apply(self, step: pb.Step) -> None:
        for pending in self._pending if step.new_rows else ():
            pending.is_current[np.isin(pending.rows, [new.row for new in step.new_rows])] = False

    def __call__(
        self, verified: VerifiedDrafts, rows: Ints, first_index: int, output: ModelRunnerOutput
    ) -> None:
        """Gives each row from 1 to count + 1 tokens. In the result they start at `first_index`."""
        if not self._sampler.needs_no_processors(rows):
            self._accept_sequentially(verified, rows, first_index, output)
            return
        if verified.is_static:
            replay, sampled = self._graphs[verified.drafts.shape]
            replay()
        else:
            sampled = self._accept(verified)
        sampled = output.add_tokens(sampled[: len(rows)])
        self._input_batch.computed_tokens_host[rows] += 1
        event = DeviceEvent(self._model.device)
        self._pending.append(_PendingPass(rows, np.ones(len(rows), bool), sampled, event))

    def sync_lengths(self) -> None:
        """Adds accepted drafts to the host's lengths, if it can without waiting for the last pass.

        Processors need exact lengths, but their rows are accepted sequentially and so never lag.
        """
        while len(self._pending) > self._lag:
            rows, is_current, sampled, event = self._pending.popleft()
            event.wait()
            accepted = (sampled.numpy()[:, 1:, 0] != NO_TOKEN).sum(1)
            self._input_batch.computed_tokens_host[rows] += accepted * is_current

    def _accept(self, verified: VerifiedDrafts) -> Tensor:
        """[rows, 1 + count, 2], as `ModelRunnerOutput.add_tokens` takes it. It can be captured."""
        input_batch, rows, drafts = self._input_batch, verified.rows, verified.drafts
        offsets = self._offsets[: 1 + drafts.shape[1]]
        positions = input_batch.computed_tokens[rows][:, None] + (offsets + 1)
        token_rows = rows[:, None].expand_as(positions).flatten()
        logits = self._model.decoder.head(verified.hidden)
        token_ids, logprobs = (
            sampled.view_as(positions)
            for sampled in self._sampler.gumbel.at(logits, token_rows, positions.flatten())
        )
        accepted = (token_ids[:, :-1] == drafts).cumprod(1).sum(1, keepdim=True)
        counts = (accepted[:, 0] + 1) * verified.advances
        verified.attention.commit(counts)
        input_batch.last_tokens[rows] = token_ids.gather(1, accepted)[:, 0]
        input_batch.computed_tokens.index_add_(0, rows, counts)
        kept = token_ids.float().masked_fill_(offsets > accepted, NO_TOKEN)
        return torch.stack([kept, logprobs], 2)

    def _accept_sequentially(
        self, verified: VerifiedDrafts, rows: Ints, first_index: int, output: ModelRunnerOutput
    ) -> None:
        """Processors go a token at a time, as without drafts, so they never see a wrong one."""
        model, drafts, width = self._model, verified.drafts, 1 + verified.drafts.shape[1]
        logits = model.decoder.head(verified.hidden[: len(rows) * width])
        draft_ids = torch.nn.functional.pad(drafts, (0, 1), value=NO_TOKEN).cpu().numpy()
        indices, counts = np.arange(len(rows)), np.zeros(len(drafts), np.int64)
        for offset in range(width):
            sampled = np.full((len(rows), 2), NO_TOKEN, np.float32)
            if len(indices):
                counts[indices] += 1
                self._input_batch.advance(rows[indices], np.ones_like(indices))
                self._sampler.before_forward()
                row_logits = logits[upload(indices * width + offset, model.device)]
                on_device = self._sampler(row_logits, rows[indices], first_index + indices, output)
                sampled[indices] = on_device.cpu().numpy()
                indices = indices[sampled[indices, 0] == draft_ids[indices, offset]]
            output.add_tokens(torch.from_numpy(sampled))
        self._input_batch.advance(rows, -counts[: len(rows)])  # a commit starts where the pass did
        verified.attention.commit(upload(counts, model.device))
        self._input_batch.advance(rows, counts[: len(rows)])
