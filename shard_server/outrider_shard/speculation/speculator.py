"""Passes with drafts.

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
from outrider_shard.batch.output import NO_TOKEN, IntermediateTensors, ModelRunnerOutput
from outrider_shard.batch.row_table import ForwardBatch, Ints
from outrider_shard.forward.forward_pass import BufferSizes, ForwardPass
from outrider_shard.forward.graph_capture import Graph, Recorder
from outrider_shard.models.model import LoadedModel
from outrider_shard.sampling.sampler import Sampler
from outrider_shard.speculation.draft_model import ModelDrafter
from outrider_shard.speculation.drafter import Drafter
from outrider_shard.speculation.ngrams import NgramDrafter
from outrider_shard.speculation.relayed import RelayedDrafter
from outrider_shard.speculation.verifier import Verifier

# With more rows a pass is bound by arithmetic, and a draft costs about as much as a token.
_MOST_GPU_ROWS = 64
_MOST_CPU_ROWS = 16


def draft_counts(model: LoadedModel) -> list[int]:
    """Those that a pass may have. Each takes graphs of its own."""
    most = model.draft_tokens
    return sorted({min(2**power, most) for power in range(most.bit_length() + 1)} - {0})


def most_drafting_rows(model: LoadedModel) -> int:
    return _MOST_GPU_ROWS if model.device.type == "cuda" else _MOST_CPU_ROWS


class _Pass(NamedTuple):
    verifier: Verifier
    forward: Callable[[], Tensor]
    accept: Callable[[Tensor], Tensor]


class _Unread(NamedTuple):
    rows: Ints
    is_current: npt.NDArray[np.bool_]  # or else the row has a new owner
    drawn: Tensor
    mark: DeviceEvent


class Speculator:
    def __init__(
        self, target: ForwardPass, sampler: Sampler, sizes: BufferSizes, recorder: Recorder
    ) -> None:
        model = target.model
        self._target = target
        self._sampler = sampler
        self._drafter = Drafter()
        if model.ranks.stage:
            self._drafter = RelayedDrafter(model, sizes.max_rows)
        elif model.draft is not None:
            self._drafter = ModelDrafter(model.draft, target, sizes, recorder)
        elif model.draft_tokens:
            self._drafter = NgramDrafter(model, target.table, sampler.history)
        self.blocks, self.receive = self._drafter.blocks, self._drafter.receive
        self._unread: deque[_Unread] = deque()
        # Only this attention does without exact lengths on the host.
        backends = (model.backend, (model.draft or model).backend)
        self._lag = int(all(FastPath.TRITON_DECODE in one.fast_paths for one in backends))
        self._attention = cache(partial(model.backend.decode, None))
        self._sizes = sorted(size for size in sizes.graph_rows if size <= most_drafting_rows(model))
        self._captured = {
            (size, count): self._capture(size, count, recorder)
            for size in reversed(self._sizes)
            for count in reversed(draft_counts(model))
        }

    def clear(self) -> None:
        self._unread.clear()
        self._drafter.clear()

    def apply(self, step: pb.Step) -> None:
        for unread in self._unread if step.new_rows else ():
            unread.is_current[np.isin(unread.rows, [new.row for new in step.new_rows])] = False
        self._drafter.apply(step)

    def follow(self, work: ForwardBatch) -> None:
        """Call it before a pass with no drafts."""
        self._catch_up()
        self._drafter.follow(work)

    def run(self, work: ForwardBatch, count: int, output: ModelRunnerOutput) -> None:
        """One pass, which gives each row from 1 to `count` + 1 tokens."""
        rows, (verifier, forward, accept) = work.rows, self._prepare(work, count)
        hidden = forward()
        if not self._sampler.only_draws(rows):
            self._accept_in_turn(rows, hidden, verifier.drafts, output)
            return
        drawn = output.add_tokens(accept(hidden)[: len(rows)])
        self._target.table.computed_on_host[rows] += 1
        mark = DeviceEvent(self._target.model.device)
        self._unread.append(_Unread(rows, np.ones(len(rows), bool), drawn, mark))

    def hand_on(self, work: ForwardBatch, count: int) -> IntermediateTensors:
        """The same, in a stage before the last. The rows stay where they are."""
        rows, (verifier, forward, _) = len(work.rows), self._prepare(work, count)
        return IntermediateTensors(forward()[: rows * (1 + count)], verifier.drafts[:rows])

    def _prepare(self, work: ForwardBatch, count: int) -> _Pass:
        if count not in draft_counts(self._target.model):
            raise ValueError(f"the shard does not offer {count} drafts")
        self._catch_up()
        size = next((size for size in self._sizes if size >= len(work.rows)), None)
        ready = self._captured[size, count] if size else self._uncaptured(len(work.rows), count)
        self._drafter.prepare(work, count)
        ready.verifier.plan(work.rows)
        return ready

    def _catch_up(self) -> None:
        """Adds accepted drafts to the host's lengths, if it can without waiting for the last pass.

        Processors need exact lengths, but their rows are accepted in turn and so never lag.
        """
        while len(self._unread) > self._lag:
            rows, is_current, drawn, mark = self._unread.popleft()
            mark.wait()
            accepted = (drawn.numpy()[:, 1:, 0] != NO_TOKEN).sum(1)
            self._target.table.computed_on_host[rows] += accepted * is_current

    def _accept_in_turn(
        self, rows: Ints, hidden: Tensor, drafts: Tensor, output: ModelRunnerOutput
    ) -> None:
        """Processors go a token at a time, as without drafts, so they never see a wrong one."""
        model, width = self._target.model, 1 + drafts.shape[1]
        logits = model.decoder.head(hidden[: len(rows) * width])
        guesses = torch.nn.functional.pad(drafts, (0, 1), value=NO_TOKEN).cpu().numpy()
        places = np.arange(len(rows))
        for offset in range(width):
            drawn = np.full((len(rows), 2), NO_TOKEN, np.float32)
            if len(places):
                self._target.table.advance(rows[places], np.ones_like(places))
                self._sampler.before_forward()
                theirs = logits[upload(places * width + offset, model.device)]
                drawn[places] = self._sampler(theirs, rows[places], places, output).cpu().numpy()
                places = places[drawn[places, 0] == guesses[places, offset]]
            output.add_tokens(torch.from_numpy(drawn))

    def _uncaptured(self, size: int, count: int) -> _Pass:
        verifier = Verifier(self._target, self._drafter, self._attention(1 + count), size, count)
        return _Pass(
            verifier, verifier.forward, partial(verifier.accept, gumbel=self._sampler.gumbel)
        )

    def _capture(self, size: int, count: int, recorder: Recorder) -> _Pass:
        attention = self._target.model.backend.decode(size, 1 + count)
        verifier = Verifier(self._target, self._drafter, attention, size, count)
        verifier.plan(np.empty(0, np.int64))
        first = recorder.capture(verifier.forward)
        if not self._target.model.ranks.samples:
            return _Pass(verifier, partial(_replay, first), lambda hidden: hidden)
        second = recorder.capture(partial(verifier.accept, first.output, self._sampler.gumbel))
        return _Pass(verifier, partial(_replay, first), lambda _: _replay(second))


def _replay(graph: Graph) -> Tensor:
    graph.replay()
    return graph.output
