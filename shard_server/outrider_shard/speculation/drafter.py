"""The interface of a draft token proposer."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Protocol

import numpy as np
from torch import Tensor

from outrider_proto import generate_pb2 as pb
from outrider_shard.batch.input_batch import ForwardBatch, InputBatch, Ints
from outrider_shard.forward.graph_capture import GraphRecorder
from outrider_shard.layers.model_input import ModelInput
from outrider_shard.models.model import ModelOutput
from outrider_shard.speculation.forced_tokens import ForcedTokens


class Drafter:
    """Proposes draft tokens. They may be any: drafts change the speed, and never the output.

    It is not told what was accepted: the rows' positions and last tokens say that.

    This base class keeps nothing and proposes nothing. It stands in where speculation is off, and
    on later pipeline stages, which receive their drafts.
    """

    blocks: Sequence[Tensor] = ()  # as in `KVCachePool`, if it keeps anything in group 0's pages

    def clear(self) -> None:
        """Forget every row."""

    def apply(self, step: pb.Step) -> None:
        """Take note of the step's changes to the rows."""

    def observe(self, batch: ModelInput, output: ModelOutput) -> None:
        """The end of every pass of the target model, with or without drafts, inside its graph."""

    def before_plain_pass(self, batch: ForwardBatch) -> None:
        """The target model is about to run this batch, with no drafts."""

    def set_up(
        self,
        target_caches: Sequence[Tensor],
        shapes: Iterable[tuple[int, int]],
        recorder: GraphRecorder,
    ) -> None:
        """Once, before `propose`. `shapes` are the rows and drafts of the verifier's graphs."""

    def propose(self, batch: ForwardBatch, size: int | None) -> None:
        """Fills `InputBatch.drafts`. `size` is that of the graphs which fit the decoding rows."""

    def propose_with(
        self, forced: ForcedTokens, batch: ForwardBatch, size: int | None, drafts: Tensor
    ) -> None:
        """As `propose`, but `drafts`, its part of `InputBatch.drafts`, begin with those tokens."""
        self.propose(batch, size)
        forced.replace(drafts)


class Proposer(Protocol):
    """Proposes a fixed number of drafts, for a fixed number of rows."""

    def plan(self, rows: Ints) -> None:
        """On the host. It pads the rows."""

    def __call__(self) -> Tensor:
        """[rows, drafts]. It can be captured."""


class CapturedDrafter(Drafter, ABC):
    """A drafter whose proposals are one graph."""

    def __init__(self, input_batch: InputBatch) -> None:
        self._input_batch = input_batch
        self._captured: dict[tuple[int, int], tuple[Proposer, Callable[[], None]]] = {}

    @abstractmethod
    def proposer(self, size: int, count: int, *, for_graph: bool) -> Proposer:
        """It must refer to this object weakly: a new warm-up needs the old one's memory at once."""

    def set_up(
        self,
        target_caches: Sequence[Tensor],
        shapes: Iterable[tuple[int, int]],
        recorder: GraphRecorder,
    ) -> None:
        for size, count in shapes:
            proposer = self.proposer(size, count, for_graph=True)
            proposer.plan(np.empty(0, np.int64))
            graph = recorder.capture(partial(self._run, proposer))
            self._captured[size, count] = proposer, graph.replay

    def propose(self, batch: ForwardBatch, size: int | None) -> None:
        rows, count = batch.decoding, batch.draft_tokens
        if captured := self._captured.get((size or 0, count)):
            proposer, replay = captured
            proposer.plan(rows)
            replay()
        else:
            proposer = self.proposer(len(rows), count, for_graph=False)
            proposer.plan(rows)
            self._run(proposer)

    def _run(self, proposer: Proposer) -> Tensor:
        drafts = proposer()  # if they are in place already, `copy_` launches nothing
        return self._input_batch.drafts[: len(drafts), : drafts.shape[1]].copy_(drafts)
