"""Speculative decoding.

Sampling noise depends only on the seed, the position and the token. So the token that plain
decoding would give is known at every draft, and a draft is accepted exactly if it is that token.
"""

from collections import deque
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from outrider_kernels.fast_paths import FastPath
from outrider_kernels.transfer import DeviceEvent, upload
from outrider_proto import generate_pb2 as pb
from outrider_shard.batch.input_batch import ForwardBatch, Ints
from outrider_shard.batch.output import NO_TOKEN, IntermediateTensors, ModelRunnerOutput
from outrider_shard.forward.forward_pass import BufferSizes, ForwardPass
from outrider_shard.forward.graph_capture import Graph, GraphRecorder
from outrider_shard.models.model import LoadedModel
from outrider_shard.sampling.sampler import Sampler
from outrider_shard.speculation.draft_model import ModelDrafter
from outrider_shard.speculation.drafter import Drafter
from outrider_shard.speculation.ngrams import NgramDrafter
from outrider_shard.speculation.relayed import RelayedDrafter
from outrider_shard.speculation.verifier import Verifier

# With more rows a pass is bound by arithmetic, and a draft costs about as much as a token.
_MAX_GPU_ROWS = 64
_MAX_CPU_ROWS = 16


def draft_counts(model: LoadedModel) -> list[int]:
    """The numbers of draft tokens that a pass may have. Each needs its own graphs."""
    most = model.draft_tokens
    return sorted({min(2**power, most) for power in range(most.bit_length() + 1)} - {0})


def max_draft_rows(model: LoadedModel) -> int:
    return _MAX_GPU_ROWS if model.device.type == "cuda" else _MAX_CPU_ROWS


class _VerifyPass(NamedTuple):
    verifier: Verifier
    forward: Callable[[], Tensor]
    accept: Callable[[Tensor], Tensor]


class _PendingPass(NamedTuple):
    rows: Ints
    is_current: npt.NDArray[np.bool_]  # or else the row has a new owner
    sampled: Tensor
    event: DeviceEvent


class Speculator:
    """Runs speculative decoding: has a drafter propose tokens, and the target verify them."""

    def __init__(
        self, target: ForwardPass, sampler: Sampler, sizes: BufferSizes, recorder: GraphRecorder
    ) -> None:
        model = target.model
        self._target = target
        self._sampler = sampler
        self._drafter = Drafter()
        if model.ranks.pp_rank:
            self._drafter = RelayedDrafter(model, sizes.max_rows)
        elif model.draft is not None:
            self._drafter = ModelDrafter(model.draft, target, sizes, recorder)
        elif model.draft_tokens:
            self._drafter = NgramDrafter(model, target.input_batch, sampler.history)
        self.blocks, self.receive = self._drafter.blocks, self._drafter.receive
        self._pending: deque[_PendingPass] = deque()
        # Only this attention does without exact lengths on the host.
        backends = (model.backend, (model.draft or model).backend)
        self._lag = int(all(FastPath.TRITON_DECODE in one.fast_paths for one in backends))
        self._attention = cache(partial(model.backend.decode, None))
        self._sizes = sorted(size for size in sizes.graph_rows if size <= max_draft_rows(model))
        self._captured = {
            (size, count): self._capture(size, count, recorder)
            for size in reversed(self._sizes)
            for count in reversed(draft_counts(model))
        }

    def clear(self) -> None:
        self._pending.clear()
        self._drafter.clear()

    def apply(self, step: pb.Step) -> None:
        for pending in self._pending if step.new_rows else ():
            pending.is_current[np.isin(pending.rows, [new.row for new in step.new_rows])] = False
        self._drafter.apply(step)

    def before_plain_pass(self, batch: ForwardBatch) -> None:
        """Call it before a pass with no drafts."""
        self._sync_accepted_lengths()
        self._drafter.before_plain_pass(batch)

    def run(self, batch: ForwardBatch, count: int, output: ModelRunnerOutput) -> None:
        """One pass, which gives each row from 1 to `count` + 1 tokens."""
        rows, (verifier, forward, accept) = batch.rows, self._prepare(batch, count)
        hidden = forward()
        if not self._sampler.needs_no_processors(rows):
            self._accept_sequentially(rows, hidden, verifier.drafts, output)
            return
        sampled = output.add_tokens(accept(hidden)[: len(rows)])
        self._target.input_batch.computed_tokens_host[rows] += 1
        event = DeviceEvent(self._target.model.device)
        self._pending.append(_PendingPass(rows, np.ones(len(rows), bool), sampled, event))

    def run_early_stage(self, batch: ForwardBatch, count: int) -> IntermediateTensors:
        """As `run`, on a pipeline stage before the last. It does not advance the rows."""
        rows, (verifier, forward, _) = len(batch.rows), self._prepare(batch, count)
        return IntermediateTensors(forward()[: rows * (1 + count)], verifier.drafts[:rows])

    def _prepare(self, batch: ForwardBatch, count: int) -> _VerifyPass:
        if count not in draft_counts(self._target.model):
            raise ValueError(f"the shard does not offer {count} drafts")
        self._sync_accepted_lengths()
        size = next((size for size in self._sizes if size >= len(batch.rows)), None)
        ready = self._captured[size, count] if size else self._uncaptured(len(batch.rows), count)
        self._drafter.prepare(batch, count)
        ready.verifier.plan(batch.rows)
        return ready

    def _sync_accepted_lengths(self) -> None:
        """Adds accepted drafts to the host's lengths, if it can without waiting for the last pass.

        Processors need exact lengths, but their rows are accepted sequentially and so never lag.
        """
        while len(self._pending) > self._lag:
            rows, is_current, sampled, event = self._pending.popleft()
            event.wait()
            accepted = (sampled.numpy()[:, 1:, 0] != NO_TOKEN).sum(1)
            self._target.input_batch.computed_tokens_host[rows] += accepted * is_current

    def _accept_sequentially(
        self, rows: Ints, hidden: Tensor, drafts: Tensor, output: ModelRunnerOutput
    ) -> None:
        """Processors go a token at a time, as without drafts, so they never see a wrong one."""
        model, width = self._target.model, 1 + drafts.shape[1]
        logits = model.decoder.head(hidden[: len(rows) * width])
        draft_ids = torch.nn.functional.pad(drafts, (0, 1), value=NO_TOKEN).cpu().numpy()
        indices = np.arange(len(rows))
        for offset in range(width):
            sampled = np.full((len(rows), 2), NO_TOKEN, np.float32)
            if len(indices):
                self._target.input_batch.advance(rows[indices], np.ones_like(indices))
                self._sampler.before_forward()
                row_logits = logits[upload(indices * width + offset, model.device)]
                sampled[indices] = (
                    self._sampler(row_logits, rows[indices], indices, output).cpu().numpy()
                )
                indices = indices[sampled[indices, 0] == draft_ids[indices, offset]]
            output.add_tokens(torch.from_numpy(sampled))

    def _uncaptured(self, size: int, count: int) -> _VerifyPass:
        verifier = Verifier(self._target, self._drafter, self._attention(1 + count), size, count)
        return _VerifyPass(
            verifier, verifier.forward, partial(verifier.accept, gumbel=self._sampler.gumbel)
        )

    def _capture(self, size: int, count: int, recorder: GraphRecorder) -> _VerifyPass:
        attention = self._target.model.backend.decode(size, 1 + count)
        verifier = Verifier(self._target, self._drafter, attention, size, count)
        verifier.plan(np.empty(0, np.int64))
        first = recorder.capture(verifier.forward)
        if not self._target.model.ranks.is_last_pp_rank:
            return _VerifyPass(verifier, partial(_replay, first), lambda hidden: hidden)
        second = recorder.capture(partial(verifier.accept, first.output, self._sampler.gumbel))
        return _VerifyPass(verifier, partial(_replay, first), lambda _: _replay(second))


def _replay(graph: Graph) -> Tensor:
    graph.replay()
    return graph.output
